"""The arithmetic and the reductions of `mx.np`. Unlike the classic operators, they have scalars and bools."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators import elementwise
from mxtrain.backends.torch.operators.dtypes import torch_dtype, widened
from mxtrain.backends.torch.operators.elementwise import as_operand
from mxtrain.backends.torch.operators.reductions import product
from mxtrain.backends.torch.registry import Operator


def np_number(value: Tensor | float, other: Tensor | float) -> Tensor | float:
    """PyTorch subtracts no bools, and takes no powers of them."""
    if isinstance(value, Tensor) and value.dtype == torch.bool:
        return value.to(other.dtype if isinstance(other, Tensor) else torch.int64)
    return value


def np_subtract(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return np_number(lhs, rhs) - np_number(rhs, lhs)


def np_power(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return np_number(lhs, rhs) ** np_number(rhs, lhs)


def np_reversed_divide(data: Tensor, scalar: float) -> Tensor:
    return scalar / data


def np_arctan2(lhs: Tensor, rhs: Tensor | float) -> Tensor:
    return torch.atan2(lhs, as_operand(rhs, lhs))


def np_around(data: Tensor, *, decimals: int = 0) -> Tensor:
    if data.is_floating_point():
        return torch.round(data, decimals=decimals)
    return torch.round(data.double(), decimals=decimals).to(data.dtype)


def np_nan_to_num(
    data: Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return torch.nan_to_num(data, nan, posinf, neginf)


def np_where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition != 0, x, y)


def np_where_left(condition: Tensor, y: Tensor, *, scalar: float = 0.0) -> Tensor:
    return torch.where(condition != 0, y.new_full((), scalar), y)


def np_where_right(condition: Tensor, x: Tensor, *, scalar: float = 0.0) -> Tensor:
    return torch.where(condition != 0, x, x.new_full((), scalar))


def np_where_scalars(condition: Tensor, *, x: float = 0.0, y: float = 0.0) -> Tensor:
    return torch.where(condition != 0, float(x), float(y))


def np_reduced(data: Tensor, axis: tuple[int, ...] | None, keepdims: bool) -> tuple[Tensor, tuple[int, ...], bool]:
    """A reduction's arguments for PyTorch, which would take no axes for all of them."""
    axes = tuple(range(data.ndim)) if axis is None else tuple(sorted(index % max(data.ndim, 1) for index in axis))
    return (data, axes, keepdims) if axes and data.ndim else (data.unsqueeze(0), (0,), False)


def np_sum(data: Tensor, *, axis: tuple[int, ...] | None = None, dtype: str = "", keepdims: bool = False) -> Tensor:
    kind = torch_dtype(dtype) if dtype else torch.int64 if data.dtype == torch.bool else widened(data).dtype
    return torch.sum(*np_reduced(widened(data), axis, keepdims)).to(kind)


def np_prod(data: Tensor, *, axis: tuple[int, ...] | None = None, dtype: str = "", keepdims: bool = False) -> Tensor:
    return product(*np_reduced(widened(data), axis, keepdims)).to(torch_dtype(dtype) if dtype else widened(data).dtype)


def np_floats(data: Tensor) -> Tensor:
    return widened(data) if data.is_floating_point() else data.double()


def np_float_result(output: Tensor, data: Tensor, dtype: str) -> Tensor:
    if dtype:
        return output.to(torch_dtype(dtype))
    return output if data.is_floating_point() else output.float()


def np_mean(data: Tensor, *, axis: tuple[int, ...] | None = None, dtype: str = "", keepdims: bool = False) -> Tensor:
    return np_float_result(torch.mean(*np_reduced(np_floats(data), axis, keepdims)), data, dtype)


def np_var(
    data: Tensor, *, axis: tuple[int, ...] | None = None, dtype: str = "", ddof: int = 0, keepdims: bool = False
) -> Tensor:
    values, axes, keep = np_reduced(np_floats(data), axis, keepdims)
    return np_float_result(torch.var(values, axes, correction=ddof, keepdim=keep), data, dtype)


def np_std(
    data: Tensor, *, axis: tuple[int, ...] | None = None, dtype: str = "", ddof: int = 0, keepdims: bool = False
) -> Tensor:
    values, axes, keep = np_reduced(np_floats(data), axis, keepdims)
    return np_float_result(torch.std(values, axes, correction=ddof, keepdim=keep), data, dtype)


def np_max(data: Tensor, *, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return torch.amax(*np_reduced(data, axis, keepdims))


def np_min(data: Tensor, *, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return torch.amin(*np_reduced(data, axis, keepdims))


def np_all(data: Tensor, *, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return torch.all(*np_reduced(data != 0, axis, keepdims))


def np_any(data: Tensor, *, axis: tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    return torch.any(*np_reduced(data != 0, axis, keepdims))


def np_argmax(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return data.argmax(axis, keepdim=keepdims)


def np_argmin(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return data.argmin(axis, keepdim=keepdims)


def np_norm(
    data: Tensor, *, ord: float = 2.0, axis: tuple[int, ...] | None = None, keepdims: bool = False, flag: int = -1
) -> Tensor:
    """Over two axes it is a matrix norm: the nuclear one with a `flag` of 2, and Frobenius's with 1 or -2."""
    values, axes, keep = np_reduced(np_floats(data), axis, keepdims)
    if len(axes) == 2 and flag not in (1, -2):
        return torch.linalg.matrix_norm(values, "nuc" if flag == 2 else ord, axis or axes, keep)
    return torch.linalg.vector_norm(values, ord, axes, keep)


def np_dot(lhs: Tensor, rhs: Tensor) -> Tensor:
    if not lhs.ndim or not rhs.ndim:
        return lhs * rhs
    if rhs.ndim <= 2:
        return lhs @ rhs
    return torch.tensordot(widened(lhs), widened(rhs), ([-1], [-2]))


def np_tensordot(lhs: Tensor, rhs: Tensor, *, a_axes_summed: tuple[int, ...], b_axes_summed: tuple[int, ...]) -> Tensor:
    return torch.tensordot(widened(lhs), widened(rhs), (list(a_axes_summed), list(b_axes_summed)))


def np_tensordot_last(lhs: Tensor, rhs: Tensor, *, axes: int) -> Tensor:
    return torch.tensordot(widened(lhs), widened(rhs), axes)


def np_einsum(*inputs: Tensor, subscripts: str) -> Tensor:
    return torch.einsum(subscripts, *inputs)


def np_trace(data: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return data.diagonal(offset, axis1, axis2).sum(-1).to(data.dtype)


def np_diff(data: Tensor, *, n: int = 1, axis: int = -1) -> Tensor:
    return torch.diff(data, n, axis)


def np_multiply_by_power_of_two(data: Tensor, exponent: Tensor | float) -> Tensor:
    return data * (math.pow(2, exponent) if isinstance(exponent, int | float) else 2.0**exponent)


# Each of these also has a form with a scalar.
_BINARY: Mapping[str, Operator] = {
    "add": operator.add,
    "subtract": np_subtract,
    "multiply": operator.mul,
    "true_divide": operator.truediv,
    "power": np_power,
    "mod": elementwise.modulo,
    "arctan2": np_arctan2,
    "copysign": torch.copysign,
    "ldexp": np_multiply_by_power_of_two,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_AS_CLASSIC = (
    *("sign", "ceil", "floor", "trunc", "fix", "negative", "reciprocal", "square", "sqrt", "cbrt"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "degrees", "radians"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
_SAME_NAME = ("absolute", "isnan", "isinf", "isfinite", "isposinf", "isneginf", "logical_not", "bitwise_not", "matmul")

OPERATORS: Mapping[str, Operator] = {
    **{f"_npi_{name}{form}": function for name, function in _BINARY.items() for form in ("", "_scalar")},
    **{f"_npi_{name}": elementwise.OPERATORS[name] for name in _AS_CLASSIC},
    **{f"_npi_{name}": getattr(torch, name) for name in _SAME_NAME},
    "_npi_rsubtract_scalar": elementwise.subtract_from,
    "_npi_rtrue_divide_scalar": np_reversed_divide,
    "_npi_rpower_scalar": elementwise.power_of,
    "_npi_rmod_scalar": elementwise.modulo_of,
    "_npi_rint": np_around,
    "_npi_hypot": elementwise.hypot,
    "_npx_relu": torch.relu,
    "_npx_sigmoid": torch.sigmoid,
    "_npi_around": np_around,
    "_npi_nan_to_num": np_nan_to_num,
    "_npi_where": np_where,
    "_npi_where_lscalar": np_where_left,
    "_npi_where_rscalar": np_where_right,
    "_npi_where_scalar2": np_where_scalars,
    "_np_sum": np_sum,
    "_np_prod": np_prod,
    "_npi_mean": np_mean,
    "_npi_var": np_var,
    "_npi_std": np_std,
    "_np_max": np_max,
    "_np_min": np_min,
    "_np_all": np_all,
    "_np_any": np_any,
    "_npi_argmax": np_argmax,
    "_npi_argmin": np_argmin,
    "_npi_norm": np_norm,
    "_np_dot": np_dot,
    "_npi_tensordot": np_tensordot,
    "_npi_tensordot_int_axes": np_tensordot_last,
    "_npi_einsum": np_einsum,
    "_np_trace": np_trace,
    "_npi_diff": np_diff,
}
