"""A Gluon block and its Trainer in a checkpoint. Parameters go by their place in the block, as in `save_parameters`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import attrs
import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.attributes import Changes, Codec
from mxtrain.errors import listed
from mxtrain.keys import prefixed, under
from mxtrain.optim.operands import Tree, leaves, write
from mxtrain.optim.stock import RUNNING
from mxtrain.optim.updater import OWN
from mxtrain.params import Arrays, LoadReport
from mxtrain.runtime import gluon
from mxtrain.runtime.modes import plain
from mxtrain.runtime.private import kept
from mxtrain.runtime.updating import BOOKKEEPING, counts_of
from mxtrain.storage.manifest import Saved
from mxtrain.storage.subjects.base import Contents, Frozen, Subject, another_model, another_optimizer

# What a run changes in MXNet's own optimizers and schedulers. Their other attributes are settings.
_CHANGING = {"lr", "num_update", "base_lr", "count", "cur_step_ind", "cumgrads", *RUNNING}


@attrs.define
class _Watch:
    """Kept on a Trainer, from the first call that sees it."""

    changes: dict[str, Changes] = attrs.field(factory=dict)  # Of the optimizer and its scheduler, by manifest key
    late: bool = False  # Whether it had made updates by then, so that its settings can't be told from its state

    def follow(self, optimizer: mx.optimizer.Optimizer) -> None:
        if not self.changes:
            self.late = optimizer.num_update > optimizer.begin_num_update
        for part, holder in {"scalars": optimizer, "schedule": optimizer.lr_scheduler}.items():
            if part not in self.changes or self.changes[part].holder is not holder:
                settings = {"rescale_grad", "lr_mult", "wd_mult", *BOOKKEEPING}
                if type(holder).__module__.startswith("mxnet."):
                    settings |= vars(holder).keys()
                self.changes[part] = Changes(holder, settings - _CHANGING)

    def dump(self, codec: Codec) -> dict[str, object]:
        also = object if self.late else numbers.Real
        return {part: changes.dump(codec, also) for part, changes in self.changes.items()}


class TrainerSubject(Subject):
    kind = "(block, trainer) pair"

    def __init__(self, block: mx.gluon.Block, trainer: mx.gluon.Trainer | None) -> None:
        self._block, self._trainer = block, trainer
        if trainer:
            kept(trainer, _Watch).follow(trainer.optimizer)

    @property
    def owner(self) -> object:
        return self._trainer or self._block

    @property
    def counts(self) -> dict[str, int]:
        return {"": self._trainer.optimizer.num_update if self._trainer else 0}

    def _parameters(self) -> dict[str, mx.gluon.Parameter]:
        """The block's, and those that only the Trainer has, such as a loss's."""
        found = dict(gluon.structural_parameters(self._block))
        others = [*self._block.collect_params().values(), *self._trained()]
        placed = set(found.values())
        unplaced = dict.fromkeys(parameter for parameter in others if parameter not in placed)
        return found | {f"unplaced.{number}": parameter for number, parameter in enumerate(unplaced)}

    def _trained(self) -> list[mx.gluon.Parameter]:
        return gluon.parameters_of(self._trainer) if self._trainer else []

    def _keys(self) -> dict[int, str]:
        """The key of each parameter that the optimizer has an index for."""
        keys = {parameter: key for key, parameter in reversed(self._parameters().items())}
        return {index: keys[parameter] for index, parameter in enumerate(self._trained())}

    def dump(self, frozen_at_start: Frozen) -> Contents:
        mx.nd.waitall()  # Reading a running statistic does not wait for the backward pass that writes it.
        params: Arrays = {}
        arrays: Arrays = {}
        for key, parameter in self._parameters().items():
            if values := [plain(value) for value in gluon.values_of(parameter)]:
                params[key] = values[0]
                arrays |= _differing(f"{key}/value", values)
                gradients = enumerate(_gathered_gradients(parameter))
                arrays |= {f"{key}/gradient@{number}": gradient for number, gradient in gradients}
        if self._trainer is None:
            return Contents(params, arrays, {"optimizer": None})

        optimizer, updaters, keys = self._trainer.optimizer, gluon.updaters_of(self._trainer), self._keys()
        for index in updaters[0].states:
            copies = [leaves(updater.states.get(index), f"{keys[index]}/state") for updater in updaters]
            for path, array in copies[0].items():
                arrays |= {path: array} | _differing(path, [copy.get(path, array) for copy in copies])
        codec = Codec()
        info = {
            "optimizer": type(optimizer).__name__,
            "states": [keys[index] for index in updaters[0].states],
            "counts": {keys[int(index)]: count for index, count in counts_of(optimizer).items()},
            "scheduler": type(optimizer.lr_scheduler).__name__,
            **kept(self._trainer, _Watch).dump(codec),
        }
        return Contents(params, arrays | prefixed(OWN, codec.ndarrays()), {"optimizer": info})

    def check(self, saved: Saved) -> None:
        parameters = self._parameters()
        shared = [key for key in parameters if key in saved.params]
        misfits = [key for key in shared if not fits(parameters[key], saved.params[key])]
        report = LoadReport(
            loaded=[key for key in shared if key not in misfits],
            missing=[key for key, own in parameters.items() if key not in saved.params and gluon.copies_of(own)],
            unused=[key for key in saved.params if key not in parameters],
            mismatched={key: (saved.params[key].shape, parameters[key].shape) for key in misfits},
        )
        if report.missing or report.unused or report.mismatched:
            raise another_model(saved, str(report))
        if self._trainer is None or not (info := saved.state["optimizer"]):
            return
        gluon.updaters_of(self._trainer)  # Refuses an optimizer on the servers.
        if info["optimizer"] != (kind := type(self._trainer.optimizer).__name__):
            raise another_optimizer(
                saved, f"The saved state is of the optimizer {info['optimizer']}, but this one is {kind}."
            )
        keys = self._keys()
        if untrained := [key for key in info["states"] if key not in keys.values()]:
            raise another_optimizer(saved, f"This Trainer lacks {listed(untrained)}, which the saved one trained.")
        fresh = {
            path: array.shape or (1,)
            for index, state in self._fresh_states(self._trainer, saved).items()
            for path, array in leaves(state, f"{keys[index]}/state").items()
        }
        given = {
            path: array.shape for path, array in saved.optimizer.items() if "@" not in path and not path.startswith(OWN)
        }
        if different := sorted({path for path, _ in fresh.items() ^ given.items()}):
            raise another_optimizer(
                saved, f"The saved state does not fit this optimizer's settings. They differ in: {listed(different)}."
            )

    def _fresh_states(self, trainer: mx.gluon.Trainer, saved: Saved) -> dict[int, Tree]:
        """Empty states on the CPU, of the optimizer's own making, for the parameters that had one."""
        states, parameters, stateful = {}, self._trained(), set(saved.state["optimizer"]["states"])
        for index, key in self._keys().items():
            if key in stateful:
                weight = plain(value_for(parameters[index], saved.params[key]))
                states[index] = trainer.optimizer.create_state_multi_precision(index, weight)
        return states

    def load(self, saved: Saved, frozen_at_start: Frozen) -> None:
        parameters = {key: own for key, own in self._parameters().items() if key in saved.params}
        for key, parameter in parameters.items():
            if not gluon.copies_of(parameter):
                gluon.initialize_with(parameter, value_for(parameter, saved.params[key]))
            for copy in gluon.copies_of(parameter):
                _write(copy, saved.params[key])
        if self._trainer and all(map(gluon.copies_of, self._trained())):
            gluon.restart_kvstore(self._trainer)
        for key, parameter in parameters.items():  # A new kvstore gives every context the first one's values.
            for number, copy in enumerate(gluon.copies_of(parameter)):
                if (value := saved.optimizer.get(f"{key}/value@{number}")) is not None:
                    _write(copy, value)
            for number, gradient in enumerate(_gathered_gradients(parameter)):
                _write(gradient, saved.optimizer.get(f"{key}/gradient@{number}", mx.nd.zeros(gradient.shape or (1,))))
        if self._trainer and saved.state["optimizer"]:
            self._load_optimizer(self._trainer, saved)

    def _load_optimizer(self, trainer: mx.gluon.Trainer, saved: Saved) -> None:
        info, optimizer, keys = saved.state["optimizer"], trainer.optimizer, self._keys()
        for number, updater in enumerate(gluon.updaters_of(trainer)):
            states = self._fresh_states(trainer, saved)
            for index, state in states.items():
                for path, array in leaves(state, f"{keys[index]}/state").items():
                    _write(array, saved.optimizer.get(f"{path}@{number}", saved.optimizer[path]))
            gluon.set_states(updater, states)
        counts = info["counts"]
        gluon.set_counts(trainer, {index: counts[key] for index, key in keys.items() if key in counts})
        own = {key: array.asnumpy() for key, array in under(OWN, saved.optimizer).items()}
        codec = Codec(own, context=next((copy.context for p in self._trained() for copy in gluon.copies_of(p)), None))
        codec.assign(optimizer, info["scalars"])
        if info["schedule"] and info["scheduler"] == type(optimizer.lr_scheduler).__name__:
            codec.assign(optimizer.lr_scheduler, info["schedule"])


def _differing(path: str, copies: Sequence[NDArray]) -> Arrays:
    """The other contexts' copies that differ from the first, as BatchNorm's running statistics do."""
    return {
        f"{path}@{number}": copy
        for number, copy in enumerate(copies[1:], 1)
        if not np.array_equal(copy.asnumpy(), copies[0].asnumpy())
    }


def _gathered_gradients(parameter: mx.gluon.Parameter) -> list[NDArray]:
    """With `grad_req="add"`, each context's sum so far."""
    return [plain(array) for array in parameter.list_grad()] if parameter.grad_req == "add" else []


def fits(parameter: mx.gluon.Parameter, array: NDArray) -> bool:
    """Before a deferred initialization, sizes of 0 or -1 are unknown. Files hold a scalar with shape (1,)."""
    if not parameter.shape:
        return parameter.shape is None or not gluon.copies_of(parameter) or array.size == 1
    sizes = zip(parameter.shape, array.shape, strict=False)
    return len(parameter.shape) == array.ndim and all(own <= 0 or own == size for own, size in sizes)


def value_for(parameter: mx.gluon.Parameter, array: NDArray) -> NDArray:
    """A saved array in the Parameter's own dtype and storage, and of the kind that the present mode uses."""
    value = array.astype(parameter.dtype or array.dtype, copy=False)
    if mx.util.is_np_array():
        return value.as_np_ndarray().reshape(()) if parameter.shape == () else value.as_np_ndarray()
    return value if gluon.storage_of(parameter) == "default" else value.tostype(gluon.storage_of(parameter))


def _write(target: NDArray, value: NDArray) -> None:
    target = plain(target)
    if value.shape != target.shape:
        value = value.as_np_ndarray().reshape(target.shape)
    write(target, value.astype(target.dtype, copy=False))
