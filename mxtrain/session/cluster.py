"""The workers of a distributed job, joined by MXNet's parameter server or by torch.distributed."""

from __future__ import annotations

import atexit
import functools
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import mxnet as mx
import numpy as np

from mxtrain.attributes import Codec
from mxtrain.errors import InputError, MXTrainError, listed
from mxtrain.metrics.totals import export_totals, join_totals
from mxtrain.params import Arrays, assign
from mxtrain.session import scoring

_VARIABLES = ("DMLC_ROLE", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_NUM_SERVER", "DMLC_NUM_WORKER")
_HEADER = 32  # The size of each exchange's first message: an exit flag, the number of values, and the values if few
_BLOCK = 1 << 16  # Bytes that are gathered in one exchange. A parameter server keeps a buffer for each size.


class Transport(Protocol):
    """A connection to the other workers."""

    rank: int
    size: int

    def sum(self, values: mx.nd.NDArray) -> mx.nd.NDArray:
        """The sum over workers of a flat array of float32 or float64."""


class ParameterServer:
    """MXNet's transport. The servers only ever sum."""

    def __init__(self) -> None:
        if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
            raise InputError(
                f"kvstore='dist_sync' needs a launcher, which sets {listed(missing)}. "
                "On one machine, start the script with `mxtrain launch -n 2 script.py`."
            )
        self._store = mx.kv.create("dist_sync")
        self._keys: dict[int, int] = {}  # By the array's size
        self.rank: int = self._store.rank
        self.size: int = self._store.num_workers

    def sum(self, values: mx.nd.NDArray) -> mx.nd.NDArray:
        if values.dtype == np.float64:
            return self._sum_doubles(values)
        if values.size not in self._keys:
            self._keys[values.size] = len(self._keys)
            self._store.init(self._keys[values.size], mx.nd.zeros_like(values))
        total = mx.nd.empty(values.shape, values.context, values.dtype)
        self._store.pushpull(self._keys[values.size], values, out=total)
        total.wait_to_read()
        return total

    def _sum_doubles(self, values: mx.nd.NDArray) -> mx.nd.NDArray:
        """MXNet's server may round float64 to float32, as its multi-precision flag is never initialized.

        So each worker sends its values' bits in a row of its own, 16 to a float32, and adds up the rows itself.
        """
        rows = np.zeros((self.size, 4 * values.size), np.float32)
        rows[self.rank] = values.asnumpy().view(np.uint16)
        bits = self.sum(mx.nd.array(rows.ravel(), mx.cpu())).asnumpy().astype(np.uint16)
        return mx.nd.array(bits.view(np.float64).reshape(self.size, -1).sum(axis=0), values.context, np.float64)


class Cluster:
    """Every worker must make the same calls in the same order. Alone, each call returns what it was given."""

    def __init__(self, transport: Transport | None = None) -> None:
        self._transport = transport
        self.rank: int = transport.rank if transport else 0
        self.size: int = transport.size if transport else 1
        self._broken = False

    def _sum(self, values: mx.nd.NDArray) -> mx.nd.NDArray:
        return self._transport.sum(values) if self._transport and self.size > 1 else values

    def sum_numbers(self, values: Sequence[float]) -> list[float]:
        """The sums of a few numbers. A worker that has left, or is at another point of the script, is noticed here."""
        if self.size == 1:
            return list(values)
        short = list(values) if len(values) <= _HEADER - 2 else []
        leaving, length, *sums = self._sum_floats([0, len(values), *short], _HEADER)
        if leaving or length != len(values) * self.size:
            self._broken = True
            raise MXTrainError(
                f"Another worker {'has reached its end' if leaving else 'is at another call'} while worker {self.rank} "
                "waits for it. All workers must make the same calls; to score on one alone, use evaluate(local=True)."
            )
        return sums[: len(values)] if len(short) == len(values) else self._sum_floats(values, len(values))

    def _sum_floats(self, values: Sequence[float], length: int) -> list[float]:
        padded = np.pad(np.array(values, np.float64), (0, length - len(values)))
        return self._sum(mx.nd.array(padded, dtype="float64")).asnumpy().tolist()

    def leave(self) -> None:
        """Tell the others that this worker is exiting, so that one that still waits for it fails instead of hanging."""
        if not self._broken:
            self._sum_floats([1], _HEADER)

    def sum_arrays(self, arrays: Sequence[mx.nd.NDArray]) -> list[mx.nd.NDArray]:
        """The sums of several arrays, sent as one."""
        dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
        total = self._sum(mx.nd.concat(*(array.astype(dtype, copy=False).reshape((-1,)) for array in arrays), dim=0))
        ends = np.cumsum([array.size for array in arrays]).tolist()
        return [total[end - array.size : end].reshape(array.shape) for array, end in zip(arrays, ends, strict=True)]

    def broadcast(self, arrays: Arrays) -> None:
        """Give every worker the values of the first."""
        if self.size > 1 and arrays:
            self.sum_numbers([])
            own = [array if self.rank == 0 else mx.nd.zeros_like(array) for array in arrays.values()]
            assign(arrays, dict(zip(arrays, self.sum_arrays(own), strict=True)))

    def gather(self, values: object, arrays: Mapping[str, np.ndarray]) -> list[tuple[Any, dict[str, np.ndarray]]]:
        """Every worker's JSON values and arrays, by rank."""
        if self.size == 1:
            return [(values, dict(arrays))]
        text = np.frombuffer(json.dumps([values, list(arrays)]).encode(), np.uint8)
        message = io.BytesIO()
        for array in (text, *arrays.values()):
            np.save(message, array, allow_pickle=False)
        gathered = []
        for stream in map(io.BytesIO, self._gather_bytes(message.getvalue())):
            values, names = json.loads(np.load(stream).tobytes())
            gathered.append((values, {name: np.load(stream) for name in names}))
        return gathered

    def _gather_bytes(self, own: bytes) -> list[bytes]:
        """A transport only sums. So each worker puts its bytes into its own stretch of an array of zeros."""
        lengths = self.sum_numbers([len(own) * (rank == self.rank) for rank in range(self.size)])
        starts = [0, *np.cumsum(lengths, dtype=np.int64).tolist()]
        whole = np.zeros(-(-starts[-1] // _BLOCK) * _BLOCK, np.uint8)
        whole[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(own, np.uint8)
        for block in whole.view(np.uint16).reshape(-1, _BLOCK // 2):
            block[:] = self._sum(mx.nd.array(block, dtype="float32")).asnumpy()
        return [whole[start:stop].tobytes() for start, stop in zip(starts, starts[1:])]

    def sum_metrics(self, metrics: Sequence[mx.metric.EvalMetric]) -> None:
        """Replace each metric's totals by the whole job's. All workers raise InputError if one's can't be joined."""
        if self.size > 1:
            codec = Codec()
            workers = self.gather([export_totals(metric, codec) for metric in metrics], codec.arrays)
            for index, metric in enumerate(metrics):
                join_totals(metric, [(totals[index], Codec(arrays)) for totals, arrays in workers])

    def scores(self, metrics: Sequence[mx.metric.EvalMetric]) -> dict[str, float]:
        """The first worker's scores, so that all take the same decisions by them."""
        return self.gather({} if self.rank else scoring.scores(metrics), {})[0][0]


def is_job(kvstore: str | None) -> bool:
    """Whether a Session with this kvstore is one of several workers."""
    if kvstore not in (None, "local", "device", "dist_sync", "dist_device_sync", "dist_sync_device"):
        raise InputError(f"kvstore must be None or 'dist_sync'; got {kvstore!r}. Several devices need no kvstore.")
    return kvstore not in (None, "local", "device")


def join(kvstore: str | None, backend: str = "mxnet") -> Cluster:
    return _connection(backend) if is_job(kvstore) else Cluster()


@functools.cache  # A process can join a job only once.
def _connection(backend: str) -> Cluster:
    if backend == "torch":
        from mxtrain.backends.torch.workers import TorchTransport

        cluster = Cluster(TorchTransport())
    else:
        cluster = Cluster(ParameterServer())
    atexit.register(cluster.leave)
    return cluster
