"""Changing shapes, buckets, and several devices."""

import gc

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nets import S, assert_close, batch, convnet, mlp, session, values

import mxtrain as mt
from mxtrain.backends.mxnet import cache


def unrolled(length):
    steps = S.split(S.var("data"), num_outputs=length, axis=1, squeeze_axis=True)
    weight, h = S.var("step_weight"), 0
    for step in steps:
        h = S.tanh(S.FullyConnected(step, weight, num_hidden=4, no_bias=True) + h)
    if length > 3:
        h = S.FullyConnected(h, num_hidden=4, name="long")
    return S.SoftmaxOutput(S.FullyConnected(h, num_hidden=3, name="fc"), name="softmax"), ["data"], ["softmax_label"]


def as_data_batch(length, seed):
    x, y = batch(4, seed, (length, 2))
    shapes = {"provide_data": [("data", x.shape)], "provide_label": [("softmax_label", y.shape)]}
    return mx.io.DataBatch([mx.nd.array(x)], [mx.nd.array(y)], bucket_key=length, **shapes)


def test_buckets_agree_with_bucketing_module():
    def named(length):
        with mx.name.NameManager():
            return unrolled(length + 2)

    trained = session(lambda key: unrolled(key + 2), (4, 7, 2), bucket_key=5, optimizer=mt.SGD(0.1, 0.9))
    module = mx.mod.BucketingModule(named, 5)
    module.bind([("data", (4, 7, 2))], [("softmax_label", (4,))])
    module.set_params(mt.copy_params(trained, "cpu"), {})
    module.init_optimizer(optimizer="sgd", optimizer_params={"learning_rate": 0.1, "momentum": 0.9})
    for seed, length in enumerate([7, 4, 6, 4, 7, 5]):
        item = as_data_batch(length, seed)
        item.bucket_key -= 2
        trained.step(item)
        module.forward_backward(item)
        module.update()
    assert_close(trained, module.get_params()[0])


def test_a_bucket_updates_only_its_own_parameters():
    trained = session(unrolled, (4, 5, 2))
    trained.step(batch(shape=(5, 2)))
    before = values(trained)
    trained.step(batch(shape=(2, 2)))
    assert [name for name, array in values(trained).items() if (array == before[name]).all()] == [
        "long_weight",
        "long_bias",
    ]
    with pytest.raises(mt.InputError, match="bucket 5 needs long_weight, long_bias.*bucket_key"):
        session(unrolled, (4, 2, 2)).step(batch(shape=(5, 2)))


def test_executors_are_reused_and_their_number_is_bounded():
    def alive():
        return [item for item in gc.get_objects() if isinstance(item, mx.executor.Executor)]

    gc.collect()
    others = alive()
    trained = session()
    for rows in range(2 * cache.CACHE_SIZE, 0, -1):
        trained.step(batch(rows))
    full = alive()
    assert len(full) - len(others) == cache.CACHE_SIZE + 1  # One more lends its memory.
    for rows in (3, 1, 2):
        trained.step(batch(rows))
    assert set(map(id, alive())) == set(map(id, full))


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=2, max_size=6))
def test_executors_that_share_memory_do_not_disturb_each_other(calls):
    shared = session(convnet(), (2, 1, 10, 10))
    for seed, (rows, train) in enumerate(calls):
        data, alone = batch(rows, seed, (1, 10, 10)), session(convnet(), (2, 1, 10, 10), params=shared)
        outputs = [side.step(data).outputs[0] if train else side.predict(data)[0] for side in (shared, alone)]
        np.testing.assert_array_equal(*outputs)
        assert_close(shared, alone, 0)


@pytest.mark.parametrize("on_device", ["0", "1"])
@pytest.mark.parametrize("count", [2, 3])
def test_several_devices_equal_one(count, on_device, monkeypatch):
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", on_device)
    data = mt.Dataset.from_arrays(*batch(16, shape=(1, 10, 10))).shuffle(0)
    runs = []
    for context in ("cpu", [f"cpu:{index}" for index in range(count)]):
        trained = session(convnet(), (7, 1, 10, 10), optimizer=mt.SGD(0.1, 0.9, clip_global_norm=0.5), context=context)
        history = mt.fit(
            trained,
            data.batch(7),
            epochs=2,
            metrics=[mt.Accuracy(), mx.metric.CrossEntropy()],
            validation=data.batch(5),
            progress=False,
        )
        trained.params["fc_bias"][:] = np.arange(3)
        runs.append((trained, history[-1].scores, trained.predict(data.batch(5)[0])[0]))
    (one, scores, outputs), (several, several_scores, several_outputs) = runs
    assert_close(several, one)
    assert several_scores == pytest.approx(scores, rel=1e-5)
    np.testing.assert_allclose(several_outputs, outputs, atol=1e-5)


def test_running_statistics_are_the_mean_over_devices_by_rows():
    trained, (x, y) = session(mlp(norm=True), context=["cpu:0", "cpu:1"]), batch(7)
    hidden = x @ values(trained)["fc1_weight"].T
    trained.step((x, y))
    variance = (4 * hidden[:4].var(0) + 3 * hidden[4:].var(0)) / 7
    np.testing.assert_allclose(values(trained)["bn_moving_mean"], 0.1 * hidden.mean(0), atol=1e-6)
    np.testing.assert_allclose(values(trained)["bn_moving_var"], 0.9 + 0.1 * variance, atol=1e-6)


def test_time_major_inputs_and_tables_are_split_rightly():
    h = S.broadcast_add(S.var("data"), S.var("table"))
    net = S.SoftmaxOutput(S.FullyConnected(S.mean(h, axis=0), num_hidden=3, name="fc"), name="softmax")
    x, y = batch(3, shape=(6, 2))
    sessions = [
        mt.Session(
            net, {"data": mt.Spec((6, 3, 2), batch_axis=1), "table": (6, 1, 2)}, optimizer=mt.SGD(1), context=context
        )
        for context in ("cpu", ["cpu:0", "cpu:1"])
    ]
    results = [trained.step((x.swapaxes(0, 1), np.ones((6, 1, 2)), y)) for trained in sessions]
    assert [result.rows for result in results] == [3, 3]
    assert_close(*sessions)


@pytest.mark.parametrize("flat", [False, True])
def test_time_major_labels_are_split_like_their_input(flat):
    logits = S.FullyConnected(S.var("data"), num_hidden=3, flatten=False, name="fc")
    net = S.SoftmaxOutput(logits.reshape((-1, 3)) if flat else logits, preserve_shape=True, name="softmax")
    x, y = np.random.default_rng(0).normal(size=(4, 4, 2)), np.arange(16) % 3
    inputs = {"data": mt.Spec((4, 4, 2), batch_axis=1)}
    sessions = [
        mt.Session(net, inputs, optimizer=mt.SGD(1), context=context) for context in ("cpu", ["cpu:0", "cpu:1"])
    ]
    for trained in sessions:
        trained.step((x, y if flat else y.reshape(4, 4)))
    assert_close(*sessions)


def test_a_context_named_twice_is_refused():
    with pytest.raises(mt.ContextError, match="each only once"):
        session(context=["cpu", "cpu:0"])
