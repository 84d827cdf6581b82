"""Operators that make, rearrange and index tensors."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import mxnet as mx
import numpy as np

from mxtrain.exporters.onnx.arithmetic import along_axis
from mxtrain.exporters.onnx.builder import END, Layer, Translation, Value
from mxtrain.graph.nodes import Graph, Tensor


def precomputed(layer: Layer) -> Value:
    """The output of an operator that has no inputs, as a constant."""
    (output,) = Graph([Tensor(layer.node)]).symbol().eval(mx.cpu())
    return layer.value(output.asnumpy().astype(layer.out_dtype))


def filled(layer: Layer, value: float) -> Value:
    return layer.expanded(np.array(value).astype(layer.out_dtype))


def _arange(layer: Layer) -> Value:
    """`arange` and `arange_like`, whose lengths may follow the inputs'."""
    start, step = layer.number("start"), layer.number("step")
    if layer.node.op == "_arange" and layer.option("stop") is None and not layer.option("infer_range"):
        start = 0.0  # As in Python's range(), a single bound is the end.
    positions = layer.positions(layer.op("ReduceProd", layer.sizes(layer.out_dims)))
    steps = layer.cast(layer.op("Div", positions, [layer.option("repeat")]), np.float64)
    values = layer.op("Add", layer.op("Mul", steps, np.array(step)), np.array(start))
    return layer.reshaped(layer.cast(values, layer.out_dtype))


def _transpose(layer: Layer) -> Value:
    order = layer.option("axes") or reversed(range(layer.rank))
    return layer.op("Transpose", layer.x, perm=[axis % layer.rank for axis in order])


def _swap_axes(layer: Layer) -> Value:
    order, first, second = list(range(layer.rank)), layer.axis("dim1"), layer.axis("dim2")
    order[first], order[second] = second, first
    return layer.op("Transpose", layer.x, perm=order)


def _stack(layer: Layer) -> Value:
    axis = layer.option("axis")
    return layer.op("Concat", *(layer.op("Unsqueeze", tensor, [axis]) for tensor in layer.inputs), axis=axis)


def _split(layer: Layer) -> list[Value]:
    axis, count = layer.axis(), layer.option("num_outputs") or layer.option("sections")
    if count:
        parts = layer.ops("Split", count, layer.x, axis=axis)
    else:
        starts = layer.entries("indices")
        parts = [layer.slice(layer.x, axis, start, stop) for start, stop in zip(starts, [*starts[1:], END])]
    return [layer.reshaped(part) for part in parts] if layer.option("squeeze_axis") else parts


def _slice(layer: Layer) -> Value:
    def entries(key: str) -> list[int | None]:
        return [*layer.node.entries(key), *[None] * layer.rank][: layer.rank]

    steps = [step or 1 for step in entries("step")]
    starts = [(0 if step > 0 else END) if start is None else start for start, step in zip(entries("begin"), steps)]
    stops = [(END if step > 0 else -END) if stop is None else stop for stop, step in zip(entries("end"), steps)]
    return layer.op("Slice", layer.x, starts, stops, list(range(layer.rank)), steps)


def _slice_like(layer: Layer) -> Value:
    axes = [axis % layer.rank for axis in layer.option("axes") or range(layer.rank)]
    stops = layer.op("Concat", *(layer.length(axis, 1) for axis in axes), axis=0)
    return layer.op("Slice", layer.x, [0] * len(axes), stops, axes)


def _crop(layer: Layer) -> Value:
    whole, *like = (layer.slice(layer.op("Shape", tensor), 0, 2) for tensor in layer.inputs)
    part = like[0] if like else layer.value(layer.entries("h_w"))
    starts = layer.value(layer.entries("offset"))
    if layer.option("center_crop"):
        starts = layer.op("Div", layer.op("Sub", whole, part), [2])
    return layer.op("Slice", layer.x, starts, layer.op("Add", starts, part), [2, 3])


def _crop_image(layer: Layer) -> Value:
    x, y, width, height = map(layer.option, ("x", "y", "width", "height"))
    return layer.op("Slice", layer.x, [y, x], [y + height, x + width], [-3, -2])


def _reverse(layer: Layer) -> Value:
    axes = layer.entries("axis")
    return layer.op("Slice", layer.x, [END] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))


def _tile(layer: Layer) -> Value:
    rank, counts = len(layer.out_dims), layer.entries("reps")
    x = layer.op("Unsqueeze", layer.x, list(range(rank - layer.rank))) if rank > layer.rank else layer.x
    return layer.op("Tile", x, [1] * (rank - len(counts)) + counts)


def _repeat(layer: Layer) -> Value:
    x, axis = along_axis(layer)
    counts = [1] * (len(layer.out_dims) + 1)
    counts[axis + 1] = layer.option("repeats")
    return layer.reshaped(layer.op("Tile", layer.op("Unsqueeze", x, [axis + 1]), counts))


def _pad(layer: Layer) -> Value:
    widths = layer.entries("pad_width")
    return layer.op(
        "Pad", layer.x, widths[::2] + widths[1::2], layer.number("constant_value"), mode=layer.option("mode")
    )


def _where(layer: Layer) -> Value:
    condition = layer.input_as(0, bool)
    if extra := list(range(layer.rank, len(layer.out_dims))):  # A vector chooses whole rows.
        condition = layer.op("Unsqueeze", condition, extra)
    return layer.op("Where", condition, *layer.inputs[1:])


def _indices(layer: Layer, position: int, length: Value) -> Value:
    """An input as indices into an axis. MXNet clips them to it, or wraps them around."""
    indices, size = layer.input_as(position, np.int64), layer.op("Squeeze", length)
    if layer.option("mode") in (None, "clip"):
        return layer.op("Clip", indices, np.array(0), layer.op("Sub", size, np.array(1)))
    return layer.op("Mod", indices, size)


def _take(layer: Layer) -> Value:
    axis = layer.axis()
    return layer.op("Gather", layer.x, _indices(layer, 1, layer.length(axis)), axis=axis)


def _embedding(layer: Layer) -> Value:
    return layer.op("Gather", layer.inputs[1], _indices(layer, 0, layer.length(0, 1)))


def _pick(layer: Layer) -> Value:
    axis, dims = layer.axis(), layer.dims()
    indices = layer.reshaped(_indices(layer, 1, layer.length(axis)), [*dims[:axis], (1,), *dims[axis + 1 :]])
    return layer.reshaped(layer.op("GatherElements", layer.x, indices, axis=axis))


def _coordinates(layer: Layer) -> Value:
    """MXNet has the coordinates of a position along the first axis, and ONNX along the last."""
    return layer.move_axis(layer.input_as(1, np.int64), 0, -1, len(layer.dims(1)))


def _one_hot(layer: Layer) -> Value:
    indices = layer.op("Unsqueeze", layer.input_as(0, np.int64), [-1])
    hot = layer.op("Equal", indices, layer.positions([layer.option("depth")]))  # OneHot would wrap -1 around.
    on, off = np.array(layer.number("on_value")), np.array(layer.number("off_value"))
    return layer.cast(layer.op("Where", hot, on, off), layer.out_dtype)


def _unchanged(layer: Layer) -> Value:
    return layer.x


def _casts(layer: Layer) -> list[Value]:
    return [layer.input_as(position, layer.out_dtype) for position in range(len(layer.inputs))]


_COPIES = ("_copy", "BlockGrad", "cast_storage", "IdentityAttachKLSparseReg", "_contrib_gradientmultiplier")

OPERATORS: Mapping[str, Translation] = {
    **dict.fromkeys([*_COPIES, "_identity_with_attr_like_rhs"], _unchanged),
    **dict.fromkeys(["Cast", "amp_cast", "amp_multicast"], _casts),
    **dict.fromkeys(["_zeros", "_zeros_without_dtype", "zeros_like"], partial(filled, value=0)),
    **dict.fromkeys(["_ones", "ones_like"], partial(filled, value=1)),
    "_full": lambda layer: filled(layer, layer.number("value")),
    **dict.fromkeys(["_arange", "_contrib_arange_like"], _arange),
    **dict.fromkeys(["_eye", "_linspace"], precomputed),
    "shape_array": lambda layer: layer.op("Shape", layer.x),
    "size_array": lambda layer: layer.reshaped(layer.op("Size", layer.x)),
    **dict.fromkeys(["Reshape", "reshape_like", "expand_dims", "squeeze"], lambda layer: layer.reshaped(layer.x)),
    "Flatten": lambda layer: layer.op("Flatten", layer.x),
    **dict.fromkeys(["broadcast_to", "broadcast_axis", "broadcast_like"], lambda layer: layer.expanded(layer.x)),
    "transpose": _transpose,
    "SwapAxis": _swap_axes,
    "depth_to_space": lambda layer: layer.op("DepthToSpace", layer.x, blocksize=layer.option("block_size")),
    "space_to_depth": lambda layer: layer.op("SpaceToDepth", layer.x, blocksize=layer.option("block_size")),
    "Concat": lambda layer: layer.op("Concat", *layer.inputs, axis=layer.axis("dim")),
    "_rnn_param_concat": lambda layer: layer.op("Concat", *layer.inputs, axis=0),
    "stack": _stack,
    **dict.fromkeys(["SliceChannel", "_split_v2"], _split),
    "slice": _slice,
    "slice_axis": lambda layer: layer.slice(layer.x, layer.axis(), layer.option("begin"), layer.option("end") or END),
    "slice_like": _slice_like,
    "Crop": _crop,
    "_image_crop": _crop_image,
    "reverse": _reverse,
    "tile": _tile,
    "repeat": _repeat,
    "Pad": _pad,
    "where": _where,
    "take": _take,
    **dict.fromkeys(["Embedding", "_contrib_SparseEmbedding"], _embedding),
    **dict.fromkeys(["pick", "batch_take"], _pick),
    "gather_nd": lambda layer: layer.reshaped(layer.op("GatherND", layer.x, _coordinates(layer))),
    "scatter_nd": lambda layer: layer.op("ScatterND", filled(layer, 0), _coordinates(layer), layer.x),
    "one_hot": _one_hot,
}
