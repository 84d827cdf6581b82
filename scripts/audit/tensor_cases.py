"""Cases for the operators that have no parameters: arithmetic, reductions, indexing and rearranging."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import mxnet as mx
import numpy as np

from audit.case import Case, Constant, between, layer, whole_numbers

IMAGE = (2, 8, 3, 2)


def elementwise() -> Iterator[Case]:
    for operator in [
        "abs",
        "erf",
        "exp",
        "negative",
        "relu",
        "sigmoid",
        "softsign",
        "square",
        "tanh",
        "_copy",
        "_contrib_div_sqrt_dim",
    ]:
        yield layer(operator, IMAGE)
    for operator in ["log", "log1p", "sqrt", "rsqrt", "reciprocal"]:
        yield layer(operator, between(0.2, 3, 3, 4))
    for operator in ["BlockGrad", "zeros_like", "ones_like"]:
        yield layer(operator, IMAGE).but(differentiable=False)
    yield layer("sigmoid", [[-200, -30, 30, 200]])
    yield layer("clip", IMAGE, a_min=-0.5, a_max=0.7)
    yield layer("smooth_l1", IMAGE, scalar=1.5)
    yield layer("hard_sigmoid", between(-4, 4, 3, 4))
    for kind in ["plus", "minus", "rminus", "mul", "div", "rdiv", "maximum", "minimum", "greater", "lesser"]:
        yield layer(f"_{kind}_scalar", between(0.2, 2, *IMAGE), scalar=0.75)
    for power in (0, 1, 2, 3):
        yield layer("_power_scalar", [[-2, 0, 0.5, 3]], scalar=power)
    for operator in ["elemwise_add", "elemwise_sub", "elemwise_mul", "elemwise_div", "_maximum", "_minimum"]:
        yield layer(operator, IMAGE, between(0.5, 2, *IMAGE))
        yield _on_itself(operator, between(0.5, 2, *IMAGE))
    for kind, other in product(
        ["add", "sub", "mul", "div", "maximum", "minimum", "lesser"], [IMAGE, (1, 8, 1, 1), (3, 1), (1,)]
    ):
        yield layer(f"broadcast_{kind}", IMAGE, between(0.5, 2, *other))
    for kind in ("add", "mul"):
        yield layer(f"broadcast_{kind}", (3, 1, 2), (1, 4, 2))
    yield layer("broadcast_power", between(0.5, 2, 3, 4), (1, 4))
    yield layer("broadcast_power", [[0, 0, 2]], Constant([[0, 2, 0]])).but("at zero")
    yield layer("broadcast_hypot", [[0, 3, 0]], [[0, 4, 2]]).but("of zeros", smooth=False)
    for count in (1, 2, 5):
        yield layer("add_n", *[IMAGE] * count)
    yield _on_itself("add_n", IMAGE, 3)
    yield layer("where", whole_numbers(2, 3, 4), (3, 4), (3, 4))
    yield layer("where", Constant([1, 0, 1]), (3, 4), (3, 4))


def _on_itself(operator: str, data: object, count: int = 2, **options: object) -> Case:
    case = layer(operator, *[data] * count, **options)
    return case.but("on itself", build=lambda same: case.build(*[same] * count), inputs={"data": data})


def reductions() -> Iterator[Case]:
    axes = [{}, {"axis": 1}, {"axis": (0, 2), "keepdims": True}, {"axis": 0, "exclude": True}, {"axis": -1}]
    for operator, options in product(["sum", "mean", "max", "min", "prod", "nansum", "nanprod"], axes):
        yield layer(operator, (2, 3, 2), **options)
    for operator in ("prod", "nanprod"):
        yield layer(operator, [[3, 0, 2], [0, 0, 5], [1, 2, 3]], axis=1).but("with zeros")
    for operator, options in product(["max", "min"], [{}, {"axis": 1}]):
        yield layer(operator, [[2, 2, 2], [1, 3, 3], [1, 1, 3]], **options).but("ties", ties=True)
    for order, options in product([1, 2], [{}, {"axis": 1}, {"axis": -1, "keepdims": True}]):
        yield layer("norm", (2, 3, 4), ord=order, **options)
    yield layer("norm", [[0, 0, 0], [1, 2, 2]], axis=1).but("of zeros", smooth=False)
    yield layer("norm", [[0, 1, -2]], ord=1, axis=1).but("of zeros", smooth=False)
    for transpose_a, transpose_b in product([False, True], repeat=2):
        yield layer("dot", (3, 3), (3, 3), transpose_a=transpose_a, transpose_b=transpose_b)
        yield layer("batch_dot", (2, 3, 3), (2, 3, 3), transpose_a=transpose_a, transpose_b=transpose_b)
    yield layer("dot", (2, 8, 4), (4, 2))
    yield layer("batch_dot", (2, 8, 3), (2, 3, 8))
    yield layer("dot", (4,), (4,))
    yield layer("batch_dot", (2, 2, 3, 4), (2, 2, 4, 2))
    yield _on_itself("dot", (3, 4), transpose_b=True)
    yield _on_itself("batch_dot", (2, 3, 4), transpose_b=True)


def half_precision() -> Iterator[Case]:
    """Sums whose result float16 can hold, though not all of their partial sums."""
    long, small = between(19, 21, 2, 4096), between(0.01, 0.02, 2, 4096)
    image = long.reshape(1, 2, 64, 64)
    cases = [layer("mean", long, axis=1), layer("mean", long), layer("sum", small, axis=1), layer("nansum", small)]
    cases += [layer("norm", long, axis=1), layer("norm", small, ord=1, axis=1), layer("L2Normalization", long)]
    cases += [layer(operator, small) for operator in ("softmax", "log_softmax", "softmin")]
    cases += [layer("LayerNorm", long), layer("LayerNorm", long.T, axis=0), layer("GroupNorm", image, num_groups=1)]
    cases += [layer("BatchNorm", image, fix_gamma=False), layer("_contrib_AdaptiveAvgPooling2D", image, output_size=1)]
    cases += [layer("sum", [[4e4, 4e4, -5e4]]), layer("SoftmaxOutput", small, Constant([0, 1]))]
    cases += [layer("LRN", image[..., :2], nsize=3), layer("SoftmaxActivation", small)]
    cases += [layer("Pooling", image, global_pool=True, pool_type="avg")]
    yield from (case.but("in float16", dtypes=("float16",)) for case in cases)


def indexing() -> Iterator[Case]:
    for axis, mode in product([0, 1, -1], ["clip", "wrap"]):
        yield layer("take", (3, 8, 3), Constant([[0, 2, 2], [-1, 5, 1]]), axis=axis, mode=mode)
    for axis, mode in product([0, 1, -1], ["clip", "wrap"]):
        yield layer("pick", (3, 3, 3), Constant([[0, 2, 2], [-1, 5, 1], [1, 1, 0]]), axis=axis, mode=mode)
    yield layer("pick", (4, 3), whole_numbers(3, 4), keepdims=True)
    yield layer("gather_nd", (3, 4, 2), Constant([[0, 2, 2, 0], [1, 3, 3, 1]]))
    yield layer("gather_nd", (3, 4), Constant([[0, -1, 2]]))
    yield layer("one_hot", whole_numbers(3, 2, 3), depth=3).but(dtypes=("float32",))
    for axis, ascending in product([0, -1], [True, False]):
        yield layer("sort", (3, 4), axis=axis, is_ascend=ascending)
        yield layer("topk", (3, 4), axis=axis, k=2, ret_typ="value", is_ascend=ascending)
        yield layer("argsort", (3, 4), axis=axis, is_ascend=ascending).but(differentiable=False, dtypes=("float32",))
    yield layer("sort", (2, 4)).but(compiles=False)
    yield layer("argmax", (3, 4), axis=1).but(differentiable=False)


def rearranging() -> Iterator[Case]:
    for shape in [(0, -1), (-3, -2), (0, -4, 2, -1, 0, 0), (4, 4, 2, 3), (1, 16, 2, 3), (2, 8, 6)]:
        yield layer("Reshape", IMAGE, shape=shape)
    yield layer("Reshape", IMAGE, shape=(-1, 0), reverse=True)
    yield layer("reshape_like", IMAGE, (8, 12))
    yield layer("Flatten", IMAGE)
    yield layer("expand_dims", IMAGE, axis=1)
    yield layer("squeeze", (2, 8, 1, 1), axis=(2, 3))
    yield layer("squeeze", (2, 8, 1, 3), axis=2)
    for axes in [(), (0, 2, 3, 1), (1, 0, 2, 3), (0, 1, 2, 3)]:
        yield layer("transpose", IMAGE, axes=axes)
    yield layer("transpose", (3, 4))
    yield layer("SwapAxis", IMAGE, dim1=1, dim2=3)
    yield layer("SwapAxis", IMAGE, dim1=1, dim2=1)
    yield layer("SwapAxis", IMAGE, dim1=-1, dim2=-3)
    for sizes in [(8, 8), (3, 5), (8, 4, 4), (16, 3), (8,)]:
        yield layer("Concat", *[(2, size, 3, 2) for size in sizes], dim=1)
    for axis in (0, 2, -1):
        yield layer("Concat", IMAGE, IMAGE, dim=axis)
        yield layer("stack", (2, 3), (2, 3), axis=axis)
    yield layer("Concat", (2, 3), (2, 4))
    yield layer("Concat", (2, 3, 3, 2), (2, 5, 3, 2), dim=-3)
    yield layer("Concat", (2, 3, 4), (2, 5, 4))
    yield _on_itself("Concat", IMAGE)
    for axis, count, squeeze in [(1, 2, False), (0, 2, True), (-1, 2, True), (1, 1, False)]:
        yield layer("SliceChannel", IMAGE, axis=axis, num_outputs=count, squeeze_axis=squeeze)
    for begin, end in [((0, 0), (2, 8)), ((1, 8), (2, 16)), ((0, 3, 1), (1, 11, -1)), ((None, -4), (None, None))]:
        yield layer("slice", (2, 16, 3, 2), begin=begin, end=end)
    yield layer("slice", IMAGE, begin=(None, 7, 0), end=(None, 0, 3), step=(1, -2, 2))
    for axis, begin, end in [(0, 1, None), (1, 2, 6), (-2, 0, -1)]:
        yield layer("slice_axis", IMAGE, axis=axis, begin=begin, end=end)
    yield layer("slice_like", IMAGE, (1, 1, 2, 1), axes=(2, 3))
    yield layer("slice_like", (3, 4), (2, 2))
    for axis in (None, 0, 1, -1):
        yield layer("repeat", (2, 3, 2), repeats=2, axis=axis)
    for repeats in [(2,), (2, 1, 3), (2, 1, 1, 2), (1, 1, 1)]:
        yield layer("tile", (2, 3, 2), reps=repeats)
    for axis in (1, (0, 2), -1):
        yield layer("reverse", IMAGE, axis=axis)
    yield layer("broadcast_axis", (2, 1, 3, 1), axis=(1, 3), size=(4, 2))
    yield layer("broadcast_to", (2, 1, 3), shape=(0, 4, 3))
    yield layer("broadcast_like", (2, 1, 3), (2, 4, 3))
    yield layer("depth_to_space", IMAGE, block_size=2)
    yield layer("space_to_depth", (2, 2, 4, 2), block_size=2)
    yield Case(
        "Cast there and back", lambda data: data.astype("float64").astype("float32"), {"data": IMAGE}, ["float32"]
    )
    yield Case(
        "_arange, _zeros and shape_array",
        lambda data: (
            data * mx.sym.arange(1, 3, repeat=2) + mx.sym.zeros(4) + data.shape_array().astype("float32").tile(4)
        ),
        {"data": np.arange(4)},
        ["float32"],
    )


TABLES = [elementwise, reductions, half_precision, indexing, rearranging]
