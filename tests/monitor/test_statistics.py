from fractions import Fraction

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mxtrain.monitor.statistics import Meter, Pending, _on_host, resolve

pytestmark = pytest.mark.usefixtures("reduction")
METER = Meter()


def stats_of(values, context, **options):
    array = values if isinstance(values, mx.nd.NDArray) else mx.nd.array(values, context, values.dtype)
    return resolve([METER.measure(array, **options)])[0]


def assert_describes(stats, values):
    values = values.ravel().astype(np.longdouble)
    good = values[np.isfinite(values)]
    assert (stats.size, stats.nan, stats.inf) == (values.size, np.isnan(values).sum(), np.isinf(values).sum())
    assert stats.zeros == pytest.approx((values == 0).mean())
    if not good.size:
        assert np.isnan([stats.mean, stats.std, stats.min, stats.max, stats.rms]).all()
        return
    assert (stats.min, stats.max) == (float(good.min()), float(good.max()))
    rms = float(np.sqrt((good**2).mean()))
    assert stats.mean == pytest.approx(float(good.mean()), rel=0, abs=rms * 1e-5)
    assert (stats.std, stats.rms) == pytest.approx((float(good.std()), rms), rel=1e-4, abs=rms * 1e-14)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"])
def test_every_dtype(dtype, context):
    values = np.random.default_rng(0).uniform(0, 120, (7, 300)).round().astype(dtype)
    assert_describes(stats_of(values, context), values)


@given(arrays("float32", st.integers(1, 40), elements=st.floats(width=32, allow_subnormal=False)))
def test_any_float32_values(context, values):
    stats = stats_of(values, context, bins=7)
    assert_describes(stats, values)
    assert sum(stats.histogram or ()) == np.isfinite(values).sum()


@pytest.mark.parametrize(
    ("dtype", "mean", "std"),
    [("float32", 0, 1), ("float32", 1e4, 0.01), ("float32", 0, 1e30), ("float32", 0, 1e-30), ("float64", 0, 1e200)],
)
def test_large_tensors_neither_overflow_nor_cancel(dtype, mean, std, context):
    values = np.random.default_rng(0).normal(mean, std, 150_001).astype(dtype)
    assert_describes(stats_of(values, context), values)


def test_sums_of_many_equal_values_keep_their_digits():
    values = np.float32(0.3) * (np.random.default_rng(0).random(300_000) > 0.2)
    assert _on_host(values, "", 0).std == pytest.approx(values.std(dtype=float), rel=2e-5)


def test_large_integers_keep_their_digits(context):
    stats = stats_of(np.array([2**24 + 1, 2**24 + 2]), context)
    assert (stats.min, stats.mean) == (2**24 + 1, pytest.approx(Fraction(2**25 + 3, 2), abs=1e-6))


def test_blocked_layouts_sparse_arrays_views_and_bfloat16(context):
    image, kernel = mx.nd.random.normal(shape=(2, 16, 6, 6), ctx=context), mx.nd.ones((16, 16, 3, 3), context)
    blocked = mx.nd.Convolution(image, kernel, kernel=(3, 3), num_filter=16, no_bias=True)
    assert_describes(stats_of(blocked, context), blocked.asnumpy())
    dense = mx.nd.array([[0, 0], [1, -2], [0, 4]], context)
    for array in dense.tostype("csr"), dense.tostype("row_sparse"):
        assert_describes(stats_of(array, context), dense.asnumpy())
    assert_describes(stats_of(dense[1:], context), dense.asnumpy()[1:])
    short = mx.nd.amp_cast(dense.copyto(mx.cpu()), dtype=np.dtype([("bfloat16", np.uint16)]))
    assert_describes(stats_of(short, context), dense.asnumpy())


def test_histogram_equals_numpys(context):
    values = np.random.default_rng(1).normal(size=500).astype("float32")
    stats = stats_of(np.append(values, np.float32("nan")), context, bins=9)
    assert list(stats.histogram) == np.histogram(values, 9)[0].tolist()
    assert stats_of(np.ones(4, "float32"), context, bins=3).histogram == (4, 0, 0)


def test_dead_units_and_saturation(context):
    images = np.zeros((2, 4, 3, 3), "float32")
    images[1, 2, 0, 1] = 1
    assert stats_of(images, context, op="relu").dead == 0.75
    assert stats_of(np.array([[0, 1], [0, 0]], "float32"), context, op="relu").dead == 0.5
    values = np.array([-1, -0.5, 0.001, 0.999], "float32")
    assert stats_of(values, context, op="tanh").saturated == 0.5
    assert stats_of(abs(values), context, op="sigmoid").saturated == 0.75
    assert (stats_of(values, context).dead, stats_of(values, context).saturated) == (None, None)


def test_a_device_is_read_once_for_all_tensors(context, monkeypatch):
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", "1")
    reads, asnumpy = [], mx.nd.NDArray.asnumpy
    monkeypatch.setattr(mx.nd.NDArray, "asnumpy", lambda self: reads.append(self.size) or asnumpy(self))
    pending = [METER.measure(mx.nd.full((1000,), value, context)) for value in range(5)]
    assert all(isinstance(item, Pending) for item in pending) and not reads
    assert [stats.mean for stats in resolve(pending)] == [0, 1, 2, 3, 4]
    assert len(reads) == 1 and reads[0] < 100
