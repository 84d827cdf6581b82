"""Cases for `mx.np`. Each is one expression, and NumPy's own result for it is the right one."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Iterator, Mapping
from itertools import product

import attrs
import mxnet as mx
import numpy as np

from audit.case import Case, Input, Values, between
from audit.tensor_formulas import sigmoid
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.runtime.modes import NumpyMode

CUBE, MATRIX = (2, 3, 4), (3, 4)
POSITIVE = between(0.3, 2, *MATRIX)
TIED = [[2, 2, 2], [1, 3, 3], [1, 1, 3]]
WITH_ZEROS = [[3, 0, 2], [0, 0, 5], [1, 2, 3]]
# The operators of `mx.npx` that are no aliases of classic ones
NPX = types.SimpleNamespace(relu=lambda x: np.maximum(x, 0), sigmoid=sigmoid, reshape=np.reshape)


@attrs.define(slots=False, eq=False)
class NumpyCase(Case):
    """`expression` reads `np`, `npx` and the inputs. Inputs of integers or booleans have no gradient."""

    expression: str = ""

    def call(self, module: object, arrays: Mapping[str, object]) -> list:
        npx = {np: NPX, mx.np: mx.npx, mx.sym.np: mx.sym.npx}[module]
        result = eval(self.expression, {"np": module, "npx": npx, "inf": np.inf, **arrays})
        return list(result) if isinstance(result, list | tuple) else [result]

    def formula_at(self, values: Values) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return [np.array(output, float) for output in self.call(np, values)]

    @functools.cached_property
    def symbol(self) -> mx.sym.Symbol | None:
        """None if Symbols lack the function, or its result's shape depends on values."""
        with NumpyMode(True, True).entered(), Corrector().installed():
            try:
                outputs = self.call(mx.sym.np, {name: mx.sym.var(name).as_np_ndarray() for name in self.inputs})
                symbol = mx.sym.Group(outputs, mx.sym.np._Symbol)
                shapes = symbol.infer_shape_partial(**{name: value.shape for name, value in self.values.items()})[1]
            except (AttributeError, NotImplementedError, TypeError, IndexError, ValueError, mx.MXNetError):
                return None
        return None if any(shape is None or -1 in shape for shape in shapes) else symbol

    @functools.cached_property
    def values(self) -> Values:
        random, values = np.random.default_rng(zlib.crc32(self.name.encode())), {}
        for name, given in self.inputs.items():
            value = random.normal(size=given) if isinstance(given, tuple) else given
            is_exact = isinstance(value, np.ndarray) and value.dtype != float
            values[name] = value if is_exact else np.array(value, self.dtypes[0]).astype(float)
        return values

    @property
    def states(self) -> list[str]:
        return []

    @property
    def constants(self) -> list[str]:
        return [name for name, value in self.values.items() if value.dtype != float]


def case(expression: str, *inputs: Input, note: str = "", **options: object) -> NumpyCase:
    """The inputs are x, y and z."""
    shapes = ["x".join(map(str, given if isinstance(given, tuple) else np.shape(given))) or "()" for given in inputs]
    name = " ".join([expression, *shapes, note]).strip()
    return NumpyCase(name, None, dict(zip("xyz", inputs)), expression=expression, **options)


def _each(expressions: str, *inputs: Input, **options: object) -> Iterator[NumpyCase]:
    """A case for each expression between semicolons."""
    return (case(expression.strip(), *inputs, **options) for expression in expressions.split(";"))


def elementwise() -> Iterator[NumpyCase]:
    anywhere = "abs negative square exp expm1 sin cos tan sinh cosh tanh arctan arcsinh degrees radians cbrt copy"
    for name, shape in product(anywhere.split(), [MATRIX, ()]):
        yield case(f"np.{name}(x)", shape)
    yield from (case(f"np.{name}(x)", POSITIVE) for name in ["sqrt", "log", "log2", "log10", "log1p", "reciprocal"])
    yield from _each("np.arcsin(x); np.arccos(x); np.arctanh(x); np.arccosh(x + 2)", between(-0.8, 0.8, *MATRIX))
    yield from _each("np.clip(x, -0.5, 0.7); np.clip(x, None, 0.7); npx.relu(x); npx.sigmoid(x)", MATRIX)
    yield case("npx.sigmoid(x)", [-200, -30, 30, 200])
    for name in ("sign", "ceil", "floor", "trunc", "fix", "around"):
        yield case(f"np.{name}(x)", [-2.5, -1.5, -0.5, -0.2, 0, 0.5, 0.7, 1.5, 2.5], differentiable=False)
    yield case("np.rint(x)", [-1.7, -0.2, 0.7], differentiable=False)  # MXNet documents that it rounds halves down.
    yield case("np.around(x, 1)", [-1.27, 0.44, 13.06], differentiable=False)
    yield case("np.nan_to_num(x, nan=2.0, posinf=3.0, neginf=-4.0)", [np.nan, np.inf, -np.inf, 1], differentiable=False)
    yield case("np.nan_to_num(x)", MATRIX)


def binary() -> Iterator[NumpyCase]:
    names = ["add", "subtract", "multiply", "true_divide", "mod", "power"]
    names += ["maximum", "minimum", "arctan2", "hypot", "copysign"]
    for name in names:
        first = POSITIVE if name == "power" else MATRIX
        for shape in [MATRIX, (4,), (2, 3, 1), ()]:
            yield case(f"np.{name}(x, y)", first, between(0.6, 1.9, *shape) * np.ones(shape))
        yield case(f"np.{name}(x, x * 2)", POSITIVE)
        if name != "copysign":  # With a scalar, its backward pass fails with an error that names it.
            yield from _each(f"np.{name}(x, 0.75); np.{name}(0.75, x)", POSITIVE)
    yield from _each("np.mod(x, -0.75); np.arctan2(x, -0.75); np.arctan2(-0.75, x)", MATRIX)
    yield from _each(
        "np.mod(x, y); np.arctan2(x, y); np.copysign(x, y); np.hypot(x, y)", MATRIX, -POSITIVE, note="negative"
    )
    yield from _each("np.maximum(x, x * 1); np.minimum(x, x * 1)", MATRIX)
    yield from (case(f"x ** {power}", [-2, 0, 0.5, 3]) for power in (0, 1, 2, 3))
    yield case("x ** (y + 2)", [0, 0, 2], [0, 1, 0], note="at zero")
    yield case("np.hypot(x, y)", [0, 3], [0, 4], note="of zeros")
    yield from _each("x * y; x + y; y - x; x / (y + 1)", MATRIX, np.array([0, 1, 1, 0], "int32"), note="with integers")
    yield case("x * (x > 0)", MATRIX)
    condition = np.array([[True, False, True, True]] * 3)
    for shapes in [(MATRIX, MATRIX), ((4,), (2, 3, 1)), ((), MATRIX)]:
        yield case("np.where(z, x, y)", *shapes, condition)
    yield from _each("np.where(y, x, 2.0); np.where(y, 2.0, x)", (2, 3, 4), condition)
    yield case("np.polyval(x, y)", (3,), (2, 2))


def reductions() -> Iterator[NumpyCase]:
    axes = ["", ", axis=1", ", axis=(0, 2), keepdims=True", ", axis=-1", ", axis=()"]
    for name, axis in product(["sum", "mean", "max", "min", "amax", "amin", "prod", "std", "var"], axes):
        if (name, axis) != ("std", axes[-1]):
            yield case(f"np.{name}(x{axis})", (2, 3, 2))
    yield from _each("np.sum(x); np.mean(x); np.max(x); np.prod(x)", ())
    yield from _each("np.std(x, axis=0, ddof=1); np.var(x, ddof=1); np.average(x); np.average(x, axis=1)", MATRIX)
    yield from _each("np.std(x, axis=1); np.var(x, axis=1)", between(99, 101, 2, 16), note="far from zero")
    yield case("np.std(x, axis=1)", [[2, 2, 2], [1, 2, 4]], note="of a constant")
    yield from _each("np.average(x, weights=y); np.average(x, axis=1, weights=y)", MATRIX, POSITIVE)
    yield case("np.average(x, axis=1, weights=y)", MATRIX, POSITIVE[0])
    for name, axis in product(["max", "min", "amax", "amin"], axes[:2]):
        yield case(f"np.{name}(x{axis})", TIED, note="ties", ties=True)
    yield from _each("np.prod(x, axis=1); np.prod(x[0])", WITH_ZEROS, note="with zeros")
    yield from _each("np.cumsum(x); np.cumsum(x, axis=1); np.cumsum(x, axis=-1); np.cumsum(x, axis=0)", CUBE)
    yield from _each("np.diff(x); np.diff(x, 2, axis=1); np.ediff1d(x); np.trace(x); np.trace(x, 1, 1, 2)", CUBE)
    for order, axis in product([None, 1, 2, 3, "inf", "-inf"], [", axis=1", ", axis=0, keepdims=True"]):
        yield case(f"np.linalg.norm(x, {order}{axis})", MATRIX)
    yield from (case(f"np.linalg.norm(x, {order})", MATRIX) for order in ("None", "'fro'", "'nuc'", 1, 2, -1, "inf"))
    for order, axis in product(["None", "'nuc'", 1, 2, -2, "inf"], ["(2, 1)", "(0, 2), keepdims=True"]):
        yield case(f"np.linalg.norm(x, {order}, axis={axis})", CUBE)
    yield from _each(
        "np.linalg.norm(x, axis=1); np.linalg.norm(x, 3, 1); np.linalg.norm(x[0])",
        [[0, 0, 0], [1, 2, 2]],
        note="of zeros",
    )
    constant = "np.argmax(x, axis=1); np.argmin(x); np.argsort(x, axis=0); np.percentile(x, 30.0, axis=1)"
    yield from _each(f"{constant}; np.quantile(x, 0.5); np.unique(x)", CUBE, differentiable=False)
    yield from _each("np.argmax(x, axis=1); np.argmin(x, axis=0)", TIED, note="ties", differentiable=False)
    long, half = between(19, 21, 2, 4096), {"dtypes": ("float16",), "note": "in float16"}
    yield from _each(
        "np.mean(x, axis=1); np.mean(x); np.var(x, axis=1); np.std(x); np.linalg.norm(x, axis=1)", long, **half
    )
    yield from _each("np.sum(x, axis=1); np.cumsum(x, axis=1)", between(0.01, 0.02, 2, 4096), **half)


def products() -> Iterator[NumpyCase]:
    shapes = [((4,), (4,)), (MATRIX, (4,)), ((3,), MATRIX), (MATRIX, (4, 2)), (CUBE, (4, 2)), (MATRIX, (2, 4, 2))]
    for name, pair in product(["dot", "matmul"], shapes):
        yield case(f"np.{name}(x, y)", *pair)
    yield from (case("np.dot(x, y)", *pair) for pair in [((), MATRIX), (MATRIX, ()), ((), ())])
    yield from (case("np.matmul(x, y)", *pair) for pair in [(CUBE, (2, 4, 2)), ((2, 1, 2, 3), (3, 3, 2))])
    yield from _each("np.dot(x, x); np.matmul(x, x); np.einsum('ij,jk', x, x); np.tensordot(x, x, 1)", (3, 3))
    yield from _each("np.tensordot(x, y, 2); np.tensordot(x, y, 0); np.tensordot(x, y, ([2, 1], [1, 0]))", CUBE, MATRIX)
    yield from _each("np.inner(x, y); np.outer(x, y); np.vdot(x, y)", MATRIX, MATRIX)
    for optimize in (False, True):
        for pattern in ("bij,bkj->bik", "...j,...j->...", "bij,bij->", "bij,ckl->bl"):
            yield case(f"np.einsum('{pattern}', x, y, optimize={optimize})", CUBE, CUBE)
        yield case(f"np.einsum('i...i,ij', x, y, optimize={optimize})", (3, 2, 3), MATRIX)
        for pattern in ("ii->i", "ii", "ij->ji", "ij->"):
            yield case(f"np.einsum('{pattern}', x, optimize={optimize})", (3, 3))
        yield case(f"np.einsum('ij,jk,kl->il', x, y, z, optimize={optimize})", MATRIX, (4, 2), (2, 3))
        yield case(f"np.einsum('...j,...j->...', x, y, optimize={optimize})", CUBE, (1, 3, 4))


def linear_algebra() -> Iterator[NumpyCase]:
    square = between(-0.5, 0.5, 2, 3, 3) + 2 * np.eye(3)
    for x in (square, square[0]):
        yield from _each("np.linalg.inv(x); np.linalg.det(x); np.linalg.slogdet(x)[1]", x)
        yield case("np.linalg.cholesky(x + np.swapaxes(x, -1, -2))", x)
        yield case("np.linalg.solve(x, y)", x, (*x.shape[:-1], 2))
        yield from _each("np.linalg.pinv(x); np.linalg.eigvalsh(x + np.swapaxes(x, -1, -2))", x, differentiable=False)
    yield case("np.linalg.solve(x, y)", square[0], (3,))
    yield case("np.linalg.tensorsolve(x, y)", square[0], (3,))
    yield case("np.linalg.tensorinv(x, 1)", square[0])
    yield case("np.linalg.det(x)", [[1, 2], [2, 4]], note="singular")
    yield case("np.linalg.det(x)", [[[1, 2, 3], [2, 4, 6], [1, 0, 1]], np.ones((3, 3)), np.eye(3)], note="singular")
    yield case("np.linalg.svd(x)[1]", MATRIX)


def rearranging() -> Iterator[NumpyCase]:
    yield from _each(
        "np.reshape(x, (4, -1)); npx.reshape(x, (6, 4)); np.ravel(x); x.T; np.transpose(x, (1, 0, 2));"
        "np.transpose(x, (-1, 0, 1)); np.swapaxes(x, 0, -1); np.moveaxis(x, 0, -1); np.moveaxis(x, (0, 1), (2, 0));"
        "np.expand_dims(x, -1); np.squeeze(np.expand_dims(x, 1)); np.broadcast_to(x, (2, 2, 3, 4));"
        "np.flip(x); np.flip(x, 1); np.flip(x, -1); np.flip(x, (0, 2)); np.fliplr(x); np.flipud(x);"
        "np.roll(x, 5); np.roll(x, -1, 1); np.roll(x, (1, 2), (0, 2)); np.roll(x, 1, -1);"
        "np.rot90(x); np.rot90(x, 2, (1, 2)); np.rot90(x, -1, (2, 0)); np.rot90(x, 4);"
        "np.tile(x, 2); np.tile(x, (2, 1, 1, 2)); np.repeat(x, 2); np.repeat(x, 2, 1); np.repeat(x, 2, -1);"
        "np.tril(x); np.tril(x, -1); np.diagonal(x); np.diagonal(x, 1, 2, 1); np.diagonal(x, -1, 1, 2);"
        "np.split(x, 2); np.split(x, 2, -1); np.split(x, [1, 3], 2); np.split(x, 3, 1)[1]; np.array_split(x, 3, 2);"
        "np.hsplit(x, 3); np.hsplit(x, [1]); np.vsplit(x, 2); np.dsplit(x, 2); np.sort(x); np.sort(x, axis=0)",
        CUBE,
    )
    yield from _each("np.diag(x); np.diag(x, 1); np.diag(x, -1); np.diagflat(x); np.diagflat(x, 1)", MATRIX)
    yield from _each("np.diag(x); np.diag(x, -2); np.tril(x); np.hsplit(x, 2); np.broadcast_to(x, (3, 4))", (4,))
    joins = ["concatenate([x, y])", "concatenate([x, y, x], -1)", "concatenate([x, y], None)", "append(x, y)"]
    joins += ["stack([x, y])", "stack([x, y], -1)", *(f"{kind}stack([x, y])" for kind in ("h", "v", "d", "column_"))]
    for join, shape in product(joins, [(4,), MATRIX]):
        yield case(f"np.{join}", shape, shape)
    for mode in ("constant", "edge", "reflect", "symmetric"):
        yield case(f"np.pad(x, ((1, 2), (2, 0)), '{mode}')", MATRIX)
    yield from _each("np.pad(x, ((1, 2), (2, 0)), 'maximum')", MATRIX, differentiable=False)
    yield case("np.pad(x, ((1, 2), (2, 0)), 'constant', constant_values=1.5)", MATRIX)
    yield from _each("np.delete(x, 1, 1); np.resize(x, (2, 9))", MATRIX, differentiable=False)


def indexing() -> Iterator[NumpyCase]:
    yield from _each(
        "x[1]; x[-1, 2]; x[1, 2, 3]; x[:, 1]; x[..., ::-2]; x[:1]; x[None, :, 1:]; x[1:, ::2, -3:-1]", CUBE
    )
    for indices in ([0, 1, 1], [-1, 0, -2]):
        index, note = np.array(indices), f"at {indices}"
        yield from _each("x[y]; x[:, y]; x[y, y]; x[y, :, y]; np.take(x, y, 1, mode='wrap')", CUBE, index, note=note)
    yield from _each("np.take(x, y); np.take(x, y, 0); np.take(x, y, -1)", CUBE, np.array([0, 1, 1]))
    yield from _each("x[y]; x[:, y[0]]", MATRIX, POSITIVE > 1, note="by a mask")
    yield case("x[x > 0]", MATRIX)


def numpy_cases() -> list[NumpyCase]:
    tables = [elementwise, binary, reductions, products, linear_algebra, rearranging, indexing]
    return [case for table in tables for case in table()]
