"""The arrays that an optimizer keeps for each weight: its state and, for a float16 weight, a float32 master copy.

The optimizer updates the master, and the weight is its rounded value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mxtrain.errors import ShapeError
from mxtrain.optim.operands import Form, Operand, checked, grouped, map_tree, write
from mxtrain.optim.steppers import Slots, Stepper
from mxtrain.runtime import updating
from mxtrain.runtime.modes import plain


def _follow(master: NDArray, narrow: NDArray, wide: NDArray) -> None:
    """Where a weight differs from its rounded master, the user has set it, so the master takes its value."""
    mx.nd.where(master.astype("float16") == narrow, master, wide, out=master)


class DenseMasters:
    """The masters of a group of weights, in one buffer, so that the whole group is converted in a few kernels."""

    def __init__(self, names: Sequence[str], masters: Sequence[NDArray]) -> None:
        self._names = names
        self._shapes = [master.shape for master in masters]
        self._flat = mx.nd.concat(*[master.reshape((-1,)) for master in masters], dim=0)
        self._wide, self._narrow = mx.nd.zeros_like(self._flat), self._flat.astype("float16")
        self.masters, self._wides, self._narrows = map(self._views, (self._flat, self._wide, self._narrow))
        self._zeros = (0.0,) * len(names)

    def _views(self, flat: NDArray) -> list[NDArray]:
        ends = itertools.accumulate(map(math.prod, self._shapes))
        return [
            flat[end - math.prod(shape) : end].reshape(shape) for end, shape in zip(ends, self._shapes, strict=True)
        ]

    def _gather(self, arrays: Sequence[NDArray]) -> None:
        """Copy float16 arrays into both buffers. MXNet has no multi-tensor cast, but SGD from 0 at rate -1 is one."""
        self._wide[:] = 0
        rows = list(zip(self._narrows, arrays, self._wides, strict=True))
        updating.update_many("multi_mp_sgd_update", rows, lrs=(-1.0,) * len(rows), wds=self._zeros)

    def widen(self, operands: MutableMapping[str, Operand]) -> None:
        """Put the masters, and float32 gradients, in place of the group's operands."""
        self._gather([operands[name].weight for name in self._names])
        _follow(self._flat, self._narrow, self._wide)
        self._gather([operands[name].grad for name in self._names])
        for name, master, grad in zip(self._names, self.masters, self._wides, strict=True):
            operands[name] = Operand(master, grad, operands[name].form)

    def narrow(self, operands: MutableMapping[str, Operand]) -> None:
        """Round the masters into the weights, by a mixed-precision SGD step of no length."""
        weights = [operands[name].weight for name in self._names]
        rows = list(zip(weights, self._narrows, self.masters, strict=True))
        updating.update_many("multi_mp_sgd_update", rows, lrs=self._zeros, wds=self._zeros, clip_gradient=0)


class SparseMaster:
    """The dense master of one weight that is row_sparse, or has such a gradient."""

    def __init__(self, name: str, master: NDArray) -> None:
        self._name, self.masters = name, [master]

    def widen(self, operands: MutableMapping[str, Operand]) -> None:
        weight, grad, form = operands[self._name]
        dense = weight.tostype("default")
        _follow(self.masters[0], dense, dense.astype("float32"))
        operands[self._name] = Operand(self.masters[0], grad.astype("float32"), form)

    def narrow(self, operands: MutableMapping[str, Operand]) -> None:
        write(operands[self._name].weight, self.masters[0].astype("float16"))


class Layout(NamedTuple):
    """How a set of weights is split into calls."""

    forms: dict[str, Form]
    groups: list[list[str]]
    masters: list[DenseMasters | SparseMaster]


class SlotStore:
    """Makes each weight's slots when they are first needed, and keeps them on the weight's context."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self.version = 0  # Grows whenever the arrays are replaced with others
        self.replace({})

    def replace(self, slots: dict[str, Slots]) -> None:
        self.by_name = slots
        self.version += 1
        self._checked: dict[str, tuple[NDArray, NDArray, Operand]] = {}
        self.forget_layout()

    def forget_layout(self) -> None:
        self._layout = Layout({}, [], [])

    def move(self, context: mx.Context) -> None:
        self.replace({name: _moved(slots, context) for name, slots in self.by_name.items()})

    def fresh(self, name: str, weight: NDArray) -> Slots:
        """New slots for a weight. They are not stored."""
        weight = plain(weight)
        if weight.dtype != np.float16:
            return self._stepper.init(name, weight)
        master = weight.tostype("default").astype("float32")
        return {"master": master, **self._stepper.init(name, master)}

    def operand(self, name: str, weight: NDArray, grad: NDArray) -> Operand:
        """Check a weight and its gradient against each other and the slots, unless they are the last update's."""
        last_weight, last_grad, last = self._checked.get(name, (None, None, None))
        if last and weight is last_weight and grad is last_grad:
            return last
        operand = checked(name, weight, grad)
        form = operand.form
        if name in self.by_name:
            if last and (last.form.shape, last.form.dtype) != (form.shape, form.dtype):
                raise ShapeError(
                    f"{name} was {last.form.shape} {last.form.dtype} and is now {form.shape} {form.dtype}. "
                    "Call reset() first."
                )
            if not last or last.form.context != form.context:
                self.by_name[name] = _moved(self.by_name[name], form.context)
                self.forget_layout()
        self._checked[name] = weight, grad, operand
        if form.sparse_weight and weight is not last_weight and operand.weight.indices.size < form.shape[0]:
            write(operand.weight, operand.weight)  # So that it stores every row
        return operand

    def layout(self, operands: Mapping[str, Operand]) -> Layout:
        """Group the weights and make any slots that they lack, unless they are as in the last update."""
        forms = {name: operand.form for name, operand in operands.items()}
        if forms == self._layout.forms:
            return self._layout
        self.by_name |= {name: self.fresh(name, operands[name].weight) for name in forms if name not in self.by_name}
        masters: list[DenseMasters | SparseMaster] = []
        for names in grouped({name: form for name, form in forms.items() if form.dtype == np.float16}):
            arrays = [self.by_name[name]["master"] for name in names]
            masters.append(SparseMaster(names[0], arrays[0]) if forms[names[0]].sparse else DenseMasters(names, arrays))
            for name, master in zip(names, masters[-1].masters, strict=True):
                self.by_name[name]["master"] = master
        self._layout = Layout(forms, self._stepper.groups(forms), masters)
        return self._layout


def _moved(slots: Slots, context: mx.Context) -> Slots:
    return {key: map_tree(lambda _, array: array.as_in_context(context), tree) for key, tree in slots.items()}
