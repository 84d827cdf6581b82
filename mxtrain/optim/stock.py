"""MXNet's own optimizers, called as Module or Trainer calls them."""

from __future__ import annotations

import contextlib
import copy
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.errors import InputError
from mxtrain.graph import traits
from mxtrain.optim.operands import Form, Operand, chunks, grouped
from mxtrain.optim.optimizers import SGD, Adam, Optimizer
from mxtrain.optim.schedules import Schedule, as_schedule
from mxtrain.optim.steppers import Slots, Update
from mxtrain.runtime import eager, updating
from mxtrain.runtime.modes import Seed
from mxtrain.runtime.updating import Key

RUNNING = ("m_schedule", "cur_lr", "last_lr")  # The state that Nadam and LARS keep in themselves
_PLAIN_SGD = (mx.optimizer.SGD, mx.optimizer.ccSGD)


class _LentParameter(NamedTuple):
    """What an optimizer reads from the Parameters in Trainer's `param_dict`."""

    name: str
    lr_mult: float
    wd_mult: float


class _LentScheduler(NamedTuple):
    """The Updater's rates, counted as an `mx.lr_scheduler` counts."""

    rate: Schedule
    first_update: int

    def __call__(self, count: int) -> float:
        return self.rate(count - self.first_update - 1)


class StockStepper:
    """An `mx.optimizer.Optimizer`. The Updater lends it the rate and the counts, so that they can be saved and set."""

    def __init__(self, optimizer: mx.optimizer.Optimizer) -> None:
        self.optimizer = optimizer
        self.kind = f"mx.{type(optimizer).__name__}"
        self.first_update: int = optimizer.begin_num_update
        self.scalars: dict[str, float] = {}
        self._scheduler: object = None
        self._schedule: Schedule | None = None
        self._read_scheduler()
        self._default_rescales = updating.default_rescales(type(optimizer))
        self._indices: dict[str, int] = {}
        self._as_trainer = False
        # The `update_multi_precision` of these classes would pass over a subclass's `update`.
        self._overridden = any(
            isinstance(optimizer, kind)
            and type(optimizer).update is not kind.update
            and type(optimizer).update_multi_precision is kind.update_multi_precision
            for kind in (mx.optimizer.SGD, mx.optimizer.NAG, mx.optimizer.LARS, mx.optimizer.LAMB)
        )

    def follow(self, names: Sequence[str], symbol: mx.sym.Symbol | None) -> dict[str, float]:
        """Number the parameters as Module does for `symbol` or, without one, as Trainer does.

        Returns the decay multipliers that the optimizer's class sets in its own way under Module, as LARS does.
        """
        self._indices, self._as_trainer = {name: index for index, name in enumerate(names)}, symbol is None
        if symbol is None or type(self.optimizer).set_wd_mult is mx.optimizer.Optimizer.set_wd_mult:
            return {}
        probe = copy.copy(self.optimizer)
        probe.idx2name, probe.sym_info = dict(enumerate(names)), (symbol.attr_dict(), symbol.list_arguments())
        probe.set_wd_mult({})
        return {name: probe.wd_mult.get(name, 1.0) for name in names}

    @property
    def native(self) -> Optimizer | None:
        stock, kind = self.optimizer, type(self.optimizer)
        if not getattr(stock, "lazy_update", True):
            return None
        with contextlib.suppress(InputError):  # Settings such as a momentum of 1 have no counterpart.
            clip = stock.clip_gradient or None
            if kind in (*_PLAIN_SGD, mx.optimizer.NAG):
                nesterov = kind is mx.optimizer.NAG and stock.momentum > 0
                return SGD(momentum=stock.momentum, nesterov=nesterov, clip_gradient=clip)
            if kind is mx.optimizer.Adam:
                return Adam(beta1=stock.beta1, beta2=stock.beta2, epsilon=stock.epsilon, clip_gradient=clip)
        return None

    @property
    def wd(self) -> float:
        return self.optimizer.wd

    @property
    def rescale_grad(self) -> float | None:
        value = self.optimizer.rescale_grad
        if value != 1:
            return value
        if any(value is default for default in self._default_rescales):
            return None
        if type(value) is float and updating.was_unpickled(self.optimizer):
            raise InputError(
                "This optimizer comes from a pickle, which doesn't say whether its rescale_grad of 1.0 was given or "
                "is the default. Set optimizer.rescale_grad = None to follow the mean loss, or to the integer 1 to "
                "take MXNet's gradients as they are."
            )
        return value

    def _read_scheduler(self) -> None:
        scheduler = self.optimizer.lr_scheduler
        if scheduler is not self._scheduler and not isinstance(scheduler, _LentScheduler):
            self._scheduler, self._schedule = scheduler, None if scheduler is None else as_schedule(scheduler)

    def rate(self, done: int) -> float:
        self._read_scheduler()
        return self.optimizer.lr if self._schedule is None else self._schedule(self.first_update + done)

    def multipliers(self) -> tuple[dict[str, float], dict[str, float]]:
        """Those that were set in the optimizer, by name. As in MXNet, one for an index outranks one for a name."""
        optimizer = self.optimizer
        if not optimizer.lr_mult and not optimizer.wd_mult:
            return {}, {}
        names = optimizer.idx2name or dict(enumerate(self._indices))
        rates, decays = (
            factors | {names[key]: factor for key, factor in factors.items() if key in names}
            for factors in (optimizer.lr_mult, optimizer.wd_mult)
        )
        return rates, decays

    def _key(self, name: str) -> Key:
        return self._indices.get(name, name) if self._as_trainer else name

    def init(self, name: str, weight: NDArray) -> Slots:
        with self._lending(self._names([name])):
            slots = {"state": self.optimizer.create_state_multi_precision(self._key(name), weight)}
        if isinstance(self.optimizer, mx.optimizer.LBSGD) and self.optimizer.batch_scale > 1:
            slots["sum"] = mx.nd.zeros(weight.shape, weight.context, weight.dtype)
        return slots

    def groups(self, forms: Mapping[str, Form]) -> list[list[str]]:
        """The calls of mx.optimizer.Updater, in its order: the steps of Nadam and LARS depend on both."""
        size = self.optimizer.aggregate_num
        if type(self.optimizer) in _PLAIN_SGD and size > 0:
            return grouped(forms)
        names = sorted(forms, key=lambda name: self._indices.get(name, len(self._indices)))
        if size <= 0:
            return chunks(names, 1)
        alike: dict[object, list[str]] = {}
        for name in names:
            alike.setdefault((forms[name].dtype, forms[name].context), []).append(name)
        return [group for members in alike.values() for group in chunks(members, size)]

    def apply(
        self,
        update: Update,
        groups: Sequence[Sequence[str]],
        operands: Mapping[str, Operand],
        slots: Mapping[str, Slots],
    ) -> None:
        if not groups:
            return
        optimizer = self.optimizer
        keys = {name: self._key(name) for name in update.steps}
        lent = self._settings(update, keys)
        if isinstance(optimizer, mx.optimizer.LBSGD):
            lent["cumgrads"] = sums = self._sums(update, operands, slots)
        # MXNet raises num_update to the highest parameter count. After reset() those lag, so it is raised here.
        behind = update.steps[groups[0][0]].count <= update.done
        vars(optimizer)["num_update"] = self.first_update + update.done + behind
        with self._lending(lent | {key: vars(optimizer)[key] for key in RUNNING if key in vars(optimizer)}):
            vars(optimizer).update(self.scalars)
            before = dict(vars(optimizer))
            for group in groups:
                rows = [(keys[name], *operands[name][:2], slots[name]["state"]) for name in group]
                if self._overridden:
                    for row in rows:
                        optimizer.update(*row)
                elif optimizer.aggregate_num > 0:
                    optimizer.update_multi_precision(*map(list, zip(*rows, strict=True)))
                else:
                    optimizer.update_multi_precision(*rows[0])
            for key, value in vars(optimizer).items():
                if isinstance(value, numbers.Real) and value != before.get(key) and key not in (*lent, "num_update"):
                    self.scalars[key] = value if isinstance(value, int) else float(value)
        for name in update.steps:
            if isinstance(total := slots[name].get("sum"), NDArray):
                total[:] = sums[keys[name]]["cum_grad"]

    def _names(self, names: Sequence[str]) -> dict[str, object]:
        """Module tells an optimizer the names in `idx2name`, and Trainer in `param_dict`."""
        if self._as_trainer:
            return {"param_dict": {self._key(name): _LentParameter(name, 1.0, 1.0) for name in names}}
        return {"param_dict": {}, "idx2name": {name: name for name in names}}

    def _settings(self, update: Update, keys: Mapping[str, Key]) -> dict[str, object]:
        steps, first = update.steps, self.first_update
        settings = self._names([]) if self._as_trainer else self._names(list(keys))
        settings |= {
            "lr": update.rate(update.done),
            "lr_scheduler": None if self._schedule is None else _LentScheduler(update.rate, first),
            "rescale_grad": next(iter(steps.values())).rescale,
            "lr_mult": {key: update.lr_mult[name] for name, key in keys.items()},
            "wd_mult": {key: update.wd_mult[name] for name, key in keys.items()},
            **updating.counts_attribute({key: first + steps[name].count - 1 for name, key in keys.items()}),
        }
        if self._as_trainer:
            settings["param_dict"] = {
                key: _LentParameter(name, update.lr_mult[name], update.wd_mult[name]) for name, key in keys.items()
            }
        return settings

    def _sums(
        self, update: Update, operands: Mapping[str, Operand], slots: Mapping[str, Slots]
    ) -> dict[Key, dict[str, NDArray | int]]:
        """LBSGD's sums of gradients, which it keeps in itself, rebuilt from the state that we can save."""
        sums = {}
        for name, step in update.steps.items():
            summed = self.optimizer.init_updates + step.count - 1
            total = slots[name].get("sum", 0)
            if step.count == 2 and summed % self.optimizer.batch_scale:
                total = operands[name].grad  # It keeps its first gradient without a copy, and backward overwrites that.
            if step.count > 1:
                sums[self._key(name)] = {"cum_grad": total, "num_cums": summed}
        return sums

    @contextlib.contextmanager
    def _lending(self, attributes: Mapping[str, object]) -> Iterator[None]:
        own = vars(self.optimizer)
        kept = {key: own[key] for key in attributes}
        own.update(attributes)
        try:
            yield
        finally:
            own.update(kept)


@contextlib.contextmanager
def seeded_draws(seed: Seed) -> Iterator[None]:
    """Apply `seed` when a random operator is first called. Most optimizers call none, and seeding is slow."""
    with seed, eager.OperatorHooks(dict.fromkeys(traits.SAMPLER, lambda _: seed.apply())).installed():
        yield
