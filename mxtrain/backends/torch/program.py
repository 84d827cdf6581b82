"""Compute a graph with PyTorch, one operator at a time.

A pass runs on its inputs' device. It writes to none of them, except that a training pass updates running statistics.
Random operators draw from PyTorch's default generator. An output may share memory with an input.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import mxnet as mx
import torch

from mxtrain.backends.torch import calls, control, fusions
from mxtrain.backends.torch.arrays import as_sparse_placeholder, device_of, sparse_array
from mxtrain.backends.torch.bounds import Faults
from mxtrain.backends.torch.fusions.layers import Variances
from mxtrain.backends.torch.host import OnHost, makes_sparse
from mxtrain.backends.torch.operators.elementwise import relu_with_half_a_slope_at_zero
from mxtrain.backends.torch.registry import REGISTERED, Operator
from mxtrain.graph import traits
from mxtrain.graph.kinds import is_random
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.rules import Facts, Setting, is_half_of_softplus
from mxtrain.graph.shapes import Shape, has_open_shape, tensor_shapes
from mxtrain.runtime.gpus import OperatorError


class Watcher(Protocol):
    """Sees each operator of a pass. The tensors are that node's alone, so a hook on one gets its own gradient."""

    def before(self, node: Node, inputs: Sequence[torch.Tensor]) -> None: ...
    def after(self, node: Node, outputs: Sequence[torch.Tensor]) -> None: ...


class Step(NamedTuple):
    """A node, ready to run. The numbers are positions in a pass's list of values."""

    node: Node
    call: calls.Call
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, int], ...]  # For each output that is read: its index, and its position
    last_reads: tuple[int, ...]


def _function(node: Node, facts: Facts, overrides: Mapping[str, Operator]) -> Operator:
    if node.op in traits.RELU and is_half_of_softplus(node, facts):
        return relu_with_half_a_slope_at_zero
    if node.op in control.OPERATORS:
        return control.ControlFlow(node, Program)
    return REGISTERED.get(node.op) or overrides.get(node.op) or calls.function_of(node) or OnHost(node)


def _or_on_host(node: Node, call: calls.Call) -> calls.Call:
    """A call that MXNet makes instead, if it takes or gives a sparse array."""
    on_host = OnHost(node)

    def function(*inputs: torch.Tensor, **current: Any) -> Any:
        if makes_sparse(node) or any(sparse_array(tensor) is not None for tensor in inputs):
            return on_host(*inputs, training=current["training"], device=current["device"])
        return call.function(*inputs, *call.constants, **call.options, **{key: current[key] for key in call.settings})

    return calls.Call(function, (), {}, ("training", "device", *call.settings))


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return as_sparse_placeholder(tensor.view_as(tensor), sparse_array(tensor))


class Translation:
    """A graph as a function of the tensors named in `inputs`. Later edits to the graph have no effect.

    `shapes` are those of the variables, or at least of the data. They matter only to nodes with an open shape; without
    such nodes, one Translation serves inputs of any shape. With `sparse`, inputs may stand for sparse arrays.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[str, Shape],
        inputs: Sequence[str] | None = None,
        *,
        fused: bool = True,
        sparse: bool = False,
        overrides: Mapping[str, Operator] | None = None,
    ) -> None:
        graph = fusions.copied(graph)
        nodes = graph.nodes()
        inferred = tensor_shapes(graph, shapes) if any(map(has_open_shape, nodes)) else {}
        self.random = any(map(is_random, nodes))
        self.inputs = list(inputs or dict.fromkeys(node.name for node in nodes if node.is_variable))
        sparse = sparse or any(map(makes_sparse, nodes))
        functions = fusions.fuse(graph) if fused and not sparse else {}
        nodes = graph.nodes()
        # Nodes of one name are one variable, as they are after Graph.parse.
        places = {name: position for position, name in enumerate(self.inputs)}
        positions = {Tensor(node): places[node.name] for node in nodes if node.is_variable}
        computed = [tensor for tensor in graph.tensors() if not tensor.node.is_variable]
        positions |= {tensor: position for position, tensor in enumerate(computed, len(self.inputs))}
        self._blanks = [None] * len(computed)
        self._outputs = [positions[tensor] for tensor in graph.outputs]
        self._variances: list[int] = []
        self._momenta: list[float] = []

        facts = Facts(graph, Setting(shapes, {}, differentiated=places, training=True))
        last_reader = {tensor: node for node in nodes for tensor in node.inputs if tensor not in graph.outputs}
        written, self.steps = graph.tensors_by_node(), list[Step]()
        for node in facts.operators:
            call = calls.prepare(
                node, functions.get(node) or _function(node, facts, overrides or {}), node in functions
            )
            if "running_variances" in call.settings:
                call.options["place"] = len(self._variances)
                self._variances.append(positions[node.inputs[4]])
                self._momenta.append(node.option("momentum"))
            if has_open_shape(node):
                if Tensor(node) not in inferred:
                    raise OperatorError(f"{calls.described(node)} has a shape that the inputs' shapes don't give.")
                call.options["shape"] = inferred[Tensor(node)]
            if sparse:
                call = _or_on_host(node, call)
            reads = tuple(positions[tensor] for tensor in node.inputs)
            writes = tuple((tensor.output, positions[tensor]) for tensor in written[node])
            last_reads = tuple(positions[tensor] for tensor in node.inputs if last_reader.get(tensor) is node)
            self.steps.append(Step(node, call, reads, writes, last_reads))

    def __call__(
        self,
        inputs: Sequence[torch.Tensor],
        *,
        training: bool,
        card: int | None,
        faults: Faults,
        watchers: Sequence[Watcher] = (),
    ) -> list[torch.Tensor]:
        """The graph's outputs. Shapes and dtypes are MXNet's, except under autocast."""
        device = inputs[0].device if inputs else device_of(card)
        variances = None
        if training and self._variances:
            variances = Variances([inputs[position] for position in self._variances], self._momenta)
        current = {
            "training": training,
            "device": device,
            "card": card,
            "faults": faults,
            "running_variances": variances,
        }
        try:
            return self._run([*inputs, *self._blanks], current, watchers)
        finally:
            if variances:
                variances.correct()

    def _run(self, values: list[Any], current: Mapping[str, Any], watchers: Sequence[Watcher]) -> list[torch.Tensor]:
        for node, (function, constants, options, settings), reads, writes, last_reads in self.steps:
            operands = [values[position] for position in reads]
            if watchers:
                operands = [_alias(tensor) for tensor in operands]
                for watcher in watchers:
                    watcher.before(node, operands)
            if settings:
                options = {**options, **{key: current[key] for key in settings}}
            try:
                result = function(*operands, *constants, **options)
            except Exception as error:
                if not calls.lacks_kernel(error) or function is not calls.TABLE.get(node.op):
                    raise calls.failure(node, operands, error) from error
                result = OnHost(node)(*operands, training=current["training"], device=current["device"])
            results = result if isinstance(result, (tuple, list)) else (result,)
            if watchers:
                results = [_alias(tensor) for tensor in results]
                for watcher in watchers:
                    watcher.after(node, results)
            for index, position in writes:
                values[position] = results[index]
            for position in last_reads:
                values[position] = None
        return [values[position] for position in self._outputs]


def _with_distinct_variables(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """Variables of one name are separate inputs of a bound or compiled Symbol."""
    names = symbol.list_inputs()
    if len(set(names)) == len(names):
        return symbol
    description, seen = json.loads(symbol.tojson(remove_amp_cast=False)), set()
    for index, node in enumerate(description["nodes"]):
        if node["op"] == "null":
            node["name"] += f"#{index}" if node["name"] in seen else ""
            seen.add(node["name"])
    return mx.sym.load_json(json.dumps(description))


class Program:
    """A Symbol as a function of tensors of any shape, in the order of its `list_inputs()`."""

    def __init__(self, symbol: mx.sym.Symbol) -> None:
        self.symbol = _with_distinct_variables(symbol)
        self.inputs: list[str] = self.symbol.list_inputs()
        nodes = Graph.parse(self.symbol).nodes()
        self.random = any(map(is_random, nodes))
        self._needs_shapes = any(map(has_open_shape, nodes))
        self._translation = functools.lru_cache(64)(functools.partial(_translate, self.symbol, self.inputs))

    def translation(self, inputs: Sequence[torch.Tensor], fused: bool = True, sparse: bool = False) -> Translation:
        shapes = tuple([tensor.shape for tensor in inputs]) if self._needs_shapes else ()
        return self._translation(shapes, fused, sparse)

    def __call__(self, inputs: Sequence[torch.Tensor], **settings: Any) -> list[torch.Tensor]:
        return self.translation(inputs)(inputs, **settings)


def _translate(
    symbol: mx.sym.Symbol, inputs: Sequence[str], shapes: Sequence[Shape], fused: bool, sparse: bool
) -> Translation:
    return Translation(Graph.parse(symbol), dict(zip(inputs, map(tuple, shapes))), inputs, fused=fused, sparse=sparse)
