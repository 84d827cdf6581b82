"""Recurrent layers, operators on padded sequences, and fused attention."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs
import numpy as np

from mxtrain.backends.mxnet.corrections import recurrent
from mxtrain.exporters.onnx.builder import END, Layer, NeedsFixedSize, Translation, Value
from mxtrain.exporters.sizes import Sizes, varies
from mxtrain.graph.nodes import Node
from mxtrain.graph.rules import Facts, Setting, apply

# By mode: ONNX's operator, and which of MXNet's gates it takes first, second and so on.
_CELLS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_tanh": ("RNN", [0]), "rnn_relu": ("RNN", [0])}
_NOT_IN_ONNX = ("projection_size", "lstm_state_clip_min", "lstm_state_clip_max")


def unroll_special_rnns(sizes: Sizes, setting: Setting) -> bool:
    """ONNX's LSTM has no projection, and can't clip its cell. Returns whether a layer that does either was unrolled."""

    def is_special(node: Node, facts: Facts) -> bool:
        special = any(node.option(key) is not None for key in _NOT_IN_ONNX)
        if special and varies(sizes.dims[node.inputs[0]][0]):
            raise NeedsFixedSize(node)
        return special

    return apply([attrs.evolve(rule, condition=is_special) for rule in recurrent.RULES], sizes.graph, setting)


def _rnn_parameters(layer: Layer, gates: list[int], directions: int) -> list[list[Value]]:
    """ONNX's W, R and B for each level. MXNet's one vector holds all the weights, and then all the biases."""
    hidden, levels, start = layer.integer("state_size"), layer.integer("num_layers"), 0

    def take(width: int) -> Value:
        nonlocal start
        stop = start + len(gates) * hidden * width
        by_gate = layer.op("Reshape", layer.slice(layer.inputs[1], 0, start, stop), [len(gates), -1])
        start = stop
        return layer.op("Reshape", layer.op("Gather", by_gate, gates), [1, -1, width])

    parameters = []
    for width in layer.fixed(layer.dims()[2:]) + [hidden * directions] * (levels - 1):
        weights = [take(size) for size in (width, hidden) * directions]
        parameters.append([layer.op("Concat", *weights[0::2], axis=0), layer.op("Concat", *weights[1::2], axis=0)])
    for level in parameters:
        biases = layer.op("Concat", *[take(1) for _ in range(2 * directions)], axis=0)
        level.append(layer.op("Reshape", biases, [directions, -1]))
    return parameters


def _rnn(layer: Layer) -> list[Value]:
    kind, gates = _CELLS[layer.text("mode")]
    directions = 2 if layer.flag("bidirectional") else 1
    attributes: dict[str, object] = {"hidden_size": layer.integer("state_size")}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    elif layer.text("mode") == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    states = layer.inputs[2 : 4 if kind == "LSTM" else 3]
    lengths = layer.input_as(-1, np.int32) if layer.flag("use_sequence_length") else ""

    x, finals = layer.x, []
    for level, parameters in enumerate(_rnn_parameters(layer, gates, directions)):
        firsts = [layer.slice(state, 0, level * directions, (level + 1) * directions) for state in states]
        x, *lasts = layer.ops(kind, 1 + len(states), x, *parameters, lengths, *firsts, **attributes)
        x = layer.op("Reshape", layer.op("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])
        finals.append(lasts)
    return [x, *(layer.op("Concat", *by_level, axis=0) for by_level in zip(*finals))]


def _sequence_mask(layer: Layer) -> Value:
    if not layer.flag("use_sequence_length"):
        return layer.x
    time, trailing = layer.axis(0), list(range(2, layer.rank))
    steps = layer.op("Unsqueeze", layer.positions(layer.length(time)), [1 - time, *trailing])
    lengths = layer.op("Unsqueeze", layer.input_as(1, np.int64), [time, *trailing])
    return layer.op("Where", layer.op("Less", steps, lengths), layer.x, layer.number("value"))


def _sequence_last(layer: Layer) -> Value:
    time = layer.axis(0)
    if not layer.flag("use_sequence_length"):
        return layer.op("Gather", layer.x, np.array(-1), axis=time)
    last = layer.op("Unsqueeze", layer.op("Sub", layer.input_as(1, np.int64), [1]), [1])
    return layer.op("GatherND", layer.move_axis(layer.x, time, 1, layer.rank), last, batch_dims=1)


def _sequence_reverse(layer: Layer) -> Value:
    if not layer.flag("use_sequence_length"):
        return layer.op("Slice", layer.x, [END], [-END], [0], [-1])
    return layer.op("ReverseSequence", layer.x, layer.input_as(1, np.int64), time_axis=0, batch_axis=1)


def _projection(layer: Layer, position: int, index: int, count: int) -> tuple[Value, int]:
    """One of `count` projections that are interleaved head by head, as (batch * heads, time, size), and its size."""
    size = layer.fixed(layer.dims(position)[2:])[0] // layer.integer("heads") // count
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
