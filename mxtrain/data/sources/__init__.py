"""One epoch of batches from a Dataset, a DataIter, a DataLoader or any iterable, through an adapter for each kind."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import cast

import mxnet as mx

from mxtrain.arrays import is_array
from mxtrain.data.dataset import Dataset
from mxtrain.data.sources.base import Batches, Source
from mxtrain.data.sources.builtin import BuiltIn
from mxtrain.data.sources.other import UserSource
from mxtrain.data.sources.python import Indexed, Loader
from mxtrain.data.sources.steady import Steady
from mxtrain.data.sources.wrappers import Prefetching, Resized
from mxtrain.errors import InputError


def check_source(source: object) -> None:
    """Refuse what is plainly not a series of batches."""
    if isinstance(source, Dataset) and not source.batched:
        raise InputError("The Dataset holds single items. Call .batch(size) on it.")
    one_batch = is_array(source) or isinstance(source, Mapping | mx.io.DataBatch)
    if isinstance(source, tuple) and source:
        one_batch = all(map(is_array, source))
    iterable = isinstance(source, Iterable) or callable(getattr(source, "__getitem__", None))
    if one_batch or isinstance(source, str) or not iterable:
        raise InputError(
            f"Expected batches, but got a {type(source).__name__}. Pass a batched Dataset, a DataIter, a DataLoader "
            "or a list of batches; put a single batch into a list."
        )


def adapt(source: object) -> Source:
    """The adapter for a source. A subclass of an iterator may read in a way of its own, so it is left to do that."""
    as_shipped = type(source).__module__.startswith("mxnet.")
    if isinstance(source, mx.io.PrefetchingIter) and as_shipped:
        return Prefetching(source, [adapt(inner) for inner in source.iters])
    if isinstance(source, mx.io.ResizeIter) and as_shipped:
        return Resized(source, adapt(source.data_iter))
    if isinstance(source, mx.io.MXDataIter):
        return BuiltIn(source.wrapped if isinstance(source, Steady) else source)
    rolls_over = getattr(source, "last_batch_handle", None) == "roll_over"
    if isinstance(source, mx.io.NDArrayIter | mx.image.ImageIter) and (as_shipped or rolls_over):
        return Indexed(source)
    if isinstance(source, mx.gluon.data.DataLoader):
        return Loader(source)
    return UserSource(cast("Iterable[object]", source))


def epoch_of(
    source: object, number: int = 0, start: int = 0, shard: tuple[int, int] = (0, 1), *, training: bool = False
) -> Batches:
    """One pass over any source of batches, from position `start`. Only a Dataset is split among workers.

    By default the pass is for scoring: each row once, and in order unless the source shuffles. With `training`, an
    iterator shuffles anew, and one that rolls its last rows over into the next epoch does so.
    """
    check_source(source)
    if isinstance(source, Dataset):
        yield from source.epoch(number, start, shard=shard)
        return
    with contextlib.closing(adapt(source).batches(training)) as batches:
        yield from itertools.islice(batches, start, None)


def batch_count(source: object, *, training: bool = False) -> int | None:
    """How many batches the next pass has, where that is known."""
    return adapt(source).count(training)
