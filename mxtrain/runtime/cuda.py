"""The NVIDIA cards of this machine, and whether the installed MXNet can run on them."""

from __future__ import annotations

import ctypes
import functools
import re
import subprocess
import sys
from typing import NamedTuple

from mxtrain.runtime import builds

__all__ = ["Card", "Driver", "driver", "lacks_fusion", "obstacles", "run_child"]

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_STUB, _NO_DEVICE = 34, 100  # CUresult
_TRIAL_SECONDS = 180
_CUDA_WHEEL = re.compile(r"mxnet-cu(\d\d|10\d|11[0-7])(mkl)?")  # The published ones end at CUDA 11.7.


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name}, compute capability {self.capability[0]}.{self.capability[1]}"


class Driver(NamedTuple):
    """The cards that the driver offers this process or, if there are none, the reason."""

    cards: tuple[Card, ...] = ()
    problem: str | None = None


@functools.cache
def driver(library: str = "libcuda.so.1") -> Driver:
    """Ask the driver itself, so that the answer doesn't depend on MXNet's build."""
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return Driver(problem=builds.NO_DRIVER)
    count = ctypes.c_int()
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if status == _STUB:
        return Driver(problem=f"apart from a stub on the library path, {builds.NO_DRIVER}")
    if status not in (0, _NO_DEVICE):
        return Driver(problem=f"the NVIDIA driver doesn't start (CUDA error {status}). Check it with `nvidia-smi`.")
    if not count.value:
        return Driver(problem="the NVIDIA driver sees no card. Check `nvidia-smi`, and `unset CUDA_VISIBLE_DEVICES`.")
    cards = []
    for index in range(count.value):
        device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        cards.append(Card(name.value.decode(errors="replace"), (major.value, minor.value)))
    return Driver(tuple(cards))


def _is_published(cuda_build: bool) -> bool:
    """Whether MXNet is a published wheel. A build from source, which pip calls "mxnet", may have any kernels."""
    return any(not cuda_build or _CUDA_WHEEL.fullmatch(name) for name in builds.installed_wheels())


def lacks_fusion(card: Card) -> bool:
    """Whether MXNet's fused operators fail on the card. The wheels compile them with NVRTC 11.7, which predates Ada."""
    return card.capability >= (8, 9) and _is_published(cuda_build=True)


def obstacles(index: int, cuda_build: bool, found: Driver) -> list[str]:
    """Every known reason why GPU `index` can't be used, each with its remedy."""
    reasons = []
    if found.problem:
        reasons.append(found.problem)
    elif index >= len(found.cards):
        names = ", ".join(f"gpu:{number}" for number in range(len(found.cards)))
        reasons.append(f"the index {index} is out of range. Use one of {names}; `nvidia-smi -L` lists the cards.")
    elif _is_published(cuda_build) and not 5 <= (card := found.cards[index]).capability[0] <= 8:
        # No other wheel would help, so this is the whole answer.
        return [
            f"the card ({card}) is too {'new' if card.capability[0] > 8 else 'old'} for MXNet's CUDA 11 wheels, whose "
            'kernels run on 5.0 to 8.9. PyTorch can compute on it instead: `pip install "mxtrain[torch]"`. '
            "For MXNet itself, use the context 'cpu', or uninstall the wheel, build MXNet from source for "
            "this card and run `MXTRAIN_MXNET=none pip install .` in mxtrain's source folder."
        ]
    if not cuda_build:
        cpu_only = f"this MXNet is a CPU-only build. For the CUDA one, run {builds.reinstall('cu117')}."
        reasons.append(builds.overlap() or cpu_only)
    return reasons


def run_child(code: str, *args: str) -> tuple[bool, str]:
    """Run `code` in a child process, since a bad build or card can abort the one that tries it.

    Returns whether it succeeded, and its output or else the cause of its failure.
    """
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; import mxtrain\n{code}", *args]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"no answer within {_TRIAL_SECONDS} s"
    if done.returncode == 0:
        return True, done.stdout.strip()
    last = done.stderr.strip().rpartition("\n")[2]
    return False, last if done.returncode > 0 else f"killed by signal {-done.returncode}. {last}".strip()
