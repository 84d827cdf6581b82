"""The private names and C functions of MXNet that let a Monitor see inside executors and Gluon blocks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

import mxnet as mx
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import _ndarray_cls

from mxtrain.runtime.private import location, shallow_copy

Receiver = Callable[[str, mx.nd.NDArray], None]


class _Intercepted:
    """Stands in for one object's method, and passes each call through a list of wrappers."""

    def __init__(self, owner: object, method: str) -> None:
        self.owner = weakref.ref(owner)
        self.replaced = vars(owner).get(method)
        self.method = getattr(type(owner), method)
        self.wrappers: list[Callable[..., object]] = []

    def __call__(self, *args: object, **kwargs: object) -> object:
        owner = self.owner()
        call = self.replaced or functools.partial(self.method, owner)
        for wrapper in self.wrappers:
            call = functools.partial(wrapper, owner, call)
        return call(*args, **kwargs)


def intercept(owner: object, method: str, wrapper: Callable[..., object]) -> None:
    """Turn calls of one object's method into `wrapper(owner, call, *args, **kwargs)`."""
    if not isinstance(vars(owner).get(method), _Intercepted):
        vars(owner)[method] = _Intercepted(owner, method)
    vars(owner)[method].wrappers.append(wrapper)


def release(owner: object, method: str, wrapper: Callable[..., object]) -> None:
    """Undo one `intercept`, in any order."""
    stand_in = vars(owner).get(method)
    if isinstance(stand_in, _Intercepted):
        stand_in.wrappers.remove(wrapper)
        if not stand_in.wrappers:
            del vars(owner)[method]
            if stand_in.replaced:
                vars(owner)[method] = stand_in.replaced


class Tap:
    """Hands every tensor that an executor computes to `receive`, until it is closed.

    MXNet swallows what a callback raises, so a Tap keeps it for `reraise`.
    """

    def __init__(self, executor: mx.executor.Executor, receive: Receiver) -> None:
        self.executor, self.receive = executor, receive
        self.inputs_until: str | None = None
        self.error: BaseException | None = None
        _taps.setdefault(executor.handle.value, []).append(self)
        self.show_inputs(None)

    def show_inputs(self, until: str | None) -> None:
        """Also hand over the operators' inputs, up to the output named `until`.

        That must be within the forward pass: asked for the inputs of `split`'s gradient, MXNet exhausts the memory.
        """
        self.inputs_until = until
        key = self.executor.handle.value
        _set_callback(self.executor, _deliver, any(tap.inputs_until for tap in _taps[key]))

    def reraise(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error

    def close(self) -> None:
        self.show_inputs(None)
        executor = self.executor
        _taps[executor.handle.value].remove(self)
        if not _taps[executor.handle.value]:
            del _taps[executor.handle.value]
            if executor._monitor_callback:
                _set_callback(executor, executor._monitor_callback, executor._monitor_all)
        del self.executor, self.receive


_taps: dict[int, list[Tap]] = {}  # By executor handle, which is all that the C callback is given


def _set_callback(executor: mx.executor.Executor, callback: object, inputs: bool) -> None:
    check_call(_LIB.MXExecutorSetMonitorCallbackEX(executor.handle, callback, executor.handle, ctypes.c_int(inputs)))


# MXNet can't take a callback off an executor. So this one lasts for the process, and frees untapped tensors.
@ctypes.CFUNCTYPE(None, ctypes.c_char_p, NDArrayHandle, ctypes.c_void_p)
def _deliver(raw_name: bytes, handle: int, key: int) -> None:
    taps = _taps.get(key)
    if not taps:
        _LIB.MXNDArrayFree(NDArrayHandle(handle))
        return
    try:
        name, array = raw_name.decode(), _ndarray_cls(NDArrayHandle(handle), writable=False)
        for tap in taps:
            if name == tap.inputs_until:
                tap.show_inputs(None)
        if earlier := taps[0].executor._monitor_callback:  # Such as a stock Monitor's, which frees its own handle.
            earlier(raw_name, shallow_copy(array.handle), None)
        for tap in taps:
            tap.receive(name, array)
    except BaseException as error:
        taps[0].error = taps[0].error or error


def computes_gradient(executor: mx.executor.Executor, name: str) -> bool:
    """Whether `backward` writes this argument's gradient array, if it has one."""
    requests = executor._grad_req
    if isinstance(requests, list):
        requests = dict(zip(executor.arg_dict, requests))
    return (requests.get(name, "null") if isinstance(requests, dict) else requests) != "null"


def same_memory(first: mx.nd.NDArray, second: mx.nd.NDArray) -> bool:
    """Whether two arrays start at the same address. No value is read, so this holds on any device."""
    if first is second or first.stype != "default" or second.stype != "default":
        return first is second
    return location(first) == location(second)


class _Monitors(list):
    """Takes the place of the one monitor that a BucketingModule installs on new buckets."""

    def install(self, executor: mx.executor.Executor) -> None:
        for monitor in self:
            monitor.install(executor)


def install_on_module(module: mx.mod.BaseModule, monitor: object) -> None:
    """`module.install_monitor(monitor)`, without displacing another monitor from future buckets."""
    remove_from_module(module, monitor)
    earlier = getattr(module, "_monitor", None)
    module.install_monitor(monitor)
    if earlier is not None:
        module._monitor = _Monitors([*(earlier if isinstance(earlier, _Monitors) else [earlier]), monitor])


def remove_from_module(module: mx.mod.BaseModule, monitor: object) -> None:
    installed = getattr(module, "_monitor", None)
    if installed is not None:
        others = installed if isinstance(installed, _Monitors) else [installed]
        module._monitor = _Monitors(other for other in others if other is not monitor) or None


def compile_block(block: mx.gluon.Block, args: tuple[object, ...]) -> None:
    """Build a hybridized block's graph and initialise its deferred Parameters, as its first call would."""
    if getattr(block, "_active", False) and block._cached_op is None:
        block._build_cache(*args)


_hooked = threading.local()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, NDArrayHandle)
def _deliver_from_block(raw_name: bytes, _: bytes, handle: int) -> None:
    array = _ndarray_cls(NDArrayHandle(handle), writable=False)
    try:
        for receive in getattr(_hooked, "receivers", ()):
            receive(raw_name.decode(), array)
    except BaseException as error:
        _hooked.error = error


@contextlib.contextmanager
def tapped(block: mx.gluon.SymbolBlock, args: tuple[object, ...], receive: Receiver) -> Iterator[None]:
    """Hand over each operator's output in a call of the block, which runs on a dynamic graph compiled for that."""
    kept, others = (block._cached_op, block._flags), getattr(_hooked, "receivers", ())
    try:
        block._flags = []
        block._build_cache(*args)
        check_call(_LIB.MXCachedOpRegisterOpHook(block._cached_op.handle, _deliver_from_block, ctypes.c_int(0)))
        _hooked.receivers = (*others, receive)
        yield
    finally:
        (block._cached_op, block._flags), _hooked.receivers = kept, others
    if error := vars(_hooked).pop("error", None):
        raise error


def tapped_copy(symbol: mx.sym.Symbol) -> mx.nd.CachedOp | None:
    """Inside `tapped`: a compiled graph that hands over its tensors in place of the block's own."""
    if not getattr(_hooked, "receivers", ()):
        return None
    compiled = mx.nd.CachedOp(symbol)
    check_call(_LIB.MXCachedOpRegisterOpHook(compiled.handle, _deliver_from_block, ctypes.c_int(0)))
    return compiled
