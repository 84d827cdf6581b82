"""Temporary patches of MXNet that intercept a block's operator calls, and swap its arrays and compiled graphs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import mxnet as mx
from mxnet.base import _LIB
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.ndarray import NDArray, register

from mxtrain.runtime import gpus
from mxtrain.runtime.private import operator_handle


def is_hybridized(block: object) -> bool:
    return isinstance(block, HybridBlock) and block._active


@contextlib.contextmanager
def unhybridized(blocks: Iterable[Block]) -> Iterator[None]:
    """Make blocks call their children, and leave their compiled graphs for later calls."""
    active = [block for block in blocks if is_hybridized(block)]
    for block in active:
        block._active = False
    try:
        yield
    finally:
        for block in active:
            block._active = True


def compiled_graphs(blocks: Iterable[Block]) -> list[object]:
    """What each hybridized one has compiled. That is None until it is called."""
    return [block._cached_op for block in blocks if getattr(block, "_active", False)]


def forget_graphs(blocks: Iterable[Block]) -> None:
    """Make hybridized blocks trace themselves anew at their next call."""
    for block in blocks:
        if is_hybridized(block) and not isinstance(block, SymbolBlock):
            block._clear_cached_op()


class OtherGraph:
    """A context in which a SymbolBlock runs another graph, over the same inputs and Parameters."""

    def __init__(self, block: SymbolBlock, symbol: mx.sym.Symbol) -> None:
        self._block = block
        self._aside: dict[str, object] = {
            "_cached_graph": (block._cached_graph[0], symbol),
            "_cached_op": None,
            "_cached_op_args": [],
        }

    def __enter__(self) -> None:
        own = vars(self._block)
        incoming, self._aside = self._aside, {key: own[key] for key in self._aside}
        own.update(incoming)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


class Substitution:
    """A context in which Parameters hold other arrays, on any one device."""

    def __init__(self, arrays: Iterable[tuple[Parameter, NDArray]]) -> None:
        self._swaps = [(vars(parameter), self._fields(parameter, array)) for parameter, array in arrays]

    @staticmethod
    def _fields(parameter: Parameter, array: NDArray) -> dict[str, object]:
        context = array.ctx
        indices: list[list[int | None]] = [[], []]  # For each kind of device, where each one's array is in the list
        indices[context.device_typeid & 1] = [*[None] * context.device_id, 0]
        fields: dict[str, object] = {"_data": [array], "_ctx_list": [context], "_ctx_map": indices}
        if array.stype != "default":  # Gluon would ask a Trainer for the rows.
            fields["_get_row_sparse"] = lambda arrays, *_: arrays[0]
        return fields

    def __enter__(self) -> None:
        self._saved = [(live, live["_data"], live["_ctx_list"], live["_ctx_map"]) for live, _ in self._swaps]
        for live, fields in self._swaps:
            live.update(fields)

    def __exit__(self, *_: object) -> None:
        for live, *saved in self._saved:
            live["_data"], live["_ctx_list"], live["_ctx_map"] = saved
            live.pop("_get_row_sparse", None)


def is_recorded(array: mx.nd.NDArray) -> bool:
    """Whether autograd knows how the array was computed."""
    if on_card := gpus.find(array):
        return on_card.is_recorded
    try:
        mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return False
    return True


def has_fresh_gradient(array: mx.nd.NDArray) -> bool:
    """Whether a backward pass has written `array.grad`."""
    return bool(array._fresh_grad)


def take_fresh_gradient(array: NDArray) -> bool:
    """Whether a backward pass has written the array's gradient since the last call."""
    fresh = has_fresh_gradient(array)
    if fresh:
        array._fresh_grad = False
    return fresh


@contextlib.contextmanager
def replaced(holder: object, name: str, stand_in: Callable[..., object]) -> Iterator[None]:
    """Send this thread's calls of a function to `stand_in(function, ...)`."""
    function, thread = getattr(holder, name), threading.get_ident()

    def call(*args: object, **kwargs: object) -> object:
        if threading.get_ident() == thread:
            return stand_in(function, *args, **kwargs)
        return function(*args, **kwargs)

    setattr(holder, name, call)
    try:
        yield
    finally:
        setattr(holder, name, function)


@attrs.define
class ModeUse:
    """What a block's own code did with autograd's mode."""

    asked: bool = False  # It called is_training() or is_recording().


@contextlib.contextmanager
def mode_answered(training: bool | None, on_scope: Callable[[bool], None] = lambda _: None) -> Iterator[ModeUse]:
    """Answer `is_training()` and `is_recording()` with `training`, unless that is None.

    Operators still go by the real mode. `on_scope` is told each mode that the code sets, as with `autograd.pause()`.
    """
    use = ModeUse()

    def answer(function: Callable[..., int], result: Any) -> int:
        use.asked = True
        if training is None:
            return function(result)
        result._obj.value = training
        return 0

    def switch(function: Callable[..., int], mode: Any, previous: object) -> int:
        on_scope(bool(mode.value))
        return function(mode, previous)

    with (
        replaced(_LIB, "MXAutogradIsTraining", answer),
        replaced(_LIB, "MXAutogradIsRecording", answer),
        replaced(_LIB, "MXAutogradSetIsTraining", switch),
    ):
        yield use


@attrs.define
class Call:
    """An imperative call of an operator that is about to be made. Its `inputs` and `options` may be changed."""

    op: str
    inputs: list[NDArray]
    options: dict[str, object]
    run: Callable[[], Any] = attrs.field(init=False, repr=False)  # Makes the call, for a hook that wants its result


# What it returns, unless that is None, is the call's result in place of the operator's.
Hook = Callable[[Call], object]


class OperatorHooks:
    """Functions that see this thread's calls of chosen operators. A hybridized block's operators are not seen.

    `before_write` is given the `key_of` each array that any operator is about to write into.
    """

    def __init__(self, hooks: Mapping[str, Hook], before_write: Callable[[int], None] | None = None) -> None:
        self._hooks = {operator_handle(name).value: (name, hook) for name, hook in hooks.items()}
        self._before_write = before_write

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return replaced(register, "_imperative_invoke", self._invoke)

    def _invoke(
        self,
        invoke: Callable[..., object],
        handle: int,
        inputs: list[NDArray],
        keys: list[str],
        values: list[object],
        *rest: Any,
    ) -> object:
        if self._before_write and isinstance(rest[0], NDArray):
            self._before_write(key_of(rest[0]))
        if handle not in self._hooks:
            return invoke(handle, inputs, keys, values, *rest)
        name, hook = self._hooks[handle]
        call = Call(name, list(inputs), dict(zip(keys, values, strict=True)))
        call.run = lambda: invoke(handle, call.inputs, list(call.options), list(call.options.values()), *rest)
        try:
            result = hook(call)
            return call.run() if result is None else result
        finally:
            del call.run  # The cycle would keep the inputs' memory until the next garbage collection.


def key_of(array: NDArray) -> int:
    """What tells an array from all others that are alive, in Python and in MXNet's C functions."""
    return array.handle.value


def host_writes_noted(before_write: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """Give `before_write` the `key_of` each array that NumPy's values are about to be written into."""

    def write(function: Callable[..., int], handle: Any, *args: object) -> int:
        before_write(handle.value)
        return function(handle, *args)

    return replaced(_LIB, "MXNDArraySyncCopyFromCPU", write)


@contextlib.contextmanager
def host_reads_noted(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` whenever an array's values are about to be read into Python, as by `asscalar()` or an `if`."""

    def read(function: Callable[..., int], *args: object) -> int:
        note()
        return function(*args)

    with replaced(_LIB, "MXNDArraySyncCopyToCPU", read):
        yield


@contextlib.contextmanager
def array_uses_noted(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` whenever an array is about to be computed, read or written."""

    def use(function: Callable[..., object], *args: object) -> object:
        note()
        return function(*args)

    with (
        host_reads_noted(note),
        replaced(_LIB, "MXNDArraySyncCopyFromCPU", use),
        replaced(register, "_imperative_invoke", use),
    ):
        yield
