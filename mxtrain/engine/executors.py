"""Executors for one context: built on demand for each request, cached, and sharing parameters and memory."""

from __future__ import annotations

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import mxnet as mx
import numpy as np

from mxtrain.engine.batches import Batch
from mxtrain.engine.binding import check_dtypes, executor_on
from mxtrain.engine.model import Model
from mxtrain.errors import InputError
from mxtrain.graph import objective, rewrites
from mxtrain.graph.masking import mask_name
from mxtrain.graph.nodes import Node, Tensor
from mxtrain.graph.objective import Request
from mxtrain.graph.shapes import tensor_dtypes, tensor_shapes
from mxtrain.params import Arrays
from mxtrain.runtime import private
from mxtrain.runtime.cpu import SingleThread, can_lower_threads, release_memory, vector_width

CACHE_SIZE = 32  # Executors kept for each context
CACHE_BYTES = 256 << 20  # Fewer are kept, but at least four, if what they can't share takes more than this
FUSED_CACHE_SIZE = 4  # Of those, the fused ones: each holds a copy of the weights

_RANDOM = ("Dropout", "Custom", "_random", "_sample", "_shuffle", "_image_random")


def _is_random(node: Node) -> bool:
    if node.op in ("RNN", "Dropout"):
        return node.option("p", 0.5 if node.op == "Dropout" else 0) > 0
    return node.op.startswith(_RANDOM) or node.option("act_type") == "rrelu" or bool(node.subgraphs)


class Plan:
    """One bound graph, and how to feed and read it."""

    def __init__(self, device: Device, request: Request, share: mx.executor.Executor | None) -> None:
        model, context = device.model, device.context
        self.objective = goal = objective.build(
            model.net, request, model.shapes, model.dtypes, model.labels, device.frozen, device.rescaled
        )
        graph, known = goal.graph, model.shapes | dict(request.shapes)
        shapes, dtypes = tensor_shapes(graph, known), tensor_dtypes(graph, model.dtypes)
        check_dtypes(dtypes, context)
        nodes = graph.nodes()
        convolutions = [node for node in nodes if node.op in ("Convolution", "Deconvolution")]
        self.random = any(map(_is_random, nodes))
        self.custom = any(node.op == "Custom" for node in nodes)
        self.fused = False
        mirrors: dict[str, str] = {}
        if request.mode == "train" and context.device_type == "cpu" and vector_width():
            rewrites.shield_concats(graph, shapes, vector_width())
            shapes, dtypes = tensor_shapes(graph, known), tensor_dtypes(graph, model.dtypes)
        if device.optimize and context.device_type == "cpu":
            mirrors = rewrites.pad_channels(graph, shapes, dtypes, vector_width()) if vector_width() else {}
            if not request.watched:  # A monitor must see the activation's own output.
                rewrites.pool_first(graph)
            shapes = tensor_shapes(graph, known)
            if request.mode != "train" and not request.watched and context == mx.cpu(0):
                self.fused = rewrites.prepare_fusion(graph, dtypes, [*device.params, *mirrors])

        variables = [Tensor(node) for node in graph.nodes() if node.is_variable]
        own = {
            t.node.name: mx.nd.zeros(shapes[t], context, dtypes.get(t, "float32"))
            for t in variables
            if t.node.name not in device.params
        }
        self.trained = [t.node.name for t in variables if request.mode == "train" and t.node.name in device.grads]
        self._probes = {name: mx.nd.zeros_like(own[probe]) for name, probe in goal.probes.items() if probe in own}
        grads = {name: device.grads[name] for name in self.trained} | {
            goal.probes[name]: grad for name, grad in self._probes.items()
        }
        with contextlib.nullcontext() if self.fused else private.unfused():
            self.executor = executor_on(graph.symbol(), context, device.params | own, grads, share)

        self._training = request.mode == "train"
        self._differentiates = bool(grads)
        self._inputs = [(name, own[name]) for name, _ in request.shapes if name in own]
        self._masks = [(name, own[mask_name(name)]) for name in request.masked if mask_name(name) in own]
        self._mirrors = [(device.params[name], own[twin][: model.shapes[name][0]]) for twin, name in mirrors.items()]
        self._outputs = [
            (slot, array, array.shape, array.dtype)
            for slot, array in zip(goal.slots, self.executor.outputs, strict=False)
        ]
        weights = [
            tensor.node.name
            for node in nodes
            if node in convolutions or node.op == "FullyConnected"
            for tensor in node.inputs[1:2]
        ]
        self._reordered = [
            device.params[name]
            for name in weights
            if convolutions and name in device.params and context.device_type == "cpu"
        ]

        # oneDNN's RNN has a workspace of its own, of about 80 numbers for each one that a layer puts out.
        workspaces = [
            80 * math.prod(shapes.get(Tensor(node), ())) * node.option("num_layers")
            for node in nodes
            if node.op == "RNN"
        ]
        self.unshared_bytes = 4 * (sum(workspaces) + sum(array.size for array in own.values()))
        self.single_thread = None
        if (
            self._training
            and device.optimize
            and context.device_type == "cpu"
            and can_lower_threads()
            and rewrites.is_tiny(graph, shapes)
        ):
            written = [device.params[name] for name in self.trained] + list(grads.values())
            self.single_thread = SingleThread(device.turn, [array for _, array in self._inputs], written)

    def load(self, batch: Batch) -> None:
        for name, target in self._inputs:
            values = batch.arrays[name]
            if isinstance(values, np.ndarray):
                private.write(target, np.ascontiguousarray(values))
            else:
                values.copyto(target)
        for name, target in self._masks:
            private.write(target, np.ascontiguousarray(~np.ma.getmaskarray(batch.arrays[name]), np.float32))
        for state, twin in self._mirrors:
            state.copyto(twin)

    def forward(self) -> None:
        private.forward(self.executor, self._training)

    def backward(self) -> None:
        try:
            if self._differentiates:
                private.backward(self.executor)
        except mx.MXNetError as error:
            if "head_gradient is required" not in str(error):
                raise
            raise InputError(
                "The net ends in a CustomOp that needs a gradient from above, so it is no loss head. Wrap that output "
                "in mx.sym.MakeLoss to train on it, or in mx.sym.BlockGrad to only read it."
            ) from None
        # The engine takes the passes for mere readers of the states that they write. Only a write waits for them.
        for state in self.executor.aux_arrays:
            state *= 1
        for state, twin in self._mirrors:
            twin.copyto(state)

    def read(self, on_device: bool) -> dict[tuple[str, Any], Any]:
        """Copies of the forward pass's results: NumPy arrays or, with `on_device`, NDArrays."""
        values = {
            slot: array.copy() if on_device else private.read(array, *layout) for slot, array, *layout in self._outputs
        }
        if not self._training:
            # Inference leaves weights in oneDNN's layout, in which `weight[:] = values` fails. Reading undoes that.
            for weight in self._reordered:
                private.host_view(weight)
        return values

    def read_probes(self, on_device: bool) -> dict[tuple[str, Any], Any]:
        scaled = {name: grad * self.objective.gradient_scale for name, grad in self._probes.items()}
        return {("gradient", name): grad if on_device else grad.asnumpy() for name, grad in scaled.items()}


class Device:
    """One context's parameters, gradients and executors."""

    def __init__(self, model: Model, context: mx.Context, params: Arrays, optimize: bool, rescaled: bool) -> None:
        self.model, self.context, self.params = model, context, params
        self.optimize, self.rescaled = optimize, rescaled
        self.grads: Arrays = {}
        self.turn = mx.nd.zeros(1, context)
        self.frozen: Collection[str] = ()
        self._plans: OrderedDict[Request, Plan] = OrderedDict()
        self._weights: list[bytes] = []  # What the fused executors were built from
        self._clear()

    def _clear(self) -> None:
        self._plans.clear()
        self._pool: mx.executor.Executor | None = None  # The executor whose memory the others borrow
        self._pool_size = self._borrowers = 0

    def train_only(
        self, names: Collection[str], frozen: Collection[str], gradient: Callable[[str], mx.nd.NDArray]
    ) -> None:
        self.grads = {name: self.grads[name] if name in self.grads else gradient(name) for name in names}
        self.frozen = frozen
        self._clear()

    def plan(self, request: Request) -> Plan:
        plan = self._plans.get(request)
        if plan is None:
            plan = self._build(request)
        if plan.fused and not self._weights_unchanged():
            stale = [key for key, other in self._plans.items() if other.fused]
            for key in stale:
                del self._plans[key]
            if request in stale:
                plan = self._build(request)
        self._plans[request] = plan
        self._plans.move_to_end(request)
        return plan

    def _build(self, request: Request) -> Plan:
        # A pool grows by whatever a borrower can't find in it, and never shrinks. So a larger request starts a
        # new one, and so does a long line of borrowers.
        size = sum(math.prod(shape) for _, shape in request.shapes)
        renews = request.mode == "train" and (size > self._pool_size or self._borrowers > 8 * CACHE_SIZE)
        plan = Plan(self, request, None if renews else self._pool)
        if renews:
            self._clear()
            self._pool, self._pool_size = plan.executor, size
        self._borrowers += 1
        fused = [key for key, other in self._plans.items() if other.fused]
        if plan.fused and len(fused) >= FUSED_CACHE_SIZE:
            del self._plans[fused[0]]
        while len(self._plans) >= CACHE_SIZE or (
            len(self._plans) > 3 and sum(kept.unshared_bytes for kept in (plan, *self._plans.values())) > CACHE_BYTES
        ):
            self._plans.popitem(last=False)
            release_memory()
        return plan

    def _weights_unchanged(self) -> bool:
        """Compare the weights, byte for byte, with what they were at the last call. Nothing else sees every write."""
        views = [private.host_view(array) for array in self.params.values()]
        if len(views) == len(self._weights) and all(
            old.startswith(new.data) for old, new in zip(self._weights, views, strict=True)
        ):
            return True
        self._weights.clear()
        self._weights.extend(view.tobytes() for view in views)
        return False
