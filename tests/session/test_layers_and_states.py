"""Running statistics, RNN states, the live parameters, and errors inside a pass."""

import shutil
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from nets import S, assert_close, batch, mlp, session, values

import mxtrain as mt


@pytest.mark.parametrize("kind", ["BatchNorm", "BatchNorm_v1", "BatchNormWithReLU", "SyncBatchNorm"])
def test_every_kind_of_batch_norm_freezes(kind):
    make = getattr(S, kind, None) or getattr(S.contrib, kind)
    norm = make(S.var("data"), name="norm", **({"key": "norm"} if kind == "SyncBatchNorm" else {}))
    net = S.SoftmaxOutput(S.FullyConnected(norm, num_hidden=3, name="fc"), name="softmax")
    trained, (x, y) = session(net, (4, 2, 3, 3), frozen="norm"), batch(shape=(2, 3, 3))
    before, [predicted] = values(trained), trained.predict(x + 5)
    np.testing.assert_allclose(trained.step((x + 5, y)).outputs[0], predicted, atol=1e-6)
    assert [name for name, array in values(trained).items() if (array != before[name]).any()] == [
        "fc_weight",
        "fc_bias",
    ]


def recurrent(mode, **options):
    out = S.RNN(S.var("data"), state_size=3, num_layers=2, mode=mode, name="rnn", **options)
    return S.SoftmaxOutput(S.FullyConnected(S.SequenceLast(out), num_hidden=3, name="fc"), name="softmax")


TIME_MAJOR = mt.Spec((5, 2, 4), batch_axis=1)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh"])
def test_an_rnn_with_no_state_starts_from_zeros_at_any_batch_size(mode, bidirectional):
    net, x = recurrent(mode, bidirectional=bidirectional), batch(5, shape=(3, 4))[0]
    trained = session(net, TIME_MAJOR, default_initializer=mx.init.Uniform(0.5))
    trained.step((x, [0, 1, 2]))
    assert list(trained.params) == ["rnn_parameters", "fc_weight", "fc_bias"]
    plain = net.simple_bind(mx.cpu(), "null", data=x.shape)  # Its states are zeros.
    plain.copy_params_from(mt.copy_params(trained, "cpu"))
    np.testing.assert_allclose(trained.predict(x)[0], plain.forward(data=x)[0].asnumpy(), atol=1e-6)


def test_an_rnn_with_no_state_exports_with_its_zeros(tmp_path):
    trained, x = session(recurrent("lstm"), TIME_MAJOR), batch(5, shape=(3, 4))[0]
    mt.export(trained, tmp_path / "net")
    symbol, arguments, _ = mx.model.load_checkpoint(str(tmp_path / "net"), 0)
    assert set(symbol.list_arguments()) == {*arguments, "data", "softmax_label"}
    plain = symbol.simple_bind(mx.cpu(), "null", data=x.shape)
    plain.copy_params_from(arguments)
    np.testing.assert_allclose(plain.forward(data=x)[0].asnumpy(), trained.predict(x)[0], atol=1e-6)


def test_a_released_checkpoint_that_holds_an_rnns_state_resumes(tmp_path, caplog):
    shutil.copytree(Path(__file__).parents[1] / "storage" / "checkpoint-v1-rnn", tmp_path / "run")
    trained = session(recurrent("gru"), TIME_MAJOR, optimizer=mt.SGD(0.1, 0.9))
    mt.Checkpoints(tmp_path / "run", every=1).restore(trained)
    saved = mt.load_params(tmp_path / "run")
    assert saved.pop("rnn_state").shape == (2, 2, 3)
    assert_close(trained, saved, 0)
    assert trained.updates == 1 and "holds rnn_state as parameters" in caplog.text


def running_sum():
    total = S.elemwise_add(
        S.var("h"), S.FullyConnected(S.var("data"), num_hidden=1, no_bias=True, name="fc"), name="next"
    )
    return S.MakeLoss(total)


def summing(**options):
    return session(running_sum(), (2, 1), states={"h": "next"}, default_initializer=1, **options)


def test_a_state_is_fed_from_a_named_tensor_with_no_gradient_through_it():
    trained, x = summing(optimizer=mt.SGD(0)), np.array([[1.0], [2.0]])
    results = [trained.step(x) for _ in range(3)]
    assert [result.outputs[0].ravel().tolist() for result in results] == [[1, 2], [2, 4], [3, 6]]
    assert (trained.grads["fc_weight"].asscalar(), results[-1].fetched, list(trained.params)) == (
        1.5,
        {},
        ["fc_weight"],
    )
    trained.step(x, update=False)
    with pytest.raises(mt.InputError):
        trained.step(x, metrics=mt.MSE())
    assert trained.states["h"].ravel().tolist() == [3, 6]
    assert trained.step(np.ones((3, 1))).outputs[0].ravel().tolist() == [4, 7, 1]


def test_fit_clears_the_states_at_each_epoch_and_a_checkpoint_holds_them(tmp_path):
    data, losses = [np.full((2, 1), value) for value in (1.0, 2.0, 3.0)], []
    for stop in (4, None):
        history = mt.fit(
            summing(optimizer=mt.SGD(0)),
            data,
            epochs=2,
            validation=data[:2],
            checkpoints=mt.Checkpoints(tmp_path, every=1),
            callbacks=lambda event, stop=stop: (
                event.kind == "step" and (losses.append(event.result.loss) or event.updates == stop)
            ),
            progress=False,
        )
    assert losses == [1, 3, 6] * 2
    assert history["validation loss"] == [2, 2]


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({"h": "nxet"}, "no tensor named 'nxet'"),
        ({"g": "next"}, "no input named 'g'"),
        ({"h": 1.5}, "index of an output"),
    ],
)
def test_a_misspelt_state_is_named(states, message):
    with pytest.raises(mt.InputError, match=message):
        session(running_sum(), (2, 1), states=states)


def test_every_way_of_writing_to_params_writes_or_raises():
    trained = session()
    trained.params.update(fc1_bias=np.ones(8))
    trained.params |= {"fc2_bias": np.arange(3)}
    before = values(trained)
    assert (before["fc1_bias"].sum(), before["fc2_bias"].tolist()) == (8, [0, 1, 2])
    with pytest.raises(mt.InputError, match="Did you mean 'fc1_weight'"):
        trained.params["fc1_wieght"] = 0
    with pytest.raises(mt.ShapeError):
        trained.params.update(fc1_bias=np.zeros(8), fc2_bias=np.zeros(4))
    assert_close(trained, before, 0)


def test_an_error_in_a_pass_names_its_layer_and_the_session_goes_on():
    hidden = S.FullyConnected(S.var("data"), num_hidden=3, name="fc")
    net = S.MakeLoss(S.take(hidden, S.var("index") + 0, axis=1, mode="raise", name="choose"))
    trained = mt.Session(net, {"data": (4, 5), "index": (2,)}, optimizer=mt.SGD(0.1))
    before = values(trained)
    with pytest.raises(mx.MXNetError, match=r"Layer 'choose' \(take\) failed in the forward pass"):
        trained.step((batch()[0], [0, 9]))
    assert_close(trained, before, 0)
    assert np.isfinite(trained.step((batch()[0], [0, 1])).loss)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda h: S.take(h, S.var("data") * 99, mode="raise", name="it"), r"Layer 'it' \(take\) failed"),
        (lambda h: S.histogram(h, bins=3, range=(0, 1), name="it")[1], r"Layer 'it' \(_histogram\) can't be bound"),
        (lambda h: S.contrib.getnnz(h, name="it"), r"Layer 'it' \(_contrib_getnnz\) can't be bound"),
    ],
)
def test_what_mxnet_refuses_is_an_error_of_ours_that_names_the_layer(layer, message):
    net = S.MakeLoss(layer(S.FullyConnected(S.var("data"), num_hidden=3)).astype("float32"))
    with pytest.raises(mt.MXTrainError, match=message):
        mt.Session(net, {"data": (4, 5)}, optimizer=mt.SGD(0.1), backend="mxnet").step(np.ones((4, 5)))


def test_a_custom_operator_that_calls_a_session_gets_an_error_and_does_not_hang():
    inner, errors = mt.Session(S.var("data") * 2, {"data": (1, 1)}), []

    class Calling(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            with pytest.raises(mt.InputError, match="A CustomOp") as caught:
                inner.predict(np.ones((1, 1)))
            errors.append(caught.value)

    prop = type("CallingProp", (mx.operator.CustomOpProp,), {"create_operator": lambda *_: Calling()})
    mx.operator.register("calling")(prop)
    mt.Session(S.Custom(S.var("data"), op_type="calling"), {"data": (1, 1)}, backend="mxnet").predict(np.ones((1, 1)))
    assert errors


def test_an_update_that_is_refused_leaves_statistics_and_metrics_alone():
    trained = session(mlp(norm=True), optimizer=mt.SGD(lambda updates: -1.0 if updates else 0.1))
    metrics = [mt.Accuracy(), mx.metric.Accuracy()]
    trained.step(batch(), metrics=metrics)
    before = values(trained)
    with pytest.raises(mt.InputError, match="learning rate"):
        trained.step(batch(seed=1), metrics=metrics)
    assert_close(trained, before, 0)
    assert [metric.num_inst for metric in metrics] == [4, 4]
