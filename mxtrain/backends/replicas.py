"""A runner on several devices, whose results look like those of one."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence

import attrs
import mxnet as mx

from mxtrain.backends.device import DeviceRunner
from mxtrain.backends.joining import Joiner
from mxtrain.graph import batch_axis
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.objective import Request
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Observer, Outputs, Split, Sums, Task, Workers
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays


class Replicas:
    """Splits each batch by rows. The first device holds the parameters, and gets the sum of the gradients."""

    def __init__(self, devices: Sequence[DeviceRunner]) -> None:
        self._devices, self._first = devices, devices[0]
        self._model = self._first.model
        self.params: Arrays = self._first.params
        self.grads: Arrays = self._first.grads
        self._joiner = Joiner(self._first)

    def train_only(self, names: Collection[str], frozen: Collection[str]) -> None:
        for device in self._devices:
            device.train_only(names, frozen)
        self.grads = self._first.grads

    def run(self, batch: Batch, task: Task) -> Outputs:
        count = min(len(self._devices), batch.rows)
        if count == 1 or task.trial or task.split is None:
            return self._first.run(batch, task)
        split, term = task.split, (task.scaling.only or (0,))[0]  # The terms of one pass are all joined in one way.
        sums = split.reductions[term : term + 1] == ("sum",)
        for device in self._devices[1:count]:
            for name, array in self.params.items():
                array.copyto(device.params[name])
        edges = [-(-batch.rows * index // count) for index in range(count + 1)]
        axes = _tensor_axes(self._model, task.request(batch)) if task.observers else {}
        shares, launched = [], []
        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            part = self._joiner.part(batch, task, start, stop)
            shares.append(1.0 if sums else part.rows / batch.rows)
            lanes = [_Lane(observer, index, count, part.rows / batch.rows, axes) for observer in task.observers]
            own = attrs.evolve(task, scaling=attrs.evolve(task.scaling, share=shares[-1]), observers=lanes)
            launched.append(self._devices[index].launch(part, own))
        parts = [wait() for wait in launched]

        # A device's number of valid positions is known only after its pass.
        weights = shares if task.scaling.rescaled else split.weights(term, parts)
        factors = [weight / share for weight, share in zip(weights, shares, strict=True)]
        outputs = Outputs(parts[0].outline, {}, batch.rows, *_joined_losses(split, parts))
        outputs.values = self._joiner.joined(parts, outputs, factors, batch, task)
        outputs.trained = list(dict.fromkeys(name for part in parts for name in part.trained))
        if task.mode == "train":
            self._sum_gradients(outputs.trained, parts, factors)
            self._average_statistics(parts, batch.rows)
        return outputs

    def _sum_gradients(self, names: Sequence[str], parts: Sequence[Outputs], factors: Sequence[float]) -> None:
        terms: dict[str, list[mx.nd.NDArray]] = {name: [] for name in names}
        for device, part, factor in zip(self._devices, parts, factors, strict=False):
            for name in part.trained:
                grad = device.grads[name].as_in_context(self._first.context)
                terms[name].append(grad if abs(factor - 1) < 1e-12 else grad * factor)
        for name, grads in terms.items():
            mx.nd.add_n(*grads).copyto(self.grads[name])

    def _average_statistics(self, parts: Sequence[Outputs], rows: int) -> None:
        for name in self._model.auxiliary:
            state = self.params[name]
            changes = [
                (device.params[name].as_in_context(state.context) - state) * (part.rows / rows)
                for device, part in zip(self._devices[1:], parts[1:], strict=False)
            ]
            state += mx.nd.add_n(*changes)

    def all_finite(self, outputs: Outputs) -> bool:
        return self._first.all_finite(outputs)

    def undo(self) -> None:
        self._first.undo()

    def add_gradients(self, sums: Sums, names: Sequence[str], factor: float) -> None:
        self._first.add_gradients(sums, names, factor)

    def set_gradients(self, sums: Sums, names: Sequence[str], divisor: float, workers: Workers | None) -> None:
        self._first.set_gradients(sums, names, divisor, workers)

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        self._first.update(updater, names)

    def end_step(self) -> None:
        for device in self._devices:
            device.end_step()


def _joined_losses(split: Split, parts: Sequence[Outputs]) -> tuple[list[float | None], list[float | None]]:
    losses: list[float | None] = []
    for index, values in enumerate(zip(*(part.losses for part in parts), strict=True)):
        weights = split.weights(index, parts)
        losses.append(None if None in values else sum(w * value for w, value in zip(weights, values, strict=True)))
    counts = zip(*(part.counts for part in parts), strict=True)
    return losses, [None if None in own else sum(own) for own in counts]


def _tensor_axes(model: Model, request: Request) -> dict[str, int | None]:
    if not model.traced or request.example is None:
        return {}
    shapes = model.shapes | dict(request.shapes)
    return batch_axis.by_name(model.graph_for(request)[0], shapes, request.rows, request.example.axes)


@attrs.frozen
class _Lane:
    """Shows an Observer one device's part of each tensor."""

    observer: Observer
    index: int
    count: int
    share: float
    axes: Mapping[str, int | None]

    @property
    def operator_inputs(self) -> bool:
        return self.observer.operator_inputs

    def wants(self, name: str) -> bool:
        return self.observer.wants(name)

    def add(
        self,
        origin: Origin,
        array: mx.nd.NDArray,
        lane: Hashable = 0,
        lanes: int = 1,
        axis: int | None = 0,
    ) -> None:
        axis = self.axes.get(origin.source or origin.name, axis)
        if axis is None and origin.kind != "gradient":  # With no batch axis, it is taken for a mean over the rows.
            array = array * self.share
        self.observer.add(origin, array, self.index, self.count, axis)
