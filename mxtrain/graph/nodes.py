"""A Symbol as a graph of Python objects that can be inspected and edited."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import mxnet as mx

from mxtrain.graph import traits
from mxtrain.graph.options import value_of

PREFIX = "mxtrain_"  # Starts the name of every node that is not the user's.
_VERSION = {"attrs": {"mxnet_version": ["int", 10901]}}  # Without it, MXNet would upgrade the graph as an old one.


@attrs.define(eq=False, repr=False)
class Node:
    """An operator or, with the operator "null", a variable."""

    op: str
    name: str
    options: dict[str, str] = attrs.field(factory=dict)  # As text, and only those that are stated
    inputs: list[Tensor] = attrs.field(factory=list)
    subgraphs: list[dict[str, Any]] = attrs.field(factory=list)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    def option(self, key: str) -> Any:
        """An option as a value of its type, or else MXNet's default. It is None if the operator has no such option."""
        return value_of(self.op, key, self.options.get(key))

    def entries(self, key: str) -> tuple[Any, ...]:
        """An option as a tuple, for one such as `axis`, which is None, a number or a tuple by the operator."""
        value = self.option(key)
        return () if value is None else value if isinstance(value, tuple) else (value,)

    @property
    def function(self) -> str:
        """The operator or, for an activation, its type."""
        return self.option("act_type") if self.op in traits.ACTIVATION else self.op

    def bodies(self) -> list[mx.sym.Symbol]:
        """The graphs inside a loop or a condition."""
        return [mx.sym.load_json(json.dumps(body | _VERSION)) for body in self.subgraphs]

    def alone(self) -> mx.sym.Symbol:
        """The node with all its outputs, on the variables input0, input1 and so on."""
        inputs = [variable(f"input{index}") for index in range(len(self.inputs))]
        internals = Graph([Tensor(attrs.evolve(self, inputs=inputs))]).symbol().get_internals()
        return mx.sym.Group(list(internals)[len(inputs) :], type(internals))


class Tensor(NamedTuple):
    """One output of a node."""

    node: Node
    output: int = 0


def variable(name: str, **options: object) -> Tensor:
    return op("null", name=name, **options)


def op(kind: str, *inputs: Tensor, name: str = "", **options: object) -> Tensor:
    """A new node. Without a name, it gets one under PREFIX when the graph becomes a Symbol."""
    return Tensor(Node(kind, name, {key: str(value) for key, value in options.items()}, list(inputs)))


def upstream(tensors: Iterable[Tensor], stop: Iterable[str] = ()) -> list[Node]:
    """The nodes that `tensors` depend on, inputs first. The walk does not pass operators in `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(tensor.node, False) for tensor in reversed(list(tensors))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node.op not in stop:
                stack.extend((tensor.node, False) for tensor in reversed(node.inputs))
    return order


def variable_names(tensors: Iterable[Tensor]) -> list[str]:
    return [node.name for node in upstream(tensors) if node.is_variable]


def variable_options(symbol: mx.sym.Symbol) -> dict[str, dict[str, str]]:
    """Each variable's attributes, such as `__lr_mult__`. `Symbol.attr_dict` fails on a name with "$" in it."""
    return {node.name: node.options for node in Graph.parse(symbol).nodes() if node.is_variable}


def _respell_target_shape(reshape: Node) -> None:
    """MXNet logs a line each time that it infers a shape from this old option, in which 0 means what is now -1."""
    target = reshape.option("target_shape")
    if not target or reshape.option("shape"):
        return
    sizes = [size or -1 for size in target]
    if reshape.option("keep_highest"):
        sizes[0] = 0
    if sizes.count(-1) < 2:  # With more, the shape follows from later layers.
        reshape.options |= {"shape": str(tuple(sizes)), "reverse": "False"}


@attrs.define(eq=False)
class Graph:
    """Everything that `outputs` depend on."""

    outputs: list[Tensor]

    @classmethod
    def parse(cls, symbol: mx.sym.Symbol) -> Graph:
        return cls._parse(symbol)[0]

    @classmethod
    def parse_with_names(cls, symbol: mx.sym.Symbol) -> tuple[Graph, dict[str, Tensor]]:
        """The graph, and each of its tensors under MXNet's name for it."""
        graph, nodes = cls._parse(symbol)
        internals = symbol.get_internals()
        heads = json.loads(internals.tojson(remove_amp_cast=False))["heads"]
        names = internals.list_outputs()
        return graph, {name: Tensor(nodes[head[0]], head[1]) for name, head in zip(names, heads, strict=True)}

    @classmethod
    def _parse(cls, symbol: mx.sym.Symbol) -> tuple[Graph, list[Node]]:
        description = json.loads(symbol.tojson(remove_amp_cast=False))
        nodes: list[Node] = []
        # Variables of one name are one parameter. Left apart, each would overwrite the other's gradient.
        variables: dict[str, Node] = {}
        for entry in description["nodes"]:
            inputs = [Tensor(nodes[source[0]], source[1]) for source in entry["inputs"]]
            node = Node(entry["op"], entry["name"], entry.get("attrs", {}), inputs, entry.get("subgraphs", []))
            if node.op == "Reshape":
                _respell_target_shape(node)
            nodes.append(variables.setdefault(node.name, node) if node.is_variable else node)
        return cls([Tensor(nodes[head[0]], head[1]) for head in description["heads"]]), nodes

    def nodes(self) -> list[Node]:
        return upstream(self.outputs)

    def tensors(self) -> list[Tensor]:
        """Every tensor that is used, in the order of computation."""
        return list(dict.fromkeys([tensor for node in self.nodes() for tensor in node.inputs] + self.outputs))

    def tensors_by_node(self) -> Mapping[Node, list[Tensor]]:
        """Each node's outputs that are used, by rising index."""
        used: dict[Node, list[Tensor]] = defaultdict(list)
        for tensor in sorted(self.tensors(), key=lambda tensor: tensor.output):
            used[tensor.node].append(tensor)
        return used

    def consumers(self) -> Mapping[Tensor, list[Node | None]]:
        """Who reads each tensor. None stands for the graph's outputs."""
        readers: dict[Tensor, list[Node | None]] = defaultdict(list)
        for node in self.nodes():
            for tensor in node.inputs:
                readers[tensor].append(node)
        for tensor in self.outputs:
            readers[tensor].append(None)
        return readers

    def structure(self) -> list[object]:
        """What the graph computes, apart from its operators' names."""
        order = {node: index for index, node in enumerate(self.nodes())}
        steps = [(node.name if node.is_variable else node.op, dict(node.options), node.inputs) for node in order]
        steps.append(("", {}, self.outputs))
        return [(kind, options, [(order[t.node], t.output) for t in inputs]) for kind, options, inputs in steps]

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Make the readers of `old` read `new`, which may itself be computed from `old`."""
        for node in self.nodes():
            node.inputs = [new if tensor == old else tensor for tensor in node.inputs]
        self.outputs = [new if tensor == old else tensor for tensor in self.outputs]

    def symbol(self) -> mx.sym.Symbol:
        nodes = self.nodes()
        position = {node: index for index, node in enumerate(nodes)}

        def links(tensors: list[Tensor]) -> list[list[int]]:
            return [[position[tensor.node], tensor.output, 0] for tensor in tensors]

        def entry(node: Node) -> dict[str, object]:
            name = node.name or f"{PREFIX}{node.op.strip('_').lower()}{position[node]}"
            extra = {"subgraphs": node.subgraphs} if node.subgraphs else {}
            return {"op": node.op, "name": name, "attrs": node.options, "inputs": links(node.inputs), **extra}

        description: dict[str, object] = {
            "nodes": [entry(node) for node in nodes],
            "arg_nodes": [position[node] for node in nodes if node.is_variable],
            "heads": links(self.outputs),
        }
        return mx.sym.load_json(json.dumps(description | _VERSION, ensure_ascii=False))
