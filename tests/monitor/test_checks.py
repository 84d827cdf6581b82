import mxnet as mx
import numpy as np
import pytest

from mxtrain.errors import InputError
from mxtrain.monitor import CHECKS, Finding, Monitor


@pytest.fixture
def findings(context):
    """Train with a stock Module, and return the (problem, layer) of every finding."""

    def train(net, initializer=None, lr=0.05, scale=1, params=None, **options):
        random = np.random.default_rng(0)
        data = random.normal(size=(160, 10))
        mx.random.seed(0)
        monitor = Monitor(1, **options)
        mx.mod.Module(net, context=context, fixed_param_names=["fc3_weight"] if params == {} else None).fit(
            mx.io.NDArrayIter(data * scale, data[:, :3].argmax(1), 32),
            num_epoch=1,
            monitor=monitor,
            initializer=initializer or mx.init.Xavier(),
            optimizer_params={"learning_rate": lr},
            arg_params=params or None,
            allow_missing=True,
        )
        return [(finding.problem, finding.layer) for finding in monitor.findings]

    return train


def test_dead_relus_are_logged_once_with_a_remedy(findings, mlp, caplog):
    assert ("Dead ReLUs", "act1") in findings(mlp(), params={"fc1_bias": mx.nd.full(8, -20)})
    (message,) = (message for message in caplog.messages if "Dead" in message)
    assert "act1" in message and "100%" in message and "leaky" in message


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_saturation(findings, mlp, activation):
    assert ("Saturated units", "act1") in findings(mlp(activation), scale=255)


def test_vanishing_gradients(findings, mlp):
    found = findings(mlp("sigmoid", depth=10))
    assert ("Vanishing gradients", "fc1") in found and ("Vanishing gradients", "fc10") not in found


def test_exploding_gradients(findings, mlp):
    assert ("Exploding gradients", "fc1") in findings(mlp(depth=6, width=16), mx.init.Normal(2), lr=1e-7)


def test_weights_that_never_change_unless_frozen(findings):
    net = mx.sym.BlockGrad(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="fc1"))
    net = mx.sym.FullyConnected(net, mx.sym.var("fc2_weight", lr_mult=0), num_hidden=8, name="fc2")
    net = mx.sym.FullyConnected(mx.sym.FullyConnected(net, num_hidden=8, name="fc3"), num_hidden=3)
    found = findings(mx.sym.SoftmaxOutput(net, name="softmax"), params={})
    assert sorted(found) == [("Weights never change", "fc1"), ("Weights never change", "fc2")]


@pytest.mark.parametrize(("lr", "problem"), [(100, "Updates too large"), (1e-6, "Updates too small")])
def test_update_sizes(findings, mlp, lr, problem):
    assert (problem, "out") in findings(mlp(), lr=lr)


def test_nan_is_one_finding(findings, mlp):
    assert findings(mlp("tanh"), scale=np.nan) == [("NaN or infinity", "data")]


def test_a_users_check(findings, mlp):
    def wide(records):
        return [Finding("Wide", r.layer, f"{r.shape}.", "Slim it.") for r in records if r.shape == (8, 10)]

    assert findings(mlp(), checks=[*CHECKS, wide]) == [("Wide", "fc1")]
    with pytest.raises(InputError, match="must give"):
        findings(mlp(), checks=[lambda records: ["odd"]])


def test_an_update_after_toc_is_not_taken_for_none(mlp, bound, sampled):
    executor, monitor = bound(mlp(width=32)), Monitor(1)
    for _ in range(4):
        sampled(monitor, executor)
        for name in "fc1_weight", "out_weight":
            executor.arg_dict[name] -= 0.01 * executor.grad_dict[name]
    assert monitor.findings == []
