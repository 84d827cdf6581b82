"""The optimizers' arithmetic in MXNet's forms, on PyTorch's multi-tensor operators. The host never waits."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from mxtrain.backends.torch.transfers import Mirror
from mxtrain.optim.optimizers import SGD, Adam, AdamW, Optimizer, RMSProp
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays

logger = logging.getLogger(__name__)

Tensors: TypeAlias = Sequence[torch.Tensor]


class Group(NamedTuple):
    """Weights of one dtype that take the same step. The gradients are rescaled, and must not be written."""

    weights: Tensors
    grads: Tensors
    state: Mapping[str, Tensors]
    updates: int  # Of these weights, with this one
    lr: float
    wd: float


def _clipped(grads: Tensors, limit: float | None) -> Tensors:
    if limit:
        grads = torch._foreach_clamp_min(grads, -limit)
        torch._foreach_clamp_max_(grads, limit)
    return grads


def _with_decay(grads: Tensors, weights: Tensors, wd: float) -> Tensors:
    return torch._foreach_add(grads, weights, alpha=wd) if wd else grads


def _decay(weights: Tensors, rate: float) -> None:
    if rate:
        torch._foreach_mul_(weights, 1 - rate)


def _average_squares(squares: Tensors, grads: Tensors, decay: float) -> None:
    torch._foreach_mul_(squares, decay)
    torch._foreach_addcmul_(squares, grads, grads, 1 - decay)


def _sgd(optimizer: SGD, group: Group) -> None:
    weights, grads, state, _, lr, wd = group
    grads = _clipped(grads, optimizer.clip_gradient)
    if "momentum" not in state:
        _decay(weights, lr * wd)
        torch._foreach_add_(weights, grads, alpha=-lr)
        return
    momenta = state["momentum"]
    torch._foreach_mul_(momenta, optimizer.momentum)
    torch._foreach_add_(momenta, grads, alpha=-lr)
    if optimizer.nesterov:
        _decay(weights, (1 + optimizer.momentum) * lr * wd)
        torch._foreach_add_(weights, grads, alpha=-lr)
        torch._foreach_add_(weights, momenta, alpha=optimizer.momentum)
    if wd:  # MXNet's NAG takes this from the weights that it has just updated.
        torch._foreach_add_(momenta, weights, alpha=-lr * wd)
    if not optimizer.nesterov:
        torch._foreach_add_(weights, momenta)


def _adam(optimizer: Adam, group: Group) -> None:
    weights, grads, state, updates, lr, wd = group
    if isinstance(optimizer, AdamW):
        _decay(weights, lr * wd)
    else:
        grads = _with_decay(grads, weights, wd)
    grads = _clipped(grads, optimizer.clip_gradient)
    factor, epsilon = optimizer.corrections(updates)
    torch._foreach_lerp_(state["mean"], grads, 1 - optimizer.beta1)
    _average_squares(state["variance"], grads, optimizer.beta2)
    roots = torch._foreach_sqrt(state["variance"])
    torch._foreach_add_(roots, epsilon)
    torch._foreach_addcdiv_(weights, state["mean"], roots, -lr * factor)


def _rmsprop(optimizer: RMSProp, group: Group) -> None:
    weights, grads, state, _, lr, wd = group
    grads = _clipped(_with_decay(grads, weights, wd), optimizer.clip_gradient)
    _average_squares(state["square"], grads, optimizer.gamma1)
    roots = torch._foreach_add(state["square"], optimizer.epsilon)
    if optimizer.centered:
        torch._foreach_lerp_(state["mean"], grads, 1 - optimizer.gamma1)
        torch._foreach_addcmul_(roots, state["mean"], state["mean"], -1)
    torch._foreach_sqrt_(roots)
    if optimizer.centered:
        torch._foreach_mul_(state["momentum"], optimizer.gamma2)
        torch._foreach_addcdiv_(state["momentum"], grads, roots, -lr)
        torch._foreach_add_(weights, state["momentum"])
    else:
        torch._foreach_addcdiv_(weights, grads, roots, -lr)


def _apply(optimizer: Optimizer, group: Group) -> None:
    if isinstance(optimizer, SGD):
        _sgd(optimizer, group)
    elif isinstance(optimizer, Adam):
        _adam(optimizer, group)
    elif isinstance(optimizer, RMSProp):
        _rmsprop(optimizer, group)


def _apply_to_masters(optimizer: Optimizer, group: Group) -> None:
    """Update float16 weights through their float32 copies. A weight that was set from outside overrides its copy."""
    masters = group.state["master"]
    for master, weight in zip(masters, group.weights, strict=True):
        master.copy_(torch.where(master.half() == weight, master, weight))
    _apply(optimizer, group._replace(weights=masters))
    torch._foreach_copy_(group.weights, masters)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _rescaled(grads: Tensors, rescale: float, norm_limit: float | None) -> Tensors:
    grads = [at_least_float32(grad) for grad in grads]
    if rescale != 1:
        grads = torch._foreach_mul(grads, rescale)
    if norm_limit is None:
        return grads
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    return torch._foreach_mul(grads, torch.where(norm > norm_limit, norm_limit / norm, 1.0))


class DeviceUpdates:
    """Applies an Updater to the tensors of a Mirror. The Updater keeps the counts, the rates and the state's arrays."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._slots: dict[str, Arrays] = {}
        self._slots_version = -1
        self._warned = False

    def update(self, updater: Updater, params: Arrays, grads: Arrays) -> None:
        optimizer = updater.native
        if optimizer is None or type(optimizer) not in (SGD, Adam, AdamW, RMSProp):  # A subclass has its own `update`.
            self._update_on_host(updater, params, grads)
            return
        slots = self._current_slots(updater, {name: params[name] for name in grads})
        steps = updater.advance(grads)
        if not steps:
            return
        rescaled = _rescaled(self._mirror.read(grads.values()), steps[0].rescale, optimizer.clip_global_norm)
        alike: dict[tuple[int, float, float, torch.dtype, bool], dict[str, torch.Tensor]] = {}
        for (name, count, lr, wd, _), grad in zip(steps, rescaled, strict=True):
            alike.setdefault((count, lr, wd, grad.dtype, "master" in slots[name]), {})[name] = grad
        for (count, lr, wd, _, has_masters), members in alike.items():
            weights = self._mirror.modify(params[name] for name in members)
            keys = slots[next(iter(members))]
            state = {key: self._mirror.modify(slots[name][key] for name in members) for key in keys}
            group = Group(weights, list(members.values()), state, count, lr, wd)
            (_apply_to_masters if has_masters else _apply)(optimizer, group)

    def _current_slots(self, updater: Updater, weights: Arrays) -> Mapping[str, Arrays]:
        if updater.slots_version != self._slots_version:
            self._slots, self._slots_version = {}, updater.slots_version
        for name in weights.keys() - self._slots.keys():
            self._slots[name] = updater.slots(name, weights[name])
        return self._slots

    def _update_on_host(self, updater: Updater, params: Arrays, grads: Arrays) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "The optimizer %s runs on the host, so every update copies the weights and gradients, which is slow. "
                "mxtrain's SGD, Adam, AdamW and RMSProp, and MXNet's SGD, NAG and Adam, update on PyTorch's device.",
                type(updater.optimizer).__name__,
            )
        self._slots = {}
        updater.update(params, grads)
