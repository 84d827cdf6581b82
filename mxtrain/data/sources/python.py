"""Sources that are written in Python: NDArrayIter, ImageIter, DataLoader, and any other iterable."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Iterable, Sized

import attrs
import mxnet as mx
import numpy as np

from mxtrain.data.sources.base import Batches, RowQueue, Source, State, arrays_of, as_batch
from mxtrain.runtime.iterators import describe_loader, keeping_last_batch, rolled_over, skip_first_reset, wrapped_by
from mxtrain.runtime.private import kept

logger = logging.getLogger(__name__)


def _named(batch: object, source: object) -> object:
    """Give a DataBatch that has no names those of its iterator."""
    if isinstance(batch, mx.io.DataBatch):
        batch.provide_data = batch.provide_data or getattr(source, "provide_data", None)
        batch.provide_label = batch.provide_label or getattr(source, "provide_label", None)
    return batch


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

    @property
    def shuffles_itself(self) -> bool:
        """Each shuffle starts from the order before."""
        return bool(self._iterator.shuffle)

    def describe(self) -> dict[str, object]:
        iterator = self._iterator
        return {
            "kind": type(iterator).__name__,
            "rows": self._rows,
            "batch_size": iterator.batch_size,
            "shuffle": self.shuffles_itself,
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
            yield from (_named(batch, reader) for batch in reader)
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
        return {str(index): array.asnumpy() for index, array in enumerate(self._carried.arrays)}

    def load_state(self, state: State) -> None:
        arrays = [state[str(index)] for index in range(len(state))]
        self._carried.arrays = [mx.nd.array(array, dtype=array.dtype) for array in arrays]


class Loader(Source):
    def __init__(self, loader: mx.gluon.data.DataLoader) -> None:
        self._loader = loader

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
        with self._as_needed(training):
            yield from self._loader

    def state(self) -> State:
        indices = rolled_over(self._loader)
        return {"indices": np.array(indices, np.int64)} if indices else {}

    def load_state(self, state: State) -> None:
        if (indices := rolled_over(self._loader)) is not None:
            indices[:] = state["indices"].tolist() if state else []


@attrs.define
class _Warned:
    done: bool = False


class Other(Source):
    """Any iterable. It is reset before each pass if it can be, and its batches' `pad` is believed."""

    def __init__(self, source: Iterable[object]) -> None:
        self._source = source

    @property
    def shuffles_itself(self) -> bool:
        return isinstance(self._source, mx.rnn.BucketSentenceIter) or getattr(self._source, "shuffle", None) is True

    def describe(self) -> dict[str, object]:
        size = getattr(self._source, "batch_size", None)
        return {"kind": "iterable", "batches": self.count(True), "batch_size": size if isinstance(size, int) else None}

    def count(self, training: bool) -> int | None:
        return len(self._source) if isinstance(self._source, Sized) else None

    def batches(self, training: bool) -> Batches:
        source = self._source
        wrapped = wrapped_by(source)
        for iterator in wrapped:
            skip_first_reset(iterator)
        if (loss := _rows_at_risk(source, bool(wrapped))) and not kept(source, _Warned).done:
            kept(source, _Warned).done = True
            logger.warning("%s", loss)
        unread = isinstance(source, mx.io.MXDataIter) and source.first_batch is not None
        if not unread and callable(reset := getattr(source, "reset", None)):
            reset()
        rolls = getattr(source, "last_batch_handle", None) == "roll_over"
        for batch in source:
            if rolls and isinstance(batch, mx.io.DataBatch):
                batch.pad = 0  # It counts real rows, left over from the epoch before.
            yield _named(batch, source)


def _rows_at_risk(iterator: object, wraps: bool) -> str | None:
    """Why this iterator may not give each row once, and what to do about it."""
    name = type(iterator).__name__
    if isinstance(iterator, mx.io.MXDataIter):
        return (
            "This iterator was made before mxtrain was imported, so the rows that it skips or repeats can't be put "
            "right. Import mxtrain first."
        )
    if isinstance(iterator, mx.rnn.BucketSentenceIter):
        dropped = sum(len(bucket) % iterator.batch_size for bucket in iterator.data)
        remedy = "To keep them, use Dataset.from_list(sentences).batch_by_length(...)."
        return f"{name} leaves out {dropped} sentences, which fill no whole batch. {remedy}" if dropped else None
    if wraps:
        return (
            f"{name} wraps one of MXNet's C++ iterators, which may skip or repeat rows after a padded batch or a reset "
            "in mid-pass. Pass that iterator itself. Or choose a batch size that divides the number of rows, read "
            "whole passes, and put no PrefetchingIter inside the wrapper."
        )
    return None
