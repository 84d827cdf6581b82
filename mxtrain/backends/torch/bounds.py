"""Operators that check their indices. On a GPU, one that is out of range would end the process's use of CUDA.

Each clamps its indices, and adds a flag to the pass's `faults`, which the host reads when it next waits anyway.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mxtrain.backends.torch.operators import heads, indexing
from mxtrain.backends.torch.registry import Operator
from mxtrain.runtime.gpus import OperatorError

Faults: TypeAlias = list[tuple[Tensor, str]]  # Whether there is a fault, and its message

_MOST_DEFERRED = 256
_deferred: Faults = []


class IndexOutOfRangeError(OperatorError, IndexError):
    """MXNet raises an IndexError for some operators, and an MXNetError for others."""


def raise_any(faults: Faults) -> None:
    """Wait for the flags."""
    if faults:
        flags = torch.stack([flag.to(faults[0][0].device) for flag, _ in faults]).tolist()
        if True in flags:
            raise IndexOutOfRangeError(faults[flags.index(True)][1])


def defer(faults: Faults) -> None:
    """Leave the flags for the host's next wait, as MXNet does with an operator's error."""
    _deferred.extend(faults)
    if len(_deferred) > _MOST_DEFERRED:
        raise_deferred()


def raise_deferred() -> None:
    if _deferred:
        faults = _deferred.copy()
        _deferred.clear()
        raise_any(faults)


def _within(indices: Tensor, least: int, most: int, layer: str, faults: Faults) -> Tensor:
    whole = indices.long()
    clamped = whole.clamp(least, most)
    faults.append(((clamped != whole).any(), f"{layer} got an index out of bounds: it takes {least} to {most}."))
    return clamped


def _points(indices: Tensor, shape: Sequence[int], layer: str, faults: Faults) -> Tensor:
    return torch.stack([_within(row, -size, size - 1, layer, faults) for row, size in zip(indices, shape)])


def take(data: Tensor, indices: Tensor, *, axis: int = 0, mode: str = "clip", layer: str, faults: Faults) -> Tensor:
    if mode == "raise":
        indices = _within(indices, 0, data.shape[axis] - 1, layer, faults)
    return indexing.take(data, indices, axis=axis, mode=mode)


def gather_nd(data: Tensor, indices: Tensor, *, layer: str, faults: Faults) -> Tensor:
    return indexing.gather_nd(data, _points(indices, data.shape, layer, faults))


def scatter_nd(data: Tensor, indices: Tensor, *, shape: tuple[int, ...], layer: str, faults: Faults) -> Tensor:
    return indexing.scatter_nd(data, _points(indices, shape, layer, faults), shape=shape)


def scatter_set_nd(data: Tensor, values: Tensor, indices: Tensor, *, layer: str, faults: Faults) -> Tensor:
    return indexing.scatter_set_nd(data, values, _points(indices, data.shape, layer, faults))


def index_copy(old: Tensor, index: Tensor, new: Tensor, *, layer: str, faults: Faults) -> Tensor:
    return indexing.index_copy(old, _within(index, 0, len(old) - 1, layer, faults), new)


def sequence_last(data: Tensor, lengths: Tensor | None = None, *, axis: int = 0, layer: str, faults: Faults) -> Tensor:
    lengths = None if lengths is None else _within(lengths, 1, data.shape[axis], layer, faults)
    return indexing.sequence_last(data, lengths, axis=axis)


def sequence_reverse(data: Tensor, lengths: Tensor | None = None, *, layer: str, faults: Faults) -> Tensor:
    return indexing.sequence_reverse(data, None if lengths is None else _within(lengths, 0, len(data), layer, faults))


def softmax_cross_entropy(data: Tensor, label: Tensor, *, layer: str, faults: Faults) -> Tensor:
    return heads.softmax_cross_entropy(data, _within(label, 0, data.shape[1] - 1, layer, faults))


def ctc_loss(
    data: Tensor,
    label: Tensor,
    *lengths: Tensor,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
    layer: str,
    faults: Faults,
) -> Tensor:
    options: dict[str, Any] = {"use_data_lengths": use_data_lengths, "use_label_lengths": use_label_lengths}
    label = _within(label, -1, data.shape[2] - 1, layer, faults)
    return heads.ctc_loss(data, label, *lengths, blank_label=blank_label, **options)


OPERATORS: Mapping[str, Operator] = {
    "take": take,
    "gather_nd": gather_nd,
    "scatter_nd": scatter_nd,
    "_scatter_set_nd": scatter_set_nd,
    "_contrib_index_copy": index_copy,
    "SequenceLast": sequence_last,
    "SequenceReverse": sequence_reverse,
    "softmax_cross_entropy": softmax_cross_entropy,
    "CTCLoss": ctc_loss,
}
