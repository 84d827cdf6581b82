"""Operators that draw random numbers.

Each distribution is a function of its parameters, which are tensors of the result's shape. The operators take them as
options (`_random_*`), as options with a tensor's shape (`_random_*_like`), or as tensors (`_sample_*`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import at_least_float32, torch_dtype
from mxtrain.backends.torch.registry import Operator


def draw_uniform(low: Tensor, high: Tensor) -> Tensor:
    return torch.rand(low.shape, dtype=low.dtype, device=low.device) * (high - low) + low


def draw_normal(mean: Tensor, deviation: Tensor) -> Tensor:
    return torch.randn(mean.shape, dtype=mean.dtype, device=mean.device) * deviation + mean


def draw_gamma(alpha: Tensor, scale: Tensor) -> Tensor:
    return torch._standard_gamma(alpha.contiguous()) * scale


def draw_exponential(rate: Tensor) -> Tensor:
    return -torch.rand(rate.shape, dtype=rate.dtype, device=rate.device).neg().log1p() / rate


def draw_poisson(rate: Tensor) -> Tensor:
    """A rate below 0 gives NaN. On a GPU, `torch.poisson` would end the process's use of CUDA."""
    return torch.where(rate >= 0, torch.poisson(rate.nan_to_num().clamp(min=0)), torch.nan)


def draw_negative_binomial(failures: Tensor, p: Tensor) -> Tensor:
    return draw_poisson(draw_gamma(failures, (1 - p) / p))


def draw_generalized_negative_binomial(mean: Tensor, alpha: Tensor) -> Tensor:
    return draw_poisson(torch.where(alpha == 0, mean, draw_gamma(1 / alpha.clamp(min=1e-12), alpha * mean)))


def draw_filled(
    draw: Callable[..., Tensor], values: list[float], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if draw is not draw_uniform and min(values[1:] if draw is draw_normal else values) < 0:
        raise ValueError(f"The distribution's parameters can't be {values}.")
    wide = torch.promote_types(dtype, torch.float32)
    return draw(*[torch.full((), value, dtype=wide, device=device).expand(shape) for value in values]).to(dtype)


def draw_for_each(draw: Callable[..., Tensor], parameters: list[Tensor], shape: tuple[int, ...], dtype: str) -> Tensor:
    """Samples of `shape` for each entry of the parameters. No gradient reaches those."""
    wide = [at_least_float32(each if each.is_floating_point() else each.float()).detach() for each in parameters]
    repeated = [each.reshape(*each.shape, *[1] * len(shape)).expand(*each.shape, *shape) for each in wide]
    return draw(*repeated).to(torch_dtype(dtype or "float32"))


def uniform(
    *, low: float = 0.0, high: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return draw_filled(draw_uniform, [low, high], shape, torch_dtype(dtype), device)


def normal(
    *, loc: float = 0.0, scale: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return draw_filled(draw_normal, [loc, scale], shape, torch_dtype(dtype), device)


def random_gamma(
    *, alpha: float = 1.0, beta: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return draw_filled(draw_gamma, [alpha, beta], shape, torch_dtype(dtype), device)


def exponential(*, lam: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device) -> Tensor:
    return draw_filled(draw_exponential, [lam], shape, torch_dtype(dtype), device)


def poisson(*, lam: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device) -> Tensor:
    return draw_filled(draw_poisson, [lam], shape, torch_dtype(dtype), device)


def negative_binomial(
    *, k: int = 1, p: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return draw_filled(draw_negative_binomial, [k, p], shape, torch_dtype(dtype), device)


def generalized_negative_binomial(
    *, mu: float = 1.0, alpha: float = 1.0, shape: tuple[int, ...], dtype: str = "float32", device: torch.device
) -> Tensor:
    return draw_filled(draw_generalized_negative_binomial, [mu, alpha], shape, torch_dtype(dtype), device)


def randint(*, low: int, high: int, shape: tuple[int, ...], dtype: str = "int32", device: torch.device) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch_dtype(dtype), device=device)


def uniform_like(data: Tensor, *, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.rand_like(data) * (high - low) + low


def normal_like(data: Tensor, *, loc: float = 0.0, scale: float = 1.0) -> Tensor:
    return torch.randn_like(data) * scale + loc


def gamma_like(data: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return draw_filled(draw_gamma, [alpha, beta], data.shape, data.dtype, data.device)


def exponential_like(data: Tensor, *, lam: float = 1.0) -> Tensor:
    return draw_filled(draw_exponential, [lam], data.shape, data.dtype, data.device)


def poisson_like(data: Tensor, *, lam: float = 1.0) -> Tensor:
    return draw_filled(draw_poisson, [lam], data.shape, data.dtype, data.device)


def negative_binomial_like(data: Tensor, *, k: int = 1, p: float = 1.0) -> Tensor:
    return draw_filled(draw_negative_binomial, [k, p], data.shape, data.dtype, data.device)


def generalized_negative_binomial_like(data: Tensor, *, mu: float = 1.0, alpha: float = 1.0) -> Tensor:
    return draw_filled(draw_generalized_negative_binomial, [mu, alpha], data.shape, data.dtype, data.device)


def sample_uniform(low: Tensor, high: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
    return draw_for_each(draw_uniform, [low, high], shape, dtype)


def sample_normal(mu: Tensor, sigma: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
    return draw_for_each(draw_normal, [mu, sigma], shape, dtype)


def sample_gamma(alpha: Tensor, beta: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
    return draw_for_each(draw_gamma, [alpha, beta], shape, dtype)


def sample_exponential(lam: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
    return draw_for_each(draw_exponential, [lam], shape, dtype)


def sample_poisson(lam: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
    return draw_for_each(draw_poisson, [lam], shape, dtype)


def sample_negative_binomial(k: Tensor, p: Tensor, *, shape: tuple[int, ...] = (), dtype: str = "") -> Tensor:
    return draw_for_each(draw_negative_binomial, [k, p], shape, dtype)


def sample_generalized_negative_binomial(
    mu: Tensor, alpha: Tensor, *, shape: tuple[int, ...] = (), dtype: str = ""
) -> Tensor:
    return draw_for_each(draw_generalized_negative_binomial, [mu, alpha], shape, dtype)


def sample_multinomial(
    data: Tensor, *, shape: tuple[int, ...] = (), get_prob: bool = False, dtype: str = "int32"
) -> Tensor | tuple[Tensor, Tensor]:
    """Classes drawn from the probabilities along the last axis and, with `get_prob`, their log-probabilities."""
    kind = torch_dtype(dtype)
    exact_up_to = 2 / torch.finfo(kind).eps if kind.is_floating_point else torch.iinfo(kind).max
    if data.shape[-1] > exact_up_to:
        raise ValueError(f"{dtype} can't hold the numbers of {data.shape[-1]:,} classes")
    rows = data.reshape(-1, data.shape[-1])
    totals = at_least_float32(rows.detach()).cumsum(1)
    draws = torch.rand(rows.shape[0], torch.Size(shape).numel(), dtype=totals.dtype, device=data.device)
    classes = torch.searchsorted(totals, draws * totals[:, -1:], right=True).clamp(max=rows.shape[1] - 1)
    sizes = (*data.shape[:-1], *shape) or (1,)
    output = classes.reshape(sizes).to(kind)
    return (output, rows.gather(1, classes).log().reshape(sizes)) if get_prob else output


def shuffle(data: Tensor) -> Tensor:
    return data.detach()[torch.rand(data.shape[0], device=data.device).argsort()]


def draw_broadcast(
    draw: Callable[..., Tensor],
    tensors: tuple[Tensor, ...],
    values: list[float | None],
    size: tuple[int, ...],
    dtype: str,
    device: torch.device,
) -> Tensor:
    """NumPy's form, in which `tensors` stand for the `values` that are None."""
    if not tensors:
        return draw_filled(draw, [value or 0.0 for value in values], size, torch_dtype(dtype), device)
    given, wide = iter(tensors), torch.promote_types(torch_dtype(dtype), torch.float32)
    parameters = [next(given) if value is None else tensors[0].new_full((), value, dtype=wide) for value in values]
    shape = size or torch.broadcast_shapes(*[tensor.shape for tensor in tensors])
    return draw(*[each.to(wide).expand(shape) for each in parameters]).to(torch_dtype(dtype))


def np_uniform(
    *tensors: Tensor,
    low: float | None = None,
    high: float | None = None,
    size: tuple[int, ...] = (),
    dtype: str = "float32",
    device: torch.device,
) -> Tensor:
    return draw_broadcast(draw_uniform, tensors, [low, high], size, dtype, device).detach()


def np_normal(
    *tensors: Tensor,
    loc: float | None = None,
    scale: float | None = None,
    size: tuple[int, ...] = (),
    dtype: str = "float32",
    device: torch.device,
) -> Tensor:
    return draw_broadcast(draw_normal, tensors, [loc, scale], size, dtype, device)


OPERATORS: Mapping[str, Operator] = {
    "_random_uniform": uniform,
    "_random_normal": normal,
    "_random_gamma": random_gamma,
    "_random_exponential": exponential,
    "_random_poisson": poisson,
    "_random_negative_binomial": negative_binomial,
    "_random_generalized_negative_binomial": generalized_negative_binomial,
    "_random_randint": randint,
    "_random_uniform_like": uniform_like,
    "_random_normal_like": normal_like,
    "_random_gamma_like": gamma_like,
    "_random_exponential_like": exponential_like,
    "_random_poisson_like": poisson_like,
    "_random_negative_binomial_like": negative_binomial_like,
    "_random_generalized_negative_binomial_like": generalized_negative_binomial_like,
    "_sample_uniform": sample_uniform,
    "_sample_normal": sample_normal,
    "_sample_gamma": sample_gamma,
    "_sample_exponential": sample_exponential,
    "_sample_poisson": sample_poisson,
    "_sample_negative_binomial": sample_negative_binomial,
    "_sample_generalized_negative_binomial": sample_generalized_negative_binomial,
    "_sample_multinomial": sample_multinomial,
    "_shuffle": shuffle,
    "_npi_uniform": np_uniform,
    "_npi_normal": np_normal,
}
