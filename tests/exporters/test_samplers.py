"""Nets that draw random numbers: their distributions in ONNX, and their check."""

import mxnet as mx
import numpy as np
import onnxruntime
import pytest

import mxtrain as mt
from mxtrain.exporters.onnx.model import OPERATORS

x = mx.sym.var("x")
COUNT = 40_000
# By distribution, its parameters with its mean and variance
MOMENTS = [
    ("uniform", {"low": 1, "high": 4}, 2.5, 0.75),
    ("normal", {"loc": 2, "scale": 3}, 2, 9),
    ("exponential", {"lam": 4}, 1 / 4, 1 / 16),
    ("gamma", {"alpha": 0.4, "beta": 2}, 0.8, 1.6),
    ("gamma", {"alpha": 5, "beta": 0.5}, 2.5, 1.25),
    *[("poisson", {"lam": rate}, rate, rate) for rate in (0, 0.5, 9.5, 10, 3000)],
    ("negative_binomial", {"k": 6, "p": 0.4}, 9, 22.5),
    ("generalized_negative_binomial", {"mu": 4, "alpha": 0.5}, 4, 12),
    ("generalized_negative_binomial", {"mu": 4, "alpha": 0}, 4, 4),
]


def run(net, folder, values):
    path = mt.export_onnx(mt.Session(net, {"x": (2, *values.shape[1:])}), folder / "net.onnx")
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(path).run(None, {"x": np.float32(values)})


@pytest.mark.parametrize(("name", "parameters", "mean", "variance"), MOMENTS)
def test_the_draws_have_the_distributions_moments(tmp_path, name, parameters, mean, variance):
    tensors = [x * 0 + value for value in parameters.values()]
    forms = [
        getattr(mx.sym, f"sample_{name}")(*tensors, shape=(4, COUNT // 20)),
        getattr(mx.sym, f"random_{name}")(**parameters, shape=(5, 4, COUNT // 20)),
    ]
    for draws in run(mx.sym.Group(forms), tmp_path, np.zeros(5)):
        assert draws.shape == (5, 4, COUNT // 20)
        assert draws.mean() == pytest.approx(mean, abs=5 * (variance / COUNT) ** 0.5)
        assert draws.var() == pytest.approx(variance, rel=0.1)


def test_each_entry_has_its_own_parameters_and_its_own_draws(tmp_path):
    twice = [mx.sym.sample_gamma(x, 1 / x, shape=2000), mx.sym.sample_gamma(x, 1 / x, shape=2000)]
    first, second = run(mx.sym.Group(twice), tmp_path, np.array([[1, 100], [25, 4]]))
    np.testing.assert_allclose(first.std(2), [[1, 0.1], [0.2, 0.5]], rtol=0.15)
    assert abs(np.corrcoef(first[0, 0], second[0, 0])[0, 1]) < 0.1


def test_whole_numbers_and_categories(tmp_path):
    categories = mx.sym.random.multinomial(mx.sym.softmax(x), shape=500, get_prob=True)
    net = mx.sym.Group([mx.sym.random.randint(-2, 2, shape=500), *categories])
    numbers, draws, likelihoods = run(net, tmp_path, np.log([[0.2, 0.8]]))
    assert set(numbers) == {-2, -1, 0, 1} and draws.mean() == pytest.approx(0.8, abs=0.1)
    np.testing.assert_allclose(np.exp(likelihoods), np.where(draws, 0.8, 0.2), rtol=1e-5)


@pytest.mark.parametrize("wrong", ["square", "tanh"], ids=["before a draw", "after a draw"])
def test_the_check_holds_the_draws_equal(tmp_path, monkeypatch, wrong):
    precision = mx.sym.sample_gamma(mx.sym.square(x) + 1, mx.sym.ones_like(x))
    session = mt.Session(mx.sym.tanh(mx.sym.sample_normal(x, mx.sym.rsqrt(precision))), {"x": (2, 3)})
    mt.export_onnx(session, tmp_path / "net.onnx")
    monkeypatch.setitem(OPERATORS, wrong, lambda layer: layer.op("Abs", layer.x))
    with pytest.raises(mt.InputError, match="disagree"):
        mt.export_onnx(session, tmp_path / "net.onnx")
