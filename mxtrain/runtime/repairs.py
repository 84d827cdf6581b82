"""Make `import mxnet` work on today's Python and NumPy, without editing MXNet's files or NumPy's namespace.

A finder at the front of `sys.meta_path` wraps the loader of the few MXNet modules that need help. This module is
imported with mxtrain itself, so it stays light: the repairs proper are loaded when MXNet is.
"""

from __future__ import annotations

import _imp
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False  # importing `typing` would cost more than the rest of this module
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

__all__ = ["install"]

#: The modules that use a name which NumPy or Python has removed.
OUTDATED = frozenset(
    {
        "gluoncv.check",
        "mxnet.gluon.contrib.estimator.event_handler",
        "mxnet.ndarray.numpy._op",
        "mxnet.numpy.fallback",
        "mxnet.numpy.multiarray",
        "mxnet.numpy.utils",
        "mxnet.numpy_dispatch_protocol",
        "mxnet.numpy_op_fallback",
        "mxnet.symbol.numpy._symbol",
        "mxnet.test_utils",
    }
)
#: `mxtrain run --cpu` sets this variable.
CPU_ONLY = "MXTRAIN_CPU_ONLY"
_USING_SCIPY = {"mxnet.ndarray.sparse", "mxnet.ndarray.utils"}
_WRAPPED = OUTDATED | _USING_SCIPY | {"mxnet.base", "mxnet.context", "mxnet.io.io", "mxnet.recordio"}
_DEFAULTS = {
    "MXNET_SUBGRAPH_VERBOSE": "0",  # Otherwise every bind logs a line.
    "MXNET_MKLDNN_CACHE_NUM": "256",  # Otherwise each operator keeps a kernel for every shape that it has ever seen.
    # A parallel copy of a large batch gives Python's thread an OpenMP pool beside the engine's. With more threads than
    # CPUs, OpenMP then puts them to sleep after every operator.
    "MXNET_CPU_PARALLEL_SIZE": str(2**31 - 1),
}


def _set_defaults() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def _watch_for_gpus(context: ModuleType) -> None:
    from mxtrain.runtime import gpus

    gpus.watch(context.Context)


class _Loader(SourceFileLoader):
    """Runs a module, and repairs it on the way."""

    def exec_module(self, module: ModuleType) -> None:
        from mxtrain.runtime import builds, compat, process, threads

        if self.name in OUTDATED:
            compat.redirect_imports(module)
        if self.name == "mxnet.base":  # It loads libmxnet.
            _set_defaults()
            with threads.default_in_force(module), builds.loading():
                super().exec_module(module)
        else:
            super().exec_module(module)

        if self.name == "mxnet.base":
            compat.repair_attributes(module)
            process.guard(module)
        elif self.name == "gluoncv.check":
            compat.hide_pytorch_from_gluoncv(module)
        elif self.name in _USING_SCIPY:
            compat.repair_scipy_name(module)
        elif self.name == "mxnet.recordio":
            compat.repair_recordio(module)
        elif self.name == "mxnet.io.io":
            compat.record_iterator_options(module)
        elif self.name == "mxnet.context" and os.environ.get(CPU_ONLY) == "1":
            compat.put_gpus_on_the_cpu(module)
        elif self.name == "mxnet.context":
            _watch_for_gpus(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _WRAPPED else None
        if spec:
            spec.loader = _Loader(name, str(spec.origin))
        return spec


_FINDER = _Finder()


def install() -> None:
    """Arrange that a later `import mxnet` works. Cheap, and safe to call again.

    It imports neither MXNet nor NumPy, with one exception. A launcher starts the training script as scheduler and
    server too, and those do their whole job inside `import mxnet`: they must get there before the script goes on.
    """
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    if "mxnet" in sys.modules:  # It came first, on a NumPy that is old enough. What needs no import can still be done.
        from mxtrain.runtime import compat, process

        _set_defaults()  # MXNet reads them at first use.
        if "mxnet.base" in sys.modules:
            process.guard(sys.modules["mxnet.base"])
        if "mxnet.context" in sys.modules:
            _watch_for_gpus(sys.modules["mxnet.context"])
            sys.modules["mxnet.context"].Context("gpu")  # The program may have named one already.
        if "mxnet.io" in sys.modules:
            compat.record_iterator_options(sys.modules["mxnet.io"], sys.modules["mxnet.io.io"])
    # The import lock is held when the start-up hook called us, and then `import mxnet` is already under way.
    if os.environ.get("DMLC_ROLE") in ("scheduler", "server") and not _imp.lock_held():
        import mxnet  # noqa: F401
