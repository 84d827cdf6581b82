"""Operators that select by index, condition or length. MXNet's indices are usually floats."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import torch_dtype
from mxtrain.backends.torch.operators.normalization import along
from mxtrain.backends.torch.registry import Operator


def in_range(indices: Tensor, size: int, mode: str = "clip") -> Tensor:
    if mode == "raise":
        return indices.long()
    return indices.long() % size if mode == "wrap" else indices.long().clamp(0, size - 1)


def embedding(data: Tensor, weight: Tensor, *, input_dim: int) -> Tensor:
    return F.embedding(in_range(data, input_dim), weight)


def take(data: Tensor, indices: Tensor, *, axis: int = 0, mode: str = "clip") -> Tensor:
    taken = data.index_select(axis, in_range(indices, data.shape[axis], mode).flatten())
    return taken.unflatten(axis, indices.shape) if indices.ndim else taken.squeeze(axis)


def pick(data: Tensor, index: Tensor, *, axis: int = -1, keepdims: bool = False, mode: str = "clip") -> Tensor:
    shape = list(data.shape)
    shape[axis] = 1
    picked = data.gather(axis, in_range(index, data.shape[axis], mode).reshape(shape))
    return picked if keepdims or data.ndim == 1 else picked.squeeze(axis)


def batch_take(data: Tensor, indices: Tensor) -> Tensor:
    return pick(data.reshape(-1, data.shape[-1]), indices).reshape(indices.shape)


def gather_nd(data: Tensor, indices: Tensor) -> Tensor:
    return torch.atleast_1d(data[indices.long().unbind()])


def scatter_nd(data: Tensor, indices: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    return data.new_zeros(shape).index_put(indices.long().unbind(), data)


def scatter_set_nd(data: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    return data.index_put(indices.long().unbind(), values)


def boolean_mask(data: Tensor, mask: Tensor) -> Tensor:
    return data[mask != 0]


def index_copy(old: Tensor, index: Tensor, new: Tensor) -> Tensor:
    return old.index_copy(0, index.long(), new.to(old.dtype))


def index_array(data: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    if not data.ndim:
        return data.new_empty(0, dtype=torch.int64)
    grids = torch.meshgrid([torch.arange(size, device=data.device) for size in data.shape], indexing="ij")
    return torch.stack([grids[axis] for axis in axes or range(data.ndim)], -1)


def one_hot(
    indices: Tensor, *, depth: int, on_value: float = 1.0, off_value: float = 0.0, dtype: str = "float32"
) -> Tensor:
    """An index out of range gives a row of `off_value`."""
    hot = indices.long().unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return torch.full_like(hot, off_value, dtype=torch_dtype(dtype)).masked_fill(hot, on_value)


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector as the condition chooses whole rows."""
    return torch.where((condition if condition.ndim == x.ndim else along(condition, 0, x.ndim)) != 0, x, y)


def steps_and_lengths(data: Tensor, lengths: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Both broadcast against `data`, which has time on `axis` and the batch on the other of its first two."""
    steps = torch.arange(data.shape[axis], device=data.device)
    return along(steps, axis, data.ndim), along(lengths.long(), 1 - axis, data.ndim)


def sequence_mask(data: Tensor, lengths: Tensor | None = None, *, value: float = 0.0, axis: int = 0) -> Tensor:
    if lengths is None:
        return data
    steps, ends = steps_and_lengths(data, lengths, axis)
    return data.masked_fill(steps >= ends, value)


def sequence_last(data: Tensor, lengths: Tensor | None = None, *, axis: int = 0) -> Tensor:
    if lengths is None:
        return data.select(axis, -1)
    return data.movedim(axis, 0)[lengths.long() - 1, torch.arange(lengths.shape[0], device=data.device)]


def sequence_reverse(data: Tensor, lengths: Tensor | None = None) -> Tensor:
    if lengths is None:
        return data.flip(0)
    steps, ends = steps_and_lengths(data, lengths, 0)
    return data.gather(0, torch.where(steps < ends, ends - 1 - steps, steps).expand_as(data))


OPERATORS: Mapping[str, Operator] = {
    "Embedding": embedding,
    "_contrib_SparseEmbedding": embedding,
    "take": take,
    "pick": pick,
    "batch_take": batch_take,
    "gather_nd": gather_nd,
    "scatter_nd": scatter_nd,
    "_scatter_set_nd": scatter_set_nd,
    "_contrib_boolean_mask": boolean_mask,
    "_contrib_index_copy": index_copy,
    "_contrib_index_array": index_array,
    "one_hot": one_hot,
    "where": where,
    "SequenceMask": sequence_mask,
    "SequenceLast": sequence_last,
    "SequenceReverse": sequence_reverse,
}
