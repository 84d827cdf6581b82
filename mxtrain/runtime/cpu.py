"""Fitting MXNet to this processor: its vector width, its threads and its memory."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import mxnet as mx
from mxnet.base import _LIB, c_handle_array, check_call
from mxnet.runtime import Features

from mxtrain.runtime.threads import default_threads

_NEVER_SKIPPED = ctypes.byref(ctypes.c_int(7))  # FnProperty::kNoSkip: it runs even after a failed operator.
_WIDTH_LIMITS = {"SSE41": 0, "AVX": 0, "AVX2": 8, "AVX2_VNNI": 8}  # By the instruction set that oneDNN is held to


@functools.cache
def vector_width() -> int:
    """The number of channels in a block of oneDNN's vectorised kernels, or 0 where it has none that we know."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return 0
    if not Features().is_enabled("MKLDNN") or os.environ.get("MXNET_MKLDNN_ENABLED", "").lower() in ("0", "false"):
        return 0
    widest = 16 if "avx512f" in flags else 8 if "avx2" in flags else 0
    return min(widest, _WIDTH_LIMITS.get(os.environ.get("DNNL_MAX_CPU_ISA", ""), widest))


def _job(
    function: object,
    argument: int | None,
    context: mx.Context,
    reads: Sequence[mx.nd.NDArray],
    writes: Sequence[mx.nd.NDArray],
) -> tuple[object, ...]:
    """The arguments with which MXEnginePushSyncND runs a C function on the engine's thread."""
    place = (ctypes.c_int * 2)(context.device_typeid, context.device_id)
    arrays = c_handle_array(reads), len(reads), c_handle_array(writes), len(writes)
    return function, ctypes.c_void_p(argument), None, place, *arrays, _NEVER_SKIPPED, 0, b"SetThreads"


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
def _set_threads(_: int, count: int) -> None:
    _LIB.omp_set_num_threads(count)


@functools.cache
def can_lower_threads() -> bool:
    """Whether the thread count is mxtrain's own choice, and one engine thread runs all of a context's operators."""
    if (default_threads() or 1) == 1 or "MXNET_CPU_WORKER_NTHREADS" in os.environ:
        return False
    return hasattr(_LIB, "omp_set_num_threads")


class SingleThread:
    """Runs a stretch of a CPU context's work on one thread, and leaves the count for all other work as it was.

    OpenMP keeps the count for each thread, so the change is queued like an operator, for the engine's own thread.
    The stretch begins with the readers of `inputs`, and ends with the writers of `results`.
    """

    def __init__(
        self, order_token: mx.nd.NDArray, inputs: Sequence[mx.nd.NDArray], results: Sequence[mx.nd.NDArray]
    ) -> None:
        """All of a context's stretches write to `order_token`, which keeps them in order."""
        context = order_token.context
        self._alive = order_token, inputs, results
        self._begin = _job(_set_threads, 1, context, [], [order_token, *inputs])
        self._end = _job(_set_threads, default_threads(), context, results, [order_token])

    def begin(self) -> None:
        check_call(_LIB.MXEnginePushSyncND(*self._begin))

    def end(self) -> None:
        check_call(_LIB.MXEnginePushSyncND(*self._end))


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
def _end_pool(*_: int) -> None:
    _LIB.omp_pause_resource_all(1)  # omp_pause_soft


def release_threads(order_token: mx.nd.NDArray) -> None:
    """End the OpenMP threads of the token's context, until an operator needs them.

    PyTorch has threads of its own. With more threads than CPUs, OpenMP puts them to sleep after every operator.
    """
    if hasattr(_LIB, "omp_pause_resource_all"):
        check_call(_LIB.MXEnginePushSyncND(*_job(_end_pool, None, order_token.context, [], [order_token])))
        order_token.wait_to_read()


def release_memory() -> None:
    """Hand freed memory back to the system. glibc keeps the holes that executors of many sizes leave behind."""
    if hasattr(_LIB, "malloc_trim"):
        _LIB.malloc_trim(ctypes.c_size_t(0))
