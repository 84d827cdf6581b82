"""The Updater: an optimizer's state, and its application to named weights."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.attributes import Changes, Codec
from mxtrain.errors import FormatError, InputError, check_number, listed, unknown_name, whole
from mxtrain.keys import prefixed, under
from mxtrain.optim import handover
from mxtrain.optim.operands import Operand, global_norm, leaves, write
from mxtrain.optim.optimizers import Optimizer
from mxtrain.optim.slots import SlotStore
from mxtrain.optim.steppers import OwnStepper, ParameterStep, Stepper, Update
from mxtrain.optim.stock import RUNNING, StockStepper, seeded_draws
from mxtrain.runtime import gpus
from mxtrain.runtime.contexts import computed_by_torch, resolve_context
from mxtrain.runtime.modes import Seed
from mxtrain.runtime.updating import BOOKKEEPING

_BULK = 32  # Operators that the engine runs as one job, with one hand-over to its thread and one wait for a GPU
OWN = "own:"  # Marks the arrays among the optimizer's own attributes.


class Updater:
    """Applies an optimizer, mxtrain's or MXNet's, to mappings of weights and gradients.

    `lr_mult` and `wd_mult` map names to factors on the rate and the decay. By default biases and betas don't decay.

    A stock optimizer's own multiplier (`set_lr_mult`) comes first, then these, then the Parameter's or the variable's.
    Its `rescale_grad` counts once passed or assigned, even as 1; give it before making a Session. A pickle doesn't say
    whether 1.0 was given, so that is refused until it is set to None or to the integer 1.

    MXNet's quirks are kept, since recipes rely on them. NAG's decay departs from its paper. Nadam's schedule advances
    for each parameter. LARS exempts biases, gammas and betas only for a Symbol, or with `param_idx2name`. LBSGD's
    "lars" takes the norm before rescaling, so give it `rescale_grad=1 / batch_size`. DCASGD fails with a momentum.

    With a sparse gradient, `nesterov=True` and RMSProp update every row, and a float16 weight costs a pass over all of
    it. Small parameters are updated together, which changes a step of Adam or AdamW by up to 5e-5 of its length.
    """

    def __init__(
        self,
        optimizer: Optimizer | mx.optimizer.Optimizer,
        *,
        lr_mult: Mapping[str, float] | None = None,
        wd_mult: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer | mx.optimizer.Optimizer):
            raise InputError(
                f"Expected an optimizer such as mxtrain.Adam(0.001) or mx.optimizer.Adam(); got {optimizer!r}."
            )
        self.optimizer = optimizer
        self.updates = 0
        self._lr_mult: ChainMap[str, float] = ChainMap({}, {})  # The user's, the net's
        self._wd_mult: ChainMap[str, float] = ChainMap({}, {}, {})  # The user's, the optimizer class's, the net's
        self.lr_mult, self.wd_mult = dict(lr_mult or {}), dict(wd_mult or {})
        self._stepper: Stepper = OwnStepper(optimizer) if isinstance(optimizer, Optimizer) else StockStepper(optimizer)
        self._order: list[str] = []
        self._net_is_rescaled: bool | None = None  # Whether rescale_grad was set when a Session built its loss
        self._block: mx.gluon.Block | None = None
        self._fixed_rate: float | None = None
        self._rate_factor = 1.0
        self._counts: dict[str, int] = {}
        self._store = SlotStore(self._stepper)
        self._changes: Changes | None = None

    @property
    def lr_mult(self) -> MutableMapping[str, float]:
        """Factors on the rate, by name. What is assigned or written here overrides the defaults."""
        return self._lr_mult

    @lr_mult.setter
    def lr_mult(self, factors: MutableMapping[str, float]) -> None:
        _override(self._lr_mult, factors)

    @property
    def wd_mult(self) -> MutableMapping[str, float]:
        """Factors on the decay, by name. What is assigned or written here overrides the defaults."""
        return self._wd_mult

    @wd_mult.setter
    def wd_mult(self, factors: MutableMapping[str, float]) -> None:
        _override(self._wd_mult, factors)

    def set_defaults(self, lr_mult: Mapping[str, float], wd_mult: Mapping[str, float]) -> None:
        """Replace the net's own multipliers, which apply to the names that the user has given none."""
        self._lr_mult.maps[-1], self._wd_mult.maps[-1] = dict(lr_mult), dict(wd_mult)

    def follow(self, net: mx.sym.Symbol | mx.gluon.Block, names: Collection[str]) -> None:
        """Show a stock optimizer the parameters `names` as Module would for a Symbol, or Trainer for a block."""
        symbol, self._block = (None, net) if isinstance(net, mx.gluon.Block) else (net, None)
        self._order = sorted(names) if symbol is None else [name for name in symbol.list_arguments() if name in names]
        if self._net_is_rescaled is None:
            self._net_is_rescaled = self.rescale_grad is not None
        if isinstance(self._stepper, StockStepper):
            self._wd_mult.maps[1] = self._stepper.follow(self._order, symbol)
        self._store.forget_layout()

    @property
    def rescale_grad(self) -> float | None:
        """The optimizer's `rescale_grad`, if one was given to it."""
        return self._stepper.rescale_grad

    @property
    def native(self) -> Optimizer | None:
        """The optimizer or, for stock SGD, NAG and Adam, one of mxtrain's with the same arithmetic. Otherwise None.

        Take the rate, the decay and the rescaling from `advance`, not from it.
        """
        return self._stepper.native

    @property
    def learning_rate(self) -> float:
        """The rate of the next update. Setting it replaces the schedule."""
        if self._net_is_rescaled is False and self.rescale_grad is not None:
            raise InputError(
                "The optimizer's rescale_grad was set after the Session was made, which follows the mean loss. "
                "Set it before, or leave it out. A gluon.Trainer that shares the optimizer sets it too."
            )
        return self._rate(self.updates)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        self._fixed_rate, self._rate_factor = float(rate), 1.0

    def scale_learning_rate(self, factor: float) -> None:
        """Multiply every later rate by `factor`, and keep the schedule."""
        check_number("factor", factor)
        self._rate_factor *= float(factor)

    def update(self, weights: Mapping[str, NDArray], grads: Mapping[str, NDArray | None], batch_size: int = 1) -> None:
        """Update, in place, each weight that has a gradient.

        MXNet's heads sum over the batch, so give `batch_size` to follow the mean loss. An explicit `rescale_grad` wins.
        """
        self._watch()
        operands = {}
        for name, grad in grads.items():
            if grad is None:
                continue
            if name not in weights:
                raise unknown_name("weight", name, weights)
            operands[name] = self._store.operand(name, weights[name], grad)
        if gpus.update_together and self._updated_on_card(operands, batch_size):
            return
        update = self._next(operands, self._rescale(batch_size) * self._clipping(operands, batch_size))
        layout = self._store.layout(operands)
        with mx.engine.bulk(_BULK):
            wide = dict(operands)
            for masters in layout.masters:
                masters.widen(wide)
            self._stepper.apply(update, layout.groups, wide, self._store.by_name)
            for masters in layout.masters:
                masters.narrow(operands)
        self._count(update)

    def _updated_on_card(self, operands: Mapping[str, Operand], batch_size: int) -> bool:
        contexts = {operand.form.context for operand in operands.values()}
        if len(contexts) != 1 or not computed_by_torch(contexts.pop()):
            return False
        weights = {name: operand.weight for name, operand in operands.items()}
        grads = {name: operand.grad for name, operand in operands.items()}
        return gpus.update_together(self, weights, grads, batch_size)

    def advance(self, names: Collection[str], batch_size: int = 1) -> list[ParameterStep]:
        """Count one update of `names`, and return each one's (name, count, lr, wd, rescale). No array changes.

        This is `update` without the arithmetic, for a caller that does it elsewhere: as `native` says, its
        `clip_gradient` and `clip_global_norm` included, and on the arrays of `slots`.
        """
        self._watch()
        update = self._next(names, self._rescale(batch_size))
        self._count(update)
        if isinstance(self._stepper, StockStepper):  # Its `learning_rate` follows this count.
            vars(self.optimizer)["num_update"] = self._stepper.first_update + self.updates
        return self._steps(update)

    def next_steps(self, names: Collection[str]) -> list[ParameterStep]:
        """What `advance` would return, without counting an update."""
        return self._steps(self._next(names, self._rescale(1)))

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds an update, so that an optimizer that draws random numbers, as SGLD does, gets them from `seed`."""
        return contextlib.nullcontext() if self.native is not None else seeded_draws(Seed(seed, self.updates))

    def _steps(self, update: Update) -> list[ParameterStep]:
        first = self._stepper.first_update
        return [step._replace(count=first + step.count) if first else step for step in update.steps.values()]

    def slots(self, name: str, weight: NDArray) -> dict[str, NDArray]:
        """A weight's live state, made at the first call, under the names that `native` gives it, and any "master".

        `state` saves these arrays. `reset`, `to`, `load_state` and `take_over` replace them with others.
        """
        if name not in self._store.by_name:
            self._store.by_name[name] = self._store.fresh(name, weight)
        slots, native = self._store.by_name[name], self.native
        state = slots["state"]
        if not isinstance(state, dict):
            keys = leaves(state) if native is None else native.init(mx.nd.zeros((1,)))
            state = dict(zip(keys, leaves(state).values(), strict=True))
        return state | {key: array for key, array in slots.items() if key == "master"}

    @property
    def slots_version(self) -> int:
        """Grows whenever the arrays of `slots` are replaced with others."""
        return self._store.version

    def reset(self) -> None:
        """Forget momenta and moments. The update count, and so the schedule, goes on."""
        self._store.replace({})
        self._counts = {}
        self._stepper.scalars = {key: value for key, value in self._stepper.scalars.items() if key not in RUNNING}

    def to(self, context: mx.Context | str) -> None:
        """Move the state to another context."""
        self._store.move(resolve_context(context))

    def state(self) -> tuple[dict[str, NDArray], dict[str, Any]]:
        """The state's arrays by name, and the rest as JSON-able values. Only sparse arrays are copies, made dense."""
        arrays = {
            key: array if array.stype == "default" else array.tostype("default")
            for name in self._counts
            for key, array in leaves(self._store.by_name.get(name), name).items()
        }
        codec = Codec()
        attributes = self._watch().dump(codec) if self.updates else {}
        arrays |= prefixed(OWN, codec.ndarrays())
        return arrays, {
            "optimizer": self._stepper.kind,
            "updates": self.updates,
            "counts": dict(self._counts),
            "fixed_rate": self._fixed_rate,
            "rate_factor": self._rate_factor,
            "scalars": dict(self._stepper.scalars),
            "attributes": attributes,
        }

    def load_state(
        self, weights: Mapping[str, NDArray], arrays: Mapping[str, NDArray], info: Mapping[str, Any]
    ) -> None:
        """Take over what `state()` returned, for `weights` on any context."""
        if info["optimizer"] != self._stepper.kind:
            raise FormatError(
                f"The saved state is of the optimizer {info['optimizer']}, but this one is {self._stepper.kind}."
            )
        self._watch()
        own = {key: array.asnumpy() for key, array in under(OWN, arrays).items()}
        arrays = {key: array for key, array in arrays.items() if not key.startswith(OWN)}
        slots = {name: self._store.fresh(name, weights[name]) for name in info["counts"] if name in weights}
        fresh = {key: array for name in slots for key, array in leaves(slots[name], name).items()}
        optional = {f"{name}/sum" for name in slots}  # Older checkpoints lack LBSGD's sums.
        different = (fresh.keys() - arrays.keys() - optional) | {
            key for key, array in arrays.items() if key not in fresh or fresh[key].shape != array.shape
        }
        if different:
            raise FormatError(
                f"The saved state does not fit this optimizer's settings. They differ in: {listed(sorted(different))}."
            )
        for key, array in arrays.items():
            write(fresh[key], array)
        self._store.replace(slots)
        context = next((weight.context for weight in weights.values()), None)
        Codec(own, context=context).assign(self.optimizer, info.get("attributes", {}))
        self._counts, self._stepper.scalars = dict(info["counts"]), dict(info["scalars"])
        self.updates, self._fixed_rate, self._rate_factor = info["updates"], info["fixed_rate"], info["rate_factor"]

    def keep_only(self, kept: Mapping[str, NDArray], known: Collection[str]) -> None:
        """Drop the state of those `known` weights that are not `kept`."""
        gone = tuple(f"{name}/" for name in known if name not in kept)
        arrays, info = self.state()
        info["counts"] = {name: count for name, count in info["counts"].items() if name in kept}
        self.load_state(kept, {key: array for key, array in arrays.items() if not key.startswith(gone)}, info)

    def take_over(self, source: object, weights: Mapping[str, NDArray], *, updates: int | None = None) -> None:
        """Copy the optimizer's state and update count from a Module, a Trainer or an `mx.optimizer.Updater`.

        Module's .states files hold no count, so give that as `updates`. The settings stay those of this optimizer.
        """
        found = handover.read(source, self.optimizer, weights, self._order or list(weights), self._block)
        counts, first = found.counts, self._stepper.first_update
        if updates is not None:
            counts = dict.fromkeys(counts, whole("updates", updates, 0))
        total = found.updates if updates is None else int(updates)
        if total < first:
            raise InputError(f"The state is that of update {total}, but this optimizer's begin_num_update is {first}.")
        slots = {name: self._store.fresh(name, weights[name]) for name in counts}
        found.write_into(slots)
        self._store.replace(slots)
        self._counts = {name: max(count - first, 0) for name, count in counts.items()}
        self.updates, self._stepper.scalars = total - first, found.scalars

    def _watch(self) -> Changes:
        """Follow the optimizer's attributes from its first use. What they are until then is the user's settings."""
        if self._changes is None:
            self._changes = Changes(self.optimizer, BOOKKEEPING)
        return self._changes

    def _rate(self, done: int) -> float:
        rate = self._stepper.rate(done) if self._fixed_rate is None else self._fixed_rate
        if type(rate) is not float or not 0 <= rate < math.inf:
            check_number(f"The learning rate after {done} updates", rate)
        return float(rate) * self._rate_factor

    def _rescale(self, batch_size: int) -> float:
        if batch_size != 1:
            check_number("batch_size", batch_size, positive=True)
        given = self.rescale_grad
        return float(1 / batch_size if given is None else given)

    def _clipping(self, operands: Mapping[str, Operand], batch_size: int) -> float:
        """The factor that brings the rescaled gradients down to `clip_global_norm`."""
        limit = self.optimizer.clip_global_norm if isinstance(self.optimizer, Optimizer) else None
        if limit is None:
            return 1.0
        groups = self._store.layout(operands).groups
        norm = self._rescale(batch_size) * global_norm([operands[name] for name in group] for group in groups)
        return limit / norm if norm > limit else 1.0

    def _next(self, names: Collection[str], rescale: float) -> Update:
        """The next update. This changes nothing."""
        rate, decay = self.learning_rate, self._stepper.wd
        own_rates, own_decays = self._stepper.multipliers()
        rates, decays = _flattened(self._lr_mult) | own_rates, _flattened(self._wd_mult) | own_decays
        steps = {}
        for name in names:
            lr = rate * rates.setdefault(name, 1.0)
            if name not in decays:
                decays[name] = 0.0 if name.endswith(("bias", "beta")) else 1.0
            steps[name] = ParameterStep(
                name, self._counts.get(name, 0) + 1, float(lr), float(decay * decays[name]), rescale
            )
        return Update(steps, self.updates, self._rate, rates, decays)

    def _count(self, update: Update) -> None:
        self._counts.update({name: step.count for name, step in update.steps.items()})
        self.updates += 1


def _override(multipliers: ChainMap[str, float], factors: MutableMapping[str, float]) -> None:
    _check_factors(factors)
    # `updater.lr_mult |= ...` assigns the chain itself, whose defaults must stay defaults.
    multipliers.maps[0] = factors.maps[0] if isinstance(factors, ChainMap) else factors


def _check_factors(factors: Mapping[str, float]) -> None:
    for name, factor in factors.items():
        if type(factor) is not float or not 0 <= factor < math.inf:
            check_number(f"The multiplier of {name}", factor)


def _flattened(multipliers: ChainMap[str, float]) -> dict[str, float]:
    """`dict(multipliers)`, which would take a microsecond for each name."""
    _check_factors(multipliers.maps[0])
    factors: dict[str, float] = {}
    for layer in reversed(multipliers.maps):
        factors.update(layer)
    return factors
