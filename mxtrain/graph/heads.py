"""Loss heads: where they are, and what loss their gradient belongs to."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from mxtrain.errors import ShapeError
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor, op, upstream
from mxtrain.graph.shapes import Shape

_TINY = 1e-37  # Keeps log(0) finite.


def find_heads(outputs: list[Tensor]) -> list[Node]:
    """The nodes at which a gradient starts. A CustomOp is one if it is an output."""
    ends = {tensor.node for tensor in outputs}
    nodes = upstream(outputs, stop=["BlockGrad"])
    return [node for node in nodes if node.op in traits.HEAD or (node.op == "Custom" and node in ends)]


def origin(tensor: Tensor) -> Node:
    """The node that made a tensor's values, before they were reshaped, transposed or cast."""
    while tensor.node.op in traits.REARRANGING:
        tensor = tensor.node.inputs[0]
    return tensor.node


def rearranged_like(tensor: Tensor, source: Tensor) -> Tensor:
    """Put `source` through the steps that lead from its origin to `tensor`."""
    if tensor.node.op not in traits.REARRANGING:
        return source
    inner = rearranged_like(tensor.node.inputs[0], source)
    return inner if tensor.node.op == "Cast" else Tensor(attrs.evolve(tensor.node, name="", inputs=[inner]))


def grad_scale(head: Node) -> float:
    """CustomOps and SVMOutput have no such option."""
    scale = head.option("grad_scale")
    return 1.0 if scale is None else scale


def is_normalised(node: Node) -> bool:
    """Whether the node is a head that divides its gradient by its rows or by its valid positions."""
    return node.op in traits.HEAD and node.option("normalization") in ("batch", "valid")


def class_axis(head: Node) -> int:
    return 1 if head.option("multi_output") else -1


def ignored_label(head: Node) -> float | None:
    return head.option("ignore_label") if head.op in traits.SOFTMAX_HEAD and head.option("use_ignore") else None


def as_rows(head: Node, shape: Shape) -> tuple[int, int, int]:
    """How a softmax head sees its input: (rows, classes, positions in a row)."""
    if head.option("multi_output"):
        return shape[0], shape[1], math.prod(shape[2:])
    return math.prod(shape[:-1]), shape[-1], 1


def check_softmax_axes(graph: Graph, shapes: Mapping[Tensor, Shape]) -> None:
    """Told nothing, SoftmaxOutput uses the last axis in one kernel and all axes but the first in another."""
    for node in graph.nodes():
        if node.op in traits.SOFTMAX_HEAD and not (node.option("multi_output") or node.option("preserve_shape")):
            shape = shapes[node.inputs[0]]
            if math.prod(shape[1:-1]) > 1:
                raise ShapeError(
                    f"Layer {node.name!r} doesn't say which axis of its input {shape} holds the classes. Flatten the "
                    "input, or set preserve_shape=True for the last axis or multi_output=True for axis 1."
                )


def total(tensor: Tensor) -> Tensor:
    return op("sum", op("Cast", tensor, dtype="float32"))


def times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else op("_mul_scalar", tensor, scalar=float(factor))


def _log(tensor: Tensor) -> Tensor:
    return op("log", op("_plus_scalar", op("Cast", tensor, dtype="float32"), scalar=_TINY))


@attrs.frozen
class HeadLoss:
    """A head's gradient is that of `value * factor / count`, times its `grad_scale`."""

    value: Tensor | None  # None where the formula is not known
    factor: float = 1.0
    count: Tensor | None = None  # The number of valid positions, for heads that divide by it
    normalised: bool = False


def counted_probabilities(head: Node) -> Tensor:
    """For a label of probabilities: 0 at the positions where every class has `ignore_label`, and 1 elsewhere."""
    label = op("BlockGrad", head.inputs[1])
    counted = op("_not_equal_scalar", label, scalar=head.option("ignore_label"))
    return op("BlockGrad", op("broadcast_like", op("max", counted, axis=class_axis(head), keepdims=True), label))


def _softmax_loss(head: Node, shapes: Mapping[Tensor, Shape]) -> HeadLoss:
    shape, label_shape = shapes[head.inputs[0]], shapes[head.inputs[1]]
    predicted, label = op("BlockGrad", Tensor(head)), op("BlockGrad", head.inputs[1])
    if label_shape == shape:  # With probabilities as labels, MXNet ignores `normalization`.
        label = op("elemwise_mul", label, counted_probabilities(head)) if head.option("use_ignore") else label
        return HeadLoss(total(op("elemwise_mul", op("Cast", label, dtype="float32"), _log(predicted))), -1.0)
    rows, classes, positions = as_rows(head, shape)
    label = op("Reshape", label, shape=(rows, positions))
    losses = _log(op("pick", op("Reshape", predicted, shape=(rows, classes, positions)), label, axis=1))
    valid = op("Cast", op("_not_equal_scalar", label, scalar=head.option("ignore_label")), dtype="float32")
    value = op("sum", op("elemwise_mul", losses, valid) if head.option("use_ignore") else losses)
    normalization = head.option("normalization")
    if normalization == "valid":
        return HeadLoss(value, -1.0, op("sum", valid), True)
    return HeadLoss(value, -1 / positions / (rows if normalization == "batch" else 1), None, normalization == "batch")


def regression_losses(head: Node, shape: Shape) -> Tensor:
    """The loss of each element, in the output's shape."""
    predicted = op("Cast", op("BlockGrad", Tensor(head)), dtype="float32")
    label = op("Cast", op("Reshape", op("BlockGrad", head.inputs[1]), shape=shape), dtype="float32")
    if head.op == "LogisticRegressionOutput":
        others = [op("_rminus_scalar", tensor, scalar=1) for tensor in (label, predicted)]
        parts = op("elemwise_mul", label, _log(predicted)), op("elemwise_mul", others[0], _log(others[1]))
        return op("negative", op("elemwise_add", *parts))
    error = op("elemwise_sub", predicted, label)
    return op("abs", error) if head.op == "MAERegressionOutput" else times(op("square", error), 0.5)


def head_loss(head: Node, shapes: Mapping[Tensor, Shape]) -> HeadLoss:
    if head.op in traits.SOFTMAX_HEAD:
        return _softmax_loss(head, shapes)
    if head.op not in traits.REGRESSION_HEAD | traits.MAKE_LOSS:
        return HeadLoss(None)
    shape = shapes[head.inputs[0]]
    if head.op in traits.REGRESSION_HEAD:
        return HeadLoss(total(regression_losses(head, shape)), shape[0] / math.prod(shape))
    losses = op("BlockGrad", Tensor(head))
    normalization = head.option("normalization")
    if normalization == "valid":
        count = total(op("_greater_scalar", losses, scalar=head.option("valid_thresh")))
        return HeadLoss(total(losses), 1.0, count, True)
    if normalization == "batch":
        return HeadLoss(total(losses), 1 / math.prod(shape[:-1] or shape), None, True)
    return HeadLoss(total(losses), normalised=math.prod(shape) == 1)


def label_names(graph: Graph) -> list[str]:
    """The variables that end in "label", or that a head takes as its label."""
    nodes = graph.nodes()
    taken = {origin(node.inputs[1]) for node in nodes if node.op in traits.LABELLED_HEAD}
    return [node.name for node in nodes if node.is_variable and (node.name.endswith("label") or node in taken)]
