"""Activations in terms of oneDNN's kernels. MXNet's own branch on every value, and undo the blocked layout."""

from __future__ import annotations

import functools
import math

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, fixed
from mxtrain.backends.mxnet.rewrites.layouts import stays_blocked
from mxtrain.backends.mxnet.rewrites.nans import affine, is_normalised, is_trained_convolution, nan_channels, with_nan
from mxtrain.backends.mxnet.rewrites.work import is_large
from mxtrain.graph import kinds
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

# Added ahead of a ReLU, this lets the gradient through at exactly 0. Any value above 1e-22 rounds it away. Anything
# much smaller would make denormal numbers, on which a CPU is slow.
_TINY = 2.0**-100
_LAYERS = ("Convolution", "Pooling", "Concat")


def _ramp(x: Tensor, channels: int, origin: Tensor | float, direction: int, fuse: bool) -> Tensor:
    """max((x - origin) * direction, 0), with the gradient of the sloping side at the kink. NaN may become 0.

    To `fuse` the ReLU in training, x must be blocked, or the backward pass may misread the forward pass's mask. Its
    gradient must be in the same blocks or plain, or that pass fails.
    """
    shifted = affine(x, channels, origin=origin, scale=direction, shift=_TINY)
    if not fuse:
        return op("Activation", shifted, act_type="relu")
    shifted.node.op = "_contrib_BatchNormWithReLU"
    return shifted


def _is_large_image(tensor: Tensor, facts: Facts) -> bool:
    return is_large(tensor, facts) and len(facts.shapes[tensor]) == 4


def _is_prelu(node: Node, facts: Facts) -> bool:
    if node.option("act_type") != "prelu" or not _is_large_image(node.inputs[0], facts):
        return False
    channels = facts.shapes[node.inputs[0]][1]
    if channels % 8 and not facts.setting.training:  # The image has no blocks to keep, and the forward kernel is fair.
        return False
    return facts.shapes[node.inputs[1]] in ((1,), (channels,))


def _prelu(node: Node, facts: Facts) -> Tensor:
    """max(x, 0) - slope * max(-x, 0)"""
    x, slope = node.inputs
    channels = facts.shapes[x][1]
    if facts.shapes[slope] != (channels,):
        slope = op("broadcast_to", slope, shape=(channels,))
    below = _ramp(x, channels, 0, -1, fuse=not facts.setting.training or stays_blocked(x, facts))
    scaled = functools.partial(affine, below, channels, origin=_TINY, scale=op("negative", slope))
    # oneDNN's ReLU gives 0 for NaN. Each of these is the cheapest way to keep it.
    if not facts.setting.training:  # This ELU is a ReLU that passes NaN on, but its gradient is 0 up to 1e-7.
        return op("elemwise_add", op("LeakyReLU", x, act_type="elu", slope=0), scaled())
    above = op("Activation", x, act_type="relu")
    if is_normalised(x, facts):
        return op("elemwise_add", above, scaled(shift=nan_channels(x)))
    zero_or_nan = affine(op("Activation", x, act_type="sigmoid"), channels, scale=0)
    return op("add_n", above, scaled(), zero_or_nan, num_args=3)


def _bounds(node: Node) -> dict[str, float]:
    return {bound.op: bound.option("scalar") for bound in (node, node.inputs[0].node)}


def _is_ceiling(value: object) -> bool:
    return isinstance(value, int | float) and 1 <= value <= 8


def _is_min_max_relu6(node: Node, facts: Facts) -> bool:
    """`clip` drops an infinite gradient that `minimum` and `maximum` turn into NaN.

    So in training, every reader must be a convolution whose weight's gradient shows the infinity.
    """
    bounds = _bounds(node)
    if bounds.get("_maximum_scalar") != 0 or not _is_ceiling(bounds.get("_minimum_scalar")):
        return False
    if facts.setting.training:
        readers = facts.readers[Tensor(node)]
        convolved = all(is_trained_convolution(reader, facts) for reader in readers)
        if not convolved or not is_normalised(node.inputs[0].node.inputs[0], facts):
            return False
    return _is_large_image(Tensor(node), facts)


def _as_clip(node: Node, facts: Facts) -> Tensor:
    return op("clip", node.inputs[0].node.inputs[0], a_min=0, a_max=_bounds(node)["_minimum_scalar"])


def _is_normalised_relu6(clip: Node, facts: Facts) -> bool:
    """ReLU6, or a clip like it, between a BatchNorm in training and further layers.

    A formula such as log(6 - x) would be thrown off by the rewrite's rounding at the two bounds.
    """
    x = clip.inputs[0]
    if clip.option("a_min") != 0 or not _is_ceiling(clip.option("a_max")) or not is_normalised(x, facts):
        return False
    if facts.readers[x] != [clip] or x.node.option("output_mean_var") or not _is_large_image(x, facts):
        return False
    return all(reader and reader.op in _LAYERS for reader in facts.readers[Tensor(clip)])


def _ceilings(clip: Node, gamma: Tensor, beta: Tensor, facts: Facts) -> Tensor:
    """For each channel, the first number above the clip's ceiling, or a lower one that no value can reach.

    Values are rounded to the precision of their ceiling, so a channel with a tiny gamma and beta needs a tiny one.
    """
    count, _, height, width = facts.shapes[Tensor(clip)]
    size = op("elemwise_add", op("abs", fixed(gamma)), op("abs", fixed(beta)))
    # Of n normalised values, none exceeds sqrt(n).
    unreachable = op("_mul_scalar", size, scalar=2 * math.sqrt(count * height * width))
    highest = np.nextafter(np.float32(clip.option("a_max")), np.float32(np.inf))
    return op("_minimum_scalar", op("_plus_scalar", unreachable, scalar=_TINY * 2**40), scalar=float(highest))


def _relu6(clip: Node, facts: Facts) -> Tensor:
    """max(6 - max(6 - x, 0), 0). The BatchNorm computes 6 - x directly, from a negated gamma and beta."""
    x = clip.inputs[0]
    data, gamma, beta, *statistics = x.node.inputs
    if kinds.has_fixed_gamma(x.node):
        gamma = op("ones_like", gamma)
    ceilings, fuse = _ceilings(clip, gamma, beta, facts), stays_blocked(x, facts)
    mirrored = [data, op("negative", gamma), op("elemwise_sub", ceilings, beta), *statistics]
    norm = changed(x.node, mirrored, "_contrib_BatchNormWithReLU" if fuse else "", fix_gamma=False)
    headroom = norm if fuse else op("Activation", norm, act_type="relu")
    channels = facts.shapes[x][1]
    return with_nan(_ramp(headroom, channels, ceilings, -1, fuse), channels, nan_channels(norm))


def _has_large_output(node: Node, facts: Facts) -> bool:
    return is_large(Tensor(node), facts)


def _as_activation(node: Node, facts: Facts) -> Tensor:
    return op("Activation", node.inputs[0], act_type=node.op)


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """A tensor as another one times a constant."""
    node, factor = tensor.node, tensor.node.option("scalar")
    if node.op not in ("_mul_scalar", "_div_scalar") or not isinstance(factor, int | float) or not factor:
        return tensor, 1
    return node.inputs[0], factor if node.op == "_mul_scalar" else 1 / factor


def _gelu_parts(product: Node) -> tuple[Tensor, float] | None:
    """x and k, if the product is k * x * (1 + erf(x / sqrt(2)))."""
    for one, other in (product.inputs, product.inputs[::-1]):
        (scaled, first), (gate, second) = _unscaled(one), _unscaled(other)
        if gate.node.op == "_plus_scalar" and gate.node.option("scalar") == 1 and gate.node.inputs[0].node.op == "erf":
            x, inner = _unscaled(gate.node.inputs[0].node.inputs[0])
            if x in (one, scaled) and math.isclose(inner, math.sqrt(0.5), rel_tol=1e-7):
                return x, second if x == one else first * second
    return None


def _is_gelu(node: Node, facts: Facts) -> bool:
    return _gelu_parts(node) is not None and is_large(Tensor(node), facts)


def _gelu(node: Node, facts: Facts) -> Tensor:
    parts = _gelu_parts(node)
    assert parts
    gelu, factor = op("LeakyReLU", parts[0], act_type="gelu"), 2 * parts[1]
    return gelu if factor == 1 else op("_mul_scalar", gelu, scalar=factor)


def _is_cube(node: Node, facts: Facts) -> bool:
    """x ** 3, which the tanh form of GELU has."""
    return node.option("scalar") == 3 and is_large(Tensor(node), facts)


def _cube(node: Node, facts: Facts) -> Tensor:
    return op("elemwise_mul", op("square", node.inputs[0]), node.inputs[0])


JOIN_BOUNDS = Rule({"_minimum_scalar", "_maximum_scalar"}, _is_min_max_relu6, _as_clip)
RULES = (
    Rule({"LeakyReLU"}, _is_prelu, _prelu),
    Rule({"clip"}, _is_normalised_relu6, _relu6),
    Rule({"sigmoid", "tanh"}, _has_large_output, _as_activation),
    Rule({"elemwise_mul", "broadcast_mul"}, _is_gelu, _gelu),
    Rule({"_power_scalar"}, _is_cube, _cube),
)
