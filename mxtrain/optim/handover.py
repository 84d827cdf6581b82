"""Reading the optimizer's state out of a Module, a Trainer or an `mx.optimizer.Updater`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.errors import InputError, listed
from mxtrain.keys import translate
from mxtrain.optim.operands import Tree, leaves, write
from mxtrain.optim.optimizers import SGD, Adam, Optimizer, RMSProp
from mxtrain.optim.steppers import Slots
from mxtrain.optim.stock import RUNNING
from mxtrain.runtime import updating

_MASTER_LAST = (mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.LARS)


class Handover(NamedTuple):
    """The counts include the stock optimizer's `begin_num_update`."""

    slots: dict[str, dict[str, list[NDArray]]]  # By parameter and slot, in the optimizer's order
    counts: dict[str, int]
    updates: int
    scalars: dict[str, float]

    def write_into(self, slots: Mapping[str, Slots]) -> None:
        for name, given in self.slots.items():
            for slot, arrays in given.items():
                targets = list(leaves(slots[name].get(slot)).values())
                shapes = [[array.shape for array in side] for side in (arrays, targets)]
                if slot == "state" and shapes[0] != shapes[1]:
                    raise InputError(
                        f"The state of {name} has the shapes {shapes[0]}, but this optimizer needs {shapes[1]}. "
                        "Give it the settings of the other, such as its momentum."
                    )
                for target, array in zip(targets, arrays, strict=False):
                    write(target, array)


def read(
    source: object,
    target: Optimizer | mx.optimizer.Optimizer,
    weights: Mapping[str, NDArray],
    order: Sequence[str],
    block: mx.gluon.Block | None,
) -> Handover:
    """The state under the names of `weights`. `order` names the indices where the source can't."""
    updater, names = updating.updater_of(source)
    optimizer = updater.optimizer
    if not isinstance(optimizer, _counterpart(target)):
        raise InputError(
            f"The state is that of mx.optimizer.{type(optimizer).__name__}, which {type(target).__name__} can't go on "
            f"from. It needs one of {_counterpart(target).__name__}."
        )
    if not updater.states:
        raise InputError("The optimizer has no state yet. Load one with load_optimizer_states() or load_states().")
    known = translate(list(dict.fromkeys(names.values())), weights, block)
    names = {key: known[name] for key, name in names.items()} or dict(enumerate(order))
    # A kvstore's keys are names. On several contexts without one, each parameter has an index for each context.
    keys = {key: known.get(key, key) if isinstance(key, str) else names.get(key) for key in updater.states}
    found = {name: key for key, name in reversed(keys.items()) if name is not None}
    if unknown := [name for name in found if name not in weights] or ([] if found else list(keys)):
        raise InputError(f"The state is for parameters that this net lacks: {listed(unknown)}.")

    counts = updating.counts_of(optimizer)
    slots = {name: _slots(optimizer, updater.states[key], weights[name]) for name, key in found.items()}
    if isinstance(optimizer, mx.optimizer.LBSGD):
        factor = optimizer.rescale_grad / (target.rescale_grad or 1)  # Its sums are of gradients not yet rescaled.
        for name, key in found.items():
            sums = leaves(optimizer.cumgrads.get(key, {}).get("cum_grad"))
            slots[name]["sum"] = [total * factor for total in sums.values()]
    return Handover(
        slots,
        {name: counts.get(key, optimizer.begin_num_update) for name, key in found.items()},
        optimizer.num_update,
        {key: float(value) for key, value in vars(optimizer).items() if key in RUNNING and value is not None},
    )


def _counterpart(target: Optimizer | mx.optimizer.Optimizer) -> type:
    """The class of stock optimizer whose state means the same as the target's."""
    if isinstance(target, SGD):
        return mx.optimizer.NAG if target.nesterov else mx.optimizer.SGD
    if isinstance(target, Adam):
        return mx.optimizer.Adam
    return mx.optimizer.RMSProp if isinstance(target, RMSProp) else type(target)


def _slots(optimizer: mx.optimizer.Optimizer, state: Tree, weight: NDArray) -> dict[str, list[NDArray]]:
    arrays = list(leaves(state).values())
    if not (optimizer.multi_precision and weight.dtype == np.float16):
        return {"state": arrays}
    if isinstance(optimizer, _MASTER_LAST):
        return {"state": arrays[:-1], "master": arrays[-1:]}
    return {"state": arrays[1:], "master": arrays[:1]}
