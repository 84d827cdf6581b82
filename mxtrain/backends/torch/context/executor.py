"""An executor on a card."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
import torch
from mxnet.base import ExecutorHandle
from mxnet.executor import Executor
from mxnet.ndarray import NDArray
from torch import Tensor

from mxtrain.arrays import Shape
from mxtrain.backends.mxnet.listener import Naming
from mxtrain.backends.torch import bounds, generators
from mxtrain.backends.torch.arrays import Array, as_sparse_placeholder, device_of, dtype_of, find, sparse_array
from mxtrain.backends.torch.context import optimizers, tape
from mxtrain.backends.torch.context.inference import conformed, infer, output_forms
from mxtrain.backends.torch.context.monitoring import Announcer
from mxtrain.backends.torch.program import Program, Watcher
from mxtrain.backends.torch.recording import Recorder
from mxtrain.graph.anatomy import Anatomy
from mxtrain.model.protocol import Observer
from mxtrain.runtime.gpus import OperatorError


class CardExecutor(Executor):
    """MXNet's executor, computed by PyTorch on `card`. Under `group2ctx`, arrays from elsewhere are copied there."""

    def __init__(
        self,
        symbol: mx.sym.Symbol,
        context: mx.Context,
        grad_req: object,
        group2ctx: Mapping[str, mx.Context] | None,
        card: int,
        arrays: tuple[list[NDArray], list[NDArray | None] | None, list[NDArray]],
        requests: Sequence[int],
    ) -> None:
        arguments, grads, states = arrays
        self.card, self._requests, self._program = card, requests, Program(symbol)
        self.watchers: list[Watcher] = []  # They see the passes that start while they are here.
        graph = self._program.symbol
        by_name = dict(zip(graph.list_arguments() + graph.list_auxiliary_states(), [*arguments, *states], strict=True))
        self._inputs = [by_name[name] for name in self._program.inputs]
        self._has_sparse = any(array.stype != "default" for array in arguments)
        self._states = [self._program.inputs.index(name) for name in graph.list_auxiliary_states()]
        self._differentiated = [
            (self._program.inputs.index(name), find(grad) or grad, request)
            for name, grad, request in zip(graph.list_arguments(), grads or (), requests, strict=False)
            if grad is not None and request != tape.NULL
        ]
        self._forms = output_forms(graph, self._program.inputs, [(a.shape, dtype_of(a)) for a in self._inputs])
        zeros = functools.partial(torch.zeros, device=device_of(card))
        self._results = [
            Array(zeros(shape or (() if shape == () else 0), dtype=dtype), card) for shape, dtype in self._forms
        ]
        self._tape: tuple[list[Tensor], list[Tensor]] | None = None  # The last pass's leaves and outputs
        self._last: tuple[bool, int | Tensor] | None = None  # Its mode, and where its random numbers began
        self._announcer: Announcer | None = None
        super().__init__(ExecutorHandle(), symbol, context, grad_req, group2ctx)
        self.arg_arrays, self.grad_arrays, self.aux_arrays = arguments, grads, states

    def __del__(self) -> None:
        """There is no handle to free."""

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self._program.symbol)

    def _get_outputs(self) -> list[NDArray]:
        return [array.ndarray() for array in self._results]

    def _tensor(self, array: NDArray) -> Tensor:
        own = find(array) or Array.of_host(array, self.card)
        if own.card == self.card or own.host is not None:
            return as_sparse_placeholder(own.memory, own.host)
        return own.memory.to(device_of(self.card), copy=True)

    def _run(self, tensors: list[Tensor], training: bool, recorded: bool, watchers: Sequence[Watcher]) -> list[Tensor]:
        leaves, faults = [], bounds.Faults()
        if recorded:
            # Aliases, so that the arrays may be written before the backward pass
            tensors = [as_sparse_placeholder(tensor.data, sparse_array(tensor)) for tensor in tensors]
            leaves = [tensors[i].requires_grad_(tensors[i].is_floating_point()) for i, _, _ in self._differentiated]
        with torch.set_grad_enabled(recorded):
            translation = self._program.translation(tensors, fused=not watchers, sparse=self._has_sparse)
            results = translation(tensors, training=training, card=self.card, faults=faults, watchers=watchers)
            results = [conformed(tensor, form, "The graph") for tensor, form in zip(results, self._forms, strict=True)]
        self._tape = (leaves, results) if recorded else None
        if faults:
            bounds.defer(faults)
        return results

    def forward(self, is_train: bool = False, **inputs: Any) -> list[NDArray]:
        for name, values in inputs.items():
            if not isinstance(values, NDArray | np.ndarray):
                raise ValueError(f"{name} must be an NDArray or a NumPy array, but it is a {type(values).__name__}.")
            if name not in self.arg_dict:
                raise TypeError(f"Unknown argument {name}")
            if self.arg_dict[name].shape != values.shape:
                raise ValueError(f"{name} has the shape {values.shape}, but needs {self.arg_dict[name].shape}.")
            self.arg_dict[name][:] = values
        optimizers.flush()
        self._tape, random, training = None, self._program.random, bool(is_train)
        self._last = training, generators.position(self.card) if random else 0
        tensors = [self._tensor(array) for array in self._inputs]
        watchers = [*self.watchers, self._announcer] if self._announcer else self.watchers
        with generators.of_card(self.card) if random else contextlib.nullcontext():
            results = self._run(tensors, training, training and bool(self._differentiated), watchers)
        for position in self._states if training and self._group2ctx else ():
            tape.deliver([(find(self._inputs[position]) or self._inputs[position], tape.WRITE, tensors[position])])
        for array, tensor in zip(self._results, results, strict=True):
            if (values := sparse_array(tensor)) is not None:
                array.memory, array.host = tensor.data, values
                continue
            if array.memory.shape != tensor.shape or array.memory.dtype != tensor.dtype:  # It depends on values.
                array.memory = array.tracked = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            array.memory.copy_(tensor.data)
        self.outputs = self._get_outputs()
        return self.outputs

    def _repeat_forward(self) -> None:
        """Make the tape for a backward pass after inference, or for a second one. No state changes."""
        training, start = self._last or (False, 0)
        tensors = [self._tensor(array) for array in self._inputs]
        for position in self._states:
            tensors[position] = tensors[position].clone()
        with generators.starting_from(device_of(self.card), start):
            self._run(tensors, training, True, ())

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        """An output with no gradient among `out_grads` gets ones. Loss heads ignore theirs."""
        if isinstance(out_grads, dict):
            out_grads = [out_grads[name] for name in self._symbol.list_outputs()]
        given = [out_grads] if isinstance(out_grads, NDArray) else list(out_grads or ())
        if not all(isinstance(array, NDArray) for array in given):
            raise TypeError("out_grads must be NDArrays.")
        if not self._differentiated:
            return
        if self._tape is None:
            self._repeat_forward()
        (leaves, heads), self._tape = self._tape, None  # type: ignore[misc]
        above = [(find(array) or Array.of_host(array, self.card)).dense().to(head) for array, head in zip(given, heads)]
        for gradient, head in zip(above, heads):
            if gradient.numel() != head.numel() and head.requires_grad:
                shapes = tuple(gradient.shape), tuple(head.shape)
                raise OperatorError("A gradient in out_grads has the shape {}, but its output has {}.".format(*shapes))
        above = [gradient.reshape(head.shape) if head.requires_grad else head for gradient, head in zip(above, heads)]
        above += [tape.ones_like(head) for head in heads[len(above) :]]
        found = tape.differentiate(heads, above, leaves, retain=False)
        tape.deliver((grad, request, own) for (_, grad, request), own in zip(self._differentiated, found, strict=True))

    def set_monitor_callback(self, callback: Callable[[bytes, int], object], monitor_all: bool = False) -> None:
        self._monitor_callback, self._monitor_all = callback, monitor_all
        self._announcer = Announcer(
            self.anatomy, self.card, lambda name, _, array: callback(name, array), monitor_all, True
        )

    def reshape(self, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Shape) -> CardExecutor:
        """The new executor's arrays share this one's memory, unless they are larger."""
        symbol = self._symbol
        dtypes = {name: dtype_of(array) for name, array in zip(symbol.list_arguments(), self.arg_arrays, strict=True)}
        forms = infer(symbol, {name: shape for name, shape in shapes.items() if isinstance(shape, tuple)}, dtypes)

        def resized(name: str, array: NDArray, shape: Shape | None) -> NDArray:
            if shape is None:
                raise OperatorError(f"The shape of {name} does not follow from those that reshape was given.")
            if shape != array.shape and not (partial_shaping or name in shapes):
                raise OperatorError(
                    f"{name} would change its shape to {shape}. To allow it, pass partial_shaping=True."
                )
            if math.prod(shape) > array.size and not allow_up_sizing:
                raise OperatorError(f"{name} would grow to the shape {shape}. To allow it, pass allow_up_sizing=True.")
            return reused(array, shape)

        named = zip(symbol.list_arguments(), self.arg_arrays, forms.arguments, strict=True)
        arguments = [resized(name, array, form.shape) for name, array, form in named]
        pairs = zip(self.grad_arrays or [None] * len(arguments), arguments, strict=True)
        grads = [None if grad is None else reused(grad, array.shape) for grad, array in pairs]
        named = zip(symbol.list_auxiliary_states(), self.aux_arrays, forms.states, strict=True)
        arrays = arguments, grads, [resized(name, array, form.shape) for name, array, form in named]
        other = CardExecutor(symbol, self._ctx, self._grad_req, self._group2ctx, self.card, arrays, self._requests)
        if self._announcer:
            other.set_monitor_callback(self._monitor_callback, self._monitor_all)
        return other

    def debug_str(self) -> str:
        """Module reads the size from the last line but one. A pass takes its memory only while it runs."""
        return f"{self._symbol.debug_str()}Total 0 MB allocated\nTotal 0 TempSpace resource requested\n"

    def get_optimized_symbol(self) -> mx.sym.Symbol:
        return self._symbol


def reused(array: NDArray, shape: Shape) -> NDArray:
    """The start of the array's memory in another shape or, if that is too small, new zeros."""
    size = math.prod(shape)
    if array.shape == shape:
        return array.detach()
    if size > array.size or array.stype != "default":
        return mx.nd.zeros(shape, array.context, array.dtype, array.stype)
    return array.detach().reshape((-1,))[:size].reshape(shape)


class CardListener:
    """Shows an Observer the tensors of an executor on a card, as a Listener does for one of MXNet's own."""

    def __init__(self, observer: Observer, executor: CardExecutor, naming: Naming, lane: Hashable, lanes: int) -> None:
        self.naming, self.lane, self.lanes = naming, lane, lanes
        self._executor, self._recorder = executor, Recorder(observer, naming.shown, executor.card, lane, lanes)
        executor.watchers.append(self._recorder)

    def close(self) -> None:
        self._executor.watchers.remove(self._recorder)
        self._recorder.observer = None

    def begin_forward(self) -> None:
        """The Recorder tells the passes apart by itself, and its errors are raised at once."""

    begin_backward = reraise = begin_forward
