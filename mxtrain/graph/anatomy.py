"""What the tensors of a graph are, and which outputs of MXNet's backward graph are their gradients."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import attrs
import mxnet as mx

from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor

Entry = tuple[str, int, int]  # In the backward graph: a node's name, which node of that name, and which output

_PARAMETER = re.compile(r"(weight|bias|gamma|beta|alpha|parameters)$")
_DATA = re.compile(r"(data|label|input|target|mask|^x|^y)s?\d*$")


@attrs.frozen
class Origin:
    """Where in the model a tensor comes from."""

    name: str
    kind: str
    layer: str
    op: str = ""
    inputs: tuple[str, ...] = ()
    of: str = ""  # For a gradient: the kind of its tensor
    source: str = ""  # For a gradient or an operator's input: the name of its tensor

    @classmethod
    def parameter(cls, name: str, kind: str = "weight") -> Origin:
        layer = re.sub(r"_(weight|bias|gamma|beta|alpha|parameters|(moving|running)_(mean|var))$", "", name)
        return cls(name, kind, layer)

    def gradient(self, op: str = "", inputs: Sequence[str] = ()) -> Origin:
        return Origin(f"{self.name}_backward", "gradient", self.layer, op, tuple(inputs), self.kind, self.name)


def _takes_labels(node: Node, slot: int) -> bool:
    """Whether an input holds labels or ids, whose gradient means nothing and may be garbage."""
    return node.op in (traits.INDEX_LATER if slot else traits.INDEX_FIRST)


class Anatomy:
    """The visible tensors of a symbol under MXNet's names for them."""

    def __init__(self, symbol: mx.sym.Symbol) -> None:
        graph, named = Graph.parse_with_names(symbol)
        self.nodes = [node for node in graph.nodes() if not node.is_variable]
        self._names = {(tensor.node.name, tensor.output): name for name, tensor in named.items()}
        self.readers: dict[Tensor, list[tuple[Node, int]]] = defaultdict(list)
        self._differentiable = {tensor.node for tensor in graph.outputs}
        for node in reversed(self.nodes):
            for slot, tensor in enumerate(node.inputs):
                if node in self._differentiable and not _takes_labels(node, slot):
                    self._differentiable.add(tensor.node)
                    self.readers[tensor].append((node, slot))
        self.heads = set(graph.outputs)
        self.tensors = named
        self.origins = {name: self._origin(name, tensor.node) for name, tensor in named.items()}
        self.gradients = {name: self.gradient(self.origins[name]) for name in named if self.readers[named[name]]}
        # A name is listed twice if two nodes share it.
        self.outputs = [name for name in symbol.get_internals().list_outputs() if not named[name].node.is_variable]
        self.custom = {node.name for node in self.nodes if node.op == "Custom"}
        self.by_name = {node.name: node for node in self.nodes}

    def name(self, tensor: Tensor) -> str:
        return self._names.get((tensor.node.name, tensor.output), tensor.node.name)

    def _origin(self, name: str, node: Node) -> Origin:
        if node.is_variable:
            return Origin(name, "input", name)
        return Origin(name, "activation", node.name, node.function, tuple(map(self.name, node.inputs)))

    def gradient(self, origin: Origin) -> Origin:
        tensor = self.tensors.get(origin.name)
        if not tensor or not self.readers[tensor]:
            return origin.gradient()
        readers = list(dict.fromkeys(node for node, _ in self.readers[tensor]))
        op = "gradient of " + " and ".join(f"{node.function} ({node.name})" for node in readers)
        inputs = [f"{self.name(Tensor(node))}_backward" for node in readers]
        return origin.gradient(op, inputs + [self.name(t) for node in readers for t in node.inputs])

    def is_weight(self, name: str, has_gradient: bool) -> bool:
        """Tell weights from data in an executor, which knows only arguments."""
        if _PARAMETER.search(name):
            return True
        readers = self.readers[self.tensors[name]]
        if any(node.op in traits.WEIGHTED for node, _ in readers):
            return all(slot > 0 for node, slot in readers if node.op in traits.WEIGHTED)
        return has_gradient and bool(readers) and not _DATA.search(name)

    def gradient_entries(self, listing: str) -> dict[Entry, list[str]]:
        """Which tensors each entry of the backward graph is the gradient of. `listing` is an executor's `debug_str()`.

        The listing links nodes by name, and all sums of gradients have the same one. So this repeats the way
        MXNet derives gradients, and keeps only what the listing confirms.
        """
        backward = _Listing(listing)
        repeated = {name for name, count in Counter(node.name for node in self.nodes).items() if count > 1}
        found: dict[Tensor, Entry] = {}

        def parts(tensor: Tensor) -> Iterator[Entry | None]:
            for node, slot in self.readers[tensor]:
                entry = f"{node.name}_backward", 0, slot - (node.op == "where")
                if node.op in traits.HANDS_GRADIENT_ON:
                    yield found.get(Tensor(node))
                elif node.name not in repeated and (entry[0], entry[2]) in backward.used:
                    yield entry
                elif node.op != "BlockGrad" and node.op not in traits.SHAPE_ONLY:
                    yield None

        outputs = defaultdict(list)
        for tensor in list(self.readers):
            outputs[tensor.node].append(tensor)
        for node in reversed(self.nodes):
            for tensor in outputs[node] if node.name not in repeated else ():
                terms = list(parts(tensor))
                known = [term for term in terms if term]
                entry = known[0] if len(known) == 1 else backward.sum_of(known)
                read_by_own = backward.inputs.get(f"{node.name}_backward")
                certain = len(known) == len(terms) and tensor not in self.heads
                if entry and ((entry[0], entry[2]) in read_by_own if read_by_own else certain):
                    found[tensor] = entry
        entries = defaultdict(list)
        for tensor, entry in found.items():
            entries[entry].append(self.name(tensor))
        return entries


class _Listing:
    """The links between the nodes that an executor's `debug_str` lists."""

    def __init__(self, text: str) -> None:
        self.inputs: dict[str, list[tuple[str, int]]] = {}
        self.used: set[tuple[str, int]] = set()
        self._sums: dict[tuple[tuple[str, int], ...], list[Entry]] = defaultdict(list)
        count = 0
        renamed: dict[str, str] = {}
        for op, name, lines in re.findall(r"^Op:(.*?), Name=(.*)\nInputs:\n((?:\t.*\n)*)", text, re.MULTILINE):
            links = [(renamed.get(node, node), int(index)) for node, index in re.findall(r"\]=(.*)\((\d+)\)", lines)]
            if op == "_backward_Custom":  # It has the name of its forward node.
                renamed[name] = f"{name}_backward"
                name = renamed[name]
            self.inputs[name] = links
            self.used.update(links)
            if name == "sum_grad":
                self._sums[tuple(sorted(links))].append((name, count, 0))
                count += 1

    def sum_of(self, terms: list[Entry]) -> Entry | None:
        candidates = self._sums.get(tuple(sorted((name, output) for name, _, output in terms)), [])
        return candidates[0] if len(candidates) == 1 else None
