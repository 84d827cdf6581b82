"""Anchors, boxes and regions. Outputs keep MXNet's fixed sizes, with -1 in the rows that hold no detection."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mxtrain.exporters.onnx.builder import Layer, Operand, Translation, Value


def _halves(layer: Layer, boxes: Value) -> list[Value]:
    return layer.ops("Split", 2, boxes, axis=-1)


def _to_corners(layer: Layer, centres: Value, sizes: Value) -> Value:
    half = layer.op("Mul", sizes, 0.5)
    return layer.op("Concat", layer.op("Sub", centres, half), layer.op("Add", centres, half), axis=-1)


def _to_centres(layer: Layer, boxes: Value) -> list[Value]:
    low, high = _halves(layer, boxes)
    return [layer.op("Mul", layer.op("Add", low, high), 0.5), layer.op("Sub", high, low)]


def _decoded(layer: Layer, offsets: Value, anchors: list[Value], scales: list[float], limit: float = 0) -> Value:
    """The corners of boxes that are given as offsets from anchors, which come as centres and sizes."""
    shifts, growths = _halves(layer, layer.op("Mul", offsets, np.array(scales, layer.dtype)))
    if limit > 0:
        growths = layer.op("Min", growths, limit)
    centres = layer.op("Add", layer.op("Mul", shifts, anchors[1]), anchors[0])
    return _to_corners(layer, centres, layer.op("Mul", layer.op("Exp", growths), anchors[1]))


def _multibox_prior(layer: Layer) -> Value:
    """For each pixel, a box of each size with the first ratio, and then one of the first size for each other ratio."""
    sizes, ratios = layer.entries("sizes"), layer.entries("ratios")
    steps, offsets = layer.entries("steps"), layer.entries("offsets")
    extents = [layer.cast(layer.length(axis), layer.dtype) for axis in (2, 3)]
    centres = []
    for index, shape in enumerate(([-1, 1, 1, 1], [1, -1, 1, 1])):
        step = steps[index] if min(steps) > 0 else layer.op("Reciprocal", extents[index])
        pixels = layer.op("Add", layer.positions(layer.length(2 + index), layer.dtype), offsets[index])
        centres.append(layer.op("Reshape", layer.op("Mul", pixels, step), shape))
    kinds = np.array([(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]])
    widths = np.outer(kinds[:, 0] * kinds[:, 1] ** 0.5, [-0.5, 0, 0.5, 0]).astype(layer.dtype)
    heights = np.outer(kinds[:, 0] / kinds[:, 1] ** 0.5, [0, -0.5, 0, 0.5]).astype(layer.dtype)
    is_x = np.array([1, 0, 1, 0], layer.dtype)
    xs = layer.op("Add", layer.op("Mul", centres[1], is_x), layer.op("Mul", widths, layer.op("Div", *extents)))
    ys = layer.op("Add", layer.op("Mul", centres[0], 1 - is_x), heights)
    anchors = layer.op("Reshape", layer.op("Add", xs, ys), [1, -1, 4])
    return layer.op("Clip", anchors, 0, 1) if layer.option("clip") else anchors


def _box_decode(layer: Layer) -> Value:
    read = _to_centres if layer.option("format") == "corner" else _halves
    scales = [layer.number(f"std{index}") for index in range(4)]
    return _decoded(layer, layer.x, read(layer, layer.inputs[1]), scales, layer.number("clip"))


def _box_iou(layer: Layer) -> Value:
    corners, areas = [], []
    for boxes, shape in zip(layer.inputs, ([-1, 1, 4], [1, -1, 4])):
        boxes = layer.op("Reshape", boxes, shape)
        if layer.option("format") == "center":
            boxes = _to_corners(layer, *_halves(layer, boxes))
        corners.append(_halves(layer, boxes))
        areas.append(_area(layer, *corners[-1]))
    lows, highs = zip(*corners)
    shared = _area(layer, layer.op("Max", *lows), layer.op("Min", *highs))
    ratio = layer.op("Div", shared, layer.op("Sub", layer.op("Add", *areas), shared))
    return layer.reshaped(layer.op("Where", layer.op("Greater", shared, 0), ratio, 0))


def _area(layer: Layer, low: Value, high: Value) -> Value:
    return layer.op("ReduceProd", layer.op("Relu", layer.op("Sub", high, low)), axes=[-1])


# From here on, a table of boxes has the shape (batch, boxes, columns). Its scores, classes and masks have one column.


def _column(layer: Layer, table: Value, index: int) -> Value:
    return layer.slice(table, 2, index, index + 1)


def _best(layer: Layer, table: Value, valid: Value, scores: Operand, count: Value) -> tuple[Value, Value]:
    """The `count` rows of highest score, valid ones first and equal ones in their order, and which are valid."""
    keys, order = layer.ops("TopK", 2, layer.op("Where", valid, scores, -np.inf), count, axis=1)
    return layer.op("GatherND", table, order, batch_dims=1), layer.op("Greater", keys, -np.inf)


def _survivors(
    layer: Layer, corners: Value, valid: Value, classes: Value | None, count: Value, overlap: float
) -> Value:
    """Which of `count` boxes, sorted by score, overlap by no more than `overlap` with a better one of their class."""
    low, high = _halves(layer, layer.cast(corners, np.float32))
    boxes = layer.op("Concat", low, layer.op("Max", low, high), axis=2)  # An inverted box is empty. ONNX would flip it.
    members = valid
    if classes is not None:  # ONNX takes a column of scores for each class.
        ids = layer.op("Where", valid, layer.cast(classes, np.int64), np.array(0))
        first, last = (layer.op(kind, ids, keepdims=0) for kind in ("ReduceMin", "ReduceMax"))
        known = layer.op("Range", first, layer.op("Add", last, np.array(1)), np.array(1))
        members = layer.op("And", valid, layer.op("Equal", ids, known))
    ranks = layer.cast(layer.op("Sub", count, layer.positions(count)), np.float32)
    scores = layer.op("Mul", layer.cast(layer.op("Transpose", members, perm=[0, 2, 1]), np.float32), ranks)
    thresholds = np.array([min(overlap, 1)], np.float32), np.array([0.5], np.float32)
    chosen = layer.op("NonMaxSuppression", boxes, scores, count, *thresholds)  # Rows of (batch, class, box)
    places = layer.op("Gather", chosen, [0, 2], axis=1)
    nothing = layer.op("Expand", 0, layer.op("Shape", valid))
    ones = layer.op("Expand", 1, layer.op("Shape", layer.slice(chosen, 1, 0, 1)))
    return layer.cast(layer.op("ScatterND", nothing, places, ones), bool)


def _filled_up(layer: Layer, table: Value, count: Value, total: Value) -> Value:
    """Add rows of -1 to a table of `count` rows."""
    return layer.op("Pad", table, layer.op("Mul", layer.op("Sub", total, count), [0, 0, 0, 0, 1, 0]), -1)


def _box_nms(layer: Layer) -> Value:
    total, topk = layer.length(-2), layer.option("topk")
    count = total if topk < 0 else layer.op("Min", total, [topk])
    start, id_index = layer.option("coord_start"), layer.option("id_index")
    overlap, centred = layer.number("overlap_thresh"), layer.option("in_format") == "center"
    if not topk:
        return layer.x
    if overlap < 0:
        layer.refuse("a negative overlap_thresh")
    table = layer.op("Reshape", layer.x, layer.op("Concat", [-1], total, layer.length(-1), axis=0))
    scores = _column(layer, table, layer.option("score_index"))
    valid = layer.op("Greater", scores, layer.number("valid_thresh"))
    if id_index >= 0:
        background = layer.op("Equal", _column(layer, table, id_index), layer.number("background_id"))
        valid = layer.op("And", valid, layer.op("Not", background))
    table, valid = _best(layer, table, valid, scores, count)

    boxes = layer.slice(table, 2, start, start + 4)
    corners = _to_corners(layer, *_halves(layer, boxes)) if centred else boxes
    classes = _column(layer, table, id_index) if id_index >= 0 and not layer.option("force_suppress") else None
    kept = _survivors(layer, corners, valid, classes, count, overlap)
    if centred != (layer.option("out_format") == "center"):
        other = corners if centred else layer.op("Concat", *_to_centres(layer, boxes), axis=2)
        # MXNet takes a box whose first coordinate is negative for an empty row, and leaves it as it is.
        boxes = layer.op("Where", layer.op("Less", _column(layer, boxes, 0), 0), boxes, other)
        table = layer.op("Concat", layer.slice(table, 2, 0, start), boxes, layer.slice(table, 2, start + 4), axis=2)
    table, kept = _best(layer, table, kept, 0, count)
    return layer.reshaped(_filled_up(layer, layer.op("Where", kept, table, -1), count, total))


def _multibox_detection(layer: Layer) -> Value:
    """Rows of (class, score, corners). A suppressed row gets the class -1, and keeps its place and its other values."""
    probabilities, offsets, anchors = layer.inputs
    total = layer.length(2)
    objects = layer.op("Transpose", layer.slice(probabilities, 1, 1), perm=[0, 2, 1])  # Class 0 is the background.
    classes, scores = (
        layer.cast(layer.op("ArgMax", objects, axis=2), layer.dtype),
        layer.op("ReduceMax", objects, axes=[2]),
    )
    variances = layer.entries("variances")
    corners = _decoded(layer, layer.op("Reshape", offsets, [0, -1, 4]), _to_centres(layer, anchors), variances)
    if layer.option("clip"):
        corners = layer.op("Clip", corners, 0, 1)
    table = layer.op("Concat", classes, scores, corners, axis=2)
    table, valid = _best(layer, table, layer.op("GreaterOrEqual", scores, layer.number("threshold")), 0, total)

    overlap = layer.number("nms_threshold")
    if 0 < overlap <= 1:
        count = layer.op("Min", total, [layer.option("nms_topk")]) if layer.option("nms_topk") > 0 else total
        best, contending = _best(layer, table, valid, _column(layer, table, 1), count)
        classes = _column(layer, best, 0)
        just_below = float(np.nextafter(np.float32(overlap), np.float32(0)))  # Here an equal overlap suppresses too.
        groups = None if layer.option("force_suppress") else classes
        kept = _survivors(layer, layer.slice(best, 2, 2), contending, groups, count, just_below)
        classes = _filled_up(layer, layer.op("Where", kept, classes, -1), count, total)
        table = layer.op("Concat", best, layer.op("Slice", table, count, total, [1]), axis=1)
        table = layer.op("Concat", classes, layer.slice(table, 2, 1), axis=2)
    return layer.op("Where", valid, table, -1)


def _roi_align(layer: Layer) -> Value:
    if layer.option("position_sensitive"):
        layer.refuse("position_sensitive=True")
    height, width = layer.entries("pooled_size")
    attributes: dict[str, object] = {"spatial_scale": layer.number("spatial_scale")}
    attributes["sampling_ratio"] = max(layer.option("sample_ratio"), 0)
    if layer.builder.opset >= 16:
        attributes["coordinate_transformation_mode"] = "half_pixel" if layer.option("aligned") else "output_half_pixel"
    images = layer.cast(layer.op("Gather", layer.inputs[1], np.array(0), axis=1), np.int64)
    boxes, real_images = layer.slice(layer.inputs[1], 1, 1), layer.op("Max", images, [0])
    pooled = layer.op("RoiAlign", layer.x, boxes, real_images, output_height=height, output_width=width, **attributes)
    padding = layer.op("Unsqueeze", layer.op("Less", images, [0]), [1, 2, 3])  # A region of image -1 gives zeros.
    return layer.op("Where", padding, 0, pooled)


def _roi_pooling(layer: Layer) -> Value:
    shape, scale = layer.entries("pooled_size"), layer.number("spatial_scale")
    return layer.op("MaxRoiPool", *layer.inputs, pooled_shape=shape, spatial_scale=scale)


OPERATORS: Mapping[str, Translation] = {
    "_contrib_MultiBoxPrior": _multibox_prior,
    "_contrib_MultiBoxDetection": _multibox_detection,
    "_contrib_box_decode": _box_decode,
    "_contrib_box_iou": _box_iou,
    "_contrib_box_nms": _box_nms,
    "_contrib_ROIAlign": _roi_align,
    "ROIPooling": _roi_pooling,
}
