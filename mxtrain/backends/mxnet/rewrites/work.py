"""How much work a layer must have for a rewrite to pay, and a pass for a second thread to pay."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.rules import Facts
from mxtrain.graph.shapes import Shape

# Below this many values, or this many multiplications in a convolution, the added operators cost more than they save.
MIN_VALUES = 8192
MIN_WORK = 1_000_000
# Padded weights are copied in every pass. That pays only if each is used at this many positions in the batch.
MIN_POSITIONS = 400
# Below this many multiplications, handing work to a second thread costs more than it saves.
TINY_WORK = 30_000_000
# MXNet keeps tensors of fewer values on one thread by itself.
MIN_SHARED = 32_768

# oneDNN sizes these kernels for the thread count at their first use, so that count must not change. Custom is Python.
_THREADED = frozenset({"Convolution", "Deconvolution", "Pooling", "BatchNorm", "LRN", "RNN", "Custom"})


def is_large(tensor: Tensor, facts: Facts) -> bool:
    """Whether a tensor is float32, as the fast kernels need, and large enough to gain from them."""
    shape = facts.shapes.get(tensor)
    return shape is not None and math.prod(shape) >= MIN_VALUES and facts.dtypes[tensor] == np.float32


def is_on_images(convolution: Node, facts: Facts) -> bool:
    """Whether a convolution is on float32 images, channels first."""
    output = Tensor(convolution)
    if len(facts.shapes.get(output, ())) != 4 or convolution.option("layout") not in (None, "NCHW"):
        return False
    return facts.dtypes[output] == np.float32


def is_heavy(convolution: Node, facts: Facts, times: int = 1) -> bool:
    """Whether a convolution is on such images, and has `times` the work that a rewrite needs."""
    if not is_on_images(convolution, facts):
        return False
    output, weight = facts.shapes[Tensor(convolution)], facts.shapes.get(convolution.inputs[1], ())
    return math.prod(output) * math.prod(weight[1:]) >= times * MIN_WORK


def reuses_weights(convolution: Node, facts: Facts) -> bool:
    """Whether a convolution's weights are few beside its work."""
    rows, _, *image = facts.shapes[Tensor(convolution)]
    return rows * math.prod(image) >= MIN_POSITIONS


def gains_from_groups(count: int, rows: int, terms: int, columns: int) -> bool:
    """Whether matrix products are quicker as the groups of a convolution. BLAS spreads a large one over the threads."""
    each = rows * terms * columns
    return count >= 8 and min(rows, terms, columns) >= 32 and 2**17 <= each <= 2**20 and count * each >= 4 * MIN_WORK


def is_tiny(graph: Graph, shapes: Mapping[Tensor, Shape]) -> bool:
    """Whether a pass would wake a second thread and lose by it, and is safe to run on one."""
    if max(map(math.prod, shapes.values())) < MIN_SHARED:
        return False
    work = 10 * sum(map(math.prod, shapes.values()))
    for node in graph.nodes():
        if node.op in _THREADED or node.subgraphs:
            return False
        if node.op in ("FullyConnected", "dot", "batch_dot"):
            work += math.prod(shapes[Tensor(node)]) * max(shapes[node.inputs[1]][-2:])
    return work < TINY_WORK
