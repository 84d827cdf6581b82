"""Blocks that have no faithful graph, against plain Trainer loops."""

import logging
import random

import mxnet as mx
import numpy as np
import pytest
from contract import CROSS_ENTROPY, arrays, dense, normed, stack, trainer_steps, twin_of
from mxnet import gluon, npx
from mxnet.gluon import nn, rnn
from nets import assert_close, batch, batches, softmax

import mxtrain as mt


def session(net, shape=(4, 5), **options):
    return mt.Session(net, {"data": shape}, **{"loss": CROSS_ENTROPY(), "optimizer": mt.SGD(0.1, 0.9), **options})


def plain(*layers):
    net = nn.Sequential()
    net.add(*layers)
    return net


def around(function):
    """A HybridBlock with a function between two layers."""
    return lambda: stack(nn.Dense(6, activation="tanh"), nn.HybridLambda(function), nn.Dense(3))


class Halved(mx.autograd.Function):
    def forward(self, x):
        return x.copy()

    def backward(self, above):
        return above / 2


def paused(F, h):
    with mx.autograd.pause():
        scale = F.abs(h)
    return h * scale


def selected(F, h):
    return F.broadcast_add(h, F.contrib.boolean_mask(h, F.max(h, axis=1) > -9).mean(axis=0, keepdims=True))


class Unrolled(nn.Block):
    def __init__(self):
        super().__init__()
        self.cell, self.out = rnn.LSTMCell(4), nn.Dense(3)

    def forward(self, x):
        return self.out(self.cell.unroll(x.shape[1], x.expand_dims(2), merge_outputs=False)[0][-1])


UNTRACEABLE = {
    "sequential": (lambda: plain(nn.Dense(6), nn.BatchNorm(), nn.Dense(3)), "not a HybridBlock"),
    "first row": (around(lambda F, h: h - h[0]), r"x\[0\] is the first output"),
    "shape": (around(lambda F, h: h / h.shape[1]), "no attribute 'shape'"),
    "value": (around(lambda F, h: h * 2 if h.sum().asscalar() > 0 else -h), "asscalar"),
    "function": (around(lambda F, h: Halved()(h)), "on Symbols raised"),
    "pause": (around(paused), r"such as pause\(\)"),
    "selection": (lambda: stack(nn.Dense(3), nn.HybridLambda(selected)), "depends on the data's values"),
    "selection inside": (around(selected), "still unknown"),
    "unrolled": (Unrolled, "not a HybridBlock"),
}


@pytest.mark.parametrize("kind", UNTRACEABLE)
def test_it_trains_as_under_trainer_and_says_once_why_it_is_not_traced(kind, caplog):
    (make, reason), data = UNTRACEABLE[kind], batches(6)
    with pytest.raises(mt.MXTrainError, match=reason):
        session(make(), trace=True)
    net = make()
    trained = session(net)
    twin = twin_of(net, make, data[0][0])
    expected = trainer_steps(twin, data, "sgd", learning_rate=0.1, momentum=0.9)
    assert [trained.step(item).loss for item in data] == pytest.approx(expected, abs=1e-5)
    assert_close(arrays(net), arrays(twin))
    [line] = [record.getMessage() for record in caplog.records if record.name.startswith("mxtrain")]
    assert "runs under autograd" in line and "faster" in line and not trained.traced


@pytest.mark.parametrize("rows", [1, 4])
def test_a_wrong_trace_is_found_behind_ids_a_layer_of_zeros_and_a_single_row(rows):
    net = stack(nn.Embedding(50, 4), nn.HybridLambda(lambda F, h: h - h[0]), nn.Dense(3, weight_initializer="zeros"))
    assert not session(net, (rows, 5)).traced


def test_a_loss_with_a_wrong_trace_is_found():
    trained = session(dense(), loss=lambda out, y: (out - out[0] - y) ** 2)
    x, y = batch()[0], np.ones((4, 3))
    [out] = trained.predict(x)
    assert trained.step((x, y)).loss == pytest.approx(((out - out[0] - y) ** 2).sum(1).mean(), rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda F, h: h + F.random.normal_like(h), lambda F, h: F.split(h, 2, axis=1)[0]],
    ids=["random", "split"],
)
def test_a_faithful_block_keeps_the_executors(function, caplog):
    with caplog.at_level(logging.INFO, "mxtrain"):
        assert session(around(function)()).traced
    assert not caplog.records


@pytest.mark.parametrize("trace", [None, False])
def test_making_a_session_leaves_no_mark(trace):
    net = stack(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Dense(3))
    net.initialize()
    with mx.autograd.train_mode():  # Inference would leave the weights in oneDNN's layout.
        net(mx.nd.ones((4, 8, 5, 5)))
    before = arrays(net)
    session(net, (4, 8, 5, 5), trace=trace)
    assert_close(arrays(net), before, 0)
    assert not net[2].weight.grad().asnumpy().any()
    net[0].weight.data()[:] = before["0.weight"]


def test_wrong_shapes_are_reported_by_the_graph_and_initialize_nothing():
    net = stack(nn.Dense(4), nn.Conv2D(2, 3))
    with pytest.raises(mt.ShapeError, match="Convolution"):
        session(net)
    with pytest.raises(RuntimeError, match="has not been initialized"):
        net[0].bias.data()


def test_a_loss_in_ndarray_operators_that_reads_a_shape():
    def loss(logits, y):
        return -mx.nd.pick(mx.nd.log_softmax(logits), y).sum() / y.shape[0]

    net, data = dense(), batches(4)
    trained = session(net, loss=loss)
    twin = twin_of(net, dense, data[0][0])
    expected = trainer_steps(twin, data, "sgd", learning_rate=0.1, momentum=0.9)
    assert [trained.step(item).loss for item in data] == pytest.approx(expected, abs=1e-5)
    assert_close(arrays(net), arrays(twin))


def test_a_loss_that_mixes_sum_and_mean_is_not_accumulated():
    trained = session(dense(), loss=lambda out, y: (out**2).sum() + 9 * (out**2).mean(), accumulate=2, trace=False)
    with pytest.raises(mt.InputError, match="mixes a sum"):
        trained.step(batch())


class Switch(nn.Block):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Dense(3), nn.Dense(3)

    def forward(self, x):
        return self.rare(x) if x[0, 0].asscalar() == 7 else self.usual(x)


def test_only_the_branch_taken_is_updated_and_a_late_layer_is_trained_too():
    net, (x, y) = Switch(), batch()
    trained = session(net)
    trained.step((x, y))
    before, x[0, 0] = net.usual.weight.data().asnumpy(), 7
    [logits] = trained.step((x, y)).outputs
    np.testing.assert_array_equal(net.usual.weight.data().asnumpy(), before)
    expected = -0.1 * (softmax(logits) - np.eye(3)[y.astype(int)]).mean(0)
    np.testing.assert_allclose(net.rare.bias.data().asnumpy(), expected, atol=1e-6)


class Dropped(gluon.Parameter):
    """Like GluonNLP's weight drop, with a mask that the test knows."""

    def data(self, ctx=None):
        data = super().data(ctx)
        return data * (mx.nd.arange(5) % 2) if mx.autograd.is_training() else data


def test_a_parameter_that_computes_its_data_is_not_traced_away():
    def make():
        layer = nn.Dense(3, in_units=5)
        layer.weight.__class__ = Dropped
        return layer

    net, data = make(), batches(3)
    trained = session(net)
    twin = twin_of(net, make, data[0][0])
    trainer_steps(twin, data, "sgd", learning_rate=0.1, momentum=0.9)
    for item in data:
        trained.step(item)
    assert_close(arrays(net), arrays(twin))


class Nested(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layer = nn.Dense(3)

    def hybrid_forward(self, F, pair):
        left, right = map(self.layer, pair)
        return left, [right, left + right]


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    "loss",
    [
        lambda left, right, both, y: (both - y) ** 2,
        lambda left, rest, y: (rest[1] - y) ** 2,
        lambda outputs, y: (outputs[1][1] - y) ** 2,
    ],
    ids=["flat", "top level", "whole"],
)
def test_nested_batches_and_outputs(loss, trace):
    trained = mt.Session(Nested(), {"pair": [(4, 5), (4, 5)]}, loss=loss, optimizer=mt.SGD(0), trace=trace)
    pair, y = (batch()[0], batch(seed=1)[0]), np.ones((4, 3))
    left, right, both = trained.predict([pair])
    np.testing.assert_allclose(left + right, both, atol=1e-6)
    for given in ((pair, y), {"pair": pair, "label": y}):
        assert trained.step(given).loss == pytest.approx(((both - y) ** 2).sum(1).mean(), rel=1e-5)


class Yolo(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.layer = nn.Dense(5)

    def hybrid_forward(self, F, x, *targets):
        if targets and not mx.autograd.is_training():
            raise TypeError("inference takes one input")
        return F.square(self.layer(x) - targets[0]) if mx.autograd.is_recording() else self.layer(x)


@pytest.mark.parametrize("trace", [True, False])
def test_a_block_may_refuse_its_targets_outside_training(trace):
    net, (x, target) = Yolo(), (batch()[0], batch(seed=1)[0])
    net.hybridize()
    inputs = {"x": (4, 5), "target": (4, 5)}
    trained = mt.Session(net, inputs, labels=[], loss=lambda each: each, optimizer=mt.SGD(0.1), trace=trace)
    for given in (x, (x, target)):
        expected = ((trained.predict(given)[0] - target) ** 2).sum(1).mean()
        assert trained.step((x, target)).loss == pytest.approx(expected, rel=1e-5)


def test_a_block_that_only_predicts_is_traced_without_its_targets():
    net, x = Yolo(), batch()[0]
    server = mt.Session(net, {"x": (4, 5)})
    assert server.traced
    np.testing.assert_allclose(server.predict(x)[0], net(mx.nd.array(x)).asnumpy(), atol=1e-6)


class Weighted(gluon.loss.L2Loss):
    def forward(self, pred, label, length):
        return super().forward(pred, label, length.reshape((-1, 1)))


def test_a_loss_that_overrides_forward_gets_the_first_output_and_its_labels():
    net = plain(nn.Dense(3), nn.Lambda(lambda h: (h, [h * 2])))
    trained, x = session(net, loss=Weighted(), labels=["y", "length"]), batch()[0]
    expected = (trained.predict(x)[0] ** 2).mean(1) / 2 * np.arange(4)
    assert trained.step((x, np.zeros((4, 3)), np.arange(4))).loss == pytest.approx(expected.mean(), rel=1e-5)


def test_a_frozen_symbol_block_inside_a_plain_block_uses_its_statistics():
    body = gluon.SymbolBlock(mx.sym.BatchNorm(mx.sym.var("data"), name="norm"), mx.sym.var("data"))
    trained, (x, y) = session(plain(body, nn.Dense(3)), frozen="norm"), batch()
    [predicted] = trained.predict(x)
    np.testing.assert_allclose(trained.step((x, y)).outputs[0], predicted, atol=1e-6)
    assert not trained.params["norm_moving_mean"].asnumpy().any()


class ScratchNorm(nn.Block):
    def __init__(self):
        super().__init__()
        self.mean = mx.nd.zeros(1)

    def forward(self, x):
        if mx.autograd.is_training():
            self.mean = (self.mean + x.mean().detach()) / 2
            return x - x.mean()
        return x - self.mean


def test_a_hand_written_batch_norm_learns_from_training_batches_alone():
    net, (x, y) = plain(ScratchNorm(), nn.Dense(3)), batch()
    trained = session(net)
    trained.step((x + 8, y))
    expected = -np.log(softmax(trained.predict(x)[0])[range(4), y.astype(int)]).mean()
    assert trained.evaluate([(x, y)], mt.Loss())["loss"] == pytest.approx(expected, rel=1e-5)
    assert net[0].mean.asscalar() == pytest.approx((x + 8).mean() / 2, rel=1e-5)


def test_an_error_in_a_pass_names_its_layer():
    net = plain(
        nn.Dense(3),
        nn.Lambda(lambda h: h.take(h[:, 0] * 0 + 9, mode="raise"), prefix="choose_"),
        nn.Dense(3, in_units=3),
    )
    net[0].weight.shape = (3, 5)
    with pytest.raises(mt.MXTrainError, match=r"Layer 'choose_fwd' \(Lambda\) failed"):
        session(net).step(batch())


def test_what_needs_a_graph_says_so():
    trained = session(normed(), trace=False)
    with pytest.raises(mt.InputError, match="needs a graph.*trace=True"):
        trained.symbol.list_outputs()
    assert "83 parameters (83 trainable, 0 frozen), 16 auxiliary values" in trained.summary()


@pytest.fixture
def numpy_mode():
    npx.set_np()
    yield
    assert npx.is_np_array() and npx.is_np_shape()
    npx.reset_np()


@mx.init.register
class Two(mx.init.Initializer):
    def _init_weight(self, _, array):
        array[()] = 2


class Tempered(nn.Block):
    def __init__(self):
        super().__init__()
        self.body = plain(nn.Dense(6), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(3))
        self.temperature = self.params.get("temperature", shape=(), init=Two())

    def forward(self, x):
        return self.body(x) / self.temperature.data(x.ctx)


def numpy_entropy(logits, y):
    return -npx.log_softmax(logits)[mx.np.arange(len(y)), y]


@pytest.mark.parametrize("context", ["cpu", "cpu:1"])
@pytest.mark.parametrize("loss", [CROSS_ENTROPY, lambda: numpy_entropy], ids=["gluon", "function"])
def test_numpy_mode_trains_as_under_trainer(loss, context, numpy_mode):
    net, twin, data = Tempered(), Tempered(), batches(5)
    trained = session(net, loss=loss(), context=context)
    twin.initialize()
    twin(mx.np.array(data[0][0]))
    mt.copy_params(net, twin)
    trainer = gluon.Trainer(twin.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9})
    for x, y in data:
        x, y = mx.np.array(x), mx.np.array(y, "int32")
        with mx.autograd.record():
            each = loss()(twin(x), y)
        each.backward()
        trainer.step(4)
        assert trained.step((x, y)).loss == pytest.approx(float(each.mean()), rel=1e-5)
    np.testing.assert_allclose(trained.predict(x)[0], twin(x).asnumpy(), atol=1e-5)
    assert float(net.temperature.data()) == pytest.approx(float(twin.temperature.data())) != 2


def test_numpy_mode_throughout_a_run(numpy_mode, tmp_path):
    x, y = batch(18)
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(mx.np.array(x), mx.np.array(y)), 4)
    ends = []
    for folder, stops in (("whole", [3]), ("broken", [1, 3])):
        for epochs in stops:
            trained = session(plain(Tempered(), nn.Dropout(0.2)), optimizer=mt.Adam(0.01), accumulate=2)
            monitor = mt.Monitor(2, check_finite=True)
            history = mt.fit(
                trained,
                loader,
                epochs=epochs,
                metrics=[mt.CrossEntropy(from_logits=True), mx.metric.Accuracy()],
                validation=mt.Dataset.from_arrays(x, y).batch(9),
                monitor=monitor,
                checkpoints=mt.Checkpoints(tmp_path / folder, every=2),
                callbacks=mt.EarlyStopping(patience=9),
                progress=False,
            )
        ends.append(trained.predict(x)[0])
    np.testing.assert_array_equal(*ends)
    assert history["validation accuracy"][-1] > 0 and {"gradient", "update"} <= {r.kind for r in monitor.records}
    mt.save_params(trained, tmp_path / "net.params")
    fresh = session(plain(Tempered(), nn.Dropout(0.2)), params=mt.load_params(tmp_path / "net.params"))
    np.testing.assert_array_equal(fresh.predict(x)[0], ends[0])


def test_a_symbol_trains_the_same_in_numpy_mode(request):
    import nets

    net = nets.mlp(norm=True, dropout=0.5)
    expected = nets.session(net)
    expected.step(batch())
    request.getfixturevalue("numpy_mode")
    trained = nets.session(net)
    trained.step([mx.np.array(array) for array in batch()])
    assert_close(trained, expected, 0)


class Counting(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def hybrid_forward(self, F, h):
        self.calls += 1
        return h if self.calls < 9 else -h


class Remembering(nn.HybridBlock):
    last = None

    def hybrid_forward(self, F, h):
        self.last = h if self.last is None else h + F.BlockGrad(self.last)
        return self.last


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Counting, "changes calls"),
        (Remembering, "keeps a state"),
        (lambda: nn.HybridLambda(lambda F, h: h if np.random.rand() < 0.99 else -h), "random numbers in Python"),
        (lambda: nn.HybridLambda(lambda F, h: h if random.random() < 0.99 else -h), "random numbers in Python"),
        (lambda: nn.HybridLambda(lambda F, h: h - h[0] + F.random.normal_like(h)), "other results"),
    ],
)
def test_python_code_that_a_graph_would_run_only_once_is_found(layer, reason):
    net = stack(nn.Dense(3), layer())
    with pytest.raises(mt.InputError, match=reason):
        session(net, trace=True)
    assert not session(net).traced
    assert not getattr(net[1], "calls", 0) and getattr(net[1], "last", None) is None


def test_a_loss_reads_the_tensor_that_the_block_has_kept_in_this_pass():
    class Keeping(nn.HybridBlock):
        def hybrid_forward(self, F, h):
            self.kept = F.Dropout(h, 0.5)
            return self.kept

    net = stack(nn.Dense(8), Keeping())
    trained = session(net, loss=lambda out, _: (out - net[1].kept) ** 2)
    assert trained.traced and trained.step(batch(), metrics=mt.Accuracy()).loss == 0


class Averaging(nn.Block):
    """Halves its input in place, and keeps a running sum in one of several places."""

    def __init__(self, place):
        super().__init__()
        self.place, self.array, self.items = place, mx.nd.zeros(5), {"sums": [mx.nd.zeros(5)]}
        self.stored = self.params.get("stored", shape=(5,), init="zeros", grad_req="null")

    def forward(self, x):
        with mx.autograd.pause():
            x *= 0.5
            if self.place == "list":
                self.items["sums"][0] = self.items["sums"][0] + x.mean(0)
            elif self.place == "array":
                self.array += x.mean(0)
            else:
                self.stored.set_data(self.stored.data() + x.mean(0))
        return x + self.items["sums"][0] + self.array + self.stored.data()


@pytest.mark.parametrize("place", ["list", "array", "parameter"])
def test_trial_calls_leave_the_batch_and_the_blocks_own_state_alone(place):
    trained, (x, y) = session(plain(Averaging(place), nn.Dense(5)), loss=lambda out, _: out.sum(1)), batch()
    weight = trained.block[1].weight.data().asnumpy()
    [out] = trained.step((mx.nd.array(x), y)).outputs
    np.testing.assert_allclose(out, (x + x.mean(0)) / 2 @ weight.T, atol=1e-6)


@pytest.mark.parametrize("place", ["list", "array", "parameter"])
def test_a_refused_step_leaves_the_blocks_own_state_as_it_was(place):
    def make():
        return session(plain(Counting(), Averaging(place), nn.Dense(3)))

    trained, undisturbed, (x, y) = make(), make(), batch()
    for model in (trained, undisturbed):
        model.step((x, y))
    with pytest.raises(mt.InputError, match="label holds 7"):
        trained.step((x + 1, y * 0 + 7))
    with pytest.raises(ZeroDivisionError):
        trained.step((x + 2, y), metrics=mx.metric.CustomMetric(lambda *_: 1 / 0))
    trained.step((x + 3, y), update=False)
    assert trained.block[0].calls == 1
    np.testing.assert_array_equal(*(model.step((x, y)).outputs[0] for model in (trained, undisturbed)))


def test_a_block_that_writes_into_a_parameter_is_refused_on_several_contexts():
    net = plain(Averaging("parameter"), nn.Dense(3))
    with pytest.raises(mt.InputError, match="writes into averaging.*_stored"):
        session(net, context=["cpu:0", "cpu:1"], reduction="mean").step(batch())
    assert not net[0].stored.data().asnumpy().any()


@pytest.mark.parametrize("context", ["cpu", ["cpu:0", "cpu:1"]], ids=["one", "two"])
def test_an_id_out_of_range_is_refused_in_a_plain_block(context):
    net = plain(nn.Embedding(5, 1, prefix="table_"))
    trained = session(net, (2,), loss=lambda out, _: out, context=context)
    before = arrays(net)
    with pytest.raises(mt.InputError, match="data holds 999.0 at row 1, but layer 'table' takes.* 0 to 4"):
        trained.step(([0, 999], [0, 0]))
    assert_close(arrays(net), before, 0)


def test_ids_are_checked_as_the_layer_gets_them():
    def less_one(x):
        with mx.autograd.pause():
            x -= 1
        return x

    trained = session(plain(nn.Lambda(less_one), nn.Embedding(5, 1)), (2,), loss=lambda out, _: out)
    trained.step(([1, 5], [0, 0]))
    with pytest.raises(mt.InputError, match="holds 5.0 at row 1"):
        trained.step(([1, 6], [0, 0]))


def test_a_generator_learns_through_a_critic_that_its_loss_calls():
    generator, critic, (x, y) = nn.Dense(5), dense(), batch()
    session(critic)
    trained, before = session(generator, loss=lambda fake, y: CROSS_ENTROPY()(critic(fake), y)), arrays(critic)
    with mx.autograd.record():
        loss = CROSS_ENTROPY()(critic(generator(mx.nd.array(x))), mx.nd.array(y)).mean()
    loss.backward()
    expected = (generator.weight.data() - 0.1 * generator.weight.grad()).asnumpy()
    trained.step((x, y))
    np.testing.assert_allclose(generator.weight.data().asnumpy(), expected, atol=1e-6)
    assert_close(arrays(critic), before, 0)


@pytest.mark.parametrize("trace", [True, False])
def test_a_step_may_be_taken_inside_the_users_own_recording(trace):
    inside, outside = (session(dense(), trace=trace) for _ in range(2))
    with mx.autograd.record():
        losses = [inside.step(item).loss for item in batches(3)]
        assert mx.autograd.is_recording()
    assert losses == [outside.step(item).loss for item in batches(3)]


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("split", [{"context": ["cpu:0", "cpu:1"]}, {"accumulate": 2}], ids=str)
def test_a_time_major_loss_is_the_same_however_the_batch_is_split(split, trace):
    def loss(out, _):
        return ((out - 1) ** 2).transpose()

    whole, parted, (x, y) = session(dense(), loss=loss), session(dense(), loss=loss, trace=trace, **split), batch()
    parted.set_params(dict(zip(parted.params, whole.params.values())))
    whole.step((x, y))
    for rows in np.split(np.arange(4), split.get("accumulate", 1)):
        parted.step((x[rows], y[rows]))
    assert_close(arrays(parted.block), arrays(whole.block))


def test_a_context_whose_labels_are_all_masked_adds_nothing():
    net, x = nn.Dense(3, flatten=False), np.random.default_rng(0).normal(size=(2, 4, 5))
    trained = session(net, x.shape, trace=False, context=["cpu:0", "cpu:1"])
    y = np.ma.array(np.ones((2, 4)), mask=[[1, 1, 1, 1], [0, 0, 0, 1]])
    probabilities = softmax(trained.predict(x)[0][1, :3])
    assert trained.step((x, y)).loss == pytest.approx(-np.log(probabilities[:, 1]).mean(), rel=1e-5)
    np.testing.assert_allclose(net.bias.grad().asnumpy(), probabilities.mean(0) - [0, 1, 0], atol=1e-6)


def test_a_class_under_use_np_needs_no_first_call():
    @mx.util.use_np
    class Squashed(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = nn.Dense(3)

        def hybrid_forward(self, F, x):
            return F.np.tanh(self.layer(x))

    net, (x, y) = Squashed(), batch()
    trained = session(net)
    trained.step((x, y))
    np.testing.assert_allclose(trained.predict(x)[0], net(mx.np.array(x)).asnumpy(), atol=1e-6)
    assert not npx.is_np_array()


class Doubling(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * 2)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * 2)


@mx.operator.register("doubling_layer")
class DoublingProp(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Doubling()


@pytest.mark.parametrize("trace", [True, False])
def test_a_block_may_end_in_a_custom_operator(trace):
    net, (x, y) = stack(nn.Dense(3), nn.HybridLambda(lambda F, h: F.Custom(h, op_type="doubling_layer"))), batch()
    result = session(net, trace=trace).step((x, y), fetch=f"{net[0].name}_backward")
    expected = 2 * (softmax(result.outputs[0]) - np.eye(3)[y.astype(int)]) / 4
    np.testing.assert_allclose(*result.fetched.values(), expected, atol=1e-6)
    np.testing.assert_allclose(net[0].bias.grad().asnumpy(), expected.sum(0), atol=1e-6)


class OwnGradient(Doubling):
    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], mx.nd.ones_like(in_data[0]) * 2)


@mx.operator.register("doubling_loss")
class OwnGradientProp(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def create_operator(self, *_):
        return OwnGradient()


@pytest.mark.parametrize("trace", [True, False])
def test_a_custom_loss_that_ignores_the_gradient_from_above_is_averaged_too(trace):
    net = nn.Dense(3)
    session(net, trace=trace, loss=nn.HybridLambda(lambda F, h, _: F.Custom(h, op_type="doubling_loss"))).step(batch())
    np.testing.assert_allclose(net.bias.grad().asnumpy(), 2)


@pytest.mark.parametrize(
    ("loss", "columns", "message"),
    [
        (CROSS_ENTROPY(), 6, r"Layer 'first' \(Dense\) failed.*\(3,6\)"),
        (gluon.loss.L2Loss(), 5, r"Layer 'l2loss\d+' \(L2Loss\) failed"),
        (lambda out, _: mx.nd.array(out.asnumpy()), 5, "doesn't depend on any trained parameter"),
        (CROSS_ENTROPY, 5, "Pass an instance"),
    ],
)
def test_common_mistakes_are_named(loss, columns, message):
    with pytest.raises(mt.MXTrainError, match=message):
        session(plain(nn.Dense(3, prefix="first_")), loss=loss).step((np.ones((4, columns)), np.zeros(4)))


def test_a_summed_loss_is_recognised_after_a_first_batch_whose_loss_is_zero():
    net, x = nn.Dense(1, bias_initializer="ones"), np.zeros((4, 5))
    trained = session(net, loss=lambda out, y: (out[:, 0] * y).sum(), trace=False, context=["cpu:0", "cpu:1"])
    assert [trained.step((x, np.full(4, y))).loss for y in (0, 1)] == [0, 4]
    assert net.bias.grad().asscalar() == 4


def test_a_loss_that_reads_a_parameters_value_is_not_traced():
    net = nn.Dense(3, in_units=5)
    net.initialize()
    assert not session(net, loss=lambda out, _: out**2 * net.weight.data().norm().asscalar()).traced


@pytest.mark.parametrize("trace", [True, False])
def test_rescale_grad_leaves_the_reported_loss_alone(trace):
    optimizer = mt.SGD(0.1, rescale_grad=0.25)
    result = session(dense(), loss=lambda out, _: out.reshape((-1,)), optimizer=optimizer, trace=trace).step(batch())
    assert result.loss == pytest.approx(result.outputs[0].mean(), abs=1e-7)


def test_a_gradient_penalty_trains_and_is_evaluated():
    class Critic(nn.Block):
        def __init__(self):
            super().__init__()
            self.weight = self.params.get("weight", shape=(1, 5), init="ones")

        def forward(self, x):
            x.attach_grad()
            score = mx.nd.FullyConnected(x, self.weight.data(), num_hidden=1, no_bias=True)
            [slope] = mx.autograd.grad(score, [x], create_graph=True)
            return slope**2 / 2

    trained = session(Critic(), loss=lambda penalty, _: penalty)
    assert trained.step(batch()).loss == 2.5
    assert trained.evaluate([batch()], mt.Loss())["loss"] == pytest.approx(2.5 * 0.9**2)


def test_two_sessions_on_one_hybridized_block_each_get_their_own_branch():
    net = stack(nn.Dense(3), nn.HybridLambda(lambda F, h: h if mx.autograd.is_training() else F.softmax(h)))
    net.hybridize()
    trained, (x, y) = session(net, trace=False), batch()
    server = mt.Session(net, {"data": (4, 5)}, trace=False)
    for _ in range(3):
        [probabilities] = server.predict(x)
        np.testing.assert_allclose(softmax(trained.step((x, y)).outputs[0]), probabilities, atol=1e-6)
