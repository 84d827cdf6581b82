"""Keep the masked positions of a label (padding) out of the heads' losses and gradients."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from mxtrain.errors import InputError
from mxtrain.graph import heads, traits
from mxtrain.graph.heads import HeadLoss, total
from mxtrain.graph.nodes import PREFIX, Node, Tensor, op, upstream, variable
from mxtrain.graph.shapes import Shape


def mask_name(label: str) -> str:
    """The input that holds 1 at the label's real positions and 0 at its masked ones."""
    return f"{PREFIX}mask_{label}"


def _mask(label: Node, shapes: Mapping[Tensor, Shape]) -> Tensor:
    return variable(mask_name(label.name), __shape__=shapes[Tensor(label)], __dtype__=0)


def masked_loss(head: Node, shapes: Mapping[Tensor, Shape], dtype: str, masked: Collection[str], rows: int) -> HeadLoss:
    """Change `head` to act as though the masked positions were not there, and return its loss."""
    labels = [node for node in upstream(head.inputs) if node.is_variable and node.name in masked]
    if head.op in traits.SOFTMAX_HEAD | traits.REGRESSION_HEAD:
        label = heads.origin(head.inputs[1])
        if label in labels:
            mask = heads.rearranged_like(head.inputs[1], _mask(label, shapes))
            return (
                _softmax(head, shapes, mask)
                if head.op in traits.SOFTMAX_HEAD
                else _regression(head, shapes, dtype, mask, rows)
            )
    elif head.op in traits.MAKE_LOSS:
        for label in labels:
            if aligned := _aligned_mask(head, label, shapes):
                return _make_loss(head, shapes, dtype, aligned)
    if labels and not any(node.op in traits.HANDLES_PADDING for node in upstream(head.inputs)):
        raise InputError(
            f"{labels[0].name} is masked, but its positions can't be matched to the loss {head.name!r}. Give that head "
            "one loss for each position, batch axis first, or mask it in the graph with SequenceMask and the lengths. "
            "If the graph handles padding in another way, pass the label as a plain array."
        )
    return heads.head_loss(head, shapes)


def _keep(mask: Tensor, tensor: Tensor, otherwise: float = 0) -> Tensor:
    return op("where", mask, tensor, op("_plus_scalar", op("zeros_like", tensor), scalar=otherwise))


def _per_count(tensor: Tensor, size: int, count: Tensor, dtype: str) -> Tensor:
    """Turn a mean over `size` positions into one over `count` of them."""
    ratio = op("_rdiv_scalar", op("_maximum_scalar", count, scalar=1), scalar=size)
    return op("broadcast_mul", tensor, op("Cast", ratio, dtype=dtype))


def _softmax(head: Node, shapes: Mapping[Tensor, Shape], mask: Tensor) -> HeadLoss:
    label = head.inputs[1]
    if shapes[label] == shapes[head.inputs[0]]:
        raise InputError(f"Layer {head.name!r} can't leave out masked probabilities. Give it class indices as labels.")
    head.inputs[1] = _keep(mask, label, head.option("ignore_label") if head.option("use_ignore") else -1)
    if not head.option("use_ignore"):
        head.options |= {"use_ignore": "True", "ignore_label": "-1"}
    if head.option("multi_output") or head.option("normalization") == "batch":  # These would divide by the padding.
        head.options["normalization"] = "valid"
    return heads.head_loss(head, {**shapes, head.inputs[1]: shapes[label]})


def _regression(head: Node, shapes: Mapping[Tensor, Shape], dtype: str, mask: Tensor, rows: int) -> HeadLoss:
    data, shape = head.inputs[0], shapes[head.inputs[0]]
    head.inputs[1] = _keep(mask, head.inputs[1])
    mask = op("Reshape", mask, shape=shape)
    value = op("sum", _keep(mask, heads.regression_losses(head, shape)))

    # The head passes its input on unchanged; only the gradient goes through the mask.
    fixed = op("BlockGrad", data)
    change = _keep(mask, op("elemwise_sub", data, fixed))
    if shape[0] != rows:  # Positions are the head's rows, so it does not divide by their number.
        head.inputs[0] = op("elemwise_add", fixed, change)
        return HeadLoss(value, shape[0] / math.prod(shape))
    count = op("sum", mask)
    head.inputs[0] = op("elemwise_add", fixed, _per_count(change, math.prod(shape), count, dtype))
    return HeadLoss(value, rows, count)


def _aligned_mask(head: Node, label: Node, shapes: Mapping[Tensor, Shape]) -> Tensor | None:
    """The label's mask in the shape of the head's losses, if their positions are plainly the same."""
    shape, label_shape = shapes[head.inputs[0]], shapes[Tensor(label)]
    if any(node.op in traits.TRANSPOSING and heads.origin(Tensor(node)) is label for node in upstream(head.inputs)):
        return None
    mask = _mask(label, shapes)
    if math.prod(shape) == math.prod(label_shape) and shape[0] in (label_shape[0], math.prod(label_shape[:2])):
        return op("Reshape", mask, shape=shape)
    positions = math.prod(label_shape[:2])
    if shape[0] != positions and shape[:2] != label_shape[:2]:
        return None
    mask = op("max", op("Reshape", mask, shape=(positions, -1)), axis=1, keepdims=True)
    return op("Reshape", op("broadcast_to", mask, shape=(positions, math.prod(shape) // positions)), shape=shape)


def _make_loss(head: Node, shapes: Mapping[Tensor, Shape], dtype: str, mask: Tensor) -> HeadLoss:
    shape = shapes[head.inputs[0]]
    head.inputs[0] = _keep(mask, head.inputs[0])
    if head.option("normalization") != "batch":
        return heads.head_loss(head, {**shapes, head.inputs[0]: shape})
    rows = math.prod(shape[:-1] or shape)
    count = op("sum", op("max", op("Reshape", mask, shape=(rows, -1)), axis=1))
    value = total(op("BlockGrad", head.inputs[0]))
    head.inputs[0] = _per_count(head.inputs[0], rows, count, dtype)
    return HeadLoss(value, 1.0, count, True)
