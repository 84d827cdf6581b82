"""Cutting a batch into the devices' parts, and joining their results into those that one device would give."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from mxtrain.arrays import Array, to_numpy
from mxtrain.backends.device import DeviceRunner
from mxtrain.errors import InputError
from mxtrain.graph import batch_axis, reduction
from mxtrain.graph.batch_axis import Layout, Sized
from mxtrain.graph.masking import mask_name
from mxtrain.graph.nodes import Tensor
from mxtrain.graph.objective import OUT_GRAD, Request, Slot
from mxtrain.graph.reduction import Reduction, Term
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Task, Values
from mxtrain.params import as_ndarray
from mxtrain.runtime.devices import forget_errors

_TOLERANCE = 2e-3


class Joiner:
    """What a graph doesn't tell about a result is found by a trial on `device`, and remembered."""

    def __init__(self, device: DeviceRunner) -> None:
        self._device = device
        self._in_graph = functools.lru_cache(64)(functools.partial(_layouts_in_graph, device.model))
        self._layouts: dict[Hashable, Layout | None] = {}
        self._reductions: dict[Hashable, Reduction] = {}

    def part(self, batch: Batch, task: Task, start: int, stop: int) -> Batch:
        """A device's rows, with the gradients that are given for their outputs."""
        part = batch.part(start, stop)
        part.first_row = start
        for name in [name for name in batch.arrays if name.startswith(OUT_GRAD)]:
            slot, given = ("output", int(name.removeprefix(OUT_GRAD))), batch.arrays[name]
            if layout := self._layout(slot, [given], [batch.rows], batch, task):
                part.arrays[name] = layout.cut(given, batch.rows, start, stop)
            elif self._reduction(slot, batch, task) == "mean":
                part.arrays[name] = given * (part.rows / batch.rows)
        return part

    def joined(
        self, parts: Sequence[Outputs], whole: Outputs, factors: Sequence[float], batch: Batch, task: Task
    ) -> Values:
        """`whole` has the joint losses. `factors` are those that the devices' gradients still lack."""
        joined: Values = {}
        rows = [part.rows for part in parts]
        for slot in parts[0].values:
            pieces = [part.values[slot] for part in parts]
            if not isinstance(pieces[0], np.ndarray):
                pieces = [as_ndarray(piece, self._device.context) for piece in pieces]
            if slot[0] == "gradient":
                pieces = [piece * factor for piece, factor in zip(pieces, factors, strict=True)]
            if layout := self._layout(slot, pieces, rows, batch, task):
                joined[slot] = layout.join(_named(slot), pieces, rows)
            elif slot[0] == "gradient":
                joined[slot] = sum(pieces)
            elif (loss := _as_loss(pieces, parts, whole)) is not None:
                joined[slot] = pieces[0] * 0 + loss
            else:
                weights = reduction.weights(Term(""), self._reduction(slot, batch, task), rows)
                joined[slot] = sum(piece * weight for piece, weight in zip(pieces, weights, strict=True))
        return joined

    def _layout(
        self, slot: Slot, pieces: Sequence[Array], rows: Sequence[int], batch: Batch, task: Task
    ) -> Layout | None:
        if self._device.model.traced and (layout := self._in_graph(task.request(batch)).get(slot)):
            return layout

        def compared() -> tuple[Sized, Sized] | None:
            trial = self._trial(slot, batch, task)
            return (trial[0], trial[1]) if trial else None

        key = slot, task.mode, pieces[0].ndim
        if key not in self._layouts:
            self._layouts[key] = batch_axis.of_results(_named(slot), pieces, rows, batch.usual_axis, compared)
        return self._layouts[key]

    def _reduction(self, slot: Slot, batch: Batch, task: Task) -> Reduction:
        """For a result that has no batch axis."""
        if known := self._reductions.get((slot, task.mode)):
            return known
        fitting: list[Reduction] = []
        if trial := self._trial(slot, batch, task):
            (whole, _), *parts = trial
            fitting = reduction.decide(Term(""), whole, [p for p, _ in parts], [rows for _, rows in parts], _TOLERANCE)
        if not fitting and task.split and task.split.stated:
            fitting = [task.split.stated]
        if not fitting:
            raise InputError(
                f"{_named(slot)} has no batch axis, and is neither a sum nor a mean over the rows, so it can't be put "
                "together from the contexts' parts. Leave it out, use one context, or say which it is with reduction=."
            )
        if len(fitting) == 1:
            self._reductions[slot, task.mode] = fitting[0]
        return fitting[0]

    def _trial(self, slot: Slot, batch: Batch, task: Task) -> list[Sized]:
        """A result for a few rows, and for two parts of them. A gradient is laid out as its tensor is."""
        if slot[0] == "gradient":
            slot = "fetch", str(slot[1]).removesuffix("_backward")
        fetch = (str(slot[1]),) if slot[0] == "fetch" else ()
        trial = Task("predict" if task.mode == "predict" else "evaluate", fetch=fetch, trial=True)
        try:
            return [(to_numpy(self._device.run(own, trial).values[slot]), own.rows) for own in batch.sample()]
        except Exception:  # A net may take only one batch size, and a block can say so in any way.
            forget_errors()
            return []


def _named(slot: Slot) -> str:
    return f"Output {slot[1]}" if slot[0] == "output" else str(slot[1])


def _as_loss(pieces: Sequence[Array], parts: Sequence[Outputs], whole: Outputs) -> float | None:
    """The joint value of a single number that is, on each device, a term of the loss."""
    values = [to_numpy(piece).item() for piece in pieces] if pieces[0].size == 1 else []
    for index, loss in enumerate(whole.losses if values else ()):
        own = [part.losses[index] or 0.0 for part in parts]
        if loss and all(math.isclose(one, other, rel_tol=1e-5) for one, other in zip(own, values, strict=True)):
            return loss
    return None


def _layouts_in_graph(model: Model, request: Request) -> dict[Slot, Layout]:
    built, known = model.objective(request), model.shapes | dict(request.shapes)
    results = dict(zip(built.slots, built.graph.outputs, strict=False))
    sums = {node.inputs[1].node.name: Tensor(node) for node in built.graph.nodes() if node.op == "elemwise_add"}
    results |= {("gradient", name): sums[probe] for name, probe in built.probes.items()}
    axes = dict(request.example.axes if request.example else ())
    known |= {mask_name(name): known[name] for name in request.masked}
    axes |= {mask_name(name): axes[name] for name in request.masked}
    layouts = batch_axis.in_graph(built.graph, known, request.rows, tuple(axes.items()))
    return {slot: layouts[tensor] for slot, tensor in results.items() if tensor in layouts}
