"""A Session's block as a graph, with a record of which child block computed each node."""

from __future__ import annotations

import contextlib
import functools
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TypeAlias

import attrs
import mxnet as mx
from mxnet.gluon import Block

from mxtrain.errors import InputError, listed
from mxtrain.graph.calls import Nested, call, flattened, mapped
from mxtrain.graph.nodes import Graph, Node, Tensor, variable_names
from mxtrain.model.setup import BlockSetup
from mxtrain.runtime import eager
from mxtrain.runtime.places import Generator
from mxtrain.runtime.reachable import PythonState
from mxtrain.session.base import block_setup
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
    names: dict[Tensor, str] = attrs.field(factory=dict)  # Of the local variables that the block's code keeps them in

    @property
    def is_symbol(self) -> bool:
        return self.block is None or isinstance(self.block, mx.gluon.SymbolBlock)

    def lineage(self) -> list[Call]:
        """From the root down to this call."""
        return [*self.parent.lineage(), self] if self.parent else [self]


@attrs.frozen
class Trace:
    graph: Graph
    calls: list[Call]  # In the order in which they began, so the root is first
    owners: dict[Node, Call]  # The innermost call that made each operator
    uses_function: bool = False  # Whether it called an autograd.Function, of which the graph has only the forward pass
    recording: bool = False  # What is_recording() said

    @classmethod
    def of_graph(cls, graph: Graph) -> Trace:
        return cls(graph, [Call(())], {})


def children(block: Block) -> dict[str, Block]:
    return dict(block._children)


def _block_paths(block: Block, path: Path = ()) -> Iterator[tuple[Path, Block]]:
    """Every block of a tree, parents first. A block that is shared comes once for each of its places."""
    yield path, block
    for key, child in children(block).items():
        yield from _block_paths(child, (*path, key))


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


class _NodeHook(mx.AttrScope):
    """Calls a function whenever a node is made, and adds the attributes that it returns."""

    def __init__(self, hook: Callable[[], dict[str, str]]) -> None:
        super().__init__()
        self._hook = hook

    def get(self, attr: dict[str, str] | None) -> dict[str, str]:
        return super().get(attr) | self._hook()


class _Recorder:
    """Notes the Symbols that enter and leave each block of a tree."""

    def __init__(self, setup: BlockSetup) -> None:
        self.calls: list[Call] = []
        self.uses_function = False
        self._first_calls = setup.first_calls
        self._paths: dict[Block, list[Path]] = defaultdict(list)
        for path, block in _block_paths(setup.block):
            self._paths[block].append(path)
        self._stack: list[Call] = []
        self._events: list[tuple[Call, list[str] | None, list[mx.sym.Symbol]]] = []  # No names: these are results.
        self._frames: dict[Call, dict[FrameType, None]] = defaultdict(dict)
        self._named: dict[tuple[Call, int], tuple[str, mx.sym.Symbol]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._first_calls.as_first_called(),
            eager.replaced(Block, "__call__", self._call_block),
            eager.replaced(mx.autograd.Function, "__call__", self._call_function),
            _NodeHook(functools.partial(self._marks, mx.autograd.is_recording(), mx.autograd.is_training())),
        ):
            yield

    def _call_block(self, _: object, block: Block, *given: Nested) -> Nested:
        """The block's hooks are left out, since they expect arrays."""
        caller, paths = self._stack[-1] if self._stack else None, self._paths.get(block)
        if not paths:
            return block.forward(*given)
        if caller and len(paths) > 1:  # A shared block is at home where it is first called.
            paths[:] = [next((path for path in paths if path[: len(caller.path)] == caller.path), paths[0])]
        if caller is None:  # A first try may have failed, as when YOLO is given targets for a prediction.
            self.calls, self._events = [], []
        current = Call(paths[0], caller, block)
        self.calls.append(current)
        self._events.append((current, _argument_names(block, given), _symbols(given)))
        self._stack.append(current)
        try:
            result = block.forward(*given)
            self._note_names()
        finally:
            self._stack.pop()
        self._events.append((current, None, _symbols(result)))
        return result

    def _call_function(self, _: object, function: mx.autograd.Function, *inputs: Nested) -> Nested:
        self.uses_function |= not self._first_calls.inside  # A hybridized block has only its forward under Gluon too.
        return function.forward(*inputs)

    def _marks(self, recording: bool, training: bool) -> dict[str, str]:
        """The modes that the block's own code has switched off. In a hybridized block, that has no effect."""
        self._note_names()
        off = {PAUSED: recording > mx.autograd.is_recording(), PREDICTING: training > mx.autograd.is_training()}
        return {key: "True" for key in off if off[key] and not self._first_calls.inside}

    def _note_names(self) -> None:
        """Look at the local variables of the user's code in the current call, including code that has returned."""
        frame = inspect.currentframe()
        frames = self._frames[self._stack[-1]] if self._stack else {}
        while self._stack and frame and frame.f_code is not _Recorder._call_block.__code__:
            if not frame.f_globals.get("__name__", "").startswith("mxnet") and "F" in frame.f_code.co_varnames:
                frames[frame] = None
            frame = frame.f_back
        for frame in frames:
            for name, value in frame.f_locals.items():
                if isinstance(value, mx.sym.Symbol) and len(name) > 1:
                    self._named.setdefault((self._stack[-1], id(value)), (name, value))

    def finish(self, outputs: list[mx.sym.Symbol]) -> Trace:
        """A node belongs to the call that is running when it first shows up, in an argument or in a result."""
        everything = [symbol for *_, symbols in self._events for symbol in symbols]
        named = [
            (current, name, output) for (current, _), (name, value) in self._named.items() for output in _symbols(value)
        ]
        tensors = iter(Graph.parse(mx.sym.Group([symbol for *_, symbol in named] + everything + outputs)).outputs)
        for current, name, _ in named:
            current.names.setdefault(next(tensors), name)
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


def _structure(result: Nested) -> object:
    return Graph.parse(mx.sym.Group(_symbols(result))).structure()


def _trace(session: Session, mode: Callable[[], contextlib.AbstractContextManager[object]]) -> Trace:
    setup = block_setup(session)
    block, recorder, state = setup.block, _Recorder(setup), PythonState([setup.block])

    def compute() -> Nested:
        variables = mapped(mx.sym.var, list(setup.arguments))
        if setup.numpy.arrays:
            variables = mapped(mx.sym.Symbol.as_np_ndarray, variables)
        # A new NameManager gives unnamed layers the names that they have in `session.symbol`.
        with setup.numpy.entered(), mode(), mx.name.NameManager(), recorder.installed():
            return call(block, variables)

    try:
        result = compute()
        if not _symbols(result) or not all(isinstance(leaf, mx.sym.Symbol) for leaf in flattened(result)):
            raise NoGraphError(block, "it returned something other than Symbols")
        trace = attrs.evolve(recorder.finish(_symbols(result)), recording=mode is mx.autograd.record)
        changes = [] if eager.is_hybridized(block) else state.changes()
        if any(isinstance(change.place, Generator) for change in changes):
            raise NoGraphError(block, "it draws random numbers in Python")
        if changes:  # A first call may fill in settings. A second must then find nothing to change.
            settled = PythonState([block])
            if _structure(compute()) != _structure(result):
                raise NoGraphError(block, "it keeps a state from one call to the next")
            if counters := [change.name for change in settled.changes() if type(change.value) in (int, float)]:
                raise NoGraphError(block, f"each call changes {listed(counters)}")
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}".rstrip(".")
        raise NoGraphError(block, f"calling it on Symbols raised {cause}") from error
    finally:
        state.restore()
    known = {*session.inputs, *session.params}
    if unknown := [name for name in variable_names(trace.graph.outputs) if name not in known]:
        raise NoGraphError(block, f"the Session has no values for {listed(unknown, 4)}")
    return trace


def trace_prediction(session: Session) -> Trace:
    """What a Session's block computes when it predicts."""
    return _trace(session, mx.autograd.pause)


def trace_training(session: Session) -> Trace:
    """The block's training branch. YOLO, for one, returns its losses if it is given targets, and else raw outputs."""
    try:
        return _trace(session, mx.autograd.record)
    except NoGraphError as error:
        if not isinstance(error.__cause__, TypeError):  # An argument is missing.
            raise
    return _trace(session, mx.autograd.train_mode)
