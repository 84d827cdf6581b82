"""`mx.gpu()` through PyTorch, underneath all of MXNet's own Python. `runtime.gpus.require` installs it."""

from __future__ import annotations

import inspect

from mxnet.ndarray import NDArray

from mxtrain.backends.torch.context import (
    autograd,
    binding,
    cached,
    files,
    imperative,
    kvstore,
    ndarrays,
    optimizers,
    patches,
)
from mxtrain.runtime.gpus import NoGpuError


def install() -> None:
    if not inspect.ismemberdescriptor(NDArray.handle):  # That extension, which the wheels lack, bypasses `_LIB`.
        raise NoGpuError(
            "A GPU can't be used through PyTorch with MXNet's Cython extension. Set MXNET_ENABLE_CYTHON=0."
        )
    patches.guard_unsupplied()
    for part in (ndarrays, files, imperative, autograd, cached, binding, kvstore, optimizers):
        part.install()
