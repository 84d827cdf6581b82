"""What MXNet's iterators and DataLoader keep private."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import mxnet as mx

from mxtrain.runtime.compat import ORIGIN

# What these classes hold besides their position: the data in another form, a batch, or the means to load one
_NOT_POSITION: dict[type, tuple[str, ...]] = {
    mx.io.NDArrayIter: ("data_list",),
    mx.io.ResizeIter: ("current_batch",),
    mx.io.PrefetchingIter: ("current_batch", "next_batch"),
    mx.image.ImageIter: ("imglist", "imgidx", "auglist"),
    mx.gluon.data.DataLoader: ("_dataset", "_batchify_fn", "_iter"),
}


def origin(iterator: mx.io.MXDataIter) -> tuple[str, dict[str, object]] | None:
    """The name and the options that a C++ iterator was made with. None if it was made before mxtrain was imported."""
    return vars(iterator).get(ORIGIN)


def mark(iterator: mx.io.MXDataIter, note: object) -> None:
    """Leave a note on a C++ iterator, in a debugging flag that its next `reset` or `next` overwrites."""
    iterator._debug_at_begin = note


def marked(iterator: mx.io.MXDataIter) -> object:
    """The note that `mark` left, or a bool if the iterator has been used since."""
    return iterator._debug_at_begin


def not_position(holder: object) -> set[str]:
    """The attributes of one of MXNet's iterators that have no bearing on which rows come next."""
    return {name for kind, names in _NOT_POSITION.items() if isinstance(holder, kind) for name in names}


def is_at_first_row(iterator: mx.io.MXDataIter) -> bool:
    """Whether a C++ iterator is new or has just been reset."""
    return iterator.first_batch is not None or marked(iterator) is True


def sampler_of(loader: mx.gluon.data.DataLoader) -> mx.gluon.data.Sampler:
    """What gives a DataLoader the indices of each batch."""
    return loader._batch_sampler


def has_stock_sampler(loader: mx.gluon.data.DataLoader) -> bool:
    """Whether the order depends only on NumPy's global generator at the start of a pass, and on rolled-over rows."""
    sampler, data = loader._batch_sampler, mx.gluon.data
    return type(sampler) is data.BatchSampler and type(sampler._sampler) in (data.RandomSampler, data.SequentialSampler)


def loads_in_threads(loader: mx.gluon.data.DataLoader) -> bool:
    return bool(loader._num_workers and loader._thread_pool)


@contextlib.contextmanager
def without_reloading(loader: mx.gluon.data.DataLoader) -> Iterator[None]:
    """Make a DataLoader choose a pass's order when the pass begins. With `auto_reload` it does so beforehand."""
    reloads = loader.auto_reload
    loader._iter, loader.auto_reload = None, False
    try:
        yield
    finally:
        loader.auto_reload = reloads


def describe_loader(loader: mx.gluon.data.DataLoader) -> dict[str, object]:
    """What decides which rows come in which of a DataLoader's batches."""
    sampler = loader._batch_sampler
    if type(sampler) is not mx.gluon.data.BatchSampler:
        return {"rows": len(loader._dataset), "sampler": type(sampler).__name__, **_batch_size(sampler)}
    order = {"sampler": type(sampler._sampler).__name__, "last_batch": sampler._last_batch}
    return {"rows": len(loader._dataset), **order, **_batch_size(sampler)}


def _batch_size(sampler: object) -> dict[str, object]:
    size = getattr(sampler, "_batch_size", None)  # GluonNLP's and GluonCV's samplers use MXNet's name.
    return {"batch_size": size} if isinstance(size, int) else {}


def rolled_over(loader: mx.gluon.data.DataLoader) -> list[int] | None:
    """The live list of indices that a "rollover" loader carries into its next epoch. None for any other loader."""
    sampler = loader._batch_sampler
    rolls = type(sampler) is mx.gluon.data.BatchSampler and sampler._last_batch == "rollover"
    return sampler._prev if rolls else None


@contextlib.contextmanager
def keeping_last_batch(loader: mx.gluon.data.DataLoader) -> Iterator[None]:
    """Make a "rollover" loader give each row once, and leave the rows that it carries alone."""
    sampler, begun, reloads = loader._batch_sampler, loader._iter, loader.auto_reload
    loader._batch_sampler = mx.gluon.data.BatchSampler(sampler._sampler, sampler._batch_size, "keep")
    loader._iter, loader.auto_reload = None, False
    try:
        yield
    finally:
        loader._batch_sampler, loader._iter, loader.auto_reload = sampler, begun, reloads
