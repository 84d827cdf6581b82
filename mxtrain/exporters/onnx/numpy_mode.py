"""NumPy mode's operators. Most compute what a classic one does, and layers keep their classic names in a graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mxtrain.exporters.onnx import arithmetic, tensors
from mxtrain.exporters.onnx.builder import Layer, Translation, Value

_CLASSIC = {**arithmetic.OPERATORS, **tensors.OPERATORS}
_SAME_NAME = (
    *("arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
    *("cbrt", "ceil", "degrees", "exp", "expm1", "fix", "floor", "log", "log10", "log1p", "log2", "logical_not"),
    *("negative", "radians", "reciprocal", "sign", "sqrt", "square", "trunc", "argmax", "argmin", "mean", "stack"),
)
_BINARY = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "true_divide": "div", "less": "lesser"},
    **{name: name for name in ("power", "mod", "equal", "not_equal", "greater", "greater_equal")},
    "less_equal": "lesser_equal",
}
_ALIASES = {
    **{f"_npi_{name}": name for name in _SAME_NAME},
    **{f"_np_{name}": name for name in ("sum", "prod", "max", "min", "squeeze", "transpose")},
    **{f"_npi_{name}": f"broadcast_{classic}" for name, classic in _BINARY.items()},
    **{
        f"_npi_{name}_scalar": f"_{classic}_scalar"
        for name, classic in (_BINARY | {"add": "plus", "subtract": "minus"}).items()
    },
    **{"_npi_rsubtract_scalar": "_rminus_scalar", "_npi_rtrue_divide_scalar": "_rdiv_scalar"},
    **{"_npi_rpower_scalar": "_rpower_scalar", "_npi_absolute": "abs", "_npx_relu": "relu", "_npx_sigmoid": "sigmoid"},
    **{"_np_reshape": "Reshape", "_npx_reshape": "Reshape", "_np_copy": "_copy", "_npi_broadcast_to": "broadcast_to"},
    **{"_npi_zeros": "_zeros", "_npi_ones": "_ones", "_npi_arange": "_arange"},
}


def _concatenate(layer: Layer) -> Value:
    if layer.node.option("axis") is None:
        return layer.op("Concat", *(layer.op("Reshape", tensor, [-1]) for tensor in layer.inputs), axis=0)
    return layer.op("Concat", *layer.inputs, axis=layer.option("axis"))


def _product(layer: Layer) -> Value:
    """`matmul`, and `dot` where it is the same."""
    if layer.node.op == "_np_dot" and (not layer.rank or len(layer.dims(1)) not in (1, 2)):
        layer.refuse("a scalar, or a second operand of over two axes")
    return layer.op("MatMul", *layer.inputs)


def _variance(layer: Layer) -> Value:
    """`var` and `std`."""
    if layer.option("ddof"):
        layer.refuse("ddof")
    variance = layer.reshaped(arithmetic.moments(layer, layer.x, layer.entries("axis") or [*range(layer.rank)])[2])
    return layer.op("Sqrt", variance) if layer.node.op == "_npi_std" else variance


OPERATORS: Mapping[str, Translation] = {
    **{name: _CLASSIC[classic] for name, classic in _ALIASES.items()},
    "_npi_concatenate": _concatenate,
    **dict.fromkeys(["_npi_matmul", "_np_dot"], _product),
    **dict.fromkeys(["_npi_var", "_npi_std"], _variance),
    "_npi_where": lambda layer: layer.op("Where", layer.input_as(0, np.bool_), *layer.inputs[1:]),
    "_npi_full_like": lambda layer: tensors.filled(layer, layer.number("fill_value")),
}
