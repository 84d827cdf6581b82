"""Kinds of operator that a Session treats specially: random ones, BatchNorms, and RNNs with no initial state."""

from __future__ import annotations

from collections.abc import Collection

from mxtrain.graph.nodes import Graph, Node, Tensor, op

BATCH_NORMS = frozenset({"BatchNorm", "BatchNorm_v1", "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm"})
RUNNING_MEAN = 3  # Its position among the inputs of every kind of BatchNorm
STEADY_SAMPLE = 0.6  # What stands for every random number in a trial
_SAMPLERS = ("_random", "_sample", "_shuffle", "_image_random", "_npx__image_random")
_NUMPY_SAMPLERS = frozenset(
    f"_npi_{name}"
    for name in (
        *("bernoulli", "choice", "exponential", "gamma", "gumbel", "logistic", "multinomial", "normal", "normal_n"),
        *("pareto", "powerd", "random_randint", "rayleigh", "shuffle", "uniform", "uniform_n", "weibull"),
    )
)


def may_be_random(operator: str) -> bool:
    return is_sampler(operator) or operator in ("Dropout", "RNN", "LeakyReLU", "Custom")


def always_random(node: Node) -> bool:
    """Whether the node draws random numbers in inference too."""
    sampler = node.op.startswith(_SAMPLERS) or node.op in _NUMPY_SAMPLERS
    return sampler or (node.op == "Dropout" and node.option("mode") == "always")


def is_random(node: Node) -> bool:
    """Whether the node may draw random numbers in training."""
    if node.op in ("RNN", "Dropout"):
        return node.option("p", 0.5 if node.op == "Dropout" else 0) > 0
    return always_random(node) or node.op == "Custom" or node.option("act_type") == "rrelu" or bool(node.subgraphs)


def is_sampler(operator: str) -> bool:
    return always_random(Node(operator, ""))


def may_be_unsteady(operator: str) -> bool:
    return may_be_random(operator) or operator in BATCH_NORMS or operator == "Embedding"


def steady_options(node: Node) -> dict[str, str]:
    """The options with which a layer trains without random numbers or the batch's statistics, on dense arrays."""
    if node.op in ("Dropout", "RNN"):
        return {"p": "0"}
    if node.op in BATCH_NORMS:
        return {"use_global_stats": "True"}
    if node.option("sparse_grad"):
        return {"sparse_grad": "False"}
    return {"act_type": "leaky"} if node.option("act_type") == "rrelu" else {}


def make_steady(graph: Graph) -> bool:
    """Ready a graph for a trial, whose results are compared with another's. Returns whether it has changed."""
    nodes = graph.nodes()
    for node in nodes:
        node.options |= steady_options(node)
        if is_sampler(node.op):
            graph.replace(Tensor(node), op("_plus_scalar", op("zeros_like", Tensor(node)), scalar=STEADY_SAMPLE))
    return any(steady_options(node) or is_sampler(node.op) for node in nodes)


def freeze_statistics(graph: Graph, frozen: Collection[str]) -> None:
    """Make each BatchNorm whose running statistics are frozen use them in training."""
    for node in graph.nodes():
        if node.op in BATCH_NORMS and node.inputs[RUNNING_MEAN].node.name in frozen:
            node.options["use_global_stats"] = "True"


def _state_slots(node: Node) -> dict[int, str]:
    """The positions of an RNN's initial states, and the names that MXNet gives them when the user passes none."""
    if node.op != "RNN":
        return {}
    cell = {3: f"{node.name}_state_cell"} if node.option("mode") == "lstm" else {}
    return {2: f"{node.name}_state", **cell}


def rnn_states(graph: Graph, omitted: bool = False) -> list[str]:
    """The variables that RNNs start from or, with `omitted`, just those that MXNet has made up."""
    return [
        node.inputs[slot].node.name
        for node in graph.nodes()
        for slot, automatic in _state_slots(node).items()
        if node.inputs[slot].node.is_variable and (not omitted or node.inputs[slot].node.name == automatic)
    ]


def zero_rnn_states(graph: Graph, provided: Collection[str]) -> None:
    """Start RNNs from zeros, at any batch size, where the user gave no state and none is `provided`."""
    for node in graph.nodes():
        for slot, automatic in _state_slots(node).items():
            if node.inputs[slot].node.name == automatic and automatic not in provided:
                node.inputs[slot] = _zero_state(node, projected=slot == 2)


def _zero_state(rnn: Node, projected: bool) -> Tensor:
    layers = rnn.option("num_layers") * (2 if rnn.option("bidirectional") else 1)
    width = (projected and rnn.option("projection_size")) or rnn.option("state_size")
    first_step = op("slice_axis", rnn.inputs[0], axis=0, begin=0, end=1)
    one_per_row = op("zeros_like", op("slice_axis", first_step, axis=2, begin=0, end=1))
    return op("BlockGrad", op("broadcast_axis", one_per_row, axis=(0, 2), size=(layers, width)))


def fixed_gammas(graph: Graph) -> list[str]:
    """The variables that `fix_gamma` defines as 1. MXNet resets them in forward, and lets the update move them."""
    return [
        tensor.node.name
        for tensor, readers in graph.consumers().items()
        if tensor.node.is_variable
        and all(
            reader and reader.op in BATCH_NORMS and reader.inputs[1] == tensor and reader.option("fix_gamma", True)
            for reader in readers
        )
    ]


def storage_type(variable: Node) -> str:
    return {"1": "row_sparse", "2": "csr"}.get(variable.options.get("__storage_type__", ""), "default")


def has_sparse(graph: Graph) -> bool:
    """Whether a variable or a gradient is sparse."""
    return any(storage_type(node) != "default" or node.option("sparse_grad") for node in graph.nodes())
