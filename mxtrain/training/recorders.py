"""Callbacks that write files as a run goes."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

import mxnet as mx

from mxtrain.atomic import StrPath, as_path, atomic_write, writing
from mxtrain.errors import InputError, listed, whole
from mxtrain.storage.files import save_params
from mxtrain.training.callbacks import Event, updated

if TYPE_CHECKING:
    import torch


class _Numbered:
    """Names files STEM-000000123.SUFFIX. Where an earlier run's are in the way, this run's stem gets a number."""

    def __init__(self, folder: StrPath, every: int, stem: str, suffix: str) -> None:
        self.folder, self.every = as_path(folder), whole("every", every, 1)
        self._base, self._stem, self._suffix = stem, "", suffix

    def _path(self, updates: int) -> Path:
        def path() -> Path:
            return self.folder / f"{self._stem}-{updates:09d}{self._suffix}"

        if not self._stem or path().exists():
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
            stems = itertools.chain([self._base], (f"{self._base}{run}" for run in itertools.count(2)))
            self._stem = next(stem for stem in stems if not any(self.folder.glob(f"{stem}-*{self._suffix}")))
        return path()


class DumpWeights(_Numbered):
    """After every `every` updates, write the parameters that match `pattern` to `weights-000000123.npz`."""

    def __init__(self, folder: StrPath, every: int = 1, pattern: str = ".*") -> None:
        super().__init__(folder, every, "weights", ".npz")
        try:
            self.pattern = re.compile(pattern)
        except (re.error, TypeError) as error:
            raise InputError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None

    def __call__(self, event: Event) -> None:
        if event.kind == "start" or (updated(event, self.every) and event.session.cluster.rank == 0):
            params = event.session.params
            chosen = {name: array for name, array in params.items() if self.pattern.match(name)}
            if not chosen:
                raise InputError(
                    f"The pattern {self.pattern.pattern!r} matches no parameter. They are: {listed(params)}."
                )
            if event.kind == "step":
                save_params(chosen, self._path(event.updates))


class Profile(_Numbered):
    """Write the backend's profile of every `every`th update to `profile-000000123.json`, which Chromium opens.

    With `MXNET_EXEC_BULK_EXEC_TRAIN=0`, MXNet times each operator. In a job, only the first worker writes.
    """

    def __init__(self, folder: StrPath, every: int = 100) -> None:
        super().__init__(folder, every, "profile", ".json")
        self._trace: Path | None = None
        self._torch: torch.profiler.profile | None = None

    def __enter__(self) -> Profile:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop(keep=False)

    def __call__(self, event: Event) -> None:
        if event.session.pending or event.session.cluster.rank:
            return
        self._stop(keep=event.kind == "step")
        if event.kind in ("start", "step") and (event.updates + 1) % self.every == 0:
            self._trace = self._path(event.updates + 1)
            if event.session.backend == "torch":
                from torch.profiler import profile

                self._torch = profile()
                self._torch.start()
                return
            mx.nd.waitall()
            mx.profiler.set_config(
                filename=str(self._trace),
                profile_symbolic=True,
                profile_imperative=True,
                profile_memory=False,
                profile_api=False,
                continuous_dump=False,
            )
            mx.profiler.set_state("run")

    def _stop(self, keep: bool) -> None:
        trace, self._trace = self._trace, None
        profiler, self._torch = self._torch, None
        if profiler is not None:
            profiler.stop()
            if keep:
                profiler.export_chrome_trace(str(trace))
        elif trace is not None:
            mx.nd.waitall()
            mx.profiler.set_state("stop")
            mx.profiler.dump()
            # Every dump but a process's first begins its list with a comma, which JSON does not allow.
            text = re.sub(rb"\[\s*,", b"[", trace.read_bytes(), count=1)
            trace.unlink()
            if keep:  # Otherwise the epoch ended before the step came.
                with atomic_write(trace) as file:
                    file.write(text)
