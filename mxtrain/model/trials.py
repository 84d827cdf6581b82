"""Trial calls of a Gluon block, which leave no mark on it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs
import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, SymbolBlock

from mxtrain.arrays import agree
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.backends.mxnet.binding import corrected_executor
from mxtrain.errors import MXTrainError
from mxtrain.graph import calls, heads
from mxtrain.graph.calls import LossCall, Nested, flattened
from mxtrain.graph.indices import index_rules
from mxtrain.graph.kinds import always_random
from mxtrain.graph.nets import Mode, UntraceableError
from mxtrain.graph.nodes import Graph, Node
from mxtrain.graph.shapes import Shape, Spec, batch_size, shapes_at, tensor_shapes
from mxtrain.model.model import Model
from mxtrain.params import Arrays
from mxtrain.runtime import eager, gluon, private
from mxtrain.runtime.devices import forget_errors
from mxtrain.runtime.modes import NumpyMode, seeded


def running_statistics(parameters: Mapping[str, Parameter], blocks: Iterable[Block]) -> list[str]:
    """The Parameters that a pass itself may change."""
    inner = [gluon.symbol_of(block) for block in blocks if isinstance(block, SymbolBlock)]
    in_graphs = {name for symbol in inner for name in symbol.list_auxiliary_states()}
    return [
        name
        for name, parameter in parameters.items()
        if name in in_graphs or not (gluon.is_differentiable(parameter) or isinstance(parameter, mx.gluon.Constant))
    ]


def maybe_written(parameters: Mapping[str, Parameter], blocks: Iterable[Block]) -> list[str]:
    """The running statistics, and the Parameters with no gradient, in which a block's own code may keep a state."""
    statistics = running_statistics(parameters, blocks)
    return [name for name, parameter in parameters.items() if name in statistics or parameter.grad_req == "null"]


def graph_nodes(blocks: Iterable[Block]) -> list[Node]:
    """The operators inside the SymbolBlocks among `blocks`."""
    symbols = [gluon.symbol_of(block) for block in blocks if isinstance(block, SymbolBlock)]
    return [node for symbol in symbols for node in Graph.parse(symbol).nodes()]


@contextlib.contextmanager
def unmarked(blocks: Sequence[Block], training: bool) -> Iterator[tuple[eager.ModeUse, eager.Attributes]]:
    """Call blocks in inference mode, each by itself, and give them their attributes back afterwards.

    With `training`, their code takes its training branches.
    """
    before = eager.Attributes(blocks)
    try:
        with (
            eager.unhybridized(blocks),
            mx.autograd.pause(),
            Corrector(blocks).installed(training=False),
            eager.mode_answered(training) as use,
        ):
            yield use, before
    finally:
        before.restore()


def as_argument(values: np.ndarray | mx.nd.NDArray, context: mx.Context, numpy: NumpyMode) -> mx.nd.NDArray:
    """A batch's array as a block takes it."""
    if isinstance(values, np.ndarray):
        array = mx.nd.empty(values.shape, context, values.dtype)
        private.write(array, np.ascontiguousarray(values))
    else:
        array = values if values.ctx == context else values.copyto(context)
    return array.as_np_ndarray() if numpy.arrays else array


def _made_up(shape: Shape, dtype: np.dtype, random: np.random.Generator) -> np.ndarray:
    """Rows that differ, and are also valid as ids. An array of one axis may hold lengths, so it has no zero."""
    return random.uniform(len(shape) == 1, 2, shape).astype(dtype)


def give_shapes(
    block: Block,
    arguments: Sequence[Nested],
    inputs: Mapping[str, Spec],
    parameters: Mapping[str, Parameter],
    numpy: NumpyMode,
    context: mx.Context,
) -> None:
    """Call a block so that its deferred Parameters get their shapes: in both modes and, if need be, at both signs."""
    random, blocks = np.random.default_rng(0), gluon.descendants([block])
    made_up = {name: _made_up(spec.shape, spec.dtype, random) for name, spec in inputs.items()}
    own = block.collect_params().keys() & parameters.keys()
    errors: list[Exception] = []
    attempts = [(False, 1), (True, 1), (True, -1), (True, 0), (True, 100)]
    for training, factor in attempts:
        arrays = {
            name: as_argument(
                values * factor if values.dtype.kind == "f" and values.ndim > 1 else values, context, numpy
            )
            for name, values in made_up.items()
        }
        statistics = [parameters[name] for name in maybe_written(parameters, blocks)]
        copies = [(p, array.copy()) for p in statistics if (array := gluon.first_array(p)) is not None]
        sparse = [
            (p, a) for p in parameters.values() if (a := gluon.first_array(p)) is not None and a.stype != "default"
        ]
        try:
            with numpy.entered(), context, eager.Substitution(copies + sparse), unmarked(blocks, training):
                for output in flattened(calls.call(block, calls.arguments(arguments, arrays))):
                    if isinstance(output, mx.nd.NDArray):  # The first pass refuses anything else, and says why.
                        output.wait_to_read()
        except Exception as error:
            errors.append(error)
            if len(errors) == 2 and factor == 1:
                raise errors[0] from None
        else:
            if all(gluon.first_array(parameters[name]) is not None for name in own):
                break
    for parameter in parameters.values():
        if (array := gluon.first_array(parameter)) is not None:
            with numpy.entered():
                private.plain_layout(array)


@attrs.frozen
class _Comparison:
    """A block on the CPU, with copies of its parameters."""

    model: Model
    block: Block
    arguments: Sequence[Nested]
    params: Arrays

    def shapes(self, culprit: object, graph: Graph) -> dict[str, Shape] | None:
        """Shapes for the inputs and labels that the graph takes. A single row would hide what mixes rows."""
        model, specs = self.model, self.model.inputs | self.model.labels
        described = {name: spec for name, spec in specs.items() if spec.shape}
        rows = batch_size(described)
        candidates = [shapes_at(described, size) for size in ([2, 1] if rows == 1 else [rows])]
        needed = [node.name for node in graph.nodes() if node.is_variable and node.name in specs]
        dynamic = False
        for known in candidates:
            with contextlib.suppress(MXTrainError):
                output = tensor_shapes(Graph(graph.outputs[:1]), model.shapes | known).get(graph.outputs[0], (1,))
                for guess in (output[:-1] or output, output):  # For labels: class ids, or a value for each output
                    shapes = dict.fromkeys(needed, guess) | known
                    with contextlib.suppress(MXTrainError):
                        if set(graph.tensors()) <= tensor_shapes(graph, model.shapes | shapes).keys():
                            return shapes
                        dynamic = True
        if dynamic:
            raise UntraceableError(culprit, "the shape of a tensor depends on the data's values")
        return None

    def check(self, culprit: object, graph: Graph, training: bool, then: Callable[[Nested, Arrays], Nested]) -> None:
        """Refuse the graph if its outputs aren't `then(the block's result, the batch)`."""
        shapes = self.shapes(culprit, graph)
        if shapes is None:
            return
        batch = self._batch(graph, shapes)
        try:
            with mx.cpu(), seeded(0), unmarked(gluon.descendants([self.block, culprit]), training):
                result = calls.call(self.block, calls.arguments(self.arguments, batch))
                expected = [array.asnumpy() for array in flattened(then(result, batch))]
            executor = corrected_executor(graph, mx.cpu(), self.params | batch, {})
            with seeded(0):
                found = [array.asnumpy() for array in executor.forward()]
        except Exception:  # It takes Symbols only, or needs a kernel that runs on a GPU alone.
            forget_errors()
            return
        custom = any(node.op == "Custom" for node in graph.nodes())
        # One seed gives one random operator the same numbers. Several may run in another order in the graph.
        random = sum(map(always_random, graph.nodes())) > 1 or (custom and _unsteady(executor))
        if len(found) != len(expected) or not all(_agree(*pair, random) for pair in zip(found, expected)):
            raise UntraceableError(
                culprit,
                "its graph gives other results than it does itself. On a Symbol, x[0] is the first output, not the "
                "first row, and Python code runs only once",
            )

    def _batch(self, graph: Graph, shapes: Mapping[str, Shape]) -> Arrays:
        random, specs = np.random.default_rng(0), self.model.inputs | self.model.labels
        values = {name: _made_up(shape, specs[name].dtype, random) for name, shape in shapes.items()}
        for rule in index_rules(graph, tensor_shapes(graph, {**self.model.shapes, **shapes}), shapes):
            ids = random.integers(min(max(rule.least, 1), rule.most), rule.most + 1, shapes[rule.name])
            values[rule.name] = ids.astype(specs[rule.name].dtype)
        return {name: mx.nd.array(array, mx.cpu(), array.dtype) for name, array in values.items()}


def _unsteady(executor: mx.executor.Executor) -> bool:
    """Whether a second pass gives other results."""
    first = [array.asnumpy() for array in executor.outputs]
    return not all(_agree(new.asnumpy(), old, False) for new, old in zip(executor.forward(), first, strict=True))


def _agree(found: np.ndarray, expected: np.ndarray, random: bool) -> bool:
    if random or found.size != expected.size:
        return found.size == expected.size
    tolerance = 2e-2 if found.dtype == np.float16 else 1e-3
    return agree(found.ravel(), expected.ravel(), tolerance)


def compare_trace(
    model: Model,
    parameters: Mapping[str, Parameter],
    params: Arrays,
    arguments: Sequence[Nested],
    loss: LossCall | None,
) -> None:
    """Raise UntraceableError unless a traced block and its loss compute what their graphs do, on made-up inputs."""
    random, copies, learnable = np.random.default_rng(0), {}, set(model.learnable())
    for name, array in params.items():
        values = array.asnumpy()
        if not values.any() and name in learnable:  # A layer that starts at zero would hide those before it.
            values = random.uniform(0, 1 / math.sqrt(values.size), values.shape)
        elif name in learnable:  # A value that Python code has read from a Parameter is fixed in the graph.
            values = values * 0.9
        copies[name] = mx.nd.array(values, mx.cpu(), array.dtype)
    comparison = _Comparison(model, model.block, arguments, copies)

    def graph_of(mode: Mode) -> tuple[Graph, int]:
        symbol, visible = model.net.with_loss(None, {}, (), mode)
        return Graph.parse(symbol), visible

    with eager.Substitution((parameters[name], array) for name, array in copies.items()):
        comparison.check(model.block, Graph.parse(model.net.symbol), False, lambda result, _: result)
        graph, visible = graph_of("train")
        if model.branches and heads.find_heads(graph.outputs):
            comparison.check(model.block, Graph(graph.outputs[:visible]), True, lambda result, _: result)
        if loss is not None:
            unused = dict.fromkeys(model.labels)  # The batch holds only those that the graph takes.
            comparison.check(loss.loss, graph, True, lambda result, batch: [result, loss(result, unused | batch)])
