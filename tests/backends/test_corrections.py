"""The corrections give the right values, and leave the user's graph as it is."""

from pathlib import Path

import audit
import mxnet as mx
import numpy as np
import pytest
from audit.calls import CallAudit
from audit.checks import Audit, differs
from audit.faults import FAULTS, cases
from audit.numpy_cases import NumpyCase
from nets import S, assert_close, values

import mxtrain as mt
from mxtrain.backends.mxnet import corrections
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Setting, apply
from mxtrain.graph.shapes import variable_shapes


@pytest.mark.parametrize("fault", FAULTS, ids=[fault.start.strip() for fault in FAULTS])
def test_each_fault_is_corrected(fault):
    assert fault.audit().faults(fault.trial, fault.runner) == []


def test_each_correction_has_a_case():
    assert [rule for rule in corrections.ALL if not any(fault.names(rule) for fault in FAULTS)] == []


def test_each_case_fails_without_its_correction(python):
    """In a child, since some crash. Faults of the AVX-512 kernels are left out where those don't run."""
    done = python(Path(audit.__file__).parent, "--needed")
    assert (done.stdout, done.returncode) == ("", 0), done.stderr[-2000:]


@pytest.mark.parametrize(
    ("found", "wanted", "agree"), [(1, np.nan, False), (np.nan, 1, False), (1, np.inf, False), (np.inf, np.inf, True)]
)
def test_the_audit_accepts_no_other_value_for_nan_or_infinity(found, wanted, agree):
    assert (not list(differs("output", np.array([found, 2.0]), np.array([wanted, 2.0]), 1e-4))) == agree


def test_a_sample_of_the_audit_finds_nothing():
    random = np.random.default_rng(0)
    for index in random.choice(len(cases()), 20, replace=False):
        case = cases()[index]
        checked = CallAudit(case) if isinstance(case, NumpyCase) or not case.bindable else Audit(case)
        trial = checked.trials[random.integers(len(checked.trials))]
        assert checked.faults(trial) == [], (case.name, trial)


@pytest.mark.parametrize("runner", ["block", "hybridized", "run"])
@pytest.mark.parametrize("correction", ["_bias_apart", "_prelu", "_with_updates_in_forward", "_has_channels_last"])
def test_faults_are_corrected_under_autograd_and_in_a_script(correction, runner):
    fault = next(fault for fault in FAULTS if fault.correction == correction)
    assert fault.audit().faults(fault.trial, runner) == []


def test_a_convolution_behind_a_block_grad_gets_a_gradient_of_zero():
    def conv(x, name, stride=1):
        return S.Convolution(x, kernel=(1, 1), stride=(stride, stride), num_filter=16, no_bias=True, name=name)

    h = conv(S.BlockGrad(conv(S.var("data"), "stopped") * 2), "frozen", 2)
    net = S.MakeLoss(conv(conv(h, "middle"), "last"))
    identities = {name: np.eye(16).reshape(16, 16, 1, 1) for name in net.list_arguments()[1:]}
    session = mt.Session(net, {"data": (3, 16, 6, 6)}, params=identities, frozen=["frozen_weight"], optimize=False)
    session.step(np.ones((3, 16, 6, 6)), update=False)
    np.testing.assert_array_equal(session.grads["stopped_weight"].asnumpy(), 0)
    np.testing.assert_allclose(session.grads["last_weight"].asnumpy(), 2 * 9, rtol=1e-5)


@pytest.mark.parametrize("kind", ["uniform", "normal"])
def test_noise_in_the_shape_of_an_image_keeps_its_distribution(kind):
    x = S.Convolution(S.var("data"), kernel=(1, 1), num_filter=16)
    noise = S.random.uniform_like(x, low=4, high=6) if kind == "uniform" else S.random.normal_like(x, 5, 3**-0.5)
    session = mt.Session(S.Group([S.relu(x), noise]), {"data": (8, 16, 6, 6)})
    drawn = session.predict(np.ones((8, 16, 6, 6)))[1]
    assert drawn.shape == (8, 16, 6, 6)
    np.testing.assert_allclose([drawn.mean(), drawn.var()], [5, 1 / 3], atol=0.05)


def mixed_net():
    """Its layers have corrections that replace them by several operators."""
    h = S.LeakyReLU(S.FullyConnected(S.var("data"), num_hidden=4, name="fc"), act_type="prelu", name="act")
    steps = S.reshape(h, (2, -1, 2), name="steps")
    state = S.zeros((2, 0, 3))
    rnn = S.RNN(steps, state=state, state_size=3, num_layers=2, mode="gru", p=1e-9, state_outputs=True, name="rnn")
    return S.MakeLoss(S.max(S.LeakyReLU(rnn[0] + rnn[1], act_type="selu", name="selu"), name="top"), name="loss")


def test_the_monitor_sees_the_users_tensors_and_their_gradients():
    net, data = mixed_net(), np.random.default_rng(0).normal(size=(3, 5)).astype("float32")
    trainer = mt.Session(net, {"data": data.shape}, optimizer=mt.SGD(0.1), default_initializer=mx.init.Normal(0.5))
    names = ["fc_output", "act_output", "rnn_output", "rnn_state_output", "selu_output"]
    names += [f"{name}_backward" for name in names]
    fetched = trainer.step({"data": data}, fetch=names, update=False).fetched
    monitor = mt.Monitor(1)
    monitor.install(trainer)
    with monitor:
        trainer.step({"data": data})
    records = {record.name: record for record in monitor.records}
    assert not [name for name in records if "mxtrain" in name]
    for name in names:
        assert records[name].stats.mean == pytest.approx(fetched[name].mean(), abs=1e-6), name
    assert trainer.symbol.tojson() == net.tojson()


def test_a_net_with_no_faulty_layer_is_left_alone():
    h = S.Activation(S.BatchNorm(S.Convolution(S.var("data"), kernel=(3, 3), num_filter=16)), "relu")
    h = S.Pooling(h + S.Convolution(h, kernel=(1, 1), num_filter=16), kernel=(2, 2), stride=(2, 2))
    graph = Graph.parse(S.SoftmaxOutput(S.FullyConnected(S.Dropout(h), num_hidden=3)))
    shapes = variable_shapes(graph, {"data": (2, 3, 8, 8)})
    setting = Setting(shapes, dict.fromkeys(shapes, "float32"), differentiated=shapes, training=True)
    assert not apply(corrections.ALL, graph, setting)


def test_bind_corrects_and_keeps_the_symbols_arguments():
    """The correction reads the lengths ahead of the parameters."""
    inputs = {name: S.var(name) for name in ("data", "parameters", "state", "sequence_length")}
    rnn = S.RNN(**inputs, state_size=1, num_layers=1, mode="rnn_relu", use_sequence_length=True, state_outputs=True)
    net = S.MakeLoss(rnn[1])
    params = {"parameters": np.array([1, 1, 0, 0]), "state": np.zeros((1, 2, 1))}
    executor = mt.bind(net, {"data": (5, 2, 1), "sequence_length": (2,)}, params=params)
    assert [id(array) for array in executor.arg_arrays] == [id(executor.arg_dict[name]) for name in inputs]
    executor.forward(is_train=True, data=np.ones((5, 2, 1)), sequence_length=np.array([2, 4]))
    executor.backward()
    assert executor.outputs[0].asnumpy().ravel().tolist() == [2, 4]
    assert executor.grad_arrays[1].asnumpy().tolist() == [6, 7, 6, 6]


def test_bind_moves_the_statistics_of_a_frozen_net_only_in_training():
    net = S.MakeLoss(S.BatchNorm(S.var("data"), name="norm"))
    executor = mt.bind(net, {"data": (2, 1)}, frozen=["norm_gamma", "norm_beta"])
    executor.forward(is_train=True, data=np.array([[8], [12]]))
    executor.backward()
    moved = values(executor.aux_dict)
    assert_close(moved, {"norm_moving_mean": np.array([1.0]), "norm_moving_var": np.array([0.9 + 0.4])})
    np.testing.assert_allclose(executor.forward()[0].asnumpy().ravel(), np.array([7, 11]) / 1.301**0.5, rtol=1e-6)
    assert_close(executor.aux_dict, moved, 0)


def test_an_executor_from_bind_is_corrected_after_a_reshape():
    x = S.var("data") * 1
    net = S.MakeLoss(S.Pooling(x, kernel=(2,), stride=(2,), pool_type="avg", pooling_convention="full"))
    executor = mt.bind(net, {"data": (1, 1, 4)}, input_grads=True).reshape(data=(1, 1, 3))
    executor.forward(is_train=True)
    executor.backward()
    assert executor.grad_dict["data"].asnumpy().ravel().tolist() == [0.5, 0.5, 1]


def test_bind_refuses_a_gradient_from_above_that_a_head_would_drop():
    executor = mt.bind(S.SoftmaxOutput(S.var("data"), out_grad=True, name="head"), {"data": (1, 2)}, input_grads=True)
    executor.forward(is_train=True)
    with pytest.raises(mt.InputError, match="'head' has out_grad=True"):
        executor.backward(mx.nd.ones((1, 2)))


class Twice(mx.gluon.HybridBlock):
    """One BatchNorm on two inputs, side by side or in a chain."""

    def __init__(self, chained):
        super().__init__()
        self.norm, self.chained = mx.gluon.nn.BatchNorm(in_channels=1), chained

    def hybrid_forward(self, F, x):
        first = self.norm(x)
        return self.norm(first * 3 + 10) if self.chained else first + self.norm(x * 3 + 10)


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize(("trace", "hybridized"), [(True, False), (False, False), (False, True)])
def test_a_batch_norm_that_is_used_twice_takes_its_batches_in_order(chained, trace, hybridized):
    block = Twice(chained)
    block.hybridize(hybridized)
    trainer = mt.Session(block, {"data": (2, 1)}, loss=mx.gluon.loss.L2Loss(), optimizer=mt.SGD(0), trace=trace)
    mean, variance = 0, 1
    for _ in range(3):
        trainer.step({"data": [[-1], [1]], "label": [[0], [1]]})
        for batch_mean, batch_variance in (0, 1), (10, 9):
            mean, variance = 0.9 * mean + 0.1 * batch_mean, 0.9 * variance + 0.1 * batch_variance
        assert block.norm.running_mean.data().asscalar() == pytest.approx(mean, rel=1e-4)
        assert block.norm.running_var.data().asscalar() == pytest.approx(variance, rel=1e-4)


class RawBatchNorm(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__(prefix="norm_")
        self.gamma, self.beta = (self.params.get(name, shape=(3,), init="ones") for name in ("gamma", "beta"))

    def hybrid_forward(self, F, x, gamma, beta):
        return F.BatchNorm(x, gamma, beta, F.BlockGrad(beta * 0), F.BlockGrad(beta * 0 + 1), use_global_stats=True)


def test_weight_decay_leaves_a_fixed_gamma_at_one(tmp_path):
    net = S.LinearRegressionOutput(S.BatchNorm(S.var("data"), name="norm"), S.var("label"))
    batch = {"data": np.eye(3, dtype="float32"), "label": np.ones((3, 3), "float32")}
    trainer = mt.Session(net, {"data": (3, 3)}, optimizer=mx.optimizer.SGD(learning_rate=0.5, wd=0.1))
    trainer.step(batch)
    saved = mx.nd.load(str(mt.export(trainer, tmp_path / "net")[1]))
    assert saved["arg:norm_gamma"].asnumpy().tolist() == trainer.params["norm_gamma"].asnumpy().tolist() == [1, 1, 1]

    optimizer, loss = mx.optimizer.SGD(learning_rate=0.5, wd=0.1), mx.gluon.loss.L2Loss()
    trainer = mt.Session(RawBatchNorm(), {"data": (3, 3)}, loss=loss, optimizer=optimizer, trace=False)
    trainer.step(batch)
    assert trainer.params["norm_gamma"].asnumpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize("numpy", [False, True])
def test_a_logistic_loss_has_its_slope_at_zero_under_autograd(numpy):
    with mx.util.np_shape(numpy), mx.util.np_array(numpy):
        block = mx.gluon.nn.Dense(1, weight_initializer="zeros")
        trainer = mt.Session(
            block, {"data": (1, 2)}, loss=mx.gluon.loss.SigmoidBCELoss(), frozen=".*weight", trace=False
        )
        trainer.step({"data": np.ones((1, 2)), "label": np.zeros((1, 1))}, update=False)
    assert trainer.grads[block.bias.name].asnumpy().tolist() == [0.5]


@pytest.mark.parametrize(("trace", "hybridized"), [(True, False), (False, False), (False, True)])
def test_the_statistics_of_a_backbone_with_no_gradients_move(trace, hybridized):
    backbone, block = mx.gluon.nn.HybridSequential(), mx.gluon.nn.HybridSequential()
    backbone.add(*(mx.gluon.nn.BatchNorm(momentum=0, beta_initializer="ones") for _ in range(3)))
    backbone.collect_params().setattr("grad_req", "null")
    backbone.hybridize(hybridized)
    block.add(backbone, mx.gluon.nn.Dense(1))
    trainer = mt.Session(block, {"data": (2, 1)}, loss=mx.gluon.loss.L2Loss(), optimizer=mt.SGD(0.1), trace=trace)
    trainer.step({"data": [[99], [101]], "label": [[0], [1]]})
    assert [norm.running_mean.data().asscalar() for norm in backbone] == pytest.approx([100, 1, 1])


def test_a_hybridized_block_is_corrected_where_its_shapes_depend_on_values():
    class Selecting(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.before, self.after = mx.gluon.nn.PReLU(), mx.gluon.nn.PReLU()

        def hybrid_forward(self, F, x):
            kept = F.contrib.boolean_mask(self.before(x), F.sum(x, axis=1) < 0)
            kept = F.contrib.boolean_mask(self.after(kept * 2) * 3, F.sum(kept, axis=1) > -1)
            return F.sum(F.max(kept, axis=1))

    block = Selecting()
    block.initialize()
    block.hybridize()
    trainer = mt.Session(
        block,
        {"data": (3, 2)},
        labels=[],
        loss=lambda top: top,
        optimizer=mx.optimizer.SGD(rescale_grad=1),
        trace=False,
    )
    for count in (1, 2):  # Rows of [-1, -1] pass both masks, and give 6 * -1 * before * after.
        rows = [[-1, -1]] * count + [[5, 5]] * (2 - count) + [[-9, -9]]
        result = trainer.step({"data": rows}, update=False)
        assert result.outputs[0].item() == pytest.approx(-6 * count / 16)
        scale = result.outputs[0].item() * 4
        for layer in (block.before, block.after):
            assert trainer.grads[layer.alpha.name].asscalar() == pytest.approx(scale)
