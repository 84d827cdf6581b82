"""Calling an untraced block and its loss on a batch, and finding out from such calls what a graph would tell."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

import attrs
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.arrays import Array, real_positions, to_numpy
from mxtrain.errors import InputError
from mxtrain.graph import calls, heads, kinds
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.calls import LossCall, Nested, flattened, mapped
from mxtrain.graph.indices import IndexRule
from mxtrain.graph.nodes import Node
from mxtrain.model import trials
from mxtrain.model.blocks import BlockSetup
from mxtrain.model.protocol import Batch
from mxtrain.runtime import eager, gluon, private

NOT_RECORDED = "is not in a computational graph"  # In MXNet's error for a gradient of such an array
_HEADS = heads.LABELLED | heads.MAKE_LOSS


@attrs.frozen
class Computed:
    """What a block and its loss returned. `positions` counts the real ones where the labels are masked."""

    outputs: list[NDArray]
    losses: list[NDArray]
    positions: int | None = None


def compute(
    setup: BlockSetup,
    batch: Batch,
    context: mx.Context,
    with_loss: bool,
    show: Callable[[Origin, NDArray], NDArray] = lambda _, array: array,
) -> Computed:
    """Call the block, and the loss too if there is one. The inputs, labels and losses pass through `show`."""

    def argument(name: str, values: Array) -> NDArray:
        return show(Origin(name, "input", name), trials.as_argument(values, context, setup.numpy))

    inputs = {name: argument(name, batch.arrays[name]) for name in flattened(setup.arguments) if name in batch.arrays}
    result = calls.call(setup.block, calls.arguments(setup.arguments, inputs))
    outputs = _arrays(setup.block, result)
    if not with_loss or setup.loss is None:
        return Computed(outputs, [])

    labels = {name: batch.arrays[name] for name in setup.labels}
    _check_class_labels(setup.loss, (batch.whole or batch).arrays, outputs[0])
    real = None if isinstance(setup.loss.loss, mx.gluon.loss.CTCLoss) else _common_positions(labels, outputs[0])
    if real is not None:
        taken = real if real.any() else ~real  # MXNet has no empty arrays, so that loss is multiplied by 0 below.
        kept = trials.as_argument(np.flatnonzero(taken), context, setup.numpy)
        result = mapped(lambda output: _positions(output, taken, kept), result)
        labels = {name: np.ma.filled(to_numpy(label), 0)[taken] for name, label in labels.items()}
    losses = _arrays(setup.loss.loss, setup.loss(result, {name: argument(name, labels[name]) for name in labels}))
    if real is not None and not real.any():
        losses = [loss * 0 for loss in losses]
    for index, loss in enumerate(losses):
        losses[index] = show(Origin(f"loss{index}_output", "activation", f"loss{index}", "loss"), loss)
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


def _check_class_labels(call: LossCall, arrays: Mapping[str, Array], scores: NDArray) -> None:
    """Gluon's cross-entropy would clamp a label that is out of range."""
    if isinstance(call.loss, mx.gluon.Block) and len(call.labels) == 1:
        axis, [name] = gluon.class_axis(call.loss), call.labels
        if axis is not None:
            IndexRule(name, call.loss.name, 0, scores.shape[axis] - 1).check(arrays)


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


@attrs.frozen
class Habits:
    """What a runner must know of a block and its loss before it trains them."""

    random: bool = False  # They draw random numbers, perhaps inside a hybridized block, where no hook sees that.
    custom: bool = False  # They call a CustomOp.
    has_heads: bool = False  # They call an operator that defines its own gradient, such as make_loss.
    branches: bool = False  # Their code asks whether it is training.
    validates_as_in_training: bool = False  # And its training branch is not just a hand-written Dropout or BatchNorm.
    single: bool = False  # The loss is one number for the whole batch.
    sums: bool = False  # The loss is a sum over the rows.
    splits: bool = True  # It is either a sum or a mean.
    settled: bool = True  # A loss of 0 doesn't show which.
    differentiates: bool = False  # They call autograd.grad, as for a gradient penalty.


def observe_habits(setup: BlockSetup, batch: Batch, context: mx.Context, statistics: Sequence[NDArray]) -> Habits:
    """Call the block on a real batch, in inference mode. It may change `statistics`, and nothing else."""
    blocks = gluon.descendants(setup.roots)
    nodes: list[Node] = trials.graph_nodes(blocks)
    noted = [name for name in private.operator_names() if kinds.may_be_random(name) or name in _HEADS]
    hooks = eager.OperatorHooks(dict.fromkeys(noted, lambda call: nodes.append(as_node(call))))

    def call(batch: Batch, training: bool) -> tuple[list[np.ndarray], list[np.ndarray], bool, bool]:
        """The outputs, the losses, whether the code asked for the mode, and whether it changed a state."""
        with setup.numpy.entered(), hooks.installed(), trials.unmarked(blocks, training) as (use, attributes):
            before = [array.asnumpy() for array in statistics]
            with mx.autograd.record(train_mode=False) if differentiates else contextlib.nullcontext():
                computed = compute(setup, batch, context, True, _own_copy)
            outputs, losses = ([array.asnumpy() for array in arrays] for arrays in (computed.outputs, computed.losses))
            changed = attributes.arrays_changed() or not _same(before, [array.asnumpy() for array in statistics])
            return outputs, losses, use.asked, changed

    differentiates = False
    try:
        outputs, losses, branches, changed = call(batch, True)
    except mx.MXNetError as error:
        if NOT_RECORDED not in str(error):
            raise
        differentiates = True
        outputs, losses, branches, changed = call(batch, True)
    validates_as_in_training = branches
    if branches and (changed or not _same(outputs, call(batch, True)[0])):
        with contextlib.suppress(Exception):  # The loss may not take the other branch's outputs at all.
            validates_as_in_training = [a.shape for a in call(batch, False)[0]] != [a.shape for a in outputs]

    single, ratio = bool(losses) and all(loss.size == 1 for loss in losses), 1.0
    total = sum(map(loss_value, losses))
    if single or any(loss.ndim > 1 for loss in losses):  # A loss of shape (time, rows) is a sum over the rows too.
        with contextlib.suppress(Exception):  # The block may take one batch size only.
            doubled = call(rows_twice(batch), True)[1]
            single = all(loss.size == 1 for loss in doubled)
            if total and all(loss.shape[:1] == other.shape[:1] for loss, other in zip(losses, doubled, strict=True)):
                ratio = sum(map(loss_value, doubled)) / total
    noisy = any(map(kinds.always_random, nodes)) or branches
    return Habits(
        random=any(map(kinds.is_random, nodes)),
        custom=any(node.op == "Custom" for node in nodes),
        has_heads=any(node.op in _HEADS for node in nodes),
        branches=branches,
        validates_as_in_training=validates_as_in_training,
        single=single,
        sums=ratio > 1.5,
        splits=noisy or not min(abs(ratio - 1), abs(ratio - 2)) > 1e-3,
        settled=not single or 0 < abs(total) < np.inf,
        differentiates=differentiates,
    )


def _own_copy(_: Origin, array: NDArray) -> NDArray:
    """A block may write into its inputs."""
    with mx.autograd.pause():
        return array.copy()


def _same(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(one, other, equal_nan=True) for one, other in zip(first, second, strict=False))


def rows_twice(batch: Batch) -> Batch:
    """Each row two times. A sum over the rows then doubles, and a mean stays."""
    arrays = dict(batch.arrays)
    for name in batch.axes.keys() & arrays.keys():
        arrays[name] = np.repeat(to_numpy(arrays[name]), 2, min(batch.axes[name], arrays[name].ndim - 1))
    return Batch(arrays, 2 * batch.rows, batch.axes, batch.labels)
