"""A source of the user's own, or any other whose code mxtrain doesn't know."""

from __future__ import annotations

import contextlib
import io
import itertools
import types
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import mxnet as mx

from mxtrain.attributes import UnsavableError, plain_copy
from mxtrain.data.sources.base import Batches, OtherDataError, Source, State, named
from mxtrain.data.sources.builtin import BuiltIn
from mxtrain.data.sources.holders import holders, is_holder, position_of
from mxtrain.data.sources.memory import PositionTracker
from mxtrain.data.sources.replay import Signature, have_same_rows, signature
from mxtrain.data.sources.steady import Steady
from mxtrain.errors import InputError
from mxtrain.runtime.iterators import without_reloading
from mxtrain.runtime.modes import random_state, set_random_state

_TRIAL_BATCHES = 3


def is_one_shot(source: object) -> bool:
    """Whether a source, such as a generator, has only one pass."""
    return isinstance(source, Iterator) and not callable(getattr(source, "reset", None))


def _add_short_batches(iterator: mx.rnn.BucketSentenceIter) -> None:
    """Add a batch for the sentences at each bucket's end, which MXNet leaves out."""
    size = iterator.batch_size
    ends = {(index, len(rows) // size * size) for index, rows in enumerate(iterator.data) if len(rows) % size}
    iterator.idx.extend(sorted(ends - set(iterator.idx)))


def _rolls_over(parts: list[object]) -> bool:
    """Whether an iterator among a source's parts rolls its last rows over, and none pads them."""
    handling = ["pad" if isinstance(part, Steady) else getattr(part, "last_batch_handle", None) for part in parts]
    return "roll_over" in handling and "pad" not in handling


class UserSource(Source):
    """It is reset before each pass if it can be, and its batches' `pad` is believed.

    MXNet's iterators inside it are made to give each row once. Its position is what its `state_dict` returns or, if it
    has none, what its attributes hold.
    """

    def __init__(self, source: Iterable[object]) -> None:
        self._source: Any = source
        self._tracker = PositionTracker(source)
        self._is_list = type(source) in (list, tuple)
        self._saves_itself = all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))

    def _holders(self) -> list[Any]:
        """The objects in the source, once MXNet's iterators among them have been made to give each row once."""
        found = [] if self._is_list else list(holders(self._source).values())
        for holder in found:
            if type(holder) is mx.io.MXDataIter:
                Steady.take_over(holder)
            elif isinstance(holder, mx.rnn.BucketSentenceIter):
                _add_short_batches(holder)
        for holder in found:
            for name, value in position_of(holder).items():
                if isinstance(value, types.MethodType) and isinstance(value.__self__, Steady):  # self.reset = it.reset
                    setattr(holder, name, getattr(value.__self__, value.__name__))
        return found

    @property
    def repeats_values(self) -> bool:
        for holder in self._holders():
            if isinstance(holder, Steady) and not BuiltIn(holder.wrapped).repeats_values:
                return False
            if isinstance(holder, mx.image.ImageIter | mx.gluon.data.DataLoader):
                return False
        return not self._saves_itself

    @property
    def draws_in_mid_pass(self) -> bool:
        return not self._is_list and not any(isinstance(holder, mx.io.PrefetchingIter) for holder in self._holders())

    def settle(self) -> None:
        self._holders()  # The search waits for each PrefetchingIter.

    def describe(self) -> dict[str, object]:
        size = getattr(self._source, "batch_size", None)
        return {"kind": "iterable", "batches": self.count(True), "batch_size": size if isinstance(size, int) else None}

    def count(self, training: bool) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):  # A sampler need not have a length.
            return len(self._source) if isinstance(self._source, Sized) else None
        return None

    def batches(self, training: bool) -> Batches:
        found = self._holders()
        with contextlib.ExitStack() as stack:
            for holder in found:
                if isinstance(holder, Steady):
                    holder.training = training
                elif isinstance(holder, mx.gluon.data.DataLoader) and training:
                    stack.enter_context(without_reloading(holder))
            try:
                yield from self._read(_rolls_over([self._source, *found]))
            except Exception as error:
                if not any(isinstance(holder, Steady) and holder.cut_short for holder in found):
                    raise
                raise InputError(
                    f"{type(self._source).__name__} failed on a short last batch: {error}\nIt got one because it "
                    "doesn't read the `pad` of its iterator's batches, so padding would count as rows. Pass `pad` on "
                    "in a DataBatch, and it gets full batches."
                ) from error

    def _read(self, rolls: bool) -> Batches:
        source = self._source
        if callable(reset := getattr(source, "reset", None)):
            reset()
        for batch in source:
            if rolls and isinstance(batch, mx.io.DataBatch):
                batch.pad = 0  # It counts real rows, left over from the epoch before.
            yield named(batch, source)

    def state(self) -> State:
        if self._saves_itself:
            try:
                return {"own": plain_copy(self._source.state_dict())}
            except UnsavableError:
                raise InputError(
                    f"{type(self._source).__name__}.state_dict() must return numbers, text, arrays or random "
                    "generators, alone or in lists and dicts."
                ) from None
        return {"memory": self._tracker.state()} if self._holders() else {}

    def load_state(self, state: State) -> None:
        if "own" in state and self._saves_itself:
            self._source.load_state_dict(state["own"])
        elif "memory" in state and self._holders():
            self._tracker.load_state(state["memory"])

    def check_resumable(self) -> None:
        """Read the first batches, go back as a resumed run would, and read them again."""
        if self._saves_itself or is_one_shot(self._source) or not self._holders():
            return
        trial, known = PositionTracker(self._source), set(holders(self._source))
        start, generators = trial.state(undoable=True), random_state(with_mxnet=True)

        def go_back() -> None:
            self.settle()
            set_random_state(generators)
            try:
                trial.undo(start)
            except OtherDataError as error:
                raise self._unresumable(str(error)) from None

        first, lasting = self._first_batches(known)
        if not lasting and self._streams(known):  # The first pass has made one, which the second may go on with.
            lasting = self._first_batches(known)[1]
        go_back()
        if lasting:
            raise self._unresumable(f"its iterator in {lasting[0]} goes on from epoch to epoch, and can't be saved")
        second = self._first_batches(known)[0]
        go_back()
        self._tracker.changing |= trial.changing
        if self.repeats_values and not have_same_rows(first, second):
            raise self._unresumable("it gives other rows when its attributes and the global generators are put back")

    def _first_batches(self, known: set[str]) -> tuple[list[Signature], list[str]]:
        """A pass's first batches, and the paths of the streams that it did not make anew."""
        before = self._streams(known)
        with contextlib.closing(self.batches(training=True)) as batches:
            signatures = [signature(batch) for batch in itertools.islice(batches, 1)]
            lasting = [path for path, stream in self._streams(known).items() if stream is before.get(path)]
            return signatures + [signature(batch) for batch in itertools.islice(batches, _TRIAL_BATCHES - 1)], lasting

    def _streams(self, known: set[str]) -> dict[str, object]:
        """The iterators whose position a new process wouldn't get back: generators, and those made while reading."""
        return {
            f"{path}.{name}": value
            for path, holder in holders(self._source).items()
            for name, value in ({} if isinstance(holder, Steady) else position_of(holder)).items()
            if isinstance(value, Iterator)
            and not isinstance(value, io.IOBase)
            and not (is_holder(value) and f"{path}.{name}" in known or value is self._source)
        }

    def _unresumable(self, cause: str) -> InputError:
        return InputError(
            f"A run on this {type(self._source).__name__} could not be resumed from a checkpoint: {cause}. Shuffle "
            "with numpy.random, random or one of their generators among its attributes. Or give it state_dict() and "
            "load_state_dict(state), which save and restore what decides its next pass. Or use a Dataset."
        )
