"""Comparing an exported model, as its own runtime computes it, with `Session.predict`."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import agree
from mxtrain.backends.mxnet.binding import corrected_executor
from mxtrain.errors import InputError, ShapeError, listed
from mxtrain.exporters.deploy import prediction_graph
from mxtrain.exporters.sizes import Shapes, Sizes, is_numpy, shapes_of
from mxtrain.exporters.tracing import NoGraphError, Trace
from mxtrain.graph import traits
from mxtrain.graph.calls import arguments, flattened
from mxtrain.graph.heads import origin
from mxtrain.graph.indices import index_checks
from mxtrain.graph.kinds import always_random
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, op, upstream, variable, variable_names
from mxtrain.graph.shapes import Shape, Spec, batch_size, has_open_shape, shapes_at, tensor_shapes
from mxtrain.runtime import eager, gluon
from mxtrain.runtime.modes import seeded
from mxtrain.runtime.reachable import PythonState
from mxtrain.session.base import block_setup
from mxtrain.session.session import Session

Arrays = dict[str, np.ndarray]
Predict = Callable[[Arrays], list[np.ndarray]]

_TOLERANCE = 1e-3  # Of an output's largest value
_MOST_INPUT_VALUES = 2**28  # In one made-up input: 1 GiB of float32
_ADVICE = "Pass verify=False (--no-verify) to write it regardless, or use export()."


def read_request(verify: object) -> tuple[bool, object]:
    """From an export's `verify=`: whether to verify, and the real batch to do it with, or None for made-up ones."""
    return (bool(verify), None) if isinstance(verify, int | np.bool_ | None) else (True, verify)


def _index_ranges(graph: Graph, shapes: Mapping[Tensor, Shape]) -> Iterator[tuple[str, int, int]]:
    """The variables that are taken as indices or lengths, each with a least and a greatest value."""
    for check in index_checks(graph, shapes, variable_names(graph.outputs)):
        yield check.name, check.least, check.most
    for node in graph.nodes():
        if node.option("use_sequence_length") and (source := origin(node.inputs[-1])).is_variable:
            yield source.name, 1, shapes[node.inputs[0]][node.option("axis") or 0]


def require_checkable(specs: Mapping[str, Spec]) -> None:
    for name, spec in specs.items():
        if math.prod(spec.shape) > _MOST_INPUT_VALUES:
            raise InputError(
                f"The input {name} of shape {spec.shape} is too large to check the model on: the limit is "
                f"{_MOST_INPUT_VALUES:,} values. Give it fewer rows; the exported model takes any batch size."
            )


def made_up_batch(graph: Graph, specs: Mapping[str, Spec], params: Mapping[str, Shape], rows: int) -> Arrays:
    """Random inputs. They have both signs, except those that the net takes as indices, lengths or positive numbers."""
    shapes = shapes_at(specs, rows)
    inferred = dict.fromkeys(graph.tensors(), ()) | tensor_shapes(graph, {**shapes, **params})  # () is a scalar's.
    ranges = list(_index_ranges(graph, inferred))
    masking = [node for node in graph.nodes() if node.option("use_sequence_length") or node.option("use_length")]
    lengths = variable_names(node.inputs[-1] for node in masking)
    positive = [node.inputs[0] for node in graph.nodes() if node.op in traits.NONNEGATIVE]
    positive += [node.inputs[1] for node in graph.nodes() if node.op in traits.NONNEGATIVE_SECOND]
    positive += [tensor for node in graph.nodes() if node.op.startswith("_sample") for tensor in node.inputs]
    nonnegative = {node.name for node in upstream(positive, stop=traits.SIGN_FREE) if node.is_variable}

    random, batch = np.random.default_rng(rows), {}
    for name, shape in shapes.items():
        dtype = np.dtype(specs[name].dtype)
        values: np.ndarray
        if bounds := [(least, most) for index, least, most in ranges if index == name]:
            lows, highs = zip(*bounds)
            values = random.integers(max(lows), min(highs), shape, endpoint=True)
        elif name in lengths:
            values = np.ones(shape)
        elif name in nonnegative:
            values = random.uniform(0.01, 0.99, shape)
        elif dtype.kind == "f":
            values = random.uniform(-1, 1, shape)
        else:
            values = random.integers(-3 if dtype.kind == "i" else 0, 4, shape)
        batch[name] = values.astype(dtype)
    return batch


def _isolated_session(session: Session) -> Session:
    """The same net and parameters, such that a prediction moves no carried state and reaches no Monitor."""
    other = copy.copy(session)
    other.watchers = []
    other.reset_states()
    return other


def _made_up(graph: Graph, specs: Mapping[str, Spec], params: Arrays, shapes: Shapes) -> Arrays:
    resized = {name: attrs.evolve(spec, shape=shapes.get(name, spec.shape)) for name, spec in specs.items()}
    return made_up_batch(graph, resized, shapes_of(params), batch_size(resized))


def _read(session: Session, batch: object, sizes: Sizes) -> Arrays:
    """The user's batch as the Session reads it."""
    arrays = _isolated_session(session).predict(batch, fetch=list(sizes.inputs)).fetched
    for name, example in sizes.inputs.items():
        free = [index for axis in sizes.axes for key, index in axis.places if key == name]
        given = arrays[name].shape
        taken = tuple(given[axis] if axis in free and axis < len(given) else size for axis, size in enumerate(example))
        if given != taken:
            raise InputError(
                f"The batch to verify with has {name} of shape {given}, but the model takes {taken}. "
                "A model is exported for the shapes that its Session was made with."
            )
    return {name: arrays[name] for name in sizes.inputs}


def _repeated(array: np.ndarray, shape: Shape) -> np.ndarray:
    return array[np.ix_(*[np.arange(new) % old for new, old in zip(shape, array.shape)])]


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    return found.shape == expected.shape and agree(found, expected, _TOLERANCE, floor=1e-6)


def _differing(graph: Graph, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[Tensor]:
    return [output for output, *pair in zip(graph.outputs, found, expected, strict=True) if not _agree(*pair)]


def _described(tensors: Sequence[Tensor]) -> str:
    return listed((f"layer {tensor.node.name!r} ({tensor.node.op})" for tensor in tensors), 3)


def _on_mxnet(graph: Graph, values: Arrays) -> list[np.ndarray]:
    """A graph's outputs, as MXNet's corrected kernels compute them."""
    graph = Graph.parse(Graph([op("_copy", tensor) for tensor in graph.outputs]).symbol())
    values = {name: values[name] for name in variable_names(graph.outputs)}
    shapes = tensor_shapes(graph, shapes_of(values))
    for node in graph.nodes():  # In NumPy mode, a size of 0 is not an open one.
        node.options.pop("__shape__", None)
        if has_open_shape(node) and "shape" in node.options:
            node.options["shape"] = str(shapes[Tensor(node)])
    with mx.util.np_shape(is_numpy(graph)):
        arrays = {name: mx.nd.array(array, mx.cpu(), array.dtype) for name, array in values.items()}
        return [output.asnumpy() for output in corrected_executor(graph, mx.cpu(), arrays, {}).forward()]


def _without_ties(values: np.ndarray) -> np.ndarray:
    """The values in the same order, moved apart by a few roundings each."""
    if values.dtype.kind != "f" or len(np.unique(values)) == values.size:
        return values
    ranks = values.argsort(None).argsort().reshape(values.shape)
    return (values + 2 * ranks * np.spacing(abs(values[np.isfinite(values)]).max(initial=1))).astype(values.dtype)


@contextlib.contextmanager
def _temporarily_changed(inputs: Mapping[Node, list[Tensor]]) -> Iterator[None]:
    """Change nodes for a while. An exporter knows more about these very nodes than it would about copies."""
    before = {node: node.inputs for node in inputs}
    try:
        for node in inputs:
            node.inputs = inputs[node]
        yield
    finally:
        for node in inputs:
            node.inputs = before[node]


def _in_training(session: Session, recording: bool, batch: Arrays) -> list[np.ndarray]:
    """What a block's code returns when it is told that it is training, while its operators predict."""
    setup = block_setup(session)
    arrays = {name: mx.nd.array(array, session.context, array.dtype) for name, array in batch.items()}
    with (
        setup.numpy.entered(),
        eager.unhybridized(gluon.descendants([setup.block])),
        eager.mode_answered(True),
        eager.replaced(mx.autograd, "is_recording", lambda _: recording),
        eager.replaced(mx.gluon.Block, "__call__", lambda _, block, *given: block.forward(*given)),  # Without hooks
    ):
        given = {name: array.as_np_ndarray() if setup.numpy.arrays else array for name, array in arrays.items()}
        return [output.asnumpy() for output in flattened(setup.block(*arguments(setup.arguments, given)))]


def require_true_trace(session: Session, trained: Trace | None = None) -> None:
    """Compare a block that the Session calls as it is with its graph: that of prediction, or else the `trained` one."""
    block = session.block
    if block is None or session.traced or (trained and eager.is_hybridized(block)):
        return
    graph = trained.graph if trained else prediction_graph(session)
    draws = any(map(always_random, graph.nodes()))
    if draws and eager.is_hybridized(block):  # It runs that graph, and may draw in another order.
        return
    require_checkable(session.inputs)
    params, state = {name: array.asnumpy() for name, array in session.params.items()}, PythonState([block])
    batch = _made_up(graph, session.inputs, params, {})
    with seeded(0) if draws else contextlib.nullcontext():
        found = _on_mxnet(graph, batch | params)
    try:
        with seeded(0) if draws else contextlib.nullcontext():
            expected = (
                _in_training(session, trained.recording, batch)
                if trained
                else _isolated_session(session).predict(batch)
            )
    finally:  # A block may take its first batch to set itself up, and made-up inputs must not be that.
        state.restore()
        written = [
            name for name, array in session.params.items() if array.asnumpy().tobytes() != params[name].tobytes()
        ]
        session.params.update({name: params[name] for name in written})
    if written:
        raise NoGraphError(block, f"on arrays it writes to {listed(written, 3)}")
    if len(found) != len(expected) or _differing(
        graph, *(list(map(np.atleast_1d, side)) for side in (found, expected))
    ):
        advice = ". If it only draws its random numbers in another order, call hybridize()" * draws
        raise NoGraphError(block, f"it computes other results on Symbols than on arrays{advice}")


@attrs.frozen
class Verifier:
    """Checks translations of `graph`, which is the session's prediction graph or, if `cut`, another of its graphs."""

    session: Session
    graph: Graph
    params: Arrays
    cut: bool
    runtime: str  # Its name, for errors
    export: Callable[[Graph, Mapping[str, Spec]], Predict]  # Translates another graph in the same way

    @property
    def chooses(self) -> bool:
        return any(node.op in traits.DISCONTINUOUS or always_random(node) for node in self.graph.nodes())

    def verify(self, predict: Predict, sizes: Sizes, real_batch: object) -> None:
        drawn = [node for node in self.graph.nodes() if always_random(node)]
        for batch in self._batches(sizes, real_batch):
            found, expected = predict(batch), self._predict(batch)
            differing = _differing(self.graph, found, expected)
            if (drawn or (differing and self.chooses)) and all(a.shape == b.shape for a, b in zip(found, expected)):
                differing = self.differing_in_stages(batch)
            if differing:
                shapes = listed(f"{name} {batch[name].shape}" for name in sizes.inputs)
                raise InputError(
                    f"{self.runtime} and MXNet disagree on the output of {_described(differing)}, for {shapes}. "
                    f"The net may need a real batch, given as verify=. {_ADVICE}"
                )

    def _batches(self, sizes: Sizes, real_batch: object) -> Iterator[Arrays]:
        """One for each of `sizes.checks`. A real batch is repeated to fill those shapes, but never cut to fit them."""
        real = {} if real_batch is None else _read(self.session, real_batch, sizes)
        fitted = sizes.checks[1:] if shapes_of(real) == sizes.inputs else sizes.checks
        if real:
            yield real
        for shapes in fitted:
            if real and all(np.greater_equal(shapes[name], real[name].shape).all() for name in real):
                yield {name: _repeated(array, shapes[name]) for name, array in real.items()}
            else:
                yield _made_up(self.graph, {name: self.session.inputs[name] for name in shapes}, self.params, shapes)

    def _predict(self, batch: Arrays) -> list[np.ndarray]:
        """The session itself predicts, unless it would run another graph, on parts of the batch, or not on MXNet."""
        session = self.session
        plain = session.traced and session.backend == "mxnet" and len(session.contexts) == 1 and not session.bucketed
        if plain and not self.cut and batch.keys() == session.inputs.keys():
            with contextlib.suppress(ShapeError):  # A Session refuses some heads that have a clear prediction.
                outputs = _isolated_session(session).predict(batch)
                return [output for output in outputs if output.size]  # Losses are empty.
        return _on_mxnet(self.graph, batch | self.params)

    def differing_in_stages(self, batch: Arrays) -> list[Tensor]:
        """Compare what reaches each layer that chooses or draws, and go on from it with the same values on both sides.

        Otherwise a rounding error could tip the choice between two near scores, and no two draws would be equal.
        """
        nodes = self.graph.nodes()
        choosers = [node for node in nodes if node.op in traits.DISCONTINUOUS or node.op in traits.MAGNIFYING]
        samplers = [node for node in nodes if always_random(node)]
        draws = [tensor for tensor in self.graph.tensors() if tensor.node in samplers]
        sources = list(dict.fromkeys(tensor for node in choosers for tensor in node.inputs))
        choices = [tensor for tensor in self.graph.tensors() if tensor.node in choosers]
        reaching = [*sources, *(tensor for node in samplers for tensor in node.inputs), *self.graph.outputs]
        results = [tensor for tensor in reaching if tensor not in draws and not tensor.node.is_variable]

        given = {
            tensor: variable(f"{PREFIX}given{index}") for index, tensor in enumerate(dict.fromkeys(sources + draws))
        }
        values = dict(zip(given, _on_mxnet(Graph(list(given)), batch | self.params)))
        for tensor in [node.inputs[0] for node in choosers if node.op in traits.UNSTABLE_SORT]:
            values[tensor] = _without_ties(values[tensor])
        inputs = batch | {given[tensor].node.name: array for tensor, array in values.items()}
        wiring = {node: [given[t] if t in draws or node in choosers else t for t in node.inputs] for node in nodes}
        graph = Graph(list(dict.fromkeys([*choices, *results])))
        if not graph.outputs:
            return []
        with _temporarily_changed(wiring):
            used = [name for name in variable_names(graph.outputs) if name in inputs]
            specs = {name: Spec(inputs[name].shape, inputs[name].dtype, batch_axis=None) for name in used}
            differing = _differing(graph, self.export(graph, specs)(inputs), _on_mxnet(graph, inputs | self.params))
        return [tensor for tensor in differing if tensor in choices] or differing
