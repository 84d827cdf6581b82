import copy
import ctypes
import types

import mxnet as mx
import numpy as np
import pytest
from mxnet.base import _LIB
from nets import S, assert_close, batch, batches, mlp, mlp_probabilities, module_after, session, values

import mxtrain as mt
from mxtrain.runtime import cpu, threads


def test_a_prediction_uses_the_current_weights(context):
    net = S.FullyConnected(S.var("x"), num_hidden=1, name="fc")
    line = mt.Session(net, {"x": (1, 1)}, params={"fc_weight": [[1.0]], "fc_bias": [0.0]}, context=context)
    assert line.predict({"x": [[1]]})[0] == 1
    line.set_params({"fc_weight": [[5.0]], "fc_bias": [2.0]})
    assert line.predict({"x": [[1]]})[0] == 7


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_predict_takes_any_batch_size_and_no_labels(rows, context):
    trained, x = session(context=context), batch(rows)[0]
    [output] = trained.predict({"data": x})
    np.testing.assert_allclose(output, mlp_probabilities(values(trained), x), atol=1e-6)


FORMS = {
    "mapping": lambda x, y: {"softmax_label": y, "data": x, "note": "unused"},
    "list of NDArrays on cpu:1": lambda x, y: [mx.nd.array(a, mx.cpu(1)) for a in (x, y)],
    "DataBatch": lambda x, y: mx.io.DataBatch([mx.nd.array(x)], [mx.nd.array(y)]),
    "padded DataBatch": lambda x, y: mx.io.DataBatch([mx.nd.array([*x, x[0]])], [mx.nd.array([*y, 99])], pad=1),
    "a class of its own": lambda x, y: types.SimpleNamespace(data=[mx.nd.array(x)], label=[mx.nd.array(y)]),
    "other dtypes": lambda x, y: (x.astype(">f8"), y.astype("uint8")),
    "float64 NDArray": lambda x, y: (mx.nd.array(x, dtype="float64"), mx.nd.array(y, dtype="int64")),
    "Fortran order": lambda x, y: (np.asfortranarray(x), np.repeat(y, 2)[::2]),
    "lists": lambda x, y: (x.tolist(), y.astype(int).tolist()),
    "column of labels": lambda x, y: (x, y[:, None]),
    "sparse": lambda x, y: (mx.nd.array(x).tostype("csr"), y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_batch_trains_alike(form):
    trained = session()
    expected = module_after(mlp(), values(trained), [batch()], "sgd", learning_rate=0.1)
    assert trained.step(FORMS[form](*batch())).rows == 4
    assert_close(trained, expected)


def with_label(value):
    x, y = batch()
    y[2] = value
    return x, y


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        *[
            (with_label(value), mt.InputError, f"holds {value}.* at row 2.*from 0 to 2")
            for value in (3, 255, 1.7, np.nan, -1, 1e9)
        ],
        ((batch()[0], batch(7)[1]), mt.ShapeError, r"softmax_label has shape \(7,\), but data has \(4, 5\)"),
        (batch(shape=(6,)), mt.ShapeError, r"'fc1'.*\(8, 6\).*\(8, 5\).*data \(4, 6\)"),
        ({"data": batch()[0], "label": batch()[1]}, mt.InputError, "lacks softmax_label. It holds data, label"),
        ((*batch(), batch()[0]), mt.InputError, "holds 3 arrays"),
        (batch(0), mt.ShapeError, "no rows"),
        ((batch()[0], list("abcd")), mt.InputError, "softmax_label must hold numbers"),
        (
            {"data": batch()[0], "fc1_bias": np.ones(8)},
            mt.InputError,
            "fc1_bias, which this Session treats as a parameter",
        ),
        (None, mt.InputError, "A batch is a mapping"),
    ],
)
def test_a_refused_batch_changes_nothing(bad, error, message):
    trained, metric = session(mlp(norm=True), optimizer=mt.Adam()), mt.Accuracy()
    before = values(trained)
    with pytest.raises(error, match=message.replace("1000000000.0", r"1(e\+09|000000000)")):
        trained.step(bad, metrics=[metric])
    assert_close(trained, before, 0)
    assert (trained.updates, metric.num_inst) == (0, 0)


def test_a_metric_that_refuses_changes_nothing():
    trained, accuracy = session(mlp(norm=True)), mt.Accuracy()
    before = values(trained)
    with pytest.raises(mt.ShapeError):
        trained.step(batch(), metrics=[accuracy, mt.MSE()])
    assert_close(trained, before, 0)
    assert accuracy.num_inst == 0


def test_large_ids_arrive_whole_or_are_refused():
    net, ids = S.identity(S.var("id")), np.array([[2**24 + 1]])
    assert mt.Session(net, {"id": mt.Spec((1, 1), "int64")}).predict(ids)[0] == 2**24 + 1
    with pytest.raises(mt.InputError, match=r"16777217 at row 0.*Spec\(shape, 'int64'\)"):
        mt.Session(net, {"id": (1, 1)}).predict(ids)


def test_an_id_outside_the_embedding_is_refused():
    embedded = mt.Session(
        S.Embedding(S.var("id"), input_dim=5, output_dim=2, name="table"), {"id": mt.Spec((2, 2), "int32")}
    )
    np.testing.assert_array_equal(embedded.predict(np.array([[4, 0]]))[0][0], values(embedded)["table_weight"][[4, 0]])
    with pytest.raises(mt.InputError, match=r"holds 5 at row 0, position \(1,\).*'table'"):
        embedded.predict(np.array([[4, 5]]))


@pytest.mark.parametrize("on_device", ["0", "1"])
def test_results_and_metrics_come_from_one_pass_and_stay(on_device, monkeypatch):
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", on_device)
    trained, (x, y) = session(), batch()
    expected = mlp_probabilities(values(trained), x)
    metrics = [mt.CrossEntropy(), mt.Loss(), mx.metric.CrossEntropy()]
    result = trained.step((x, y), metrics=metrics)
    trained.step(batch(seed=1))
    np.testing.assert_allclose(result.outputs[0], expected, atol=1e-6)
    loss = -np.log(expected[range(4), y.astype(int)]).mean()
    assert [result.loss, *(metric.get()[1] for metric in metrics)] == pytest.approx([loss] * 4, rel=1e-5)


@pytest.mark.parametrize("metric", [mt.Accuracy, mx.metric.Accuracy, lambda: mx.metric.create(["acc"])])
def test_an_iterators_padding_is_not_scored(metric):
    scorer = mt.Session(S.SoftmaxOutput(S.var("data"), name="softmax"), {"data": (4, 2)})
    iterator = mx.io.NDArrayIter(np.tile([1.0, 0.0], (5, 1)), np.array([1, 1, 1, 0, 0]), batch_size=4)
    reused = metric()
    assert [scorer.evaluate(iterator, [reused]) for _ in range(2)] == [{"accuracy": 0.4}] * 2


def two_heads():
    h = S.FullyConnected(S.concat(S.var("b"), S.var("a")), num_hidden=6, name="fc")
    value = S.LinearRegressionOutput(S.FullyConnected(h, num_hidden=1, name="fc_value"), name="value")
    return S.Group([S.SoftmaxOutput(S.FullyConnected(h, num_hidden=3, name="fc_class"), name="class"), value])


def test_several_inputs_labels_and_heads_go_by_name():
    (b, classes), (a, targets) = batch(), batch(seed=1, shape=(2,))
    trained = mt.Session(two_heads(), {"b": (4, 5), "a": (4, 2)}, optimizer=mt.SGD(0.1))
    expected = module_after(
        two_heads(),
        values(trained),
        [(b, a, classes, targets)],
        "sgd",
        ["b", "a"],
        ["class_label", "value_label"],
        learning_rate=0.1,
    )
    iterator = mx.io.NDArrayIter({"b": b, "a": a}, {"value_label": targets, "class_label": classes}, batch_size=4)
    mt.fit(trained, iterator, epochs=1, progress=False)
    assert_close(trained, expected)

    probabilities, predicted = trained.predict((b, a))
    metrics = [
        mt.Accuracy(),
        mt.MSE(output="value"),
        mt.MAE(label="value_label"),
        mx.metric.RMSE(output_names=["value_output"], label_names=["value_label"]),
    ]
    errors = predicted[:, 0] - targets
    assert list(trained.evaluate(iterator, metrics).values()) == pytest.approx(
        [
            (probabilities.argmax(1) == classes).mean(),
            (errors**2).mean(),
            abs(errors).mean(),
            (errors**2).mean() ** 0.5,
        ],
        rel=1e-5,
    )


def test_a_heads_label_needs_no_special_name():
    net = S.SoftmaxOutput(S.FullyConnected(S.var("data"), num_hidden=3, name="fc"), S.var("y"))
    assert (list(session(net).labels), list(session(net).params)) == (["y"], ["fc_weight", "fc_bias"])


def test_variables_of_one_name_are_one_parameter():
    net = S.MakeLoss(
        S.broadcast_mul(S.var("data"), S.var("w", shape=(1, 1)))
        + S.broadcast_mul(S.var("data"), S.var("w", shape=(1, 1)))
    )
    trained = session(net, (1, 1))
    trained.step(np.full((1, 1), 3))
    assert trained.grads["w"].asscalar() == 6


def test_frozen_parameters_have_no_gradient_and_can_thaw():
    trained = session(frozen=["fc1"], optimizer=mt.Adam(0.01, wd=0.1))
    start = values(trained)
    trained.step(batch())
    assert list(trained.grads) == ["fc2_weight", "fc2_bias"]
    assert_close(
        trained,
        module_after(mlp(), start, [batch()], "adam", fixed=["fc1_weight", "fc1_bias"], learning_rate=0.01, wd=0.1),
    )

    trained.frozen, before = "fc2_.*", values(trained)
    trained.step(batch())
    after = values(trained)
    np.testing.assert_array_equal(after["fc2_weight"], before["fc2_weight"])
    np.testing.assert_allclose(abs(after["fc1_weight"] - before["fc1_weight"]), 0.01, rtol=0.01)  # Adam's first step


def test_a_frozen_batch_norm_keeps_its_statistics():
    trained = session(mlp(norm=True), frozen="bn")
    before = values(trained)
    trained.step(batch())
    assert [name for name, array in values(trained).items() if (array == before[name]).all()] == [
        n for n in before if n.startswith("bn_")
    ]


def test_multipliers_go_by_name_or_pattern():
    plain, scaled = (
        session(optimizer=mt.SGD(0.1)),
        session(optimizer=mt.SGD(0.1, wd=1), lr_mult={"fc2": 3}, wd_mult={"fc2_weight": 0}),
    )
    start = values(plain)
    for trained in (plain, scaled):
        trained.step(batch())
    moves = {name: array - start[name] for name, array in values(plain).items()}
    expected = {name: start[name] + move * (3 if "fc2" in name else 1) for name, move in moves.items()}
    expected["fc1_weight"] -= 0.1 * start["fc1_weight"]
    assert_close(scaled, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: session(frozen=["fc3"]), "no parameter named 'fc3'"),
        (lambda: session(frozen="*bias"), "neither a name nor a regular expression"),
        (lambda: session(frozen=".*").step(batch()), "Every parameter is frozen"),
        (lambda: session(lr_mult={"fc1": -1}), "multiplier of 'fc1'"),
        (lambda: session(optimizer=None).step(batch()), "no optimizer"),
        (lambda: session(loss=mx.gluon.loss.L2Loss()), "loss= is for Gluon blocks"),
        (lambda: session(labels=["label"]), "no input named 'label'"),
        (lambda: session(accumulate=0), "accumulate must be"),
        (lambda: session(seed=-1), "seed must be"),
        (lambda: session(kvstore="dist_sync"), "mxtrain launch"),
        (lambda: session(kvstore="dist_async"), "kvstore must be"),
        (lambda: session().evaluate([], [mt.Accuracy()]), "no batches"),
        (lambda: session().evaluate(batch(), [mt.Accuracy()]), "put a single batch into a list"),
        (lambda: session().evaluate([batch()], [mt.Accuracy(), mt.Accuracy()]), "Several metrics are named accuracy"),
        (lambda: session().evaluate([batch()], ["acc"]), "Expected a metric"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(mt.InputError, match=message):
        call()


@pytest.mark.parametrize("optimizer", [lambda: mt.Adam(0.01), lambda: mx.optimizer.Nadam(0.01)], ids=["own", "stock"])
def test_to_moves_parameters_and_optimizer_state(optimizer):
    moved, stayed = (session(mlp(norm=True, dropout=0.3), optimizer=optimizer()) for _ in range(2))
    for index, item in enumerate(batches(6)):
        if index == 3:
            assert moved.to("cpu:1") is moved
        moved.step(item)
        stayed.step(item)
    assert (
        {array.context for array in [*moved.params.values(), *moved.updater.state()[0].values()]}
        == {moved.context}
        == {mx.cpu(1)}
    )
    assert moved.updates == 6
    assert_close(moved, stayed, 0)


def test_dropout_is_a_function_of_seed_and_update():
    def masks(seed, noise):
        trained = session(mlp(dropout=0.5), seed=seed)
        found = []
        for _ in range(2):
            mx.nd.random.uniform(shape=noise).wait_to_read()
            found.append((trained.step(batch(), fetch="drop").fetched["drop"] == 0).tolist())
        return found

    first = masks(0, 1)
    assert first == masks(0, 1000) != masks(1, 1)
    assert first[0] != first[1]


def test_a_dry_step_changes_only_the_gradients():
    trained = session(mlp(norm=True), optimizer=None)
    before = values(trained)
    trained.step(batch(), update=False)
    assert_close(trained, before, 0)
    assert trained.grads["fc2_bias"].asnumpy().any()


def test_summary_lists_layers_and_counts():
    lines = [line.split() for line in session(mlp(norm=True), frozen="fc2").summary().splitlines()]
    assert ["fc1", "FullyConnected", "(4,", "8)", "48"] in lines
    assert " ".join(lines[-1]) == "91 parameters (64 trainable, 27 frozen), 16 auxiliary values"


def test_an_autoencoders_label_is_its_input():
    data, x = S.var("data"), batch()[0]
    trained = session(S.LinearRegressionOutput(S.FullyConnected(data, num_hidden=5), data))
    error = ((trained.predict(x)[0] - x) ** 2).mean()
    assert trained.evaluate([(x,)], [mt.MSE(), mt.Loss()]) == pytest.approx({"mse": error, "loss": error / 2})


def test_a_fixed_width_is_blamed_on_its_reshape():
    fixed = session(
        S.SoftmaxOutput(S.Reshape(S.var("data"), shape=(4, 5), name="fixed"), name="softmax"), optimizer=None
    )
    with pytest.raises(mt.ShapeError, match=r"'fixed' \(Reshape\) can't turn data \(4, 6\) into \(4, 5\)"):
        fixed.evaluate([batch(shape=(6,))], mt.Accuracy())


def test_a_stock_optimizers_own_multipliers_count():
    optimizer = mx.optimizer.SGD(param_idx2name={0: "fc1_weight"})
    optimizer.set_lr_mult({0: 0.0, "fc2_bias": 0.0})
    trained = session(optimizer=optimizer)
    before = values(trained)
    trained.step(batch())
    assert [name for name, array in values(trained).items() if (array == before[name]).all()] == [
        "fc1_weight",
        "fc2_bias",
    ]


def test_a_deep_copy_of_the_parameters_is_a_snapshot():
    trained = session()
    snapshot, before = copy.deepcopy(trained.params), values(trained)
    trained.step(batch())
    assert_close(snapshot, before, 0)


@pytest.mark.skipif(not cpu.can_lower_threads(), reason="needs several cores, and no thread count set by the user")
def test_a_tiny_step_gives_the_threads_back_even_if_it_fails():
    counts = []
    note = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
        lambda *_: counts.append(_LIB.omp_get_max_threads())
    )

    def count_threads(*_):
        _LIB.MXEnginePushSync(note, None, None, (ctypes.c_int * 2)(1, 0), None, 0, None, 0, None, 0, None)
        mx.nd.waitall()
        return 0

    trained, data = session(shape=(4, 5000), context="cpu"), batch(shape=(5000,))
    trained.step(data, metrics=mx.metric.CustomMetric(count_threads))
    with pytest.raises(mt.ShapeError):
        trained.step(data, metrics=mt.MSE())
    mx.nd.waitall()
    count_threads()
    assert counts == [1, threads.default_threads()]
