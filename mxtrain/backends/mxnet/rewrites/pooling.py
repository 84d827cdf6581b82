"""Pooling: ahead of activations, and away from oneDNN's slowest kernel."""

from __future__ import annotations

import attrs
import numpy as np

from mxtrain.backends.mxnet.rewrites.layouts import has_misread_gradient
from mxtrain.backends.mxnet.rewrites.work import is_large
from mxtrain.graph.nodes import Node, Tensor, op
from mxtrain.graph.rules import Facts, Rule

_MONOTONE = frozenset({"relu", "tanh", "sigmoid", "softrelu", "softsign"})


def is_monotone(node: Node) -> bool:
    return (node.option("act_type") if node.op == "Activation" else node.op) in _MONOTONE


def _follows_activation(pool: Node, facts: Facts) -> bool:
    source = pool.inputs[0]
    if pool.option("pool_type", "max") != "max" or not is_monotone(source.node) or facts.readers[source] != [pool]:
        return False
    kernel = np.array(pool.option("kernel") or 1)
    pad = np.array(pool.option("pad") or 0)
    stride = np.array(pool.option("stride") or 1)
    # A window that lies wholly in the padding has no maximum to pass through the activation.
    overhangs = pool.option("pooling_convention", "valid") != "valid" and (np.any(pad) or np.any(stride > kernel))
    return bool(pool.option("global_pool") or (np.any(stride > 1) and not np.any(pad >= kernel) and not overhangs))


def _pool_first(pool: Node, facts: Facts) -> Tensor:
    """Max pooling commutes with a monotone activation, which then has fewer values to work on."""
    activation = pool.inputs[0].node
    pooled = attrs.evolve(pool, name="", inputs=[activation.inputs[0]])
    return Tensor(attrs.evolve(activation, name="", inputs=[Tensor(pooled)]))


def _confuses_onednn(pool: Node, facts: Facts) -> bool:
    """Global pooling whose backward pass would run a kernel that is 100 times slower."""
    source = pool.inputs[0]
    if pool not in facts.differentiated or not is_large(source, facts) or not has_misread_gradient(pool, facts):
        return False
    image = facts.shapes[source][2:]
    whole = pool.option("global_pool") or (tuple(pool.option("kernel")) == image and not any(pool.option("pad", ())))
    usual = pool.option("pool_type", "max") in ("max", "avg") and pool.option("layout", "NC").startswith("NC")
    return whole and usual


def _pool_without_onednn(pool: Node, facts: Facts) -> Tensor:
    """MXNet hands only pooling with a `kernel` to oneDNN."""
    return op("Pooling", pool.inputs[0], global_pool=True, pool_type=pool.option("pool_type", "max"))


POOL_FIRST = Rule({"Pooling"}, _follows_activation, _pool_first)
RULES = (POOL_FIRST, Rule({"Pooling"}, _confuses_onednn, _pool_without_onednn))
