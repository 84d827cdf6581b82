"""Gluon blocks as PyTorch source: their trees, their branches and their layers."""

import subprocess
import sys
from importlib.util import find_spec

import mxnet as mx
import numpy as np
import pytest
import torch
from both_backends import assert_close
from conversions import assert_predicts, batch_of, from_source, imported, session_of
from hypothesis import given
from hypothesis import strategies as st
from mxnet.gluon import nn, rnn

import mxtrain as mt


class Block(nn.HybridBlock):
    """A function of the block, F and the inputs, with children."""

    def __init__(self, compute, **children):
        super().__init__()
        self.compute = compute
        for name, child in children.items():
            setattr(self, name, child)

    def hybrid_forward(self, F, x, *others):
        return self.compute(self, F, x, *others)


def sequential(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def assert_trains_alike(module, block, *inputs):
    """The outputs in training, and the gradients of the sum of their squares."""
    with mx.autograd.record():
        expected = block(*map(mx.nd.array, inputs))
        expected = expected if isinstance(expected, tuple | list) else [expected]
        total = sum((output**2).sum() for output in expected)
    total.backward()
    found = module.train()(*map(torch.tensor, inputs))
    found = found if isinstance(found, tuple) else [found]
    sum((output**2).sum() for output in found).backward()
    for output, wanted in zip(found, expected, strict=True):
        assert_close(output.detach().numpy(), wanted.asnumpy())
    parameters = block.collect_params()
    scale = max(abs(p.grad().asnumpy()).max() for p in parameters.values() if p.grad_req != "null")
    for key, name in module.mxnet_names.items():
        if parameters[name].grad_req != "null":
            gradient = module.get_parameter(key).grad
            np.testing.assert_allclose(
                0 if gradient is None else gradient, parameters[name].grad().asnumpy(), atol=1e-3 * scale + 1e-6
            )


@pytest.mark.parametrize("name", ["resnet18_v1", "resnet50_v2"])
def test_a_resnet_keeps_its_tree_in_a_short_file_that_passes_ruff(tmp_path, name):
    block = mx.gluon.model_zoo.vision.get_model(name, classes=3)
    session = mt.Session(block, {"data": (1, 3, 32, 32)}, optimizer=mt.SGD(0.1, 0.9, 1e-4), loss=mx.gluon.loss.L2Loss())
    code, _ = mt.export_torch(session, tmp_path)
    module = imported(code).Net()
    assert len(code.read_text().splitlines()) < 150 and code.read_text().count("\nclass ") == 2
    renamed = {"gamma": "weight", "beta": "bias"}
    for path, parameter in block._collect_params_with_prefix().items():
        owner, _, last = path.rpartition(".")
        assert np.array_equal(
            getattr(module.get_submodule(owner), renamed.get(last, last)).detach(), parameter.data().asnumpy()
        )
    assert type(module.output) is torch.nn.Linear and isinstance(
        module.features[-4 if "v2" in name else 4 :], torch.nn.Sequential
    )
    for command in (["check", "--select", "E,F,W,I,B,UP"], ["format", "--check"]) if find_spec("ruff") else ():
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", "--line-length", "120", code]
        done = subprocess.run(ruff, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_a_sequential_keeps_its_indices_and_its_layers_their_activations():
    block = sequential(nn.Conv2D(2, 3, activation="relu"), nn.Dropout(0), nn.BatchNorm(axis=-1), nn.Dense(3))
    session = session_of(block, {"data": (2, 1, 5, 5)})
    module = mt.to_torch(session)
    assert isinstance(module[0], torch.nn.Conv2d) and isinstance(module[3], torch.nn.Linear)
    assert module[:1](-torch.ones(1, 1, 5, 5)).min() == 0
    assert_predicts(torch.nn.SyncBatchNorm.convert_sync_batchnorm(module), session, batch_of(data=(3, 1, 5, 5)))


class Scaled(nn.Dense):
    def hybrid_forward(self, F, x, **parameters):
        return super().hybrid_forward(F, x, **parameters) * self.factor


def test_subclasses_of_a_layer_keep_their_own_numbers():
    block = sequential(Scaled(3), Scaled(3))
    block[0].factor, block[1].factor = 2, 5
    session = session_of(block, {"data": (2, 3)})
    assert_predicts(mt.to_torch(session, verify=False), session, batch_of(data=(3, 3)))


def test_a_recurrent_layer_with_states_and_lengths():
    def compute(self, F, x, states, lengths):
        outputs, last = self.lstm(x, states, lengths)
        return outputs, *last

    block = Block(compute, lstm=rnn.LSTM(3, bidirectional=True, input_size=2, use_sequence_length=True))
    inputs = {"x": mt.Spec((4, 2, 2), batch_axis=1), "states": [mt.Spec((2, 2, 3), batch_axis=1)] * 2, "lengths": (2,)}
    session = session_of(block, inputs)
    batch = batch_of(**{"x": (5, 3, 2), "states.0": (2, 3, 3), "states.1": (2, 3, 3)})
    module = mt.to_torch(session)
    assert type(module.lstm) is torch.nn.LSTM
    assert_predicts(module, session, batch | {"lengths": np.float32([2, 4, 1])})


LAYERS = {
    "LSTM": lambda: rnn.LSTM(3, 2, "NTC", bidirectional=True, input_size=4),
    "GRU": lambda: rnn.GRU(3, input_size=4),
    "RNN": lambda: rnn.RNN(3, activation="relu", input_size=4),
    "LayerNorm": nn.LayerNorm,
    "GroupNorm": lambda: nn.GroupNorm(2),
    "InstanceNorm1d": nn.InstanceNorm,
    "PReLU": nn.PReLU,
    "ConvTranspose1d": lambda: nn.Conv1DTranspose(2, 3, 2),
    "AvgPool1d": nn.AvgPool1D,
    "GELU": nn.GELU,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_pytorchs_own(kind):
    session = session_of(Block(lambda self, F, x: self.layer(x) * 2, layer=LAYERS[kind]()), {"data": (2, 4, 4)})
    module = mt.to_torch(session, verify=False)
    assert type(module.layer) is getattr(torch.nn, kind)
    assert_predicts(module, session, batch_of(data=(3, 4, 4)))


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell"])
def test_an_unrolled_cell_is_pytorchs_own(kind):
    block = Block(lambda self, F, x: self.cell.unroll(3, x, merge_outputs=True)[0], cell=getattr(rnn, kind)(2))
    module = mt.to_torch(session_of(block, {"data": (2, 3, 4)}))
    assert [type(child) for child in module.children()] == [getattr(torch.nn, kind)]
    assert_trains_alike(module, block, batch_of(data=(5, 3, 4))["data"])


def test_a_training_branch_takes_targets_and_trains_as_in_gluon(tmp_path):
    def head(self, F, x):
        scores = self.dense(x)
        return (scores, scores.exp()) if mx.autograd.is_training() else F.argmax(scores, axis=1)

    def detector(self, F, x, *targets):
        if not mx.autograd.is_training():
            if targets:
                raise TypeError("A prediction takes no targets.")
            return self.head(self.body(x))
        scores, sizes = self.head(self.body(x))
        with mx.autograd.pause():
            weights = F.sigmoid(scores)
        return weights * (scores - targets[0]), sizes

    block = Block(detector, body=nn.Dense(4, "tanh"), head=Block(head, dense=nn.Dense(3)))
    session = session_of(block, {"data": (2, 5), "targets": (2, 3)})
    batch = batch_of(data=(4, 5), targets=(4, 3))
    assert_predicts(from_source(session, tmp_path), session, {"data": batch["data"]})
    assert (tmp_path / "model.py").read_text().count("if self.training:") == 2
    assert_trains_alike(mt.to_torch(session), block, *batch.values())


def test_a_cut_keeps_the_branch_before_it():
    inner = Block(lambda self, F, x: x * (2 if mx.autograd.is_training() else 3))
    block = sequential(nn.Dense(2, prefix="first_"), inner, nn.Dense(2, prefix="second_"), nn.Dense(1))
    module, data = mt.to_torch(session_of(block, {"data": (2, 3)}), outputs="second_fwd"), torch.ones(1, 3)
    assert torch.allclose(module.train()(data), module[2](2 * module[0](data)))


def test_a_wrong_training_branch_is_refused(monkeypatch):
    block = Block(lambda self, F, x: F.exp(x) if mx.autograd.is_training() else x + 1)
    monkeypatch.setitem(sys.modules["mxtrain.backends.torch.operators"].OPERATORS, "exp", torch.sin)
    with pytest.raises(mt.InputError, match=r"disagree.*\(exp\)"):
        mt.to_torch(mt.Session(block, {"data": (2, 3)}))


def test_a_training_branch_that_is_no_graph_raises_when_it_is_taken():
    block = Block(lambda self, F, x: x / x.shape[0] if mx.autograd.is_training() else x + 1)
    module = mt.to_torch(mt.Session(block, {"data": (2, 3)}))
    assert module(torch.zeros(1, 3)).tolist() == [[1, 1, 1]]
    with pytest.raises(NotImplementedError, match="training branch was not converted.*shape"):
        module.train()(torch.zeros(1, 3))


def test_a_block_that_sets_itself_up_from_its_first_batch_is_neither_converted_wrongly_nor_changed():
    def shift(self, F, x):
        if F is mx.nd and mx.autograd.is_training() and not self.ready:
            self.dense.bias.set_data(-x.mean(0))
            self.ready = True
        return self.dense(x)

    block = Block(shift, dense=nn.Dense(3, in_units=3), ready=False)
    module = mt.to_torch(mt.Session(block, {"data": (2, 3)}))
    assert not block.ready and not block.dense.bias.data().asnumpy().any()
    with pytest.raises(NotImplementedError, match="on arrays it writes to .*bias"):
        module.train()(torch.zeros(1, 3))


def test_a_block_that_draws_and_asks_for_its_backend():
    """As GluonTS's do. The Session runs it under autograd."""

    def forecast(self, F, x):
        scale = F.ones_like(x) if F is mx.nd else x * 0 + 1
        return F.sample_normal(self.dense(x), F.sample_gamma(scale * 4, scale))

    module = mt.to_torch(mt.Session(Block(forecast, dense=nn.Dense(3)), {"data": (2, 3)}))
    torch.manual_seed(0)
    assert module(torch.zeros(20_000, 3)).var().item() == pytest.approx(20, rel=0.05)


def test_a_function_with_its_own_backward_is_refused():
    class Reversal(mx.autograd.Function):
        def forward(self, x):
            return x * 1

        def backward(self, above):
            return -above

    with pytest.raises(mt.InputError, match="autograd.Function"):
        mt.to_torch(mt.Session(Block(lambda self, F, x: Reversal()(x)), {"data": (2, 3)}, trace=False))


def test_a_hybridized_lenet_in_numpy_mode(tmp_path):
    mx.npx.set_np()
    try:
        centre = nn.HybridLambda(lambda F, x: F.np.tanh(x - x.mean()).reshape(-1, 4) / 2)
        block = sequential(nn.Conv2D(3, 3, activation="sigmoid"), nn.AvgPool2D(), nn.Dense(4), centre, nn.Dense(2))
        block.initialize(mx.init.Normal(0.5))
        block.hybridize()
        session = mt.Session(block, {"data": (2, 1, 8, 8)})
        for module in (mt.to_torch(session), from_source(session, tmp_path)):
            assert isinstance(module[0], torch.nn.Conv2d)
            assert_predicts(module, session, batch_of(data=(3, 1, 8, 8)))
    finally:
        mx.npx.reset_np()


def test_a_new_symbol_block_with_negative_variances_predicts_as_in_mxnet(tmp_path):
    data = mx.sym.var("data")
    features = mx.sym.Activation(mx.sym.BatchNorm(mx.sym.FullyConnected(data, num_hidden=40)), "relu")
    block = Block(lambda self, F, x: self.features(x).softmax(), features=mx.gluon.SymbolBlock(features, data))
    block.initialize()
    block(mx.nd.ones((2, 4)))
    session = mt.Session(block, {"data": (2, 4)})
    assert min(array.asnumpy().min() for name, array in session.params.items() if name.endswith("var")) < -0.01
    module = from_source(session, tmp_path)
    assert module(torch.ones(2, 4)).isfinite().all()
    assert_predicts(module, session, batch_of(data=(3, 4)))


def test_an_export_leaves_the_block_as_it_was():
    block, seen = sequential(nn.Dense(2)), []
    session = mt.Session(block, {"data": (2, 3)})
    block[0].register_forward_hook(lambda _, inputs, output: seen.append(output.asnumpy()))
    mt.to_torch(session, verify=False)
    assert not seen and "forward" not in vars(block)
    block(mx.nd.ones((1, 3)))
    assert len(seen) == 1


@st.composite
def blocks(draw, made=None, depth=0):
    """Trees of blocks from 3 features to 3, in which blocks and weights are shared, and tensors leak."""
    made = [] if made is None else made
    kinds = ["dense", "relu", "norm", "nothing", "scale"] * (depth > 0) + ["again", "tied"] * bool(made)
    kind = draw(st.sampled_from(kinds + ["sequential", "residual", "twice", "branch", "leak"] * (depth < 3)))

    def child():
        return draw(blocks(made, depth + 1))

    def leak(self, F, x):
        self.inner(x)
        return self.inner.kept * self.other(x)

    def keep(self, F, x):
        self.kept = self.child(x).tanh()
        return x

    factor, dense = draw(st.integers(2, 3)), [block for block in made if isinstance(block, nn.Dense)]
    block = {
        "dense": lambda: nn.Dense(3, draw(st.sampled_from([None, "tanh"])), in_units=3),
        "relu": lambda: nn.Activation("softrelu"),
        "norm": lambda: nn.BatchNorm(in_channels=3, epsilon=0.1, scale=factor == 2),
        "nothing": lambda: nn.Dropout(0),
        "scale": lambda: Block(lambda self, F, x: 1 - x / factor),
        "again": lambda: draw(st.sampled_from(made)),
        "tied": lambda: nn.Dense(3, in_units=3, params=dense[0].params if dense else None),
        "sequential": lambda: sequential(*[child() for _ in range(factor)]),
        "residual": lambda: Block(lambda self, F, x: x - self.body(x) * factor, body=child()),
        "twice": lambda: Block(lambda self, F, x: self.body(self.body(x) + 1), body=child()),
        "branch": lambda: Block(
            lambda self, F, x: (self.a if mx.autograd.is_training() else self.b)(x), a=child(), b=child()
        ),
        "leak": lambda: Block(leak, inner=Block(keep, child=child()), other=child()),
    }[kind]()
    made.append(block)
    return block


@given(blocks())
def test_random_trees_predict_and_train_as_in_gluon(tree):
    block = sequential(nn.Dense(3, in_units=3), tree)
    session = session_of(block, {"data": (2, 3)}, trace=False)
    module, batch = mt.to_torch(session, verify=False), batch_of(data=(5, 3))
    assert_predicts(module, session, batch)
    assert_trains_alike(module, block, batch["data"])
