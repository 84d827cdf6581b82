"""The RNN operator on a CPU, taken apart into its layers and directions.

oneDNN's kernel ignores dropout, sequence lengths and clipping of the cell. MXNet's own, for float64 and projections,
can't train a projection, and gets gradients wrong with dropout, with several layers, or when some are not needed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from mxtrain.backends.mxnet.corrections.parts import has_gradient, joined, on_onednn, one_minus, part
from mxtrain.graph import rnn
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule
from mxtrain.graph.shapes import Shape

_SATURATING = 1e9  # Added to a gate's input, this opens or shuts the gate for certain.


class _Weights(NamedTuple):
    """Those of one layer in one direction."""

    matrices: Tensor  # In one vector: from the input, from the state and, if there is one, the projection
    shapes: list[Shape]  # Of those matrices
    biases: Tensor  # In one vector: beside the input, and beside the state

    def matrix(self, index: int) -> Tensor:
        start = sum(map(math.prod, self.shapes[:index]))
        flat = part(self.matrices, 0, start, start + math.prod(self.shapes[index]))
        return op("Reshape", flat, shape=self.shapes[index])


def _split(tensor: Tensor, count: int, axis: int) -> list[Tensor]:
    split = op("SliceChannel", tensor, num_outputs=count, axis=axis).node
    return [Tensor(split, index) for index in range(count)]


def _is_faulty(node: Node, facts: Facts) -> bool:
    if not facts.setting.on_cpu:
        return False
    drops = facts.setting.training and node.option("p") > 0 and node.option("num_layers") > 1
    if drops or node.option("use_sequence_length") or rnn.projects_or_clips(node):
        return True
    return has_gradient(node, facts) and not on_onednn(node, facts)


@attrs.frozen
class _Stack:
    node: Node
    facts: Facts

    @property
    def mode(self) -> str:
        return self.node.option("mode")

    @property
    def size(self) -> int:
        return self.node.option("state_size")

    @property
    def lengths(self) -> Tensor | None:
        return op("BlockGrad", self.node.inputs[-1]) if self.node.option("use_sequence_length") else None

    def by_length(self, operator: str, x: Tensor) -> Tensor:
        if self.lengths:
            return op(operator, x, self.lengths, use_sequence_length=True)
        return op("reverse", x, axis=0) if operator == "SequenceReverse" else x

    def last(self, steps: Tensor) -> Tensor:
        """The last real step of each row, with a first axis of 1."""
        if not self.lengths:
            return part(steps, 0, -1, None)
        return op("expand_dims", self.by_length("SequenceLast", steps), axis=0)

    def weights(self) -> list[_Weights]:
        parameters, pieces = self.node.inputs[1], rnn.pieces(self.node, self.facts.shapes[self.node.inputs[0]][2])
        matrices = [piece for piece in pieces if len(piece.shape) == 2]
        biases = _split(part(parameters, 0, matrices[-1].stop, None), matrices[-1].cell + 1, axis=0)
        found = []
        for cell, bias in enumerate(biases):
            own = [piece for piece in matrices if piece.cell == cell]
            flat = part(parameters, 0, own[0].start, own[-1].stop)
            found.append(_Weights(flat, [piece.shape for piece in own], bias))
        return found

    def fused(self, x: Tensor, weights: _Weights, initial: list[Tensor]) -> list[Tensor]:
        """One layer in one direction, on oneDNN's kernel: its output and its last states."""
        matrices = [weights.matrices]
        if self.lengths and self.mode == "lstm":
            # One more feature marks the padding. It shuts the input gate and opens the forget gate, so the cell stays.
            padding = one_minus(self.by_length("SequenceMask", op("ones_like", part(x, 2, 0, 1))))
            values = (-_SATURATING, _SATURATING, 0, 0)
            column = joined([op("_full", shape=(self.size, 1), value=value, dtype="float32") for value in values], 0)
            x, wider = joined([x, padding], 2), joined([weights.matrix(0), column], 1)
            matrices = [wider, weights.matrix(1)]
        rows = [op("Reshape", array, shape=(1, -1)) for array in (*matrices, weights.biases)]
        parameters = op("Reshape", joined(rows, 1), shape=(-1,))  # Vectors would be joined by a far slower kernel.
        output = op("RNN", x, parameters, *initial, mode=self.mode, state_size=self.size, num_layers=1, state_outputs=1)
        return [output, self.last(output), Tensor(output.node, 2)][: 1 + len(initial)]

    def unrolled(self, x: Tensor, weights: _Weights, initial: list[Tensor]) -> list[Tensor]:
        """One layer in one direction, step by step."""
        steps, biases = self.facts.shapes[self.node.inputs[0]][0], _split(weights.biases, 2, axis=0)
        matrices = [op("transpose", weights.matrix(index)) for index in range(len(weights.shapes))]

        def affine(x: Tensor, index: int) -> Tensor:
            return op("broadcast_add", op("dot", x, matrices[index]), biases[index])

        history = [initial]
        for from_input in _split(affine(x, 0), steps, axis=0):
            state, *cell = self.step(from_input, affine(history[-1][0], 1), history[-1])
            history.append([op("dot", state, matrices[2]) if matrices[2:] else state, *cell])
        sequences = [joined(states, 0) for states in zip(*history[1:])]
        return [sequences[0], *map(self.last, sequences)]

    def step(self, from_input: Tensor, from_state: Tensor, states: list[Tensor]) -> list[Tensor]:
        total = op("elemwise_add", from_input, from_state)
        if self.mode == "lstm":
            enter, forget, _, leave = _split(op("sigmoid", total), 4, axis=2)
            candidate = op("tanh", part(total, 2, 2 * self.size, 3 * self.size))
            cell = op("elemwise_add", op("elemwise_mul", forget, states[1]), op("elemwise_mul", enter, candidate))
            for key, bound in (("lstm_state_clip_min", "_maximum_scalar"), ("lstm_state_clip_max", "_minimum_scalar")):
                cell = cell if self.node.option(key) is None else op(bound, cell, scalar=self.node.option(key))
            return [op("elemwise_mul", leave, op("tanh", cell)), cell]
        if self.mode == "gru":
            reset, update = _split(op("sigmoid", part(total, 2, 0, 2 * self.size)), 2, axis=2)
            new, old = (part(tensor, 2, 2 * self.size, None) for tensor in (from_input, from_state))
            candidate = op("tanh", op("elemwise_add", new, op("elemwise_mul", reset, old)))
            return [op("elemwise_add", candidate, op("elemwise_mul", update, op("elemwise_sub", states[0], candidate)))]
        return [op(self.mode.removeprefix("rnn_"), total)]


def _split_into_layers(node: Node, facts: Facts) -> list[Tensor]:
    stack, directions = _Stack(node, facts), rnn.directions(node)
    run = stack.fused if on_onednn(node, facts) and not rnn.projects_or_clips(node) else stack.unrolled
    weights, states = stack.weights(), node.inputs[rnn.state_slots(node)]
    x, finals = stack.by_length("SequenceMask", node.inputs[0]), []
    for layer in range(node.option("num_layers")):
        if layer and node.option("p") > 0:
            x = op("Dropout", x, p=node.option("p"))
        outputs = []
        for backward in range(directions):
            index = layer * directions + backward
            initial = [part(state, 0, index, index + 1) for state in states]
            output, *final = run(stack.by_length("SequenceReverse", x) if backward else x, weights[index], initial)
            outputs.append(stack.by_length("SequenceReverse", output) if backward else output)
            finals.append(final)
        x = stack.by_length("SequenceMask", joined(outputs, 2) if directions == 2 else outputs[0])
    return named_like_rnn(node, [op("_copy", x), *(joined(last, 0) for last in zip(*finals))])


def named_like_rnn(node: Node, outputs: list[Tensor]) -> list[Tensor]:
    """Name the nodes that replace an RNN's outputs, so that those keep MXNet's names for them."""
    for tensor, suffix in zip(outputs, ("", "_state", "_statecell")):
        tensor.node.name = node.name and node.name + suffix
    return outputs


RULES = (Rule({"RNN"}, _is_faulty, _split_into_layers),)
