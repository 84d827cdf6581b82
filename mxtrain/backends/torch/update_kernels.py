"""MXNet's update operators on lists of tensors, by PyTorch's fused and multi-tensor kernels. The host never waits.

Each takes the weights, the gradients and then the states, which are of one dtype and device. It updates the weights
and the states in place, and leaves the gradients as they are. A negative `clip_gradient` clips nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Tensors: TypeAlias = Sequence[Tensor]


def _gradients(grads: Tensors, rescale: float, clip: float, weights: Tensors = (), wd: float = 0.0) -> Tensors:
    """clip(rescale * grad + wd * weight)"""
    if rescale != 1:
        grads = torch._foreach_mul(grads, rescale)
    if wd:
        grads = torch._foreach_add(grads, weights, alpha=wd)
    if clip >= 0:
        grads = torch._foreach_clamp_min(grads, -clip)
        torch._foreach_clamp_max_(grads, clip)
    return grads


def decay(weights: Tensors, rate: float) -> None:
    if rate:
        torch._foreach_mul_(weights, 1 - rate)


def _average_squares(squares: Tensors, grads: Tensors, beta: float) -> None:
    torch._foreach_mul_(squares, beta)
    torch._foreach_addcmul_(squares, grads, grads, 1 - beta)


def sgd(
    weights: Tensors,
    grads: Tensors,
    momenta: Tensors = (),
    *,
    lr: float,
    wd: float = 0.0,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> None:
    if clip_gradient >= 0:
        grads, rescale_grad = _gradients(grads, rescale_grad, clip_gradient), 1.0
    if not momenta:
        decay(weights, lr * wd)
        torch._foreach_add_(weights, grads, alpha=-lr * rescale_grad)
        return
    # MXNet's momentum holds the rate, so PyTorch's kernel gets the step as its gradient, and a rate of -1.
    steps = torch._foreach_mul(grads, -lr * rescale_grad)
    if not momentum:
        torch._foreach_zero_(momenta)
    fixed = {"dampening": 0.0, "nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_(weights, steps, momenta, weight_decay=-lr * wd, momentum=momentum or 1.0, lr=-1.0, **fixed)


def nag(
    weights: Tensors,
    grads: Tensors,
    momenta: Tensors,
    *,
    lr: float,
    wd: float = 0.0,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> None:
    grads = _gradients(grads, rescale_grad, clip_gradient)
    torch._foreach_mul_(momenta, momentum)
    torch._foreach_add_(momenta, grads, alpha=-lr)
    decay(weights, (1 + momentum) * lr * wd)
    torch._foreach_add_(weights, grads, alpha=-lr)
    torch._foreach_add_(weights, momenta, alpha=momentum)
    if wd:  # MXNet takes this from the weights that it has just updated.
        torch._foreach_add_(momenta, weights, alpha=-lr * wd)


@functools.cache
def _uncorrected_step_count(device: torch.device) -> Tensor:
    """After so many steps PyTorch's Adam corrects no bias, like MXNet's operator."""
    return torch.full((), 1e30, dtype=torch.float32, device=device)


def adam(
    weights: Tensors,
    grads: Tensors,
    means: Tensors,
    variances: Tensors,
    *,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> None:
    clipped = clip_gradient >= 0
    grads = _gradients(grads, rescale_grad, clip_gradient, weights, wd if clipped else 0.0)
    steps = [_uncorrected_step_count(weights[0].device)] * len(weights)
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": epsilon, "weight_decay": 0.0 if clipped else wd}
    torch._fused_adam_(weights, grads, means, variances, [], steps, **options, amsgrad=False, maximize=False)


def rmsprop(
    weights: Tensors,
    grads: Tensors,
    squares: Tensors,
    means: Tensors = (),
    momenta: Tensors = (),
    *,
    lr: float,
    gamma1: float = 0.95,
    gamma2: float = 0.9,
    epsilon: float = 1e-8,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    clip_weights: float = -1.0,
) -> None:
    """With `means` and `momenta`, it is the centred form."""
    grads = _gradients(grads, rescale_grad, clip_gradient, weights, wd)
    _average_squares(squares, grads, gamma1)
    roots = torch._foreach_add(squares, epsilon)
    if means:
        torch._foreach_lerp_(means, grads, 1 - gamma1)
        torch._foreach_addcmul_(roots, means, means, -1)
    torch._foreach_sqrt_(roots)
    if means:
        torch._foreach_mul_(momenta, gamma2)
        torch._foreach_addcdiv_(momenta, grads, roots, -lr)
        torch._foreach_add_(weights, momenta)
    else:
        torch._foreach_addcdiv_(weights, grads, roots, -lr)
    if clip_weights >= 0:
        torch._foreach_clamp_min_(weights, -clip_weights)
        torch._foreach_clamp_max_(weights, clip_weights)


def signum(
    weights: Tensors,
    grads: Tensors,
    momenta: Tensors = (),
    *,
    lr: float,
    wd: float = 0.0,
    momentum: float = 0.0,
    wd_lh: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> None:
    if momenta:
        grads = torch._foreach_add(_gradients(grads, rescale_grad, clip_gradient), weights, alpha=wd)
        torch._foreach_mul_(momenta, momentum)
        torch._foreach_add_(momenta, grads, alpha=momentum - 1)
    decay(weights, lr * (wd_lh if momenta else wd))
    torch._foreach_add_(weights, torch._foreach_sign(momenta or grads), alpha=lr if momenta else -lr)


def ftrl(
    weights: Tensors,
    grads: Tensors,
    sums: Tensors,
    squares: Tensors,
    *,
    lr: float,
    lamda1: float = 0.01,
    beta: float = 1.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> None:
    for weight, grad, z, n in zip(weights, _gradients(grads, rescale_grad, clip_gradient), sums, squares, strict=True):
        before, root = n.sqrt(), n.addcmul_(grad, grad).sqrt()
        z += grad - (root - before) * weight / lr
        weight.copy_((z.sign() * lamda1 - z) / ((beta + root) / lr + wd) * (z.abs() > lamda1))


def ftml(
    weights: Tensors,
    grads: Tensors,
    scales: Tensors,
    variances: Tensors,
    sums: Tensors,
    *,
    lr: float,
    t: int,
    beta1: float = 0.6,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_grad: float = -1.0,
) -> None:
    grads = _gradients(grads, rescale_grad, clip_grad, weights, wd)
    _average_squares(variances, grads, beta2)
    for weight, grad, d, v, z in zip(weights, grads, scales, variances, sums, strict=True):
        scale = ((v / (1 - beta2**t)).sqrt() + epsilon) * (1 - beta1**t) / lr
        z.copy_(beta1 * z + (1 - beta1) * grad - (scale - beta1 * d) * weight)
        d.copy_(scale)
        weight.copy_(-z / scale)


def lamb_direction(
    weights: Tensors,
    grads: Tensors,
    means: Tensors,
    variances: Tensors,
    *,
    t: int,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    bias_correction: bool = True,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> Tensors:
    """LAMB's first phase, which leaves the weights as they are."""
    grads = _gradients(grads, rescale_grad, clip_gradient)
    torch._foreach_lerp_(means, grads, 1 - beta1)
    _average_squares(variances, grads, beta2)
    first, second = (1 - beta1**t, 1 - beta2**t) if bias_correction else (1, 1)
    roots = torch._foreach_sqrt(variances)
    torch._foreach_div_(roots, math.sqrt(second))
    torch._foreach_add_(roots, epsilon)
    return torch._foreach_addcdiv(torch._foreach_mul(weights, wd), means, roots, 1 / first)


def lamb_step(
    weights: Tensors,
    directions: Tensors,
    weight_norms: Tensors,
    direction_norms: Tensors,
    *,
    lr: float,
    lower_bound: float = -1.0,
    upper_bound: float = -1.0,
) -> None:
    for weight, direction, own, other in zip(weights, directions, weight_norms, direction_norms, strict=True):
        own = own.clamp(min=max(lower_bound, 0), max=upper_bound if upper_bound >= 0 else None)
        trust = torch.where((own == 0) | (other == 0), 1, own / other).reshape(())
        weight.addcmul_(direction, trust.to(weight.dtype), value=-lr)


def lamb(*arrays: Tensors, lr: float, lower_bound: float = -1.0, upper_bound: float = -1.0, **options: float) -> None:
    weights, directions = arrays[0], lamb_direction(*arrays, **options)  # type: ignore[arg-type]
    norms = torch._foreach_norm(weights), torch._foreach_norm(directions)
    lamb_step(weights, directions, *norms, lr=lr, lower_bound=lower_bound, upper_bound=upper_bound)


def adamw(
    weights: Tensors,
    grads: Tensors,
    means: Tensors,
    variances: Tensors,
    *,
    rescale_grad: Tensor,
    lr: float,
    eta: float,
    wd: float = 0.0,
    **options: float,
) -> None:
    """`contrib.adamw_update`, which skips a step whose `rescale_grad` is 0 or not finite."""
    factor = rescale_grad.reshape(())
    skipped = (factor == 0) | ~factor.isfinite()
    written = [*weights, *means, *variances]
    before = [tensor.clone() for tensor in written]
    decay(weights, eta * wd)
    adam(weights, torch._foreach_mul(grads, factor), means, variances, lr=eta * lr, **options)
    for tensor, old in zip(written, before, strict=True):
        torch.where(skipped, old, tensor, out=tensor)


def sgd_with_rates(
    weights: Tensors,
    grads: Tensors,
    momenta: Tensors = (),
    *,
    lr: Tensor,
    wd: Tensor,
    momentum: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> None:
    """SGD whose rate and decay are on the device, as LARS computes them."""
    steps = torch._foreach_add(_gradients(grads, rescale_grad, clip_gradient), torch._foreach_mul(weights, wd))
    torch._foreach_mul_(steps, -lr)
    if momenta:
        torch._foreach_mul_(momenta, momentum)
        torch._foreach_add_(momenta, steps)
    torch._foreach_add_(weights, momenta or steps)
