"""The Watcher that a Monitor puts on a Session."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from mxtrain.engine.watch import Watcher
from mxtrain.errors import NonFiniteError
from mxtrain.monitor.anatomy import Anatomy
from mxtrain.monitor.executors import Executor, Listener, Plan
from mxtrain.monitor.nonfinite import locate
from mxtrain.monitor.records import Origin
from mxtrain.monitor.sample import Sample, Settings


class SessionWatcher:
    def __init__(self, session: Any, check_finite: bool, on_error: Callable[[NonFiniteError, int], None]) -> None:
        self.session = weakref.ref(session)
        self.check_finite = check_finite
        self._on_error = on_error
        self._sample: Sample | None = None
        self._plans: weakref.WeakKeyDictionary[Executor, Plan] = weakref.WeakKeyDictionary()
        self._listeners: dict[Executor, Listener] = {}
        self._shown: Anatomy | None = None

    @property
    def sampling(self) -> bool:
        return self._sample is not None

    def start(self, sample: Sample) -> None:
        self._sample = sample
        sample.cleanup.callback(self._stop)
        sample.finishers.append(lambda: self._track(sample, training=False))

    def _stop(self) -> None:
        self._sample, self._listeners = None, {}

    def _track(self, sample: Sample, training: bool) -> None:
        session: Any = self.session()
        if session is not None:
            states, trainable = set(session.symbol.list_auxiliary_states()), set(session.trainable)
            for name, array in session.params.items():
                sample.track(name, "state" if name in states else "weight", array, 0, training and name in trainable)

    def _plan(self, symbol: mx.sym.Symbol, executor: Executor, params: Any) -> Plan:
        if executor not in self._plans:
            arrays = {**executor.arg_dict, **params}
            known = {name: arrays[name].shape for name in symbol.list_arguments() if name in arrays}
            internals = symbol.get_internals()
            shapes = zip(internals.list_outputs(), internals.infer_shape_partial(**known)[1] or ())
            usable = {name: shape for name, shape in shapes if shape and all(size > 0 for size in shape)}
            self._plans[executor] = Plan.of(executor, Anatomy(symbol), usable)
        return self._plans[executor]

    def before_pass(self, symbol: mx.sym.Symbol, executors: Sequence[Executor]) -> None:
        session: Any = self.session()
        sample, params = self._sample, session.params
        if sample is None:
            return
        for lane, executor in enumerate(executors):
            plan = self._plan(symbol, executor, params)
            self._shown = plan.shown
            for name, array in executor.arg_dict.items():
                if name in plan.shown.origins and name not in params:
                    sample.add(plan.shown.origins[name], array, lane, len(executors))
            if executor not in self._listeners:
                self._listeners[executor] = Listener(sample, executor, plan, lane, len(executors))
            self._listeners[executor].lanes = len(executors)
            self._listeners[executor].begin_forward()
        self._track(sample, training=False)

    def _add_gradients(self, sample: Sample) -> None:
        session: Any = self.session()
        gradients = session.grads
        for name in reversed(list(session.trainable)):
            origin = Origin.parameter(name)
            sample.add(self._shown.gradient(origin) if self._shown else origin.gradient(), gradients[name])

    def before_update(self) -> None:
        if self._sample is not None:
            for listener in self._listeners.values():
                listener.tap.reraise()
            self._add_gradients(self._sample)
            self._track(self._sample, training=True)

    def explain(self, replay: Callable[[Watcher], None]) -> NonFiniteError:
        session: Any = self.session()
        for listener in self._listeners.values():  # The replay uses the same executors, but is no part of a sample.
            listener.muted = True
        sample = Sample(session.updates + 1, Settings(re.compile("(?!)")), checking=True)
        investigator = SessionWatcher(session, False, self._on_error)
        with sample.cleanup:
            investigator.start(sample)
            replay(investigator)
            investigator._add_gradients(sample)
            trace = sample.finish()[1]
        error = locate(trace, sample.step) or NonFiniteError(
            f"The loss is not finite at step {sample.step}, though every tensor of the network is. "
            "A sum has overflowed: scale the targets or the loss down.",
            "loss",
        )
        error.args = (f"{error} The step changed nothing: {session.updates} updates have been made.",)
        self._on_error(error, sample.step)
        return error
