"""`mx.np` on a card against NumPy, with gradients by finite differences; and the samplers against their moments."""

import mxnet as mx
import numpy
import pytest
from mxnet import nd
from numpy.testing import assert_allclose

from mxtrain.backends.torch import calls
from mxtrain.backends.torch.context import imperative
from mxtrain.backends.torch.operators import numpy_arrays, numpy_math, samplers

UNARY = "sign ceil floor trunc fix negative reciprocal square sqrt cbrt exp expm1 log log10 log1p log2 degrees radians"
UNARY += " sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh absolute isnan isinf isfinite isposinf"
UNARY += " isneginf logical_not rint around nan_to_num copy transpose squeeze flip tril trace diagonal diff ones_like"
BINARY = "add subtract multiply true_divide power mod arctan2 copysign equal not_equal greater greater_equal less"
BINARY += " less_equal"
REDUCTIONS = "sum prod mean var std max min all any"
EXPRESSIONS = [
    *[f"np.{name}(x)" for name in UNARY.split() + REDUCTIONS.split()],
    *[f"np.{name}(x, {other})" for name in BINARY.split() for other in ("y[0]", "0.3")],
    *[f"np.{name}(x, axis={axis}, keepdims=True)" for name in REDUCTIONS.split() for axis in ("-1", "(0, 1)")],
    *[f"np.{name}([x, y])" for name in ("concatenate", "stack", "vstack", "hstack", "dstack", "column_stack")],
    *[f"np.bitwise_{name}(i, {other})" for name in ("and", "or", "xor") for other in ("i + 1", "2")],
    *["np.arccosh(x + 1)", "2 - x", "2 / x", "2 ** x", "2 % x", "np.hypot(x, y)", "np.bitwise_not(i)", "i * 0.5"],
    *["np.ldexp(x, 2)", "np.rint(np.round(x * 9) + 0.5)", "np.argmax(x, 1)", "np.argmin(x)", "np.std(x, 0, ddof=1)"],
    *[f"np.where(x > y, {left}, {right})" for left in ("x", "1.0") for right in ("y", "2.0")],
    *[f"np.linalg.norm(x{more})" for more in ("", ", axis=1", ", 3, 0", ", 'nuc', (0, 1)", ", 2, (0, 1)")],
    *["np.dot(x, y.T)", "np.dot(x[0], y[0])", "np.dot(x, np.stack([y.T, y.T]))", "np.matmul(x, y.T)"],
    *["np.tensordot(x, y, 2)", "np.tensordot(x, y, (1, 1))", "np.einsum('ij,kj->ik', x, y)", "np.diag(x[0], 1)"],
    *["x.reshape(2, -1)", "np.moveaxis(x, 0, 1)", "np.broadcast_to(x, (2, 3, 4))", "np.roll(x, 2)", "np.roll(x, 1, 1)"],
    *["np.zeros((2, 0))", "np.ones(())", "np.arange(1, 5, 1.5)", "np.eye(3, 4, 1)", "np.identity(2)", "x[x > 0.5]"],
    *[
        "np.stack(np.nonzero(i))",
        "x[1, 2]",
        "np.take(x, i[1], 1)",
        "np.array(np.shares_memory(x, x[1]), bool)",
        "x[:, ::-2]",
        "x[i % 3]",
        "np.concatenate([x, y], None)",
        "x.sum() + x.max()",
    ],
]
RANDOM = numpy.random.default_rng(0)
VALUES = {"x": RANDOM.uniform(0.1, 0.9, (3, 4)), "y": RANDOM.uniform(0.1, 0.9, (3, 4)), "i": numpy.arange(5)}


def on_card(expression):
    arrays = {name: mx.np.array(values, values.dtype, mx.gpu()) for name, values in VALUES.items()}
    arrays["x"].attach_grad()
    with mx.gpu(), mx.autograd.record():
        result = eval(expression, {"np": mx.np}, arrays)
        total = (result.astype("float64") ** 2).sum() + arrays["x"].sum()
    total.backward()
    return result, arrays["x"].grad.asnumpy() - 1


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_values_and_gradients(expression, caplog):
    def in_numpy(x):
        return numpy.asarray(eval(expression, {"np": numpy}, VALUES | {"x": x}))

    with mx.util.np_shape(True), mx.util.np_array(True):
        result, gradient = on_card(expression)
        expected, x = in_numpy(VALUES["x"]), VALUES["x"]
        assert (result.ctx, result.shape, numpy.dtype(result.dtype).kind) == (
            mx.gpu(),
            expected.shape,
            expected.dtype.kind,
        )
        assert_allclose(result.asnumpy(), expected, 1e-6)
    direction = numpy.random.default_rng(1).normal(size=x.shape) * 1e-7
    ahead, behind = ((in_numpy(x + side * direction).astype(float) ** 2).sum() for side in (1, -1))
    assert_allclose((gradient * direction).sum(), (ahead - behind) / 2, 1e-4, 1e-12)
    assert "on the host" not in caplog.text


def test_npx_and_assignment_by_a_mask(gpu):
    with mx.util.np_shape(True), mx.util.np_array(True):
        x = mx.np.array(VALUES["x"] - 0.5, ctx=gpu)
        assert_allclose(mx.npx.relu(x).asnumpy(), numpy.maximum(VALUES["x"] - 0.5, 0), 1e-6)
        assert_allclose(mx.npx.sigmoid(x).asnumpy(), 1 / (1 + numpy.exp(0.5 - VALUES["x"])), 1e-6)
        assert mx.npx.reshape(x, (-2, -6, 2, -1)).shape == (3, 2, 2) and mx.npx.reshape(x, (-5,)).shape == (12,)
        x[x < 0] = 7
        assert_allclose(x.asnumpy(), numpy.where(VALUES["x"] < 0.5, 7, VALUES["x"] - 0.5), 1e-6)


MOMENTS = {  # A distribution's parameters, its mean and its variance
    "uniform": ({"low": 1, "high": 4}, 2.5, 0.75),
    "normal": ({"loc": 1, "scale": 2}, 1, 4),
    "gamma": ({"alpha": 3, "beta": 2}, 6, 12),
    "exponential": ({"lam": 4}, 0.25, 1 / 16),
    "poisson": ({"lam": 3}, 3, 3),
    "negative_binomial": ({"k": 3, "p": 0.4}, 4.5, 11.25),
    "generalized_negative_binomial": ({"mu": 2, "alpha": 0.5}, 2, 4),
}


@pytest.mark.parametrize("name", MOMENTS)
def test_samplers_have_their_moments(gpu, name):
    (parameters, mean, variance), size = MOMENTS[name], 40_000
    mx.random.seed(0)
    samples = [
        getattr(nd, f"random_{name}")(shape=size, ctx=gpu, **parameters),
        getattr(nd.random, f"{name}_like")(nd.zeros(size, gpu), **parameters),
        getattr(nd, f"sample_{name}")(*[nd.full(2, value, gpu) for value in parameters.values()], shape=size // 2),
    ]
    if name in ("uniform", "normal"):
        with mx.util.np_shape(True):
            first, second = parameters.values()
            samples.append(getattr(mx.np.random, name)(first, second, size, ctx=gpu))
            samples.append(getattr(mx.np.random, name)(mx.np.full(size, first, "float32", ctx=gpu), second))
    for values in (array.asnumpy() for array in samples):
        assert values.size == size and values.dtype == numpy.float32
        assert (values.mean(), values.var()) == pytest.approx((mean, variance), 0.05)


def test_multinomial_draws_each_class_by_its_probability(gpu):
    mx.random.seed(0)
    probabilities = numpy.array([[0.1, 0, 0.9], [0.5, 0.5, 0]])
    classes, logs = (a.asnumpy() for a in nd.random.multinomial(nd.array(probabilities, gpu), 9000, get_prob=True))
    assert_allclose([numpy.bincount(row, minlength=3) / 9000 for row in classes], probabilities, atol=0.02)
    assert_allclose(numpy.exp(logs), numpy.take_along_axis(probabilities, classes, 1), 1e-5)


def test_the_expressions_reach_every_operator_of_numpy_mode(monkeypatch):
    reached, function_of = set(), calls.function_of
    monkeypatch.setattr(calls, "function_of", lambda node: reached.add(node.op) or function_of(node))
    imperative._operation.cache_clear()
    with mx.util.np_shape(True), mx.util.np_array(True):
        for expression in EXPRESSIONS:
            on_card(expression)
    elsewhere = {"_npx_relu", "_npx_sigmoid", "_npx_reshape", "_npi_boolean_mask_assign_scalar", "_npi_ldexp"}
    assert {*numpy_math.OPERATORS, *numpy_arrays.OPERATORS} - reached - set(samplers.OPERATORS) <= elsewhere
