"""Sampling executors, and so Modules."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
from mxnet.executor import Executor

from mxtrain.backends.mxnet.listener import Listener, Naming
from mxtrain.graph.anatomy import Anatomy, Origin
from mxtrain.monitor.sample import Sample
from mxtrain.monitor.targets.reminder import Reminder
from mxtrain.params import as_ndarray
from mxtrain.runtime import taps
from mxtrain.runtime.contexts import computed_by_torch

logger = logging.getLogger("mxtrain.monitor")


def _listener_class(context: mx.Context) -> Callable[..., Any]:
    if not computed_by_torch(context):
        return Listener
    from mxtrain.backends.torch.context.executor import CardListener

    return CardListener


class ExecutorTargets:
    """The executors that a Monitor is installed on. It keeps none of them alive."""

    def __init__(self, reminder: Reminder) -> None:
        self._reminder = reminder
        self.sample: Sample | None = None
        self._installed: weakref.WeakKeyDictionary[Executor, Naming | None] = weakref.WeakKeyDictionary()
        self._contexts: set[mx.Context] = set()
        self._listeners: dict[Executor, Listener] = {}
        self._wrappers: dict[str, Callable[..., object]] = {
            "forward": self._forward,
            "backward": self._backward,
            "reshape": self._reshape,
        }
        self._warned = False

    def __contains__(self, executor: object) -> bool:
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

    def _naming(self, executor: Executor) -> Naming:
        naming = self._installed[executor]
        if naming is None:
            shown = getattr(executor, "shown_symbol", None)
            naming = self._installed[executor] = Naming.of(executor, None if shown is None else Anatomy(shown))
        if not self._warned and any(node.op.startswith(("_sg_", "_Fused")) for node in naming.running.nodes):
            self._warned = True
            logger.warning(
                "MXNet fused operators of this executor, so some inner tensors are missing or renamed. "
                "To see them all, bind it with mxtrain.bind, or set %s before binding.",
                "MXNET_USE_FUSION=0"
                if executor.outputs[0].context.device_type == "gpu"
                else "MXNET_SUBGRAPH_BACKEND=NONE",
            )
        return naming

    def _arguments(self, executor: Executor) -> list[tuple[str, bool, mx.nd.NDArray | None]]:
        """Each argument's name, whether it is a weight, and its gradient if it has a meaningful one."""
        anatomy, inputs = self._naming(executor).running, getattr(executor, "input_names", None)
        arguments = []
        for name in executor.arg_dict:
            gradient = executor.grad_dict[name] if executor.grad_arrays and name in anatomy.gradients else None
            weight = name not in inputs if inputs is not None else anatomy.is_weight(name, gradient is not None)
            arguments.append((name, weight, gradient if taps.computes_gradient(executor, name) else None))
        return arguments

    def _add_arguments(self, sample: Sample, executor: Executor, training: bool, given: Mapping[str, object]) -> None:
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
            listener = _listener_class(lane)(sample, executor, self._naming(executor), lane, lanes)
            self._listeners[executor] = listener
            sample.cleanup.callback(listener.close)
            sample.finishers.append(listener.reraise)
        return self._listeners[executor]

    def _forward(
        self, executor: Executor, call: Callable[..., object], is_train: bool = False, **inputs: object
    ) -> object:
        if not self.sample:
            self._reminder.note_pass(is_train)
            return call(is_train, **inputs)
        self._add_arguments(self.sample, executor, is_train, inputs)
        listener = self._listener(self.sample, executor)
        listener.begin_forward()
        outputs = call(is_train, **inputs)
        listener.reraise()
        return outputs

    def _backward(self, executor: Executor, call: Callable[..., None], *args: object, **kwargs: object) -> None:
        if not self.sample:
            return call(*args, **kwargs)
        listener = self._listener(self.sample, executor)
        listener.begin_backward()
        call(*args, **kwargs)
        listener.reraise()
        for name, weight, gradient in reversed(self._arguments(executor)):
            if gradient is not None:
                origin = listener.naming.shown.gradient(Origin.parameter(name, "weight" if weight else "input"))
                self.sample.add(origin, gradient, listener.lane, listener.lanes, axis=None if weight else 0)
        return None

    def _reshape(self, executor: Executor, call: Callable[..., Executor], *args: object, **kwargs: object) -> Executor:
        reshaped = call(*args, **kwargs)
        self.add(reshaped)
        return reshaped
