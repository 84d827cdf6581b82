"""Readying a graph for MXNet's inference fusion, which folds BatchNorm and activations into convolutions."""

from __future__ import annotations

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, plain
from mxtrain.backends.mxnet.rewrites.layouts import runs_on_gemm
from mxtrain.backends.mxnet.rewrites.nans import is_finite
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, op, upstream
from mxtrain.graph.rules import Facts, Rule, Setting, apply

_WEIGHTED = frozenset({"Convolution", "FullyConnected", "BatchNorm"})
# What weights may be computed with. These give the same result in every pass.
_DETERMINISTIC = frozenset(
    {"Cast", "L2Normalization", "Pad", "Reshape", "transpose", "_full", "_ones", "broadcast_to", "elemwise_mul"}
)


def weights_of(graph: Graph) -> list[Tensor]:
    """The tensors that fused layers may keep a copy of. A rewrite turns PReLU into BatchNorms."""
    layers = [node for node in graph.nodes() if node.op in _WEIGHTED or node.op == "LeakyReLU"]
    return [tensor for node in layers for tensor in node.inputs[1:]]


def can_fuse(graph: Graph, setting: Setting) -> bool:
    """Whether the fusion is safe for the graph and gains anything."""
    facts = Facts(graph, setting)
    weighted = [node for node in facts.operators if node.op in _WEIGHTED]
    if setting.training or setting.watched or not any(node.op == "Convolution" for node in weighted):
        return False
    # A fused layer keeps the weights that it saw first, so they must not come from the batch.
    sources = upstream(weights_of(graph))
    constant = all(
        node.name in facts.setting.params if node.is_variable else node.op in _DETERMINISTIC for node in sources
    )
    norms = [node for node in weighted if node.op == "BatchNorm"]
    usual = all(norm.option("axis") == 1 and not norm.option("output_mean_var") for norm in norms)
    return constant and usual and all(facts.dtypes[Tensor(node)] == np.float32 for node in weighted)


def _as_add_n(node: Node, facts: Facts) -> Tensor:
    """Fusing a sum into a convolution mixes up inputs that the two share."""
    return op("add_n", *node.inputs, num_args=2)


def _kept_copy(node: Node, facts: Facts) -> Tensor:
    """Fusion removes copies and Dropout, and loses track of a variable below them."""
    return op("BlockGrad", node.inputs[0])


def _may_fuse(node: Node | None) -> bool:
    if node is None or node.op == "LeakyReLU":
        return node is None or node.option("act_type") not in ("elu", "prelu")
    return node.op in ("BatchNorm", "Activation", "clip")


def _branches(node: Node, facts: Facts) -> bool:
    """A fused layer keeps only its last tensor, even if something else reads an earlier one."""
    readers = facts.readers[Tensor(node)]
    return len(readers) > 1 and (node.op == "FullyConnected" or any(map(_may_fuse, readers)))


def _may_lose_nan(node: Node, facts: Facts) -> bool:
    """Fused into a layer, `clip` and `exp` give a number for NaN."""
    is_dropped = any(reader and reader.op in ("clip", "exp") for reader in facts.readers[Tensor(node)])
    return is_dropped and not is_finite(Tensor(node))


def _activates_after_gemm(node: Node, facts: Facts) -> bool:
    """oneDNN's GEMM convolution applies a fused activation value by value, 5 to 20 times slower than it runs alone."""
    convolution = node.inputs[0].node if node.op == "BatchNorm" else node
    readers = [reader for reader in facts.readers[Tensor(node)] if reader and reader.op != "BatchNorm"]
    return convolution.op == "Convolution" and any(map(_may_fuse, readers)) and runs_on_gemm(convolution, facts)


def _end_fusion(node: Node, facts: Facts) -> Tensor:
    return op("add_n", Tensor(node), num_args=1, name=f"{PREFIX}unfused_{node.name}")


def _reads_an_image(dense: Node, facts: Facts) -> bool:
    return len(facts.shapes[dense.inputs[0]]) > 2


def _with_plain_input(dense: Node, facts: Facts) -> Tensor:
    """A fused dense layer expects the layout of its first pass. That of an image of one pixel may change."""
    return changed(dense, [plain(dense.inputs[0]), *dense.inputs[1:]])


_RULES = (
    Rule({"FullyConnected"}, _reads_an_image, _with_plain_input),
    Rule({"elemwise_add"}, lambda node, facts: True, _as_add_n),
    Rule({"_copy", "Dropout"}, lambda node, facts: node.option("mode") != "always", _kept_copy),
    Rule(_WEIGHTED, _branches, _end_fusion),
    Rule(_WEIGHTED, _may_lose_nan, _end_fusion),
    Rule(_WEIGHTED, _activates_after_gemm, _end_fusion),
)


def prepare_fusion(graph: Graph, setting: Setting) -> None:
    """Keep the fusion away from what it gets wrong, in a graph that `can_fuse`."""
    apply(_RULES, graph, setting)
    graph.outputs = [op("BlockGrad", tensor) for tensor in graph.outputs]
