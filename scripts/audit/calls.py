"""Cases as a script calls them under `mxtrain run`: `mx.np`, gradients that are added up, and second derivatives."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping

import attrs
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from audit.case import Case, Values
from audit.checks import TOLERANCE, as_row, differs
from audit.numpy_cases import NumpyCase
from audit.reference import Reference, directions
from audit.runners import call_in_turn
from mxtrain.backends.autograd.corrector import Corrector
from mxtrain.errors import MXTrainError
from mxtrain.graph.nodes import Graph
from mxtrain.runtime.modes import NumpyMode


@attrs.frozen
class CallTrial:
    """`form` is "imperative", "hybridized" (a CachedOp with static memory) or "bound" (an executor).

    `gradient` is "written", "added" to an array that holds ones, or "second": that of a function of the gradient.
    """

    dtype: str = "float32"
    form: str = "imperative"
    gradient: str = "written"
    frozen: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.dtype, self.form, self.gradient, *(f"frozen={name}" for name in self.frozen)])


class CallAudit:
    """The loss is the sum of the outputs times `above`. For second derivatives, their sines take their place."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._is_numpy = isinstance(case, NumpyCase)
        self._reference = None if self._is_numpy else Reference(case.meaning)
        self._outputs = self._formula(case.values)
        random = np.random.default_rng(1)
        self._above = [random.choice([-2, -1, -0.5, 0.5, 1, 2], output.shape) for output in self._outputs]
        self._along = {name: random.choice([-1, 0.5, 1], case.values[name].shape) for name in case.learnable}

    @property
    def trials(self) -> list[CallTrial]:
        case, names = self.case, self.case.learnable
        if (
            case.random
            or case.refused
            or (self._reference and self._reference(case.values, True).head_loss is not None)
        ):
            return []
        has_symbol = case.symbol is not None and case.compiles
        possible = {"imperative": case.imperative, "hybridized": has_symbol, "bound": has_symbol and case.bindable}
        forms = [form for form in possible if possible[form]]
        found = [CallTrial(case.dtypes[0], form, "added") for form in forms if names and "float16" not in case.dtypes]
        if found and case.smooth and not case.ties:
            found += [CallTrial(case.dtypes[0], form, "second") for form in forms if form != "bound"]
        subsets = [(), *((name,) for name in names if len(names) > 1)]
        if not self._is_numpy:  # Of the rest, the other audit lacks only static memory.
            found += [
                CallTrial(case.dtypes[0], "hybridized", frozen=frozen)
                for frozen in subsets[:5]
                if found and "hybridized" in forms
            ]
        else:
            found += [
                CallTrial(dtype, form, frozen=frozen)
                for dtype, form, frozen in itertools.product(case.dtypes, forms, subsets)
            ]
        return found

    def _formula(self, values: Values) -> list[np.ndarray]:
        return self._reference(values, training=True).outputs if self._reference else self.case.formula_at(values)

    def _loss(self, values: Values, curved: bool) -> float:
        outputs = map(np.sin, self._formula(values)) if curved else self._formula(values)
        return sum((output * above).sum() for output, above in zip(outputs, self._above, strict=True))

    def _slope(self, values: Values, step: float) -> float:
        """The curved loss's derivative along `_along`."""
        moved = [values | {name: values[name] + sign * step * h for name, h in self._along.items()} for sign in (1, -1)]
        return (self._loss(moved[0], True) - self._loss(moved[1], True)) / (2 * step)

    def _gradient(self, name: str, second: bool, step: float) -> np.ndarray:
        values = self.case.values
        loss = functools.partial(self._slope, step=step) if second else functools.partial(self._loss, curved=False)
        shifts = step * directions(values[name], self.case.ties).reshape(-1, *values[name].shape)
        differences = [
            loss(values | {name: values[name] + d}) - loss(values | {name: values[name] - d}) for d in shifts
        ]
        return np.array(differences) / (2 * step)

    def faults(self, trial: CallTrial, runner: str = "run", may_refuse: bool = True) -> list[str]:
        """What the trial gets wrong. For a second derivative, a refusal by mxtrain is right too."""
        corrected = contextlib.nullcontext() if runner == "mxnet" else Corrector().installed()
        try:
            with NumpyMode(self._is_numpy, self._is_numpy).entered(), corrected:
                outputs, grads = self.run(trial)
        except (MXTrainError, RuntimeError) as error:
            if may_refuse and "has no second derivative" in str(error):
                return []
            return [f"{type(error).__name__}: {str(error).strip().splitlines()[-1][-200:]}"]
        if [output.size for output in outputs] != [output.size for output in self._outputs]:
            return [f"shapes: {[output.shape for output in outputs]} for {[output.shape for output in self._outputs]}"]
        found = list(differs("output", as_row(outputs), as_row(self._outputs), TOLERANCE[trial.dtype]))
        # In a second difference, a long step may cross a kink, and a short one drown in rounding.
        steps = (1e-4, 1e-5, 2e-6) if trial.gradient == "second" else (1e-6,)
        for step in steps:
            if not (wrong := list(self._gradient_faults(trial, grads, step))):
                break
        return found + wrong

    def _gradient_faults(self, trial: CallTrial, grads: Values, step: float) -> Iterator[str]:
        second = trial.gradient == "second"
        wanted = {name: self._gradient(name, second, step) for name in grads}
        floor = max([0.02, *(abs(slopes).max() / 20 for slopes in wanted.values())])
        for name, grad in grads.items():
            slopes = directions(self.case.values[name], self.case.ties) @ (grad.ravel() - (trial.gradient == "added"))
            yield from differs(
                f"gradient of {name}", slopes, wanted[name], 2e-3 if second else TOLERANCE[trial.dtype], floor
            )

    def run(self, trial: CallTrial) -> tuple[list[np.ndarray], Values]:
        """The outputs, and the gradients by name."""
        arrays = {name: self._array(name, value, trial) for name, value in self.case.values.items()}
        trained = [name for name in self.case.learnable if name not in trial.frozen]
        request = "add" if trial.gradient == "added" else "write"
        grads = {name: arrays[name] * 0 + 1 for name in trained}
        if trial.form == "bound":
            states = {name: arrays.pop(name) for name in self.case.states}
            executor = self.case.symbol.bind(
                mx.current_context(), arrays, grads or None, request if grads else "null", states
            )
            outputs = executor.forward(is_train=True)
            if grads:
                executor.backward(list(self._like(self._above, outputs)))
        else:
            mx.autograd.mark_variables([arrays[name] for name in trained], list(grads.values()), request)
            with mx.autograd.record():
                outputs = self._call(arrays, trial.form)
                heads, above = outputs, list(self._like(self._above, outputs))
                if trial.gradient == "second":
                    curved = [(mx.np if self._is_numpy else mx.nd).sin(output) for output in outputs]
                    heads = mx.autograd.grad(curved, [arrays[name] for name in trained], above, create_graph=True)
                    above = list(self._like(self._along.values(), heads))
            if grads:
                mx.autograd.backward(heads, above)
        results = [output.asnumpy() for output in outputs], {name: grad.asnumpy() for name, grad in grads.items()}
        mx.nd.waitall()
        return results

    def _array(self, name: str, value: np.ndarray, trial: CallTrial) -> NDArray:
        if self._is_numpy:
            return mx.np.array(value, dtype=trial.dtype if value.dtype == float else value.dtype)
        return mx.nd.array(
            value,
            dtype="float32"
            if trial.dtype == "float16" and name not in self.case.inputs and self.case.states
            else trial.dtype,
        )

    def _like(self, values: Iterator[np.ndarray], arrays: list[NDArray]) -> Iterator[NDArray]:
        for value, array in zip(values, arrays, strict=True):
            yield (mx.np if self._is_numpy else mx.nd).array(np.resize(value, array.shape), dtype=array.dtype)

    def _call(self, arrays: Mapping[str, NDArray], form: str) -> list[NDArray]:
        if form == "imperative":
            return (
                self.case.call(mx.np, arrays) if self._is_numpy else call_in_turn(Graph.parse(self.case.symbol), arrays)
            )
        compiled = mx.nd.CachedOp(self.case.symbol, [("static_alloc", True)])
        result = compiled(*(arrays[name] for name in self.case.symbol.list_inputs()))
        return result if isinstance(result, list) else [result]
