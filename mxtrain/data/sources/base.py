"""What an adapter for one kind of source has to offer, and a queue that cuts rows into new batches."""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias

import mxnet as mx

from mxtrain.runtime.modes import plain

Batches: TypeAlias = Generator[object, None, None]
State: TypeAlias = Mapping[str, Any]  # Values that `Codec` can write


class OtherDataError(Exception):
    """A saved state is that of other data. The message says how they differ."""


class Source(abc.ABC):
    """An adapter is made for one call or one `fit`. What must last longer is kept on the user's own object."""

    @abc.abstractmethod
    def batches(self, training: bool) -> Batches:
        """One pass. For scoring it has every row once, in the source's order, whatever was read before."""

    @abc.abstractmethod
    def describe(self) -> dict[str, object]:
        """What decides which rows come in which batch, as JSON values."""

    def count(self, training: bool) -> int | None:
        """How many batches the next pass has, where that is known."""
        return None

    @property
    def repeats_values(self) -> bool:
        """Whether a pass that is read again has the same values. Augmentation in threads or processes doesn't."""
        return True

    @property
    def draws_in_mid_pass(self) -> bool:
        """Whether it may choose its next rows with the global generators, in the thread that reads it."""
        return False

    def check_resumable(self) -> None:  # noqa: B027  MXNet's own sources are known to resume.
        """Raise InputError unless `load_state` can make a pass come again."""

    def settle(self) -> None:  # noqa: B027  Most sources don't read ahead.
        """Wait for the batch that is being read ahead, which may draw from the global generators."""

    def state(self) -> State:
        """What decides the next pass of training, besides the global generators."""
        return {}

    def load_state(self, state: State) -> None:  # noqa: B027  Most sources have none.
        """Go back to a `state()`, or raise OtherDataError."""


def named(batch: object, source: object) -> object:
    """Give a DataBatch that has no names those of its iterator."""
    if isinstance(batch, mx.io.DataBatch):
        batch.provide_data = batch.provide_data or getattr(source, "provide_data", None)
        batch.provide_label = batch.provide_label or getattr(source, "provide_label", None)
    return batch


def arrays_of(batch: mx.io.DataBatch) -> list[mx.nd.NDArray]:
    """A batch's data, and then its labels."""
    return [plain(array) for array in (*batch.data, *(batch.label or ()))]


def as_batch(arrays: Sequence[mx.nd.NDArray], iterator: mx.io.DataIter) -> mx.io.DataBatch:
    """The inverse of `arrays_of`, with the iterator's names."""
    data, labels = iterator.provide_data, iterator.provide_label
    return mx.io.DataBatch(arrays[: len(data)], arrays[len(data) :], 0, provide_data=data, provide_label=labels)


class RowQueue:
    """Rows of several arrays side by side, dense or CSR. It holds copies, since iterators reuse their buffers."""

    def __init__(self) -> None:
        self._pieces: deque[list[mx.nd.NDArray]] = deque()

    def __len__(self) -> int:
        return sum(piece[0].shape[0] for piece in self._pieces)

    def push(self, arrays: Sequence[mx.nd.NDArray], start: int = 0, stop: int | None = None) -> None:
        stop = arrays[0].shape[0] if stop is None else stop
        if start < stop:
            self._pieces.append([array[start:stop].copy() for array in arrays])
            for array in self._pieces[-1]:
                array.wait_to_read()  # With ctx="cpu", ImageRecordIter overwrites its buffer without waiting.

    def pop(self, rows: int) -> list[mx.nd.NDArray]:
        """Take the first `rows` rows out, or as many as there are."""
        taken = []
        while rows and self._pieces:
            piece = self._pieces.popleft()
            length = piece[0].shape[0]
            if length > rows:
                self._pieces.appendleft([array[rows:length] for array in piece])
                piece = [array[0:rows] for array in piece]
            taken.append(piece)
            rows -= min(rows, length)
        if len(taken) == 1:
            return taken[0]
        return [mx.nd.concat(*parts, dim=0) for parts in zip(*taken, strict=True)]
