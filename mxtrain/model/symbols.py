"""A Symbol, or a function from bucket key to Symbol, as a Model."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import mxnet as mx

from mxtrain.arrays import with_every_row
from mxtrain.errors import InputError
from mxtrain.graph.heads import label_names
from mxtrain.graph.nodes import Graph, variable_options
from mxtrain.graph.rnn import rnn_states
from mxtrain.graph.shapes import Inputs, Spec, as_specs
from mxtrain.keys import Names
from mxtrain.model.initializers import Initial, gluon_constants
from mxtrain.model.model import BucketFunction, Model, bucket_of, bucket_symbol
from mxtrain.model.setup import nested_specs


def symbol_model(
    net: mx.sym.Symbol | BucketFunction,
    inputs: Inputs,
    labels: Names | Inputs | None,
    states: Collection[str],
    key: Hashable,
    initial: Initial,
    context: mx.Context,
) -> Model:
    """The shapes of `states` needn't be among the inputs."""
    bucketed = not isinstance(net, mx.sym.Symbol)
    if bucketed and not callable(net):
        raise InputError(f"A net is a Symbol, a Gluon block or a function from bucket key to Symbol; got {net!r}.")
    specs = as_specs(inputs)
    first = next(iter(specs.values()), Spec(()))
    symbol = bucket_symbol(net, bucket_of(first.shape, first) if key is None else key) if bucketed else net
    graph = Graph.parse(symbol)
    if labels is None:  # An autoencoder's label is its input.
        labels = [name for name in label_names(graph) if [name] != list(specs)]
    specs |= {name: Spec(()) for name in states if name not in specs}
    model = Model.of_graph(symbol, specs, nested_specs(labels)[0], {})
    model.bucket_function = net if bucketed else None
    model.constant = set(gluon_constants(symbol))

    omitted = rnn_states(graph, omitted=True)
    model.zero_states = [name for name in omitted if name in model.shapes and name not in initial.by_name]
    model.shapes = {name: shape for name, shape in model.shapes.items() if name not in model.zero_states}
    model.params = initial.arrays(symbol, model.shapes, model.dtypes, [*model.inputs, *model.labels], context)
    for name, options in variable_options(symbol).items():
        if name in model.params and options.get("__storage_type__") == "1":
            model.params[name] = with_every_row(model.params[name])
    return model
