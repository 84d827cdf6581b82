"""What a Monitor hands back: records, their statistics, and findings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mxtrain.tables import aligned


@attrs.frozen
class Stats:
    """A tensor in numbers. `mean`, `std`, `min`, `max` and `rms` are those of its finite values."""

    size: int
    mean: float = math.nan
    std: float = math.nan
    min: float = math.nan
    max: float = math.nan
    rms: float = math.nan
    zeros: float = 0.0  # The share of values that are zero
    nan: int = 0
    inf: int = 0
    dead: float | None = None  # After a ReLU: the share of units that were zero for the whole batch
    saturated: float | None = None  # After a tanh or sigmoid: the share of values in the flat ends
    histogram: tuple[int, ...] | None = None  # Counts in equal bins from `min` to `max`

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)


@attrs.frozen(eq=False)
class Record:
    """One tensor at one step. It unpacks as `(step, name, value)`."""

    step: int
    name: str
    value: Any
    kind: str
    stats: Stats
    shape: tuple[int, ...]
    layer: str
    op: str = ""
    of: str = ""  # For a gradient: the kind of its tensor

    def __iter__(self) -> Iterator[Any]:
        return iter((self.step, self.name, self.value))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 3


@attrs.frozen
class Finding:
    """Something that looks wrong. A Monitor keeps one for each `problem` and `layer`, and logs each problem once."""

    problem: str
    layer: str
    evidence: str
    remedy: str
    step: int = 0

    def __str__(self) -> str:
        return f"{self.problem} in {self.layer} at step {self.step}: {self.evidence} {self.remedy}"


def _text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    if isinstance(value, np.ndarray):
        return " ".join(np.array2string(value, precision=4, threshold=6, edgeitems=2).split())
    return f"{value:.4g}"


def table(records: Sequence[Record]) -> str:
    """The records as aligned lines under a heading."""
    rows = [["step", "name", "kind", "value", "mean", "std", "min", "max", "zeros", "nan", "inf"]]
    for record in records:
        stats = record.stats
        numbers = map(_text, (record.value, stats.mean, stats.std, stats.min, stats.max))
        counts = f"{stats.zeros:.0%}", str(stats.nan), str(stats.inf)
        rows.append([str(record.step), record.name, record.kind, *numbers, *counts])
    return aligned(rows, "><<" + ">" * 8)
