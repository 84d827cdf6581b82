"""A pass of training that can be read again, up to the batch at which a run stopped."""

from __future__ import annotations

import itertools
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.data.sources.base import Batches, OtherDataError, Source, State
from mxtrain.runtime.modes import RandomState, random_state, set_random_state


class Field(NamedTuple):
    """One array of a batch."""

    rows: int
    checksum: int | None
    varies: bool  # Whether its rows differ, as labels do and a mask of ones doesn't


Signature: TypeAlias = list[Field]


def _arrays(batch: object) -> Iterator[np.ndarray]:
    if isinstance(batch, mx.io.DataBatch):
        batch = [*batch.data, *(batch.label or ())]
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple) and not all(isinstance(item, int | float | np.generic) for item in batch):
        for item in batch:
            yield from _arrays(item)
        return
    if hasattr(batch, "cpu"):  # A PyTorch tensor
        batch = batch.detach().cpu().double()  # type: ignore[attr-defined]
    array = np.atleast_1d(batch.asnumpy() if isinstance(batch, mx.nd.NDArray) else np.asarray(batch))
    if array.dtype.kind in "biuf":
        yield array


def signature(batch: object) -> Signature:
    return [
        Field(len(array), zlib.crc32(array.tobytes()), len(array) == 1 or bool((array != array[:1]).any()))
        for array in _arrays(batch)
    ]


def have_same_rows(one: Sequence[Signature], other: Sequence[Signature]) -> bool:
    """Whether two runs of batches are equal, or one array that `varies` is, as the labels are after augmentation."""
    if list(map(len, one)) != list(map(len, other)):
        return False
    columns = zip(itertools.zip_longest(*one), itertools.zip_longest(*other), strict=True)
    return one == other or any(ours == theirs and any(f and f.varies for f in ours) for ours, theirs in columns)


def _generators() -> tuple[object, ...]:
    """The global generators of NumPy and Python, in a form that is quick to get and to compare."""
    _, keys, *rest = np.random.get_state()
    return np.asarray(keys).tobytes(), *rest, random.getstate()


@attrs.define
class Pass:
    """What a checkpoint holds of the pass under way."""

    source: State  # At the start of the pass, like `random`
    random: RandomState | None
    taken: int = 0
    first: Signature | None = None
    may_end: bool = False  # Whether `taken` is the job's count of batches, of which this worker may have had fewer
    # By batch, the global generators where the source drew from them after other code, such as a callback, had done so
    jumps: dict[int, RandomState] = attrs.field(factory=dict)

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Pass:
        """The inverse of `saved`."""
        return cls(**{**saved, "first": saved["first"] and [Field(*field) for field in saved["first"]]})

    def saved(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False) | {"first": [list(field) for field in self.first or ()] or None}

    def replay(self, source: Source) -> Batches:
        """The source's pass, after the batches that were taken. Raises OtherDataError if they are not the same."""
        try:
            source.load_state(self.source)
        except OtherDataError:
            if self.first is None or not source.repeats_values:  # Otherwise the first batch shows whether it matters.
                raise
        if self.random:
            set_random_state(self.random)
        batches = source.batches(training=True)
        for number in range(self.taken):
            if number in self.jumps:
                set_random_state(self.jumps[number])
            if (batch := next(batches, None)) is None:
                if self.may_end:
                    break
                raise OtherDataError(f"this has only {number} batches")
            if not number and self.first:
                self._compare(self.first, signature(batch), source.repeats_values)
        source.settle()
        return batches

    @staticmethod
    def _compare(before: Signature, now: Signature, values: bool) -> None:
        known = before[0].checksum is not None
        if known and (not values or have_same_rows([before], [now])):
            return
        if now and before[0].rows != now[0].rows:
            raise OtherDataError(f"its batches had {before[0].rows} rows, and these have {now[0].rows}")
        if known:
            raise OtherDataError("the epoch now begins with other rows. If your code shuffles them, seed that")

    def record(self, source: Source, batches: Batches) -> Batches:
        """The same batches, noted so that `replay` can find its way back to any of them."""
        watching, left = source.draws_in_mid_pass, None
        try:
            while True:
                found = _generators() if watching else None
                jump = random_state() if left is not None and found != left else None
                if (batch := next(batches, None)) is None:
                    return
                left = _generators() if watching else None
                if jump and left != found:
                    self.jumps[self.taken] = {name: jump[name] for name in ("numpy", "python")}
                if not self.taken:
                    self.first = signature(batch)
                self.taken += 1
                yield batch
        finally:
            batches.close()
