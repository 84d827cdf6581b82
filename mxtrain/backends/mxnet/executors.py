"""Correcting an executor that a user holds, from `mt.bind` or from `bind` and `simple_bind` under `mxtrain run`.

The executor shows the user's Symbol and arrays, and runs the corrected graph.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import mxnet as mx
from mxnet.base import _LIB, NDArrayHandle
from mxnet.executor import Executor
from mxnet.ndarray import NDArray

from mxtrain.backends.mxnet import corrections, rewrites
from mxtrain.backends.mxnet.corrections import layers
from mxtrain.errors import InputError
from mxtrain.graph import traits
from mxtrain.graph.nodes import PREFIX, Graph, variable_names
from mxtrain.graph.rules import Facts, Setting, apply
from mxtrain.runtime import private
from mxtrain.runtime.contexts import computed_by_torch
from mxtrain.runtime.devices import SavedBytes, fence

_thread = threading.local()


def _bind_as_it_is(symbol: mx.sym.Symbol, *args: object) -> Executor:
    """`symbol.bind`, which `bind_corrected` is to leave alone."""
    _thread.is_corrected = True
    try:
        return symbol.bind(*args)
    finally:
        _thread.is_corrected = False


def without_added_tensors(
    callback: Callable[..., None], position: int = 2, hidden: Collection[str] = ()
) -> Callable[..., None]:
    """A monitor's callback that sees none of the tensors that corrections add. Its handle is at `position`."""

    def filtered(name: bytes, *rest: Any) -> None:
        if name.startswith(PREFIX.encode()) or name.decode() in hidden:
            _LIB.MXNDArrayFree(NDArrayHandle(rest[position - 1]))
        else:
            callback(name, *rest)

    return filtered


@attrs.define(eq=False)
class Binding:
    """What an executor is bound to."""

    symbol: mx.sym.Symbol
    context: mx.Context
    arrays: Mapping[str, NDArray]
    grads: Mapping[str, NDArray]
    requests: Mapping[str, str]  # The grad_req of each of `grads`
    groups: Mapping[str, mx.Context] | None = None

    @classmethod
    def of(cls, executor: Executor) -> Binding:
        symbol, given = executor._symbol, executor._grad_req
        names = symbol.list_arguments()
        if not isinstance(given, dict):
            given = dict(zip(names, given if isinstance(given, list) else [given] * len(names)))
        pairs = zip(names, executor.grad_arrays or ())
        grads = {name: grad for name, grad in pairs if grad is not None and given.get(name, "null") != "null"}
        arrays = dict(zip(names + symbol.list_auxiliary_states(), executor.arg_arrays + executor.aux_arrays))
        return cls(symbol, executor._ctx, arrays, grads, {name: given[name] for name in grads}, executor._group2ctx)

    def setting(self, training: bool) -> Setting:
        added = [name for name, grad in self.grads.items() if self.requests[name] == "add" and grad.stype == "default"]
        return Setting(
            {name: array.shape for name, array in self.arrays.items()},
            {name: array.dtype for name, array in self.arrays.items()},
            differentiated=self.grads,
            training=training,
            on_cpu=self.context.device_type != "gpu",
            accumulated=added,
        )

    def bind(self, symbol: mx.sym.Symbol, share: Executor | None = None) -> Executor:
        """Bind another graph over the same variables."""
        arguments = {name: self.arrays[name] for name in symbol.list_arguments()}
        states = {name: self.arrays[name] for name in symbol.list_auxiliary_states()}
        grads, requests = (dict(self.grads), dict(self.requests)) if self.grads else (None, "null")
        return _bind_as_it_is(symbol, self.context, arguments, grads, requests, states, self.groups, share)

    def bind_unfused(self, symbol: mx.sym.Symbol, share: Executor | None = None) -> Executor:
        with private.unfused():
            if self.groups:  # With `group2ctx`, the usual way of switching the fusion off misplaces the copies.
                os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"
            return self.bind(symbol, share)


class _Predictor:
    """Inference for an executor that has no gradients, on a second executor: fused, or free of what training needs.

    Fused layers keep the weights that they first saw. So it runs only once the weights have stayed the same for two
    calls, and only on inputs in which it can hide no NaN.
    """

    def __init__(self, binding: Binding, may_fuse: bool) -> None:
        self._binding, self._setting = binding, binding.setting(training=False)
        self._graph = Graph.parse(binding.symbol)
        apply(corrections.ALL, self._graph, self._setting)
        self.weights = {name: binding.arrays[name] for name in variable_names(rewrites.weights_of(self._graph))}
        self._setting = attrs.evolve(self._setting, params=self.weights)
        self._fuses = may_fuse and rewrites.can_fuse(self._graph, self._setting)
        self._snapshot: SavedBytes | None = None
        self._executor: Executor | None = None

    def executor(self) -> Executor | None:
        """The executor for the arrays' present values, if there is one."""
        if not self._fuses:
            self._executor = self._executor or self._binding.bind_unfused(self._graph.symbol())
            return self._executor
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot, self._executor = SavedBytes(self.weights.values()), None
            return None
        if not rewrites.within_limit(array for name, array in self._binding.arrays.items() if name not in self.weights):
            return None
        if self._executor is None:
            graph = Graph.parse(self._graph.symbol())
            rewrites.mark_finite(Facts(graph, self._setting), self.weights)
            rewrites.prepare_fusion(graph, self._setting)
            self._executor = self._binding.bind(graph.symbol())
        return self._executor


class CorrectedExecutor(Executor):
    """An Executor whose handle runs the corrected graph."""

    _binding: Binding
    _training: bool | None
    _may_fuse: bool
    _predictor: _Predictor | None
    _monitor: tuple[Callable[..., None], bool] | None = None
    _weighted_head: str  # The name of a head with out_grad=True, if there is one

    def forward(self, is_train: bool = False, **inputs: NDArray) -> list[NDArray]:
        if self._predictor is None or is_train or self._monitor or "forward" in vars(self):  # A Monitor wraps that.
            return self._plain_forward(is_train, inputs)
        _load(self, inputs)
        faster = self._predictor.executor()
        if faster is None:
            return self._plain_forward(is_train, {})
        for result, output in zip(faster.forward(), self.outputs, strict=True):
            result.copyto(output)
        return self.outputs

    def _plain_forward(self, is_train: bool, inputs: Mapping[str, NDArray]) -> list[NDArray]:
        outputs = super().forward(is_train, **inputs)
        if is_train:
            self._fence_states()
        if self._may_fuse and self._predictor:  # Unlike a fused pass, this one changes the layout of the weights.
            for weight in self._predictor.weights.values():
                private.plain_layout(weight)
        return outputs

    def backward(self, out_grads: Any = None, is_train: bool = True) -> None:
        if self._weighted_head and out_grads is not None and len(out_grads):
            raise layers.out_grad_refusal(self._weighted_head)
        super().backward(out_grads, is_train)
        self._fence_states()

    def _fence_states(self) -> None:
        """Make a read of the running statistics wait for their update, which MXNet doesn't."""
        fence(list({id(state): state for state in self.aux_arrays}.values()))

    def set_monitor_callback(self, callback: Callable[..., None], monitor_all: bool = False) -> None:
        self._monitor = callback, monitor_all
        hidden = self._inputs_of_stand_ins() if monitor_all else ()
        super().set_monitor_callback(without_added_tensors(callback, 1, hidden), monitor_all)

    def _inputs_of_stand_ins(self) -> set[str]:
        """MXNet's names for the inputs of the operators that have taken over a layer's name."""
        shown = {node.name: node for node in Graph.parse(self._symbol).nodes()}
        names = set()
        for node in Graph.parse(self.get_optimized_symbol()).nodes():
            if node.name in shown and shown[node.name].op != node.op:
                slots = [
                    *private.argument_names(node.op, node.options),
                    *(f"input{i}" for i in range(len(node.inputs))),
                ]
                names |= {f"{node.name}_{slot}" for slot in slots}
        return names - shown.keys()

    def reshape(self, *args: bool, **shapes: Any) -> Executor:
        """The corrections depend on the shapes, so MXNet reshapes an executor of the user's own graph."""
        stock = self._binding.bind_unfused(self._binding.symbol, self).reshape(*args, **shapes)
        reshaped = corrected(Binding.of(stock), self._training, self._may_fuse, stock)
        if self._monitor:
            reshaped.set_monitor_callback(*self._monitor)
        if "input_names" in vars(self):
            reshaped.input_names = self.input_names
        return reshaped


def _load(executor: Executor, inputs: Mapping[str, NDArray]) -> None:
    """The first half of `Executor.forward`."""
    for name, values in inputs.items():
        if name not in executor.arg_dict or getattr(values, "shape", None) != executor.arg_dict[name].shape:
            Executor.forward(executor, **{name: values})  # It raises MXNet's own error.
        executor.arg_dict[name][:] = values


def corrected(
    binding: Binding, training: bool | None = None, may_fuse: bool = False, share: Executor | None = None
) -> Executor:
    """An executor of the corrected graph. With `training` None, it is ready for training and quick at inference."""
    symbol, graph = binding.symbol, Graph.parse(binding.symbol)
    facts = Facts(graph, binding.setting(training is not False))
    weighted_heads = [
        node.name for node in facts.operators if node.op in traits.SOFTMAX_HEAD and node.option("out_grad")
    ]
    predicts = training is None and not binding.grads
    if predicts and not all(tensor in facts.shapes for tensor in graph.tensors()):  # Such an executor can't train.
        facts, predicts = Facts(graph, binding.setting(training=False)), False
    is_faulty = any(rule.matches(facts) for rule in corrections.ALL) and apply(corrections.ALL, graph, facts.setting)
    # A script keeps a GPU's fusion, which is right. On a CPU, MXNet fuses only where there is no gradient.
    keeps_fusion = training is None and (bool(binding.grads) or not facts.setting.on_cpu)
    executor = (binding.bind if keeps_fusion else binding.bind_unfused)(graph.symbol(), share)

    executor._symbol = executor.shown_symbol = symbol  # The latter tells the Monitor which tensors are the user's.
    executor.arg_arrays = [binding.arrays[name] for name in symbol.list_arguments()]
    executor.aux_arrays = [binding.arrays[name] for name in symbol.list_auxiliary_states()]
    if binding.grads:
        executor.grad_arrays = [binding.grads.get(name) for name in symbol.list_arguments()]
    if is_faulty or facts.has_shapes or executor.aux_arrays:  # Otherwise it is right as it is, at any shape.
        executor.__class__ = CorrectedExecutor
        executor._binding, executor._training, executor._may_fuse = binding, training, may_fuse
        executor._weighted_head = "".join(weighted_heads[:1])
        executor._predictor = _Predictor(binding, may_fuse) if predicts and (is_faulty or may_fuse) else None
    return executor


def bind_corrected(
    stock_method: Callable[..., Executor], symbol: mx.sym.Symbol, *args: Any, **options: Any
) -> Executor:
    """In place of `bind` and `simple_bind`. MXNet's own executor checks the arguments, and provides the arrays."""
    stock = stock_method(symbol, *args, **options)
    if getattr(_thread, "is_corrected", False) or computed_by_torch(stock._ctx):
        return stock
    binding = Binding.of(stock)
    executor = corrected(binding, may_fuse="_sg_mkldnn" in stock.debug_str(), share=stock)
    for name, array in zip(symbol.list_arguments(), stock.arg_arrays, strict=True):
        if array is not binding.arrays[name]:
            raise InputError(f"The Symbol has two variables named {name!r}, with an array each. Rename one of them.")
    executor.grad_arrays, executor._grad_req = stock.grad_arrays, stock._grad_req
    return executor
