"""ONNX export, against onnxruntime."""

import sys

import mxnet as mx
import numpy as np
import onnx
import onnxruntime
import pytest

import mxtrain as mt
from mxtrain import layers as L
from mxtrain.exporters.onnx.model import OPERATORS

x = mx.sym.var("x")


def sample(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("float32")


def exported(session, folder, batch):
    """Export without the built-in comparison, and make our own."""
    path = mt.export_onnx(session, folder / "net.onnx", verify=False)
    onnx.checker.check_model(str(path))
    runtime = onnxruntime.InferenceSession(path)
    assert [value.name for value in runtime.get_inputs()] == list(batch)
    predicted = [output for output in session.predict(batch) if output.size]  # One that needs a label is empty.
    for found, expected in zip(runtime.run(None, batch), predicted, strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=1e-4)
    return runtime


def train(net, shape, steps=5, **options):
    session = mt.Session(net, {"x": shape}, optimizer=mt.Adam(0.002), **options)
    for _ in range(steps):
        session.step((sample(*shape), np.arange(shape[0]) % 3))
    return session


def test_lenet(tmp_path):
    net = x
    for name, filters in ("conv1", 20), ("conv2", 50):
        net = mx.sym.tanh(mx.sym.Convolution(net, kernel=(5, 5), num_filter=filters, name=name))
        net = mx.sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max")
    net = mx.sym.tanh(mx.sym.FullyConnected(net, num_hidden=500))
    net = L.softmax_output("softmax", L.fully_connected("fc2", net, 10), L.variable("y"))
    runtime = exported(train(net, (8, 1, 28, 28), labels=["y"]), tmp_path, {"x": sample(3, 1, 28, 28)})
    assert runtime.get_inputs()[0].shape == ["batch", 1, 28, 28]
    assert [(value.name, value.shape) for value in runtime.get_outputs()] == [("softmax_output", ["batch", 10])]


@pytest.mark.parametrize("options", [{}, {"fix_gamma": False}])
def test_batch_norm_net(tmp_path, options):
    net = mx.sym.BatchNorm(mx.sym.Convolution(x, kernel=(3, 3), num_filter=4, no_bias=1), name="bn", **options)
    net = mx.sym.Pooling(mx.sym.Dropout(mx.sym.relu(net)), kernel=(1, 1), global_pool="true", pool_type="avg")
    session = train(mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=3)), (6, 2, 5, 5))
    session.set_params({"bn_gamma": np.full(4, 30, "float32")}, strict=False)
    exported(session, tmp_path, {"x": sample(1, 2, 5, 5)})


def test_resnet18(tmp_path):
    net, loss = mx.gluon.model_zoo.vision.resnet18_v1(classes=3), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    exported(train(net, (4, 3, 32, 32), steps=1, loss=loss), tmp_path, {"x": sample(3, 3, 32, 32)})


def test_one_dimensional_convolution_and_normalizations(tmp_path):
    net = mx.gluon.nn.MaxPool1D()(mx.gluon.nn.Conv1D(4, 2)(x))
    net = mx.sym.Group([mx.sym.L2Normalization(net), mx.sym.SoftmaxActivation(net, mode="channel")])
    session = mt.Session(net, {"x": (2, 3, 9)}, default_initializer=mx.init.Normal(1))
    exported(session, tmp_path, {"x": sample(3, 3, 9)})


def test_embedding_and_lstm(tmp_path):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Embedding(9, 4), mx.gluon.rnn.LSTM(5, layout="NTC", input_size=4), mx.gluon.nn.Dense(3))
    session = mt.Session(net, {"x": mt.Spec((2, 6), "int32")}, default_initializer=mx.init.Normal(1))
    exported(session, tmp_path, {"x": np.arange(18, dtype="int32").reshape(3, 6) % 9})


@pytest.mark.parametrize(
    ("head", "options", "shape"),
    [
        ("SoftmaxOutput", {"multi_output": True}, (2, 3, 4)),
        ("SoftmaxOutput", {"preserve_shape": True}, (2, 3, 4)),
        ("LogisticRegressionOutput", {}, (2, 3)),
        ("LinearRegressionOutput", {}, (2, 3)),
        ("MAERegressionOutput", {}, (2, 3)),
        ("SVMOutput", {}, (2, 3)),
    ],
)
def test_heads(tmp_path, head, options, shape):
    net = getattr(mx.sym, head)(mx.sym.FullyConnected(x, num_hidden=shape[-1], flatten=False), **options)
    session = mt.Session(net, {"x": shape}, default_initializer=mx.init.Normal(1))
    exported(session, tmp_path, {"x": sample(5, *shape[1:])})


def test_a_softmax_head_spans_all_but_the_first_axis(tmp_path):
    path = mt.export_onnx(mt.Session(mx.sym.SoftmaxOutput(x), {"x": (2, 3, 1, 1)}), tmp_path / "net.onnx")
    scores = np.exp(batch := sample(5, 3, 1, 1))
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": batch})
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), atol=1e-6)


def test_time_major_input(tmp_path):
    net = mx.sym.FullyConnected(mx.sym.mean(x, axis=0), num_hidden=2)
    session = mt.Session(net, {"x": mt.Spec((6, 2, 3), batch_axis=1)})
    assert exported(session, tmp_path, {"x": sample(6, 5, 3)}).get_inputs()[0].shape == [6, "batch", 3]


def test_several_inputs_and_outputs_keep_their_order_and_a_loss_is_left_out(tmp_path):
    inner = mx.sym.FullyConnected(mx.sym.var("z"), num_hidden=2, name="same")
    outer = mx.sym.tanh(inner + x, name="same")
    loss = mx.sym.MakeLoss(mx.sym.square(outer - mx.sym.var("label")))
    session = mt.Session(mx.sym.Group([outer, loss, inner]), {"x": (4, 2), "z": (4, 3)}, labels={"label": (4, 2)})
    exported(session, tmp_path, {"x": sample(5, 2), "z": sample(5, 3)})


def test_a_graph_that_fixes_its_batch_size_says_so(tmp_path, caplog):
    session = mt.Session(mx.sym.FullyConnected(x.reshape((4, 6)), num_hidden=2), {"x": (4, 2, 3)})
    assert exported(session, tmp_path, {"x": sample(4, 2, 3)}).get_inputs()[0].shape == [4, 2, 3]
    assert "fixes its batch size" in caplog.text


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (mx.sym.gammaln(x, name="odd"), r"gammaln \(layer 'odd'\)"),
        (mx.sym.BatchNorm(x, output_mean_var=True, name="odd"), "layer 'odd'.* output 2"),
        (mx.sym.exp(x.astype("int32"), name="odd"), "can't express layer 'odd'"),
        (mx.sym.MakeLoss(x - mx.sym.var("label")), "no prediction to export"),
    ],
)
def test_what_cannot_be_exported_rightly_is_refused(tmp_path, net, cause):
    session = mt.Session(net, {"x": (2, 3, 4)})
    with pytest.raises(mt.InputError, match=cause):
        mt.export_onnx(session, tmp_path / "net.onnx", verify=False)
    assert not list(tmp_path.iterdir())


def test_optional_packages(tmp_path, monkeypatch, caplog):
    session = mt.Session(mx.sym.FullyConnected(x, num_hidden=2), {"x": (2, 3)})
    assert mt.export_onnx(session, tmp_path / "a.onnx").exists() and not caplog.records
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(mt.FormatError, match="b.onnx.*verify=False.*pip install onnxruntime"):
        mt.export_onnx(session, tmp_path / "b.onnx")
    assert not (tmp_path / "b.onnx").exists()
    assert mt.export_onnx(session, tmp_path / "b.onnx", verify=False).exists()
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(mt.FormatError, match="c.onnx needs.*pip install onnx"):
        mt.export_onnx(session, tmp_path / "c.onnx")


def run(path, **batch):
    return onnxruntime.InferenceSession(path).run(None, batch)


def test_prelu_slopes_lie_along_the_channels_and_nothing_is_printed(tmp_path, capfd, caplog):
    net = mx.sym.LeakyReLU(x, act_type="prelu", name="prelu")
    session = mt.Session(net, {"x": (1, 2, 2, 2)}, params={"prelu_gamma": [0.1, 0.5]})
    (found,) = run(mt.export_onnx(session, tmp_path / "net.onnx"), x=-np.ones((1, 2, 2, 2), "float32"))
    np.testing.assert_allclose(found.ravel(), [-0.1] * 4 + [-0.5] * 4)
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize(
    "wrong",
    [lambda layer: layer.x, lambda layer: layer.slice(layer.op("Relu", layer.x), 0, 0, 2)],
    ids=["for negative inputs", "for another batch size"],
)
def test_verify_refuses_a_translation_that_is_wrong(tmp_path, monkeypatch, wrong):
    monkeypatch.setitem(OPERATORS, "relu", wrong)
    with pytest.raises(mt.InputError, match="disagree on the output of layer 'last'"):
        mt.export_onnx(mt.Session(mx.sym.relu(x, name="last"), {"x": (2, 8)}), tmp_path / "net.onnx")
    assert not list(tmp_path.iterdir())


def test_verify_takes_a_real_batch(tmp_path, monkeypatch):
    session = mt.Session(mx.sym.LinearRegressionOutput(mx.sym.clip(x, -5, 5)), {"x": (2, 3)})
    pixels, path = np.arange(12).reshape(4, 3), tmp_path / "net.onnx"
    for batch in (pixels, {"x": pixels}, (pixels, pixels), mx.io.DataBatch([mx.nd.array(pixels)])):
        mt.export_onnx(session, path, verify=batch)
    with pytest.raises(mt.InputError, match=r"x of shape \(3, 4\), but the model takes \(3, 3\)"):
        mt.export_onnx(session, path, verify=pixels.T)
    monkeypatch.setitem(OPERATORS, "clip", lambda layer: layer.x)
    mt.export_onnx(session, path)  # Made-up inputs stay below the bounds.
    with pytest.raises(mt.InputError, match="disagree"):
        mt.export_onnx(session, path, verify=pixels)


def test_verify_is_not_misled_by_a_near_tie(tmp_path, monkeypatch):
    session = mt.Session(mx.sym.argmax(mx.sym.exp(x * 0), axis=1), {"x": (2, 3)})
    monkeypatch.setitem(OPERATORS, "exp", lambda layer: layer.op("Add", layer.x, np.float32([1, 1, 1.000001])))
    assert run(mt.export_onnx(session, tmp_path / "net.onnx"), x=sample(2, 3))[0].tolist() == [2, 2]
    monkeypatch.setitem(OPERATORS, "exp", lambda layer: layer.op("Add", layer.x, np.float32([1, 1, 1.1])))
    with pytest.raises(mt.InputError, match=r"disagree.*\(exp\)"):
        mt.export_onnx(session, tmp_path / "net.onnx")


def test_verify_is_not_misled_by_a_search_for_peaks(tmp_path, monkeypatch):
    """As in CenterNet, whose heat map is nearly flat before it is trained"""
    heat = mx.sym.cos(x * 0)
    session = mt.Session(mx.sym.broadcast_equal(heat, heat.max(1, keepdims=True)), {"x": (2, 3)})
    monkeypatch.setitem(OPERATORS, "cos", lambda layer: layer.op("Add", layer.x, np.float32([1, 1, 1.000001])))
    assert run(mt.export_onnx(session, tmp_path / "net.onnx"), x=sample(1, 3))[0].tolist() == [[0, 0, 1]]


def test_made_up_inputs_suit_ids_lengths_and_logarithms(tmp_path):
    words = mx.sym.Embedding(x, input_dim=7, output_dim=3)
    last = mx.sym.SequenceLast(words, mx.sym.var("lengths"), use_sequence_length=True, axis=1)
    net = mx.sym.Group([last, mx.sym.relu(mx.sym.log(mx.sym.var("counts") * 9))])
    session = mt.Session(net, {"x": (2, 5), "lengths": (2,), "counts": (2, 4)})
    assert mt.export_onnx(session, tmp_path / "net.onnx").exists()


def test_random_layers(tmp_path):
    kept = mx.sym.Dropout(mx.sym.ones_like(x), p=0.75, mode="always", axes=(1,), name="drop")
    draws = mx.sym.random.multinomial(mx.sym.softmax(x * 99), get_prob=False)
    net = mx.sym.Group([kept, mx.sym.random.normal_like(x, loc=3, scale=2), mx.sym.random.uniform(1, 2, 999), draws])
    session = mt.Session(net, {"x": (2, 2)})
    batch = np.tile(np.float32([0, 1]), (5000, 1))
    kept, normal, uniform, draws = run(mt.export_onnx(session, tmp_path / "net.onnx"), x=batch)
    assert {tuple(row) for row in kept} == {(0, 0), (4, 4)} and (draws == 1).all()
    np.testing.assert_allclose([kept.mean(), normal.mean(), normal.std(), uniform.mean()], [1, 3, 2, 1.5], rtol=0.15)


def test_sizes_that_follow_the_batch(tmp_path):
    flat = mx.sym.dot(x, x, transpose_b=True).reshape(-1)
    doubled = mx.sym.concat(x, x, dim=0).expand_dims(1).broadcast_axes(axis=1, size=2)
    net = mx.sym.Group([flat, doubled, mx.sym.contrib.arange_like(x)])
    runtime = exported(mt.Session(net, {"x": (2, 3)}), tmp_path, {"x": sample(7, 3)})
    assert [value.shape for value in runtime.get_outputs()] == [[None], [None, 2, 3], ["batch", 3]]


def test_outputs_cut_the_graph(tmp_path):
    embedding = mx.sym.FullyConnected(x, num_hidden=4, name="embedding")
    scores = mx.sym.FullyConnected(mx.sym.gammaln(embedding).reshape((2, 4)), num_hidden=3, name="classes")
    errors = mx.sym.square(scores - mx.sym.var("label"), name="errors")
    session = mt.Session(mx.sym.MakeLoss(errors), {"x": (2, 5)}, labels={"label": (2, 3)})
    model = onnx.load(path := mt.export_onnx(session, tmp_path / "net.onnx", outputs=["embedding"]))
    assert [tensor.name for tensor in model.graph.initializer] == ["embedding_weight", "embedding_bias"]
    assert [value.name for value in model.graph.output] == ["embedding_output"]
    weight = session.params["embedding_weight"].asnumpy()
    np.testing.assert_allclose(run(path, x=sample(7, 5))[0], sample(7, 5) @ weight.T, atol=1e-5)
    with pytest.raises(mt.InputError, match="errors can't be computed without a label"):
        mt.export_onnx(session, path, outputs=["embedding", "errors_output"])


def test_an_rnn_that_was_given_no_state_starts_from_zeros(tmp_path):
    net = mx.sym.RNN(x, mode="lstm", state_size=3, num_layers=2, name="rnn")
    session = mt.Session(net, {"x": mt.Spec((4, 2, 5), batch_axis=1)}, default_initializer=mx.init.Normal(1))
    exported(session, tmp_path, batch := {"x": sample(4, 3, 5)})
    graph, params = map(str, mt.export(session, tmp_path / "net"))
    found = mx.gluon.SymbolBlock.imports(graph, ["x"], params)(mx.nd.array(batch["x"]))
    np.testing.assert_allclose(found.asnumpy(), session.predict(batch)[0], atol=1e-5)


def test_a_carried_state_is_an_input_and_verify_leaves_it_alone(tmp_path):
    net = mx.sym.elemwise_add(x, mx.sym.var("total"), name="next")
    session, ones = mt.Session(net, {"x": (2, 3)}, states={"total": "next"}), np.ones((2, 3), "float32")
    session.predict(ones)
    for verify in (True, ones):
        assert (run(mt.export_onnx(session, tmp_path / "net.onnx", verify=verify), x=ones, total=ones)[0] == 2).all()
    assert (session.predict(ones)[0] == 2).all()


def test_old_spellings_of_options_export_in_silence(tmp_path, capfd):
    image = mx.sym.Reshape(x, target_shape=(0, 2, 0, 3), keep_highest=True)
    net = mx.sym.Convolution(image, kernel="(3L, 3L)", stride="(2L, 2L)", num_filter=4, no_bias="true")
    session = mt.Session(mx.sym.Reshape(net, target_shape=(0, 8)), {"x": (2, 30)})
    assert run(mt.export_onnx(session, tmp_path / "net.onnx"), x=sample(5, 30))[0].shape == (5, 8)
    assert capfd.readouterr() == ("", "")


def test_an_lstm_with_a_projection_is_unrolled(tmp_path):
    net = mx.gluon.rnn.LSTM(4, 2, layout="NTC", bidirectional=True, projection_size=3, input_size=2)
    exported(mt.Session(net, {"x": (2, 3, 2)}, default_initializer=mx.init.Normal(1)), tmp_path, {"x": sample(2, 3, 2)})
