"""The audit's cases, and more for the operators and options that only the translation to PyTorch has to get right."""

from itertools import product

import mxnet as mx
import numpy as np
from audit import cases
from audit.case import Case, Constant, between, layer, whole_numbers

SINGLE = ("float32",)
HALVES = [[-2.5, -1.5, -0.5, -0.2, 0, 0.49999997, 0.5, 1.5, 2.5, 2.7]]


def values_only(*listed):
    return [case.but(differentiable=False, dtypes=SINGLE) for case in listed]


def from_nothing(name, build):
    return Case(name, lambda data: mx.sym.Group([build(), data * 1]), {"data": (1,)}, SINGLE, differentiable=False)


def elementwise():
    for operator in [
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "sinh",
        "cosh",
        "arcsinh",
        "arctanh",
        "expm1",
        "erfinv",
        "degrees",
        "radians",
    ]:
        yield layer(operator, between(-0.9, 0.9, 3, 4))
    for operator in ["log2", "log10", "arccosh", "gamma", "gammaln", "cbrt", "rcbrt"]:
        yield layer(operator, between(1.2, 3, 3, 4))
    yield from values_only(layer("gamma", [[-0.5, -1.5, -2.5]]), layer("cbrt", [[-8, 0, 27]]))
    for operator in [
        "round",
        "rint",
        "ceil",
        "floor",
        "trunc",
        "fix",
        "sign",
        "logical_not",
        "_contrib_round_ste",
        "_contrib_sign_ste",
    ]:
        yield layer(operator, HALVES)
    left, right = [[-2, 0, 0, 1, 3, 2.5]], [[-2, 0, 1, 0, -2, 4]]
    for kind in [
        "equal",
        "not_equal",
        "greater",
        "greater_equal",
        "lesser",
        "lesser_equal",
        "logical_and",
        "logical_or",
        "logical_xor",
    ]:
        yield from (layer(f"_{kind}", left, right), layer(f"broadcast_{kind}", left, [[0], [1]]))
        yield layer(f"_{kind}_scalar", left, scalar=0)
    for kind in ("maximum", "minimum"):
        yield layer(f"_{kind}", left, right).but("with ties")
        yield layer(f"broadcast_{kind}", left, [[0], [1]]).but("with ties")
        yield layer(f"_{kind}_scalar", left, scalar=0).but("with ties")
        yield from values_only(layer(f"_{kind}", [np.nan, 1], [1, np.nan]))
    for kind in ("mod", "hypot", "power"):
        yield layer(f"_{kind}", between(1, 5, 3, 4), between(0.5, 2, 12).reshape(3, 4))
        yield layer(f"broadcast_{kind}", between(1, 5, 3, 4), between(0.5, 2, 4))
        yield layer(f"_{kind}_scalar", between(1, 5, 3, 4), scalar=1.5)
    yield from values_only(layer("_mod", left, right), layer("_rmod_scalar", right, scalar=5))
    yield from values_only(layer("Activation", [[np.inf, -np.inf, 1]], act_type="relu"))
    yield layer("relu", left).but("at zero")
    yield layer("clip", left, a_min=0, a_max=3).but("at the bounds")
    yield layer("_rpower_scalar", (3, 4), scalar=2)
    yield layer("_identity_with_attr_like_rhs", (3, 4), Constant(np.ones((3, 4))))
    yield layer("cast_storage", (3, 4), stype="default")
    yield layer("_contrib_gradientmultiplier", (3, 4), scalar=-0.5)
    yield layer("_contrib_quadratic", (3, 4), a=1.5, b=2, c=3)
    yield layer("amp_cast", (3, 4), dtype="float32")
    yield layer("amp_multicast", (3, 4), (2,), num_outputs=2)


def integers():
    builds = {
        "arithmetic": lambda ids: ((ids + 1) * 3 - 20) / 4 + 100 / (ids + 1) + ids % 3,
        "comparison": lambda ids: (ids > 2) + mx.sym.clip(ids, 1, 3) + mx.sym.maximum(ids, 2),
        "reductions": lambda ids: mx.sym.Group([ids.sum(1), ids.max(1), ids.argmax(1), mx.sym.cumsum(ids, 1)]),
    }
    for name, build in builds.items():
        inputs = {"data": whole_numbers(9, 3, 4)}
        yield Case(f"int32 {name}", lambda x, f=build: f(x.astype("int32")), inputs, SINGLE, differentiable=False)


def windows():
    for kind, size in product(["max", "avg", "sum"], [4, 5]):  # PyTorch's own pooling refuses or drops these windows.
        yield layer("Pooling", (1, 2, size, size), kernel=(3, 3), pad=(2, 2), pool_type=kind)
    window = {"kernel": (2, 2), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"}
    yield from values_only(*(layer("Pooling", (1, 2, 5, 5), pool_type=kind, **window) for kind in ("max", "avg")))
    yield layer("Pooling", (2, 4, 4, 3), global_pool=True, pool_type="avg", layout="NHWC")
    yield layer("Pooling_v1", (2, 3, 5, 5), kernel=(2, 2), stride=(2, 2), pooling_convention="full")
    yield layer("Convolution_v1", (2, 3, 5, 5), kernel=(3, 3), num_filter=2, pad=(1, 1))
    yield layer("Convolution", (2, 3, 5), kernel=3, stride=2, num_filter=2, no_bias=1)
    yield layer("FullyConnected", (4,), num_hidden=3)
    yield layer("BatchNorm", (1, 3), fix_gamma=False).but("of one row")
    yield from values_only(layer("BatchNorm", (4, 3, 2), fix_gamma=False, output_mean_var=True))
    yield from values_only(layer("LayerNorm", (4, 3), output_mean_var=True))
    yield from values_only(layer("GroupNorm", (2, 4, 3), num_groups=2, output_mean_var=True))
    yield layer("softmax", (3, 4), dtype="float64")
    yield layer("im2col", (2, 3, 6, 5), kernel=(3, 2), stride=(2, 1), pad=(1, 0), dilate=(2, 2))


def heads():
    for normalization, shape in product(["null", "batch", "valid"], [(4, 3), (2, 3, 2)]):
        yield layer("MakeLoss", shape, normalization=normalization, grad_scale=2, valid_thresh=0.1)
    yield layer("make_loss", (4, 3))
    yield layer("SoftmaxOutput", (4, 3), whole_numbers(3, 4), normalization="valid", ignore_label=1)
    yield layer("LinearRegressionOutput", (4, 1), Constant(between(0, 1, 4)))
    for linear in (False, True):
        options = {"use_linear": linear, "margin": 0.7, "regularization_coefficient": 2}
        yield layer("SVMOutput", (4, 3), whole_numbers(3, 4), **options)


def tensors():
    yield from (layer("sum", (4,), axis=0), layer("sum", (4,), axis=0, exclude=True), layer("mean", (2, 3), keepdims=1))
    yield from (layer("moments", (2, 3, 4), axes=(0, 2)), layer("moments", (2, 3), axes=(1,), keepdims=True))
    yield from (layer("cumsum", (2, 3), axis=1), layer("cumsum", (2, 3)))
    for operator, options in product(["argmax", "argmin"], [{"axis": 0}, {"axis": -1, "keepdims": True}]):
        yield from values_only(layer(operator, (3, 4), **options), layer(operator, (4,), **options))
    yield from values_only(layer("argmax_channel", (3, 4)), layer("argsort", [[1, 2, 1, 2, 0]], is_ascend=False))
    for kind in ("indices", "mask", "both"):
        yield from values_only(layer("topk", (3, 5), k=2, ret_typ=kind))
    yield layer("dot", (2, 3, 4), (5, 2), transpose_a=True, transpose_b=True)
    yield layer("linalg_gemm2", (2, 3, 4), (2, 5, 4), transpose_b=True, alpha=2)
    yield layer("linalg_gemm2", (3, 2, 4), (4, 2, 5), axis=0)
    yield layer("linalg_gemm", (4, 3), (4, 5), (3, 5), transpose_a=True, alpha=2, beta=3)
    yield from (layer("linalg_syrk", (2, 3, 4), transpose=flag, alpha=2) for flag in (False, True))
    definite = np.eye(3) * 2 + between(0, 0.3, 2, 3, 3) + between(0, 0.3, 2, 3, 3).swapaxes(1, 2)
    for operator in ("potrf", "inverse", "det", "sumlogdiag"):
        yield from (layer(f"linalg_{operator}", definite), layer(f"linalg_{operator}", definite[0]))
    for operator, lower, flipped, right in product(["linalg_trmm", "linalg_trsm"], *[[True, False]] * 3):
        matrix = np.tril(definite) if lower else np.triu(definite)
        yield layer(operator, matrix, (2, 3, 3), lower=lower, transpose=flipped, rightside=right, alpha=2)
    yield from (layer("linalg_extractdiag", (2, 3, 3), offset=1), layer("linalg_makediag", (2, 3), offset=-1))
    yield layer("_contrib_interleaved_matmul_selfatt_qk", (3, 2, 24), heads=2)
    yield layer("_contrib_interleaved_matmul_selfatt_valatt", (3, 2, 24), (4, 3, 3), heads=2)
    yield layer("_contrib_interleaved_matmul_encdec_qk", (3, 2, 8), (5, 2, 16), heads=2)
    yield layer("_contrib_interleaved_matmul_encdec_valatt", (5, 2, 16), (4, 3, 5), heads=2)

    for shape in [(-1, 0, 0), (2, -4, 1, 3, -2), (-4, -1, 2, -3), (-2, 1, 1)]:
        yield layer("Reshape", (2, 3, 4), shape=shape)
    yield layer("Reshape", (2, 3, 4), shape=(-4, 1, 2, -3), reverse=False)
    yield layer("Reshape", (2, 3, 4), shape=(0, -3), reverse=True)
    yield layer("Reshape", (2, 3, 4), target_shape=(0, 4))
    yield layer("Reshape", (2, 3, 4), target_shape=(7, 0), keep_highest=True)
    yield layer("reshape_like", (6, 4), Constant(np.ones((2, 3, 5))), lhs_end=1, rhs_begin=0, rhs_end=-1)
    yield from (layer("squeeze", (1, 3, 1)), layer("squeeze", (1, 1)), layer("Flatten", (3,)))
    yield layer("slice", (5, 4), begin=(None, -1), end=(None, -4), step=(-1, -2))
    yield layer("broadcast_like", (1, 3), Constant(np.ones((2, 5))), lhs_axes=(0,), rhs_axes=(1,))
    yield layer("_split_v2", (2, 6), indices=(0, 1, 4), axis=1)
    yield layer("_split_v2", (2, 6), indices=(), sections=2, axis=0, squeeze_axis=True)
    yield from (layer("diag", (3,), k=1), layer("diag", (3, 4), k=-1), layer("diag", (2, 3, 4), axis1=2, axis2=0))
    yield layer("pick", (4,), Constant([2]))
    yield layer("scatter_nd", (2, 3), Constant([[2, 0]]), shape=(4, 3))
    yield layer("_contrib_index_copy", (4, 3), Constant([2, 0]), (2, 3))
    yield from values_only(
        Case(
            "batch_take", lambda x, i: mx.sym.batch_take(x, i.astype("int32")), {"x": (3, 4), "i": Constant([3, 0, 1])}
        ),
        layer("_contrib_index_array", (2, 3, 2), axes=(2, 0)),
        layer("one_hot", Constant([0, 2, -1, 5]), depth=3, on_value=0.9, off_value=0.05),
        layer("size_array", (2, 3)),
        layer("_contrib_arange_like", (2, 3), start=1, step=0.5),
        layer("_contrib_arange_like", (2, 3), axis=-1),
    )
    yield from_nothing("ones", lambda: mx.sym.ones((2, 3), dtype="int32"))
    yield from_nothing("full", lambda: mx.sym.full((2, 3), -1.5))
    yield from_nothing("eye", lambda: mx.sym.eye(3, 4, 1))
    yield from_nothing("arange", lambda: mx.sym.Group([mx.sym.arange(5), mx.sym.arange(3, 0, -0.7)]))
    yield from_nothing("linspace", lambda: mx.sym.Group([mx.sym.linspace(1, 2, 4, end) for end in (True, False)]))
    yield Case("arange of open length", lambda x: x * mx.sym.arange(2, infer_range=True), {"x": (4,)}, SINGLE)
    yield Case("ones of open shape", lambda x: x + mx.sym.ones((0, 3)), {"x": (4, 3)}, SINGLE)


def images():
    image = (2, 3, 4, 5)
    for mode in ("to_even_down", "to_even_up", "to_odd_down", "to_odd_up"):
        yield layer("_contrib_BilinearResize2D", image, mode=mode)
    yield layer("_contrib_BilinearResize2D", image, mode="odd_scale", scale_height=1.5, scale_width=2)
    yield layer("_contrib_BilinearResize2D", (1, 1, 100, 10), scale_height=0.29, scale_width=0.7)
    yield from values_only(Case("to_tensor", mx.sym.image.to_tensor, {"data": between(0, 255, 2, 4, 5, 3)}))
    yield Case("normalize", lambda data: mx.sym.image.normalize(data, (1, 2, 3), 2), {"data": image}, SINGLE)
    for shape in (2, 5, 6, 3), (5, 6, 1):
        yield layer("_image_crop", shape, x=1, y=2, width=4, height=3)
    yield layer("GridGenerator", (2, 6), transform_type="affine", target_shape=(3, 4))
    yield layer("GridGenerator", (2, 2, 3, 4), transform_type="warp")
    yield layer("BilinearSampler", image, (2, 2, 3, 4))
    options = {"target_shape": (3, 4), "transform_type": "affine", "sampler_type": "bilinear"}
    yield layer("SpatialTransformer", image, between(-0.3, 0.3, 2, 6), **options)
    regions = Constant([[0, 1, 1, 8, 9], [1, 0.5, 2, 4, 3], [1, -3, -2, 15, 14], [0, -90, -70, 120, 200]])
    yield layer("ROIPooling", (2, 3, 6, 5), regions, pooled_size=(2, 3), spatial_scale=0.5)
    yield layer("_contrib_ROIAlign", (2, 3, 6, 5), regions, pooled_size=(2, 3), spatial_scale=0.5).but("far outside")
    yield layer("_contrib_ROIAlign", (2, 12, 6, 5), regions, pooled_size=(2, 3), spatial_scale=1, position_sensitive=1)
    for size in (2, 4):
        options = {"spatial_scale": 0.5, "output_dim": 3, "pooled_size": size, "group_size": 2}
        yield layer("_contrib_PSROIPooling", (2, 12, 6, 5), regions, **options)
    options = {"spatial_scale": 0.5, "output_dim": 3, "pooled_size": 2, "group_size": 2, "trans_std": 0.1}
    yield layer("_contrib_DeformablePSROIPooling", (2, 12, 6, 5), regions, (4, 2, 2, 2), **options)
    for groups, no_bias in [(1, False), (2, True)]:
        options = {"kernel": (3, 2), "stride": (2, 1), "pad": (1, 0), "dilate": (1, 2), "num_filter": 4}
        options |= {"num_group": groups, "num_deformable_group": groups, "no_bias": no_bias}
        data, offset, mask = (2, 4, 5, 6), (2, 12 * groups, 3, 4), (2, 6 * groups, 3, 4)
        yield layer("_contrib_DeformableConvolution", data, offset, **options)
        # MXNet has no backward pass for this one on a CPU.
        yield from values_only(layer("_contrib_ModulatedDeformableConvolution", data, offset, mask, **options))


def boxes():
    random = np.random.default_rng(0)
    starts = random.uniform(0, 0.4, (2, 12, 2))
    corners = np.concatenate([starts, starts + random.uniform(0.3, 0.6, (2, 12, 2))], 2)
    rows = np.concatenate([random.integers(3, size=(2, 12, 1)), random.uniform(size=(2, 12, 1)), corners], 2)
    yield layer("_contrib_box_nms", rows, id_index=0, background_id=1, overlap_thresh=0.3)
    labels = np.concatenate([rows[:, :3, :1], corners[::-1, :3]], 2)
    yield from values_only(
        layer("_contrib_box_nms", rows[0], in_format="center", valid_thresh=0.3, topk=20),
        layer("_contrib_box_nms", rows, out_format="center"),
        layer("_contrib_box_nms", rows, valid_thresh=2),
        layer("_contrib_box_iou", corners, corners[0, :3]),
        layer("_contrib_box_iou", corners[0], corners[1], format="center"),
        layer("_contrib_box_decode", (2, 12, 4), corners[:1], std0=0.1, std2=0.5, clip=0.2, format="corner"),
        layer("_contrib_box_decode", (2, 12, 4), corners[:1]),
        layer("_contrib_box_encode", (2, 12), whole_numbers(3, 2, 12), corners, corners[:, :3], (4,), [1, 2, 3, 4]),
        layer("_contrib_MultiBoxDetection", between(0, 1, 2, 3, 12), (2, 48), corners[:1], threshold=0.6, nms_topk=3),
        layer("_contrib_MultiBoxDetection", between(0, 1, 2, 3, 12), (2, 48), corners[:1], nms_threshold=-1, clip=0),
        layer("_contrib_MultiBoxTarget", corners[:1], labels, (2, 4, 12), negative_mining_ratio=3),
        layer("_contrib_bipartite_matching", between(0, 1, 3, 4), threshold=0.1),
    )
    options = {"scales": (2,), "ratios": (0.5, 1), "rpn_pre_nms_top_n": 12, "rpn_post_nms_top_n": 4, "rpn_min_size": 2}
    for operator in ("_contrib_Proposal", "_contrib_MultiProposal"):
        yield from values_only(layer(operator, between(0, 1, 1, 4, 3, 3), (1, 8, 3, 3), [[48, 48, 1]], **options))


def all_cases():
    tables = [elementwise, integers, windows, heads, tensors, images, boxes]
    return [case for case in cases.all_cases() if case.bindable and not case.refused] + [
        case for table in tables for case in table()
    ]
