"""Dense layers, convolutions, pooling and dropout."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.registry import Operator
from mxtrain.graph.windows import padding_for_target


def fully_connected(data: Tensor, weight: Tensor, bias: Tensor | None = None, *, flatten: bool = True) -> Tensor:
    if flatten and data.ndim != 2:
        data = data.flatten(1) if data.ndim > 2 else data.unsqueeze(1)
    return F.linear(data, weight, bias if bias is None or bias.ndim == 1 else bias.flatten())


def channels_first(data: Tensor, layout: str) -> Tensor:
    return data.movedim(-1, 1) if layout.endswith("C") else data


def in_layout(data: Tensor, layout: str) -> Tensor:
    return data.movedim(1, -1) if layout.endswith("C") else data


def convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: tuple[int, ...] = (),
    pad: tuple[int, ...] = (),
    dilate: tuple[int, ...] = (),
    num_group: int = 1,
    layout: str = "",
) -> Tensor:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
    data, weight = channels_first(data, layout), channels_first(weight, layout)
    output = convolve(data, weight, bias, stride=stride or 1, padding=pad or 0, dilation=dilate or 1, groups=num_group)
    return in_layout(output, layout)


def pad_ends(data: Tensor, before: list[int], after: list[int], value: float = 0.0) -> Tensor:
    """Pad the last axes, or cut them where a number is negative."""
    return F.pad(data, [size for pair in zip(before[::-1], after[::-1]) for size in pair], value=value)


def deconvolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: tuple[int, ...] = (),
    pad: tuple[int, ...] = (),
    dilate: tuple[int, ...] = (),
    adj: tuple[int, ...] = (),
    target_shape: tuple[int, ...] = (),
    num_group: int = 1,
    layout: str = "",
) -> Tensor:
    rank = weight.ndim - 2
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
    data, weight = channels_first(data, layout), channels_first(weight, layout)
    stride, pad, adj = stride or (1,) * rank, pad or (0,) * rank, adj or (0,) * rank
    if not any(target_shape) and all(extra < step for extra, step in zip(adj, stride)):
        output = convolve(
            data, weight, bias, stride=stride, padding=pad, output_padding=adj, groups=num_group, dilation=dilate or 1
        )
        return in_layout(output, layout)
    output = convolve(data, weight, stride=stride, groups=num_group, dilation=dilate or 1)
    if any(target_shape):
        pad, adj = padding_for_target(output.shape[2:], target_shape)
    output = pad_ends(output, [-size for size in pad], [extra - size for extra, size in zip(adj, pad)])
    return in_layout(output if bias is None else output + bias.reshape(-1, *[1] * rank), layout)


def lp_root(sums: Tensor, p_value: int) -> Tensor:
    """An odd root keeps the sign, and the gradient at 0 is 0."""
    return sums if p_value == 1 else sums.sign() * torch.where(sums == 0, 1, sums.abs()) ** (1 / p_value)


def pool_globally(data: Tensor, pool_type: str, p_value: int) -> Tensor:
    rank = data.ndim - 2
    axes = tuple(range(2, data.ndim))
    if pool_type == "max":
        # Adaptive max pooling has no deterministic backward pass on a GPU.
        return data.flatten(2).max(2).values.unflatten(1, (-1, *[1] * rank))
    if pool_type == "lp":
        return lp_root((data**p_value).sum(axes, keepdim=True), p_value)
    return data.mean(axes, keepdim=True) if pool_type == "avg" else data.sum(axes, keepdim=True)


def pool_padded(
    data: Tensor,
    kernel: tuple[int, ...],
    stride: tuple[int, ...],
    pad: tuple[int, ...],
    pool_type: str,
    full: bool,
    count_include_pad: bool,
) -> Tensor:
    """Pad by hand, since PyTorch limits padding to half a window and drops a last window that starts in it."""
    before, after = list(pad), list(pad)
    for axis, size in enumerate(data.shape[2:] if full else ()):
        after[axis] += (kernel[axis] - size - 2 * pad[axis]) % stride[axis]
    if pool_type == "max":
        padded = pad_ends(data, before, after, torch.finfo(data.dtype).min)
        return (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(kernel) - 1](padded, kernel, stride)
    average = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1]
    means = average(pad_ends(data, before, after), kernel, stride)
    if pool_type != "avg":
        return means * math.prod(kernel)
    counted = pad_ends(torch.ones_like(data[:1, :1]), before, before, float(count_include_pad))
    counted = pad_ends(counted, [0] * len(kernel), [end - start for start, end in zip(before, after)])
    shares = average(counted, kernel, stride)
    return means / torch.where(shares > 0, shares, 1)


def pooling(
    data: Tensor,
    *,
    kernel: tuple[int, ...] = (),
    stride: tuple[int, ...] = (),
    pad: tuple[int, ...] = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    count_include_pad: bool = True,
    p_value: int = 2,
    layout: str = "",
) -> Tensor:
    data = channels_first(data, layout)
    if global_pool:
        return in_layout(pool_globally(data, pool_type, p_value), layout)
    rank, full = len(kernel), pooling_convention == "full"
    stride, pad = stride[:rank] or (1,) * rank, pad[:rank] or (0,) * rank
    if pooling_convention == "same":  # MXNet has it for 1-D max pooling alone, and pads at the end.
        data = F.pad(data, (0, kernel[0] - 1), value=torch.finfo(data.dtype).min)
    alike = all(2 * edge <= size and (not full or step + edge <= size) for size, step, edge in zip(kernel, stride, pad))
    if alike and pool_type == "max":
        output = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[rank - 1](data, kernel, stride, pad, ceil_mode=full)
    elif alike and pool_type == "avg" and rank < 3:
        average = (F.avg_pool1d, F.avg_pool2d)[rank - 1]
        output = average(data, kernel, stride, pad, ceil_mode=full, count_include_pad=count_include_pad)
    elif pool_type == "lp":
        output = lp_root(pool_padded(data**p_value, kernel, stride, pad, "sum", full, True), p_value)
    else:
        output = pool_padded(data, kernel, stride, pad, pool_type, full, count_include_pad)
    return in_layout(output, layout)


def window_means(size: int, bins: int, like: Tensor) -> Tensor:
    """The (size, bins) matrix that averages the windows of adaptive pooling."""
    pixels, edges = torch.arange(size, device=like.device)[:, None], torch.arange(bins + 1, device=like.device) * size
    inside = (pixels >= edges[:-1] // bins) & (pixels * bins < edges[1:])
    return inside.to(like.dtype) / inside.sum(0)


def adaptive_average_pooling(data: Tensor, *, output_size: tuple[int, ...] = ()) -> Tensor:
    height, width = output_size if len(output_size) == 2 else (max(output_size, default=1),) * 2
    if torch.are_deterministic_algorithms_enabled():  # PyTorch's own would raise in the backward pass, on a GPU.
        return window_means(data.shape[2], height, data).mT @ data @ window_means(data.shape[3], width, data)
    return F.adaptive_avg_pool2d(data, (height, width))


def dropout(
    data: Tensor, *, p: float = 0.5, mode: str = "training", axes: tuple[int, ...] = (), training: bool
) -> Tensor:
    """Positions along `axes` are kept or dropped together."""
    if p == 0:
        return data
    active = True if mode == "always" else training
    if not axes:
        return F.dropout(data, p, active)
    shape = [1 if axis in axes or axis - data.ndim in axes else size for axis, size in enumerate(data.shape)]
    return data * F.dropout(data.new_ones(shape), p, active)


OPERATORS: Mapping[str, Operator] = {
    "FullyConnected": fully_connected,
    "Convolution": convolution,
    "Convolution_v1": convolution,
    "Deconvolution": deconvolution,
    "Pooling": pooling,
    "Pooling_v1": pooling,
    "_contrib_AdaptiveAvgPooling2D": adaptive_average_pooling,
    "Dropout": dropout,
}
