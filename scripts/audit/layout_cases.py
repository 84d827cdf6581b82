"""Cases in which one layer leaves its memory in a layout that a later one doesn't expect."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import product

import mxnet as mx

from audit.case import Case

SINGLE = ("float32",)  # oneDNN computes nothing else.


def flattened_volumes() -> Iterator[Case]:
    """oneDNN's operators after a 3-D convolution whose output was reshaped in place."""
    reshapes = {"Flatten": mx.sym.flatten, "Reshape": lambda x: x.reshape((0, 0, -1, 3))}
    readers = {
        "Reshape": lambda x: x.reshape((-1, 9)),
        "Activation": lambda x: mx.sym.Activation(x, "tanh"),
        "FullyConnected": lambda x: mx.sym.FullyConnected(x, num_hidden=3),
        "BatchNorm": mx.sym.BatchNorm,
    }
    for first, second in product(reshapes, readers):

        def build(data: mx.sym.Symbol, first: str = first, second: str = second) -> mx.sym.Symbol:
            return readers[second](reshapes[first](mx.sym.Convolution(data, kernel=(1, 1, 1), num_filter=16)))

        yield Case(f"{first} of a volume, then {second}", build, {"data": (4, 16, 3, 3, 3)}, SINGLE, subsets=False)


def reused_buffers() -> Iterator[Case]:
    """Tensors that are read only for their shape, when a smaller one in a blocked layout may have their memory."""
    sym, data = mx.sym, {"data": (3, 16, 6, 6)}

    def conv(x: mx.sym.Symbol, stride: int = 1) -> mx.sym.Symbol:
        return sym.Convolution(x, kernel=(1, 1), stride=(stride, stride), num_filter=16, no_bias=True)

    def filled(data: mx.sym.Symbol, like: Callable) -> mx.sym.Symbol:
        x = conv(data)
        return sym.concat(conv(conv(conv(x, 2))).flatten(), like(x).flatten())

    def reshaped(x: mx.sym.Symbol) -> mx.sym.Symbol:
        return sym.reshape_like(sym.var("flat", shape=(3, 16 * 6 * 6)), x)

    def frozen(data: mx.sym.Symbol) -> mx.sym.Symbol:
        x = sym.BatchNorm(conv(data), name="first").clip(0, 1)
        return conv(sym.BatchNorm(conv(x, 2), name="second").clip(0, 1))

    def stopped(data: mx.sym.Symbol) -> mx.sym.Symbol:
        return conv(conv(conv(conv(data) * 2 > 0, 2)))

    for like in sym.zeros_like, sym.ones_like:
        yield Case(f"{like.__name__} of a reused buffer", functools.partial(filled, like=like), data, SINGLE)
    yield Case("reshape_like of a reused buffer", functools.partial(filled, like=reshaped), data, SINGLE)
    yield Case("a Convolution whose gradient is known to be zero", stopped, data, SINGLE, smooth=False)
    yield Case("BatchNorms of reused buffers", frozen, data, SINGLE)


def _pointwise(x: mx.sym.Symbol, axes: int) -> mx.sym.Symbol:
    return mx.sym.Convolution(x, kernel=(1,) * axes, num_filter=16)


def _scaled(data: mx.sym.Symbol, axes: int) -> mx.sym.Symbol:
    """The broadcast works in place, so its output keeps the convolution's layout."""
    return mx.sym.broadcast_mul(_pointwise(data, axes), mx.sym.var("scale", shape=(1, 16) + (1,) * axes))


def _joined(data: mx.sym.Symbol) -> mx.sym.Symbol:
    return mx.sym.concat(data.slice_axis(1, 0, 1) * 2, data)


def handed_on() -> Iterator[Case]:
    """Each source of a layout, ahead of each layer that is particular about its input's."""
    sources = {
        "a broadcast in 1-D": (functools.partial(_scaled, axes=1), (3, 4, 4)),
        "a broadcast in 2-D": (functools.partial(_scaled, axes=2), (3, 4, 3, 3)),
        "a broadcast in 3-D": (functools.partial(_scaled, axes=3), (3, 4, 2, 3, 3)),
        "a Concat of one column": (_joined, (3, 6)),
        "a Concat of one channel": (_joined, (3, 6, 3, 3)),
    }
    readers = {
        "softmax": lambda x: x * mx.sym.softmax(x),
        "Flatten and softmax": lambda x: mx.sym.softmax(x.flatten()),
        "BatchNorm of the last axis": lambda x: mx.sym.BatchNorm(x, axis=-1),
        "slice": lambda x: mx.sym.slice(x, (None, 1), (None, 6)),
    }
    for (first, (source, shape)), (second, reader) in product(sources.items(), readers.items()):

        def build(data: mx.sym.Symbol, source: Callable = source, reader: Callable = reader) -> mx.sym.Symbol:
            return reader(source(data))

        yield Case(f"{second} after {first}", build, {"data": shape}, SINGLE, subsets=False)

    def normalised_twice(data: mx.sym.Symbol) -> mx.sym.Symbol:
        pixel = mx.sym.Pooling(_pointwise(data, 2), kernel=(1, 1), global_pool=True, pool_type="avg")
        return mx.sym.BatchNorm(mx.sym.BatchNorm(pixel, eps=0.5).flatten(), eps=0.5)

    yield Case(
        "BatchNorms of one pixel and of its row", normalised_twice, {"data": (8, 3, 3, 3)}, SINGLE, subsets=False
    )

    def reshaped(data: mx.sym.Symbol) -> mx.sym.Symbol:
        return _pointwise(mx.sym.BatchNorm(data, fix_gamma=False).reshape((2, 16, 0, 0)), 2)

    yield Case(
        "Reshape between a BatchNorm and a Convolution", reshaped, {"data": (1, 32, 4, 4)}, SINGLE, subsets=False
    )


TABLES = [flattened_volumes, reused_buffers, handed_on]
