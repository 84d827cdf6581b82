"""Reductions and orderings."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import at_least_float32, index_dtype, torch_dtype, widened
from mxtrain.backends.torch.registry import Operator


def reduced_axes(data: Tensor, axis: tuple[int, ...], exclude: bool = False) -> tuple[int, ...]:
    named = [index % data.ndim for index in axis]
    return tuple(index for index in range(data.ndim) if not named or (index in named) != exclude)


def reduce(
    function: Callable[..., Tensor], data: Tensor, axis: tuple[int, ...], keepdims: bool, exclude: bool = False
) -> Tensor:
    """MXNet has no scalars: a reduction over all axes has the shape (1,)."""
    axes = reduced_axes(data, axis, exclude)
    if not axes:
        return data
    if function in (torch.sum, torch.mean) and all(data.shape[index] == 1 for index in axes):
        output = data if keepdims else data.squeeze(axes)
    else:
        output = function(data, dim=axes, keepdim=keepdims)
    if not data.dtype.is_floating_point:
        output = output.to(data.dtype)
    return output if keepdims or len(axes) < data.ndim else output.reshape(1)


def product(data: Tensor, dim: tuple[int, ...], keepdim: bool) -> Tensor:
    for axis in reversed(dim):
        data = data.prod(axis, keepdim=keepdim)
    return data


def reduce_sum(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(torch.sum, widened(data), axis, keepdims, exclude)


def reduce_mean(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    if not data.dtype.is_floating_point:
        return reduce(torch.mean, data.double(), axis, keepdims, exclude).to(data.dtype)
    return reduce(torch.mean, widened(data), axis, keepdims, exclude)


def reduce_prod(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(product, widened(data), axis, keepdims, exclude)


def reduce_max(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(torch.amax, data, axis, keepdims, exclude)


def reduce_min(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(torch.amin, data, axis, keepdims, exclude)


def nansum(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(torch.sum, widened(data).masked_fill(data.isnan(), 0), axis, keepdims, exclude)


def nanprod(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(product, widened(data).masked_fill(data.isnan(), 1), axis, keepdims, exclude)


def square_sum(data: Tensor, *, axis: tuple[int, ...] = (), keepdims: bool = False, exclude: bool = False) -> Tensor:
    return reduce(torch.sum, widened(data).square(), axis, keepdims, exclude)


def norm(
    data: Tensor, *, ord: int = 2, axis: tuple[int, ...] = (), keepdims: bool = False, out_dtype: str = ""
) -> Tensor:
    data = data.to(torch_dtype(out_dtype)) if out_dtype else widened(data)
    if ord == 1:
        return reduce(torch.sum, data.abs(), axis, keepdims)
    return reduce(torch.linalg.vector_norm, data, axis, keepdims)


def moments(data: Tensor, *, axes: tuple[int, ...] = (), keepdims: bool = False) -> tuple[Tensor, Tensor]:
    deviation = data - reduce_mean(data, axis=axes, keepdims=True)
    return reduce_mean(data, axis=axes, keepdims=keepdims), reduce_mean(deviation**2, axis=axes, keepdims=keepdims)


def cumsum(data: Tensor, *, axis: int | None = None, dtype: str = "") -> Tensor:
    data = data.to(torch_dtype(dtype)) if dtype else widened(data)
    return data.flatten().cumsum(0, dtype=data.dtype) if axis is None else data.cumsum(axis, dtype=data.dtype)


def argmax(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return torch.atleast_1d(data.argmax(axis, keepdim=keepdims)).to(index_dtype(data))


def argmin(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return torch.atleast_1d(data.argmin(axis, keepdim=keepdims)).to(index_dtype(data))


def argmax_channel(data: Tensor) -> Tensor:
    return argmax(data, axis=1)


def sort(data: Tensor, *, axis: int | None = -1, is_ascend: bool = True) -> Tensor:
    return topk(data, axis=axis, k=0, ret_typ="value", is_ascend=is_ascend)


def argsort(data: Tensor, *, axis: int | None = -1, is_ascend: bool = True, dtype: str = "float32") -> Tensor:
    return topk(data, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)


def topk(
    data: Tensor,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: str = "float32",
) -> Tensor | tuple[Tensor, Tensor]:
    """Equal values keep their order. With `k` below 1, all are taken."""
    source, axis = (data.flatten(), 0) if axis is None else (data, axis)
    values, indices = source.sort(dim=axis, descending=not is_ascend, stable=True)
    if k > 0:
        values, indices = values.narrow(axis, 0, k), indices.narrow(axis, 0, k)
    if ret_typ == "mask":
        return torch.zeros_like(source).scatter(axis, indices, 1).reshape(data.shape)
    if ret_typ == "value":
        return values
    indices = indices.to(torch_dtype(dtype))
    return indices if ret_typ == "indices" else (values, indices)


def sums_of_squares(*inputs: Tensor) -> Tensor:
    return torch.stack(torch._foreach_norm([at_least_float32(data) for data in inputs])).square().float()


def all_finite(*inputs: Tensor, init_output: bool = True) -> Tensor:
    if not init_output:
        raise NotImplementedError("The result would depend on what the output held before.")
    peaks = torch._foreach_norm([at_least_float32(data.detach()) for data in inputs], torch.inf)
    return torch.stack(peaks).isfinite().all().float().reshape(1)


def lars_rates(
    rates: Tensor,
    weight_squares: Tensor,
    grad_squares: Tensor,
    decays: Tensor,
    *,
    eta: float,
    eps: float,
    rescale_grad: float = 1.0,
) -> Tensor:
    norms = weight_squares.sqrt()
    adapted = rates * eta * norms / (grad_squares.sqrt() * rescale_grad + decays * norms + eps)
    return torch.where((norms > 0) & (grad_squares > 0), adapted, rates)


OPERATORS: Mapping[str, Operator] = {
    "multi_sum_sq": sums_of_squares,
    "all_finite": all_finite,
    "multi_all_finite": all_finite,
    "multi_lars": lars_rates,
    "sum": reduce_sum,
    "mean": reduce_mean,
    "prod": reduce_prod,
    "max": reduce_max,
    "min": reduce_min,
    "nansum": nansum,
    "nanprod": nanprod,
    "_square_sum": square_sum,
    "norm": norm,
    "moments": moments,
    "_np_cumsum": cumsum,
    "argmax": argmax,
    "argmin": argmin,
    "argmax_channel": argmax_channel,
    "sort": sort,
    "argsort": argsort,
    "topk": topk,
}
