"""The batches that `fit` trains on, from where a checkpoint left off."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from mxtrain.attributes import Codec
from mxtrain.data.dataset import Dataset
from mxtrain.data.sources import adapt, epoch_of
from mxtrain.data.sources.base import Batches, OtherDataError
from mxtrain.data.sources.replay import Field, Pass
from mxtrain.errors import FormatError, listed
from mxtrain.keys import prefixed, under
from mxtrain.runtime.modes import RandomState, random_state, set_random_state
from mxtrain.session.cluster import Cluster
from mxtrain.storage.checkpoints import Extra
from mxtrain.storage.manifest import JsonObject

logger = logging.getLogger(__name__)


def _other_data(difference: object, batch: int) -> FormatError:
    return FormatError(
        f"The checkpoint stopped at batch {batch} of other data: {difference}. "
        "Resume with the same data, or load just the weights with load_params()."
    )


class Feed:
    """A Dataset goes on at any batch. Another source is put back to its epoch's start, and read up to that batch."""

    def __init__(self, data: Iterable[object], cluster: Cluster, saving: bool) -> None:
        self.data, self._cluster, self._saving = data, cluster, saving
        self._source = adapt(data)
        self._fingerprint = data.fingerprint if isinstance(data, Dataset) else None
        self._pass: Pass | None = None
        self._checked_resumable = False
        self._random: RandomState | None = None  # The global generators of a checkpoint, until they are put back

    def batches(self, epoch: int, done: int) -> Batches:
        """The rest of an epoch, after `done` batches. Nothing is read or saved before the first is asked for."""
        if self._fingerprint is not None or not self._saving:
            self._resume_generators()
            yield from epoch_of(self.data, epoch, done, (self._cluster.rank, self._cluster.size), training=True)
            return
        generators = random_state(with_mxnet=True)
        if not self._checked_resumable:
            self._source.check_resumable()
            self._checked_resumable = True
            set_random_state(generators)
        if done and self._pass:
            try:
                batches = self._pass.replay(self._source)
            except OtherDataError as error:
                raise _other_data(error, done) from None
            self._resume_generators()
        else:
            self._pass = Pass(self._source.state(), generators)
            batches = self._source.batches(training=True)
        yield from self._pass.record(self._source, batches)

    def _resume_generators(self) -> None:
        if self._random:
            set_random_state(self._random)
        self._random = None

    def dump(self, in_mid_epoch: bool) -> tuple[JsonObject, dict[str, np.ndarray]]:
        saved: JsonObject = {"data": self._fingerprint, "source": None}
        codec = Codec()
        if self._fingerprint is None:
            self._source.settle()
            current = self._pass if in_mid_epoch and self._pass else Pass(self._source.state(), None)
            saved |= {"source": self._source.describe(), "pass": codec.encode(current.saved())}
        saved |= {"rank": self._cluster.rank, "workers": self._cluster.size}
        return saved | {"random": self._random or random_state(with_mxnet=True)}, prefixed("pass/", codec.arrays)

    def _is_own(self, saved: JsonObject) -> bool:
        """Whether this worker saved it. One that saved nothing is given what the first one saved."""
        return saved.get("rank", 0) == self._cluster.rank

    def _changes(self, saved: JsonObject) -> list[str]:
        """How a source that is no Dataset differs from the saved one."""
        before = saved.get("source")
        if not before or not self._is_own(saved):
            return []
        now = self._source.describe()
        keys = ["kind"] if before["kind"] != now["kind"] else [*(before | now)]
        changed = [key for key in keys if before.get(key) != now.get(key)]
        return [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed]

    def check(self, saved: JsonObject) -> None:
        """Refuse a checkpoint from the middle of an epoch of other data."""
        now, workers = self._fingerprint, saved.get("workers", self._cluster.size)
        if saved["data"] != now:
            raise _other_data(f"{saved['data'] or 'an iterator'}, not {now or 'an iterator'}", saved["batch"])
        if now is None and workers != self._cluster.size:
            raise _other_data(f"it was shared among {workers} workers, not {self._cluster.size}", saved["batch"])
        if changes := self._changes(saved):
            raise _other_data(listed(changes), saved["batch"])

    def load(self, saved: JsonObject, extra: Extra) -> None:
        own = self._is_own(saved)
        self._random = saved["random"] if own else None
        if self._fingerprint is None and saved["data"] is None:
            if "pass" in saved:
                self._pass = Pass.of(Codec(under("pass/", extra)).decode(saved["pass"]))
            else:
                self._pass = self._pass_of_version_1(saved, extra)
            if not saved["batch"] and own and not self._changes(saved):
                with contextlib.suppress(OtherDataError):  # Between epochs, the data may be replaced.
                    self._source.load_state(self._pass.source)
        if not saved["batch"]:
            self._resume_generators()

    def _pass_of_version_1(self, saved: JsonObject, extra: Extra) -> Pass:
        """It holds the first worker's rolled-over rows and generators, but no order that a source keeps in itself."""
        own, sizes = self._is_own(saved), saved.get("sizes", ())
        if saved["batch"] and (not own or self._source.describe().get("shuffle") or self._source.draws_in_mid_pass):
            logger.warning(
                "This checkpoint is of format version 1, which doesn't hold a shuffled iterator's order. If the data "
                "shuffles itself, some rows may come twice in the resumed epoch and others not at all."
            )
        state: dict[str, Any] = under("source/", extra) if own else {}
        resumed = Pass(state, saved["random_at_start"] if own else None, saved["batch"])
        resumed.may_end = self._cluster.size > 1
        if self._cluster.size == 1 and len(sizes) == 1 and sizes[0]:
            resumed.first = [Field(sizes[0], None, False)]
        return resumed
