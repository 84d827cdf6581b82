"""Run a case's trials, and compare outputs, gradients and running statistics with the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import mxnet as mx
import numpy as np

from audit.case import Case, Values
from audit.reference import Reference, directions
from audit.runners import RUNNERS, OnMXNet, OnSession
from audit.trials import Trial, surround, trials
from mxtrain.errors import MXTrainError

# As a share of the largest value. Options such as eps are float32 even where the tensors are float64.
TOLERANCE = {"float16": 2e-2, "float32": 2e-4, "float64": 2e-5}


def as_row(outputs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([output.ravel() for output in outputs])[None]


def differs(what: str, found: np.ndarray, wanted: np.ndarray, tolerance: float, floor: float = 0) -> Iterator[str]:
    """Where NaN or an infinity is wanted, only the same will do."""
    is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    with np.errstate(invalid="ignore"):
        errors = np.where(is_same, 0, np.nan_to_num(abs(found - wanted), nan=np.inf, posinf=np.inf)).ravel()
    largest = abs(wanted[np.isfinite(wanted)]).max(initial=0)
    if errors.max(initial=0) > tolerance * max(largest or 1, floor):
        yield f"{what}: {found.flat[errors.argmax()]:.6g} for {wanted.flat[errors.argmax()]:.6g}"


class Audit:
    """The right answers for one case."""

    def __init__(self, case: Case) -> None:
        self.case, self._reference = case, Reference(case.meaning)
        self._predicted = self._reference(case.values, training=False)
        self._trained = self._reference(case.values, training=True)
        self._above = np.random.default_rng(1).integers(2, 17, as_row(self._trained.outputs).shape) / 8
        self._above *= np.random.default_rng(2).choice([-1, 1], self._above.shape)

    @property
    def trials(self) -> list[Trial]:
        return list(trials(self.case, self._trained.outputs)) if self.case.bindable else []

    def _loss(self, values: Values) -> float:
        result = self._reference(values, training=True)
        return (as_row(result.outputs) * self._above).sum() if result.head_loss is None else result.head_loss

    def _slopes(self, loss: Callable[[Values], float], name: str, step: float) -> np.ndarray:
        values, slopes = self.case.values, []
        for direction in directions(values[name], self.case.ties):
            shift = step * direction.reshape(values[name].shape)
            ahead, behind = (loss(values | {name: values[name] + sign * shift}) for sign in (1, -1))
            slopes.append((ahead - behind) / (2 * step))
        return np.array(slopes)

    @functools.cached_property
    def _gradients(self) -> Values:
        return {name: self._slopes(self._loss, name, 1e-6) for name in self.case.learnable}

    def faults(self, trial: Trial, runner: str = "executors") -> list[str]:
        """What the trial gets wrong. A refusal counts, unless the case expects one and it names the layer."""
        try:
            found = list(self._faults(trial, runner))
            mx.nd.waitall()
        except (MXTrainError, RuntimeError) as error:
            if self.case.refused and isinstance(error, MXTrainError) and "Layer '" in str(error):
                return []
            return [f"{type(error).__name__}: {str(error).strip().splitlines()[-1][-200:]}"]
        return ["no refusal"] if self.case.refused else found

    def _faults(self, trial: Trial, kind: str) -> Iterator[str]:
        case, tolerance, above = self.case, TOLERANCE[trial.dtype], self._above.astype(trial.dtype)
        net = surround(case, trial, self._trained.outputs, self._trained.head_loss is not None)
        runner = RUNNERS[kind](net, trial, above.size)
        if case.formula:
            meant = case.formula(*(case.values[name] for name in case.inputs))
            yield from differs("formula", as_row(self._predicted.outputs), np.ravel(meant)[None], tolerance)
        found = list(self._pass_faults(runner, net.values, trial))
        yield from found
        if not (found or trial.frozen or case.random):  # Nothing may be left of a pass on other values.
            runner.load(net.values | {name: np.flip(case.values[name]) * 0.75 for name in case.learnable})
            runner.predict(above)
            runner.train(above)
            yield from (f"later {fault}" for fault in self._pass_faults(runner, net.values, trial))

    def _pass_faults(self, runner: OnSession | OnMXNet, values: Values, trial: Trial) -> Iterator[str]:
        tolerance, above = TOLERANCE[trial.dtype], self._above.astype(trial.dtype)
        runner.load(values)
        if not trial.frozen:
            yield from differs("prediction", runner.predict(above), as_row(self._predicted.outputs) * above, tolerance)
        if self.case.random:
            yield from self._random_faults(runner, values, trial)
            return
        output, arrays = runner.train(above)
        yield from differs("output", output, as_row(self._trained.outputs) * self._above, tolerance)
        for name, wanted in self._trained.states.items():
            yield from differs(name, arrays[name], wanted, tolerance)
        largest = max((abs(slopes).max() for slopes in self._gradients.values()), default=0)
        if not np.isfinite(largest):
            yield "the case has no finite gradient to compare with"
        for name, wanted in self._gradients.items():
            if name not in trial.frozen:
                found = directions(self.case.values[name], self.case.ties) @ arrays[name].ravel()
                yield from differs(f"gradient of {name}", found, wanted, tolerance, max(largest / 20, 0.02))

    def _random_faults(self, runner: OnSession | OnMXNet, values: Values, trial: Trial) -> Iterator[str]:
        """With the seed held, the gradient must be that of the runner's own output."""
        above = self._above.astype(trial.dtype)

        def loss(changed: Values) -> float:
            runner.load(values | changed)
            return runner.train(above, update=False)[0].sum(dtype=float)

        output, arrays = runner.train(above, update=False)
        if not np.isfinite(output).all():
            yield "training gives NaN or an infinity"
        if np.allclose(output, as_row(self._predicted.outputs) * above, atol=1e-4):
            yield "training gives the same as prediction"
        for name in set(self.case.learnable) - set(trial.frozen):
            found = directions(values[name], ties=False) @ arrays[name].ravel()
            yield from differs(f"gradient of {name}", found, self._slopes(loss, name, 1e-3), 2e-2, 0.1)
