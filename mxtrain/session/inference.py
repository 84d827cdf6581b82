"""Inference over a source of batches: scoring it, or joining its predictions along their own batch axes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import mxnet as mx
import numpy as np
from mxnet.metric import EvalMetric
from tqdm.auto import tqdm

from mxtrain.backends.autograd.calling import rows_twice
from mxtrain.data.sources import batch_count, epoch_of
from mxtrain.errors import InputError, ShapeError, listed
from mxtrain.graph.nets import Mode
from mxtrain.graph.rows import Place
from mxtrain.graph.shapes import changed_axes
from mxtrain.model.protocol import Batch, Outputs
from mxtrain.runtime.modes import exclusively
from mxtrain.session import scoring
from mxtrain.session.batches import BatchLike
from mxtrain.session.cluster import Cluster
from mxtrain.session.results import Predictions
from mxtrain.session.states import Carried

Results: TypeAlias = dict[int | str, np.ndarray]  # Outputs by index, and fetched tensors by name
Predict: TypeAlias = Callable[[object], tuple[Batch, Predictions]]
Infer: TypeAlias = Callable[[BatchLike, Mode, Carried], tuple[Batch, Outputs, Carried]]


def evaluate_all(
    source: object, metrics: list[EvalMetric], alike: bool, infer: Infer, context: mx.Context, cluster: Cluster
) -> dict[str, float]:
    """Score one pass over `source`, together with the other workers. `alike` is as in `scoring.by_mode`."""
    scoring.check_distinct(metrics)
    groups, rows = scoring.by_mode(metrics, alike), 0
    carried: dict[Mode, Carried] = {mode: {} for mode in groups}
    for metric in metrics:
        metric.reset()
    for given in epoch_of(source, shard=(cluster.rank, cluster.size)):
        if given is None and cluster.size > 1:  # This worker has none of the batch's rows.
            continue
        with exclusively():
            for mode, group in groups.items():
                batch, outputs, carried[mode] = infer(given, mode, carried[mode])
                scoring.score(group, batch, outputs, context, cluster.size)
        rows += batch.rows
    with exclusively():
        if not cluster.sum_numbers([rows])[0]:
            raise InputError(
                "There are no batches to evaluate. A generator can be read only once; pass a list or a Dataset."
            )
        cluster.sum_metrics(metrics)
    return cluster.scores(metrics)


def predict_all(source: object, predict: Predict, progress: bool) -> Predictions:
    """Call `predict` on each batch of one pass over `source`."""
    parts, counts, sample = [], [], None
    with contextlib.closing(epoch_of(source)) as batches:
        shown: Iterable[object] = batches
        if progress:
            shown = tqdm(batches, "Predicting", batch_count(source), unit="batch", dynamic_ncols=True)
        for given in shown:
            batch, predictions = predict(given)
            parts.append(_by_key(predictions))
            counts.append(batch.rows)
            if sample is None or batch.rows >= min(sample[0].rows, 3):
                sample = batch, parts[-1]
    if sample is None:
        raise InputError(
            "There are no batches to predict. A generator can be read only once; pass a list or a Dataset."
        )
    if any(part.keys() != parts[0].keys() for part in parts):
        raise InputError("The net's number of outputs differs between batches. Call predict on each batch.")

    joined = parts[0]
    if parts[1:]:
        pieces = {key: [part[key] for part in parts] for key in joined}
        layouts = _Layouts(counts, *sample, predict)
        joined = {key: _join(key, arrays, counts, layouts.of(key, arrays)) for key, arrays in pieces.items()}
    outputs = [array for key, array in joined.items() if isinstance(key, int)]
    return Predictions(outputs, {key: array for key, array in joined.items() if isinstance(key, str)})


def _by_key(predictions: Predictions) -> Results:
    return dict([*enumerate(predictions), *predictions.fetched.items()])


def _named(key: int | str) -> str:
    return f"Output {key}" if isinstance(key, int) else key


class _Layouts:
    """Finds each result's batch axis. Where the shapes leave it open, one batch is predicted again at another size."""

    def __init__(self, counts: Sequence[int], batch: Batch, results: Results, predict: Predict) -> None:
        self._counts, self._batch, self._results, self._predict = counts, batch, results, predict
        self._usual_axis = next(iter(batch.axes.values()))
        self._rows, self._fewer = max(batch.rows, 2), 2 if batch.rows > 2 else 1

    def of(self, key: int | str, pieces: Sequence[np.ndarray]) -> tuple[int, bool] | None:
        """The batch axis, and whether the rows come round again along it, as flattened time-major rows do."""
        rank = max(piece.ndim for piece in pieces)
        shapes = [(piece.shape, rows) for piece, rows in zip(pieces, self._counts, strict=True) if piece.ndim == rank]
        axes = sorted(range(rank), key=lambda axis: axis != self._usual_axis)
        exact = [axis for axis in axes if all(shape[axis] == rows for shape, rows in shapes)]
        if len(exact) == 1 and len({rows for _, rows in shapes}) > 1:
            return exact[0], False
        whole, part = (results.get(key) for results in self._compared)
        if whole is None or part is None or part.ndim != whole.ndim:
            multiples = [axis for axis in range(rank) if all(shape[axis] % rows == 0 for shape, rows in shapes)]
            return next(((axis, axis not in exact and self._usual_axis > 0) for axis in exact + multiples), None)
        changed = changed_axes(whole.shape, part.shape)
        if len(changed) > 1:
            changed = [axis for axis in changed if axis in exact]
            if len(changed) != 1:
                raise ShapeError(
                    f"{_named(key)} has shape {whole.shape} for {self._rows} rows and {part.shape} for "
                    f"{self._fewer}, so it has no one batch axis to be joined along. Call predict on each batch."
                )
        if changed:
            return changed[0], changed[0] not in exact and self._is_time_major(whole, part, changed[0])
        # A result that counts what was found, such as detections, may have found nothing in the rows left out.
        varying = [axis for axis in range(rank) if len({shape[axis] for shape, _ in shapes}) > 1]
        follows_rows = varying == [0] and self._usual_axis == 0
        return (0, False) if follows_rows else None

    @functools.cached_property
    def _compared(self) -> tuple[Results, Results]:
        """The results for `_rows` rows, and for the first `_fewer` of them."""
        batch, single = self._batch, self._batch.rows == 1
        try:
            with exclusively():
                arrays = (rows_twice(batch) if single else batch.part(0, self._fewer)).arrays
            again = _by_key(self._predict({**arrays, "bucket_key": batch.key})[1])
        except Exception:  # A net may take only one batch size, and a block can say so in any way.
            return {}, {}
        return (again, self._results) if single else (self._results, again)

    def _is_time_major(self, whole: np.ndarray, part: np.ndarray, axis: int) -> bool:
        rows = self._rows
        if not whole.size or whole.shape[axis] * self._fewer != part.shape[axis] * rows or whole.shape[axis] % rows:
            return False
        errors = []
        for run in (1, whole.shape[axis] // rows):
            first = whole.reshape(Place(axis, run).unfolded(whole.shape, rows)).take(range(self._fewer), axis + 1)
            errors.append(np.nan_to_num(abs(first.ravel().astype(np.float64) - part.ravel())).sum())
        return errors[0] < errors[1] if 10 * min(errors) < max(errors) else self._usual_axis > 0


def _join(
    key: int | str, pieces: Sequence[np.ndarray], counts: Sequence[int], layout: tuple[int, bool] | None
) -> np.ndarray:
    if layout is None:
        if all(np.array_equal(piece, pieces[0], equal_nan=True) for piece in pieces):
            return pieces[0]
        return _concatenate(key, [piece[np.newaxis] for piece in pieces], 0)
    axis, time_major = layout
    rank = max(piece.ndim for piece in pieces)
    pieces = [  # A squeeze takes away the batch axis of a single row.
        np.expand_dims(piece, axis) if rows == 1 and piece.ndim == rank - 1 else piece
        for piece, rows in zip(pieces, counts, strict=True)
    ]
    if not time_major:
        return _concatenate(key, pieces, axis)
    steps = [piece.reshape(Place(axis).unfolded(piece.shape, rows)) for piece, rows in zip(pieces, counts, strict=True)]
    joined = _concatenate(key, steps, axis + 1)
    return joined.reshape(*joined.shape[:axis], -1, *joined.shape[axis + 3 :])


def _concatenate(key: int | str, pieces: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Where the other sizes differ, the result is a masked array, with each piece at the start of those axes."""
    shapes = list(dict.fromkeys(piece.shape for piece in pieces))
    if len({len(shape) for shape in shapes}) > 1:
        raise ShapeError(f"{_named(key)} has shapes {listed(shapes, 4)}, which can't be joined. Predict each batch.")
    if len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
        return np.concatenate(pieces, axis)
    sizes = [max(sizes) for sizes in zip(*shapes, strict=True)]
    sizes[axis] = sum(piece.shape[axis] for piece in pieces)
    joined: np.ndarray = np.ma.masked_array(np.zeros(sizes, pieces[0].dtype), mask=True)
    start = 0
    for piece in pieces:
        where = [slice(size) for size in piece.shape]
        where[axis] = slice(start, start + piece.shape[axis])
        joined[tuple(where)] = piece
        start += piece.shape[axis]
    return joined
