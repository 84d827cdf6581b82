"""Blocks that an export has to trace for itself, or whose traces mislead."""

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet.gluon import nn

import mxtrain as mt


def sample(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_converts(session, folder, batch, **options):
    found = onnxruntime.InferenceSession(mt.export_onnx(session, folder / "net.onnx", **options)).run(None, batch)
    for output, expected in zip(found, session.predict(batch), strict=True):
        np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def test_a_hybridized_lenet_in_numpy_mode(tmp_path, numpy_mode):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(3, 3, activation="sigmoid"), nn.AvgPool2D(), nn.Dense(4, activation="relu"), nn.Dense(2))
    net.initialize(mx.init.Normal(0.5))
    net.hybridize()
    session, batch = mt.Session(net, {"x": (2, 1, 8, 8)}), {"x": sample(3, 1, 8, 8)}
    assert_converts(session, tmp_path, batch)
    graph, params = map(str, mt.export(session, tmp_path / "net"))
    found = mx.gluon.SymbolBlock.imports(graph, ["x"], params)(mx.np.array(batch["x"]))
    np.testing.assert_allclose(found.asnumpy(), net(mx.np.array(batch["x"])).asnumpy(), atol=1e-5)


def test_numpy_operators(tmp_path, numpy_mode):
    def compute(F, x):
        joined = F.np.concatenate([F.np.tanh(x) ** 2, 1 - x / 3], axis=1)
        pairs = F.np.matmul(joined.reshape(-1, 2, 3), F.np.transpose(F.np.stack([x, x * x], 1), (0, 2, 1)))
        centred = (joined - joined.mean(axis=1, keepdims=True)) / joined.std()
        return pairs, F.np.where(centred > 0, centred, F.np.zeros_like(centred)), F.np.concatenate([x, x]).sum(axis=0)

    assert_converts(mt.Session(nn.HybridLambda(compute), {"x": (2, 3)}), tmp_path, {"x": sample(5, 3)})


def test_a_plain_sequential_of_hybrid_layers(tmp_path):
    net = nn.Sequential()
    net.add(nn.Dense(2))
    session = mt.Session(net, {"x": (2, 3)})
    assert_converts(session, tmp_path, {"x": sample(3, 3)})
    assert_converts(session, tmp_path, {"x": sample(3, 3)}, verify=sample(4, 3))


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        (lambda F, x: x * x.shape[0], "calling it on Symbols raised"),
        (lambda F, x: x * (2 if F is mx.nd else 3), "other results on Symbols"),
        (lambda F, x: x + np.random.rand(), "random numbers in Python"),
    ],
)
def test_a_block_that_is_no_graph_is_refused(tmp_path, compute, cause):
    session = mt.Session(nn.HybridLambda(compute), {"x": (2, 3)}, trace=False)
    for export in (mt.export, mt.export_onnx):
        with pytest.raises(mt.InputError, match=f"needs a graph.*{cause}"):
            export(session, tmp_path / "net")
    assert not list(tmp_path.iterdir())


class Counting(nn.HybridBlock):
    calls, limit = 0, None

    def hybrid_forward(self, F, x):
        self.limit = self.limit or 1
        self.calls += self.step
        return F.clip(x, -self.limit, self.limit) * float(self.calls < 100)


def test_a_first_call_may_fill_in_a_setting_but_no_call_may_count(tmp_path):
    net = Counting()
    net.step = 0
    assert_converts(mt.Session(net, {"x": (2, 3)}), tmp_path, {"x": sample(3, 3)})
    net.step = 1
    with pytest.raises(mt.InputError, match="each call changes calls"):
        mt.export_onnx(mt.Session(net, {"x": (2, 3)}), tmp_path / "net.onnx")


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_block_that_was_cast_after_it_ran(tmp_path, hybridized):
    net = nn.HybridSequential()
    net.add(nn.Dense(3), nn.BatchNorm())
    net.initialize()
    net.hybridize(hybridized)
    net(mx.nd.ones((2, 4)))
    net.cast("float64")
    session, data = mt.Session(net, {"x": (2, 4)}), np.float64(sample(2, 4))
    expected = net(mx.nd.array(data, dtype="float64")).asnumpy()
    symbol, params = mt.load_model(mt.export(session, tmp_path / "net")[0])
    (found,) = mt.Session(symbol, {"x": (2, 4)}, params=params).predict({"x": data})
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_a_new_detector_whose_variances_are_negative_and_whose_scores_tie(tmp_path):
    """As in GluonCV's SSD, `initialize` draws a SymbolBlock's running variances from around 0."""
    data = mx.sym.var("x")
    features = mx.sym.BatchNorm(mx.sym.FullyConnected(data, num_hidden=240))
    features = mx.sym.Activation(features, "relu").reshape((0, 30, 8))
    scores = mx.sym.softmax(1e4 * features).slice_axis(axis=2, begin=0, end=2)
    detections = mx.sym.contrib.box_nms(mx.sym.concat(scores > 0.01, data, dim=2), id_index=0)
    net = mx.gluon.SymbolBlock([features, detections, mx.sym.argsort(scores.flatten())], [data])
    mx.random.seed(1)
    net.initialize()
    net(mx.nd.ones((2, 30, 4)))
    session, batch = mt.Session(net, {"x": (2, 30, 4)}), {"x": sample(2, 30, 4)}
    assert min(array.asnumpy().min() for name, array in session.params.items() if name.endswith("var")) < -0.01
    found = onnxruntime.InferenceSession(mt.export_onnx(session, tmp_path / "net.onnx")).run(None, batch)
    np.testing.assert_allclose(found[0], session.predict(batch)[0], atol=1e-4, equal_nan=False)


def test_an_export_is_not_hidden_behind_a_later_epoch(tmp_path):
    session = mt.Session(nn.Dense(2), {"x": (2, 3)})
    mt.export(session, tmp_path / "net", epoch=7)
    with pytest.raises(mt.InputError, match="already has parameters of epoch 7"):
        mt.export(session, tmp_path / "net")
    assert not (tmp_path / "net-0000.params").exists()
    assert mt.export(session, tmp_path / "net", epoch=0)[1].exists()
