"""Operators that resample images: resizing, warping, regions of interest and deformable convolution."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.backends.torch.operators.elementwise import add_n, round_half_away
from mxtrain.backends.torch.registry import Operator


def upsampling(*inputs: Tensor, scale: int, sample_type: str, multi_input_mode: str = "concat") -> Tensor:
    first = inputs[0]
    if sample_type == "bilinear":  # The second input is a weight.
        return F.conv_transpose2d(first, inputs[1], stride=scale, padding=scale // 2, groups=first.shape[1])
    if len(inputs) == 1:
        return F.interpolate(first, scale_factor=scale)
    outputs = [F.interpolate(data, (first.shape[2] * scale, first.shape[3] * scale)) for data in inputs]
    return add_n(*outputs) if multi_input_mode == "sum" else torch.cat(outputs, 1)


def resized_length(size: int, fixed: int, scale: float | None, mode: str) -> int:
    if mode.startswith("to_"):
        wrong_parity = size % 2 != ("odd" in mode)
        return size + wrong_parity * (1 if mode.endswith("up") else -1)
    if scale is None:
        return fixed
    odd = size % 2 if mode == "odd_scale" else 0
    return int((size - odd) * scale * (1 + 3e-8)) + odd  # MXNet multiplies in float32, where 0.29 * 100 is 29.


def bilinear_resize(
    data: Tensor,
    like: Tensor | None = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Tensor:
    if like is None:
        height = resized_length(data.shape[2], height, scale_height, mode)
        width = resized_length(data.shape[3], width, scale_width, mode)
    else:
        height, width = like.shape[2:]
    return F.interpolate(data, (height, width), mode="bilinear", align_corners=align_corners)


def grid_generator(data: Tensor, *, transform_type: str, target_shape: tuple[int, ...] = (0, 0)) -> Tensor:
    data = widened(data)
    if transform_type == "affine":
        y, x = [torch.linspace(-1, 1, size, dtype=data.dtype, device=data.device) for size in target_shape]
        matrix = data.reshape(-1, 2, 3, 1, 1)
        return matrix[:, :, 0] * x + matrix[:, :, 1] * y[:, None] + matrix[:, :, 2]
    y, x = [torch.arange(size, dtype=data.dtype, device=data.device) for size in data.shape[2:]]
    moved = (data[:, 0] + x) / (data.shape[3] - 1), (data[:, 1] + y[:, None]) / (data.shape[2] - 1)
    return torch.stack(moved, 1) * 2 - 1


def bilinear_sampler(data: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(data, grid.movedim(1, 3), align_corners=True)


def spatial_transformer(data: Tensor, matrix: Tensor, *, target_shape: tuple[int, ...]) -> Tensor:
    return bilinear_sampler(data, grid_generator(matrix, transform_type="affine", target_shape=target_shape))


def bilinear_bins(start: Tensor, length: Tensor, bins: int, size: int, sample_ratio: int) -> Tensor:
    """Along one axis, the weight of each pixel in each bin of each region: (regions, bins, size)."""
    width = (length / bins).reshape(-1, 1, 1)
    starts = start.reshape(-1, 1, 1) + torch.arange(bins, device=start.device).unsqueeze(1) * width
    if sample_ratio > 0:
        count, samples = torch.full_like(width, sample_ratio), torch.arange(sample_ratio, device=start.device)
    else:
        # Several samples in a bin lie over half a pixel apart, which bounds the number of them inside the image.
        count = width.ceil().clamp(min=1)
        skipped = ((-2 - starts) * count / width).floor().clamp(min=0).minimum(count - 1)
        samples = skipped + torch.arange(2 * size + 8, device=start.device)
    points = starts + (samples + 0.5) * width / count
    share = ((points >= -1) & (points <= size) & (samples < count)) / count
    points = points.nan_to_num().clamp(0, size - 1)
    lower, fraction = points.long(), points.frac()
    weights = points.new_zeros(points.shape[0], bins, size).scatter_add(2, lower, share * (1 - fraction))
    return weights.scatter_add(2, (lower + 1).clamp(max=size - 1), share * fraction)


def pool_regions(data: Tensor, images: Tensor, rows: Tensor, columns: Tensor, groups: tuple[int, int]) -> Tensor:
    """Weighted sums over bins. Bins fall into a grid of `groups`, each of which has channels of its own."""
    chosen = images.long().reshape(-1, 1, 1, 1) == torch.arange(data.shape[0], device=data.device).unsqueeze(1)
    rows, columns = (rows.unsqueeze(2) * chosen).to(data.dtype), columns.to(data.dtype)
    data = data.unflatten(1, (-1, *groups))
    lines = []
    for row in range(rows.shape[1]):  # One at a time, to bound the memory
        strips = torch.einsum("rnh,ncghw->rcgw", rows[:, row], data[:, :, row * groups[0] // rows.shape[1]])
        if groups[1] == 1:
            lines.append(strips[:, :, 0] @ columns.mT)
        else:
            group = torch.arange(columns.shape[1], device=data.device) * groups[1] // columns.shape[1]
            lines.append((strips[:, :, group] * columns.unsqueeze(1)).sum(3))
    return torch.stack(lines, 2)


def roi_align(
    data: Tensor,
    rois: Tensor,
    *,
    pooled_size: tuple[int, int],
    spatial_scale: float,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Tensor:
    corners = rois.detach()[:, 1:] * spatial_scale - (0.5 if aligned else 0)
    lengths = (corners[:, 2:] - corners[:, :2]).clamp(min=1e-6 if aligned else 1)
    rows = bilinear_bins(corners[:, 1], lengths[:, 1], pooled_size[0], data.shape[2], sample_ratio)
    columns = bilinear_bins(corners[:, 0], lengths[:, 0], pooled_size[1], data.shape[3], sample_ratio)
    return pool_regions(data, rois[:, 0], rows, columns, pooled_size if position_sensitive else (1, 1))


def whole_bins(start: Tensor, length: Tensor, bins: int, size: int, shift: Tensor | int = 0) -> Tensor:
    """Along one axis, whether each pixel is in each bin of each region: (regions, bins, size)."""
    edges = torch.arange(bins + 1, device=start.device) * (length / bins).unsqueeze(1) + start.unsqueeze(1)
    pixels = torch.arange(size, device=start.device) - shift
    return (pixels >= edges[:, :-1, None].floor()) & (pixels < edges[:, 1:, None].ceil())


def position_sensitive_pooling(
    data: Tensor, rois: Tensor, *, spatial_scale: float, pooled_size: int, group_size: int = 0
) -> Tensor:
    corners = round_half_away(rois.detach()[:, 1:])
    starts = corners[:, :2] * spatial_scale
    lengths = ((corners[:, 2:] + 1) * spatial_scale - starts).clamp(min=0.1)
    rows = whole_bins(starts[:, 1], lengths[:, 1], pooled_size, data.shape[2])
    columns = whole_bins(starts[:, 0], lengths[:, 0], pooled_size, data.shape[3])
    rows, columns = [inside / inside.sum(2, keepdim=True).clamp(min=1) for inside in (rows, columns)]
    return pool_regions(data, rois[:, 0], rows, columns, (group_size or pooled_size, group_size or pooled_size))


def roi_pooling(data: Tensor, rois: Tensor, *, pooled_size: tuple[int, int], spatial_scale: float) -> Tensor:
    corners = round_half_away(rois.detach()[:, 1:] * spatial_scale)
    lengths = (corners[:, 2:] - corners[:, :2] + 1).clamp(min=1)
    origin, images = torch.zeros_like(lengths[:, 0]), rois[:, 0].long()
    rows = whole_bins(origin, lengths[:, 1], pooled_size[0], data.shape[2], corners[:, 1, None, None])
    columns = whole_bins(origin, lengths[:, 0], pooled_size[1], data.shape[3], corners[:, 0, None, None])
    present = (images >= 0) & (images < data.shape[0])
    images = images.clamp(0, data.shape[0] - 1)

    # Find where each maximum lies without autograd, a line of pixels at a time, to bound the memory.
    with torch.no_grad():
        lowest = torch.finfo(data.dtype).min
        peaks = data.new_full((rois.shape[0], data.shape[1], pooled_size[0], data.shape[3]), lowest)
        peak_rows = torch.zeros_like(peaks, dtype=torch.int16)
        for row in range(data.shape[2]):
            line = data[images, :, row].unsqueeze(2)
            higher = (line > peaks) & rows[:, None, :, row, None]
            peaks, peak_rows = torch.where(higher, line, peaks), peak_rows.masked_fill(higher, row)
        x = torch.stack([peaks.masked_fill(~bin[:, None, None], lowest).argmax(3) for bin in columns.unbind(1)], 3)
        y = peak_rows.gather(3, x).long()
    channels = torch.arange(data.shape[1], device=data.device)
    filled = rows.any(2)[:, :, None] & columns.any(2)[:, None] & present[:, None, None]
    return data[images[:, None, None, None], channels[:, None, None], y, x].masked_fill(~filled.unsqueeze(1), 0)


def deformable_convolution(
    data: Tensor,
    offset: Tensor,
    *rest: Tensor,
    stride: tuple[int, ...] = (),
    dilate: tuple[int, ...] = (),
    pad: tuple[int, ...] = (),
    num_group: int = 1,
    num_deformable_group: int = 1,
    no_bias: bool = False,
) -> Tensor:
    """`rest` holds the mask of the modulated kind, the weight, and any bias."""
    *masks, weight = rest if no_bias else rest[:-1]
    bias = None if no_bias else rest[-1]
    stride, dilate, pad = stride or (1, 1), dilate or (1, 1), pad or (0, 0)
    rows, (height, width), kernel, size = data.shape[0], data.shape[2:], weight.shape[2:], offset.shape[2:]
    offset = widened(offset).reshape(-1, *kernel, 2, *size)
    taps = [torch.arange(kernel[axis], device=data.device) * dilate[axis] - pad[axis] for axis in (0, 1)]
    places = [torch.arange(size[axis], device=data.device) * stride[axis] for axis in (0, 1)]
    y = (offset[:, :, :, 0] + (taps[0][:, None, None, None] + places[0][:, None])).flatten(1, 3)
    x = (offset[:, :, :, 1] + (taps[1][:, None, None] + places[1])).flatten(1, 3)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], 3)
    groups = data.reshape(rows * num_deformable_group, -1, height, width)
    samples = F.grid_sample(groups, grid, padding_mode="zeros" if masks else "border", align_corners=False)
    factor = masks[0].reshape(y.shape) if masks else (y >= 0) & (y < height) & (x >= 0) & (x < width)
    columns = (samples * factor.unsqueeze(1)).reshape(rows, -1, *size)
    return F.conv2d(columns, weight.reshape(weight.shape[0], -1, 1, 1), bias, groups=num_group)


def im2col(
    data: Tensor,
    *,
    kernel: tuple[int, ...],
    stride: tuple[int, ...] = (),
    dilate: tuple[int, ...] = (),
    pad: tuple[int, ...] = (),
) -> Tensor:
    return F.unfold(data, kernel, dilate or 1, pad or 0, stride or 1)


OPERATORS: Mapping[str, Operator] = {
    "UpSampling": upsampling,
    "_contrib_BilinearResize2D": bilinear_resize,
    "GridGenerator": grid_generator,
    "BilinearSampler": bilinear_sampler,
    "SpatialTransformer": spatial_transformer,
    "_contrib_ROIAlign": roi_align,
    "_contrib_PSROIPooling": position_sensitive_pooling,
    "ROIPooling": roi_pooling,
    "_contrib_DeformableConvolution": deformable_convolution,
    "_contrib_ModulatedDeformableConvolution": deformable_convolution,
    "im2col": im2col,
}
