import runpy
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

import mxtrain as mt

S = mx.sym
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(7, 4)).astype("float32"), np.arange(7) % 3
IMAGES = RANDOM.normal(size=(9, 3, 24, 24)).astype("float32"), np.arange(9) % 3


def session_of(net, batch=ROWS, **options):
    return mt.Session(net, {"data": batch[0].shape}, **{"optimizer": mt.SGD(0.1, momentum=0.9), **options})


def values(session, batch=ROWS, **options):
    with mt.Monitor(1, lambda x: x, **options).install(session) as monitor:
        session.step(batch)
    monitor.uninstall()
    assert len({record.name for record in monitor.records}) == len(monitor.records)
    return {name: value for _, name, value in monitor.records}


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name, value in expected.items():
        assert np.shape(actual[name]) == np.shape(value), name
        np.testing.assert_allclose(actual[name], value, rtol=1e-3, atol=2e-5, err_msg=name)


def convolutions():
    net = S.var("data")
    for index, filters in (1, 12), (2, 20):
        net = S.Convolution(net, kernel=(3, 3), num_filter=filters, no_bias=True, name=f"conv{index}")
        net = S.Activation(S.BatchNorm(net, name=f"bn{index}"), act_type="sigmoid", name=f"act{index}")
        net = S.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max", name=f"pool{index}")
    return S.SoftmaxOutput(S.FullyConnected(net, num_hidden=3, name="out"), name="softmax")


def test_gradients_are_those_of_the_mean_loss(mlp, context):
    session = session_of(mlp(), context=context)
    before = session.params["out_weight"].asnumpy()
    seen = values(session)
    error = (seen["softmax_output"] - np.eye(3)[ROWS[1]]) / 7
    np.testing.assert_allclose(seen["out_output_backward"], error, atol=1e-6)
    np.testing.assert_allclose(seen["out_weight_backward"], error.T @ seen["act1_output"], atol=1e-6)
    change = np.linalg.norm(seen["out_weight"] - before) / np.linalg.norm(before)
    assert change > 0 and seen["out_weight_update"] == pytest.approx(change, rel=1e-4)


@pytest.mark.parametrize("monitor_all", [False, True])
def test_rewrites_are_invisible(monitor_all, context):
    fast, plain = (session_of(convolutions(), IMAGES, context=context, optimize=flag) for flag in (True, False))
    seen = values(fast, IMAGES, monitor_all=monitor_all)
    assert_same(seen, values(plain, IMAGES, monitor_all=monitor_all))
    assert seen["act1_output_backward"].shape == (9, 12, 22, 22) and ("conv2_data" in seen) == monitor_all
    assert not [name for name in seen if "mxtrain" in name]


def test_watching_does_not_change_training(context):
    watched, plain = (session_of(convolutions(), IMAGES, context=context) for _ in range(2))
    for session, monitor in (watched, mt.Monitor(2, check_finite=True)), (plain, None):
        mt.fit(session, [IMAGES] * 3, epochs=1, monitor=monitor, progress=False)
    assert_same(*({name: array.asnumpy() for name, array in s.params.items()} for s in (watched, plain)))
    assert watched.watchers == []


@pytest.mark.parametrize("rows", [7, 6, 1])
def test_two_devices_give_the_records_of_one(rows, reduction):
    weight = S.tanh(S.var("weight", shape=(3, 4)), name="bounded")
    net = S.transpose(S.FullyConnected(S.var("data"), weight, num_hidden=3, name="fc"), name="columns")
    net = S.make_loss(S.mean(S.square(net, name="square"), name="mean"), name="loss")
    batch = (ROWS[0][:rows],)
    one, two = (values(session_of(net, context=contexts), batch) for contexts in ("cpu", ["cpu:0", "cpu:1"]))
    assert_same(two, one)
    assert {"columns_output_backward", "bounded_output_backward", "mean_output"} <= set(two)


def test_a_traced_block_has_the_names_of_an_eager_one(context):
    net = nn.HybridSequential()
    net.add(nn.Dense(5, activation="relu"), nn.BatchNorm(), nn.Dense(3))
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    traced = values(session_of(net, loss=loss, context=context))
    with mt.Monitor(1).install(net) as monitor:
        with mx.autograd.record():
            result = loss(net(mx.nd.array(ROWS[0], context)), mx.nd.array(ROWS[1], context))
        result.backward()
    assert {record.name for record in monitor.records} <= set(traced)


def test_predictions_and_steps_without_an_update(mlp, context):
    session = session_of(mlp(), context=context, frozen=["fc1"])
    monitor = mt.Monitor(1).install(session)
    with monitor:
        session.predict(ROWS[:1])
    assert {record.kind for record in monitor.records} == {"input", "activation", "weight"}
    with monitor:
        session.step(ROWS, update=False)
    gradients = {record.name for record in monitor.records if record.kind in ("gradient", "update")}
    assert gradients == {"out_output_backward", "out_weight_backward", "out_bias_backward"}


def test_steps_count_updates(mlp, context):
    session, seen = session_of(mlp(), context=context, accumulate=2), []
    for _ in range(4):
        session.step(ROWS)
    monitor = mt.Monitor(2, pattern="out_weight_").install(session)
    for _ in range(8):
        monitor.tic()
        session.step(ROWS)
        seen += [record[:2] for record in monitor.toc()]
    assert seen == [(step, f"out_weight_{end}") for step in (3, 5) for end in ("backward", "update")]


def fragile():
    net = S.BatchNorm(S.FullyConnected(S.var("data"), num_hidden=4, name="fc"), name="bn")
    net = net + S.log(S.var("data") + 10, name="logarithm")
    return S.SoftmaxOutput(S.FullyConnected(net, num_hidden=3, name="out"), name="softmax")


@pytest.mark.parametrize("contexts", ["cpu", ["cpu:0", "cpu:1"]])
@pytest.mark.parametrize("interval", [1, 100])
@pytest.mark.parametrize(("value", "name"), [(-20, "logarithm_output"), (np.nan, "data")])
def test_check_finite_stops_any_step_and_changes_nothing(value, name, interval, contexts, tmp_path):
    broken = ROWS[0].copy()
    broken[5, 1] = value
    checked, plain = (session_of(fragile(), context=contexts) for _ in range(2))
    monitor = mt.Monitor(interval, pattern="out", check_finite=True)
    with pytest.raises(mt.NonFiniteError, match="at step 3") as caught:
        mt.fit(checked, [ROWS, ROWS, (broken, ROWS[1])], epochs=1, monitor=monitor, progress=False)
    assert caught.value.name == name and ("from -10 to" in str(caught.value)) == (name != "data")
    for session, steps in (checked, 1), (plain, 3):
        for _ in range(steps):
            session.step(ROWS)
    assert_same(*({name: array.asnumpy() for name, array in s.params.items()} for s in (checked, plain)))
    monitor.write_report(tmp_path / "report.html")
    assert f"{name} is the first tensor" in (tmp_path / "report.html").read_text("utf-8")


def test_check_finite_finds_a_gradient_and_needs_no_tic(context):
    net = S.relu(S.FullyConnected(S.var("data"), num_hidden=4, name="fc"), name="relu")
    session = session_of(S.make_loss(S.sqrt(net)), context=context)
    mt.Monitor(100, check_finite=True).install(session)
    with pytest.raises(mt.NonFiniteError, match="gradient of sqrt") as caught:
        session.step(ROWS[:1])
    assert caught.value.name == "relu_output_backward"


def lenet():
    net = S.var("data")
    for filters in 20, 50:
        net = S.Activation(S.Convolution(net, kernel=(5, 5), num_filter=filters), act_type="tanh")
        net = S.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max")
    net = S.Activation(S.FullyConnected(net, num_hidden=500), act_type="tanh")
    return S.SoftmaxOutput(S.FullyConnected(net, num_hidden=10), name="softmax")


@pytest.mark.parametrize(("name", "rows"), [("lenet", 128), ("mlp", 32)])
def test_healthy_runs_have_no_findings(name, rows, mlp, context):
    net, options = lenet(), {"default_initializer": mx.init.Normal(0.1)}
    if name == "mlp":
        net, options = mlp(width=128, classes=10), {}
    session = mt.Session(net, {"data": (rows, 1, 28, 28)}, optimizer=mt.Adam(0.002), context=context, **options)
    monitor, train = mt.Monitor(3), mt.load_mnist("fashion-sample")[0]
    mt.fit(session, train.batch(rows), epochs=1, monitor=monitor, progress=False)
    assert monitor.findings == [] and len({record.kind for record in monitor.records}) == 5


@pytest.mark.parametrize(
    ("name", "expected"),
    [("find_nan", ["log_variance_output is the first", "the loss is -"]), ("module_monitor", ["fc1_weight_update"])],
)
def test_examples(name, expected, capsys, caplog):
    with caplog.at_level("INFO"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    shown = capsys.readouterr().out + caplog.text
    assert [text for text in expected if text not in shown] == []
