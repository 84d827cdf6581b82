"""Where a run is, and how that goes into a checkpoint and comes out again."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import mxnet as mx
import numpy as np

from mxtrain.attributes import Changes, Codec
from mxtrain.errors import listed
from mxtrain.keys import prefixed, under
from mxtrain.metrics.scores import named_scores
from mxtrain.session.cluster import Cluster
from mxtrain.storage.checkpoints import Extra
from mxtrain.storage.manifest import as_json
from mxtrain.training.callbacks import Callback
from mxtrain.training.feed import Feed
from mxtrain.training.history import Epoch, History

logger = logging.getLogger(__name__)


def _keys(callbacks: Sequence[Callback]) -> dict[str, Any]:
    """Callbacks with state, by class and rank within it, so that adding another kind doesn't mix them up."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        if isinstance(getattr(callback, "state", None), dict):
            kind = type(callback).__name__
            keyed[f"{kind}.{sum(key.startswith(f'{kind}.') for key in keyed)}"] = callback
    return keyed


class Position:
    """The progress of `fit`. `batch`, `samples` and `seconds` are of the epoch under way."""

    def __init__(
        self,
        data: Iterable[object],
        metrics: list[mx.metric.EvalMetric],
        callbacks: list[Callback],
        cluster: Cluster,
        saving: bool,
    ) -> None:
        self.feed = Feed(data, cluster, saving)
        self.metrics, self.callbacks, self.cluster = metrics, callbacks, cluster
        self.history = History()
        self.batch, self.samples, self.seconds = 0, 0, 0.0
        self.rate: float | None = None  # Of the latest update
        self._totals: dict[str, Changes] = {}
        self._partial: set[str] = set()  # The metrics that have missed this epoch's batches before a checkpoint
        for metric in metrics if saving else ():
            metric.reset()
            self._totals[str(metric.name)] = Changes(metric)

    def _gather(self, keep_on_all: bool) -> None:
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

    def epoch_scores(self) -> dict[str, float]:
        """The whole job's training scores, at the end of an epoch."""
        self._gather(keep_on_all=True)
        scores = self.cluster.scores(self.metrics)
        for name, metric in zip(self._totals, self.metrics, strict=False):
            if name in self._partial:
                scores |= dict.fromkeys(named_scores(metric), math.nan)
        self._partial.clear()
        return scores

    def check_savable(self) -> None:
        """Raise InputError if the metrics or the callbacks hold what `dump` would refuse."""
        as_json(self._dump_observers()[0])

    def _dump_observers(self) -> tuple[dict[str, object], dict[str, np.ndarray]]:
        """The metrics' totals and the callbacks' states, and the arrays among them."""
        codec, states = Codec(), {}
        arrays: dict[str, np.ndarray] = {}
        totals = {name: changes.dump(codec) for name, changes in self._totals.items() if name not in self._partial}
        for key, callback in _keys(self.callbacks).items():
            states[key] = {name: value for name, value in callback.state.items() if not isinstance(value, np.ndarray)}
            arrays |= {f"{key}/{name}": value for name, value in callback.state.items() if name not in states[key]}
        return {"metrics": totals, "callbacks": states}, arrays | prefixed("totals/", codec.arrays)

    def dump(self) -> Extra:
        """A flat mapping: the position under "fit", and its arrays under keys of their own."""
        if self.batch:
            self._gather(keep_on_all=False)
        observers, arrays = self._dump_observers()
        feed, feed_arrays = self.feed.dump(in_mid_epoch=bool(self.batch))
        counts = {"batch": self.batch, "samples": self.samples, "seconds": self.seconds, "rate": self.rate}
        history = [attrs.asdict(epoch) for epoch in self.history]
        return {"fit": {**counts, "history": history, **observers, **feed}, **arrays, **feed_arrays}

    def check(self, extra: Extra) -> bool:
        """Refuse to go on in the middle of an epoch of other data. Returns whether the run stopped in mid-epoch."""
        saved = extra.get("fit", {})
        if saved.get("batch"):
            self.feed.check(saved)
        return bool(saved.get("batch"))

    def load(self, extra: Extra) -> None:
        saved = extra.get("fit")
        if saved is None:  # Saved from a loop of the user's own
            return
        self.batch, self.samples, self.seconds = saved["batch"], saved["samples"], saved["seconds"]
        self.history.epochs = [Epoch(**epoch) for epoch in saved["history"]]
        self.rate = saved.get("rate")
        self.feed.load(saved, extra)
        self._load_metrics(saved["metrics"], Codec(under("totals/", extra)))
        self._leave_to_first()
        keyed = _keys(self.callbacks)
        for key in keyed.keys() & saved["callbacks"].keys():
            keyed[key].state.clear()
            keyed[key].state.update(saved["callbacks"][key] | under(f"{key}/", extra))
        if fresh := keyed.keys() - saved["callbacks"].keys():
            logger.warning(
                "The checkpoint has no state for the callbacks %s, which start afresh.", listed(sorted(fresh))
            )

    def _load_metrics(self, totals: dict[str, Any], codec: Codec) -> None:
        for name, metric in zip(self._totals, self.metrics, strict=True):
            codec.missing = False
            codec.assign(metric, totals.get(name, {}))
            if self.batch and (codec.missing or name not in totals):
                self._partial.add(name)
                logger.warning(
                    "The checkpoint lacks totals of the metric %s, so this epoch's training score is NaN.", name
                )
