"""MXNet's operators as PyTorch functions, under the names that a graph's JSON gives them.

A function takes a node's inputs by position. Its keyword-only parameters get the node's options of the same names,
so their defaults are MXNet's; `training` and `device` get those of the pass. The number of a `_scalar` operator comes
as a last operand. `mxtrain convert` copies these functions into one file, so their names are unique across modules,
and they use nothing but PyTorch, the standard library and plain functions.
"""

from __future__ import annotations

from collections.abc import Mapping

from mxtrain.backends.torch.operators import (
    creation,
    detection,
    elementwise,
    heads,
    indexing,
    layers,
    matrices,
    normalization,
    numpy_arrays,
    numpy_math,
    recurrent,
    reductions,
    samplers,
    sampling,
    shaping,
)
from mxtrain.backends.torch.registry import Operator

_FAMILIES = (
    creation,
    detection,
    elementwise,
    heads,
    indexing,
    layers,
    matrices,
    normalization,
    numpy_arrays,
    numpy_math,
    recurrent,
    reductions,
    samplers,
    sampling,
    shaping,
)

OPERATORS: Mapping[str, Operator] = {
    name: function for family in _FAMILIES for name, function in family.OPERATORS.items()
}
