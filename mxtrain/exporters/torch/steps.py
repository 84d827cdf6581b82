"""A traced graph as steps: each node with the text that computes it, and the call that it belongs to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from fractions import Fraction

import attrs
import numpy as np

from mxtrain.exporters.sizes import Formula, Sizes, dtypes_of, shapes_of
from mxtrain.exporters.torch.expressions import constant_form, own_form
from mxtrain.exporters.torch.forms import Form, Layer, View
from mxtrain.exporters.torch.helpers import Helpers
from mxtrain.exporters.torch.layers import cell_form, layer_form, lone_layer
from mxtrain.exporters.torch.table import registered, table_form
from mxtrain.exporters.tracing import PAUSED, Call, Path, Trace
from mxtrain.graph.nodes import PREFIX, Graph, Node, Tensor, upstream
from mxtrain.graph.shapes import Spec, has_open_shape, tensor_dtypes

# What MXNet names a node after, where that is not its operator
_HINTS = r"plus|minus|mul|div|power|split|swapaxes|broadcast(axes|plus|minus)|stopgradient|identity|flip|cast|concat"


@attrs.define(eq=False, repr=False, kw_only=True)
class Step(Node):
    """A variable, or an expression of its `inputs`, which are other steps' results."""

    call: Call
    template: str = ""
    targets: str = ""
    layer: Layer | None = None
    lone: Layer | None = None  # What it is instead, if it is all that its block does
    label: str = ""  # Its name within its call. That of a layer with weights is the stem of their names.
    automatic: bool = False  # Whether MXNet or Gluon has made the name up

    @property
    def has_weights(self) -> bool:
        return bool(self.layer and self.layer.weights)


@attrs.frozen
class Flow:
    """A Trace with steps for its nodes. The steps are in an order in which they can run."""

    outputs: list[Tensor]
    steps: list[Step]
    calls: list[Call]


def _kept_results(trace: Trace) -> Graph:
    """The graph, with the results that a block has to return in one call because they are used after another."""
    graph = Graph(list(trace.graph.outputs))
    while True:
        tensors = set(graph.tensors())
        used: dict[Path, set[int]] = defaultdict(set)
        calls = [call for call in trace.calls[1:] if tensors.intersection(call.results)]
        for call in calls:
            used[call.path] |= {index for index, tensor in enumerate(call.results) if tensor in tensors}
        wanted = [tensor for call in calls for index, tensor in enumerate(call.results) if index in used[call.path]]
        if tensors.issuperset(wanted):
            return graph
        graph.outputs += wanted


def _label(node: Node, form: Form, call: Call) -> tuple[str, bool]:
    """A step's name, and whether that is an automatic one."""
    name = node.name.removesuffix("_fwd")
    first = next(iter(form.layer.weights.values())).name if form.layer and form.layer.weights else ""
    if stem := re.fullmatch(r"(.+)[_.](weight|gamma|alpha|parameters)", first):
        name = stem[1]
    if call.block is not None:
        name = name.removeprefix(call.block.prefix)
    kind = re.sub(r"^_(contrib|npi|npx|np)_|_", "", node.op).lower()
    numbered = re.search(rf"({kind}|{_HINTS})(scalar)?\d+$", name.replace("_", ""))
    return name, bool(numbered) or name in ("", "fwd") or name.startswith(PREFIX)


def _form(view: View, formulas: Mapping[Node, list[Formula]], in_memory: bool) -> Form:
    node = view.node
    if registered(node):
        return table_form(view, in_memory)
    if node in formulas:
        return constant_form(view, formulas[node], in_memory)
    if node.op in ("_zeros", "_ones", "_npi_zeros", "_npi_ones"):
        return constant_form(view, [Formula((), Fraction(size)) for size in node.entries("shape")], in_memory)
    return layer_form(view) or own_form(view) or table_form(view, in_memory)


def flow_of(
    trace: Trace, specs: Mapping[str, Spec], params: Mapping[str, np.ndarray], helpers: Helpers, in_memory: bool
) -> Flow:
    """Write each node. The trace is left as it is."""
    graph = _kept_results(trace)
    nodes, readers, used = graph.nodes(), graph.consumers(), graph.tensors_by_node()
    sizes = Sizes(graph, shapes_of(specs), shapes_of(params))
    dtypes = tensor_dtypes(graph, dtypes_of({**specs, **params}))
    calls = {call: attrs.evolve(call) for call in trace.calls}
    owners = {node: calls[call] for node, call in trace.owners.items()}
    for node in reversed(nodes):  # The nodes that the export has added belong to their readers.
        owner = owners.setdefault(node, calls[trace.calls[0]])
        owners |= {tensor.node: owner for tensor in node.inputs if tensor.node not in owners}

    formulas: dict[Node, list[Formula]] = {}
    if constants := list(filter(has_open_shape, nodes)):
        sizes.free_every_axis()
        formulas = dict(sizes.open_constants({node: _nearby(node, owners[node], readers) for node in constants}))

    steps: dict[Node, Step] = {}
    same: dict[Tensor, Tensor] = {}  # Tensors that are just other ones

    def add(node: Node, form: Form, call: Call, lone: Layer | None = None) -> Step:
        label, automatic = _label(node, form, call)
        inputs = list(node.inputs if form.inputs is None else form.inputs)
        steps[node] = Step(node.op, node.name, inputs=inputs, call=call, label=label, automatic=automatic, lone=lone)
        steps[node].template, steps[node].targets, steps[node].layer = form.template, form.targets, form.layer
        return steps[node]

    for node in nodes:
        view = View(node, sizes, dtypes, readers, helpers)
        form = Form("") if node.is_variable else _form(view, formulas, in_memory)
        add(node, form, owners[node], None if node.is_variable or registered(node) else lone_layer(view))
        same |= {Tensor(reader): reader.inputs[0] for reader in form.replaces}
        if form.template == "$0":
            same[Tensor(node)] = node.inputs[0]
        elif node.op == "amp_multicast" and len({dtypes[tensor] for tensor in node.inputs}) == 1:
            same |= {Tensor(node, index): tensor for index, tensor in enumerate(node.inputs)}
        for tensor in used[node] if node.option(PAUSED) and node.op not in ("null", "BlockGrad") else ():
            if not all(reader and reader.option(PAUSED) for reader in readers[tensor]):
                detached = Node("BlockGrad", "")
                add(detached, Form("$0.detach()", []), owners[node]).inputs = [
                    same.get(tensor) or Tensor(steps[node], tensor.output)
                ]
                same[tensor] = Tensor(detached)
    for call in calls.values():
        arguments = [tensor for _, tensor in call.arguments]
        is_whole = call.parent and all(len(sizes.dims.get(tensor, ())) == 2 for tensor in arguments)
        if is_whole and not call.results[0].node.option(PAUSED) and (cell := cell_form(call.block, arguments, params)):
            add(node := Node("cell", ""), cell, call)
            same |= {tensor: Tensor(node, index) for index, tensor in enumerate(call.results[1:])}

    def resolved(tensor: Tensor) -> Tensor:
        while tensor in same:
            tensor = same[tensor]
        return Tensor(steps.get(tensor.node, tensor.node), tensor.output)

    for step in steps.values():
        step.inputs = list(map(resolved, step.inputs))
    for call in calls.values():
        call.parent = call.parent and calls[call.parent]
        call.arguments = [(name, resolved(tensor)) for name, tensor in call.arguments]
        call.names = {resolved(tensor): name for tensor, name in reversed(call.names.items())}
        call.results = [resolved(tensor) for tensor in call.results if tensor in sizes.dims]
    ordered = [step for step in upstream(map(resolved, graph.outputs)) if isinstance(step, Step)]
    return Flow(list(map(resolved, trace.graph.outputs)), ordered, list(calls.values()))


def _nearby(constant: Node, call: Call, readers: Mapping[Tensor, list[Node | None]]) -> list[Tensor]:
    """The tensors that a constant would best take its sizes from: its block's arguments, and its readers' operands."""
    operands = [tensor for reader in readers[Tensor(constant)] if reader for tensor in reader.inputs]
    return [tensor for _, tensor in call.arguments] + operands
