"""The options that convolutions and pooling share."""

from __future__ import annotations

from mxtrain.graph.nodes import Node

NEUTRAL = {"kernel": 1, "stride": 1, "dilate": 1, "pad": 0, "adj": 0}  # What an empty option means on each axis


def per_axis(node: Node, key: str, count: int = 0) -> tuple[int, ...]:
    """An option for each of `count` spatial axes, by default those of the kernel."""
    count = count or len(node.option("kernel"))
    return node.entries(key)[:count] or (NEUTRAL[key],) * count


def channel_axis(node: Node) -> int:
    return -1 if (node.option("layout") or "").endswith("C") else 1


def has_target_shape(node: Node) -> bool:
    """Whether a Deconvolution goes by `target_shape`, and ignores `pad` and `adj`."""
    return any(node.entries("target_shape"))


def padding_for_target(sizes: tuple[int, ...], target: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The `pad` and `adj` with which a Deconvolution gives `target`, where without them it gives `sizes`."""
    excess = [size - wanted for size, wanted in zip(sizes, target)]
    return tuple((size + 1) // 2 for size in excess), tuple(size % 2 for size in excess)
