"""NumPy formulas of the operators that slide over, resize or search an image."""

from __future__ import annotations

import functools
import math

import numpy as np


def _in_any_layout(function):
    """For a formula whose first two inputs and output have their channels on axis 1."""

    @functools.wraps(function)
    def formula(*inputs, layout="NC", **options):
        if layout.startswith("NC"):
            return function(*inputs, **options)
        moved = [np.moveaxis(tensor, -1, 1) for tensor in inputs[:2]]
        return np.moveaxis(function(*moved, *inputs[2:], **options), 1, -1)

    return formula


def _taps(kernel, stride, dilate, sizes):
    """For each position in the kernel: its index, and the index of the pixels that it touches."""
    stride, dilate = stride or [1] * len(kernel), dilate or [1] * len(kernel)
    for tap in np.ndindex(*kernel):
        starts = np.multiply(tap, dilate)
        yield (..., *tap), (..., *map(slice, starts, starts + np.multiply(np.subtract(sizes, 1), stride) + 1, stride))


def _plus_bias(output, bias):
    return output + np.reshape(bias, (-1,) + (1,) * (output.ndim - 2))


@_in_any_layout
def convolution(x, weight, bias=0, *, kernel, stride=(), dilate=(), pad=(), num_group=1, **_):
    x = np.pad(x, [(0, 0), (0, 0), *((size, size) for size in pad or [0] * len(kernel))])
    sizes = (x.shape[2:] - np.subtract(kernel, 1) * (dilate or 1) - 1) // (stride or 1) + 1
    x = x.reshape(len(x), num_group, -1, *x.shape[2:])
    weight = weight.reshape(num_group, -1, *weight.shape[1:])
    taps = _taps(kernel, stride, dilate, sizes)
    output = sum(np.einsum("ngc...,gfc->ngf...", x[pixels], weight[tap]) for tap, pixels in taps)
    return _plus_bias(output.reshape(len(x), -1, *sizes), bias)


@_in_any_layout
def deconvolution(x, weight, bias=0, *, kernel, stride=(), dilate=(), pad=(), adj=(), num_group=1, **options):
    sizes = x.shape[2:]
    full = np.subtract(sizes, 1) * (stride or 1) + np.subtract(kernel, 1) * (dilate or 1) + 1
    pad, adj = np.array(pad or [0] * len(kernel)), adj or 0
    if any(options.get("target_shape", ())):
        pad, adj = (full - options["target_shape"] + 1) // 2, (full - options["target_shape"]) % 2
    x = x.reshape(len(x), num_group, -1, *sizes)
    weight = weight.reshape(num_group, -1, *weight.shape[1:])
    output = np.zeros((len(x), num_group, weight.shape[2], *(full + adj)))
    for tap, pixels in _taps(kernel, stride, dilate, sizes):
        output[pixels] += np.einsum("ngc...,gcf->ngf...", x, weight[tap])
    output = output[(..., *map(slice, pad, full + adj - pad))]
    return _plus_bias(output.reshape(len(x), -1, *output.shape[3:]), bias)


@_in_any_layout
def pooling(x, kernel=(), stride=(), pad=(), pool_type="max", pooling_convention="valid", **options):
    """A window that overhangs the padding is cut there. One that holds no pixel gives 0."""
    sizes = np.array(x.shape[2:])
    if options.get("global_pool"):
        kernel, stride, pad = sizes, 1, 0
    kernel, stride, pad = np.array(kernel), np.array(stride or 1), np.array(pad or 0)
    counts = (np.floor if pooling_convention == "valid" else np.ceil)((sizes + 2 * pad - kernel) / stride) + 1
    output = np.zeros(x.shape[:2] + tuple(counts.astype(int)))
    for position in np.ndindex(*output.shape[2:]):
        start = position * stride - pad
        end = np.minimum(start + kernel, sizes + pad)
        window = x[(..., *map(slice, np.maximum(start, 0), end))].reshape(*x.shape[:2], -1)
        if not window.size:
            continue
        if pool_type == "max":
            value = window.max(2)
        elif pool_type == "avg":
            value = window.sum(2) / (
                math.prod(end - start) if options.get("count_include_pad", True) else window.shape[2]
            )
        else:
            power = options.get("p_value", 1)
            total = (window**power).sum(2)
            value = np.sign(total) * abs(total) ** (1 / power)
        output[(..., *position)] = value
    return output


def adaptive_average(x, output_size, **_):
    for axis, count in zip((2, 3), np.broadcast_to(output_size, 2)):
        size = x.shape[axis]
        windows = [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]
        x = np.stack([x.take(window, axis).mean(axis) for window in windows], axis)
    return x


def _interpolated(x, positions, axis):
    weights = np.maximum(0, 1 - abs(np.clip(positions, 0, x.shape[axis] - 1)[:, None] - np.arange(x.shape[axis])))
    return np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)


def resize(x, like=None, height=1, width=1, align_corners=True, **options):
    if "scale_height" in options:
        height, width = x.shape[2] * options["scale_height"], x.shape[3] * options["scale_width"]
    for axis, count in zip((2, 3), (height, width) if like is None else like.shape[2:]):
        centres = (np.arange(count) + 0.5) * x.shape[axis] / count - 0.5
        x = _interpolated(x, np.linspace(0, x.shape[axis] - 1, count) if align_corners else centres, axis)
    return x


def upsampling(*inputs, scale, sample_type, multi_input_mode="concat", **_):
    if sample_type == "bilinear":
        window = {"kernel": inputs[1].shape[2:], "stride": (scale, scale), "pad": (scale // 2, scale // 2)}
        return deconvolution(*inputs, num_group=inputs[0].shape[1], **window)
    factors = [inputs[0].shape[2] * scale // x.shape[2] for x in inputs]
    larger = [x.repeat(factor, 2).repeat(factor, 3) for x, factor in zip(inputs, factors)]
    return np.concatenate(larger, 1) if multi_input_mode == "concat" else sum(larger)


def pad(x, mode, pad_width, constant_value=0, **_):
    value = {"constant_values": constant_value} if mode == "constant" else {}
    return np.pad(x, np.reshape(pad_width, (-1, 2)), mode, **value)


def crop(x, like=None, h_w=(), offset=(0, 0), center_crop=False, **_):
    size = np.array(h_w if like is None else like.shape[2:])
    start = (x.shape[2:] - size) // 2 if center_crop else np.array(offset)
    return x[(..., *map(slice, start, start + size))]


def roi_align(x, regions, pooled_size, spatial_scale, sample_ratio=-1, aligned=False, **_):
    pooled = []
    for row, *corners in regions:
        left, top, right, bottom = np.multiply(corners, spatial_scale) - aligned / 2
        patch = x[int(row)]
        for axis, start, end, bins in [(1, top, bottom, pooled_size[0]), (2, left, right, pooled_size[1])]:
            extent = end - start if aligned else max(end - start, 1)
            samples = sample_ratio if sample_ratio > 0 else math.ceil(extent / bins)
            positions = start + (np.arange(bins * samples) + 0.5) * extent / bins / samples
            inside = (positions >= -1) & (positions <= patch.shape[axis])
            sampled = np.moveaxis(_interpolated(patch, positions, axis), axis, -1) * inside
            patch = np.moveaxis(sampled.reshape(*sampled.shape[:2], bins, samples).mean(3), -1, axis)
        pooled.append(patch)
    return np.array(pooled)


def anchors(x, sizes, ratios=(1,), clip=False, steps=(), offsets=(0.5, 0.5), **_):
    height, width = x.shape[2:]
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = np.array([(size * ratio**0.5 * height / width, size / ratio**0.5) for size, ratio in kinds]) / 2
    centres = ((np.array(list(np.ndindex(height, width))) + offsets) * (steps or (1 / height, 1 / width)))[
        :, None, ::-1
    ]
    boxes = np.concatenate([centres - halves, centres + halves], 2).reshape(1, -1, 4)
    return boxes.clip(0, 1) if clip else boxes


def _overlap(first, second):
    shared = np.prod(np.maximum(0, np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])))
    return shared / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - shared)


def suppress(x, overlap_thresh, valid_thresh=0, topk=-1, force_suppress=False, **_):
    """Each row of `x` lists boxes as class, score and corners."""
    output = np.full_like(x, -1)
    for boxes, result in zip(x, output):
        kept = []
        for box in sorted(boxes[boxes[:, 1] > valid_thresh], key=lambda box: -box[1])[: topk if topk > 0 else None]:
            rivals = [other for other in kept if force_suppress or other[0] == box[0]]
            if all(_overlap(box[2:], other[2:]) <= overlap_thresh for other in rivals):
                kept.append(box)
        result[: len(kept)] = kept
    return output


def detections(scores, offsets, anchors, nms_threshold, nms_topk, force_suppress, **_):
    """MXNet leaves gaps between the boxes that it keeps. The cases close them, as this does."""
    offsets = offsets.reshape(len(scores), -1, 4) * (0.1, 0.1, 0.2, 0.2)
    sizes = anchors[..., 2:] - anchors[..., :2]
    centres, halves = anchors[..., :2] + sizes * (0.5 + offsets[..., :2]), sizes * np.exp(offsets[..., 2:]) / 2
    found = np.stack([scores[:, 1:].argmax(1), scores[:, 1:].max(1)], 2)
    boxes = np.concatenate([found, (centres - halves).clip(0, 1), (centres + halves).clip(0, 1)], 2)
    return suppress(boxes, nms_threshold, 0.01, nms_topk, force_suppress)


FORMULAS = {
    "Convolution": convolution,
    "Crop": crop,
    "Deconvolution": deconvolution,
    "Pad": pad,
    "Pooling": pooling,
    "UpSampling": upsampling,
    "_contrib_AdaptiveAvgPooling2D": adaptive_average,
    "_contrib_BilinearResize2D": resize,
    "_contrib_MultiBoxDetection": detections,
    "_contrib_MultiBoxPrior": anchors,
    "_contrib_ROIAlign": roi_align,
    "_contrib_box_nms": suppress,
}
