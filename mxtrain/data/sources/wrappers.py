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
from mxtrain.runtime.private import kept

_PATIENCE = 60  # Seconds that a pass which is given up waits for the batch under way


def _one_ahead(batches: Batches) -> Batches:
    """The same batches, each read in a thread while the one before is in use."""
    pool = futures.ThreadPoolExecutor(1, thread_name_prefix="mxtrain-prefetch")
    pending = pool.submit(next, batches, None)
    try:
        while (batch := pending.result()) is not None:
            pending = pool.submit(next, batches, None)
            yield batch
    except GeneratorExit:
        futures.wait([pending], _PATIENCE)  # So that the next pass doesn't read the iterator at the same time
        raise
    finally:
        pool.shutdown(wait=False)


class Prefetching(Source):
    def __init__(self, iterator: mx.io.PrefetchingIter, parts: Sequence[Source]) -> None:
        self._iterator, self._parts = iterator, parts

    @property
    def shuffles_itself(self) -> bool:
        return any(part.shuffles_itself for part in self._parts)

    def describe(self) -> dict[str, object]:
        described = [part.describe() for part in self._parts]
        return described[0] if len(described) == 1 else {"kind": "PrefetchingIter", "iters": described}

    def count(self, training: bool) -> int | None:
        return self._parts[0].count(training)

    def batches(self, training: bool) -> Batches:
        for ready in self._iterator.data_ready:  # Wait until its own threads are idle, each holding a batch.
            ready.wait()
        passes = [_one_ahead(part.batches(training)) for part in self._parts]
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
        states = [prefixed(f"{index}/", part.state()) for index, part in enumerate(self._parts)]
        return {key: value for state in states for key, value in state.items()}

    def load_state(self, state: State) -> None:
        for index, part in enumerate(self._parts):
            part.load_state(under(f"{index}/", state))


@attrs.define
class _InnerPass:
    """The pass over a ResizeIter's iterator that is under way."""

    batches: Batches | None = None
    taken: int = 0
    state_at_start: State = attrs.field(factory=dict)


class Resized(Source):
    """`size` batches, from as many passes as that takes. Without `reset_internal`, training goes on where it was."""

    def __init__(self, iterator: mx.io.ResizeIter, inner: Source) -> None:
        self._iterator, self._inner = iterator, inner
        self._lasting = kept(iterator, _InnerPass)

    @property
    def shuffles_itself(self) -> bool:
        return self._inner.shuffles_itself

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
            current.state_at_start = self._inner.state()
            current.batches = self._inner.batches(training)
            for _ in range(current.taken):  # After `load_state`
                next(current.batches, None)
        current.taken += 1
        return next(current.batches, None)

    def state(self) -> State:
        lasting = self._lasting
        inner = self._inner.state() if lasting.batches is None else lasting.state_at_start
        return prefixed("inner/", inner) | {"taken": np.array([lasting.taken])}

    def load_state(self, state: State) -> None:
        self._lasting.batches, self._lasting.taken = None, int(state["taken"][0]) if state else 0
        self._inner.load_state(under("inner/", state))
