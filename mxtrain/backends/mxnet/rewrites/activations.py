"""Activations in terms of oneDNN's kernels. MXNet's own branch on every value, and undo the blocked layout."""

from __future__ import annotations

import functools
import math

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed
from mxtrain.backends.mxnet.rewrites.layouts import is_blocked, stays_blocked
from mxtrain.backends.mxnet.rewrites.work import is_large
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

# Added ahead of a ReLU, this lets the gradient through at exactly 0. Any value above 1e-22 rounds it away. Anything
# much smaller would make denormal numbers, on which a CPU is slow.
_TINY = 2.0**-100


def _affine(
    x: Tensor, channels: int, *, origin: Tensor | float = 0, scale: Tensor | float = 1, shift: Tensor | float = 0
) -> Tensor:
    """(x - origin) * scale + shift for each channel, rounded in that order: a BatchNorm on fixed statistics."""
    vectors = [
        value if isinstance(value, Tensor) else op("_full", shape=(channels,), value=value, dtype="float32")
        for value in (scale, shift, origin, 0)
    ]
    return op("BatchNorm", x, *vectors, eps=1, fix_gamma=False, use_global_stats=True)


def _ramp(x: Tensor, channels: int, origin: Tensor | float, direction: int, fuse: bool) -> Tensor:
    """max((x - origin) * direction, 0), with the gradient of the sloping side at the kink. NaN may become 0.

    To `fuse` the ReLU in training, x must be blocked, or the backward pass may misread the forward pass's mask. Its
    gradient must be in the same blocks or plain, or that pass fails.
    """
    shifted = _affine(x, channels, origin=origin, scale=direction, shift=_TINY)
    if not fuse:
        return op("Activation", shifted, act_type="relu")
    shifted.node.op = "_contrib_BatchNormWithReLU"
    return shifted


def _is_normalised(x: Tensor, facts: Facts) -> bool:
    norm = x.node
    on_batch = facts.setting.training and not norm.option("use_global_stats")
    return norm.op == "BatchNorm" and x.output == 0 and on_batch and norm.option("axis", 1) == 1


def _nan_channels(normalised: Tensor) -> Tensor:
    """NaN for the channels that a BatchNorm has made NaN, else 0. As a shift, this puts back what a ReLU has hidden."""
    gamma, beta, deviation = *normalised.node.inputs[1:3], Tensor(normalised.node, 2)
    terms = [op("BlockGrad", tensor) for tensor in (gamma, beta, deviation)]
    return op("_mul_scalar", op("add_n", *terms, num_args=3), scalar=0)


def _is_large_image(tensor: Tensor, facts: Facts) -> bool:
    return is_large(tensor, facts) and len(facts.shapes[tensor]) == 4


def _is_prelu(node: Node, facts: Facts) -> bool:
    if node.option("act_type") != "prelu" or not _is_large_image(node.inputs[0], facts):
        return False
    return facts.shapes[node.inputs[1]] in ((1,), facts.shapes[node.inputs[0]][1:2])


def _prelu(node: Node, facts: Facts) -> Tensor:
    """max(x, 0) - slope * max(-x, 0)"""
    x, slope = node.inputs
    channels = facts.shapes[x][1]
    if facts.shapes[slope] != (channels,):
        slope = op("broadcast_to", slope, shape=(channels,))
    below = _ramp(x, channels, 0, -1, fuse=not facts.setting.training or stays_blocked(x, facts))
    scaled = functools.partial(_affine, below, channels, origin=_TINY, scale=op("negative", slope))
    # oneDNN's ReLU gives 0 for NaN. Each of these is the cheapest way to keep it.
    if not facts.setting.training:  # This ELU is a ReLU that passes NaN on, but its gradient is 0 up to 1e-7.
        return op("elemwise_add", op("LeakyReLU", x, act_type="elu", slope=0), scaled())
    above = op("Activation", x, act_type="relu")
    if _is_normalised(x, facts):
        return op("elemwise_add", above, scaled(shift=_nan_channels(x)))
    zero_or_nan = _affine(op("Activation", x, act_type="sigmoid"), channels, scale=0)
    return op("add_n", above, scaled(), zero_or_nan, num_args=3)


def _bounds(node: Node) -> dict[str, float]:
    return {bound.op: bound.option("scalar") for bound in (node, node.inputs[0].node)}


def _is_pair_of_bounds(node: Node, facts: Facts) -> bool:
    bounds = _bounds(node)
    is_relu6 = bounds.get("_maximum_scalar") == 0 and _is_ceiling(bounds.get("_minimum_scalar"))
    return is_relu6 and _is_large_image(Tensor(node), facts)


def _is_ceiling(value: object) -> bool:
    return isinstance(value, int | float) and 1 <= value <= 8


def _as_clip(node: Node, facts: Facts) -> Tensor:
    return op("clip", node.inputs[0].node.inputs[0], a_min=0, a_max=_bounds(node)["_minimum_scalar"])


def _is_relu6(node: Node, facts: Facts) -> bool:
    """ReLU6, or a clip like it, in training. In inference, MXNet fuses it into the convolution."""
    is_bounded = node.option("a_min") == 0 and _is_ceiling(node.option("a_max"))
    return is_bounded and facts.setting.training and _is_large_image(Tensor(node), facts)


def _is_normalised_relu6(node: Node, facts: Facts) -> bool:
    return _is_normalised(node.inputs[0], facts) and _is_relu6(node, facts)


def _relu6_by_ramps(node: Node, facts: Facts) -> Tensor:
    """6 - max(6 - max(x, 0), 0). That rounds x to the precision of 6, so x must be normalised, and not minute."""
    x, ceiling = node.inputs[0], float(np.float32(node.option("a_max")))
    channels, fuse = facts.shapes[x][1], stays_blocked(x, facts)
    headroom = _ramp(_ramp(x, channels, 0, 1, fuse), channels, ceiling, -1, fuse)
    return _affine(headroom, channels, origin=ceiling, scale=-1, shift=_nan_channels(x))


def _reads_normalised_relu6(convolution: Node, facts: Facts) -> bool:
    """A BatchNorm and a ReLU6 between two blocked convolutions, with no other reader of either."""
    clip = convolution.inputs[0].node
    if clip.op != "clip" or not _is_normalised_relu6(clip, facts):
        return False
    x = clip.inputs[0]
    is_chain = facts.readers[Tensor(clip)] == [convolution] and facts.readers[x] == [clip]
    is_usual = not x.node.option("fix_gamma", True) and not x.node.option("output_mean_var")
    return is_chain and is_usual and stays_blocked(x, facts) and is_blocked(Tensor(convolution), facts)


def _ceilings(clip: Node, facts: Facts) -> Tensor:
    """For each channel, the first number above the clip's ceiling, or a lower one that no value can reach.

    Values are rounded to the precision of their ceiling, so a channel with a minute gamma and beta needs a minute one.
    """
    count, _, height, width = facts.shapes[Tensor(clip)]
    gamma, beta = (op("abs", op("BlockGrad", tensor)) for tensor in clip.inputs[0].node.inputs[1:3])
    # Of n normalised values, none exceeds sqrt(n).
    beyond = op("_mul_scalar", op("elemwise_add", gamma, beta), scalar=2 * math.sqrt(count * height * width))
    highest = np.nextafter(np.float32(clip.option("a_max")), np.float32(np.inf))
    return op("_minimum_scalar", op("_plus_scalar", beyond, scalar=_TINY * 2**40), scalar=float(highest))


def _relu6_in_batch_norm(convolution: Node, facts: Facts) -> Tensor:
    """max(6 - max(6 - x, 0), 0). The BatchNorm that gave x gives the inner term, from other parameters."""
    relu6, weight, *bias = convolution.inputs
    norm, ceilings = relu6.node.inputs[0].node, _ceilings(relu6.node, facts)
    data, gamma, beta, *statistics = norm.inputs
    mirrored = op("negative", gamma), op("elemwise_sub", ceilings, beta)
    headroom = changed(norm, [data, *mirrored, *statistics], kind="_contrib_BatchNormWithReLU")
    clipped = _ramp(headroom, facts.shapes[relu6][1], ceilings, -1, fuse=True)

    # The convolution's bias puts back the NaN that the ReLUs have hidden.
    nan = _nan_channels(headroom)
    if convolution.option("num_group", 1) == 1:
        nan = op("broadcast_to", op("sum", nan), shape=(convolution.option("num_filter"),))
    return changed(convolution, [clipped, weight, op("elemwise_add", *bias, nan) if bias else nan], no_bias=False)


def _is_convolved_relu6(node: Node, facts: Facts) -> bool:
    """Elsewhere, the gradient from above may be infinite where the clip drops it, as under a logarithm."""
    readers = facts.readers[Tensor(node)]
    return all(reader and reader.op in ("Convolution", "Pooling") for reader in readers) and _is_relu6(node, facts)


def _relu6_by_bounds(node: Node, facts: Facts) -> Tensor:
    """Exact at any scale, and free of branches, though not blocked."""
    return op("_minimum_scalar", op("_maximum_scalar", node.inputs[0], scalar=0), scalar=node.option("a_max"))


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
    """As in the tanh form of GELU."""
    return node.option("scalar") == 3 and is_large(Tensor(node), facts)


def _cube(node: Node, facts: Facts) -> Tensor:
    return op("elemwise_mul", op("square", node.inputs[0]), node.inputs[0])


JOIN_BOUNDS = Rule({"_minimum_scalar", "_maximum_scalar"}, _is_pair_of_bounds, _as_clip)
RULES = (
    Rule({"LeakyReLU"}, _is_prelu, _prelu),
    Rule({"Convolution"}, _reads_normalised_relu6, _relu6_in_batch_norm),
    Rule({"clip"}, _is_normalised_relu6, _relu6_by_ramps),
    Rule({"clip"}, _is_convolved_relu6, _relu6_by_bounds),
    Rule({"sigmoid", "tanh"}, _has_large_output, _as_activation),
    Rule({"elemwise_mul", "broadcast_mul"}, _is_gelu, _gelu),
    Rule({"_power_scalar"}, _is_cube, _cube),
)
