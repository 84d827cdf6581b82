"""Replacing functions of MXNet's C API for the arrays that are on a card."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

from mxnet.base import _LIB

from mxtrain.backends.torch.arrays import TABLE, Array
from mxtrain.runtime.gpus import OperatorError, value, wrap

# The functions that take NDArrays and are not supplied for a card. MXNet's Python either never calls them, or calls
# them from a method that the context replaces.
UNSUPPLIED = (
    *("MXNDArrayReshape", "MXNDArrayGetShape", "MXNDArrayGetShapeEx64", "MXNDArrayGetData", "MXNDArraySlice64"),
    *("MXNDArrayAt64", "MXNDArrayGetAuxType64", "MXNDArrayGetAuxNDArray64", "MXNDArrayGetSharedMemHandle"),
    *("MXNDArrayToDLPack", "MXFuncInvoke", "MXFuncInvokeEx", "MXInvokeCachedOp", "MXInvokeCachedOpEx"),
    *("MXAutogradComputeGradient", "MXAutogradGetSymbol", "MXCustomFunctionRecord", "MXOptimizeForBackend"),
    *("MXExecutorBackward", "MXExecutorBackwardEx", "MXExecutorBind", "MXExecutorBindX", "MXExecutorBindEX"),
    *("MXExecutorSimpleBind", "MXExecutorSimpleBindEx", "MXExecutorSimpleBindEx64"),
    *(f"MXKVStore{verb}{ending}" for ending in ("", "Ex") for verb in ("Init", "Push", "Pull", "PullWithSparse")),
    *(f"MXKVStore{verb}{ending}" for ending in ("", "Ex") for verb in ("PullRowSparse", "Broadcast", "PushPull")),
    *("MXRtcCreate", "MXRtcPush", "MXRtcCudaKernelCall", "MXEnginePushAsyncND", "MXEnginePushSyncND"),
)


def supply(name: str, function: Callable[..., None], sparse: bool = True) -> None:
    """Send a C function whose first argument is an array on a card to `function(array, *the_rest)`.

    Without `sparse`, a sparse array's call goes to MXNet, which holds it.
    """
    original, table = getattr(_LIB, name), TABLE

    def dispatch(handle: Any, *args: object) -> int:
        array = table.get(getattr(handle, "value", handle))
        if array is None or not (sparse or array.host is None):
            return original(handle, *args)
        function(array, *args)
        return 0

    setattr(_LIB, name, dispatch)


def give(result: Any, array: Array) -> None:
    """Hand a new NDArray to a C function's caller, through its `byref` argument."""
    result._obj.value = array.handle().value


def handles_in(argument: Any, count: int) -> list[int | None]:
    """The first `count` entries of a C array of handles, or of a pointer to some."""
    return ctypes.cast(argument, ctypes.POINTER(ctypes.c_void_p))[:count] if count else []


def _handles(args: tuple[object, ...]) -> Iterator[object]:
    for argument in args:
        if isinstance(argument, ctypes.c_void_p):
            yield argument.value
        elif isinstance(argument, ctypes.Array) and argument._type_ is ctypes.c_void_p:
            yield from argument
        elif isinstance(argument, ctypes.POINTER(ctypes.c_void_p)) and argument:
            yield argument[0]


def _refuse(name: str, original: Callable[..., int], *args: object) -> int:
    if not TABLE.keys().isdisjoint(map(value, _handles(args))):
        raise OperatorError(
            f"MXNet's C function {name} doesn't take an array on a GPU that PyTorch computes on. "
            "Give it a copy on the CPU, from as_in_context(mx.cpu())."
        )
    return original(*args)


def guard_unsupplied() -> None:
    """To libmxnet, an array on a card would look empty."""
    for name in UNSUPPLIED:
        if hasattr(_LIB, name):
            wrap(_LIB, name, functools.partial(_refuse, name))
