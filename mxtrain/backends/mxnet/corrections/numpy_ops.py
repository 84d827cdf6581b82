"""Corrections of `mx.np`'s operators. Several become classic ones, which the later rules then correct."""

from __future__ import annotations

import functools
import math
import string

from mxtrain.backends.mxnet.corrections.parts import changed, equals, fixed, has_gradient, one_minus, part
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

_CLASSIC_REDUCTIONS = {"_np_max": "max", "_np_amax": "max", "_np_min": "min", "_np_amin": "min", "_np_prod": "prod"}
# Each operator with a scalar, the one that takes a tensor in its place, and that tensor's position.
_WITH_TENSOR = {
    "_npi_rarctan2_scalar": ("_npi_arctan2", 0),  # Its gradient is that of the other argument.
    "_npi_where_lscalar": ("_npi_where", 1),  # These two give the gradient to the side that was not chosen.
    "_npi_where_rscalar": ("_npi_where", 2),
}
_NUCLEAR = 2  # The `flag` of that norm


def _reshaped(x: Tensor, *shape: int) -> Tensor:
    return op("_np_reshape", x, newshape=shape)


def _axes(node: Node, facts: Facts) -> tuple[int, ...]:
    """Those that the option `axis` names, from the start. None names all."""
    rank = len(facts.shapes[node.inputs[0]])
    return tuple(range(rank)) if node.option("axis") is None else tuple(axis % rank for axis in node.entries("axis"))


def _as_result(kept: Tensor, node: Node, facts: Facts) -> Tensor:
    """A reduction's result, from one that has kept its axes."""
    result = kept if node.option("keepdims") else op("_np_squeeze", kept, axis=_axes(node, facts))
    return op("Cast", result, dtype=node.option("dtype")) if node.option("dtype") else result


def _is_trained_reduction(node: Node, facts: Facts) -> bool:
    return has_gradient(node, facts) and bool(_axes(node, facts))


def _classic_reduction(node: Node, facts: Facts) -> Tensor:
    """`max`, `min` and `prod` have the faults of the classic ones."""
    kept = op(_CLASSIC_REDUCTIONS[node.op], node.inputs[0], axis=_axes(node, facts), keepdims=True)
    return _as_result(kept, node, facts)


def _moment(node: Node, facts: Facts) -> Tensor:
    """`var` and `std` have a gradient of 0."""
    x, reduced = node.inputs[0], functools.partial(op, axis=_axes(node, facts), keepdims=True)
    centred = op("broadcast_sub", x, reduced("mean", x))
    count = math.prod(facts.shapes[x][axis] for axis in _axes(node, facts)) - node.option("ddof")
    if node.op == "_npi_std":
        return _as_result(op("_div_scalar", reduced("norm", centred), scalar=math.sqrt(count)), node, facts)
    return _as_result(op("_div_scalar", reduced("sum", op("square", centred)), scalar=count), node, facts)


def _is_faulty_norm(node: Node, facts: Facts) -> bool:
    """A matrix norm's gradient ignores the one from above, and that of zeros is NaN.

    The infinity norm of a vector fails, and so does the nuclear norm of a tall matrix.
    """
    if node.option("ord") == 0 or not _axes(node, facts):
        return False
    return has_gradient(node, facts) or math.isinf(node.option("ord")) or node.option("flag") == _NUCLEAR


def _norm(node: Node, facts: Facts) -> Tensor:
    x, axes, order = node.inputs[0], _axes(node, facts), node.option("ord")
    sizes, extreme = op("abs", x), "max" if order > 0 else "min"
    if node.option("flag") in (-2, 1) or (order == 2 and len(axes) == 1):  # Of the flattened array, or Frobenius's
        kept = op("norm", x, axis=axes, keepdims=True)
    elif len(axes) == 2 and abs(order) == 2:
        rows, columns = sorted(axes, key=facts.shapes[x].__getitem__)  # The SVD takes no tall matrix.
        others = [axis for axis in range(len(facts.shapes[x])) if axis not in axes]
        singular_values = Tensor(op("_npi_svd", op("transpose", x, axes=(*others, rows, columns))).node, 1)
        shape = [1 if axis in axes else size for axis, size in enumerate(facts.shapes[x])]
        reduction = "sum" if node.option("flag") == _NUCLEAR else extreme
        kept = _reshaped(op(reduction, singular_values, axis=-1, keepdims=True), *shape)
    elif len(axes) == 2:
        summed, compared = axes if abs(order) == 1 else axes[::-1]
        kept = op(extreme, op("sum", sizes, axis=summed, keepdims=True), axis=compared, keepdims=True)
    elif math.isinf(order):
        kept = op(extreme, sizes, axis=axes, keepdims=True)
    else:
        total = op("sum", op("_power_scalar", sizes, scalar=order), axis=axes, keepdims=True)
        is_zero = equals(total, 0)
        root = op("_power_scalar", op("elemwise_add", total, is_zero), scalar=1 / order)
        kept = op("elemwise_mul", root, one_minus(is_zero))
    return _as_result(kept, node, facts)


def _with_scalar_as_tensor(node: Node, facts: Facts) -> Tensor:
    kind, position = _WITH_TENSOR[node.op]
    inputs = list(node.inputs)
    inputs.insert(position, op("_plus_scalar", op("zeros_like", inputs[-1]), scalar=node.option("scalar")))
    return op(kind, *inputs)


def _has_frozen_coefficients(node: Node, facts: Facts) -> bool:
    """`polyval` writes its argument's gradient only if it writes that of the coefficients."""
    return has_gradient(node, facts) and node.inputs[0].node not in facts.differentiated


def _horner(node: Node, facts: Facts) -> Tensor:
    coefficients, x = node.inputs
    result = op("zeros_like", x)
    for index in range(facts.shapes[coefficients][0]):
        coefficient = op("_np_squeeze", part(coefficients, 0, index, index + 1))
        result = op("_npi_add", op("_npi_multiply", result, x), coefficient)
    return result


def _broadcasts_inner_axes(matmul: Node, facts: Facts) -> bool:
    """The gradient is summed as if only the leading axes of an input had been broadcast."""
    if not has_gradient(matmul, facts) or min(len(facts.shapes[x]) for x in matmul.inputs) < 3:
        return False
    batch = facts.shapes[Tensor(matmul)][:-2]
    return any(facts.shapes[x][:-2] != batch[2 - len(facts.shapes[x]) :] for x in matmul.inputs)


def _with_inputs_broadcast(matmul: Node, facts: Facts) -> Tensor:
    batch = facts.shapes[Tensor(matmul)][:-2]
    return changed(matmul, [op("_npi_broadcast_to", x, shape=batch + facts.shapes[x][-2:]) for x in matmul.inputs])


def _subscripts(einsum: Node, facts: Facts) -> tuple[list[str], str, dict[str, int]]:
    """A letter for each axis of each input and of the output, and the letters' sizes."""
    text = einsum.option("subscripts").replace(" ", "")
    given, arrow, result = text.partition("->")
    terms, shapes = given.split(","), [facts.shapes[x] for x in einsum.inputs]
    counts = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)]
    dots = "".join(letter for letter in string.ascii_letters if letter not in text)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, counts)]
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes):
        sizes |= {letter: max(size, sizes.get(letter, 0)) for letter, size in zip(term, shape)}
    return terms, result.replace("...", dots), sizes


def _has_diagonal_or_broadcast(einsum: Node, facts: Facts) -> bool:
    """Off a diagonal, the gradient is left unwritten. Along a broadcast axis, it is not summed."""
    if not has_gradient(einsum, facts):
        return False
    terms, _, sizes = _subscripts(einsum, facts)
    return any(
        len(set(term)) < len(term) or facts.shapes[x] != tuple(sizes[letter] for letter in term)
        for term, x in zip(terms, einsum.inputs)
    )


def _with_diagonals_and_broadcasts_apart(einsum: Node, facts: Facts) -> Tensor:
    (terms, result, sizes), inputs = _subscripts(einsum, facts), []
    for index, (term, x) in enumerate(zip(terms, einsum.inputs)):
        x = op("_npi_broadcast_to", x, shape=tuple(sizes[letter] for letter in term)) if term else x
        while repeated := next((letter for letter in term if term.count(letter) > 1), None):
            first = term.index(repeated)
            x = op("_np_diagonal", x, axis1=first, axis2=term.index(repeated, first + 1))
            term = term.replace(repeated, "", 2) + repeated  # The diagonal becomes the last axis.
        terms[index] = term
        inputs.append(x)
    return changed(einsum, inputs, subscripts=f"{','.join(terms)}->{result}")


def _solves_for_a_vector(node: Node, facts: Facts) -> bool:
    """The backward pass of `solve` takes only matrices."""
    return has_gradient(node, facts) and len(facts.shapes[node.inputs[1]]) < len(facts.shapes[node.inputs[0]])


def _for_one_column(node: Node, facts: Facts) -> Tensor:
    solution = changed(node, [node.inputs[0], op("expand_dims", node.inputs[1], axis=-1)])
    return op("_np_squeeze", solution, axis=(-1,))


def _rotation(node: Node, facts: Facts) -> Tensor:
    """The backward pass of `rot90` turns the gradient further, and not back."""
    x = node.inputs[0]
    first, second = (axis % len(facts.shapes[x]) for axis in node.option("axes"))
    for _ in range(node.option("k") % 4):
        x = op("SwapAxis", op("reverse", x, axis=second), dim1=first, dim2=second)
    return op("_copy", x)


def _counts_from_the_end(node: Node, facts: Facts) -> bool:
    return min(node.entries("axis"), default=0) < 0


def _with_axes_from_the_start(node: Node, facts: Facts) -> Tensor:
    axes = _axes(node, facts)
    return changed(node, axis=axes[0] if node.op == "_np_cumsum" else axes)


def _concatenation(node: Node, facts: Facts) -> Tensor:
    """In a graph, `hstack` and its kin lose the shape of a frozen input's gradient, and then misplace the others."""
    rank = len(facts.shapes[Tensor(node)])
    axis = 2 if node.op == "_npi_dstack" else min(1, rank - 1)
    shape = [*facts.shapes[Tensor(node)][:axis], -1, *facts.shapes[Tensor(node)][axis + 1 :]]
    return op("_npi_concatenate", *(_reshaped(x, *shape) for x in node.inputs), axis=axis, num_args=len(node.inputs))


def _pads_with_own_values(node: Node, facts: Facts) -> bool:
    """Only constant padding has a backward pass."""
    return has_gradient(node, facts) and node.option("mode") in ("edge", "reflect", "symmetric")


def _padded_by_index(node: Node, facts: Facts) -> Tensor:
    shape = facts.shapes[node.inputs[0]]
    positions = _reshaped(op("_arange", start=0, stop=math.prod(shape), dtype="float64"), *shape)
    return op("take", _reshaped(node.inputs[0], -1), fixed(changed(node, [positions])))


def _determinant(node: Node, facts: Facts) -> Tensor:
    """`det` gives a singular matrix a gradient of 0.

    With any r of rank 1, det(x) is the mean of det(x + r) and det(x - r), and those two are not singular if the true
    gradient is not 0. For other matrices, r is 0.
    """
    x = node.inputs[0]
    *batch, size, _ = facts.shapes[x]
    generic = op("sin", op("_arange", start=1, stop=size + 1, dtype=facts.dtypes[x].name))
    rank_one = op("broadcast_mul", _reshaped(generic, size, 1), _reshaped(op("exp", generic), 1, size))
    is_singular = _reshaped(equals(changed(node, [fixed(x)]), 0), *batch, 1, 1)
    scale = op("elemwise_mul", op("max", op("abs", fixed(x)), axis=(-2, -1), keepdims=True), is_singular)
    r = fixed(op("broadcast_mul", scale, rank_one))
    both = [changed(node, [op(kind, x, r)]) for kind in ("elemwise_add", "elemwise_sub")]
    return op("_mul_scalar", op("elemwise_add", *both), scalar=0.5)


RULES = (
    Rule(_CLASSIC_REDUCTIONS, _is_trained_reduction, _classic_reduction),
    Rule({"_npi_var", "_npi_std"}, _is_trained_reduction, _moment),
    Rule({"_npi_norm"}, _is_faulty_norm, _norm),
    Rule(_WITH_TENSOR, has_gradient, _with_scalar_as_tensor),
    Rule({"_npi_polyval"}, _has_frozen_coefficients, _horner),
    Rule({"_npi_matmul"}, _broadcasts_inner_axes, _with_inputs_broadcast),
    Rule({"_npi_einsum"}, _has_diagonal_or_broadcast, _with_diagonals_and_broadcasts_apart),
    Rule({"_npi_solve"}, _solves_for_a_vector, _for_one_column),
    Rule({"_linalg_det"}, has_gradient, _determinant),
    Rule({"_npi_rot90"}, has_gradient, _rotation),
    Rule({"_npi_flip", "_np_cumsum"}, _counts_from_the_end, _with_axes_from_the_start),
    Rule({"_npi_hstack", "_npi_dstack", "_npi_column_stack"}, has_gradient, _concatenation),
    Rule({"_npi_pad"}, _pads_with_own_values, _padded_by_index),
)
