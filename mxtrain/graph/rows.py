"""Where a batch's rows lie in each tensor, and fitting a graph that fixes its batch size to another number of rows.

What a graph means is read at the example's batch size. Each layer is then inferred again for the batch at hand. A
Reshape that has the batch size written into it gets the new one, and a constant with an entry for each row is cut.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence

import attrs
import mxnet as mx

from mxtrain.errors import ShapeError
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor, op
from mxtrain.graph.shapes import Shape, changed_axes, node_shapes, tensor_shapes

Shapes = Sequence[Shape | None]
Axes = tuple[tuple[str, int], ...]


@attrs.frozen(cache_hash=True)
class Example:
    """The example's number of rows, and the batch axis of each input that has one, starting with the first."""

    rows: int
    axes: Axes

    def places(self, given: Mapping[str, Shape], rows: int) -> dict[str, Place]:
        """Where the inputs hold their `rows`."""
        time_major = bool(self.axes) and self.axes[0][1] > 0
        found = {
            name: Place.of_input(given[name], axis, rows, time_major) for name, axis in self.axes if given.get(name)
        }
        return {name: place for name, place in found.items() if place}

    def shapes(self, given: Mapping[str, Shape], rows: int) -> dict[str, Shape]:
        """The shapes that a batch of `rows` rows would have with as many as the example."""
        places = self.places(given, rows)
        return {**given, **{name: place.resized(given[name], rows, self.rows) for name, place in places.items()}}


@attrs.frozen
class Place:
    """`axis` is laid out as (repeats, batch, run): each row has `run` entries side by side, once or several times."""

    axis: int
    run: int = 1

    @classmethod
    def of(cls, stride: int, shape: Shape, rows: int) -> Place | None:
        """From the number of values between one row and the next. None if the rows are spread over several axes."""
        for axis, size in enumerate(shape):
            run, rest = divmod(stride, math.prod(shape[axis + 1 :]))
            if not rest and size % (run * rows) == 0:
                return cls(axis, run)
        return None

    @classmethod
    def of_input(cls, shape: Shape, axis: int, rows: int, time_major: bool) -> Place | None:
        """From the axis that the input's Spec gives. Labels may come flat, several to a row."""
        axis = min(axis, len(shape) - 1)
        if shape[axis] % rows:
            return None
        return cls(axis, 1 if time_major and len(shape) == 1 else shape[axis] // rows)

    def stride(self, shape: Shape) -> int:
        return self.run * math.prod(shape[self.axis + 1 :])

    def resized(self, shape: Shape, rows: int, new_rows: int) -> Shape:
        return (*shape[: self.axis], shape[self.axis] // rows * new_rows, *shape[self.axis + 1 :])

    def unfolded(self, shape: Shape, rows: int) -> Shape:
        """`shape` with three axes in place of `axis`: the repeats, the rows and the run."""
        repeats = shape[self.axis] // (rows * self.run)
        return (*shape[: self.axis], repeats, rows, self.run, *shape[self.axis + 1 :])


def fit_to_batch(graph: Graph, given: Mapping[str, Shape], rows: int, example: Example | None) -> dict[Tensor, Shape]:
    """Change `graph` in place, if it fixes another batch size than `rows`. Returns its shapes."""
    if example is None or rows == example.rows:
        return tensor_shapes(graph, given)
    failure = None
    try:
        as_written = tensor_shapes(graph, given)
    except ShapeError as error:
        as_written, failure = {}, error
    suspects = (node for node in graph.nodes() if _may_hide_batch_size(node, rows, example.rows))
    if not failure and (example.rows == 1 or not any(suspects)):
        return as_written
    try:
        walk = _Walk(graph, given, rows, example, as_written)
    except ShapeError:  # The number of rows is not what is wrong.
        if failure:
            raise failure from None
        return as_written
    if example.rows == 1:  # Any axis of length 1 might be the batch's.
        raise walk.refusal(str(failure))
    for node in graph.nodes():
        walk.visit(node)
    if not (failure or walk.changed):
        return as_written
    if walk.selecting:
        raise walk.refusal(f"Layer {walk.selecting.name!r} ({walk.selecting.op}) picks rows by their position.")
    return tensor_shapes(graph, given)


def row_places(graph: Graph, given: Mapping[str, Shape], rows: int, axes: Axes) -> dict[Tensor, Place]:
    """Where the rows lie in a graph that takes two or more. This alters `graph`."""
    fewer = Example(rows - 1, axes).shapes(given, rows)
    walk = _Walk(graph, fewer, rows - 1, Example(rows, axes), {})
    for node in graph.nodes():
        with contextlib.suppress(ShapeError):
            walk.visit(node)
    return {tensor: place for tensor in walk.strides if (place := walk.place(tensor))}


def _may_hide_batch_size(node: Node, rows: int, example_rows: int) -> bool:
    """Whether a layer might take a batch of another size without an error, and compute something else."""
    if node.op == "Reshape":
        sizes = node.entries("shape") or node.entries("target_shape")
        return any(size > 1 and math.gcd(size, example_rows) > 1 for size in sizes)
    return node.op == "stack" or (rows == 1 and node.op.startswith("broadcast"))


class _Walk:
    """Goes through a graph's layers. `full` has the tensors' shapes at the example's rows, and `shapes` at `rows`."""

    def __init__(
        self, graph: Graph, given: Mapping[str, Shape], rows: int, example: Example, as_written: Mapping[Tensor, Shape]
    ) -> None:
        self._given, self._as_written = given, as_written
        self._outputs = graph.tensors_by_node()
        self._rows, self._full_rows = rows, example.rows
        self._inputs = example.places(given, rows)
        self._full = tensor_shapes(graph, example.shapes(given, rows))
        self._shapes: dict[Tensor, Shape | None] = {}
        self.strides: dict[Tensor, int] = {}  # How many values lie between one row and the next; a Reshape keeps that
        self.changed = False
        self.selecting: Node | None = None  # A layer that keeps as many rows, however many it gets

    def place(self, tensor: Tensor) -> Place | None:
        return Place.of(self.strides[tensor], self._full[tensor], self._full_rows) if tensor in self.strides else None

    def refusal(self, reason: str) -> ShapeError:
        remedy = f"Give it batches of {self._full_rows}"
        if self._rows < self._full_rows:
            remedy = (
                "Drop the short last batch (drop_last): last='drop' in Dataset.batch, last_batch_handle='discard' in "
                "an iterator, or last_batch='discard' in a DataLoader"
            )
        return ShapeError(
            f"The graph takes a batch of {self._full_rows}, and can't be fitted to one of {self._rows}. "
            f"{reason.rstrip('.')}. {remedy}. Or write the graph for any batch size."
        )

    def visit(self, node: Node) -> None:
        outputs = self._outputs[node]
        if node.is_variable:
            self._visit_variable(Tensor(node))
        elif not all(tensor in self._full for tensor in [*node.inputs, *outputs]):  # It depends on the data's values.
            return
        elif not any(map(self._follows_batch, node.inputs)):
            self._visit_constant(node, outputs)
        elif node.op in traits.RESHAPING and self._follows_batch(node.inputs[0]):
            self._visit_reshape(node)
        else:
            self._visit_layer(node, outputs)

    def _follows_batch(self, tensor: Tensor) -> bool:
        return self._shapes.get(tensor) not in (None, self._full.get(tensor))

    def _infer(self, node: Node, outputs: list[Tensor], inputs: Shapes | None = None) -> Shapes:
        """The outputs' shapes, or Nones if the layer refuses its inputs."""
        inputs = inputs or [self._shapes.get(tensor) for tensor in node.inputs]
        if node.op == "stack" and len(set(inputs) - {None}) > 1:  # MXNet notices only when it runs.
            return [None]
        for known in (self._as_written, self._full):
            if known and inputs == [known.get(tensor) for tensor in node.inputs]:
                return [known.get(tensor) for tensor in outputs]
        try:
            return node_shapes(node, inputs, [tensor.output for tensor in outputs])[len(inputs) :]
        except mx.MXNetError:
            return [None] * len(outputs)

    def _visit_variable(self, tensor: Tensor) -> None:
        name = tensor.node.name
        self._shapes[tensor] = self._given.get(name)
        if name in self._inputs and tensor in self._full:
            self.strides[tensor] = self._inputs[name].stride(self._full[tensor])

    def _visit_constant(self, node: Node, outputs: list[Tensor]) -> None:
        self._shapes.update(zip(outputs, self._infer(node, outputs), strict=True))
        if not node.inputs and "shape" in node.options and self._shapes[outputs[0]]:
            node.options["shape"] = str(self._shapes[outputs[0]])  # MXNet can't infer a 0 in it through a cut.

    def _visit_reshape(self, node: Node) -> None:
        source, tensor = node.inputs[0], Tensor(node)
        size, full = math.prod(self._shapes[source] or ()), self._full[tensor]
        [shape] = self._infer(node, [tensor])
        if source in self.strides:
            self.strides[tensor] = self.strides[source]
        if shape is None or math.prod(shape) != size or not self._keeps_meaning(node, shape):
            place = self.place(tensor)
            if place is None:
                raise self._mixed(node)
            shape = place.resized(full, self._full_rows, self._rows)
            # A squeeze drops a single row's axis by design, so that alone is no change.
            self.changed |= not node.op.endswith("squeeze")
            node.op, node.inputs, node.options = "Reshape", [source], {"shape": str(shape)}
        self._shapes[tensor] = shape

    def _keeps_meaning(self, node: Node, shape: Shape) -> bool:
        """Whether the size that a Reshape adapts to the batch is the number of rows, and no other."""
        source, full = node.inputs[0], self._full[Tensor(node)]
        if source not in self.strides:
            return not self._full[source][0] == full[0] == shape[0] != (self._shapes[source] or ())[0]
        stride, own = self.strides[source], Place.of(self.strides[source], shape, self._rows)
        if own and shape[own.axis] == self._rows > self._full_rows:  # As in a bucket made for this size
            return True
        return len(shape) == len(full) and all(
            math.prod(full[axis + 1 :]) < stride * self._full_rows and stride < math.prod(full[axis:])
            for axis in changed_axes(full, shape)
        )

    def _visit_layer(self, node: Node, outputs: list[Tensor]) -> None:
        shapes, full = self._infer(node, outputs), [self._full[tensor] for tensor in outputs]
        # A broadcast would spread a single row over all those of a constant.
        spreads = self._rows == 1 and node.op.startswith("broadcast") and shapes == full
        if None in shapes or (spreads and (node.op != "broadcast_like" or self._follows_batch(node.inputs[0]))):
            self.changed = True
            shapes = self._resize_broadcast(node) if node.op == "broadcast_to" else self._cut_constants(node, outputs)
        if node.op in traits.SELECTING and shapes == full and self._follows_batch(node.inputs[0]):
            self.selecting = node
        for tensor, shape in zip(outputs, shapes, strict=True):
            self._shapes[tensor] = shape
            if place := self._output_place(node, self._full[tensor], shape):
                self.strides[tensor] = place.stride(self._full[tensor])

    def _row_axes(self, node: Node) -> list[tuple[int, int]]:
        """The length and the run of each input's batch axis."""
        places = [(tensor, self.place(tensor)) for tensor in node.inputs]
        return list(dict.fromkeys((self._full[tensor][place.axis], place.run) for tensor, place in places if place))

    def _output_place(self, node: Node, full: Shape, shape: Shape | None) -> Place | None:
        axes = changed_axes(full, shape)
        if shape is None or len(axes) != 1:
            return None
        [axis], sources = axes, self._row_axes(node)
        if full[axis] % self._full_rows or full[axis] * self._rows != shape[axis] * self._full_rows:
            return None
        if full[axis] == self._full_rows:
            return Place(axis)
        if node.op in traits.REPEATS_ROWS:
            runs = {run * full[axis] // length for length, run in sources}
        else:
            runs = {run for length, run in sources if length == full[axis] or node.op in traits.REPEATS_BATCH}
        return Place(axis, runs.pop()) if len(runs) == 1 else None

    def _resize_broadcast(self, node: Node) -> Shapes:
        place = self.place(node.inputs[0])
        if place is None:
            raise self._mixed(node)
        shape = place.resized(self._full[Tensor(node)], self._full_rows, self._rows)
        node.options["shape"] = str(shape)
        return [shape]

    def _cut_constants(self, node: Node, outputs: list[Tensor]) -> Shapes:
        """Find the axis along which a layer's other inputs have an entry for each row, and keep those of real rows."""
        full = [self._full[tensor] for tensor in outputs]
        constants = {t: self._full[t] for t in node.inputs if self._shapes.get(t) == self._full[t]}
        axes = range(max(map(len, constants.values()), default=0)) if self._rows < self._full_rows else ()
        for (length, run), axis in itertools.product(self._row_axes(node), axes):
            place = Place(axis, run)
            cut = {
                tensor: place.resized(shape, self._full_rows, self._rows)
                for tensor, shape in constants.items()
                if shape[axis : axis + 1] == (length,)
            }
            shapes = self._infer(node, outputs, [cut.get(tensor, self._shapes.get(tensor)) for tensor in node.inputs])
            if cut and None not in shapes and self._output_place(node, full[0], shapes[0]):
                node.inputs = [self._cut(tensor, place) if tensor in cut else tensor for tensor in node.inputs]
                return shapes
        raise self._mixed(node)

    def _cut(self, tensor: Tensor, place: Place) -> Tensor:
        full = self._full[tensor]
        repeats = op("Reshape", tensor, shape=(-1, self._full_rows, place.stride(full)))
        kept = op("slice_axis", repeats, axis=1, begin=0, end=self._rows)
        return op("Reshape", kept, shape=place.resized(full, self._full_rows, self._rows))

    def _mixed(self, node: Node) -> ShapeError:
        return self.refusal(f"In layer {node.name!r} ({node.op}), which needs that size, the rows can't be told apart")
