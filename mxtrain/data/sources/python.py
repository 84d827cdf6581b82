"""MXNet's sources that are written in Python: NDArrayIter, ImageIter and DataLoader."""

from __future__ import annotations

import contextlib
import copy

import attrs
import mxnet as mx
import numpy as np

from mxtrain.data.sources.base import Batches, RowQueue, Source, State, arrays_of, as_batch, named
from mxtrain.data.sources.memory import PositionTracker
from mxtrain.data.sources.other import UserSource
from mxtrain.runtime import iterators
from mxtrain.runtime.iterators import describe_loader, keeping_last_batch, rolled_over
from mxtrain.runtime.private import kept


@attrs.define
class _Carried:
    """The rows that a "roll_over" iterator's last epoch of training left over."""

    arrays: list[mx.nd.NDArray] = attrs.field(factory=list)


class Indexed(Source):
    """NDArrayIter, ImageIter and ImageDetIter. Each pass reads a shallow copy, so that none disturbs another."""

    def __init__(self, iterator: mx.io.NDArrayIter | mx.image.ImageIter) -> None:
        self._iterator = iterator
        self._rows = iterator.num_data if isinstance(iterator, mx.io.NDArrayIter) else iterator.num_image
        self._carried = kept(iterator, _Carried)
        self._tracker = PositionTracker(iterator)  # Each shuffle starts from the order before.

    @property
    def repeats_values(self) -> bool:
        return isinstance(self._iterator, mx.io.NDArrayIter)

    def describe(self) -> dict[str, object]:
        iterator = self._iterator
        return {
            "kind": type(iterator).__name__,
            "rows": self._rows,
            "batch_size": iterator.batch_size,
            "shuffle": bool(iterator.shuffle),
            "last_batch_handle": iterator.last_batch_handle,
        }

    def count(self, training: bool) -> int | None:
        size, last = self._iterator.batch_size, self._iterator.last_batch_handle
        if self._rows is None:
            return None
        if last == "roll_over" and training:
            return (self._rows + sum(array.shape[0] for array in self._carried.arrays[:1])) // size
        return self._rows // size if last == "discard" else -(-self._rows // size)

    def batches(self, training: bool) -> Batches:
        if training:
            self._iterator.reset()  # It shuffles.
        reader = self._reader()
        if not (training and self._iterator.last_batch_handle == "roll_over"):
            yield from (named(batch, reader) for batch in reader)
            return
        queue, size = RowQueue(), reader.batch_size
        if self._carried.arrays:
            queue.push(self._carried.arrays)
        for batch in reader:
            queue.push(arrays_of(batch), 0, size - batch.pad)
            if len(queue) >= size:
                yield as_batch(queue.pop(size), reader)
        self._carried.arrays = queue.pop(size)

    def _reader(self) -> mx.io.DataIter:
        """A copy at the first row, which keeps the present order, and pads where the iterator would roll over."""
        reader = copy.copy(self._iterator)
        reader.shuffle = False
        if reader.last_batch_handle == "roll_over":
            reader.last_batch_handle = "pad"
        if isinstance(reader, mx.image.ImageIter) and reader.seq is None:  # Its position is that of the open file.
            reader.imgrec = mx.recordio.MXRecordIO(reader.imgrec.uri.value.decode(), "r")
        elif isinstance(reader, mx.image.ImageIter):
            reader.seq = list(reader.seq)
        reader.hard_reset()
        return reader

    def state(self) -> State:
        carried = {str(index): array.asnumpy() for index, array in enumerate(self._carried.arrays)}
        return carried | ({"memory": self._tracker.state()} if self._iterator.shuffle else {})

    def load_state(self, state: State) -> None:
        if "memory" in state:
            self._tracker.load_state(state["memory"])
        arrays = [state[str(index)] for index in range(sum(map(str.isdecimal, state)))]
        self._carried.arrays = [mx.nd.array(array, dtype=array.dtype) for array in arrays]


class Loader(Source):
    def __init__(self, loader: mx.gluon.data.DataLoader) -> None:
        self._loader = loader
        self._sampler = None if iterators.has_stock_sampler(loader) else UserSource(iterators.sampler_of(loader))

    @property
    def repeats_values(self) -> bool:
        return False

    @property
    def draws_in_mid_pass(self) -> bool:
        return self._sampler is not None and not iterators.loads_in_threads(self._loader)

    def check_resumable(self) -> None:
        if self._sampler:
            self._sampler.check_resumable()

    def describe(self) -> dict[str, object]:
        return {"kind": "DataLoader", **describe_loader(self._loader)}

    def _as_needed(self, training: bool) -> contextlib.AbstractContextManager[None]:
        as_it_is = training or rolled_over(self._loader) is None
        return contextlib.nullcontext() if as_it_is else keeping_last_batch(self._loader)

    def count(self, training: bool) -> int | None:
        with self._as_needed(training), contextlib.suppress(TypeError, NotImplementedError):
            return len(self._loader)
        return None  # A sampler need not have a length.

    def batches(self, training: bool) -> Batches:
        with iterators.without_reloading(self._loader) if training else self._as_needed(training):
            yield from self._loader

    def state(self) -> State:
        if self._sampler:
            return self._sampler.state()
        indices = rolled_over(self._loader)
        return {"indices": np.array(indices, np.int64)} if indices else {}

    def load_state(self, state: State) -> None:
        if self._sampler and "indices" not in state:
            self._sampler.load_state(state)
        elif (indices := rolled_over(self._loader)) is not None:
            indices[:] = state["indices"].tolist() if "indices" in state else []
