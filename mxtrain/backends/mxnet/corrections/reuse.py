"""Corrections for operators that read only an input's shape, such as `zeros_like`.

MXNet reuses that input's memory early. If by then it holds a tensor of another size in oneDNN's layout, the
operator fails. A gradient that is known to be zero is a `zeros_like` too.
"""

from __future__ import annotations

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, has_gradient, outputs_like
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

_DISTRIBUTIONS = (
    "uniform",
    "normal",
    "gamma",
    "exponential",
    "poisson",
    "negative_binomial",
    "generalized_negative_binomial",
)
# Each operator, and the one that takes the shape as an option.
_WITH_SHAPE = {"zeros_like": "_zeros", "ones_like": "_ones", "reshape_like": "Reshape"} | {
    f"_random_{name}_like": f"_random_{name}" for name in _DISTRIBUTIONS
}
# The layers whose backward pass runs even on a gradient of zeros, and doesn't keep their output
_DROP_OUTPUT = frozenset(
    {
        *("Convolution", "Deconvolution", "FullyConnected", "Concat", "Dropout", "UpSampling"),
        *("BatchNorm", "InstanceNorm", "LayerNorm", "GroupNorm", "LRN"),
    }
)
_NEED_A_GRADIENT = _DROP_OUTPUT | {"Activation", "LeakyReLU", "Pooling", "RNN"}


def _may_be_reused(tensor: Tensor, facts: Facts) -> bool:
    if tensor.node.is_variable or not facts.setting.on_cpu or not facts.near_convolutions:
        return False
    return tensor in facts.shapes and facts.dtypes[tensor] == np.float32


def _reads_shape_of_reused_buffer(node: Node, facts: Facts) -> bool:
    """If nothing reads the tensor's values, the node runs right after the tensor is computed."""
    source = node.inputs[-1]
    is_used = any(reader and reader.op not in _WITH_SHAPE for reader in facts.readers[source])
    return is_used and _may_be_reused(source, facts)


def _with_the_shape_as_an_option(node: Node, facts: Facts) -> Tensor:
    shape = facts.shapes[Tensor(node)]
    if node.op == "reshape_like":
        return op("Reshape", node.inputs[0], shape=shape)
    return Tensor(Node(_WITH_SHAPE[node.op], "", node.options | {"shape": str(shape), "dtype": "float32"}))


def _has_zero_gradient(node: Node, facts: Facts) -> bool:
    """Whether every path from the node meets a BlockGrad, or the like, before a layer that hands a gradient back."""
    if not has_gradient(node, facts):
        return False
    pending, seen = [Tensor(node)], set()
    while pending:
        for reader in facts.readers[pending.pop()]:
            if reader is None or reader.op in _NEED_A_GRADIENT:
                return False
            if reader not in seen and has_gradient(reader, facts):
                seen.add(reader)
                pending += [Tensor(reader, index) for index in range(facts.last_outputs[reader] + 1)]
    return _may_be_reused(Tensor(node), facts)


def _with_output_kept(node: Node, facts: Facts) -> list[Tensor]:
    """A LeakyReLU with a slope of 1 changes no value, but keeps the output alive for its own backward pass."""
    output, *others = outputs_like(node, changed(node), facts)
    return [op("LeakyReLU", output, slope=1), *others]


RULES = (
    Rule(_WITH_SHAPE, _reads_shape_of_reused_buffer, _with_the_shape_as_an_option),
    Rule(_DROP_OUTPUT, _has_zero_gradient, _with_output_kept),
)
