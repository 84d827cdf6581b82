"""Keep MXNet's threads from aborting or hanging the process when it forks or exits."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from types import ModuleType

# The C functions through which an array's values leave the engine, and a failed operator's error with them
_READS = (
    *("MXNDArrayWaitAll", "MXNDArrayWaitToRead", "MXNDArrayWaitToWrite", "MXNDArraySyncCopyToCPU"),
    *("MXNDArraySave", "MXNDArraySaveRawBytes", "MXNDArrayGetSharedMemHandle"),
)


class _ForkGuard:
    """Lets the queued operators finish before a fork, and keeps the error of one that failed for the next read.

    MXNet's own fork handler waits too, but it aborts the process on such an error. It also holds Python's lock, so it
    hangs on a job that calls Python, such as a CustomOp. Waiting clears the error from the arrays that it spoilt, and
    MXNet doesn't say which those are. So the next read of any array raises it, in the parent and in the child.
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
            atexit.register(self._raise_kept_error)

    def _raising_first(self, read: Callable[..., int]) -> Callable[..., int]:
        def checked_read(*arguments: object) -> int:
            self._raise_kept_error()
            return read(*arguments)

        return checked_read

    def _raise_kept_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def guard(base: ModuleType) -> None:
    """Set up the guards, once `mxnet.base` has loaded libmxnet."""
    os.register_at_fork(before=_ForkGuard(base).finish_queued_operators)
