"""Callbacks that steer a run. A callback is any function of an Event; by returning True it stops the run.

If it has a `state` dict of JSON values and NumPy arrays, checkpoints keep that. If it is a context manager, `fit`
enters it for the length of the run.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.errors import InputError, check_number, whole
from mxtrain.keys import under
from mxtrain.metrics.scores import check_mode, higher_is_better
from mxtrain.runtime.gluon import structural_names
from mxtrain.session.results import StepResult
from mxtrain.session.session import Session
from mxtrain.training.history import History

logger = logging.getLogger(__name__)

Kind = Literal["start", "step", "epoch", "end"]


@attrs.frozen
class Event:
    """An epoch is about to "start", a "step" or an "epoch" is done, or the run is at its "end". Epochs count from 1."""

    kind: Kind
    session: Session
    history: History
    epoch: int
    batch: int  # How many of this epoch's batches are done
    updates: int
    result: StepResult | None = None  # Of a step
    metrics: Sequence[mx.metric.EvalMetric] = ()

    @property
    def fetched(self) -> dict[str, np.ndarray]:
        """After a step, the tensors that `fit(fetch=...)` names."""
        return self.result.fetched if self.result else {}

    @property
    def scores(self) -> dict[str, float]:
        """After an epoch, its scores."""
        return self.history[-1].scores if self.kind == "epoch" else {}


class _PatienceCallback:
    """Counts the epochs since a score last improved. The validation score is used where there is one."""

    def __init__(self, metric: str, patience: int, min_delta: float, mode: str | None) -> None:
        check_number("min_delta", min_delta)
        self.metric, self.patience, self.min_delta = metric, whole("patience", patience, 1), min_delta
        check_mode(metric, mode)
        self.mode = mode
        self.__enter__()

    def __enter__(self) -> None:
        """Each `fit` starts afresh, unless it resumes."""
        self.state: dict[str, Any] = {"best": math.inf, "waited": 0}

    def __exit__(self, *_: object) -> None:
        pass

    def sign(self, metrics: Sequence[mx.metric.EvalMetric]) -> int:
        """The factor that makes lower better."""
        return -1 if higher_is_better(self.metric, self.mode, metrics) else 1

    def _improved(self, event: Event) -> bool:
        value = event.history[-1].score(self.metric) * self.sign(event.metrics)
        improved = value < self.state["best"] - self.min_delta  # NaN never is an improvement.
        self.state.update({"best": value, "waited": 0} if improved else {"waited": self.state["waited"] + 1})
        return improved


class EarlyStopping(_PatienceCallback):
    """Stop after `patience` epochs without improvement. With `restore`, the run ends on its best weights."""

    def __init__(
        self,
        metric: str = "loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore: bool = True,
    ) -> None:
        super().__init__(metric, patience, min_delta, mode)
        self.restore = restore

    def __call__(self, event: Event) -> bool:
        if event.kind == "epoch" and self._improved(event) and self.restore:
            self._keep(event.session)
        stop = self.state["waited"] >= self.patience
        if event.kind == "end":  # After the last checkpoint, whose weights must be those of its optimizer state.
            if stop:
                logger.info("Stopped: %s has not improved for %d epochs.", self.metric, self.patience)
            if best := under("weights/", self.state):
                event.session.set_params(best)
        return stop

    def _keep(self, session: Session) -> None:
        """A block's weights go by their place in it, since Gluon's names may differ in the run that resumes."""
        found = {} if session.block is None else structural_names(session.block)
        places = {name: path for path, name in found.items()}
        self.state = {key: value for key, value in self.state.items() if "/" not in key}
        for name, array in session.params.items():
            self.state[f"weights/{places.get(name, name)}"] = array.asnumpy()


class ReduceOnPlateau(_PatienceCallback):
    """Multiply the learning rate by `factor`, down to `min_lr`, after each `patience` epochs without improvement."""

    def __init__(
        self,
        metric: str = "loss",
        patience: int = 2,
        *,
        factor: float = 0.1,
        min_lr: float = 0.0,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(metric, patience, min_delta, mode)
        check_number("factor", factor, positive=True, below=1)
        check_number("min_lr", min_lr)
        self.factor, self.min_lr = factor, min_lr

    def __call__(self, event: Event) -> None:
        if event.kind == "epoch" and not self._improved(event) and self.state["waited"] >= self.patience:
            self.state["waited"] = 0
            rate = event.history[-1].learning_rate  # Not the next update's: the schedule may end here.
            if rate > self.min_lr:
                factor = max(self.factor, self.min_lr / rate)
                event.session.updater.scale_learning_rate(factor)
                logger.info("The learning rate goes from %g to %g.", rate, rate * factor)


def updated(event: Event, every: int) -> bool:
    """Whether the event is that of a step which brought the update count to a multiple of `every`."""
    return event.kind == "step" and not event.session.pending and event.updates % every == 0


class ResetOptimizer:
    """Forget the optimizer's momenta and moments after every `every` updates."""

    def __init__(self, every: int) -> None:
        self.every = whole("every", every, 1)

    def __call__(self, event: Event) -> None:
        if updated(event, self.every):
            event.session.updater.reset()


Callback: TypeAlias = Callable[[Event], object]


def as_callbacks(callbacks: Callback | Iterable[Callback], metrics: Sequence[mx.metric.EvalMetric]) -> list[Callback]:
    """Check the callbacks before any training is spent."""
    found = [callbacks] if callable(callbacks) else list(callbacks)
    for callback in found:
        if not callable(callback):
            raise InputError(f"A callback is a function of an Event; got {callback!r}.")
        if getattr(callback, "__module__", None) == "mxnet.callback":
            raise InputError("Pass MXNet's own callbacks as batch_end_callback= or epoch_end_callback=.")
        if isinstance(callback, _PatienceCallback):
            callback.sign(metrics)
    return found
