"""The workers of a distributed job, joined by MXNet's parameter server. The servers only ever sum."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np

from mxtrain.errors import InputError, listed
from mxtrain.params import Arrays, assign

_VARIABLES = ("DMLC_ROLE", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_SERVER", "DMLC_NUM_WORKER")


class Cluster:
    """Every worker must make the same calls in the same order. Alone, each call returns what it was given."""

    def __init__(self, store: mx.kv.KVStore | None = None) -> None:
        self._store = store
        self._keys: dict[tuple[int, Any], int] = {}
        self.rank: int = store.rank if store else 0
        self.size: int = store.num_workers if store else 1

    def sum(self, values: mx.nd.NDArray) -> mx.nd.NDArray:
        """The sum over workers of a flat array."""
        if self._store is None or self.size == 1:
            return values
        kind = values.size, values.dtype
        if kind not in self._keys:
            self._keys[kind] = len(self._keys)
            self._store.init(self._keys[kind], mx.nd.zeros_like(values))
        total = mx.nd.empty(values.shape, values.context, values.dtype)
        self._store.pushpull(self._keys[kind], values, out=total)
        total.wait_to_read()
        return total

    def sum_numbers(self, values: Sequence[float]) -> list[float]:
        if self.size == 1 or not values:
            return list(values)
        return self.sum(mx.nd.array(np.array(values, np.float64), dtype="float64")).asnumpy().tolist()

    def sum_arrays(self, arrays: Sequence[mx.nd.NDArray]) -> list[mx.nd.NDArray]:
        """The sums of several arrays, sent as one."""
        dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
        total = self.sum(mx.nd.concat(*(array.astype(dtype, copy=False).reshape((-1,)) for array in arrays), dim=0))
        ends = np.cumsum([array.size for array in arrays]).tolist()
        return [total[end - array.size : end].reshape(array.shape) for array, end in zip(arrays, ends, strict=True)]

    def broadcast(self, arrays: Arrays) -> None:
        """Give every worker the values of the first."""
        if self.size > 1 and arrays:
            own = [array if self.rank == 0 else mx.nd.zeros_like(array) for array in arrays.values()]
            assign(arrays, dict(zip(arrays, self.sum_arrays(own), strict=True)))

    def sum_metrics(self, metrics: Sequence[mx.metric.EvalMetric]) -> None:
        """Replace each metric's totals by their sums over workers."""
        for metric in metrics if self.size > 1 else ():
            for field in ("sum_metric", "num_inst", "global_sum_metric", "global_num_inst"):
                own = getattr(metric, field, 0)
                total = self.sum_numbers(np.ravel(own).tolist())
                setattr(metric, field, total[0] if isinstance(own, numbers.Real) else total)


def join(kvstore: str | None) -> Cluster:
    if kvstore in (None, "local", "device"):
        return Cluster()
    if kvstore not in ("dist_sync", "dist_device_sync", "dist_sync_device"):
        raise InputError(f"kvstore must be None or 'dist_sync'; got {kvstore!r}. Several devices need no kvstore.")
    missing = [name for name in _VARIABLES if not os.environ.get(name)]
    if missing:
        raise InputError(
            f"kvstore={kvstore!r} needs a launcher, which sets {listed(missing)}. "
            "On one machine, start the script with `mxtrain launch -n 2 script.py`."
        )
    return _connection()


@functools.cache  # A process can join a job only once.
def _connection() -> Cluster:
    return Cluster(mx.kv.create("dist_sync"))
