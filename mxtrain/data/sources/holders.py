"""Finding the objects in which a user's source keeps its position: itself, its iterators and its random generators."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np

from mxtrain.attributes import GENERATORS, attributes_of, is_reference
from mxtrain.runtime.iterators import not_position

SHORT = 64  # A container of more items is data, unless it starts with an iterator.
_DEEPEST = 8


def position_of(holder: object) -> dict[str, Any]:
    """The attributes of a holder that may decide which rows come next."""
    skipped = not_position(holder)
    return {name: value for name, value in (attributes_of(holder) or {}).items() if name not in skipped}


def is_holder(value: object) -> bool:
    """Whether an object has state of its own, as opposed to being data, like an array or a batch."""
    if isinstance(value, GENERATORS):
        return True
    if isinstance(value, mx.nd.NDArray | mx.io.DataBatch | np.ndarray) or is_reference(value):
        return False
    return attributes_of(value) is not None and type(value).__module__.partition(".")[0] not in ("pandas", "pathlib")


def is_holder_item(value: object) -> bool:
    """Whether an item of a container is a holder. Another object in a list is one of the rows."""
    return is_holder(value) and (isinstance(value, GENERATORS) or callable(value) or hasattr(value, "__iter__"))


def _is_source(value: object) -> bool:
    return isinstance(value, (mx.io.DataIter, mx.gluon.data.DataLoader, *GENERATORS))


def _globals_of(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """The iterators and generators that some code reads from its module."""
    if not str(namespace.get("__name__")).startswith(("mxnet.", "mxtrain.")):
        yield from ((f"<{name}>", namespace[name]) for name in code.co_names if _is_source(namespace.get(name)))
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from _globals_of(constant, namespace)


def _used_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    yield from _globals_of(function.__code__, function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            if _is_source(cell.cell_contents):
                yield f"<{name}>", cell.cell_contents


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """What a value refers to, each with its step in a path."""
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for number, (key, item) in enumerate(items):
            if is_holder_item(item) or (
                len(value) <= SHORT and isinstance(item, list | tuple | dict | types.FunctionType)
            ):
                yield f"[{key if isinstance(key, str | int) else number}]", item
            elif len(value) > SHORT:
                return
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value)
    elif isinstance(value, types.MethodType):
        yield "", value.__self__
    elif isinstance(value, functools.partial):
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif is_holder(value) and not isinstance(value, (mx.io.MXDataIter, *GENERATORS)):
        yield from ((f".{name}", item) for name, item in position_of(value).items())
        for kind in type(value).__mro__:
            for method in vars(kind).values():
                if isinstance(method, types.FunctionType):
                    yield from _used_by(method)


def holders(source: object) -> dict[str, Any]:
    """Each holder that a source can reach, by its shortest path. Another process finds the same paths."""
    found: dict[str, object] = {}
    seen = {id(source)}
    waiting: deque[tuple[str, object, int]] = deque([("", source, 0)])
    if isinstance(source, types.GeneratorType) and source.gi_frame is not None:
        variables = inspect.getgeneratorlocals(source).items()
        starts = [(f"<{name}>", item) for name, item in variables if _is_source(item)]
        starts += _globals_of(source.gi_code, source.gi_frame.f_globals)
        waiting.extend((path, item, 1) for path, item in dict(starts).items())
    while waiting:
        path, value, depth = waiting.popleft()
        if is_holder(value):
            found[path] = value
        if isinstance(value, mx.io.PrefetchingIter):
            for ready in value.data_ready:  # Its threads are then idle, and leave their iterators alone.
                ready.wait()
        for step, part in _parts(value) if depth < _DEEPEST else ():
            if id(part) not in seen:
                seen.add(id(part))
                waiting.append((path + step, part, depth + 1))
    return found
