"""A model on its devices, and its parameters as the user sees them. Both follow the user's changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx

from mxtrain.arrays import ArrayLike
from mxtrain.errors import unknown_name
from mxtrain.graph.summary import Summary
from mxtrain.keys import Names
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Task
from mxtrain.optim.updater import Updater
from mxtrain.params import assign, match
from mxtrain.runtime.modes import exclusive
from mxtrain.session.choice import Placement, runner_for


class LiveModel:
    """A model's runner. It and the Updater are kept in step with what is frozen, and with a block's Parameters."""

    def __init__(
        self, model: Model, placement: Placement, frozen: Names, updater: Updater | None, optimize: bool
    ) -> None:
        self._model, self._updater, self._optimize = model, updater, optimize
        self.placement, self.frozen = placement, model.select(frozen)
        self._connect()

    def _connect(self) -> None:
        model = self._model
        self.runner = runner_for(model, self.placement, self._optimize)
        self._choose_trainable()
        self._fixed_gammas = set(model.fixed_gammas())
        if self._updater:
            self._updater.follow(model.net.symbol if model.block is None else model.block, self.runner.params)
            self._updater.set_defaults(*model.multipliers())

    def _choose_trainable(self) -> None:
        self._learnable, frozen = self._model.learnable(), set(self.frozen)
        self.runner.train_only([name for name in self._learnable if name not in frozen], frozen)

    def freeze(self, patterns: Names) -> None:
        self.frozen = self._model.select(patterns)
        self._choose_trainable()

    def move(self, placement: Placement) -> None:
        self._model.move(placement.home)
        if self._updater:
            self._updater.to(placement.home)
        self.placement = placement
        self._connect()

    def follow_block(self) -> None:
        """Take in the user's changes to a block's Parameters: their grad_req, multipliers and late initialization."""
        if self._model.block is None:
            return
        self._model.check()
        if self._model.adopt_late_parameters():
            self._connect()
        if self._updater:
            self._updater.set_defaults(*self._model.multipliers())
        if self._model.learnable() != self._learnable:
            self._choose_trainable()

    def run(self, batch: Batch, task: Task) -> Outputs:
        """A pass that gives deferred Parameters their first values is repeated, with a runner that knows them."""
        outputs = self.runner.run(batch, task)
        if self._model.adopt_late_parameters():
            self.runner.undo()
            self._connect()
            outputs = self.runner.run(batch, task)
        return outputs

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        """Update these parameters, except the gammas that a BatchNorm's `fix_gamma` defines as 1."""
        self.runner.update(updater, [name for name in names if name not in self._fixed_gammas])

    @exclusive
    def summary(self) -> Summary:
        return self._model.summary([name for name in self._model.learnable() if name not in self.frozen])


class LiveParams(dict[str, mx.nd.NDArray]):
    """Assigning to a name writes into its array. Removing a name affects only this mapping."""

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    @exclusive
    def update(self, *args: Any, **kwargs: Any) -> None:
        given = dict(*args, **kwargs)
        for name in given:
            if name not in self:
                raise unknown_name("parameter", name, self)
        values, report = match(given, {name: self[name].shape for name in given})
        report.require_all()
        assign(self, values)

    def __ior__(self, other: Any) -> LiveParams:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[type, tuple[dict[str, mx.nd.NDArray]]]:
        return dict, (dict(self),)  # A copy is a plain dict.

    def setdefault(self, name: str, default: object = None) -> mx.nd.NDArray:
        if name not in self:
            raise unknown_name("parameter", name, self)
        return self[name]
