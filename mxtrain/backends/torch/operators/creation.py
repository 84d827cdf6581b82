"""Operators that make tensors: constants and ranges."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import index_dtype, torch_dtype
from mxtrain.backends.torch.registry import Operator


def zeros(*, shape: tuple[int, ...], dtype: str = "float32", device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)


def float_zeros(*, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device=device)


def ones(*, shape: tuple[int, ...], dtype: str = "float32", device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=torch_dtype(dtype), device=device)


def full(*, shape: tuple[int, ...], value: float, dtype: str = "float32", device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=torch_dtype(dtype), device=device)


def eye(*, N: int, M: int = 0, k: int = 0, dtype: str = "float32", device: torch.device) -> Tensor:
    return ones(shape=(N, M or N), dtype=dtype, device=device).triu(k).tril(k)


def count_up(size: int, start: float, step: float, repeat: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return ((torch.arange(size, device=device) // repeat).double() * step + start).to(dtype)


def arange(
    *,
    start: float = 0,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    dtype: str = "float32",
    shape: tuple[int, ...] = (),
    device: torch.device,
) -> Tensor:
    """`shape` is the one that MXNet inferred, under `infer_range`."""
    if stop is None and not shape:
        start, stop = 0, start
    size = shape[0] if shape else max(math.ceil(((stop or 0) - start) / step), 0) * repeat
    if not torch_dtype(dtype).is_floating_point:
        start, step = int(start), int(step)
    return count_up(size, start, step, repeat, torch_dtype(dtype), device)


def arange_like(data: Tensor, *, start: float = 0, step: float = 1, repeat: int = 1, axis: int | None = None) -> Tensor:
    shape = data.shape if axis is None else (data.shape[axis],)
    return count_up(math.prod(shape), start, step, repeat, index_dtype(data), data.device).reshape(shape)


def linspace(
    *, start: float, stop: float, num: int, endpoint: bool = True, dtype: str = "float32", device: torch.device
) -> Tensor:
    return count_up(num, start, (stop - start) / max(num - endpoint, 1), 1, torch_dtype(dtype), device)


OPERATORS: Mapping[str, Operator] = {
    "_zeros": zeros,
    "_zeros_without_dtype": float_zeros,
    "_ones": ones,
    "_full": full,
    "_eye": eye,
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "_arange": arange,
    "_contrib_arange_like": arange_like,
    "_linspace": linspace,
}
