"""Which sizes in a graph follow the inputs' free axes. MXNet infers the shapes at several sizes of each."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.errors import InputError, ShapeError, is_whole, unknown_name
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, upstream
from mxtrain.graph.shapes import Shape, Spec, batch_size, has_open_shape, row_axes, tensor_shapes

Dim: TypeAlias = tuple[int, ...]  # The length of an axis in each trial, the first of which is the example
Shapes: TypeAlias = dict[str, Shape]
Dynamic: TypeAlias = Mapping[str, Mapping[int, str]]

_MOST_VALUES = 2**31  # MXNet counts a tensor's values in 32 bits.
_MOST_FACTORS = 4


class FreeAxis(NamedTuple):
    name: str
    places: tuple[tuple[str, int], ...]  # The inputs that have it, and where
    size: int  # In the example

    def resized(self, shapes: Mapping[str, Shape], size: int) -> Shapes:
        return {
            name: tuple(size if (name, axis) in self.places else length for axis, length in enumerate(shape))
            for name, shape in shapes.items()
        }


class Formula(NamedTuple):
    """A length as the product of other tensors' lengths and a constant."""

    factors: tuple[tuple[Tensor, int], ...]
    scale: Fraction


def batch_axis(specs: Mapping[str, Spec]) -> FreeAxis:
    rows = batch_size(specs)
    return FreeAxis("batch", tuple(row_axes(specs, rows).items()), rows)


def named_axes(dynamic: Dynamic | None, specs: Mapping[str, Spec], used: Collection[str]) -> list[FreeAxis]:
    """Read `dynamic=` for the `used` inputs. Axes of one name are equal, and the batch axis has one name in all."""
    if not isinstance(dynamic, Mapping | None) or not all(isinstance(v, Mapping) for v in (dynamic or {}).values()):
        raise InputError(f"dynamic names axes of inputs, as in {{'data': {{2: 'height'}}}}; got {dynamic!r}.")
    batch, names = batch_axis(specs), {}
    for key, axes in (dynamic or {}).items():
        if key not in specs:
            raise unknown_name("input", key, specs)
        rank = len(specs[key].shape)
        for axis, name in axes.items():
            if not is_whole(axis) or not -rank <= axis < rank or not isinstance(name, str) or not name:
                raise InputError(f"dynamic needs axes of {key} {specs[key].shape} with names; got {axis!r}: {name!r}.")
            names[key, axis % rank] = name
    unnamed = [place for place in batch.places if place not in names]
    renamed = [names[place] for place in batch.places if place in names] + [batch.name] * (batch.name in names.values())
    names |= dict.fromkeys(unnamed, renamed[0]) if renamed else {}

    found, names = [], {place: name for place, name in names.items() if place[0] in used}
    for name in dict.fromkeys(names.values()):
        places = tuple(place for place in names if names[place] == name)
        sizes = sorted({specs[key].shape[axis] for key, axis in places})
        if len(sizes) > 1:
            raise InputError(f"The axes named {name!r} must have one size, but the inputs' shapes give them {sizes}.")
        found.append(FreeAxis(name, places, sizes[0]))
    return found


def is_numpy(graph: Graph) -> bool:
    """Whether the graph has operators of NumPy mode, in which a tensor may have no axes."""
    return any(node.op.startswith("_np") and node.op != "_np_cumsum" for node in graph.nodes())


@attrs.define
class Sizes:
    """The shapes of a graph's tensors, for the example inputs and for each trial that has been added."""

    graph: Graph
    inputs: Shapes
    params: Mapping[str, Shape]
    dims: dict[Tensor, list[Dim]] = attrs.field(init=False)
    checks: list[Shapes] = attrs.field(init=False)  # The example's shapes, and a second size of each free axis
    axes: list[FreeAxis] = attrs.field(factory=list, init=False)
    _symbol: mx.sym.Symbol = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._symbol = self.graph.symbol()
        self.checks = [self.inputs]
        self.dims = {tensor: [(size,) for size in shape] for tensor, shape in self._infer(self.inputs).items()}

    def _infer(self, inputs: Shapes) -> dict[Tensor, Shape]:
        shapes, scalars = tensor_shapes(self.graph, {**self.params, **inputs}), is_numpy(self.graph)
        for tensor in self.graph.tensors():
            if tensor not in shapes and not scalars:
                raise ShapeError(f"The shape of layer {tensor.node.name!r} ({tensor.node.op}) can't be inferred.")
        return {tensor: shapes.get(tensor, ()) for tensor in self.graph.tensors()}

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(dim[0] for dim in self.dims[tensor])

    def _trial(self, axis: FreeAxis, size: int) -> dict[Tensor, Shape]:
        inputs = axis.resized(self.inputs, size)
        shapes, given = self._infer(inputs), {**self.params, **inputs}
        for node in self.graph.nodes():  # BatchNorm, for one, overwrites the shapes of its parameters without a word.
            for tensor in node.inputs:
                if tensor.node.is_variable and shapes[tensor] != given[tensor.node.name]:
                    raise ShapeError(
                        f"Layer {node.name!r} ({node.op}) needs {tensor.node.name} to be {shapes[tensor]}."
                    )
        for tensor, dims in self.dims.items():
            if len(shapes[tensor]) != len(dims):
                raise ShapeError(f"The output of layer {tensor.node.name!r} ({tensor.node.op}) changes its rank.")
        return shapes

    def _trials(self, axis: FreeAxis, sizes: Iterable[int]) -> dict[int, dict[Tensor, Shape]]:
        """At those of the sizes that the graph takes."""
        largest = max(math.prod(self.shape(tensor)) for tensor in self.dims if tensor.node.name not in self.params)
        trials, variables = {}, self._symbol.list_inputs()
        for size in [size for size in dict.fromkeys(sizes) if 0 < size * largest < axis.size * _MOST_VALUES]:
            given = {**self.params, **axis.resized(self.inputs, size)}
            with contextlib.suppress(
                mx.MXNetError, ShapeError
            ):  # MXNet's own refusal is quicker than an explained one.
                self._symbol.infer_shape_partial(**{name: given[name] for name in variables})
                trials[size] = self._trial(axis, size)
        return {size: shapes for size, shapes in trials.items() if size != axis.size}

    def _add(self, axis: FreeAxis, trials: Mapping[int, Mapping[Tensor, Shape]]) -> None:
        for shapes in trials.values():
            for tensor, dims in self.dims.items():
                dims[:] = [(*dim, size) for dim, size in zip(dims, shapes[tensor])]
        self.axes.append(axis)
        self.checks.append(axis.resized(self.inputs, next(iter(trials))))

    def free_if_possible(self, axis: FreeAxis) -> bool:
        """Add trials of an axis that must take every size, as the batch axis does. Returns whether it does."""
        sizes = [axis.size + 1, axis.size + 7 if axis.size > 2**16 else 2 * axis.size + 5]
        trials = self._trials(axis, sizes) if axis.places else {}
        if len(trials) == len(sizes):
            self._add(axis, trials)
        return len(trials) == len(sizes)

    def free(self, axis: FreeAxis) -> None:
        """Add trials of an axis that may have limits, or take only some multiples. Refuse one that the graph fixes."""
        own = axis.size
        # Odd sizes show where lengths are rounded, and extreme ones where they are cut off.
        odd = (own + own // 2 + 1) | 1
        trials = self._trials(axis, [odd, 2 * own, own // 2, 3 * own + 1, 3 * own, own + 1, 64 * own, own // 8, 2, 1])
        # A dense layer behind a stride also takes the few sizes that round to the same length, and a
        # size of 1 may merely be broadcast.
        if not any(size >= 2 * own or 2 < 2 * size <= own for size in trials):
            try:
                self._trial(axis, 2 * own)
            except ShapeError as error:
                raise InputError(f"The axis {axis.name!r} can't be free. At a size of {2 * own}: {error}") from None
            raise InputError(f"The axis {axis.name!r} is too long to try other sizes. Give a smaller example.")
        self._add(axis, trials)

    def free_every_axis(self) -> None:
        """Add trials of each axis that can be doubled: in all inputs that have it, alone, or with all of its size."""
        names = [name for name in self.inputs if not name.startswith(PREFIX)]
        places = [(name, axis) for name in names for axis in range(len(self.inputs[name]))]
        for name, index in places:
            size = self.inputs[name][index]
            alike = tuple((other, axis) for other, axis in places if self.inputs[other][axis] == size)
            for together in dict.fromkeys([tuple(p for p in alike if p[1] == index), ((name, index),), alike]):
                axis, is_new = FreeAxis(name, together, size), all((name, index) not in a.places for a in self.axes)
                if is_new and (trials := self._trials(axis, [2 * size])):
                    self._add(axis, trials)

    def formula(self, dim: Dim, sources: Sequence[Tensor]) -> Formula | None:
        """The simplest way to compute a length from those of `sources`. Of equal ones, the first source is taken."""
        varying: dict[Dim, list[tuple[Tensor, int]]] = {}
        for tensor in sources:
            for axis, other in enumerate(self.dims[tensor]):
                if varies(other):
                    varying.setdefault(other, []).append((tensor, axis))
        if dim in varying:
            return Formula((varying[dim][0],), Fraction(1))
        # A size that varies in a trial in which `dim` does not can't be a factor of it.
        usable = [other for other in varying if all(a == other[0] for a, b in zip(other, dim) if b == dim[0])]
        for count in range(_MOST_FACTORS + 1):
            for chosen in itertools.combinations_with_replacement(usable[:16], count):
                scales = {Fraction(size, math.prod(lengths)) for size, *lengths in zip(dim, *chosen)}
                if len(scales) == 1:
                    return Formula(tuple(varying[other][0] for other in chosen), scales.pop())
        return None

    def open_constants(self, nearby: Mapping[Node, Sequence[Tensor]]) -> Iterator[tuple[Node, list[Formula]]]:
        """For each constant with an open shape, how its lengths follow from tensors that can be computed before it."""
        constants = [node for node in self.graph.nodes() if has_open_shape(node)]
        for index, constant in enumerate(constants):
            later = set(constants[index:])
            for node in upstream(self.graph.outputs):
                if any(tensor.node in later for tensor in node.inputs):
                    later.add(node)
            near = [tensor for tensor in nearby.get(constant, ()) if tensor in self.dims and tensor.node not in later]
            inputs = [tensor for tensor in self.dims if tensor.node.is_variable and tensor.node.name in self.inputs]
            others = [tensor for tensor in self.dims if tensor.node not in later]
            formulas = []
            for dim in self.dims[Tensor(constant)]:
                formula = self.formula(dim, near) or self.formula(dim, inputs + others)
                if formula is None:
                    raise InputError(f"The shape of layer {constant.name!r} ({constant.op}) follows from no other's.")
                formulas.append(formula)
            yield constant, formulas


def varies(dim: Dim) -> bool:
    return len(set(dim)) > 1


def shapes_of(described: Mapping[str, Spec | np.ndarray]) -> Shapes:
    return {name: value.shape for name, value in described.items()}


def dtypes_of(described: Mapping[str, Spec | np.ndarray]) -> dict[str, np.dtype]:
    return {name: value.dtype for name, value in described.items()}
