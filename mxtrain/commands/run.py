"""`mxtrain run`: an unchanged MXNet script on today's Python and NumPy, with MXNet's faulty kernels corrected."""

from __future__ import annotations

import builtins
import collections
import collections.abc
import contextlib
import io
import multiprocessing.spawn
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from mxtrain.errors import InputError
from mxtrain.runtime import repairs

__all__ = ["read_script", "run"]


def read_script(script: str) -> bytes:
    """The script's source, or an InputError."""
    try:
        return Path(script).read_bytes()
    except OSError as error:
        raise InputError(f"The script {script} can't be read: {error.strerror}.") from None


def run(script: str, args: Sequence[str] = (), *, module: bool = False, cpu: bool = False, stock: bool = False) -> int:
    """Run a script or a module as this process's main program, as `python` would, and return its exit code.

    With `cpu`, each `mx.gpu(i)` is `mx.cpu(i)`. With `stock`, MXNet's faulty kernels are left uncorrected.
    """
    source = b"" if module else read_script(script)
    if cpu:  # In the environment, so that it holds for the processes that the script starts.
        os.environ.update({repairs.CPU_ONLY: "1", "CUDA_VISIBLE_DEVICES": ""})
        print("mxtrain run: running on the CPU; each mx.gpu(i) in the script is mx.cpu(i).", file=sys.stderr)
    _prepare(stock)
    # runpy's public functions take `__main__` away while the script's threads and exit handlers may still need it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = ["-m" if module else script, *args]
    folder = Path.cwd() if module else Path(script).resolve().parent
    sys.path[: 0 if getattr(sys.flags, "safe_path", sys.flags.isolated) else 1] = [str(folder)]
    worker = os.environ.get("DMLC_ROLE") == "worker"
    if worker and isinstance(sys.stdout, io.TextIOWrapper):  # whole lines, and none lost if the worker is killed
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    try:
        if module:
            runpy._run_module_as_main(script)  # type: ignore[attr-defined]  # What `python -m` itself calls
        else:
            main.__file__ = os.path.abspath(script)
            exec(compile(source, main.__file__, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        code = _report(error)
        if code and worker:
            # Freeing a distributed KVStore waits for the other workers, which wait for this one. So leave while the
            # traceback still holds the store.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(code)
        return code
    return 0


def _prepare(stock: bool) -> None:
    """Set this process up for the script, and each one that `multiprocessing` starts from it without a fork."""
    _restore_old_names()
    if not stock:
        _correct_kernels()

    class Preparation:
        def __reduce__(self) -> tuple[object, tuple[bool]]:  # A child unpickles this ahead of importing the script.
            return _prepare, (stock,)

    for_child = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: for_child(name) | {"mxtrain": Preparation()}


def _restore_old_names() -> None:
    """MXNet is left for the script to import, since many set its environment variables first."""
    import numpy

    from mxtrain.runtime import compat

    vars(numpy).update(compat.removed_names())
    for name in collections.abc.__all__:  # collections.Iterable and its kin went in Python 3.10
        if name in vars(collections.abc):
            vars(collections).setdefault(name, vars(collections.abc)[name])


def _correct_kernels() -> None:
    """Patch MXNet as soon as it is imported."""
    if "mxnet" in sys.modules:
        _patch_mxnet()
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "mxnet" else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch_mxnet()


def _patch_mxnet() -> None:
    from mxtrain.backends.autograd import patches

    def hooks() -> Any:  # Not imported sooner, since one of its own modules may be what is importing MXNet.
        from mxtrain.backends.autograd.corrector import Corrector

        return Corrector().hooks

    patches.install_permanently(hooks)


def _report(error: BaseException) -> int:
    """Say what Python would say about the end of the script, and return the exit code."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__.tb_next if error.__traceback__ else None  # without our own
    if sys.excepthook is sys.__excepthook__:  # in one write, so that several workers' tracebacks don't mingle
        sys.stderr.write("".join(traceback.format_exception(type(error), error, frames)))
    else:
        sys.excepthook(type(error), error, frames)
    return 130 if isinstance(error, KeyboardInterrupt) else 1
