"""What a Session holds: a model with its runner and its optimizer, which follow the user's changes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Concatenate, TypeVar

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, to_numpy
from mxtrain.errors import InputError
from mxtrain.graph.objective import Mode
from mxtrain.graph.reduction import Reduction
from mxtrain.graph.shapes import Spec
from mxtrain.keys import Names
from mxtrain.model.model import Model
from mxtrain.model.setup import BlockSetup
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays, LoadReport, ParameterOwner, ParameterSource, assign, match
from mxtrain.runtime import gluon
from mxtrain.runtime.modes import Arguments, Result, exclusively, in_custom_operator
from mxtrain.session.batches import Reader
from mxtrain.session.choice import Placement, runner_for
from mxtrain.session.guard import Guard
from mxtrain.session.results import LiveParams
from mxtrain.session.splitting import Splitter
from mxtrain.session.states import Carried, States

logger = logging.getLogger(__name__)


Owner = TypeVar("Owner", bound="SessionBase")


def locked(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Run a method under the process's lock."""

    @functools.wraps(method)
    def guarded(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if in_custom_operator():
            raise InputError("A CustomOp or a Function's backward can't call a Session: each would wait for the other.")
        with exclusively():
            if self._busy:  # A hook, a metric or a watcher has called back.
                return method(self, *args, **kwargs)
            self._busy = True
            try:
                return method(self, *args, **kwargs)
            finally:
                self._busy = False

    return guarded


class SessionBase(ParameterOwner):
    """All of a Session but its passes. It is ready once `_connect` has given it a model."""

    def __init__(
        self, updater: Updater | None, reduction: Reduction | None, optimize: bool, states: Mapping[str, str | int]
    ) -> None:
        self._updater = updater
        self._reduction, self._optimize, self._state_sources = reduction, optimize, states
        self._carried: dict[Mode, Carried] = {"train": {}, "predict": {}}
        self._guard: Guard | None = None
        self._busy = False
        self._unshared: list[str] = []  # New parameters, of which the workers may have different values

    @property
    def symbol(self) -> mx.sym.Symbol:
        """The user's graph. For a block it is the traced forward pass, without the loss."""
        return self._current().symbol

    @property
    def block(self) -> mx.gluon.Block | None:
        return self._model.block

    @property
    def traced(self) -> bool:
        """Whether the net runs as a graph. A block that runs under autograd has no `symbol`."""
        return self._current().traced

    @property
    def bucketed(self) -> bool:
        """Whether the net is a function of a bucket key. `symbol` is then the first bucket's."""
        return self._model.bucket_function is not None

    @property
    def inputs(self) -> dict[str, Spec]:
        return dict(self._model.inputs)

    @property
    def labels(self) -> dict[str, Spec]:
        return dict(self._model.labels)

    @property
    def context(self) -> mx.Context:
        """The context that holds `params`: the first of `contexts`."""
        return self._placement.home

    @property
    def contexts(self) -> list[mx.Context]:
        """Where the net is computed."""
        return list(self._placement.contexts)

    @property
    def backend(self) -> str:
        """Which library computes the net: "mxnet" or "torch"."""
        return self._placement.backend

    @property
    def params(self) -> Arrays:
        """The live parameters and auxiliary states. What is written into them counts from the next call."""
        return LiveParams(self._current(parameters_only=True).params)

    @params.setter
    def params(self, values: ParameterSource) -> None:
        self.set_params(values)

    @property
    def auxiliary(self) -> list[str]:
        """The names of the running statistics among `params`."""
        return list(self._model.auxiliary)

    @property
    def grads(self) -> Arrays:
        """The live gradients of the last step's mean loss, for the parameters that are trained."""
        return dict(self._runner.grads)

    @property
    def trainable(self) -> list[str]:
        self._current(parameters_only=True)
        return list(self._runner.grads)

    @property
    def frozen(self) -> list[str]:
        """The frozen parameters' names. Set it to names, layer names or regular expressions."""
        return list(self._model.frozen)

    @frozen.setter
    @locked
    def frozen(self, patterns: Names) -> None:
        self._follow_block(parameters_only=True)
        self._model.frozen = self._model.select(patterns)
        self._runner.train_only(self._model.trainable(), set(self._model.frozen))

    @property
    def states(self) -> dict[str, np.ndarray]:
        """Copies of the states that the next step starts from. One that is still zero is left out."""
        return {name: to_numpy(value).copy() for name, value in self._carried["train"].items()}

    @states.setter
    def states(self, values: Mapping[str, Array]) -> None:
        self._carried["train"] = self._states.checked(values)

    def reset_states(self) -> None:
        """Make the next step and the next prediction start from zeros."""
        self._carried = {"train": {}, "predict": {}}

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            raise InputError(
                "This Session has no optimizer, so it can't train. Pass one, as in optimizer=mxtrain.Adam()."
            )
        return self._updater

    @property
    def has_optimizer(self) -> bool:
        return self._updater is not None

    @property
    def updates(self) -> int:
        return self._updater.updates if self._updater else 0

    @property
    def learning_rate(self) -> float:
        """The rate of the next update. Setting it replaces the schedule."""
        return self.updater.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.updater.learning_rate = rate

    @locked
    def set_params(self, values: ParameterSource, *, strict: bool = True) -> LoadReport:
        """Load parameters in any of MXNet's key styles. Without `strict`, load those that fit and report the rest."""
        self._follow_block(parameters_only=True)
        model = self._model
        arrays, report = match(values, model.shapes, self.block, [*model.inputs, *model.labels, *model.zero_states])
        if strict:
            report.require_all()
        assign(model.params, arrays)
        logger.log(logging.INFO if report.loaded else logging.WARNING, "Loaded parameters: %s.", report)
        return report

    @locked
    def take_over(self, source: object, *, updates: int | None = None) -> None:
        """Go on from the optimizer's state and update count in a Module, a Trainer or an `mx.optimizer.Updater`."""
        self._follow_block(parameters_only=True)
        self.updater.take_over(source, self.params, updates=updates)

    @locked
    def summary(self) -> str:
        """A table of the layers, with their output shapes for the example inputs and their parameter counts."""
        self._follow_block()
        return self._model.summary().text()

    @locked
    def _repr_html_(self) -> str:
        self._follow_block()
        return self._model.summary().html()

    def _connect(self, model: Model, placement: Placement) -> None:
        """Make all that depends on the model or on its devices."""
        states, runner = States(model, self._state_sources), runner_for(model, placement, self._optimize)
        self._model, self._placement, self._runner = model, placement, runner
        self._states, self._reader = states, Reader(model, states.specs)
        self._splitter = Splitter(model, runner, self._reduction, placement)
        self._settings = gluon.settings(model.parameters.values())
        runner.train_only(model.trainable(), set(model.frozen))
        if self._updater:
            self._updater.follow(model.symbol if model.block is None else model.block, model.params)
            self._updater.set_defaults(*model.multipliers())
        if self._guard:
            self._guard.context, self._guard.needs_graph = placement.home, placement.needs_graph

    def _current(self, parameters_only: bool = False) -> Model:
        """The model, for a property. During a call it is the one that the call began with."""
        if self._guard and not self._busy:
            locked(SessionBase._follow_block)(self, parameters_only)
        return self._model

    def _follow_block(self, parameters_only: bool = False) -> None:
        """Take in the user's changes to a block: to its Python, its children and its Parameters' settings."""
        guard, model = self._guard, self._model
        if guard is None:
            return
        model.check_sharing()
        if guard.take_late_parameters():
            self._connect(model, self._placement)
        if not guard.is_current(parameters_only):
            guard.renew()
        self._take_model(guard.model)
        model = self._model
        if (settings := gluon.settings(model.parameters.values())) != self._settings:
            self._settings = settings
            if self._updater:
                self._updater.set_defaults(*model.multipliers())
            if model.trainable() != list(self._runner.grads):
                self._runner.train_only(model.trainable(), set(model.frozen))

    def _take_model(self, model: Model) -> None:
        """Go on with a block's new model. A Parameter that has left the block takes its optimizer's state along."""
        old = self._model
        if model is old:
            return
        placement = self._placement.checked_for(model)
        kept = [name for name, parameter in model.parameters.items() if old.parameters.get(name) is parameter]
        if self._updater and len(kept) < len(old.parameters):
            self._updater.keep_only({name: model.params[name] for name in kept}, old.params)
        model.frozen = [name for name in old.frozen if name in model.params]
        self._unshared += [name for name in model.params if name not in kept]
        self._connect(model, placement)


def block_setup(session: SessionBase) -> BlockSetup:
    """How a Session calls its block, for code that must call it in the same way."""
    return session._model.setup
