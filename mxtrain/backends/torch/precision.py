"""A Session's `precision`, as settings of PyTorch's that last for one pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    kinds = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    before = [kind.fp32_precision for kind in kinds]
    for kind in kinds:
        kind.fp32_precision = "ieee"
    try:
        yield
    finally:
        for kind, setting in zip(kinds, before, strict=True):
            kind.fp32_precision = setting


def for_pass(precision: str | None) -> contextlib.AbstractContextManager[None]:
    """By default PyTorch lets cuDNN round its operands to TF32's 10 bits. A user may let matrix products do so too."""
    return _without_tf32() if precision == "float32" else contextlib.nullcontext()


def for_forward(precision: str | None, device: torch.device) -> contextlib.AbstractContextManager[object]:
    if precision == "bfloat16":
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return contextlib.nullcontext()
