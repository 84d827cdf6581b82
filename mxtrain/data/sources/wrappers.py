"""PrefetchingIter and ResizeIter. They hide what their iterators do, so those are read directly, through adapters."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from concurrent import futures

import attrs
import mxnet as mx
import numpy as np

from mxtrain.data.sources.base import Batches, Source, State
from mxtrain.errors import InputError
from mxtrain.keys import prefixed, under
from mxtrain.runtime.modes import random_state, set_random_state
from mxtrain.runtime.private import kept

_TIMEOUT = 60  # Seconds that a pass which is given up waits for the batch under way


def _one_ahead(batches: Batches, under_way: list[futures.Future[object]]) -> Batches:
    """The same batches, each read in a thread while the one before is in use. `under_way` holds that read."""
    pool = futures.ThreadPoolExecutor(1, thread_name_prefix="mxtrain-prefetch")
    pending = pool.submit(next, batches, None)
    try:
        while (batch := pending.result()) is not None:
            pending = pool.submit(next, batches, None)
            under_way[:] = [pending]
            yield batch
    except GeneratorExit:
        futures.wait([pending], _TIMEOUT)  # So that the next pass doesn't read the iterator at the same time
        raise
    finally:
        pool.shutdown(wait=False)


class Prefetching(Source):
    def __init__(self, iterator: mx.io.PrefetchingIter, parts: Sequence[Source]) -> None:
        self._iterator, self._parts = iterator, parts
        self._under_way: list[list[futures.Future[object]]] = [[] for _ in parts]

    @property
    def repeats_values(self) -> bool:
        return all(part.repeats_values for part in self._parts)

    def check_resumable(self) -> None:
        self.settle()
        for part in self._parts:
            part.check_resumable()

    def settle(self) -> None:
        for ready in self._iterator.data_ready:  # Its own threads are then idle, each holding a batch.
            ready.wait()
        for part, reads in zip(self._parts, self._under_way, strict=True):
            futures.wait(reads, _TIMEOUT)
            part.settle()

    def describe(self) -> dict[str, object]:
        described = [part.describe() for part in self._parts]
        return described[0] if len(described) == 1 else {"kind": "PrefetchingIter", "iters": described}

    def count(self, training: bool) -> int | None:
        return self._parts[0].count(training)

    def batches(self, training: bool) -> Batches:
        self.settle()
        passes = [_one_ahead(part.batches(training), reads) for part, reads in zip(self._parts, self._under_way)]
        with contextlib.ExitStack() as stack:
            for batches in passes:
                stack.callback(batches.close)
            for group in itertools.zip_longest(*passes):
                yield self._joined(group)

    def _joined(self, group: Sequence[mx.io.DataBatch]) -> mx.io.DataBatch:
        if any(batch is None for batch in group):
            raise InputError("The iterators in this PrefetchingIter have different numbers of batches.")
        pads = [batch.pad or 0 for batch in group]
        cuts = pads if len(set(pads)) > 1 else [0] * len(pads)  # Some adapters have cut their padding off already.
        data, labels = [], []
        for batch, cut in zip(group, cuts, strict=True):
            data += [array[: array.shape[0] - cut] if cut else array for array in batch.data]
            labels += [array[: array.shape[0] - cut] if cut else array for array in batch.label or ()]
        names = self._iterator.provide_data, self._iterator.provide_label
        return mx.io.DataBatch(data, labels, pads[0] - cuts[0], None, getattr(group[0], "bucket_key", None), *names)

    def state(self) -> State:
        self.settle()
        states = [prefixed(f"{index}/", part.state()) for index, part in enumerate(self._parts)]
        return {key: value for state in states for key, value in state.items()}

    def load_state(self, state: State) -> None:
        self.settle()
        for index, part in enumerate(self._parts):
            part.load_state(under(f"{index}/", state))


@attrs.define
class _InnerPass:
    """The pass over a ResizeIter's iterator that is under way."""

    batches: Batches | None = None
    taken: int = 0
    start: State = attrs.field(factory=dict)  # The iterator's state and the global generators when the pass began


class Resized(Source):
    """`size` batches, from as many passes as that takes. Without `reset_internal`, training goes on where it was."""

    def __init__(self, iterator: mx.io.ResizeIter, inner: Source) -> None:
        self._iterator, self._inner = iterator, inner
        self._lasting = kept(iterator, _InnerPass)

    @property
    def repeats_values(self) -> bool:
        return self._inner.repeats_values

    @property
    def draws_in_mid_pass(self) -> bool:
        return True  # Each inner pass may shuffle.

    def check_resumable(self) -> None:
        if self._lasting.batches is None:  # It would disturb a pass that is under way.
            self._inner.check_resumable()

    def settle(self) -> None:
        self._inner.settle()

    def describe(self) -> dict[str, object]:
        return self._inner.describe() | {"size": self._iterator.size, "reset_internal": self._iterator.reset_internal}

    def count(self, training: bool) -> int | None:
        return self._iterator.size

    def batches(self, training: bool) -> Batches:
        current = self._lasting if training and not self._iterator.reset_internal else _InnerPass()
        try:
            for _ in range(self._iterator.size):
                batch = self._next(current, training)
                if batch is None:
                    current.batches, current.taken = None, 0
                    batch = self._next(current, training)
                if batch is None:
                    return
                yield batch
        finally:
            if current is not self._lasting and current.batches:
                current.batches.close()

    def _next(self, current: _InnerPass, training: bool) -> object:
        if current.batches is None:
            current.batches = self._inner.batches(training)
            if current.taken:
                self._catch_up(current.batches)
            elif current is self._lasting:
                current.start = prefixed("inner/", self._inner.state()) | {"random": random_state()}
        current.taken += 1
        return next(current.batches, None)

    def _catch_up(self, batches: Batches) -> None:
        """After `load_state`, read the inner pass again as far as an earlier epoch had come."""
        now = random_state()
        set_random_state(self._lasting.start.get("random", now))
        for _ in range(self._lasting.taken):
            next(batches, None)
        self._inner.settle()
        set_random_state(now)

    def state(self) -> State:
        lasting = self._lasting
        start = lasting.start if lasting.taken else prefixed("inner/", self._inner.state())
        return {**start, "taken": np.array([lasting.taken])}

    def load_state(self, state: State) -> None:
        self._inner.load_state(under("inner/", state))
        lasting = self._lasting
        lasting.batches, lasting.start, lasting.taken = None, state, int(state["taken"][0]) if state else 0
