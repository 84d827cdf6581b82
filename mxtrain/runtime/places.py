"""The kinds of place in which Python keeps a state. Each can be read, compared with what was read, and written back."""

from __future__ import annotations

import abc
import functools
import random
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import mxnet as mx
import numpy as np

from mxtrain.runtime.modes import CLASSIC, classic

MISSING = object()
Changes = list[tuple[str, object]]  # The name and the new value of whatever differs
Slot = tuple[Callable[[str, object], object], str]  # A function like `dict.get`, and the key to call it with


def same(one: object, other: object) -> bool:
    """Whether they are one object, or equal numbers, strings or tuples of such."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, int | float | str | np.generic) and bool(one == other)


class Place(abc.ABC):
    """`slots`, `sized` and `views` show a change quickly: by the identity of a value, a length, or an item."""

    owner: Any

    @abc.abstractmethod
    def read(self) -> Any: ...

    @abc.abstractmethod
    def changes(self, saved: Any) -> Changes: ...

    @abc.abstractmethod
    def write(self, saved: Any) -> None: ...

    def slots(self) -> list[Slot]:
        return []

    def sized(self) -> list[Sized]:
        return []

    def views(self) -> list[Iterable[object]]:
        return []


class Named(Place):
    @abc.abstractmethod
    def set(self, key: str, value: object) -> None: ...

    def changes(self, saved: Mapping[str, object]) -> Changes:
        now = self.read()
        values = {key: now.get(key, MISSING) for key in [*saved, *now]}
        return [(key, value) for key, value in values.items() if not same(value, saved.get(key, MISSING))]

    def write(self, saved: Mapping[str, object]) -> None:
        for key, _ in self.changes(saved):
            self.set(key, saved.get(key, MISSING))


class Namespace(Named):
    """The `wanted` attributes of an object, a class or a module."""

    def __init__(self, values: Any, owner: object, wanted: Callable[[str], bool]) -> None:
        self._values, self.owner, self._wanted = values, owner, wanted

    def read(self) -> dict[str, object]:
        return {key: value for key, value in list(self._values.items()) if self._wanted(key) and not _is_tap(value)}

    def set(self, key: str, value: object) -> None:
        if isinstance(self.owner, type):
            delattr(self.owner, key) if value is MISSING else setattr(self.owner, key, value)
        elif value is MISSING:
            del self._values[key]
        else:
            self._values[key] = value

    def slots(self) -> list[Slot]:
        return [(self._values.get, key) for key in self.read()]

    def sized(self) -> list[Sized]:
        return [self._values]


def _is_tap(value: object) -> bool:
    """A Monitor stands in for a block's `forward` while it samples."""
    return type(value).__module__ == "mxtrain.runtime.taps"


class Fields(Named):
    """Attributes that are in no dict, such as `__slots__` and a closure's cell. `fields` maps names to attributes."""

    def __init__(self, owner: object, fields: Mapping[str, str], wanted: Callable[[str], bool] = bool) -> None:
        self.owner, self._fields, self._wanted = owner, fields, wanted

    def _get(self, field: str, default: object) -> object:
        try:
            return getattr(self.owner, field, default)
        except ValueError:  # A cell whose variable has no value yet
            return default

    def read(self) -> dict[str, object]:
        return {name: self._get(field, MISSING) for name, field in self._fields.items() if self._wanted(name)}

    def set(self, key: str, value: object) -> None:
        field = self._fields[key]
        delattr(self.owner, field) if value is MISSING else setattr(self.owner, field, value)

    def slots(self) -> list[Slot]:
        return [(self._get, field) for name, field in self._fields.items() if self._wanted(name)]


class Items(Place):
    """The contents of a dict, a list, a set or a deque."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self._name = owner, name

    def read(self) -> list[object]:
        return list(self.owner.items() if isinstance(self.owner, dict) else self.owner)

    def changes(self, saved: list[object]) -> Changes:
        now = self.read()
        if len(now) < len(saved):
            return [(self._name, MISSING)]
        new = [item for item, old in zip(now, saved, strict=False) if not same(item, old)] + now[len(saved) :]
        return [(self._name, item[1] if isinstance(self.owner, dict) else item) for item in new]  # type: ignore[index]

    def write(self, saved: list[Any]) -> None:
        self.owner.clear()
        if isinstance(self.owner, dict):
            for key, value in saved:
                self.owner[key] = value
        else:
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(saved)

    def sized(self) -> list[Sized]:
        return [self.owner]

    def views(self) -> list[Iterable[object]]:
        if not self.owner:  # Its length tells of any change.
            return []
        return [self.owner.keys(), self.owner.values()] if isinstance(self.owner, dict) else [self.owner]


class ArrayPlace(Place):
    """The values in a NumPy array or an NDArray. Those of an NDArray are copied on its device."""

    def __init__(self, owner: np.ndarray | mx.nd.NDArray, name: str) -> None:
        self.owner, self._name = owner, name

    def read(self) -> np.ndarray | mx.nd.NDArray:
        if isinstance(self.owner, np.ndarray):
            return self.owner.copy()
        with mx.autograd.pause(), CLASSIC.entered():
            return classic(self.owner).copy()

    def changes(self, saved: np.ndarray | mx.nd.NDArray) -> Changes:
        if isinstance(saved, np.ndarray):
            equal = self.owner.tobytes() == saved.tobytes()
        else:
            equal = classic(self.owner).asnumpy().tobytes() == saved.asnumpy().tobytes()
        return [] if equal else [(self._name, self.owner)]

    def write(self, saved: np.ndarray | mx.nd.NDArray) -> None:
        if isinstance(saved, np.ndarray):
            self.owner[...] = saved
        else:
            with mx.autograd.pause(), CLASSIC.entered():
                saved.copyto(classic(self.owner).detach())


class Generator(Place):
    """The state of a random generator of Python's or NumPy's."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self._name = owner, name
        if owner is random or isinstance(owner, random.Random):
            self._get, self._set = owner.getstate, owner.setstate
        elif isinstance(owner, np.random.Generator):
            self._get = functools.partial(getattr, owner.bit_generator, "state")
            self._set = functools.partial(setattr, owner.bit_generator, "state")
        else:
            self._get, self._set = functools.partial(owner.get_state, legacy=False), owner.set_state

    def read(self) -> object:
        return self._get()

    def changes(self, saved: object) -> Changes:
        return [] if _comparable(self._get()) == _comparable(saved) else [(self._name, self.owner)]

    def write(self, saved: Any) -> None:
        self._set(saved)


def _comparable(state: object) -> object:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state
