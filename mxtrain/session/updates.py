"""A Session's use of its Updater."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from mxtrain.graph.kinds import is_sampler
from mxtrain.model.protocol import Runner
from mxtrain.optim.updater import Updater
from mxtrain.params import Arrays
from mxtrain.runtime import eager, private
from mxtrain.runtime.modes import Seed


@functools.cache
def _samplers() -> list[str]:
    return [name for name in private.own_operator_names() if is_sampler(name)]


def apply(runner: Runner, updater: Updater, names: Sequence[str], seed: int) -> None:
    """Update. An optimizer that draws random numbers gets them from `seed`, and so the same on every worker."""
    if updater.native is not None:
        runner.update(updater, names)
        return
    numbers = Seed(seed, updater.updates)
    with numbers, eager.OperatorHooks(dict.fromkeys(_samplers(), lambda _: numbers.apply())).installed():
        runner.update(updater, names)


def keep_only(updater: Updater, kept: Arrays, known: Collection[str]) -> None:
    """Drop the optimizer's state of those `known` parameters that are not `kept`."""
    gone = tuple(f"{name}/" for name in known if name not in kept)
    arrays, info = updater.state()
    info["counts"] = {name: count for name, count in info["counts"].items() if name in kept}
    updater.load_state(kept, {key: array for key, array in arrays.items() if not key.startswith(gone)}, info)
