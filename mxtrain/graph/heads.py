"""Loss heads: where they are, what loss their gradient belongs to, and which labels they accept."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import attrs
import numpy as np

from mxtrain.errors import InputError, ShapeError
from mxtrain.graph.nodes import Graph, Node, Tensor, op, upstream
from mxtrain.graph.shapes import Shape

SOFTMAX = frozenset({"SoftmaxOutput", "Softmax"})
REGRESSION = frozenset({"LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"})
MAKE_LOSS = frozenset({"MakeLoss", "make_loss"})
LABELLED = SOFTMAX | REGRESSION | {"SVMOutput"}  # The output is a prediction, whatever the label is.
_BLOCKING = frozenset({"BlockGrad", "stop_gradient"})
_REARRANGING = _BLOCKING | {"Reshape", "Flatten", "squeeze", "expand_dims", "transpose", "SwapAxis", "Cast", "_copy"}
_TINY = 1e-37  # Keeps log(0) finite.


def find_heads(outputs: list[Tensor]) -> list[Node]:
    """The nodes at which a gradient starts. A CustomOp is one if it is an output."""
    ends = {tensor.node for tensor in outputs}
    nodes = upstream(outputs, stop=_BLOCKING)
    return [node for node in nodes if node.op in LABELLED | MAKE_LOSS or (node.op == "Custom" and node in ends)]


def origin(tensor: Tensor) -> Node:
    """The node that made a tensor's values, before they were reshaped, transposed or cast."""
    while tensor.node.op in _REARRANGING:
        tensor = tensor.node.inputs[0]
    return tensor.node


def rearranged_like(tensor: Tensor, source: Tensor) -> Tensor:
    """Put `source` through the steps that lead from its origin to `tensor`."""
    if tensor.node.op not in _REARRANGING:
        return source
    inner = rearranged_like(tensor.node.inputs[0], source)
    return inner if tensor.node.op == "Cast" else Tensor(attrs.evolve(tensor.node, name="", inputs=[inner]))


def class_axis(head: Node) -> int:
    return 1 if head.option("multi_output") else -1


def ignored_label(head: Node) -> float | None:
    return head.option("ignore_label", -1) if head.op in SOFTMAX and head.option("use_ignore") else None


def _as_rows(head: Node, shape: Shape) -> tuple[int, int, int]:
    """How a softmax head sees its input: (rows, classes, positions in a row)."""
    if head.option("multi_output"):
        return shape[0], shape[1], math.prod(shape[2:])
    return math.prod(shape[:-1]), shape[-1], 1


def check_softmax_axes(graph: Graph, shapes: Mapping[Tensor, Shape]) -> None:
    """Told nothing, SoftmaxOutput uses the last axis in one kernel and all axes but the first in another."""
    for node in graph.nodes():
        if node.op in SOFTMAX and not (node.option("multi_output") or node.option("preserve_shape")):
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


def _softmax_loss(head: Node, shapes: Mapping[Tensor, Shape]) -> HeadLoss:
    shape, label_shape = shapes[head.inputs[0]], shapes[head.inputs[1]]
    predicted, label = op("BlockGrad", Tensor(head)), op("BlockGrad", head.inputs[1])
    if label_shape == shape:  # With probabilities as labels, MXNet ignores `normalization`.
        return HeadLoss(total(op("elemwise_mul", op("Cast", label, dtype="float32"), _log(predicted))), -1.0)
    rows, classes, positions = _as_rows(head, shape)
    label = op("Reshape", label, shape=(rows, positions))
    losses = _log(op("pick", op("Reshape", predicted, shape=(rows, classes, positions)), label, axis=1))
    valid = op("Cast", op("_not_equal_scalar", label, scalar=head.option("ignore_label", -1)), dtype="float32")
    value = op("sum", op("elemwise_mul", losses, valid) if head.option("use_ignore") else losses)
    normalization = head.option("normalization", "null")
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
    if head.op in SOFTMAX:
        return _softmax_loss(head, shapes)
    if head.op not in REGRESSION | MAKE_LOSS:
        return HeadLoss(None)
    shape = shapes[head.inputs[0]]
    if head.op in REGRESSION:
        return HeadLoss(total(regression_losses(head, shape)), shape[0] / math.prod(shape))
    losses = op("BlockGrad", Tensor(head))
    normalization = head.option("normalization", "null")
    if normalization == "valid":
        count = total(op("_greater_scalar", losses, scalar=head.option("valid_thresh", 0)))
        return HeadLoss(total(losses), 1.0, count, True)
    if normalization == "batch":
        return HeadLoss(total(losses), 1 / math.prod(shape[:-1] or shape), None, True)
    return HeadLoss(total(losses), normalised=math.prod(shape) == 1)


def is_plain_sum(head: Node) -> bool:
    """Whether the head's loss is `sum(...)` down to one value: the parts of a batch then add up, not average."""
    if head.op not in MAKE_LOSS or head.option("normalization", "null") != "null":
        return False
    node = origin(head.inputs[0])
    while node.op in ("_mul_scalar", "_div_scalar", "negative"):
        node = origin(node.inputs[0])
    return node.op == "sum" and node.option("axis", ()) == ()


@attrs.frozen
class IndexRule:
    """The values of an input that a layer uses as indices. MXNet trains on others in silence, or crashes."""

    name: str
    layer: str
    size: int
    allowed: float | None = None  # One further value, which stands for padding

    def check(self, values: np.ndarray) -> None:
        data = np.ma.filled(values, 0)
        whole = data.dtype.kind != "f" or (data == np.floor(data)).all()
        if whole and data.min() >= 0 and data.max() < self.size:
            return
        bad = ~((data >= 0) & (data < self.size) & (data == np.floor(data)) | (data == self.allowed))
        if bad.any():
            where = tuple(int(index) for index in np.argwhere(bad)[0])
            position = f"row {where[0]}" + (f", position {where[1:]}" if len(where) > 1 else "")
            raise InputError(
                f"{self.name} holds {data[where]!s} at {position}, but layer {self.layer!r} takes whole numbers from 0 "
                f"to {self.size - 1}. Correct the data or the layer's size. To leave a label out, mask it "
                "(numpy.ma), or set the head's use_ignore and ignore_label."
            )


def index_rules(graph: Graph, shapes: Mapping[Tensor, Shape], inputs: Collection[str]) -> list[IndexRule]:
    """The rules for those `inputs` that reach a layer as class labels or ids."""
    rules = []
    allowed: float | None
    readers = graph.consumers()
    for node in graph.nodes():
        if node.op == "Embedding":
            index, size, allowed = node.inputs[0], node.option("input_dim"), -1
        elif node.op in SOFTMAX and shapes[node.inputs[0]] != shapes[node.inputs[1]]:
            index, size, allowed = node.inputs[1], _as_rows(node, shapes[node.inputs[0]])[1], ignored_label(node)
        elif node.op in ("SVMOutput", "softmax_cross_entropy"):
            index, size, allowed = node.inputs[1], shapes[node.inputs[0]][-1], None
        elif node.op == "pick" and len(readers[Tensor(origin(node.inputs[1]))]) == 1:
            # A label that is also read elsewhere may well be masked there.
            index, size = node.inputs[1], shapes[node.inputs[0]][node.option("axis", -1)]
            weighted = any(reader and reader.op == "broadcast_mul" for reader in _next_two(readers, Tensor(node)))
            allowed = -1 if weighted else None
        else:
            continue
        source = origin(index)
        if source.is_variable and source.name in inputs:
            rules.append(IndexRule(source.name, node.name, size, allowed))
    return rules


def _next_two(readers: Mapping[Tensor, list[Node | None]], tensor: Tensor) -> list[Node | None]:
    first = readers[tensor]
    return first + [reader for node in first if node for reader in readers[Tensor(node)]]


def label_names(graph: Graph) -> list[str]:
    """The variables that end in "label", or that a head takes as its label."""
    nodes = graph.nodes()
    taken = {origin(node.inputs[1]) for node in nodes if node.op in LABELLED}
    return [node.name for node in nodes if node.is_variable and (node.name.endswith("label") or node in taken)]
