"""MXNet's control flow: `foreach`, `while_loop` and `cond`, whose bodies are graphs of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import mxnet as mx
import torch
from torch import Tensor

from mxtrain.backends.torch.bounds import Faults
from mxtrain.graph.nodes import Node

# Runs a Symbol on tensors in the order of its inputs, with the settings of the pass as keywords
Body: TypeAlias = Callable[..., list[Tensor]]


def _foreach(node: Node, bodies: Sequence[Callable[..., list[Tensor]]], inputs: Sequence[Tensor]) -> list[Tensor]:
    places = [node.entries(key) for key in ("in_data_locs", "in_state_locs", "remain_locs")]
    sequences, per_step = len(places[0]), node.option("num_out_data")
    order = sorted(range(len(inputs)), key=[place for group in places for place in group].__getitem__)
    states, others = list(inputs[sequences : sequences + len(places[1])]), inputs[sequences + len(places[1]) :]
    steps = []
    for rows in zip(*(sequence.unbind() for sequence in inputs[:sequences]), strict=True):
        given = [*rows, *states, *others]
        results = bodies[0]([given[index] for index in order])
        steps.append(results[:per_step])
        states = results[per_step:]
    return [*map(torch.stack, zip(*steps)), *states]


def _while_loop(node: Node, bodies: Sequence[Callable[..., list[Tensor]]], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The rows past the last step are zeros."""
    condition, body = bodies
    tested, taken = node.entries("cond_input_locs"), node.entries("func_input_locs")
    variables = [taken[place] for place in node.entries("func_var_locs")]
    per_step, limit = node.option("num_out_data"), node.option("max_iterations")
    values, steps = list(inputs), list[Sequence[Tensor]]()
    while len(steps) < limit and condition([values[place] for place in tested])[0].item():
        results = body([values[place] for place in taken])
        steps.append(results[:per_step])
        for place, value in zip(variables, results[per_step:], strict=True):
            values[place] = value
    if per_step and len(steps) < limit:
        # With no step, the outputs' shapes come from a call that changes no state.
        sample = steps[0] if steps else body([values[place].detach().clone() for place in taken])[:per_step]
        steps += [[torch.zeros_like(tensor) for tensor in sample]] * (limit - len(steps))
    return [*map(torch.stack, zip(*steps)), *(values[place] for place in variables)]


def _cond(node: Node, bodies: Sequence[Callable[..., list[Tensor]]], inputs: Sequence[Tensor]) -> list[Tensor]:
    def run(index: int, key: str) -> list[Tensor]:
        return bodies[index]([inputs[place] for place in node.entries(key)])

    return run(1, "then_input_locs") if run(0, "cond_input_locs")[0].item() else run(2, "else_input_locs")


OPERATORS: Mapping[str, Callable[..., list[Tensor]]] = {
    "_foreach": _foreach,
    "_while_loop": _while_loop,
    "_cond": _cond,
}


class ControlFlow:
    def __init__(self, node: Node, translate: Callable[[mx.sym.Symbol], Body]) -> None:
        self._node, self._bodies = node, [translate(body) for body in node.bodies()]

    def __call__(self, *inputs: Tensor, training: bool, card: int | None, faults: Faults) -> list[Tensor]:
        def bound(body: Body) -> Callable[..., Any]:
            return lambda tensors: body(tensors, training=training, card=card, faults=faults)

        return OPERATORS[self._node.op](self._node, [bound(body) for body in self._bodies], inputs)
