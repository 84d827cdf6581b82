"""Pooling: ahead of activations, and away from oneDNN's slowest kernel."""

from __future__ import annotations

import numpy as np

from mxtrain.backends.mxnet.corrections.parts import changed, on_onednn
from mxtrain.backends.mxnet.rewrites.layouts import has_misread_gradient
from mxtrain.backends.mxnet.rewrites.nans import (
    is_finite,
    is_normalised,
    is_trained_convolution,
    may_have_empty_window,
    nan_channels,
    nan_in_convolution,
    with_nan,
)
from mxtrain.backends.mxnet.rewrites.work import is_large
from mxtrain.graph import windows
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

_MONOTONE = frozenset({"relu", "tanh", "sigmoid", "softrelu", "softsign"})


def is_monotone(node: Node) -> bool:
    return node.function in _MONOTONE


def _passes_nan(activation: Node, facts: Facts) -> bool:
    """oneDNN's ReLU gives 0 for NaN. Every other activation gives NaN."""
    return activation.option("act_type") != "relu" or not on_onednn(activation, facts)


def _can_keep_nan(activation: Node, facts: Facts) -> bool:
    """Max pooling skips NaN, so an activation that runs after it no longer shows one.

    Training puts the NaN back. Inference would have to do that row by row, so it needs an input that is sure to be
    finite.
    """
    x = activation.inputs[0]
    if not _passes_nan(activation, facts) or is_finite(x):
        return True
    if not is_large(x, facts) or len(facts.shapes[x]) != 4:
        return False
    # An infinite input counts as NaN here. It makes NaN of the weight's gradient in any case.
    return is_normalised(x, facts) or is_trained_convolution(x.node, facts)


def _follows_activation(pool: Node, facts: Facts) -> bool:
    source = pool.inputs[0]
    if pool.option("pool_type") != "max" or not is_monotone(source.node) or facts.readers[source] != [pool]:
        return False
    if windows.channel_axis(pool) != 1 or not _can_keep_nan(source.node, facts):
        return False
    shrinks = pool.option("global_pool") or np.any(np.greater(pool.option("stride") or 1, 1))
    return bool(shrinks) and not may_have_empty_window(pool)


def _pool_first(pool: Node, facts: Facts) -> Tensor:
    """Max pooling commutes with a monotone activation, which then has fewer values to work on."""
    activation = pool.inputs[0].node
    x = activation.inputs[0]
    result = changed(activation, [changed(pool, [x])])
    if not _passes_nan(activation, facts) or is_finite(x):
        return result
    channels = facts.shapes[x][1]
    if x.node.op == "BatchNorm":
        return with_nan(result, channels, nan_channels(x))
    return with_nan(result, channels, op("broadcast_to", nan_in_convolution(x.node), shape=(channels,)))


def _has_slow_backward(pool: Node, facts: Facts) -> bool:
    """Global pooling whose backward pass would run a kernel that is 100 times slower."""
    source = pool.inputs[0]
    if pool not in facts.differentiated or not is_large(source, facts) or not has_misread_gradient(pool, facts):
        return False
    image = facts.shapes[source][2:]
    whole = pool.option("global_pool") or (pool.option("kernel") == image and not any(pool.option("pad")))
    usual = pool.option("pool_type") in ("max", "avg") and windows.channel_axis(pool) == 1
    return whole and usual


def _pool_without_onednn(pool: Node, facts: Facts) -> Tensor:
    """MXNet hands only pooling with a `kernel` to oneDNN."""
    return op("Pooling", pool.inputs[0], global_pool=True, pool_type=pool.option("pool_type"))


POOL_FIRST = Rule({"Pooling"}, _follows_activation, _pool_first)
RULES = (POOL_FIRST, Rule({"Pooling"}, _has_slow_backward, _pool_without_onednn))
