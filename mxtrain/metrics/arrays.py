"""Reading labels and predictions, and lining their shapes up."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.arrays import Array, ArrayLike, Shape, as_numpy
from mxtrain.errors import InputError
from mxtrain.runtime.contexts import computed_by_torch, reduces_on_device
from mxtrain.runtime.modes import plain

# Up to this size, predictions on a GPU are scored on the host. MXNet's own kernels cost far more than PyTorch's.
_COPIED, COPIED_FROM_TORCH = 2**18, 2**11


def on_host(what: str, value: ArrayLike) -> np.ndarray:
    """Numbers as a NumPy array, with any mask."""
    array = as_numpy(f"the {what}", value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"The {what} must be an array of numbers, but got a {type(value).__name__} of {array.dtype}.")
    return array


def predictions(value: ArrayLike) -> Array:
    """Predictions as float32 or float64: an NDArray where it is best reduced in place, or else a NumPy array."""
    value = plain(value)
    dense = isinstance(value, mx.nd.NDArray) and value.stype == "default"
    limit = COPIED_FROM_TORCH if dense and computed_by_torch(value.context) else _COPIED
    if dense and value.size and value.ndim and reduces_on_device(value.context, value.size <= limit):
        value = value.detach()  # a metric has no place on autograd's tape
        return value if value.dtype in (np.float32, np.float64) else value.astype("float32")
    array = np.asarray(on_host("predictions", value))
    if array.dtype.kind != "f":
        return array.astype(np.float64)
    return array if array.itemsize >= 4 else array.astype(np.float32)


def labels(value: ArrayLike, ignore_label: float | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The labels' values, and which of them are masked or equal to `ignore_label` (None if none can be)."""
    array = on_host("labels", value)
    ignored = None
    if isinstance(array, np.ma.MaskedArray):
        array, ignored = array.data, np.ma.getmaskarray(array)
    if ignore_label is not None:
        marked = np.isnan(array) if math.isnan(ignore_label) else array == ignore_label
        ignored = marked if ignored is None else ignored | marked
    return array, ignored


def extremes(array: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, or NaN twice. On small arrays this is several times as fast as min and max."""
    return array.item(array.argmin()), array.item(array.argmax())


def to_same_device(pred: mx.nd.NDArray, array: np.ndarray, dtype: DTypeLike) -> mx.nd.NDArray:
    """Copy an array to the predictions' device."""
    return mx.nd.array(array, pred.context, dtype)


@functools.lru_cache(maxsize=256)
def same_positions(first: Shape, second: Shape) -> bool:
    """Whether one shape is the other with neighbouring axes merged, apart from axes of size 1."""
    one, other = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return math.prod(first) == math.prod(second) and (one <= other or other <= one)


def place(index: int, shape: Shape) -> str:
    """Name a flat position for a message."""
    row, *rest = map(int, np.unravel_index(index, shape or (1,)))
    return f"row {row}" + (f", position {', '.join(map(str, rest))}" if rest else "")
