"""What a Session hands to its caller: a pass's results, which no later pass overwrites, and the live parameters."""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx
import numpy as np

from mxtrain.arrays import ArrayLike, to_numpy
from mxtrain.errors import unknown_name
from mxtrain.model.protocol import Outputs
from mxtrain.params import assign, match
from mxtrain.runtime.modes import exclusive


class StepResult:
    """One step's results. On a GPU, `outputs` and `fetched` are copied to the host when first used.

    `loss` is the mean loss that the step follows, or None if only a CustomOp or SVMOutput knows it.
    """

    def __init__(self, outputs: Outputs | None) -> None:
        """A worker that had no rows has no `outputs`."""
        self._values = outputs.values if outputs else {}
        self._output_count = len(outputs.outline.output_names) if outputs else 0
        self.loss = outputs.loss if outputs else None
        self.rows = outputs.rows if outputs else 0

    @functools.cached_property
    def outputs(self) -> list[np.ndarray]:
        """The net's outputs. One that needs a label that the batch lacks is empty."""
        return [
            to_numpy(self._values.get(("output", index), np.empty(0, np.float32)))
            for index in range(self._output_count)
        ]

    @functools.cached_property
    def fetched(self) -> dict[str, np.ndarray]:
        asked = {name: array for (kind, name), array in self._values.items() if kind in ("fetch", "gradient")}
        return {str(name): to_numpy(array) for name, array in asked.items()}

    def __repr__(self) -> str:
        return f"StepResult(loss={self.loss}, rows={self.rows})"


class Predictions(list[np.ndarray]):
    """A list of the net's outputs, with the tensors that `fetch=` asked for in `fetched`."""

    def __init__(self, outputs: list[np.ndarray], fetched: dict[str, np.ndarray]) -> None:
        super().__init__(outputs)
        self.fetched = fetched


class LiveParams(dict[str, mx.nd.NDArray]):
    """Assigning to a name writes into its array. Removing a name affects only this mapping."""

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    @exclusive
    def update(self, *args: Any, **kwargs: Any) -> None:
        given = dict(*args, **kwargs)
        for name in given:
            if name not in self:
                raise unknown_name("parameter", name, self)
        values, report = match(given, {name: self[name].shape for name in given})
        report.require_all()
        assign(self, values)

    def __ior__(self, other: Any) -> LiveParams:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[type, tuple[dict[str, mx.nd.NDArray]]]:
        return dict, (dict(self),)  # A copy is a plain dict.

    def setdefault(self, name: str, default: object = None) -> mx.nd.NDArray:
        if name not in self:
            raise unknown_name("parameter", name, self)
        return self[name]
