"""The runner that computes a graph on MXNet's executors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection

import attrs
import mxnet as mx

from mxtrain.backends.device import DeviceRunner
from mxtrain.backends.mxnet.cache import Cache
from mxtrain.backends.mxnet.plan import Device, Plan
from mxtrain.backends.mxnet.rewrites import within_limit
from mxtrain.errors import mxnet_reason
from mxtrain.graph.nodes import PREFIX
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, OperatorError, Outputs, Task
from mxtrain.params import Arrays
from mxtrain.runtime import taps
from mxtrain.runtime.cpu import SingleThread
from mxtrain.runtime.devices import forget_errors


class ExecutorRunner(DeviceRunner):
    """Keeps an executor for each shape of batch that it has seen lately."""

    def __init__(self, model: Model, context: mx.Context, params: Arrays, optimize: bool) -> None:
        super().__init__(model, context, params)
        self._device = Device(model, context, params, optimize)
        self._cache = Cache(self._device)
        self._single_thread: SingleThread | None = None  # In force until the step ends

    def _follow_trainable(self, frozen: Collection[str]) -> None:
        self._device.grads, self._device.frozen = self.grads, frozen
        self._cache.clear()

    def launch(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        try:
            plan = self._cache.plan(request := task.request(batch))
            if plan.fused and not within_limit(batch.arrays.values()):  # Its kernels would drop a NaN.
                plan = self._cache.plan(attrs.evolve(request, watched=True))
        except OperatorError:
            raise
        except mx.MXNetError as error:
            raise OperatorError(f"The graph can't be bound: {mxnet_reason(error)}") from error
        try:
            self._queue(plan, batch, task)
        except mx.MXNetError as error:
            raise self._located(error, batch, task) from error
        return functools.partial(self._outputs, plan, batch, task)

    def _queue(self, plan: Plan, batch: Batch, task: Task) -> None:
        training = task.mode == "train"
        if training:
            self.grads.update(plan.grads)  # A plan may have found that some are sparse.
            self._statistics.take()
        if plan.random and task.seed:
            task.seed.apply()
        plan.load(batch)
        if plan.single_thread and not self._single_thread:
            self._single_thread = plan.single_thread
            plan.single_thread.begin()
        if not task.observers:
            self._compute(plan, training)
            return
        with contextlib.ExitStack() as listeners:
            for observer in task.observers:
                listeners.enter_context(plan.listener(observer))
            self._compute(plan, training)

    def _compute(self, plan: Plan, training: bool) -> None:
        plan.forward()
        if training:
            plan.backward()
            self._statistics.fence()

    def _outputs(self, plan: Plan, batch: Batch, task: Task) -> Outputs:
        try:
            values = plan.read()
            outputs = Outputs.of_graph(plan.objective.outline, values, batch.rows, plan.trained)
            if plan.custom or not plan.has_run:  # Bring out an error of the backward pass before any update.
                for array in [*plan.executor.outputs, *plan.grads.values()]:
                    array.wait_to_read()
                plan.has_run = True
        except mx.MXNetError as error:
            raise self._located(error, batch, task) from error
        return outputs

    def _located(self, error: mx.MXNetError, batch: Batch, task: Task) -> OperatorError:
        """MXNet's errors in a pass name no layer. Repeat the pass, and wait for each operator in turn."""
        failed: list[str] = []

        def wait_for(name: str, array: mx.nd.NDArray) -> None:
            try:
                array.wait_to_read()
            except mx.MXNetError:
                failed.append(name)

        forget_errors()
        self._cache.clear()
        with contextlib.suppress(mx.MXNetError):
            plan = Plan(self._device, attrs.evolve(task.request(batch), watched=True), None)
            with contextlib.closing(taps.Tap(plan.executor, wait_for)):
                plan.load(batch)
                plan.forward()
                if task.mode == "train" and not failed:
                    plan.backward()
        forget_errors()
        if not failed:
            return OperatorError(f"The pass failed: {mxnet_reason(error)}")
        name = next((name for name in failed if not name.startswith(PREFIX)), failed[0])
        nodes = [node for node in plan.objective.graph.nodes() if node.name and name.startswith(f"{node.name}_")]
        layer = max(nodes, key=lambda node: len(node.name), default=None)
        where = f"Layer {layer.name!r} ({layer.op})" if layer else f"The operator that computes {name}"
        direction = "backward" if "_backward" in name else "forward"
        return OperatorError(f"{where} failed in the {direction} pass: {mxnet_reason(error)}")

    def end_step(self) -> None:
        super().end_step()
        if self._single_thread:
            self._single_thread.end()
            self._single_thread = None
