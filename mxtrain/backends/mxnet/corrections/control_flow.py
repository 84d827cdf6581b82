"""Corrections of `foreach`, `while_loop` and `cond`, and of the layers inside their bodies."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence

import attrs
import mxnet as mx

from mxtrain.backends.mxnet.corrections.parts import changed, fixed, has_gradient, outputs_like, part
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule, Setting, apply

# For each body: the option that says which of the node's inputs each of the body's inputs is.
_SOURCES = {
    "_while_loop": ("cond_input_locs", "func_input_locs"),
    "_cond": ("cond_input_locs", "then_input_locs", "else_input_locs"),
}
# `foreach` says the reverse: where in the body its sequences, its states and its other inputs go.
_PLACES = ("in_data_locs", "in_state_locs", "remain_locs")


def _sources(node: Node, index: int) -> list[int]:
    if node.op in _SOURCES:
        return list(node.entries(_SOURCES[node.op][index]))
    places = [place for key in _PLACES for place in node.entries(key)]
    return [places.index(place) for place in range(len(places))]


def _carried(node: Node, index: int) -> Sequence[int]:
    """The body's inputs that one iteration hands to the next."""
    is_loop_body = node.op == "_foreach" or (node.op, index) == ("_while_loop", 1)
    return node.entries("in_state_locs") + node.entries("func_var_locs") if is_loop_body else ()


def _setting(node: Node, index: int, names: Sequence[str], facts: Facts) -> Setting:
    outer = {name: node.inputs[source] for name, source in zip(names, _sources(node, index), strict=True)}
    shapes = {name: facts.shapes[tensor] for name, tensor in outer.items() if tensor in facts.shapes}
    sliced = [names[place] for place in node.entries("in_data_locs")]
    shapes |= {name: shapes[name][1:] or (1,) for name in sliced if name in shapes}
    carried = [names[place] for place in _carried(node, index)]
    is_condition = node.op != "_foreach" and index == 0
    differentiated = [name for name in names if name in carried or outer[name].node in facts.differentiated]
    return attrs.evolve(
        facts.setting,
        shapes=shapes,
        dtypes={name: facts.dtypes[tensor] for name, tensor in outer.items()},
        params=(),
        differentiated=differentiated if has_gradient(node, facts) and not is_condition else (),
        accumulated=[name for name in names if name not in sliced and name not in carried],
        is_call=True,
        static_memory=True,
        among_convolutions=bool(facts.near_convolutions),
        views=sliced,
    )


def _changed_bodies(node: Node, facts: Facts, rules: Sequence[Rule]) -> Iterator[tuple[int, list[str], mx.sym.Symbol]]:
    """Each body that the rules change: its index, the names of its inputs before, and the new body."""
    for index, body in enumerate(node.bodies()):
        graph, names = Graph.parse(body), body.list_inputs()
        if apply(rules, graph, _setting(node, index, names, facts)):
            yield index, names, graph.symbol()


def _with_gradients_for_all_states(loop: Node, facts: Facts) -> list[Tensor]:
    """`while_loop` hands a state's gradient from step to step only if the initial state needs one.

    So each initial state is made to depend on the trained inputs, through a 0 that gives them no gradient.
    """
    trained = [x for x in loop.inputs if x.node in facts.differentiated]
    firsts = [op("Cast", part(op("Reshape", x, shape=(-1,)), 0, 0, 1), dtype="float32") for x in trained]
    zero = op("_zeros", shape=(1,), dtype="float32")
    link = op("where", zero, op("add_n", *firsts, num_args=len(firsts)), zero)
    inputs, sources = list(loop.inputs), _sources(loop, 1)
    for place in _carried(loop, 1):
        state = loop.inputs[sources[place]]
        if facts.dtypes[state].kind == "f":
            linked = op("broadcast_add", state, op("Cast", link, dtype=facts.dtypes[state].name))
            inputs[sources[place]] = op("reshape_like", linked, fixed(state))
    return outputs_like(loop, changed(loop, inputs), facts)


STATES = Rule({"_while_loop"}, has_gradient, _with_gradients_for_all_states)


def inside_bodies(rules: Callable[[], Sequence[Rule]]) -> Rule:
    """A rule that applies `rules()` to each body. Those may include this rule, for nested loops."""

    def has_faulty_body(node: Node, facts: Facts) -> bool:
        return any(_changed_bodies(node, facts, rules()))

    def with_corrected_bodies(node: Node, facts: Facts) -> list[Tensor]:
        result = changed(node)
        result.node.subgraphs = list(node.subgraphs)
        for index, before, body in _changed_bodies(node, facts, rules()):
            result.node.subgraphs[index] = json.loads(body.tojson(remove_amp_cast=False))
            after = body.list_inputs()  # A correction may read them in another order.
            if node.op in _SOURCES:
                sources = dict(zip(before, _sources(node, index), strict=True))
                result.node.options[_SOURCES[node.op][index]] = str([sources[name] for name in after])
            for key in (*_PLACES, "func_var_locs") if index == len(node.subgraphs) - 1 else ():
                if key in node.options:
                    result.node.options[key] = str([after.index(before[place]) for place in node.entries(key)])
        return outputs_like(node, result, facts)

    return Rule(traits.CONTROL_FLOW, has_faulty_body, with_corrected_bodies)
