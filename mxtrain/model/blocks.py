"""A Gluon block as a Model: traced into a graph where that is faithful, and otherwise as it is."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import attrs
import mxnet as mx
import numpy as np

from mxtrain.errors import InputError, ShapeError, listed, mxnet_reason
from mxtrain.graph import calls
from mxtrain.graph.calls import flattened
from mxtrain.graph.nodes import Graph, variable_names
from mxtrain.graph.shapes import tensor_shapes
from mxtrain.model.initializers import Initial
from mxtrain.model.model import Model
from mxtrain.model.setup import BlockSetup
from mxtrain.model.tracing import Trace, UntraceableError
from mxtrain.params import Arrays
from mxtrain.runtime import gluon
from mxtrain.runtime.modes import classic


def traced_model(trace: Trace, initial: Initial, context: mx.Context) -> tuple[Model, Arrays]:
    """The Model, and the first values that are still to be written into its parameters."""
    setup, parameters = trace.setup, trace.setup.parameters()
    symbol = trace.with_loss("train", {}, ())[0]
    variables, predicted_from = symbol.list_inputs(), trace.outputs["predict"].list_inputs()
    inputs = {name: spec for name, spec in setup.inputs.items() if name in variables}
    labels = {name: spec for name, spec in setup.labels.items() if setup.loss and name in variables}
    unknown = [name for name in variables if name not in inputs | labels | parameters]
    _reject_unregistered_parameters(setup, unknown, predicted_from)
    model = Model.of_graph(symbol, inputs, labels, {name: parameter.dtype for name, parameter in parameters.items()})
    model.block_setup, model.trace = setup, trace
    model.check_dtypes(context)  # On any backend, since MXNet compares the graph with the block.
    model.training_only = set(list(model.inputs)[1:]) - set(predicted_from)
    model.labels = {  # Metrics can use those that no loss does.
        name: model.labels.get(name, attrs.evolve(spec, dtype=spec.dtype or "float32"))
        for name, spec in setup.labels.items()
    }
    _reject_dynamic_shapes(setup, model)

    # Parameters that the forward pass doesn't reach are still saved and loaded with the block.
    model.constant = {name for name, p in parameters.items() if name not in model.shapes and p.shape and all(p.shape)}
    for name, parameter in parameters.items():
        if name in model.constant:
            model.shapes[name], model.dtypes[name] = tuple(parameter.shape), parameter.dtype
    model.parameters = {name: parameter for name, parameter in parameters.items() if name in model.shapes}
    empty = _uninitialized(model.parameters)
    values = _first_values(model, initial, empty, context)
    for name, parameter in model.parameters.items():
        try:
            parameter.shape = model.shapes[name]
        except AssertionError:
            raise ShapeError(
                f"{name} has shape {parameter.shape}, but these inputs need {model.shapes[name]}."
            ) from None
        if name in empty:
            parameter.initialize(ctx=context, default_init=_gluon_default(initial) or mx.init.Uniform())
        gluon.finish_initialization(parameter)
    model.move(context)
    return model, values


def _reject_unregistered_parameters(setup: BlockSetup, names: Collection[str], of_block: Collection[str]) -> None:
    """`names` are the graph's variables that are no Parameters of the block or of its loss."""
    if names and setup.loss and set(names).isdisjoint(of_block):
        raise UntraceableError(setup.loss_name, f"it uses another block's Parameters, {listed(names, 2)}")
    if names:
        raise InputError(
            f"The block uses Parameters that collect_params() doesn't find: {listed(names)}. "
            "Register child blocks as attributes or in a HybridSequential, not in a plain list."
        )


def _reject_dynamic_shapes(setup: BlockSetup, model: Model) -> None:
    known = model.shapes | {name: spec.shape for name, spec in (model.inputs | model.labels).items() if spec.shape}
    for who, symbol in (setup.block_name, model.symbol), (setup.loss_name, model.training_graph):
        graph = Graph.parse(symbol)
        inferable = set(variable_names(graph.outputs)) <= known.keys()
        if inferable and set(graph.tensors()) - tensor_shapes(graph, known).keys():
            raise UntraceableError(who, "the shape of a tensor depends on the data's values")


def untraced_model(
    setup: BlockSetup,
    initial: Initial,
    context: mx.Context,
    give_shapes: Callable[[Model, mx.Context], None],
    must_run: bool,
) -> tuple[Model, Arrays]:
    """As `traced_model`. `give_shapes` calls the block, if its Parameters wait for shapes or if it `must_run`."""
    parameters = setup.parameters()
    floats = [np.dtype(p.dtype).name for p in parameters.values() if np.dtype(p.dtype).kind == "f"]
    specs = setup.inputs | {n: spec for n, spec in setup.labels.items() if spec.shape or n not in setup.inputs}
    typed = {name: attrs.evolve(spec, dtype=spec.dtype or [*floats, "float32"][0]) for name, spec in specs.items()}
    model = Model(
        {name: typed[name] for name in flattened(setup.arguments)},
        {name: typed[name] for name in setup.labels},
        training_only=flattened(setup.arguments[max(1, calls.positional(setup.block)[0]) :]),
        untyped={name for name, spec in specs.items() if spec.dtype is None},
        block_setup=setup,
    )
    model.align_labels([name for name, spec in model.labels.items() if not spec.shape])
    empty = _uninitialized(parameters)
    with setup.numpy.entered():
        for name in empty:
            with _explained(f"{name} can't be initialized"):
                parameters[name].initialize(ctx=context, default_init=_gluon_default(initial) or mx.init.Uniform())
    model.move(context)
    if must_run or any(gluon.first_array(parameter) is None for parameter in parameters.values()):
        with _explained(f"{setup.block_name} fails on made-up inputs of the example shapes"):
            give_shapes(model, context)
    take_in_parameters(model, context)
    return model, _first_values(model, initial, empty, context)


def take_in_parameters(model: Model, context: mx.Context) -> None:
    """Make all Parameters that have a value those of a model that is not traced."""
    everything = model.setup.parameters()
    model.parameters = {name: p for name, p in everything.items() if gluon.first_array(p) is not None}
    arrays = {name: classic(gluon.first_array(parameter)) for name, parameter in model.parameters.items()}
    model.shapes = {name: array.shape for name, array in arrays.items()}
    model.dtypes = {name: np.dtype(array.dtype) for name, array in arrays.items()}
    model.auxiliary = _running_statistics(model.parameters, gluon.descendants(model.setup.roots))
    model.move(context)


def _running_statistics(parameters: Mapping[str, mx.gluon.Parameter], blocks: Iterable[mx.gluon.Block]) -> list[str]:
    """The Parameters that a pass itself may change."""
    inner = [gluon.symbol_of(block) for block in blocks if isinstance(block, mx.gluon.SymbolBlock)]
    in_graphs = {name for symbol in inner for name in symbol.list_auxiliary_states()}
    return [
        name
        for name, parameter in parameters.items()
        if name in in_graphs or not (gluon.is_differentiable(parameter) or isinstance(parameter, mx.gluon.Constant))
    ]


def _uninitialized(parameters: Mapping[str, mx.gluon.Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if not gluon.contexts_of(parameter)]


def _first_values(model: Model, initial: Initial, empty: Collection[str], context: mx.Context) -> Arrays:
    """The values that don't come from Gluon's own initialization."""
    values = initial.given(model.shapes, [*model.inputs, *model.labels], model.block)
    # Gluon applies an mx.init default by its own rules; a function or an array stands in for a missing `init`.
    # A SymbolBlock's Parameters have no `init`, and Gluon would draw even a running variance at random.
    ours = _gluon_default(initial) is None or isinstance(model.block, mx.gluon.SymbolBlock)
    for name, parameter in model.parameters.items():
        statistic = name in model.auxiliary and (model.traced or name.endswith(("_mean", "_var")))
        undecided = name in empty and parameter.init is None and (ours or statistic)
        if name not in values and (name in initial.by_name or undecided):
            described = mx.init.InitDesc(name)
            values[name] = initial.draw(described, model.shapes[name], model.dtypes[name], context, statistic)
    return values


def _gluon_default(initial: Initial) -> mx.init.Initializer | None:
    """The default initializer, if it is one that Gluon can apply."""
    if initial.default is None:
        return mx.init.Uniform()
    return initial.default if isinstance(initial.default, mx.init.Initializer) else None


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = mxnet_reason(error) if isinstance(error, mx.MXNetError) else f"{type(error).__name__}: {error}"
        raise InputError(
            f"{what}: {textwrap.shorten(cause, 500).rstrip('.')}. Check the inputs' shapes and dtypes, or initialize "
            "the block and call it once before you make the Session."
        ) from error
