"""Work on many arrays at once, with few kernels and few waits on a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, c_handle_array, check_call
from mxnet.ndarray import NDArray

from mxtrain.runtime import gpus
from mxtrain.runtime.contexts import reduces_on_device
from mxtrain.runtime.private import host_view, operator_handle

_MOST_CHECKED, _MOST_UPDATED = 200, 60  # What multi_all_finite and multi_sgd_update take in one call
_DO_NOTHING = ctypes.CDLL(None).getpid  # A C function, so that the engine needn't wait for Python's lock
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _batches(arrays: Iterable[NDArray], size: int) -> list[list[NDArray]]:
    """The arrays in lists of one dtype and at most `size`."""
    groups = defaultdict(list)
    for array in arrays:
        groups[array.dtype].append(array)
    return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]


def all_finite(arrays: Iterable[np.ndarray | NDArray]) -> bool:
    """Whether the arrays hold no NaN and no infinity. A device is read once."""
    finite, on_device = True, []
    for array in arrays:
        if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
            array = array.data
        if not array.size or np.dtype(array.dtype).kind != "f":
            continue
        if isinstance(array, np.ndarray):
            finite &= bool(np.isfinite(array).all())
        elif reduces_on_device(array.context):
            on_device.append(array)
        else:
            finite &= bool(np.isfinite(host_view(array).view(array.dtype)).all())
    flags = [mx.nd.multi_all_finite(*batch, num_arrays=len(batch)) for batch in _batches(on_device, _MOST_CHECKED)]
    return finite and (not flags or bool(mx.nd.concat(*flags, dim=0).asnumpy().all()))


def forget_errors() -> None:
    """Every array that a failed operator was to write holds its error, and would raise it when next used."""
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()


def fence(states: Sequence[NDArray]) -> None:
    """Make later work on auxiliary states wait for earlier work. MXNet doesn't declare an executor's writes to them."""
    if states and not gpus.find(states[0]):
        cpu, writes = (ctypes.c_int * 2)(mx.cpu().device_typeid, 0), (c_handle_array(states), len(states))
        check_call(_LIB.MXEnginePushSyncND(_DO_NOTHING, None, None, cpu, None, 0, *writes, None, 0, b"Fence"))


class Staging:
    """Writes NumPy values into a dense CPU array, behind the operators that still read it, without waiting for them.

    A direct write takes a round trip to the engine's thread, and leaves that thread idle until the next pass is queued.
    """

    def __init__(self, target: NDArray) -> None:
        self._target, self._stage = target, mx.nd.empty(target.shape, target.context, target.dtype)
        self._view = host_view(self._stage).view(target.dtype).reshape(target.shape)
        inputs, outputs = ctypes.pointer(self._stage.handle), ctypes.byref(ctypes.pointer(target.handle))
        self._copy = operator_handle("_copyto"), 1, inputs, ctypes.byref(ctypes.c_int(1)), outputs, 0, None, None

    def write(self, values: np.ndarray) -> None:
        self._target.wait_to_read()  # The last copy has left the stage.
        self._view[...] = values
        check_call(_LIB.MXImperativeInvoke(*self._copy))


class SavedBytes:
    """What some dense CPU arrays hold. Only a comparison sees every way of writing to them."""

    def __init__(self, arrays: Iterable[NDArray]) -> None:
        self._copies = [(array, host_view(array).tobytes()) for array in arrays]

    def is_current(self) -> bool:
        """This runs for every weight in every prediction, so it calls MXNet's C functions directly."""
        wait, locate, pointer = _LIB.MXNDArrayWaitToRead, _LIB.MXNDArrayGetData, ctypes.c_void_p()
        result = ctypes.byref(pointer)
        for array, copy in self._copies:
            if status := wait(array.handle) or locate(array.handle, result):
                check_call(status)
            if _memcmp(pointer, copy, len(copy)):
                return False
        return True


class Snapshot:
    """Copies of running statistics, from which a refused step restores them."""

    def __init__(self, states: Sequence[NDArray]) -> None:
        self._groups = [(batch, [state.copy() for state in batch]) for batch in _batches(states, _MOST_UPDATED)]
        self._states = states
        self._taken = False

    def take(self) -> None:
        for states, copies in self._groups:
            if gpus.find(states[0]):
                memories = ([gpus.find(array).memory for array in side] for side in (copies, states))
                sys.modules["torch"]._foreach_copy_(*memories)
            elif reduces_on_device(states[0].context):  # An update at the rate 0 copies them all with one kernel.
                pairs, zeros = [state for state in states for _ in range(2)], [0] * len(states)
                mx.nd.multi_sgd_update(*pairs, lrs=zeros, wds=zeros, num_weights=len(states), out=copies)
            else:
                for state, copy in zip(states, copies, strict=True):
                    state.copyto(copy)
        self._taken = True
        self.fence()

    def fence(self) -> None:
        fence(self._states)

    def restore(self) -> None:
        if self._taken:
            for states, copies in self._groups:
                for state, copy in zip(states, copies, strict=True):
                    copy.copyto(state)

    def drop(self) -> None:
        self._taken = False
