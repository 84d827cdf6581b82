"""Models move between stock MXNet and a Session, in both directions."""

import json
import os
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

import mxtrain as mt

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type")  # From SymbolBlock.imports.

X = np.random.default_rng(0).normal(size=(4, 5)).astype("float32")
Y = np.array([0, 1, 2, 1], "float32")


def symbol_net():
    hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=6))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.relu(hidden), num_hidden=3), name="softmax")


def gluon_net(scoped=True):
    net = nn.HybridSequential()
    with net.name_scope() if scoped else mx.AttrScope():
        net.add(nn.Dense(6), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(3))
    return net


def gluon_session(net, **options):
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    return mt.Session(net, {"data": X.shape}, loss=loss, optimizer=mt.SGD(0.1), **options)


def trained(session):
    for _ in range(3):
        session.step((X, Y))
    return session


def assert_predicts(session, expected):
    np.testing.assert_allclose(session.predict({"data": X})[0], expected.asnumpy(), atol=1e-5)


def stock_block(scoped=True):
    net = gluon_net(scoped)
    net.initialize(mx.init.Normal(1))
    net.hybridize()
    with mx.autograd.record():
        output = net(mx.nd.array(X))
    output.backward()  # Moves the running statistics.
    return net


@pytest.fixture
def module(tmp_path):
    module = mx.mod.Module(symbol_net())
    module.fit(mx.io.NDArrayIter(X, Y, 4), num_epoch=2, initializer=mx.init.Normal(1))
    module.save_checkpoint(str(tmp_path / "net"), 2)
    return module


@pytest.mark.parametrize("name", ["net", "net-symbol.json", "net-0002.params", "."])
def test_a_module_checkpoint_loads_by_any_of_its_names(tmp_path, module, name):
    net, params = mt.load_model(tmp_path / name)
    assert_predicts(mt.Session(net, {"data": X.shape}, params=params), module.predict(mx.io.NDArrayIter(X, Y, 4)))


def test_module_parameters_load_into_the_net_built_again(tmp_path, module):
    session = mt.Session(symbol_net(), {"data": X.shape}, params=mt.load_params(tmp_path / "net-0002.params"))
    assert_predicts(session, module.predict(mx.io.NDArrayIter(X, Y, 4)))


SAVERS = {
    "save_parameters": lambda net, path: net.save_parameters(path),
    "export": lambda net, path: net.export(path.removesuffix("-0000.params")),
    "collect_params": lambda net, path: net.collect_params().save(path),
}


@pytest.mark.parametrize("scoped", [True, False])
@pytest.mark.parametrize("saver", SAVERS)
def test_whatever_gluon_saved_loads_into_another_instance(tmp_path, saver, scoped):
    SAVERS[saver](net := stock_block(scoped), path := str(tmp_path / "net-0000.params"))
    assert_predicts(gluon_session(gluon_net(scoped), params=mt.load_params(path)), net(mx.nd.array(X)))


def test_gluon_parameters_saved_without_their_prefix_load(tmp_path):
    net = stock_block()
    net.collect_params().save(path := str(tmp_path / "net.params"), strip_prefix=net.prefix)
    assert_predicts(gluon_session(gluon_net(), params=mt.load_params(path)), net(mx.nd.array(X)))


def test_a_gluon_export_loads_as_a_symbol(tmp_path):
    (block := stock_block()).export(str(tmp_path / "net"))
    net, params = mt.load_model(tmp_path / "net")
    assert_predicts(mt.Session(net, {"data": X.shape}, params=params), block(mx.nd.array(X)))


def test_stock_loaders_read_what_save_params_wrote(tmp_path):
    path = str(tmp_path / "net.params")
    mt.save_params(session := trained(gluon_session(gluon_net())), path)
    (block := gluon_net()).load_parameters(path)
    assert_predicts(session, block(mx.nd.array(X)))

    mt.save_params(session := trained(mt.Session(symbol_net(), {"data": X.shape}, optimizer=mt.SGD(0.1))), path)
    (module := mx.mod.Module(session.symbol)).bind([("data", X.shape)], [("softmax_label", Y.shape)])
    module.load_params(path)
    assert_predicts(session, module.predict(mx.io.NDArrayIter(X, Y, 4)))


def test_export_of_a_symbol_session(tmp_path):
    net = symbol_net()
    session = trained(mt.Session(net, {"data": X.shape}, optimizer=mt.SGD(0.1)))
    paths = mt.export(session, tmp_path / "net", epoch=7)
    assert paths == (tmp_path / "net-symbol.json", tmp_path / "net-0007.params")
    symbol, arguments, states = mx.model.load_checkpoint(str(tmp_path / "net"), 7)
    assert symbol.get_internals().list_outputs() == net.get_internals().list_outputs()
    (module := mx.mod.Module(symbol)).bind([("data", X.shape)], [("softmax_label", Y.shape)])
    module.set_params(arguments, states)
    assert_predicts(session, module.predict(mx.io.NDArrayIter(X, Y, 4)))
    block = mx.gluon.SymbolBlock.imports(str(paths[0]), ["data", "softmax_label"], str(paths[1]))
    assert_predicts(session, block(mx.nd.array(X), mx.nd.zeros(4)))

    graph, params = map(str, mt.export(session, tmp_path / "headless", head=False))
    assert_predicts(session, mx.gluon.SymbolBlock.imports(graph, ["data"], params)(mx.nd.array(X)))


def test_export_of_a_gluon_session(tmp_path):
    graph, params = map(str, mt.export(session := trained(gluon_session(gluon_net())), tmp_path / "net"))
    assert_predicts(session, mx.gluon.SymbolBlock.imports(graph, ["data"], params)(mx.nd.array(X)))
    assert len(mx.model.load_checkpoint(str(tmp_path / "net"), 0)[2]) == 2


def test_a_refused_export_writes_neither_file(tmp_path):
    session = mt.Session(symbol_net(), {"data": X.shape})
    (tmp_path / "net-0000.params").mkdir()
    for source, epoch, cause in (session, 0, "folder"), (session, -1, "epoch"), (symbol_net(), 1, "takes a Session"):
        with pytest.raises(mt.InputError, match=cause):
            mt.export(source, tmp_path / "net", epoch=epoch)
    assert os.listdir(tmp_path) == ["net-0000.params"]


def test_the_highest_epoch_is_the_default(tmp_path):
    mx.sym.var("w").save(str(tmp_path / "a[1].v2-symbol.json"))
    for name, value in ("a[1].v2-9999", 1), ("a[1].v2-10000", 2), ("a[1].v2-b-20000", 3):
        mt.save_params({"arg:w": np.array([value])}, tmp_path / f"{name}.params")
    assert mt.load_model(tmp_path / "a[1].v2").params["w"] == 2
    assert mt.load_model(tmp_path / "a[1].v2", epoch=9999).params["w"] == 1
    assert mt.load_model(tmp_path / "a[1].v2-9999.params").params["w"] == 1
    with pytest.raises(mt.FormatError, match="epoch 5. It has: 9999, 10000"):
        mt.load_model(tmp_path / "a[1].v2", epoch=5)


def test_absent_and_foreign_parts(tmp_path, caplog):
    with pytest.raises(mt.FormatError, match="net-symbol.json is missing"):
        mt.load_model(tmp_path / "net")
    symbol_net().save(str(tmp_path / "net-symbol.json"))
    assert mt.load_model(tmp_path / "net").params is None
    assert "no trained parameters" in caplog.text
    mt.save_params({"other": X}, tmp_path / "net.params")
    with pytest.raises(mt.FormatError, match="net.params doesn't belong"):
        mt.load_model(tmp_path / "net")


def test_a_model_as_mxnet_0_8_wrote_it(tmp_path):
    def node(op, name, inputs=(), **param):
        return {"op": op, "param": param, "name": name, "inputs": [[i, 0] for i in inputs], "backward_source_id": -1}

    nodes = [node("null", name) for name in ("data", "bn_gamma", "bn_beta")]
    nodes += [node("BatchNorm", "bn", [0, 1, 2], eps="0.001", fix_gamma="False"), node("null", "softmax_label")]
    nodes += [node("Softmax", "softmax", [3, 4], grad_scale="1")]
    (tmp_path / "old-symbol.json").write_text(
        json.dumps({"nodes": nodes, "arg_nodes": [0, 1, 2, 4], "heads": [[5, 0]]})
    )
    values = {"arg:bn_gamma": 2, "arg:bn_beta": 0, "aux:bn_moving_mean": 1, "aux:bn_moving_var": 4}
    mx.nd.save(str(tmp_path / "old-0126.params"), {name: mx.nd.full(5, value) for name, value in values.items()})
    net, params = mt.load_model(tmp_path / "old")
    expected = mx.nd.softmax(mx.nd.array(2 * (X - 1) / np.sqrt(4.001)))
    assert_predicts(mt.Session(net, {"data": X.shape}, params=params), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_graph_that_an_editor_saved(tmp_path, encoding):
    text = json.dumps(json.loads(mx.sym.relu(mx.sym.var("entrée")).tojson()), indent="\t", sort_keys=True)
    (tmp_path / "net-symbol.json").write_text(text, encoding=encoding, newline="\r\n")
    assert mt.load_model(tmp_path / "net").net.list_arguments() == ["entrée"]


def one_layer(op="relu", inputs=([0, 0, 0],), heads=([1, 0, 0],), variable=None, copies=1, **options):
    nodes = [{"op": "null", "name": "x", "inputs": [], "attrs": variable or {}}]
    nodes += [{"op": op, "name": "layer", "inputs": inputs, "attrs": options}] * copies
    return json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": heads, "attrs": {"mxnet_version": ["int", 10901]}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<html></html>", "web page"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (one_layer()[:50], "truncated"),
        ('{"model_type": "bert"}', "not an MXNet graph"),
        (one_layer(op="Imagined"), "Imagined"),
        (one_layer(inputs=[[1, 0, 0]]), "doesn't come before"),
        (one_layer(heads=[[9, 0, 0]]), "doesn't come before"),
        (one_layer(heads=[[1, 70000, 0]]), "output 70000"),
        (
            one_layer("SliceChannel", num_outputs="2000000000"),
            "'layer' has num_outputs=2000000000.*limit is 0 to 100,000",
        ),
        (one_layer("SliceChannel", num_outputs="-1"), "'layer' has num_outputs=-1"),
        (one_layer("SliceChannel", num_outputs="100000", copies=11), "over 1,000,000"),
        (one_layer("Concat", num_args="2000000000"), "'layer' has num_args"),
        (one_layer("SoftmaxOutput"), r"'layer' \(SoftmaxOutput\) takes 2 inputs, data, label, but has 1"),
        (one_layer(inputs=[[0, 0, 0]] * 2), "takes 1 inputs, data, but has 2"),
        (one_layer("Dropout", p="nan"), "'layer'.* has p=nan"),
        (one_layer("Dropout", p=0.5), "the attrs of 'layer' must map names to text"),
        (one_layer("Activation", act_type="sine"), r"refuses 'layer' \(Activation\).*sine"),
        (one_layer("_foreach"), "'layer'.* has no subgraph"),
        (one_layer("_backward_BatchNorm_v1"), "'layer'.* backward pass"),
        (one_layer(variable={"__shape__": "junk"}), "'x' declares the shape 'junk'"),
        (one_layer(variable={"__shape__": "(65536, 65536)"}), "x would have the shape"),
        (one_layer(variable={"__dtype__": "99"}), "'x' has __dtype__='99'"),
        (one_layer(variable={"__lr_mult__": "fast"}), "'x' has __lr_mult__='fast'"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_graph_is_named_with_the_cause(tmp_path, text, cause):
    (tmp_path / "net-symbol.json").write_text(text)
    with pytest.raises(mt.FormatError, match=f"net-symbol.json: .*{cause}"):
        mt.load_model(tmp_path / "net")


def test_a_function_in_a_python_file(tmp_path):
    (tmp_path / "neighbour_of_net.py").write_text("NAME = 'w'")
    (path := tmp_path / "net.py").write_text(
        "import mxnet as mx\nfrom neighbour_of_net import NAME\n"
        "def build(): return mx.sym.var(NAME)\n"
        "def both(): return build(), {NAME: mx.nd.ones(1)}\n"
        "def nothing(): pass\n"
        "if __name__ == '__main__': raise SystemExit\n"
    )
    net, params = mt.load_model(f"{path}:build")
    assert (net.name, params) == ("w", None)
    assert mt.load_model(f"{path}:both").params["w"] == 1
    for suffix, cause in (":biuld", "Did you mean 'build'"), (":nothing", "returned a NoneType"), ("", "Name the"):
        with pytest.raises(mt.InputError, match=cause):
            mt.load_model(f"{path}{suffix}")
    assert str(tmp_path) not in sys.path


class Pair(nn.HybridBlock):
    """Two layers under names, which are declared in another order than they are called."""

    def __init__(self, first, second):
        super().__init__()
        self.second, self.first = second, first

    def hybrid_forward(self, F, x):
        return self.second(F.tanh(self.first(x)))


class Backwards(nn.HybridSequential):
    def hybrid_forward(self, F, x):
        return self[0](F.tanh(self[1](x)))


def stacked(kind, *layers):
    net = kind()
    net.add(*layers)
    return net


def exported_with_save_parameters(net, shape, folder):
    """The model as `load_model` finds it, a batch, and the block's result."""
    net.initialize(mx.init.Xavier())
    net.hybridize()
    batch = mx.nd.array(np.random.default_rng(0).normal(size=shape))
    net(batch)
    for parameter in net.collect_params().values():
        if parameter.data().ndim == 1:
            parameter.set_data(mx.nd.random.uniform(0.5, 1, parameter.shape))
    net.export(str(folder / "net"))
    net.save_parameters(str(folder / "net-0000.params"))
    return *mt.load_model(folder / "net"), batch, net(batch).asnumpy()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Dense(3), (2, 5)),
        (gluon_net, (2, 5)),
        (lambda: Pair(nn.Dense(4), nn.Dense(4)), (2, 5)),
        (lambda: stacked(nn.HybridSequential, *(nn.Dense(5, "tanh") for _ in range(12))), (2, 5)),
        (lambda: stacked(nn.HybridSequential, mx.gluon.rnn.LSTM(5, 2, input_size=5), nn.PReLU()), (3, 2, 5)),
        (lambda: vision.ResNetV1(vision.BasicBlockV1, [2, 2], [4, 4, 8], classes=3, thumbnail=True), (2, 3, 8, 8)),
    ],
)
def test_a_save_parameters_file_loads_into_the_exported_symbol(tmp_path, build, shape):
    net, params, batch, expected = exported_with_save_parameters(build(), shape, tmp_path)
    session = mt.Session(net, {"data": shape}, params=params)
    np.testing.assert_allclose(session.predict(batch)[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("build", [Pair, lambda *layers: stacked(Backwards, *layers)])
def test_a_save_parameters_file_that_fits_in_two_ways_is_refused(tmp_path, build):
    net, params, *_ = exported_with_save_parameters(build(nn.Dense(5), nn.Dense(5)), (2, 5), tmp_path)
    with pytest.raises(mt.InputError, match=r"save_parameters.*block's export\(\)"):
        mt.Session(net, {"data": (2, 5)}, params=params)


def test_arrays_without_names_are_called_so(tmp_path):
    session = mt.Session(symbol_net(), {"data": X.shape})
    np.savez(tmp_path / "net.npz", *[array.asnumpy() for array in session.params.values()])
    with pytest.raises(mt.InputError, match="saved without names"):
        session.set_params(mt.load_params(tmp_path / "net.npz"))
    with pytest.raises(mt.InputError, match="a list, so they have no names"):
        session.set_params(list(session.params.values()))


@pytest.mark.parametrize("name", ["NET.PARAMS", "NET-0003.Params"])
def test_the_case_of_the_extension_does_not_matter(tmp_path, name):
    session = trained(mt.Session(symbol_net(), {"data": X.shape}, optimizer=mt.SGD(0.1)))
    session.symbol.save(str(tmp_path / "NET-symbol.json"))
    mt.save_params(session, tmp_path / name)
    mt.save_params(session, tmp_path / "other.params")
    assert (tmp_path / name).read_bytes() == (tmp_path / "other.params").read_bytes()
    for path in (name, "NET"):
        assert mt.load_model(tmp_path / path).params.keys() == session.params.keys()


def test_export_cuts_the_graph_at_outputs(tmp_path):
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=6, name="embedding")
    net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=3, name="classes"), name="softmax")
    session = trained(mt.Session(net, {"data": X.shape}, optimizer=mt.SGD(0.1)))
    graph, params = map(str, mt.export(session, tmp_path / "net", outputs=["embedding"]))
    assert set(mx.nd.load(params)) == {"arg:embedding_weight", "arg:embedding_bias"}
    weight, bias = (session.params[f"embedding_{role}"].asnumpy() for role in ("weight", "bias"))
    found = mx.gluon.SymbolBlock.imports(graph, ["data"], params)(mx.nd.array(X))
    np.testing.assert_allclose(found.asnumpy(), X @ weight.T + bias, atol=1e-5)
    causes = {("embeding_output",): "Did you mean 'embedding_output'", (): "at least one", "classes_bias": "any input"}
    for outputs, cause in causes.items():
        with pytest.raises(mt.InputError, match=cause):
            mt.export(session, tmp_path / "other", outputs=outputs)
