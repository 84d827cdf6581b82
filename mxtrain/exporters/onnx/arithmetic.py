"""Elementwise operators, reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from mxtrain.exporters.onnx.builder import Layer, Operand, Translation, Value

Binary = Callable[[Layer, Operand, Operand], Value]


def unary(kind: str) -> Translation:
    return lambda layer: layer.op(kind, layer.x)


def _scaled(factor: float, kind: str = "Identity") -> Translation:
    return lambda layer: layer.op("Mul", layer.op(kind, layer.x), factor)


def _on_magnitude(layer: Layer, x: Value, function: Callable[[Value], Value]) -> Value:
    return layer.op("Mul", layer.op("Sign", x), function(layer.op("Abs", x)))


def root(layer: Layer, x: Value, degree: int) -> Value:
    """The real root, which for an odd degree exists for negative numbers too."""
    return _on_magnitude(layer, x, lambda size: layer.op("Pow", size, 1 / degree))


def _round(layer: Layer) -> Value:
    """Halves go away from zero, where ONNX's Round takes them to the even number."""
    return _on_magnitude(layer, layer.x, lambda size: layer.op("Floor", layer.op("Add", size, 0.5)))


def _truncate(layer: Layer) -> Value:
    return _on_magnitude(layer, layer.x, lambda size: layer.op("Floor", size))


def _log1p(layer: Layer) -> Value:
    """Near zero, where 1 + x loses the digits of x, the series takes over."""
    series = layer.op("Mul", layer.x, layer.op("Sub", 1, layer.op("Mul", layer.x, 0.5)))
    small = layer.op("Less", layer.op("Abs", layer.x), 1e-3)
    return layer.op("Where", small, series, layer.op("Log", layer.op("Add", layer.x, 1)))


def _expm1(layer: Layer) -> Value:
    series = layer.op("Mul", layer.x, layer.op("Add", 1, layer.op("Mul", layer.x, 0.5)))
    small = layer.op("Less", layer.op("Abs", layer.x), 1e-3)
    return layer.op("Where", small, series, layer.op("Sub", layer.op("Exp", layer.x), 1))


def _smooth_l1(layer: Layer) -> Value:
    sharpness, size = layer.number("scalar") ** 2, layer.op("Abs", layer.x)
    inner = layer.op("Mul", layer.op("Mul", size, size), sharpness / 2)
    return layer.op("Where", layer.op("Less", size, 1 / sharpness), inner, layer.op("Sub", size, 0.5 / sharpness))


def _quadratic(layer: Layer) -> Value:
    linear = layer.op("Add", layer.op("Mul", layer.x, layer.number("a")), layer.number("b"))
    return layer.op("Add", layer.op("Mul", linear, layer.x), layer.number("c"))


def _divide_by_sqrt_dim(layer: Layer) -> Value:
    return layer.op("Div", layer.x, layer.op("Sqrt", layer.cast(layer.length(-1), layer.dtype)))


def _add_n(layer: Layer) -> Value:
    total = layer.x
    for term in layer.inputs[1:]:
        total = layer.op("Add", total, term)
    return total


def _plain(kind: str) -> Binary:
    return lambda layer, a, b: layer.op(kind, a, b)


def _comparison(kind: str) -> Binary:
    return lambda layer, a, b: layer.cast(layer.op(kind, a, b), layer.out_dtype)


def _not_equal(layer: Layer, a: Operand, b: Operand) -> Value:
    return layer.cast(layer.op("Not", layer.op("Equal", a, b)), layer.out_dtype)


def _logical(kind: str) -> Binary:
    def combine(layer: Layer, a: Operand, b: Operand) -> Value:
        truths = [layer.cast(layer.value(operand), bool) for operand in (a, b)]
        return layer.cast(layer.op(kind, *truths), layer.out_dtype)

    return combine


def modulo(layer: Layer, a: Operand, b: Operand) -> Value:
    """The result has the divisor's sign, and is 0 where the divisor is."""
    zero = np.zeros((), layer.out_dtype)
    rest = layer.op("Mod", a, b, fmod=1)
    opposite = layer.op("Less", layer.op("Mul", layer.op("Sign", rest), layer.op("Sign", b)), zero)
    rest = layer.op("Where", opposite, layer.op("Add", rest, b), rest)
    return layer.op("Where", layer.op("Equal", b, zero), zero, rest)


def _hypot(layer: Layer, a: Operand, b: Operand) -> Value:
    return layer.op("Sqrt", layer.op("Add", layer.op("Mul", a, a), layer.op("Mul", b, b)))


def _of_tensors(function: Binary, layer: Layer) -> Value:
    dtype = layer.dtype if layer.out_dtype.kind == "b" else layer.out_dtype  # NumPy mode mixes dtypes.
    return function(layer, layer.input_as(0, dtype), layer.input_as(1, dtype))


def _with_scalar(function: Binary, reverse: bool, layer: Layer) -> Value:
    dtype = layer.dtype if layer.out_dtype.kind == "b" else layer.out_dtype
    tensor, scalar = layer.input_as(0, dtype), np.array(layer.number("scalar")).astype(dtype)
    return function(layer, scalar, tensor) if reverse else function(layer, tensor, scalar)


def _binary_forms(name: str, function: Binary) -> dict[str, Translation]:
    """Each way in which MXNet may spell a function of two arguments. Not every function has all of them."""
    scalar = {"add": "plus", "sub": "minus"}.get(name, name)
    return {
        **dict.fromkeys([f"elemwise_{name}", f"broadcast_{name}", f"_{name}"], partial(_of_tensors, function)),
        f"_{scalar}_scalar": partial(_with_scalar, function, False),
        f"_r{scalar}_scalar": partial(_with_scalar, function, True),
    }


def _reduced_axes(layer: Layer, key: str = "axis") -> list[int]:
    named = [axis % layer.rank for axis in layer.entries(key)]
    return [axis for axis in range(layer.rank) if not named or (axis in named) != bool(layer.option("exclude"))]


def reduce(layer: Layer, kind: str, x: Value, axes: list[int]) -> Value:
    """A reduction that keeps its axes."""
    if not axes:
        return x
    return layer.op(kind, x, axes) if kind == "ReduceSum" else layer.op(kind, x, axes=axes)


def _reduction(kind: str, for_nan: float | None = None) -> Translation:
    def translate(layer: Layer) -> Value:
        x = layer.input_as(0, layer.out_dtype)
        if for_nan is not None:
            x = layer.op("Where", layer.op("IsNaN", x), for_nan, x)
        return layer.reshaped(reduce(layer, kind, x, _reduced_axes(layer)))

    return translate


def _norm(layer: Layer) -> Value:
    kind = "ReduceL1" if layer.option("ord") == 1 else "ReduceL2"
    return layer.reshaped(reduce(layer, kind, layer.input_as(0, layer.out_dtype), _reduced_axes(layer)))


def moments(layer: Layer, x: Value, axes: list[int]) -> tuple[Value, Value, Value]:
    """The mean, what is left of x without it, and the variance."""
    mean = layer.op("ReduceMean", x, axes=axes)
    centred = layer.op("Sub", x, mean)
    return mean, centred, layer.op("ReduceMean", layer.op("Mul", centred, centred), axes=axes)


def _moments(layer: Layer) -> list[Value]:
    mean, _, variance = moments(layer, layer.x, _reduced_axes(layer, "axes"))
    return [layer.reshaped(mean), layer.reshaped(variance)]


def along_axis(layer: Layer) -> tuple[Value, int]:
    """The input and the axis to work along. With axis=None, that is the flattened input."""
    if layer.option("axis") is None:
        return layer.op("Reshape", layer.x, [-1]), 0
    return layer.x, layer.axis()


def _arg_extreme(kind: str, layer: Layer) -> Value:
    x, axis = (layer.x, -1) if layer.node.op == "argmax_channel" else along_axis(layer)
    return layer.reshaped(layer.cast(layer.op(kind, x, axis=axis), layer.out_dtype))


def _cumsum(layer: Layer) -> Value:
    x, axis = along_axis(layer)
    return layer.op("CumSum", layer.cast(x, layer.out_dtype), np.array(axis))


def _sorted(layer: Layer) -> Value | list[Value]:
    """`sort`, `argsort` and `topk`."""
    x, axis = along_axis(layer)
    topk = layer.node.op == "topk"
    length = layer.op("Gather", layer.op("Shape", x), [axis])
    count: Operand = [layer.option("k")] if topk and layer.option("k") > 0 else length
    values, indices = layer.ops("TopK", 2, x, count, axis=axis, largest=int(not layer.option("is_ascend")))
    wanted = layer.option("ret_typ")
    if wanted == "mask":
        zeros, ones = (layer.op("Expand", fill, layer.op("Shape", like)) for fill, like in ((0, x), (1, indices)))
        return layer.reshaped(layer.op("ScatterElements", zeros, indices, ones, axis=axis))
    values, indices = layer.reshaped(values), layer.reshaped(layer.cast(indices, layer.option("dtype") or layer.dtype))
    return {"value": [values], "indices": [indices], "both": [values, indices]}[wanted]


def _dot(layer: Layer) -> Value:
    """Contracts the last axis of one tensor with the first of the other or, transposed, the opposite end."""
    flip_a, flip_b = layer.option("transpose_a"), layer.option("transpose_b")
    a = layer.op("Flatten", layer.x, axis=1 if flip_a else -1)
    b = layer.op("Flatten", layer.inputs[1], axis=-1 if flip_b else 1)
    return layer.reshaped(layer.op("Gemm", a, b, transA=int(flip_a), transB=int(flip_b)))


def _batch_dot(layer: Layer) -> Value:
    """`batch_dot`, `linalg.gemm2` and `linalg.gemm`. The last two may have the rows on another axis."""
    rows, rank = layer.axis(), layer.rank
    a, b, *addend = (layer.move_axis(tensor, rows, -2, rank) for tensor in layer.inputs)
    a = layer.move_axis(a, -1, -2, rank) if layer.option("transpose_a") else a
    b = layer.move_axis(b, -1, -2, rank) if layer.option("transpose_b") else b
    product = layer.op("MatMul", a, b)
    if layer.number("alpha") != 1:
        product = layer.op("Mul", product, layer.number("alpha"))
    if addend:
        product = layer.op("Add", product, layer.op("Mul", addend[0], layer.number("beta")))
    return layer.move_axis(product, -2, rows, rank)


_BINARY: Mapping[str, Binary] = {
    "add": _plain("Add"),
    "sub": _plain("Sub"),
    "mul": _plain("Mul"),
    "div": _plain("Div"),
    "power": _plain("Pow"),
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "mod": modulo,
    "hypot": _hypot,
    "equal": _comparison("Equal"),
    "not_equal": _not_equal,
    "greater": _comparison("Greater"),
    "greater_equal": _comparison("GreaterOrEqual"),
    "lesser": _comparison("Less"),
    "lesser_equal": _comparison("LessOrEqual"),
    "logical_and": _logical("And"),
    "logical_or": _logical("Or"),
    "logical_xor": _logical("Xor"),
}
_SAME_NAME = ("abs", "ceil", "floor", "sign", "exp", "log", "sqrt", "reciprocal", "erf", "relu", "sigmoid", "softsign")
_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

OPERATORS: Mapping[str, Translation] = {
    **{name: unary(name.capitalize()) for name in _SAME_NAME + _TRIGONOMETRIC},
    **{f"arc{name}": unary(f"A{name}") for name in _TRIGONOMETRIC},
    **{form: entry for name, function in _BINARY.items() for form, entry in _binary_forms(name, function).items()},
    "negative": unary("Neg"),
    "square": lambda layer: layer.op("Mul", layer.x, layer.x),
    "rsqrt": lambda layer: layer.op("Reciprocal", layer.op("Sqrt", layer.x)),
    "cbrt": lambda layer: root(layer, layer.x, 3),
    "rcbrt": lambda layer: layer.op("Reciprocal", root(layer, layer.x, 3)),
    "log2": _scaled(1 / math.log(2), "Log"),
    "log10": _scaled(1 / math.log(10), "Log"),
    "log1p": _log1p,
    "expm1": _expm1,
    "degrees": _scaled(180 / math.pi),
    "radians": _scaled(math.pi / 180),
    "round": _round,
    "_contrib_round_ste": _round,
    "_contrib_sign_ste": unary("Sign"),
    "rint": lambda layer: layer.op("Ceil", layer.op("Sub", layer.x, 0.5)),  # MXNet's takes halves down.
    "fix": _truncate,
    "trunc": _truncate,
    "logical_not": lambda layer: layer.cast(layer.op("Not", layer.cast(layer.x, bool)), layer.out_dtype),
    "clip": lambda layer: layer.op("Clip", layer.x, layer.number("a_min"), layer.number("a_max")),
    "smooth_l1": _smooth_l1,
    "_contrib_quadratic": _quadratic,
    "_contrib_div_sqrt_dim": _divide_by_sqrt_dim,
    "add_n": _add_n,
    "_grad_add": _add_n,
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "prod": _reduction("ReduceProd"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "nansum": _reduction("ReduceSum", for_nan=0),
    "nanprod": _reduction("ReduceProd", for_nan=1),
    "norm": _norm,
    "moments": _moments,
    "argmax": partial(_arg_extreme, "ArgMax"),
    "argmax_channel": partial(_arg_extreme, "ArgMax"),
    "argmin": partial(_arg_extreme, "ArgMin"),
    "_np_cumsum": _cumsum,
    **dict.fromkeys(["sort", "argsort", "topk"], _sorted),
    "dot": _dot,
    **dict.fromkeys(["batch_dot", "_linalg_gemm2", "_linalg_gemm"], _batch_dot),
}
