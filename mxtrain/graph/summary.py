"""A table of a net's layers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import mxnet as mx

from mxtrain.graph.nodes import Graph, Tensor
from mxtrain.graph.shapes import Shape, tensor_shapes
from mxtrain.tables import aligned


def summarize(
    symbol: mx.sym.Symbol,
    inputs: Mapping[str, Shape],
    params: Mapping[str, Shape],
    trainable: Collection[str],
    auxiliary: Collection[str],
) -> str:
    """List each layer with its output's shape and its parameters. A shared parameter counts where it first appears."""
    graph = Graph.parse(symbol)
    shapes = tensor_shapes(graph, {**inputs, **params})
    sizes = {name: math.prod(shape) for name, shape in params.items()}
    unlisted = {name: size for name, size in sizes.items() if name not in auxiliary}
    rows = [("Layer", "Operator", "Output", "Parameters")]
    for node in graph.nodes():
        if node.name not in params or not node.is_variable:
            count = sum(unlisted.pop(tensor.node.name, 0) for tensor in node.inputs if tensor.node.is_variable)
            kind = "input" if node.is_variable else node.op
            rows.append((node.name, kind, str(shapes.get(Tensor(node), "?")), f"{count:,}" if count else ""))

    states = sum(sizes[name] for name in auxiliary)
    total, trained = sum(sizes.values()) - states, sum(sizes[name] for name in trainable)
    counts = f"{total:,} parameters ({trained:,} trainable, {total - trained:,} frozen), {states:,} auxiliary values"
    return f"{aligned(rows, '<<<>')}\n{counts}"
