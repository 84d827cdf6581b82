"""Cases at the edges: sizes of 1, sizes at which oneDNN picks other kernels, unread outputs, infinities."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import mxnet as mx
import numpy as np

from audit.case import Case, Constant, layer


def _convolutions() -> Iterator[Case]:
    for operator in ("Convolution", "Deconvolution"):
        yield layer(operator, (2, 3, 20, 20), kernel=(7, 7), stride=(2, 2), pad=(3, 3), num_filter=16, no_bias=False)
        yield layer(operator, (2, 64, 7, 7), kernel=(1, 1), stride=(2, 2), num_filter=32, no_bias=False)
        yield layer(operator, (1, 32, 9, 9), kernel=(3, 3), dilate=(6, 6), pad=(6, 6), num_filter=32)
        yield layer(operator, (2, 16, 9, 9), kernel=(1, 7), pad=(0, 3), num_filter=16)
        yield layer(operator, (2, 32, 9, 9), kernel=(5, 5), stride=(2, 2), pad=(2, 2), num_filter=32, num_group=32)
        yield layer(operator, (2, 32, 5, 5), kernel=(3, 3), num_filter=32, num_group=8)
        yield layer(operator, (2, 8, 5, 5), kernel=(3, 3), num_filter=16, num_group=8)
        yield layer(operator, (1, 16, 1, 1), kernel=(3, 3), pad=(1, 1), num_filter=16)
    yield layer("Convolution", (2, 12, 24, 24), kernel=(3, 3), pad=(1, 1), num_filter=20)
    yield layer("Convolution", (2, 8, 3, 3), kernel=(3, 3), pad=(4, 4), num_filter=8)
    yield layer("Deconvolution", (1, 3, 3, 3), kernel=(16, 16), stride=(8, 8), adj=(7, 7), num_filter=3)


def _pooling() -> Iterator[Case]:
    for kind in ("max", "avg"):
        yield layer("Pooling", (1, 8, 20, 20), global_pool=True, kernel=(1, 1), pool_type=kind)
        yield layer("Pooling", (1, 3, 20, 20), kernel=(17, 17), stride=(3, 3), pool_type=kind)
        yield layer("Pooling", (1, 8, 7, 7), kernel=(2, 2), stride=(3, 3), pad=(1, 1), pool_type=kind)
        yield layer("Pooling", (1, 8, 6, 6), kernel=(1, 3), stride=(1, 2), pad=(0, 1), pool_type=kind)
    for kernel, pad, size in [(2, 1, 5), (1, 0, 4)]:  # The last window holds no pixel, and has no maximum.
        window = {"kernel": (kernel, kernel), "stride": (2, 2), "pad": (pad, pad), "pooling_convention": "full"}
        case = layer("Pooling", (1, 8, size, size), **window)
        yield case.but(build=lambda data, case=case: case.build(data).relu())


def _recurrent() -> Iterator[Case]:
    shapes = [(1, 2, 3), (3, 1, 4), (2, 2, 3)]
    for mode, shape, read in product(["lstm", "gru", "rnn_tanh"], shapes, [0, 1]):

        def build(data: mx.sym.Symbol, *states: mx.sym.Symbol, mode: str = mode, read: int = read) -> mx.sym.Symbol:
            options = {"state_size": 4, "num_layers": 3, "mode": mode, "state_outputs": True}
            return mx.sym.RNN(data, mx.sym.var("parameters"), *states, **options)[read]

        states = dict.fromkeys(["state", "cell"] if mode == "lstm" else ["state"], (3, shape[1], 4))
        yield Case(f"RNN {shape} of 3 {mode} layers, output {read} alone", build, {"data": shape, **states})


def _others() -> Iterator[Case]:
    for operator in ("BatchNorm", "LayerNorm"):
        yield layer(operator, (1, 8, 1, 1), eps=0.1)
    yield layer("BatchNorm", (4, 1), fix_gamma=False)
    yield layer("BatchNorm", (5,), axis=0, fix_gamma=False)
    yield layer("LayerNorm", (3, 770))
    yield layer("FullyConnected", (33, 70), num_hidden=65)
    yield layer("LRN", (1, 96, 5, 5), nsize=5, alpha=0.5)
    yield layer("LRN", (1, 2, 3, 3), nsize=5, alpha=0.5)
    for operator in ("softmax", "max"):
        yield Case(
            f"{operator} under a mask of -inf",
            lambda data, mask, operator=operator: getattr(mx.sym, operator)(data + mask, axis=1),
            {"data": (2, 3), "mask": Constant([[0, -np.inf, 0], [-np.inf, 0, -np.inf]])},
        )
    yield Case(
        "softmax with lengths along axis 1, and a temperature",
        lambda data, lengths: mx.sym.softmax(data, lengths.astype("int32"), axis=1, use_length=True, temperature=2),
        {"data": (2, 3, 2), "lengths": Constant([[1, 3], [2, 2]])},
    )
    yield Case(
        "a sum with a constant input",
        lambda data, mask: (data * 2 + mask).tanh(),
        {"data": (3,), "mask": Constant([0, 1, -1])},
    )
    yield Case("SliceChannel with an unread output", lambda data: data.split(num_outputs=2)[1], {"data": (2, 16, 2, 2)})
    for operator in ("_maximum", "_minimum", "broadcast_maximum"):
        case = layer(operator, (2, 3), (2, 3))
        yield case.but("tied", build=lambda data, case=case: case.build(data, data * 1), inputs={"data": (2, 3)})
    yield layer("CTCLoss", (4, 2, 3), Constant([[0, 0], [1, 1]])).but("with an empty label")
    yield layer("tile", (2, 3), reps=1)
    yield layer("stack", (2, 3), axis=0)


def _control_flow() -> Iterator[Case]:
    """A faulty layer in each kind of body. The loops read `clip`'s input at each step, which adds up its gradient."""
    sym, inputs = mx.sym, {"data": (2, 3, 4), "state": (3, 4), "slope": [0.25]}

    def step(x: sym.Symbol, slope: sym.Symbol) -> sym.Symbol:
        return sym.tanh(sym.LeakyReLU(sym.broadcast_add(x, slope.clip(-1, 1)), slope * 2, act_type="prelu") * 3)

    def each(data: sym.Symbol, state: sym.Symbol, slope: sym.Symbol) -> sym.Symbol:
        return sym.contrib.foreach(lambda x, h: (x * h, step(x + h, slope)), data, state)[1]

    def each_unrolled(data: sym.Symbol, state: sym.Symbol, slope: sym.Symbol) -> sym.Symbol:
        first, second = data.split(num_outputs=2, axis=0, squeeze_axis=True)
        return step(second + step(first + state, slope), slope)

    def twice(state: sym.Symbol, slope: sym.Symbol) -> sym.Symbol:
        start = [sym.zeros(1), state]
        return sym.contrib.while_loop(lambda i, _: i < 2, lambda i, h: ([], [i + 1, step(h, slope)]), start, 3)[1][1]

    def chosen(state: sym.Symbol, slope: sym.Symbol) -> sym.Symbol:
        return sym.contrib.cond(slope > 0, lambda: step(state, slope), lambda: sym.broadcast_mul(state, slope))

    options = {"dtypes": ("float32",), "imperative": False}
    yield Case("PReLU in foreach", each, inputs, unrolled=each_unrolled, **options)
    inputs, options = {name: inputs[name] for name in ("state", "slope")}, options | {"bindable": False}
    yield Case("PReLU in while_loop", twice, inputs, unrolled=lambda h, slope: step(step(h, slope), slope), **options)
    yield Case("PReLU in cond", chosen, inputs, unrolled=step, **options)


def edges() -> Iterator[Case]:
    for table in (_convolutions, _pooling, _recurrent, _others, _control_flow):
        yield from (case.but("(edge)", subsets=False) for case in table())
