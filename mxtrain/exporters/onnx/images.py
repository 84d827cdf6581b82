"""Convolutions, pooling and resizing."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mxtrain.exporters.onnx.arithmetic import root
from mxtrain.exporters.onnx.builder import Layer, NeedsFixedSize, Translation, Value
from mxtrain.graph import windows


def _channels_first(layer: Layer, x: Value) -> Value:
    return layer.move_axis(x, windows.channel_axis(layer.node), 1, layer.rank)


def _in_layout(layer: Layer, x: Value) -> Value:
    return layer.move_axis(x, 1, windows.channel_axis(layer.node), layer.rank)


def _per_axis(layer: Layer, key: str) -> np.ndarray:
    return np.array(windows.per_axis(layer.node, key, layer.rank - 2))


def _extents(layer: Layer) -> tuple[np.ndarray, np.ndarray]:
    """The spatial sizes of the input and of the output, with a row for each trial."""
    spatial = slice(2, None) if windows.channel_axis(layer.node) == 1 else slice(1, -1)
    return np.array(layer.dims()[spatial]).T, np.array(layer.out_dims[spatial]).T


def _same_in_all_trials(layer: Layer, values: np.ndarray) -> np.ndarray:
    if (values != values[0]).any():
        raise NeedsFixedSize(layer.node)
    return values[0]


def _convolve(layer: Layer, kind: str, **attributes: object) -> Value:
    x, weight, *bias = layer.inputs
    result = layer.op(
        kind,
        _channels_first(layer, x),
        _channels_first(layer, weight),
        *bias,
        kernel_shape=layer.entries("kernel"),
        strides=_per_axis(layer, "stride"),
        dilations=_per_axis(layer, "dilate"),
        group=layer.option("num_group"),
        **attributes,
    )
    return _in_layout(layer, result)


def _convolution(layer: Layer) -> Value:
    return _convolve(layer, "Conv", pads=np.tile(_per_axis(layer, "pad"), 2))


def _deconvolution(layer: Layer) -> Value:
    inner, outer = _extents(layer)
    span = _per_axis(layer, "dilate") * (_per_axis(layer, "kernel") - 1) + 1
    excess = _same_in_all_trials(layer, _per_axis(layer, "stride") * (inner - 1) + span - outer)
    before = _per_axis(layer, "pad")
    if windows.has_target_shape(layer.node):
        before = np.array(windows.padding_for_target(tuple(outer[0] + excess), tuple(outer[0]))[0])
    after = excess - before
    return _convolve(layer, "ConvTranspose", pads=[*before, *after.clip(0)], output_padding=(-after).clip(0))


def _pooling(layer: Layer) -> Value:
    x, kind = _channels_first(layer, layer.x), layer.option("pool_type")
    power = layer.option("p_value") if kind == "lp" else 1
    if power > 1:
        x = layer.op("Pow", x, power)
    if not layer.option("global_pool"):
        pooled = _pool_windows(layer, x, kind)
    elif kind in ("max", "avg"):
        pooled = layer.op("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
    else:
        pooled = layer.op("ReduceSum", x, list(range(2, layer.rank)))
    return _in_layout(layer, root(layer, pooled, power) if power > 1 else pooled)


def _pool_windows(layer: Layer, x: Value, kind: str) -> Value:
    """The last window may reach past the padding. Runtimes differ on `ceil_mode`, so that is padded too."""
    kernel, stride, pad = _per_axis(layer, "kernel"), _per_axis(layer, "stride"), _per_axis(layer, "pad")
    after = pad + {"valid": 0, "full": stride - 1, "same": kernel - 1}[layer.option("pooling_convention")]
    fits = (after < kernel).all()  # ONNX's pooling refuses a window that may lie wholly in its padding.

    def pool(operator: str, x: Value, before: np.ndarray, after: np.ndarray, **options: int) -> Value:
        pads = [*before, *after]
        if not fits:
            # onnxruntime 1.23 would fold a Pad of 0.0 into the pooling, and then refuse it. It leaves -0.0 alone.
            fill = float(np.finfo(layer.dtype).min) if kind == "max" else -0.0
            x, pads = layer.op("Pad", x, [0, 0, *before, 0, 0, *after], fill), [0] * len(pads)
        return layer.op(operator, x, kernel_shape=kernel, strides=stride, pads=pads, **options)

    if kind == "max":
        return pool("MaxPool", x, pad, after)
    counts_pad = layer.option("count_include_pad") and pad.any()
    if kind == "avg" and fits and (not counts_pad or (after == pad).all()):
        return pool("AveragePool", x, pad, after, count_include_pad=int(counts_pad))
    mean = pool("AveragePool", x, pad, after, count_include_pad=1)
    if kind != "avg":
        return layer.op("Mul", mean, float(kernel.prod()))
    # That is the mean over whole windows. MXNet's counts the input, and with `count_include_pad` the stated padding.
    margin = pad * counts_pad
    shape = layer.op("Shape", layer.op("Slice", x, [0, 0], [1, 1]))
    counted = layer.op("Expand", 1, layer.op("Add", shape, [0, 0, *(2 * margin)]))
    share = pool("AveragePool", counted, pad - margin, after - margin, count_include_pad=1)
    return layer.op("Div", mean, layer.op("Max", share, 1 / kernel.prod()))


def _adaptive_pooling(layer: Layer) -> Value:
    def averages(axis: int, outer: int) -> Value:
        """A matrix whose rows each take the mean of one window."""
        rows, inner = np.arange(outer)[:, None], layer.length(axis)
        columns = layer.positions(inner)
        started = layer.op(
            "Greater", layer.op("Mul", layer.op("Add", columns, [1]), [outer]), layer.op("Mul", rows, inner)
        )
        not_ended = layer.op("Less", layer.op("Mul", columns, [outer]), layer.op("Mul", rows + 1, inner))
        inside = layer.cast(layer.op("And", started, not_ended), layer.dtype)
        return layer.op("Div", inside, layer.op("ReduceSum", inside, [1]))

    height, width = layer.fixed(layer.out_dims[2:])
    if height == width == 1:
        return layer.op("GlobalAveragePool", layer.x)
    rows = layer.op("MatMul", averages(2, height), layer.x)
    return layer.op("MatMul", rows, layer.op("Transpose", averages(3, width)))


def _upsampling(layer: Layer) -> Value:
    if layer.option("sample_type") == "bilinear":  # A Deconvolution of each channel, with learnt weights
        scale, (channels,) = layer.option("scale"), layer.fixed(layer.dims()[1:2])
        return layer.op("ConvTranspose", *layer.inputs, strides=[scale] * 2, pads=[scale // 2] * 4, group=channels)
    parts = []
    for position, x in enumerate(layer.inputs):
        factor = _same_in_all_trials(layer, np.floor_divide(layer.out_dims[2], layer.dims(position)[2]))
        scales = np.array([1, 1, factor, factor], np.float32)
        parts.append(
            layer.op("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        )
    if len(parts) == 1:
        return parts[0]
    return layer.op("Sum", *parts) if layer.option("multi_input_mode") == "sum" else layer.op("Concat", *parts, axis=1)


def _resized_length(layer: Layer, axis: int, side: str) -> Value:
    mode, size = layer.option("mode"), layer.length(axis)
    odd = layer.op("Mod", size, [2])
    if mode == "like":
        return layer.length(axis, 1)
    if mode.startswith("to_"):
        wrong_parity = layer.op("Sub", [1], odd) if "odd" in mode else odd
        return layer.op("Add" if mode.endswith("up") else "Sub", size, wrong_parity)
    if layer.option("scale_height") is None:
        return layer.value([layer.option(side)])
    kept = odd if mode == "odd_scale" else layer.value([0])
    scaled = layer.op(
        "Mul", layer.cast(layer.op("Sub", size, kept), np.float32), np.array(layer.number(f"scale_{side}"), np.float32)
    )
    return layer.op("Add", layer.cast(scaled, np.int64), kept)


def _bilinear_resize(layer: Layer) -> Value:
    corners = "align_corners" if layer.option("align_corners") else "half_pixel"
    spatial = _resized_length(layer, 2, "height"), _resized_length(layer, 3, "width")
    sizes = layer.op("Concat", layer.length(0), layer.length(1), *spatial, axis=0)
    return layer.op("Resize", layer.x, "", "", sizes, mode="linear", coordinate_transformation_mode=corners)


def _sample(layer: Layer, grid: Value) -> Value:
    """Bilinear sampling at a grid of shape (batch, 2, height, width)."""
    return layer.op("GridSample", layer.x, layer.move_axis(grid, 1, -1, 4), align_corners=1)


def _flow_grid(layer: Layer) -> Value:
    """Where each output pixel comes from, between -1 and 1, when it is moved by a number of pixels."""
    planes = []
    for flow, axis, shape in zip(layer.ops("Split", 2, layer.x, axis=1), (3, 2), ([1, -1], [-1, 1])):
        moved = layer.op("Add", flow, layer.op("Reshape", layer.positions(layer.length(axis), layer.dtype), shape))
        planes.append(layer.op("Div", moved, layer.op("Sub", layer.cast(layer.length(axis), layer.dtype), 1)))
    return layer.op("Sub", layer.op("Mul", layer.op("Concat", *planes, axis=1), 2), 1)


def _grid(layer: Layer, transform: Value) -> Value:
    """The same under an affine transform."""
    if layer.option("transform_type") == "warp":
        return _flow_grid(layer)
    height, width = layer.fixed(layer.out_dims[2:])
    points = np.array(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), layer.dtype)
    homogeneous = np.vstack([points.reshape(2, -1), np.ones(height * width, layer.dtype)])
    moved = layer.op("MatMul", layer.op("Reshape", transform, [-1, 2, 3]), homogeneous)
    return layer.op("Reshape", moved, [-1, 2, height, width])


OPERATORS: Mapping[str, Translation] = {
    **dict.fromkeys(["Convolution", "Convolution_v1"], _convolution),
    "Deconvolution": _deconvolution,
    **dict.fromkeys(["Pooling", "Pooling_v1"], _pooling),
    "_contrib_AdaptiveAvgPooling2D": _adaptive_pooling,
    "UpSampling": _upsampling,
    "_contrib_BilinearResize2D": _bilinear_resize,
    "GridGenerator": lambda layer: _grid(layer, layer.x),
    "BilinearSampler": lambda layer: _sample(layer, layer.inputs[1]),
    "SpatialTransformer": lambda layer: _sample(layer, _grid(layer, layer.inputs[1])),
}
