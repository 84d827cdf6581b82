"""The Monitor: when to sample, what to watch, and where the results go."""

from __future__ import annotations

import logging
import numbers
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import attrs
import mxnet as mx

from mxtrain.atomic import StrPath, atomic_write
from mxtrain.errors import InputError, NonFiniteError, listed
from mxtrain.monitor.checks import CHECKS, NON_FINITE, WINDOW, Check, locate
from mxtrain.monitor.records import Finding, Record, table
from mxtrain.monitor.report import Journal
from mxtrain.monitor.sample import Sample, Settings
from mxtrain.monitor.sinks import JsonLines, TensorBoard
from mxtrain.monitor.targets.executors import ExecutorTargets
from mxtrain.monitor.targets.reminder import Reminder
from mxtrain.monitor.targets.sessions import SessionWatcher
from mxtrain.params import ParameterOwner
from mxtrain.runtime import taps
from mxtrain.runtime.modes import exclusive

if TYPE_CHECKING:
    from mxtrain.session.session import Session

logger = logging.getLogger("mxtrain.monitor")
_DEFAULT_BINS, _MAX_BINS = 30, 10_000
Watched: TypeAlias = "mx.executor.Executor | mx.mod.BaseModule | mx.gluon.Block | Session"


def _whole(value: float, low: int, high: float) -> bool:
    """MXNet's Monitor takes 100.0 for 100, so this one does too."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and value % 1 == 0 and low <= value <= high


def _compiled(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        compiled.match("")
    except (re.error, TypeError) as error:
        raise InputError(
            f"pattern must be a regular expression, such as '.*weight'; got {pattern!r}: {error}."
        ) from None
    return compiled


class Monitor:
    """Measures a model's tensors on the first step and every `interval` steps after it.

    The first five arguments are those of `mx.mon.Monitor`. `check_finite` raises NonFiniteError for the first tensor
    with NaN or infinity. `histograms` is True or a number of bins. `checks` turn records into `findings`.
    `jsonl` is a file, and `tensorboard` a folder, to write to.
    """

    def __init__(
        self,
        interval: int,
        stat_func: Callable[[mx.nd.NDArray], object] | None = None,
        pattern: str | re.Pattern[str] = ".*",
        sort: bool = False,
        monitor_all: bool = False,
        *,
        check_finite: bool = False,
        histograms: bool | int = False,
        checks: Iterable[Check] = CHECKS,
        jsonl: StrPath | None = None,
        tensorboard: StrPath | None = None,
    ) -> None:
        if not _whole(interval, 1, float("inf")):
            raise InputError(f"interval must be a whole number of steps, 1 or more; got {interval!r}.")
        if stat_func is not None and not callable(stat_func):
            raise InputError(f"stat_func must be a function of an NDArray; got {stat_func!r}. Did you mean pattern=?")
        if not isinstance(histograms, bool) and not _whole(histograms, 0, _MAX_BINS):
            raise InputError(f"histograms must be True, False or up to {_MAX_BINS} bins; got {histograms!r}.")
        self.checks = list(checks) if isinstance(checks, Iterable) else [checks]
        if not all(map(callable, self.checks)):
            raise InputError(f"checks must be functions from records to findings; got {checks!r}.")
        bins = _DEFAULT_BINS if histograms is True else int(histograms)
        self._settings = Settings(_compiled(pattern), stat_func, bins, bool(monitor_all))
        self.interval, self.sort, self.check_finite = int(interval), sort, check_finite
        self.step = 0
        self.records: list[Record] = []  # Those of the last sampled step
        self.findings: list[Finding] = []
        self._journal = Journal()
        self._sinks: list[Journal | JsonLines | TensorBoard] = [self._journal]
        self._sinks += [JsonLines(jsonl)] if jsonl is not None else []
        self._sinks += [TensorBoard(tensorboard)] if tensorboard is not None else []
        self._recent: dict[int, list[Record]] = {}
        self._sample: Sample | None = None
        self._reminder = Reminder()
        self._executors = ExecutorTargets(self._reminder)
        # Modules, blocks and Sessions; a Session's value is its watcher.
        self._targets: weakref.WeakKeyDictionary[Watched, SessionWatcher | None] = weakref.WeakKeyDictionary()
        self._installed = self._started = self._warned = False

    def install(self, target: Watched | Sequence[Watched]) -> Monitor:
        """Watch an executor, a Module, a Gluon block or a Session, or a list of them, besides those watched so far.

        No target is kept alive. A Session's step is an update, so accumulated batches share a number. A block's
        arguments are `data`, or `data0` and so on, and a child's result is `NAME_fwd_output`; install on `[block,
        loss]` to see the loss too. To put two Monitors on one BucketingModule, use this method. Executors on different
        contexts count as slices of one batch. An executor that has been sampled stays without operator bulking, since
        MXNet can't remove a callback.

        Labels, ids and outputs have no gradient record. Nor has an executor's inner tensor with eight or more readers
        or with a node whose name is not unique, nor one inside a SymbolBlock. Below a CustomOp or SVMOutput head,
        gradients keep that head's scale. `monitor_all` leaves out the inputs of a corrected layer.
        """
        targets: list[Watched] = list(target) if isinstance(target, list | tuple) else [target]
        for item in targets:
            if isinstance(item, mx.mod.BaseModule) and not item.binded:
                raise InputError("Bind the Module before installing a Monitor, or pass it as Module.fit(monitor=...).")
            if not isinstance(item, mx.executor.Executor | mx.mod.BaseModule | mx.gluon.Block | ParameterOwner):
                raise InputError(
                    f"A Monitor watches an executor, a Module, a Gluon block or a Session; got {type(item).__name__}."
                )
        for item in targets:
            if isinstance(item, mx.executor.Executor):
                self._executors.add(item)
            elif isinstance(item, mx.mod.BaseModule):  # Again if need be: it may have been bound anew.
                taps.install_on_module(item, self)
                self._targets[item] = None
            elif isinstance(item, mx.gluon.Block):
                self._targets[item] = None
                self._reminder.watch(item)
            elif item not in self._targets:
                watcher = self._targets[item] = SessionWatcher(
                    item, self.check_finite, self._note_error, self._reminder
                )
                item.watchers.append(watcher)
            self._installed = True
        return self

    def watches(self, target: Watched) -> bool:
        return target in self._executors or target in self._targets

    def uninstall(self, target: Watched | None = None) -> None:
        """Stop watching everything, or only one block or Session. Findings and the report's data stay."""
        if target is not None and (isinstance(target, mx.mod.BaseModule) or target not in self._targets):
            raise InputError("uninstall takes a block or a Session that the Monitor watches, or nothing to mean all.")
        self._abandon()
        for item in list(self._targets) if target is None else [target]:
            watcher = self._targets.pop(item)
            self._reminder.forget(item)
            if watcher and watcher in item.watchers:
                item.watchers.remove(watcher)
            if isinstance(item, mx.mod.BaseModule):
                taps.remove_from_module(item, self)
        if target is None:
            self._executors.remove()
        self._installed = bool(self._targets) or bool(self._executors)
        self.flush()

    @property
    def sampling(self) -> bool:
        """Whether the step between the last `tic` and its `toc` is a sampled one."""
        return self._sample is not None

    def _abandon(self) -> None:
        sample, self._sample = self._sample, None
        if sample:
            sample.cleanup.close()

    def tic(self) -> None:
        """Begin a step. Call it before the forward pass."""
        self._abandon()
        self._reminder.note_tic()
        sessions = {target: watcher for target, watcher in self._targets.items() if watcher}
        # A Session's steps are its updates: a resumed run counts on, and batches that accumulate share a number.
        if not (self._started and any(session.pending for session in sessions)):
            self.step = max([self.step, *(session.updates for session in sessions)]) + 1
        if self._started and (self.step - 1) % self.interval:
            return
        self._started = True
        blocks = [target for target in self._targets if isinstance(target, mx.gluon.Block)]
        checking = self.check_finite and bool(blocks or self._executors)  # A Session checks for itself.
        sample = self._sample = Sample(self.step, self._settings, checking)
        self._executors.start(sample)
        for watcher in sessions.values():
            watcher.start(sample)
        if blocks:
            from mxtrain.monitor.targets.blocks import BlockPass  # It loads the autograd backend.

            BlockPass(sample, blocks)

    @exclusive
    def toc(self) -> list[Record]:
        """End a step and return its records, which are none unless it is sampled. Call it after the update."""
        self._reminder.note_toc()
        if not self._installed:
            self._abandon()
            raise InputError("The Monitor watches nothing. Call monitor.install(target) before tic and toc.")
        sample, self._sample = self._sample, None
        if sample is None:
            return []
        records, trace = sample.finish()
        self.records = sorted(records, key=lambda record: record.name) if self.sort else records
        if not records and not self._warned and not self.check_finite:
            self._warned = True
            logger.warning("No tensor's name starts with a match of the pattern %r.", self._settings.pattern.pattern)
        for sink in self._sinks:
            sink.write_records(records)
        self.flush()
        if sample.checking and (error := locate(trace, sample.step)):
            self._note_error(error, sample.step)
            raise error
        self._recent = dict(list((self._recent | {sample.step: records}).items())[-WINDOW:])
        recent = [record for kept in self._recent.values() for record in kept]
        found = [finding for check in self.checks if records for finding in check(recent) or ()]
        for finding in found:
            if not isinstance(finding, Finding):
                raise InputError(f"A check must give mxtrain.monitor.Finding objects, but gave {finding!r:.60}.")
        self._warn(self._note([attrs.evolve(finding, step=finding.step or sample.step) for finding in found]))
        return list(self.records)

    def toc_print(self) -> None:
        """`toc`, and show the records as a table: in the log if that shows INFO, as the stock one does, or printed."""
        if records := self.toc():
            if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
                logger.info("\n%s", table(records))
            else:
                print(table(records))

    def __enter__(self) -> Monitor:
        self.tic()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._abandon()
            self._reminder.note_toc()
        else:
            self.toc()

    def _note(self, findings: Iterable[Finding]) -> list[Finding]:
        """Keep each problem once for each layer. Returns the findings whose problems are new."""
        problems = {known.problem for known in self.findings}
        first = len(self.findings)
        for finding in findings:
            if all((known.problem, known.layer) != (finding.problem, finding.layer) for known in self.findings):
                self.findings.append(finding)
                for sink in self._sinks:
                    sink.write_finding(finding)
        return [finding for finding in self.findings[first:] if finding.problem not in problems]

    @staticmethod
    def _warn(findings: Sequence[Finding]) -> None:
        """One warning for each problem, with its layers, and the evidence of the first."""
        for problem in dict.fromkeys(finding.problem for finding in findings):
            alike = [finding for finding in findings if finding.problem == problem]
            logger.warning("%s", attrs.evolve(alike[0], layer=listed((finding.layer for finding in alike), 6)))

    def _note_error(self, error: NonFiniteError, step: int) -> None:
        evidence, _, remedy = str(error).rpartition("\n")
        self._note([Finding(NON_FINITE, error.name, evidence, remedy, step)])  # Raising it is warning enough.

    def log_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Add a loss or metrics to the report and the files. "validation NAME" is drawn together with "NAME"."""
        try:
            values = {str(k): float(v.asscalar() if isinstance(v, mx.nd.NDArray) else v) for k, v in scores.items()}
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"scores must map names to single numbers; got {scores!r:.80}.") from None
        for sink in self._sinks:
            sink.write_scores(int(step), values)

    def flush(self) -> None:
        """Put everything so far on the disk."""
        for sink in self._sinks:
            sink.flush()

    def write_report(self, path: StrPath, title: str = "Training report") -> None:
        """Write the run so far as one HTML file that needs nothing else."""
        with atomic_write(path) as file:
            file.write(self._journal.page(title).encode())
