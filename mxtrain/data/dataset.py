"""Dataset: an immutable, lazy sequence of items whose order depends on a seed and the epoch alone."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np

from mxtrain.arrays import ArrayLike, as_numpy, is_array, is_pandas, series_values
from mxtrain.data import stages
from mxtrain.data.items import Field, Item, as_array, fields
from mxtrain.data.sequences import BatchByLength, Pad
from mxtrain.errors import InputError, ShapeError, listed, whole

if TYPE_CHECKING:
    import pandas as pd


class Dataset:
    """Start with `from_arrays` or `from_list`. Every method returns a new dataset and computes nothing yet."""

    def __init__(self, stage: stages.Stage, ahead: tuple[int, int] | None = None) -> None:
        if not isinstance(stage, stages.Stage):
            raise InputError("Make a Dataset with Dataset.from_arrays or Dataset.from_list.")
        self._stage, self._ahead = stage, ahead

    @classmethod
    def from_arrays(cls, /, *arrays: ArrayLike, **named: ArrayLike) -> Dataset:
        """The rows of arrays, as tuples or, if the arrays are named, as dicts. NumPy arrays are not copied.

        pandas objects are read by position, and a missing number becomes NaN. A frame's columns must be numeric.
        """
        if bool(arrays) == bool(named):
            raise InputError("from_arrays needs at least one array, and either all of them named or none.")
        found = {key: _rows(key, value) for key, value in fields(named or arrays).items()}
        if len({len(array) for array in found.values()}) > 1:
            counts = listed(f"array {key!r} has {len(array)}" for key, array in found.items())
            raise ShapeError(f"The arrays must have the same number of rows, but {counts}.")
        return cls(stages.Arrays(list(found.values()), list(named)))

    @classmethod
    def from_list(cls, items: Iterable[Item], *, batched: bool = False) -> Dataset:
        """Any items; `batched` says that they are batches already.

        An object of another class than list that has a length and indexing, such as a Gluon dataset, is read lazily.
        """
        if is_pandas(items):  # Its indexing goes by label.
            table: pd.DataFrame | pd.Series = items
            items = list(table if table.ndim == 1 else as_numpy("the items", table))
        indexed = isinstance(items, Sized) and callable(getattr(items, "__getitem__", None))
        lazy = indexed and not isinstance(items, list)
        if isinstance(items, str | bytes | Mapping) or not (lazy or isinstance(items, Iterable)):
            raise InputError(f"from_list needs a sequence of items, but got a {type(items).__name__}.")
        source: Item = items if lazy else tuple(items)
        return cls(stages.Items(source, bool(batched)))

    @property
    def batched(self) -> bool:
        """Whether the items are batches."""
        return self._stage.batched

    @property
    def fingerprint(self) -> dict[str, object]:
        """The lengths, seeds and batching, as JSON values. It doesn't cover the data's values or a map's code."""
        return {"version": 1, "steps": copy.deepcopy(self._stage.description)}

    def __len__(self) -> int:
        return self._stage.length

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} {'batches' if self.batched else 'items'}>"

    def __iter__(self) -> Iterator[Item]:
        return self.epoch(0)

    def __getitem__(self, index: int | slice | ArrayLike) -> Item:
        """An item of epoch 0. A slice, a list of indices or a mask gives a dataset that always holds those items."""
        if isinstance(index, slice):
            return self._then(stages.Subset(self._stage, np.arange(*index.indices(len(self)))))
        if is_array(index):
            index = as_numpy("the index", index)
        if isinstance(index, list | range | np.ndarray) and np.ndim(index) == 1:
            return self._then(stages.Subset(self._stage, np.arange(len(self))[index]))
        return self._stage.get(stages.When(), stages.position(index, len(self)))

    def single(self, index: int) -> Item:
        """The item that had this index just before batching, as a batch of one."""
        return self._stage.single(index)

    def epoch(self, number: int, start: int = 0, *, shard: tuple[int, int] = (0, 1)) -> Iterator[Item]:
        """Iterate over an epoch from position `start`, without computing the items before it.

        With `shard=(rank, count)`, yield that worker's contiguous rows of every batch, or None where it has none.
        """
        number, start = whole("The epoch", number, 0), whole("start", start, 0)
        rank, count = whole("A shard's rank", shard[0], 0), whole("The number of shards", shard[1], 1)
        if start > len(self):
            raise InputError(f"start is {start}, but an epoch has only {len(self)} items.")
        if rank >= count:
            raise InputError(f"shard is (rank, count) with the rank below the count, but it is {shard}.")
        if count > 1 and not self.batched:
            raise InputError("Only batches can be split among workers. Call batch or batch_by_length first.")
        when, indices = stages.When(number, number), range(start, len(self))
        read = partial(self._stage.get, when)
        if count > 1:
            read = partial(self._stage.share, when, shard=stages.Shard(rank, count))
        # Not the built-in map: there, a StopIteration from the user's function would end the epoch in silence.
        return _prefetched(read, indices, *self._ahead) if self._ahead else (read(index) for index in indices)

    def map(self, fn: Callable[..., Item], *, seed: int | None = None) -> Dataset:
        """Replace each item by `fn(item)`, or with a seed by `fn(item, rng)`.

        `rng` is a NumPy Generator that depends on the seed, the epoch and the item's index alone.

        `fn` gets copies of the arrays, so it may work in place. Before `batch`, it runs only on a worker's own rows.
        """
        arguments = ("item",) if seed is None else ("item", "rng")
        try:
            inspect.signature(fn).bind(*arguments)
        except ValueError:
            pass  # some built-in functions have no signature
        except TypeError as error:
            raise InputError(
                f"map calls fn({listed(arguments)}), which won't work: {error}. "
                "The item comes whole, as one argument, and rng comes only with seed=."
            ) from None
        return self._then(stages.Map(self._stage, fn, None if seed is None else whole("seed", seed, 0)))

    def zip(self, *others: Dataset) -> Dataset:
        """Put the fields of datasets of one length side by side, in one flat tuple or one dict."""
        for other in others:
            if not isinstance(other, Dataset) or other.batched != self.batched or len(other) != len(self):
                shown = other if isinstance(other, Dataset) else f"a {type(other).__name__}"
                raise InputError(f"zip needs Datasets of one length, all batched or none, but got {self} and {shown}.")
        parts = (self, *others)
        ahead = next((part._ahead for part in parts if part._ahead), None)
        return Dataset(stages.Zip([part._stage for part in parts]), ahead)

    def shuffle(self, seed: int = 0) -> Dataset:
        """A new order in each epoch."""
        return self._then(stages.Shuffle(self._stage, whole("seed", seed, 0)))

    def batch(self, size: int, last: str = "keep") -> Dataset:
        """Stack `size` items at a time. A short last batch is kept, dropped or filled from the epoch's first items."""
        if last not in ("keep", "drop", "wrap"):
            raise InputError(f"last must be 'keep', 'drop' or 'wrap', but it is {last!r}.")
        return self._then(stages.BatchBySize(self._unbatched(), whole("The batch size", size, 1), last))

    def batch_by_length(
        self,
        max_frames: int | None = None,
        max_items: int | None = None,
        *,
        multiple: int = 1,
        pad: Pad = 0,
        seed: int | None = None,
        lengths: ArrayLike | None = None,
    ) -> Dataset:
        """Batch items whose first fields are of about the same length, as masked arrays with their `lengths`.

        `max_frames` limits rows times padded length, and padded lengths are rounded up to a `multiple`. `pad` is one
        value, or one for each field; None leaves a field unpadded. With a `seed`, or after `shuffle`, each epoch is
        reshuffled. Unless `lengths` gives them, every item is computed once, now, to measure it.

        Give `max_frames`, or `max_items` to limit the rows, or both. If a random `map` changes lengths, `lengths` must
        hold each item's greatest.
        """
        if max_frames is None and max_items is None:
            raise InputError("batch_by_length needs a limit: max_frames, max_items or both.")
        fills = fields(tuple(pad) if isinstance(pad, list) else pad).values()
        if pad is None or not all(fill is None or isinstance(fill, Real) for fill in fills):
            raise InputError(f"pad must be a number, or a number or None for each field, but it is {pad!r}.")
        stage = BatchByLength(
            self._unbatched(),
            None if max_frames is None else whole("max_frames", max_frames, 1),
            None if max_items is None else whole("max_items", max_items, 1),
            whole("multiple", multiple, 1),
            copy.copy(pad),
            self._stage.shuffle_seed if seed is None else whole("seed", seed, 0),
            lengths,
        )
        return self._then(stage)

    def prefetch(self, depth: int = 2, *, workers: int = 1) -> Dataset:
        """Compute `depth` items ahead (at least one for each worker) in background threads, in the same order.

        It covers the whole pipeline, wherever it stands in it.
        """
        return Dataset(self._stage, (whole("depth", depth, 1), whole("workers", workers, 1)))

    def _then(self, stage: stages.Stage) -> Dataset:
        return Dataset(stage, self._ahead)

    def _unbatched(self) -> stages.Stage:
        if self.batched:
            raise InputError("This dataset is batched already. Batch the dataset that it was made from.")
        return self._stage


def _rows(key: Field, value: Item) -> np.ndarray:
    if isinstance(value, list | tuple):
        value = [as_array(row, key) if is_array(row) else row for row in value]
        if len({np.shape(row) for row in value}) > 1:
            raise ShapeError(f"The rows of array {key!r} differ in shape. Use from_list and batch_by_length for those.")
    name = f"array {key!r}"
    array = series_values(name, value) if is_pandas(value) and value.ndim == 1 else as_numpy(name, value)
    if not array.ndim:
        raise ShapeError(f"Array {key!r} has no rows: it is a single {type(value).__name__}.")
    return array


def _prefetched(read: Callable[[int], Item], indices: range, depth: int, workers: int) -> Iterator[Item]:
    pool = ThreadPoolExecutor(workers, thread_name_prefix="mxtrain-prefetch")
    depth = max(depth, workers)
    try:
        pending = deque(pool.submit(read, index) for index in indices[:depth])
        for index in indices[depth:]:
            pending.append(pool.submit(read, index))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # never wait: the garbage collector may run this in any thread
