"""The fused RNN operator: its inputs, the layout of its parameter vector, and its initial states."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from mxtrain.graph.nodes import Graph, Node, Tensor, op


def rnn_layout(
    mode: str, input_size: int, state_size: int, projection_size: int, layers: int, directions: int
) -> list[tuple[int, str, tuple[int, ...]]]:
    """The pieces of MXNet's parameter vector, in order: all matrices, and then all biases.

    Each piece has the index of its cell, which is one layer in one direction, PyTorch's name for it, and its shape.
    """
    gates = {"lstm": 4, "gru": 3}.get(mode, 1) * state_size
    output_size, cells = projection_size or state_size, range(layers * directions)
    pieces: list[tuple[int, str, tuple[int, ...]]] = []
    for cell in cells:
        pieces.append((cell, "weight_ih", (gates, input_size if cell < directions else output_size * directions)))
        pieces.append((cell, "weight_hh", (gates, output_size)))
        if projection_size:
            pieces.append((cell, "weight_hr", (projection_size, state_size)))
    return pieces + [(cell, name, (gates,)) for cell in cells for name in ("bias_ih", "bias_hh")]


class Piece(NamedTuple):
    """A matrix or a bias, and where it lies in the parameter vector."""

    cell: int
    name: str
    shape: tuple[int, ...]
    start: int
    stop: int


def pieces(node: Node, input_size: int) -> list[Piece]:
    sizes = node.option("state_size"), node.option("projection_size") or 0, node.option("num_layers")
    found, start = [], 0
    for cell, name, shape in rnn_layout(node.option("mode"), input_size, *sizes, directions(node)):
        found.append(Piece(cell, name, shape, start, start + math.prod(shape)))
        start = found[-1].stop
    return found


def directions(node: Node) -> int:
    return 2 if node.option("bidirectional") else 1


def state_slots(node: Node) -> slice:
    """The inputs that are the initial state and, for an LSTM, the initial cell."""
    return slice(2, 4 if node.option("mode") == "lstm" else 3)


def clips(node: Node) -> bool:
    return node.option("lstm_state_clip_min") is not None or node.option("lstm_state_clip_max") is not None


def projects_or_clips(node: Node) -> bool:
    return node.option("projection_size") is not None or clips(node)


def _automatic_states(node: Node) -> dict[int, str]:
    """The positions of an RNN's initial states, and the names that MXNet gives them when the user passes none."""
    if node.op != "RNN":
        return {}
    return dict(zip(range(len(node.inputs))[state_slots(node)], (f"{node.name}_state", f"{node.name}_state_cell")))


def rnn_states(graph: Graph, omitted: bool = False) -> list[str]:
    """The variables that RNNs start from or, with `omitted`, just those that MXNet has made up."""
    return [
        node.inputs[slot].node.name
        for node in graph.nodes()
        for slot, automatic in _automatic_states(node).items()
        if node.inputs[slot].node.is_variable and (not omitted or node.inputs[slot].node.name == automatic)
    ]


def zero_rnn_states(graph: Graph, provided: Collection[str]) -> None:
    """Start RNNs from zeros, at any batch size, where the user gave no state and none is `provided`."""
    for node in graph.nodes():
        for slot, automatic in _automatic_states(node).items():
            if node.inputs[slot].node.name == automatic and automatic not in provided:
                node.inputs[slot] = _zero_state(node, projected=slot == 2)


def _zero_state(node: Node, projected: bool) -> Tensor:
    cells = node.option("num_layers") * directions(node)
    width = (projected and node.option("projection_size")) or node.option("state_size")
    first_step = op("slice_axis", node.inputs[0], axis=0, begin=0, end=1)
    one_per_row = op("zeros_like", op("slice_axis", first_step, axis=2, begin=0, end=1))
    return op("BlockGrad", op("broadcast_axis", one_per_row, axis=(0, 2), size=(cells, width)))
