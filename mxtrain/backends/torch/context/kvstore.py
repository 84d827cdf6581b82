"""KVStores for arrays on cards.

Once a key of a local store is pushed from a card, its value and its updates stay on that card. A distributed store,
compressed gradients and sparse values go through the host, to MXNet's own store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
from mxnet.kvstore import KVStore
from mxnet.ndarray import NDArray

from mxtrain.backends.torch.arrays import find
from mxtrain.runtime import gpus, private
from mxtrain.runtime.gpus import wrap

Key = int | str


class _OnCards:
    """The part of a store that MXNet doesn't hold."""

    def __init__(self) -> None:
        self.values: dict[Key, NDArray] = {}
        self.sparse: set[Key] = set()


def _pairs(keys: Any, values: Any) -> Iterator[tuple[Key, list[NDArray]]]:
    if isinstance(keys, tuple | list):
        for key, value in zip(keys, values, strict=True):
            yield from _pairs(key, value)
    else:
        yield keys, [values] if isinstance(values, NDArray) else list(values)


def _grouped(keys: Any, values: Any) -> dict[Key, list[NDArray]]:
    groups: dict[Key, list[NDArray]] = {}
    for key, arrays in _pairs(keys, values):
        groups.setdefault(key, []).extend(arrays)
    return groups


def _concerns_cards(store: KVStore, keys: Any, *sides: Any) -> bool:
    held = private.kept(store, _OnCards).values
    pairs = [pair for side in sides if side is not None for pair in _pairs(keys, side)]
    return any(key in held or any(map(find, arrays)) for key, arrays in pairs)


def _on_host(array: NDArray) -> NDArray:
    """Each card gets a CPU context of its own, as MXNet's stores expect of the parts of a value."""
    own = find(array)
    return array if own is None else own.on_host().as_in_context(mx.cpu(own.card))


def _init(original: Callable[..., None], store: KVStore, key: Any, value: Any) -> None:
    if not _concerns_cards(store, key, value):
        return original(store, key, value)
    for name, arrays in _pairs(key, value):
        original(store, name, _on_host(arrays[0]))
        if arrays[0].stype != "default":
            private.kept(store, _OnCards).sparse.add(name)


def _push(original: Callable[..., None], store: KVStore, key: Any, value: Any, priority: int = 0) -> None:
    if not _concerns_cards(store, key, value):
        return original(store, key, value, priority)
    state = private.kept(store, _OnCards)
    is_local = "dist" not in store.type and store.handle.value not in gpus.compressing
    for name, arrays in _grouped(key, value).items():
        is_dense = name not in state.sparse and all(array.stype == "default" for array in arrays)
        if name not in state.values and not (is_local and is_dense and any(map(find, arrays))):
            original(store, name, [_on_host(array) for array in arrays], priority)
            continue
        with mx.autograd.pause():
            if name not in state.values:
                stored = mx.nd.empty(arrays[0].shape, next(filter(find, arrays)).context, arrays[0].dtype)
                store.pull(name, stored, ignore_sparse=False)
                state.values[name] = stored
            stored = state.values[name]
            parts = [array.as_nd_ndarray().as_in_context(stored.context) for array in arrays]
            if store._updater is None:
                mx.nd.add_n(*parts).copyto(stored)
            else:  # The updater gets a sum of its own, which it may change.
                store._updater(name, mx.nd.add_n(*parts), stored)


def _fetch(pull: Callable[[list[NDArray]], None], targets: list[NDArray]) -> None:
    with mx.autograd.pause():
        copies = [_on_host(target) for target in targets]
        pull(copies)
        for copy, target in zip(copies, targets, strict=True):
            if copy is not target:
                copy.copyto(target.as_nd_ndarray())


def _pull(
    original: Callable[..., None],
    store: KVStore,
    key: Any,
    out: Any = None,
    priority: int = 0,
    ignore_sparse: bool = True,
) -> None:
    if not _concerns_cards(store, key, out):
        return original(store, key, out, priority, ignore_sparse)
    held = private.kept(store, _OnCards).values
    with mx.autograd.pause():
        for name, targets in _pairs(key, out):
            if name not in held:
                _fetch(lambda copies: original(store, name, copies, priority, ignore_sparse), targets)  # noqa: B023
                continue
            for target in targets:
                if target.stype == "default" or not ignore_sparse:
                    held[name].copyto(target.as_nd_ndarray())


def _pull_rows(
    original: Callable[..., None], store: KVStore, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None
) -> None:
    rows = [row_ids] if isinstance(row_ids, NDArray) else row_ids
    if not _concerns_cards(store, key, out) and not any(find(ids) for _, arrays in _pairs(key, rows) for ids in arrays):
        return original(store, key, out, priority, row_ids)
    held = private.kept(store, _OnCards).values
    for (name, targets), (_, ids) in zip(_pairs(key, out), _pairs(key, rows), strict=True):
        wanted = [_on_host(each) for each in ids]
        if name not in held:
            _fetch(lambda copies: original(store, name, copies, priority, wanted), targets)  # noqa: B023
            continue
        for target, each in zip(targets, wanted * len(targets) if len(wanted) == 1 else wanted, strict=True):
            unique = mx.nd.array(sorted(set(each.asnumpy().ravel().tolist())), mx.cpu(), "int64")
            with mx.autograd.pause():
                mx.nd.sparse.retain(_on_host(held[name]).tostype("row_sparse"), unique).copyto(target)


def _push_and_pull(
    original: Callable[..., None], store: KVStore, key: Any, value: Any, out: Any = None, priority: int = 0
) -> None:
    if not _concerns_cards(store, key, value, out):
        return original(store, key, value, out, priority)
    store.push(key, value, priority)
    store.pull(key, value if out is None else out, priority)


def _broadcast(
    original: Callable[..., None], store: KVStore, key: Any, value: Any, out: Any, priority: int = 0
) -> None:
    if not _concerns_cards(store, key, value, out):
        return original(store, key, value, out, priority)
    store.init(key, value)
    store.pull(key, out, priority)


def install() -> None:
    wrap(KVStore, "init", _init)
    wrap(KVStore, "push", _push)
    wrap(KVStore, "pull", _pull)
    wrap(KVStore, "row_sparse_pull", _pull_rows)
    wrap(KVStore, "pushpull", _push_and_pull)
    wrap(KVStore, "broadcast", _broadcast)
