"""`bind`: a plain, initialised executor for a loop of your own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mxnet as mx

from mxtrain.arrays import is_float
from mxtrain.backends.mxnet import corrections, executors
from mxtrain.errors import whole
from mxtrain.graph.heads import label_names
from mxtrain.graph.indices import batch_checks
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import apply
from mxtrain.graph.shapes import (
    Inputs,
    as_specs,
    check_dtypes,
    check_names,
    tensor_dtypes,
    tensor_shapes,
    variable_shapes,
)
from mxtrain.keys import Names
from mxtrain.model.initializers import Initial, Initializer, gluon_constants
from mxtrain.params import Arrays, ParameterSource, select
from mxtrain.runtime import private
from mxtrain.runtime.contexts import computed_by_torch, resolve_context
from mxtrain.runtime.modes import exclusive, seeded


def executor_on(
    symbol: mx.sym.Symbol, context: mx.Context, arrays: Arrays, grads: Arrays, share: mx.executor.Executor | None = None
) -> mx.executor.Executor:
    """Bind a Symbol to existing arrays. Only the arguments in `grads` get a gradient."""
    return executors.Binding(symbol, context, arrays, grads, dict.fromkeys(grads, "write")).bind(symbol, share)


def corrected_executor(
    graph: Graph, context: mx.Context, arrays: Arrays, grads: Arrays, training: bool = False
) -> mx.executor.Executor:
    """Apply the corrections to `graph`, and bind it with none of MXNet's fusion."""
    if not computed_by_torch(context):
        binding = executors.Binding(graph.symbol(), context, arrays, grads, dict.fromkeys(grads, "write"))
        apply(corrections.ALL, graph, binding.setting(training))
    with private.unfused():
        return executor_on(graph.symbol(), context, arrays, grads)


def _check_batches(executor: mx.executor.Executor, graph: Graph, inputs: Sequence[str]) -> None:
    """Make `forward` refuse the ids, lengths and, in training, labels that a Session refuses."""
    shapes = tensor_shapes(graph, {name: array.shape for name, array in executor.arg_dict.items()})
    labels = set(label_names(graph))
    features, params = set(inputs) - labels, executor.arg_dict.keys() - set(inputs) - labels
    checks = {True: batch_checks(graph, shapes, inputs, params), False: batch_checks(graph, shapes, features, params)}
    forward, reshape = executor.forward, executor.reshape

    def checked_forward(is_train: bool = False, **given: mx.nd.NDArray) -> list[mx.nd.NDArray]:
        bound = executor.arg_dict
        if all(name in bound and getattr(array, "shape", None) == bound[name].shape for name, array in given.items()):
            for check in checks[bool(is_train)]:  # Otherwise MXNet refuses the call.
                check.check(bound | given)
        return forward(is_train, **given)

    def checked_reshape(*args: bool, **sizes: tuple[int, ...]) -> mx.executor.Executor:
        reshaped = reshape(*args, **sizes)
        _check_batches(reshaped, graph, inputs)
        return reshaped

    if checks[True]:
        vars(executor).update(forward=checked_forward, reshape=checked_reshape)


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
    executor always uses its current weights. Its gradients are summed over the batch. Faulty kernels are corrected,
    and ids and labels that are out of range are refused.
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
    binding = executors.Binding(graph.symbol(), context, arrays, grads, dict.fromkeys(grads, "write"))
    executor = binding.bind(binding.symbol) if computed_by_torch(context) else executors.corrected(binding, training)
    _check_batches(executor, graph, inputs)
    executor.input_names = tuple(inputs)  # Tells copy_params and the Monitor which arguments are data.
    return executor
