"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import index_dtype, torch_dtype
from mxtrain.backends.torch.registry import Operator


def identity(data: Tensor, *unused: Tensor) -> Tensor:
    return data


def block_gradient(data: Tensor) -> Tensor:
    return data.detach()


def multiply_gradient(data: Tensor, *, scalar: float = 1.0) -> Tensor:
    return data.detach() + (data - data.detach()) * scalar


def cast(data: Tensor, *, dtype: str) -> Tensor:
    return data.to(torch_dtype(dtype))


def amp_cast(data: Tensor, *, dtype: str) -> Tensor:
    return data.to(torch_dtype(dtype)) if data.dtype.is_floating_point else data


def amp_multicast(*inputs: Tensor, cast_narrow: bool = False) -> tuple[Tensor, ...]:
    dtypes = sorted((data.dtype for data in inputs), key=lambda dtype: dtype.itemsize)
    return tuple(data.to(dtypes[0 if cast_narrow else -1]) for data in inputs)


def add_n(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)


def divide(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return lhs / rhs if lhs.dtype.is_floating_point else torch.div(lhs, rhs, rounding_mode="trunc")


def subtract_from(data: Tensor, scalar: float) -> Tensor:
    return scalar - data


def divide_into(data: Tensor, scalar: float) -> Tensor:
    return scalar / data if data.dtype.is_floating_point else divide(torch.full_like(data, scalar), data)


def power_of(data: Tensor, scalar: float) -> Tensor:
    return scalar**data


def as_operand(value: Tensor | float, other: Tensor) -> Tensor:
    return other.new_full((), value) if isinstance(value, int | float) else value


def modulo(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    """Anything modulo 0 is 0."""
    divisor = as_operand(rhs, lhs)
    return torch.where(divisor == 0, 0, lhs % torch.where(divisor == 0, 1, divisor))


def modulo_of(data: Tensor, scalar: float) -> Tensor:
    return modulo(torch.full_like(data, scalar), data)


def hypot(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    """At (0, 0) its gradient is 0, where PyTorch's is NaN."""
    rhs = as_operand(rhs, lhs)
    at_origin = (lhs == 0) & (rhs == 0)
    return torch.hypot(lhs + at_origin, rhs).masked_fill(at_origin, 0)


def maximum(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    """In a tie, the first operand gets the whole gradient."""
    return torch.where((lhs >= rhs) | lhs.isnan(), lhs, rhs)


def minimum(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    """In a tie, the first operand gets the whole gradient."""
    return torch.where((lhs <= rhs) | lhs.isnan(), lhs, rhs)


def clip(data: Tensor, *, a_min: float, a_max: float) -> Tensor:
    """A value on a bound gets its gradient, which in `torch.clamp` depends on PyTorch's version."""
    clipped = torch.clamp(data.detach(), a_min, a_max).to(data.dtype)
    return torch.where(clipped == data, data, clipped) if data.requires_grad else clipped


def equal(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return (lhs == rhs).to(index_dtype(lhs))


def not_equal(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return (lhs != rhs).to(index_dtype(lhs))


def greater(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return (lhs > rhs).to(index_dtype(lhs))


def greater_equal(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return (lhs >= rhs).to(index_dtype(lhs))


def lesser(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return (lhs < rhs).to(index_dtype(lhs))


def lesser_equal(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return (lhs <= rhs).to(index_dtype(lhs))


def logical_and(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return ((lhs != 0) & (rhs != 0)).to(index_dtype(lhs))


def logical_or(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return ((lhs != 0) | (rhs != 0)).to(index_dtype(lhs))


def logical_xor(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return ((lhs != 0) ^ (rhs != 0)).to(index_dtype(lhs))


def logical_not(data: Tensor) -> Tensor:
    return equal(data, 0)


def round_half_away(data: Tensor) -> Tensor:
    whole = data.trunc()
    return torch.where((data - whole).abs() >= 0.5, whole + data.sign(), whole)


def round_half_down(data: Tensor) -> Tensor:
    return torch.where(data - data.floor() <= data.ceil() - data, data.floor(), data.ceil())


def round_straight_through(data: Tensor) -> Tensor:
    return round_half_away(data.detach()) + (data - data.detach())


def sign_straight_through(data: Tensor) -> Tensor:
    return data.detach().sign() + (data - data.detach())


def cube_root(data: Tensor) -> Tensor:
    return data.sign() * data.abs() ** (1 / 3)


def reciprocal_cube_root(data: Tensor) -> Tensor:
    return 1 / cube_root(data)


def gamma_function(data: Tensor) -> Tensor:
    size = data.lgamma().exp()
    return torch.where((data < 0) & (data.floor() % 2 == 1), -size, size)


def quadratic(data: Tensor, *, a: float = 0.0, b: float = 0.0, c: float = 0.0) -> Tensor:
    return (a * data + b) * data + c


def divide_by_sqrt_dim(data: Tensor) -> Tensor:
    return data / math.sqrt(data.shape[-1])


def smooth_l1(data: Tensor, *, scalar: float = 1.0) -> Tensor:
    return F.smooth_l1_loss(data, torch.zeros_like(data), reduction="none", beta=1 / scalar**2)


def relu_with_half_a_slope_at_zero(data: Tensor) -> Tensor:
    return torch.maximum(data, data.new_zeros(()))


def hard_sigmoid(data: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return F.hardtanh(data * alpha + beta, 0.0, 1.0)


def activation(data: Tensor, *, act_type: str) -> Tensor:
    if act_type == "relu":
        return torch.relu(data)
    kinds = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "softrelu": F.softplus, "softsign": F.softsign}
    return kinds[act_type](data)


def leaky_relu(
    data: Tensor,
    gamma: Tensor | None = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    training: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    if gamma is not None and gamma.ndim == 1 and data.ndim > 1:
        return F.prelu(data, gamma)
    if gamma is not None:
        return torch.where(data > 0, data, data * gamma.reshape(*gamma.shape, *[1] * (data.ndim - gamma.ndim)))
    if act_type == "rrelu":
        draws = torch.rand_like(data) if training else torch.full_like(data, 0.5)
        slopes = lower_bound + draws * (upper_bound - lower_bound)
        return torch.where(data > 0, data, data * slopes), slopes
    if act_type in ("selu", "gelu"):
        return F.selu(data) if act_type == "selu" else F.gelu(data)
    return F.elu(data, slope) if act_type == "elu" else F.leaky_relu(data, slope)


# The forms of a binary operator: for equal shapes, for broadcast ones, and with a scalar.
_BINARY: Mapping[tuple[str, ...], Operator] = {
    ("elemwise_add", "broadcast_add", "_plus_scalar", "_grad_add"): operator.add,
    ("elemwise_sub", "broadcast_sub", "_minus_scalar"): operator.sub,
    ("elemwise_mul", "broadcast_mul", "_mul_scalar"): operator.mul,
    ("elemwise_div", "broadcast_div", "_div_scalar"): divide,
    ("_power", "broadcast_power", "_power_scalar"): operator.pow,
    ("_mod", "broadcast_mod", "_mod_scalar"): modulo,
    ("_hypot", "broadcast_hypot", "_hypot_scalar"): hypot,
    ("_maximum", "broadcast_maximum", "_maximum_scalar"): maximum,
    ("_minimum", "broadcast_minimum", "_minimum_scalar"): minimum,
    ("_equal", "broadcast_equal", "_equal_scalar"): equal,
    ("_not_equal", "broadcast_not_equal", "_not_equal_scalar"): not_equal,
    ("_greater", "broadcast_greater", "_greater_scalar"): greater,
    ("_greater_equal", "broadcast_greater_equal", "_greater_equal_scalar"): greater_equal,
    ("_lesser", "broadcast_lesser", "_lesser_scalar"): lesser,
    ("_lesser_equal", "broadcast_lesser_equal", "_lesser_equal_scalar"): lesser_equal,
    ("_logical_and", "broadcast_logical_and", "_logical_and_scalar"): logical_and,
    ("_logical_or", "broadcast_logical_or", "_logical_or_scalar"): logical_or,
    ("_logical_xor", "broadcast_logical_xor", "_logical_xor_scalar"): logical_xor,
}
_SAME_NAME = (
    *("abs", "sign", "ceil", "floor", "trunc", "fix", "negative", "reciprocal", "square", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "erf", "erfinv", "sigmoid"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)

OPERATORS: Mapping[str, Operator] = {
    **{name: function for names, function in _BINARY.items() for name in names},
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "_rminus_scalar": subtract_from,
    "_rdiv_scalar": divide_into,
    "_rpower_scalar": power_of,
    "_rmod_scalar": modulo_of,
    "_copy": identity,
    "_identity_with_attr_like_rhs": identity,
    "cast_storage": identity,
    "BlockGrad": block_gradient,
    "_contrib_gradientmultiplier": multiply_gradient,
    "Cast": cast,
    "amp_cast": amp_cast,
    "amp_multicast": amp_multicast,
    "add_n": add_n,
    "clip": clip,
    "logical_not": logical_not,
    "round": round_half_away,
    "rint": round_half_down,
    "_contrib_round_ste": round_straight_through,
    "_contrib_sign_ste": sign_straight_through,
    "cbrt": cube_root,
    "rcbrt": reciprocal_cube_root,
    "gamma": gamma_function,
    "gammaln": torch.lgamma,
    "degrees": torch.rad2deg,
    "radians": torch.deg2rad,
    "_contrib_quadratic": quadratic,
    "_contrib_div_sqrt_dim": divide_by_sqrt_dim,
    "smooth_l1": smooth_l1,
    "relu": torch.relu,
    "softsign": F.softsign,
    "hard_sigmoid": hard_sigmoid,
    "Activation": activation,
    "LeakyReLU": leaky_relu,
}
