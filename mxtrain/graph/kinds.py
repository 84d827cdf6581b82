"""What a node's options make of it: random or not, with a fixed gamma or frozen statistics, dense or sparse."""

from __future__ import annotations

from collections.abc import Collection

from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor, op

RUNNING_MEAN = 3  # Its position among the inputs of every kind of BatchNorm
FIXED_SAMPLE = 0.6  # What stands for every random number in a trial


def always_random(node: Node) -> bool:
    """Whether the node draws random numbers in inference too."""
    return node.op in traits.SAMPLER or (node.op == "Dropout" and node.option("mode") == "always")


def is_random(node: Node) -> bool:
    """Whether the node may draw random numbers in training."""
    if node.op in ("RNN", "Dropout"):
        return node.option("p") > 0
    return always_random(node) or node.op == "Custom" or node.function == "rrelu" or bool(node.subgraphs)


def deterministic_options(node: Node) -> dict[str, str]:
    """The options with which a layer trains without random numbers or the batch's statistics, on dense arrays."""
    if node.op in ("Dropout", "RNN"):
        return {"p": "0"}
    if node.op in traits.BATCH_NORM:
        return {"use_global_stats": "True"}
    if node.option("sparse_grad"):
        return {"sparse_grad": "False"}
    return {"act_type": "leaky"} if node.function == "rrelu" else {}


def make_deterministic(graph: Graph) -> bool:
    """Ready a graph for a trial, whose results are compared with another's. Returns whether it has changed."""
    nodes = graph.nodes()
    for node in nodes:
        node.options |= deterministic_options(node)
        if node.op in traits.SAMPLER:
            graph.replace(Tensor(node), op("_plus_scalar", op("zeros_like", Tensor(node)), scalar=FIXED_SAMPLE))
    return any(deterministic_options(node) or node.op in traits.SAMPLER for node in nodes)


def freeze_statistics(graph: Graph, frozen: Collection[str]) -> None:
    """Make each BatchNorm whose running statistics are frozen use them in training."""
    for node in graph.nodes():
        if node.op in traits.BATCH_NORM and node.inputs[RUNNING_MEAN].node.name in frozen:
            node.options["use_global_stats"] = "True"


def has_fixed_gamma(node: Node) -> bool:
    """Whether the node is a BatchNorm that scales by 1, whatever its gamma holds."""
    return node.op in traits.BATCH_NORM and node.option("fix_gamma")


def fixed_gammas(graph: Graph) -> list[str]:
    """The variables that `fix_gamma` defines as 1. MXNet resets them in forward, and lets the update move them."""
    return [
        tensor.node.name
        for tensor, readers in graph.consumers().items()
        if tensor.node.is_variable
        and all(reader and has_fixed_gamma(reader) and reader.inputs[1] == tensor for reader in readers)
    ]


def storage_type(variable: Node) -> str:
    return {1: "row_sparse", 2: "csr"}.get(variable.option("__storage_type__"), "default")


def has_sparse(graph: Graph) -> bool:
    """Whether a variable or a gradient is sparse."""
    return any(storage_type(node) != "default" or node.option("sparse_grad") for node in graph.nodes())
