"""The cheap check for NaN and infinity that `check_finite` makes at every step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import mxnet as mx
import numpy as np

from mxtrain.runtime.contexts import reduces_on_device
from mxtrain.runtime.private import host_view

_MOST_ARRAYS = 200  # What multi_all_finite takes in one call


def all_finite(arrays: Iterable[Any]) -> bool:
    """Whether NumPy arrays and NDArrays hold no NaN and no infinity. A device is read once."""
    finite = True
    groups: dict[Any, list[mx.nd.NDArray]] = {}
    for array in arrays:
        if isinstance(array, np.ndarray):
            finite &= bool(np.isfinite(array).all())
        elif not reduces_on_device(array.context):
            finite &= bool(np.isfinite(host_view(array).view(array.dtype)).all())
        elif np.dtype(array.dtype).kind == "f":
            groups.setdefault(array.dtype, []).append(array)
    chunks = [group[at : at + _MOST_ARRAYS] for group in groups.values() for at in range(0, len(group), _MOST_ARRAYS)]
    flags = [mx.nd.multi_all_finite(*chunk, num_arrays=len(chunk)) for chunk in chunks]
    return finite and (not flags or bool(mx.nd.concat(*flags, dim=0).asnumpy().all()))
