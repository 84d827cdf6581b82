"""What a Session asks of a runner, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, to_numpy
from mxtrain.graph.anatomy import Origin
from mxtrain.graph.nets import Mode
from mxtrain.graph.objective import Outline, Request, Slot
from mxtrain.graph.rows import Example
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Shape
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays
from mxtrain.runtime.modes import Seed

if TYPE_CHECKING:
    import torch

Values: TypeAlias = dict[Slot, Array]
Sums: TypeAlias = "dict[str, mx.nd.NDArray | torch.Tensor]"  # Of gradients, in the arrays that a runner computes with


@attrs.define
class Batch:
    """Arrays in the dtypes that the net takes, with no padding rows. Labels are NumPy arrays, and may be masked."""

    arrays: dict[str, Array]
    rows: int
    axes: Mapping[str, int]  # The batch axis of each array that has one. The first is the first input's.
    labels: Sequence[str]  # Their names
    key: Hashable = None  # Of the bucket
    example: Example | None = None  # The size that the graph was written for
    whole: Batch | None = None  # What a device's part was cut from

    def part(self, start: int, stop: int) -> Batch:
        """The rows from `start` to `stop`."""
        arrays, time_major = dict(self.arrays), bool(next(iter(self.axes.values())))
        for name in self.axes.keys() & arrays.keys():
            array = arrays[name]
            axis = min(self.axes[name], array.ndim - 1)
            each, rest = divmod(array.shape[axis], self.rows)  # Labels may come flat, several to a row.
            if not rest and each > 1 and time_major and array.ndim == 1:
                arrays[name] = array.reshape(each, -1)[:, start:stop].reshape(-1)
            elif not rest:
                rows = slice(start * each, stop * each)
                arrays[name] = array[(slice(None),) * axis + (rows,)] if axis else array[rows]
        return Batch(arrays, stop - start, self.axes, self.labels, self.key, self.example)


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
        shape: Shape | None = None,
        axis: int | None = 0,
    ) -> None:
        """Take the leading `shape` of a tensor, whose memory may be reused after the call.

        On several devices each of the `lanes` adds its part. Those are joined along `axis` or, with none, summed.
        """


@attrs.frozen
class Task:
    """What to do with a batch. A runner calls `seed.apply()` before it draws random numbers in training."""

    mode: Mode
    scaling: Scaling = Scaling()
    fetch: tuple[str, ...] = ()
    observers: Sequence[Observer] = ()
    seed: Seed | None = None

    def request(self, batch: Batch) -> Request:
        """All that decides the graph for this task and batch."""
        shapes = tuple([(name, array.shape) for name, array in batch.arrays.items()])
        masked = tuple([name for name, array in batch.arrays.items() if isinstance(array, np.ma.MaskedArray)])
        watched = bool(self.observers)
        return Request(
            self.mode, shapes, batch.rows, batch.key, masked, self.fetch, self.scaling, watched, batch.example
        )


@attrs.define
class Outputs:
    """The results of a pass. No later pass overwrites them."""

    outline: Outline
    values: Values
    rows: int
    loss: float | None  # None if no head's loss is known
    weight: float  # What the loss is a mean over: rows, or valid positions
    trained: Sequence[str] = ()  # The parameters that got a gradient

    @classmethod
    def of_graph(cls, outline: Outline, values: Values, rows: int, trained: Sequence[str]) -> Outputs:
        """From the values in an Objective's slots."""
        if ("totals", 0) not in values:
            return cls(outline, values, rows, None, rows, trained)
        loss, *count = to_numpy(values.pop(("totals", 0))).tolist()
        return cls(outline, values, rows, loss, count[0] if count else rows, trained)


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
        """Put the running statistics back to where they were before this step's run."""

    def add_gradients(self, sums: Sums, names: Sequence[str], factor: float) -> None:
        """Add these `grads`, times `factor`, to `sums`. A sum that is missing counts as zero."""

    def set_gradients(self, sums: Sums, names: Sequence[str], divisor: float, workers: Workers | None) -> None:
        """Make these `grads` the `sums` over `divisor`. Workers add theirs up, and average the running statistics."""

    def update(self, updater: Updater, names: Sequence[str]) -> None:
        """Update these parameters with `grads`."""

    def end_step(self) -> None:
        """The step is over, with or without an update."""
