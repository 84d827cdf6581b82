"""Stretches of a graph that PyTorch has a better kernel for. A pass that is watched runs without them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from mxtrain.backends.torch.fusions import attention, layers, losses
from mxtrain.backends.torch.fusions.matching import Fused, Matcher, Readers
from mxtrain.backends.torch.registry import REGISTERED
from mxtrain.graph.nodes import Graph, Node, Tensor

_MATCHERS: Sequence[Matcher] = (
    attention.match,
    losses.match_cross_entropy,
    losses.match_make_loss,
    losses.match_mean,
    layers.match,
)


def copied(graph: Graph) -> Graph:
    copies: dict[Node, Node] = {}
    for node in graph.nodes():
        copies[node] = attrs.evolve(node, inputs=[Tensor(copies[source], index) for source, index in node.inputs])
    return Graph([Tensor(copies[node], index) for node, index in graph.outputs])


def fuse(graph: Graph) -> Mapping[Node, Callable[..., object]]:
    """Make the last node of each stretch read the stretch's inputs. Returns the functions for those nodes."""
    heads = losses.join_heads(graph)
    readers: Readers = graph.consumers()
    found: dict[Node, Fused] = {}
    taken: set[Node] = set()
    for node in reversed(graph.nodes()):
        for match in _MATCHERS if node not in taken and not node.is_variable else ():
            fused = match(node, readers)
            if fused and taken.isdisjoint(fused.nodes) and REGISTERED.keys().isdisjoint(n.op for n in fused.nodes):
                found[node] = fused
                taken.update(fused.nodes)
                break
    for node, fused in found.items():
        node.inputs = list(fused.inputs)
    return {**heads, **{node: fused.function for node, fused in found.items()}}
