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
from mxtrain.backends.torch.arrays import TABLE, Array, as_sparse_placeholder
from mxtrain.backends.torch.context import optimizers, tape
from mxtrain.backends.torch.context.imperative import common_card, compute_on_host, finish, operands
from mxtrain.backends.torch.context.inference import output_forms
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
        self._announcers: dict[tuple[int, int, bool], Announcer] = {}
        self.forms = functools.lru_cache(1024)(lambda given, _: output_forms(program.symbol, program.inputs, given))

    def _announcer(self, card: int, callback: Any, inputs: bool) -> Announcer:
        key = card, id(callback), inputs
        if key not in self._announcers:
            unused = [None] * (len(callback.argtypes) - 3)
            anatomy = Anatomy(self.program.symbol)
            self._announcers[key] = Announcer(anatomy, card, lambda *args: callback(*args, *unused), inputs, False)
        return self._announcers[key]

    @property
    def states(self) -> list[int]:
        return [self.program.inputs.index(name) for name in self.program.symbol.list_auxiliary_states()]

    def run(
        self, arrays: Sequence[Array], tensors: Sequence[torch.Tensor], card: int, hook: tuple[Any, bool] | None
    ) -> list[torch.Tensor]:
        watchers, faults = [self._announcer(card, *hook)] if hook else [], bounds.Faults()
        if sparse := any(array.host is not None for array in arrays):
            tensors = [as_sparse_placeholder(tensor, array.host) for tensor, array in zip(tensors, arrays, strict=True)]
        with generators.of_card(card) if self.program.random else contextlib.nullcontext():
            translation = self.program.translation(tensors, fused=not watchers, sparse=sparse)
            results = translation(tensors, training=tape.is_training(), card=card, faults=faults, watchers=watchers)
        if faults:
            bounds.defer(faults)
        return results


_compiled: dict[int, _Compiled] = {}


def _call(original: Callable[..., object], operator: mx.nd.CachedOp, *inputs: NDArray, **keywords: Any) -> object:
    found: list[Any] = [TABLE.get(array.handle.value) for array in inputs]
    if not any(found):
        return original(operator, *inputs, **keywords)
    optimizers.flush()
    out, key = keywords.get("out"), operator.handle.value
    given: Sequence[NDArray] = [out] if isinstance(out, NDArray) else out or ()
    found += [TABLE.get(array.handle.value) for array in given]
    card = common_card("A hybridized block", [*inputs, *given], found)
    arrays, targets = found[: len(inputs)], found[len(inputs) :] or None
    compiled = _compiled.get(key) or _compiled.setdefault(key, _Compiled(key))
    program = compiled.program
    if len(inputs) != len(program.inputs):
        raise OperatorError(f"The graph takes {len(program.inputs)} inputs, but got {len(inputs)}.")

    tensors, record = operands(arrays, targets)
    if record and any(tape.has_placeholder(array) and array.host is None for array in arrays):

        def on_host(copies: list[NDArray], out: list[NDArray] | None) -> list[NDArray]:
            results = original(operator, *copies, out=out)
            return results if isinstance(results, list) else [results]

        outputs = compute_on_host(on_host, arrays, tensors, compiled.states, targets, card, record)
    else:
        with torch.set_grad_enabled(record is not None):
            forms = compiled.forms(tuple([(tensor.shape, tensor.dtype) for tensor in tensors]), mx.util.is_np_shape())
            results = compiled.run(arrays, tensors, card, gpus.operator_hooks.get(key))
            outputs = finish(results, forms, tensors, targets, card, record, "The graph")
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
