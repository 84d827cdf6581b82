"""`fit`: the loop over epochs and batches."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence

import attrs
import mxnet as mx
import numpy as np

from mxtrain.data.sources import batch_count, check_source
from mxtrain.data.sources.other import is_one_shot
from mxtrain.errors import InputError, unknown_name, whole
from mxtrain.keys import Names, as_names
from mxtrain.metrics import Loss
from mxtrain.metrics.scores import VALIDATION, score_names
from mxtrain.metrics.totals import merge_for
from mxtrain.monitor import Monitor
from mxtrain.session import scoring
from mxtrain.session.results import StepResult
from mxtrain.session.session import Session
from mxtrain.storage.checkpoints import Checkpoints
from mxtrain.training.callbacks import Callback, Event, Kind, as_callbacks
from mxtrain.training.history import Epoch, History
from mxtrain.training.module_style import ModuleCallbacks, StockCallbacks, as_monitor
from mxtrain.training.position import Position
from mxtrain.training.progress import Progress
from mxtrain.training.signals import NUMBERS, Abandoned, HeldSignals

logger = logging.getLogger(__name__)

_END = object()


def fit(
    session: Session,
    data: Iterable[object],
    *,
    epochs: int,
    metrics: scoring.Metrics = (),
    validation: Iterable[object] | None = None,
    validation_metrics: scoring.Metrics | None = None,
    monitor: Monitor | mx.mon.Monitor | None = None,
    checkpoints: Checkpoints | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    progress: str | bool | None = "auto",
    fetch: Names = (),
    batch_end_callback: StockCallbacks = None,
    epoch_end_callback: StockCallbacks = None,
) -> History:
    """Train for `epochs` passes over `data`, and return each epoch's scores.

    `data` and `validation` are batches from a Dataset, a DataIter, a DataLoader or any iterable. The loss is always
    scored, and `validation_metrics` take the place of `metrics` in validation. With `checkpoints`, the run resumes
    from the newest one, and `epochs` includes those done before.
    `batch_end_callback` and `epoch_end_callback` are those of `Module.fit`.

    Module's callbacks count epochs and batches from 0, and their `locals` hold `session` and `event`. A callback that
    resets `eval_metric` doesn't affect the epoch's scores. `epoch_end_callback` runs after validation, with copies of
    the parameters, and its symbol is None for an untraced block. An `mx.mon.Monitor` gives its settings to one of ours.

    A generator serves for one epoch only. A callback that is a context manager is entered. If one stops the run in mid-
    epoch, the History gets the part that was done, and a resumed run goes on from there.
    """
    _check_arguments(session, [data] if validation is None else [data, validation], checkpoints)
    epochs = whole("epochs", epochs, 0)
    given = scoring.flatten(metrics)
    metrics = _with_loss(given)
    if validation is None and validation_metrics is not None:
        raise InputError("validation_metrics needs validation=, the batches to score.")
    validated = metrics if validation_metrics is None else _with_loss(scoring.flatten(validation_metrics))
    scored = [*validated, *metrics]
    if checkpoints and checkpoints.best:
        _check_score(checkpoints.best, scored)
        checkpoints.rank_by(scored)
    callbacks = as_callbacks(callbacks, scored)
    if batch_end_callback is not None or epoch_end_callback is not None:
        callbacks.insert(0, ModuleCallbacks(batch_end_callback, epoch_end_callback, given or metrics))
    position = Position(data, metrics, callbacks, session.cluster, saving=checkpoints is not None)
    shown = Progress(False if session.cluster.rank else progress)
    logs_tensors, monitor = not isinstance(monitor, Monitor), as_monitor(monitor)
    run = _Run(
        session, position, epochs, validation, validated, monitor, logs_tensors, checkpoints, shown, as_names(fetch)
    )

    with contextlib.ExitStack() as stack:
        for callback in position.callbacks:
            if isinstance(callback, contextlib.AbstractContextManager):
                stack.enter_context(callback)
        if checkpoints is not None:
            stack.enter_context(run.signals)
            if not session.cluster.rank:
                stack.enter_context(checkpoints)
            run.resume(checkpoints)
        for name, source in (("data", data), ("validation", validation)):
            if is_one_shot(source) and epochs - len(position.history) > 1:
                raise InputError(
                    f"{name} is a one-shot iterator ({type(source).__name__}), which would be exhausted after one "
                    "epoch. Pass a list, a Dataset, or an object whose __iter__ starts afresh."
                )
        if monitor is not None:
            if not monitor.watches(session):
                monitor.install(session)
                stack.callback(monitor.uninstall, session)
            stack.callback(monitor.flush)
        stack.callback(shown.close)
        run.train()
    return position.history


def _with_loss(metrics: list[mx.metric.EvalMetric]) -> list[mx.metric.EvalMetric]:
    scoring.check_distinct(metrics)
    return metrics if any(metric.name == "loss" for metric in metrics) else [Loss(), *metrics]


def _check_arguments(session: object, sources: Sequence[object], checkpoints: object) -> None:
    if not isinstance(session, Session):
        raise InputError(
            f"fit trains a Session, but got a {type(session).__name__}. Make one of a Symbol, as in "
            "Session(symbol, iterator.provide_data, optimizer=mxtrain.SGD(0.1)); for a Gluon block, add loss=."
        )
    session.updater  # noqa: B018  Refuses a Session that can't train.
    for source in sources:
        check_source(source)
    if not isinstance(checkpoints, Checkpoints | None):
        raise InputError(f"checkpoints must be a Checkpoints(folder, every=...); got {checkpoints!r}.")


def _check_score(name: str, metrics: Sequence[mx.metric.EvalMetric]) -> None:
    """Refuse a misspelt score now, if every metric can say what its scores are called."""
    found = [score_names(metric) for metric in metrics]
    names = [name for own in found for name in own or ()]
    if all(found) and name.removeprefix(VALIDATION) not in names:
        raise unknown_name("score", name, names)


def _add_location(error: Exception, place: str) -> None:
    """Add to an error's message, and keep its type."""
    note = f"This happened in {place}."
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{note}",)
    elif hasattr(error, "add_note"):
        error.add_note(note)
    else:
        logger.error("%s: %s", type(error).__name__, note)


@attrs.define
class _Run:
    session: Session
    position: Position
    epochs: int
    validation: Iterable[object] | None
    validation_metrics: list[mx.metric.EvalMetric]
    monitor: Monitor | None
    logs_tensors: bool  # As Module does with MXNet's monitor
    checkpoints: Checkpoints | None
    progress: Progress
    fetch: tuple[str, ...]
    signals: HeldSignals = attrs.field(factory=HeldSignals)
    place: str = ""  # Where an error happened, if not in a step
    clock: float = 0.0
    stopped: bool = False  # By a callback
    checked: bool = False

    def resume(self, checkpoints: Checkpoints) -> None:
        extra = checkpoints.resume(self.session, self.position.check)
        if extra is not None:
            self.position.load(extra)
            done, batch = len(self.position.history), self.position.batch
            self.progress.say(
                f"Resuming from {checkpoints.restored} after {done} epochs"
                + (f" and {batch} batches." if batch else ".")
            )

    def train(self) -> None:
        session, position = self.session, self.position
        session.cluster.broadcast(session.params)
        while len(position.history) < self.epochs and not self.stopped:
            number = len(position.history) + 1
            try:
                complete = self.steps(number)
                if not complete:
                    self.save()  # In mid-epoch, so that a later run goes on from here
                if not complete and self.signals.received:
                    self.progress.say(f"Interrupted. Saved at update {session.updates}.")
                    return
                if position.batch:
                    self.finish_epoch(number, complete)
            except Exception as error:
                _add_location(error, f"epoch {number}, {self.place or f'batch {position.batch + 1}'}")
                raise
        self.emit("end", len(position.history))

    def steps(self, number: int) -> bool:
        """Run the rest of an epoch's steps. False if a signal or a callback cut that short."""
        session, position = self.session, self.position
        self.place, self.clock = "", time.perf_counter()
        if not position.batch:
            session.reset_states()
            for metric in position.metrics:
                metric.reset()
        count = batch_count(position.feed.data, training=True)
        with contextlib.closing(position.feed.batches(session.epochs, position.batch)) as batches:
            self.progress.start(number, self.epochs, position.batch, count)
            self.emit("start", number)
            cut = self.step_through(batches, number)
        if not position.batch and not cut:
            raise InputError("The data gave no batches. It is empty, or an iterator that is already exhausted.")
        if session.pending:
            position.rate = session.learning_rate
            with self.monitor or contextlib.nullcontext():
                session.flush()
            self.emit("step", number)
        return not cut

    def step_through(self, batches: Iterator[object], number: int) -> bool:
        """Train on the batches. True if a signal or a callback cut that short."""
        session, position, cluster = self.session, self.position, self.session.cluster
        while not self.must_stop():
            try:
                alone = self.checkpoints and cluster.size == 1
                batch = self.signals.wait_for(lambda: next(batches, _END)) if alone else next(batches, _END)
            except Abandoned:
                return True
            if not cluster.sum_numbers([batch is not _END])[0]:  # The workers' iterators may differ in length.
                return False
            result = self.step(None if batch is _END else batch)
            position.batch += 1
            if not self.checked and not session.pending:
                self.check_once()
            position.samples += result.rows
            self.progress.step(position.batch, result.rows * cluster.size, self.scores)
            self.place = f"a callback after batch {position.batch}"
            self.emit("step", number, result)
            if self.checkpoints and self.checkpoints.due(session):
                self.place = f"the checkpoint after batch {position.batch}"
                self.save()
            self.place = ""
        return True

    def check_once(self) -> None:
        """One update shows what the metrics and the optimizer keep. Refuse now what would fail later."""
        self.checked, self.place = True, f"a check after batch {self.position.batch}"
        for metric in self.position.metrics if self.session.cluster.size > 1 else ():
            merge_for(metric)
        if self.checkpoints:
            self.position.check_savable()
            self.session.updater.state()

    def must_stop(self) -> bool:
        """Whether a callback or a signal ends the run, on any worker. A signal waits for the update under way."""
        noted = [self.signals.received == number and not self.session.pending for number in NUMBERS]
        stopped, *signalled = self.session.cluster.sum_numbers([self.stopped, *noted])
        self.stopped = bool(stopped)
        if any(signalled):
            self.signals.received = next(number for number, count in zip(NUMBERS, signalled, strict=True) if count)
        return self.stopped or any(signalled)

    def step(self, batch: object) -> StepResult:
        self.position.rate = self.session.learning_rate
        if self.monitor is None:
            return self.session.step(batch, metrics=self.position.metrics, fetch=self.fetch)
        with self.monitor:
            sampled = self.monitor.sampling
            result = self.session.step(batch, metrics=self.position.metrics, fetch=self.fetch)
            if self.logs_tensors:
                self.monitor.toc_print()
        if sampled and result.rows:  # A metric that has seen nothing may have no score.
            self.monitor.log_scores(
                self.monitor.step, self.scores() | ({} if result.loss is None else {"loss": result.loss})
            )
        return result

    def scores(self) -> dict[str, float]:
        return scoring.scores(self.position.metrics)

    def finish_epoch(self, number: int, complete: bool) -> None:
        session, position = self.session, self.position
        self.progress.end_steps()
        train = position.epoch_scores()
        self.place = "validation"
        validation = {}
        if self.validation is not None:
            validation = session.evaluate(self.validation, self.validation_metrics, training_outputs=True)
        rate = session.learning_rate if position.rate is None else position.rate  # Older checkpoints lack it.
        epoch = Epoch(number, train, validation, self.elapsed(), position.samples, session.updates, rate)
        position.history.epochs.append(epoch)
        session.epochs += complete
        self.progress.finish(epoch, position.batch)
        if self.monitor is not None and validation:
            self.monitor.log_scores(self.monitor.step, {VALIDATION + name: value for name, value in validation.items()})

        self.place = "a callback at its end"
        self.emit("epoch", number)
        self.stopped = bool(session.cluster.sum_numbers([self.stopped])[0])
        position.batch, position.samples, position.seconds = 0, 0, 0.0
        if self.checkpoints and complete:
            self.place = "the checkpoint at its end"
            score = None if self.checkpoints.best is None else epoch.score(self.checkpoints.best)
            if self.stopped or number == self.epochs or self.checkpoints.improves(score):
                self.save(score)

    def elapsed(self) -> float:
        """The time that the epoch has taken so far, in earlier runs too."""
        now = time.perf_counter()
        self.position.seconds += now - self.clock
        self.clock = now
        return self.position.seconds

    def emit(self, kind: Kind, number: int, result: StepResult | None = None) -> None:
        position = self.position
        if position.callbacks:
            counts = number, position.batch, self.session.updates
            metrics = position.metrics
            if kind == "epoch":
                metrics = [*self.validation_metrics, *(m for m in metrics if m not in self.validation_metrics)]
            event = Event(kind, self.session, position.history, *counts, result, metrics)
            answers = [callback(event) for callback in position.callbacks]
            self.stopped |= any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

    def save(self, score: float | None = None) -> None:
        if self.checkpoints:
            self.elapsed()
            self.checkpoints.record(self.session, self.position.dump(), score)
