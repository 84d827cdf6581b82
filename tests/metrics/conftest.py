import mxnet as mx
import numpy as np
import pytest


@pytest.fixture(params=["numpy", "device"])
def put(request, context, monkeypatch):
    """Turns predictions into what takes the NumPy path, or the path that reduces on the device."""
    if request.param == "numpy":
        return np.asarray
    monkeypatch.setenv("MXTRAIN_REDUCE_ON_DEVICE", "1")
    return lambda values: mx.nd.array(values, context, np.asarray(values).dtype)


@pytest.fixture
def value(put):
    """A metric's value after one batch."""

    def score(metric, label, pred):
        metric.update(label, put(pred))
        return metric.get()[1]

    return score
