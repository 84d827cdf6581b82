"""Time and memory of saving 100 MB of parameters, as ratios to writing and syncing the same bytes.

    python benchmarks/saving.py [--folder DIR] [--repeats N]

Times are medians of interleaved repeats. Extra memory is the growth of a fresh process's peak, in copies of the
parameters (Linux only). The exit status is 1 if a save takes over twice as long, or over one copy.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mxnet as mx
import numpy as np

import mxtrain as mt
from mxtrain.storage.store import Store

VALUES = 25_000_000
MAX_TIME, MAX_COPIES = 2.0, 1.05  # One copy, and 5 MB for buffers.


def make_params(arrays: int) -> dict[str, mx.nd.NDArray]:
    random = np.random.default_rng(0)
    return {f"w{i}": mx.nd.array(random.random(VALUES // arrays, dtype=np.float32)) for i in range(arrays)}


def save(way: str, params: dict[str, mx.nd.NDArray], folder: Path) -> None:
    if way == "checkpoint":
        Store(folder, "model").write(1, params, {}, {})
    else:
        mt.save_params(params, folder / f"model{way}")


def write_plainly(data: bytes, folder: Path) -> None:
    with open(folder / "plain", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def seconds(write: Callable[[Path], None], parent: Path) -> float:
    folder = Path(tempfile.mkdtemp(dir=parent))
    start = time.perf_counter()
    write(folder)
    elapsed = time.perf_counter() - start
    shutil.rmtree(folder)
    return elapsed


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def extra_copies(way: str, arrays: int, parent: Path) -> float:
    params = make_params(arrays)
    seconds(partial(save, way, {"w": mx.nd.ones(1)}), parent)  # Imports are not the save's memory.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    seconds(partial(save, way, params), parent)
    return (memory("VmHWM") - before) / (4 * VALUES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    ways, missed = ["checkpoint", ".params", ".npz", ".h5", ".safetensors"], False
    print(f"{'arrays':>6}  {'saved as':<12}  {'ms':>5}  {'range':>9}  {'time ratio':>10}  {'extra copies':>12}")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        for arrays in (50, 1):
            params = make_params(arrays)
            writers = {"plain": partial(write_plainly, b"".join(a.asnumpy().tobytes() for a in params.values()))}
            writers |= {way: partial(save, way, params) for way in ways}
            rounds = [[seconds(write, Path(name)) for write in writers.values()] for _ in range(options.repeats + 1)]
            times = dict(zip(writers, zip(*rounds[1:])))  # The first round warms up.
            for way, taken in times.items():
                ratio, copies = statistics.median(taken) / statistics.median(times["plain"]), 0.0
                if way != "plain":
                    with multiprocessing.get_context("spawn").Pool(1) as pool:
                        copies = pool.apply(extra_copies, (way, arrays, Path(name)))
                missed |= ratio > MAX_TIME or copies > MAX_COPIES
                median, spread = 1000 * statistics.median(taken), f"{1000 * min(taken):.0f}-{1000 * max(taken):.0f}"
                print(f"{arrays:>6}  {way:<12}  {median:>5.0f}  {spread:>9}  {ratio:>10.2f}  {copies:>12.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
