"""The fused RNN."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.operators.indexing import sequence_mask, sequence_reverse
from mxtrain.backends.torch.registry import Operator
from mxtrain.graph.rnn import rnn_layout


def rnn_weights(
    parameters: Tensor, mode: str, input_size: int, state_size: int, projection_size: int, layers: int, directions: int
) -> list[list[Tensor]]:
    """Cut MXNet's vector into PyTorch's list for each cell, in which a projection comes after the biases."""
    pieces = rnn_layout(mode, input_size, state_size, projection_size, layers, directions)
    parts = parameters.split([math.prod(shape) for _, _, shape in pieces])
    views = {(cell, name): part.view(shape) for (cell, name, shape), part in zip(pieces, parts)}
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"][: 5 if projection_size else 4]
    return [[views[cell, name] for name in names] for cell in range(layers * directions)]


def rnn_step(
    mode: str, fed: Tensor, states: list[Tensor], weights: list[Tensor], limits: tuple[float, float], clip_nan: bool
) -> list[Tensor]:
    """The next states, from the input's part of the gates."""
    recurrent = F.linear(states[0], weights[1], weights[3])
    if mode == "gru":
        (fed_reset, fed_update, fed_new), (reset, update, new) = fed.chunk(3, 1), recurrent.chunk(3, 1)
        update = torch.sigmoid(fed_update + update)
        return [(1 - update) * torch.tanh(fed_new + torch.sigmoid(fed_reset + reset) * new) + update * states[0]]
    if mode != "lstm":
        return [torch.tanh(fed + recurrent) if mode == "rnn_tanh" else torch.relu(fed + recurrent)]
    enter, forget, new, leave = (fed + recurrent).chunk(4, 1)
    cell = forget.sigmoid() * states[1] + enter.sigmoid() * new.tanh()
    cell = (cell.nan_to_num(limits[0]) if clip_nan else cell).clamp(*limits)
    hidden = leave.sigmoid() * cell.tanh()
    return [F.linear(hidden, weights[4]) if weights[4:] else hidden, cell]


def rnn_unrolled(
    mode: str,
    data: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    lengths: Tensor | None,
    limits: tuple[float, float],
    clip_nan: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction. Past a row's length, its states stand still and its outputs are 0."""
    outputs = []
    for step, fed in enumerate(F.linear(sequence_mask(data, lengths), weights[0], weights[2]).unbind()):
        following = rnn_step(mode, fed, states, weights, limits, clip_nan)
        if lengths is not None:
            following = [torch.where(lengths[:, None] > step, new, old) for new, old in zip(following, states)]
        states = following
        outputs.append(states[0])
    return sequence_mask(torch.stack(outputs), lengths), states


def in_one_buffer(cells: list[list[Tensor]]) -> list[list[Tensor]]:
    """Copies of some cells' weights in cuDNN's flat layout, which is MXNet's too: all matrices, then all biases."""
    places = [(cell, slot) for cell in range(len(cells)) for slot in range(len(cells[0]))]
    places.sort(key=lambda place: cells[place[0]][place[1]].ndim == 1)
    tensors = [cells[cell][slot] for cell, slot in places]
    parts = torch.cat([tensor.flatten() for tensor in tensors]).split([tensor.numel() for tensor in tensors])
    views = {place: part.view_as(tensor) for place, part, tensor in zip(places, parts, tensors)}
    return [[views[cell, slot] for slot in range(len(cells[0]))] for cell in range(len(cells))]


def rnn_fused(
    mode: str, data: Tensor, states: list[Tensor], weights: list[list[Tensor]], directions: int, p: float
) -> tuple[Tensor, ...]:
    """Dropout is applied between calls. cuDNN's own would build a large state anew whenever the generator is set."""
    fused = {"lstm": torch.lstm, "gru": torch.gru, "rnn_tanh": torch.rnn_tanh, "rnn_relu": torch.rnn_relu}[mode]
    cells, ends = directions if p else len(weights), []
    for start in range(0, len(weights), cells):
        chosen = in_one_buffer(weights[start : start + cells]) if p and data.is_cuda else weights[start : start + cells]
        flat = [tensor for cell in chosen for tensor in cell]
        begin = [state[start : start + cells] for state in states] if p else states
        data = F.dropout(data, p) if start else data
        options = True, cells // directions, 0.0, torch.is_grad_enabled(), directions == 2, False
        with torch.autocast("cuda" if data.is_cuda else "cpu", enabled=False):  # Not every device has them in bfloat16.
            data, *end = fused(data, begin if mode == "lstm" else begin[0], flat, *options)
        ends.append(end)
    return data, *[torch.cat(kind) if p else kind[0] for kind in zip(*ends)]


def rnn(
    data: Tensor,
    parameters: Tensor,
    *rest: Tensor,
    mode: str,
    state_size: int,
    num_layers: int,
    bidirectional: bool = False,
    p: float = 0.0,
    state_outputs: bool = False,
    projection_size: int = 0,
    lstm_state_clip_min: float = -math.inf,
    lstm_state_clip_max: float = math.inf,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
    training: bool,
) -> Tensor | tuple[Tensor, ...]:
    """`data` is (time, batch, features). `rest` holds the state, an LSTM's cell state, and the lengths if used."""
    data = data.to(parameters.dtype)
    states = [state.to(data.dtype).contiguous() for state in rest[: 2 if mode == "lstm" else 1]]
    lengths = rest[-1] if use_sequence_length else None
    directions, p = 2 if bidirectional else 1, p if training else 0.0
    weights = rnn_weights(parameters, mode, data.shape[2], state_size, projection_size, num_layers, directions)
    limits = lstm_state_clip_min, lstm_state_clip_max

    # The fused kernels know neither lengths nor clipping, and torch.compile does not trace them.
    if lengths is None and limits == (-math.inf, math.inf) and not torch.compiler.is_dynamo_compiling():
        results = rnn_fused(mode, data, states, weights, directions, p)
        return results if state_outputs else results[0]

    last = []
    for layer in range(num_layers):
        data, outputs = F.dropout(data, p) if layer and p else data, []
        for backwards in range(directions):
            cell = layer * directions + backwards
            source = sequence_reverse(data, lengths) if backwards else data
            begin = [state[cell] for state in states]
            output, end = rnn_unrolled(mode, source, begin, weights[cell], lengths, limits, lstm_state_clip_nan)
            outputs.append(sequence_reverse(output, lengths) if backwards else output)
            last.append(end)
        data = torch.cat(outputs, 2)
    return (data, *[torch.stack(kind) for kind in zip(*last)]) if state_outputs else data


OPERATORS: Mapping[str, Operator] = {"RNN": rnn}
