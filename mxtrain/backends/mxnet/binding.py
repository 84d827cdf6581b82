"""`bind`: a plain, initialised executor for a loop of your own."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import mxnet as mx

from mxtrain.arrays import is_float
from mxtrain.backends.mxnet import corrections
from mxtrain.errors import listed, whole
from mxtrain.graph.heads import label_names
from mxtrain.graph.kinds import BATCH_NORMS
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Setting, apply
from mxtrain.graph.shapes import Inputs, as_specs, check_dtypes, check_names, tensor_dtypes, variable_shapes
from mxtrain.keys import Names
from mxtrain.model.initializers import Initial, Initializer, gluon_constants
from mxtrain.params import Arrays, ParameterSource, select
from mxtrain.runtime import private
from mxtrain.runtime.contexts import resolve_context
from mxtrain.runtime.modes import exclusive, seeded

logger = logging.getLogger(__name__)


def executor_on(
    symbol: mx.sym.Symbol, context: mx.Context, arrays: Arrays, grads: Arrays, share: mx.executor.Executor | None = None
) -> mx.executor.Executor:
    """Bind a Symbol to existing arrays. Only the arguments in `grads` get a gradient."""
    return symbol.bind(
        context,
        {name: arrays[name] for name in symbol.list_arguments()},
        args_grad=grads or None,
        grad_req=dict.fromkeys(grads, "write") if grads else "null",
        aux_states={name: arrays[name] for name in symbol.list_auxiliary_states()},
        shared_exec=share,
    )


def corrected_executor(
    graph: Graph, context: mx.Context, arrays: Arrays, grads: Arrays, training: bool = False
) -> mx.executor.Executor:
    """Apply the corrections to `graph`, and bind it with none of MXNet's fusion."""
    shapes = {name: array.shape for name, array in arrays.items()}
    dtypes = {name: array.dtype for name, array in arrays.items()}
    apply(corrections.ALL, graph, Setting(shapes, dtypes, (), grads, training, on_cpu=context.device_type != "gpu"))
    with private.unfused():
        return executor_on(graph.symbol(), context, arrays, grads)


def _list_arrays_like(symbol: mx.sym.Symbol, executor: mx.executor.Executor) -> None:
    """A correction may change the order of the variables, and callers pair these lists with their own Symbol's."""
    arguments, states = executor.arg_dict, executor.aux_dict
    if executor.grad_arrays:
        gradients = executor.grad_dict
        executor.grad_arrays = [gradients[name] for name in symbol.list_arguments()]
    executor.arg_arrays = [arguments[name] for name in symbol.list_arguments()]
    executor.aux_arrays = [states[name] for name in symbol.list_auxiliary_states()]


def _warn_of_statistics(graph: Graph) -> None:
    layers = [node.name for node in graph.nodes() if node.op in BATCH_NORMS and not node.option("use_global_stats")]
    if layers:
        logger.warning(
            "No argument gets a gradient, so MXNet runs no backward pass, and on a CPU the running statistics of %s "
            "won't change. Leave one parameter unfrozen, or pass input_grads=True.",
            listed(layers, 4),
        )


@exclusive
def bind(
    symbol: mx.sym.Symbol,
    shapes: Inputs,
    *,
    context: mx.Context | str = "cpu",
    training: bool = True,
    params: ParameterSource | None = None,
    initializers: Mapping[str, Initializer] | None = None,
    default_initializer: Initializer | None = None,
    frozen: Names = (),
    input_grads: bool = False,
    seed: int = 0,
) -> mx.executor.Executor:
    """Infer every shape from those of the inputs, and return an executor with initialised parameters.

    With `training`, parameters that are not `frozen` get gradients, and with `input_grads` the inputs do too. The
    executor always uses its current weights. Its gradients are summed over the batch. Faulty kernels are corrected.
    """
    context = resolve_context(context)
    specs = as_specs(shapes)
    check_names(specs, symbol)
    graph = Graph.parse(symbol)
    all_shapes = variable_shapes(graph, {name: spec.shape for name, spec in specs.items()})
    labels, auxiliary = label_names(graph), symbol.list_auxiliary_states()
    typed = tensor_dtypes(graph, dict.fromkeys(labels) | {name: spec.dtype for name, spec in specs.items()})
    check_dtypes(typed, context)
    dtypes = {tensor.node.name: dtype for tensor, dtype in typed.items() if tensor.node.is_variable}

    inputs = [name for name in all_shapes if name in specs or name in labels]
    param_shapes = {name: shape for name, shape in all_shapes.items() if name not in inputs}
    with seeded(whole("seed", seed, 0)):
        arrays = Initial(params, initializers or {}, default_initializer).arrays(
            symbol, param_shapes, dtypes, inputs, context
        )
    arrays |= {name: mx.nd.zeros(all_shapes[name], context, dtypes[name]) for name in inputs}

    fixed = {*auxiliary, *gluon_constants(symbol), *select(frozen, param_shapes), *(labels if input_grads else inputs)}
    grads = {
        name: mx.nd.zeros_like(array)
        for name, array in arrays.items()
        if training and name not in fixed and is_float(array)
    }
    shown = graph.symbol()
    if training and not grads:
        _warn_of_statistics(graph)
    executor = corrected_executor(graph, context, arrays, grads, training)
    _list_arrays_like(shown, executor)
    executor.shown_symbol = shown  # Tells the Monitor which tensors are the user's.
    executor.input_names = tuple(inputs)  # Tells copy_params and the Monitor which arguments are data.
    return executor
