"""Which MXNet is installed, the shared libraries that it needs, and what to do when it can't load."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from mxtrain.errors import ContextError

INSTALL_TORCH = '`pip install "mxtrain[torch]"`'
NO_DRIVER = (
    "there is no NVIDIA driver (libcuda.so.1). Install one, for example with `sudo apt-get install nvidia-driver` on "
    "Debian or `sudo ubuntu-drivers install` on Ubuntu; start a container with `--gpus all`."
)
_SYSTEM_PACKAGES = {"libgomp.so.1": ("libgomp1", "libgomp"), "libquadmath.so.0": ("libquadmath0", "libquadmath")}
# What the CUDA 11 wheels link to, each after the libraries that it needs itself.
_NVIDIA_LIBRARIES = (
    "cuda_runtime/lib/libcudart.so.11.0",
    "cuda_nvrtc/lib/libnvrtc-builtins.so.11.*",
    "cuda_nvrtc/lib/libnvrtc.so.11.2",
    "nvtx/lib/libnvToolsExt.so.1",
    "cublas/lib/libcublasLt.so.11",
    "cublas/lib/libcublas.so.11",
    "cufft/lib/libcufft.so.10",
    "curand/lib/libcurand.so.10",
    "cusparse/lib/libcusparse.so.11",
    "cusolver/lib/libcusolver.so.11",
    "cudnn/lib/libcudnn.so.8",
    "nccl/lib/libnccl.so.2",
)
_WHEEL = re.compile(r"(mxnet(?:_(?:cu\d+(?:mkl)?|mkl|native))?)-([^-]+)\.dist-info")


class LoadError(ContextError, ImportError):
    """MXNet is absent, or its shared library can't be loaded."""


def installed_wheels() -> dict[str, str]:
    """The MXNet wheels, with their versions, in the first folder on the path that has any."""
    for folder in sys.path:
        matches = (_WHEEL.fullmatch(path.name) for path in sorted(Path(folder).glob("mxnet*.dist-info")))
        if wheels := {match[1].replace("_", "-"): match[2] for match in matches if match}:
            return wheels
    return {}


def reinstall(variant: str) -> str:
    """The command that replaces whatever MXNet is installed with the "cpu" or the "cu117" one."""
    wheels = " ".join(installed_wheels())
    steps = [f"pip uninstall -y {wheels}"] if wheels else []
    steps.append("pip install ." if variant == "cpu" else f"MXTRAIN_MXNET={variant} pip install .")
    if sys.version_info >= (3, 13):  # pip would compile NumPy 1 for MXNet's sake
        steps.append(f"pip install --no-deps {'mxnet' if variant == 'cpu' else 'mxnet-' + variant}==1.9.1")
    return f"`{' && '.join(steps)}` in mxtrain's source folder"


def require_installed() -> None:
    """Raise a LoadError if there is no MXNet at all, as on Python 3.13 before the second step of the installation."""
    if "mxnet" not in sys.modules and importlib.util.find_spec("mxnet") is None:
        command = f"pip install {'--no-deps ' if sys.version_info >= (3, 13) else ''}mxnet==1.9.1"
        raise LoadError(f"MXNet is not installed. Run `{command}`.")


def overlap() -> str | None:
    """Say what is wrong if several MXNet wheels are installed."""
    wheels = installed_wheels()
    if len(wheels) < 2:
        return None
    variant = "cu117" if any("-cu" in name for name in wheels) else "cpu"
    return f"the wheels {' and '.join(wheels)} have overwritten each other's files. Run {reinstall(variant)}."


def _explain(error: OSError) -> str:
    missing = re.match(r"(\S+): cannot open shared object file", str(error))
    library = missing[1] if missing else ""
    if library in _SYSTEM_PACKAGES:
        debian, fedora = _SYSTEM_PACKAGES[library]
        return (
            f"the system library {library} is missing. Run `sudo apt-get install {debian}` on Debian or Ubuntu, "
            f"or `sudo dnf install {fedora}` on Fedora."
        )
    if library == "libcuda.so.1":
        return f"this is a CUDA build, and {NO_DRIVER} To use the CPU build instead, run {reinstall('cpu')}."
    if library.startswith(("libcu", "libnv", "libnccl")):
        return f"the CUDA library {library} is missing. Run {reinstall('cu117')}."
    return overlap() or f"{error}. To install it afresh, run {reinstall('cpu')}."


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Surround the loading of libmxnet: first load the libraries of NVIDIA's wheels, and explain a failure."""
    try:
        if any(name.startswith("mxnet-cu11") for name in installed_wheels()):
            for pattern in _NVIDIA_LIBRARIES:
                found = (path for folder in sys.path for path in Path(folder, "nvidia").glob(pattern))
                if path := next(found, None):
                    ctypes.CDLL(str(path))  # the system's loader then knows it by name
        yield
    except OSError as error:
        raise LoadError(f"MXNet can't be loaded: {_explain(error)}") from error
