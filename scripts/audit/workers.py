"""Running audits in a child process, which a kernel may kill or hang."""

from __future__ import annotations

import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from audit.calls import CallAudit
from audit.checks import Audit

Job = tuple[Callable[[], Audit | CallAudit], str]  # What makes an audit, and the runner


def _work(pipe: Connection, jobs: Sequence[Job], only: str, start: tuple[int, int]) -> None:
    """Announce each trial from `start` on, and then send its faults."""
    for index, (make_audit, runner) in list(enumerate(jobs))[start[0] :]:
        audit = make_audit()
        for number, trial in enumerate(audit.trials):
            if (index, number) >= start and re.search(only, str(trial)):
                pipe.send((index, number, audit.case.name, str(trial)))
                pipe.send(audit.faults(trial, runner))
    pipe.send(None)


def results(jobs: Sequence[Job], only: str = "", patience: float = 120) -> Iterator[tuple[str, str, list[str]]]:
    """Each trial's case, description and faults. A trial gets `patience` seconds."""
    start = (0, 0)
    while True:
        pipe, childs_end = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_work, args=(childs_end, jobs, only, start))
        child.start()
        childs_end.close()
        try:
            while announced := pipe.recv():
                index, number, name, trial = announced
                try:
                    faults = pipe.recv() if pipe.poll(patience) else None
                except EOFError:
                    faults = None
                yield name, trial, ["the process died or hung"] if faults is None else faults
                if faults is None or any("Error" in fault for fault in faults):  # An error can outlast its pass.
                    start = index, number + 1
                    break
            else:
                return
        finally:
            child.kill()
            child.join()
