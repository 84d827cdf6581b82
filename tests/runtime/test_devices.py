"""Writing to arrays that MXNet's engine is still using, and noticing writes."""

import mxnet as mx
import numpy as np
import pytest

from mxtrain.runtime.devices import SavedBytes, Staging


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_each_queued_reader_sees_the_values_that_were_staged_before_it(dtype):
    target, slow = mx.nd.zeros((3, 2), dtype=dtype), mx.nd.ones((300, 300))
    staging, values, seen = Staging(target), np.zeros((2, 3), dtype), []
    for number in range(20):
        values[:] = number
        staging.write(values.T)
        delay = (mx.nd.dot(slow, slow)[:3, :2] * 0).astype(dtype)
        seen.append(target + delay)
    assert [np.unique(array.asnumpy()).tolist() for array in seen] == [[number] for number in range(20)]


def test_saved_bytes_notice_a_queued_write_to_the_last_value():
    arrays = [mx.nd.full((5, 7), np.nan), mx.nd.zeros(1000)]
    saved = SavedBytes(arrays)
    assert saved.is_current()
    arrays[1][-1] = -0.0
    assert not saved.is_current()
