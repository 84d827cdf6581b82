"""The private names and C functions of MXNet that training needs. They are stable: 1.9.1 is its last release."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import inspect
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, c_str_array, check_call
from numpy.typing import DTypeLike

from mxtrain.runtime import gpus

# MXNet's element types, in the order of its codes for them.
DTYPES = [np.dtype(name) for name in ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")]
# The "default" backend fuses nothing. "NONE" does the same, but logs a line at each bind.
_UNFUSED = {"MXNET_SUBGRAPH_BACKEND": "default", "MXNET_USE_FUSION": "0"}
_binding = threading.RLock()
Kept = TypeVar("Kept")


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Bind without fusion. oneDNN's caches weights and renames nodes; a GPU's hides tensors, and fails on Ada."""
    with _binding:
        before = {name: os.environ[name] for name in _UNFUSED if name in os.environ}
        os.environ.update(_UNFUSED)
        try:
            yield
        finally:
            for name in _UNFUSED:
                del os.environ[name]
            os.environ.update(before)


def initialize_as_weight(initializer: mx.init.Initializer, name: mx.init.InitDesc, array: mx.nd.NDArray) -> None:
    """Apply an initializer whatever the name ends in. Called the usual way, it zeroes a bias and refuses a "w"."""
    initializer._init_weight(name, array)


def address(array: mx.nd.NDArray) -> int:
    pointer = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
    return pointer.value or 0


def location(array: mx.nd.NDArray) -> int:
    """A number that tells whether two dense arrays start at the same memory, on any context."""
    on_card = gpus.find(array)
    return on_card.memory.data_ptr() if on_card else address(array)


def shallow_copy(handle: ctypes.c_void_p) -> ctypes.c_void_p:
    """A second handle on an NDArray's memory, for the caller to free or to wrap."""
    copy = ctypes.c_void_p()
    check_call(_LIB.MXShallowCopyNDArray(handle, ctypes.byref(copy)))
    return copy


def host_view(array: mx.nd.NDArray) -> np.ndarray:
    """A CPU array's bytes, without a copy. The array returns to the plain memory layout, and must outlive the view."""
    array.wait_to_read()
    size = array.size * np.dtype(array.dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address(array)), np.uint8)


def write(array: mx.nd.NDArray, values: np.ndarray) -> None:
    """Copy contiguous values of the array's own dtype and size into it, without the cost of `[:] =`."""
    check_call(
        _LIB.MXNDArraySyncCopyFromCPU(array.handle, ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.size))
    )


def read(array: mx.nd.NDArray, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`asnumpy` for an array whose shape and dtype are known."""
    return read_into(array, np.empty(shape, dtype))


def read_into(array: mx.nd.NDArray, values: np.ndarray) -> np.ndarray:
    """Copy a dense array into contiguous `values` of its own dtype and size."""
    check_call(
        _LIB.MXNDArraySyncCopyToCPU(array.handle, ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.size))
    )
    return values


@functools.cache
def operator_handle(operator: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(operator.encode(), ctypes.byref(handle)))
    return handle


@functools.cache
def operator_names() -> Sequence[str]:
    count, names = ctypes.c_uint(), ctypes.POINTER(ctypes.c_char_p)()
    check_call(_LIB.MXListAllOpNames(ctypes.byref(count), ctypes.byref(names)))
    return [names[index].decode() for index in range(count.value)]


class _Description(NamedTuple):
    name: str  # The operator's own, among its aliases
    counter: str  # The option that counts its inputs, if it has one
    arguments: dict[str, str]


@functools.cache
def _description(handle: int) -> _Description:
    name, counter, count = ctypes.c_char_p(), ctypes.c_char_p(), ctypes.c_uint()
    keys, types, meanings = (ctypes.POINTER(ctypes.c_char_p)() for _ in range(3))
    results = name, ctypes.c_char_p(), count, keys, types, meanings, counter, ctypes.c_char_p()
    check_call(_LIB.MXSymbolGetAtomicSymbolInfo(ctypes.c_void_p(handle), *map(ctypes.byref, results)))
    arguments = {keys[index].decode(): types[index].decode() for index in range(count.value)}
    return _Description((name.value or b"").decode(), (counter.value or b"").decode(), arguments)


def operator_name(handle: int) -> str:
    return _description(handle).name


@functools.cache
def own_operator_names() -> Sequence[str]:
    """The operators under the names that graphs have for them, and without their aliases."""
    return sorted({operator_name(operator_handle(alias).value or 0) for alias in operator_names()})


def argument_types(operator: str) -> dict[str, str]:
    """MXNet's description of each input and option, such as "int, optional, default='1'"."""
    return _description(operator_handle(operator).value or 0).arguments


def single_operator(operator: str, options: dict[str, str], inputs: Sequence[str] = ()) -> mx.sym.Symbol:
    """One operator, named "layer", of variables with these names. MXNet makes up any that are missing."""
    kind, handle = operator_handle(operator), ctypes.c_void_p()
    options = {key: value for key, value in options.items() if not key.startswith("__")}
    if inputs and (counter := _description(kind.value or 0).counter):
        options.setdefault(counter, str(len(inputs)))
    settings = len(options), c_str_array(list(options)), c_str_array(list(options.values()))
    check_call(_LIB.MXSymbolCreateAtomicSymbol(kind, *settings, ctypes.byref(handle)))
    symbol = mx.sym.Symbol(handle)
    symbol._compose(*map(mx.sym.var, inputs), name="layer")
    return symbol


def argument_names(operator: str, options: dict[str, str]) -> list[str]:
    """An operator's names for its inputs, such as data, weight and bias."""
    return [name.removeprefix("layer_") for name in single_operator(operator, options).list_inputs()]


def custom_operator_class(name: str) -> type[mx.operator.CustomOpProp]:
    """The class that was last registered as `name`. MXNet keeps it only in the closure of a C callback."""
    for callback in reversed(list(mx.operator._registry.ref_holder.values())):
        thunks = getattr(callback, "_objects", None) if callable(callback) else None
        for function in filter(inspect.isfunction, gc.get_referents(*(thunks or {}).values())):
            closure = inspect.getclosurevars(function).nonlocals
            if closure.get("reg_name") == name:
                return closure["prop_cls"]
    raise mx.MXNetError(f"No CustomOp is registered as {name!r}.")


def forward(executor: mx.executor.Executor, training: bool) -> None:
    """`executor.forward` without wrapping the outputs anew: with static shapes they are the same arrays."""
    check_call(_LIB.MXExecutorForward(executor.handle, ctypes.c_int(training)))


def backward(executor: mx.executor.Executor) -> None:
    """`executor.backward()` for a graph that ends in loss heads."""
    check_call(_LIB.MXExecutorBackwardEx(executor.handle, ctypes.c_uint(0), None, ctypes.c_int(1)))


def plain_layout(array: mx.nd.NDArray) -> None:
    """Inference leaves a weight in oneDNN's layout, in which `weight[:] = values` fails. Reading it undoes that."""
    if array.stype == "default" and array.ctx.device_type == "cpu":
        array.wait_to_read()
        address(array)


def kept(holder: object, kind: type[Kept]) -> Kept:
    """mxtrain's state about a user's object: one instance of `kind`, made at first use and stored on the object."""
    key = f"_mxtrain{kind.__name__}"
    if key not in vars(holder):
        vars(holder)[key] = kind()
    return vars(holder)[key]
