"""What transformers, RNNs and gates spend their time on: LayerNorm, broadcasts, sums and splits.

MXNet's kernels for these work out an index for every value. Matrix products and copies of whole rows are vectorised.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from mxtrain.backends.mxnet.rewrites.work import is_large
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule
from mxtrain.graph.shapes import Shape

# A matrix product adds in plain float32, and `sum` with compensation. Up to this many terms, they agree to rounding.
_MAX_TERMS = 4096


def _reshaped(tensor: Tensor, *shape: int) -> Tensor:
    return op("Reshape", tensor, shape=shape)


def _ones(*shape: int) -> Tensor:
    return op("_ones", shape=shape, dtype="float32")


def _around(shape: Shape, start: int, stop: int) -> tuple[int, int, int]:
    """The number of values ahead of a run of axes, in it, and after it."""
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def _repeated(tensor: Tensor, outer: int, count: int, inner: int) -> Tensor:
    """(outer, 1, inner) values as (outer, count, inner), by a product with ones. Its gradient is a product too."""
    if inner == 1:
        return op("dot", _reshaped(tensor, outer, 1), _ones(1, count))
    return op("batch_dot", _ones(outer, count, 1), _reshaped(tensor, outer, 1, inner))


def _repetitions(old: Shape, new: Shape) -> Iterator[tuple[int, int, int]]:
    """A broadcast as steps of `_repeated`, one for each run of axes that grow."""
    shape = [1] * (len(new) - len(old)) + list(old)
    axes = [axis for axis, size in enumerate(new) if size > 1]
    for grows, group in itertools.groupby(axes, key=lambda axis: shape[axis] == 1):
        if grows:
            run = list(group)
            start, stop = run[0], run[-1] + 1
            shape[start:stop] = new[start:stop]
            yield _around(tuple(shape), start, stop)


def _broadcast(tensor: Tensor, old: Shape, new: Shape) -> Tensor:
    for step in _repetitions(old, new):
        tensor = _repeated(tensor, *step)
    return tensor if old == new else _reshaped(tensor, *new)


def _is_trained(node: Node, facts: Facts) -> bool:
    """The forward passes of LayerNorm and of broadcasts are fast enough."""
    return node in facts.differentiated and is_large(Tensor(node), facts)


def _is_trained_broadcast(node: Node, facts: Facts) -> bool:
    if not _is_trained(node, facts):
        return False
    shape = facts.shapes[Tensor(node)]
    steps = [step for tensor in node.inputs for step in _repetitions(facts.shapes[tensor], shape)]
    # batch_dot calls BLAS once for each matrix, so those must not be both many and small.
    return all(inner == 1 or count * inner >= 64 or outer <= 64 for outer, count, inner in steps)


def _elementwise(node: Node, facts: Facts) -> Tensor:
    shape = facts.shapes[Tensor(node)]
    operands = [_broadcast(tensor, facts.shapes[tensor], shape) for tensor in node.inputs]
    return op(node.op.replace("broadcast", "elemwise"), *operands)


def _is_trained_layer_norm(node: Node, facts: Facts) -> bool:
    if not _is_trained(node, facts) or node.option("output_mean_var"):
        return False
    shape = facts.shapes[Tensor(node)]
    return node.option("axis") in (-1, len(shape) - 1) and 16 <= shape[-1] <= _MAX_TERMS


def _layer_norm(node: Node, facts: Facts) -> Tensor:
    """A BatchNorm that has the rows as its channels, and whose running statistics are thrown away."""
    x, gamma, beta = node.inputs
    shape = facts.shapes[x]
    rows, size = math.prod(shape[:-1]), shape[-1]
    zeros = [op("_zeros", shape=(rows,), dtype="float32") for _ in range(3)]
    options = {"eps": node.option("eps"), "fix_gamma": False}
    normalised = op("BatchNorm", _reshaped(x, 1, rows, 1, size), _ones(rows), *zeros, **options)
    scaled = op("elemwise_mul", _reshaped(normalised, *shape), _broadcast(gamma, (size,), shape))
    return op("elemwise_add", scaled, _broadcast(beta, (size,), shape))


def _summed_axis(node: Node, facts: Facts) -> tuple[int, int, int]:
    shape = facts.shapes[node.inputs[0]]
    axis = node.entries("axis")[0] % len(shape)
    return _around(shape, axis, axis + 1)


def _is_sum_of_rows(node: Node, facts: Facts) -> bool:
    """A sum or a mean over one axis that is not the last, such as pooling over time."""
    if node.option("exclude") or len(node.entries("axis")) != 1 or not is_large(node.inputs[0], facts):
        return False
    _, count, inner = _summed_axis(node, facts)
    return count <= _MAX_TERMS and inner >= 16


def _sum_of_rows(node: Node, facts: Facts) -> Tensor:
    outer, count, inner = _summed_axis(node, facts)
    total = op("batch_dot", _ones(outer, 1, count), _reshaped(node.inputs[0], outer, count, inner))
    total = _reshaped(total, *facts.shapes[Tensor(node)])
    return op("_div_scalar", total, scalar=count) if node.op == "mean" else total


def _splits_last_axis(node: Node, facts: Facts) -> bool:
    if not is_large(node.inputs[0], facts):
        return False
    shape = facts.shapes[node.inputs[0]]
    return node.option("axis") in (-1, len(shape) - 1) and shape[-1] >= 4 * node.option("num_outputs")


def _split_rows(node: Node, facts: Facts) -> list[Tensor]:
    """A split copies whole rows only if there is an axis after the one that it cuts."""
    *outer, size = facts.shapes[node.inputs[0]]
    count = node.option("num_outputs")
    rows = _reshaped(node.inputs[0], math.prod(outer), count, size // count)
    split = op("SliceChannel", rows, axis=1, num_outputs=count).node
    return [_reshaped(Tensor(split, index), *outer, size // count) for index in range(count)]


def _joins_vectors(node: Node, facts: Facts) -> bool:
    return is_large(Tensor(node), facts) and len(facts.shapes[Tensor(node)]) == 1


def _join_rows(node: Node, facts: Facts) -> Tensor:
    """Gluon joins an RNN's weights as vectors, value by value. As matrices, they are copied row by row."""
    columns = math.gcd(*(facts.shapes[tensor][0] for tensor in node.inputs))
    parts = [_reshaped(tensor, facts.shapes[tensor][0] // columns, columns) for tensor in node.inputs]
    return _reshaped(op("Concat", *parts, dim=0, num_args=len(parts)), *facts.shapes[Tensor(node)])


RULES = (
    Rule({"LayerNorm"}, _is_trained_layer_norm, _layer_norm),
    Rule({"broadcast_add", "broadcast_sub", "broadcast_mul"}, _is_trained_broadcast, _elementwise),
    Rule({"sum", "mean"}, _is_sum_of_rows, _sum_of_rows),
    Rule({"SliceChannel"}, _splits_last_axis, _split_rows),
    Rule({"_rnn_param_concat"}, _joins_vectors, _join_rows),
)
