"""Softmax cross-entropy as one loss."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from mxtrain.backends.torch.fusions.matching import Chain, Fused, Readers
from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.backends.torch.operators.indexing import in_range
from mxtrain.graph.nodes import Node


def match(node: Node, readers: Readers) -> Fused | None:
    """Gluon's `-pick(log_softmax(scores), label)`."""
    if node.op not in ("negative", "_npi_negative", "_mul_scalar") or node.option("scalar", -1) != -1:
        return None
    chain = Chain(node.inputs[0], readers)
    pick = chain.take("pick")
    softmax = pick and chain.take("log_softmax")
    if not pick or not softmax or softmax.option("temperature", 1) != 1 or softmax.option("dtype"):
        return None
    axis, keepdims, mode = softmax.option("axis", -1), pick.option("keepdims"), pick.option("mode", "clip")
    if pick.option("axis", -1) != axis:
        return None

    def cross_entropy(scores: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        rows = widened(scores).movedim(axis, -1)
        classes = in_range(label, rows.shape[-1], mode).flatten()
        losses = F.cross_entropy(rows.reshape(-1, rows.shape[-1]), classes, reduction="none").view(rows.shape[:-1])
        return losses.unsqueeze(axis) if keepdims or scores.ndim == 1 else losses

    return Fused([*chain.nodes, node], [chain.tensor, pick.inputs[1]], cross_entropy)
