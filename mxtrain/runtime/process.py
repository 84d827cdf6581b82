"""Keep MXNet's threads from aborting or hanging the process when it forks, frees an iterator or exits."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType

# The C functions through which an array's values leave the engine, and a failed operator's error with them
_READS = (
    *("MXNDArrayWaitAll", "MXNDArrayWaitToRead", "MXNDArrayWaitToWrite", "MXNDArraySyncCopyToCPU"),
    *("MXNDArraySave", "MXNDArraySaveRawBytes", "MXNDArrayGetSharedMemHandle"),
)
_TASKS = Path("/proc/self/task")
_TIMEOUT = 10.0  # Seconds to wait for an iterator's threads


class _EngineGuard:
    """Lets the queued operators finish before a fork and at exit. The error of one that failed is kept.

    MXNet's own handlers hang on a queued job that calls Python, such as a CustomOp, and its fork handler aborts the
    process on an unread error. Waiting clears that error from the arrays that it spoilt, and MXNet doesn't say which
    those are. So the next read of any array raises it, in the parent and in the child.
    """

    def __init__(self, base: ModuleType) -> None:
        self._base = base
        self._error: Exception | None = None
        self._intercepting = False

    def finish_queued_operators(self) -> None:
        if not self._base._LIB["MXNDArrayWaitAll"]():  # Indexing gives the C function, whatever has replaced it.
            return
        self._error = self._error or self._base.get_last_ffi_error()
        if not self._intercepting:  # Until an operator fails, reads cost nothing extra.
            self._intercepting = True
            for name in _READS:
                setattr(self._base._LIB, name, self._raising_first(getattr(self._base._LIB, name)))

    def finish_at_exit(self) -> None:
        self.finish_queued_operators()
        self._raise_kept_error()

    def _raising_first(self, read: Callable[..., int]) -> Callable[..., int]:
        def checked_read(*arguments: object) -> int:
            self._raise_kept_error()
            return read(*arguments)

        return checked_read

    def _raise_kept_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def native_threads() -> set[str]:
    """The ids of this process's threads that Python did not start."""
    with contextlib.suppress(OSError):
        return set(os.listdir(_TASKS)) - {str(thread.native_id) for thread in threading.enumerate()}
    return set()


def _is_busy(thread: str) -> bool:
    try:
        return (_TASKS / thread / "stat").read_bytes().rpartition(b")")[2].split()[0] in (b"R", b"D")
    except (OSError, IndexError):  # It has ended.
        return False


def _wait_until_asleep(threads: Iterable[str]) -> None:
    """The threads hand work to each other, so they must be found asleep several times running."""
    others = set(threads) - {str(threading.get_native_id())}
    deadline, quiet = time.monotonic() + _TIMEOUT, 0
    while others and quiet < 3 and time.monotonic() < deadline:
        quiet = 0 if any(map(_is_busy, others)) else quiet + 1
        time.sleep(0.0005)


class _IteratorGuard:
    """Frees a C++ iterator only when its threads have stopped reading ahead, and only in the process that has them.

    A thread that meets a damaged record while its iterator is being freed aborts the process: dmlc's ThreadedIter
    throws from its own handler. In a forked child, freeing waits for ever for threads that were not copied.
    """

    def __init__(self) -> None:
        self.threads: dict[int | None, set[str]] = {}  # By handle
        self._inherited: set[int | None] = set()

    def freeing(self, free: Callable[[ctypes.c_void_p], int]) -> Callable[[ctypes.c_void_p], int]:
        def free_when_safe(handle: ctypes.c_void_p) -> int:
            if handle.value in self._inherited:
                return 0
            if handle.value in self.threads:
                _wait_until_asleep(self.threads.pop(handle.value))
            return free(handle)

        return free_when_safe

    def after_fork(self) -> None:
        self._inherited |= self.threads.keys()
        self.threads.clear()

    def at_exit(self) -> None:
        """Wait now, while Python is whole, and before libmxnet's own destructors run."""
        while self.threads:
            _wait_until_asleep(self.threads.popitem()[1])


_ITERATORS = _IteratorGuard()


def note_iterator(handle: ctypes.c_void_p, threads: set[str]) -> None:
    """Record the threads that a new C++ iterator has started."""
    _ITERATORS.threads[handle.value] = threads


def guard(base: ModuleType) -> None:
    """Set up the guards, once `mxnet.base` has loaded libmxnet. The exit handlers run before MXNet's own."""
    engine = _EngineGuard(base)
    os.register_at_fork(before=engine.finish_queued_operators, after_in_child=_ITERATORS.after_fork)
    atexit.register(engine.finish_at_exit)
    atexit.register(_ITERATORS.at_exit)
    base._LIB.MXDataIterFree = _ITERATORS.freeing(base._LIB.MXDataIterFree)
