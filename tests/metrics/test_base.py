import math

import mxnet as mx
import numpy as np
import pytest

import mxtrain as mt

ALL = [mt.Accuracy, mt.TopKAccuracy, mt.CrossEntropy, mt.Perplexity, mt.MSE, mt.MAE, mt.Loss]
RIGHT, WRONG, LABEL = np.array([[0.9, 0.1]]), np.array([[0.1, 0.9]]), np.array([0])


def test_names_directions_and_format():
    stock = [mx.metric.TopKAccuracy(5), mx.metric.Perplexity(None), mx.metric.MSE(), mx.metric.MAE(), mx.metric.Loss()]
    assert {metric().name for metric in ALL} == {"accuracy", "cross-entropy", *(metric.name for metric in stock)}
    assert [metric for metric in ALL if metric.higher_is_better] == [mt.Accuracy, mt.TopKAccuracy]
    metric = mt.CrossEntropy(name="ce")
    assert math.isnan(metric.get()[1])
    metric.add(0.246, 2)
    assert (metric.format(), metric.get()) == ("<CrossEntropy: 0.123>", ("ce", 0.123))


def test_totals_are_python_numbers_in_the_stock_fields():
    metric = mt.Accuracy()
    metric.add(np.float32(2**24), np.int32(2**24))
    metric.reset_local()
    metric.update(LABEL, RIGHT)
    state = [metric.sum_metric, metric.num_inst, metric.global_sum_metric, metric.global_num_inst]
    assert state == [1, 1, 2**24 + 1, 2**24 + 1]
    assert list(map(type, state)) == [float, int, float, int]


def test_a_refused_update_adds_nothing():
    metric = mt.Accuracy()
    with pytest.raises(mt.InputError):
        metric.update([LABEL, LABEL + 7], [RIGHT, RIGHT])
    assert (metric.num_inst, metric.global_num_inst) == (0, 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, (2, 2)), ({"output": "b"}, (1, 1)), ({"label": 0}, (1, 1)), ({"label": "y", "output": "b_output"}, (0, 1))],
)
def test_choosing_among_heads(options, expected):
    metric = mt.Accuracy(**options)
    metric.update_dict({"y": LABEL, "z": LABEL + 1}, {"a_output": RIGHT, "b_output": WRONG})
    assert (metric.sum_metric, metric.num_inst) == expected


@pytest.mark.parametrize(
    ("options", "preds", "message"),
    [
        ({}, [RIGHT, WRONG], "output="),
        ({"output": 2}, [RIGHT, WRONG], "index 2"),
        ({"output": "b"}, [RIGHT, WRONG], "mapping"),
        ({"output": "sofmax"}, {"softmax": RIGHT}, "Did you mean 'softmax'"),
        ({"output": ["a"]}, RIGHT, "name or an index"),
        ({"ignore_label": "pad"}, RIGHT, "number"),
        ({"top_k": 0}, RIGHT, "top_k"),
    ],
)
def test_unclear_choices_are_refused(options, preds, message):
    with pytest.raises(mt.InputError, match=message):
        mt.TopKAccuracy(**options).update(LABEL, preds)


@pytest.mark.parametrize("kind", ALL)
def test_nothing_to_count(kind, put):
    label = np.ma.masked_all((1, 2))
    assert kind().score(label, put(RIGHT)) == (0, 0)
    assert kind().score(np.zeros((0, 2)), np.zeros((0, 2))) == (0, 0)


@pytest.mark.parametrize("kind", ALL)
def test_the_device_path_fetches_one_small_array(kind, context, monkeypatch):
    rng = np.random.default_rng(0)
    label, pred = np.eye(10)[rng.integers(10, size=32)], rng.dirichlet(np.ones(10), 32).astype(np.float32)
    fetched, asnumpy = [], mx.nd.NDArray.asnumpy
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", "1")
    monkeypatch.setattr(mx.nd.NDArray, "asnumpy", lambda array: fetched.append(array.size) or asnumpy(array))
    assert kind().score(label, mx.nd.array(pred, context)) == pytest.approx(kind().score(label, pred), 1e-6)
    assert fetched in ([1], [2])


def test_labels_on_another_context_while_autograd_records(put):
    with mx.autograd.record():
        assert mt.Accuracy().score(mx.nd.array(LABEL, mx.cpu(1)), put(RIGHT)) == (1, 1)


def test_in_module_fit(context):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 4))
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="fc")
    net = mx.sym.Group([mx.sym.BlockGrad(scores, name="scores"), mx.sym.SoftmaxOutput(scores, name="softmax")])
    names = {"output_names": ["softmax_output"]}
    ours = [mt.Accuracy(output="softmax"), mt.CrossEntropy(output="scores", from_logits=True), mt.Loss(output=1)]
    stock = [mx.metric.Accuracy(**names), mx.metric.CrossEntropy(**names), mx.metric.Loss(**names)]
    batches = mx.io.NDArrayIter(x, x.argmax(1), 10)
    mx.mod.Module(net, context=context).fit(batches, eval_metric=ours + stock, num_epoch=2)
    assert [metric.get()[1] for metric in ours] == pytest.approx([metric.get()[1] for metric in stock], 1e-5)
