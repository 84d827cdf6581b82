"""Sampling Sessions."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from mxtrain.errors import NonFiniteError
from mxtrain.graph.anatomy import Anatomy, Origin
from mxtrain.monitor.checks import locate
from mxtrain.monitor.sample import Sample, Settings
from mxtrain.monitor.targets.reminder import Reminder

if TYPE_CHECKING:
    from mxtrain.model.protocol import Observer
    from mxtrain.session.base import SessionBase
    from mxtrain.session.session import Session


class SessionWatcher:
    """Gives a Session the sample to show its passes to, and adds the parameters and their gradients."""

    def __init__(
        self,
        session: Session,
        check_finite: bool,
        on_error: Callable[[NonFiniteError, int], None],
        reminder: Reminder,
    ) -> None:
        self._session = weakref.ref(session)
        self.check_finite = check_finite
        self._on_error, self._reminder = on_error, reminder
        self._sample: Sample | None = None
        self._unread = False  # The last pass left gradients that no record has taken yet.

    def start(self, sample: Sample) -> None:
        self._sample = sample
        sample.cleanup.callback(self._stop)
        sample.finishers.append(lambda: self._finish(sample))

    def _finish(self, sample: Sample) -> None:
        if session := self._session():
            if self._unread and not session.pending:  # A step that made no update
                self._add_gradients(session, sample)
            _track(session, sample, training=False)

    def _stop(self) -> None:
        self._sample, self._unread = None, False

    def before_pass(self, session: SessionBase, training: bool) -> Observer | None:
        if not self.check_finite:  # That works without tic and toc.
            self._reminder.note_pass(training)
        if self._sample is not None:
            self._unread = training
            _track(session, self._sample, training=False)
        return self._sample

    def before_update(self, session: SessionBase) -> None:
        if self._sample is not None:
            self._add_gradients(session, self._sample)
            _track(session, self._sample, training=True)

    @functools.cached_property
    def _anatomy(self) -> Anatomy | None:
        session = self._session()
        return Anatomy(session.symbol) if session and session.traced else None

    def _add_gradients(self, session: SessionBase, sample: Sample) -> None:
        self._unread = False
        for name, gradient in reversed(session.grads.items()):
            origin = Origin.parameter(name)
            sample.add(self._anatomy.gradient(origin) if self._anatomy else origin.gradient(), gradient)

    def explain(self, session: SessionBase, replay: Callable[[Observer], None]) -> NonFiniteError:
        sample = Sample(session.updates + 1, Settings(re.compile("(?!)")), checking=True)
        with sample.cleanup:
            _track(session, sample, training=False)
            replay(sample)
            self._add_gradients(session, sample)
            trace = sample.finish()[1]
        error = locate(trace, sample.step) or NonFiniteError(
            f"The loss is not finite at step {sample.step}, though every tensor of the network is. "
            "A sum has overflowed: scale the targets or the loss down.",
            "loss",
        )
        error.args = (f"{error} The step changed nothing.",)
        self._on_error(error, sample.step)
        return error


def _track(session: SessionBase, sample: Sample, training: bool) -> None:
    states, trainable = set(session.auxiliary), set(session.trainable)
    for name, array in session.params.items():
        sample.track(name, "state" if name in states else "weight", array, 0, training and name in trainable)
