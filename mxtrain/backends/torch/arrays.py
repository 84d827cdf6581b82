"""NDArrays as PyTorch tensors.

An NDArray on a card has an empty handle of MXNet's, which is the key of its Array in `TABLE`. A sparse one has a real
handle and stays on the host. An NDArray on a CPU is MXNet's own, and a tensor can share its memory.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections.abc import Sequence

import mxnet as mx
import numpy as np
import torch
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray, _ndarray_cls
from torch import Tensor

from mxtrain.backends.torch import bounds
from mxtrain.runtime import gpus, private

DTYPES = {code: getattr(torch, dtype.name) for code, dtype in enumerate(private.DTYPES)} | {12: torch.bfloat16}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
_SMALL_UPLOAD = 1 << 16  # Up to so many bytes, CUDA takes pageable memory without a wait.

TABLE: dict[int, Array] = gpus.arrays
spare_handles: list[int] = []  # Empty ones, whose NDArrays are gone
_busy: set[torch.device] = set()  # The real cards that this process has used
os.register_at_fork(after_in_child=_busy.clear)


class Record:
    """One recorded call, or a constant that one has read. `parents` is None once a backward pass has freed it."""

    __slots__ = ("parents",)

    def __init__(self, parents: Sequence[Record]) -> None:
        self.parents: Sequence[Record] | None = parents


class Array:
    """An array on a card. `memory` is contiguous and never on autograd's tape, so it may be written at any time.

    While `record` is alive, `tracked` is the same memory as the tape knows it. A sparse array's values are in `host`,
    and its `memory` has only the shape and the dtype.
    """

    __slots__ = ("card", "host", "memory", "record", "tracked")

    def __init__(self, memory: Tensor, card: int, host: NDArray | None = None) -> None:
        self.memory, self.card, self.host = memory, card, host
        self.record: Record | None = None
        self.tracked = memory

    @classmethod
    def of_host(cls, array: NDArray, card: int) -> Array:
        """A copy of a dense array from the host, or a sparse one itself."""
        return cls(from_host(array, device_of(card)), card, None if array.stype == "default" else array)

    @property
    def is_recorded(self) -> bool:
        return self.record is not None and self.record.parents is not None

    def detached(self) -> Array:
        return Array(self.memory, self.card, self.host)

    def on_host(self) -> NDArray:
        """A copy on the host or, of a sparse array, the array itself."""
        return to_host(self.memory) if self.host is None else self.host.detach()

    def dense(self) -> Tensor:
        return (
            self.memory if self.host is None else upload(host_tensor(self.host.tostype("default")), self.memory.device)
        )

    def write(self, values: NDArray) -> None:
        """Copy values from the host, in any storage type."""
        if self.host is not None:
            values.astype(self.host.dtype, copy=False).tostype(self.host.stype).copyto(self.host)
        else:
            copy_up(host_tensor(values if values.stype == "default" else values.tostype("default")), self.memory)

    def handle(self) -> ctypes.c_void_p:
        """A new handle, for an NDArray to own."""
        if self.host is not None:
            handle = private.shallow_copy(self.host.handle)
        elif spare_handles:
            handle = ctypes.c_void_p(spare_handles.pop())
        else:
            handle = ctypes.c_void_p()
            check_call(_LIB.MXNDArrayCreateNone(ctypes.byref(handle)))
        TABLE[handle.value] = self  # type: ignore[index]
        return handle

    def ndarray(self, numpy: bool = False) -> NDArray:
        if self.host is not None:
            return _ndarray_cls(self.handle())
        return (mx.np.ndarray if numpy else NDArray)(self.handle())


def as_sparse_placeholder(placeholder: Tensor, array: NDArray | None) -> Tensor:
    """Let a tensor stand for a sparse array of the host, if there is one, on its way through a graph."""
    if array is not None:
        placeholder.sparse_array = array
    return placeholder


def sparse_array(tensor: Tensor) -> NDArray | None:
    return getattr(tensor, "sparse_array", None)


def from_host(array: NDArray, device: torch.device) -> Tensor:
    """A copy of a dense array, or a placeholder with the shape and the dtype of a sparse one."""
    if array.stype == "default":
        return upload(host_tensor(array), device)
    return as_sparse_placeholder(torch.zeros((), dtype=dtype_of(array), device=device).expand(array.shape), array)


def find(array: NDArray) -> Array | None:
    """None stands for an array of MXNet's own."""
    return TABLE.get(array.handle.value)


@functools.cache
def device_of(card: int | None) -> torch.device:
    """None stands for the CPU."""
    if card is not None:
        gpus.require(card)
    if card is None or gpus.emulated():
        return torch.device("cpu")
    _busy.add(device := torch.device("cuda", card))
    return device


def card_of(context: mx.Context) -> int | None:
    return context.device_id if context.device_typeid == gpus.GPU else None


def dtype_of(array: NDArray) -> torch.dtype:
    code = ctypes.c_int()
    check_call(_LIB.MXNDArrayGetDType(array.handle, ctypes.byref(code)))
    return DTYPES[code.value]


def at_address(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The host's memory as a tensor, which does not keep it alive."""
    if not (size := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * (size * dtype.itemsize)).from_address(address), dtype=dtype).view(shape)


def host_tensor(array: NDArray) -> Tensor:
    """The memory of a dense array on a CPU, once the operators that use it have finished."""
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    shape, dtype = array.shape, dtype_of(array)
    if not (size := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    buffer = (ctypes.c_char * (size * dtype.itemsize)).from_address(private.address(array))
    buffer.owner = array  # type: ignore[attr-defined]
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def tensor_of(array: NDArray) -> Tensor:
    """The memory of a dense array on any context."""
    if found := TABLE.get(array.handle.value):
        return found.memory
    if gpus.is_cuda_build() and array.context.device_type == "gpu":
        return torch.from_dlpack(array.to_dlpack_for_write())
    return host_tensor(array)


class Views:
    """`tensor_of` for arrays of one context that come again in every step. It keeps them alive.

    On a CPU it waits for the engine once for all of them, and makes each tensor only once.
    """

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}  # By the id of the array, which the tensor holds on to

    def __call__(self, arrays: Sequence[NDArray]) -> list[Tensor]:
        if not arrays or gpus.find(arrays[0]) or arrays[0].context.device_type == "gpu":
            return [tensor_of(array) for array in arrays]
        mx.nd.waitall()
        for array in arrays:
            known = self._tensors.get(id(array))
            if known is None or known.data_ptr() != private.address(array):
                self._tensors[id(array)] = host_tensor(array)
        return [self._tensors[id(array)] for array in arrays]


def as_ndarray(tensor: Tensor, card: int | None) -> NDArray:
    """On a card, the NDArray shares the tensor's memory if that is contiguous. On the CPU it is a copy."""
    return to_host(tensor) if card is None else Array(tensor.data.contiguous(), card).ndarray()


def from_user(tensor: Tensor) -> NDArray | np.ndarray:
    """A user's tensor as one of a batch's arrays. One that is on a card stays there."""
    tensor = tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach()
    if not (tensor.is_cuda and gpus.on_torch()):
        return tensor.numpy(force=True)
    device_of(tensor.device.index)  # Loads the context.
    return as_ndarray(tensor, tensor.device.index)


def copy_up(source: Tensor, target: Tensor) -> None:
    """Copy from the host without waiting for the card. The source may be changed as soon as this returns."""
    if target.is_cuda and source.nbytes > _SMALL_UPLOAD:
        source = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True).copy_(source)
    target.copy_(source, non_blocking=True)


def upload(source: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device."""
    if isinstance(source, np.ndarray):
        values = np.ascontiguousarray(source)
        source = at_address(values.ctypes.data, source.shape, getattr(torch, values.dtype.name))
    target = torch.empty(source.shape, dtype=source.dtype, device=device)
    copy_up(source, target)
    return target


def copy_down(source: Tensor, target: Tensor) -> None:
    target.copy_(source)
    bounds.raise_deferred()


def to_host(tensor: Tensor) -> NDArray:
    handle, shape = ctypes.c_void_p(), (ctypes.c_uint * tensor.ndim)(*tensor.shape)
    with mx.util.np_shape(True):  # Otherwise a size of 0, or no axis, would stand for an unknown shape.
        check_call(_LIB.MXNDArrayCreateEx(shape, tensor.ndim, 1, 0, 0, DTYPE_CODES[tensor.dtype], ctypes.byref(handle)))
        array = NDArray(handle)
        copy_down(tensor.data, host_tensor(array))
    return array


def wait_for(*devices: torch.device) -> None:
    """Wait for these devices, or for all, and raise any error that their work has found."""
    for device in devices or list(_busy):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    bounds.raise_deferred()
