"""Whether a loss is a sum or a mean over the batch. That decides how the parts of a split batch are put together.

`decide` is the one place that says which. It goes by the loss's values on a few rows and on two parts of them. Some
losses pass that test on one batch and fail it on another, so `Totals` looks for those in the graph.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from mxtrain.arrays import agree
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor, upstream
from mxtrain.graph.rules import Facts, Setting
from mxtrain.graph.shapes import Shape

Reduction: TypeAlias = Literal["sum", "mean"]

# What these do to a single number
_UNCHANGED = traits.REARRANGING | traits.MAKE_LOSS | traits.TOTAL
_SCALING = _UNCHANGED | traits.NEGATE | traits.TIMES_SCALAR | traits.OVER_SCALAR
_LINEAR = _SCALING | traits.ADD | traits.SUBTRACT | traits.SHIFT | traits.JOINING


@attrs.frozen
class Count:
    """The number of valid positions that a term is divided by."""

    first: int  # The first term that is divided by the same number
    least: float = 1.0  # The divisor is never less.

    def divisor(self, positions: float) -> float:
        return max(positions, self.least)


@attrs.frozen
class Term:
    """One addend of the loss: a head, an array that a Gluon loss returns, or the gradients given for the outputs."""

    name: str
    per_row: bool = True  # It has a value for each row, so it is a mean unless the net mixes rows.
    count: Count | None = None
    known: bool = True  # Its value is computed. That of a CustomOp, for one, is not.
    reported: bool = True  # False for a head inside another loss, which already holds its value
    normalised: bool = False  # MXNet's own gradient is already divided by the rows or the positions.
    penalty: bool = False  # Something is added to it that doesn't depend on the batch.
    obstacle: str = ""  # Why it may be neither a sum nor a mean, whatever one batch shows


GIVEN = Term("out_grads", known=False)  # It comes last.


def weights(term: Term, reduction: Reduction, sizes: Sequence[float]) -> list[float]:
    """Each part's factor in the whole batch's value. `sizes` are the parts' rows, or their counts if it has one."""
    if reduction == "sum":
        return [1.0] * len(sizes)
    count = term.count or Count(0)
    return [count.divisor(size) / (count.divisor(sum(sizes)) or 1) for size in sizes]


def decide(
    term: Term, whole: Any, parts: Sequence[Any], sizes: Sequence[float], tolerance: float, floor: float = 0.0
) -> list[Reduction]:
    """The reductions that fit a term's values, numbers or arrays, on a batch and its parts. 0 and NaN fit both."""
    if term.obstacle:
        return []
    if not np.isfinite([whole, *parts]).all():
        return ["mean", "sum"]
    floor += tolerance * float(np.abs(parts).max())
    fitting: list[Reduction] = []
    for reduction in ("mean", "sum"):
        joined = np.tensordot(weights(term, reduction, sizes), parts, 1)
        if agree(joined, np.asarray(whole), 0, floor):
            fitting.append(reduction)
    # A sum of parts would count a penalty once for each of them, however small it is.
    return [] if term.penalty and fitting == ["sum"] else fitting


class Totals:
    """The single numbers in a graph that are computed from the whole batch. It must have several rows to show them."""

    def __init__(self, graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str]) -> None:
        """`inputs` are the variables that have an entry for each row."""
        self._graph, self._shapes, self._inputs = graph, shapes, inputs
        self._from_batch: set[Node] = set()
        for node in graph.nodes():
            follows = node.op not in traits.SHAPE_ONLY and any(
                tensor.node in self._from_batch for tensor in node.inputs
            )
            if follows or (node.is_variable and node.name in inputs):
                self._from_batch.add(node)

    def _is_single(self, tensor: Tensor) -> bool:
        return tensor in self._shapes and math.prod(self._shapes[tensor]) == 1

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.node in self._from_batch and self._is_single(tensor)

    def quotient(self, loss: Tensor) -> tuple[Node, Tensor, float] | None:
        """For a mean that is written as `total / count`: the division, the count, and the least divisor."""
        while loss in self and loss.node.op in _SCALING:
            loss = loss.node.inputs[0]
        if loss not in self or loss.node.op not in traits.DIVIDE or loss.node.inputs[1] not in self:
            return None
        count = loss.node.inputs[1]
        if self._has_gradient(count):
            return None
        if count.node.op == "_maximum_scalar":
            return loss.node, count.node.inputs[0], count.node.option("scalar")
        return loss.node, count, 0.0

    def _has_gradient(self, tensor: Tensor) -> bool:
        parameters = {node.name for node in self._graph.nodes() if node.is_variable} - set(self._inputs)
        candidates = Facts(self._graph, Setting({}, {}, differentiated=parameters)).differentiated
        found: set[Node] = set()
        for node in upstream([tensor]):
            sources = node.inputs[:1] if node.op.endswith("_like") else node.inputs  # The second gives only a shape.
            if node in candidates and (node.is_variable or any(source.node in found for source in sources)):
                found.add(node)
        return tensor.node in found

    def examined(self, term: Term, sources: Sequence[Tensor]) -> Term:
        """`term` with the `penalty` and the `obstacle` that are in the tensors that it is computed from."""
        obstacles = [node for node in upstream(sources) if self._is_obstacle(node)]
        layers = [f"layer {node.name!r} ({node.op})" if node.name else node.op for node in obstacles]
        obstacle = f"in {layers[0]}, a number that is taken over the whole batch is not just scaled" if layers else ""
        return attrs.evolve(term, obstacle=term.obstacle or obstacle, penalty=any(map(self._has_penalty, sources)))

    def _is_obstacle(self, node: Node) -> bool:
        totals = [tensor for tensor in node.inputs if tensor in self]
        if not totals:
            return node.op in traits.EXTREME and Tensor(node) in self
        if node.op in traits.MULTIPLY | traits.DIVIDE:
            varying = [tensor for tensor in node.inputs if tensor.node in self._from_batch]
            return len(varying) > 1 or (node.op in traits.DIVIDE and node.inputs[1] in self)
        squares = node.op.endswith("square") or (node.op.endswith("power_scalar") and node.option("scalar") == 2)
        return node.op not in _LINEAR and not (squares and totals[0].node.op.endswith("norm"))

    def _has_penalty(self, tensor: Tensor) -> bool:
        if tensor not in self:
            return tensor.node not in self._from_batch
        return tensor.node.op in _LINEAR and any(map(self._has_penalty, tensor.node.inputs))
