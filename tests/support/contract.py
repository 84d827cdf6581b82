"""What every runner must do. A test module subclasses `Contract`, and sets the `options` that pick a runner."""

import threading

import mxnet as mx
import nets
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn, rnn
from nets import assert_close, batch, batches, softmax, values

import mxtrain as mt

CROSS_ENTROPY = gluon.loss.SoftmaxCrossEntropyLoss


def stack(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def dense():
    return stack(nn.Dense(8, activation="tanh"), nn.Dense(3))


def normed(dropout=0.0):
    return stack(nn.Dense(8, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"), nn.Dropout(dropout), nn.Dense(3))


def convolutional():
    return stack(nn.Conv2D(8, 3, activation="tanh"), nn.BatchNorm(), nn.MaxPool2D(), nn.Dense(3))


def arrays(net):
    """A block's values under their structural names."""
    return values(mt.params.named_arrays(net, tagged=True))


def twin_of(net, make, *inputs):
    twin = make()
    twin.initialize()
    twin(*map(mx.nd.array, inputs))
    mt.copy_params(net, twin)
    return twin


def trainer_steps(net, data, optimizer, loss=None, **settings):
    """Train with a plain Trainer loop, and return each step's mean loss."""
    trainer, loss, losses = gluon.Trainer(net.collect_params(), optimizer, settings), loss or CROSS_ENTROPY(), []
    for x, y in data:
        with mx.autograd.record():
            each = loss(net(mx.nd.array(x)), mx.nd.array(y))
        each.backward()
        trainer.step(len(x))
        losses.append(each.mean().asscalar())
    return losses


class Recurrent(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = rnn.LSTM(6, layout="NTC", input_size=4), nn.Dense(3)

    def hybrid_forward(self, F, x, state):
        hidden, state = self.lstm(x, state)
        return self.out(hidden), state


class Branching(nn.HybridBlock):
    """Logits in training, and otherwise probabilities."""

    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm(epsilon=1e-9), nn.Dropout(0.5)

    def hybrid_forward(self, F, x):
        logits = self.drop(self.norm(x))
        return logits if mx.autograd.is_training() else F.softmax(logits)


class Detector(nn.HybridBlock):
    """Like YOLO, it takes its targets and returns its loss in training."""

    def __init__(self):
        super().__init__()
        self.body = nn.Dense(5)

    def hybrid_forward(self, F, x, target=None):
        out = self.body(x)
        return F.square(out - target).sum(axis=1) if mx.autograd.is_training() else (out, F.max(out, axis=1))


class Counted(mx.metric.EvalMetric):
    """How many labels a batch brings."""

    def __init__(self):
        super().__init__("labels")

    def update(self, labels, preds):
        self.sum_metric += sum(label.size for label in labels)
        self.num_inst += 1


class Rooted(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.BatchNorm(), nn.Dense(3)
        self.root = nn.HybridLambda(lambda F, x: F.sqrt(x + 3, name="root_fwd"), prefix="root_")

    def hybrid_forward(self, F, x):
        return self.out(self.norm(x) + self.root(x))


class Contract:
    options = {}
    devices = ["cpu:0", "cpu:1"]

    def session(self, net, inputs=(4, 5), **options):
        options = {
            "loss": CROSS_ENTROPY(),
            "optimizer": mt.SGD(0.1),
            "context": nets.CONTEXT,
            **self.options,
            **options,
        }
        return mt.Session(net, inputs if isinstance(inputs, dict) else {"data": inputs}, **options)

    @pytest.mark.parametrize(
        ("make", "shape"),
        [
            (normed, (5,)),
            (convolutional, (2, 6, 6)),
            (lambda: stack(rnn.GRU(6, layout="NTC", bidirectional=True), nn.Dense(3)), (7, 4)),
        ],
        ids=["normed", "convolutional", "gru"],
    )
    def test_steps_agree_with_trainer(self, make, shape):
        net, data = make(), batches(7, 8, shape=shape) + batches(1, 5, shape=shape)
        trained = self.session(net, (8, *shape), optimizer=mt.SGD(0.05, 0.9, wd=0.01))
        twin = twin_of(net, make, data[0][0])
        expected = trainer_steps(twin, data, "sgd", learning_rate=0.05, momentum=0.9, wd=0.01)
        assert [trained.step(item).loss for item in data] == pytest.approx(expected, abs=1e-4)
        assert_close(arrays(net), arrays(twin), 1e-4)
        np.testing.assert_allclose(trained.predict(data[0][0])[0], twin(mx.nd.array(data[0][0])).asnumpy(), atol=1e-4)

    def test_an_explicit_rescale_grad_multiplies_the_summed_gradient(self):
        net, data = dense(), batches(3)
        trained = self.session(net, optimizer=mx.optimizer.SGD(learning_rate=0.1, rescale_grad=1.0))
        twin = twin_of(net, dense, data[0][0])
        trainer_steps(twin, data, "sgd", learning_rate=0.4)
        for item in data:
            trained.step(item)
        assert_close(arrays(net), arrays(twin))

    def test_results_are_the_callers_and_predictions_use_the_current_weights(self):
        trained, (x, y) = self.session(dense()), batch()
        first = trained.step((x, y))
        kept = first.outputs[0].copy()
        trained.step(batch(seed=1))
        np.testing.assert_array_equal(first.outputs[0], kept)
        *_, weight, bias = trained.params
        trained.params.update({weight: np.zeros((3, 8)), bias: [1, 2, 3]})
        np.testing.assert_allclose(trained.predict(x)[0], [[1, 2, 3]] * 4)

    def test_without_an_update_only_the_gradients_change(self):
        net, (x, y) = normed(), batch()
        trained = self.session(net)
        before = arrays(net)
        result = trained.step((x, y), update=False)
        assert_close(arrays(net), before, 0)
        expected = (softmax(result.outputs[0]) - np.eye(3)[y.astype(int)]).mean(0)
        np.testing.assert_allclose(trained.grads[net[4].bias.name].asnumpy(), expected, atol=1e-6)

    @pytest.mark.parametrize("on_device", ["0", "1"])
    def test_a_refused_step_changes_nothing(self, on_device, monkeypatch):
        monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", on_device)
        net, counted = normed(), mx.metric.Accuracy()
        trained = self.session(net)
        trained.step(batch(), metrics=counted)
        before = arrays(net)
        with pytest.raises(ZeroDivisionError):
            trained.step(batch(seed=1), metrics=[counted, mx.metric.CustomMetric(lambda *_: 1 / 0)])
        with pytest.raises(mt.InputError, match="label holds 3.0 at row 1"):
            trained.step((batch()[0], [0, 3, 1, 1]))
        assert_close(arrays(net), before, 0)
        assert (trained.updates, counted.num_inst) == (1, 4)

    def test_frozen_layers_keep_their_weights_and_use_their_statistics(self):
        net, (x, y) = normed(), batch()
        net.hybridize()
        trained = self.session(net, frozen=["0", "1"])
        before, predicted = arrays(net), trained.predict(x)[0]
        np.testing.assert_allclose(trained.step((x, y)).outputs[0], predicted, atol=1e-6)
        assert [name for name, array in arrays(net).items() if (array != before[name]).any()] == ["4.weight", "4.bias"]
        trained.frozen = []
        trained.step((x, y))
        assert all((array != before[name]).any() for name, array in arrays(net).items())

    @pytest.mark.parametrize("reduce", [lambda each: each, lambda each: each.mean(), lambda each: each.sum()])
    @pytest.mark.parametrize("split", ["accumulate", "contexts"])
    def test_the_parts_of_a_batch_add_up_to_the_whole(self, split, reduce):
        if split == "contexts" and not self.devices:
            pytest.skip("this runner takes one context")
        options = {"accumulate": 2} if split == "accumulate" else {"context": self.devices}
        whole, parts, entropy = dense(), dense(), CROSS_ENTROPY()
        one = self.session(whole, loss=lambda logits, y: reduce(entropy(logits, y)))
        several = self.session(parts, loss=lambda logits, y: reduce(entropy(logits, y)), params=one, **options)
        for x, y in batches(3, 7):
            expected = one.step((x, y))
            if split == "accumulate":
                several.step((x[:5], y[:5]))
                several.step((x[5:], y[5:]))
            else:
                result = several.step((x, y))
                assert result.loss == pytest.approx(expected.loss, rel=1e-5)
                np.testing.assert_allclose(result.outputs[0], expected.outputs[0], atol=1e-5)
        assert_close(arrays(parts), arrays(whole))

    def test_terms_with_different_divisors_are_accumulated_apart(self):
        def loss(logits, y):
            return CROSS_ENTROPY()(logits, y), logits.norm() ** 2

        whole, parts, (x, y) = dense(), dense(), batch(7)
        one = self.session(whole, loss=loss)
        several = self.session(parts, loss=loss, params=one, accumulate=2)
        one.step((x, y))
        several.step((x[:5], y[:5]))
        several.step((x[5:], y[5:]))
        assert_close(arrays(parts), arrays(whole))

    @pytest.mark.parametrize("split", ["none", "accumulate", "contexts"])
    def test_a_generator_trains_on_the_gradient_that_a_critic_gives_it(self, split):
        options = {"accumulate": {"accumulate": 2}, "contexts": {"context": self.devices or nets.CONTEXT}}
        net, judge, (z, y) = nn.Dense(5), dense(), batch(7)
        generator, critic = self.session(net, loss=None, **options.get(split, {})), self.session(judge)
        with mx.autograd.record():
            loss = CROSS_ENTROPY()(judge(net(mx.nd.array(z, critic.context))), mx.nd.array(y, critic.context)).mean()
        loss.backward()
        expected = (net.weight.data() - 0.1 * net.weight.grad()).asnumpy()
        for rows in [slice(5), slice(5, 7)] if split == "accumulate" else [slice(7)]:
            judged = critic.step((generator.predict(z[rows])[0], y[rows]), fetch="data_backward", update=False)
            assert generator.step(z[rows], out_grads=judged.fetched["data_backward"]).loss is None
        np.testing.assert_allclose(net.weight.data().asnumpy(), expected, atol=1e-6)

    def test_given_gradients_add_to_those_of_the_loss_and_are_checked(self):
        net, (x, y) = stack(nn.Dense(3), nn.HybridLambda(lambda F, h: (h, h * 2))), batch()
        trained, given = self.session(net), np.ones((4, 3))
        logits = trained.step((x, y), out_grads=[None, given], update=False).outputs[0]
        expected = (softmax(logits) - np.eye(3)[y.astype(int)]).mean(0) + 8
        np.testing.assert_allclose(trained.grads[net[0].bias.name].asnumpy(), expected, atol=1e-5)
        with pytest.raises(mt.ShapeError, match=r"out_grads\[1\] has shape \(2, 3\), but output 1 has \(4, 3\)"):
            trained.step((x, y), out_grads=[None, given[:2]])
        with pytest.raises(mt.InputError, match="out_grads has 1 entries"):
            trained.step((x, y), out_grads=given)
        assert trained.updates == 0

    @pytest.mark.parametrize("hybridized", [False, True])
    def test_an_id_out_of_range_is_refused(self, hybridized):
        net = stack(nn.HybridLambda(lambda F, x: x.slice_axis(1, 1, 2)), nn.Embedding(5, 3, prefix="table_"))
        net.add(nn.Flatten())
        net.hybridize(hybridized)
        trained = self.session(net, (2, 2))
        before = arrays(net)
        trained.predict([[[999, 4], [999, 0]]])
        for call in (trained.step, trained.predict):
            with pytest.raises(mt.InputError, match=r"holds 999.0 at row 1.*'table.*from 0 to 4"):
                call(([[0, 1], [0, 999]], [0, 0]))
        assert_close(arrays(net), before, 0)

    @pytest.mark.parametrize("hybridized", [False, True])
    def test_a_label_out_of_range_is_refused_unless_its_weight_is_zero(self, hybridized):
        loss, x = CROSS_ENTROPY(), batch()[0]
        loss.hybridize(hybridized)
        trained, weights = self.session(dense(), loss=loss, labels=["y", "w"]), np.array([[1], [0], [1], [1]])
        for call in (trained.step, lambda item: trained.evaluate([item], mt.Loss())):
            call((x, [0, 255, 1, 1], weights))
            with pytest.raises(mt.InputError, match="holds 255.0 at row 2"):
                call((x, [0, 255, 255, 1], weights))
        assert trained.updates == 1

    def test_a_label_that_two_losses_read_is_checked(self):
        trained = self.session(dense(), loss=lambda out, y: CROSS_ENTROPY()(out, y) + CROSS_ENTROPY()(2 * out, y))
        with pytest.raises(mt.InputError, match="label holds 3.0 at row 1"):
            trained.step((batch()[0], [0, 3, 1, 1]))

    @pytest.mark.parametrize("form", ["tuple", "mapping", "DataBatch"])
    def test_validation_takes_a_detectors_batches_without_the_targets(self, form):
        (x, truth), target = batch(), batch(seed=1)[0]
        trained = self.session(Detector(), {"x": (4, 5), "target": (4, 5)}, loss=lambda each: each, labels=[])
        padded = mx.io.DataBatch([mx.nd.array([*x, x[0]])], [mx.nd.array([*truth, 9])], pad=1)
        validation = [{"tuple": (x, truth), "mapping": {"x": x, "truth": truth}, "DataBatch": padded}[form]]
        error = mt.MAE(output=1, name="error")
        expected = abs(trained.predict(x)[1] - truth).mean()
        assert trained.evaluate(validation, [mt.Loss(), error]) == pytest.approx({"error": expected})
        with pytest.raises(mt.InputError, match="Some batches have the training targets and some lack them"):
            trained.evaluate([*validation, (x, target)], [mt.Loss(), Counted()])
        history = mt.fit(trained, [(x, target)], epochs=1, validation=validation, metrics=Counted(), progress=False)
        assert history[0].validation == {"labels": 4}

    def test_inner_tensors_and_gradients_are_fetched(self):
        net, (x, y) = stack(nn.Dense(8, prefix="first_"), nn.Dense(3, prefix="second_")), batch()
        trained = self.session(net)
        weights = values(trained)
        result = trained.step((x, y), fetch=["first", "first_backward", "data_backward"])
        above = (softmax(result.outputs[0]) - np.eye(3)[y.astype(int)]) / 4 @ weights["second_weight"]
        expected = {"first": x @ weights["first_weight"].T, "first_backward": above}
        assert_close(result.fetched, expected | {"data_backward": above @ weights["first_weight"]})
        with pytest.raises(mt.InputError, match="no tensor named 'frist'"):
            trained.predict(x, fetch="frist")

    def test_masked_labels_reach_neither_loss_nor_gradient(self):
        def make():
            return stack(nn.Dense(3, flatten=False))

        net, rng = make(), np.random.default_rng(0)
        x, y = rng.normal(size=(2, 3, 5)).astype("float32"), rng.integers(3, size=(2, 3))
        real = np.array([[1, 1, 1], [1, 0, 0]], bool)
        trained = self.session(net, (2, 3, 5))
        twin = twin_of(net, make, x)
        [expected] = trainer_steps(twin, [(x[real], y[real])], "sgd", learning_rate=0.1)
        assert trained.step((x, np.ma.masked_array(y, ~real))).loss == pytest.approx(expected, rel=1e-5)
        assert_close(arrays(net), arrays(twin))

    def test_a_loss_that_ends_in_make_loss_counts_once(self):
        def loss(out, y):
            return (mx.sym if isinstance(out, mx.sym.Symbol) else mx.nd).make_loss(0.5 * (out - y) ** 2)

        net = nn.Dense(1, use_bias=False, weight_initializer="ones")
        trained = self.session(net, (4, 1), loss=loss)
        assert trained.step((np.ones((4, 1)), np.zeros((4, 1)))).loss == pytest.approx(0.5)
        assert net.weight.data().asscalar() == pytest.approx(0.9)

    @pytest.mark.parametrize("hybridized", [False, True])
    def test_validation_scores_the_outputs_that_the_loss_was_written_for(self, hybridized):
        net, data = Branching(), [(np.array([[2.0, -2.0]]), [0])]
        net.hybridize(hybridized)
        trained = self.session(net, (1, 2))
        metrics = [mt.Loss(), mt.CrossEntropy(name="of probabilities"), mt.CrossEntropy(from_logits=True)]
        assert list(trained.evaluate(data, metrics).values()) == pytest.approx([np.log1p(np.exp(-4))] * 3, rel=1e-4)
        np.testing.assert_allclose(trained.predict(data[0][0])[0], softmax(data[0][0]), atol=1e-6)

    def test_a_hand_written_dropout_is_off_in_validation(self):
        def drop(F, x):
            return x * (F.random.uniform_like(x) > 0.5) * 2 if mx.autograd.is_training() else x

        (x, y), trained = batch(), self.session(stack(nn.Dense(3), nn.HybridLambda(drop)))
        expected = -np.log(softmax(trained.predict(x)[0])[range(4), y.astype(int)]).mean()
        assert trained.evaluate([(x, y)], mt.Loss())["loss"] == pytest.approx(expected, rel=1e-5)

    def test_inputs_that_only_training_uses(self):
        x, target = batch()[0], batch(seed=1)[0]
        trained = self.session(Detector(), {"x": (4, 5), "target": (4, 5)}, loss=lambda each: each, labels=[])
        out, top = trained.predict(x)
        np.testing.assert_array_equal(top, out.max(1))
        expected = ((out - target) ** 2).sum(1).mean()
        assert trained.evaluate([(x, target)], mt.Loss())["loss"] == pytest.approx(expected, rel=1e-5)
        assert trained.step((x, target)).loss == pytest.approx(expected, rel=1e-5)

    @pytest.mark.parametrize("several", [False, True])
    def test_states_carry_over_as_in_a_loop_that_detaches_them(self, several):
        net, data = Recurrent(), batches(4, 4, shape=(3, 4)) + batches(1, 3, shape=(3, 4))
        inputs = {"x": (4, 3, 4), "state": [(1, 4, 6), (1, 4, 6)]}
        context = {"context": self.devices} if several and self.devices else {}
        trained = self.session(net, inputs, states={"state": 1}, **context)
        twin, state = Recurrent(), [mx.nd.zeros((1, 4, 6))] * 2
        twin.initialize()
        twin(mx.nd.array(data[0][0]), state)
        mt.copy_params(net, twin)
        trainer = gluon.Trainer(twin.collect_params(), "sgd", {"learning_rate": 0.1})
        for x, y in data:
            with mx.autograd.record():
                logits, state = twin(mx.nd.array(x), [part[:, : len(x)].detach() for part in state])
                loss = CROSS_ENTROPY()(logits, mx.nd.array(y))
            loss.backward()
            trainer.step(len(x))
            trained.evaluate(data[:2], mt.Loss())
            trained.predict(x)
            assert trained.step((x, y)).loss == pytest.approx(loss.mean().asscalar(), rel=1e-4)
        assert_close(trained.states, {"state.0": state[0], "state.1": state[1]}, 1e-4)

        trained.reset_states()
        x = batch(4, shape=(6, 4))[0][:, :3]
        first, second = trained.predict(x), trained.predict(x)
        expected = twin(mx.nd.array(x), [mx.nd.array(part) for part in first[1:]])[0]
        np.testing.assert_allclose(second[0], expected.asnumpy(), atol=1e-5)
        assert trained.states == {}

    def test_the_monitor_records_layers_gradients_and_updates(self):
        net, (x, y) = stack(nn.Dense(8, prefix="first_"), nn.Dense(3, prefix="second_")), batch()
        trained = self.session(net)
        hidden = x @ values(trained)["first_weight"].T
        monitor = mt.Monitor(1).install(trained)
        with monitor:
            trained.step((x, y))
        records = {record.name: record for record in monitor.records}
        assert {"data", "first_fwd_output_backward", "second_weight_backward", "first_weight_update"} <= records.keys()
        assert records["first_fwd_output"].stats.rms == pytest.approx(np.sqrt((hidden**2).mean()), rel=1e-5)

    def test_check_finite_names_the_culprit_and_changes_nothing(self):
        net, (x, y) = Rooted(), batch()
        trained = self.session(net)
        mt.Monitor(100, check_finite=True).install(trained)
        trained.step((x, y))
        before = arrays(net)
        with pytest.raises(mt.NonFiniteError) as caught:
            trained.step((x - 5, y))
        assert caught.value.name.endswith("root_fwd_output")
        assert_close(arrays(net), before, 0)

    def test_a_resumed_run_ends_with_the_same_bits(self, tmp_path):
        data, ends = mt.Dataset.from_arrays(*batch(18)).shuffle(0).batch(4), []
        for folder, stops in (("whole", [None]), ("broken", [3, 7, None])):
            for stop in stops:
                net = normed(dropout=0.5)
                mt.fit(
                    self.session(net, optimizer=mt.Adam(0.01)),
                    data,
                    epochs=3,
                    checkpoints=mt.Checkpoints(tmp_path / folder, every=2),
                    callbacks=lambda event, stop=stop: event.updates == stop,
                    progress=False,
                )
            ends.append(arrays(net))
        assert_close(*ends, 0)

    def test_the_sessions_seed_decides_dropout_and_the_users_seed_the_users_numbers(self):
        def run(users, own):
            mx.random.seed(users)
            dropped = self.session(stack(nn.Dense(50), nn.Dropout(0.5)), seed=own).step(batch()).outputs[0] == 0
            return dropped.tolist(), mx.nd.random.uniform(shape=3).asnumpy().tolist()

        first, again, other_user, other_session = run(1, 0), run(1, 0), run(2, 0), run(1, 1)
        assert first == again
        assert (other_user[0] == first[0], other_user[1] == first[1]) == (True, False)
        assert (other_session[0] == first[0], other_session[1] == first[1]) == (False, True)

    @pytest.mark.parametrize("shared", [True, False])
    def test_each_thread_gets_its_own_answer(self, shared):
        sessions = [self.session(convolutional(), (2, 2, 6, 6)) for _ in range(1 if shared else 4)] * 4
        inputs = [batch(2 + index % 2, index, (2, 6, 6))[0] for index in range(4)]
        expected, answers = [own.predict(x)[0] for own, x in zip(sessions, inputs)], [[] for _ in inputs]

        def serve(index):
            answers[index] = [sessions[index].predict(inputs[index])[0] for _ in range(30)]

        threads = [threading.Thread(target=serve, args=[index], daemon=True) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
        for own, right in zip(answers, expected):
            np.testing.assert_array_equal(own, [right] * 30)
