"""Saving, loading and pickling arrays on cards, and DLPack. As in MXNet, a saved array remembers its GPU."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
import torch
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray, _ndarray_cls

from mxtrain.backends.torch.arrays import TABLE, Array, find
from mxtrain.backends.torch.context.patches import handles_in
from mxtrain.runtime import gpus, records
from mxtrain.runtime.gpus import value, wrap

_HEADER = 24  # The bytes of a file before its first array
_save_raw = _LIB["MXNDArraySaveRawBytes"]


def _record(handle: object) -> bytearray:
    length, data = ctypes.c_size_t(), ctypes.POINTER(ctypes.c_char)()
    check_call(_save_raw(handle, ctypes.byref(length), ctypes.byref(data)))
    return bytearray(ctypes.string_at(data, length.value))


def _starts(handles: list[int | None]) -> Iterator[int]:
    """Where each of these arrays of the host is, in a file of all of them."""
    start = _HEADER
    for handle in handles:
        yield start
        start += len(_record(ctypes.c_void_p(handle)))


def _pickle(original: Callable[..., int], handle: Any, length: Any, data: Any) -> int:
    if (array := TABLE.get(value(handle))) is None:
        return original(handle, length, data)
    copy = array.on_host()
    record = _record(copy.handle)
    records.set_card(record, 0, array.card)
    length._obj.value, data._obj.contents = len(record), ctypes.c_char.from_buffer(record)
    return 0


def _restored(handle: int | None, card: int | None) -> int | None:
    """The handle of a loaded array on the card that it was saved from. Without that card, it stays on the CPU."""
    if card is None or card >= gpus.count():
        return handle
    loaded = _ndarray_cls(ctypes.c_void_p(handle))
    return Array.of_host(loaded.as_in_context(mx.cpu()), card).handle().value


def _unpickle(original: Callable[..., int], data: Any, length: object, result: Any) -> int:
    status = original(data, length, result)
    if status == 0:
        result._obj.value = _restored(result._obj.value, records.saved_card(data))
    return status


def _save(original: Callable[..., int], path: Any, count: object, given: Any, keys: object) -> int:
    handles = handles_in(given, value(count))
    cards = [TABLE[handle].card if handle in TABLE else None for handle in handles]
    copies = {index: TABLE[handle].on_host() for index, handle in enumerate(handles) if handle in TABLE}
    on_host = [copies[index].handle.value if index in copies else handle for index, handle in enumerate(handles)]
    status = original(path, count, (ctypes.c_void_p * len(on_host))(*on_host), keys)
    if status == 0 and copies and os.path.isfile(path.value):
        with open(path.value, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            for start, card in zip(_starts(on_host), cards, strict=True):
                if card is not None:
                    records.set_card(data, start, card)
    return status


def _restore_all(data: Any, count: Any, handles: Any) -> None:
    loaded = handles_in(handles._obj, count._obj.value)
    restored = [records.saved_card(data, start) for start in _starts(loaded)]
    restored = [_restored(handle, card) for handle, card in zip(loaded, restored, strict=True)]
    handles._obj.contents = ctypes.c_void_p.from_buffer((ctypes.c_void_p * (len(restored) + 1))(*restored))


def _load(original: Callable[..., int], path: Any, count: Any, handles: Any, *names: object) -> int:
    status = original(path, count, handles, *names)
    if status == 0 and os.path.isfile(path.value):
        with open(path.value, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            _restore_all(data, count, handles)
    return status


def _load_from_buffer(
    original: Callable[..., int], data: Any, size: object, count: Any, handles: Any, *names: Any
) -> int:
    status = original(data, size, count, handles, *names)
    if status == 0:
        _restore_all(data, count, handles)
    return status


def _to_dlpack(original: Callable[[NDArray], object], data: NDArray) -> object:
    array = find(data)
    return original(data) if array is None or array.host is not None else torch.utils.dlpack.to_dlpack(array.memory)


def _from_dlpack(original: Callable[[object], NDArray], capsule: object) -> NDArray:
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    place = address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)  # A DLTensor: its data, then its device
    if ctypes.c_int.from_address(place).value != gpus.GPU:
        return original(capsule)
    tensor = torch.utils.dlpack.from_dlpack(capsule)
    if not tensor.is_contiguous():
        raise gpus.OperatorError("from_dlpack takes only a contiguous tensor.")
    return Array(tensor, tensor.device.index).ndarray()


def install() -> None:
    wrap(_LIB, "MXNDArraySaveRawBytes", _pickle)
    wrap(_LIB, "MXNDArrayLoadFromRawBytes", _unpickle)
    wrap(_LIB, "MXNDArraySave", _save)
    wrap(_LIB, "MXNDArrayLoad", _load)
    wrap(_LIB, "MXNDArrayLoadFromBuffer", _load_from_buffer)
    for module in (mx.nd, sys.modules["mxnet.ndarray.ndarray"]):
        wrap(module, "to_dlpack_for_read", _to_dlpack)
        wrap(module, "to_dlpack_for_write", _to_dlpack)
        wrap(module, "from_dlpack", _from_dlpack)
