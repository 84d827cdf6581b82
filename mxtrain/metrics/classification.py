"""Metrics of class scores. Each has a NumPy form and an NDArray form that leaves the scores on their device."""

from __future__ import annotations

import functools
import math
from numbers import Integral
from typing import Any

import numpy as np
from mxnet import nd

from mxtrain.arrays import ArrayLike
from mxtrain.errors import InputError, ShapeError, whole
from mxtrain.metrics import arrays, classes
from mxtrain.metrics.base import DeviceMetric, Pending

_FLOOR = 1e-12  # the least probability, as in MXNet's own cross-entropy


class _Classification(DeviceMetric):
    _needs_probabilities = False

    def __init__(self, *, from_logits: bool = False, axis: int | None = None, **options: Any) -> None:
        if not isinstance(axis, Integral | None):
            raise InputError(f"axis must be a whole number, but it is {axis!r}.")
        super().__init__(**options)
        self.from_logits, self.axis = from_logits, axis

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"from_logits": self.from_logits, "axis": self.axis}

    def queue(self, label: ArrayLike, pred: ArrayLike, axis: int | None) -> Pending:
        axis = axis if self.axis is None else self.axis
        target, pred = classes.rows(label, arrays.predictions(pred), axis, self.ignore_label)
        if not len(target):
            return Pending((0.0, 0))
        binary = pred.shape[1] == 1
        if binary:
            pred = classes.two_columns(pred, self.from_logits)
        check = not self.from_logits and (binary or self._needs_probabilities)
        score = self._host_total if isinstance(pred, np.ndarray) else self._device_total
        return Pending(score(target, pred, check), functools.partial(self._finish, len(target)))

    def _finish(self, count: int, total: float, improbable: float) -> tuple[float, int]:
        if improbable and not math.isnan(total):
            raise InputError(
                f"{self.name} needs probabilities, from 0 to 1 and adding up to 1 over the classes, but the "
                "predictions are not. If they are scores before a softmax or sigmoid, use from_logits=True."
            )
        return float(total), count

    def _host_total(self, target: np.ndarray, pred: np.ndarray, check: bool) -> tuple[float, bool]:
        low, high = arrays.extremes(pred)
        if not -math.inf < low <= high < math.inf:
            if not self.higher_is_better:
                return math.nan, False
            finite = np.isfinite(pred).all(1)
            target, pred = target[finite], pred[finite]
            return self._host_total(target, pred, check) if len(target) else (0.0, False)
        if check:
            least, most = arrays.extremes(np.add.reduce(pred, 1))
            if low < -1e-6 or least < 1 - classes.SLACK or most > 1 + classes.SLACK:
                return 0.0, True
        return self._on_host(target, pred), False

    def _device_total(self, target: np.ndarray, pred: nd.NDArray, check: bool) -> nd.NDArray:
        finite = (pred * 0).sum(1) == 0
        zeros = nd.zeros_like(finite)
        values = nd.where(finite, self._on_device(target, pred), zeros if self.higher_is_better else zeros / zeros)
        wrong = zeros
        if check:
            wrong = finite * ((pred.min(1) < -1e-6) + ((pred.sum(1) - 1).abs() > classes.SLACK))
        return nd.stack(values, wrong).astype("float64").sum(1)

    def _on_host(self, target: np.ndarray, pred: np.ndarray) -> float:
        """The total over the rows, which are finite."""
        raise NotImplementedError

    def _on_device(self, target: np.ndarray, pred: nd.NDArray) -> nd.NDArray:
        """The value of each row."""
        raise NotImplementedError


class TopKAccuracy(_Classification):
    """The share of labels among the `top_k` best scores. Ties go to the lower class; a non-finite row is wrong."""

    higher_is_better = True

    def __init__(self, top_k: int = 5, **options: Any) -> None:
        self.top_k = whole("top_k", top_k, 1)
        self.default_name = self.default_name or f"top_k_accuracy_{top_k}"
        super().__init__(**options)

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"top_k": self.top_k}

    def _on_host(self, target: np.ndarray, pred: np.ndarray) -> float:
        ids = target if target.ndim == 1 else target.argmax(1)
        if self.top_k == 1:
            return np.count_nonzero(pred.argmax(1) == ids)
        own = pred[np.arange(len(ids)), ids][:, None]
        ahead = (pred > own) | ((pred == own) & (np.arange(pred.shape[1]) < ids[:, None]))
        return np.count_nonzero(ahead.sum(1) < self.top_k)

    def _on_device(self, target: np.ndarray, pred: nd.NDArray) -> nd.NDArray:
        ids = arrays.to_same_device(pred, target if target.ndim == 1 else target.argmax(1), pred.dtype)
        own = pred.pick(ids, axis=1, keepdims=True)
        lower = nd.arange(pred.shape[1], ctx=pred.context, dtype=pred.dtype).expand_dims(0) < ids.expand_dims(1)
        return ((pred > own) + (pred == own) * lower).sum(1) < self.top_k


class Accuracy(TopKAccuracy):
    """The share of positions whose best class is the label. It also takes predicted class ids, as integers."""

    default_name = "accuracy"

    def __init__(self, **options: Any) -> None:
        super().__init__(1, **options)

    def get_config(self) -> dict[str, object]:
        return {key: value for key, value in super().get_config().items() if key != "top_k"}

    def queue(self, label: ArrayLike, pred: ArrayLike, axis: int | None) -> Pending:
        if not isinstance(pred, nd.NDArray):
            pred = arrays.on_host("predictions", pred)
        if pred.ndim == 1 and not self.from_logits:
            ids = arrays.on_host("predictions", pred)
            if np.isfinite(ids).all() and (ids >= 0).all() and not (ids % 1).any():
                return Pending(self._score_ids(label, ids))
        return super().queue(label, pred, axis)

    def _score_ids(self, label: ArrayLike, ids: np.ndarray) -> tuple[float, int]:
        label, ignored = arrays.labels(label, self.ignore_label)
        if label.size != ids.size:
            raise ShapeError(f"Labels of shape {label.shape} don't fit predicted class ids of shape {ids.shape}.")
        kept = np.arange(ids.size) if ignored is None else np.flatnonzero(~ignored)
        if not len(kept):
            return 0.0, 0
        target = classes.checked(label.ravel()[kept], 2**31, kept, label.shape)
        return float(np.count_nonzero(target == ids[kept])), len(kept)


class CrossEntropy(_Classification):
    """The mean negative log-probability of the labels, in nats. A non-finite prediction makes it NaN.

    A probability counts as at least 1e-12. Without `from_logits`, predictions must add up to 1 within 0.02.
    """

    default_name = "cross-entropy"
    higher_is_better = False
    _needs_probabilities = True

    def _on_host(self, target: np.ndarray, pred: np.ndarray) -> float:
        rows = np.arange(len(target))
        logs = (pred.T if target.ndim == 2 else pred[rows, target]).astype(np.float64)  # rows on the last axis
        if self.from_logits:
            top = pred[rows, pred.argmax(1)]
            logs = logs - top - np.log(np.add.reduce(np.exp(pred - top[:, None]), 1, np.float64))
        else:
            logs = np.log(np.maximum(logs, _FLOOR))
        return 0.0 - np.add.reduce(logs * target.T if target.ndim == 2 else logs, None)

    def _on_device(self, target: np.ndarray, pred: nd.NDArray) -> nd.NDArray:
        labels = arrays.to_same_device(pred, target, pred.dtype)
        if self.from_logits:
            pred = pred.log_softmax(axis=1)
        chosen = pred if target.ndim == 2 else pred.pick(labels, axis=1)
        logs = chosen if self.from_logits else nd.maximum(chosen, _FLOOR).log()
        return -((logs * labels).sum(1) if target.ndim == 2 else logs)


class Perplexity(CrossEntropy):
    """The exponential of the cross-entropy over all positions."""

    default_name = "perplexity"

    def __init__(self, ignore_label: float | None = None, **options: Any) -> None:
        super().__init__(ignore_label=ignore_label, **options)

    def get(self) -> tuple[str, float]:
        return self.name, _exp(super().get()[1])

    def get_global(self) -> tuple[str, float]:
        return self.name, _exp(super().get_global()[1])


def _exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)
