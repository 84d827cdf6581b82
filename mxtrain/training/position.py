"""Where a run is, and how that goes into a checkpoint and comes out again."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import mxnet as mx
import numpy as np

from mxtrain.data import Dataset
from mxtrain.data.sources import adapt, epoch_of
from mxtrain.data.sources.base import Batches, State
from mxtrain.errors import FormatError, listed
from mxtrain.keys import prefixed, under
from mxtrain.metrics.totals import Totals
from mxtrain.runtime.modes import RandomState, random_state, set_random_state
from mxtrain.session.cluster import Cluster
from mxtrain.storage.checkpoints import Extra
from mxtrain.storage.manifest import JsonObject
from mxtrain.training.callbacks import Callback
from mxtrain.training.history import Epoch, History

logger = logging.getLogger(__name__)


def _size(batch: object) -> int | None:
    """The length of a batch's first array, padding included."""
    while not isinstance(shape := getattr(batch, "shape", None), tuple):
        fields = list(batch.values()) if isinstance(batch, Mapping) else getattr(batch, "data", batch)
        if not isinstance(fields, list | tuple) or not fields:
            return None
        batch = fields[0]
    return shape[0] if shape else None


def _keys(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Callbacks with state, by class and rank within it, so that adding another kind doesn't mix them up."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        if isinstance(getattr(callback, "state", None), dict):
            kind = type(callback).__name__
            keyed[f"{kind}.{sum(key.startswith(f'{kind}.') for key in keyed)}"] = callback
    return keyed


@attrs.define
class Position:
    """The progress of `fit`. `batch`, `samples` and `seconds` are of the epoch under way."""

    data: Iterable[object]
    metrics: list[mx.metric.EvalMetric]
    callbacks: list[Callback]
    cluster: Cluster
    history: History = attrs.field(factory=History)
    batch: int = 0
    samples: int = 0
    seconds: float = 0.0
    rate: float | None = None  # Of the latest update
    random_at_start: RandomState | None = None
    random_to_resume: RandomState | None = None
    source_at_start: State = attrs.field(factory=dict)
    sizes: set[int | None] = attrs.field(factory=set)  # Of the epoch's batches so far

    def batches(self, epoch: int, saving: bool) -> Batches:
        """The rest of the epoch. After `load`, the global generators are put back as the run that saved had them."""
        resumed, self.random_to_resume = self.random_to_resume, None
        replays = bool(self.batch) and not isinstance(self.data, Dataset)
        if resumed:
            set_random_state(self.random_at_start if replays and self.random_at_start else resumed)
        if saving and not self.batch:
            self.random_at_start, self.source_at_start, self.sizes = random_state(), adapt(self.data).state(), set()
        shard = self.cluster.rank, self.cluster.size
        batches = epoch_of(self.data, epoch, 0 if replays else self.batch, shard, training=True)
        if replays:
            self._skip_done(batches)
            if resumed:
                set_random_state(resumed)
        return batches

    def note(self, batch: object) -> None:
        """Remember a batch's size, by which a source that can't describe itself is recognised."""
        self.sizes.add(_size(batch))

    def _skip_done(self, batches: Batches) -> None:
        sizes = [_size(batch) for batch in itertools.islice(batches, self.batch)]
        if self.cluster.size > 1:  # Only the first worker's source is on record, and another's may be shorter.
            return
        if len(sizes) < self.batch:
            raise self._other_data(f"this has only {len(sizes)} batches")
        if len(self.sizes) == len(set(sizes)) == 1 and self.sizes != set(sizes):
            raise self._other_data(f"its batches had {next(iter(self.sizes))} rows, and these have {sizes[0]}")
        if adapt(self.data).shuffles_itself:
            logger.warning(
                "This iterator shuffles by state of its own, so in the resumed epoch some rows may come twice and "
                "others not at all. A Dataset, or a DataLoader, resumes exactly."
            )

    def _other_data(self, difference: str, batch: int | None = None) -> FormatError:
        return FormatError(
            f"The checkpoint stopped at batch {batch or self.batch} of other data: {difference}. "
            "Resume with the same data, or load just the weights with load_params()."
        )

    def _fingerprint(self) -> JsonObject | None:
        return self.data.fingerprint if isinstance(self.data, Dataset) else None

    def gather(self, keep_on_all: bool) -> None:
        """Sum the epoch's totals over workers. Mid-epoch, only the first keeps them, so that they count once."""
        self.samples = int(self.cluster.sum_numbers([self.samples])[0])
        self.cluster.sum_metrics(self.metrics)
        if not keep_on_all:
            self._leave_to_first()

    def _leave_to_first(self) -> None:
        if self.cluster.rank:
            self.samples = 0
            for metric in self.metrics:
                metric.reset()

    def dump(self) -> Extra:
        """A flat mapping: the position under "fit", and each callback's arrays under keys of their own."""
        if self.batch:
            self.gather(keep_on_all=False)
        source = adapt(self.data)
        arrays = prefixed("source/", self.source_at_start if self.batch else source.state())
        states = {}
        for key, callback in _keys(self.callbacks).items():
            states[key] = {name: value for name, value in callback.state.items() if not isinstance(value, np.ndarray)}
            arrays |= {f"{key}/{name}": value for name, value in callback.state.items() if name not in states[key]}
        totals = Totals()
        position = {
            "batch": self.batch,
            "samples": self.samples,
            "seconds": self.seconds,
            "rate": self.rate,
            "data": self._fingerprint(),
            "source": None if isinstance(self.data, Dataset) else source.describe(),
            "sizes": list(self.sizes),
            "metrics": {str(metric.name): totals.dump(metric) for metric in self.metrics} if self.batch else {},
            "history": [attrs.asdict(epoch) for epoch in self.history],
            "callbacks": states,
            "random": random_state(),
            "random_at_start": self.random_at_start if self.batch and not isinstance(self.data, Dataset) else None,
        }
        return {"fit": position, **arrays, **prefixed("totals/", totals.arrays)}

    def check(self, extra: Extra) -> None:
        """Refuse to go on in the middle of an epoch of other data."""
        saved, now = extra.get("fit", {}), self._fingerprint()
        if not saved.get("batch"):
            return
        if saved["data"] != now:
            raise self._other_data(f"{saved['data'] or 'an iterator'}, not {now or 'an iterator'}", saved["batch"])
        if changes := self._changes(saved):
            raise self._other_data(listed(changes), saved["batch"])

    def _changes(self, saved: JsonObject) -> list[str]:
        """How a source that is no Dataset differs from the saved one, which is the first worker's."""
        before = saved.get("source")
        if not before or self.cluster.rank:
            return []
        now = adapt(self.data).describe()
        keys = ["kind"] if before["kind"] != now["kind"] else [*(before | now)]
        changed = [key for key in keys if before.get(key) != now.get(key)]
        return [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed]

    def load(self, extra: Extra) -> None:
        saved = extra.get("fit")
        if saved is None:  # Saved from a loop of the user's own
            return
        self.batch, self.samples, self.seconds = saved["batch"], saved["samples"], saved["seconds"]
        self.history.epochs = [Epoch(**epoch) for epoch in saved["history"]]
        if not self.cluster.rank:  # The first worker's generators are not the others'.
            self.random_at_start, self.random_to_resume = saved["random_at_start"], saved["random"]
            if not self._changes(saved):
                self.source_at_start, self.sizes = under("source/", extra), set(saved.get("sizes", ()))
                adapt(self.data).load_state(self.source_at_start)
        self.rate = saved.get("rate")
        totals = Totals(under("totals/", extra))
        for metric in self.metrics:
            metric.reset()
            totals.load(metric, saved["metrics"].get(str(metric.name), {}))
        self._leave_to_first()
        keyed = _keys(self.callbacks)
        for key in keyed.keys() & saved["callbacks"].keys():
            keyed[key].state.clear()
            keyed[key].state.update(saved["callbacks"][key] | under(f"{key}/", extra))
        if fresh := keyed.keys() - saved["callbacks"].keys():
            logger.warning(
                "The checkpoint has no state for the callbacks %s, which start afresh.", listed(sorted(fresh))
            )
