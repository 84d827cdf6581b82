"""MXNet's C++ iterators: CSVIter, LibSVMIter, MNISTIter, ImageRecordIter and ImageDetRecordIter.

Their `pad` and `reset` can't be taken as they are:

- With `round_batch`, the last batch is filled with the first rows of the next pass, which that pass then skips.
- They read ahead in a thread. After a `reset` in mid-pass, whether those rows are skipped depends on how far it got.
  CSVIter and LibSVMIter may then repeat rows too.
- ImageRecordIter reuses its buffers without clearing their `pad`, so that only its first pass reports it rightly.
  Without `round_batch` it reports none, and fills the batch with whatever the buffer held.
- MNISTIter drops the rows after its last whole batch.

So the rows are counted in an iterator's first pass, and followed from there. One that was left in mid-pass, or that
others have used, is at an unknown row. Another is then opened with the same options, and read in its place.
A shuffling one is opened for each pass of training, with that pass's own seed, since its generator can't be saved.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping

import attrs
import mxnet as mx

from mxtrain.data.sources.base import Batches, RowQueue, Source, State, arrays_of, as_batch
from mxtrain.errors import FormatError, InputError
from mxtrain.runtime.iterators import mark, marked, origin
from mxtrain.runtime.private import kept

_FILES = ("data_csv", "data_libsvm", "image", "path_imgrec")
_CHECKED = 1 << 14  # Characters at the start of a CSV file
_PADS_WRONGLY = ("ImageRecordIter", "ImageRecordUInt8Iter", "ImageRecordInt8Iter")


@attrs.define
class _Record:
    """What is kept for one of the user's iterators."""

    rows: int | None = None
    substitute: mx.io.MXDataIter | None = None
    passes: int = 0  # Of training, begun so far
    tail: list[mx.nd.NDArray] | None = None  # The rows that MNISTIter drops


@attrs.frozen
class _PassEnded:
    """The mark on an iterator that was read to the end of a pass."""

    rows: int
    ahead: RowQueue  # The next pass's first rows


def _flag(options: dict[str, object], name: str, default: bool) -> bool:
    return str(options.get(name, default)).lower() not in ("false", "0")


def _check_csv(path: str) -> None:
    """MXNet takes the digits at the start of a cell, and drops the rest. The first lines show a file's form."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = file.readlines(_CHECKED)
    for number, line in enumerate(lines, 1):
        for cell in filter(str.strip, line.split(",")):
            try:
                float(cell)
            except ValueError:
                raise FormatError(
                    f"Line {number} of {path} holds {cell.strip()[:40]!r}, which CSVIter would misread. It takes plain "
                    "numbers with commas between them, and no header or quotes."
                ) from None


class BuiltIn(Source):
    def __init__(self, iterator: mx.io.MXDataIter) -> None:
        if (made := origin(iterator)) is None:
            raise InputError(
                "This iterator was made before mxtrain was imported, so the rows that it skips or repeats can't be "
                "put right. Import mxtrain first."
            )
        name, options = made
        self._iterator, self._name, self._options = iterator, name, options
        self._size: int = iterator.batch_size
        self._record = kept(iterator, _Record)
        asked = name != "MNISTIter" and _flag(options, "round_batch", True)
        self._rounds = asked or name in _PADS_WRONGLY
        self._usable = asked == self._rounds

    @property
    def _reshuffles(self) -> bool:
        """MNISTIter shuffles once, by its seed, and the text formats not at all."""
        return self._name.startswith("Image") and _flag(self._options, "shuffle", False)

    @property
    def repeats_values(self) -> bool:
        return not self._name.startswith("Image")

    def state(self) -> State:
        return {"passes": self._record.passes}

    def load_state(self, state: State) -> None:
        self._record.passes = state.get("passes", 0)

    def describe(self) -> dict[str, object]:
        paths = [str(self._options[key]) for key in _FILES if key in self._options]
        part = f"{self._options.get('part_index', 0)} of {self._options.get('num_parts', 1)}"
        return {
            "kind": self._name,
            "batch_size": self._size,
            "bytes": sum(os.path.getsize(path) for path in paths if os.path.isfile(path)),
            "shuffle": _flag(self._options, "shuffle", self._name == "MNISTIter"),
            "part": part,
        }

    def count(self, training: bool) -> int | None:
        return None if self._record.rows is None else -(-self._record.rows // self._size)

    def batches(self, training: bool) -> Batches:
        for path in (str(self._options.get(key)) for key in ("data_csv", "label_csv") if self._record.rows is None):
            if os.path.isfile(path):
                _check_csv(path)
        iterator, last = self._shuffled_anew() if training and self._reshuffles else self._at_start()
        self._record.passes += training
        queue, ahead = last.ahead if last else RowQueue(), RowQueue()
        rows = len(queue)
        for batch in iterator:
            real = min(self._size, last.rows - rows) if last and self._rounds else self._size - batch.pad
            rows += real
            queue.push(arrays_of(batch), 0, real)
            if self._rounds:
                ahead.push(arrays_of(batch), real)
            while len(queue) > self._size:  # Hold the last batch back until the iterator has reached its end.
                yield as_batch(queue.pop(self._size), self._iterator)
        if rows >= self._size or not self._rounds:  # With fewer, MXNet fails in a later pass, for want of padding.
            mark(iterator, _PassEnded(rows, ahead))
        if self._name == "MNISTIter" and (tail := self._mnist_tail(rows)):
            queue.push(tail)
            rows += tail[0].shape[0]
        self._record.rows = rows
        while len(queue):
            yield as_batch(queue.pop(self._size), self._iterator)

    def _at_start(self) -> tuple[mx.io.MXDataIter, _PassEnded | None]:
        """An iterator at the start of a pass, and how its last pass ended, if it has had one."""
        record = self._record
        if self._usable and self._iterator.first_batch is not None:
            return self._iterator, None
        for iterator in (self._iterator, record.substitute):
            if iterator is not None and isinstance(last := marked(iterator), _PassEnded):
                iterator.reset()
                return iterator, last
        return self._substitute({}), None

    def _shuffled_anew(self) -> tuple[mx.io.MXDataIter, None]:
        """An iterator whose order depends only on the options and the number of the pass."""
        passes = self._record.passes
        # One that has computed its mean image has shuffled once more than one that has found the file.
        if not passes and self._usable and self._iterator.first_batch is not None and "mean_img" not in self._options:
            return self._iterator, None
        seeds = {name: int(str(self._options.get(name, 0))) + passes for name in ("seed", "shuffle_chunk_seed")}
        return self._substitute(seeds), None

    def _substitute(self, changes: Mapping[str, object]) -> mx.io.MXDataIter:
        self._record.substitute = None  # Frees its buffers first.
        self._record.substitute = self._open({"round_batch": self._rounds, **changes})
        return self._record.substitute

    def _open(self, changes: dict[str, object]) -> mx.io.MXDataIter:
        try:
            return getattr(mx.io, self._name)(**self._options | {"verbose": False, "silent": True} | changes)
        except mx.MXNetError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(
                f"To read each row once, this {self._name} has to be opened again, and that failed: {cause}\n"
                "Keep its files in place, and make batch_size no larger than the number of rows."
            ) from error

    def _mnist_tail(self, read: int) -> list[mx.nd.NDArray]:
        """The rows after the `read` that came in whole batches. They are the same in every pass."""
        if self._record.tail is None:
            with open(str(self._options.get("label", "train-labels-idx1-ubyte")), "rb") as file:
                _, total = struct.unpack(">ii", file.read(8))
            share = total / int(str(self._options.get("num_parts", 1)))
            part = int(str(self._options.get("part_index", 0)))
            rows = int(share * (part + 1)) - int(share * part)
            queue = RowQueue()
            if rows > read:
                everything = self._open({"batch_size": rows})
                queue.push(arrays_of(everything.next()), read)
            self._record.tail = queue.pop(self._size)
        return self._record.tail
