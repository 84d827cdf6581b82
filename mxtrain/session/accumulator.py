"""Joining the gradients of several batches, and of several workers, into that of one larger batch."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from mxtrain.errors import InputError
from mxtrain.graph.reduction import Count, Reduction
from mxtrain.model.protocol import Runner, Sums, Workers
from mxtrain.session.cluster import Cluster

Divisor: TypeAlias = Reduction | Count  # What a sum of gradients is divided by: nothing, the rows, or valid positions

_MASKS_DIFFER = (
    "The parts of one update must divide their losses by the same counts, but some have a masked label where others "
    "have a plain one. Give a label that is ever masked as a masked array each time, as with np.ma.asarray(label)."
)


class Part(NamedTuple):
    """A batch's gradient of those terms of the loss that have one divisor."""

    divisor: Divisor
    size: float  # The batch's rows, or its valid positions
    gradients: Sums | None = None  # None stands for the runner's `grads`.

    @property
    def weight(self) -> float:
        """What the gradient has been divided by."""
        if isinstance(self.divisor, Count):
            return self.divisor.divisor(self.size)
        return 1.0 if self.divisor == "sum" else self.size


class Accumulator:
    """For each divisor, a sum of gradients, which a runner adds up on its device. `steps` counts the batches in them.

    With an explicit `rescale_grad`, each worker divides by its own sizes, and the workers' results are added.
    """

    def __init__(self, cluster: Cluster, rescaled: bool) -> None:
        self._cluster, self._rescaled = cluster, rescaled
        self.clear()

    def clear(self) -> None:
        self.steps = 0
        self._sums: dict[Divisor, Sums] = {}
        self._positions: dict[Count, float] = {}
        self._rows = 0

    def add(self, runner: Runner, names: Sequence[str], rows: int, parts: Sequence[Part]) -> None:
        """Add one batch's gradients. A worker that had no rows has no `parts`."""
        counts = {part.divisor: part.size for part in parts if isinstance(part.divisor, Count)}
        if self._rows and parts and counts.keys() != self._positions.keys():
            raise InputError(_MASKS_DIFFER)
        for part in parts:
            sums = self._sums.setdefault(part.divisor, {})
            if part.gradients is None:
                runner.add_gradients(sums, names, part.weight)
            else:
                add_to(sums, part.gradients, part.weight)
        self._positions |= {count: self._positions.get(count, 0) + size for count, size in counts.items()}
        self._rows += rows
        self.steps += 1

    def finish(self, runner: Runner) -> list[str]:
        """Give the runner the joint gradients, and return their names."""
        summed = set().union(*self._sums.values())
        present = [name in summed for name in runner.grads]
        mark = zlib.crc32(repr(list(self._positions)).encode()) if self._positions else 0
        own = [self._rows, bool(self._rows), len(self._positions), mark, *present]
        rows, workers_with_rows, counts, marks, *present_on = self._cluster.sum_numbers(own)
        positions = list(self._positions.values()) or [0.0] * round(counts / (workers_with_rows or 1))
        if self._rows and marks != mark * workers_with_rows:
            raise InputError(_MASKS_DIFFER)
        joint = self._cluster.sum_numbers(positions) if positions else []

        sizes: dict[Divisor, float] = {"sum": 1, "mean": self._rows if self._rescaled else rows}
        for count, own_size, size in zip(self._positions, positions, joint, strict=False):
            sizes[count] = count.divisor(own_size if self._rescaled else size) or 1
        total: Sums = {}
        divisor = 1.0
        if len(self._sums) == 1:
            [(kind, total)] = self._sums.items()
            divisor = sizes[kind]
        else:
            for kind, sums in self._sums.items():
                add_to(total, sums, 1 / sizes[kind])
        names = [name for name, count in zip(runner.grads, present_on, strict=True) if count]
        if names:
            workers = Workers(self._rows / rows, self._cluster.sum_arrays) if self._cluster.size > 1 else None
            runner.set_gradients(total, names, divisor, workers)
        self.clear()
        return names


def add_to(total: Sums, sums: Sums, factor: float) -> None:
    for name, array in sums.items():
        total[name] = total[name] + array * factor if name in total else array * factor
