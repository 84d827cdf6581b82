"""Each ONNX translation, against `Session.predict`: a sample of the audit's cases, and the operators that it lacks."""

import mxnet as mx
import numpy as np
import pytest
from audit.case import Case, Constant, between, layer, whole_numbers
from audit.cases import all_cases
from check_onnx import check_case

from mxtrain.exporters.onnx.model import OPERATORS

HALVES = [[-2.5, -1.5, -0.5, -0.2, 0, 0.5, 1.5, 2.7]]
SMALL = np.random.default_rng(0).integers(-2, 3, (3, 4))
IMAGE = (2, 3, 6, 5)
REGIONS = Constant([[0, 0, 0, 8, 9], [1, 2.5, 1, 7, 12], [1, 3, 3, 3.5, 3.5]])


def boxes(*shape):
    """Rows of (class, score, corners), with much overlap, equal scores, and some boxes inverted."""
    random = np.random.default_rng(1)
    corner = random.uniform(-0.1, 0.4, (*shape, 2))
    classes, scores = random.integers(-1, 3, (*shape, 1)), random.integers(-1, 12, (*shape, 1)) / 12
    return np.concatenate([classes, scores, corner, corner + random.uniform(-0.1, 0.8, (*shape, 2))], -1)


def elementwise():
    for operator in ("round", "rint", "fix", "trunc", "ceil", "floor", "sign", "logical_not", "cbrt", "degrees"):
        yield layer(operator, HALVES)
    for operator in ("sin", "cosh", "arctan", "arctanh", "log2", "log10", "rcbrt", "radians"):
        yield layer(operator, between(0.1, 0.9, 2, 3))
    for operator in ("log1p", "expm1"):
        yield layer(operator, between(-1e-6, 1e-6, 2, 3))
    for kind in ("mod", "hypot", "equal", "not_equal", "greater_equal", "logical_xor"):
        yield layer(f"broadcast_{kind}", SMALL, SMALL[:1])
        yield layer(f"_{kind}_scalar", SMALL, scalar=-2)
    yield layer("_rpower_scalar", (2, 3), scalar=2)
    yield layer("_rmod_scalar", SMALL, scalar=3)
    yield layer("_contrib_quadratic", (2, 3), a=1, b=2, c=3)
    yield layer("clip", (2, 3), a_min=0, a_max=float("inf"))
    for operator in ("_mul_scalar", "_div_scalar", "_greater_scalar"):
        yield layer(operator, SMALL * 3, scalar=2).but("of integers", dtypes=["int32"])
    yield layer("broadcast_div", SMALL * 3, [[2]]).but("of integers", dtypes=["int32"])


def tensors():
    for axis in (None, 1):
        yield layer("argmin", (2, 3, 4), axis=axis, keepdims=True)
        yield layer("cumsum", (2, 3), axis=axis)
    yield layer("argmax_channel", (2, 3))
    yield layer("moments", (2, 3, 4), axes=(0, 2))
    for kind in ("indices", "both", "mask"):
        yield layer("topk", (2, 5, 3), k=2, axis=1, ret_typ=kind)
    yield layer("dot", (3, 2, 4), (5, 2, 3), transpose_a=True, transpose_b=True)
    yield layer("linalg_gemm2", (3, 2, 4), (5, 2, 4), transpose_b=True, alpha=2, axis=0)
    yield layer("linalg_gemm", (2, 3, 4), (2, 3, 5), (2, 4, 5), transpose_a=True, beta=0.5)
    yield layer("batch_take", (3, 4), whole_numbers(4, 3)).but(
        build=lambda data, index: mx.sym.batch_take(data, index.astype("int32"))
    )
    yield layer("scatter_nd", (2, 3), Constant([[3, 1]]), shape=(4, 3))
    yield layer("one_hot", Constant([0, -1, 3, 2]), depth=3, on_value=2, off_value=-1)
    yield layer("Reshape", (2, 3, 4), target_shape=(0, 6))
    yield layer("Reshape", (2, 3, 4), target_shape=(0, 0), keep_highest=True)
    yield layer("_split_v2", (2, 6), indices=(0, 1, 4), axis=1)
    yield layer("_split_v2", (2, 3), indices=(), sections=3, axis=1, squeeze_axis=True)
    yield layer("slice", (3, 4), begin=(None, None), end=(None, None), step=(None, -1))
    yield layer("slice", (3, 4), begin=1, end=2)
    yield layer("Crop", IMAGE, h_w=(3, 2), center_crop=True)
    yield layer("_image_crop", (2, 5, 6, 3), x=1, y=2, width=4, height=3)
    yield layer("_contrib_arange_like", (2, 3), start=1, step=0.5)
    yield layer("_contrib_arange_like", (2, 3), axis=0)
    yield layer("size_array", (2, 3))
    yield layer("amp_cast", (2, 3), dtype="float32").but(dtypes=["float16"])
    sources = {
        "arange to an end": lambda: mx.sym.arange(3),
        "arange of an inferred length": lambda: mx.sym.arange(2, infer_range=True),
        "linspace": lambda: mx.sym.linspace(1, 2, 3),
        "full": lambda: mx.sym.full(3, 2.5),
        "eye": lambda: mx.sym.eye(3, k=1).sum(0),
    }
    for name, source in sources.items():
        yield Case(name, lambda data, source=source: data + source(), {"data": (3,)})


def layers():
    yield layer("Convolution_v1", IMAGE, kernel=(3, 3), num_filter=2)
    yield layer("Pooling_v1", IMAGE, kernel=(2, 2), stride=(2, 2), pool_type="avg")
    same = layer("Pooling", (2, 3, 7), kernel=(3,), stride=(2,), pad=(0, 0, 0), pooling_convention="same")
    yield same.but(dtypes=["float64"])  # oneDNN can't do it.
    yield layer("Convolution", IMAGE, kernel="[3L, 2L]", stride="[2,1]", num_filter=2, no_bias="true")
    yield layer("GridGenerator", (2, 2, 3, 4), transform_type="warp")
    options = {"transform_type": "affine", "sampler_type": "bilinear"}
    yield layer("SpatialTransformer", IMAGE, (2, 6), target_shape=(3, 4), **options)
    yield layer("_contrib_interleaved_matmul_selfatt_qk", (4, 2, 18), heads=2)
    yield layer("_contrib_interleaved_matmul_selfatt_valatt", (4, 2, 18), (4, 4, 4), heads=2)
    yield layer("_contrib_interleaved_matmul_encdec_qk", (4, 2, 6), (5, 2, 12), heads=2)
    yield layer("_contrib_interleaved_matmul_encdec_valatt", (5, 2, 12), (4, 4, 5), heads=2)


def detection():
    for options in (
        {},
        {"id_index": 0, "overlap_thresh": 0.2},
        {"id_index": 0, "force_suppress": True, "topk": 9, "valid_thresh": 0.3, "overlap_thresh": 0.2},
        {"id_index": 0, "background_id": 1, "in_format": "center"},
        {"out_format": "center", "topk": 50},
        {"id_index": 0, "valid_thresh": 2},
    ):
        yield layer("_contrib_box_nms", boxes(2, 30), **options)
    yield layer("_contrib_box_nms", boxes(20))
    yield layer("_contrib_box_nms", boxes(2, 2, 10)[..., 1:], score_index=0, coord_start=1)
    anchors = boxes(1, 30)[..., 2:]
    for options in (
        {},
        {"nms_topk": 8, "threshold": 0.6},
        {"force_suppress": True, "clip": False},
        {"nms_threshold": 0},
    ):
        yield layer("_contrib_MultiBoxDetection", between(0, 1, 2, 4, 30), (2, 120), anchors, **options)
    yield layer("_contrib_MultiBoxPrior", IMAGE, sizes=(0.2, 0.9), ratios=(1, 2), clip=True)
    for kind in ("corner", "center"):
        yield layer("_contrib_box_decode", (2, 30, 4), anchors, std0=0.1, std3=0.5, clip=0.4, format=kind)
        yield layer("_contrib_box_iou", boxes(2, 3)[..., 2:], boxes(5)[..., 2:], format=kind)
    for options in ({}, {"sample_ratio": 2}, {"aligned": True}):
        yield layer("_contrib_ROIAlign", IMAGE, REGIONS, pooled_size=(2, 3), spatial_scale=0.5, **options)
    yield layer("ROIPooling", IMAGE, REGIONS, pooled_size=(2, 3), spatial_scale=0.5)


@pytest.mark.parametrize("case", [*elementwise(), *tensors(), *layers(), *detection()], ids=lambda case: case.name)
def test_operators_beyond_the_audit(tmp_path, case):
    verdict, grounds = check_case(case, tmp_path / "net.onnx")
    assert verdict == "right", grounds


def test_a_sample_of_the_audit(tmp_path):
    """`scripts/check_onnx.py operators` runs them all."""
    verdicts = {case.name: check_case(case, tmp_path / "net.onnx") for case in list(all_cases())[::17]}
    assert not {name: grounds for name, (verdict, grounds) in verdicts.items() if verdict == "WRONG"}
    assert sum(verdict == "right" for verdict, _ in verdicts.values()) > 0.8 * len(verdicts)


def test_every_operator_of_mxnets_own_exporter_has_a_translation():
    others = {"null", "identity", "sum_axis"}  # A variable, and other names of `_copy` and `sum`
    heads = {"SoftmaxOutput", "LogisticRegressionOutput", "MakeLoss"}
    assert set(mx.onnx.get_operator_support(13)) - OPERATORS.keys() == others | heads
