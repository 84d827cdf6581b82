"""Corrections of convolutions, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, fixed, has_gradient, on_onednn, part
from mxtrain.graph import traits, windows
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule
from mxtrain.runtime.cpu import vector_width


def _per_axis(node: Node, key: str) -> np.ndarray:
    return np.array(windows.per_axis(node, key))


def _has_channels_last(node: Node, facts: Facts) -> bool:
    """Only cuDNN has convolutions with the channels last."""
    return facts.setting.on_cpu and windows.channel_axis(node) != 1


def _with_channels_first(node: Node, facts: Facts) -> Tensor:
    last = len(facts.shapes[node.inputs[0]]) - 1
    moved = [op("transpose", tensor, axes=(0, last, *range(1, last))) for tensor in node.inputs[:2]]
    return op("transpose", changed(node, moved + node.inputs[2:], layout=None), axes=(0, *range(2, last + 1), 1))


def _has_target_shape(node: Node, facts: Facts) -> bool:
    """Deconvolution gives oneDNN the options `pad` and `adj`, and not the padding that the target calls for."""
    return facts.setting.on_cpu and windows.has_target_shape(node)


def _with_explicit_padding(node: Node, facts: Facts) -> Tensor:
    span = (_per_axis(node, "kernel") - 1) * _per_axis(node, "dilate") + 1
    full = np.subtract(facts.shapes[node.inputs[0]][2:], 1) * _per_axis(node, "stride") + span
    pad, adj = windows.padding_for_target(full.tolist(), facts.shapes[Tensor(node)][2:])
    return changed(node, target_shape=None, pad=pad, adj=adj)


def _needs_onednn_deconvolution(node: Node, facts: Facts) -> bool:
    """Outside oneDNN, Deconvolution has no 3-D, and misplaces pixels if it has both a stride and a dilation."""
    stride, dilate = _per_axis(node, "stride"), _per_axis(node, "dilate")
    is_beyond = len(stride) == 3 or (stride.max() > 1 and dilate.max() > 1)
    return is_beyond and facts.setting.on_cpu and not on_onednn(node, facts)


def _has_shared_or_computed_weight(node: Node, facts: Facts) -> bool:
    """Deconvolution relabels the layout of its weight and that gradient, which fails if anything else uses them."""
    weight = node.inputs[1]
    is_summed = facts.setting.is_call or weight.node.name in facts.setting.accumulated
    may_be_shared = is_summed and weight.node in facts.differentiated
    is_own = weight.node.is_variable and len(facts.readers[weight]) == 1 and not may_be_shared
    return not is_own and on_onednn(node, facts)


def _has_one_filter_per_group(node: Node, facts: Facts) -> bool:
    """With one filter for each group, Deconvolution's backward pass fails to reorder the relabelled weight."""
    channels, filters, *_ = facts.shapes[node.inputs[1]]
    is_blocked = channels // node.option("num_group") % 8 == 0
    return filters == 1 and is_blocked and has_gradient(node.inputs[0].node, facts) and on_onednn(node, facts)


def _overhangs_depth_on_both_sides(node: Node, facts: Facts) -> bool:
    """With AVX-512, the weight's gradient is wrong if one stride leads from the front padding into the back padding."""
    if len(node.option("kernel")) != 3 or not has_gradient(node.inputs[1].node, facts):
        return False
    kernel, stride, dilate = (_per_axis(node, key)[0] for key in ("kernel", "stride", "dilate"))
    pad = _per_axis(node, "pad")[0]
    depth = facts.shapes[node.inputs[0] if node.op == "Convolution" else Tensor(node)][2]
    start = -pad % stride  # Of the first window that is clear of the front padding
    overhangs = start + (kernel - 1) * dilate >= depth
    return bool(pad and stride > 1 and overhangs) and vector_width() == 16 and on_onednn(node, facts)


def _with_depth_padded_first(node: Node, facts: Facts) -> Tensor:
    depth, *others = _per_axis(node, "pad").tolist()
    padded = op("Pad", node.inputs[0], mode="constant", pad_width=(0, 0, 0, 0, depth, depth, 0, 0, 0, 0))
    return changed(node, [padded, *node.inputs[1:]], pad=(0, *others))


def _added_up(patches: Tensor, sizes: Sequence[int], window: Mapping[str, object]) -> Tensor:
    return changed(op("col2im", patches, output_size=sizes).node, None, "", **window)


def _as_patches(node: Node, facts: Facts) -> Tensor:
    """A 1x1 convolution turns each pixel into a patch, and col2im adds the patches up."""
    x, weight, *bias = node.inputs
    groups, (channels, filters, *kernel) = node.option("num_group"), facts.shapes[weight]
    weight = op("SwapAxis", op("Reshape", weight, shape=(groups, channels // groups, -1)), dim1=1, dim2=2)
    inputs = op("Reshape", x, shape=(0, 0, -1)), op("Reshape", weight, shape=(-1, channels // groups, 1))
    count, sizes = groups * filters * math.prod(kernel), facts.shapes[Tensor(node)][2:]
    patches = op("Convolution", *inputs, kernel=(1,), num_filter=count, num_group=groups, no_bias=True)

    # col2im takes exactly two axes. So the first of an odd number goes last, beside all the others as one.
    window = {key: windows.per_axis(node, key) for key in ("kernel", "stride", "dilate", "pad")}
    if len(kernel) == 3:
        depth, area = facts.shapes[x][2], math.prod(facts.shapes[x][3:])
        planes = op("Reshape", patches, shape=(0, -1, math.prod(kernel[1:]), depth, area))
        patches = op("Reshape", op("SwapAxis", planes, dim1=2, dim2=3), shape=(0, -1, area))
    if len(kernel) > 1:
        patches = _added_up(patches, sizes[-2:], {key: window[key][-2:] for key in window})
    if len(kernel) != 2:
        patches = op("Reshape", patches, shape=(0, groups * filters * kernel[0], -1))
        first = {key: (window[key][0], windows.NEUTRAL[key]) for key in window}
        patches = _added_up(patches, (sizes[0], math.prod(sizes[1:])), first)
    image = op("Reshape", patches, shape=(0, 0, *sizes))
    return op("broadcast_add", image, op("Reshape", bias[0], shape=(-1, *[1] * len(kernel)))) if bias else image


def _has_kernel_of_another_rank(node: Node, facts: Facts) -> bool:
    """Global pooling ignores the kernel's size, but not its number of axes."""
    rank = len(node.option("kernel"))
    return node.option("global_pool") and rank > 0 and rank != len(facts.shapes[node.inputs[0]]) - 2


def _without_window(node: Node, facts: Facts) -> Tensor:
    return changed(node, kernel=(1,) * (len(facts.shapes[node.inputs[0]]) - 2), stride=None, pad=None)


def _averages_an_overhang(node: Node, facts: Facts) -> bool:
    """Average pooling divides an overhanging window by its part inside the image, but backward by the whole window."""
    is_full_average = node.option("pool_type") == "avg" and node.option("pooling_convention") == "full"
    if not is_full_average or node.option("global_pool") or windows.channel_axis(node) != 1:
        return False
    room = facts.shapes[node.inputs[0]][2:] + 2 * _per_axis(node, "pad") - _per_axis(node, "kernel")
    return bool(np.any(room % _per_axis(node, "stride"))) and has_gradient(node, facts) and on_onednn(node, facts)


def _sum_over_size(node: Node, facts: Facts) -> Tensor:
    """Sum pooling never goes to oneDNN. Pooling an image of ones gives each window's divisor."""
    ones = fixed(op("ones_like", part(part(node.inputs[0], 0, 0, 1), 1, 0, 1)))
    pixels = op("_maximum_scalar", changed(node, [ones], pool_type="sum"), scalar=1)
    shares = fixed(op("elemwise_div", changed(node, [ones]), pixels))
    return op("broadcast_mul", changed(node, pool_type="sum"), shares)


def _shrunk_to_one_pixel(node: Node, facts: Facts) -> list[int]:
    return [axis for axis in (2, 3) if facts.shapes[Tensor(node)][axis] == 1 < facts.shapes[node.inputs[0]][axis]]


def _misses_the_centre(node: Node, facts: Facts) -> bool:
    """Resized to one pixel without `align_corners`, an image should give its centre. MXNet takes its first pixel."""
    return not node.option("align_corners") and bool(_shrunk_to_one_pixel(node, facts))


def _from_the_centre(node: Node, facts: Facts) -> Tensor:
    x = node.inputs[0]
    for axis in _shrunk_to_one_pixel(node, facts):
        size = facts.shapes[node.inputs[0]][axis]
        x = op("mean", part(x, axis, (size - 1) // 2, size // 2 + 1), axis=axis, keepdims=True)
    height, width = facts.shapes[Tensor(node)][2:]
    return op(node.op, x, height=height, width=width, align_corners=False)


RULES = (
    Rule(traits.CONVOLUTION, _has_channels_last, _with_channels_first),
    Rule({"Deconvolution"}, _has_target_shape, _with_explicit_padding),
    Rule({"Deconvolution"}, _needs_onednn_deconvolution, _as_patches),
    Rule({"Deconvolution"}, _has_shared_or_computed_weight, _as_patches),
    Rule({"Deconvolution"}, _has_one_filter_per_group, _as_patches),
    Rule({"Deconvolution"}, _overhangs_depth_on_both_sides, _as_patches),
    Rule({"Convolution"}, _overhangs_depth_on_both_sides, _with_depth_padded_first),
    Rule({"Pooling"}, _has_kernel_of_another_rank, _without_window),
    Rule({"Pooling"}, _averages_an_overhang, _sum_over_size),
    Rule({"_contrib_BilinearResize2D"}, _misses_the_centre, _from_the_centre),
)
