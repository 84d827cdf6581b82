"""What a Session expects of anything that watches its steps, and the check for NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array
from mxtrain.errors import NonFiniteError
from mxtrain.model.protocol import Batch, Observer, Outputs, Runner, Task
from mxtrain.session.base import SessionBase


class Watcher(Protocol):
    """A member of `Session.watchers`."""

    @property
    def check_finite(self) -> bool:
        """Whether every step must be checked for NaN and infinity before it updates."""

    def before_pass(self, session: SessionBase, training: bool) -> Observer | None:
        """Who is to be shown the coming pass, if anyone."""

    def before_update(self, session: SessionBase) -> None:
        """`session.grads` is final, and the weights are about to change."""

    def explain(self, session: SessionBase, replay: Callable[[Observer], None]) -> NonFiniteError:
        """Locate the fault of a step that was not finite. `replay(observer)` repeats its pass, and changes nothing."""


def require_finite(
    session: SessionBase, watchers: Sequence[Watcher], runner: Runner, batch: Batch, task: Task, outputs: Outputs
) -> None:
    """With `check_finite`, undo a pass that was not finite, and raise the error that names the first bad tensor."""
    watcher = next((watcher for watcher in watchers if watcher.check_finite), None)
    if watcher is None:
        return

    def replay(observer: Observer) -> None:
        if task.seed:
            task.seed.rewind()
        runner.run(batch, attrs.evolve(task, fetch=(), observers=[observer]))

    # An infinite input may be a mask. A NaN is always a fault, and a ReLU can hide it from the outputs.
    bad_input = any(_has_nan(batch.arrays[name]) for name in session.inputs)
    if bad_input or not math.isfinite(outputs.loss or 0) or not runner.all_finite(outputs):
        runner.undo()
        raise watcher.explain(session, replay)


def _has_nan(array: Array) -> bool:
    if isinstance(array, mx.nd.sparse.BaseSparseNDArray):
        array = array.data.asnumpy()
    return bool(np.isnan(array).any() if isinstance(array, np.ndarray) else mx.nd.contrib.isnan(array).max().asscalar())
