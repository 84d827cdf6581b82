"""Small nets, and a step on a bare executor."""

import mxnet as mx
import numpy as np
import pytest


@pytest.fixture(params=["host", "device"])
def reduction(request, monkeypatch):
    """Run a test with NumPy's reductions, and again with the ones that a GPU uses."""
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", "1" if request.param == "device" else "0")


@pytest.fixture
def mlp():
    def build(activation="relu", depth=1, width=8, norm=False, classes=3):
        net = mx.sym.var("data")
        for index in range(1, depth + 1):
            net = mx.sym.FullyConnected(net, num_hidden=width, name=f"fc{index}")
            net = mx.sym.BatchNorm(net, name=f"bn{index}") if norm else net
            net = mx.sym.Activation(net, act_type=activation, name=f"act{index}")
        return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=classes, name="out"), name="softmax")

    return build


@pytest.fixture
def bound(context):
    """Bind with stock MXNet, and fill the arguments with seeded values."""

    def bind(symbol, grad_req="write", **shapes):
        executor = symbol.simple_bind(context, grad_req=grad_req, **(shapes or {"data": (6, 4)}))
        random = np.random.default_rng(0)
        for name, array in executor.arg_dict.items():
            array[:] = random.integers(0, 3, array.shape) if "label" in name else random.normal(0, 0.5, array.shape)
        for array in executor.aux_arrays:
            array[:] = 1
        return executor

    return bind


@pytest.fixture
def sampled():
    """One forward and backward pass of an executor under a monitor: the records by name."""

    def run(monitor, executor):
        with monitor.install(executor):
            executor.forward(is_train=True)
            executor.backward()
        return {record.name: record for record in monitor.records}

    return run
