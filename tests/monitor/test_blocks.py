import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from mxtrain.errors import NonFiniteError
from mxtrain.monitor import Monitor

MODES = {
    "eager": lambda net: None,
    "hybrid": lambda net: net.hybridize(),
    "static": lambda net: net.hybridize(static_alloc=True, static_shape=True),
    "children": lambda net: [child.hybridize() for child in net],
}
DATA = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


def network(context, mode="hybrid", *middle):
    mx.random.seed(0)
    net = nn.HybridSequential(prefix="")
    net.add(nn.Dense(5, activation="tanh", prefix="first_"), *middle, nn.Dense(2, prefix="last_"))
    net.initialize(mx.init.Xavier(), context)
    MODES[mode](net)
    return net, gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})


def step(net, trainer, contexts):
    with autograd.record():
        losses = [net(part).square().sum() / 2 for part in gluon.utils.split_and_load(DATA, contexts, even_split=False)]
    autograd.backward(losses)
    trainer.step(len(DATA))


@pytest.mark.parametrize("mode", MODES)
def test_records_follow_the_formulas(mode, context):
    net, trainer = network(context, mode)
    monitor = Monitor(2, lambda x: x).install(net)
    for _ in range(3):
        before = {name: p.data().asnumpy() for name, p in net.collect_params().items()} if monitor.step == 2 else {}
        with monitor:
            step(net, trainer, [context])
    records = {record.name: record for record in monitor.records}
    linear = DATA @ before["first_weight"].T + before["first_bias"]
    output = np.tanh(linear) @ before["last_weight"].T + before["last_bias"]
    to_linear = output @ before["last_weight"] * (1 - np.tanh(linear) ** 2)
    expected = {
        "data": DATA,
        "first_fwd_output": linear,
        "first_tanh_fwd_output": np.tanh(linear),
        "last_fwd_output_backward": output,
        "first_fwd_output_backward": to_linear,
        "first_weight_backward": to_linear.T @ DATA,
        "first_weight_update": np.linalg.norm(to_linear.T @ DATA / 60) / np.linalg.norm(before["first_weight"]),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(records[name].value, value, rtol=1e-4, atol=1e-6, err_msg=name)
    assert len(records) == len(monitor.records) == 1 + 3 * 2 + 4 * 3
    assert records["first_tanh_fwd_output"].op == "tanh" and records["data"].step == 3


@pytest.mark.parametrize("mode", ["eager", "static"])
def test_watching_changes_neither_training_nor_export(mode, context, tmp_path):
    results = []
    for pattern in None, ".*":
        net, trainer = network(context, mode, nn.BatchNorm(prefix="norm_"), nn.Dropout(0.3))
        monitor = Monitor(1).install(net if pattern else nn.Dense(1))
        for _ in range(3):
            with monitor:
                step(net, trainer, [context])
        results.append([p.data().asnumpy() for p in net.collect_params().values()])
    for plain, watched in zip(*results):
        np.testing.assert_allclose(watched, plain, atol=1e-5)
    assert {r.kind for r in monitor.records if "running" in r.name} == {"state"} and "forward" not in vars(net)
    if mode == "static":
        net.export(str(tmp_path / "net"))
        assert (tmp_path / "net-symbol.json").exists()


@pytest.mark.parametrize("update_on_kvstore", [True, False])
def test_two_devices_give_the_records_of_one(update_on_kvstore):
    runs = []
    for contexts in [mx.cpu(0)], [mx.cpu(0), mx.cpu(1)]:
        net, _ = network(contexts)
        on_store = update_on_kvstore and len(contexts) > 1
        trainer = gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=on_store)
        with Monitor(1, lambda x: x, sort=True).install(net) as monitor:
            step(net, trainer, contexts)
        runs.append(monitor.records)
    assert [record.name for record in runs[0]] == [record.name for record in runs[1]]
    for one, two in zip(*runs):
        np.testing.assert_allclose(two.value, one.value, rtol=1e-3, atol=1e-6, err_msg=one.name)


def test_plain_blocks_recurrent_layers_and_two_monitors(context):
    class Tagger(gluon.Block):
        def __init__(self):
            super().__init__(prefix="tagger_")
            self.embed, self.lstm = (
                nn.Embedding(9, 3, sparse_grad=True, prefix="embed_"),
                gluon.rnn.LSTM(4, prefix="l_"),
            )

        def forward(self, ids):
            output, _ = self.lstm(self.embed(ids), self.lstm.begin_state(2, ctx=ids.context))
            return output * float(ids.max().asscalar())

    net = Tagger()
    net.initialize(ctx=context)
    with Monitor(1).install(net) as first, Monitor(1).install(net) as second:
        with autograd.record():
            output = net(mx.nd.array([[1, 2], [3, 4]], context, "int32"))
        output.backward()
    values = [{name: value for _, name, value in monitor.records} for monitor in (first, second)]
    assert values[0] == pytest.approx(values[1])
    assert values[0]["l_fwd_output0_backward"] == 4 and values[0]["embed_weight_backward"] > 0


def test_inference_and_frozen_layers_have_no_gradients(context):
    net, trainer = network(context)
    net[0].collect_params().setattr("grad_req", "null")
    monitor = Monitor(1, pattern=".*(backward|update)|data").install(net)
    with monitor:
        step(net, trainer, [context])
    assert {record.layer for record in monitor.records} == {"data", "last", "last_fwd"}
    with monitor:
        net(mx.nd.array(DATA, context))
    assert [record.name for record in monitor.records] == ["data"]


@pytest.mark.parametrize(("function", "name"), [("log", "odd_fwd_output"), ("root", "first_tanh_fwd_output_backward")])
def test_check_finite_names_the_block(function, name, context):
    functions = {"log": lambda F, x: F.log(x), "root": lambda F, x: F.sqrt(x * 0)}
    net, trainer = network(context, "hybrid", nn.HybridLambda(functions[function], prefix="odd_"))
    with pytest.raises(NonFiniteError, match="odd_fwd") as caught, Monitor(1, check_finite=True).install(net):
        step(net, trainer, [context])
    assert caught.value.name == name


def test_an_imported_symbol_block_shows_its_inner_tensors(context, mlp):
    inner = mlp().get_internals()["out_output"]
    net = gluon.SymbolBlock(inner, mx.sym.var("data", dtype="float32"))
    net.initialize(ctx=context)
    with Monitor(1, lambda x: x).install(net) as monitor:
        step(net, gluon.Trainer(net.collect_params(), "sgd"), [context])
    values = {name: value for _, name, value in monitor.records}
    np.testing.assert_array_equal(values["act1_output"], np.maximum(values["fc1_output"], 0))
    assert "fc1_weight_backward" in values


def test_numpy_style_arrays(context):
    with mx.util.np_shape(), mx.util.np_array():
        net, _ = network(context)
        with Monitor(1).install(net) as monitor:
            with autograd.record():
                loss = net(mx.np.array(DATA, ctx=context)).sum()
            loss.backward()
    assert {name: value for _, name, value in monitor.records}["last_fwd_output_backward"] == 1
