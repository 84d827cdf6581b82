"""A hybridized block, or any CachedOp, on a card."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import torch
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray

from mxtrain.backends.torch import bounds, generators
from mxtrain.backends.torch.arrays import TABLE
from mxtrain.backends.torch.context import optimizers, tape
from mxtrain.backends.torch.context.imperative import common_card, finish
from mxtrain.backends.torch.context.inference import output_forms, standing_for
from mxtrain.backends.torch.context.monitoring import Announcer
from mxtrain.backends.torch.program import Program
from mxtrain.graph.anatomy import Anatomy
from mxtrain.runtime import gpus
from mxtrain.runtime.gpus import OperatorError, wrap


class _Compiled:
    def __init__(self, handle: int) -> None:
        if handle not in gpus.graphs:
            raise OperatorError("This graph was compiled before mxtrain was imported. Call hybridize() again.")
        symbol = ctypes.c_void_p()
        check_call(_LIB.MXShallowCopySymbol(gpus.graphs[handle], ctypes.byref(symbol)))
        self.program = program = Program(mx.sym.Symbol(symbol))
        self.forms = functools.lru_cache(1024)(lambda given, _: output_forms(program.symbol, program.inputs, given))

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.program.symbol)


_compiled: dict[int, _Compiled] = {}


def _call(original: Callable[..., object], operator: mx.nd.CachedOp, *inputs: NDArray, **keywords: Any) -> object:
    found = [TABLE.get(array.handle.value) for array in inputs]
    if not any(found):
        return original(operator, *inputs, **keywords)
    optimizers.flush()
    out, key = keywords.get("out"), operator.handle.value
    given: Sequence[NDArray] = [out] if isinstance(out, NDArray) else out or ()
    found += [TABLE.get(array.handle.value) for array in given]
    card, everything = common_card("CachedOp", [*inputs, *given], found)
    arrays, targets = everything[: len(inputs)], everything[len(inputs) :] or None
    compiled = _compiled.get(key) or _compiled.setdefault(key, _Compiled(key))
    program = compiled.program
    if len(inputs) != len(program.inputs):
        raise OperatorError(f"The graph takes {len(program.inputs)} inputs, but got {len(inputs)}.")

    tensors, record = [array.memory for array in arrays], None
    if tape.is_recording():
        tensors, record = tape.read(arrays)
        tape.require_unrecorded(targets or ())
    forms = compiled.forms(tuple([(tensor.shape, tensor.dtype) for tensor in tensors]), mx.util.is_np_shape())
    watchers, faults = [], bounds.Faults()
    if hook := gpus.operator_hooks.get(key):
        callback = hook[0]
        arguments = [None] * (len(callback.argtypes) - 3)
        watchers = [Announcer(compiled.anatomy, card, lambda *args: callback(*args, *arguments), hook[1], False)]
    with torch.set_grad_enabled(record is not None):
        tensors = [
            tensor if array.host is None else standing_for(tensor, array.dense())
            for array, tensor in zip(arrays, tensors, strict=True)
        ]
        with generators.of_card(card) if program.random else contextlib.nullcontext():
            results = program(tensors, training=tape.is_training(), card=card, faults=faults, watchers=watchers)
        outputs = finish(results, forms, tensors, targets, card, record, "The graph")
    if faults:
        bounds.defer(faults)
    if out is not None:
        return out
    wrapped = [array.ndarray(operator.is_np_sym) for array in outputs]
    return wrapped[0] if len(wrapped) == 1 else wrapped


def install() -> None:
    compiled = _compiled  # Graphs may be freed after this module's names are.

    def free(original: Callable[..., int], handle: ctypes.c_void_p) -> int:
        compiled.pop(handle.value or 0, None)
        return original(handle)

    wrap(mx.nd.CachedOp, "__call__", _call)
    wrap(_LIB, "MXFreeCachedOp", free)
