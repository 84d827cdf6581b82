"""From the graph of a pass to the one that an MXNet executor is bound to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from mxtrain.backends.mxnet import corrections, rewrites
from mxtrain.graph.nodes import Graph, Node, Tensor, op
from mxtrain.graph.objective import Slot
from mxtrain.graph.rules import Facts, Rule, Setting, apply

TOTALS: Slot = ("totals", 0)
_MOST_LOSSES = 2**16  # More are added up on the device.
_PASSING = ("Cast", "BlockGrad", "Reshape", "MakeLoss")  # They hand their input's values on.


@attrs.frozen
class Lowered:
    """What the executor must know of the changes to its graph."""

    padded_states: dict[str, str] = attrs.field(factory=dict)  # Each new auxiliary state -> the user's that it extends
    fused: bool = False  # The graph is ready for MXNet's inference fusion.


def lower(graph: Graph, setting: Setting, can_fuse: bool) -> Lowered:
    """Change `graph` in place. New variables other than `padded_states` are to be bound to zeros."""
    optimize = setting.optimize and setting.on_cpu
    apply(corrections.FIRST, graph, setting)
    padded_states = rewrites.speed_up(graph, setting) if optimize else {}
    apply(corrections.LAST, graph, setting)
    return Lowered(padded_states, optimize and can_fuse and rewrites.prepare_fusion(graph, setting))


def _without_cudnn(node: Node, _: Facts) -> list[Tensor]:
    plain = attrs.evolve(node, options=node.options | {"cudnn_off": "True"})
    return [Tensor(plain, 0), Tensor(plain, 1)]


def _reduces_nothing(node: Node, facts: Facts) -> bool:
    return math.prod(facts.shapes[node.inputs[0]]) == math.prod(facts.shapes[Tensor(node)]) > 1


# cuDNN's Dropout keeps a generator of its own, which is seeded once for the process.
_SEEDED_DROPOUT = Rule({"Dropout"}, lambda *_: True, _without_cudnn)
# Gluon's losses end in a mean over each row, which often has one value.
_IDLE_REDUCTION = Rule(
    {"mean", "sum"}, _reduces_nothing, lambda node, facts: op("Reshape", *node.inputs, shape=facts.shapes[Tensor(node)])
)


def prepare_for_gpu(graph: Graph, setting: Setting, slots: Sequence[Slot]) -> float | None:
    """Change `graph` in place for a GPU, where each kernel has a fixed cost and cuDNN ignores MXNet's seed.

    If this returns a factor, the loss is that times the sum of the TOTALS output.
    """
    apply([_SEEDED_DROPOUT], graph, setting)
    if not setting.optimize or setting.watched or TOTALS not in slots:
        return None
    apply([_IDLE_REDUCTION], graph, setting)
    totals = graph.outputs[slots.index(TOTALS)].node
    factor, total = 1.0, totals.inputs[0].node
    if total.op == "_mul_scalar":
        factor, total = total.option("scalar"), total.inputs[0].node
    facts = Facts(graph, setting)
    if total.op != "sum" or total.options or math.prod(facts.shapes[total.inputs[0]]) > _MOST_LOSSES:
        return None
    factor *= _take_out_factor(total.inputs[0].node, facts, graph.outputs[len(slots) :])
    totals.inputs[0] = total.inputs[0]
    return factor


def _take_out_factor(node: Node, facts: Facts, hidden: Sequence[Tensor]) -> float:
    """Fold a MakeLoss's input factor, such as a cross-entropy's -1, into `grad_scale` if its output is unused."""
    chain = []
    while node.op in _PASSING:
        chain.append(node)
        node = node.inputs[0].node
    heads = [link for link in chain if link.op == "MakeLoss"]
    if node.op != "_mul_scalar" or len(heads) != 1 or heads[0].option("normalization") == "valid":
        return 1.0
    if Tensor(heads[0]) not in hidden or sum(len(facts.readers[Tensor(link)]) for link in chain) > len(chain) + 1:
        return 1.0
    chain[-1].inputs[0] = node.inputs[0]
    heads[0].options["grad_scale"] = repr(heads[0].option("grad_scale", 1.0) * node.option("scalar"))
    return node.option("scalar")
