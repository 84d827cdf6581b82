"""Checks for the usual ways in which training goes wrong, and the search for a step's first NaN or infinity.

A check is a function from the records of the last few sampled steps, oldest first, to findings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from mxtrain.errors import NonFiniteError
from mxtrain.graph.anatomy import Origin
from mxtrain.monitor.records import Finding, Record, Stats

Check = Callable[[Sequence[Record]], Iterable[Finding]]
WINDOW = 3  # Sampled steps that a check sees
NON_FINITE = "NaN or infinity"
Trace = Sequence[tuple[Origin, Stats]]
_ADVICE = {
    ("log", "log2", "log10", "log1p"): "A logarithm needs positive input: add a small epsilon, or use log_softmax.",
    ("sqrt", "rsqrt", "norm", "power"): "Roots need positive input, and have an infinite slope at 0: add an epsilon.",
    ("div", "rdiv", "reciprocal"): "A divisor is zero: add a small epsilon to it.",
    ("exp", "expm1"): "The exponential overflowed: clip its input, or subtract the maximum first.",
}


def _histories(records: Sequence[Record], kind: str, steps: int = 1) -> list[list[Record]]:
    """The records of each finite tensor of a kind that was seen in at least so many steps, the last one included.

    There are none once a NaN has appeared. What follows from that, such as ReLUs that give 0, is no further cause.
    """
    if any(record.stats.nan for record in records):
        return []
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


def _is_normalised(records: Sequence[Record]) -> bool:
    """Whether the net has normalisation layers. They give a small weight a large gradient, and undo its growth.

    So a healthy run of such a net may begin with large gradients and updates, which then shrink.
    """
    return any(record.kind == "state" or record.name.endswith("gamma") for record in records)


def non_finite(records: Sequence[Record]) -> Iterator[Finding]:
    """The first tensor with a NaN, in the first step that has one."""
    first = next((record for record in records if record.stats.nan), None)
    if first and first.step == records[-1].step:
        evidence = f"{first.name} holds {describe(first.stats)}."
        remedy = "Run with check_finite=True to stop at the operator that causes it."
        updates = [r for r in records if r.kind == "update" and r.step < first.step and _is_matrix(r) and r.value > 2]
        if largest := max(updates, key=lambda record: record.value, default=None):
            name = largest.name.removesuffix("_update")
            evidence += f" Step {largest.step} changed {name} by {largest.value:.2g} times its size."
            remedy = "Lower the learning rate, or warm it up."
        yield Finding(NON_FINITE, first.layer, evidence, remedy)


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
    normalised = _is_normalised(records)
    for history in _weight_gradients(records):
        last, sizes = history[-1], [record.stats.rms for record in history]
        growing = len(sizes) >= WINDOW and sizes == sorted(sizes) and sizes[-1] > 10 * sizes[0]
        if sizes[-1] > (1e6 if normalised and not growing else 1e3):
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
    most_once, most_each_time = (1e3, 1.0) if _is_normalised(records) else (2.0, 0.3)
    for history in _histories(records, "update"):
        last, sizes = history[-1], [record.value for record in history]
        lasting = len({record.step for record in history}) >= WINDOW
        evidence = f"One step changes {last.name.removesuffix('_update')} by {last.value:.2g} times its size."
        if _is_matrix(last) and (last.value > most_once or (lasting and min(sizes) > most_each_time)):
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


def describe(stats: Stats) -> str:
    bad = " and ".join(f"{count} {word}" for count, word in ((stats.nan, "NaN"), (stats.inf, "infinite")) if count)
    if stats.nan + stats.inf == stats.size:
        return f"{bad} of {stats.size} values"
    return (f"{bad} of {stats.size} values, the others " if bad else "") + f"from {stats.min:.4g} to {stats.max:.4g}"


def _masks(trace: Trace) -> set[str]:
    """Tensors whose infinities only reach a softmax that comes out finite, as attention masks do."""
    harmless: set[str] = set()
    harmful: set[str] = set()
    for origin, stats in reversed(trace):
        if origin.kind in ("input", "activation"):
            softmax = stats.finite and "softmax" in origin.op.lower()
            masked = stats.inf and not stats.nan and origin.name in harmless - harmful
            (harmless if softmax or masked else harmful).update(origin.inputs)
    return harmless - harmful


def _advice(origin: Origin, inputs: list[Stats]) -> str:
    if origin.kind == "input":
        return "It came in that way: check the data and its preprocessing."
    if origin.kind in ("weight", "state"):
        return "An update or a loaded file made it so: lower the learning rate, or check the file."
    operators = origin.op.split(" (")[0].replace("_", " ").split()
    for names, advice in _ADVICE.items():
        if set(names) & set(operators) and "softmax" not in operators:
            return advice
    if any(max(-stats.min, stats.max) > 1e4 for stats in inputs):
        return "Its inputs are very large: lower the learning rate, clip gradients, or normalise the data."
    return "Check that its inputs lie where it is defined."


def locate(trace: Trace, step: int) -> NonFiniteError | None:
    """The error for the first bad tensor in `trace`, which is in the order of computation."""
    bad = [index for index, (_, stats) in enumerate(trace) if not stats.finite]
    masks = _masks(trace) if bad else set()
    index = next((index for index in bad if trace[index][0].name not in masks), None)
    if index is None:
        return None
    origin, stats = trace[index]
    earlier = {other.name: numbers for other, numbers in trace[:index]}
    inputs = {name: earlier[name] for name in origin.inputs if name in earlier}
    lines = [
        f"The {origin.kind} {origin.name} is the first tensor that is not finite at step {step}: {describe(stats)}."
    ]
    if origin.op:
        source = f"operator {origin.op} ({origin.layer})" if origin.kind == "activation" else origin.op
        lines.append(f"It comes from the {source}" + (", whose inputs were:" if inputs else "."))
    lines += [f"  {name}: {describe(numbers)}" for name, numbers in inputs.items()]
    return NonFiniteError("\n".join([*lines, _advice(origin, list(inputs.values()))]), origin.name)
