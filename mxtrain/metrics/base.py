"""What all metrics share: choosing the label and the output, and adding up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import mxnet as mx
import numpy as np

from mxtrain.arrays import ArrayLike
from mxtrain.errors import InputError, listed, unknown_name

Given: TypeAlias = "ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike] | None"  # Labels or outputs
Named: TypeAlias = "dict[Any, ArrayLike]"  # The same, by name or else by index


class Metric(mx.metric.EvalMetric):
    """A mean over positions. A subclass defines `score`, and sets `default_name` and `higher_is_better`.

    `label` and `output` choose among several, by name or index. Positions whose label is `ignore_label`, or is
    masked, don't count.

    Subclasses are made again by `mx.metric.create(**metric.get_config())` once they are registered with
    `mx.metric.register`. Ours are registered as "mxtrain.Accuracy" and so on. A metric that has seen nothing is NaN.
    """

    default_name = ""
    higher_is_better = False

    def __init__(
        self,
        *,
        label: str | int | None = None,
        output: str | int | None = None,
        name: str | None = None,
        ignore_label: float | None = None,
    ) -> None:
        for option, value in (("label", label), ("output", output)):
            if not isinstance(value, str | Integral | None):
                raise InputError(f"{option} must be a name or an index, but it is {value!r}.")
        if not isinstance(ignore_label, Real | None):
            raise InputError(f"ignore_label must be a number, but it is {ignore_label!r}.")
        super().__init__(name or self.default_name or type(self).__name__.lower(), has_global_stats=True)
        self.label, self.output, self.ignore_label = label, output, ignore_label

    def score(self, label: ArrayLike, pred: ArrayLike, *, axis: int | None = None) -> tuple[float, int]:
        """One batch's total and the number of positions in it. This changes nothing.

        `axis` is the caller's hint of the class axis; the metric's own `axis` option comes first.
        """
        raise NotImplementedError

    def add(self, total: float, count: int) -> None:
        """Add what `score` returned."""
        total, count = float(total), int(count)
        self.sum_metric += total
        self.num_inst += count
        self.global_sum_metric += total
        self.global_num_inst += count

    def update(self, labels: Given, preds: Given) -> None:
        """Score and add a batch. Each argument is an array, a list of arrays or a mapping of names to arrays."""
        for total, count in [self.score(*pair) for pair in self._pairs(_named(labels), _named(preds))]:
            self.add(total, count)

    def update_dict(self, label: Given, pred: Given) -> None:
        self.update(label, pred)

    def get_config(self) -> dict[str, object]:
        """What `mx.metric.create(**config)` needs to make this metric again. A subclass adds its own options."""
        kind = type(self)
        ours = kind.__module__.startswith("mxtrain.")  # Their plain names are those of MXNet's metrics.
        return {
            "metric": f"mxtrain.{kind.__name__}" if ours else kind.__name__,
            "name": self.name,
            "label": self.label,
            "output": self.output,
            "ignore_label": self.ignore_label,
        }

    def format(self) -> str:
        """For example `<CrossEntropy: 0.123>`."""
        return f"<{type(self).__name__}: {self.get()[1]:.3f}>"

    __str__ = __repr__ = format

    def _pairs(self, labels: Named, preds: Named) -> list[tuple[ArrayLike, ArrayLike]]:
        truths, outputs = list(labels.values()), list(preds.values())
        label, output = choose("label", self.label, labels), choose("output", self.output, preds)
        if len(truths) == len(outputs):  # they come in pairs, so choosing one side chooses the other
            label, output = output if label is None else label, label if output is None else output
        truths = truths if label is None else [truths[label]]
        outputs = outputs if output is None else [outputs[output]]
        if len(truths) != len(outputs) or not outputs:
            raise InputError(
                f"{self.name} can't pair {len(labels)} labels ({listed(labels)}) with {len(preds)} outputs "
                f"({listed(preds)}). Choose with label= and output=."
            )
        return list(zip(truths, outputs, strict=True))


class Pending(NamedTuple):
    """A batch's score that `finish` makes of a few `numbers`, which a device may still be computing."""

    numbers: mx.nd.NDArray | Sequence[float]
    finish: Callable[..., tuple[float, int]] = lambda total, count: (total, count)


class DeviceMetric(Metric):
    """A metric that reduces large predictions where they are. A subclass defines `queue` in place of `score`."""

    def queue(self, label: ArrayLike, pred: ArrayLike, axis: int | None) -> Pending:
        raise NotImplementedError

    def score(self, label: ArrayLike, pred: ArrayLike, *, axis: int | None = None) -> tuple[float, int]:
        return _finished([self.queue(label, pred, axis)])[0]


def _finished(pending: Sequence[Pending]) -> list[tuple[float, int]]:
    queued = [each.numbers for each in pending if isinstance(each.numbers, mx.nd.NDArray)]
    fetched: Iterator[float] = iter(())
    if queued:
        fetched = iter(mx.nd.concat(*[part.as_in_context(queued[0].context) for part in queued], dim=0).asnumpy())
    return [
        finish(*(itertools.islice(fetched, numbers.size) if isinstance(numbers, mx.nd.NDArray) else numbers))
        for numbers, finish in pending
    ]


def score_together(calls: Iterable[tuple[Metric, Any, ArrayLike, int | None]]) -> list[tuple[float, int]]:
    """Each metric's score for its label, prediction and class axis, with one wait for a device."""
    pending = []
    for metric, label, pred, axis in calls:
        if isinstance(metric, DeviceMetric) and type(metric).score is DeviceMetric.score:
            pending.append(metric.queue(label, pred, axis))
        else:
            pending.append(Pending(metric.score(label, pred, axis=axis)))
    return _finished(pending)


def _named(value: Given) -> Named:
    if isinstance(value, Mapping):
        return dict(value)
    if value is None:
        return {}
    if isinstance(value, list | tuple) and all(isinstance(entry, np.ndarray | mx.nd.NDArray) for entry in value):
        return dict(enumerate(value))
    return {0: value}


def choose(what: str, wanted: str | int | None, arrays: Named) -> int | None:
    """The index of the wanted label or output, or None if no particular one is wanted."""
    keys = list(arrays)
    if wanted is None:
        return None
    if not isinstance(wanted, str):
        if not -len(keys) <= wanted < len(keys):
            raise InputError(f"There is no {what} with index {wanted}: there are {len(keys)}.")
        return wanted
    for name in (wanted, f"{wanted}_output"):
        if name in keys:
            return keys.index(name)
    if keys == [0]:
        return 0
    if 0 in keys:
        raise InputError(f"The {what} {wanted!r} can't be found in a list. Pass a mapping by name, or use an index.")
    raise unknown_name(what, wanted, keys)
