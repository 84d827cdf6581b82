"""One interface for the Updater over mxtrain's optimizers and MXNet's own."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.optim.optimizers import Optimizer
from mxtrain.optim.schedules import as_schedule
from mxtrain.runtime import private

_FLUSH_EVERY, _NEGLIGIBLE = 64, 1e-25


class Turn(NamedTuple):
    """One parameter's part in an update."""

    name: str
    number: int  # Of this parameter's updates, from 1
    done: int  # The Updater's updates so far
    lr: float
    wd: float
    rescale: float


class OwnRule:
    """One of mxtrain's optimizers."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.rate = as_schedule(optimizer.lr)
        self.wd = float(getattr(optimizer, "wd", 0.0))
        self.rescale_grad = optimizer.rescale_grad
        self.clip_global_norm = optimizer.clip_global_norm
        self.lr_mult: dict[str, float] = {}
        self.wd_mult: dict[str, float] = {}
        self.scalars: dict[str, float] = {}
        self.first_update = 0
        self._clip = {"clip_gradient": optimizer.clip_gradient} if optimizer.clip_gradient else {}

    def init(self, name: str, weight: NDArray) -> Any:
        return self.optimizer.init(weight)

    def update(self, weight: NDArray, grad: NDArray, state: Any, turn: Turn) -> None:
        self.optimizer.update(
            weight, grad, state, turn.number, lr=turn.lr, wd=turn.wd, rescale_grad=turn.rescale, **self._clip
        )
        if turn.number % _FLUSH_EVERY == 0 and weight.dtype == np.float32:
            # With no gradient, as behind a dead ReLU, a running mean decays into denormal numbers and stays there,
            # and a CPU computes on those several times more slowly.
            for slot in state.keys() - {"variance"}:
                state[slot] *= state[slot].abs() > _NEGLIGIBLE


class StockRule:
    """An `mx.optimizer.Optimizer`. The Updater lends it the rate and the counts, so that they can be saved and set."""

    clip_global_norm = None

    def __init__(self, optimizer: mx.optimizer.Optimizer) -> None:
        self.optimizer = optimizer
        self.rate = as_schedule(optimizer.lr_scheduler or (lambda _: optimizer.lr))
        self.rescale_grad = None if optimizer.rescale_grad == 1 else optimizer.rescale_grad
        self.first_update = optimizer.begin_num_update
        self.scalars: dict[str, float] = {}  # Numbers that it changes in itself, such as Nadam's m_schedule

    @property
    def wd(self) -> float:
        return self.optimizer.wd

    @property
    def lr_mult(self) -> dict[str, float]:
        return self._by_name(self.optimizer.lr_mult)

    @property
    def wd_mult(self) -> dict[str, float]:
        return self._by_name(self.optimizer.wd_mult)

    def _by_name(self, factors: dict[Any, float]) -> dict[str, float]:
        return {self.optimizer.idx2name.get(key, key): factor for key, factor in factors.items()}

    def init(self, name: str, weight: NDArray) -> Any:
        return self.optimizer.create_state(name, weight)

    def update(self, weight: NDArray, grad: NDArray, state: Any, turn: Turn) -> None:
        own = vars(self.optimizer)
        lent: dict[str, Any] = {
            "lr": turn.lr,
            "wd": turn.wd,
            "rescale_grad": turn.rescale,
            "lr_scheduler": None,
            "lr_mult": {},
            "wd_mult": {},
            "param_dict": {},
        }
        kept = {key: own[key] for key in lent}
        own.update(lent, num_update=self.first_update + turn.done, **self.scalars)
        before = dict(own)
        try:
            with private.counting_from(self.optimizer, turn.name, self.first_update + turn.number - 1):
                self.optimizer.update(turn.name, weight, grad, state)
        finally:
            for key, value in own.items():
                if (
                    key != "num_update"
                    and key not in lent
                    and isinstance(value, numbers.Real)
                    and value != before.get(key)
                ):
                    self.scalars[key] = value if isinstance(value, int) else float(value)
            own.update(kept)
