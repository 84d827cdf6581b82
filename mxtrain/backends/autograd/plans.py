"""What runs in place of one call of an operator or of a compiled graph: its corrected graph, if it has a fault."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import mxnet as mx

from mxtrain.backends.mxnet import corrections
from mxtrain.backends.mxnet.corrections import statistics
from mxtrain.graph.indices import AlignmentCheck
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, op, variable
from mxtrain.graph.rules import Facts, Setting, UnknownShapeError, apply, settle_open_shapes

_MOST_PLANS = 256
_MOST_STATIC = 4  # A graph with static allocation keeps its working memory.
_POSITIONS = ("data_indices", "param_indices")


@attrs.frozen
class Plan:
    """With neither `compiled` nor `stages`, the call goes ahead as it is."""

    compiled: mx.nd.CachedOp | None = None
    symbol: mx.sym.Symbol | None = None  # What `compiled` computes: the call's outputs first
    order: Sequence[int] = ()  # The position of each of its inputs among the call's
    stages: Sequence[Source] = ()  # To be run in turn. The outputs of each are named in `handed_on`.
    checks: Sequence[AlignmentCheck] = ()


@attrs.define(eq=False)
class Source:
    """A graph that the user calls, and its plans for each kind of call."""

    symbol: mx.sym.Symbol
    flags: Mapping[str, Any] = attrs.field(factory=dict)  # Those of its CachedOp
    is_single: bool = False  # It stands for one imperative call.
    handed_on: Sequence[str] = ()  # For a stage: the names under which the next one reads its outputs
    monitor: tuple[Callable[..., None], bool] | None = None  # The arguments of Gluon's `register_op_hook`
    plans: dict[Hashable, Plan] = attrs.field(factory=dict)
    _compiled: dict[str, mx.nd.CachedOp] = attrs.field(factory=dict)  # By JSON, since most graphs fit any shape
    names: list[str] = attrs.field(init=False)
    output_count: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.names, self.output_count = self.symbol.list_inputs(), len(self.symbol.list_outputs())

    def remember(self, key: Hashable, plan: Plan) -> None:
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
            self._compiled.clear()
        self.plans[key] = plan

    def plan(self, setting: Setting, always: bool) -> tuple[Plan, bool]:
        """The plan for a call, and whether it holds at other shapes. With `always`, a sound graph is compiled too."""
        facts = Facts(Graph.parse(self.symbol), setting)
        if any(x.node.is_variable and x.node.name in setting.differentiated for x in facts.graph.outputs):
            # MXNet may lose the gradient of an input that a graph returns as it is.
            facts.graph.outputs = [
                op("_mul_scalar", x, scalar=1) if x.node.is_variable else x for x in facts.graph.outputs
            ]
            always = True
        if self.is_single:  # For error messages
            facts.operators[0].name = facts.operators[0].op
        last = corrections.SINGLE_LAST if self.is_single else corrections.LAST
        try:
            is_faulty = any(rule.matches(facts) for rule in corrections.FIRST + last)
        except UnknownShapeError:  # If stages don't reveal it, `apply` raises it again.
            is_faulty = True
        if (is_faulty or facts.has_shapes) and (stages := _stages(facts)):
            return Plan(stages=stages), False
        if not is_faulty:
            return self._compile(facts.graph) if always else Plan(), not facts.has_shapes
        apply(corrections.FIRST, facts.graph, setting)
        statistics.updates_as_outputs(Facts(facts.graph, setting))
        apply(last, facts.graph, setting)
        return self._compile(facts.graph), False

    def _compile(self, graph: Graph) -> Plan:
        symbol = graph.symbol()
        text, order = symbol.tojson(remove_amp_cast=False), [self.names.index(name) for name in symbol.list_inputs()]
        if text not in self._compiled:
            flags = {key: value for key, value in self.flags.items() if key not in _POSITIONS}
            if len(self._compiled) >= _MOST_STATIC:
                flags |= {"static_alloc": False, "static_shape": False}
            params = set(self.flags.get("param_indices", ()))
            flags["param_indices"] = [index for index, old in enumerate(order) if old in params]
            flags["data_indices"] = [index for index, old in enumerate(order) if old not in params]
            self._compiled[text] = compiled = mx.nd.CachedOp(symbol, list(flags.items()))
            vars(compiled.handle).pop("source", None)  # Its calls need no further correction.
        return Plan(self._compiled[text], symbol, order)


def _early_nodes(facts: Facts) -> set[Node]:
    """The nodes that can run before any shape is needed that depends on values, as after `boolean_mask`."""
    early: set[Node] = set()
    for node in facts.graph.nodes():
        if all(tensor.node in early and tensor in facts.shapes for tensor in node.inputs):
            early.add(node)
    return early


def _stages(facts: Facts) -> list[Source]:
    """The graph in two parts, if it has shapes that depend on values. The first part's outputs reveal some."""
    early, graph = _early_nodes(facts), facts.graph
    late = [node for node in graph.nodes() if node not in early]
    if not late:
        return []
    settle_open_shapes(facts)
    read = [tensor for node in late for tensor in node.inputs] + graph.outputs
    crossing = [tensor for tensor in dict.fromkeys(read) if tensor.node in early and not tensor.node.is_variable]
    names = _unused_names(len(crossing), [node.name for node in graph.nodes()])
    stand_ins = dict(zip(crossing, map(variable, names), strict=True))
    first = Source(Graph(crossing).symbol(), handed_on=names)
    for node in late:
        node.inputs = _replaced(node.inputs, stand_ins)
    return [first, Source(Graph(_replaced(graph.outputs, stand_ins)).symbol())]


def _unused_names(count: int, taken: Collection[str]) -> list[str]:
    stem = f"{PREFIX}stage"
    while any(name.startswith(stem) for name in taken):
        stem += "_"
    return [f"{stem}{index}" for index in range(count)]


def _replaced(tensors: Iterable[Tensor], stand_ins: Mapping[Tensor, Tensor]) -> list[Tensor]:
    return [stand_ins.get(tensor, tensor) for tensor in tensors]
