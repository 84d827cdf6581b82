"""Operators that make tensors: constants, ranges and random numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import index_dtype, torch_dtype
from mxtrain.backends.torch.registry import Operator


def zeros(*, shape: tuple[int, ...], dtype: str = "float32", device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)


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
    if shape:
        return count_up(shape[0], start, step, repeat, torch_dtype(dtype), device)
    if stop is None:
        start, stop = 0, start
    return count_up(math.ceil((stop - start) / step) * repeat, start, step, repeat, torch_dtype(dtype), device)


def arange_like(data: Tensor, *, start: float = 0, step: float = 1, repeat: int = 1, axis: int | None = None) -> Tensor:
    shape = data.shape if axis is None else (data.shape[axis],)
    return count_up(math.prod(shape), start, step, repeat, index_dtype(data), data.device).reshape(shape)


def linspace(
    *, start: float, stop: float, num: int, endpoint: bool = True, dtype: str = "float32", device: torch.device
) -> Tensor:
    return count_up(num, start, (stop - start) / max(num - endpoint, 1), 1, torch_dtype(dtype), device)


def uniform(
    *, low: float = 0.0, high: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return torch.rand(shape, dtype=torch_dtype(dtype), device=device) * (high - low) + low


def normal(
    *, loc: float = 0.0, scale: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return torch.randn(shape, dtype=torch_dtype(dtype), device=device) * scale + loc


def randint(*, low: int, high: int, shape: tuple[int, ...], dtype: str = "int32", device: torch.device) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch_dtype(dtype), device=device)


def uniform_like(data: Tensor, *, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.rand_like(data) * (high - low) + low


def normal_like(data: Tensor, *, loc: float = 0.0, scale: float = 1.0) -> Tensor:
    return torch.randn_like(data) * scale + loc


def per_sample(parameter: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A distribution's parameter, repeated for each of its samples. No gradient reaches it."""
    return parameter.detach().reshape(*parameter.shape, *[1] * len(shape)).expand(*parameter.shape, *shape)


def sample_uniform(low: Tensor, high: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "float32") -> Tensor:
    low, high = per_sample(low, shape), per_sample(high, shape)
    return (torch.rand_like(low) * (high - low) + low).to(torch_dtype(dtype))


def sample_normal(mu: Tensor, sigma: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "float32") -> Tensor:
    mu, sigma = per_sample(mu, shape), per_sample(sigma, shape)
    return (torch.randn_like(mu) * sigma + mu).to(torch_dtype(dtype))


def shuffle(data: Tensor) -> Tensor:
    return data.detach()[torch.rand(data.shape[0], device=data.device).argsort()]


OPERATORS: Mapping[str, Operator] = {
    "_zeros": zeros,
    "_ones": ones,
    "_full": full,
    "_eye": eye,
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "_arange": arange,
    "_contrib_arange_like": arange_like,
    "_linspace": linspace,
    "_random_uniform": uniform,
    "_random_normal": normal,
    "_random_randint": randint,
    "_random_uniform_like": uniform_like,
    "_random_normal_like": normal_like,
    "_sample_uniform": sample_uniform,
    "_sample_normal": sample_normal,
    "_shuffle": shuffle,
}
