"""Corrections of reductions, powers, indexing and narrow floats."""

from __future__ import annotations

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, equals, fixed, has_gradient, one_minus, outputs_like, part
from mxtrain.graph import traits
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

# The operators that add up many values in the dtype of their input
_ACCUMULATING = traits.SOFTMAX_HEAD | {
    *("sum", "nansum", "mean", "prod", "nanprod", "norm", "moments", "softmax", "log_softmax", "softmin"),
    *("L2Normalization", "LayerNorm", "GroupNorm", "_contrib_AdaptiveAvgPooling2D"),
    *("_npi_mean", "_npi_var", "_npi_std", "_npi_norm", "_np_cumsum"),
}


def _shared_among_ties(node: Node, facts: Facts) -> Tensor:
    """`max` and `min` give the whole gradient to each of the values that tie."""
    x = node.inputs[0]
    ties = op("broadcast_equal", fixed(x), changed(node, [fixed(x)], keepdims=True))
    count = op("_maximum_scalar", changed(node, [ties], "sum"), scalar=1)
    limit = float(min(np.finfo(facts.dtypes[x]).max, np.finfo(np.float32).max))
    finite = op("clip", Tensor(node), a_min=-limit, a_max=limit)
    zero = op("elemwise_div", op("elemwise_sub", finite, fixed(finite)), fixed(count))
    return op("elemwise_add", fixed(Tensor(node)), zero)


def _product_around_zeros(node: Node, facts: Facts) -> Tensor:
    """The gradient of `prod` divides by each factor. Here, a lone zero multiplies the product of the others."""
    x = node.inputs[0]
    zeros = equals(x, 0)
    count = changed(node, [zeros], "sum")
    lone_zero = changed(node, [op("where", zeros, x, op("zeros_like", x))], "sum")
    factor = op("elemwise_add", equals(count, 0), op("elemwise_mul", equals(count, 1), lone_zero))
    return op("elemwise_mul", changed(node, [op("where", zeros, op("ones_like", x), x)]), factor)


def _is_trained_l2_norm(node: Node, facts: Facts) -> bool:
    """The gradient of the norm of zeros is 0 / 0."""
    return node.option("ord") == 2 and has_gradient(node, facts)


def _l2_norm_without_zeros(node: Node, facts: Facts) -> Tensor:
    x = node.inputs[0]
    is_zero = equals(changed(node, [fixed(x)], keepdims=True, out_dtype=None), 0)
    length = changed(node, [op("broadcast_add", x, is_zero)])
    return op("where", op("reshape_like", is_zero, fixed(length)), op("zeros_like", length), length)


def _is_zeroth_power(node: Node, facts: Facts) -> bool:
    """At 0, the gradient of x ** 0 is 0 * infinity. A focal loss with a gamma of 0 gets there."""
    return node.option("scalar") == 0 and has_gradient(node, facts)


def _ones(node: Node, facts: Facts) -> Tensor:
    x = node.inputs[0]
    return op("where", op("zeros_like", x), x, op("ones_like", x))


def _is_trained_in_one_dtype(node: Node, facts: Facts) -> bool:
    return has_gradient(node, facts) and len({facts.dtypes[x] for x in node.inputs}) == 1


def _hypot_without_zeros(node: Node, facts: Facts) -> Tensor:
    """The gradient of `hypot` at (0, 0) is 0 / 0."""
    x, y = node.inputs
    is_zero = op("broadcast_mul", equals(x, 0), equals(y, 0))
    return op("elemwise_mul", changed(node, [op("broadcast_add", x, is_zero), y]), one_minus(is_zero))


def _power_with_zeros(node: Node, facts: Facts) -> Tensor:
    """Where one input of a power is 0, the other has no gradient. MXNet multiplies 0 by infinity there."""
    zeros = op("zeros_like", op("broadcast_add", *map(fixed, node.inputs)))
    base, exponent = (op("broadcast_add", tensor, zeros) for tensor in node.inputs)
    inputs = [op("where", other, own, fixed(own)) for own, other in ((base, fixed(exponent)), (exponent, fixed(base)))]
    return changed(node, inputs)


def _trains_last_step(node: Node, facts: Facts) -> bool:
    """Without lengths, SequenceLast's backward pass takes whatever is in its scratch memory for them."""
    return not node.option("use_sequence_length") and has_gradient(node, facts)


def _last_step(node: Node, facts: Facts) -> Tensor:
    axis = node.option("axis")
    return op("squeeze", part(node.inputs[0], axis, -1, None), axis=axis)


def _with_indices_from_the_start(node: Node, facts: Facts) -> Tensor:
    """gather_nd counts a negative index from the end, but its backward pass writes outside the gradient."""
    x, indices = node.inputs
    axes, *rest = facts.shapes[indices]
    sizes = op("Reshape", part(op("shape_array", x), 0, 0, axes), shape=(axes, *[1] * len(rest)))
    return changed(node, [x, fixed(op("broadcast_mod", op("Cast", indices, dtype="int64"), sizes))])


def _has_negative_axis(node: Node, facts: Facts) -> bool:
    return min(node.option("axis")) < 0


def _with_axes_from_the_start(node: Node, facts: Facts) -> Tensor:
    rank = len(facts.shapes[node.inputs[0]])
    return changed(node, axis=tuple(axis % rank for axis in node.option("axis")))


def _sorts_by_default(node: Node, facts: Facts) -> bool:
    """The backward pass of `sort` fails unless `axis` is given."""
    return "axis" not in node.options and has_gradient(node, facts)


def _is_float16(node: Node, facts: Facts) -> bool:
    return facts.dtypes[node.inputs[0]] == np.float16


def _is_not_float32(node: Node, facts: Facts) -> bool:
    return facts.dtypes[node.inputs[0]] != np.float32


def _in_float32(node: Node, facts: Facts) -> list[Tensor]:
    inputs = [op("Cast", x, dtype="float32") if facts.dtypes[x].kind == "f" else x for x in node.inputs]
    outputs = outputs_like(node, changed(node, inputs, dtype=None, out_dtype=None), facts)
    dtype = facts.dtypes[Tensor(node, len(outputs) - 1)].name
    return [op("Cast", output, dtype=dtype) for output in outputs]


RULES = (
    Rule({"max", "min"}, has_gradient, _shared_among_ties),
    Rule({"prod", "nanprod"}, has_gradient, _product_around_zeros),
    Rule({"norm"}, _is_trained_l2_norm, _l2_norm_without_zeros),
    Rule({"_power_scalar", "_npi_power_scalar"}, _is_zeroth_power, _ones),
    Rule({"_power", "broadcast_power", "_npi_power"}, _is_trained_in_one_dtype, _power_with_zeros),
    Rule({"_hypot", "broadcast_hypot", "_npi_hypot"}, _is_trained_in_one_dtype, _hypot_without_zeros),
    Rule({"SequenceLast"}, _trains_last_step, _last_step),
    Rule({"gather_nd"}, has_gradient, _with_indices_from_the_start),
    Rule({"sort"}, _sorts_by_default, lambda node, facts: changed(node, axis=-1)),
    Rule({"reverse"}, _has_negative_axis, _with_axes_from_the_start),
    Rule(_ACCUMULATING, _is_float16, _in_float32),
    Rule({"LRN", "CTCLoss"}, _is_not_float32, _in_float32),  # They have no other kernels.
)
