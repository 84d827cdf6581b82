"""Attention as `scaled_dot_product_attention`, which never holds the matrix of scores.

The stretch is a product of queries and keys, a scale, a mask, a softmax, Dropout, and a product with the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import torch
import torch.nn.functional as F

from mxtrain.backends.torch.fusions.matching import Chain, Fused, Readers
from mxtrain.backends.torch.operators.shaping import reshaped_sizes
from mxtrain.graph import traits
from mxtrain.graph.nodes import Node, Tensor

_PRODUCTS = ("batch_dot", "_linalg_gemm2")
_INTERLEAVED = {
    "_contrib_interleaved_matmul_selfatt_valatt": "_contrib_interleaved_matmul_selfatt_qk",
    "_contrib_interleaved_matmul_encdec_valatt": "_contrib_interleaved_matmul_encdec_qk",
}
_SUMS = traits.ADD - {"add_n"}  # Of two tensors
_SCALING = traits.TIMES_SCALAR | traits.OVER_SCALAR
_COPYING = traits.REARRANGING | {"broadcast_axis", "broadcast_to", "tile", "repeat"}
_SCORES = (*_PRODUCTS, *_INTERLEAVED.values())
_EXCLUDING = -1e4  # A score this low gets no weight.
Sizes = tuple[int, ...]


@attrs.frozen
class _Reshape:
    codes: Sizes = ()
    reverse: bool = False

    @classmethod
    def of(cls, node: Node | None) -> _Reshape:
        return cls(node.entries("shape"), node.option("reverse")) if node else cls()

    def sizes(self, shape: Sequence[int]) -> Sizes:
        sizes = reshaped_sizes(tuple(shape), self.codes, self.reverse) if self.codes else tuple(shape)
        return tuple([math.prod(shape) // -math.prod(sizes) if size == -1 else size for size in sizes])


@attrs.define
class _Attention:
    """Takes the queries, the keys, the values and any mask."""

    scale: float = 1.0
    roots: int = 0  # How often the scores are also divided by the square root of a head's width
    heads: int = 0  # Of the interleaved operators, which take time first
    merges: Sequence[_Reshape] = (_Reshape(),) * 3  # What makes each operand's heads part of its batch
    masked_as: _Reshape = _Reshape()  # Of the scores, ahead of the mask
    result_as: _Reshape = _Reshape()
    mask: str = ""  # "added", "kept" or "lengths"
    empty_rows_are_zero: bool = False  # Otherwise a row that keeps no key is uniform.
    dropout: float = 0.0

    def _operands(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Sizes]:
        """As (batch, heads, time, width), with no copy where possible, and the graph's own axes ahead of time."""
        if self.heads:
            queries, others = tensors[0], tensors[1]
            parts = others.unflatten(2, (self.heads, 3 if queries is others else 2, -1)).permute(3, 1, 2, 0, 4).unbind()
            if queries is not others:
                parts = queries.unflatten(2, (self.heads, -1)).permute(1, 2, 0, 3), *parts
            return list(parts), (others.shape[1] * self.heads,)
        merged = [merge.sizes(tensor.shape) for merge, tensor in zip(self.merges, tensors)]
        leading = tensors[0].shape[:-2]
        if len(leading) != 2 or any(t.shape != (*leading, *own[-2:]) for t, own in zip(tensors, merged)):
            return [tensor.reshape(1, -1, *own[-2:]) for tensor, own in zip(tensors, merged)], merged[0][:-2]
        return list(tensors), merged[0][:-2]

    def __call__(self, *inputs: torch.Tensor, training: bool) -> torch.Tensor:
        (queries, keys, values), leading = self._operands(inputs[:3])
        scores = (*leading, queries.shape[2], keys.shape[2])
        masked = self.masked_as.sizes(scores)
        mask, kept_rows = None, None
        if self.mask:
            mask = inputs[3]
            if self.mask == "lengths":
                mask = torch.arange(scores[-1], device=mask.device) < mask.unsqueeze(-1)
            mask = _for_heads(mask, masked, queries.shape[:2], is_condition=self.mask == "kept")
        if mask is not None and self.mask == "added":
            # With its peak at 0, a row that is low throughout keeps its digits, and one of -inf becomes NaN.
            mask = (mask - mask.detach().amax(-1, keepdim=True)).to(queries.dtype)
        elif mask is not None:
            mask = mask.bool()
            kept_rows = mask.any(-1, keepdim=True)
            mask, queries = mask | ~kept_rows, queries * kept_rows
        scale = self.scale / math.sqrt(queries.shape[3]) ** self.roots
        dropout = self.dropout if training else 0.0
        output = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)
        if kept_rows is not None and self.empty_rows_are_zero:
            output = output * kept_rows
        if self.heads:
            output = output.permute(2, 0, 1, 3).flatten(2)
        return output.reshape(self.result_as.sizes(output.shape if self.heads else (*leading, *output.shape[2:])))


def _for_heads(mask: torch.Tensor, scores: Sizes, heads: Sequence[int], is_condition: bool) -> torch.Tensor:
    """A mask that broadcasts to `scores`, for scores of (*heads, queries, keys)."""
    missing = [1] * (len(scores) - mask.ndim)
    mask = (
        mask.reshape(*mask.shape, *missing) if is_condition and mask.ndim == 1 else mask.reshape(*missing, *mask.shape)
    )
    if scores[:-2] == tuple(heads):
        return mask
    if math.prod(mask.shape[:-2]) == 1:
        return mask.reshape(1, 1, *mask.shape[-2:])
    return mask.expand(*scores[:-2], -1, -1).reshape(*heads, *mask.shape[-2:])


def _is_scores(tensor: Tensor) -> bool:
    node = tensor.node
    return _is_scores(node.inputs[0]) if node.op in (*_SCALING, "Reshape") else node.op in _SCORES


def _is_binary(tensor: Tensor) -> bool:
    node = tensor.node
    if node.op in _COPYING:
        return _is_binary(node.inputs[0])
    return node.op in traits.BINARY_RESULT or (node.op in traits.MULTIPLY and all(map(_is_binary, node.inputs)))


def _is_excluding(tensor: Tensor) -> bool:
    """Whether it is `ones_like(...) * -1e18`, or some such."""
    node = tensor.node
    return node.op == "_mul_scalar" and node.inputs[0].node.op == "ones_like" and node.option("scalar") <= _EXCLUDING


def _splits_heads(node: Node | None) -> bool:
    """Whether a Reshape, if there is one, surely leaves the last two axes of three or four alone."""
    if node is None:
        return True
    codes = node.entries("shape")
    if node.option("reverse"):
        return codes[-2:] == (0, 0)
    kept = codes[{-3: 1, -4: 3}.get(codes[0], 0) :] if codes else ()
    return kept != codes and kept in ((0, 0), (-2,))


def _is_product(node: Node, transposed: bool) -> bool:
    plain = not node.option("transpose_a") and node.option("alpha") == 1 and node.option("axis") == -2
    return node.op in _PRODUCTS and plain and node.option("transpose_b") == transposed


def _take_weights(chain: Chain, attention: _Attention) -> list[Tensor] | None:
    """Walk from the weights to the scores. Returns the mask, if any, or None if this is no attention."""
    reshape = chain.take("Reshape")
    if dropout := chain.take("Dropout"):
        attention.dropout = dropout.option("p")
        if dropout.entries("axes") or dropout.option("mode") == "always" or attention.dropout >= 1:
            return None
    reshape = reshape or chain.take("Reshape")
    factor, softmax = chain.take(*traits.MULTIPLY), chain.take("softmax")
    if not softmax or softmax.option("axis") != -1 or softmax.option("dtype"):
        return None
    masks, temperature = list(softmax.inputs[1:]), softmax.option("temperature")
    added_first = chain.tensor.node.op in _SUMS and not _is_scores(chain.tensor.node.inputs[0])
    if masks:
        attention.mask, attention.empty_rows_are_zero = "lengths", True
    elif where := chain.take("where", slot=1):
        attention.mask, masks = "kept", [where.inputs[0]]
        if not _is_excluding(where.inputs[2]):
            return None
    elif temperature == 1 and (addition := chain.take(*_SUMS, slot=int(added_first))):
        attention.mask, masks = "added", [addition.inputs[not added_first]]
    if factor:
        attention.empty_rows_are_zero = True
        if attention.mask != "kept" or factor.inputs[1] != masks[0] or not _is_binary(masks[0]):
            return None
    shape_readers = attention.mask == "kept"
    attention.scale = chain.take_factor(shape_readers) / temperature
    split = chain.take("Reshape", shape_readers=shape_readers)
    attention.scale *= chain.take_factor(shape_readers)
    attention.masked_as = _Reshape.of(split)
    return masks if _splits_heads(split) and _splits_heads(reshape) and bool(split) == bool(reshape) else None


def match(node: Node, readers: Readers) -> Fused | None:
    attention, last = _Attention(), node
    if node.op == "Reshape" and node.option("shape"):
        attention.result_as, last = _Reshape.of(node), Chain(node.inputs[0], readers).take(*_PRODUCTS) or node
    interleaved = last.op in _INTERLEAVED
    if not interleaved and not _is_product(last, transposed=False):
        return None
    chain = Chain(last.inputs[interleaved], readers)
    masks = _take_weights(chain, attention)
    first = masks is not None and chain.take(*_SCORES, shape_readers=attention.mask == "kept")
    if masks is None or not first:
        return None
    nodes = [*chain.nodes, last, node]
    if interleaved:
        attention.heads, attention.roots = last.option("heads"), 1
        if (
            first.op != _INTERLEAVED[last.op]
            or first.inputs[-1] != last.inputs[0]
            or first.option("heads") != attention.heads
        ):
            return None
        return Fused(nodes, [first.inputs[0], last.inputs[0], last.inputs[0], *masks], attention)
    if not _is_product(first, transposed=True):
        return None
    operands = [Chain(tensor, readers) for tensor in (*first.inputs, last.inputs[1])]
    attention.scale *= operands[0].take_factor()
    attention.roots = int(bool(operands[0].take("_contrib_div_sqrt_dim")))
    attention.merges = [
        _Reshape.of(each.take("Reshape") if each.tensor.node.option("shape") else None) for each in operands
    ]
    nodes += [own for each in operands for own in each.nodes]
    return Fused(nodes, [*(each.tensor for each in operands), *masks], attention)
