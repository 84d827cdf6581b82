"""Checks for the usual ways in which training goes wrong.

A check is a function from the records of the last few sampled steps, oldest first, to findings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from mxtrain.monitor.nonfinite import describe
from mxtrain.monitor.records import Finding, Record

Check = Callable[[Sequence[Record]], Iterable[Finding]]
WINDOW = 3  # Sampled steps that a check sees
NON_FINITE = "NaN or infinity"


def _histories(records: Sequence[Record], kind: str, steps: int = 1) -> list[list[Record]]:
    """The records of each finite tensor of a kind that was seen in at least so many steps, the last one included."""
    by_name: dict[str, list[Record]] = {}
    for record in records:
        if record.kind == kind:
            by_name.setdefault(record.name, []).append(record)
    return [
        history
        for history in by_name.values()
        if history[-1].step == records[-1].step
        and len({record.step for record in history}) >= steps
        and all(record.stats.finite and record.stats.size for record in history)
    ]


def _is_matrix(record: Record) -> bool:
    """Biases and scales start at 0 or 1, and some rightly get no gradient, so the checks leave them alone."""
    return len(record.shape) > 1 or record.name.endswith(("parameters", "parameters_backward", "parameters_update"))


def _weight_gradients(records: Sequence[Record]) -> list[list[Record]]:
    return [h for h in _histories(records, "gradient") if h[-1].of == "weight" and _is_matrix(h[-1])]


def non_finite(records: Sequence[Record]) -> Iterator[Finding]:
    """The first tensor with a NaN, in the first step that has one."""
    first = next((record for record in records if record.stats.nan), None)
    if first and first.step == records[-1].step:
        remedy = "Run with check_finite=True to stop at the operator that causes it."
        yield Finding(NON_FINITE, first.layer, f"{first.name} holds {describe(first.stats)}.", remedy)


def dead_relus(records: Sequence[Record]) -> Iterator[Finding]:
    for history in _histories(records, "activation"):
        last = history[-1]
        if last.stats.dead is None:
            continue
        dead = min(record.stats.dead or 0 for record in history)
        if dead >= (0.75 if last.shape[0] >= 16 else 0.99):  # In a few rows, healthy units are zero by chance.
            evidence = f"{last.stats.dead:.0%} of its units are zero for the whole batch."
            remedy = "Lower the learning rate, check the bias and the initializer, or use a leaky ReLU."
            yield Finding("Dead ReLUs", last.layer, evidence, remedy)


def saturation(records: Sequence[Record]) -> Iterator[Finding]:
    for history in _histories(records, "activation"):
        last = history[-1]
        if all((record.stats.saturated or 0) >= 0.9 for record in history):
            evidence = f"{last.stats.saturated:.0%} of the outputs lie where {last.op} is flat."
            remedy = "Normalise the inputs, start from smaller weights (Xavier), or add BatchNorm before it."
            yield Finding("Saturated units", last.layer, evidence, remedy)


def _nonzero_rms(record: Record) -> float:
    """Rows of an embedding that the batch did not use don't count."""
    return record.stats.rms / math.sqrt(1 - record.stats.zeros) if record.stats.zeros < 1 else 0.0


def vanishing_gradients(records: Sequence[Record]) -> Iterator[Finding]:
    histories = _weight_gradients(records)
    largest = max((_nonzero_rms(history[-1]) for history in histories), default=0.0)
    for history in histories:
        size = max(map(_nonzero_rms, history))
        if 0 < size < max(1e-9, 1e-4 * min(largest, 1.0)):
            evidence = f"{history[-1].name} has an RMS of {size:.1e}, where the largest layer has {largest:.1e}."
            remedy = "Use ReLUs, Xavier or MSRA initialisation, BatchNorm or skip connections."
            yield Finding("Vanishing gradients", history[-1].layer, evidence, remedy)


def exploding_gradients(records: Sequence[Record]) -> Iterator[Finding]:
    for *_, last in _weight_gradients(records):
        if last.stats.rms > 1e3:
            remedy = "Lower the learning rate, clip gradients (clip_global_norm), or scale the data and weights down."
            yield Finding("Exploding gradients", last.layer, f"{last.name} has an RMS of {last.stats.rms:.1e}.", remedy)


def unchanging_weights(records: Sequence[Record]) -> Iterator[Finding]:
    """Weights that have a gradient array, so are not frozen, and still stay as they are."""
    weights = {history[0].name: history for history in _histories(records, "weight", WINDOW)}
    for history in _histories(records, "update", WINDOW):
        name = history[-1].name.removesuffix("_update")
        # An update made after `toc` is not in the update records, but shows in the weight's.
        moved = len({(record.stats.mean, record.stats.rms) for record in weights.get(name, ())}) > 1
        if _is_matrix(history[-1]) and not moved and all(record.value == 0 for record in history):
            remedy = "Check the learning rate and lr_mult, that the optimizer has it, and that a gradient reaches it."
            evidence = f"{name} stayed the same in {WINDOW} sampled steps."
            yield Finding("Weights never change", history[-1].layer, evidence, remedy)


def update_sizes(records: Sequence[Record]) -> Iterator[Finding]:
    for history in _histories(records, "update"):
        last, sizes = history[-1], [record.value for record in history]
        lasting = len({record.step for record in history}) >= WINDOW
        evidence = f"One step changes {last.name.removesuffix('_update')} by {last.value:.2g} times its size."
        if _is_matrix(last) and (last.value > 2 or (lasting and min(sizes) > 0.3)):
            yield Finding("Updates too large", last.layer, evidence, "Lower the learning rate, or warm it up.")
        if _is_matrix(last) and lasting and 0 < max(sizes) < 1e-6:
            remedy = "Raise the learning rate, unless a schedule has lowered it on purpose."
            yield Finding("Updates too small", last.layer, evidence, remedy)


CHECKS: tuple[Check, ...] = (
    non_finite,
    dead_relus,
    saturation,
    vanishing_gradients,
    exploding_gradients,
    unchanging_weights,
    update_sizes,
)
