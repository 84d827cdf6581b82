"""Random draws. ONNX has only uniform, normal and categorical ones, so the others are made from those."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from mxtrain.exporters.onnx.builder import Layer, Operand, Translation, Value

# A graph can't draw until a draw is accepted. With so many tries, all are rejected less than once in 1e9 samples.
_GAMMA_TRIES, _POISSON_TRIES = 8, 16
_SMALL_RATE, _SMALL_COUNTS = 10, 48  # Below this rate, Poisson's probabilities of so many counts are summed.


class _Term:
    """A tensor of float32 with Python's arithmetic, in which the formulas below read as they do in their papers."""

    def __init__(self, layer: Layer, value: Operand) -> None:
        self.layer = layer
        self.value = layer.value(value if isinstance(value, str) else np.array(value, np.float32))

    def op(self, kind: str, *others: _Term | Operand, **attributes: object) -> _Term:
        terms = [other if isinstance(other, _Term) else _Term(self.layer, other) for other in others]
        return _Term(self.layer, self.layer.op(kind, self.value, *(term.value for term in terms), **attributes))

    def __add__(self, other: _Term | Operand) -> _Term:
        return self.op("Add", other)

    def __sub__(self, other: _Term | Operand) -> _Term:
        return self.op("Sub", other)

    def __mul__(self, other: _Term | Operand) -> _Term:
        return self.op("Mul", other)

    def __truediv__(self, other: _Term | Operand) -> _Term:
        return self.op("Div", other)

    def __lt__(self, other: _Term | Operand) -> _Term:
        return self.op("Less", other)

    def log(self) -> _Term:
        return self.op("Log")

    def uniform(self) -> _Term:
        """Draws of this tensor's shape, above 0 and up to 1."""
        return self.op("RandomUniformLike").op("Neg") + 1

    def repeated(self, count: int) -> _Term:
        """With a last axis of this length."""
        return self.op("Unsqueeze", self.layer.value([-1])) * np.ones(count)

    def first(self, accepted: _Term) -> _Term:
        """Along the last axis, the first value that is accepted."""
        position = accepted.op("Cast", to=np.dtype(np.int32)).op("ArgMax", axis=-1)
        return self.op("GatherElements", position, axis=-1).op("Squeeze", self.layer.value([-1]))


def _gamma(alpha: _Term, beta: _Term) -> _Term:
    """Marsaglia and Tsang (2000). A shape below 1 is drawn as one more, and then scaled down."""
    d = (alpha < 1).op("Where", alpha + 1, alpha).repeated(_GAMMA_TRIES) - 1 / 3
    x = d.op("RandomNormalLike")
    v = (x / (d * 9).op("Sqrt") + 1).op("Pow", 3).op("Max", 1e-30)
    draw = (d * v).first(d.uniform().log() < x * x / 2 + d * (v.log() - v + 1))
    return (alpha < 1).op("Where", draw * alpha.uniform().op("Pow", alpha.op("Reciprocal")), draw) * beta


def _poisson(rate: _Term) -> _Term:
    """By inversion for small rates, and else by Hörmann's transformed rejection (1993)."""
    layer, counts = rate.layer, np.arange(_SMALL_COUNTS)
    small = rate.op("Clip", 1e-30, _SMALL_RATE).repeated(_SMALL_COUNTS)
    log_factorials = np.array([math.lgamma(count + 1) for count in counts])
    below = (small.log() * counts - small - log_factorials).op("Exp").op("CumSum", layer.value(np.array(-1)))
    total = below.op("ReduceMax", axes=[-1])
    inverted = (below < rate.uniform().repeated(1) * total).op("Cast", to=np.dtype(np.float32))
    inverted = inverted.op("ReduceSum", layer.value([-1]), keepdims=0)

    mean = rate.op("Max", _SMALL_RATE).repeated(_POISSON_TRIES)
    b = mean.op("Sqrt") * 2.53 + 0.931
    a, u = b * 0.02483 - 0.059, mean.uniform() - 0.5
    edge = (u.op("Abs").op("Neg") + 0.5).op("Max", 1e-7)
    k = ((a * 2 / edge + b) * u + mean + 0.43).op("Floor")
    hat = ((b - 3.4).op("Reciprocal") * 1.1328 + 1.1239) / (a / (edge * edge) + b)
    n = k.op("Max", 0) + 1  # Stirling's series for log(k!), arranged so that no large terms cancel
    log_probability = n - mean - (n - 1) * (n / mean).log() - (n * (2 * math.pi)).log() / 2 - (n * 12).op("Reciprocal")
    accepted = ((mean.uniform() * hat).log() < log_probability).op("And", k.op("Neg") < 0.5)
    return (rate < _SMALL_RATE).op("Where", inverted, k.first(accepted))


def _generalized_negative_binomial(mu: _Term, alpha: _Term) -> _Term:
    spread = alpha.op("Max", 1e-8)
    return _poisson(_gamma(spread.op("Reciprocal"), mu * spread))


# By distribution: how to draw from it, and the options that are its parameters
_DISTRIBUTIONS: Mapping[str, tuple[Callable[..., _Term], list[str]]] = {
    "uniform": (lambda low, high: low.op("RandomUniformLike") * (high - low) + low, ["low", "high"]),
    "normal": (lambda loc, scale: loc.op("RandomNormalLike") * scale + loc, ["loc", "scale"]),
    "exponential": (lambda lam: lam.uniform().log().op("Neg") / lam, ["lam"]),
    "gamma": (_gamma, ["alpha", "beta"]),
    "poisson": (_poisson, ["lam"]),
    "negative_binomial": (lambda k, p: _poisson(_gamma(k, p.op("Reciprocal") - 1)), ["k", "p"]),
    "generalized_negative_binomial": (_generalized_negative_binomial, ["mu", "alpha"]),
}


def _draw(distribution: str, layer: Layer) -> Value:
    """`_sample_*` has tensors as parameters, with several draws for each value. `_random_*` has numbers."""
    function, keys = _DISTRIBUTIONS[distribution]
    parameters: list[Operand]
    if layer.node.op.startswith("_sample"):
        dims = layer.dims() + [(1,)] * (len(layer.out_dims) - layer.rank)
        parameters = [layer.reshaped(layer.input_as(index, np.float32), dims) for index in range(len(layer.inputs))]
    else:
        parameters = [np.array(layer.option(key), np.float32) for key in keys]
    return layer.cast(function(*(_Term(layer, layer.expanded(value)) for value in parameters)).value, layer.out_dtype)


def _multinomial(layer: Layer) -> list[Value]:
    """The draws, and their log-probabilities."""
    logits = layer.op("Log", layer.op("Flatten", layer.x, axis=-1))
    draws = layer.op("Multinomial", logits, sample_size=int(np.prod(layer.option("shape"))))
    likelihoods = layer.op("GatherElements", logits, draws, axis=1)
    return [layer.reshaped(layer.cast(draws, layer.option("dtype"))), layer.reshaped(likelihoods)]


def _randint(layer: Layer) -> Value:
    draws = layer.op("RandomUniformLike", layer.expanded(np.zeros(())), high=layer.number("high") - layer.number("low"))
    return layer.cast(layer.op("Add", layer.cast(draws, np.int64), [layer.option("low")]), layer.out_dtype)


OPERATORS: Mapping[str, Translation] = {
    **{
        form.format(name): partial(_draw, name)
        for name in _DISTRIBUTIONS
        for form in ("_sample_{}", "_random_{}", "_random_{}_like")
    },
    "_sample_multinomial": _multinomial,
    "_random_randint": _randint,
}
