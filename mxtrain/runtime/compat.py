"""Stand-ins for what MXNet 1.9 expects of NumPy and Python, and no longer finds there."""

from __future__ import annotations

import builtins
import functools
import importlib
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace

import numpy as np

from mxtrain.runtime import process

_Names = Mapping[str, object] | None
_ALIASES: dict[str, object] = {
    **{"bool": bool, "int": int, "float": float, "complex": complex, "object": object, "str": str},
    **{"long": int, "unicode": str, "float_": np.float64, "complex_": np.complex128},
    **{"string_": np.bytes_, "unicode_": np.str_, "PZERO": 0.0, "NZERO": -0.0, "NAN": math.nan, "NaN": math.nan},
    **{"Inf": math.inf, "Infinity": math.inf, "infty": math.inf, "PINF": math.inf, "NINF": -math.inf},
}
# Each is a function object of its own, since MXNet keys a dispatch table on them.
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "alltrue": lambda *args, **kwargs: np.all(*args, **kwargs),
    "sometrue": lambda *args, **kwargs: np.any(*args, **kwargs),
    "round_": lambda *args, **kwargs: np.round(*args, **kwargs),
    "product": lambda *args, **kwargs: np.prod(*args, **kwargs),
    "cumproduct": lambda *args, **kwargs: np.cumprod(*args, **kwargs),
    "row_stack": lambda *args, **kwargs: np.vstack(*args, **kwargs),
    "trapz": lambda *args, **kwargs: vars(np)["trapezoid"](*args, **kwargs),
    "in1d": lambda *args, **kwargs: np.isin(*args, **kwargs).reshape(-1),
    "msort": lambda a: np.sort(a, axis=0),
    "asscalar": lambda a: a.item(),
}
_FINANCIAL = ("mirr", "npv", "pmt", "ppmt", "pv", "rate")
ORIGIN = "_mxtrain_origin"  # The attribute that holds a C++ iterator's name and options
_PATH_OPTION = re.compile(r"path_\w+|\w+_csv|\w+_libsvm|image|label|mean_img")
_SCALAR = re.compile(r"np\.(?:(?:u?int|float)\d+\(([^()]*)\)|(True|False)_)")


def in_force() -> list[str]:
    """Describe the repairs that this process has applied to MXNet."""
    redirected = getattr(sys.modules.get("mxnet.numpy.utils"), "__builtins__", {}).get("__import__") is _import
    needed = {
        "removed NumPy names": True,
        "distutils.version": sys.version_info >= (3, 12),
        "NumPy scalars in operator attributes": _version(np.__version__) >= (2,),
        "ndarray.tostring in recordio": "tostring" not in vars(np.ndarray),
    }
    return [repair for repair, applies in needed.items() if applies and redirected]


def removed_names() -> dict[str, object]:
    """Stand-ins for the aliases and functions that the installed NumPy has removed."""
    return {name: value for name, value in (_ALIASES | _FUNCTIONS).items() if name not in vars(np)}


def _overlay(module: ModuleType, **names: object) -> ModuleType:
    """A view of `module` with some names added or replaced."""
    view = ModuleType(module.__name__)
    vars(view).update(vars(module), __getattr__=functools.partial(getattr, module), **names)
    return view


def _financial(name: str) -> Callable[..., object]:
    def moved(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"NumPy has moved {name} to the package numpy-financial.")

    return moved


@functools.cache
def _old_numpy() -> ModuleType:
    names = removed_names() | {name: _financial(name) for name in _FINANCIAL}
    # NumPy 2 has `bool` again, but as its own scalar type, where MXNet means Python's.
    return _overlay(np, **names | {"bool": bool, "compat": SimpleNamespace(basestring=str)})


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def _import(
    name: str, globals: _Names = None, locals: _Names = None, fromlist: Sequence[str] = (), level: int = 0
) -> object:
    if (name, level) == ("numpy", 0):
        return _old_numpy()
    if (name, level) == ("distutils.version", 0):  # MXNet only compares NumPy's version with it
        return SimpleNamespace(LooseVersion=_version, StrictVersion=_version)
    return builtins.__import__(name, globals, locals, fromlist, level)


def redirect_imports(module: ModuleType) -> None:
    """Give a module that is about to run, and no other, NumPy with its old names and a `distutils.version`."""
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}


def plain(text: str) -> str:
    """Turn "(np.int64(2), 3)" into "(2, 3)"."""
    return _SCALAR.sub(r"\1\2", text) if "np." in text and text.startswith(("(", "[")) else text


def repair_attributes(base: ModuleType) -> None:
    """Keep NumPy 2's way of printing scalars out of the operator attributes, which reach C++ as `str(value)`."""
    if _version(np.__version__) < (2,):
        return
    one, many = base.c_str, base.c_str_array
    vars(base).update(c_str=lambda text: one(plain(text)), c_str_array=lambda texts: many(list(map(plain, texts))))


def repair_scipy_name(module: ModuleType) -> None:
    """Every `mx.nd.array` looks up `scipy.sparse.csr.csr_matrix`. SciPy warns of that path, and 2.0 removes it."""
    if sparse := module.spsp:
        vars(module)["spsp"] = _overlay(sparse, csr=sparse)


def repair_recordio(recordio: ModuleType) -> None:
    """Hand `pack` and `pack_img` arrays that still have `tostring`."""
    if hasattr(np.ndarray, "tostring"):
        return
    old_array: type[np.ndarray] = type("ndarray", (np.ndarray,), {"tostring": np.ndarray.tobytes})
    vars(recordio)["np"] = _overlay(np, asarray=lambda *args, **kwargs: np.asarray(*args, **kwargs).view(old_array))
    if (cv2 := recordio.cv2) is not None:

        def imencode(*args: object) -> tuple[bool, np.ndarray]:
            done, encoded = cv2.imencode(*args)
            return done, encoded.view(old_array) if done else encoded

        vars(recordio)["cv2"] = _overlay(cv2, imencode=imencode)


def record_iterator_options(*modules: ModuleType) -> None:
    """Make each C++ iterator keep its name and options, which MXNet discards, so that it can be opened again."""

    def recording(create: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(create)
        def creator(*args: object, **options: object) -> object:
            before = process.native_threads()
            iterator = create(*args, **options)
            process.note_iterator(vars(iterator)["handle"], process.native_threads() - before)
            for key, value in options.items():
                if _PATH_OPTION.fullmatch(key) and os.path.exists(str(value)):
                    options[key] = os.path.abspath(str(value))  # The working directory may change.
            vars(iterator)[ORIGIN] = create.__name__, options
            return iterator

        return creator

    for module in modules:
        for name, value in list(vars(module).items()):
            if getattr(value, "__qualname__", None) == "_make_io_iterator.<locals>.creator":
                setattr(module, name, recording(value))


def hide_pytorch_from_gluoncv(check: ModuleType) -> None:
    """GluonCV refuses to import beside PyTorch 2. It gets the error that it takes for an absent PyTorch instead."""
    require = getattr(check, "_require_pytorch_version", None)

    def require_old_pytorch(*versions: str) -> None:
        from importlib import metadata

        if not require or _version(metadata.version("torch")) >= (2,):  # An absent package is an ImportError too.
            raise ImportError("GluonCV's PyTorch models need PyTorch 1.")
        require(*versions)

    vars(check)["_require_pytorch_version"] = require_old_pytorch


def put_gpus_on_the_cpu(context: ModuleType) -> None:
    """Make each gpu(i) a cpu(i), however it is spelt. MXNet then reports one GPU, with the host's memory."""
    for kind in ("gpu", "cpu_pinned"):
        context.Context.devstr2type[kind] = context.Context.devstr2type["cpu"]

    def gpu_memory_info(device_id: int = 0) -> tuple[int, int]:
        page = os.sysconf("SC_PAGE_SIZE")
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page

    vars(context).update(num_gpus=lambda: 1, gpu_memory_info=gpu_memory_info)
    vars(importlib.import_module("mxnet.util")).update(get_gpu_count=lambda: 1, get_gpu_memory=gpu_memory_info)
