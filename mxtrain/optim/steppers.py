"""A Stepper adapts an optimizer to the Updater. This has the protocol, and the Stepper of mxtrain's own optimizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.optim.operands import Form, Operand, Tree, grouped
from mxtrain.optim.optimizers import SGD, Adam, AdamW, Optimizer
from mxtrain.optim.schedules import as_schedule
from mxtrain.runtime import updating

_FLUSH_EVERY, _NEGLIGIBLE = 64, 1e-25
# Multi-tensor Adam waits for the device and rounds the variance worse, so it is used for this many tensors or more.
_FEWEST_FOR_ADAM = 16

Slots = dict[str, Tree]  # One parameter's "state" and, for a float16 weight, its "master"


class ParameterStep(NamedTuple):
    """One parameter's part in an update. `lr` and `wd` include its multipliers."""

    name: str
    count: int  # type: ignore[assignment]  # Of this parameter's updates, from 1
    lr: float
    wd: float
    rescale: float


class Update(NamedTuple):
    """Everything about one update but its arrays."""

    steps: dict[str, ParameterStep]
    done: int  # The Updater's updates before this one
    rate: Callable[[int], float]  # Before multipliers, after so many updates
    lr_mult: Mapping[str, float]
    wd_mult: Mapping[str, float]


class Stepper(Protocol):
    kind: str  # The optimizer's name in a checkpoint
    first_update: int  # Where its schedule and its counts begin
    scalars: dict[str, float]  # Numbers that it changes in itself, such as Nadam's m_schedule

    @property
    def native(self) -> Optimizer | None: ...
    @property
    def wd(self) -> float: ...
    @property
    def rescale_grad(self) -> float | None: ...
    def rate(self, done: int) -> float: ...
    def multipliers(self) -> tuple[dict[str, float], dict[str, float]]: ...
    def init(self, name: str, weight: NDArray) -> Slots: ...
    def groups(self, forms: Mapping[str, Form]) -> list[list[str]]: ...
    def apply(
        self,
        update: Update,
        groups: Sequence[Sequence[str]],
        operands: Mapping[str, Operand],
        slots: Mapping[str, Slots],
    ) -> None: ...


class OwnStepper:
    """One of mxtrain's optimizers."""

    first_update = 0

    def __init__(self, optimizer: Optimizer) -> None:
        self.native = optimizer
        self.kind = type(optimizer).__name__
        self.wd = float(getattr(optimizer, "wd", 0.0))
        self.rescale_grad = optimizer.rescale_grad
        self.scalars: dict[str, float] = {}
        self._schedule = as_schedule(optimizer.lr)
        self._clip = {"clip_gradient": optimizer.clip_gradient} if optimizer.clip_gradient else {}

    def rate(self, done: int) -> float:
        return self._schedule(done)

    def multipliers(self) -> tuple[dict[str, float], dict[str, float]]:
        return {}, {}

    def init(self, name: str, weight: NDArray) -> Slots:
        return {"state": dict(self.native.init(weight))}

    def groups(self, forms: Mapping[str, Form]) -> list[list[str]]:
        return grouped(forms)

    def apply(
        self,
        update: Update,
        groups: Sequence[Sequence[str]],
        operands: Mapping[str, Operand],
        slots: Mapping[str, Slots],
    ) -> None:
        optimizer = self.native
        for group in groups:
            steps = [update.steps[name] for name in group]
            if len(steps) > 1:
                rows = {name: (*operands[name][:2], *_state(slots[name]).values()) for name in group}
                steps = self._together(steps, rows)
            for name, count, lr, wd, rescale in steps:
                weight, grad, form = operands[name]
                if form.sparse_grad and not optimizer.lazy:
                    grad = grad.tostype("default")
                state = _state(slots[name])
                optimizer.update(weight, grad, state, count, lr=lr, wd=wd, rescale_grad=rescale, **self._clip)
        for step in update.steps.values():
            if step.count % _FLUSH_EVERY == 0:
                self._flush(_state(slots[step.name]), operands[step.name].form)

    def _together(self, steps: list[ParameterStep], rows: Mapping[str, Sequence[NDArray]]) -> list[ParameterStep]:
        """Make the steps that a multi-tensor operator can, and return the others. A subclass has its own `update`."""
        optimizer = self.native
        if type(optimizer) is SGD and not optimizer.nesterov:
            names, _, lrs, wds, rescales = zip(*steps, strict=True)
            options = self._clip | ({"momentum": optimizer.momentum} if optimizer.momentum else {})
            operator = "multi_sgd_mom_update" if optimizer.momentum else "multi_sgd_update"
            chosen = [rows[name] for name in names]
            updating.update_many(operator, chosen, lrs=lrs, wds=wds, rescale_grad=rescales[0], **options)
            return []
        if type(optimizer) is not Adam and type(optimizer) is not AdamW:
            return steps
        # The operator's decay is AdamW's, and it takes one epsilon, which depends on the count.
        count, decoupled = steps[0].count, type(optimizer) is AdamW
        fitting = {step.name: step for step in steps if step.count == count and (decoupled or not step.wd)}
        weight = rows[steps[0].name][0]
        if len(fitting) < _FEWEST_FOR_ADAM or weight.dtype != np.float32:
            return steps
        factor, epsilon = optimizer.corrections(count)
        names, _, lrs, wds, rescales = zip(*fitting.values(), strict=True)
        updating.update_many(
            "_multi_adamw_update",
            [rows[name] for name in names],
            mx.nd.full((1,), rescales[0], weight.context),
            etas=lrs,
            lrs=(factor,) * len(names),
            wds=wds,
            beta1=optimizer.beta1,
            beta2=optimizer.beta2,
            epsilon=epsilon,
            **self._clip,
        )
        return [step for step in steps if step.name not in fitting]

    def _flush(self, state: Mapping[str, NDArray], form: Form) -> None:
        """With no gradient, as behind a dead ReLU, a running mean decays into denormal numbers, which slow a CPU."""
        if form.context.device_type != "gpu" and form.dtype != np.float64 and not (form.sparse and self.native.lazy):
            for slot in state.keys() - {"variance"}:
                array = state[slot]
                array *= array.abs() > _NEGLIGIBLE


def _state(slots: Slots) -> dict[str, NDArray]:
    return slots["state"]  # type: ignore[return-value]
