"""`mxtrain doctor`: what is installed, what works, and the command that mends what doesn't.

MXNet is only ever loaded in child processes, since a broken installation may abort the process that tries it.
"""

from __future__ import annotations

import importlib.metadata
import json
import platform
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mxtrain.errors import MXTrainError
from mxtrain.runtime import builds, cuda, threads

if TYPE_CHECKING:
    from mxtrain.session.choice import Backend

__all__ = ["doctor"]


def doctor(context: str | None = None, backend: str = "auto") -> int:
    """Print the report. Returns 1 if MXNet or `context` doesn't work, or if a CUDA build can use no GPU."""
    _row("Python", f"{platform.python_version()} ({sys.executable}) on {platform.system()} {platform.machine()}")
    _row("NumPy", _version("numpy") or "not installed")
    _row("PyTorch", _version("torch") or f"not installed. For the torch backend, run {builds.INSTALL_TORCH}.")
    hooked = any(type(finder).__name__ == "MXTrainHook" for finder in sys.meta_path)
    _row("Hook", "on" if hooked else "off, so import mxtrain before mxnet")
    _row("Wheels", ", ".join(f"{name} {version}" for name, version in builds.installed_wheels().items()) or "none")
    if overlap := builds.overlap():
        _row("", f"PROBLEM: {overlap}")

    loads, facts = _in_child("_facts")
    if loads:
        for label in ("MXNet", "Repairs", "Threads"):
            _row(label, facts[label])
    else:
        _row("MXNet", f"PROBLEM: {facts}")
    found = cuda.driver()
    for index, card in enumerate(found.cards):
        _row(f"GPU {index}", str(card))

    if not loads:
        healthy = False
    elif context is not None:
        healthy = _try(context, backend)
    else:
        healthy = _try("cpu", backend)
        gpus = [_try_gpu(index, backend, facts["cuda"], found) for index in range(max(1, len(found.cards)))]
        healthy = healthy and (any(gpus) or not facts["cuda"])
    return 0 if healthy and not overlap else 1


def _row(label: str, text: str) -> None:
    print(f"{label:<8} {text}", flush=True)


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _try(context: str, backend: str, failure: str = "PROBLEM") -> bool:
    works, outcome = _in_child("_one_step", context, backend)
    _row(context, f"{'ok' if works else failure}: {outcome}")
    return works


def _try_gpu(index: int, backend: str, cuda_build: bool, found: cuda.Driver) -> bool:
    failure = "PROBLEM" if cuda_build else "not usable"
    if found.problem:
        _row(f"gpu:{index}", f"{failure}: {found.problem}")
        return False
    return _try(f"gpu:{index}", backend, failure)


def _in_child(function: str, *args: str) -> tuple[bool, Any]:
    """Call a function of this module in a child process. Returns (True, its result) or (False, the cause)."""
    works, output = cuda.run_child(f"from {__name__} import _answer, {function}; _answer({function})", *args)
    return (True, json.loads(output.rpartition("\n")[2])) if works else (False, output)


def _answer(function: Callable[..., object]) -> None:
    try:
        builds.require_installed()
        print(json.dumps(function(*sys.argv[1:])))
    except MXTrainError as error:
        sys.exit(" ".join(str(error).split()))


def _facts() -> dict[str, Any]:
    import mxnet
    from mxnet.runtime import Features

    from mxtrain.runtime import compat

    enabled = [name for name in ("CUDA", "CUDNN", "NCCL", "MKLDNN", "DIST_KVSTORE") if Features().is_enabled(name)]
    return {
        "cuda": "CUDA" in enabled,
        "MXNet": f"{mxnet.__version__}, {'CUDA' if 'CUDA' in enabled else 'CPU-only'} build "
        f"({', '.join(enabled)}) in {mxnet.__path__[0]}",
        "Repairs": "; ".join(compat.in_force()) or "none",
        "Threads": f"{threads.user_setting() or threads.default_threads()} "
        f"(physical cores that this process may use: {threads.usable_cores()})",
    }


def _one_step(context: str, backend: Backend) -> str:
    """Train a convolution and a dense layer, which between them use MXNet's kernels and its libraries'."""
    import mxnet as mx
    import numpy as np

    import mxtrain as mt

    features = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=8)
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.tanh(features), num_hidden=2), name="softmax")
    batch = (np.random.default_rng(0).random((4, 1, 6, 6), np.float32), np.array([0, 1, 1, 1], np.float32))
    session = mt.Session(net, {"data": batch[0].shape}, optimizer=mt.SGD(0.01), context=context, backend=backend)
    before = session.step(batch).loss or 0.0
    after = float(-np.log(session.predict(batch[:1])[0][np.arange(4), batch[1].astype(int)]).mean())
    place = f"{session.contexts[0]}, by {'PyTorch' if session.backend == 'torch' else 'MXNet'},"
    outcome = f"one training step on {place} took the loss from {before:.4f} to {after:.4f}"
    if not after < before:
        raise MXTrainError(f"{outcome}, but it should have fallen.")
    return outcome
