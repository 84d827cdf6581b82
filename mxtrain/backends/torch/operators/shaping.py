"""Operators that move values without changing them: reshapes, slices, joins and padding."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.registry import Operator


def reshaped_sizes(old: tuple[int, ...], shape: tuple[int, ...], reverse: bool) -> tuple[int, ...]:
    """In `shape`, 0 copies a size, -1 is inferred, -2 copies the rest, -3 merges two axes, and -4 splits one."""
    if all(code > 0 or code == -1 for code in shape):
        return shape
    order = -1 if reverse else 1
    source, codes, sizes = list(old)[::order], list(shape)[::order], []
    while codes:
        code = codes.pop(0)
        used = {-2: len(source), -3: 2}.get(code, 1)
        if code in (0, -2):
            sizes += source[:used]
        elif code == -3:
            sizes.append(source[0] * source[1])
        elif code == -4:
            first, second = codes.pop(0), codes.pop(0)
            sizes += [source[0] // second if first == -1 else first, source[0] // first if second == -1 else second]
        else:
            sizes.append(code)
        source = source[used:]
    return tuple(sizes[::order])


def reshape(data: Tensor, *, shape: tuple[int, ...], reverse: bool = False) -> Tensor:
    return data.reshape(reshaped_sizes(data.shape, shape, reverse))


def reshape_like(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_begin: int = 0,
    lhs_end: int | None = None,
    rhs_begin: int = 0,
    rhs_end: int | None = None,
) -> Tensor:
    if (lhs_begin, lhs_end, rhs_begin, rhs_end) == (0, None, 0, None):
        return lhs.reshape_as(rhs)
    rest = () if lhs_end is None else lhs.shape[lhs_end:]
    return lhs.reshape(*lhs.shape[:lhs_begin], *rhs.shape[rhs_begin:rhs_end], *rest)


def flatten(data: Tensor) -> Tensor:
    return data.flatten(1) if data.ndim > 1 else data.unsqueeze(1)


def expand_dims(data: Tensor, *, axis: int) -> Tensor:
    return data.unsqueeze(axis)


def squeeze(data: Tensor, *, axis: tuple[int, ...] = ()) -> Tensor:
    if not axis:
        return torch.atleast_1d(data.squeeze())
    return data.squeeze(axis) if len(axis) < data.ndim else data.reshape(1)


def transpose(data: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    return data.permute(axes or tuple(reversed(range(data.ndim))))


def swap_axes(data: Tensor, *, dim1: int = 0, dim2: int = 0) -> Tensor:
    return data.transpose(dim1, dim2)


def flip(data: Tensor, *, axis: tuple[int, ...]) -> Tensor:
    return data.flip(axis)


def concat(*inputs: Tensor, dim: int = 1) -> Tensor:
    return torch.cat(inputs, dim)


def stack(*inputs: Tensor, axis: int = 0) -> Tensor:
    return torch.stack(inputs, axis)


def split(data: Tensor, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> tuple[Tensor, ...]:
    return data.unbind(axis) if squeeze_axis and data.ndim > 1 else data.chunk(num_outputs, axis)


def split_at(
    data: Tensor, *, indices: tuple[int, ...] = (), axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> tuple[Tensor, ...]:
    """`indices` are where the parts start, so the first is 0."""
    if squeeze_axis and data.ndim > 1:
        return data.unbind(axis)
    return data.tensor_split(sections or indices[1:], axis)


def forward_slices(
    begin: tuple[int | None, ...], end: tuple[int | None, ...], step: tuple[int | None, ...]
) -> tuple[slice, ...]:
    """PyTorch has no negative steps, so these slices are for a tensor whose axes with such a step are flipped."""
    parts = []
    for start, stop, stride in zip(begin, end, step or (None,) * len(begin)):
        if stride is not None and stride < 0:
            start, stop, stride = None if start is None else -1 - start, None if stop is None else -1 - stop, -stride
        parts.append(slice(start, stop, stride))
    return tuple(parts)


def slice_axes(
    data: Tensor,
    *,
    begin: tuple[int | None, ...],
    end: tuple[int | None, ...],
    step: tuple[int | None, ...] = (),
) -> Tensor:
    backwards = [axis for axis, stride in enumerate(step) if stride is not None and stride < 0]
    return (data.flip(backwards) if backwards else data)[forward_slices(begin, end, step)]


def assign_slice(
    data: Tensor,
    values: Tensor | float,
    *,
    begin: tuple[int | None, ...],
    end: tuple[int | None, ...],
    step: tuple[int | None, ...] = (),
) -> Tensor:
    backwards = [axis for axis, stride in enumerate(step) if stride is not None and stride < 0]
    output = data.flip(backwards) if backwards else data.clone()
    output[forward_slices(begin, end, step)] = values
    return output.flip(backwards) if backwards else output


def slice_axis(data: Tensor, *, axis: int, begin: int = 0, end: int | None = None) -> Tensor:
    return data[(slice(None),) * (axis % data.ndim) + (slice(begin, end),)]


def slice_like(data: Tensor, like: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    for axis in axes or range(data.ndim):
        data = data.narrow(axis, 0, like.shape[axis % data.ndim])
    return data


def crop_image(data: Tensor, *, x: int, y: int, width: int, height: int) -> Tensor:
    return data.narrow(-3, y, height).narrow(-2, x, width)


def crop(
    data: Tensor,
    like: Tensor | None = None,
    *,
    offset: tuple[int, ...] = (0, 0),
    h_w: tuple[int, ...] = (0, 0),
    center_crop: bool = False,
) -> Tensor:
    height, width = h_w if like is None else like.shape[2:]
    top, left = ((data.shape[2] - height) // 2, (data.shape[3] - width) // 2) if center_crop else offset
    return data.narrow(2, top, height).narrow(3, left, width)


def pad(data: Tensor, *, mode: str, pad_width: tuple[int, ...], constant_value: float = 0.0) -> Tensor:
    widths = [pad_width[2 * axis + side] for axis in range(data.ndim - 1, 1, -1) for side in (0, 1)]
    if mode == "constant":
        return F.pad(data, widths, value=constant_value)
    return F.pad(data, widths, "replicate" if mode == "edge" else "reflect")


def tile(data: Tensor, *, reps: tuple[int, ...]) -> Tensor:
    return data.tile(reps)


def repeat(data: Tensor, *, repeats: int, axis: int | None = None) -> Tensor:
    return data.repeat_interleave(repeats, axis)


def broadcast_to(data: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    return data.expand([size or -1 for size in shape])


def broadcast_axis(data: Tensor, *, axis: tuple[int, ...] = (), size: tuple[int, ...] = ()) -> Tensor:
    sizes = [-1] * data.ndim
    for index, length in zip(axis, size):
        sizes[index] = length
    return data.expand(sizes)


def broadcast_like(
    lhs: Tensor, rhs: Tensor, *, lhs_axes: tuple[int, ...] = (), rhs_axes: tuple[int, ...] = ()
) -> Tensor:
    if not lhs_axes:
        return lhs.expand_as(rhs)
    return broadcast_axis(lhs, axis=lhs_axes, size=tuple(rhs.shape[axis] for axis in rhs_axes))


def depth_to_space(data: Tensor, *, block_size: int) -> Tensor:
    """The channels are ordered (row, column, channel), not as in `F.pixel_shuffle`."""
    return F.pixel_shuffle(data.unflatten(1, (block_size**2, -1)).transpose(1, 2).flatten(1, 2), block_size)


def space_to_depth(data: Tensor, *, block_size: int) -> Tensor:
    return F.pixel_unshuffle(data, block_size).unflatten(1, (-1, block_size**2)).transpose(1, 2).flatten(1, 2)


def diag(data: Tensor, *, k: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return torch.diag(data, k) if data.ndim == 1 else data.diagonal(k, axis1, axis2)


def constant(values: list[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A short vector, filled on the device: a copy from the host would make the host wait."""
    return torch.stack([torch.full((), value, dtype=dtype, device=device) for value in values])


def shape_array(data: Tensor) -> Tensor:
    return constant(list(data.shape), torch.int64, data.device)


def size_array(data: Tensor) -> Tensor:
    return constant([math.prod(data.shape)], torch.int64, data.device)


OPERATORS: Mapping[str, Operator] = {
    "Reshape": reshape,
    "reshape_like": reshape_like,
    "Flatten": flatten,
    "expand_dims": expand_dims,
    "squeeze": squeeze,
    "transpose": transpose,
    "SwapAxis": swap_axes,
    "reverse": flip,
    "Concat": concat,
    "_rnn_param_concat": concat,
    "stack": stack,
    "SliceChannel": split,
    "_split_v2": split_at,
    "slice": slice_axes,
    "_slice_assign": assign_slice,
    "_slice_assign_scalar": assign_slice,
    "slice_axis": slice_axis,
    "slice_like": slice_like,
    "Crop": crop,
    "_image_crop": crop_image,
    "Pad": pad,
    "tile": tile,
    "repeat": repeat,
    "broadcast_to": broadcast_to,
    "broadcast_axis": broadcast_axis,
    "broadcast_like": broadcast_like,
    "depth_to_space": depth_to_space,
    "space_to_depth": space_to_depth,
    "diag": diag,
    "shape_array": shape_array,
    "size_array": size_array,
}
