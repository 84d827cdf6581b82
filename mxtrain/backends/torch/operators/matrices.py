"""Matrix products, linear algebra and attention."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.backends.torch.registry import Operator


def dot(lhs: Tensor, rhs: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Sums over the last axis of `lhs` and the first of `rhs`; for a transposed one, over the axis at its other end."""
    axes = [0 if transpose_a else lhs.ndim - 1], [rhs.ndim - 1 if transpose_b else 0]
    if lhs.dtype != rhs.dtype:  # Under autocast
        lhs, rhs = widened(lhs), widened(rhs)
    output = torch.tensordot(lhs, rhs, axes)
    return output if lhs.ndim + rhs.ndim > 2 else output.reshape(1)


def batch_dot(lhs: Tensor, rhs: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (lhs.mT if transpose_a else lhs) @ (rhs.mT if transpose_b else rhs)


def gemm(
    lhs: Tensor,
    rhs: Tensor,
    addend: Tensor | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    axis: int = -2,
) -> Tensor:
    output = batch_dot(lhs.movedim(axis, -2), rhs.movedim(axis, -2), transpose_a=transpose_a, transpose_b=transpose_b)
    output = alpha * output.movedim(-2, axis)
    return output if addend is None else output + beta * addend


def syrk(data: Tensor, *, transpose: bool = False, alpha: float = 1.0) -> Tensor:
    return alpha * (data.mT @ data if transpose else data @ data.mT)


def triangle(matrix: Tensor, lower: bool, transpose: bool) -> Tensor:
    matrix = matrix.tril() if lower else matrix.triu()
    return matrix.mT if transpose else matrix


def multiply_triangular(
    matrix: Tensor,
    other: Tensor,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> Tensor:
    matrix = triangle(matrix, lower, transpose)
    return alpha * (other @ matrix if rightside else matrix @ other)


def solve_triangular(
    matrix: Tensor,
    other: Tensor,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> Tensor:
    matrix = triangle(widened(matrix), lower, transpose)
    return torch.linalg.solve_triangular(matrix, alpha * widened(other), upper=lower == transpose, left=not rightside)


def cholesky(matrix: Tensor, *, lower: bool = True) -> Tensor:
    return torch.linalg.cholesky_ex(widened(matrix), upper=not lower)[0]


def inverse(matrix: Tensor) -> Tensor:
    return torch.linalg.inv_ex(widened(matrix))[0]


def determinant(matrix: Tensor) -> Tensor:
    """PyTorch gives a singular matrix a gradient of 0. A shift of rank 1, up and down, has the true one as its mean."""
    matrix = widened(matrix)
    value = matrix.detach().det()
    if not (matrix.requires_grad and torch.is_grad_enabled()):
        return torch.atleast_1d(value)
    generic = torch.arange(1, matrix.shape[-1] + 1, dtype=matrix.dtype, device=matrix.device).sin()
    size = matrix.detach().abs().amax((-2, -1), keepdim=True) * (value == 0)[..., None, None]
    shift = size * torch.outer(generic, generic.exp())
    mean = ((matrix + shift).det() + (matrix - shift).det()) / 2
    return torch.atleast_1d(torch.where(value == 0, mean - mean.detach(), mean))


def signed_log_determinant(matrix: Tensor) -> tuple[Tensor, Tensor]:
    sign, size = widened(matrix).slogdet()
    return torch.atleast_1d(sign), torch.atleast_1d(size)


def extract_diagonal(matrix: Tensor, *, offset: int = 0) -> Tensor:
    return matrix.diagonal(offset, -2, -1)


def make_diagonal(data: Tensor, *, offset: int = 0) -> Tensor:
    return torch.diag_embed(data, offset)


def sum_log_diagonal(matrix: Tensor) -> Tensor:
    return torch.atleast_1d(extract_diagonal(matrix).log().sum(-1))


def split_heads(data: Tensor, heads: int, parts: int) -> tuple[Tensor, ...]:
    """From (time, batch, heads * parts * size) to `parts` tensors of (batch * heads, time, size)."""
    return data.reshape(data.shape[0], data.shape[1] * heads, parts, -1).transpose(0, 1).unbind(2)


def attention_scores(queries: Tensor, keys: Tensor) -> Tensor:
    return queries @ keys.mT / math.sqrt(queries.shape[2])


def attend(weights: Tensor, values: Tensor, heads: int) -> Tensor:
    return (weights @ values).transpose(0, 1).reshape(weights.shape[1], -1, heads * values.shape[2])


def self_attention_scores(projections: Tensor, *, heads: int) -> Tensor:
    return attention_scores(*split_heads(projections, heads, 3)[:2])


def self_attention_values(projections: Tensor, weights: Tensor, *, heads: int) -> Tensor:
    return attend(weights, split_heads(projections, heads, 3)[2], heads)


def cross_attention_scores(queries: Tensor, keys_values: Tensor, *, heads: int) -> Tensor:
    return attention_scores(split_heads(queries, heads, 1)[0], split_heads(keys_values, heads, 2)[0])


def cross_attention_values(keys_values: Tensor, weights: Tensor, *, heads: int) -> Tensor:
    return attend(weights, split_heads(keys_values, heads, 2)[1], heads)


OPERATORS: Mapping[str, Operator] = {
    "dot": dot,
    "batch_dot": batch_dot,
    "_linalg_gemm": gemm,
    "_linalg_gemm2": gemm,
    "_linalg_syrk": syrk,
    "_linalg_trmm": multiply_triangular,
    "_linalg_trsm": solve_triangular,
    "_linalg_potrf": cholesky,
    "_linalg_inverse": inverse,
    "_linalg_det": determinant,
    "_linalg_slogdet": signed_log_determinant,
    "_linalg_extractdiag": extract_diagonal,
    "_linalg_makediag": make_diagonal,
    "_linalg_sumlogdiag": sum_log_diagonal,
    "_contrib_interleaved_matmul_selfatt_qk": self_attention_scores,
    "_contrib_interleaved_matmul_selfatt_valatt": self_attention_values,
    "_contrib_interleaved_matmul_encdec_qk": cross_attention_scores,
    "_contrib_interleaved_matmul_encdec_valatt": cross_attention_values,
}
