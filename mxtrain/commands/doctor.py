"""`mxtrain doctor`: what is installed, what works, and the command that mends what doesn't.

MXNet is only ever loaded in child processes, since a broken installation may abort the process that tries it.
"""

from __future__ import annotations

import importlib.metadata
import json
import platform
import sys
from typing import Any

from mxtrain.errors import MXTrainError
from mxtrain.runtime import builds, cuda, threads

__all__ = ["doctor"]


def doctor(context: str | None = None) -> int:
    """Print the report. Returns 1 if MXNet or `context` doesn't work, or if a CUDA build can use no GPU."""
    _row("Python", f"{platform.python_version()} ({sys.executable}) on {platform.system()} {platform.machine()}")
    _row("NumPy", next((found.version for found in importlib.metadata.distributions(name="numpy")), "not installed"))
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
        healthy = _try(context)
    else:
        healthy = _try("cpu")
        gpus = [_try_gpu(index, facts["cuda"], found) for index in range(max(1, len(found.cards)))]
        healthy = healthy and (any(gpus) or not facts["cuda"])
    return 0 if healthy and not overlap else 1


def _row(label: str, text: str) -> None:
    print(f"{label:<8} {text}", flush=True)


def _try(context: str) -> bool:
    works, outcome = _in_child("_one_step", context)
    _row(context, f"ok: {outcome}" if works else f"PROBLEM: {outcome}")
    return works


def _try_gpu(index: int, cuda_build: bool, found: cuda.Driver) -> bool:
    reasons = cuda.obstacles(index, cuda_build, found)
    for number, reason in enumerate(reasons):
        _row("" if number else f"gpu:{index}", f"{'PROBLEM' if cuda_build else 'not usable'}: {reason}")
    return not reasons and _try(f"gpu:{index}")


def _in_child(function: str, *args: str) -> tuple[bool, Any]:
    """Call a function of this module in a child process. Returns (True, its result) or (False, the cause)."""
    works, output = cuda.run_child(f"from {__name__} import _answer, {function}; _answer({function})", *args)
    return (True, json.loads(output.rpartition("\n")[2])) if works else (False, output)


def _answer(function: Any) -> None:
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


def _one_step(context: str) -> str:
    """Train a convolution and a dense layer, which between them use MXNet's kernels and its libraries'."""
    import mxnet as mx
    import numpy as np

    import mxtrain as mt

    features = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=8)
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.tanh(features), num_hidden=2), name="softmax")
    batch = (np.random.default_rng(0).random((4, 1, 6, 6), np.float32), np.array([0, 1, 1, 1], np.float32))
    session = mt.Session(net, {"data": batch[0].shape}, optimizer=mt.SGD(0.01), context=context)
    before = session.step(batch).loss or 0.0
    after = float(-np.log(session.predict(batch[:1])[0][np.arange(4), batch[1].astype(int)]).mean())
    outcome = f"one training step on {session.context} took the loss from {before:.4f} to {after:.4f}"
    if not after < before:
        raise MXTrainError(f"{outcome}, but it should have fallen.")
    return outcome
