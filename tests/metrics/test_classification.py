import math

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import mxtrain as mt

P = [[0.9, 0.1], [0.8, 0.2]]


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("label", "pred", "options", "accuracy", "entropy"),
    [
        ([0, -1], P, {"ignore_label": -1}, 1, 0.105),
        ([0, math.nan], P, {"ignore_label": math.nan}, 1, 0.105),
        (np.ma.array([0, 99], mask=[0, 1]), P, {}, 1, 0.105),
        ([[1, 0], [1, 0]], P, {}, 1, 0.164),
        (np.ma.array([[1, 0], [0, 0]], mask=[[0, 0], [1, 1]]), P, {}, 1, 0.105),
        ([[1, 0], [0, 1]], P, {"ignore_label": 1}, 1, 0.105),
        ([[1, 0], [-1, -1]], P, {"ignore_label": -1}, 1, 0.105),
        ([[[1, 0]], [[1, 0]]], [[P[0]], [P[1]]], {}, 1, 0.164),
        ([[0.75, 0.25]], P[:1], {}, 1, 0.655),
        ([[0], [1]], P, {}, 0.5, 0.857),
        ([False, True], P, {}, 0.5, 0.857),
        ([0], [[2, -1]], {"from_logits": True}, 1, 0.0486),
        ([1], [[2, -1]], {"from_logits": True}, 0, 3.0486),
        ([1], [[1000.0, -1000.0]], {"from_logits": True}, 0, 2000),
        ([1, 1], [[0.9], [0.8]], {}, 1, 0.164),
        ([[1], [0]], [0.9, 0.8], {}, 0.5, 0.857),
        ([0.75], [[0.9]], {}, 1, 0.655),
        ([1, 0], [[3.0], [-3.0]], {"from_logits": True}, 1, 0.0486),
        ([[[1, 0]]], [[[[0.9, 0.2]]]], {}, 1, 0.164),
        ([1], [[1.0, 0.0]], {}, 0, 27.631),
    ],
)
def test_known_values(value, label, pred, options, accuracy, entropy):
    assert value(mt.Accuracy(**options), label, pred) == accuracy
    assert value(mt.CrossEntropy(**options), label, pred) == approx(entropy, abs=5e-4)


@given(
    shape=st.sampled_from([(1,), (7,), (3, 1), (3, 4), (1, 4), (2, 3, 4)]),
    classes=st.integers(2, 6),
    layout=st.sampled_from(["last", "channels", "rows"]),
    form=st.sampled_from(["ids", "masked", "ignored", "one-hot"]),
    from_logits=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_layout_agrees_with_the_formulas(put, shape, classes, layout, form, from_logits, seed):
    rng = np.random.default_rng(seed)
    logits, ids = rng.normal(size=(*shape, classes)), rng.integers(classes, size=shape)
    real = rng.random(shape) < (0.7 if form in ("masked", "ignored") else 1)
    chosen = np.take_along_axis(softmax(logits), ids[..., None], -1)
    rank = (softmax(logits) > chosen).sum(-1)[real]
    pred = (logits if from_logits else softmax(logits)).astype(np.float32)
    pred[~real] = np.nan
    label = {"masked": np.ma.array(ids, mask=~real), "one-hot": np.eye(classes)[ids]}.get(form, np.where(real, ids, -1))
    if layout == "channels":
        pred, label = np.moveaxis(pred, -1, 1), np.moveaxis(label, -1, 1) if form == "one-hot" else label
    elif layout == "rows":
        pred = pred.reshape(-1, classes)
    options = {"from_logits": from_logits, "ignore_label": -1 if form == "ignored" else None}
    for metric, total in [
        (mt.Accuracy(**options), (rank == 0).sum()),
        (mt.TopKAccuracy(3, **options), (rank < 3).sum()),
        (mt.CrossEntropy(**options), -np.log(chosen[..., 0][real]).sum()),
    ]:
        assert metric.score(label, put(pred), axis=1 if layout == "channels" else -1) == (
            approx(total, 1e-5),
            real.sum(),
        )
        assert metric.num_inst == 0


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 4, 5), 1), ((2, 4, 3), 2), ((2, 3, 3), 1), ((2, 3, 3), 2)])
def test_the_class_axis_is_found_without_a_hint(value, shape, axis):
    pred = softmax(np.random.default_rng(0).normal(size=shape), axis)
    ids = pred.argmax(axis)
    for label in (ids, ids.reshape(2, -1), np.moveaxis(np.eye(3)[ids], -1, axis)):
        assert value(mt.CrossEntropy(), label, pred) == approx(-np.log(pred.max(axis)).mean())


def test_the_axis_option_beats_the_hint():
    pred = np.random.default_rng(0).normal(size=(5, 3, 3))
    assert mt.Accuracy(axis=1).score(pred.argmax(1), pred, axis=-1) == (15, 15)
    assert mt.Accuracy().score(pred.argmax(1), pred, axis=1) == (15, 15)
    assert mt.Accuracy().score(pred.argmax(1), pred, axis=-1)[0] < 15


def test_accuracy_takes_predicted_ids(value):
    assert value(mt.Accuracy(ignore_label=9), [2, 0, 5, 9], [2.0, 1.0, 5.0, 0.0]) == approx(2 / 3)


def test_constant_scores_are_no_better_than_chance(value):
    assert value(mt.TopKAccuracy(2), np.arange(8), np.zeros((8, 8))) == 0.25
    assert value(mt.Accuracy(), np.arange(8), np.zeros((8, 8))) == 0.125


def test_sparse_predictions(context, monkeypatch):
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", "1")
    assert mt.Accuracy().score([0, 1], mx.nd.array(P, context).tostype("csr")) == (1, 2)


def test_half_precision(value):
    assert value(mt.CrossEntropy(), [0, 0], np.array(P, np.float16)) == approx(0.164, abs=1e-3)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("from_logits", [False, True])
def test_broken_predictions_never_score_well(value, bad, from_logits):
    for label, pred in [([0, 0], [[bad, 0], P[0]]), ([0, 0], [[1, bad], P[0]]), ([bad > 0, 1], [[bad], [0.9]])]:
        assert value(mt.Accuracy(from_logits=from_logits), label, pred) == 0.5
        assert value(mt.TopKAccuracy(2, from_logits=from_logits), label, pred) == 0.5
        assert math.isnan(value(mt.CrossEntropy(from_logits=from_logits), label, pred))
        assert math.isnan(value(mt.Perplexity(from_logits=from_logits), label, pred))
    assert value(mt.Accuracy(from_logits=from_logits), [0], [[bad, bad]]) == 0


@pytest.mark.parametrize(
    ("metric", "label", "pred"),
    [
        (mt.CrossEntropy, [0], [[2.0, -1.0]]),
        (mt.CrossEntropy, [1], [[2.0, -1.0]]),
        (mt.Perplexity, [0], [[1.0, 1.0]]),
        (mt.Accuracy, [1], [[2.5]]),
    ],
)
def test_logits_are_not_taken_for_probabilities(value, metric, label, pred):
    with pytest.raises(mt.InputError, match="from_logits=True"):
        value(metric(), label, pred)


@pytest.mark.parametrize("bad", [2, 255, -1, 0.7, math.nan, math.inf])
def test_a_bad_label_is_named_with_its_row(value, bad):
    with pytest.raises(mt.InputError, match=f"row 2 is {bad}"):
        value(mt.Accuracy(ignore_label=-5), [-5, 0, bad], [*P, P[0]])


@pytest.mark.parametrize(
    ("label", "shape", "error", "message"),
    [
        (np.zeros(3), (2, 2), mt.ShapeError, r"\(3,\).*\(2, 2\)"),
        (np.zeros((3, 2)), (2, 3, 5), mt.ShapeError, r"\(3, 2\).*\(2, 3, 5\)"),
        (np.zeros(2), (2, 0), mt.ShapeError, r"\(2, 0\)"),
        (np.ones((2, 2)), (2, 2), mt.InputError, "one-hot"),
        (np.array(["a", "b"]), (2, 2), mt.InputError, "numbers"),
    ],
)
def test_labels_that_do_not_fit(value, label, shape, error, message):
    with pytest.raises(error, match=message):
        value(mt.Accuracy(), label, np.zeros(shape))


def test_perplexity_agrees_with_mxnet_over_uneven_batches(put):
    rng, ours, stock = np.random.default_rng(0), mt.Perplexity(0), mx.metric.Perplexity(0)
    for rows in (9, 2):
        label, pred = rng.integers(4, size=rows), softmax(rng.normal(size=(rows, 4)))
        ours.update([label], [put(pred)])
        stock.update([mx.nd.array(label)], [mx.nd.array(pred)])
    assert ours.get() == ours.get_global() == ("perplexity", approx(stock.get()[1], 1e-5))
    ours.add(1e9, 1)
    assert ours.get()[1] == math.inf
