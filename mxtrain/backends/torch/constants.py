"""Small constant tensors that are made once, since making one takes a launch. Nobody may write them."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch._subclasses import FakeTensor


@functools.lru_cache(256)
def _number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(16)
def _class_edges(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count, dtype=torch.float32, device=device)


def full_like(tensor: Tensor, value: float) -> Tensor:
    if isinstance(tensor, FakeTensor):  # A pass is being traced.
        return torch.full_like(tensor, value)
    return _number(value, tensor.dtype, tensor.device).expand(tensor.shape)


def classes_of(labels: Tensor, count: int) -> Tensor:
    """`labels.long().clamp(0, count - 1)`, which a card does in one launch."""
    if labels.is_cuda and labels.dtype == torch.float32 and count <= 2**24 and not isinstance(labels, FakeTensor):
        return torch.bucketize(labels.contiguous(), _class_edges(count, labels.device), right=True)
    return labels.long().clamp(0, count - 1)
