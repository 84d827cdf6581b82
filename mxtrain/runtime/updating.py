"""MXNet's private names for updates: a quick call of the update operators, and the insides of its optimizers."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Mapping, Sequence

import mxnet as mx
from mxnet.base import _LIB, c_str_array, check_call
from mxnet.ndarray import NDArray

from mxtrain.errors import InputError
from mxtrain.runtime.private import operator_handle

Key = int | str  # What a stock optimizer calls a parameter's index
# The attributes of a stock optimizer that describe the net or count updates, or that are saved in another way
BOOKKEEPING = frozenset(
    {
        "param_dict",
        "idx2name",
        "sym_info",
        "lr_scheduler",
        "num_update",
        "_index_update_count",
        "_all_index_update_counts",
    }
)


def _text(value: float | tuple[float, ...]) -> str:
    """MXNet refuses a number that is too small for float32, as a decayed rate may be."""
    if isinstance(value, tuple):
        return f"({','.join(map(_text, value))})"
    return "0" if abs(value) < 1e-37 else str(value)


@functools.lru_cache(maxsize=256, typed=True)
def _marshalled(operator: str, **options: float | tuple[float, ...]) -> tuple[object, ...]:
    keys, values = c_str_array(list(options)), c_str_array([_text(value) for value in options.values()])
    return operator_handle(operator), len(options), keys, values


def update(operator: str, weight: NDArray, *others: NDArray, **options: float) -> None:
    """`mx.nd.OPERATOR(weight, *others, out=weight, **options)`, with less work in Python."""
    handle, *settings = _marshalled(operator, **options)
    inputs = (ctypes.c_void_p * (len(others) + 1))(weight.handle, *[array.handle for array in others])
    outputs = ctypes.byref(ctypes.c_int(1)), ctypes.byref(ctypes.pointer(weight.handle))
    check_call(_LIB.MXImperativeInvoke(handle, len(inputs), inputs, *outputs, *settings))


def update_many(
    operator: str, rows: Sequence[Sequence[NDArray]], *last: NDArray, **options: float | tuple[float, ...]
) -> None:
    """Call a multi-tensor operator. Each row holds one weight, which is written, and then its other inputs."""
    handle, *settings = _marshalled(operator, num_weights=len(rows), **options)
    handles = [array.handle for row in (*rows, last) for array in row]
    inputs = (ctypes.c_void_p * len(handles))(*handles)
    weights = (ctypes.c_void_p * len(rows))(*[row[0].handle for row in rows])
    outputs = ctypes.byref(ctypes.c_int(len(rows))), ctypes.byref(ctypes.pointer(weights))
    check_call(_LIB.MXImperativeInvoke(handle, len(inputs), inputs, *outputs, *settings))


def default_rescales(kind: type[mx.optimizer.Optimizer]) -> tuple[object, ...]:
    """The objects that `rescale_grad` defaults to. A caller's 1.0 equals them, but is another object."""
    signatures = [inspect.signature(vars(base)["__init__"]) for base in kind.__mro__ if "__init__" in vars(base)]
    return tuple(found.parameters["rescale_grad"].default for found in signatures if "rescale_grad" in found.parameters)


def was_unpickled(optimizer: mx.optimizer.Optimizer) -> bool:
    """Whether an optimizer comes from a pickle, in which a default loses its identity.

    Python interns attribute names, but `Optimizer.__setstate__` takes the pickle's own strings as they are.
    """
    return any(name == "rescale_grad" and name is not sys.intern("rescale_grad") for name in vars(optimizer))


def counts_attribute(counts: Mapping[Key, int]) -> dict[str, Mapping[Key, int]]:
    """The attribute that tells a stock optimizer how often it has updated each parameter."""
    return {"_index_update_count": counts}


def counts_of(optimizer: mx.optimizer.Optimizer) -> dict[Key, int]:
    """How often a stock optimizer has updated each parameter. It counts for each device."""
    counts: dict[Key, int] = {}
    for on_device in optimizer._all_index_update_counts.values():
        counts |= {key: max(count, counts.get(key, 0)) for key, count in on_device.items()}
    return counts


def updater_of(source: object) -> tuple[mx.optimizer.Updater, dict[Key, str]]:
    """The object that holds the optimizer's state in a Module or a Trainer, and the parameters' names by index."""
    names: dict[Key, str]
    if isinstance(source, mx.mod.BucketingModule):
        source = source._buckets.get(source._default_bucket_key)
        if source is None:
            raise InputError("The BucketingModule has no optimizer yet. Call its bind() and init_optimizer() first.")
    if isinstance(source, mx.mod.Module):
        if not source.optimizer_initialized:
            raise InputError("The Module has no optimizer yet. Call its init_optimizer() first.")
        copies = 1 if source._update_on_kvstore else len(source._context)
        names = {index * copies: name for index, name in enumerate(source._exec_group.param_names)}
        found = source._kvstore._updater if source._update_on_kvstore else source._updater
    elif isinstance(source, mx.gluon.Trainer):
        names = {index: parameter.name for index, parameter in enumerate(source._params)}
        found = source._kvstore._updater if source._update_on_kvstore else source._updaters[0]
    elif isinstance(source, mx.optimizer.Updater):
        names = {index: parameter.name for index, parameter in source.optimizer.param_dict.items()}
        names, found = names or source.optimizer.idx2name, source
    else:
        raise InputError(
            f"Expected a Module, a gluon.Trainer or an mx.optimizer.Updater; got a {type(source).__name__}. "
            "A .states file is a pickle, so load it with MXNet first."
        )
    if found is None:
        raise InputError("The optimizer's state is on the parameter servers. Load its file into a local Module.")
    return found, dict(names)
