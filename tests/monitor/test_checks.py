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


def normalised_net():
    net = mx.sym.var("data")
    for index in range(8):
        net = mx.sym.FullyConnected(net, num_hidden=16, no_bias=True, name=f"fc{index}")
        net = mx.sym.Activation(mx.sym.BatchNorm(net, eps=1e-12, name=f"bn{index}"), act_type="relu")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=3, name="out"), name="softmax")


def test_the_large_first_steps_of_small_weights_before_batchnorm_are_no_finding(findings):
    largest = []

    def sizes(records):
        largest.append(max(r.value for r in records if r.name == "fc0_weight_update" and r.step == records[-1].step))

    start = mx.init.Mixed(["fc.*", ".*"], [mx.init.Normal(0.002), mx.init.Xavier()])
    assert findings(normalised_net(), start, checks=[*CHECKS, sizes]) == []
    assert largest[0] > 2 and max(largest[2:]) < 0.3


def test_a_cause_in_many_layers_is_one_warning_that_lists_them(findings, caplog):
    found = findings(normalised_net(), lr=1e5)
    warnings = [record.message for record in caplog.records if record.name == "mxtrain.monitor"]
    assert len(warnings) == len({problem for problem, _ in found}) < len(found)
    assert any(
        message.startswith("Updates too large in fc0, fc1, fc2, fc3, fc4, fc5 and 3 more") for message in warnings
    )


def test_dead_relus_are_not_blamed_after_a_nan(findings, mlp):
    assert {problem for problem, _ in findings(mlp(), scale=np.nan)} == {"NaN or infinity"}
