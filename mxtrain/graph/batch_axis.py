"""Which axis of a tensor is the batch: for cutting it into parts by rows, and for joining such parts.

It is the axis that changes with the number of rows. A graph's shapes tell that; without a graph, it takes the results
for two batch sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array
from mxtrain.errors import ShapeError, listed
from mxtrain.graph.nodes import Graph, Tensor
from mxtrain.graph.rows import Axes, Example, Place, row_places
from mxtrain.graph.shapes import Shape, Spec, changed_axes, named_shapes, tensor_shapes

Sized = tuple[np.ndarray, int]  # A result, and the number of rows that it was computed from


@attrs.frozen
class Layout:
    """With a `run`, the axis is laid out as (repeats, batch, run), as in flattened time-major rows.

    Without one, each row's entries lie side by side.
    """

    axis: int
    run: int | None = None

    def _unfolded(self, array: Array, rows: int) -> Array:
        place = Place(self.axis, self.run or array.shape[self.axis] // rows)
        return array.reshape(place.unfolded(array.shape, rows))

    def _folded(self, array: Array) -> Array:
        return array.reshape((*array.shape[: self.axis], -1, *array.shape[self.axis + 3 :]))

    def cut(self, array: Array, rows: int, start: int, stop: int) -> Array:
        """The entries of the rows from `start` to `stop`."""
        before = (slice(None),) * self.axis
        if self.run:
            return self._folded(self._unfolded(array, rows)[(*before, slice(None), slice(start, stop))])
        each = array.shape[self.axis] // rows
        own = slice(start * each, stop * each)
        return array[(*before, own)] if before else array[own]

    def join(self, name: str, pieces: Sequence[Array], rows: Sequence[int]) -> Array:
        """Where the pieces' other sizes differ, the result is a masked array."""
        rank = max(piece.ndim for piece in pieces)
        pieces = [  # A squeeze takes away the batch axis of a single row.
            piece.reshape((*piece.shape[: self.axis], 1, *piece.shape[self.axis :]))
            if count == 1 and piece.ndim == rank - 1
            else piece
            for piece, count in zip(pieces, rows, strict=True)
        ]
        if not self.run:
            return concatenate(name, pieces, self.axis)
        unfolded = [self._unfolded(piece, count) for piece, count in zip(pieces, rows, strict=True)]
        return self._folded(concatenate(name, unfolded, self.axis + 1))


def concatenate(name: str, pieces: Sequence[Array], axis: int) -> Array:
    """Where the other sizes differ, the result is a masked array, with each piece at the start of those axes."""
    shapes = list(dict.fromkeys(piece.shape for piece in pieces))
    if len({len(shape) for shape in shapes}) > 1:
        raise ShapeError(f"{name} has shapes {listed(shapes, 4)}, which can't be joined. Predict each batch.")
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
        if isinstance(pieces[0], mx.nd.NDArray):
            return mx.nd.concat(*pieces, dim=axis)
        return (np.ma if isinstance(pieces[0], np.ma.MaskedArray) else np).concatenate(pieces, axis)
    sizes = [max(sizes) for sizes in zip(*shapes, strict=True)]
    sizes[axis] = sum(piece.shape[axis] for piece in pieces)
    joined: np.ndarray = np.ma.masked_array(np.zeros(sizes, pieces[0].dtype), mask=True)
    start = 0
    for piece in pieces:
        where = [slice(size) for size in piece.shape]
        where[axis] = slice(start, start + piece.shape[axis])
        joined[tuple(where)] = piece if isinstance(piece, np.ndarray) else piece.asnumpy()
        start += piece.shape[axis]
    return joined


def _of_place(place: Place, shape: Shape, rows: int) -> Layout:
    repeats = shape[place.axis] > place.run * rows
    return Layout(place.axis, place.run if repeats else None)


def of_input(shape: Shape, axis: int, rows: int, time_major: bool) -> Layout | None:
    """From the axis that the input's Spec gives."""
    place = Place.of_input(shape, axis, rows, time_major)
    return _of_place(place, shape, rows) if place else None


def of_state(spec: Spec, rows: int) -> Spec:
    """A carried state's Spec with its batch axis. One of three axes is taken for an RNN's, if that fits."""
    if spec.batch_axis != 0:
        return spec
    fitting = [axis for axis, size in enumerate(spec.shape) if size == rows]
    return attrs.evolve(spec, batch_axis=1 if len(spec.shape) == 3 and 1 in fitting else next(iter(fitting), None))


def in_graph(graph: Graph, given: Mapping[str, Shape], rows: int, axes: Axes) -> dict[Tensor, Layout]:
    """The layouts of a graph's tensors at the `given` shapes, which have several rows. This alters `graph`."""
    shapes = tensor_shapes(graph, given)
    places = row_places(graph, given, rows, axes)
    return {tensor: _of_place(place, shapes[tensor], rows) for tensor, place in places.items()}


def by_name(symbol: mx.sym.Symbol, given: Mapping[str, Shape], rows: int, axes: Axes) -> dict[str, int | None]:
    """The batch axis of each of a Symbol's tensors, under MXNet's names for them."""
    larger, smaller = named_shapes(symbol, given), named_shapes(symbol, Example(rows - 1, axes).shapes(given, rows))
    return {name: min(changed_axes(larger[name], smaller[name]), default=None) for name in larger.keys() & smaller}


def of_results(
    name: str,
    pieces: Sequence[Array],
    rows: Sequence[int],
    usual: int,
    compared: Callable[[], tuple[Sized, Sized] | None],
) -> Layout | None:
    """The layout of results for batches of `rows` rows. `usual` is the batch axis of the first input.

    Where their shapes leave it open, `compared()` is asked for the result for a batch, and for its first rows alone.
    """
    rank = max(piece.ndim for piece in pieces)
    shapes = [(piece.shape, count) for piece, count in zip(pieces, rows, strict=True) if piece.ndim == rank]
    axes = sorted(range(rank), key=lambda axis: axis != usual)
    exact = [axis for axis in axes if all(shape[axis] == count for shape, count in shapes)]
    if len(exact) == 1 and len({count for _, count in shapes}) > 1:
        return Layout(exact[0])
    trial = compared()
    if trial is None or trial[0][0].ndim != trial[1][0].ndim:
        multiples = [axis for axis in range(rank) if all(shape[axis] % count == 0 for shape, count in shapes)]
        return next((Layout(axis, 1 if usual and axis not in exact else None) for axis in exact + multiples), None)
    (whole, many), (part, fewer) = trial
    changed = changed_axes(whole.shape, part.shape)
    if len(changed) > 1:
        changed = [axis for axis in changed if axis in exact]
        if len(changed) != 1:
            raise ShapeError(
                f"{name} has shape {whole.shape} for {many} rows and {part.shape} for {fewer}, so it has no one batch "
                "axis to be joined along. Call predict on each batch, on one context."
            )
    if changed:
        return Layout(changed[0]) if changed[0] in exact else _by_values(changed[0], *trial, usual)
    # A result that counts what was found, such as detections, may have found nothing in the rows left out.
    varying = [axis for axis in range(rank) if len({shape[axis] for shape, _ in shapes}) > 1]
    return Layout(0) if varying == [0] and usual == 0 else None


def _by_values(axis: int, larger: Sized, smaller: Sized, usual: int) -> Layout:
    """Among the ways to lay several entries for each row along an axis: the one in which the first rows match."""
    (whole, many), (part, fewer) = larger, smaller
    each, rest = divmod(whole.shape[axis], many)
    if not whole.size or rest or part.shape[axis] != each * fewer:
        return Layout(axis)
    layouts = [Layout(axis), *(Layout(axis, run) for run in range(1, each) if each % run == 0)]
    errors = [
        float(np.nan_to_num(abs(layout.cut(whole, many, 0, fewer).astype(np.float64) - part)).sum())
        for layout in layouts
    ]
    if 10 * min(errors) < max(errors):
        return layouts[errors.index(min(errors))]
    return Layout(axis, 1 if usual else None)
