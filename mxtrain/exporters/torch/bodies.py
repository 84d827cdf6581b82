"""Modules, and what their `forward` does: which tensors enter and leave each call, and the statements in between."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import mxnet as mx
from torch import nn

from mxtrain.exporters.torch.forms import Layer
from mxtrain.exporters.torch.steps import Flow, Step
from mxtrain.exporters.tracing import Call, Path
from mxtrain.graph.nodes import Node, Tensor, upstream
from mxtrain.runtime import gluon

RESERVED = frozenset({*dir(nn.Sequential()), "mxnet_names"})  # Names that a member can't have
_RESULTS = {"add": "total", "plus": "total", "sub": "difference", "minus": "difference", "mul": "product"}
_RESULTS |= {"div": "quotient", "slice": "part", "SliceChannel": "part", "BlockGrad": "detached", "where": "chosen"}
_RESULTS |= {"sum": "total", "Reshape": "reshaped", "transpose": "transposed", "Concat": "joined", "Activation": "x"}
_STATES = {"RNN": ("", "_h", "_c"), "cell": ("_h", "_c")}


@attrs.frozen(eq=False)
class Statement:
    """A line of a `forward`. Modules of one kind that compute the same thing from their arguments share the object."""

    template: str
    inputs: tuple[Value, ...]
    targets: str
    names: tuple[str, ...]  # For its results
    automatic: bool


class Value(NamedTuple):
    """A statement's result, an argument's position, or the text of a parameter."""

    source: Statement | int | str
    output: int = 0


@attrs.frozen
class Body:
    arguments: tuple[str, ...]
    statements: tuple[Statement, ...]
    results: tuple[Value, ...]


@attrs.define(eq=False)
class Module:
    name: str
    parent: Module | None = None
    block: mx.gluon.Block | None = None
    layer: Layer | None = None  # If it is one of PyTorch's or, with a body, a subclass of one
    parameter: str = ""  # MXNet's name, if this is no module but a tensor in its parent
    children: dict[str, Module] = attrs.field(factory=dict)
    bodies: dict[bool, Body] = attrs.field(factory=dict)  # By whether it is training

    @property
    def kind(self) -> str:
        """What its class is to be named after."""
        if self.block is None:
            return "".join(word[:1].upper() + word[1:] for word in re.split(r"\d", self.name)[0].split("_"))
        return type(self.block).__name__ + (gluon.activation_type(getattr(self.block, "act", None)) or "").capitalize()

    @property
    def key(self) -> str:
        """Its name in the state_dict."""
        return f"{self.parent.key}.{self.name}".removeprefix(".") if self.parent else ""

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def text(self, owner: Module | None = None) -> str:
        """How a method of `owner`, or of the root, refers to it."""
        if self is owner or self.parent is None:
            return "self"
        return self.parent.text(owner) + (f"[{self.name}]" if self.name.isdigit() else f".{self.name}")

    def holds(self, other: Module | None) -> bool:
        return other is not None and (other is self or self.holds(other.parent))


def _result_name(step: Step) -> str:
    """What to call the result of a step that has an automatic name."""
    words = re.sub(r"^_(contrib|npi|npx|np)_|^(elemwise|broadcast)_(?=add|sub|mul|div)|_scalar$", "", step.op).strip(
        "_"
    )
    return _RESULTS.get(words.split("_")[0], words.lower())


class Writer:
    """Turns the calls of one Flow into bodies."""

    def __init__(
        self,
        flow: Flow,
        inputs: Sequence[str],
        module_at: Callable[[Path], Module],
        layers: Mapping[Node, Module],
        homes: Mapping[str, tuple[Module, str]],
        statements: dict[object, Statement],
    ) -> None:
        self._flow, self._inputs, self._module_at = flow, inputs, module_at
        self._layers, self._homes, self._statements = layers, homes, statements
        self._began = {call: index for index, call in enumerate(flow.calls)}
        self._signatures: dict[Call, tuple[list[Tensor], list[Tensor], tuple[str, ...]]] = {}  # And the results' names

    def _is_parameter(self, tensor: Tensor) -> bool:
        return tensor.node.is_variable and tensor.node.name not in self._inputs

    def _lineages(self, inlined: Collection[Path]) -> dict[Node, list[Call]]:
        """For each step, the calls around it that become calls of modules. A module can use only what it holds."""
        steps = [step for step in self._flow.steps if not step.is_variable]
        dropped: set[Call] = set()
        for step in steps:
            used = [self._homes[tensor.node.name][0] for tensor in step.inputs if self._is_parameter(tensor)]
            used += [self._layers[step]] if step.layer else []
            for call in reversed(step.call.lineage()):
                if all(map(self._module_at(call.path).holds, used)) and call.path not in inlined:
                    used = [self._module_at(call.path)]
                else:
                    dropped.add(call)
        # A module that gets no tensor doesn't know the device.
        fed = {
            call
            for step in steps
            for tensor in step.inputs
            if not self._is_parameter(tensor)
            for call in step.call.lineage()
            if tensor.node.is_variable or call not in tensor.node.call.lineage()  # type: ignore[attr-defined]
        }
        dropped |= {
            call for step in steps if "$device" in step.template for call in step.call.lineage()[1:] if call not in fed
        }
        return {step: [call for call in step.call.lineage() if call not in dropped] for step in steps}

    def _crossings(self, lineages: Mapping[Node, list[Call]]) -> tuple[dict[Call, list[Tensor]], ...]:
        """The tensors that enter each call, and those that leave it: first its block's own, then any that leak."""
        flow, root = self._flow, self._flow.calls[0]
        entering: dict[Call, list[Tensor]] = defaultdict(list)
        leaving: dict[Call, list[Tensor]] = defaultdict(list)
        readings = [(tensor, lineage) for step, lineage in lineages.items() for tensor in step.inputs]
        for call in flow.calls[1:]:
            leaving[call] = [tensor for tensor in call.results if call in lineages.get(tensor.node, ())]
            readings += [
                (tensor, lineages[tensor.node][: lineages[tensor.node].index(call) + 1]) for tensor in leaving[call]
            ]
        for tensor, readers in readings + [(tensor, [root]) for tensor in flow.outputs]:
            makers = lineages.get(tensor.node, [root])
            for call in [call for call in readers if call not in makers and not self._is_parameter(tensor)]:
                entering[call].append(tensor)
            for call in [call for call in makers if call not in readers]:
                leaving[call].append(tensor)
        for call, tensors in entering.items():
            tensors[:0] = [tensor for _, tensor in call.arguments if tensor in tensors]
        return entering, leaving

    def bodies(self, inlined: Collection[Path]) -> Iterator[tuple[Call, Body]]:
        """The body of each call, inner ones first."""
        flow, lineages = self._flow, self._lineages(inlined)
        entering, leaving = self._crossings(lineages)
        members: dict[Call, dict[Node | Call, None]] = defaultdict(dict)
        for step, lineage in lineages.items():
            inner: list[Node | Call] = [*lineage[1:], step]
            for call, member in zip(lineage, inner):
                members[call][member] = None
        for call in [call for call in reversed(flow.calls[1:]) if call in members]:
            arguments, results = list(dict.fromkeys(entering[call])), list(dict.fromkeys(leaving[call]))
            values = {tensor: Value(index) for index, tensor in enumerate(arguments)}
            labels = {tensor: name for name, tensor in reversed(call.arguments)}
            body = self._body(call, list(members[call]), values, [labels.get(t, "x") for t in arguments], results)
            names = [source.names[output] for source, output in body.results if isinstance(source, Statement)]
            self._signatures[call] = arguments, results, tuple(names)
            yield call, body
        root, variables = flow.calls[0], [step for step in flow.steps if step.is_variable and step.name in self._inputs]
        values = {Tensor(step): Value(self._inputs.index(step.name)) for step in variables}
        yield root, self._body(root, list(members[root]), values, self._inputs, flow.outputs)

    def _ordered(self, members: list[Node | Call], results: list[Tensor]) -> list[Node | Call]:
        """Blocks run in the order in which they were called, and anything else just before it is needed."""
        nodes = {member: Node("member", "") for member in members}
        makers = {tensor: nodes[m] for m in members if isinstance(m, Call) for tensor in self._signatures[m][1]}

        def links(tensors: Sequence[Tensor]) -> list[Tensor]:
            found = [makers.get(tensor) or nodes.get(tensor.node) for tensor in tensors]
            return [Tensor(node) for node in found if node]

        for member, node in nodes.items():
            node.inputs = links(self._signatures[member][0] if isinstance(member, Call) else member.inputs)
        calls: dict[Node | Call, Call] = {member: member for member in members if isinstance(member, Call)}
        calls |= {member: member.call for member in members if isinstance(member, Step) and member.layer}
        blocks = sorted((m for m in calls if not calls[m].is_symbol), key=lambda member: self._began[calls[member]])
        originals = {node: member for member, node in nodes.items()}
        return [originals[node] for node in upstream([Tensor(nodes[member]) for member in blocks] + links(results))]

    def _body(
        self,
        call: Call,
        members: list[Node | Call],
        values: dict[Tensor, Value],
        arguments: Sequence[str],
        results: list[Tensor],
    ) -> Body:
        module, statements = self._module_at(call.path), []
        repeats: Counter[object] = Counter()

        def value(tensor: Tensor) -> Value:
            if not self._is_parameter(tensor):
                return values[tensor]
            home, rest = self._homes[tensor.node.name]
            return Value(home.text(module) + rest)

        for member in self._ordered(members, results):
            if isinstance(member, Call):
                callee, (inputs, outputs, names) = self._module_at(member.path), self._signatures[member]
                template = f"$layer({', '.join(f'${index}' for index in range(len(inputs)))})"
                targets = ", ".join(f"${index}" for index in range(len(outputs))) if len(outputs) > 1 else ""
                label, automatic = "", False
            else:
                assert isinstance(member, Step)
                callee, inputs = self._layers.get(member, module), member.inputs
                template, targets, automatic = member.template, member.targets, member.automatic and not member.layer
                outputs, names = [Tensor(member, index) for index in range(targets.count("$") or 1)], ()
                label = "" if member.layer else _result_name(member) if automatic else member.label
            label = label or re.sub(r"^self\W?|\[|\]", "", callee.text(module)).rpartition(".")[2] or "x"
            if len(outputs) == 1 or not names:
                suffixes = _STATES.get(getattr(member, "op", ""), range(len(outputs)))
                names = tuple(f"{label}{suffix}" for suffix in suffixes) if len(outputs) > 1 else (label,)
            if automatic or len(outputs) > 1:
                owner = member.parent if isinstance(member, Call) else member.call
                own = [owner.names.get(tensor) if owner else None for tensor in outputs]
                names, automatic = tuple(a or b for a, b in zip(own, names)), automatic and not any(own)
            template = template.replace("$layer", "super().forward" if callee is module else callee.text(module))
            key = module.kind, template, tuple(map(value, inputs)), targets
            repeats[key] += 1
            statement = self._statements.setdefault((key, repeats[key]), Statement(*key[1:], names, automatic))
            statements.append(statement)
            values |= {tensor: Value(statement, index) for index, tensor in enumerate(outputs)}
        return Body(tuple(arguments), tuple(statements), tuple(map(value, results)))
