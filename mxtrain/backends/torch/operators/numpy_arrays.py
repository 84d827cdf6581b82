"""The operators of `mx.np` that make, rearrange and select values."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators import creation, elementwise, shaping
from mxtrain.backends.torch.operators.creation import ones
from mxtrain.backends.torch.operators.dtypes import torch_dtype
from mxtrain.backends.torch.registry import Operator


def np_reshape(data: Tensor, *, newshape: tuple[int, ...]) -> Tensor:
    return data.reshape(newshape)


def npx_reshape(data: Tensor, *, newshape: tuple[int, ...], reverse: bool = False) -> Tensor:
    """In `newshape`, -2 copies a size, -3 drops a 1, -4 copies the rest, -5 merges two axes, and -6 splits one."""
    order = -1 if reverse else 1
    source, codes, sizes = list(data.shape)[::order], list(newshape)[::order], []
    while codes:
        code = codes.pop(0)
        used = {-4: len(source), -5: 2}.get(code, 1)
        if code in (-2, -4):
            sizes += source[:used]
        elif code == -5:
            sizes.append(source[0] * source[1])
        elif code == -6:
            first, second = codes.pop(0), codes.pop(0)
            sizes += [source[0] // second if first == -1 else first, source[0] // first if second == -1 else second]
        elif code != -3:
            sizes.append(code)
        source = source[used:]
    return data.reshape(sizes[::order])


def np_transpose(data: Tensor, *, axes: tuple[int, ...] = ()) -> Tensor:
    return data.permute(axes or tuple(reversed(range(data.ndim))))


def np_squeeze(data: Tensor, *, axis: tuple[int, ...] | None = None) -> Tensor:
    return data.squeeze() if axis is None else data.squeeze(axis)


def np_moveaxis(data: Tensor, *, source: tuple[int, ...], destination: tuple[int, ...]) -> Tensor:
    return data.movedim(source, destination)


def np_broadcast_to(data: Tensor, *, shape: tuple[int, ...] = ()) -> Tensor:
    return data.expand([-1 if size == -2 else size for size in shape])


def np_flip(data: Tensor, *, axis: tuple[int, ...] | None = None) -> Tensor:
    return data.flip(tuple(range(data.ndim)) if axis is None else axis)


def np_roll(data: Tensor, *, shift: tuple[int, ...], axis: tuple[int, ...] | None = None) -> Tensor:
    if axis is None:
        return data.roll(sum(shift))
    return data.roll(shift * len(axis) if len(shift) == 1 else shift, axis * len(shift) if len(axis) == 1 else axis)


def np_concatenate(*inputs: Tensor, axis: int | None = 0) -> Tensor:
    return torch.cat([data.flatten() for data in inputs]) if axis is None else torch.cat(inputs, axis)


def np_vstack(*inputs: Tensor) -> Tensor:
    return torch.vstack(inputs)


def np_hstack(*inputs: Tensor) -> Tensor:
    return torch.hstack(inputs)


def np_dstack(*inputs: Tensor) -> Tensor:
    return torch.dstack(inputs)


def np_column_stack(*inputs: Tensor) -> Tensor:
    return torch.column_stack(inputs)


def np_tril(data: Tensor, *, k: int = 0) -> Tensor:
    return (data.expand(len(data), -1) if data.ndim == 1 else data).tril(k)


def np_diag(data: Tensor, *, k: int = 0) -> Tensor:
    return torch.diag(data, k)


def np_diagonal(data: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return data.diagonal(offset, axis1, axis2)


def np_full_like(data: Tensor, *, fill_value: float, dtype: str = "") -> Tensor:
    return torch.full_like(data, fill_value, dtype=torch_dtype(dtype) if dtype else None)


def np_eye(*, N: int, M: int | None = None, k: int = 0, dtype: str = "float32", device: torch.device) -> Tensor:
    return ones(shape=(N, N if M is None else M), dtype=dtype, device=device).triu(k).tril(k)


def np_identity(*, shape: tuple[int, ...], dtype: str = "float32", device: torch.device) -> Tensor:
    return torch.eye(shape[0], dtype=torch_dtype(dtype), device=device)


def np_nonzero(data: Tensor) -> Tensor:
    return torch.atleast_1d(data).nonzero()


def np_shares_memory(first: Tensor, second: Tensor) -> Tensor:
    start, end = (
        max(first.data_ptr(), second.data_ptr()),
        min(each.data_ptr() + each.nbytes for each in (first, second)),
    )
    return first.new_full((), start < end, dtype=torch.bool)


def assign_where(data: Tensor, mask: Tensor, *, value: float, start_axis: int = 0) -> Tensor:
    spread = mask.reshape(*[1] * start_axis, *mask.shape, *[1] * (data.ndim - mask.ndim - start_axis))
    return data.masked_fill(spread != 0, value)


OPERATORS: Mapping[str, Operator] = {
    "_np_copy": elementwise.identity,
    "_np_reshape": np_reshape,
    "_npx_reshape": npx_reshape,
    "_np_transpose": np_transpose,
    "_np_squeeze": np_squeeze,
    "_np_moveaxis": np_moveaxis,
    "_npi_broadcast_to": np_broadcast_to,
    "_npi_flip": np_flip,
    "_np_roll": np_roll,
    "_npi_concatenate": np_concatenate,
    "_npi_stack": shaping.stack,
    "_npi_vstack": np_vstack,
    "_npi_hstack": np_hstack,
    "_npi_dstack": np_dstack,
    "_npi_column_stack": np_column_stack,
    "_npi_tril": np_tril,
    "_np_diag": np_diag,
    "_np_diagonal": np_diagonal,
    "_npi_zeros": creation.zeros,
    "_npi_ones": creation.ones,
    "_npi_full_like": np_full_like,
    "_npi_arange": creation.arange,
    "_npi_eye": np_eye,
    "_npi_identity": np_identity,
    "_npi_share_memory": np_shares_memory,
    "_npx_nonzero": np_nonzero,
    "_npi_boolean_mask_assign_scalar": assign_where,
}
