"""Holding back SIGTERM and Ctrl-C until a run has saved."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Any


class HeldSignals:
    """Notes the first signal in `received`, and delivers it on exit. A second Ctrl-C is delivered at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> HeldSignals:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = number
        elif number == signal.SIGINT:  # Supervisors repeat SIGTERM; only a person repeats Ctrl-C.
            self.received = number
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())
        received, self.received = self.received, None
        if received is not None:
            signal.raise_signal(received)
