"""A runner on several devices, whose results look like those of one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array
from mxtrain.backends.device import DeviceRunner
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.masking import mask_name
from mxtrain.graph.nodes import Tensor
from mxtrain.graph.objective import Request, Slot
from mxtrain.graph.rows import Place, row_places
from mxtrain.graph.shapes import Shape, named_shapes, tensor_shapes
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Observer, Outputs, Sums, Task, Values, Workers
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays, as_ndarray


class Replicas:
    """Splits each batch by rows. The first device holds the parameters, and gets the sum of the gradients."""

    def __init__(self, devices: Sequence[DeviceRunner]) -> None:
        self._devices, self._first = devices, devices[0]
        self._model = self._first.model
        self.params: Arrays = self._first.params
        self.grads: Arrays = self._first.grads
        self._layouts = functools.lru_cache(64)(functools.partial(_layouts, self._model))

    def train_only(self, names: Collection[str], frozen: Collection[str]) -> None:
        for device in self._devices:
            device.train_only(names, frozen)
        self.grads = self._first.grads

    def run(self, batch: Batch, task: Task) -> Outputs:
        count = min(len(self._devices), batch.rows)
        if count == 1:
            return self._first.run(batch, task)
        for device in self._devices[1:count]:
            for name, array in self.params.items():
                array.copyto(device.params[name])
        edges = [-(-batch.rows * index // count) for index in range(count + 1)]
        axes = _tensor_axes(self._model, batch, task) if task.observers else {}
        tasks, launched = [], []
        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            share = (stop - start) / batch.rows
            lanes = [_Lane(observer, index, count, share, axes) for observer in task.observers]
            tasks.append(attrs.evolve(task, scaling=attrs.evolve(task.scaling, share=share), observers=lanes))
            launched.append(self._devices[index].launch(attrs.evolve(batch.part(start, stop), whole=batch), tasks[-1]))
        parts = [wait() for wait in launched]

        outline, weight = parts[0].outline, sum(part.weight for part in parts)
        shares = [part.weight / (weight or 1) for part in parts]
        loss = None
        if parts[0].loss is not None:
            loss = sum((part.loss or 0.0) * (1 if outline.sums else share) for part, share in zip(parts, shares))
        trained = list(dict.fromkeys(name for part in parts for name in part.trained))
        if task.mode == "train":
            factors = [own.scaling.of_device(share, outline.gradient_sums) for own, share in zip(tasks, shares)]
            self._sum_gradients(trained, parts, factors)
            self._average_statistics(parts, batch.rows)
        return Outputs(outline, self._joined(parts, shares, batch, task), batch.rows, loss, weight, trained)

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

    def _joined(self, parts: Sequence[Outputs], shares: Sequence[float], batch: Batch, task: Task) -> Values:
        joined: Values = {}
        for slot, first in parts[0].values.items():
            on_host = isinstance(first, np.ndarray)
            pieces = [part.values[slot] for part in parts]
            pieces = pieces if on_host else [as_ndarray(piece, self._first.context) for piece in pieces]
            if self._model.traced:
                shape, place = self._layouts(task.request(batch))[slot]
                axis = _first_difference(shape, first.shape)
                if place and shape[place.axis] > place.run * batch.rows:  # Flattened time-major rows
                    rounds = shape[place.axis] // (place.run * batch.rows) * math.prod(shape[: place.axis])
                    pieces = [piece.reshape((rounds, -1)) for piece in pieces]
                    joined[slot] = _concatenated(pieces, 1).reshape(shape)
                    continue
            else:
                axis = _likely_batch_axis(pieces, [part.rows for part in parts], next(iter(batch.axes.values())))
            if axis is not None:
                joined[slot] = _concatenated(pieces, axis)
            elif slot[0] == "gradient" or (parts[0].outline.sums and slot[0] == "output"):
                joined[slot] = sum(pieces)
            else:  # It has no batch axis, so it is taken to be a mean over the batch.
                joined[slot] = sum(piece * share for piece, share in zip(pieces, shares, strict=True))
        return joined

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


def _first_difference(one: Shape, other: Shape) -> int | None:
    return next((axis for axis, (size, own) in enumerate(zip(one, other, strict=False)) if size != own), None)


def _concatenated(pieces: Sequence[Array], axis: int) -> Array:
    return np.concatenate(pieces, axis) if isinstance(pieces[0], np.ndarray) else mx.nd.concat(*pieces, dim=axis)


def _layouts(model: Model, request: Request) -> dict[Slot, tuple[Shape, Place | None]]:
    """The shapes that the results would have on one device, and where their rows would lie."""
    built = model.objective(request)
    known = model.shapes | dict(request.shapes)
    shapes = tensor_shapes(built.graph, known)
    results = dict(zip(built.slots, built.graph.outputs, strict=False))
    sums = {node.inputs[1].node.name: Tensor(node) for node in built.graph.nodes() if node.op == "elemwise_add"}
    results |= {("gradient", name): sums[probe] for name, probe in built.probes.items()}
    axes = dict(request.example.axes if request.example else ())
    known |= {mask_name(name): known[name] for name in request.masked}
    axes |= {mask_name(name): axes[name] for name in request.masked}
    places = row_places(built.graph, known, request.rows, tuple(axes.items()))
    return {slot: (shapes[tensor], places.get(tensor)) for slot, tensor in results.items()}


def _likely_batch_axis(pieces: Sequence[Array], rows: Sequence[int], usual: int) -> int | None:
    """With no graph to ask: an axis that is as long as each device's rows or, failing that, a multiple of them."""
    axes = sorted(range(pieces[0].ndim), key=lambda axis: axis != usual)
    ratios = {axis: {piece.shape[axis] / count for piece, count in zip(pieces, rows, strict=True)} for axis in axes}
    exact = [axis for axis in axes if ratios[axis] == {1}]
    multiple = [axis for axis in axes if len(ratios[axis]) == 1 and min(ratios[axis]).is_integer()]
    uneven = [axis for axis in axes if len({piece.shape[axis] for piece in pieces}) > 1]
    return next(iter(uneven + exact + multiple), None)


def _tensor_axes(model: Model, batch: Batch, task: Task) -> dict[str, int | None]:
    """The batch axis of each tensor of a graph: the one that shrinks with the batch."""
    if not model.traced:
        return {}
    request = task.request(batch)
    whole = model.shapes | dict(request.shapes)
    part = model.shapes | dict(task.request(batch.part(0, batch.rows - 1)).shapes)
    if task.mode == "predict":
        symbol = model.net.forward(batch.key)
    else:
        symbol = model.net.with_loss(batch.key, whole, request.masked, task.mode)[0]
    larger, smaller = named_shapes(symbol, whole), named_shapes(symbol, part)
    return {name: _first_difference(larger[name], smaller[name]) for name in larger.keys() & smaller.keys()}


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
        shape: Shape | None = None,
        axis: int | None = 0,
    ) -> None:
        axis = self.axes.get(origin.source or origin.name, axis)
        if axis is None and origin.kind != "gradient":  # With no batch axis, it is taken for a mean over the rows.
            array = array * self.share
        self.observer.add(origin, array, self.index, self.count, shape, axis)
