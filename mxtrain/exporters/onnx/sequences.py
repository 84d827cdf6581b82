"""Recurrent layers, operators on padded sequences, and fused attention."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs
import numpy as np

from mxtrain.backends.mxnet.corrections import recurrent
from mxtrain.exporters.onnx.builder import END, Layer, NeedsFixedSize, Translation, Value
from mxtrain.exporters.sizes import Sizes, varies
from mxtrain.graph import rnn
from mxtrain.graph.nodes import Node
from mxtrain.graph.rules import Facts, Setting, apply

# By mode: ONNX's operator, and which of MXNet's gates it takes first, second and so on.
_CELLS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_tanh": ("RNN", [0]), "rnn_relu": ("RNN", [0])}


def unroll_special_rnns(sizes: Sizes, setting: Setting) -> bool:
    """ONNX's LSTM has no projection, and can't clip its cell. Returns whether a layer that does either was unrolled."""

    def is_special(node: Node, facts: Facts) -> bool:
        special = rnn.projects_or_clips(node)
        if special and varies(sizes.dims[node.inputs[0]][0]):
            raise NeedsFixedSize(node)
        return special

    return apply([attrs.evolve(rule, condition=is_special) for rule in recurrent.RULES], sizes.graph, setting)


def _rnn_parameters(layer: Layer, gates: list[int], directions: int) -> list[list[Value]]:
    """ONNX's W, R and B for each level."""
    pieces = rnn.pieces(layer.node, *layer.fixed(layer.dims()[2:]))

    def joined(level: int, name: str) -> Value:
        """Both directions' pieces of this name, with the gates in ONNX's order."""
        parts = []
        for piece in pieces:
            if piece.cell // directions == level and piece.name.startswith(name):
                flat = layer.slice(layer.inputs[1], 0, piece.start, piece.stop)
                ordered = layer.op("Gather", layer.op("Reshape", flat, [len(gates), -1]), gates)
                parts.append(layer.op("Reshape", ordered, [1, *piece.shape]))
        return layer.op("Concat", *parts, axis=0)

    levels = []
    for level in range(layer.option("num_layers")):
        biases = layer.op("Reshape", joined(level, "bias"), [directions, -1])
        levels.append([joined(level, "weight_ih"), joined(level, "weight_hh"), biases])
    return levels


def _rnn(layer: Layer) -> list[Value]:
    kind, gates = _CELLS[layer.option("mode")]
    directions = rnn.directions(layer.node)
    attributes: dict[str, object] = {"hidden_size": layer.option("state_size")}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    elif layer.option("mode") == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    states = layer.inputs[rnn.state_slots(layer.node)]
    lengths = layer.input_as(-1, np.int32) if layer.option("use_sequence_length") else ""

    x, finals = layer.x, []
    for level, parameters in enumerate(_rnn_parameters(layer, gates, directions)):
        firsts = [layer.slice(state, 0, level * directions, (level + 1) * directions) for state in states]
        x, *lasts = layer.ops(kind, 1 + len(states), x, *parameters, lengths, *firsts, **attributes)
        x = layer.op("Reshape", layer.op("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])
        finals.append(lasts)
    return [x, *(layer.op("Concat", *by_level, axis=0) for by_level in zip(*finals))]


def _sequence_mask(layer: Layer) -> Value:
    if not layer.option("use_sequence_length"):
        return layer.x
    time, trailing = layer.axis(), list(range(2, layer.rank))
    steps = layer.op("Unsqueeze", layer.positions(layer.length(time)), [1 - time, *trailing])
    lengths = layer.op("Unsqueeze", layer.input_as(1, np.int64), [time, *trailing])
    return layer.op("Where", layer.op("Less", steps, lengths), layer.x, layer.number("value"))


def _sequence_last(layer: Layer) -> Value:
    time = layer.axis()
    if not layer.option("use_sequence_length"):
        return layer.op("Gather", layer.x, np.array(-1), axis=time)
    last = layer.op("Unsqueeze", layer.op("Sub", layer.input_as(1, np.int64), [1]), [1])
    return layer.op("GatherND", layer.move_axis(layer.x, time, 1, layer.rank), last, batch_dims=1)


def _sequence_reverse(layer: Layer) -> Value:
    if not layer.option("use_sequence_length"):
        return layer.op("Slice", layer.x, [END], [-END], [0], [-1])
    return layer.op("ReverseSequence", layer.x, layer.input_as(1, np.int64), time_axis=0, batch_axis=1)


def _projection(layer: Layer, position: int, index: int, count: int) -> tuple[Value, int]:
    """One of `count` projections that are interleaved head by head, as (batch * heads, time, size), and its size."""
    size = layer.fixed(layer.dims(position)[2:])[0] // layer.option("heads") // count
    by_head = layer.op("Reshape", layer.inputs[position], [0, -1, count, size])
    return layer.op("Transpose", layer.op("Gather", by_head, np.array(index), axis=2), perm=[1, 0, 2]), size


def _attention_scores(layer: Layer) -> Value:
    own = len(layer.inputs) == 1  # Self-attention has queries, keys and values in one tensor.
    queries, size = _projection(layer, 0, 0, 3 if own else 1)
    keys, _ = _projection(layer, 0, 1, 3) if own else _projection(layer, 1, 0, 2)
    scores = layer.op("MatMul", queries, layer.op("Transpose", keys, perm=[0, 2, 1]))
    return layer.op("Div", scores, math.sqrt(size))


def _attended_values(layer: Layer) -> Value:
    count = 3 if "selfatt" in layer.node.op else 2
    values, _ = _projection(layer, 0, count - 1, count)
    return layer.reshaped(layer.op("Transpose", layer.op("MatMul", layer.inputs[1], values), perm=[1, 0, 2]))


OPERATORS: Mapping[str, Translation] = {
    "RNN": _rnn,
    "SequenceMask": _sequence_mask,
    "SequenceLast": _sequence_last,
    "SequenceReverse": _sequence_reverse,
    "_contrib_interleaved_matmul_selfatt_qk": _attention_scores,
    "_contrib_interleaved_matmul_encdec_qk": _attention_scores,
    "_contrib_interleaved_matmul_selfatt_valatt": _attended_values,
    "_contrib_interleaved_matmul_encdec_valatt": _attended_values,
}
