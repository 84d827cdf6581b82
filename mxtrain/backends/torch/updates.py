"""An Updater's update of all weights together, by PyTorch's fused kernels. The host never waits."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mxnet.ndarray import NDArray
from mxnet.ndarray.sparse import BaseSparseNDArray
from torch import Tensor

from mxtrain.backends.torch import update_kernels as kernels
from mxtrain.backends.torch.arrays import Views
from mxtrain.backends.torch.operators.dtypes import at_least_float32
from mxtrain.optim.optimizers import SGD, Adam, AdamW, Optimizer, RMSProp
from mxtrain.optim.steppers import ParameterStep
from mxtrain.optim.updater import Updater

Arrays = Mapping[str, NDArray]
Tensors = Sequence[Tensor]

# For each Updater: its `slots_version`, each weight's slots, and the tensors of its arrays
_known: weakref.WeakKeyDictionary[Updater, tuple[int, dict[str, Arrays], Views]] = weakref.WeakKeyDictionary()


def _apply(
    optimizer: Optimizer, weights: Tensors, grads: Tensors, state: Mapping[str, Tensors], step: ParameterStep
) -> None:
    _, count, lr, wd, rescale = step
    options: dict[str, Any] = {"rescale_grad": rescale, "clip_gradient": optimizer.clip_gradient or -1.0}
    if isinstance(optimizer, SGD):
        kernel = kernels.nag if optimizer.nesterov and "momentum" in state else kernels.sgd
        kernel(weights, grads, state.get("momentum", ()), lr=lr, wd=wd, momentum=optimizer.momentum, **options)
    elif isinstance(optimizer, Adam):
        factor, epsilon = optimizer.corrections(count)
        if isinstance(optimizer, AdamW):
            kernels.decay(weights, lr * wd)
            wd = 0.0
        options |= {"beta1": optimizer.beta1, "beta2": optimizer.beta2, "epsilon": epsilon}
        kernels.adam(weights, grads, state["mean"], state["variance"], lr=lr * factor, wd=wd, **options)
    elif isinstance(optimizer, RMSProp):
        means, momenta = state.get("mean", ()), state.get("momentum", ())
        options |= {"gamma1": optimizer.gamma1, "gamma2": optimizer.gamma2, "epsilon": optimizer.epsilon}
        kernels.rmsprop(weights, grads, state["square"], means, momenta, lr=lr, wd=wd, **options)


def _apply_to_masters(
    optimizer: Optimizer, weights: Tensors, grads: Tensors, state: Mapping[str, Tensors], step: ParameterStep
) -> None:
    """Update float16 weights through their float32 copies. A weight that was set from outside overrides its copy."""
    masters = state["master"]
    for master, weight in zip(masters, weights, strict=True):
        torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
    _apply(optimizer, masters, [at_least_float32(grad) for grad in grads], state, step)
    torch._foreach_copy_(weights, masters)


def _within_norm(grads: Tensors, limit: float) -> Tensors:
    grads = [at_least_float32(grad) for grad in grads]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))
    return torch._foreach_mul(grads, torch.where(norm > limit, limit / norm, 1.0))


def _slots(updater: Updater, weights: Arrays, names: Arrays) -> tuple[Mapping[str, Arrays], Views]:
    version, slots, views = _known.get(updater, (-1, {}, Views()))
    if version != updater.slots_version:
        slots, views = {}, Views()
    for name in names.keys() - slots.keys():
        slots[name] = updater.slots(name, weights[name])
    _known[updater] = updater.slots_version, slots, views
    return slots, views


def update(updater: Updater, weights: Arrays, grads: Arrays, batch_size: int = 1) -> bool:
    """Update weights of one context. Returns False, and does nothing, if that takes the optimizer's own `update`."""
    optimizer = updater.native
    if optimizer is None or type(optimizer) not in (SGD, Adam, AdamW, RMSProp) or not grads:
        return False
    if any(
        isinstance(grad, BaseSparseNDArray) or isinstance(weights[n], BaseSparseNDArray) for n, grad in grads.items()
    ):
        return False
    slots, views = _slots(updater, weights, grads)
    steps = updater.advance(grads, batch_size)
    gradients: Tensors = views(list(grads.values()))
    if optimizer.clip_global_norm is not None:
        gradients = _within_norm(gradients, optimizer.clip_global_norm / steps[0].rescale)
    alike: dict[tuple[object, ...], list[tuple[ParameterStep, Tensor, Tensor]]] = {}
    for step, weight, gradient in zip(steps, views([weights[name] for name in grads]), gradients, strict=True):
        alike.setdefault((step.count, step.lr, step.wd, weight.dtype), []).append((step, weight, gradient))
    for group in alike.values():
        members, own, gradients = map(list, zip(*group, strict=True))
        first = members[0]
        state = {key: views([slots[step.name][key] for step in members]) for key in slots[first.name]}
        (_apply_to_masters if "master" in state else _apply)(optimizer, own, gradients, state, first)
    return True
