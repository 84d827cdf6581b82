"""The matrix products of attention. `batch_dot` calls BLAS for one small matrix after another, on one thread."""

from __future__ import annotations

import math
from typing import NamedTuple

from mxtrain.backends.mxnet.rewrites import work
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule


class _Sizes(NamedTuple):
    """Of `count` products of (rows, terms) by (terms, columns)."""

    count: int  # type: ignore[assignment]
    rows: int
    terms: int
    columns: int

    @classmethod
    def of(cls, product: Node, facts: Facts) -> _Sizes:
        *outer, rows, columns = facts.shapes[Tensor(product)]
        terms = facts.shapes[product.inputs[0]][-2 if product.option("transpose_a") else -1]
        return cls(math.prod(outer), rows, terms, columns)


def _has_many_small_matrices(product: Node, facts: Facts) -> bool:
    if product not in facts.differentiated or not work.is_large(Tensor(product), facts):
        return False
    return work.gains_from_groups(*_Sizes.of(product, facts))


def _as_convolution(product: Node, facts: Facts) -> Tensor:
    """A convolution with a group for each product, which oneDNN shares out among the threads.

    The terms lie along the kernel. As channels they would get a blocked layout, and the copies would cost the gain.
    """
    count, rows, terms, columns = _Sizes.of(product, facts)
    left, right = product.inputs
    if product.option("transpose_a"):
        left = op("transpose", op("Reshape", left, shape=(count, terms, rows)), axes=(0, 2, 1))
    filters = op("Reshape", left, shape=(count * rows, 1, terms, 1))
    # Even with its axes in order, `transpose` is the quickest of the copies that keep oneDNN's layouts from a Reshape.
    images = op("Reshape", right, shape=(1, count, *facts.shapes[right][-2:]))
    images = op("transpose", images, axes=(0, 1, 3, 2) if product.option("transpose_b") else (0, 1, 2, 3))
    convolved = op(
        "Convolution", images, filters, kernel=(terms, 1), num_filter=count * rows, num_group=count, no_bias=True
    )
    return op("Reshape", convolved, shape=facts.shapes[Tensor(product)])


AS_CONVOLUTION = Rule({"batch_dot"}, _has_many_small_matrices, _as_convolution)
