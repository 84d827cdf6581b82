"""The Python state that a block's code can read or change: its attributes, and its functions' closures and globals.

A trace is valid only as long as that state stays the same. A trial call, or a refused step, must put it back.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import io
import itertools
import logging
import operator
import random
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock

from mxtrain.runtime.places import MISSING, ArrayPlace, Fields, Generator, Items, Named, Namespace, Place

_FIXED = frozenset({"mxnet", "mxtrain", "numpy", "scipy", "pandas", "torch", "builtins"})  # No module of these changes.
_LIBRARIES = _FIXED | sys.stdlib_module_names - {"__main__"}
_ATOMS = (str, bytes, int, float, complex, type(None), range, slice, np.generic, np.dtype, types.CodeType)
_ATOMS += (mx.sym.Symbol, mx.Context, mx.gluon.Parameter, mx.nd.CachedOp, logging.Logger, io.IOBase)  # type: ignore[assignment]
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, property, staticmethod, classmethod, functools.partial)
_WRAPPED = ("__self__", "__func__", "__wrapped__", "fget", "func", "args", "keywords")
_BY_STRING = frozenset({"getattr", "hasattr", "setattr", "vars", "__dict__", "attrgetter"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_OF_A_CALL = frozenset({"forward", "hybrid_forward", "_children", "_reg_params", "_flags", "_callback"})
# What Gluon sets for itself. `hybridize()` shows in `_flags`.
_IGNORED = frozenset({"_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format", "_scope"})
_IGNORED |= {"_active", "_counter", "_init_counter", "skip_states"}
_SPECIAL = frozenset(
    f"__{name}__"
    for name in (
        *("call", "getattr", "getattribute", "get", "getitem", "setitem", "iter", "next", "len", "contains", "bool"),
        *("int", "float", "index", "enter", "exit", "eq", "lt", "le", "gt", "ge", "neg", "add", "radd", "sub", "rsub"),
        *("mul", "rmul", "truediv", "rtruediv", "pow", "rpow"),
    )
)  # The methods that code calls without naming them
MOST_ITEMS, MOST_BYTES = 50_000, 4 << 20  # Of one container and one NumPy array. Larger ones are not watched.
_MOST_OWN_ITEMS = 256  # A block's own state is saved before each pass, so longer containers are not looked into.


@functools.cache
def is_library(module: object) -> bool:
    """Whether a module belongs to MXNet or to the standard library, or is installed and has nothing to do with MXNet.

    All other code counts as the user's, that of GluonCV for one.
    """
    package = str(module).partition(".")[0]
    if package in _LIBRARIES:
        return True
    if "-packages" not in str(getattr(sys.modules.get(package), "__file__", "")):
        return False
    own = [loaded for name, loaded in list(sys.modules.items()) if name.partition(".")[0] == package]
    imported = [value for loaded in own for value in list(getattr(loaded, "__dict__", {}).values())]
    return not any(_home(value).startswith("mxnet") for value in imported)


def _home(value: object) -> str:
    if type(value) is types.ModuleType:
        return value.__name__
    return str(value.__module__) if issubclass(type(value), type) else ""


def is_stock(value: object) -> bool:
    """Whether an object's class comes from a library, as Gluon's own layers do."""
    return _is_stock_class(type(value))


def _is_stock_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # So is that of a class which `exec` has defined.
        return "__module__" not in vars(kind)
    return is_library(kind.__module__)


class _Names(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    modules: frozenset[str]


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    attributes, global_names, modules = set[str](), set[str](), set[str]()
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME")):
            global_names.add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            (modules if instruction.opname == "IMPORT_NAME" else attributes).add(instruction.argval)
    if _BY_STRING & global_names:
        attributes.update(constant for constant in code.co_consts if isinstance(constant, str))
    for inner in (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)):
        attributes |= inner.attributes
        global_names |= inner.globals
        modules |= inner.modules
    return _Names(frozenset(attributes), frozenset(global_names), frozenset(modules))


class _Walk:
    """Follows the attributes whose names occur in the code that it has met, until it meets no more."""

    def __init__(self, roots: Iterable[object], own: bool) -> None:
        self.own, self.places, self.unwatched = own, list[Place](), list[str]()
        self.names = set(_SPECIAL | _OF_A_CALL).union(() if own else _HOOKS)
        self._by_string = False  # The user's code may make up an attribute's name.
        self._read_only: list[Place] = []  # Their code is followed for the names in it.
        self._seen: dict[int, object] = {}
        self.globals: dict[int, set[str]] = {}
        self._pending = [(root, type(root).__name__) for root in roots]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for place in self.places + self._read_only:
                if isinstance(place, Named):
                    self._pending += [(value, key) for key, value in place.read().items() if self._is_new(value)]

    def _is_new(self, value: object) -> bool:
        return not isinstance(value, _ATOMS) and value is not MISSING and id(value) not in self._seen

    def _is_named(self, key: str) -> bool:
        return key in self.names and key not in _IGNORED

    def _may_be_read(self, key: str) -> bool:
        any_name = self._by_string and not str(key).startswith("__") and key not in _HOOKS
        return (any_name or key in self.names) and key not in _IGNORED

    def _visit(self, value: Any, name: str) -> None:
        if not self._is_new(value):
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray | mx.nd.NDArray):
            self._array(value, name)
        elif isinstance(value, _GENERATORS):
            self.places += [] if isinstance(value, random.SystemRandom) else [Generator(value, name)]
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, _WRAPPERS) or hasattr(type(value), "cache_info"):
            self._pending += [(getattr(value, key, None), name) for key in _WRAPPED]
        elif isinstance(value, types.ModuleType):
            if not self.own and value.__name__.partition(".")[0] not in _FIXED:
                self.places.append(Namespace(vars(value), value, self._is_named))
        elif isinstance(value, type):
            self._class(value)
        else:
            self._instance(value, name)

    def _class(self, kind: type) -> None:
        if kind in (Block, HybridBlock) or "__module__" not in vars(kind):  # A class that is written in C has none.
            return
        if not _is_stock_class(kind):
            self.places.append(Namespace(vars(kind), kind, self._may_be_read))
        else:  # mxtrain patches some of these for a while, so only Gluon's layers are watched.
            (self.places if issubclass(kind, Block) else self._read_only).append(
                Namespace(vars(kind), kind, self._is_named)
            )
        self._pending += [(base, base.__name__) for base in kind.__bases__]

    def _array(self, array: np.ndarray | mx.nd.NDArray, name: str) -> None:
        if isinstance(array, np.ndarray) and (array.nbytes > MOST_BYTES or array.dtype == object):
            self.unwatched.append(f"the array {name}")
        elif getattr(array, "stype", "default") == "default":
            self.places.append(ArrayPlace(array, name))

    def _function(self, function: types.FunctionType) -> None:
        names, library = _names_in(function.__code__), is_library(function.__globals__.get("__name__"))
        self.names |= names.attributes
        self._by_string |= not library and bool(_BY_STRING & (names.globals | names.attributes))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if not self.own and id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self.places.append(Fields(cell, {name: "cell_contents"}))
        if library or self.own:
            return
        self.places.append(Fields(function, {key: key for key in ("__code__", "__defaults__", "__kwdefaults__")}))
        self.places.append(Namespace(vars(function), function, self._is_named))
        if id(function.__globals__) not in self.globals:
            read = self.globals[id(function.__globals__)] = set()
            self.places.append(Namespace(function.__globals__, None, read.__contains__))
        self.globals[id(function.__globals__)] |= names.globals
        self._pending += [(sys.modules.get(name), name) for name in names.modules]
        self.unwatched += [f"{name}()" for name in sorted(names.globals & {"globals", "eval", "exec"})]

    def _instance(self, value: Any, name: str) -> None:
        kind = type(value)
        if self.own and isinstance(value, Block) and is_stock(value):
            return
        if isinstance(value, dict | list | set | collections.deque | bytearray | tuple | frozenset):
            if len(value) > MOST_ITEMS:
                self.unwatched.append(f"the {len(value):,} items of {name}")
                return
            if not isinstance(value, tuple | frozenset):
                self.places.append(Items(value, name))
            if not self.own or len(value) <= _MOST_OWN_ITEMS:
                self._pending += [(item, name) for item in (dict.values(value) if isinstance(value, dict) else value)]
        elif hasattr(kind, "__array__") or kind.__name__ in ("array", "ContextVar") or _is_opaque_iterator(value):
            self.unwatched.append(f"{name}, a {kind.__name__}")
            return
        if kind in (dict, list, tuple, set, collections.OrderedDict):
            return
        if isinstance(getattr(value, "__dict__", None), dict):
            plain = is_stock(value) and not kind.__name__.endswith("Namespace")
            self.places.append(Namespace(vars(value), value, self._is_named if plain else self._may_be_read))
        slots = [key for base in kind.__mro__ for key, field in vars(base).items() if _is_slot(key, field)]
        if slots:
            self.places.append(Fields(value, {key: key for key in slots}, self._may_be_read))
        self._pending.append((kind, name))


def _is_slot(key: str, field: object) -> bool:
    """`value` is where ctypes and multiprocessing keep a number."""
    return isinstance(field, types.MemberDescriptorType) or (
        key == "value" and isinstance(field, types.GetSetDescriptorType)
    )


def _is_opaque_iterator(value: object) -> bool:
    """Whether it is an iterator whose position is in no attribute, as with a generator."""
    return isinstance(value, Iterator) and not isinstance(type(value).__next__, types.FunctionType)


class Contents:
    """The values that some dicts have now."""

    def __init__(self, dicts: Iterable[dict[str, object]]) -> None:
        self._views = [own.values() for own in dicts]
        self._values = list(itertools.chain.from_iterable(self._views))

    def holds(self) -> bool:
        return list(itertools.chain.from_iterable(self._views)) == self._values


class Change(NamedTuple):
    place: Place
    name: str
    value: object  # The new one


class PythonState:
    """What can be reached from `roots` by the names that their code uses, and the values that it has now.

    With `own`, that is only the roots' attributes and what those hold: no closures, globals or hooks.
    """

    def __init__(self, roots: Iterable[object], own: bool = False) -> None:
        walk = _Walk(roots, own)
        self.names, self._places = walk.names, walk.places
        self.has_own_code = bool(walk.globals)  # Any function that is the user's
        self.unwatched = walk.unwatched  # What the code can read, but is too large or hidden to compare
        if not own:
            self._places += [Generator(np.random, "np.random"), Generator(random, "random")]
        self._saved = [place.read() for place in self._places]
        self._note()

    @property
    def blocks(self) -> list[Block]:
        return [place.owner for place in self._places if isinstance(place.owner, Block)]

    def _note(self) -> None:
        """Lay out the state so that `holds` runs no Python code for each place."""
        self._slots = [slot for place in self._places for slot in place.slots()]
        self._sized = [holder for place in self._places for holder in place.sized()]
        self._views = [view for place in self._places for view in place.views()]
        pairs = zip(self._places, self._saved, strict=True)
        self._arrays = [(p, saved) for p, saved in pairs if isinstance(p, ArrayPlace) and isinstance(saved, np.ndarray)]
        self._sizes, self._values = list(map(len, self._sized)), list(self._current_values())

    def _current_values(self) -> Iterator[object]:
        return itertools.chain([get(key, MISSING) for get, key in self._slots], *self._views)

    def holds(self) -> bool:
        """Whether all is as it was, apart from random generators and the values in NDArrays. This is quick."""
        if self._arrays and any(place.changes(saved) for place, saved in self._arrays):
            return False
        if list(map(len, self._sized)) == self._sizes and all(map(operator.is_, self._current_values(), self._values)):
            return True
        if self.changes(quick=True):
            return False
        self._note()  # Only an equal number, or an attribute that no code reads, has been set.
        return True

    def changes(self, quick: bool = False) -> list[Change]:
        """With `quick`, only those that `holds` looks for."""
        return [
            Change(place, *change)
            for place, saved in zip(self._places, self._saved, strict=True)
            if not (quick and (isinstance(place, Generator) or isinstance(place.owner, mx.nd.NDArray)))
            for change in place.changes(saved)
        ]

    def save_arrays(self) -> None:
        """Take the present values of the NDArrays for the saved ones."""
        for index, place in enumerate(self._places):
            if isinstance(place, ArrayPlace) and isinstance(place.owner, mx.nd.NDArray):
                self._saved[index] = place.read()

    def fork_iterators(self) -> list[tuple[Named, str, object]]:
        """An iterator can't be wound back. Put a copy in the place of each, and return another, with that place."""
        forks: list[tuple[Named, str, object]] = []
        for place in [place for place in self._places if self.unwatched and isinstance(place, Named)]:
            for key, value in place.read().items():
                if _is_opaque_iterator(value) and not isinstance(value, io.IOBase):
                    copy, unread = itertools.tee(value)
                    place.set(key, copy)
                    forks.append((place, key, unread))
        return forks

    def restore(self) -> None:
        self._write(self._saved)

    def _write(self, values: Sequence[object]) -> None:
        for place, saved in zip(self._places, values, strict=True):
            if place.changes(saved):
                place.write(saved)

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Put the saved values back for a `with` block, and the present ones after it."""
        present = [place.read() for place in self._places]
        generators = [isinstance(place, Generator) for place in self._places]
        self._write([new if keep else old for keep, new, old in zip(generators, present, self._saved, strict=True)])
        try:
            yield
        finally:
            self._write(present)


@contextlib.contextmanager
def python_state_kept(roots: Sequence[object]) -> Iterator[PythonState]:
    """Undo whatever a `with` block does to the state that `roots` can reach."""
    state = PythonState(roots)
    forks = state.fork_iterators()
    state = PythonState(roots) if forks else state
    try:
        yield state
    finally:
        state.restore()
        for place, key, unread in forks:
            place.set(key, unread)
