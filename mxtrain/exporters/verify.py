"""Comparing an exported model, as its own runtime computes it, with `Session.predict`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from mxtrain.arrays import agree
from mxtrain.errors import InputError, ShapeError, listed
from mxtrain.graph.heads import origin
from mxtrain.graph.indices import index_rules
from mxtrain.graph.kinds import always_random
from mxtrain.graph.nodes import PREFIX, Graph, Tensor, op, upstream, variable, variable_names
from mxtrain.graph.shapes import Shape, Spec, batch_size, shapes_at, tensor_shapes
from mxtrain.session.session import Session

Arrays = dict[str, np.ndarray]
Predict = Callable[[Arrays], list[np.ndarray]]

_TOLERANCE = 1e-3  # Of an output's largest value
_ADVICE = "Pass verify=False (--no-verify) to write it regardless, or use export()."
# The least change in the input of these can change their output by any amount.
_CHOOSING = frozenset(
    {"_contrib_box_nms", "_contrib_MultiBoxDetection", "ROIPooling", "topk", "argsort", "argmax", "argmin"}
    | {"argmax_channel", "round", "rint", "floor", "ceil", "fix", "trunc", "sign", "_contrib_round_ste"}
    | {"_contrib_sign_ste", "_greater_scalar", "_lesser_scalar", "_greater_equal_scalar", "_lesser_equal_scalar"}
)
# By operator, the position of an input that must not be negative: an index, a length, or an argument of a root.
_UNSIGNED = {
    **dict.fromkeys(["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "_power_scalar", "_power"], 0),
    **dict.fromkeys(["broadcast_power", "arcsin", "arccos", "arctanh", "Embedding", "_sample_multinomial"], 0),
    **dict.fromkeys(["take", "batch_take", "pick", "gather_nd", "scatter_nd", "ROIPooling", "_contrib_ROIAlign"], 1),
}
# The sign of their input says nothing about the sign of their output.
_SIGN_FREE = ("FullyConnected", "Convolution", "Deconvolution", "RNN", "square", "abs", "exp", "relu", "Activation")


def read_request(verify: object) -> tuple[bool, object]:
    """From an export's `verify=`: whether to verify, and the real batch to do it with, or None for made-up ones."""
    return (bool(verify), None) if isinstance(verify, int | np.bool_ | None) else (True, verify)


def _index_ranges(graph: Graph, shapes: Mapping[Tensor, Shape]) -> Iterator[tuple[str, int, int]]:
    """The variables that are taken as indices or lengths, each with a least and a greatest value."""
    for rule in index_rules(graph, shapes, variable_names(graph.outputs)):
        yield rule.name, rule.least, rule.most
    for node in graph.nodes():
        if node.option("use_sequence_length") and (source := origin(node.inputs[-1])).is_variable:
            yield source.name, 1, shapes[node.inputs[0]][node.option("axis", 0)]


def made_up_batch(graph: Graph, specs: Mapping[str, Spec], params: Mapping[str, Shape], rows: int) -> Arrays:
    """Random inputs. They have both signs, except those that the net takes as indices, lengths or positive numbers."""
    shapes = shapes_at(specs, rows)
    ranges = list(_index_ranges(graph, tensor_shapes(graph, {**shapes, **params})))
    masking = [node for node in graph.nodes() if node.option("use_sequence_length") or node.option("use_length")]
    lengths = variable_names(node.inputs[-1] for node in masking)
    positive = [node.inputs[_UNSIGNED[node.op]] for node in graph.nodes() if node.op in _UNSIGNED]
    unsigned = {node.name for node in upstream(positive, stop=_SIGN_FREE) if node.is_variable}

    random, batch = np.random.default_rng(rows), {}
    for name, shape in shapes.items():
        dtype = np.dtype(specs[name].dtype)
        values: np.ndarray
        if bounds := [(least, most) for index, least, most in ranges if index == name]:
            lows, highs = zip(*bounds)
            values = random.integers(max(lows), min(highs), shape, endpoint=True)
        elif name in lengths:
            values = np.ones(shape)
        elif name in unsigned:
            values = random.uniform(0.01, 0.99, shape)
        elif dtype.kind == "f":
            values = random.uniform(-1, 1, shape)
        else:
            values = random.integers(-3 if dtype.kind == "i" else 0, 4, shape)
        batch[name] = values.astype(dtype)
    return batch


def _stand_in(session: Session) -> Session:
    """The same net and parameters, such that a prediction moves no carried state and reaches no Monitor."""
    other = copy.copy(session)
    other.watchers = []
    other.reset_states()
    return other


def _real_batches(session: Session, batch: object, dynamic: bool) -> list[Arrays]:
    """The user's batch as the Session reads it and, for a dynamic model, the same with its first row once more."""
    specs = session.inputs
    arrays = _stand_in(session).predict(batch, fetch=list(specs)).fetched
    rows = batch_size({name: attrs.evolve(spec, shape=arrays[name].shape) for name, spec in specs.items()})
    for name, shape in shapes_at(specs, rows if dynamic else batch_size(specs)).items():
        if arrays[name].shape != shape:
            raise InputError(
                f"The batch to verify with has {name} of shape {arrays[name].shape}, but the model takes {shape}. "
                "A model is exported for the shapes that its Session was made with."
            )
    longer = {
        name: np.pad(arrays[name], [(0, new - old) for new, old in zip(shape, arrays[name].shape)], "wrap")
        for name, shape in shapes_at(specs, rows + 1).items()
    }
    return [arrays, longer] if dynamic else [arrays]


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    return found.shape == expected.shape and agree(found, expected, _TOLERANCE, floor=1e-6)


def _differing(graph: Graph, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[Tensor]:
    return [output for output, *pair in zip(graph.outputs, found, expected, strict=True) if not _agree(*pair)]


@attrs.frozen
class Verifier:
    """Checks translations of `graph`, which is the session's prediction graph or, if `cut`, a part of it."""

    session: Session
    graph: Graph
    params: Mapping[str, np.ndarray]
    cut: bool
    runtime: str  # Its name, for errors
    export: Callable[[Graph, Mapping[str, Spec]], Predict]  # Translates another graph in the same way

    @property
    def chooses(self) -> bool:
        return any(node.op in _CHOOSING for node in self.graph.nodes())

    def verify(self, predict: Predict, dynamic: bool, real_batch: object) -> None:
        for node in self.graph.nodes():
            if always_random(node):
                raise InputError(f"Layer {node.name!r} draws random numbers, so results can't be compared. {_ADVICE}")
        if real_batch is None:
            specs, shapes = self.session.inputs, {name: array.shape for name, array in self.params.items()}
            sizes = [batch_size(specs), batch_size(specs) + 1][: 1 + dynamic]
            batches = [made_up_batch(self.graph, specs, shapes, rows) for rows in sizes]
        else:
            batches = _real_batches(self.session, real_batch, dynamic)
        for batch in batches:
            differing = _differing(self.graph, predict(batch), self._predict(batch))
            if differing and self.chooses:
                differing = self.differing_in_stages(batch)
            if differing:
                layers = listed((f"layer {tensor.node.name!r} ({tensor.node.op})" for tensor in differing), 3)
                raise InputError(
                    f"{self.runtime} and Session.predict disagree on the output of {layers}. The net may sort equal "
                    f"values, whose order MXNet leaves open, or need a real batch, given as verify=. {_ADVICE}"
                )

    def _predict(self, batch: Arrays) -> list[np.ndarray]:
        """The session itself predicts, unless it would run another graph, or this one on parts of the batch."""
        if not (self.cut or self.session.bucketed or len(self.session.contexts) > 1):
            with contextlib.suppress(ShapeError):  # A Session refuses some heads that have a clear prediction.
                return [output for output in _stand_in(self.session).predict(batch) if output.size]  # Losses are empty.
        return self._predict_with(self.graph, batch)

    def _predict_with(self, graph: Graph, batch: Arrays) -> list[np.ndarray]:
        inputs = {name: batch[name] for name in variable_names(graph.outputs) if name in batch}
        specs = {name: Spec(array.shape, array.dtype) for name, array in inputs.items()}
        symbol = Graph([op("_copy", tensor) for tensor in graph.outputs]).symbol()
        return Session(symbol, specs, labels=[], params=self.params).predict(inputs)

    def differing_in_stages(self, batch: Arrays) -> list[Tensor]:
        """Compare what reaches each layer in _CHOOSING, and from there go on with MXNet's values on both sides.

        Otherwise a rounding error could tip the choice between two near scores, and a right model would be refused.
        """
        graph = Graph.parse(self.graph.symbol())
        choosers = [node for node in graph.nodes() if node.op in _CHOOSING]
        sources = list(dict.fromkeys(tensor for node in choosers for tensor in node.inputs))
        choices = [tensor for tensor in graph.tensors() if tensor.node in choosers]
        results = list(dict.fromkeys([*sources, *graph.outputs]))
        graph.outputs = list(dict.fromkeys([*sources, *choices, *results]))
        expected = self._predict_with(graph, batch)

        given = {tensor: variable(f"{PREFIX}given{index}") for index, tensor in enumerate(sources)}
        for node in choosers:
            node.inputs = [given[tensor] for tensor in node.inputs]
        inputs = batch | {tensor.node.name: array for tensor, array in zip(given.values(), expected)}
        used = [name for name in variable_names(graph.outputs) if name in inputs]
        specs = {name: Spec(inputs[name].shape, inputs[name].dtype, batch_axis=None) for name in used}
        differing = _differing(graph, self.export(graph, specs)(inputs), expected)
        if not set(differing) & set(results):  # A choice between equal rows may differ, and change nothing.
            return []
        return [tensor for tensor in differing if tensor in choices] or differing
