"""A Plan: one executor, with its graph readied for its context, and how to feed and read it."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Collection, Mapping

import attrs
import mxnet as mx
import numpy as np

from mxtrain.backends.device import sparse_gradients
from mxtrain.backends.mxnet import rewrites
from mxtrain.backends.mxnet.binding import executor_on
from mxtrain.backends.mxnet.listener import Listener, Naming
from mxtrain.backends.mxnet.lowering import lower, prepare_for_gpu
from mxtrain.errors import mxnet_reason
from mxtrain.graph.anatomy import Anatomy
from mxtrain.graph.kinds import fixed_gammas, has_sparse, is_random, storage_type
from mxtrain.graph.masking import mask_name
from mxtrain.graph.nodes import Graph, Node, Tensor, variable
from mxtrain.graph.objective import Request, from_heads
from mxtrain.graph.rules import Facts, Setting
from mxtrain.graph.shapes import (
    Shape,
    as_keywords,
    check_dtypes,
    check_sizes,
    tensor_dtypes,
    tensor_shapes,
)
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Observer, OperatorError, Values
from mxtrain.params import Arrays
from mxtrain.runtime import private
from mxtrain.runtime.contexts import reduces_on_device
from mxtrain.runtime.cpu import SingleThread, can_lower_threads
from mxtrain.runtime.devices import Staging, fence

_MOST_STAGED = 1 << 18  # Values. A larger input belongs to a pass that is too long to gain from a second copy.


@attrs.define(eq=False)
class Device:
    """What all of one context's plans are bound to."""

    model: Model
    context: mx.Context
    params: Arrays
    optimize: bool
    grads: Arrays = attrs.field(factory=dict)
    frozen: Collection[str] = ()
    thread_order_token: mx.nd.NDArray = attrs.field(init=False)  # Keeps the changes of the thread count in order

    def __attrs_post_init__(self) -> None:
        self.thread_order_token = mx.nd.zeros(1, self.context)


def _convolved_weights(nodes: list[Node]) -> list[str]:
    """The weights that inference may put into one of oneDNN's blocked layouts."""
    weighted = [node for node in nodes if node.op in ("Convolution", "Deconvolution", "FullyConnected")]
    blocked = any(node.op != "FullyConnected" for node in weighted)
    return [node.inputs[1].node.name for node in weighted if blocked]


def _workspace(node: Node, shapes: Mapping[Tensor, Shape]) -> int:
    """oneDNN's RNN keeps about 80 numbers of its own for each one that a layer puts out."""
    return 80 * math.prod(shapes.get(Tensor(node), ())) * node.option("num_layers") if node.op == "RNN" else 0


def _located(error: mx.MXNetError, facts: Facts, context: mx.Context) -> OperatorError:
    """MXNet's errors at binding seldom name a layer. Bind each by itself."""
    reason = mxnet_reason(error)
    for node in facts.operators:
        if named := re.search(rf"Error in operator {re.escape(node.name)}: (\[[\d:]+\] \S+ )?(.*)", str(error)):
            return OperatorError(f"Layer {node.name!r} ({node.op}) can't be bound: {named[2].rstrip(':')}: {reason}")
    for node in facts.operators:
        inputs = {f"input{slot}": tensor for slot, tensor in enumerate(node.inputs)}
        alone = Graph([Tensor(attrs.evolve(node, inputs=[variable(name) for name in inputs]))]).symbol()
        types = {name: facts.dtypes[tensor] for name, tensor in inputs.items()}
        shapes = {name: facts.shapes[tensor] for name, tensor in inputs.items() if tensor in facts.shapes}
        try:
            alone.simple_bind(
                context, "write" if node in facts.differentiated else "null", types, **as_keywords(shapes)
            )
        except RuntimeError as own:
            if reason in str(own):
                return OperatorError(f"Layer {node.name!r} ({node.op}) can't be bound: {reason}")
    return OperatorError(f"The graph can't be bound: {reason}")


class Plan:
    """The executor for one request. It borrows its working memory from `share`."""

    def __init__(self, device: Device, request: Request, share: mx.executor.Executor | None) -> None:
        model, context, params = device.model, device.context, device.params
        self.objective = model.objective(request, device.frozen)
        graph, probes = self.objective.graph, self.objective.probes
        known = model.shapes | dict(request.shapes)
        self._training, on_cpu = request.mode == "train", context.device_type == "cpu"
        check_dtypes(tensor_dtypes(graph, model.dtypes), context)
        sparse = has_sparse(graph)

        differentiated = [*device.grads, *probes.values()] if self._training else []
        setting = Setting(
            known, model.dtypes, params, differentiated, self._training, on_cpu, device.optimize, request.watched
        )
        self._on_device = reduces_on_device(context)
        if self._on_device:
            prepare_for_gpu(graph, setting)
        gammas = fixed_gammas(graph) if self._training else []
        lowered = lower(graph, setting, can_fuse=context == mx.cpu(0) and not sparse)  # MXNet fuses nowhere else.
        shapes, dtypes = tensor_shapes(graph, known), tensor_dtypes(graph, model.dtypes)
        check_sizes(shapes)
        nodes, symbol = graph.nodes(), graph.symbol()
        variables = {node.name: Tensor(node) for node in nodes if node.is_variable}
        buffers = lowered.constants | {
            name: mx.nd.zeros(shapes[tensor], context, dtypes[tensor], storage_type(tensor.node))
            for name, tensor in variables.items()
            if name not in params and name not in lowered.constants
        }

        self.trained = [name for name in variables if self._training and name in device.grads]
        self.grads = {name: device.grads[name] for name in self.trained}
        if sparse and self.grads:
            forms = {name: (shapes[tensor], dtypes[tensor]) for name, tensor in variables.items()}
            self.grads = sparse_gradients(graph, context, forms, self.grads)
        self._probes = {name: mx.nd.zeros_like(buffers[probe]) for name, probe in probes.items() if probe in buffers}
        grads = self.grads | {probes[name]: grad for name, grad in self._probes.items()}
        self.fused = lowered.fused
        try:
            with contextlib.nullcontext() if self.fused else private.unfused():
                self.executor = executor_on(symbol, context, params | buffers, grads, share)
        except mx.MXNetError as error:
            raise _located(error, Facts(graph, setting), context) from error

        self.random = any(map(is_random, nodes))
        self.custom = any(node.op == "Custom" for node in nodes)
        self.has_run = False  # Without an error
        dense = sum(array.size for array in buffers.values() if array.stype == "default")
        self.unshared_bytes = 4 * (sum(_workspace(node, shapes) for node in nodes) + dense)
        self._differentiates = bool(grads)
        self._inputs = [(name, buffers[name]) for name, _ in request.shapes if name in buffers]
        self._staged = {
            name: Staging(array)
            for name, array in self._inputs
            if on_cpu and self._training and not sparse and 0 < array.size <= _MOST_STAGED
        }
        self._masks = [(name, buffers[mask_name(name)]) for name in request.masked if mask_name(name) in buffers]
        self._padded_states = [
            (params[name], buffers[padded][: model.shapes[name][0]]) for padded, name in lowered.padded_states.items()
        ]
        self._outputs = [
            (slot, array, array.shape, array.dtype)
            for slot, array in zip(self.objective.slots, self.executor.outputs, strict=False)
        ]
        # BatchNorm sets a fixed gamma to 1, unless a rewrite has given it a copy.
        self._copied_gammas = [params[name] for name in set(gammas) - set(fixed_gammas(graph)) if name in params]
        self._sparse = sparse
        running = Graph.parse(self.executor.get_optimized_symbol()).nodes() if self.fused else nodes
        self._reordered = [params[name] for name in _convolved_weights(running) if on_cpu and name in params]
        self.single_thread = None
        if self._training and device.optimize and on_cpu and can_lower_threads() and rewrites.is_tiny(graph, shapes):
            written = [params[name] for name in self.trained] + list(grads.values())
            self.single_thread = SingleThread(device.thread_order_token, [array for _, array in self._inputs], written)

    def load(self, batch: Batch) -> None:
        for name, target in self._inputs:
            values = batch.arrays[name]
            if not isinstance(values, np.ndarray):
                values.copyto(target)
            elif name in self._staged:
                self._staged[name].write(values)
            elif self._sparse and target.stype != "default":
                mx.nd.array(values, dtype=values.dtype).tostype(target.stype).copyto(target)
            else:
                private.write(target, np.ascontiguousarray(values))
        for name, target in self._masks:
            private.write(target, np.ascontiguousarray(~np.ma.getmaskarray(batch.arrays[name]), np.float32))
        for state, padded in self._padded_states:
            state.copyto(padded)

    @functools.cached_property
    def _naming(self) -> Naming:
        return Naming.of(self.executor, Anatomy(self.objective.symbol))

    def listener(self, observer: Observer) -> Listener:
        """Show the inputs, and return a Listener that shows the coming pass."""
        listener = Listener(observer, self.executor, self._naming)
        listener.begin_forward()
        for name, array in self._inputs:
            if name in self._naming.shown.origins:
                listener.add(self._naming.shown.origins[name], array)
        return listener

    def forward(self) -> None:
        private.forward(self.executor, self._training)

    def backward(self) -> None:
        if self._differentiates and self.custom:
            with from_heads():
                private.backward(self.executor)
        elif self._differentiates:
            private.backward(self.executor)
        if self.objective.gradient_scale != 1:
            for grad in [*self.grads.values(), *self._probes.values()]:
                grad *= self.objective.gradient_scale
        for gamma in self._copied_gammas:
            gamma[:] = 1
        if self._padded_states:
            fence(self.executor.aux_arrays)
            for state, padded in self._padded_states:
                padded.copyto(state)

    def read(self) -> Values:
        """Copies of the pass's results: NumPy arrays or, on a GPU, NDArrays. The loss always comes to the host."""
        values: Values = {}
        for slot, array, shape, dtype in self._outputs:
            if self._sparse:
                array = array.tostype("default")
            stays = self._on_device and slot[0] != "totals"
            values[slot] = array.copy() if stays else private.read(array, shape, dtype)
        for name, grad in self._probes.items():
            values["gradient", name] = grad.copy() if self._on_device else grad.asnumpy()
        if not self._training:
            for weight in self._reordered:
                private.plain_layout(weight)
        return values
