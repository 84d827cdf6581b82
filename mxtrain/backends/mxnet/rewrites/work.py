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
# Below this many multiplications, handing work to a second thread costs more than it saves.
TINY_WORK = 30_000_000

# oneDNN sizes these kernels for the thread count at their first use, so that count must not change. Custom is Python.
_THREADED = frozenset({"Convolution", "Deconvolution", "Pooling", "BatchNorm", "LRN", "RNN", "Custom"})


def is_large(tensor: Tensor, facts: Facts) -> bool:
    """Whether a tensor is float32, as the fast kernels need, and large enough to gain from them."""
    shape = facts.shapes.get(tensor)
    return shape is not None and math.prod(shape) >= MIN_VALUES and facts.dtypes[tensor] == np.float32


def is_heavy(convolution: Node, facts: Facts) -> bool:
    """Whether a convolution is on float32 images, channels first, and has enough work to gain from a rewrite."""
    output, weight = facts.shapes.get(Tensor(convolution), ()), facts.shapes.get(convolution.inputs[1], ())
    if len(output) != 4 or convolution.option("layout") not in (None, "NCHW"):
        return False
    return math.prod(output) * math.prod(weight[1:]) >= MIN_WORK and facts.dtypes[Tensor(convolution)] == np.float32


def is_tiny(graph: Graph, shapes: Mapping[Tensor, Shape]) -> bool:
    """Whether a pass is too small to gain from a second thread, and safe to run on one."""
    work = 10 * sum(map(math.prod, shapes.values()))
    for node in graph.nodes():
        if node.op in _THREADED or node.subgraphs:
            return False
        if node.op in ("FullyConnected", "dot", "batch_dot"):
            work += math.prod(shapes[Tensor(node)]) * max(shapes[node.inputs[1]][-2:])
    return work < TINY_WORK
