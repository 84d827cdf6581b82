"""A tensor's statistics: through NumPy, or through MXNet's operators for a large tensor on a GPU."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Shape
from mxtrain.monitor.records import Stats
from mxtrain.runtime.contexts import computed_by_torch, reduces_on_device
from mxtrain.runtime.private import host_view

_LINEAR_RANGE = {"tanh": (-0.99, 0.99), "sigmoid": (0.005, 0.995)}  # Outside, the slope is under 2% of its peak.
_COPIED = 1 << 22  # Up to this size, one copy from a GPU replaces the 60 kernels that reduce a tensor there.
_CHUNK = 1 << 18  # Values that stay in the cache for all the passes over them
_RUN = 4096  # Values that are added up in float32. The rounding error grows with it.
_ONES = np.ones(_RUN, np.float32)


def private_copy(array: mx.nd.NDArray) -> mx.nd.NDArray:
    """A dense copy in the plain memory layout. The original keeps its layout."""
    if array.stype != "default":
        array = array.tostype("default")
    if np.dtype(array.dtype).names:  # bfloat16, which NumPy lacks
        array = mx.nd.amp_cast(array, dtype="float32")
    return array.copyto(mx.nd.empty(array.shape, array.context, array.dtype))


@attrs.frozen
class Pending:
    """Statistics that a device is still computing."""

    size: int
    op: str
    numbers: mx.nd.NDArray


class Meter:
    """Measures tensors. It reuses one buffer for those it must copy, since fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffer: mx.nd.NDArray | None = None
        self._windows: dict[Shape, tuple[mx.nd.NDArray, np.ndarray]] = {}

    def measure(self, array: mx.nd.NDArray, op: str = "", bins: int = 0) -> Stats | Pending:
        """Measure the array that the operator `op` made. The array may change afterwards."""
        shape, context = array.shape, array.context
        if 0 in shape:
            return Stats(0)
        if computed_by_torch(context):
            return _on_card(array, op, bins)
        if reduces_on_device(context, math.prod(shape) <= _COPIED):
            return _on_device(private_copy(array), op, bins)
        if isinstance(array, mx.nd.sparse.BaseSparseNDArray) or array.dtype != np.float32:
            values = private_copy(array).asnumpy()
        elif context.device_type != "gpu" and (len(shape) <= 2 or shape[1] % 8):  # oneDNN's blocks are of 8 or 16.
            values = host_view(array).view(np.float32).reshape(shape)
        else:  # On a CPU, reading it in place would undo oneDNN's blocked layout, and slow the operators that follow.
            window, values = self._window(shape)
            array.copyto(window).wait_to_read()
        return _on_host(values, op, bins)

    def _window(self, shape: Shape) -> tuple[mx.nd.NDArray, np.ndarray]:
        if shape not in self._windows:
            size = math.prod(shape)
            if self._buffer is None or self._buffer.size < size or len(self._windows) > 256:
                self._buffer, self._windows = mx.nd.empty(size, mx.cpu()), {}
            window = self._buffer[:size].reshape(shape)
            self._windows[shape] = window, host_view(window).view(np.float32).reshape(shape)
        return self._windows[shape]


def _unit_axis(shape: Shape) -> int:
    """Channels for images; the last axis for rows and sequences."""
    return 1 if len(shape) > 3 else len(shape) - 1


def _chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Flat pieces that fit the cache."""
    flat = values.ravel()
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _outside(values: np.ndarray, op: str, low: float = -math.inf, high: float = math.inf) -> int:
    """Count the values in an activation's flat ends. Knowing their range may save a pass."""
    start, end = _LINEAR_RANGE.get(op, (-math.inf, math.inf))
    below = np.count_nonzero(values < start) if low < start else 0
    above = np.count_nonzero(values > end) if high > end else 0
    return below + above


def _quick_moments(values: np.ndarray, op: str) -> Stats | None:
    """One trip through memory, summed by BLAS in float32. None where that would not be accurate."""
    total = squares = 0.0
    low, high, zeros, outside, size = math.inf, -math.inf, 0, 0, values.size
    for chunk in _chunks(values):
        cut = chunk.size - chunk.size % _RUN
        if cut:
            # One dot product for each run. A matrix product would wake BLAS's threads, which then compete with MXNet's.
            runs = chunk[:cut].reshape(-1, 1, _RUN)
            squares += float(np.matmul(runs, runs.swapaxes(1, 2)).sum(dtype=np.float64))
            total += float(np.matmul(runs, _ONES[:, None]).sum(dtype=np.float64))
        rest = chunk[cut:]
        squares += float(rest.dot(rest))
        total += float(rest.dot(_ONES[: rest.size]))
        least, most = float(chunk.min()), float(chunk.max())
        low, high = min(low, least), max(high, most)
        zeros += np.count_nonzero(chunk == 0) if least <= 0 <= most else 0
        outside += _outside(chunk, op, least, most)
    mean, square = total / size, squares / size
    if not 1e-30 < square < math.inf or mean * mean > 0.9 * square:
        return None
    std, saturated = math.sqrt(square - mean * mean), outside / size if op in _LINEAR_RANGE else None
    return Stats(size, mean, std, low, high, math.sqrt(square), zeros / size, saturated=saturated)


def _exact_moments(flat: np.ndarray, op: str) -> Stats:
    good = flat[np.isfinite(flat)].astype(np.float64)
    nan = int(np.count_nonzero(np.isnan(flat)))
    stats = Stats(flat.size, zeros=np.count_nonzero(flat == 0) / flat.size, nan=nan, inf=flat.size - good.size - nan)
    if op in _LINEAR_RANGE:
        stats = attrs.evolve(stats, saturated=_outside(flat, op) / flat.size)
    if not good.size:
        return stats
    low, high = float(good.min()), float(good.max())
    scale = math.ldexp(0.5, math.frexp(max(-low, high))[1])  # A power of two, so that dividing by it is exact
    good /= scale
    mean, std = float(good.mean()) * scale, float(good.std()) * scale
    return attrs.evolve(stats, mean=mean, std=std, min=low, max=high, rms=math.hypot(mean, std))


def _on_host(values: np.ndarray, op: str, bins: int) -> Stats:
    with np.errstate(all="ignore"):
        quick = _quick_moments(values, op) if values.dtype == np.float32 else None
        stats = quick or _exact_moments(values.ravel(), op)
        if op == "relu" and values.ndim > 1:
            alive = values.max(axis=0) != 0
            others = tuple(axis for axis in range(alive.ndim) if axis != _unit_axis(values.shape) - 1)
            stats = attrs.evolve(stats, dead=1 - float(alive.any(axis=others).mean()))
        if bins and not math.isnan(stats.min):
            counts = np.zeros(bins + 1, np.int64)
            for chunk in _chunks(values):
                position = np.multiply(chunk if stats.finite else chunk[np.isfinite(chunk)], 0.5, dtype=np.float64)
                position -= stats.min / 2
                position /= (stats.max / 2 - stats.min / 2) / bins or 1
                counts += np.bincount(position.astype(np.intp), minlength=bins + 1)[: bins + 1]
            counts[-2] += counts[-1]  # The maximum belongs to the last bin.
            stats = attrs.evolve(stats, histogram=tuple(counts[:-1].tolist()))
    return stats


def _on_device(array: mx.nd.NDArray, op: str, bins: int) -> Pending:
    """Queue the reductions, and wait for none of them."""
    nd = mx.nd
    narrow = array.dtype in (np.float16, np.float32) and array.size <= 1 << 24  # float32 counts exactly up to there.
    values = array.astype("float32" if narrow else "float64", copy=False)
    flat = values.reshape(-1)
    finite = nd.abs(flat) < math.inf
    count = finite.sum()
    blank = nd.zeros_like(flat)
    low, high = nd.where(finite, flat, blank + math.inf).min(), nd.where(finite, flat, blank - math.inf).max()
    scale = nd.maximum(-low, high)
    scale = nd.where(scale > 0, scale, nd.ones_like(scale))
    # Distances from the minimum, as a share of the scale, can neither overflow nor cancel.
    above = nd.where(finite, nd.broadcast_div(nd.broadcast_sub(flat / 2, low / 2), scale), blank)
    mean = nd.where(finite, nd.broadcast_div(flat, scale), blank).sum() / count
    variance = nd.square(nd.broadcast_sub(above, above.sum() / count) * finite).sum() / count
    special = nd.zeros_like(count) - 1
    if op == "relu" and array.ndim > 1:
        special = (values.max(axis=_unit_axis(array.shape), exclude=True) == 0).mean()
    if op in _LINEAR_RANGE:
        special = ((flat < _LINEAR_RANGE[op][0]) + (flat > _LINEAR_RANGE[op][1])).mean()
    numbers = [count, (flat != flat).sum(), (flat == 0).sum(), low, high, scale, mean, variance, special]
    if bins:
        position = nd.floor(nd.broadcast_div(above, nd.maximum(above.max(), 1e-30)) * bins).clip(0, bins - 1)
        numbers.append(nd.histogram(nd.where(finite, position + 0.5, blank - 1), bins=bins, range=(0, bins))[0])
    return Pending(array.size, op, nd.concat(*(number.astype("float64") for number in numbers), dim=0))


def _on_card(array: mx.nd.NDArray, op: str, bins: int) -> Pending:
    """PyTorch gives the same numbers with a third of the kernels, for a tensor whose sums fit into float64."""
    from mxtrain.backends.torch.statistics import moments

    if bins or array.stype != "default" or array.dtype == np.float64:
        return _on_device(private_copy(array), op, bins)
    unit_axis = _unit_axis(array.shape) if op == "relu" and array.ndim > 1 else None
    return Pending(array.size, op, moments(array, unit_axis, _LINEAR_RANGE.get(op)))


def _unpack(pending: Pending, numbers: list[float]) -> Stats:
    count, nan, zeros, low, high, scale, mean, variance, special, *counts = numbers
    stats = Stats(pending.size, zeros=zeros / pending.size, nan=int(nan), inf=pending.size - int(count) - int(nan))
    if special >= 0:
        stats = attrs.evolve(stats, dead=special) if pending.op == "relu" else attrs.evolve(stats, saturated=special)
    if not count:
        return stats
    mean, std = mean * scale, 2 * math.sqrt(variance) * scale
    histogram = tuple(map(int, counts)) or None
    return attrs.evolve(stats, mean=mean, std=std, min=low, max=high, rms=math.hypot(mean, std), histogram=histogram)


def resolve(results: Sequence[Stats | Pending]) -> list[Stats]:
    """Finish what `measure` began, with one transfer from each device."""
    queued = defaultdict(list)
    for result in results:
        if isinstance(result, Pending):
            queued[result.numbers.context].append(result.numbers)
    fetched = {context: iter(mx.nd.concat(*arrays, dim=0).asnumpy().tolist()) for context, arrays in queued.items()}

    def finish(pending: Pending) -> Stats:
        numbers = fetched[pending.numbers.context]
        return _unpack(pending, [next(numbers) for _ in range(pending.numbers.size)])

    return [finish(result) if isinstance(result, Pending) else result for result in results]
