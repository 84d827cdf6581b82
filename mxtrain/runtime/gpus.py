"""Whether `mx.gpu()` is MXNet's own or PyTorch's, and the hooks that load PyTorch's at its first use.

Importing MXNet installs `watch`. Naming a GPU adds hooks to the calls that put something on one. The first such call
imports `mxtrain.backends.torch.context`, or raises an error that says why the card can't be used.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from mxnet.base import _LIB, MXNetError, check_call

from mxtrain.errors import ContextError, InputError
from mxtrain.runtime import builds, cuda, records
from mxtrain.runtime.builds import INSTALL_TORCH

logger = logging.getLogger(__name__)

EMULATE = "MXTRAIN_EMULATE_GPUS"
GPU = 2  # MXNet's code for the kind of device
_REINSTALL_TORCH = "`pip install --force-reinstall --upgrade torch`"

arrays: dict[int, Any] = {}  # The context's Array for each NDArray on a card, by handle
graphs: dict[int, ctypes.c_void_p] = {}  # Each CachedOp's Symbol, by their handles. MXNet can't be asked for it.
operator_hooks: dict[int, tuple[Any, bool]] = {}  # By CachedOp: its monitor callback, and whether that wants inputs
compressing: set[int] = set()  # The KVStores that compress gradients
seeds: dict[int | None, int] = {}  # From `mx.random.seed`, by card. None stands for the cards that have no entry.
reseeded: set[int] = set()  # The cards whose generators have taken their seed
update_together: Any = None  # The context sets it to `backends.torch.updates.update`.
_usable: set[int] = set()
_loading = threading.RLock()


class NoGpuError(ContextError, MXNetError):
    """A GPU can't be used. Scripts that probe for one catch MXNetError."""


class OperatorError(InputError, MXNetError):
    """A call that MXNet's own kernels would refuse too has failed on PyTorch."""


def wrap(holder: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Turn calls of a function or a method into `wrapper(original, *args, **kwargs)`, for good."""
    original = getattr(holder, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(holder, name, wrapped if holder is _LIB else functools.wraps(original)(wrapped))


def find(array: Any) -> Any:
    """An NDArray's Array in the context, or None for an array of MXNet's own."""
    return arrays.get(array.handle.value)


def value(argument: Any) -> Any:
    """An argument of the C API, which MXNet passes as a ctypes object or as it is."""
    return getattr(argument, "value", argument)


@functools.cache
def is_cuda_build() -> bool:
    """Whether the loaded MXNet was built with CUDA."""
    from mxnet.runtime import Features

    return bool(Features().is_enabled("CUDA"))


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def emulated() -> int:
    """How many cards PyTorch emulates on the CPU."""
    text = os.environ.get(EMULATE) or "0"
    if not text.isdecimal() or int(text) > 64:
        raise NoGpuError(f"{EMULATE} must be a number of GPUs from 0 to 64, but it is {text!r}.")
    return int(text)


@functools.cache
def on_torch() -> bool:
    """Whether arrays on a GPU are PyTorch's tensors. They are MXNet's own only where its build has kernels for them."""
    if emulated() or not is_cuda_build():
        return True
    found = cuda.driver()
    return bool(found.cards) and has_torch() and any(cuda.obstacles(i, True, found) for i in range(len(found.cards)))


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


def _torch_problem() -> str | None:
    """Why PyTorch can use no card at all. It is imported only if there is one, or if it is emulating them."""
    no_card = None if emulated() else cuda.driver().problem
    if not has_torch():
        return f"{no_card} Then run {INSTALL_TORCH}." if no_card else f"PyTorch is missing. Run {INSTALL_TORCH}."
    if no_card and "torch" not in sys.modules:
        return no_card
    try:
        import torch
    except (ImportError, OSError) as error:  # A CUDA build of MXNet brings older libraries of the same names.
        remedy = builds.reinstall("cpu") if is_cuda_build() else _REINSTALL_TORCH
        return f"PyTorch can't be imported: {_cause(error)}. Run {remedy}."
    if emulated() or torch.cuda.device_count():
        return None
    state = "sees no card" if torch.backends.cuda.is_built() else "is a CPU-only build"
    return no_card or f"PyTorch {torch.__version__} {state}. Run {_REINSTALL_TORCH}."


def count() -> int:
    """The number of cards that PyTorch offers."""
    return 0 if _torch_problem() else emulated() or sys.modules["torch"].cuda.device_count()


def obstacle(index: int) -> str | None:
    """Why PyTorch can't use GPU `index`, with the remedy."""
    if problem := _torch_problem():
        return problem
    if not 0 <= index < count():
        return f"the index is out of range. Use one of {', '.join(f'gpu:{number}' for number in range(count()))}."
    torch = sys.modules["torch"]
    try:
        if not emulated():
            torch.ones(2, device=torch.device("cuda", index)).sum().item()
    except RuntimeError as error:
        return (
            f"PyTorch {torch.__version__} failed on it: {_cause(error)}. If the card is free, install a build "
            "of PyTorch for this card and for the CUDA version that `nvidia-smi` shows."
        )
    return None


def require(index: int) -> None:
    """Make GPU `index` work through PyTorch, or raise a NoGpuError."""
    if index in _usable:
        return
    with _loading:
        if reason := obstacle(index):
            raise NoGpuError(
                f"gpu:{index} can't be used: {reason} `mxtrain doctor` checks the set-up, and "
                "`mxtrain run --cpu script.py` runs a script that was written for GPUs on the CPU."
            )
        if not _usable:
            _hook_uses()
            importlib.import_module("mxtrain.backends.torch.context").install()
            if emulated():
                logger.warning("%s: %d GPUs are emulated by PyTorch on the CPU. No card is used.", EMULATE, count())
            else:
                logger.info("MXNet has no kernels for this GPU, so PyTorch computes on it.")
        _usable.add(index)


def _hook_use(holder: object, name: str, cards_of: Callable[..., list[int]]) -> None:
    """Make a call that puts something on a card load the context first, and go to the context's function."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _usable or not (cards := cards_of(*args, **kwargs)):
            return original(*args, **kwargs)
        require(cards[0])
        return getattr(holder, name)(*args, **kwargs)

    wrap(holder, name, wrapper)


def _card(kind: object, index: object) -> list[int]:
    return [value(index)] if value(kind) == GPU else []


def _card_in_options(*args: Any) -> list[int]:
    keys, texts = args[6:8]
    places = [text for key, text in zip(keys, texts) if key == b"ctx"]
    return [int(text[4:-1]) for text in places if text.startswith(b"gpu(")]


def _cards_of_binding(_: object, /, *args: Any, **kwargs: Any) -> list[int]:
    given = [*args, *kwargs.values()]
    given += [item for mapping in given if isinstance(mapping, dict) for item in mapping.values()]  # group2ctx
    return [item.device_id for item in given if type(item).__name__ == "Context" and item.device_typeid == GPU]


def _numpy_zeros(original: Callable[..., Any], shape: object, dtype: str | None, context: str) -> Any:
    """`mx.np.zeros` goes through another interface than the C API."""
    if not context.startswith("gpu"):
        return original(shape, dtype, context)
    return sys.modules["mxnet"].nd.numpy._internal.zeros(shape=shape, ctx=context, dtype=dtype or "float32")


@functools.cache
def _hook_uses() -> None:
    from mxnet.ndarray.numpy import _api_internal
    from mxnet.symbol import Symbol

    if on_torch():
        _hook_use(_LIB, "MXNDArrayCreateEx", lambda *args: _card(*args[2:4]))
        _hook_use(_LIB, "MXNDArrayCreateSparseEx", lambda *args: _card(*args[3:5]))
        _hook_use(_LIB, "MXImperativeInvokeEx", _card_in_options)
        wrap(_api_internal, "zeros", _numpy_zeros)
        _hook_use(Symbol, "bind", _cards_of_binding)
        _hook_use(Symbol, "simple_bind", _cards_of_binding)


class _DeviceTypes(dict[str, int]):
    """`Context.devstr2type`. It lacks "gpu" until that is first looked up, so other contexts cost nothing more."""

    def __missing__(self, kind: str) -> int:
        if kind != "gpu":
            raise KeyError(kind)
        if "mxnet.symbol.symbol" in sys.modules and hasattr(sys.modules["mxnet"], "symbol"):
            _hook_uses()
            self[kind] = GPU
        return GPU

    def __contains__(self, kind: object) -> bool:
        return kind == "gpu" or super().__contains__(kind)


def _unpickle_context(context: Any, state: dict[str, Any]) -> None:
    vars(context).update(state)
    context.devstr2type[context.device_type]


def _count_gpus(original: Callable[..., int], result: Any) -> int:
    if not on_torch():
        return original(result)
    result._obj.value = count()
    return 0


def _memory_of_gpu(original: Callable[..., int], index: object, free: Any, total: Any) -> int:
    if not on_torch():
        return original(index, free, total)
    require(value(index))
    if emulated():
        page = os.sysconf("SC_PAGE_SIZE")
        sizes = os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page
    else:
        sizes = sys.modules["torch"].cuda.mem_get_info(value(index))
    free._obj.value, total._obj.value = sizes
    return 0


def _seed_all(original: Callable[..., int], seed: object) -> int:
    seeds.clear()
    reseeded.clear()
    seeds[None] = value(seed)
    return original(seed)


def _seed_one(original: Callable[..., int], seed: object, kind: object, index: object) -> int:
    if not _card(kind, index) or not on_torch():
        return original(seed, kind, index)
    seeds[value(index)] = value(seed)
    reseeded.discard(value(index))
    return 0


def _compile_graph(original: Callable[..., int], symbol: ctypes.c_void_p, *args: Any) -> int:
    status = original(symbol, *args)
    if status == 0:
        copy = graphs[args[-1]._obj.value] = ctypes.c_void_p()
        check_call(_LIB.MXShallowCopySymbol(symbol, ctypes.byref(copy)))
    return status


def _hook_operators(original: Callable[..., int], handle: ctypes.c_void_p, callback: Any, inputs: object) -> int:
    if callback:
        operator_hooks[value(handle)] = callback, bool(value(inputs))
    return original(handle, callback, inputs)


def _compress(original: Callable[..., int], store: ctypes.c_void_p, *args: object) -> int:
    compressing.add(value(store))
    return original(store, *args)


def _create_store(original: Callable[..., int], name: ctypes.c_char_p, result: Any) -> int:
    if b"nccl" in (name.value or b"") and on_torch():  # The context sums on the cards for every kind of store.
        require(0)
        name = ctypes.c_char_p(b"device")
    status = original(name, result)
    compressing.discard(result._obj.value)  # A store that is gone may have had this handle.
    return status


def _unpickle_array(original: Callable[..., int], data: Any, *args: Any) -> int:
    if _usable or (card := records.saved_card(data)) is None or not on_torch() or obstacle(card):
        return original(data, *args)
    require(card)
    return _LIB.MXNDArrayLoadFromRawBytes(data, *args)


def watch(context_class: Any) -> None:
    """Note the few things that the context must know of the time before its first use, and wait for that use."""
    known, hooks, free_symbol = (
        graphs,
        operator_hooks,
        _LIB.NNSymbolFree,
    )  # Graphs may be freed after this module's names are.

    def free_graph(original: Callable[..., int], handle: ctypes.c_void_p) -> int:
        hooks.pop(handle.value or 0, None)
        if symbol := known.pop(handle.value or 0, None):
            free_symbol(symbol)
        return original(handle)

    context_class.devstr2type = _DeviceTypes({k: code for k, code in context_class.devstr2type.items() if code != GPU})
    context_class.__setstate__ = _unpickle_context
    wrap(_LIB, "MXGetGPUCount", _count_gpus)
    wrap(_LIB, "MXGetGPUMemoryInformation64", _memory_of_gpu)
    wrap(_LIB, "MXRandomSeed", _seed_all)
    wrap(_LIB, "MXRandomSeedContext", _seed_one)
    wrap(_LIB, "MXCreateCachedOpEx", _compile_graph)
    wrap(_LIB, "MXFreeCachedOp", free_graph)
    wrap(_LIB, "MXCachedOpRegisterOpHook", _hook_operators)
    wrap(_LIB, "MXKVStoreSetGradientCompression", _compress)
    wrap(_LIB, "MXKVStoreCreate", _create_store)
    wrap(_LIB, "MXNDArrayLoadFromRawBytes", _unpickle_array)
