"""Dense layers, normalisation and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from mxtrain.exporters.deploy import ABSORBS_NAN
from mxtrain.exporters.onnx.arithmetic import moments, reduce
from mxtrain.exporters.onnx.builder import Layer, Translation, Value
from mxtrain.graph import traits
from mxtrain.graph.kinds import has_fixed_gamma

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus", "softsign": "Softsign"}


def _fully_connected(layer: Layer) -> Value:
    x, weight, *bias = layer.inputs
    if layer.option("flatten") or layer.rank == 2:
        return layer.op("Gemm", x if layer.rank == 2 else layer.op("Flatten", x), weight, *bias, transB=1)
    product = layer.op("MatMul", x, layer.op("Transpose", weight))
    return layer.op("Add", product, layer.op("Reshape", bias[0], [-1])) if bias else product


def _relu(layer: Layer, x: Value) -> Value:
    return layer.op("Where", layer.op("Greater", x, 0), x, 0) if layer.option(ABSORBS_NAN) else layer.op("Relu", x)


def _batch_norm(layer: Layer) -> Value:
    axis = layer.axis()
    gamma, *others = (layer.input_as(position, layer.dtype) for position in range(1, 5))
    if has_fixed_gamma(layer.node):
        gamma = layer.value(np.ones(layer.fixed(layer.dims(1)), layer.dtype))
    x = layer.op("Unsqueeze", layer.x, [0]) if layer.rank == 1 else layer.move_axis(layer.x, axis, 1, layer.rank)
    x = layer.op("BatchNormalization", x, gamma, *others, epsilon=layer.number("eps"))
    x = layer.reshaped(x) if layer.rank == 1 else layer.move_axis(x, 1, axis, layer.rank)
    return _relu(layer, x) if layer.node.op == "_contrib_BatchNormWithReLU" else x


def _standardized(layer: Layer, x: Value, axes: list[int], shape: list[int]) -> Value:
    """Normalise over `axes`, then scale and shift by gamma and beta, which take the given shape."""
    _, centred, variance = moments(layer, x, axes)
    normal = layer.op("Div", centred, layer.op("Sqrt", layer.op("Add", variance, layer.number("eps"))))
    gamma, beta = (value if shape == [-1] else layer.op("Reshape", value, shape) for value in layer.inputs[1:])
    return layer.op("Add", layer.op("Mul", normal, gamma), beta)


def _layer_norm(layer: Layer) -> Value:
    axis = layer.axis()
    return _standardized(layer, layer.x, [axis - layer.rank], [-1] + [1] * (layer.rank - 1 - axis))


def _group_norm(layer: Layer) -> Value:
    groups = layer.option("num_groups")
    grouped = layer.op("Reshape", layer.x, [0, groups, -1])
    return layer.reshaped(_standardized(layer, grouped, [2], [groups, 1]))  # Gamma and beta are by group.


def _l2_normalization(layer: Layer) -> Value:
    axes = {"instance": range(1, layer.rank), "channel": [1], "spatial": range(2, layer.rank)}
    squares = reduce(layer, "ReduceSum", layer.op("Mul", layer.x, layer.x), list(axes[layer.option("mode")]))
    return layer.op("Div", layer.x, layer.op("Sqrt", layer.op("Add", squares, layer.number("eps"))))


def _lrn(layer: Layer) -> Value:
    alpha, beta, bias = layer.number("alpha"), layer.number("beta"), layer.number("knorm")
    return layer.op("LRN", layer.x, size=layer.option("nsize"), alpha=alpha, beta=beta, bias=bias)


def _softmax(layer: Layer) -> Value:
    """`softmax`, `log_softmax` and `softmin`."""
    kind, axis = "LogSoftmax" if layer.node.op == "log_softmax" else "Softmax", layer.axis()
    x = layer.input_as(0, layer.out_dtype)
    temperature = layer.number("temperature") * (-1 if layer.node.op == "softmin" else 1)
    if temperature != 1:
        x = layer.op("Div", x, np.array(temperature, layer.out_dtype))
    if len(layer.inputs) == 1:
        return layer.op(kind, x, axis=axis)
    steps = layer.op("Reshape", layer.positions(layer.length(axis)), [-1] + [1] * (layer.rank - 1 - axis))
    inside = layer.op("Less", steps, layer.op("Unsqueeze", layer.input_as(1, np.int64), [axis]))
    masked = layer.op("Where", inside, x, np.array(-np.inf, layer.out_dtype))
    return layer.op("Where", inside, layer.op(kind, masked, axis=axis), np.zeros((), layer.out_dtype))


def _softmax_activation(layer: Layer) -> Value:
    return layer.op("Softmax", layer.x, axis=1 if layer.option("mode") == "channel" else -1)


def _prelu(layer: Layer) -> Value:
    """MXNet lays the slopes along the channels, or the rows and channels. ONNX would lay them along the last axes."""
    slopes = layer.fixed(layer.dims(1))
    layer.fixed(layer.dims()[1:2] if max(slopes) > 1 else [])  # MXNet doesn't check the number of channels.
    by_rows = layer.rank > 1 and slopes[-1] not in (1, layer.dims()[1][0])
    return layer.op("PRelu", layer.x, layer.op("Reshape", layer.inputs[1], slopes + [1] * (layer.rank - 2 + by_rows)))


def _gelu(layer: Layer) -> Value:
    gate = layer.op("Add", layer.op("Erf", layer.op("Div", layer.x, math.sqrt(2))), 1)
    return layer.op("Mul", layer.op("Mul", layer.x, gate), 0.5)


def _leaky_relu(layer: Layer) -> Value:
    slope = layer.number("slope")
    mean_slope = (layer.number("lower_bound") + layer.number("upper_bound")) / 2
    kinds: dict[str, Callable[[], Value]] = {
        "leaky": lambda: layer.op("LeakyRelu", layer.x, alpha=slope),
        "rrelu": lambda: layer.op("LeakyRelu", layer.x, alpha=mean_slope),
        "elu": lambda: layer.op("Elu", layer.x, alpha=slope),
        "selu": lambda: layer.op("Selu", layer.x),
        "prelu": lambda: _prelu(layer),
        "gelu": lambda: _gelu(layer),
    }
    return kinds[layer.option("act_type")]()


def _dropout(layer: Layer) -> Value:
    if layer.option("mode") != "always":
        return layer.x
    # Runtimes remove ONNX's own Dropout, so the mask is drawn here.
    shared = layer.entries("axes")
    dims = [(1,) if axis in shared else dim for axis, dim in enumerate(layer.dims())]
    p, draws = layer.number("p"), layer.op("RandomUniformLike", layer.op("Expand", 0, layer.sizes(dims)))
    return layer.op("Where", layer.op("Less", draws, p), 0, layer.op("Div", layer.x, 1 - p))


def _hard_sigmoid(layer: Layer) -> Value:
    return layer.op("HardSigmoid", layer.x, alpha=layer.number("alpha"), beta=layer.number("beta"))


def _instance_norm(layer: Layer) -> Value:
    return layer.op("InstanceNormalization", *layer.inputs, epsilon=layer.number("eps"))


def _activation(layer: Layer) -> Value:
    kind = layer.option("act_type")
    return _relu(layer, layer.x) if kind == "relu" else layer.op(_ACTIVATIONS[kind], layer.x)


OPERATORS: Mapping[str, Translation] = {
    "FullyConnected": _fully_connected,
    **dict.fromkeys(traits.BATCH_NORM, _batch_norm),
    "LayerNorm": _layer_norm,
    "GroupNorm": _group_norm,
    "InstanceNorm": _instance_norm,
    "L2Normalization": _l2_normalization,
    "LRN": _lrn,
    **dict.fromkeys(["softmax", "log_softmax", "softmin"], _softmax),
    "SoftmaxActivation": _softmax_activation,
    "Activation": _activation,
    "LeakyReLU": _leaky_relu,
    "hard_sigmoid": _hard_sigmoid,
    "Dropout": _dropout,
}
