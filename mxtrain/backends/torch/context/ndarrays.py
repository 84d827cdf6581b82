"""The C functions of an NDArray on a card: making and freeing it, its attributes, its views and its transfers."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import torch
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray, _ndarray_cls

from mxtrain.arrays import Shape
from mxtrain.backends.torch import arrays
from mxtrain.backends.torch.arrays import DTYPE_CODES, DTYPES, TABLE, Array, at_address, device_of
from mxtrain.backends.torch.context import tape
from mxtrain.backends.torch.context.patches import give, supply
from mxtrain.backends.torch.operators.shaping import reshaped_sizes
from mxtrain.runtime.gpus import GPU, OperatorError, value, wrap

_CPU = 1


def _create(original: Callable[..., int], shape: Any, axes: object, kind: object, card: object, *rest: Any) -> int:
    if value(kind) != GPU:
        return original(shape, axes, kind, card, *rest)
    _, dtype, result = rest
    memory = torch.empty(shape[: value(axes)], dtype=DTYPES[value(dtype)], device=device_of(value(card)))
    give(result, Array(memory, value(card)))
    return 0


def _create_sparse(
    original: Callable[..., int], stype: object, shape: object, axes: object, kind: object, card: object, *rest: Any
) -> int:
    if value(kind) != GPU:
        return original(stype, shape, axes, kind, card, *rest)
    device_of(value(card))
    handle = ctypes.c_void_p()
    check_call(original(stype, shape, axes, _CPU, 0, *rest[:-1], ctypes.byref(handle)))
    give(rest[-1], Array.of_host(_ndarray_cls(handle), value(card)))
    return 0


def _freeing() -> Callable[[Any], int]:
    original, table, spare = _LIB.MXNDArrayFree, TABLE, arrays.spare_handles  # NDArrays outlive this module's names.

    def free(handle: Any) -> int:
        key = getattr(handle, "value", handle)
        array = table.pop(key, None)
        if array is None or array.host is not None:
            return original(handle)
        spare.append(key)
        return 0

    return free


@functools.lru_cache(1024)
def _first_size(shape: Shape) -> ctypes.c_int:
    return ctypes.c_int.from_buffer((ctypes.c_int * (len(shape) + 1))(*shape))


def _shape(array: Array, axes: Any, sizes: Any) -> None:
    shape = array.memory.shape
    axes._obj.value, sizes._obj.contents = len(shape), _first_size(shape)


def _context(array: Array, kind: Any, index: Any) -> None:
    kind._obj.value, index._obj.value = GPU, array.card


def _dtype(array: Array, code: Any) -> None:
    code._obj.value = DTYPE_CODES[array.memory.dtype]


def _storage_type(_: Array, code: Any) -> None:
    code._obj.value = 0


def _shallow_copy(array: Array, result: Any) -> None:
    copy = array.detached()
    copy.record, copy.tracked = array.record, array.tracked
    give(result, copy)


def _detach(array: Array, result: Any) -> None:
    give(result, array.detached())


def view(array: Array, function: Callable[[torch.Tensor], torch.Tensor]) -> Array:
    result = Array(function(array.memory), array.card)
    if array.is_recorded and tape.is_recording():
        [tensor], result.record = tape.read([array])
        with torch.enable_grad():
            result.tracked = function(tensor)
    return result


def _slice(array: Array, begin: object, end: object, result: Any) -> None:
    start, stop = value(begin), value(end)
    if not array.memory.ndim or not start <= stop <= len(array.memory):
        raise OperatorError(f"The slice [{start}, {stop}) is out of range for the shape {tuple(array.memory.shape)}.")
    give(result, view(array, lambda tensor: tensor[start:stop]))


def _at(array: Array, position: object, result: Any) -> None:
    index = value(position)
    if not array.memory.ndim or index >= len(array.memory):
        raise OperatorError(f"The index {index} is out of range for the shape {tuple(array.memory.shape)}.")
    keeps_axis = array.memory.ndim == 1 and not mx.util.is_np_shape()
    give(result, view(array, lambda tensor: tensor[index : index + 1] if keeps_axis else tensor[index]))


def _reshape(array: Array, axes: int, codes: Any, reverse: object, result: Any) -> None:
    shape, size, wanted = array.memory.shape, array.memory.numel(), tuple(codes[:axes])
    if array.host is not None:
        raise OperatorError("A sparse array can't be reshaped.")
    try:
        sizes = reshaped_sizes(shape, wanted, bool(value(reverse)))
        if math.prod(sizes) < size and -1 not in sizes:  # MXNet allows this, and its Python then objects.
            give(result, Array(array.memory.view(-1)[: math.prod(sizes)].view(sizes), array.card))
        else:
            give(result, view(array, lambda tensor: tensor.reshape(sizes)))
    except (RuntimeError, IndexError, ZeroDivisionError) as error:
        raise OperatorError(f"An array of shape {tuple(shape)} can't be reshaped to {wanted}.") from error


def _host_memory(array: Array, pointer: object, size: object) -> torch.Tensor:
    if value(size) != array.memory.numel():
        raise OperatorError(f"The array has {array.memory.numel()} values, but the host's memory has {value(size)}.")
    return at_address(value(pointer), array.memory.shape, array.memory.dtype)


def _copy_from_host(array: Array, pointer: object, size: object) -> None:
    arrays.copy_up(_host_memory(array, pointer, size), array.memory)


def _copy_to_host(array: Array, pointer: object, size: object) -> None:
    arrays.copy_down(array.memory, _host_memory(array, pointer, size))


def _wait(array: Array) -> None:
    arrays.wait_for(array.memory.device)


def _wait_for_all(original: Callable[[], int]) -> int:
    status = original()
    if status == 0:
        arrays.wait_for()
    return status


def _empty_cache(original: Callable[..., int], kind: object, index: object) -> int:
    if value(kind) != GPU:
        return original(kind, index)
    if device_of(value(index)).type == "cuda":
        torch.cuda.empty_cache()
    return 0


def _part_of_sparse(original: Callable[..., int], handle: Any, *args: Any) -> int:
    """The values or the indices of a sparse array, as a copy on its card."""
    if (array := TABLE.get(value(handle))) is None:
        return original(handle, *args)
    if array.host is None:
        raise OperatorError("A dense array has no stored indices.")
    part = ctypes.c_void_p()
    check_call(original(handle, *args[:-1], ctypes.byref(part)))
    give(args[-1], Array.of_host(NDArray(part), array.card))
    return 0


def _fill_sparse(original: Callable[..., int], target: Any, source: Any, index: object) -> int:
    if value(target) in TABLE and TABLE[value(target)].host is None:
        raise OperatorError("MXNet's C function MXNDArraySyncCopyFromNDArray can't write a dense array on a GPU.")
    values = TABLE[value(source)].on_host() if value(source) in TABLE else None
    return original(target, source if values is None else values.handle, index)


def _no_indices(*_: object) -> None:
    raise OperatorError("A dense array has no stored indices.")


def install() -> None:
    wrap(_LIB, "MXNDArrayCreateEx", _create)
    wrap(_LIB, "MXNDArrayCreateSparseEx", _create_sparse)
    _LIB.MXNDArrayFree = _freeing()
    supply("MXNDArrayGetShapeEx", _shape)
    supply("MXNDArrayGetContext", _context)
    supply("MXNDArrayGetDType", _dtype)
    supply("MXNDArrayGetStorageType", _storage_type, sparse=False)
    supply("MXShallowCopyNDArray", _shallow_copy)
    supply("MXNDArrayDetach", _detach)
    supply("MXNDArraySlice", _slice, sparse=False)
    supply("MXNDArrayAt", _at, sparse=False)
    supply("MXNDArrayReshape64", _reshape)
    supply("MXNDArraySyncCopyFromCPU", _copy_from_host, sparse=False)
    supply("MXNDArraySyncCopyToCPU", _copy_to_host, sparse=False)
    supply("MXNDArrayWaitToRead", _wait, sparse=False)
    supply("MXNDArrayWaitToWrite", _wait, sparse=False)
    supply("MXNDArrayGetAuxType", _no_indices, sparse=False)
    supply("MXNDArraySyncCheckFormat", _no_indices, sparse=False)
    wrap(_LIB, "MXNDArrayWaitAll", _wait_for_all)
    wrap(_LIB, "MXStorageEmptyCache", _empty_cache)
    wrap(_LIB, "MXNDArrayGetDataNDArray", _part_of_sparse)
    wrap(_LIB, "MXNDArrayGetAuxNDArray", _part_of_sparse)
    wrap(_LIB, "MXNDArraySyncCopyFromNDArray", _fill_sparse)
