"""Which way a call goes through the user's own Python code, and whether it deals with the world outside."""

from __future__ import annotations

import contextlib
import dis
import io
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from mxtrain.runtime.reachable import is_library

_OUTSIDE = {print, input, open, os.urandom, time.time, time.time_ns, time.monotonic, time.perf_counter}
_NAMESPACES = frozenset({"mx", "mxnet", "nd", "ndarray", "sym", "symbol"})
_OUTSIDE_METHODS = ("now", "utcnow", "today")  # Of datetime
_OUTSIDE_CODE = {os.getenv.__code__, logging.Logger.handle.__code__}


def _is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def _where(code: CodeType, line: int | None) -> str:
    return f"{os.path.basename(code.co_filename)}, line {line}"


def users_line(error: BaseException | None = None) -> str:
    """The innermost line of the user's code in which an error arose or, without one, that is running now."""
    if error is None:
        frames = list(traceback.walk_stack(sys._getframe()))
    else:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return next((_where(frame.f_code, line) for frame, line in frames if _is_users(frame)), "")


class Flow:
    """The instructions that ran in each of the user's functions, other than while `paused()` was true."""

    def __init__(self, paused: Callable[[], bool]) -> None:
        self._paused = paused
        self.executed: dict[CodeType, dict[int, int | None]] = {}  # Each instruction's line, by its offset
        self.outside = ""  # The first call that reads a clock, a file or the like, or writes to one

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        tracer, profiler = sys.gettrace(), sys.getprofile()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has already asked.
        sys.settrace(self._enter)
        if profiler is None:  # One that is written in C could not be put back.
            sys.setprofile(self._call_of_builtin)
        try:
            yield
        finally:
            if profiler is None:
                sys.setprofile(None)
            sys.settrace(tracer)

    def _enter(self, frame: FrameType, *_: object) -> Any:
        if self._paused():
            return None
        if not _is_users(frame):
            if frame.f_code in _OUTSIDE_CODE:
                self.outside = self.outside or f"{frame.f_globals['__name__']} ({users_line()})"
            return None
        lines = self.executed.setdefault(frame.f_code, {})

        def note(frame: FrameType, event: str, _: object) -> Any:
            if event in ("line", "opcode"):
                lines[frame.f_lasti] = frame.f_lineno
            return note

        frame.f_trace = note
        frame.f_trace_opcodes = True
        return note

    def _call_of_builtin(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self.outside or not _is_users(frame) or self._paused():
            return
        on_file = isinstance(getattr(function, "__self__", None), io.IOBase)
        if on_file or function.__name__ in _OUTSIDE_METHODS or any(function is known for known in _OUTSIDE):
            self.outside = f"{function.__name__}() ({_where(frame.f_code, frame.f_lineno)})"

    def departure_from(self, other: Flow) -> str:
        """The first line at which a function that ran in both calls did something else, if there is one.

        It makes no difference that one has used `mx.nd` where the other has used `mx.sym`.
        """
        for code in [code for code in self.executed if code in other.executed]:
            own, others = self.executed[code], other.executed[code]
            if _steps(code, own.keys() - others.keys()) != _steps(code, others.keys() - own.keys()):
                return _where(code, (own | others)[min(own.keys() ^ others.keys())])
        return ""


def _steps(code: CodeType, offsets: Collection[int]) -> list[tuple[str, object]]:
    """The instructions at these offsets, other than jumps and those that pick one of MXNet's namespaces."""
    steps, picked = [], False
    for instruction in dis.get_instructions(code) if offsets else ():
        name, argument = instruction.opname, instruction.argval
        if instruction.offset in offsets and "JUMP" not in name and name not in ("NOP", "NOT_TAKEN", "EXTENDED_ARG"):
            stores_it = picked and name.startswith("STORE_")
            picked = name.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")) and argument in _NAMESPACES
            if not (picked or stores_it):
                steps.append((name, argument))
    return steps
