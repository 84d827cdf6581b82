"""A Session's net, ready for export: its prediction graph for any batch size, and its parameters' PyTorch names."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping

import attrs
import numpy as np
import torch
from torch import Tensor

from mxtrain.backends.torch.operators import OPERATORS
from mxtrain.backends.torch.translation import Translation, has_open_shape
from mxtrain.errors import ShapeError, listed
from mxtrain.graph.nodes import Graph, op, variable, variable_names
from mxtrain.graph.nodes import Tensor as Output
from mxtrain.graph.shapes import Shape, Spec, tensor_shapes

logger = logging.getLogger(__name__)


@attrs.frozen
class Weight:
    """A parameter or a running statistic. `path` is its name in PyTorch, where dots lead through submodules."""

    path: str
    values: np.ndarray
    is_buffer: bool
    trainable: bool


@attrs.frozen
class TorchModel:
    translation: Translation
    inputs: dict[str, Spec]  # In the order of the arguments
    weights: dict[str, Weight]


def build(
    graph: Graph, specs: Mapping[str, Spec], params: Mapping[str, np.ndarray], trainable: Collection[str]
) -> TorchModel:
    """Translate a graph that has no heads. The graph itself is left as it is."""
    symbol = graph.symbol()
    graph, buffers = Graph.parse(symbol), set(symbol.list_auxiliary_states())
    used = variable_names(graph.outputs)
    inputs = {name: spec for name, spec in specs.items() if name in used}
    shapes = {name: spec.shape for name, spec in inputs.items()}
    names = [name for name in used if name not in inputs]
    known = shapes | {name: params[name].shape for name in names}
    _use_plain_activations(graph)
    _follow_inputs(graph, known, shapes)
    weights = {
        name: Weight(path, params[name], name in buffers, name in trainable and params[name].dtype.kind == "f")
        for name, path in _paths(names).items()
    }
    return TorchModel(Translation(graph, known, _OPERATORS), inputs, weights)


def clamp(data: Tensor, *, a_min: float, a_max: float) -> Tensor:
    clamped = torch.clamp(data, a_min, a_max)
    return clamped if data.dtype.is_floating_point else clamped.to(data.dtype)


def repeat_like(data: Tensor, like: Tensor, *, axis: int, like_axis: int) -> Tensor:
    return data.repeat([like.shape[like_axis] if index == axis else 1 for index in range(data.ndim)])


# An exported net uses PyTorch's own relu and clamp. Matching MXNet on NaN and at the bounds would cost a kernel.
_OPERATORS = {**OPERATORS, "relu": torch.relu, "clip": clamp, "repeat_like": repeat_like}


def _use_plain_activations(graph: Graph) -> None:
    for node in graph.nodes():
        if node.op == "Activation" and node.option("act_type") == "relu":
            node.op, node.options = "relu", {}


def _doubled(shapes: Mapping[str, Shape], name: str, axis: int) -> Iterator[dict[str, Shape]]:
    """The inputs' shapes with one axis doubled: in all inputs that have it, alone, or with all axes of its size."""
    size = shapes[name][axis]
    alike = [(other, index) for other, shape in shapes.items() for index, length in enumerate(shape) if length == size]
    for axes in ([pair for pair in alike if pair[1] == axis], [(name, axis)], alike):
        yield {
            other: tuple(2 * length if (other, index) in axes else length for index, length in enumerate(shape))
            for other, shape in shapes.items()
        }


def _follow_inputs(graph: Graph, known: Mapping[str, Shape], shapes: Mapping[str, Shape]) -> None:
    """Make the constants whose sizes MXNet infers, such as an RNN's first state, take them from the inputs."""
    constants = [Output(node) for node in graph.nodes() if has_open_shape(node)]
    if not constants:
        return
    example = tensor_shapes(graph, known)
    trials: dict[tuple[str, int], dict[Output, Shape]] = {}
    tried = []
    for name, axis in [(name, axis) for name, shape in shapes.items() for axis in range(len(shape))]:
        for doubled in _doubled(shapes, name, axis):
            with contextlib.suppress(ShapeError):
                if doubled not in tried:
                    trials[name, axis] = tensor_shapes(graph, {**known, **doubled})
                    tried.append(doubled)
                break

    for tensor in [tensor for tensor in constants if tensor in example]:
        sizes = list(example[tensor])
        result = start = Output(attrs.evolve(tensor.node, options=dict(tensor.node.options)))
        for index, size in enumerate(example[tensor] if tensor.node.op in ("_zeros", "_ones", "_full") else ()):
            for (name, axis), found in trials.items():
                if tensor in found and found[tensor][index] == 2 * size and sizes[index] % shapes[name][axis] == 0:
                    sizes[index] //= shapes[name][axis]
                    result = op(
                        "repeat_like", result, variable(name), name=tensor.node.name, axis=index, like_axis=axis
                    )
        start.node.options["shape"] = str(tuple(sizes))
        graph.replace(tensor, result)


def _paths(names: list[str]) -> dict[str, str]:
    """The user's names, with "_" added to any part of them that a torch.nn.Module can't hold."""
    reserved = {"", *dir(torch.nn.Module()), "translation", "paths", "input_names", "compute"}  # See TranslatedNet.
    paths: dict[str, str] = {}
    taken = set(names)
    for name in names:
        path = ""
        for depth, part in enumerate(parts := name.split("."), 1):
            while part in reserved or (path + part in taken and (depth < len(parts) or path + part != name)):
                part += "_"
            path += part + "."
        paths[name] = path[:-1]
        taken.add(paths[name])
    if changed := [f"{name!r} is {path!r}" for name, path in paths.items() if path != name]:
        logger.warning("PyTorch can't take some parameters' names, so %s.", listed(changed))
    return paths
