"""Passes over the parts of a split batch, whose gradients must add up to the whole batch's.

That takes knowing, for each term of the loss, whether it is a sum or a mean. A trial on a few rows shows it. Terms with
different divisors can't share a backward pass, since the whole batch's counts are not known until all parts are.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import to_numpy
from mxtrain.errors import InputError
from mxtrain.graph import reduction
from mxtrain.graph.reduction import GIVEN, Reduction, Term
from mxtrain.model.model import Model
from mxtrain.model.protocol import Batch, Outputs, Runner, Split, Sums, Task
from mxtrain.params import assign
from mxtrain.runtime.devices import forget_errors
from mxtrain.runtime.modes import random_state, seeded, set_random_state
from mxtrain.runtime.reachable import PythonState
from mxtrain.session.accumulator import Divisor, Part, add_to
from mxtrain.session.choice import Placement

_UNTRIED = "the net can't be tried on other numbers of rows"
_ROUNDING = 1e-5  # Of a loss for each row that is close to 0


class _Verdict(NamedTuple):
    """On one term."""

    term: Term
    reduction: Reduction = "mean"
    problem: str = ""  # Why it is not known to be a sum or a mean
    verified: bool = True  # False until a nonzero loss has shown which it is


@attrs.define
class Splitter:
    """`stated` is the user's `reduction=`."""

    model: Model
    runner: Runner
    stated: Reduction | None
    placement: Placement
    _known: dict[Hashable, list[_Verdict]] = attrs.field(factory=dict)
    _state: PythonState | None = None  # What an untraced loss was verified with
    _last: tuple[list[_Verdict], dict[Divisor, list[int]], Split] | None = None  # What followed from these verdicts

    def train(self, batch: Batch, task: Task, summed: bool) -> tuple[Outputs, list[Part]]:
        """Leaves the batch's gradient in the runner, and returns it by divisor too.

        With `summed` the parts' gradients are just added, whatever the loss is, as by Module and Trainer.
        """
        verdicts = self._verdicts(batch, thorough=True)
        if batch.has_out_grads:
            verdicts = [*verdicts, _Verdict(GIVEN, self.stated or "mean")]
        if self._last is None or self._last[0] is not verdicts:
            if not summed:
                self._refuse_unknown(verdicts)
            self._last = verdicts, _by_divisor(verdicts, summed, task.scaling.rescaled), self._split(verdicts)
        _, groups, split = self._last
        task = self._with_split(task, split)
        if len(groups) > 1:
            outputs, gradients = self._run_by_divisor(batch, task, list(groups.values()))
        else:
            outputs, gradients = self.runner.run(batch, task), [None] * len(groups)
        if len(outputs.losses) != len(verdicts):
            self._known.clear()
            raise InputError("The loss must have as many terms for one batch as for another, or it can't be split.")
        for verdict, loss in zip(verdicts, outputs.losses, strict=True):
            if not (summed or verdict.verified or verdict.term.per_row or self.stated) and loss and math.isfinite(loss):
                raise _refusal(verdict.term, "it was 0 or not finite in the trial")
        sizes = [outputs.size(indices[0], verdicts[indices[0]].term) for indices in groups.values()]
        return outputs, [Part(*part) for part in zip(groups, sizes, gradients, strict=True)]

    def for_evaluation(self, batch: Batch, task: Task) -> Task:
        """The task with which several devices get the whole batch's loss. If none does, one device takes it all."""
        verdicts = self._verdicts(batch, thorough=False)
        if any(verdict.problem or not (verdict.verified or verdict.term.per_row) for verdict in verdicts):
            return attrs.evolve(task, split=None)
        return self._with_split(task, self._split(verdicts))

    def loss_totals(self, batch: Batch, outputs: Outputs, workers: int) -> tuple[float, float]:
        """What a batch adds to the total of the Loss metric, and to its count. A sum is averaged over batches."""
        loss, terms = outputs.loss, outputs.outline.terms
        if loss is None:
            return 0.0, 0
        if len(terms) == 1 and terms[0].per_row:
            weight = outputs.size(0, terms[0])
            return loss * weight, weight
        terms = [term for term in terms if term.known]
        sums = [False] * len(terms)
        if not all(term.per_row for term in terms):
            verdicts = self._verdicts(batch, thorough=False)
            if workers > 1:
                self._refuse_unknown(verdicts)
            terms = [verdict.term for verdict in verdicts if verdict.term.known]
            sums = [verdict.reduction == "sum" for verdict in verdicts if verdict.term.known]
            values = [value for value in outputs.losses if value is not None]
            loss += (workers - 1) * sum(value for value, is_sum in zip(values, sums, strict=False) if is_sum)
        counts = [count for count in outputs.counts if count is not None]
        weight = 1 if all(sums) else counts[0] if counts and all(term.count for term in terms) else outputs.rows
        return loss * weight, weight

    def _split(self, verdicts: Sequence[_Verdict]) -> Split:
        return Split(tuple(v.term for v in verdicts), tuple(v.reduction for v in verdicts), self.stated)

    def _with_split(self, task: Task, split: Split) -> Task:
        # Naming the terms tells the graph that it gets a part, whose count may be 0 where the whole batch's is not.
        if any(term.count and not term.count.least for term in split.terms):
            task = attrs.evolve(task, scaling=attrs.evolve(task.scaling, only=tuple(range(len(split.terms)))))
        return attrs.evolve(task, split=split) if len(self.placement.contexts) > 1 else task

    def _refuse_unknown(self, verdicts: Sequence[_Verdict]) -> None:
        for verdict in verdicts:
            if verdict.problem and not self.stated:
                raise _refusal(verdict.term, verdict.problem)
        others = [v for v in verdicts if v.verified and not v.problem and v.reduction != self.stated]
        if self.stated and others and len(others) == len(verdicts):
            raise InputError(
                f"reduction={self.stated!r} says what the loss is, but {others[0].term.name} is a "
                f"{others[0].reduction} over the batch. Leave the argument out; it doesn't change the loss."
            )

    def _run_by_divisor(
        self, batch: Batch, task: Task, groups: Sequence[Sequence[int]]
    ) -> tuple[Outputs, list[Sums | None]]:
        """One pass for each group of terms, all with the same random numbers. The last one's statistics stay."""
        generators = random_state()

        def rewind() -> None:
            self.runner.undo()
            set_random_state(generators)
            if task.seed:
                task.seed.rewind()

        if task.observers:  # They are to see the whole loss's gradients.
            self.runner.run(batch, attrs.evolve(task, split=None))
            rewind()
        gradients: list[Sums] = []
        fetched: dict[str | int, np.ndarray] = {}
        for indices in groups:
            if gradients:
                rewind()
            scaling = attrs.evolve(task.scaling, only=tuple(indices))
            outputs = self.runner.run(batch, attrs.evolve(task, scaling=scaling, observers=()))
            gradients.append({})
            self.runner.add_gradients(gradients[-1], outputs.trained, 1.0)
            for (kind, name), array in outputs.values.items():
                if kind == "gradient":
                    fetched[name] = to_numpy(array) + fetched.get(name, 0)
        total: Sums = {}
        for own in gradients:
            add_to(total, own, 1.0)
        outputs.trained = list(total)
        outputs.values |= {("gradient", name): array for name, array in fetched.items()}
        if total:
            self.runner.set_gradients(total, outputs.trained, 1.0, None)
        return outputs, list(gradients)

    def _verdicts(self, batch: Batch, thorough: bool) -> list[_Verdict]:
        """A `thorough` trial gives the parameters that are all zeros other values, since they hide much."""
        if not self.model.has_loss:
            return []
        if self._state and not self._state.holds():  # A weight in the loss may have brought another term to life.
            self._known.clear()
        key = batch.masked, batch.key
        if known := self._known.get((key, True)) or self._known.get((key, thorough)):
            return known
        with self._zeros_varied() if thorough else contextlib.nullcontext():
            verdicts = self._trial(batch)
        if self.stated:
            verdicts = [v._replace(reduction=self.stated) if _needs_stating(v) else v for v in verdicts]
        if all(verdict.verified for verdict in verdicts):
            self._known[key, thorough] = verdicts
            if not self.model.traced and not all(v.term.per_row for v in verdicts):
                self._state = PythonState(self.model.setup.functions)
        return verdicts

    def _trial(self, batch: Batch) -> list[_Verdict]:
        most = -(-batch.rows // len(self.placement.contexts))  # What one device is known to have room for
        try:
            verdicts = self._compared(batch.sample())
            if most > batch.sample()[0].rows and not all(verdict.verified for verdict in verdicts):
                verdicts = self._compared(batch.sample(most))
        except InputError:
            raise
        except Exception:  # A net may take only one batch size, and a block can say so in any way.
            forget_errors()
            terms = self._run_trial(batch.part(0, most).without_out_grads()).outline.terms
            problems = [(most > 1 and term.obstacle) or ("" if term.per_row else _UNTRIED) for term in terms]
            return [_Verdict(term, problem=problem) for term, problem in zip(terms, problems, strict=True)]
        return verdicts

    def _run_trial(self, batch: Batch) -> Outputs:
        generators = random_state()  # A CustomOp may draw from them.
        try:
            return self.runner.run(batch, Task("evaluate", trial=True))
        finally:
            set_random_state(generators)

    @property
    def _tolerance(self) -> float:
        """How far a loss may move through rounding alone, when its rows are computed in other batches."""
        if self.placement.precision == "bfloat16" or np.float16 in self.model.dtypes.values():
            return 3e-2
        return 2e-3 if self.placement.contexts[0].device_type == "gpu" else 1e-4  # A card may round to TF32.

    def _compared(self, batches: Sequence[Batch]) -> list[_Verdict]:
        """From a batch and its parts."""
        whole, *parts = results = [self._run_trial(batch) for batch in batches]
        verdicts = []
        for index, term in enumerate(whole.outline.terms):
            values = [_value(index, outputs) for outputs in results]
            if values[0] is None:
                verdicts.append(_Verdict(term, problem=term.obstacle))
                continue
            sizes = [part.size(index, term) for part in parts]
            fitting = reduction.decide(term, values[0], values[1:], sizes, self._tolerance)
            if not fitting and term.per_row:
                fitting = reduction.decide(term, values[0], values[1:], sizes, self._tolerance, _ROUNDING)[:1]
            if term.count and self.model.traced:  # The graph divides by it.
                fitting = [kind for kind in fitting if kind == "mean"]
            if fitting:
                verdicts.append(_Verdict(term, fitting[0], verified=len(fitting) == 1))
            else:
                found = f"{whole.rows} rows give {values[0]:.6g}, and their parts {values[1]:.6g} and {values[2]:.6g}"
                problem = f"it mixes a sum with other terms, or rows with each other ({found})"
                verdicts.append(_Verdict(term, problem=term.obstacle or problem))
        return verdicts

    @contextlib.contextmanager
    def _zeros_varied(self) -> Iterator[None]:
        params, random = self.runner.params, np.random.default_rng(0)
        dense = [name for name in self.runner.grads if params[name].stype == "default"]
        zeros = {name: params[name] for name in dense if not params[name].abs().max().asscalar()}
        scales = {name: 1 / math.sqrt(math.prod(array.shape[1:])) for name, array in zeros.items()}
        assign(zeros, {name: mx.nd.array(random.uniform(0, scales[name], a.shape)) for name, a in zeros.items()})
        try:
            yield
        finally:
            assign(zeros, {name: mx.nd.zeros(array.shape) for name, array in zeros.items()})


def _by_divisor(verdicts: Sequence[_Verdict], summed: bool, rescaled: bool) -> dict[Divisor, list[int]]:
    groups: dict[Divisor, list[int]] = {}
    for index, (term, kind, *_) in enumerate(verdicts):
        adds = summed or kind == "sum" or (rescaled and not term.normalised)
        groups.setdefault("sum" if adds else term.count or "mean", []).append(index)
    return groups


def _needs_stating(verdict: _Verdict) -> bool:
    return bool(verdict.problem) or not (verdict.verified or verdict.term.per_row)


def _value(index: int, outputs: Outputs) -> float | None:
    """A term's value. A CustomOp head has none, but the size of its gradient over the rows must behave as a mean."""
    head = outputs.outline.custom_heads.get(index)
    if head is None:
        return outputs.losses[index]
    values = [to_numpy(outputs.values["head input", f"{index}.{slot}"]) for slot in range(len(head.inputs))]
    inputs = [mx.nd.array(array, mx.cpu(), array.dtype) for array in values]
    inputs[0].attach_grad()
    with seeded(0), mx.autograd.record():
        result = mx.nd.Custom(*inputs, **{key: value for key, value in head.options.items() if key[:2] != "__"})
        mx.autograd.backward(result)
        return float(np.abs(inputs[0].grad.asnumpy()).sum()) / outputs.rows


def _refusal(term: Term, problem: str) -> InputError:
    return InputError(
        f"The loss {term.name!r} can't be put together from the parts of a batch, as accumulate, several contexts and "
        f"workers need. It is not known to be a sum or a mean over the rows: {problem}. Give each sum and each mean a "
        'head of its own, or return them as a list. Or pass reduction="mean" or "sum", to average or add the parts.'
    )
