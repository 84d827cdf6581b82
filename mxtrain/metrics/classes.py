"""Bringing class scores and their labels, in every usual layout, to one row for each position that counts."""

from __future__ import annotations

import functools
import math

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, ArrayLike, Shape
from mxtrain.errors import InputError, ShapeError
from mxtrain.metrics import arrays

SLACK = 0.02  # how far from 1 a distribution's sum may be; half precision needs this much


def rows(label: ArrayLike, pred: Array, axis: int | None, ignore_label: float | None) -> tuple[np.ndarray, Array]:
    """Return targets and scores of shape (positions, columns), without the ignored positions.

    The targets are class ids, or a distribution in each row. One column of scores stands for two classes.
    """
    label, masked = arrays.labels(label, None)
    if not pred.ndim or 0 in pred.shape[1:]:
        raise ShapeError(f"The predictions have shape {pred.shape}, but each label needs a row of class scores.")
    if pred.ndim == 1:
        pred, axis = pred.reshape((len(pred), 1)), 1
    if axis is not None and not -pred.ndim <= axis < pred.ndim:
        raise ShapeError(f"The class axis is {axis}, but the predictions have shape {pred.shape}.")
    axes = (pred.ndim - 1, 1) if axis is None else (axis % pred.ndim,)
    fitting = _fitting(label.shape, pred.shape, axes)
    if axis is None and pred.ndim == 3 and pred.shape[1] == 1 < pred.shape[2] and label.shape == pred.shape:
        fitting = () if (label.sum(2) == 1).all() else fitting  # one-hot sequences of one step, not a sigmoid channel
    if fitting:
        axis, positions = _class_axis(pred, fitting), label.shape
        target = label.ravel()
        ignored = None if ignore_label is None else arrays.labels(target, ignore_label)[1]
        if masked is not None:
            ignored = masked.ravel() if ignored is None else ignored | masked.ravel()
    elif arrays.same_positions(label.shape, pred.shape) and (
        label.ndim == pred.ndim or label.shape[-1] == pred.shape[-1]
    ):
        label = label.reshape(pred.shape)
        axis = _class_axis(label, axes)
        target, positions = _flat(label, axis), _without(pred.shape, axis)
        ignored = None if masked is None else _flat(masked.reshape(pred.shape), axis).any(1)
        if ignore_label is not None:
            filled = (target == ignore_label).all(1)
            marked = filled | ((target.argmax(1) == ignore_label) & (target.max(1) > 0))
            ignored = marked if ignored is None else ignored | marked
    else:
        raise ShapeError(
            f"Labels of shape {label.shape} don't fit predictions of shape {pred.shape}. Expected class ids of shape "
            f"{_without(pred.shape, axes[0])}, or one-hot labels of the predictions' shape. "
            f"If the classes are not on axis {axes[0]}, say where they are with axis=."
        )
    pred, kept = _flat(pred, axis), None
    if ignored is not None and ignored.any():
        kept = np.flatnonzero(~ignored)
        target = target[kept]
        if len(kept):
            pred = (
                pred[kept] if isinstance(pred, np.ndarray) else pred.take(arrays.to_same_device(pred, kept, np.int64))
            )
    return (checked(target, pred.shape[1], kept, positions) if len(target) else target), pred


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


@functools.lru_cache(maxsize=256)
def _fitting(label: Shape, pred: Shape, axes: Shape) -> Shape:
    """The axes that could hold the classes, if the labels are class ids. An exact fit beats a reshaped one."""
    fitting = [axis for axis in dict.fromkeys(axes) if arrays.same_positions(label, _without(pred, axis))]
    return tuple([axis for axis in fitting if label == _without(pred, axis)] or fitting)


def _class_axis(array: Array, axes: Shape) -> int:
    """Where the shapes allow two axes, take the first unless the values add up to 1 along the second alone."""
    if axes[0] == axes[-1] or not array.size:
        return axes[0]
    sample = arrays.on_host("predictions", array[:1])
    with np.errstate(invalid="ignore"):
        fits = [(abs(sample.sum(axis) - 1.0) <= SLACK).mean() for axis in axes]
    return axes[1] if fits[1] == 1 > fits[0] else axes[0]


def _flat(array: Array, axis: int) -> Array:
    if array.ndim == 2 and axis == 1:
        return array
    moved = array if axis == array.ndim - 1 else array.transpose((*_without(tuple(range(array.ndim)), axis), axis))
    return moved.reshape((math.prod(moved.shape[:-1]), moved.shape[-1]))


def checked(target: np.ndarray, columns: int, kept: np.ndarray | None, positions: Shape) -> np.ndarray:
    """Return labels as class ids or as distributions, or name the first one that is neither."""
    if target.ndim == 2:
        with np.errstate(invalid="ignore"):
            good = (target >= 0).all(1) & (abs(target.sum(1, dtype=np.float64) - 1) <= SLACK)
        if good.all():
            return target.astype(np.float64)
        expected = (
            "labels of the predictions' shape must be one-hot, or add up to 1 over the classes. "
            "To score independent sigmoids, give the predictions a class axis of size 1"
        )
    else:
        top = max(columns, 2) - 1
        low, high = arrays.extremes(target)
        if low >= 0 and high <= top:  # false for NaN
            ids = target.astype(np.intp)
            if target.dtype.kind != "f" or not np.count_nonzero(ids != target):
                return ids
            if columns == 1:  # a soft label for one sigmoid
                return np.stack([1.0 - target, target], 1).astype(np.float64)
        good = (target >= 0) & (target <= top) & ((target == np.floor(target * 1.0)) | (columns == 1))
        expected = f"a class id is a whole number from 0 to {top}. To leave such labels out, use ignore_label="
    bad = int(good.argmin())
    where = arrays.place(bad if kept is None else int(kept[bad]), positions)
    raise InputError(
        f"The label in {where} is {np.array2string(np.asarray(target[bad]), threshold=12)}, but {expected}."
    )


def two_columns(pred: Array, from_logits: bool) -> Array:
    """The scores of both classes, from those of class 1."""
    pred = pred.astype("float64")
    if isinstance(pred, np.ndarray):
        return np.concatenate([np.zeros_like(pred) if from_logits else 1 - pred, pred], 1)
    return mx.nd.concat(mx.nd.zeros_like(pred) if from_logits else 1 - pred, pred, dim=1)
