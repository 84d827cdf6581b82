"""Small pieces of graph that several corrections are built from."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts


def always(node: Node, facts: Facts) -> bool:
    return True


def has_gradient(node: Node, facts: Facts) -> bool:
    return node in facts.differentiated


def on_onednn(node: Node, facts: Facts) -> bool:
    """Whether oneDNN computes the node, if it has such an operator. Otherwise MXNet's own kernel does."""
    return facts.setting.on_cpu and facts.dtypes[node.inputs[0]] == np.float32


def changed(node: Node, inputs: Sequence[Tensor] | None = None, kind: str = "", **options: object) -> Tensor:
    """A copy of a node with other inputs, another operator or other options. None removes an option."""
    merged = {key: str(value) for key, value in (node.options | options).items() if value is not None}
    return Tensor(attrs.evolve(node, op=kind or node.op, name="", options=merged, inputs=list(inputs or node.inputs)))


def outputs_like(node: Node, replacement: Tensor, facts: Facts) -> list[Tensor]:
    """As many of the replacement's outputs as the graph reads of the node's."""
    return [Tensor(replacement.node, index) for index in range(facts.last_outputs[node] + 1)]


def fixed(tensor: Tensor) -> Tensor:
    return op("BlockGrad", tensor)


def equals(tensor: Tensor, value: float) -> Tensor:
    return op("_equal_scalar", fixed(tensor), scalar=value)


def one_minus(tensor: Tensor) -> Tensor:
    return op("_rminus_scalar", tensor, scalar=1)


def part(tensor: Tensor, axis: int, begin: int, end: int | None) -> Tensor:
    return op("slice_axis", tensor, axis=axis, begin=begin, end=end)


def plain(tensor: Tensor) -> Tensor:
    """A copy that takes the tensor, and its gradient, out of oneDNN's blocked layout."""
    return part(tensor, 0, 0, None)


def joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return op("Concat", *tensors, dim=axis, num_args=len(tensors))


def training_flag(like: Tensor) -> Tensor:
    """Ones in a training pass, and zeros in an inference pass of the same executor."""
    return one_minus(equals(op("Dropout", op("ones_like", like), p=0.5), 1))
