"""Boxes: anchors, overlaps, coding and non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from mxtrain.backends.torch.operators.dtypes import widened
from mxtrain.backends.torch.operators.shaping import constant
from mxtrain.backends.torch.registry import Operator


def to_corners(boxes: Tensor, format: str = "center") -> Tensor:
    if format == "corner":
        return boxes
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def to_centers(boxes: Tensor, format: str = "corner") -> Tensor:
    if format == "center":
        return boxes
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def box_area(starts: Tensor, ends: Tensor) -> Tensor:
    sides = (ends - starts).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def overlap(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Intersection over union, of corner boxes that broadcast."""
    shared = box_area(torch.maximum(lhs[..., :2], rhs[..., :2]), torch.minimum(lhs[..., 2:], rhs[..., 2:]))
    union = box_area(lhs[..., :2], lhs[..., 2:]) + box_area(rhs[..., :2], rhs[..., 2:]) - shared
    return torch.where(shared > 0, shared / union, 0)


def box_iou(lhs: Tensor, rhs: Tensor, *, format: str = "corner") -> Tensor:
    lhs = lhs.reshape(*lhs.shape[:-1], *[1] * (rhs.ndim - 1), 4)
    return overlap(to_corners(lhs, format), to_corners(rhs, format)).detach()


def box_decode(
    data: Tensor,
    anchors: Tensor,
    *,
    std0: float = 1.0,
    std1: float = 1.0,
    std2: float = 1.0,
    std3: float = 1.0,
    clip: float = -1.0,
    format: str = "center",
) -> Tensor:
    data, anchors = widened(data.detach()), to_centers(anchors.detach(), format)
    shifts, growth = (data * constant([std0, std1, std2, std3], data.dtype, data.device)).split(2, -1)
    growth = growth.clamp(max=clip) if clip > 0 else growth
    return to_corners(torch.cat([shifts * anchors[..., 2:] + anchors[..., :2], growth.exp() * anchors[..., 2:]], -1))


def rows_at(table: Tensor, positions: Tensor) -> Tensor:
    """Take rows from each of a batch of tables."""
    return table.gather(1, positions.unsqueeze(2).expand(-1, -1, table.shape[2]))


def box_encode(
    samples: Tensor, matches: Tensor, anchors: Tensor, references: Tensor, means: Tensor, stds: Tensor
) -> tuple[Tensor, Tensor]:
    matched = rows_at(references, matches.long().clamp(0, references.shape[1] - 1))
    wanted, anchors = to_centers(matched), to_centers(anchors)
    shifts = (wanted[..., :2] - anchors[..., :2]) / anchors[..., 2:]
    codes = (torch.cat([shifts, (wanted[..., 2:] / anchors[..., 2:]).log()], -1) - means) / stds
    positive = (samples > 0.5).unsqueeze(2).expand_as(codes)
    return torch.where(positive, codes, 0).detach(), positive.to(codes.dtype)


def suppresses(
    boxes: Tensor, classes: Tensor, better: slice, worse: slice, threshold: float, inclusive: bool
) -> Tensor:
    """For each image, a matrix of whether each of the `better` boxes would suppress each of the `worse`."""
    share = overlap(boxes[:, better, None], boxes[:, None, worse])
    return (share >= threshold if inclusive else share > threshold) & (
        classes[:, better, None] == classes[:, None, worse]
    )


def unsuppressed(matrix: Tensor, valid: Tensor) -> Tensor:
    """The fixed point of "a box is kept if no kept box suppresses it", which is the greedy algorithm's result.

    A round settles one more link of the longest chain of suppressions. Few are needed, so the host seldom looks.
    """

    def unsettled(before: Tensor, kept: Tensor) -> Tensor:
        return (before != kept).any()

    def next_round(before: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        return kept.clone(), (valid & ~(matrix & kept.view(valid.shape).unsqueeze(2)).any(1)).flatten()

    state, rounds = (~valid.flatten(), valid.flatten().clone()), 16
    if torch.compiler.is_compiling():
        return torch.while_loop(unsettled, next_round, state)[1].view(valid.shape)
    while True:
        for _ in range(rounds):
            state = next_round(*state)
        if valid.is_meta or not unsettled(*state):
            return state[1].view(valid.shape)
        rounds *= 8


def survivors(boxes: Tensor, classes: Tensor, valid: Tensor, threshold: float, inclusive: bool = False) -> Tensor:
    """Which of (batch, count) corner boxes, best first, are not suppressed by a better one of their class."""
    boxes, count, size = boxes.detach(), valid.shape[1], 1024  # Blocks of this size bound the memory.
    if count > size and not valid.is_meta and not torch.compiler.is_compiling():
        count = max(int(valid.sum(1).max()), 1)
    blocks = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    kept: list[Tensor] = []
    for block in blocks:
        waiting = valid[:, block]
        for earlier, chosen in zip(blocks, kept):
            matrix = suppresses(boxes, classes, earlier, block, threshold, inclusive)
            waiting = waiting & ~(matrix & chosen.unsqueeze(2)).any(1)
        kept.append(unsuppressed(suppresses(boxes, classes, block, block, threshold, inclusive).triu(1), waiting))
    return torch.cat([*kept, valid[:, count:]], 1)


def best_first(scores: Tensor, valid: Tensor, topk: int) -> Tensor:
    order = scores.masked_fill(~valid, -math.inf).argsort(dim=1, descending=True, stable=True)
    return order[:, :topk] if topk > 0 else order


def packed(table: Tensor, kept: Tensor) -> Tensor:
    """Move the kept rows to the front, and fill the others with -1."""
    order = kept.int().argsort(dim=1, descending=True, stable=True)
    return rows_at(table.masked_fill(~kept.unsqueeze(2), -1), order)


def box_nms(
    data: Tensor,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0.0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: str = "corner",
    out_format: str = "corner",
) -> Tensor:
    if topk == 0:
        return data
    table = widened(data).reshape(-1, *data.shape[-2:])
    valid = table[..., score_index] > valid_thresh
    if id_index >= 0:
        valid = valid & (table[..., id_index] != background_id)
    order = best_first(table[..., score_index], valid, topk)
    table, valid = rows_at(table, order), valid.gather(1, order)
    boxes = table[..., coord_start : coord_start + 4]
    classes = torch.zeros_like(order) if force_suppress or id_index < 0 else table[..., id_index].long()
    kept = survivors(to_corners(boxes, in_format), classes, valid, overlap_thresh)
    if in_format != out_format:
        boxes = to_corners(boxes) if out_format == "corner" else to_centers(boxes)
        table = torch.cat([table[..., :coord_start], boxes, table[..., coord_start + 4 :]], 2)
    return F.pad(packed(table, kept), (0, 0, 0, data.shape[-2] - table.shape[1]), value=-1).reshape(data.shape)


def multibox_prior(
    data: Tensor,
    *,
    sizes: tuple[float, ...] = (1.0,),
    ratios: tuple[float, ...] = (1.0,),
    clip: bool = False,
    steps: tuple[float, ...] = (-1.0, -1.0),
    offsets: tuple[float, ...] = (0.5, 0.5),
) -> Tensor:
    height, width = data.shape[2:]
    dtype = torch.promote_types(data.dtype, torch.float32)
    step_y, step_x = steps if min(steps) > 0 else (1 / height, 1 / width)
    y = (torch.arange(height, dtype=dtype, device=data.device) + offsets[0]) * step_y
    x = (torch.arange(width, dtype=dtype, device=data.device) + offsets[1]) * step_x
    centers = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).reshape(-1, 1, 2)
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    sides = [side for size, ratio in kinds for side in (size * height / width * ratio**0.5, size / ratio**0.5)]
    halves = constant(sides, dtype, data.device).reshape(-1, 2) / 2
    anchors = torch.cat([centers - halves, centers + halves], 2).reshape(1, -1, 4)
    return (anchors.clamp(0, 1) if clip else anchors).to(widened(data).dtype)


def multibox_detection(
    probabilities: Tensor,
    shifts: Tensor,
    anchors: Tensor,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: tuple[float, ...] = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
) -> Tensor:
    """Rows of (class, score, corners). A suppressed row keeps its place, with the class -1."""
    scores, classes = widened(probabilities.detach())[:, 1:].max(1)
    std0, std1, std2, std3 = variances
    boxes = box_decode(
        shifts.unflatten(1, (-1, 4)), anchors, std0=std0, std1=std1, std2=std2, std3=std3, format="corner"
    )
    table = torch.cat([torch.stack([classes.to(scores.dtype), scores], 2), boxes.clamp(0, 1) if clip else boxes], 2)
    table = packed(table, scores >= threshold)
    if not 0 < nms_threshold <= 1:
        return table
    best = rows_at(table, best_first(table[..., 1], table[..., 0] >= 0, nms_topk))
    classes = torch.zeros_like(best[..., 0]) if force_suppress else best[..., 0]
    kept = survivors(best[..., 2:], classes, best[..., 0] >= 0, nms_threshold, inclusive=True)
    classes = F.pad(best[..., 0].masked_fill(~kept, -1), (0, table.shape[1] - best.shape[1]), value=-1)
    return torch.cat([classes.unsqueeze(2), torch.cat([best, table[:, best.shape[1] :]], 1)[..., 1:]], 2)


OPERATORS: Mapping[str, Operator] = {
    "_contrib_box_iou": box_iou,
    "_contrib_box_decode": box_decode,
    "_contrib_box_encode": box_encode,
    "_contrib_box_nms": box_nms,
    "_contrib_MultiBoxPrior": multibox_prior,
    "_contrib_MultiBoxDetection": multibox_detection,
}
