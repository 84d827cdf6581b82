"""Saving a run whole, and bringing it back."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.atomic import StrPath
from mxtrain.errors import FormatError, InputError, whole
from mxtrain.metrics.scores import check_mode, higher_is_better
from mxtrain.params import as_ndarray
from mxtrain.runtime.modes import random_state, set_random_state
from mxtrain.runtime.private import kept
from mxtrain.session.session import Session
from mxtrain.storage.formats import savable
from mxtrain.storage.manifest import JsonObject, Saved
from mxtrain.storage.store import Store
from mxtrain.storage.subjects import Savable, subject_of
from mxtrain.storage.subjects.base import Frozen, Subject
from mxtrain.storage.workers import EXTRA, gather_parts, is_carried, own_part

logger = logging.getLogger(__name__)

Extra: TypeAlias = dict[str, Any]  # The caller's own JSON values and NumPy arrays


@attrs.define
class _Lineage:
    """A model's record of the checkpoints of one name in one folder that it has saved or restored."""

    frozen_at_start: Frozen
    last: dict[str, int] = attrs.field(factory=dict)  # The update counts that it last saved or restored
    newest: int = -1  # The highest count in the folder that it knows of; damaged ones count
    best: JsonObject | None = None
    finite: int | None = None  # The last count at which its parameters were finite


class _Lineages(dict[Path, _Lineage]):
    """Kept on the model, so that a new Checkpoints of the same folder goes on where an earlier one was."""


class Checkpoints:
    """A folder of checkpoints, saved every `every` updates, of which the newest `keep` stay.

    It saves a Session, a `(block, trainer)` pair, or a mapping of names to those, as one.
    `best` names a score, such as "accuracy"; the checkpoint with the best one stays too. Models with different
    `name`s can share the folder. As a context manager, it keeps other runs out for the length of the block.

    A block's parameters are matched by their place in it, so its automatic names may differ. A different `frozen=` in
    the code overrides the saved one. A Session that is already at the newest checkpoint keeps what has been changed in
    it. A metric that the checkpoint lacks scores NaN in the resumed epoch. A `save` over a run that was not restored is
    refused.

    A pair also gets back each context's running statistics, gradients gathered by `grad_req="add"`, and its learning
    rate and scheduler. `(block, None)` has no Trainer, and a Trainer on parameter servers needs
    `update_on_kvstore=False`. A mapping is `due` when any of its models is, and is named by the sum of their counts.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        every: int,
        keep: int = 3,
        best: str | None = None,
        mode: str | None = None,
        name: str = "model",
    ) -> None:
        self.every, self.keep, self.best = whole("every", every, 1), whole("keep", keep, 1), best
        if best is not None:
            check_mode(best, mode)
        self._mode, self._higher = mode, None if mode is None else mode == "max"
        self._store = Store(folder, name)
        self._best: JsonObject | None = None
        self._holders = 0
        self.restored: Path | None = None

    def __enter__(self) -> Checkpoints:
        self._store.lock()
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if not self._holders:
            self._store.unlock()

    @property
    def best_path(self) -> Path | None:
        """The checkpoint with the best score so far. `load_params` reads it."""
        return self._store.path(self._best["updates"]) if self._best else None

    def _lineage(self, subject: Subject) -> _Lineage:
        known, key = kept(subject.owner, _Lineages), self._store.path(0)
        if key not in known:
            known[key] = _Lineage(subject.frozen)
        return known[key]

    def due(self, session: Savable) -> bool:
        """Whether an update count has reached a multiple of `every` since the last save."""
        subject = subject_of(session)
        last, every = self._lineage(subject).last, self.every
        passed = [count // every > last.get(name, 0) // every for name, count in subject.counts.items()]
        return any(passed) and not subject.pending

    def rank_by(self, metrics: Sequence[mx.metric.EvalMetric]) -> None:
        """Ask the metric that gives the score `best` for its direction. Otherwise that goes by the score's name."""
        self._higher = higher_is_better(self.best or "loss", self._mode, metrics)

    def improves(self, score: float | None) -> bool:
        if score is None:
            return False
        if self._higher is None:
            self.rank_by(())
        sign = -1 if self._higher else 1
        best = sign * self._best["score"] if self._best and self._best["metric"] == self.best else math.inf
        return sign * score < best

    def save(self, session: Savable, extra: Mapping[str, object] | None = None, *, score: float | None = None) -> Path:
        """Save now. `extra` maps names to JSON values or NumPy arrays, and comes back from `restore`.

        In a distributed job every worker calls this, with its own `extra`, and the first one writes.
        """
        return self._save(subject_of(session), extra or {}, score, generators=True)

    def record(self, session: Session, extra: Extra, score: float | None) -> Path:
        """`save` as `fit` needs it, which keeps the global generators among its extras."""
        return self._save(subject_of(session), extra, score, generators=False)

    def _save(self, subject: Subject, extra: Mapping[str, object], score: float | None, generators: bool) -> Path:
        lineage, updates, writes = self._lineage(subject), sum(subject.counts.values()), not subject.cluster.rank
        if subject.pending:
            raise InputError(
                f"{subject.pending} steps' gradients wait for an update. Save when due(), or call flush() first."
            )
        if writes and (found := self._store.checkpoints()) and found[0][0] > lineage.newest:
            raise InputError(
                f"{found[0][1]} is of another run, which saving would replace or prune. "
                "Call restore() first to go on from there, or use another folder or name."
            )
        self._best = lineage.best
        best: JsonObject | None = (
            {"metric": self.best, "score": score, "updates": updates} if self.improves(score) else lineage.best
        )
        params, arrays, state = subject.dump(lineage.frozen_at_start)
        all_finite = all(np.isfinite(savable(name, array)).all() for name, array in params.items())
        finite = updates if all_finite else lineage.finite
        if finite != updates:
            logger.warning(
                "The parameters at update %d are not finite. The last checkpoint where they were is kept.", updates
            )
        values = {key: value for key, value in extra.items() if not isinstance(value, np.ndarray)}
        arrays |= {EXTRA + key: as_ndarray(value) for key, value in extra.items() if key not in values}
        state |= {"kind": subject.kind, "best": best, "finite": finite, "extra": values}
        if generators:
            state["random"] = random_state(with_mxnet=True)
        others, state["workers"] = gather_parts(subject.cluster, arrays, state)
        if writes:
            self._store.write(updates, params, arrays | others, state)
        lineage.last, lineage.newest, lineage.finite = subject.counts, max(updates, lineage.newest), finite
        self._best = lineage.best = best
        if writes:
            protected = best["updates"] if best else None, finite
            self._store.prune(self.keep, [count for count in protected if count is not None])
        subject.cluster.sum_numbers([])  # No worker goes on, or exits, before the checkpoint is whole.
        return self._store.path(updates)

    def restore(self, session: Savable) -> Extra | None:
        """Load the newest whole checkpoint and return its `extra`, or None if the folder has none."""
        return self._restore(subject_of(session), None)

    def resume(self, session: Session, check: Callable[[Extra], bool]) -> Extra | None:
        """`restore` as `fit` needs it. `check` sees `extra` first, and says whether the carried states matter.

        A Session that is already at that checkpoint is left alone, with whatever the user has changed since.
        """
        return self._restore(subject_of(session), check)

    def _restore(self, subject: Subject, check: Callable[[Extra], bool] | None) -> Extra | None:
        saved, lineage, cluster = self._store.newest(), self._lineage(subject), subject.cluster
        count = -1 if saved is None else saved.updates
        total, squares = cluster.sum_numbers([count, count**2])
        if squares * cluster.size != total**2:
            raise InputError(
                f"The workers see different checkpoints in {self._store.folder}. It must be on a shared file system."
            )
        if saved is None:
            kept(subject.owner, _Lineages)[self._store.path(0)] = _Lineage(subject.frozen, subject.counts)
            self._best = self.restored = None
            return None

        carries = any(map(is_carried, saved.optimizer))
        saved = own_part(saved, cluster)
        extra = dict(saved.state["extra"])
        for key in [key for key in saved.optimizer if key.startswith(EXTRA)]:
            extra[key.removeprefix(EXTRA)] = saved.optimizer.pop(key).asnumpy()
        subject.check_kind(saved)
        subject.check(saved)
        if (check is None or check(extra)) and carries:
            _check_workers(saved, cluster.size)
        there = lineage.newest >= count == sum(subject.counts.values()) and lineage.last == subject.counts
        if not (check and there):
            subject.load(saved, lineage.frozen_at_start)
            if saved.state.get("random"):
                set_random_state(saved.state["random"])
            logger.info("Resuming from %s.", saved.path)
        lineage.last, lineage.newest = subject.counts, self._store.checkpoints()[0][0]
        lineage.best, lineage.finite = saved.state["best"], saved.state["finite"]
        self._best, self.restored = lineage.best, saved.path
        return extra


def _check_workers(saved: Saved, size: int) -> None:
    """Carried states belong to the rows of the worker that saved them."""
    if "workers" not in saved.state:
        if size > 1:
            logger.warning("%s is of format version 1, which holds only the first worker's carried states.", saved.path)
    elif (before := len(saved.state["workers"]) + 1) != size:
        raise FormatError(
            f"{saved.path} holds the carried states of {before} workers, and this job has {size}. "
            "Resume with the same number, or load just the weights with load_params()."
        )
