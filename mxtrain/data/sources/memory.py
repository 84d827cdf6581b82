"""Saving and restoring the position of a source that is written in Python, from its attributes.

The order of every array and list is saved, since a constructor may have shuffled it. So are random generators. Of the
other attributes, those that reading has changed are saved. The rest are settings, and come from the user's code.
"""

from __future__ import annotations

import contextlib
import math
import random
from typing import Any, NamedTuple

from mxtrain.attributes import GENERATORS, Codec, UnsavableError, plain_copy
from mxtrain.data.sources.base import OtherDataError, State
from mxtrain.data.sources.holders import SHORT, holders, is_holder, position_of
from mxtrain.data.sources.orders import Survey, rearranged, same_order, survey
from mxtrain.data.sources.steady import Steady
from mxtrain.errors import listed

_LARGEST_KEPT = 1 << 25  # Array elements. To undo a trial pass, values up to this size are copied beforehand.
_PER_ITEM = 100  # Copying an item of a list costs about as much as copying so many elements.


class _Attribute(NamedTuple):
    holder: object
    name: str
    value: Any
    survey: Survey


def _elements(value: object) -> int:
    """The cost of copying a value, in array elements. A long list counts as copies of its first item."""
    if isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        return sum(map(_elements, items)) if len(items) <= SHORT else len(items) * _elements(items[0])
    return _PER_ITEM + math.prod(getattr(value, "shape", ()))


def _restore(attribute: _Attribute, value: object) -> None:
    """A list or a dict is changed itself, since others may hold it too."""
    own = attribute.value
    if isinstance(own, list) and isinstance(value, list):
        own[:] = value
    elif value is not own:
        codec = Codec()
        codec.assign(attribute.holder, {attribute.name: codec.encode(value)})


class PositionTracker:
    """Follows one source for one run. Changes count from the first call of `state` or `load_state`."""

    def __init__(self, source: object) -> None:
        self._source = source
        self._first: dict[str, tuple[int, tuple[int, ...]]] | None = None
        self.changing: set[str] = set()  # Paths of attributes

    def _scan(self) -> tuple[dict[str, Any], dict[str, _Attribute]]:
        """The holders that keep their state in C, and the attributes of the others."""
        closed, attributes = {}, {}
        for path, holder in holders(self._source).items():
            if isinstance(holder, (Steady, *GENERATORS)):
                closed[path] = holder
                continue
            for name, value in position_of(holder).items():
                if not is_holder(value):
                    attributes[f"{path}.{name}"] = _Attribute(holder, name, value, survey(value))
        marks = {path: (found.survey.digest, found.survey.unknown) for path, found in attributes.items()}
        self._first = marks if self._first is None else self._first
        self.changing |= {path for path, mark in marks.items() if mark != self._first.get(path)}
        return closed, attributes

    def state(self, *, undoable: bool = False) -> State:
        """With `undoable`, it also holds the attributes that have not changed yet, for `undo`."""
        closed, attributes = self._scan()
        state: dict[str, Any] = {"closed": {}, "values": {}, "rows": {}, "lost": [], "spare": {}}
        for path, holder in closed.items():
            if not isinstance(holder, random.SystemRandom):
                state["closed"][path] = holder.state() if isinstance(holder, Steady) else plain_copy(holder)
        for path, (_, _, value, found) in attributes.items():
            if path in self.changing:
                try:
                    state["values"][path] = plain_copy(value)
                except UnsavableError:
                    state["lost"] += sorted(found.sizes)
                continue
            if found.order:
                state["rows"][path] = {"digest": found.digest, "order": found.order}
            if undoable and _elements(value) <= _LARGEST_KEPT:
                with contextlib.suppress(UnsavableError):
                    state["spare"][path] = plain_copy(value)
        return state

    def undo(self, state: State) -> None:
        """Go back to an `undoable` state, as far as a checkpoint could."""
        attributes = self._scan()[1]
        values, lost = dict(state["values"]), list(state["lost"])
        for path in self.changing & attributes.keys() - values.keys():
            if path in state["spare"]:
                values[path] = state["spare"][path]
            elif path in (self._first or ()):
                lost += attributes[path].survey.sizes
            else:
                delattr(attributes[path].holder, attributes[path].name)
        rows = {path: saved for path, saved in state["rows"].items() if path not in self.changing}
        self.load_state({**state, "values": values, "rows": rows, "lost": lost})

    def load_state(self, state: State) -> None:
        """All or nothing: arrays that are shuffled together must stay together."""
        closed, attributes = self._scan()
        rows = {path: saved for path, saved in state["rows"].items() if path in attributes.keys() - self.changing}
        if other := [path for path, saved in rows.items() if saved["digest"] != attributes[path].survey.digest]:
            raise OtherDataError(f"it has other rows in {listed(path.lstrip('.') for path in other)}")
        moved = [path for path, saved in rows.items() if not same_order(saved["order"], attributes[path].survey.order)]
        sizes = {size for path in moved for size in attributes[path].survey.sizes}
        if torn := set(state["lost"]) & sizes.union(*(survey(value).sizes for value in state["values"].values())):
            raise OtherDataError(f"it changes {max(torn):,} rows in a way that can't be saved")

        done: dict[int, object] = {}  # Two attributes may hold one list.
        for path in moved:
            holder, name, value, found = attributes[path]
            if id(value) not in done:
                done[id(value)] = rearranged(value, found.order, rows[path]["order"])
            object.__setattr__(holder, name, done[id(value)])
        self._load_values(state, closed, attributes)

    def _load_values(self, state: State, closed: dict[str, Any], attributes: dict[str, _Attribute]) -> None:
        found = holders(self._source)
        generators = {path: saved for path, saved in state["closed"].items() if isinstance(saved, GENERATORS)}
        for path, value in (state["values"] | generators).items():
            owner, _, name = path.rpartition(".")
            if path in closed:
                codec = Codec()
                codec.decode(codec.encode(value), closed[path])
            elif owner in found and name.isidentifier():
                _restore(attributes.get(path, _Attribute(found[owner], name, None, survey(None))), plain_copy(value))
        self.changing |= state["values"].keys()
        for path, saved in state["closed"].items():
            if isinstance(closed.get(path), Steady):
                closed[path].load_state(saved)
