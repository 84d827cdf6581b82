"""Joining the gradients of several batches, and of several workers, into that of one larger batch."""

from __future__ import annotations

from mxtrain.graph.scaling import Scaling
from mxtrain.model.protocol import Outputs, Runner, Sums, Workers
from mxtrain.session.cluster import Cluster


class Accumulator:
    """Weighted sums of gradients, which a runner adds up on its device. `steps` counts the batches in them."""

    def __init__(self, cluster: Cluster, scaling: Scaling) -> None:
        self._cluster, self._scaling = cluster, scaling
        self.clear()

    def clear(self) -> None:
        self.steps = 0
        self._sums: Sums = {}
        self._weight = self._rows = 0.0

    def add(self, runner: Runner, outputs: Outputs | None) -> None:
        """Add one batch's gradients. A worker that had no rows has no `outputs`."""
        self.steps += 1
        if outputs is None:
            return
        sums = outputs.outline.gradient_sums
        runner.add_gradients(self._sums, outputs.trained, 1.0 if sums else outputs.weight)
        self._weight += 0 if sums else outputs.weight
        self._rows += outputs.rows

    def finish(self, runner: Runner) -> list[str]:
        """Give the runner the joint gradients, and return their names."""
        own = [self._weight, self._rows, *(name in self._sums for name in runner.grads)]
        weight, rows, *present = self._cluster.sum_numbers(own)
        names = [name for name, count in zip(runner.grads, present, strict=True) if count]
        if names:
            workers = Workers(self._rows / rows, self._cluster.sum_arrays) if self._cluster.size > 1 else None
            runner.set_gradients(self._sums, names, self._scaling.divisor(self._weight, weight), workers)
        self.clear()
        return names
