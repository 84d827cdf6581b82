"""Metrics that are a mean over the elements of an output."""

from __future__ import annotations

import numpy as np
from mxnet import nd

from mxtrain.arrays import Array, ArrayLike
from mxtrain.errors import InputError, ShapeError
from mxtrain.metrics import arrays
from mxtrain.metrics.base import DeviceMetric, Named, Pending, choose


class _Distance(DeviceMetric):
    higher_is_better = False
    _squared: bool

    def queue(self, label: ArrayLike, pred: ArrayLike, axis: int | None) -> Pending:
        (label, ignored), pred = arrays.labels(label, self.ignore_label), arrays.predictions(pred)
        if not arrays.same_positions(label.shape, pred.shape):
            raise ShapeError(f"Labels of shape {label.shape} don't fit predictions of shape {pred.shape}.")
        good = np.isfinite(label) if ignored is None else np.isfinite(label) | ignored
        if np.count_nonzero(good) < good.size:
            bad = int(good.argmin())
            raise InputError(
                f"The label in {arrays.place(bad, label.shape)} is {label.flat[bad]}, but it must be finite. "
                "To leave such labels out, use ignore_label=."
            )
        target = label.ravel() if ignored is None else np.where(ignored, 0, label).ravel()
        pred = pred.reshape((pred.size,)).astype("float64")
        if isinstance(pred, np.ndarray):
            errors = abs(pred - target)
        else:
            errors = (pred - arrays.to_same_device(pred, target, np.float64)).abs()
        return _total(errors * errors if self._squared else errors, ignored)


class MSE(_Distance):
    """The mean squared error over all elements."""

    default_name = "mse"
    _squared = True


class MAE(_Distance):
    """The mean absolute error over all elements."""

    default_name = "mae"
    _squared = False


class Loss(DeviceMetric):
    """The mean of an output's elements. With no `output`, a Session gives it each step's loss instead."""

    default_name = "loss"
    higher_is_better = False

    def queue(self, label: ArrayLike, pred: ArrayLike, axis: int | None) -> Pending:
        pred, ignored = arrays.predictions(pred), None
        if label is not None and (self.ignore_label is not None or isinstance(label, np.ma.MaskedArray)):
            label, marked = arrays.labels(label, self.ignore_label)
            ignored = marked if arrays.same_positions(label.shape, pred.shape) else None
        with np.errstate(invalid="ignore"):
            numbers, finish = _total(pred.reshape((pred.size,)).astype("float64"), ignored)
        # Minus infinity would be the best loss of all.
        return Pending(numbers, lambda total: finish(np.nan if total == -np.inf else total))

    def _pairs(self, labels: Named, preds: Named) -> list[tuple[ArrayLike, ArrayLike]]:
        if labels and (self.label is not None or self.ignore_label is not None):
            return super()._pairs(labels, preds)
        outputs, index = list(preds.values()), choose("output", self.output, preds)
        label = next(iter(labels.values())) if len(labels) == 1 else None
        return [(label, pred) for pred in (outputs if index is None else [outputs[index]])]


def _total(values: Array, ignored: np.ndarray | None) -> Pending:
    count = int(values.size - (0 if ignored is None else np.count_nonzero(ignored)))
    if isinstance(values, np.ndarray):
        numbers = [np.add.reduce(values if ignored is None else values[~ignored.ravel()])]
    elif ignored is None:
        numbers = values.sum()
    else:
        numbers = nd.where(
            arrays.to_same_device(values, ignored.ravel(), np.uint8), nd.zeros_like(values), values
        ).sum()
    return Pending(numbers, lambda total: (float(total), count))
