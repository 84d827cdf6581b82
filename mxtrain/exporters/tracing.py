"""A Session's block as a graph, with a record of which child block computed each node."""

from __future__ import annotations

import contextlib
import inspect
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import mxnet as mx
from mxnet.gluon import Block

from mxtrain.errors import InputError, listed
from mxtrain.graph.calls import Nested, call, flattened, mapped
from mxtrain.graph.nodes import Graph, Node, Tensor, variable_names
from mxtrain.runtime import eager, gluon
from mxtrain.runtime.modes import random_state
from mxtrain.session.session import Session

Path: TypeAlias = tuple[str, ...]  # From the root to a child, such as ("features", "4", "0", "body")

PAUSED = "__paused__"  # Marks a node of the training branch that was made under autograd.pause()
PREDICTING = "__predicting__"  # The same for predict_mode(), which pause() implies


class NoGraphError(InputError):
    """A block computes something that a graph can't hold."""

    def __init__(self, block: Block, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"An export needs a graph, but {type(block).__name__} can't be traced: {reason}. Tracing needs a "
            "hybrid_forward that uses only F, with no .shape, .asnumpy() or branching on values. "
            "save_params() writes the parameters of any block."
        )


@attrs.define(eq=False)
class Call:
    """One call of a block or, with no `block`, a group of a Symbol's layers."""

    path: Path
    parent: Call | None = None
    block: Block | None = None
    arguments: list[tuple[str, Tensor]] = attrs.field(factory=list)
    results: list[Tensor] = attrs.field(factory=list)

    def lineage(self) -> list[Call]:
        """From the root down to this call."""
        return [*self.parent.lineage(), self] if self.parent else [self]


@attrs.frozen
class Trace:
    graph: Graph
    calls: list[Call]  # In the order in which they began, so the root is first
    owners: dict[Node, Call]  # The innermost call that made each operator
    uses_function: bool = False  # Whether it called an autograd.Function, of which the graph has only the forward pass

    @classmethod
    def of_graph(cls, graph: Graph) -> Trace:
        return cls(graph, [Call(())], {})


def children(block: Block) -> dict[str, Block]:
    return dict(block._children)


def block_paths(block: Block, path: Path = ()) -> Iterator[tuple[Path, Block]]:
    """Every block of a tree, parents first. A block that is shared comes once for each of its places."""
    yield path, block
    for key, child in children(block).items():
        yield from block_paths(child, (*path, key))


def _symbols(value: Nested) -> list[mx.sym.Symbol]:
    """The single outputs of the Symbols in a nested value."""
    found = [leaf for leaf in flattened(value) if isinstance(leaf, mx.sym.Symbol)]
    plain = [leaf if type(leaf) is mx.sym.Symbol else leaf.as_nd_ndarray() for leaf in found]
    return [output for symbol in plain for output in symbol]


def _argument_names(block: Block, given: Sequence[Nested]) -> list[str]:
    hybrid = type(block).forward is mx.gluon.HybridBlock.forward
    parameters = inspect.signature(block.hybrid_forward if hybrid else type(block).forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
    return [name for name, value in zip(names + ["x"] * len(given), given) for _ in _symbols(value)]


class _ModeMarks(mx.AttrScope):
    """Writes autograd's mode into the nodes for which the block's own code has switched it off."""

    def __init__(self) -> None:
        super().__init__()
        self._recording = mx.autograd.is_recording()

    def get(self, attr: dict[str, str] | None) -> dict[str, str]:
        marks = {PAUSED: self._recording and not mx.autograd.is_recording(), PREDICTING: not mx.autograd.is_training()}
        return super().get(attr) | {key: "True" for key, holds in marks.items() if holds}


class _Recorder:
    """Notes the Symbols that enter and leave each block."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.uses_function = False
        self._stack: list[Call] = []
        self._events: list[tuple[Call, list[str] | None, list[mx.sym.Symbol]]] = []  # No names: these are results.

    def watch(self, path: Path, block: Block) -> None:
        """Replace the block's `forward`, and silence its hooks, which expect arrays. The caller restores both."""
        forward = block.forward

        def watched(*given: Nested) -> Nested:
            current = Call(path, self._stack[-1] if self._stack else None, block)
            self.calls.append(current)
            self._events.append((current, _argument_names(block, given), _symbols(given)))
            self._stack.append(current)
            try:
                result = forward(*given)
            finally:
                self._stack.pop()
            self._events.append((current, None, _symbols(result)))
            return result

        vars(block).update(forward=watched, _forward_hooks={}, _forward_pre_hooks={})

    @contextlib.contextmanager
    def functions_noted(self) -> Iterator[None]:
        """While autograd records, a Function would hand the Symbols to MXNet as arrays."""
        original, thread = mx.autograd.Function.__call__, threading.get_ident()

        def noted(function: mx.autograd.Function, *inputs: Any) -> Nested:
            if threading.get_ident() != thread:
                return original(function, *inputs)
            self.uses_function = True
            return function.forward(*inputs)

        mx.autograd.Function.__call__ = noted
        try:
            yield
        finally:
            mx.autograd.Function.__call__ = original

    def finish(self, outputs: list[mx.sym.Symbol]) -> Trace:
        """A node belongs to the call that is running when it first shows up, in an argument or in a result."""
        everything = [symbol for *_, symbols in self._events for symbol in symbols]
        tensors = iter(Graph.parse(mx.sym.Group(everything + outputs)).outputs)
        owners: dict[Node, Call] = {}
        for current, names, symbols in self._events:
            found = [next(tensors) for _ in symbols]
            if names is None:
                current.results = found
            else:
                current.arguments = list(zip(names, found))
            owner = current if names is None else current.parent or current
            pending = [tensor.node for tensor in found]
            while pending:
                node = pending.pop()
                if not node.is_variable and node not in owners:
                    owners[node] = owner
                    pending += [tensor.node for tensor in node.inputs]
        return Trace(Graph(list(tensors)), list(self.calls), owners, self.uses_function)


def _operators(result: Nested) -> list[str]:
    return [node.op for node in Graph.parse(mx.sym.Group(_symbols(result))).nodes()]


def _trace(session: Session, mode: Callable[[], contextlib.AbstractContextManager[object]]) -> Trace:
    block, setup = session.block, session._model.setup  # type: ignore[attr-defined]
    assert block is not None
    recorder, before = _Recorder(), eager.Attributes(gluon.descendants([block]))

    def compute() -> Nested:
        variables = mapped(mx.sym.var, list(setup.arguments))
        if setup.numpy.arrays:
            variables = mapped(mx.sym.Symbol.as_np_ndarray, variables)
        with setup.numpy.entered(), mode(), recorder.functions_noted():
            # In a hybridized block, autograd's scopes have no effect on the graph.
            marked = mx.autograd.is_training() and not eager.is_hybridized(block)
            with _ModeMarks() if marked else contextlib.nullcontext():
                return call(block, variables)

    try:
        for child, path in {child: path for path, child in reversed(list(block_paths(block)))}.items():
            recorder.watch(path, child)
        watched, generators = eager.Attributes(gluon.descendants([block])), random_state()
        result = compute()
        if not _symbols(result) or not all(isinstance(leaf, mx.sym.Symbol) for leaf in flattened(result)):
            raise NoGraphError(block, "it returned something other than Symbols")
        trace = recorder.finish(_symbols(result))
        if not eager.is_hybridized(block):
            if random_state() != generators:
                raise NoGraphError(block, "it draws random numbers in Python")
            if counters := [key for key, value in watched.replaced() if type(value) in (int, float)]:
                raise NoGraphError(block, f"a call changes {listed(counters)}")
            if watched.replaced() and _operators(compute()) != _operators(result):
                raise NoGraphError(block, "it keeps a state from one call to the next")
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}".rstrip(".")
        raise NoGraphError(block, f"calling it on Symbols raised {cause}") from error
    finally:
        before.restore()
    known = {*session.inputs, *session.params}
    if strangers := [name for name in variable_names(trace.graph.outputs) if name not in known]:
        raise NoGraphError(block, f"the Session has no values for {listed(strangers, 4)}")
    return trace


def trace_prediction(session: Session) -> Trace:
    """What a Session's block computes when it predicts. The nodes have the names that `session.symbol` gives them."""
    trace = _trace(session, mx.autograd.pause)
    if session.traced:
        own, shown = trace.graph.nodes(), Graph.parse(session.symbol).nodes()
        if [node.op for node in own] == [node.op for node in shown]:
            for node, other in zip(own, shown):
                node.name = node.name if node.is_variable else other.name
    return trace


def trace_training(session: Session) -> Trace:
    """The block's training branch. YOLO, for one, returns its losses if it is given targets, and else raw outputs."""
    try:
        return _trace(session, mx.autograd.record)
    except NoGraphError as error:
        if not isinstance(error.__cause__, TypeError):  # An argument is missing.
            raise
    return _trace(session, mx.autograd.train_mode)
