"""A C++ iterator inside a user's own source, made to give each row once in each pass."""

from __future__ import annotations

import itertools

import mxnet as mx

from mxtrain.data.sources.base import Batches, State, arrays_of
from mxtrain.data.sources.builtin import BuiltIn
from mxtrain.runtime.iterators import is_at_first_row


class _Batch(mx.io.DataBatch):
    """Tells its iterator when its `pad` is read."""

    heeded: list[bool]

    @property
    def pad(self) -> int:
        self.heeded[:] = [True]
        return self._pad

    @pad.setter
    def pad(self, rows: int) -> None:
        self._pad = rows


class Steady(mx.io.MXDataIter):
    """What the user's iterator becomes. `wrapped` is the one that it was, and is read through `BuiltIn`.

    Code that reads `pad` gets a full last batch, and the right `pad`. Code that doesn't would count the padding as
    rows, so it gets a short batch.
    """

    wrapped: mx.io.MXDataIter
    training: bool
    cut_short: bool  # Whether the latest batch was a short one
    _heeded: list[bool]
    _pass: Batches | None
    _taken: int
    _latest: mx.io.DataBatch | None
    _in_step: bool  # False while the iterator goes on with a pass that it began as a stock one

    @classmethod
    def take_over(cls, iterator: mx.io.MXDataIter) -> None:
        """Change the iterator itself, since the user's code may hold it anywhere."""
        BuiltIn(iterator)  # Refuses one that can't be opened again.
        wrapped = object.__new__(mx.io.MXDataIter)
        vars(wrapped).update(vars(iterator))
        vars(iterator).update(wrapped=wrapped, first_batch=None, training=False, cut_short=False, _heeded=[])
        vars(iterator).update(_pass=None, _taken=0, _latest=None, _in_step=is_at_first_row(wrapped))
        iterator.__class__ = cls

    def __del__(self) -> None:
        """`wrapped` frees the handle."""

    def reset(self) -> None:
        self._pass, self._taken, self._latest, self._in_step, self.cut_short = None, 0, None, True, False

    def next(self) -> mx.io.DataBatch:
        if not self._in_step:
            return self.wrapped.next()
        if self._pass is None:
            self._pass = self._begin()
        self._latest = self._as_expected(next(self._pass))
        self._taken += 1
        return self._latest

    def _begin(self) -> Batches:
        source = BuiltIn(self.wrapped)
        if self._taken:  # After `load_state`, go back to the pass that was under way.
            source.load_state({"passes": source.state()["passes"] - self.training})
        batches = source.batches(self.training)
        for _ in itertools.islice(batches, self._taken):
            pass
        return batches

    def _as_expected(self, batch: mx.io.DataBatch) -> mx.io.DataBatch:
        arrays = arrays_of(batch)
        rows = arrays[0].shape[0]
        pad = self.batch_size - rows if self._heeded else 0
        self.cut_short = rows + pad < self.batch_size
        if pad:
            copies = -(-self.batch_size // rows)
            arrays = [mx.nd.concat(*[array] * copies, dim=0)[0 : self.batch_size] for array in arrays]
        if mx.util.is_np_array():
            arrays = [array.as_np_ndarray() if array.stype == "default" else array for array in arrays]
        result = _Batch(arrays[:1], arrays[1:], pad, batch.index)
        result.heeded = self._heeded
        return result

    def iter_next(self) -> bool:
        try:
            self._latest = self.next()
        except StopIteration:
            return False
        return True

    def getdata(self) -> mx.nd.NDArray:
        return self._latest.data[0] if self._latest else self.wrapped.getdata()

    def getlabel(self) -> mx.nd.NDArray:
        return self._latest.label[0] if self._latest else self.wrapped.getlabel()

    def getpad(self) -> int:
        return self._latest.pad if self._latest else self.wrapped.getpad()

    def getindex(self) -> object:
        return self._latest.index if self._latest else self.wrapped.getindex()

    def state(self) -> State:
        return {**BuiltIn(self.wrapped).state(), "taken": self._taken}

    def load_state(self, state: State) -> None:
        BuiltIn(self.wrapped).load_state(state)
        self._pass, self._taken = None, state["taken"]
