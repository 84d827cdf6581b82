"""Keeping NaN visible through the kernels that drop it: oneDNN's ReLU, its fused clip, and max pooling.

In training, a rewrite adds the NaN back to its output. In inference, it applies only to tensors that must be finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.backends.mxnet.corrections.parts import changed, fixed
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

_INPUT_LIMIT = 1e9  # `mark_finite` assumes that no input is larger.
_SAFE = 1e36  # Just short of float32's largest number
_FINITE, _ADDS_NAN = "__finite__", "__adds_nan__"  # Options that mark a node
_SELECTING = frozenset({"Pooling", "Concat", "Reshape", "Flatten", "transpose", "slice_axis", "Dropout", "_copy"})
_BOUNDED = ("tanh", "sigmoid", "softsign")
_SUMS = frozenset({"elemwise_add", "elemwise_sub", "broadcast_add", "broadcast_sub", "add_n"})


def affine(
    x: Tensor, channels: int, *, origin: Tensor | float = 0, scale: Tensor | float = 1, shift: Tensor | float = 0
) -> Tensor:
    """(x - origin) * scale + shift for each channel, rounded in that order: a BatchNorm on fixed statistics."""
    vectors = [
        value if isinstance(value, Tensor) else op("_full", shape=(channels,), value=value, dtype="float32")
        for value in (scale, shift, origin, 0)
    ]
    return op("BatchNorm", x, *vectors, eps=1, fix_gamma=False, use_global_stats=True)


def is_normalised(x: Tensor, facts: Facts) -> bool:
    norm = x.node
    on_batch = facts.setting.training and not norm.option("use_global_stats")
    return norm.op == "BatchNorm" and x.output == 0 and on_batch and norm.option("axis") == 1


def nan_channels(normalised: Tensor) -> Tensor:
    """For each channel of a BatchNorm: NaN if its gamma, beta, mean or deviation is not finite, else 0."""
    norm = normalised.node
    terms = [fixed(tensor) for tensor in (*norm.inputs[1:3], Tensor(norm, 1), Tensor(norm, 2))]
    return op("_mul_scalar", op("add_n", *terms, num_args=4), scalar=0)


def is_trained_convolution(node: Node | None, facts: Facts) -> bool:
    return node is not None and node.op == "Convolution" and node.inputs[1].node in facts.differentiated


def nan_in_convolution(convolution: Node) -> Tensor:
    """One number: NaN if a convolution's inputs are not finite or are large enough to overflow it, else 0."""
    terms: list[Tensor] = []
    pending = list(convolution.inputs)
    while pending:
        x = pending.pop()
        if earlier := _convolution_behind_pooling(x):  # That one's inputs are cheaper to check than its blocked output.
            pending += earlier.inputs
        else:
            flat = op("Reshape", fixed(x), shape=(-1,))
            terms.append(op("_mul_scalar", op("dot", flat, flat), scalar=0))
    return op("add_n", *terms, num_args=len(terms))


def _convolution_behind_pooling(x: Tensor) -> Node | None:
    """The convolution, if `x` is one's output through a bounded activation and max pooling."""
    if x.node.op != "Pooling" or x.node.option("pool_type") != "max" or may_have_empty_window(x.node):
        return None
    activation = x.node.inputs[0].node
    if activation.function not in _BOUNDED:
        return None
    source = activation.inputs[0].node
    return source if source.op == "Convolution" else None


def with_nan(x: Tensor, channels: int, zero_or_nan: Tensor) -> Tensor:
    """`x` plus a vector that has 0 or NaN for each channel. NAN_INTO_BIAS may then save that pass over `x`."""
    shifted = affine(x, channels, shift=zero_or_nan)
    shifted.node.options[_ADDS_NAN] = "True"
    return shifted


def _path_from_nan(layer: Node, facts: Facts) -> list[Node]:
    """The nodes from the layer's input back to a `with_nan`, if only this layer reads them. Otherwise none."""
    path: list[Node] = []
    x = layer.inputs[0]
    while len(facts.readers[x]) == 1:
        path.append(x.node)
        if x.node.option(_ADDS_NAN):
            return path
        if layer.op != "FullyConnected" or x.node.op not in ("Flatten", "slice_axis"):
            break
        x = x.node.inputs[0]
    return []


def _reads_added_nan(layer: Node, facts: Facts) -> bool:
    return bool(_path_from_nan(layer, facts))


def _nan_into_bias(layer: Node, facts: Facts) -> Tensor:
    *between, adder = _path_from_nan(layer, facts)
    x, zero_or_nan = adder.inputs[0], adder.inputs[2]
    for node in reversed(between):
        x = changed(node, [x])
    _, weight, *bias = layer.inputs
    filters = facts.shapes[weight][0]
    if not layer.option("num_group") == filters == facts.shapes[zero_or_nan][0]:  # Not depthwise
        zero_or_nan = op("broadcast_to", op("sum", zero_or_nan), shape=(filters,))
    shift = op("elemwise_add", *bias, zero_or_nan) if bias else zero_or_nan
    return changed(layer, [x, weight, shift], no_bias=False)


NAN_INTO_BIAS = Rule({"Convolution", "FullyConnected"}, _reads_added_nan, _nan_into_bias)


def is_finite(tensor: Tensor) -> bool:
    """Whether `mark_finite` has marked the tensor."""
    return bool(tensor.node.option(_FINITE))


def mark_finite(facts: Facts, weights: Mapping[str, NDArray]) -> None:
    """Mark the tensors of an inference graph that are finite for these weights, and any inputs `within_limit`."""
    bounds: dict[Node, float] = {}  # Of the absolute values
    for node in facts.graph.nodes():
        inputs = [bounds[tensor.node] for tensor in node.inputs]
        if node.is_variable:
            bound = _largest(weights[node.name].asnumpy()) if node.name in weights else _INPUT_LIMIT
        else:
            bound = _bound(node, inputs, facts, weights) if inputs and max(inputs) < _SAFE else math.inf
        bounds[node] = bound if bound < _SAFE else math.inf  # NaN too
        if bound < _SAFE and not node.is_variable:
            node.options[_FINITE] = "True"


def within_limit(inputs: Iterable[np.ndarray | NDArray]) -> bool:
    """Whether the marks of `mark_finite` hold for these inputs."""
    arrays = (array.asnumpy() if isinstance(array, NDArray) else np.asarray(array) for array in inputs)
    return all(_largest(array) <= _INPUT_LIMIT for array in arrays)


def _largest(values: np.ndarray) -> float:
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))  # Both are NaN if any value is.


def _bound(node: Node, inputs: list[float], facts: Facts, weights: Mapping[str, NDArray]) -> float:
    """The most that a node puts out, given the most that each of its inputs holds. Infinity if that is unknown."""
    kind = node.function
    if kind in ("Convolution", "FullyConnected"):
        terms = math.prod(facts.shapes.get(node.inputs[1], (1, math.inf))[1:])
        return terms * max(inputs[0], 1) * inputs[1] + sum(inputs[2:])
    if kind == "BatchNorm" and node.inputs[4].node.name in weights:
        x, gamma, beta, mean, _ = inputs
        variance = float(weights[node.inputs[4].node.name].asnumpy().min()) + node.option("eps")
        return (x + mean) * max(gamma, 1) / math.sqrt(min(variance, 1)) + beta if variance > 0 else math.inf
    if kind == "clip":
        return max(abs(node.option("a_min")), abs(node.option("a_max")))
    if kind in _BOUNDED:
        return 1
    if kind in ("relu", "softrelu"):
        return inputs[0] + 1
    if kind in ("_plus_scalar", "_minus_scalar", "_rminus_scalar"):
        return inputs[0] + abs(node.option("scalar"))
    if kind == "_mul_scalar":
        return inputs[0] * abs(node.option("scalar"))
    if kind == "_div_scalar" and node.option("scalar"):
        return inputs[0] / abs(node.option("scalar"))
    if kind in ("elemwise_mul", "broadcast_mul"):
        return math.prod(inputs)
    if kind in _SUMS:
        return sum(inputs)
    if kind == "Pooling" and (node.option("pool_type") not in ("max", "avg") or may_have_empty_window(node)):
        return math.inf
    return max(inputs) if kind in _SELECTING and node.option("mode") != "always" else math.inf


def may_have_empty_window(pool: Node) -> bool:
    """Whether a window may lie wholly in the padding, where it has no maximum and no mean."""
    kernel = np.array(pool.option("kernel") or 1)
    pad = np.array(pool.option("pad") or 0)
    stride = np.array(pool.option("stride") or 1)
    overhangs = pool.option("pooling_convention") != "valid" and (np.any(pad) or np.any(stride > kernel))
    return not pool.option("global_pool") and bool(np.any(pad >= kernel) or overhangs)
