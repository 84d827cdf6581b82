"""The form that corrections and rewrites share: a condition on one node, and what to compute in its place."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import attrs
import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.errors import ShapeError
from mxtrain.graph import traits
from mxtrain.graph.nodes import Graph, Node, Tensor
from mxtrain.graph.shapes import Shape, tensor_dtypes, tensor_shapes


@attrs.frozen
class Setting:
    """How a graph is going to be run."""

    shapes: Mapping[str, Shape]  # Of its variables
    dtypes: Mapping[str, DTypeLike]
    params: Collection[str] = ()  # The variables that don't come from the batch: their names, or a dict of arrays
    differentiated: Collection[str] = ()  # The variables that get a gradient
    training: bool = False
    on_cpu: bool = True
    optimize: bool = True
    watched: bool = False  # A Monitor must see every tensor of the user's graph.
    is_call: bool = False  # The graph is one call under autograd, so unseen code reads its inputs and outputs.
    among_convolutions: bool = False  # That code has convolutions, so it may use any layout.
    views: Collection[str] = ()  # The variables that may be reshaped or sliced views of other arrays
    accumulated: Collection[str] = ()  # The variables whose gradients are added to an array, as with grad_req="add"
    static_memory: bool = False  # The graph runs as a CachedOp with `static_alloc`.


class UnknownShapeError(ShapeError, KeyError):
    """A rule needs a shape that depends on the data's values."""

    __str__ = ShapeError.__str__  # KeyError's would quote the message.


class _Shapes(dict[Tensor, Shape]):
    def __missing__(self, tensor: Tensor) -> Shape:
        raise UnknownShapeError(
            f"The shape of {tensor.node.name or tensor.node.op!r} can't be inferred, and a layer next to it needs that "
            "to be computed correctly. If it depends on the data's values, write the net as a Gluon block."
        )


def _numpy_shapes(graph: Graph, given: Mapping[str, Shape]) -> dict[Tensor, Shape]:
    """In NumPy mode, () and sizes of 0 are shapes like any other."""
    tensors = graph.tensors()
    symbol = Graph(tensors).symbol()
    try:
        shapes = symbol.infer_shape_partial(**{name: given[name] for name in symbol.list_inputs() if name in given})[1]
    except mx.MXNetError:
        return tensor_shapes(graph, given)  # It names the layer, or infers what it can.
    known = {tensor: shape for tensor, shape in zip(tensors, shapes) if shape is not None and -1 not in shape}
    # Inferring the shape of `hstack` erases those of its inputs.
    return known | {x: given[x.node.name] for x in tensors if x.node.is_variable and x.node.name in given}


class Facts:
    """What rules may ask about a graph. Each answer is worked out when it is first needed."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.graph, self.setting = graph, setting

    @functools.cached_property
    def operators(self) -> list[Node]:
        return [node for node in self.graph.nodes() if not node.is_variable]

    @functools.cached_property
    def shapes(self) -> dict[Tensor, Shape]:
        infer = _numpy_shapes if mx.util.is_np_shape() else tensor_shapes
        return _Shapes(infer(self.graph, self.setting.shapes))

    @property
    def has_shapes(self) -> bool:
        """Whether a rule has asked for a shape. If none has, the same rules match at any shape."""
        return "shapes" in vars(self)

    @functools.cached_property
    def dtypes(self) -> dict[Tensor, np.dtype]:
        return tensor_dtypes(self.graph, self.setting.dtypes)

    @functools.cached_property
    def readers(self) -> Mapping[Tensor, list[Node | None]]:
        return self.graph.consumers()

    @functools.cached_property
    def last_outputs(self) -> dict[Node, int]:
        """The index of each node's last output that is read."""
        return dict(sorted(self.graph.tensors(), key=lambda tensor: tensor.output))

    @functools.cached_property
    def differentiated(self) -> set[Node]:
        """The nodes that are computed from a variable that gets a gradient."""
        found: set[Node] = set()
        for node in self.graph.nodes():
            is_source = node.is_variable and node.name in self.setting.differentiated
            passes_on = node.op not in traits.NO_GRADIENT and any(tensor.node in found for tensor in node.inputs)
            if is_source or passes_on:
                found.add(node)
        return found

    @functools.cached_property
    def near_convolutions(self) -> set[Node]:
        """The nodes whose outputs, or the gradients of those, may be in a layout that a convolution has chosen."""
        sources = [tensor.node for tensor in self.graph.outputs] if self.setting.among_convolutions else []
        for node in self.graph.nodes():
            if node.op in traits.CONVOLUTION:
                sources += [node, node.inputs[0].node]
            elif node.is_variable and self.setting.among_convolutions and node.name not in self.setting.params:
                sources.append(node)
        return self.sharing_layouts(sources)

    def sharing_layouts(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and those to which a layout can pass from their outputs, forward or backward."""
        pending, found = list(nodes), set[Node]()
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += self._layout_links.get(node, ())
        return found

    @functools.cached_property
    def _layout_links(self) -> Mapping[Node, list[Node]]:
        links: dict[Node, list[Node]] = defaultdict(list)
        for node in self.operators:
            if node.op not in traits.PLAIN_LAYOUT and node.op not in traits.CONVOLUTION:
                for tensor in node.inputs[:1] if "Norm" in node.op else node.inputs:
                    links[node].append(tensor.node)
                    links[tensor.node].append(node)
        return links


@attrs.frozen
class Rule:
    """For nodes of one of `operators` that meet `condition`, `rewrite` builds the tensors that replace their outputs.

    `rewrite` may use the node's inputs, or the node itself, but must not change it.
    """

    operators: Collection[str] | None  # None stands for all.
    condition: Callable[[Node, Facts], bool]
    rewrite: Callable[[Node, Facts], Tensor | Sequence[Tensor]]

    def matches(self, facts: Facts) -> list[Node]:
        candidates = [node for node in facts.operators if self.operators is None or node.op in self.operators]
        return [node for node in candidates if self.condition(node, facts) and not _has_empty_input(node, facts)]


def _has_empty_input(node: Node, facts: Facts) -> bool:
    """NumPy mode has such arrays. They hold nothing to get wrong, and some classic operators crash on them."""
    return mx.util.is_np_shape() and any(0 in facts.shapes.get(tensor, ()) for tensor in node.inputs)


def apply(rules: Iterable[Rule], graph: Graph, setting: Setting) -> bool:
    """Apply each rule in turn, to all the nodes that it matches. Their names pass on to the replacements.

    Returns whether the graph has changed.
    """
    facts = first = Facts(graph, setting)
    for rule in rules:
        if matched := rule.matches(facts):
            rewritten = {node: rule.rewrite(node, facts) for node in matched}
            settle_open_shapes(facts)
            _substitute(graph, rewritten)
            facts = Facts(graph, setting)
    return facts is not first


def settle_open_shapes(facts: Facts) -> None:
    """Write down the shapes that MXNet infers from a tensor's readers, since their replacements may not tell them."""
    for node in facts.graph.nodes():
        if node.is_variable:
            key, is_open = "__shape__", node.name not in facts.setting.shapes
        else:
            key, is_open = "shape", not node.inputs and 0 in node.entries("shape")
        if is_open and Tensor(node) in facts.shapes:
            node.options[key] = str(facts.shapes[Tensor(node)])


def _substitute(graph: Graph, rewritten: Mapping[Node, Tensor | Sequence[Tensor]]) -> None:
    """Put the replacements in place, in one walk. A replacement that reads the node it replaces still reads it."""
    replacements: dict[Tensor, Tensor] = {}
    visited: set[Node] = set()
    for node in graph.nodes():
        node.inputs = [replacements.get(tensor, tensor) for tensor in node.inputs]
        visited.add(node)
        if node not in rewritten:
            continue
        result = rewritten[node]
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if outputs[0].node not in visited and outputs[0].node.name in ("", node.name):
            outputs[0].node.name, node.name = node.name, ""
        pending = [tensor.node for tensor in outputs]
        outputs = [replacements.get(tensor, tensor) for tensor in outputs]
        while pending:
            new = pending.pop()
            if new not in visited:
                visited.add(new)
                pending += [tensor.node for tensor in new.inputs]
                new.inputs = [replacements.get(tensor, tensor) for tensor in new.inputs]
        replacements |= {Tensor(node, index): tensor for index, tensor in enumerate(outputs)}
    graph.outputs = [replacements.get(tensor, tensor) for tensor in graph.outputs]


def without_negation(tensor: Tensor) -> Tensor:
    """The tensor that this one negates, or else this one."""
    node = tensor.node
    is_times_minus_one = node.op in traits.TIMES_SCALAR and node.option("scalar") == -1
    return node.inputs[0] if is_times_minus_one or node.op in traits.NEGATE else tensor


def is_half_of_softplus(node: Node, facts: Facts) -> bool:
    """Gluon's logistic losses compute relu(x) + softrelu(-|x|). That is smooth, but both terms have no slope at 0."""
    sources = {node.inputs[0], without_negation(node.inputs[0])}
    readers = [reader for x in sources for reader in facts.readers[x] if reader]
    magnitudes = [reader for reader in readers if reader.op in traits.ABS]
    negations = [reader for size in magnitudes for reader in facts.readers[Tensor(size)] if reader]
    return node in facts.differentiated and any(
        reader and reader.function == "softrelu" and without_negation(Tensor(negation)).node is not negation
        for negation in negations
        for reader in facts.readers[Tensor(negation)]
    )
