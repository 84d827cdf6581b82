"""Element types."""

from __future__ import annotations

import torch
from torch import Tensor


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def widened(data: Tensor) -> Tensor:
    """Undo autocast's bfloat16, where its 8 bits are too few: in losses, sums and indices."""
    return data.float() if data.dtype == torch.bfloat16 else data


def at_least_float32(data: Tensor) -> Tensor:
    return data.float() if data.dtype in (torch.float16, torch.bfloat16) else data


def index_dtype(data: Tensor) -> torch.dtype:
    """MXNet returns positions in the data's own type."""
    return torch.float32 if data.dtype == torch.bfloat16 else data.dtype
