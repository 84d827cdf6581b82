"""Forward-mode differentiation: from a graph, the graph of its derivative along a direction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from mxtrain.backends.mxnet.corrections.layers import SELU_ALPHA, SELU_SCALE
from mxtrain.backends.mxnet.corrections.parts import changed, fixed, one_minus
from mxtrain.errors import InputError
from mxtrain.graph import traits
from mxtrain.graph.kinds import has_fixed_gamma
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule, is_half_of_softplus, without_negation

Tangents: TypeAlias = Sequence[Tensor | None]  # Of a node's inputs. None stands for zeros.
Derivative: TypeAlias = Callable[[Node, Tangents, Facts], Tensor | None]  # It returns None for options that it lacks.


def _times(x: Tensor, factor: Tensor | float) -> Tensor:
    return op("broadcast_mul", x, factor) if isinstance(factor, Tensor) else op("_mul_scalar", x, scalar=factor)


def _plus(x: Tensor, term: Tensor | float) -> Tensor:
    return op("broadcast_add", x, term) if isinstance(term, Tensor) else op("_plus_scalar", x, scalar=term)


def _minus(x: Tensor, term: Tensor) -> Tensor:
    return op("broadcast_sub", x, term)


def _power(x: Tensor, exponent: float) -> Tensor:
    return op("_power_scalar", x, scalar=exponent)


def _is(comparison: str, x: Tensor, value: float) -> Tensor:
    return op(f"_{comparison}_scalar", fixed(x), scalar=value)


def _by_side(x: Tensor, below: Tensor) -> Tensor:
    """1 above zero, and otherwise `below`."""
    above = _is("greater", x, 0)
    return _plus(above, _times(one_minus(above), below))


def _elu_slope(x: Tensor, alpha: float) -> Tensor:
    return _by_side(x, _times(op("exp", op("_minimum_scalar", x, scalar=0)), alpha))


def _gelu_slope(x: Tensor) -> Tensor:
    density = _times(op("exp", _times(op("square", x), -0.5)), 1 / math.sqrt(2 * math.pi))
    return _plus(_times(_plus(op("erf", _times(x, math.sqrt(0.5))), 1), 0.5), _times(x, density))


def _power_slope(x: Tensor, exponent: float) -> Tensor:
    return _times(_power(x, exponent - 1), exponent) if exponent else op("zeros_like", x)


# The derivative of each elementwise function, from its input, its output and its node.
_SLOPES: dict[str, Callable[[Tensor, Tensor, Node], Tensor]] = {
    "abs": lambda x, y, n: op("sign", x),
    "arccos": lambda x, y, n: _times(op("rsqrt", one_minus(op("square", x))), -1),
    "arccosh": lambda x, y, n: op("rsqrt", _plus(op("square", x), -1)),
    "arcsin": lambda x, y, n: op("rsqrt", one_minus(op("square", x))),
    "arcsinh": lambda x, y, n: op("rsqrt", _plus(op("square", x), 1)),
    "arctan": lambda x, y, n: op("reciprocal", _plus(op("square", x), 1)),
    "arctanh": lambda x, y, n: op("reciprocal", one_minus(op("square", x))),
    "cbrt": lambda x, y, n: _times(_power(y, -2), 1 / 3),
    "clip": lambda x, y, n: op("broadcast_equal", fixed(x), fixed(y)),
    "cos": lambda x, y, n: _times(op("sin", x), -1),
    "cosh": lambda x, y, n: op("sinh", x),
    "elu": lambda x, y, n: _elu_slope(x, n.option("slope")),
    "erf": lambda x, y, n: _times(op("exp", _times(op("square", x), -1)), 2 / math.sqrt(math.pi)),
    "exp": lambda x, y, n: y,
    "expm1": lambda x, y, n: op("exp", x),
    "gelu": lambda x, y, n: _gelu_slope(x),
    "leaky": lambda x, y, n: _by_side(x, _times(op("ones_like", x), n.option("slope"))),
    "log": lambda x, y, n: op("reciprocal", x),
    "log10": lambda x, y, n: _times(op("reciprocal", x), 1 / math.log(10)),
    "log1p": lambda x, y, n: op("reciprocal", _plus(x, 1)),
    "log2": lambda x, y, n: _times(op("reciprocal", x), 1 / math.log(2)),
    "maximum_scalar": lambda x, y, n: _is("greater_equal", x, n.option("scalar")),
    "minimum_scalar": lambda x, y, n: _is("lesser_equal", x, n.option("scalar")),
    "power_scalar": lambda x, y, n: _power_slope(x, n.option("scalar")),
    "rcbrt": lambda x, y, n: _times(_power(y, 4), -1 / 3),
    "rdiv_scalar": lambda x, y, n: _times(_power(x, -2), -n.option("scalar")),
    "reciprocal": lambda x, y, n: _times(op("square", y), -1),
    "relu": lambda x, y, n: _is("greater", x, 0),
    "rsqrt": lambda x, y, n: _times(_power(y, 3), -0.5),
    "selu": lambda x, y, n: _times(_elu_slope(x, SELU_ALPHA), SELU_SCALE),
    "sigmoid": lambda x, y, n: _times(y, one_minus(y)),
    "sin": lambda x, y, n: op("cos", x),
    "sinh": lambda x, y, n: op("cosh", x),
    "softrelu": lambda x, y, n: op("sigmoid", x),
    "softsign": lambda x, y, n: _power(_plus(op("abs", x), 1), -2),
    "sqrt": lambda x, y, n: _times(op("reciprocal", y), 0.5),
    "square": lambda x, y, n: _times(x, 2),
    "tan": lambda x, y, n: _plus(op("square", y), 1),
    "tanh": lambda x, y, n: one_minus(op("square", y)),
}
# The names of `mx.np`'s operators, and of the broadcasting ones, for what differs from the classic only in its name
_SYNONYMS = {
    **{"absolute": "abs", "subtract": "sub", "multiply": "mul", "true_divide": "div", "copyto": "copy"},
    **{"add_scalar": "plus_scalar", "subtract_scalar": "minus_scalar", "rsubtract_scalar": "rminus_scalar"},
    **{"multiply_scalar": "mul_scalar", "true_divide_scalar": "div_scalar", "rtrue_divide_scalar": "rdiv_scalar"},
}
_PREFIXES = ("_npi_", "_npx_", "_np_", "_contrib_", "elemwise_", "broadcast_", "_")
_SCALINGS = ("negative", "copy", "mul_scalar", "div_scalar", "radians", "degrees")
_SHIFTS = ("plus_scalar", "minus_scalar", "rminus_scalar")
_SUMS = ("add", "sub", "add_n")
# Linear in all of their inputs together
_LINEAR = (
    *(*_SCALINGS, *_SUMS, "Cast", "sum", "mean", "cumsum", "Reshape", "reshape", "Flatten", "expand_dims", "squeeze"),
    *("transpose", "SwapAxis", "moveaxis", "slice", "slice_axis", "SliceChannel", "split_v2", "Concat", "concatenate"),
    *("stack", "tile", "repeat", "reverse", "flip", "roll", "to", "axis", "depth_to_space", "space_to_depth"),
    *("AdaptiveAvgPooling2D",),
)
# Linear in these inputs. The others give indices, lengths or a shape.
_LINEAR_IN = {
    **dict.fromkeys(["take", "pick", "gather_nd", "reshape_like", "slice_like", "like", "BilinearResize2D"], (0,)),
    **dict.fromkeys(["SequenceLast", "SequenceReverse", "SequenceMask", "Pad"], (0,)),
    "Embedding": (1,),
    "where": (1, 2),
}
_PRODUCTS = ("mul", "dot", "batch_dot", "matmul", "FullyConnected", "Convolution", "Deconvolution")


def _kind(operator: str) -> str:
    name = next((operator.removeprefix(prefix) for prefix in _PREFIXES if operator.startswith(prefix)), operator)
    return _SYNONYMS.get(name, name)


def _function(node: Node) -> str:
    """The node's kind or, for an activation, its type."""
    return _kind(node.function)


def _filled(tangents: Tangents, node: Node) -> list[Tensor]:
    return [op("zeros_like", x) if tangent is None else tangent for tangent, x in zip(tangents, node.inputs)]


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(_plus, terms)


def _elementwise(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    return _times(_filled(tangents, node)[0], _SLOPES[_function(node)](node.inputs[0], Tensor(node), node))


def _linear(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    filled = _filled(tangents, node)
    slots = _LINEAR_IN.get(_kind(node.op), range(len(filled)))
    inputs = [filled[slot] if slot in slots else x for slot, x in enumerate(node.inputs)]
    constants = {key: 0 for key in ("value", "constant_value") if key in node.options}
    return changed(node, inputs, "", **constants)


def _shift(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    return changed(node, _filled(tangents, node), scalar=0)


def _product(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    """A product of two inputs, and perhaps a bias."""
    (x, y, *bias), filled = node.inputs, _filled(tangents, node)
    no_bias = [op("zeros_like", tensor) for tensor in bias]
    terms = [changed(node, [x, filled[1], *no_bias])] if tangents[1] else []
    if tangents[0] or any(tangents[2:]):
        terms.append(changed(node, [filled[0], y, *filled[2:]]))
    return _total(terms)


def _quotient(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    above, below = _filled(tangents, node)
    return op("broadcast_div", _minus(above, _times(Tensor(node), below)), node.inputs[1])


def _extreme(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    """`maximum` or `minimum`. In a tie, the first input counts."""
    first, second = _filled(tangents, node)
    chosen = op("broadcast_equal", fixed(node.inputs[0]), fixed(Tensor(node)))
    return _plus(_times(first, chosen), _times(second, one_minus(chosen)))


def _prelu(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    (x, slope), (dx, dslope) = node.inputs, _filled(tangents, node)
    shape = facts.shapes[slope] + (1,) * (len(facts.shapes[x]) - 2)
    slope, dslope = (op("Reshape", tensor, shape=shape) for tensor in (slope, dslope))
    return _plus(_times(dx, _by_side(x, slope)), _times(op("_minimum_scalar", x, scalar=0), dslope))


def _softmax(node: Node, tangents: Tangents, facts: Facts) -> Tensor | None:
    if node.option("use_length") or node.option("dtype"):
        return None
    dx = _times(_filled(tangents, node)[0], 1 / node.option("temperature"))
    shares = Tensor(node) if node.op == "softmax" else op("exp", Tensor(node))
    centred = _minus(dx, op("sum", _times(dx, shares), axis=node.option("axis"), keepdims=True))
    return _times(centred, shares) if node.op == "softmax" else centred


def _norm(node: Node, tangents: Tangents, facts: Facts) -> Tensor | None:
    if node.op != "norm" or node.option("out_dtype"):
        return None
    x, dx = node.inputs[0], _filled(tangents, node)[0]
    if node.option("ord") == 1:
        return changed(node, [_times(op("sign", x), dx)], "sum", ord=None)
    length = _plus(Tensor(node), _is("equal", Tensor(node), 0))
    return op("broadcast_div", changed(node, [_times(x, dx)], "sum", ord=None), length)


def _pooling(node: Node, tangents: Tangents, facts: Facts) -> Tensor | None:
    return _linear(node, tangents, facts) if node.option("pool_type") in ("avg", "sum") else None


def _upsampling(node: Node, tangents: Tangents, facts: Facts) -> Tensor:
    return (_linear if node.option("sample_type") == "nearest" else _product)(node, tangents, facts)


def _normalisation(node: Node, tangents: Tangents, facts: Facts) -> Tensor | None:
    if node.option("output_mean_var"):
        return None
    rank = len(facts.shapes[node.inputs[0]])
    axis = node.option("axis") % rank
    others = tuple(other for other in range(rank) if other != axis)
    axes = {"LayerNorm": (axis,), "InstanceNorm": others[1:], "BatchNorm": others}[node.op]
    along_axis = functools.partial(op, "Reshape", shape=tuple(-1 if index == axis else 1 for index in range(rank)))
    mean = functools.partial(op, "mean", axis=axes, keepdims=True) if axes else functools.partial(op, "_copy")
    (x, gamma, _, *running), (dx, dgamma, dbeta, *_) = node.inputs, _filled(tangents, node)

    centred = _minus(x, along_axis(running[0]) if node.option("use_global_stats") else mean(x))
    variance = along_axis(running[1]) if node.option("use_global_stats") else mean(op("square", centred))
    scale = op("rsqrt", _plus(variance, node.option("eps")))
    normalised = _times(centred, scale)
    if not node.option("use_global_stats"):
        dx = _minus(_minus(dx, mean(dx)), _times(normalised, mean(_times(normalised, dx))))
    result = _times(dx, scale)
    if not has_fixed_gamma(node):
        result = _plus(_times(result, along_axis(gamma)), _times(normalised, along_axis(dgamma)))
    return _plus(result, along_axis(dbeta))


_DERIVATIVES: dict[str, Derivative] = {
    **dict.fromkeys(_SLOPES, _elementwise),
    **dict.fromkeys([*_LINEAR, *_LINEAR_IN], _linear),
    **dict.fromkeys(_SHIFTS, _shift),
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(["maximum", "minimum"], _extreme),
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys(["BatchNorm", "LayerNorm", "InstanceNorm"], _normalisation),
    **{"div": _quotient, "prelu": _prelu, "norm": _norm, "Pooling": _pooling, "UpSampling": _upsampling},
}
_ELEMENTWISE = {*_SLOPES, *_SCALINGS, *_SHIFTS, *_SUMS, "mul", "div", "maximum", "minimum"}


@functools.cache
def has_derivative(operator: str) -> bool:
    """Whether `along` may be able to differentiate the operator."""
    return operator in traits.ACTIVATION or _kind(operator) in _DERIVATIVES


def refusal(operator: str, advice: str = "") -> InputError:
    return InputError(
        f"autograd.grad(create_graph=True) can't pass through {operator}: on MXNet's kernels it has no second "
        f"derivative. docs/operators.md lists the operators that have one.{advice}"
    )


def is_elementwise(facts: Facts) -> bool:
    """Whether each value of the graph's outputs depends on only the same position of its variables."""
    if not all(_function(node) in _ELEMENTWISE or node.op in traits.NO_GRADIENT for node in facts.operators):
        return False
    return len({facts.shapes.get(tensor) for tensor in facts.graph.tensors()}) == 1


def _half_ramp(x: Tensor) -> Tensor:
    """relu(x), with a slope of 1/2 at 0."""
    return _times(_plus(x, op("abs", x)), 0.5)


def _is_softplus_tail(node: Node, facts: Facts) -> bool:
    """softrelu(-|x|), the other half of a logistic loss. Its curvature at 0 is lost in the kink of |x|."""
    size = without_negation(node.inputs[0])
    return node.option("act_type") == "softrelu" and size != node.inputs[0] and _kind(size.node.op) == "abs"


def _smooth_tail(node: Node, facts: Facts) -> Tensor:
    [x] = without_negation(node.inputs[0]).node.inputs
    return _minus(changed(node, [x]), _half_ramp(x))


# To be applied ahead of `along`
SMOOTHING = (
    Rule(traits.RELU, is_half_of_softplus, lambda node, _: _half_ramp(node.inputs[0])),
    Rule({"Activation"}, _is_softplus_tail, _smooth_tail),
)


def _has_mixed_dtypes(node: Node, facts: Facts) -> bool:
    return len({facts.dtypes.get(x) for x in node.inputs}) > 1


def along(facts: Facts, directions: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The derivatives of a graph's outputs, as some of its variables move in the given directions."""
    found = dict(directions)
    for node in facts.operators:
        tangents = [found.get(tensor) for tensor in node.inputs]
        if not any(tangents) or node.op in traits.NO_GRADIENT:
            continue
        derivative = _DERIVATIVES.get(_function(node))
        if node.op.startswith("_npi_") and _function(node) in _ELEMENTWISE and _has_mixed_dtypes(node, facts):
            cast = functools.partial(op, "Cast", dtype=facts.dtypes[Tensor(node)].name)
            node.inputs, tangents = list(map(cast, node.inputs)), [x and cast(x) for x in tangents]
        result = derivative(node, tangents, facts) if derivative else None
        if result is None:
            variety = node.option("act_type") or node.option("pool_type")
            raise refusal(f"{node.op} ({variety})" if variety else node.op)
        found |= {Tensor(node, index): Tensor(result.node, index) for index in range(facts.last_outputs[node] + 1)}
    return [found.get(tensor) or op("zeros_like", tensor) for tensor in facts.graph.outputs]
