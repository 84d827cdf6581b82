"""Dense and convolutional layers, pooling, resizing, normalisation and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from mxtrain.exporters.onnx.arithmetic import moments, reduce, root
from mxtrain.exporters.onnx.builder import Layer, Translation, Value
from mxtrain.graph.kinds import BATCH_NORMS

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus", "softsign": "Softsign"}


def _fully_connected(layer: Layer) -> Value:
    x, weight, *bias = layer.inputs
    if layer.flag("flatten", True) or layer.rank == 2:
        return layer.op("Gemm", x if layer.rank == 2 else layer.op("Flatten", x), weight, *bias, transB=1)
    product = layer.op("MatMul", x, layer.op("Transpose", weight))
    return layer.op("Add", product, layer.op("Reshape", bias[0], [-1])) if bias else product


def _channel_axis(layer: Layer) -> int:
    return -1 if layer.text("layout").endswith("C") else 1


def _channels_first(layer: Layer, x: Value) -> Value:
    return layer.move_axis(x, _channel_axis(layer), 1, layer.rank)


def _in_layout(layer: Layer, x: Value) -> Value:
    return layer.move_axis(x, 1, _channel_axis(layer), layer.rank)


def _per_axis(layer: Layer, key: str, default: int) -> np.ndarray:
    return np.array(layer.integers(key, [default] * 3)[: layer.rank - 2])


def _extents(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """The spatial sizes of the input and of the output."""
    spatial = slice(2, None) if _channel_axis(layer) == 1 else slice(1, -1)
    return np.array(layer.fixed(layer.dims()[spatial])), np.array(layer.fixed(layer.out_dims[spatial]))


def _convolve(layer: Layer, kind: str, **attributes: object) -> Value:
    x, weight, *bias = layer.inputs
    result = layer.op(
        kind,
        _channels_first(layer, x),
        _channels_first(layer, weight),
        *bias,
        kernel_shape=layer.integers("kernel"),
        strides=_per_axis(layer, "stride", 1),
        dilations=_per_axis(layer, "dilate", 1),
        group=layer.integer("num_group", 1),
        **attributes,
    )
    return _in_layout(layer, result)


def _deconvolution(layer: Layer) -> Value:
    inner, outer = _extents(layer)
    span = _per_axis(layer, "dilate", 1) * (_per_axis(layer, "kernel", 1) - 1) + 1
    excess = _per_axis(layer, "stride", 1) * (inner - 1) + span - outer
    before = (excess + 1) // 2 if any(layer.integers("target_shape")) else _per_axis(layer, "pad", 0)
    after = excess - before
    return _convolve(layer, "ConvTranspose", pads=[*before, *after.clip(0)], output_padding=(-after).clip(0))


def _pooling(layer: Layer) -> Value:
    x, kind = _channels_first(layer, layer.x), layer.text("pool_type", "max")
    power = layer.integer("p_value") if kind == "lp" else 1
    if power > 1:
        x = layer.op("Pow", x, power)
    if not layer.flag("global_pool"):
        pooled = _pool_windows(layer, x, kind)
    elif kind in ("max", "avg"):
        pooled = layer.op("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    else:
        pooled = layer.op("ReduceSum", x, list(range(2, layer.rank)))
    return _in_layout(layer, root(layer, pooled, power) if power > 1 else pooled)


def _pool_windows(layer: Layer, x: Value, kind: str) -> Value:
    """The last window may reach past the padding. Runtimes differ on `ceil_mode`, so that is padded too."""
    inner, outer = _extents(layer)
    kernel, stride, pad = _per_axis(layer, "kernel", 1), _per_axis(layer, "stride", 1), _per_axis(layer, "pad", 0)
    after = np.maximum(pad, (outer - 1) * stride + kernel - inner - pad)
    pads = [*pad, *after]
    if (after >= kernel).any():  # ONNX's pooling refuses a window that lies wholly in its padding.
        # onnxruntime 1.23 would fold a Pad of 0.0 into the pooling, and then refuse it. It leaves one of -0.0 alone.
        fill = float(np.finfo(layer.dtype).min) if kind == "max" else -0.0
        x, pads = layer.op("Pad", x, [0, 0, *pad, 0, 0, *after], fill), [0] * len(pads)
    if kind == "max":
        return layer.op("MaxPool", x, kernel_shape=kernel, strides=stride, pads=pads)
    mean = layer.op("AveragePool", x, kernel_shape=kernel, strides=stride, pads=pads, count_include_pad=1)
    if kind != "avg":
        return layer.op("Mul", mean, float(kernel.prod()))
    # That is the mean over whole windows. MXNet's counts the input, and with `count_include_pad` the stated padding.
    margins, shares = pad * layer.flag("count_include_pad", True), []
    for axis, margin in enumerate(margins):
        starts = np.arange(outer[axis]) * stride[axis] - pad[axis]
        counted = np.minimum(starts + kernel[axis], inner[axis] + margin) - np.maximum(starts, -margin)
        shares.append(counted.clip(1) / kernel[axis])
    share = functools.reduce(np.multiply.outer, shares)
    return mean if (share == 1).all() else layer.op("Div", mean, share.astype(layer.dtype))


def _adaptive_pooling(layer: Layer) -> Value:
    def averages(inner: int, outer: int) -> np.ndarray:
        """A matrix whose rows each take the mean of one window."""
        rows, columns = np.ogrid[:outer, :inner]
        inside = (columns >= rows * inner // outer) & (columns * outer < (rows + 1) * inner)
        return (inside / inside.sum(1, keepdims=True)).astype(layer.dtype)

    inner, outer = _extents(layer)
    if (outer == 1).all():
        return layer.op("GlobalAveragePool", layer.x)
    rows = layer.op("MatMul", averages(inner[0], outer[0]), layer.x)
    return layer.op("MatMul", rows, averages(inner[1], outer[1]).T)


def _upsampling(layer: Layer) -> Value:
    if layer.text("sample_type") == "bilinear":  # A Deconvolution of each channel, with learnt weights
        scale, (channels,) = layer.integer("scale"), layer.fixed(layer.dims()[1:2])
        return layer.op("ConvTranspose", *layer.inputs, strides=[scale] * 2, pads=[scale // 2] * 4, group=channels)
    parts = []
    for position, x in enumerate(layer.inputs):
        outer, inner = layer.fixed([layer.out_dims[2], layer.dims(position)[2]])
        scales = np.array([1, 1, outer // inner, outer // inner], np.float32)
        parts.append(
            layer.op("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        )
    if len(parts) == 1:
        return parts[0]
    return layer.op("Sum", *parts) if layer.text("multi_input_mode") == "sum" else layer.op("Concat", *parts, axis=1)


def _bilinear_resize(layer: Layer) -> Value:
    corners = "align_corners" if layer.flag("align_corners", True) else "half_pixel"
    sizes = layer.sizes(layer.out_dims)
    return layer.op("Resize", layer.x, "", "", sizes, mode="linear", coordinate_transformation_mode=corners)


def _sample(layer: Layer, grid: Value) -> Value:
    """Bilinear sampling at a grid of shape (batch, 2, height, width)."""
    return layer.op("GridSample", layer.x, layer.move_axis(grid, 1, -1, 4), align_corners=1)


def _grid(layer: Layer, transform: Value) -> Value:
    """Where each output pixel comes from, between -1 and 1, under an affine transform or a flow field."""
    height, width = layer.fixed(layer.out_dims[2:])
    points = np.array(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), layer.dtype)
    if layer.text("transform_type") == "warp":
        pixels = np.array([width - 1, height - 1], layer.dtype).reshape(2, 1, 1) / 2
        return layer.op("Add", layer.op("Div", transform, pixels), points)
    homogeneous = np.vstack([points.reshape(2, -1), np.ones(height * width, layer.dtype)])
    moved = layer.op("MatMul", layer.op("Reshape", transform, [-1, 2, 3]), homogeneous)
    return layer.op("Reshape", moved, [-1, 2, height, width])


def _batch_norm(layer: Layer) -> Value:
    axis = layer.axis(1)
    gamma, *others = (layer.input_as(position, layer.dtype) for position in range(1, 5))
    if layer.flag("fix_gamma", True):
        gamma = layer.value(np.ones(layer.fixed(layer.dims(1)), layer.dtype))
    x = layer.op("Unsqueeze", layer.x, [0]) if layer.rank == 1 else layer.move_axis(layer.x, axis, 1, layer.rank)
    x = layer.op("BatchNormalization", x, gamma, *others, epsilon=layer.number("eps", 1e-3))
    x = layer.reshaped(x) if layer.rank == 1 else layer.move_axis(x, 1, axis, layer.rank)
    return layer.op("Relu", x) if layer.node.op == "_contrib_BatchNormWithReLU" else x


def _standardized(layer: Layer, x: Value, axes: list[int], shape: list[int], eps: float) -> Value:
    """Normalise over `axes`, then scale and shift by gamma and beta, which take the given shape."""
    _, centred, variance = moments(layer, x, axes)
    normal = layer.op("Div", centred, layer.op("Sqrt", layer.op("Add", variance, layer.number("eps", eps))))
    gamma, beta = (value if shape == [-1] else layer.op("Reshape", value, shape) for value in layer.inputs[1:])
    return layer.op("Add", layer.op("Mul", normal, gamma), beta)


def _layer_norm(layer: Layer) -> Value:
    axis = layer.axis(-1)
    return _standardized(layer, layer.x, [axis - layer.rank], [-1] + [1] * (layer.rank - 1 - axis), 1e-5)


def _group_norm(layer: Layer) -> Value:
    groups = layer.integer("num_groups", 1)
    grouped = layer.op("Reshape", layer.x, [0, groups, -1])
    return layer.reshaped(_standardized(layer, grouped, [2], [groups, 1], 1e-5))  # Gamma and beta are by group.


def _l2_normalization(layer: Layer) -> Value:
    axes = {"instance": range(1, layer.rank), "channel": [1], "spatial": range(2, layer.rank)}
    squares = reduce(layer, "ReduceSum", layer.op("Mul", layer.x, layer.x), list(axes[layer.text("mode", "instance")]))
    return layer.op("Div", layer.x, layer.op("Sqrt", layer.op("Add", squares, layer.number("eps", 1e-10))))


def _lrn(layer: Layer) -> Value:
    alpha, beta, bias = layer.number("alpha", 1e-4), layer.number("beta", 0.75), layer.number("knorm", 2.0)
    return layer.op("LRN", layer.x, size=layer.integer("nsize"), alpha=alpha, beta=beta, bias=bias)


def _softmax(layer: Layer) -> Value:
    """`softmax`, `log_softmax` and `softmin`."""
    kind, axis = "LogSoftmax" if layer.node.op == "log_softmax" else "Softmax", layer.axis(-1)
    x = layer.input_as(0, layer.out_dtype)
    temperature = layer.number("temperature", 1) * (-1 if layer.node.op == "softmin" else 1)
    if temperature != 1:
        x = layer.op("Div", x, np.array(temperature, layer.out_dtype))
    if len(layer.inputs) == 1:
        return layer.op(kind, x, axis=axis)
    steps = layer.op("Reshape", layer.positions(layer.dims()[axis]), [-1] + [1] * (layer.rank - 1 - axis))
    inside = layer.op("Less", steps, layer.op("Unsqueeze", layer.input_as(1, np.int64), [axis]))
    masked = layer.op("Where", inside, x, np.array(-np.inf, layer.out_dtype))
    return layer.op("Where", inside, layer.op(kind, masked, axis=axis), np.zeros((), layer.out_dtype))


def _softmax_activation(layer: Layer) -> Value:
    return layer.op("Softmax", layer.x, axis=1 if layer.text("mode") == "channel" else -1)


def _prelu(layer: Layer) -> Value:
    """MXNet lays the slopes along the channels, or the rows and channels. ONNX would lay them along the last axes."""
    slopes = layer.fixed(layer.dims(1))
    by_rows = layer.rank > 1 and slopes[-1] not in (1, layer.dims()[1][0])
    return layer.op("PRelu", layer.x, layer.op("Reshape", layer.inputs[1], slopes + [1] * (layer.rank - 2 + by_rows)))


def _gelu(layer: Layer) -> Value:
    gate = layer.op("Add", layer.op("Erf", layer.op("Div", layer.x, math.sqrt(2))), 1)
    return layer.op("Mul", layer.op("Mul", layer.x, gate), 0.5)


def _leaky_relu(layer: Layer) -> Value:
    slope = layer.number("slope", 0.25)
    mean_slope = (layer.number("lower_bound", 0.125) + layer.number("upper_bound", 0.334)) / 2
    kinds: dict[str, Callable[[], Value]] = {
        "leaky": lambda: layer.op("LeakyRelu", layer.x, alpha=slope),
        "rrelu": lambda: layer.op("LeakyRelu", layer.x, alpha=mean_slope),
        "elu": lambda: layer.op("Elu", layer.x, alpha=slope),
        "selu": lambda: layer.op("Selu", layer.x),
        "prelu": lambda: _prelu(layer),
        "gelu": lambda: _gelu(layer),
    }
    return kinds[layer.text("act_type", "leaky")]()


def _dropout(layer: Layer) -> Value:
    if layer.text("mode") != "always":
        return layer.x
    # Runtimes remove ONNX's own Dropout, so the mask is drawn here.
    shared = layer.integers("axes")
    dims = [(1,) * len(dim) if axis in shared else dim for axis, dim in enumerate(layer.dims())]
    p, draws = layer.number("p", 0.5), layer.op("RandomUniformLike", layer.op("Expand", 0, layer.sizes(dims)))
    return layer.op("Where", layer.op("Less", draws, p), 0, layer.op("Div", layer.x, 1 - p))


def _hard_sigmoid(layer: Layer) -> Value:
    return layer.op("HardSigmoid", layer.x, alpha=layer.number("alpha", 0.2), beta=layer.number("beta", 0.5))


def _instance_norm(layer: Layer) -> Value:
    return layer.op("InstanceNormalization", *layer.inputs, epsilon=layer.number("eps", 1e-3))


def _convolution(layer: Layer) -> Value:
    return _convolve(layer, "Conv", pads=np.tile(_per_axis(layer, "pad", 0), 2))


OPERATORS: Mapping[str, Translation] = {
    "FullyConnected": _fully_connected,
    **dict.fromkeys(["Convolution", "Convolution_v1"], _convolution),
    "Deconvolution": _deconvolution,
    **dict.fromkeys(["Pooling", "Pooling_v1"], _pooling),
    "_contrib_AdaptiveAvgPooling2D": _adaptive_pooling,
    "UpSampling": _upsampling,
    "_contrib_BilinearResize2D": _bilinear_resize,
    "GridGenerator": lambda layer: _grid(layer, layer.x),
    "BilinearSampler": lambda layer: _sample(layer, layer.inputs[1]),
    "SpatialTransformer": lambda layer: _sample(layer, _grid(layer, layer.inputs[1])),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    "LayerNorm": _layer_norm,
    "GroupNorm": _group_norm,
    "InstanceNorm": _instance_norm,
    "L2Normalization": _l2_normalization,
    "LRN": _lrn,
    **dict.fromkeys(["softmax", "log_softmax", "softmin"], _softmax),
    "SoftmaxActivation": _softmax_activation,
    "Activation": lambda layer: layer.op(_ACTIVATIONS[layer.text("act_type")], layer.x),
    "LeakyReLU": _leaky_relu,
    "hard_sigmoid": _hard_sigmoid,
    "Dropout": _dropout,
}
