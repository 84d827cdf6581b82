"""From the forms in which people have a batch to arrays by name, with no padding rows."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, ArrayLike, as_numpy, is_array, is_tensor
from mxtrain.errors import InputError, ShapeError, listed
from mxtrain.graph.objective import Mode, out_grad_dtype, out_grad_name
from mxtrain.graph.rows import Example
from mxtrain.graph.shapes import Shape, Spec, batch_size, row_axes
from mxtrain.model.model import Model, bucket_of
from mxtrain.model.protocol import Batch
from mxtrain.runtime.modes import classic

BatchLike: TypeAlias = "Mapping[str, object] | Sequence[object] | ArrayLike | mx.io.DataBatch"


class Reader:
    """Reads batches for one model. They needn't hold its `states`."""

    def __init__(self, model: Model, states: Collection[str]) -> None:
        self._model, self._specs = model, model.inputs | model.labels
        self._inputs, self._labels = [name for name in model.inputs if name not in states], list(model.labels)
        self._all = self._inputs + self._labels
        self._predicted_from = [name for name in self._inputs if name not in model.training_only]
        self._first = model.inputs[self._inputs[0]]
        rows = batch_size(model.inputs)
        axes = {name: spec.batch_axis for name, spec in self._specs.items() if spec.batch_axis is not None}
        self._rowwise = list(row_axes(self._specs, rows))  # The other inputs go whole to every device.
        self._axes = {name: axis for name, axis in axes.items() if name in self._rowwise or name in self._labels}
        self._example = Example(rows, tuple(self._axes.items()))

    def is_source(self, given: Any) -> bool:
        """Whether `given` is a series of batches. A list or a tuple that can be read as one batch is one batch."""
        if isinstance(given, list | tuple):
            return bool(given) and not _is_data_batch(given) and all(map(self._is_whole_batch, given))
        if isinstance(given, Mapping | str) or getattr(given, "shape", None) is not None:
            return False
        rewinds = isinstance(given, Iterator) or callable(getattr(given, "reset", None))
        if not rewinds and _is_data_batch(given) and all(map(is_array, given.data[:1])):
            return False
        return isinstance(given, Iterable) or callable(getattr(given, "__getitem__", None))

    def _is_whole_batch(self, item: object) -> bool:
        if isinstance(item, Mapping) or _is_data_batch(item):
            return True
        leaves = _leaves(item) if isinstance(item, list | tuple) else []
        enough = len(leaves) >= len(self._predicted_from)
        return enough and is_array(leaves[0]) and leaves[0].ndim == len(self._first.shape)

    def read(self, batch: BatchLike, mode: Mode) -> Batch:
        needed = self._predicted_from if mode == "predict" else self._all
        if mode == "train" and not self._model.has_loss:
            needed = self._inputs
        return self._read(batch, self._named(batch), needed)

    def read_with_gradients(self, batch: BatchLike, out_grads: Sequence[ArrayLike | None]) -> Batch:
        """A training batch with the gradients of the outputs."""
        result = self.read(batch, "train")
        spec = Spec((), out_grad_dtype(self._model.dtypes))
        for index, gradient in enumerate(out_grads):
            if gradient is not None:
                result.arrays[out_grad_name(index)] = self._convert(f"out_grads[{index}]", gradient, spec)
        return result

    def lacks_targets(self, batch: BatchLike) -> bool:
        """Whether it is a detector's validation batch: what `predict` takes, with labels for the metrics alone."""
        return self._split_validation_batch(batch) is not None

    def read_validation_batch(self, batch: BatchLike) -> tuple[Batch, Batch]:
        """Of a batch that `lacks_targets`: the one to predict, and one that holds the metrics' labels."""
        inputs, others = self._split_validation_batch(batch) or ({}, {})
        read = self._read(batch, inputs, self._predicted_from)
        pad = getattr(batch, "pad", 0)
        rows = slice(read.rows if pad and _is_data_batch(batch) else None)
        labels: dict[str, Array] = {name: as_numpy(name, value)[rows] for name, value in others.items()}
        return read, Batch(labels, read.rows, {}, list(labels))

    def _split_validation_batch(self, batch: Any) -> tuple[dict[str, object], dict[str, object]] | None:
        inputs, model = self._predicted_from, self._model
        if isinstance(batch, Mapping):
            named = dict(self._named(batch))
            complete = all(name in named for name in self._all)
            others = {name: value for name, value in batch.items() if name not in model.inputs and is_array(value)}
            named = {name: named[name] for name in [*inputs, "bucket_key"] if name in named}
        else:
            fields = [batch.data, getattr(batch, "label", None) or []] if _is_data_batch(batch) else batch
            arrays = (
                [leaf for field in fields for leaf in _leaves(field)] if isinstance(fields, list | tuple) else [batch]
            )
            arrays = [array for array in arrays if not (isinstance(array, list) and not array)]
            pairs = zip(self._all, arrays, strict=False)
            complete = len(arrays) >= len(self._all) and all(self._fits_target(name, array) for name, array in pairs)
            named = dict(zip(inputs, arrays, strict=False))
            others = {f"label{index or ''}": array for index, array in enumerate(arrays[len(inputs) :])}
        has_own_targets = bool(model.training_only) or len(self._labels) > 1 or (model.branches and bool(others))
        return (named, others) if has_own_targets and not complete and named.keys() >= set(inputs) else None

    def _fits_target(self, name: str, array: object) -> bool:
        """Ground truth may stand where a training batch has a target, but seldom has its axes."""
        shape, declared = getattr(array, "shape", None), self._specs[name].shape
        return name not in self._model.training_only or shape is None or len(shape) == len(declared)

    def _read(self, batch: BatchLike, given: Mapping[str, object], needed: Sequence[str]) -> Batch:
        if not all(name in given for name in needed):
            missing = listed(name for name in needed if name not in given)
            raise InputError(
                f"The batch lacks {missing}. It holds {listed(given)}, and the net takes {listed(self._all)}."
            )
        arrays = {name: self._convert(name, given[name], spec) for name, spec in self._specs.items() if name in given}

        shape = arrays[self._inputs[0]].shape
        rows = _rows(self._inputs[0], shape, self._first)
        for name in self._rowwise[1:]:
            if name in arrays and _rows(name, arrays[name].shape, self._specs[name]) != rows:
                raise ShapeError(
                    f"{name} has shape {arrays[name].shape}, but {self._inputs[0]} has {shape}: "
                    f"both must have the same number of rows, {rows}."
                )
        key = None
        if self._model.bucket_function:
            key = given.get("bucket_key", getattr(batch, "bucket_key", None))
            key = bucket_of(shape, self._first) if key is None else key
        result = Batch(arrays, rows, self._axes, [name for name in self._labels if name in arrays], key, self._example)
        pad = (getattr(batch, "pad", 0) or 0) if _is_data_batch(batch) else 0
        if not 0 <= pad < rows:
            raise InputError(f"The batch has {rows} rows and pad={pad}, which leaves no real row.")
        return result.part(0, rows - pad) if pad else result

    def _named(self, batch: BatchLike) -> Mapping[str, object]:
        if _is_data_batch(batch):
            return _paired(batch, "data", self._inputs) | _paired(batch, "label", self._labels)
        if is_array(batch):
            batch = (batch,)
        if isinstance(batch, tuple | list):
            return self._by_position(batch)
        if not isinstance(batch, Mapping):
            raise InputError(
                f"A batch is a mapping by name, a tuple of arrays or a DataBatch; got {type(batch).__name__}."
            )
        if not self._model.shapes.keys().isdisjoint(batch):
            taken = listed(name for name in batch if name in self._model.shapes)
            raise InputError(
                f"The batch holds {taken}, which this Session treats as a parameter. List it in inputs or labels."
            )
        named = dict(batch)
        for name in batch.keys() - self._specs.keys():  # It may be a nested input, whose arrays are NAME.0, NAME.1, ...
            leaves = [leaf for leaf in self._specs if leaf.startswith(f"{name}.")]
            named.update(zip(leaves, _leaves(batch[name]) if leaves else (), strict=False))
        return named

    def _by_position(self, batch: Sequence[object]) -> dict[str, object]:
        if len(batch) == len(self._all) + 1 and isinstance(batch[0], np.ma.MaskedArray):
            batch = (batch[0], *batch[2:])  # The lengths, which this net doesn't take
        if len(batch) != len(self._all):
            counts, leaves = range(len(self._predicted_from), len(self._inputs) + 1), _leaves(batch)
            if len(leaves) == len(self._all) or len(batch) not in counts:
                batch = leaves
            if len(batch) not in (len(self._all), *counts):
                raise InputError(
                    f"The batch holds {len(batch)} arrays, but the net takes {listed(self._all)}, in that order."
                )
        names = self._predicted_from if len(batch) == len(self._predicted_from) else self._all
        return dict(zip(names, batch, strict=False))

    def _convert(self, name: str, value: Any, spec: Spec) -> Array:
        label = name in self._labels
        if not isinstance(value, np.ndarray) and is_tensor(value):
            from mxtrain.backends.torch.arrays import from_user

            value = from_user(value)
        if isinstance(value, mx.nd.NDArray):
            value = classic(value)
            if name in self._model.untyped and value.dtype in (np.int32, np.int64, np.bool_):
                return value.asnumpy() if label else value  # The block gets them as a Trainer loop would.
            if not label and value.dtype == spec.dtype:
                return value
            if not label and (np.can_cast(value.dtype, spec.dtype) or value.stype != "default"):
                return value.astype(spec.dtype)
            value = value.asnumpy()
        array = as_numpy(name, value) if label else np.asarray(as_numpy(name, value))
        if array.dtype != spec.dtype:
            array = _cast(name, array, spec.dtype)
        if label and array.ndim == len(spec.shape) + 1 > 1 and array.shape[-1] == 1:
            return array[..., 0]
        return array


def _leaves(value: object) -> list[Any]:
    """The arrays in nested lists and tuples. A list of plain numbers is itself an array."""
    if isinstance(value, list | tuple):
        leaves = [leaf for item in value for leaf in _leaves(item)]
        if any(map(is_array, leaves)):
            return leaves
    return [value]


def _rows(name: str, shape: Shape, spec: Spec) -> int:
    axis = spec.batch_axis or 0
    if len(shape) <= axis or 0 in shape:
        raise ShapeError(f"{name} has shape {shape}, which holds no rows. A batch looks like {spec.shape}.")
    return shape[axis]


def _is_data_batch(batch: object) -> bool:
    """Many iterators have a batch class of their own, with DataBatch's attributes."""
    return isinstance(getattr(batch, "data", None), list | tuple)


def _paired(batch: object, field: str, names: list[str]) -> dict[str, object]:
    """A DataBatch's arrays go by name if it has the net's names, and otherwise by position."""
    own = [item[0] for item in getattr(batch, f"provide_{field}", None) or ()]
    return dict(zip(own if set(own) >= set(names) else names, getattr(batch, field, None) or (), strict=False))


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may be rounded to a shorter float. Whole numbers, which are often ids, must arrive as they are."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but its dtype is {array.dtype}.")
    if array.dtype.kind == dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    changed = cast != array
    if changed.any() and np.ma.filled(changed, False).any():
        where = tuple(np.argwhere(np.ma.filled(changed, False))[0])
        raise InputError(
            f"{name} holds {array[where]!s} at row {where[0]}, which the net's {dtype} can't hold. "
            f"Correct the data, or declare the input with Spec(shape, '{array.dtype}')."
        )
    return cast
