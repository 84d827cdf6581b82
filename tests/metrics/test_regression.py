import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mxtrain as mt


@given(rows=st.lists(st.integers(1, 6), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_every_unmasked_element_counts_once(put, rows, seed):
    rng, metrics, errors, outputs = np.random.default_rng(seed), [mt.MSE(), mt.MAE(), mt.Loss()], [], []
    for count in rows:
        label, pred = rng.normal(size=(2, count, 3))
        mask = rng.random(label.shape) < [0, 0.5, 0.5]
        errors.extend((pred - label)[~mask])
        outputs.extend(pred[~mask])
        label[mask] = pred[mask] = np.inf
        for metric in metrics:
            metric.update(np.ma.array(label, mask=mask), put(pred))
    expected = [np.square(errors).mean(), np.abs(errors).mean(), np.mean(outputs)]
    assert [metric.get()[1] for metric in metrics] == pytest.approx(expected, 1e-12)


def test_shapes_are_never_broadcast(value):
    assert value(mt.MSE(), [1, 2], [[1], [4]]) == 2
    for label in (np.zeros(2), np.zeros((3, 2))):
        with pytest.raises(mt.ShapeError, match=r"\(2, 3\)"):
            value(mt.MAE(), label, np.zeros((2, 3)))


def test_small_types_do_not_overflow(value):
    assert value(mt.MSE(), np.array([200], np.uint8), np.array([0], np.uint8)) == 40000
    assert value(mt.MSE(), [0], np.array([1000], np.float16)) == 1e6


def test_missing_labels_are_refused_or_ignored(value):
    with pytest.raises(mt.InputError, match="row 0, position 1 is nan"):
        value(mt.MAE(), [[1, math.nan]], [[3, 3]])
    assert value(mt.MAE(ignore_label=math.nan), [[1, math.nan]], [[3, 3]]) == 2


@pytest.mark.parametrize("metric", [mt.MSE, mt.MAE, mt.Loss])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_broken_predictions_never_score_well(value, metric, bad):
    assert not value(metric(), [0, 0], [0, bad]) < math.inf


def test_loss_needs_no_labels(put):
    outputs, every, second = [put([1.0, 2.0]), put([6.0])], mt.Loss(), mt.Loss(output=1)
    every.update(None, outputs)
    second.update([], outputs)
    assert (every.get(), second.get()) == (("loss", 3), ("loss", 6))
