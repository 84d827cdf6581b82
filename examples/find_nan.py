"""Find the operator that turns a loss into NaN, and go on from the weights as they were.

The model predicts a value and its variance. Nothing keeps the variance positive, so one day its logarithm fails.
"""

import mxnet as mx
import numpy as np

import mxtrain as mt
from mxtrain import layers as L


def network(positive: bool) -> mx.sym.Symbol:
    x, y = L.variable("x"), L.variable("y")
    mean, variance = L.fully_connected("mean", x, 1), L.fully_connected("variance", x, 1)
    if positive:
        variance = L.activation("softplus", variance, "softrelu") + 1e-3
    loss = mx.sym.log(variance, name="log_variance") + mx.sym.square(y - mean) / variance
    return mx.sym.make_loss(loss, name="likelihood")


def start(positive: bool, **options) -> mt.Session:
    return mt.Session(network(positive), {"x": (32, 4)}, labels={"y": (32, 1)}, optimizer=mt.Adam(0.02), **options)


random = np.random.default_rng(0)
x = random.normal(size=(6400, 4)).astype("float32")
y = x.sum(axis=1, keepdims=True) / 4 + random.normal(0, 0.1, (6400, 1)).astype("float32")
data = mt.Dataset.from_arrays(x, y).batch(32)

session = start(False, default_initializer=mx.init.Zero(), initializers={"variance_bias": mx.init.One()})
try:
    mt.fit(session, data, epochs=1, monitor=mt.Monitor(100, check_finite=True), progress=False)
except mt.NonFiniteError as error:
    print(error)

# The failed step changed nothing, so the mended model can start from the same weights.
mended = start(True, params=session.params)
mt.fit(mended, data, epochs=1, monitor=mt.Monitor(100, check_finite=True), progress=False)
print(f"\nWith a softplus on the variance, the loss is {mended.step(next(iter(data))).loss:.2f}.")
