"""Sampling passes through executors: the user's own or a Module's."""

from __future__ import annotations

import logging
import re
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import attrs
import mxnet as mx
from mxnet.executor import Executor

from mxtrain.graph.nodes import Tensor
from mxtrain.monitor.anatomy import Anatomy, Entry
from mxtrain.monitor.records import Origin
from mxtrain.monitor.sample import Sample
from mxtrain.monitor.statistics import Shape
from mxtrain.params import as_ndarray
from mxtrain.runtime import taps

logger = logging.getLogger("mxtrain.monitor")


@attrs.frozen
class Plan:
    """What is known of one executor. It holds no reference to it."""

    shown: Anatomy  # The graph that records speak of
    running: Anatomy  # The graph that the executor runs
    gradients: Mapping[Entry, list[str]]
    shapes: Mapping[str, Shape] = {}  # For tensors that may be padded
    axes: Mapping[str, int | None] = {}  # The batch axis of each tensor, where it is known

    @classmethod
    def of(cls, executor: Executor, shown: Anatomy | None = None) -> Plan:
        running = Anatomy(executor.get_optimized_symbol())
        return cls(shown or running, running, running.gradient_entries(executor.debug_str()))


class Listener:
    """Names the tensors that one executor's callback delivers, and puts them into a sample."""

    def __init__(self, sample: Sample, executor: Executor, plan: Plan, lane: Hashable, lanes: int) -> None:
        self.sample, self.plan, self.lane, self.lanes = sample, plan, lane, lanes
        self.calls: Counter[str] = Counter()
        self.awaited: Counter[str] = Counter()  # The forward pass's outputs that are still to come
        self.expected: deque[tuple[str, str, int]] = deque()
        self.share = 1.0  # Of the batch's rows
        self.muted = False  # Until the next forward pass
        self.tap = taps.Tap(executor, self._receive)
        sample.cleanup.callback(self.tap.close)
        sample.finishers.append(self.tap.reraise)

    def begin_forward(self) -> None:
        self.muted = False
        self.calls.clear()
        self.expected.clear()
        running = self.plan.running
        self.awaited = Counter(running.outputs)
        # MXNet fails when asked for the inputs of control flow.
        plain = running.nodes and not any(node.op in ("_foreach", "_while_loop", "_cond") for node in running.nodes)
        if self.sample.settings.operator_inputs and plain:
            for node in running.nodes:
                for slot, tensor in enumerate(node.inputs):
                    if tensor.node.is_variable:  # MXNet announces a variable, and then the input that it is.
                        self.expected.append((tensor.node.name, "", 0))
                    self.expected.append((f"{node.name}_", node.name, slot))
            self.tap.show_inputs(until=running.name(Tensor(running.nodes[-1])))

    def add(self, origin: Origin, array: mx.nd.NDArray, shaped_like: str) -> None:
        if not self.muted:
            axis = self.plan.axes.get(shaped_like, 0)
            if axis is None and origin.kind != "gradient":  # With no batch axis, it is taken for a mean over the rows.
                array = array * self.share
            self.sample.add(origin, array, self.lane, self.lanes, self.plan.shapes.get(shaped_like), axis)

    def _receive(self, name: str, array: mx.nd.NDArray) -> None:
        shown = self.plan.shown
        if self.awaited[name]:
            self.awaited[name] -= 1
            if name in shown.origins:
                self.add(shown.origins[name], array, name)
        elif self.expected and name.startswith(self.expected[0][0]):
            _, layer, slot = self.expected.popleft()
            if layer in shown.by_name and name not in shown.origins and slot < len(shown.by_name[layer].inputs):
                source = shown.name(shown.by_name[layer].inputs[slot])
                kind = "input" if shown.origins[source].kind == "input" else "activation"
                self.add(attrs.evolve(shown.origins[source], name=name, kind=kind, op="", inputs=()), array, source)
        else:
            for source in self.plan.gradients.get(self._entry(name), ()):
                if source in shown.gradients and self.sample.wants(f"{source}_backward"):
                    self.add(shown.gradients[source], array, source)

    def _entry(self, name: str) -> Entry:
        """Older operators name a backward node's outputs after their inputs, so their calls are counted."""
        node = "sum_grad" if name == "sum_grad_output" else re.sub(r"(.*_backward)_.*", r"\1", name)
        count = self.calls[node]
        self.calls[node] += 1
        if node == "sum_grad":
            return node, count, 0
        if numbered := re.fullmatch(r"(.*)_output(\d*)", name):
            custom = numbered[1] in self.plan.running.custom
            return numbered[1] + "_backward" * custom, 0, int(numbered[2] or 0)
        return node, 0, count


class ExecutorTargets:
    """The executors that a Monitor is installed on. It keeps none of them alive."""

    def __init__(self) -> None:
        self.sample: Sample | None = None
        self._installed: weakref.WeakKeyDictionary[Executor, Plan | None] = weakref.WeakKeyDictionary()
        self._contexts: set[mx.Context] = set()
        self._listeners: dict[Executor, Listener] = {}
        self._wrappers = {"forward": self._forward, "backward": self._backward, "reshape": self._reshape}
        self._warned = False

    def __contains__(self, executor: Any) -> bool:
        return isinstance(executor, Executor) and executor in self._installed

    def __len__(self) -> int:
        return len(self._installed)

    def add(self, executor: Executor) -> None:
        if executor not in self._installed:
            self._installed[executor] = None
            self._contexts.add(executor.outputs[0].context)
            for method, wrapper in self._wrappers.items():
                taps.intercept(executor, method, wrapper)

    def remove(self) -> None:
        for executor in list(self._installed):
            for method, wrapper in self._wrappers.items():
                taps.release(executor, method, wrapper)
        self._installed.clear()
        self._contexts.clear()

    def start(self, sample: Sample) -> None:
        self.sample = sample
        sample.cleanup.callback(self._stop)
        sample.finishers.append(self._add_idle)

    def _stop(self) -> None:
        self.sample, self._listeners = None, {}

    def _add_idle(self) -> None:
        """If nothing ran, the arguments and states are still there to report."""
        if self.sample and not self._listeners:
            for executor in list(self._installed):
                self._add_arguments(self.sample, executor, False, {})

    def _plan(self, executor: Executor) -> Plan:
        plan = self._installed[executor] = self._installed[executor] or Plan.of(executor)
        if not self._warned and any(node.op.startswith(("_sg_", "_Fused")) for node in plan.running.nodes):
            self._warned = True
            logger.warning(
                "MXNet fused operators of this executor, so some inner tensors are missing or renamed. "
                "To see them all, bind it with mxtrain.bind, or set MXNET_SUBGRAPH_BACKEND=NONE before binding."
            )
        return plan

    def _arguments(self, executor: Executor) -> list[tuple[str, bool, mx.nd.NDArray | None]]:
        """Each argument's name, whether it is a weight, and its gradient if it has a meaningful one."""
        anatomy, inputs = self._plan(executor).running, getattr(executor, "input_names", None)
        arguments = []
        for name in executor.arg_dict:
            gradient = executor.grad_dict[name] if executor.grad_arrays and name in anatomy.gradients else None
            weight = name not in inputs if inputs is not None else anatomy.is_weight(name, gradient is not None)
            arguments.append((name, weight, gradient if taps.computes_gradient(executor, name) else None))
        return arguments

    def _add_arguments(self, sample: Sample, executor: Executor, training: bool, given: Mapping[str, Any]) -> None:
        lane = executor.outputs[0].context
        for name, weight, gradient in self._arguments(executor):
            array = as_ndarray(given[name], lane) if name in given else executor.arg_dict[name]
            if weight:
                sample.track(name, "weight", executor.arg_dict[name], lane, training and gradient is not None)
            else:
                sample.add(Origin(name, "input", name), array, lane, len(self._contexts))
        for name, array in executor.aux_dict.items():
            sample.track(name, "state", array, lane)

    def _listener(self, sample: Sample, executor: Executor) -> Listener:
        if executor not in self._listeners:
            lane, lanes = executor.outputs[0].context, len(self._contexts)
            self._listeners[executor] = Listener(sample, executor, self._plan(executor), lane, lanes)
        return self._listeners[executor]

    def _forward(self, executor: Executor, call: Callable[..., Any], is_train: bool = False, **inputs: Any) -> Any:
        if not self.sample:
            return call(is_train, **inputs)
        self._add_arguments(self.sample, executor, is_train, inputs)
        listener = self._listener(self.sample, executor)
        listener.begin_forward()
        outputs = call(is_train, **inputs)
        listener.tap.reraise()
        return outputs

    def _backward(self, executor: Executor, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not self.sample:
            return call(*args, **kwargs)
        listener = self._listener(self.sample, executor)
        listener.calls.clear()
        listener.awaited.clear()
        listener.tap.show_inputs(None)
        call(*args, **kwargs)
        listener.tap.reraise()
        for name, weight, gradient in reversed(self._arguments(executor)):
            if gradient is not None:
                origin = listener.plan.shown.gradient(Origin.parameter(name, "weight" if weight else "input"))
                self.sample.add(origin, gradient, listener.lane, listener.lanes, axis=None if weight else 0)
        return None

    def _reshape(self, executor: Executor, call: Callable[..., Executor], *args: Any, **kwargs: Any) -> Executor:
        reshaped = call(*args, **kwargs)
        self.add(reshaped)
        return reshaped
