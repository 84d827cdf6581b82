"""The corrections give the right values, and leave the user's graph as it is."""

import logging

import attrs
import mxnet as mx
import numpy as np
import pytest
from audit.cases import all_cases
from audit.checks import Audit
from audit.trials import Trial
from nets import S

import mxtrain as mt
from mxtrain.backends.mxnet import corrections
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Setting, apply
from mxtrain.graph.shapes import variable_shapes

CASES = {case.name: case for case in all_cases()}
DOUBLE = Trial("float64")
LSTM = "RNN 4x3x2 state_size=3 state_outputs=True mode=lstm num_layers=2 bidirectional=True"
DECONVOLUTION = "num_filter=6 num_group=2 no_bias=False"
ONLY_ONE_TRAINED = Trial(frozen=("data", *(f"convolution{index}_weight" for index in range(3))))
NORMS = ("first_gamma", "first_beta", "second_gamma")

# For each fault, the start of a case's name, and a trial that MXNet alone gets wrong.
FAULTS = [
    ("FullyConnected 4x3", Trial(frozen=("layer_weight",))),
    ("LeakyReLU 2x8x3x3 act_type=prelu", Trial()),
    ("LeakyReLU 3x5 act_type=selu", Trial()),
    ("LeakyReLU 3x5 act_type=elu slope=-0.5", DOUBLE),
    ("LeakyReLU rrelu", Trial()),
    ("Dropout 3x4 p=1", Trial()),
    ("gluon.SigmoidBinaryCrossEntropyLoss at zero", Trial()),
    ("BatchNorm 4x3 fix_gamma=False", Trial(frozen=("data", "layer_gamma", "layer_beta"))),
    ("BatchNorm 3x16x4 fix_gamma=False", Trial(surroundings="between")),
    ("BatchNorm_v1 3x16x4", Trial()),
    ("_contrib_BatchNormWithReLU 2x8x3x3", Trial(surroundings="before")),
    ("_contrib_SyncBatchNorm 2x3x4x8", Trial()),
    ("LRN 2x8x3x4", Trial(surroundings="before")),
    ("LRN 2x3x3x4", DOUBLE),
    ("Convolution 2x6x5x3", Trial()),
    ("Deconvolution 2x3x7 num_filter=4 kernel=(3,) stride=(2,) target_shape", Trial()),
    (f"Deconvolution 2x4x7 {DECONVOLUTION} kernel=(3,) stride=(2,) dilate", DOUBLE),
    (f"Deconvolution 2x4x4x5x4 {DECONVOLUTION}", DOUBLE),
    ("Deconvolution with a computed weight", Trial()),
    ("Pooling 1x2x3x3 kernel=(2,2) stride=(2,2) pooling_convention=full pool_type=avg", Trial()),
    ("Pooling 2x3x4x4 global_pool=True kernel=(2,)", Trial()),
    ("Pooling 1x1x4", Trial()),
    ("_contrib_BilinearResize2D 2x8x4x5 height=1 width=1 align_corners=False", Trial()),
    ("softmax 2x8x4 axis=-1", Trial(surroundings="after")),
    ("SoftmaxActivation 2x8x4 mode=instance", Trial()),
    ("softmax_cross_entropy 2x2", Trial()),
    ("SoftmaxOutput 2x3x4 2x3x4 use_ignore=True", Trial()),
    ("SoftmaxOutput 2x3x4 2x4 smooth_alpha", Trial()),
    ("SoftmaxOutput 4x3 4 out_grad", Trial()),
    ("SoftmaxOutput 4x3 4 ", Trial(surroundings="shared")),
    ("clip", Trial(surroundings="shared")),
    (f"{LSTM} use_sequence_length", Trial()),
    ("RNN 4x3x2 state_size=4 p=0.5 mode=lstm", Trial(frozen=("state", "state_cell", "layer_parameters"))),
    ("RNN 4x3x2 state_size=4 projection_size=3", Trial()),
    ("RNN 4x3x2 state_size=3 lstm_state_clip_min", Trial()),
    ("RNN 4x3x4 state_size=4 mode=gru", Trial("float64", ("layer_parameters",))),
    ("RNN 4x8x2 mode=gru", Trial(surroundings="after")),
    ("SequenceLast 4x8x2 axis=0", Trial()),
    ("max 3x3 axis=1 ties", Trial()),
    ("prod 3x3 axis=1 with zeros", Trial()),
    ("norm 2x3 axis=1 of zeros", Trial()),
    ("_power_scalar 1x4 scalar=0", Trial()),
    ("broadcast_power 1x3 1x3 at zero", Trial()),
    ("gather_nd 3x4 1x3", Trial()),
    ("reverse 2x8x3x2 axis=-1", Trial()),
    ("mean 2x4096 axis=1 in float16", Trial("float16")),
    ("softmax 2x4096 in float16", Trial("float16")),
    ("Concat 2x3x3x2 2x5x3x2 dim=1", Trial(surroundings="before")),
    ("Deconvolution 2x16x4x4 num_filter=1 num_group=1 no_bias=False kernel=(4,4)", Trial()),
    ("Deconvolution 2x32x4 num_filter=2 num_group=2", Trial(frozen=("layer_weight",))),
    ("Convolution 2x16x4x4x4 num_filter=32 num_group=1 no_bias=False kernel=(4,4,4)", Trial()),  # With AVX-512
    ("Deconvolution 2x16x2x2x2", Trial()),  # Likewise
    *((f"{name}_like of a reused", ONLY_ONE_TRAINED) for name in ("zeros", "ones", "reshape")),
    ("BatchNorms of reused", attrs.evolve(ONLY_ONE_TRAINED, frozen=(*ONLY_ONE_TRAINED.frozen, *NORMS))),
    ("Flatten of a volume, then Reshape", Trial()),
    ("Reshape of a volume, then Activation", Trial()),
    ("softmax after a broadcast in 2-D", Trial()),
    ("Flatten and softmax after a broadcast in 3-D", Trial()),
    ("softmax after a Concat of one column", Trial()),
    ("BatchNorm of the last axis after a Concat of one channel", Trial()),
    ("BatchNorms of one pixel", Trial()),  # With AVX-512
    ("reshape_like", Trial(surroundings="after")),
    ("slice 2x16x3x2 begin=(0,3,1)", Trial(surroundings="after")),
]


def audit(start):
    return Audit(next(case for name, case in CASES.items() if name.startswith(start)))


@pytest.mark.parametrize(("start", "trial"), FAULTS, ids=[start for start, _ in FAULTS])
def test_each_fault_is_corrected(start, trial):
    assert audit(start).faults(trial) == []


@pytest.mark.parametrize("index", [0, 1, 2, 7, 19, 38])
def test_the_audit_sees_the_faults_in_mxnet_alone(index):
    start, trial = FAULTS[index]
    assert audit(start).faults(trial, "mxnet") != []


def test_a_sample_of_the_audit_finds_nothing():
    random = np.random.default_rng(0)
    for name in random.choice(list(CASES), 15, replace=False):
        checked = Audit(CASES[name])
        trial = checked.trials[random.integers(len(checked.trials))]
        assert checked.faults(trial) == [], (name, trial)


@pytest.mark.parametrize("runner", ["block", "hybridized"])
@pytest.mark.parametrize(
    ("start", "trial"), [*FAULTS[:3], FAULTS[7], FAULTS[14], ("Pooling 2x8x6x5", Trial(surroundings="reshaped"))]
)
def test_faults_are_corrected_under_autograd(start, trial, runner):
    assert audit(start).faults(trial, runner) == []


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


def test_bind_warns_of_statistics_that_cannot_move(caplog):
    with caplog.at_level(logging.WARNING):
        mt.bind(S.BatchNorm(S.var("data"), name="norm"), {"data": (2, 1)}, frozen=["norm_gamma", "norm_beta"])
    assert "statistics of norm" in caplog.text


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


def test_a_hybridized_block_with_open_shapes_is_named_in_one_warning(caplog):
    class Selecting(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            kept = F.contrib.boolean_mask(x, F.ones_like(x).sum(1))
            return F.max(F.SoftmaxActivation(kept))

    block = mx.gluon.nn.HybridSequential()
    block.add(mx.gluon.nn.Dense(2, in_units=2), Selecting(prefix="open_"))
    block.hybridize()
    trainer = mt.Session(block, {"data": (2, 2)}, labels=[], loss=lambda top: top, trace=False)
    with caplog.at_level(logging.WARNING):
        for rows in (2, 3):
            trainer.step({"data": np.ones((rows, 2))}, update=False)
    assert len(caplog.records) == 1
    assert "open_max0" in caplog.text
