"""`autograd.grad`, with gradients that can be differentiated again, as a gradient penalty needs.

MXNet has second derivatives for few operators, and some of those are wrong. None of them is used here. With G as the
gradient of <g, f(x)>, the gradient of <h, G> is that of <g, the derivative of f along h>. The latter is a graph of
ordinary operators, built from the tape by `tangents`, so it needs only their first derivatives.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import mxnet as mx
from mxnet.ndarray import NDArray

from mxtrain.backends.autograd import history, operators, patches, tangents
from mxtrain.backends.autograd.history import Origin, Record, Stock
from mxtrain.backends.autograd.plans import Source
from mxtrain.errors import InputError
from mxtrain.graph import traits
from mxtrain.graph.kinds import is_random
from mxtrain.graph.nodes import Graph, Node, Tensor, op, variable
from mxtrain.graph.rules import Facts, Setting, apply
from mxtrain.runtime.contexts import computed_by_torch

Runner: TypeAlias = Callable[[Source, Sequence[NDArray], Sequence[Origin | None] | None, bool], list[NDArray]]
_MOST_SOURCES = 32


class _Replay:
    """The calls between some variables and some heads, as a graph. Its own variables stand for `arrays`."""

    def __init__(self, heads: Sequence[Origin | NDArray], variables: Sequence[Origin | NDArray]) -> None:
        self.arrays: dict[str, NDArray] = {}
        self.origins: dict[str, Origin | None] = {}
        self._tensors: dict[Origin, Tensor] = {}
        self._nodes: dict[Record, Node] = {}
        self.variables = [self.tensor(origin) for origin in variables]
        moved = {item.record for item in variables if isinstance(item, Origin)}
        if len(moved) < len(variables):
            raise InputError("autograd.grad(create_graph=True) needs distinct variables, none with grad_req='null'.")
        for record in history.upstream(heads):
            if record.inputs is None:
                raise InputError("A backward pass has already released part of this graph. Give it retain_graph=True.")
            if any(isinstance(item, Origin) and item.record in moved for item in record.inputs):
                moved.add(record)
            if record.op != "null" and (record in moved or not record.outputs):
                self._add(record, [self.tensor(item) for item in record.inputs])
        self.heads = [self.tensor(head) for head in heads]

    def leaf(self, array: NDArray, origin: Origin | None = None) -> Tensor:
        name = f"input{len(self.arrays)}"
        self.arrays[name], self.origins[name] = array, origin
        return variable(name)

    def tensor(self, item: Origin | NDArray) -> Tensor:
        if not isinstance(item, Origin):
            return self.leaf(item)
        if item.record in self._nodes:
            return Tensor(self._nodes[item.record], item.output)
        if item not in self._tensors:
            self._tensors[item] = self.leaf(item.record.outputs[item.output], item)
        return self._tensors[item]

    def _add(self, record: Record, inputs: list[Tensor]) -> None:
        if record.op == history.GRAPH:
            self._add_graph(record, inputs)
        elif record.outputs:
            raise tangents.refusal(record.op)
        else:
            self._nodes[record] = _repeatable(operators.as_node(record.op, record.options, inputs), record.training)

    def _add_graph(self, record: Record, inputs: list[Tensor]) -> None:
        graph, given = Graph.parse(record.options), dict(zip(record.options.list_inputs(), inputs, strict=True))
        copies: dict[Node, Node] = {}

        def copy(tensor: Tensor) -> Tensor:
            return given[tensor.node.name] if tensor.node.is_variable else Tensor(copies[tensor.node], tensor.output)

        for node in graph.nodes():
            if not node.is_variable:
                copies[node] = _repeatable(
                    attrs.evolve(node, name="", inputs=list(map(copy, node.inputs))), record.training
                )
        self._tensors |= {Origin(record, index): copy(tensor) for index, tensor in enumerate(graph.outputs)}

    def facts(self) -> Facts:
        shapes = {name: array.shape for name, array in self.arrays.items()}
        dtypes = {name: array.dtype for name, array in self.arrays.items()}
        graph, setting = Graph(self.heads), Setting(shapes, dtypes, differentiated=shapes)
        apply(tangents.SMOOTHING, graph, setting)
        return Facts(graph, setting)


def _repeatable(node: Node, training: bool) -> Node:
    """A node that gives in a training pass what it gave in its own mode, and changes no state."""
    if node.op in traits.BATCH_NORM:
        uses_running = not training or node.option("use_global_stats")
        return attrs.evolve(node, options=node.options | {"momentum": "1", "use_global_stats": str(uses_running)})
    if node.op == "Dropout" and not training and node.option("mode") != "always":
        return op("_copy", *node.inputs).node
    if is_random(node):
        advice = " Call hybridize(False) on the block." if node.op == "Dropout" else ""
        raise tangents.refusal(node.op, advice)
    return node


@attrs.define(eq=False)
class _Gradient:
    """A result of `grad(create_graph=True)`. To MXNet its arrays are variables, at which a backward pass ends.

    So each backward pass first computes their gradients h, and then takes the graph for <h, G> as one more head.
    """

    source: Source
    replay: _Replay
    directions: Sequence[str]  # The graph's variables for h


_gradients: weakref.WeakSet[_Gradient] = weakref.WeakSet()  # While it is empty, no tape needs to be searched.


class HigherOrder:
    """`find` gives an array's origin, and `run` computes a graph with the corrections."""

    def __init__(self, find: Callable[[ctypes.c_void_p], Origin | None], run: Runner) -> None:
        self._find, self._run = find, run
        self._sources: dict[str, Source] = {}  # By JSON, since a loop builds the same graph at each step

    def array_backward(self, _: Stock, array: NDArray, out_grad: Any = None, *args: bool, **kwargs: bool) -> None:
        self.backward(patches.STOCK_BACKWARD, array, out_grad, *args, **kwargs)

    def backward(
        self, stock: Stock, heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        heads, head_grads = self._with_further_heads(heads, head_grads, train_mode)
        stock(heads, head_grads, retain_graph, train_mode)
        if not retain_graph:
            history.release(heads)

    def grad(
        self,
        stock: Stock,
        heads: Any,
        variables: Any,
        head_grads: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        train_mode: bool = True,
    ) -> list[NDArray]:
        heads, variables = history.listed(heads), list(history.listed(variables))
        if not heads or not variables or computed_by_torch(heads[0].ctx):
            return stock(heads, variables, head_grads, retain_graph, create_graph, train_mode)
        retain_graph = create_graph if retain_graph is None else retain_graph
        all_heads, all_grads = self._with_further_heads(heads, head_grads, train_mode)
        unasked = self._weights_needed_for_biases(all_heads, variables)
        values = stock(all_heads, variables + unasked, all_grads, retain_graph, False, train_mode)[: len(variables)]
        if isinstance(variables[0], mx.np.ndarray):
            values = [value.as_np_ndarray() for value in values]
        if create_graph:
            replay = _Replay(*([self._find(x.handle) or x for x in arrays] for arrays in (heads, variables)))
            with mx.autograd.record(train_mode=True):
                values = self._differentiable(values, replay, _filled(head_grads, len(heads)))
        if not retain_graph:
            history.release(all_heads)
        return values

    def _weights_needed_for_biases(self, heads: Sequence[NDArray], variables: Sequence[NDArray]) -> list[NDArray]:
        """A dense layer computes its bias's gradient only along with its weight's."""
        if all(array.ndim != 1 for array in variables):
            return []
        asked = [self._find(array.handle) for array in variables]
        records = history.upstream(history.origin(head.handle) for head in heads)
        marked = [record for record in records if record.op == "null" and Origin(record) not in asked]
        return [record.outputs[0] for record in marked]

    def _with_further_heads(self, heads: Any, head_grads: Any, train_mode: bool) -> tuple[Any, Any]:
        """The heads of a backward pass, and those that carry it on through the results of earlier `grad` calls."""
        if not _gradients:
            return heads, head_grads
        heads, head_grads = list(history.listed(heads)), _filled(head_grads, len(history.listed(heads)))
        origins = [history.origin(head.handle) for head in heads]
        records = history.upstream(origins)
        read = {item for record in records for item in record.inputs or () if isinstance(item, Origin)} | set(origins)
        for record in reversed(records):
            if isinstance(gradient := record.options, _Gradient):
                used = [index for index in range(len(record.outputs)) if Origin(record, index) in read]
                found = patches.STOCK_GRAD(
                    heads, [record.outputs[i] for i in used], head_grads, True, False, train_mode
                )
                with mx.autograd.record(train_mode=True):
                    named = {
                        name: array.detach().zeros_like() for name, array in zip(gradient.directions, record.outputs)
                    }
                    named |= {gradient.directions[index]: array for index, array in zip(used, found)}
                    further = self._recorded(gradient.source, gradient.replay, named, False)
                heads, head_grads = heads + further, head_grads + [None] * len(further)
        return heads, head_grads

    def _recorded(
        self, source: Source, replay: _Replay, others: Mapping[str, NDArray], is_numpy: bool
    ) -> list[NDArray]:
        named = replay.arrays | dict(others)
        arrays, origins = [named[name] for name in source.names], list(map(replay.origins.get, source.names))
        outputs = self._run(source, arrays, origins, is_numpy)
        history.add(history.GRAPH, source.symbol, history.sources(origins, arrays), outputs, keep=True)
        return outputs

    def _source(self, outputs: list[Tensor]) -> Source:
        symbol = Graph(outputs).symbol()
        if len(self._sources) >= _MOST_SOURCES:
            self._sources.clear()
        return self._sources.setdefault(symbol.tojson(), Source(symbol))

    def _differentiable(self, values: list[NDArray], replay: _Replay, head_grads: Sequence[Any]) -> list[NDArray]:
        facts = replay.facts()
        factors = [None if array is None else replay.leaf(array, self._find(array.handle)) for array in head_grads]

        def weighted(directions: Mapping[Tensor, Tensor]) -> list[Tensor]:
            pairs = zip(tangents.along(facts, directions), factors, strict=True)
            return [slope if factor is None else op("elemwise_mul", slope, factor) for slope, factor in pairs]

        if len(replay.heads) == 1 and tangents.is_elementwise(facts):
            # The gradient is itself a graph then, so that it has derivatives of any order.
            source = self._source([weighted({x: op("ones_like", x)})[0] for x in replay.variables])
            return self._recorded(source, replay, {}, isinstance(values[0], mx.np.ndarray))

        names = [f"direction{index}" for index in range(len(values))]
        slopes = weighted(dict(zip(replay.variables, map(variable, names), strict=True)))
        # Each variable is in the graph, even if its second derivative is 0.
        gradient = _Gradient(self._source(slopes + [op("zeros_like", x) for x in replay.variables]), replay, names)
        _gradients.add(gradient)
        for value in values:
            value.attach_grad()
        origins = [item for item in map(replay.origins.get, gradient.source.names) if item]
        history.add("an earlier autograd.grad", gradient, origins, values, keep=True)
        return values


def _filled(head_grads: Any, count: int) -> list[NDArray | None]:
    return [None] * count if head_grads is None else list(history.listed(head_grads))
