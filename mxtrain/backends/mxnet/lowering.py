"""From the graph of a pass to the one that an MXNet executor is bound to."""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import mxnet as mx

from mxtrain.backends.mxnet import corrections, rewrites
from mxtrain.backends.mxnet.binding import executor_on
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, variable, variable_names
from mxtrain.graph.rules import Facts, Rule, Setting, apply
from mxtrain.params import Arrays


@attrs.frozen
class Lowered:
    """What the executor must know of the changes to its graph."""

    padded_states: dict[str, str] = attrs.field(factory=dict)  # Each new auxiliary state -> the user's that it extends
    fused: bool = False  # The graph is ready for MXNet's inference fusion.
    constants: Arrays = attrs.field(factory=dict)  # New variables, with their values


def lower(graph: Graph, setting: Setting, can_fuse: bool) -> Lowered:
    """Change `graph` in place. New variables other than `constants` are to be bound to zeros.

    A fused graph is right only for the present values of `setting.params`, and for inputs that are
    `rewrites.within_limit`: it has kernels that drop NaN wherever none can arise from those.
    """
    optimize = setting.optimize and setting.on_cpu
    apply(corrections.FIRST, graph, setting)
    fused = optimize and can_fuse and rewrites.can_fuse(graph, setting)
    weights = setting.params if fused and isinstance(setting.params, Mapping) else None
    padded_states = rewrites.speed_up(graph, setting, weights) if optimize else {}
    apply(corrections.LAST, graph, setting)
    if fused:
        rewrites.prepare_fusion(graph, setting)
    return Lowered(padded_states, fused, _precompute_weights(graph, weights) if weights else {})


def _precompute_weights(graph: Graph, params: Mapping[str, mx.nd.NDArray]) -> Arrays:
    """Replace the layers' computed weights, padded ones for example, with variables, and return their values.

    A fused convolution is set up anew whenever its weight has been written, which would be in every pass.
    """
    layers = [node for node in graph.nodes() if node.op in ("Convolution", "BatchNorm")]
    computed = dict.fromkeys(tensor for node in layers for tensor in node.inputs[1:3] if not tensor.node.is_variable)
    tensors = [tensor for tensor in computed if params.keys() >= set(variable_names([tensor]))]
    if not tensors:
        return {}
    values = executor_on(Graph(tensors).symbol(), mx.cpu(), dict(params), {}).forward()
    variables = {
        tensor: variable(f"{PREFIX}constant{index}", __shape__=value.shape)
        for index, (tensor, value) in enumerate(zip(tensors, values, strict=True))
    }
    for node in layers:
        node.inputs[1:3] = [variables.get(tensor, tensor) for tensor in node.inputs[1:3]]
    return {variables[tensor].node.name: value for tensor, value in zip(tensors, values, strict=True)}


def _without_cudnn(node: Node, _: Facts) -> list[Tensor]:
    plain = attrs.evolve(node, options=node.options | {"cudnn_off": "True"})
    return [Tensor(plain, 0), Tensor(plain, 1)]


# cuDNN's Dropout keeps a generator of its own, which is seeded once for the process.
_SEEDED_DROPOUT = Rule({"Dropout"}, lambda *_: True, _without_cudnn)


def prepare_for_gpu(graph: Graph, setting: Setting) -> None:
    """Change `graph` in place so that its Dropout layers follow MXNet's seed, which cuDNN ignores."""
    apply([_SEEDED_DROPOUT], graph, setting)
