"""State carried from one batch to the next, as in a language model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mxtrain.arrays import Array, as_numpy, to_numpy
from mxtrain.errors import InputError, ShapeError, is_whole, unknown_name
from mxtrain.graph import batch_axis
from mxtrain.graph.nodes import Graph
from mxtrain.graph.objective import Slot, resolve
from mxtrain.graph.shapes import Shape, batch_size
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs

Carried = dict[str, Array]  # A state that it lacks is zero.


class States:
    """Knows which result of a pass feeds which input of the next. The caller keeps the values."""

    def __init__(self, model: Model, states: Mapping[str, str | int]) -> None:
        self.sources: dict[str, Slot] = {}
        for name, source in states.items():
            # A nested input, such as an LSTM's [h, c], takes that many outputs in a row.
            leaves = [leaf for leaf in model.inputs if leaf == name or leaf.startswith(f"{name}.")]
            if not leaves:
                raise unknown_name("input", name, model.inputs)
            for offset, leaf in enumerate(leaves):
                self.sources[leaf] = _slot(model, name, source, offset)
        name = next(iter(model.inputs))
        if name in self.sources:
            raise InputError(f"The state {name} can't be the first input, which gives a batch its number of rows.")
        rows = batch_size(model.inputs)
        self.specs = {name: batch_axis.of_state(model.inputs[name], rows) for name in self.sources}
        model.inputs.update(self.specs)
        self.fetch = tuple(str(name) for kind, name in self.sources.values() if kind == "fetch")

    def shape(self, name: str, rows: int) -> Shape:
        spec = self.specs[name]
        return tuple(rows if axis == spec.batch_axis else size for axis, size in enumerate(spec.shape))

    def feed(self, batch: Batch, carried: Carried) -> Batch:
        """Add the states to a batch, unless it brings its own. Rows go by position, and further ones start at zero."""
        for name, spec in self.specs.items():
            if name in batch.arrays:
                continue
            shape, value = self.shape(name, batch.rows), carried.get(name)
            if value is None or value.shape != shape:
                resized = np.zeros(shape, spec.dtype)
                if value is not None:
                    common = tuple(slice(min(sizes)) for sizes in zip(shape, value.shape, strict=True))
                    resized[common] = to_numpy(value)[common]
                value = resized
            batch.arrays[name] = value
        return batch

    def take(self, outputs: Outputs, fetched: Sequence[str]) -> Carried:
        """The states for the next batch. Tensors that the user has not also `fetched` leave the outputs."""
        carried = {}
        for name, slot in self.sources.items():
            if slot not in outputs.values:
                count = len(outputs.outline.output_names)
                raise InputError(f"The state {name} comes from output {slot[1]}, but this pass has {count} outputs.")
            value, shape = outputs.values[slot], self.shape(name, outputs.rows)
            if value.shape != shape:
                raise ShapeError(f"The state {name} has shape {shape}, but {slot[1]!r}, its source, has {value.shape}.")
            carried[name] = value.astype(self.specs[name].dtype)
        for name in self.fetch:
            if name not in fetched:
                outputs.values.pop(("fetch", name), None)
        return carried

    def checked(self, values: Mapping[str, Array]) -> Carried:
        """Copies of states that the user gives, for any number of rows."""
        carried = {}
        for name, value in values.items():
            if name not in self.specs:
                raise unknown_name("state", name, self.specs)
            spec, array = self.specs[name], np.array(as_numpy(name, value))
            if array.ndim != len(spec.shape) or array.shape != self.shape(name, array.shape[spec.batch_axis or 0]):
                raise ShapeError(f"The state {name} looks like {spec.shape}, but was given as {array.shape}.")
            carried[name] = array.astype(spec.dtype)
        return carried


def _slot(model: Model, name: str, source: str | int, offset: int) -> Slot:
    if is_whole(source) and source >= 0:
        return "output", int(source) + offset
    if model.block is not None or not isinstance(source, str):
        raise InputError(
            f"The state {name} must come from the index of an output or, in a Symbol, from a tensor's name; "
            f"got {source!r}."
        )
    named = Graph.parse_with_names(model.symbol)[1]
    if resolve(source, named) is None:
        raise unknown_name("tensor", source, named)
    return "fetch", source
