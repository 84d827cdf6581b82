"""Calling an untraced block and its loss on a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.arrays import Array, real_positions, to_numpy
from mxtrain.errors import InputError
from mxtrain.graph import calls
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.calls import Nested, flattened, mapped
from mxtrain.graph.nodes import Node
from mxtrain.model.protocol import Batch
from mxtrain.model.setup import BlockSetup
from mxtrain.runtime import eager, private
from mxtrain.runtime.modes import NumpyMode

NOT_RECORDED = "is not in a computational graph"  # In MXNet's error for a gradient of such an array
Show = Callable[[Origin, NDArray, Array | None], NDArray]  # Of an array, and of the batch's that it was made from


@attrs.frozen
class Computed:
    """What a block and its loss returned. `positions` counts the real ones where the labels are masked."""

    outputs: list[NDArray]
    losses: list[NDArray]
    positions: int | None = None


def as_argument(values: Array, context: mx.Context, numpy: NumpyMode) -> NDArray:
    """A batch's array as a block takes it."""
    if isinstance(values, np.ndarray):
        array = mx.nd.empty(values.shape, context, values.dtype)
        private.write(array, np.ascontiguousarray(values))
    else:
        array = values if values.ctx == context else values.copyto(context)
    return array.as_np_ndarray() if numpy.arrays else array


def compute(
    setup: BlockSetup,
    batch: Batch,
    context: mx.Context,
    with_loss: bool,
    show: Show,
    before_loss: Callable[[list[NDArray]], None] = lambda _: None,
) -> Computed:
    """Call the block, and the loss too if there is one. The inputs, labels and losses pass through `show`."""

    def argument(name: str, values: Array) -> NDArray:
        return show(Origin(name, "input", name), as_argument(values, context, setup.numpy), values)

    inputs = {name: argument(name, batch.arrays[name]) for name in flattened(setup.arguments) if name in batch.arrays}
    result = calls.call(setup.block, calls.arguments(setup.arguments, inputs))
    outputs = _arrays(setup.block, result)
    if not with_loss or setup.loss is None:
        return Computed(outputs, [])

    before_loss(outputs)
    labels = {name: batch.arrays[name] for name in setup.labels}
    real = None if isinstance(setup.loss.loss, mx.gluon.loss.CTCLoss) else _common_positions(labels, outputs[0])
    if real is not None:
        taken = real if real.any() else ~real  # MXNet has no empty arrays, so that loss is multiplied by 0 below.
        kept = as_argument(np.flatnonzero(taken), context, setup.numpy)
        result = mapped(lambda output: _positions(output, taken, kept), result)
        labels = {name: np.ma.filled(to_numpy(label), 0)[taken] for name, label in labels.items()}
    losses = _arrays(setup.loss.loss, setup.loss(result, {name: argument(name, labels[name]) for name in labels}))
    if real is not None and not real.any():
        losses = [loss * 0 for loss in losses]
    for index, loss in enumerate(losses):
        losses[index] = show(Origin(f"loss{index}_output", "activation", f"loss{index}", "loss"), loss, None)
    return Computed(outputs, losses, None if real is None else int(real.sum()))


def loss_value(loss: np.ndarray) -> float:
    """A loss is summed over its other axes, and averaged over its first."""
    return float(loss.sum(dtype=np.float64)) / len(np.atleast_1d(loss))


def as_node(call: eager.Call) -> Node:
    return Node(call.op, "", {key: str(value) for key, value in call.options.items()})


def _arrays(function: object, result: Nested) -> list[NDArray]:
    found = flattened(result)
    if not found or not all(isinstance(item, NDArray) for item in found):
        types = ", ".join(type(item).__name__ for item in found) or "nothing"
        name = getattr(function, "__name__", type(function).__name__)
        raise InputError(f"{name} must return MXNet's arrays, alone or in lists and tuples, but it returned {types}.")
    return found


def _common_positions(labels: Mapping[str, Array], output: NDArray) -> np.ndarray | None:
    """The positions that are real in every masked label. None if no label is masked."""
    real = None
    for name, label in labels.items():
        if isinstance(label, np.ma.MaskedArray):
            leading = label.shape[:2]
            if output.shape[: len(leading)] != leading and output.shape[0] != np.prod(leading):
                raise InputError(
                    f"{name} is masked, but its positions {leading} are not those of the block's first output "
                    f"{output.shape}. If the loss handles padding itself, pass the label as a plain array."
                )
            own = real_positions(label)
            real = own if real is None else real & own
    return real


def _positions(output: NDArray, real: np.ndarray, kept: NDArray) -> NDArray:
    """An output's real positions, one to a row."""
    if output.shape[: real.ndim] == real.shape:
        output = output.reshape((-1, *output.shape[real.ndim :]))
    return output[kept] if output.shape[0] == real.size else output
