"""Losses in few launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from mxtrain.backends.torch.constants import classes_of, full_like
from mxtrain.backends.torch.fusions.matching import Chain, Fused, Readers
from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.backends.torch.operators.heads import Head, learns
from mxtrain.backends.torch.operators.indexing import in_range
from mxtrain.backends.torch.registry import REGISTERED
from mxtrain.graph import traits
from mxtrain.graph.heads import origin
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.rules import without_negation


def match_cross_entropy(node: Node, readers: Readers) -> Fused | None:
    """Gluon's `-pick(log_softmax(scores), label)`."""
    if without_negation(Tensor(node)).node is node:
        return None
    chain = Chain(node.inputs[0], readers)
    pick = chain.take("pick")
    softmax = pick and chain.take("log_softmax")
    if not pick or not softmax or softmax.option("temperature") != 1 or softmax.option("dtype"):
        return None
    axis, keepdims, mode = softmax.option("axis"), pick.option("keepdims"), pick.option("mode")
    if pick.option("axis") != axis:
        return None

    def cross_entropy(scores: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        rows = widened(scores).movedim(axis, -1)
        count = rows.shape[-1]
        classes = (classes_of(label, count) if mode == "clip" else in_range(label, count, mode)).flatten()
        losses = F.cross_entropy(rows.reshape(-1, rows.shape[-1]), classes, reduction="none").view(rows.shape[:-1])
        return losses.unsqueeze(axis) if keepdims or scores.ndim == 1 else losses

    return Fused([*chain.nodes, node], [chain.tensor, pick.inputs[1]], cross_entropy)


def _make_loss(data: torch.Tensor, *, grad_scale: float, normalization: str) -> torch.Tensor:
    output = widened(data.detach())
    rows = math.prod(data.shape[:-1]) if normalization == "batch" else 1
    return Head.apply(data, output, full_like(output, grad_scale / rows), False) if learns(data) else output


def match_make_loss(node: Node, readers: Readers) -> Fused | None:
    """Its gradient is a constant."""
    is_constant = node.op in traits.MAKE_LOSS and node.option("normalization") != "valid"
    return Fused([node], node.inputs, _make_loss) if is_constant else None


def match_mean(node: Node, readers: Readers) -> Fused | None:
    """A Session's own sum of the losses, times a factor that is usually 1 over their number."""
    chain = Chain(node.inputs[0], readers) if node.op == "_mul_scalar" and not node.name else None
    total = chain and chain.take("sum")
    if not chain or not total or total.options:
        return None
    factor = node.option("scalar")

    def mean(losses: torch.Tensor) -> torch.Tensor:
        return (losses.mean() if math.isclose(factor * losses.numel(), 1) else losses.sum() * factor).reshape(1)

    return Fused([total, node], [chain.tensor], mean)


def softmax_head(
    data: torch.Tensor,
    label: torch.Tensor,
    *,
    grad_scale: float,
    ignore_label: float,
    multi_output: bool,
    use_ignore: bool,
    normalization: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    """SoftmaxOutput, and the labels' log-probabilities as (rows, positions)."""
    rows = data.shape[0] if multi_output else label.numel()
    label = label.detach().reshape(rows, 1, -1)
    positions, scores = label.shape[2], widened(data.detach())
    if positions == 1:  # PyTorch's fast kernels take the last axis.
        logs = torch.log_softmax(scores.reshape(rows, -1), 1).unsqueeze(2)
    else:
        logs = torch.log_softmax(scores.reshape(rows, -1, positions), 1)
    classes = classes_of(label, logs.shape[1])
    output, picked = logs.exp(), logs.gather(1, classes).squeeze(1).float()
    if not learns(data):
        return output.view(data.shape), picked
    scale = (
        grad_scale if normalization == "valid" else grad_scale / positions / (rows if normalization == "batch" else 1)
    )
    gradient = (output * scale).scatter_(1, classes, -scale, reduce="add")
    if use_ignore:
        gradient = gradient.masked_fill(label == ignore_label, 0)
    if normalization == "valid":
        gradient = gradient / (label != ignore_label).sum().clamp(min=1)
    return Head.apply(data, output.view(data.shape), gradient.view(data.shape), False), picked


def join_heads(graph: Graph) -> Mapping[Node, Callable[..., object]]:
    """Let each softmax head give the logarithms that a Session takes of its output. Returns the heads' functions."""
    readers, functions = graph.consumers(), {}
    for node in graph.nodes():
        if node.op != "log" or node.name:  # The user's own nodes have names.
            continue
        chain = Chain(node.inputs[0], readers)
        if not all(chain.take(operator) for operator in ("_plus_scalar", "Cast", "pick", "Reshape", "BlockGrad")):
            continue
        head = chain.tensor.node
        # A label that is computed may be out of range, and then has no class to subtract from.
        if head.op != "SoftmaxOutput" or head.op in REGISTERED or not origin(head.inputs[1]).is_variable:
            continue
        if not head.option("smooth_alpha") and not head.option("out_grad"):
            graph.replace(Tensor(node), Tensor(head, 1))
            functions[head] = softmax_head
    return functions
