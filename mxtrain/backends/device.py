"""What the runners on one context have in common."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence

import mxnet as mx
import numpy as np

from mxtrain.arrays import Shape
from mxtrain.graph.nodes import Graph
from mxtrain.graph.shapes import as_keywords
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Sums, Task, Workers
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays, assign
from mxtrain.runtime import private
from mxtrain.runtime.devices import Snapshot, all_finite


class DeviceRunner(abc.ABC):
    """A Runner on one context. `params` are the model's own arrays or, on further devices, copies."""

    def __init__(self, model: Model, context: mx.Context, params: Arrays) -> None:
        self.model, self.context, self.params = model, context, params
        self.grads: Arrays = {}
        self._statistics = Snapshot([params[name] for name in model.auxiliary])

    def train_only(self, names: Collection[str], frozen: Collection[str]) -> None:
        self.grads = {name: self.grads[name] if name in self.grads else self._new_gradient(name) for name in names}
        self._follow_trainable(frozen)

    def _new_gradient(self, name: str) -> mx.nd.NDArray:
        grad = self.model.gradient(name)
        if self.params is self.model.params:
            return grad
        return mx.nd.zeros(grad.shape, self.context, grad.dtype, grad.stype)

    @abc.abstractmethod
    def _follow_trainable(self, frozen: Collection[str]) -> None:
        """Follow a change of `grads`, and of the frozen parameters."""

    @abc.abstractmethod
    def launch(self, batch: Batch, task: Task) -> Callable[[], Outputs]:
        """Queue a pass, and return a function that waits for its outputs. Other devices can start meanwhile."""

    def end_step(self) -> None:
        self._statistics.drop()

    def run(self, batch: Batch, task: Task) -> Outputs:
        return self.launch(batch, task)()

    def all_finite(self, outputs: Outputs) -> bool:
        arrays = [self.grads[name] for name in outputs.trained]
        arrays += [self.params[name] for name in self.model.auxiliary]
        arrays += [array for (kind, _), array in outputs.values.items() if kind == "output"]
        return all_finite(arrays)

    def undo(self) -> None:
        self._statistics.restore()

    def add_gradients(self, sums: Sums, names: Sequence[str], factor: float) -> None:
        for name in names:
            grad = self.grads[name]
            term = (grad.astype("float32") if grad.dtype == np.float16 else grad) * factor
            sums[name] = sums[name] + term if name in sums else term

    def set_gradients(self, sums: Sums, names: Sequence[str], divisor: float, workers: Workers | None) -> None:
        totals = [sums[name] / divisor if name in sums else mx.nd.zeros_like(self.grads[name]) for name in names]
        if workers:
            statistics = {name: self.params[name] for name in self.model.auxiliary}
            dense = [total if total.stype == "default" else total.tostype("default") for total in totals]
            totals = workers.sum_arrays(dense + [state * workers.share for state in statistics.values()])
            assign(statistics, dict(zip(statistics, totals[len(names) :], strict=True)))
        for name, total in zip(names, totals, strict=False):
            total.astype(self.grads[name].dtype, copy=False).copyto(self.grads[name])

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        updater.update(self.params, {name: self.grads[name] for name in names})


def sparse_gradients(
    graph: Graph, context: mx.Context, forms: Mapping[str, tuple[Shape, np.dtype]], grads: Arrays
) -> Arrays:
    """`grads` in the storage types that MXNet infers for them, which only `simple_bind` reveals."""
    symbol = graph.symbol()
    shapes, dtypes = ({name: forms[name][part] for name in symbol.list_arguments()} for part in (0, 1))
    with private.unfused():
        inferred = symbol.simple_bind(context, dict.fromkeys(grads, "write"), dtypes, **as_keywords(shapes)).grad_dict
    return {
        name: grad if grad.stype == inferred[name].stype else inferred[name].as_in_context(grad.context)
        for name, grad in grads.items()
    }
