"""Compute a graph with PyTorch, one operator at a time.

    translation = Translation(graph, shapes)                  # refuses what it can't translate
    outputs = translation(variables, training=True)           # a tensor for each of graph.outputs
    grads = gradients(outputs, [variables[name] for name in trained])

A pass runs on the variables' device. It writes to none of them, except that a training pass updates BatchNorm's
running statistics. Random operators draw from PyTorch's default generator. An output may share memory with a variable.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch

from mxtrain.backends.torch.operators import OPERATORS, SYNCHRONISING, host
from mxtrain.backends.torch.operators.elementwise import relu_with_half_a_slope_at_zero
from mxtrain.backends.torch.registry import REGISTERED, Operator
from mxtrain.errors import InputError, MXTrainError, listed
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.rules import Facts, Setting, is_half_of_softplus
from mxtrain.graph.shapes import Shape, tensor_shapes

Option: TypeAlias = "bool | int | float | str | tuple[int | float | None, ...] | None"
Watch: TypeAlias = Callable[[Node, tuple[torch.Tensor, ...]], None]


class Step(NamedTuple):
    """A node, ready to run. The numbers are positions in a pass's list of values."""

    node: Node
    function: Operator
    constants: tuple[Option, ...]  # Operands after the tensors: the 2 in `x * 2`
    options: dict[str, Option]
    settings: tuple[str, ...]  # Which of "training" and "device" the function takes
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, int], ...]  # For each output that is read: its index, and its position
    last_reads: tuple[int, ...]


def _registered(node: Node) -> Operator | None:
    return REGISTERED.get(node.options["op_type"] if node.op == "Custom" else node.op)


def check_operators(nodes: Iterable[Node], operators: Mapping[str, Operator] = OPERATORS) -> None:
    """Refuse nodes that have no translation, and name all their operators."""
    layers: dict[str, str] = {}
    for node in nodes:
        if not (node.is_variable or node.op in operators or node.op in host.OPERATORS or _registered(node)):
            layers.setdefault(node.op, node.name)
    if layers:
        found = ", ".join(f"{kind} (layer {name!r})" for kind, name in layers.items())
        raise InputError(
            f"These operators have no translation to PyTorch: {found}. Add one with mt.register_torch_operator, "
            'or run the net with backend="mxnet".'
        )


def _parse(node: Node, key: str, annotation: str) -> Option:
    """An option as the type that a function's parameter asks for. MXNet also takes 3 for (3,), and 1 for True."""
    value = node.option(key)
    if value is None:
        return None
    if annotation == "str":
        return node.options[key]
    if isinstance(value, str) and re.fullmatch(r"[-+]?(inf|infinity|nan)", value, re.IGNORECASE):
        return float(value)
    if isinstance(value, list | tuple):
        return tuple(value)
    if annotation == "bool":
        return bool(value)
    return (value,) if annotation.startswith("tuple") else value


def _scalar(node: Node) -> Option:
    """A whole number becomes an int, which leaves a tensor of integers as one."""
    value = float(node.options["scalar"])
    return int(value) if value.is_integer() and abs(value) < 2**31 else value


def _keywords(function: Operator) -> Mapping[str, str]:
    """A function's keyword-only parameters, with their annotations as text."""
    if inspect.isbuiltin(function):
        return {}
    parameters = inspect.signature(function).parameters.values()
    return {p.name: inspect.formatannotation(p.annotation).strip("'") for p in parameters if p.kind is p.KEYWORD_ONLY}


def has_open_shape(node: Node) -> bool:
    """Whether the node makes a tensor from nothing, and leaves sizes for MXNet to infer, as RNN states do."""
    if node.is_variable or node.inputs:
        return False
    if node.op == "_arange":
        return bool(node.option("infer_range")) and node.option("stop") is None and "shape" not in node.options
    shape = _parse(node, "shape", "tuple")
    return node.op not in ("_eye", "_linspace") and (not isinstance(shape, tuple) or not shape or 0 in shape)


class Translation:
    """A graph as a function of PyTorch tensors.

    `shapes` are those of the variables, or at least of the inputs. They matter only to nodes with an open shape;
    without such nodes, one Translation serves inputs of any shape. Later edits to the graph have no effect.
    """

    def __init__(
        self, graph: Graph, shapes: Mapping[str, Shape], operators: Mapping[str, Operator] = OPERATORS
    ) -> None:
        nodes = graph.nodes()
        check_operators(nodes, operators)
        inferred = tensor_shapes(graph, shapes) if any(map(has_open_shape, nodes)) else {}
        positions = {tensor: position for position, tensor in enumerate(graph.tensors())}
        last_reader = {tensor: node for node in nodes for tensor in node.inputs if tensor not in graph.outputs}
        written = graph.tensors_by_node()

        self.variables = {node.name: positions[Tensor(node)] for node in nodes if node.is_variable}
        # Nodes of one name are one variable, as they are after Graph.parse.
        positions |= {Tensor(node): self.variables[node.name] for node in nodes if node.is_variable}
        self.outputs = [positions[tensor] for tensor in graph.outputs]
        facts = Facts(graph, Setting(shapes, {}, differentiated=self.variables, training=True))
        self.steps = [
            Step(
                node,
                *_prepare(node, _function(node, operators, facts), inferred.get(Tensor(node))),
                inputs=tuple(positions[tensor] for tensor in node.inputs),
                outputs=tuple((tensor.output, positions[tensor]) for tensor in written[node]),
                last_reads=tuple(
                    positions[t] for t in node.inputs if last_reader.get(t) is node and not t.node.is_variable
                ),
            )
            for node in nodes
            if not node.is_variable
        ]
        # Whether a pass may wait for the device, so that a CUDA graph can't capture it.
        self.synchronises = any(map(_synchronises, nodes))
        self._size = len(positions)

    def __call__(
        self, variables: Mapping[str, torch.Tensor], training: bool = False, watch: Watch | None = None
    ) -> list[torch.Tensor]:
        """The graph's outputs. Shapes and dtypes are MXNet's, except under autocast.

        `watch(node, outputs)` is called after each operator. The outputs are that node's alone, so a hook on one
        (`Tensor.register_hook`) gets the gradient with respect to that output.
        """
        values: list[torch.Tensor | None] = [None] * self._size
        device = None
        for name, position in self.variables.items():
            if name not in variables:
                raise InputError(f"The net needs {listed(name for name in self.variables if name not in variables)}.")
            values[position] = variables[name]
            device = variables[name].device
        current = {"training": training, "device": device}

        for node, function, constants, options, settings, inputs, outputs, last_reads in self.steps:
            operands = [values[position] for position in inputs]
            if settings:
                options = {**options, **{key: current[key] for key in settings}}
            try:
                result = function(*operands, *constants, **options)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise _failure(node, operands, error) from error
            results = result if isinstance(result, tuple | list) else (result,)
            if watch is not None:
                results = tuple(tensor.view_as(tensor) for tensor in results)
                watch(node, results)
            for index, position in outputs:
                values[position] = results[index]
            for position in last_reads:
                values[position] = None
        return [values[position] for position in self.outputs]


def _synchronises(node: Node) -> bool:
    return node.op in SYNCHRONISING or node.op in host.OPERATORS or _registered(node) is not None


def _function(node: Node, operators: Mapping[str, Operator], facts: Facts) -> Operator | None:
    """None stands for MXNet, on the host."""
    if node.op == "relu" and is_half_of_softplus(node, facts):
        return relu_with_half_a_slope_at_zero
    return _registered(node) or operators.get(node.op)


def _prepare(
    node: Node, function: Operator | None, inferred: Shape | None
) -> tuple[Operator, tuple[Option, ...], dict[str, Option], tuple[str, ...]]:
    """The function, with the constants, options and settings to call it with."""
    if function is None:
        return host.OnHost(node), (), {}, ("training", "device")
    keywords = _keywords(function)
    options = {key: _parse(node, key, kind) for key, kind in keywords.items() if key in node.options}
    # None stands for the default, unless the function has a use for it.
    options = {key: value for key, value in options.items() if value is not None or keywords[key].endswith("None")}
    if has_open_shape(node):
        if inferred is None:
            raise InputError(f"The shape of layer {node.name!r} ({node.op}) does not follow from the inputs' shapes.")
        options["shape"] = inferred
    constants = (_scalar(node),) if node.op.endswith("_scalar") and "scalar" not in keywords else ()
    return function, constants, options, tuple(key for key in ("training", "device") if key in keywords)


def _failure(node: Node, operands: Sequence[torch.Tensor], error: Exception) -> MXTrainError:
    inputs = listed(f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}" for tensor in operands)
    cause = str(error).strip()[:600] or type(error).__name__
    return InputError(f"Layer {node.name!r} ({node.op}) failed on PyTorch, with the inputs {inputs}: {cause}")


def gradients(outputs: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Run the backward pass as an executor does, from the loss heads and from ones at other unblocked outputs.

    A source that nothing depends on gets zeros. Results may share memory with each other, or be expanded views.
    """
    ends = [tensor for tensor in outputs if tensor.requires_grad]
    if not ends or not sources:
        return [torch.zeros_like(source) for source in sources]
    return torch.autograd.grad(ends, sources, [torch.ones_like(tensor) for tensor in ends], materialize_grads=True)
