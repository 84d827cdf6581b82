import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn, rnn
from nets import CONTEXT, assert_close, batch, batches, softmax, values

import mxtrain as mt


@pytest.fixture(autouse=True)
def on_the_context(context):
    """Blocks and arrays that the tests make by themselves go where the Sessions are."""
    with mx.Context(context):
        yield


def stack(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def dense():
    return stack(nn.Dense(8, activation="tanh"), nn.Dense(3))


def lenet():
    return stack(
        nn.Conv2D(20, 5, activation="tanh"),
        nn.MaxPool2D(),
        nn.Conv2D(50, 5, activation="tanh"),
        nn.MaxPool2D(),
        nn.Dense(500, activation="tanh"),
        nn.Dense(3),
    )


def tied():
    first = nn.Dense(5, activation="tanh", in_units=5)
    first.weight.lr_mult, first.bias.wd_mult = 0.5, 0
    return stack(first, nn.BatchNorm(), nn.Dense(5, params=first.params), nn.Dense(3))


def session(net, shape=(4, 5), **options):
    options = {"loss": gluon.loss.SoftmaxCrossEntropyLoss(), "optimizer": mt.SGD(0.1), "context": CONTEXT, **options}
    return mt.Session(net, {"data": shape}, **options)


def arrays(net):
    return values(mt.params.named_arrays(net, tagged=True))


def trainer_steps(net, data, optimizer, loss=None, **settings):
    trainer, loss = (
        gluon.Trainer(net.collect_params(), optimizer, settings),
        loss or gluon.loss.SoftmaxCrossEntropyLoss(),
    )
    for x, y in data:
        with mx.autograd.record():
            losses = loss(net(mx.nd.array(x)), mx.nd.array(y))
        losses.backward()
        trainer.step(len(x))
        yield losses.mean().asscalar()


def twin_of(net, make, x):
    twin = make()
    twin.initialize()
    twin(mx.nd.array(x))
    mt.copy_params(net, twin)
    return twin


def weights_of(net):
    return np.concatenate([array.ravel() for name, array in arrays(net).items() if name.endswith("weight")])


# In ResNet-18, rounding moves values across ReLU's kink. With the inputs' last bit changed, Trainer's own losses differ
# by up to 4e-4 within ten steps, and its weights by 3% of the distance that they moved.
@pytest.mark.parametrize(
    ("make", "shape", "rate", "tolerance"),
    [
        (lenet, (1, 28, 28), 0.02, 1e-4),
        (tied, (5,), 0.02, 1e-4),
        (lambda: stack(rnn.LSTM(6, 2, layout="NTC", bidirectional=True), nn.Dense(3)), (7, 4), 0.1, 1e-4),
        (lambda: stack(rnn.GRU(6, layout="NTC"), nn.Dense(3)), (7, 4), 0.1, 1e-4),
        (lambda: gluon.model_zoo.vision.resnet18_v1(classes=3), (3, 32, 32), 1e-5, 1e-3),
    ],
    ids=["lenet", "shared", "lstm", "gru", "resnet18"],
)
def test_ten_steps_agree_with_trainer(make, shape, rate, tolerance):
    net, data = make(), batches(10, 8, shape=shape)
    trained = session(net, (8, *shape), optimizer=mt.SGD(rate, 0.9, wd=0.01))
    twin, start = twin_of(net, make, data[0][0]), weights_of(net)
    expected = list(trainer_steps(twin, data, "sgd", learning_rate=rate, momentum=0.9, wd=0.01))
    assert [trained.step(item).loss for item in data] == pytest.approx(expected, abs=tolerance)
    assert_close(arrays(net), arrays(twin), tolerance)
    assert abs(weights_of(net) - start).max() > 5e-4
    moved = np.linalg.norm(weights_of(twin) - start)
    assert np.linalg.norm(weights_of(net) - weights_of(twin)) < 0.1 * moved
    np.testing.assert_allclose(trained.predict(data[0][0])[0], net(mx.nd.array(data[0][0])).asnumpy(), atol=1e-4)


def test_the_block_and_its_files_see_the_training(tmp_path):
    net = dense()
    net.initialize(mx.init.Constant(0.25))
    net.hybridize()
    trained = session(net)
    assert (arrays(net)["0.weight"] == 0.25).all()
    net.save_parameters(str(tmp_path / "start.params"))
    start = trained.predict(batch()[0])[0]
    trained.step(batch())
    assert not np.allclose(net(mx.nd.array(batch()[0])).asnumpy(), start)
    net.load_parameters(str(tmp_path / "start.params"))
    np.testing.assert_array_equal(trained.predict(batch()[0])[0], start)


def test_dropout_acts_in_training_only():
    trained = session(stack(nn.Dense(50), nn.Dropout(0.5)))
    assert 0.3 < (trained.step(batch()).outputs[0] == 0).mean() < 0.7
    assert trained.predict(batch()[0])[0].all()


@pytest.mark.parametrize(
    "harm",
    [
        lambda net: net.cast("float64"),
        lambda net: net.collect_params().reset_ctx(mx.cpu(1)),
        lambda net: net.initialize(force_reinit=True),
    ],
    ids=["cast", "reset_ctx", "force_reinit"],
)
def test_broken_sharing_is_noticed(harm):
    net = dense()
    trained = session(net)
    harm(net)
    for call in (trained.step, trained.predict):
        with pytest.raises(mt.InputError, match="no longer shares memory"):
            call(batch())


def test_to_takes_the_block_along():
    net = dense()
    trained = session(net).to("cpu:1")
    trained.step(batch())
    np.testing.assert_allclose(
        net(mx.nd.array(batch()[0], mx.cpu(1))).asnumpy(), trained.predict(batch()[0])[0], atol=1e-6
    )


def test_later_changes_to_parameters_count():
    net = dense()
    trained = session(net, frozen="1.bias")
    trained.step(batch())
    net[0].weight.lr_mult, net[0].bias.grad_req, before = 0, "null", arrays(net)
    trained.step(batch())
    assert [name for name, array in arrays(net).items() if (array != before[name]).any()] == ["1.weight"]
    assert net[0].bias.name not in trained.grads


class Peeking(nn.HybridBlock):
    def hybrid_forward(self, F, x):
        return x * x.shape[0]


@pytest.mark.parametrize(
    ("net", "reason"), [(Peeking(), "no attribute 'shape'"), (nn.Sequential(), "not a HybridBlock")]
)
def test_an_untraceable_block_says_why_if_a_trace_is_demanded(net, reason):
    with pytest.raises(mt.InputError, match=f"can't be traced.*{reason}.*Without trace=True"):
        session(net, trace=True)


def test_a_block_without_a_loss_predicts_and_scores_but_does_not_train():
    with pytest.raises(mt.InputError, match="no loss head.*loss="):
        session(dense(), loss=None).step(batch())
    scorer, (x, y) = session(dense(), loss=None, optimizer=None), batch(9)
    assert scorer.evaluate([(x, y)], mt.Accuracy())["accuracy"] == (scorer.predict(x)[0].argmax(1) == y).mean()


def test_a_label_that_gluon_would_clamp_is_refused():
    with pytest.raises(mt.InputError, match="label holds 3.0 at row 1"):
        session(dense()).step((batch()[0], [0, 3, 1, 1]))


class Pair(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.shared, self.unused = nn.Dense(3), nn.Dense(2, in_units=2)

    def hybrid_forward(self, F, left, right):
        return self.shared(left), self.shared(right)


def test_several_inputs_and_outputs_reach_a_loss_function():
    trained = mt.Session(
        Pair(),
        {"left": (4, 5), "right": (4, 5)},
        labels=["target"],
        loss=lambda a, b, y: ((a - b).sum(axis=1) - y) ** 2,
        optimizer=mt.SGD(0.01),
        context=CONTEXT,
    )
    (left, y), (right, _) = batches(2)
    a, b = trained.predict((left, right))
    assert trained.step((left, right, y)).loss == pytest.approx((((a - b).sum(1) - y) ** 2).mean(), rel=1e-5)
    assert len(trained.params) == 4
    assert len(trained.grads) == 2


def test_float64_and_an_explicit_rescale_grad():
    net, data = dense(), [(x, np.eye(3)[y.astype(int)]) for x, y in batches(3)]
    net.initialize()
    net(mx.nd.array(data[0][0]))
    twin = twin_of(net, dense, data[0][0])
    net.cast("float64")
    trained = session(net, loss=gluon.loss.L2Loss(), optimizer=mt.SGD(0.1, rescale_grad=0.25))
    list(trainer_steps(twin, data, "sgd", gluon.loss.L2Loss(), learning_rate=0.1))
    assert {trained.step(item).outputs[0].dtype for item in data} == {np.dtype("float64")}
    assert_close(arrays(net), arrays(twin))


@pytest.mark.parametrize("multiple", [1, 8])
def test_padding_reaches_neither_loss_nor_gradient(multiple):
    def tagger():
        return stack(nn.Embedding(9, 4), rnn.LSTM(5, layout="NTC"), nn.Dense(3, flatten=False))

    rng = np.random.default_rng(0)
    items = [(rng.integers(9, size=n), rng.integers(3, size=n)) for n in (2, 5, 3)]
    net = tagger()
    trained = session(net, (3, 5), optimizer=mt.SGD(1.0), default_initializer=mx.init.Uniform(0.5))
    twin = twin_of(net, tagger, items[0][0][None])
    with mx.autograd.record():
        logits = mx.nd.concat(*(twin(mx.nd.array(x[None]))[0] for x, _ in items), dim=0)
        tags = np.concatenate([y for _, y in items])
        loss = gluon.loss.SoftmaxCrossEntropyLoss()(logits, mx.nd.array(tags))
    loss.backward()
    gluon.Trainer(twin.collect_params(), "sgd", {"learning_rate": 1.0}).step(len(tags))

    [padded] = mt.Dataset.from_list(items).batch_by_length(max_items=3, multiple=multiple)
    metric = mt.CrossEntropy(from_logits=True)
    expected = -np.log(softmax(logits.asnumpy())[range(10), tags]).mean()
    assert [trained.step(padded, metrics=metric).loss, metric.get()[1]] == pytest.approx([expected] * 2, rel=1e-5)
    assert_close(arrays(net), arrays(twin))


class Branching(nn.Dense):
    def hybrid_forward(self, F, x, weight, bias):
        logits = super().hybrid_forward(F, x, weight, bias)
        return logits if mx.autograd.is_training() else F.softmax(logits)


def test_a_block_trains_its_training_branch_and_predicts_with_the_other():
    trained = session(Branching(3))
    probabilities = trained.predict(batch()[0])[0]
    np.testing.assert_allclose(softmax(trained.step(batch()).outputs[0]), probabilities, atol=1e-6)


def test_a_second_label_does_not_become_a_sample_weight_unasked():
    with pytest.raises(mt.InputError, match="second label as a sample weight"):
        mt.Session(Pair(), {"left": (4, 5), "right": (4, 5)}, labels=["y", "z"], loss=gluon.loss.L2Loss())


def test_a_label_of_weight_zero_may_be_anything():
    (x, y), weights = batch(), np.array([[1], [1], [0], [1]])
    losses = [
        session(dense(), labels=["y", "w"]).step((x, labels, weights)).loss for labels in (y, [*y[:2], 255, y[3]])
    ]
    assert losses[0] == losses[1]


def test_an_embedding_with_sparse_gradients_trains_like_a_dense_one():
    nets = [stack(nn.Embedding(9, 4, sparse_grad=sparse), nn.Dense(3)) for sparse in (True, False)]
    for net in nets:
        session(net).step((np.arange(20).reshape(4, 5) % 9, batch()[1]))
    assert_close(*map(arrays, nets))


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_a_fresh_symbol_block_starts_its_batch_norm_as_the_identity():
    net = gluon.SymbolBlock(mx.sym.BatchNorm(mx.sym.var("data"), fix_gamma=False, eps=1e-9), mx.sym.var("data"))
    np.testing.assert_allclose(session(net).predict(batch()[0])[0], batch()[0], rtol=1e-5)


@pytest.mark.parametrize("trace", [True, False])
def test_a_block_without_a_loss_makes_a_training_pass_without_a_label(trace):
    net = nn.HybridSequential()
    net.add(nn.BatchNorm(epsilon=1e-9))
    session = mt.Session(net, {"x": (2, 1)}, optimizer=mt.SGD(), trace=trace)
    np.testing.assert_allclose(session.step(np.array([[3.0], [7]]), update=False).outputs[0], [[-1], [1]], 1e-4)
    with pytest.raises(mt.InputError, match="no loss head"):
        session.step(np.ones((2, 1)))
