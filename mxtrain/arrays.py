"""The kinds of arrays that users have, and the way from each to NumPy. pandas and PyTorch are never imported."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeAlias

import mxnet as mx
import numpy as np

from mxtrain.errors import InputError

if TYPE_CHECKING:
    import numpy.typing as npt
    import pandas as pd

_COLUMN = "mxtrain column"
Array: TypeAlias = np.ndarray | mx.nd.NDArray
Shape: TypeAlias = tuple[int, ...]
ArrayLike: TypeAlias = "mx.nd.NDArray | npt.ArrayLike | pd.DataFrame | pd.Series"  # What `as_numpy` reads


def is_pandas(value: object) -> bool:
    """Whether `value` is a DataFrame, a Series or an Index."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index)


def is_tensor(value: object) -> bool:
    """Whether `value` is a tensor of PyTorch's."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | mx.nd.NDArray) or is_pandas(value) or is_tensor(value)


def is_float(array: Array) -> bool:
    return np.dtype(array.dtype).kind == "f"


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.asnumpy()


def as_numpy(name: str, value: object) -> np.ndarray:
    """`value` as a NumPy array, with its dtype and any mask. `name` is what an error calls it.

    pandas objects are read by position, whatever their index, and a missing number becomes NaN.
    """
    if isinstance(value, np.ndarray):
        if value.dtype.metadata and _COLUMN in value.dtype.metadata:
            raise _not_numeric(name, *value.dtype.metadata[_COLUMN])
        return value
    if isinstance(value, mx.nd.NDArray):
        return value.asnumpy()
    if is_pandas(value):
        return _table(name, value)
    if is_tensor(value):
        return value.numpy(force=True)  # type: ignore[attr-defined]
    try:
        return np.asanyarray(_on_host(value))
    except ValueError as error:
        raise InputError(f"What was given as {name} is not an array: {error}") from None


def series_values(name: str, series: pd.Series) -> np.ndarray:
    """A series' values, which may be text for a Dataset's `map` to read. `as_numpy` then names the column."""
    if series.infer_objects().dtype.kind in "biuf":
        return _column(name, series)
    values = np.empty(len(series), np.dtype(object, metadata={_COLUMN: (series.name, str(series.dtype))}))
    values[:] = series.to_numpy()
    return values


def real_positions(label: np.ma.MaskedArray) -> np.ndarray:
    """Which rows, or which (row, time) positions, of a label are not wholly masked."""
    return ~np.ma.getmaskarray(label).reshape(*label.shape[:2], -1).all(-1)


def agree(found: np.ndarray, expected: np.ndarray, tolerance: float, floor: float = 0.0) -> bool:
    """Whether no value is off by more than `floor` plus `tolerance` times the largest finite one expected."""
    scale = float(np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0))
    return bool(np.allclose(found, expected, 0, tolerance * scale + floor, equal_nan=True))


def _on_host(value: object) -> object:
    """NumPy would read an NDArray in a list one element at a time, if at all."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], mx.nd.NDArray | list | tuple):
        return [_on_host(item) for item in value]
    return value.asnumpy() if isinstance(value, mx.nd.NDArray) else value


def _not_numeric(name: str, column: object, dtype: object) -> InputError:
    what = name if column is None else f"the column {column!r} of {name}"
    return InputError(
        f"Expected numbers, but {what} has dtype {dtype}. "
        "Leave it out, or encode it, as with .astype('category').cat.codes."
    )


def _table(name: str, table: pd.DataFrame | pd.Series) -> np.ndarray:
    if table.ndim == 1:
        return _column(name, table)
    columns = [_column(name, column) for _, column in table.items()]
    return np.stack(columns, axis=1) if columns else np.empty(table.shape)


def _column(name: str, column: pd.Series) -> np.ndarray:
    values = column.infer_objects() if column.dtype == object else column
    if values.dtype.kind not in "biuf":
        raise _not_numeric(name, column.name, column.dtype)
    if isinstance(values.dtype, np.dtype):
        return values.to_numpy()
    # pandas' own dtypes, such as Int64, mark missing values in a way that NumPy lacks.
    return values.to_numpy("float64", na_value=np.nan) if values.hasnans else np.asarray(values, values.dtype.type)


def stored_like(target: mx.nd.NDArray, values: mx.nd.NDArray) -> mx.nd.NDArray:
    """The values in the target's storage type."""
    dense = values if values.stype == "default" else values.tostype("default")
    if target.stype == "row_sparse":
        return with_every_row(dense)
    return dense if target.stype == "default" else dense.tostype(target.stype)


def with_every_row(dense: mx.nd.NDArray) -> mx.nd.NDArray:
    """A row_sparse array that stores its rows of zeros too, as sparse operators and updates demand of a weight."""
    rows = mx.nd.array(np.arange(len(dense)), dense.context, "int64")
    return mx.nd.sparse.row_sparse_array((dense, rows), dense.shape, dense.context, dense.dtype)
