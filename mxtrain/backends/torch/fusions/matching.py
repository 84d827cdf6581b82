"""What the fusions share: their form, and a walk up a chain of operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from mxtrain.graph import traits
from mxtrain.graph.nodes import Node, Tensor

Readers: TypeAlias = Mapping[Tensor, Sequence[Node | None]]


class Fused(NamedTuple):
    """`function` computes the last of the `nodes` from the `inputs`. It takes keywords as an operator's does."""

    nodes: Sequence[Node]
    inputs: Sequence[Tensor]
    function: Callable[..., Any]


Matcher: TypeAlias = Callable[[Node, Readers], Fused | None]


class Chain:
    """Walks from a tensor towards the inputs, over operators whose results nothing else needs."""

    def __init__(self, tensor: Tensor, readers: Readers) -> None:
        self.tensor, self.nodes, self._readers = tensor, list[Node](), readers

    def take(self, *operators: str, slot: int = 0, shape_readers: bool = False) -> Node | None:
        """Step over the tensor's node to one of its inputs, if it is one of `operators`.

        With `shape_readers`, a `ones_like` may read the tensor too.
        """
        node = self.tensor.node
        others = [r for r in self._readers[self.tensor] if not (shape_readers and r and r.op == "ones_like")]
        if node.op not in operators or len(others) > 1 or self.tensor.output:
            return None
        self.nodes.append(node)
        self.tensor = node.inputs[slot]
        return node

    def take_factor(self, shape_readers: bool = False) -> float:
        """Step over multiplications and divisions by numbers, and return what they come to."""
        factor = 1.0
        while True:
            if self.take(*traits.NEGATE, shape_readers=shape_readers):
                factor = -factor
            elif node := self.take(*traits.TIMES_SCALAR, shape_readers=shape_readers):
                factor *= node.option("scalar")
            elif self.tensor.node.option("scalar") and (
                node := self.take(*traits.OVER_SCALAR, shape_readers=shape_readers)
            ):
                factor /= node.option("scalar")
            else:
                return factor
