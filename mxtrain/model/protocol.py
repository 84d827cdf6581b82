"""What a Session asks of a runner, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, to_numpy
from mxtrain.errors import MXTrainError
from mxtrain.graph import batch_axis
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.objective import OUT_GRAD, Mode, Outline, Request, Slot
from mxtrain.graph.reduction import Reduction, Term, weights
from mxtrain.graph.rows import Example
from mxtrain.graph.scaling import Scaling
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays
from mxtrain.runtime.modes import Seed

if TYPE_CHECKING:
    import torch

Values: TypeAlias = dict[Slot, Array]
Sums: TypeAlias = "dict[str, mx.nd.NDArray | torch.Tensor]"  # Of gradients, in the arrays that a runner computes with


_SAMPLE_ROWS = 5


class OperatorError(MXTrainError, mx.MXNetError):
    """MXNet has refused to compute a layer."""


@attrs.define
class Batch:
    """Arrays in the dtypes that the net takes, with no padding rows. Labels are NumPy arrays, and may be masked."""

    arrays: dict[str, Array]
    rows: int
    axes: Mapping[str, int]  # The batch axis of each array that has one. The first is the first input's.
    labels: Sequence[str]  # Their names
    key: Hashable = None  # Of the bucket
    example: Example | None = None  # The size that the graph was written for
    first_row: int | None = None  # For a device's part: where it starts in the batch
    asked: tuple[Task, Request] | None = attrs.field(default=None, init=False, repr=False)  # `Task.request` keeps it.

    @property
    def usual_axis(self) -> int:
        """The first input's batch axis."""
        return next(iter(self.axes.values()))

    @property
    def masked(self) -> tuple[str, ...]:
        return tuple([name for name, array in self.arrays.items() if isinstance(array, np.ma.MaskedArray)])

    @property
    def has_out_grads(self) -> bool:
        return any(name.startswith(OUT_GRAD) for name in self.arrays)

    def without_out_grads(self) -> Batch:
        return attrs.evolve(self, arrays={n: array for n, array in self.arrays.items() if not n.startswith(OUT_GRAD)})

    def _layouts(self) -> Iterator[tuple[str, batch_axis.Layout]]:
        for name in self.axes.keys() & self.arrays.keys():
            if layout := batch_axis.of_input(self.arrays[name].shape, self.axes[name], self.rows, self.usual_axis > 0):
                yield name, layout

    def part(self, start: int, stop: int) -> Batch:
        """The rows from `start` to `stop`."""
        parts = {name: layout.cut(self.arrays[name], self.rows, start, stop) for name, layout in self._layouts()}
        return Batch(self.arrays | parts, stop - start, self.axes, self.labels, self.key, self.example)

    def sample(self, most: int = _SAMPLE_ROWS) -> tuple[Batch, Batch, Batch]:
        """For a trial: the first few rows, and two parts of those. A single row gets a made-up neighbour."""
        whole = self.part(0, min(self.rows, most)).without_out_grads()
        if whole.rows == 1:
            for name, layout in list(whole._layouts()):
                row = to_numpy(whole.arrays[name])
                are_ids = name in self.labels or (row == np.floor(row)).all()
                whole.arrays[name] = layout.join(name, [row, row if are_ids else row / 2], [1, 1])
            whole.rows = 2
        return whole, whole.part(0, whole.rows // 2), whole.part(whole.rows // 2, whole.rows)


class Observer(Protocol):
    """Is shown the tensors of a pass, under their names in the user's net."""

    @property
    def operator_inputs(self) -> bool:
        """Whether it also wants each operator's inputs, under MXNet's names for them."""

    def wants(self, name: str) -> bool: ...

    def add(
        self,
        origin: Origin,
        array: mx.nd.NDArray,
        lane: Hashable = 0,
        lanes: int = 1,
        axis: int | None = 0,
    ) -> None:
        """Take a tensor, whose memory may be reused after the call.

        On several devices each of the `lanes` adds its part. Those are joined along `axis` or, with none, summed.
        """


@attrs.frozen
class Split:
    """How the loss of a batch follows from those of its parts."""

    terms: tuple[Term, ...] = ()
    reductions: tuple[Reduction, ...] = ()  # One for each term
    stated: Reduction | None = None  # The user's `reduction=`, for whatever can't be verified

    def weights(self, index: int, parts: Sequence[Outputs]) -> list[float]:
        """Each part's factor in the value, and the gradient, of one of the whole batch's terms."""
        if index >= len(self.terms):
            return weights(Term(""), "mean", [part.rows for part in parts])
        term = self.terms[index]
        return weights(term, self.reductions[index], [part.size(index, term) for part in parts])


@attrs.frozen
class Task:
    """What to do with a batch. A runner calls `seed.apply()` before it draws random numbers in training."""

    mode: Mode
    scaling: Scaling = Scaling()
    fetch: tuple[str, ...] = ()
    observers: Sequence[Observer] = ()
    seed: Seed | None = None
    split: Split | None = Split()  # With None, one device takes the whole batch.
    trial: bool = False  # The pass draws no random numbers, and leaves no mark on a block.
    checked: bool = False  # Its results will be checked for NaN and infinity.

    def request(self, batch: Batch) -> Request:
        """All that decides the graph for this task and batch."""
        if batch.asked is None or batch.asked[0] is not self:
            shapes = tuple([(name, array.shape) for name, array in batch.arrays.items()])
            settings = self.fetch, self.scaling, bool(self.observers), batch.example, self.trial
            batch.asked = self, Request(self.mode, shapes, batch.rows, batch.key, batch.masked, *settings)
        return batch.asked[1]


@attrs.define
class Outputs:
    """The results of a pass. No later pass overwrites them."""

    outline: Outline
    values: Values
    rows: int
    losses: Sequence[float | None] = ()  # Of each of the outline's terms, where it is known
    counts: Sequence[float | None] = ()  # The valid positions of each term that is divided by them
    trained: Sequence[str] = ()  # The parameters that got a gradient

    @classmethod
    def of_graph(cls, outline: Outline, values: Values, rows: int, trained: Sequence[str]) -> Outputs:
        """From the values in an Objective's slots."""
        totals = iter(to_numpy(values.pop(("totals", 0))).tolist() if ("totals", 0) in values else ())
        losses, counts = [], []
        for term in outline.terms:
            losses.append(next(totals) if term.known else None)
            counts.append(next(totals) if term.count else None)
        return cls(outline, values, rows, losses, counts, trained)

    @property
    def loss(self) -> float | None:
        """None if no term's value is known."""
        if len(self.losses) == 1:
            return self.losses[0]
        values = [loss for loss, term in zip(self.losses, self.outline.terms) if loss is not None and term.reported]
        return sum(values) if values else None

    def size(self, index: int, term: Term) -> float:
        """What a term is a mean over: the rows, or its valid positions."""
        count = self.counts[index] if term.count and index < len(self.counts) else None
        return self.rows if count is None else count


class Workers(NamedTuple):
    """The workers that share an update."""

    share: float  # This one's part of the rows
    sum_arrays: Callable[[Sequence[mx.nd.NDArray]], list[mx.nd.NDArray]]


class Runner(Protocol):
    """Computes one net. Its parameters and gradients are flat mappings from the user's names to live arrays."""

    params: Arrays
    grads: Arrays

    def train_only(self, names: Collection[str], frozen: Collection[str]) -> None:
        """Give gradients to these parameters alone. A BatchNorm whose statistics are `frozen` uses them in training."""

    def run(self, batch: Batch, task: Task) -> Outputs:
        """Compute the outputs and, in training, `grads` and the running statistics."""

    def all_finite(self, outputs: Outputs) -> bool:
        """Whether the last run's outputs, gradients and running statistics hold no NaN and no infinity."""

    def undo(self) -> None:
        """Put the running statistics, and a block's own state, back to where they were before the last run."""

    def add_gradients(self, sums: Sums, names: Sequence[str], factor: float) -> None:
        """Add these `grads`, times `factor`, to `sums`. A sum that is missing counts as zero."""

    def set_gradients(self, sums: Sums, names: Sequence[str], divisor: float, workers: Workers | None) -> None:
        """Make these `grads` the `sums` over `divisor`. Workers add theirs up, and average the running statistics."""

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        """Update these parameters with `grads`."""

    def end_step(self) -> None:
        """The step is over, with or without an update."""
