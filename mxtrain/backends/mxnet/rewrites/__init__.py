"""Rewrites that make a graph faster on a CPU, and keep its values and gradients up to rounding."""

from __future__ import annotations

from collections.abc import Mapping

from mxnet.ndarray import NDArray

from mxtrain.backends.mxnet.rewrites import activations, channels, layouts, nans, pooling, products, sequences
from mxtrain.backends.mxnet.rewrites.fusion import can_fuse, prepare_fusion, weights_of
from mxtrain.backends.mxnet.rewrites.nans import mark_finite, within_limit
from mxtrain.backends.mxnet.rewrites.work import is_tiny
from mxtrain.graph import kinds
from mxtrain.graph.nodes import Graph
from mxtrain.graph.rules import Facts, Setting, apply
from mxtrain.runtime.cpu import vector_width

__all__ = ["can_fuse", "is_tiny", "mark_finite", "prepare_fusion", "speed_up", "weights_of", "within_limit"]


def speed_up(graph: Graph, setting: Setting, weights: Mapping[str, NDArray] | None = None) -> dict[str, str]:
    """Rewrite `graph` in place. Returns its new auxiliary states, each with the user's state that it extends.

    With `weights`, the result is right only for those values, and for inputs that are `within_limit`.
    """
    width = vector_width()
    if weights is not None:
        apply([activations.JOIN_BOUNDS], graph, setting)
        mark_finite(Facts(graph, setting), weights)
    if not width:  # The other rewrites lead to oneDNN's kernels.
        apply([] if setting.watched else [pooling.POOL_FIRST], graph, setting)
        return {}
    if setting.watched:  # This one keeps every tensor of the user's graph, under its name.
        apply([channels.STACK_ROWS], graph, setting)
        return {}

    apply([channels.STACK_ROWS, activations.JOIN_BOUNDS], graph, setting)
    padded_states = channels.pad_channels(Facts(graph, setting), width)
    apply([layouts.CONFINE_BLOCKS, *pooling.RULES, *activations.RULES, nans.NAN_INTO_BIAS], graph, setting)
    if all(kinds.storage_type(node) == "default" for node in graph.nodes()):  # A Reshape would make it dense.
        apply([products.AS_CONVOLUTION, *sequences.RULES], graph, setting)
    return padded_states
