"""Everything that a Monitor gathers between one `tic` and its `toc`."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Shape
from mxtrain.errors import InputError
from mxtrain.graph.anatomy import Origin
from mxtrain.monitor.records import Record, Stats
from mxtrain.monitor.statistics import Meter, Pending, private_copy, resolve
from mxtrain.runtime.taps import same_memory


@attrs.frozen
class Settings:
    pattern: re.Pattern[str]
    stat_func: Callable[[mx.nd.NDArray], object] | None = None
    bins: int = 0
    operator_inputs: bool = False
    meter: Meter = attrs.field(factory=Meter)


@attrs.define
class _Reading:
    origin: Origin
    shown: bool
    parts: list[mx.nd.NDArray] = attrs.field(factory=list)  # One from each device, until all have come
    axis: int | None = 0
    shape: Shape = ()
    stats: Stats | Pending = Stats(0)
    value: list[object] | None = None  # Holds what stat_func returned
    scales: tuple[Stats | Pending, ...] = ()  # For an update: the weight before it


@attrs.define
class _Parameter:
    origin: Origin
    array: mx.nd.NDArray
    lane: Hashable
    before: mx.nd.NDArray | None = None


def _joined(parts: list[mx.nd.NDArray], axis: int | None) -> mx.nd.NDArray:
    """What one device would have held: the slices' rows along `axis` or, with no axis, their sum."""
    parts = [part.as_in_context(parts[0].context) for part in parts]
    uneven = [index for index, sizes in enumerate(zip(*(part.shape for part in parts))) if len(set(sizes)) > 1]
    if len(uneven) > (axis is not None) or len({part.ndim for part in parts}) > 1:
        return mx.nd.concat(*(part.reshape(-1) for part in parts), dim=0)
    return mx.nd.add_n(*parts) if axis is None else mx.nd.concat(*parts, dim=uneven[0] if uneven else axis)


def _as_numbers(value: object, name: str) -> Any:
    if isinstance(value, list | tuple):
        return [_as_numbers(item, name) for item in value]
    if isinstance(value, mx.nd.NDArray):
        value = value.asnumpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.item() if value.size == 1 else value
    if isinstance(value, numbers.Real):
        return value
    raise InputError(f"stat_func returned {value!r:.60} for {name}. It must return an NDArray, a number or a list.")


def _norm(stats: Stats) -> float:
    """The stock Monitor's value: the norm over the square root of the size."""
    return math.nan if stats.nan else math.inf if stats.inf else stats.rms


class Sample:
    """Reduces tensors as they come, since MXNet reuses their memory.

    A lane is one device's share of a batch. Tensors of one name from several lanes become one record.
    """

    def __init__(self, step: int, settings: Settings, checking: bool = False) -> None:
        self.step, self.settings = step, settings
        self.checking = checking  # Measure every tensor, whatever the pattern, to find the first bad one.
        self.cleanup = contextlib.ExitStack()
        self.finishers: list[Callable[[], None]] = []
        self.cleanup.callback(self.finishers.clear)  # They refer back to the sample, which would keep its arrays.
        self._readings: dict[tuple[str, int], _Reading] = {}
        self._seen: Counter[tuple[str, Hashable]] = Counter()
        self._parameters: dict[str, list[_Parameter]] = {}
        self._error: Exception | None = None

    @property
    def operator_inputs(self) -> bool:
        return self.settings.operator_inputs

    def shows(self, name: str) -> bool:
        return bool(self.settings.pattern.match(name))

    def wants(self, name: str) -> bool:
        return self.checking or self.shows(name)

    def add(
        self,
        origin: Origin,
        array: mx.nd.NDArray,
        lane: Hashable = 0,
        lanes: int = 1,
        axis: int | None = 0,
    ) -> None:
        """Take a tensor. The lanes' parts are joined along `axis`, or without one added."""
        if not self.wants(origin.name):
            return
        self._seen[origin.name, lane] += 1
        key = origin.name, self._seen[origin.name, lane]
        while key in self._readings and not self._readings[key].parts:  # Complete, so this is another target's.
            key = origin.name, key[1] + 1
        reading = self._readings.setdefault(key, _Reading(origin, self.shows(origin.name), axis=axis))
        with mx.autograd.pause():
            if lanes == 1:
                self._reduce(reading, array)
                return
            reading.parts.append(private_copy(array))
            if len(reading.parts) == lanes:
                self._reduce(reading, _joined(reading.parts, axis))

    def _reduce(self, reading: _Reading, array: mx.nd.NDArray) -> None:
        bins = self.settings.bins if reading.shown else 0
        reading.parts, reading.shape = [], array.shape
        reading.stats = self.settings.meter.measure(array, reading.origin.op, bins)
        if self.settings.stat_func and reading.shown and reading.origin.kind != "update" and not self._error:
            try:
                reading.value = [self.settings.stat_func(private_copy(array))]
            except Exception as error:  # Kept for `toc`, so that the step is not left half done.
                self._error = error

    def track(self, name: str, kind: str, array: mx.nd.NDArray, lane: Hashable = 0, training: bool = False) -> None:
        """Report a weight or state when the sample ends, and with `training` how far it has moved by then."""
        known = self._parameters.setdefault(name, [])
        if known and known[0].lane != lane:
            return
        parameter = next((other for other in known if same_memory(other.array, array)), None)
        with mx.autograd.pause():
            if parameter is None:
                parameter = _Parameter(Origin.parameter(name, kind), array, lane)
                known.append(parameter)
                if self.checking:
                    reading = self._readings[name, -len(known)] = _Reading(parameter.origin, shown=False)
                    self._reduce(reading, array)
            if training and parameter.before is None and self.shows(f"{name}_update"):
                parameter.before = private_copy(array)

    def _add_parameter(self, parameter: _Parameter) -> None:
        self.add(parameter.origin, parameter.array)
        if parameter.before is not None:
            origin = Origin(f"{parameter.origin.name}_update", "update", parameter.origin.layer)
            reading = _Reading(origin, True, scales=(self.settings.meter.measure(parameter.before),))
            self._reduce(reading, mx.nd.elemwise_sub(parameter.array, parameter.before, out=parameter.before))
            self._readings[origin.name, len(self._readings)] = reading

    def finish(self) -> tuple[list[Record], list[tuple[Origin, Stats]]]:
        """The records, and every measured tensor in the order of computation."""
        with self.cleanup, mx.autograd.pause():
            for finisher in self.finishers:
                finisher()
            for reading in self._readings.values():
                if reading.parts:
                    self._reduce(reading, _joined(reading.parts, reading.axis))
            if any(known[0].origin.kind == "state" and self.wants(name) for name, known in self._parameters.items()):
                mx.nd.waitall()  # An executor writes running statistics without telling the engine.
            for known in self._parameters.values():
                for parameter in known:
                    self._add_parameter(parameter)
        if self._error:
            raise self._error
        readings = list(self._readings.values())
        results = iter(resolve([result for reading in readings for result in (reading.stats, *reading.scales)]))
        records, trace = [], []
        for reading in readings:
            origin, stats = reading.origin, next(results)
            value = _norm(stats)
            if reading.scales:  # A weight that starts at zero is compared with what it became.
                value = value / (_norm(next(results)) or value or 1)
            elif reading.value:
                value = _as_numbers(reading.value[0], origin.name)
            if not reading.scales:
                trace.append((origin, stats))
            if reading.shown:
                details = origin.kind, stats, reading.shape, origin.layer, origin.op, origin.of
                records.append(Record(self.step, origin.name, value, *details))
        return records, trace
