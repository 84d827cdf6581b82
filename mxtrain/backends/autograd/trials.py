"""Trial calls of a Gluon block, which leave no mark on it: to give it its shapes, and to compare it with its trace."""

from __future__ import annotations

import contextlib
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.arrays import agree, to_numpy
from mxtrain.backends.autograd.calling import as_argument, as_node
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.backends.autograd.inspection import Journal
from mxtrain.backends.mxnet.binding import corrected_executor
from mxtrain.errors import MXTrainError, mxnet_reason
from mxtrain.graph import calls, kinds, traits
from mxtrain.graph.calls import flattened
from mxtrain.graph.indices import index_checks
from mxtrain.graph.nodes import Graph, variable_names
from mxtrain.graph.shapes import Shape, batch_size, shapes_at, tensor_shapes
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch
from mxtrain.model.setup import BlockSetup
from mxtrain.model.tracing import HYBRIDIZE, Stage, Trace, UntraceableError
from mxtrain.params import Arrays
from mxtrain.runtime import eager, gluon, hybridized, private
from mxtrain.runtime.devices import forget_errors
from mxtrain.runtime.flow import Flow, users_line
from mxtrain.runtime.modes import seeded
from mxtrain.runtime.reachable import PythonState, python_state_kept

_ROWS = 3  # Of the made-up inputs. A single row would hide what mixes rows.


@contextlib.contextmanager
def without_side_effects(
    setup: BlockSetup,
    context: mx.Context,
    watchers: Sequence[contextlib.AbstractContextManager[Any]] = (),
    deterministic: bool = False,
    training: bool = False,
) -> Iterator[tuple[PythonState, Journal]]:
    """Call a block with its faulty kernels corrected, and undo what that does to Python's state and the Parameters.

    The `watchers` see the calls as the block makes them. A `deterministic` trial uses no random numbers and no batch's
    statistics. Only a deterministic one may be `training`.
    """
    parameters = setup.parameters().values()
    own = []
    for parameter in parameters:
        array = gluon.first_array(parameter)
        if array is not None and array.stype != "default":  # Gluon would ask a Trainer for its rows.
            own.append((parameter, array))
        elif array is not None and parameter.grad_req == "null":  # A write through a view escapes the Journal.
            own.append((parameter, array.copy()))

    def array_of(key: int) -> NDArray | None:
        arrays = (gluon.first_array(parameter) for parameter in parameters)
        return next((array for array in arrays if array is not None and eager.key_of(array) == key), None)

    journal = Journal(array_of)
    names = traits.SAMPLER | traits.MAY_DRAW | traits.BATCH_NORM | {"Embedding"} if deterministic else set()
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(python_state_kept(setup.functions))
        stack.callback(journal.undo)
        for scope in (
            eager.Substitution(own),
            setup.numpy.entered(),
            context,
            mx.autograd.record() if training else mx.autograd.pause(),
            Corrector(gluon.descendants(setup.roots)).installed(),
            setup.first_calls.as_first_called(),
            eager.OperatorHooks(dict.fromkeys(names, _deterministic_call), journal.note).installed(),
            eager.host_writes_noted(journal.note),
            *watchers,
            hybridized.recompiled(_deterministic_symbol if deterministic else lambda symbol: symbol),
        ):
            stack.enter_context(scope)
        yield state, journal


def _deterministic_call(call: eager.Call) -> NDArray | None:
    call.options |= kinds.deterministic_options(as_node(call))
    if call.op not in traits.SAMPLER:
        return None
    result = call.run()
    with mx.autograd.pause():
        flattened(result)[0].detach()[...] = kinds.FIXED_SAMPLE
    return result


def _deterministic_symbol(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    graph = Graph.parse(symbol)
    if not kinds.make_deterministic(graph):
        return symbol
    return graph.symbol() if type(symbol) is mx.sym.Symbol else graph.symbol().as_np_ndarray()


def _made_up(shape: Shape, dtype: np.dtype, random: np.random.Generator) -> np.ndarray:
    """Rows that differ, and are also valid as ids. An array of one axis may hold lengths, so it has no zero."""
    return random.uniform(len(shape) == 1, 2, shape).astype(dtype)


def give_shapes(model: Model, context: mx.Context) -> None:
    """Call a block so that its deferred Parameters get their shapes: in both modes and, if need be, at both signs."""
    setup, random = model.setup, np.random.default_rng(0)
    made_up = {name: _made_up(spec.shape, spec.dtype, random) for name, spec in model.inputs.items()}
    errors: list[Exception] = []
    for training, factor in [(False, 1), (True, 1), (True, -1), (True, 0), (True, 100)]:
        scaled = {name: x * factor if x.dtype.kind == "f" and x.ndim > 1 else x for name, x in made_up.items()}
        arrays = {name: as_argument(values, context, setup.numpy) for name, values in scaled.items()}
        try:
            with without_side_effects(setup, context, [eager.mode_answered(training)]):
                for output in flattened(calls.call(setup.block, calls.arguments(setup.arguments, arrays))):
                    if isinstance(output, NDArray):  # The first pass refuses anything else, and says why.
                        output.wait_to_read()
        except Exception as error:
            errors.append(error)
            if len(errors) == 2 and factor == 1:
                raise errors[0] from None
        else:
            if all(gluon.first_array(parameter) is not None for parameter in setup.block.collect_params().values()):
                break
    for parameter in setup.parameters().values():
        if (array := gluon.first_array(parameter)) is not None:
            with setup.numpy.entered():
                private.plain_layout(array)


def compare_trace(model: Model, params: Arrays, batch: Batch | None = None) -> bool:
    """Raise UntraceableError unless a traced block and its loss do on arrays what their graphs do.

    Returns False if the loss can't be compared until a `batch` shows its labels' shapes. With one, only that is done.
    """
    assert model.trace is not None
    comparison = _Comparison(model, model.trace, _varied(params, model.learnable()))
    stages: list[Stage] = list(model.trace.flows) if batch is None else ["loss"]
    for stage in stages:
        if batch is None:
            inputs = list(comparison.made_up_inputs(stage))
        else:
            inputs = [_unmasked(batch.sample()[0]), _unmasked(batch)]
        if not inputs and stage == "loss":
            return False
        comparison.check(stage, inputs)
    return True


def _unmasked(batch: Batch) -> dict[str, np.ndarray]:
    return {name: np.ma.filled(to_numpy(array), 0) for name, array in batch.arrays.items()}


def _varied(params: Arrays, learnable: Sequence[str]) -> dict[str, np.ndarray]:
    """Copies of the parameters. A layer that starts at zero would hide those before it, so it gets other values."""
    random, copies = np.random.default_rng(0), {name: array.asnumpy() for name, array in params.items()}
    for name in learnable:
        if not copies[name].any():
            copies[name] = random.uniform(0, 1 / math.sqrt(copies[name].size), copies[name].shape)
    return copies


class _Results(NamedTuple):
    outputs: list[np.ndarray]
    gradients: list[np.ndarray]


@attrs.frozen
class _Comparison:
    model: Model
    trace: Trace
    params: Mapping[str, np.ndarray]

    def _graph(self, stage: Stage) -> Graph:
        symbols = self.trace.losses["train", False] if stage == "loss" else [self.trace.outputs[stage]]
        return Graph.parse(mx.sym.Group(symbols))

    def made_up_inputs(self, stage: Stage) -> Iterator[dict[str, np.ndarray]]:
        """A few rows and, since the code may insist on them, as many as the example has."""
        model, specs, graph = self.model, self.model.inputs | self.model.labels, self._graph(stage)
        described = {name: spec for name, spec in specs.items() if spec.shape}
        outputs = self._graph("train" if stage == "loss" else stage).outputs[:1]
        for rows in dict.fromkeys([_ROWS, batch_size(described)]):
            known = shapes_at(described, rows)
            with contextlib.suppress(MXTrainError):
                output = tensor_shapes(Graph(outputs), model.shapes | known).get(outputs[0], (1,))
                for guess in (output[:-1] or output, output):  # For labels: class ids, or a value for each output
                    shapes = {name: guess for name in variable_names(graph.outputs) if name in specs} | known
                    if (values := self._made_up_at(graph, shapes)) is not None:
                        yield values
                        break

    def _made_up_at(self, graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray] | None:
        try:
            inferred = tensor_shapes(graph, {**self.model.shapes, **shapes})
        except MXTrainError:
            return None
        random, specs = np.random.default_rng(0), self.model.inputs | self.model.labels
        values = {name: _made_up(shape, specs[name].dtype, random) for name, shape in shapes.items()}
        for check in index_checks(graph, inferred, shapes):
            ids = random.integers(min(max(check.least, 1), check.most), check.most + 1, shapes[check.name])
            values[check.name] = ids.astype(specs[check.name].dtype)
        return values

    def check(self, stage: Stage, inputs: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Compare on the first of the `inputs` that both take: on the CPU or, if that lacks a kernel, on the device."""
        setup, failure = self.trace.setup, "no made-up inputs fit it"
        who = setup.loss_name if stage == "loss" else setup.block_name
        contexts = dict.fromkeys([mx.cpu(), *(array.ctx for array in self.model.params.values())])
        for context, values in ((context, values) for context in contexts for values in inputs):
            flow = Flow(lambda: setup.first_calls.inside)
            try:
                expected = self._on_arrays(stage, self._arrays(values, context), flow)
                found = self._on_graph(stage, self._arrays(values, context))
            except Exception as error:
                forget_errors()
                if isinstance(error, AssertionError) and "Symbol instances" in str(error):
                    return  # It calls `mx.sym` by name, so its graph is all the meaning that it has.
                cause = mxnet_reason(error) if isinstance(error, mx.MXNetError) else f"{type(error).__name__}: {error}"
                where = f" ({line})" if (line := users_line(error)) and flow.executed else ""
                failure = f"a trial raised {textwrap.shorten(cause, 300).rstrip('.')}{where}"
                continue
            if line := flow.departure_from(self.trace.flows[stage]):
                reason = f"on arrays it takes another branch than on Symbols ({line}), as after `if F is mx.nd`"
                raise UntraceableError(who, reason, HYBRIDIZE)
            if not _same_outputs(found.outputs, expected.outputs):
                reason = "its graph gives other results than it does itself"
                raise UntraceableError(who, reason, "On a Symbol, x[0] is the first output, not the first row.")
            if not _same_gradients(found.gradients, expected.gradients):
                raise UntraceableError(setup.block_name, "its graph gives other gradients than it does itself")
            return
        raise UntraceableError(who, f"its graph could not be compared with it, since {failure}", HYBRIDIZE)

    def _arrays(self, values: Mapping[str, np.ndarray], context: mx.Context) -> Arrays:
        dtypes = {name: array.dtype for name, array in values.items()} | self.model.dtypes
        return {name: mx.nd.array(array, context, dtypes[name]) for name, array in {**self.params, **values}.items()}

    def _differentiated(self, stage: Stage) -> list[str]:
        is_last = stage == "loss" or (stage == "train" and self.trace.setup.loss is None)
        trains = self.model.has_loss or self.trace.setup.trains
        used = set(variable_names(self._graph(stage).outputs))
        return [name for name in self.model.learnable() if name in used] if is_last and trains else []

    def _on_arrays(self, stage: Stage, arrays: Arrays, flow: Flow) -> _Results:
        setup, differentiated = self.trace.setup, self._differentiated(stage)
        context = next(iter(arrays.values())).ctx
        for name in differentiated:
            arrays[name].attach_grad()
        with (
            eager.Substitution((parameter, arrays[name]) for name, parameter in self.model.parameters.items()),
            seeded(0),
            without_side_effects(setup, context, deterministic=True, training=stage != "predict"),
        ):
            with contextlib.nullcontext() if stage == "loss" else flow.recorded():
                result = calls.call(setup.block, calls.arguments(setup.arguments, arrays))
            if stage == "loss" and setup.loss:
                with flow.recorded():
                    result = setup.loss(result, dict.fromkeys(self.model.labels) | arrays)
            outputs = flattened(result)
            values = [output.asnumpy() for output in outputs]
            ends = [output for output in outputs if differentiated and eager.is_recorded(output)]
            if ends:
                mx.autograd.backward(ends, [_head_gradient(output) for output in ends])
        return _Results(values, [arrays[name].grad.asnumpy() for name in differentiated])

    def _on_graph(self, stage: Stage, arrays: Arrays) -> _Results:
        graph, grads = self._graph(stage), {name: arrays[name].zeros_like() for name in self._differentiated(stage)}
        kinds.make_deterministic(graph)
        with seeded(0):
            executor = corrected_executor(graph, next(iter(arrays.values())).ctx, arrays, grads, stage != "predict")
            values = [output.asnumpy() for output in executor.forward(stage != "predict")]
            if grads:
                executor.backward([_head_gradient(output) for output in executor.outputs])
            return _Results(values, [grad.asnumpy() for grad in grads.values()])


def _head_gradient(output: NDArray) -> NDArray:
    values = np.random.default_rng(0).uniform(0.5, 1.5, output.size).reshape(output.shape)
    with mx.autograd.pause():
        return mx.nd.array(values, output.ctx, output.dtype)


def _same_outputs(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    if [array.size for array in found] != [array.size for array in expected]:
        return False
    pairs = zip(found, expected, strict=True)
    return all(agree(one.ravel(), other.ravel(), 2e-2 if one.dtype == np.float16 else 1e-3) for one, other in pairs)


def _same_gradients(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    """A gradient that is 0 but for rounding is judged by the size of the others."""
    largest = max((np.abs(array[np.isfinite(array)]).max(initial=0) for array in expected), default=0)
    return all(agree(one, other, 2e-2, 1e-5 * largest) for one, other in zip(found, expected, strict=True))
