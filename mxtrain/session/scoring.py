"""Giving each metric the label and the output that it is about."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import mxnet as mx
import numpy as np
from mxnet.metric import EvalMetric

from mxtrain.arrays import Array, Shape, real_positions, to_numpy
from mxtrain.errors import InputError, listed
from mxtrain.graph.objective import Mode
from mxtrain.metrics import Loss, Metric
from mxtrain.metrics.base import choose, score_together
from mxtrain.metrics.scores import named_scores
from mxtrain.metrics.totals import copied
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs
from mxtrain.params import Arrays, as_ndarray
from mxtrain.runtime import gluon

Labels = Mapping[str, Array]
LossTotals: TypeAlias = Callable[[Batch, Outputs], tuple[float, Any]]  # What a batch adds to the Loss metric

Metrics: TypeAlias = EvalMetric | Sequence[EvalMetric]


def flatten(metrics: Metrics) -> list[EvalMetric]:
    """One metric or several, as a list with no composite in it."""
    if not isinstance(metrics, list | tuple | mx.metric.CompositeEvalMetric):
        if not isinstance(metrics, EvalMetric):
            raise InputError(f"Expected a metric such as mxtrain.Accuracy() or mx.metric.F1(); got {metrics!r}.")
        return [metrics]
    flat: list[EvalMetric] = []
    for child in getattr(metrics, "metrics", metrics):
        flat += [child] if isinstance(child, Metric) else flatten(child)
    return flat


def check_distinct(metrics: list[EvalMetric]) -> None:
    names = [str(metric.name) for metric in metrics]
    twice = {name for name in names if names.count(name) > 1}
    if twice:
        raise InputError(f"Several metrics are named {listed(sorted(twice))}. Tell them apart with name=.")


def scores(metrics: Sequence[EvalMetric]) -> dict[str, float]:
    """The metrics' values by name. A Loss that has nothing to report, as with a CustomOp head, is left out."""
    reporting = [metric for metric in metrics if not isinstance(metric, Loss) or metric.num_inst]
    return {name: value for metric in reporting for name, value in named_scores(metric).items()}


def without_targets(metrics: list[EvalMetric], branches: bool) -> list[EvalMetric]:
    """The metrics that can score the outputs of `predict`, where a batch has no targets to compute the loss from."""
    for metric in metrics:
        if branches and getattr(metric, "from_logits", False):
            raise InputError(
                f"The metric {metric.name} scores the outputs of training, but the batch lacks the training targets."
            )
    return [metric for metric in metrics if not isinstance(metric, Loss)]


def by_mode(metrics: list[EvalMetric], alike: bool) -> dict[Mode, list[EvalMetric]]:
    """Which pass each metric is evaluated on. Unless all are treated `alike`, most get the outputs of `predict`."""
    groups: dict[Mode, list[EvalMetric]] = {}
    for metric in metrics:
        as_in_training = alike or isinstance(metric, Loss) or getattr(metric, "from_logits", False)
        groups.setdefault("evaluate" if as_in_training else "predict", []).append(metric)
    return groups or {"evaluate": []}


@contextlib.contextmanager
def scored(
    metrics: list[EvalMetric],
    batch: Batch,
    outputs: Outputs,
    model: Model,
    context: mx.Context,
    loss_totals: LossTotals,
) -> Iterator[None]:
    """Update the metrics. If one refuses the batch, or the `with` block raises, none has counted it."""
    pending, own, stock = [], [], []
    for metric in metrics:
        if isinstance(metric, Loss) and metric.output is None:
            pending.append((metric, loss_totals(batch, outputs)))
        elif isinstance(metric, Metric):
            own.append((metric, *_pair(metric, batch, outputs, model)))
        else:  # MXNet's metrics count as they go, so a failure puts back what they held.
            stock.append((metric, copied(vars(metric), type(metric).__module__)))
    if own:
        pending += zip([metric for metric, *_ in own], score_together(own), strict=True)
    try:
        if stock:
            labels = {name: batch.arrays[name] for name in batch.labels}
            _update_stock([metric for metric, _ in stock], *_as_module_would(labels, outputs, context))
        yield
    except BaseException:
        for metric, attributes in stock:
            metric.__dict__ = attributes
        raise
    for metric, totals in pending:
        metric.add(*totals)


def _update_stock(metrics: list[EvalMetric], labels: Arrays, outputs: Arrays) -> None:
    try:
        for metric in metrics:
            metric.update_dict(dict(labels), dict(outputs))
    except (TypeError, ValueError) as error:
        if isinstance(error, TypeError) and not _takes_labels_and_outputs(metric):
            raise InputError(
                f"The metric {metric.name} has update{inspect.signature(metric.update)}, but gets two lists: "
                "the labels and the outputs. Subclass it, with an update(labels, preds) that passes their arrays on."
            ) from error
        if not isinstance(error, ValueError):
            raise
        raise InputError(
            f"The metric {metric.name} failed on labels {listed(labels)} and outputs {listed(outputs)}: "
            f"{error}. It gets them all, unless you choose with its label_names= and output_names=."
        ) from error


def _takes_labels_and_outputs(metric: EvalMetric) -> bool:
    try:
        inspect.signature(metric.update).bind([], [])
    except TypeError:
        return False
    return True


def _pair(metric: Metric, batch: Batch, outputs: Outputs, model: Model) -> tuple[np.ndarray | None, Array, int | None]:
    """The label, the prediction and its class axis."""
    outline, values, names = outputs.outline, outputs.values, batch.labels
    target, name = outline.targets[0], None
    if metric.label is not None:
        name = names[choose("label", metric.label, dict.fromkeys(names)) or 0]
        target = next((other for other in outline.targets if other.label == name), target)
    if metric.output is not None:
        index = choose("output", metric.output, dict.fromkeys(outline.output_names)) or 0
        target = next(other for other in outline.targets if other.output == index % len(outline.output_names))
    prediction = values["output", target.output]
    if isinstance(metric, Loss):
        return None, prediction, None

    if name in (None, target.label) and ("label", target.output) in values:
        label = to_numpy(values["label", target.output])
    elif names or target.label:
        one_each = len(names) == len(outline.output_names)
        label = to_numpy(batch.arrays[name or target.label or names[target.output if one_each else 0]])
    else:
        raise InputError(f"The metric {metric.name} needs a label, but the batch has none. Name it in labels=.")
    if target.ignore is not None and name in (None, target.label) and label.shape != prediction.shape:
        label = np.ma.masked_where(label == target.ignore, label)
    if target.axis is None and prediction.ndim > 2:
        return label, prediction, _axis_of_loss(model, label.shape, prediction.shape)
    return label, prediction, target.axis


def _axis_of_loss(model: Model, label: Shape, prediction: Shape) -> int | None:
    """A Gluon loss's class axis, if it fits these shapes. The prediction may be another output than the loss takes."""
    loss = model.block_setup and model.block_setup.loss
    axis = gluon.class_axis(loss.loss) if loss else None
    if axis is None or not -len(prediction) <= axis < len(prediction):
        return None
    axis %= len(prediction)
    before, after = prediction[:axis], prediction[axis + 1 :]
    return axis if label in (prediction, before + after, (*before, 1, *after)) else None


def _as_module_would(labels: Labels, outputs: Outputs, context: mx.Context) -> tuple[Arrays, Arrays]:
    """All labels and outputs as NDArrays. With a masked label, both hold only its real positions, one to a row."""
    whole = {name: outputs.values["output", index] for index, name in enumerate(outputs.outline.output_names)}
    kept_labels, kept_outputs = dict(labels), dict(whole)
    for name, label in labels.items():
        if isinstance(label, np.ma.MaskedArray):
            real = real_positions(label)
            kept_labels[name] = label.data[real]
            for key, output in whole.items():
                if output.shape[: real.ndim] == real.shape:
                    kept_outputs[key] = to_numpy(output)[real]
                elif output.shape[0] == real.size:
                    kept_outputs[key] = to_numpy(output)[real.ravel()]
    return (
        {name: as_ndarray(array, context) for name, array in kept_labels.items()},
        {name: as_ndarray(array, context) for name, array in kept_outputs.items()},
    )
