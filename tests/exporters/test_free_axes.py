"""ONNX models that take other image sizes and sequence lengths than those they were exported with."""

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import mxtrain as mt
from mxtrain.cli import main
from mxtrain.exporters.onnx.model import OPERATORS

x = mx.sym.var("x")
IMAGE = {"x": {2: "height", 3: "width"}}


def session_of(net, **inputs):
    return mt.Session(net, inputs, default_initializer=mx.init.Normal(0.5))


def assert_predicts(path, session, **batch):
    """A shape stands for random values."""
    random = np.random.default_rng(0)
    batch = {name: np.float32(random.normal(size=v) if isinstance(v, tuple) else v) for name, v in batch.items()}
    for found, expected in zip(
        onnxruntime.InferenceSession(path).run(None, batch), session.predict(batch), strict=True
    ):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=1e-4 * max(1, abs(expected).max()))


def conv(data, filters, **options):
    return mx.sym.Convolution(data, kernel=(3, 3), pad=(1, 1), num_filter=filters, **options)


def segmenter():
    low = mx.sym.Pooling(conv(x, 4), kernel=(3, 3), stride=(2, 2), pool_type="avg", pooling_convention="full")
    up = mx.sym.Deconvolution(low, kernel=(6, 6), stride=(2, 2), num_filter=2)
    context = mx.sym.contrib.AdaptiveAvgPooling2D(low, output_size=3)
    parts = [
        mx.sym.Crop(up, x, center_crop=True),
        mx.sym.slice_like(mx.sym.UpSampling(low, scale=3, sample_type="nearest"), x, axes=(2, 3)),
        mx.sym.contrib.BilinearResize2D(context, x, mode="like"),
    ]
    return mx.sym.contrib.BilinearResize2D(mx.sym.concat(*parts), scale_height=1.5, scale_width=0.7)


def detector():
    levels = [x, conv(x, 3, stride=(2, 2))]
    scores, offsets = (
        mx.sym.concat(*[conv(level, 2 * size).transpose((0, 2, 3, 1)).flatten() for level in levels]) for size in (3, 4)
    )
    anchors = mx.sym.concat(*[mx.sym.contrib.MultiBoxPrior(level, sizes=(0.3,), ratios=(1, 2)) for level in levels])
    classes = (0.1 * scores).reshape((0, -1, 3)).softmax().transpose((0, 2, 1))
    found = mx.sym.contrib.MultiBoxDetection(classes, offsets, anchors, nms_topk=50)
    return mx.sym.Group([anchors, mx.sym.contrib.box_nms(found, topk=400, overlap_thresh=0.3)])


@pytest.mark.parametrize("build", [segmenter, detector])
def test_images_of_other_sizes(tmp_path, build):
    session = session_of(build(), x=(1, 3, 8, 8))
    path = mt.export_onnx(session, tmp_path / "net.onnx", dynamic=IMAGE)
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == ["batch", 3, "height", "width"]
    for shape in [(2, 3, 5, 7), (1, 3, 21, 10)]:
        assert_predicts(path, session, x=shape)


def test_a_net_that_takes_only_multiples_of_its_stride(tmp_path):
    low = mx.sym.Pooling(x, kernel=(4, 4), stride=(4, 4))
    session = session_of(x + mx.sym.UpSampling(low, scale=4, sample_type="nearest"), x=(1, 2, 8, 8))
    assert_predicts(mt.export_onnx(session, tmp_path / "net.onnx", dynamic=IMAGE), session, x=(3, 2, 20, 4))


@given(st.data())
def test_random_pooling_at_random_sizes(tmp_path_factory, data):
    kernel = data.draw(st.integers(1, 4))
    options = {
        "kernel": (kernel, 2),
        "stride": (data.draw(st.integers(1, 4)), 2),
        "pad": (data.draw(st.integers(0, kernel - 1)), 0),
        "pool_type": data.draw(st.sampled_from(["max", "avg", "sum"])),
        "pooling_convention": data.draw(st.sampled_from(["valid", "full"])),
        "count_include_pad": data.draw(st.booleans()),
    }
    # In MXNet, a window that lies wholly outside the image has no defined value.
    assume(options["pooling_convention"] == "valid" or options["stride"][0] + options["pad"][0] <= kernel)
    session = session_of(mx.sym.Pooling(x, **options), x=(1, 1, 6, 6))
    path = mt.export_onnx(session, tmp_path_factory.getbasetemp() / "pool.onnx", dynamic=IMAGE, verify=False)
    assert_predicts(path, session, x=(2, 1, data.draw(st.integers(4, 13)), data.draw(st.integers(2, 7))))


def test_a_recurrent_net_takes_any_length(tmp_path):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.rnn.LSTM(3, layout="NTC", bidirectional=True, input_size=2), mx.gluon.nn.Dense(2, flatten=False))
    session = session_of(net, x=(2, 4, 2))
    path = mt.export_onnx(session, tmp_path / "net.onnx", dynamic={"x": {0: "rows", 1: "time"}})
    assert onnxruntime.InferenceSession(path).get_outputs()[0].shape == ["rows", "time", 2]
    assert_predicts(path, session, x=(3, 9, 2))


def test_a_transformer_takes_any_length_up_to_that_of_its_positions(tmp_path):
    words = mx.sym.Embedding(x, input_dim=9, output_dim=4) + mx.sym.Embedding(
        mx.sym.var("kinds"), input_dim=2, output_dim=4
    )
    positions = mx.sym.slice_like(mx.sym.var("position_weight", shape=(1, 12, 4)), words, axes=1)
    hidden = mx.sym.LayerNorm(mx.sym.broadcast_add(words, positions))
    heads = hidden.reshape((0, 0, 2, -1)).transpose((0, 2, 1, 3)).reshape((-1, 0, 0), reverse=True)
    scores = mx.sym.batch_dot(mx.sym.contrib.div_sqrt_dim(heads), heads, transpose_b=True)
    steps = mx.sym.contrib.arange_like(x, axis=1).reshape((1, 1, 1, -1))
    mask = mx.sym.broadcast_lesser(steps, mx.sym.var("lengths").reshape((-1, 1, 1, 1)))
    weights = mx.sym.broadcast_mul(scores.reshape((-4, -1, 2, 0, 0)).softmax(), mask).reshape((-3, 0, 0))
    net = mx.sym.batch_dot(weights, heads).reshape((-4, -1, 2, 0, 0)).transpose((0, 2, 1, 3)).reshape((0, 0, -1))
    session = session_of(net, x=(2, 8), kinds=(2, 8), lengths=(2,))
    with pytest.raises(mt.InputError, match="'time' can't be free.*Layer"):
        mt.export_onnx(session, tmp_path / "net.onnx", dynamic={"x": {1: "time"}})
    path = mt.export_onnx(session, tmp_path / "net.onnx", dynamic={"x": {1: "time"}, "kinds": {-1: "time"}})
    for time in (3, 12):
        ids = np.arange(3 * time).reshape(3, time)
        assert_predicts(path, session, x=ids % 9, kinds=ids % 2, lengths=[1, time, 2])


@pytest.mark.parametrize(
    "net",
    [
        mx.sym.FullyConnected(mx.sym.Pooling(x, kernel=(4, 4), stride=(4, 4)), num_hidden=2, name="fixing"),
        mx.sym.reshape(x, (0, 2, 64), name="fixing"),
        mx.sym.BatchNorm(x, axis=2, name="fixing"),
        mx.sym.RNN(
            x.mean(3).transpose((2, 0, 1)), mode="lstm", state_size=3, num_layers=1, projection_size=2, name="fixing"
        ),
    ],
    ids=["dense", "reshape", "statistics", "unrolled"],
)
@pytest.mark.parametrize("verify", [True, False])
def test_a_graph_that_fixes_an_axis_is_refused_with_the_layer(tmp_path, net, verify):
    with pytest.raises(mt.InputError, match="ayer 'fixing'"):
        mt.export_onnx(session_of(net, x=(1, 2, 8, 8)), tmp_path / "net.onnx", dynamic=IMAGE, verify=verify)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("axis", [2, 3])
def test_the_check_runs_at_a_second_size_of_every_free_axis(tmp_path, monkeypatch, axis):
    monkeypatch.setitem(OPERATORS, "relu", lambda layer: layer.slice(layer.op("Relu", layer.x), axis, 0, 4))
    session = session_of(mx.sym.relu(x, name="last"), x=(1, 1, 4, 4))
    mt.export_onnx(session, tmp_path / "net.onnx")
    for verify in (True, np.ones((1, 1, 3, 3)), np.ones((1, 1, 4, 4))):
        with pytest.raises(mt.InputError, match="disagree on the output of layer 'last'"):
            mt.export_onnx(session, tmp_path / "net.onnx", dynamic=IMAGE, verify=verify)


@pytest.mark.parametrize(
    ("dynamic", "cause"),
    [
        ({"y": {2: "height"}}, "no input named 'y'"),
        ({"x": [2, 3]}, "dynamic names axes"),
        ({"x": {4: "depth"}}, "got 4: 'depth'"),
        ({"x": {2: 7}}, "got 2: 7"),
        ({"x": {2: "side", 3: "side"}}, r"'side' must have one size.*\[4, 6\]"),
    ],
)
def test_bad_descriptions(tmp_path, dynamic, cause):
    with pytest.raises(mt.InputError, match=cause):
        mt.export_onnx(session_of(mx.sym.relu(x), x=(1, 1, 4, 6)), tmp_path / "net.onnx", dynamic=dynamic)


def test_from_the_shell(tmp_path, capsys):
    session = session_of(conv(x, 2), x=(1, 3, 6, 6))
    command = ["convert", str(mt.export(session, tmp_path / "net")[0]), str(tmp_path / "net.onnx"), "--input"]
    assert main([*command, "x=1,3,height:6,width:6:float32"]) == 0
    assert_predicts(tmp_path / "net.onnx", session, x=(2, 3, 9, 4))
    assert main([*command, "x=1,channels:3,6,6"]) == 1
    assert "'channels' can't be free" in capsys.readouterr().err


def test_an_input_that_is_too_large_to_make_up_is_refused(tmp_path, capsys):
    graph, _ = mt.export(session_of(mx.sym.FullyConnected(x, num_hidden=1), x=(1, 2)), tmp_path / "net")
    command = ["convert", str(graph), str(tmp_path / "net.onnx"), "--input", "x=1000000000,2"]
    assert main(command) == 1 and not (tmp_path / "net.onnx").exists()
    assert "The input x of shape (1000000000, 2) is too large" in capsys.readouterr().err
    assert main([*command, "--no-verify"]) == 0
    assert onnxruntime.InferenceSession(tmp_path / "net.onnx").get_inputs()[0].shape == ["batch", 2]
