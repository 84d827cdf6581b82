"""The order of the rows in arrays and lists, told by their content, so that another process can put them in it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from mxtrain.attributes import attributes_of, digest_of, is_reference
from mxtrain.data.sources.holders import SHORT, is_holder_item
from mxtrain.runtime.modes import like, plain

_ATOMS = (str, bytes, int, float, type(None), np.generic, os.PathLike, range)
_DEEPEST = 4


class Survey(NamedTuple):
    digest: int  # Of the content, in any order
    order: dict[str, Any]  # "ranks": each row's place among the sorted hashes. "inside": the orders within the items.
    sizes: frozenset[int]  # The numbers of rows of the arrays and lists
    unknown: tuple[int, ...] = ()  # The ids of the objects whose content can't be read


def _hash(*parts: Any) -> int:
    hasher = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8], "little")


def _hash_of(value: object) -> int:
    return _hash(repr(value).encode())


def _is_array(value: object) -> bool:
    """A memory map is a file, which may be far too large to read for this."""
    return isinstance(value, np.ndarray | mx.nd.NDArray) and not isinstance(value, np.memmap) and value.ndim > 0


def _array_hashes(array: np.ndarray | mx.nd.NDArray, unknown: list[int]) -> np.ndarray:
    if isinstance(array, mx.nd.sparse.CSRNDArray):
        values, columns, starts = array.data.asnumpy(), array.indices.asnumpy(), array.indptr.asnumpy()
        return _as_hashes(_hash(values[a:b], columns[a:b]) for a, b in zip(starts, starts[1:]))
    values = array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.ascontiguousarray(array)
    if values.dtype.hasobject:
        return _item_hashes(values, unknown)
    rows = values.reshape(len(values), values[:1].size).view(np.uint8)
    if rows.shape[1] > 8:
        return _as_hashes(map(_hash, rows))
    return np.pad(rows, ((0, 0), (0, 8 - rows.shape[1]))).view(np.uint64).ravel()  # Short rows are their own hashes.


def _as_hashes(hashes: Iterable[int]) -> np.ndarray:
    return np.fromiter(hashes, np.uint64)


def _item_hashes(items: Any, unknown: list[int]) -> np.ndarray:
    """Objects that can't be read don't matter if the rest tells the items apart."""
    unread: list[int] = []
    hashes = _as_hashes(_hash_of(_content(item, unread)) for item in items)
    if unread and len(np.unique(hashes)) < len(hashes):
        unknown += unread
    return hashes


def _content(item: Any, unknown: list[int], depth: int = 0) -> object:
    """An item as something whose `repr` is the same in every process."""
    if isinstance(item, _ATOMS):
        return item
    if isinstance(item, mx.nd.NDArray):
        return _hash(item.asnumpy().tobytes())
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return _hash(item.tobytes())
    if is_reference(item):
        return type(item).__name__
    if depth < _DEEPEST:
        if isinstance(item, set | frozenset):
            return sorted(repr(_content(part, unknown, depth + 1)) for part in item)
        if isinstance(item, list | tuple | np.ndarray):
            return [_content(part, unknown, depth + 1) for part in item]
        if (named := item if isinstance(item, dict) else attributes_of(item)) is not None:
            return [_content(part, unknown, depth + 1) for pair in named.items() for part in pair]
    unknown.append(id(item))
    return type(item).__name__


def _ranks(hashes: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(hashes), np.int32 if len(hashes) < 2**31 else np.int64)
    ranks[np.argsort(hashes, kind="stable")] = np.arange(len(hashes))
    return ranks


def _is_short(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and len(value) <= SHORT


def survey(value: Any, depth: int = 0) -> Survey:
    """Only arrays and lists have an order. In a short container, each item's own order counts too."""
    unknown: list[int] = []
    if _is_short(value) and depth < _DEEPEST:
        parts = [survey(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        hashes = _as_hashes(part.digest for part in parts)
        order: dict[str, Any] = {"inside": [part.order for part in parts]} if any(part.order for part in parts) else {}
        sizes = frozenset().union(*(part.sizes for part in parts))
        unknown += [number for part in parts for number in part.unknown]
        if not isinstance(value, list) or len(value) < 2:
            keys = _content(list(value), unknown) if isinstance(value, dict) else None
            return Survey(_hash(hashes, repr(keys).encode()), order, sizes, tuple(unknown))
    elif _is_array(value) or isinstance(value, list):
        hashes = _item_hashes(value, unknown) if isinstance(value, list) else _array_hashes(value, unknown)
        order, sizes = {}, frozenset()
    elif depth and is_holder_item(value):  # Its attributes are looked at by themselves.
        return Survey(_hash_of(type(value).__name__), {}, frozenset(), (id(value),))
    elif isinstance(value, np.memmap) or hasattr(value, "shape") and not isinstance(value, np.generic | np.ndarray):
        return Survey(_hash_of(value.shape), {}, frozenset(value.shape[:1]), (id(value),))  # A frame or a tensor
    elif hasattr(value, "maxlen"):  # A deque
        return Survey(int(digest_of(value)[0][:16], 16), {}, frozenset())
    else:
        return Survey(_hash_of(_content(value, unknown)), {}, frozenset(), tuple(unknown))
    return Survey(_hash(np.sort(hashes)), order | {"ranks": _ranks(hashes)}, sizes | {len(hashes)}, tuple(unknown))


def same_order(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if one.keys() != other.keys() or not np.array_equal(one.get("ranks", ()), other.get("ranks", ())):
        return False
    inside = one.get("inside", ()), other.get("inside", ())
    return len(inside[0]) == len(inside[1]) and all(map(same_order, *inside))


def rearranged(value: Any, present: dict[str, Any], wanted: dict[str, Any]) -> Any:
    """A value whose order is `present` in the order `wanted`. An array is copied, since it may be the user's data."""
    if same_order(present, wanted):
        return value
    places = np.argsort(present["ranks"])[wanted["ranks"]] if "ranks" in wanted else np.arange(len(value))
    if isinstance(value, mx.nd.sparse.CSRNDArray):
        return mx.nd.sparse.array(value.asscipy()[places], value.context)
    if isinstance(value, mx.nd.NDArray):
        return like(value, mx.nd.array(plain(value).asnumpy()[places], value.context, value.dtype))
    if isinstance(value, np.ndarray):
        return value[places]
    old = list(value.values() if isinstance(value, dict) else value)
    items = [old[place] for place in places]
    if "inside" in wanted:
        orders = [present["inside"][place] for place in places]
        items = list(map(rearranged, items, orders, wanted["inside"]))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, dict):
        value.update(zip(list(value), items, strict=True))
    else:
        value[:] = items
    return value
