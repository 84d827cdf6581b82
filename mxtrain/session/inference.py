"""Inference over a source of batches: scoring it, or joining its predictions along their own batch axes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
from mxnet.metric import EvalMetric
from tqdm.auto import tqdm

from mxtrain.data.sources import batch_count, epoch_of
from mxtrain.errors import InputError
from mxtrain.graph import batch_axis
from mxtrain.graph.batch_axis import Sized
from mxtrain.model.protocol import Batch
from mxtrain.runtime.modes import exclusively
from mxtrain.session import scoring
from mxtrain.session.batches import BatchLike
from mxtrain.session.cluster import Cluster
from mxtrain.session.results import Predictions

Results: TypeAlias = dict[int | str, np.ndarray]  # Outputs by index, and fetched tensors by name
Predict: TypeAlias = Callable[[object], tuple[Batch, Predictions]]
Score: TypeAlias = Callable[[BatchLike], tuple[int, bool]]  # Returns the batch's rows, and whether it had its targets


def evaluate_all(source: object, metrics: list[EvalMetric], score: Score, cluster: Cluster) -> dict[str, float]:
    """Score one pass over `source`, together with the other workers."""
    scoring.check_distinct(metrics)
    rows, kinds = 0, set()
    for metric in metrics:
        metric.reset()
    for given in epoch_of(source, shard=(cluster.rank, cluster.size)):
        if given is None and cluster.size > 1:  # This worker has none of the batch's rows.
            continue
        count, had_targets = score(given)
        rows += count
        kinds.add(had_targets)
        if len(kinds) > 1:
            raise InputError("Some batches have the training targets and some lack them, so no score would be of all.")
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
        compared = functools.cache(functools.partial(_at_two_sizes, *sample, predict))
        joined = {key: _join(key, arrays, counts, sample[0].usual_axis, compared) for key, arrays in pieces.items()}
    outputs = [array for key, array in joined.items() if isinstance(key, int)]
    return Predictions(outputs, {key: array for key, array in joined.items() if isinstance(key, str)})


def _by_key(predictions: Predictions) -> Results:
    return dict([*enumerate(predictions), *predictions.fetched.items()])


def _at_two_sizes(batch: Batch, results: Results, predict: Predict) -> dict[int | str, tuple[Sized, Sized]]:
    """Each result for a batch, and for its first rows alone. It takes one more prediction."""
    try:
        with exclusively():
            other = batch.sample()[0] if batch.rows == 1 else batch.part(0, min(batch.rows - 1, 2))
        again = _by_key(predict({**other.arrays, "bucket_key": batch.key})[1])
    except Exception:  # A net may take only one batch size, and a block can say so in any way.
        return {}
    pairs = {key: ((results[key], batch.rows), (again[key], other.rows)) for key in results.keys() & again.keys()}
    return {key: pair[::-1] if batch.rows == 1 else pair for key, pair in pairs.items()}


def _join(
    key: int | str,
    pieces: list[np.ndarray],
    rows: list[int],
    usual_axis: int,
    compared: Callable[[], dict[int | str, tuple[Sized, Sized]]],
) -> np.ndarray:
    name = f"Output {key}" if isinstance(key, int) else key
    if layout := batch_axis.of_results(name, pieces, rows, usual_axis, lambda: compared().get(key)):
        return layout.join(name, pieces, rows)
    if all(np.array_equal(piece, pieces[0], equal_nan=True) for piece in pieces):
        return pieces[0]
    return batch_axis.concatenate(name, [piece[np.newaxis] for piece in pieces], 0)
