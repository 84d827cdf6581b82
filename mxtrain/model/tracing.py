"""Tracing a HybridBlock and its loss into graphs, unless a call does something that a graph would leave out."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import attrs
import mxnet as mx

from mxtrain.errors import InputError, listed
from mxtrain.graph import heads, traits
from mxtrain.graph.calls import Nested, call, flattened, mapped
from mxtrain.graph.kinds import always_random
from mxtrain.graph.nodes import Graph
from mxtrain.graph.objective import Mode
from mxtrain.graph.shapes import Shape, tensor_shapes
from mxtrain.model.setup import BlockSetup
from mxtrain.runtime import eager, gluon
from mxtrain.runtime.flow import Flow, users_line
from mxtrain.runtime.modes import CLASSIC
from mxtrain.runtime.places import Generator
from mxtrain.runtime.reachable import Change, PythonState, is_stock

Stage = Literal["predict", "train", "loss"]  # The block's two calls, and its loss's

_USE_ONLY_F = "Tracing needs code that uses only F's operators, with no .shape, indexing, .asnumpy() or `if` on values."
HYBRIDIZE = "If that makes no difference to you, hybridize() is enough: it says that the block means its graph."


class UntraceableError(InputError):
    """A block or its loss computes something that its graph would not."""

    def __init__(self, who: str, reason: str, advice: str = "") -> None:
        self.reason = f"{who} can't be traced: {reason}. {advice}".rstrip()
        super().__init__(f"{self.reason} Without trace=True, a Session calls such a block as it is.")


@attrs.define(eq=False)
class Trace:
    """The graphs of a block and its loss. They hold as long as `state` does."""

    setup: BlockSetup
    outputs: Mapping[Mode, mx.sym.Symbol]
    losses: Mapping[tuple[Mode, bool], Sequence[mx.sym.Symbol]]  # By mode, and by whether positions count as rows
    flows: Mapping[Stage, Flow]
    state: PythonState
    branches: bool  # The block's graph for training is not that for prediction.

    def with_loss(self, mode: Mode, shapes: Mapping[str, Shape], masked: Collection[str]) -> tuple[mx.sym.Symbol, int]:
        """A graph with the loss heads in it, and how many of its first outputs are the block's."""
        symbol = self.outputs[mode]
        if mode == "predict" or self.setup.loss is None:
            return symbol, len(symbol)
        values = self.losses[mode, bool(masked) and self._is_positionwise(symbol, shapes, masked)]
        return mx.sym.Group([*symbol, *(self._head(*pair) for pair in enumerate(values))]), len(symbol)

    def _head(self, index: int, value: mx.sym.Symbol) -> mx.sym.Symbol:
        if heads.origin(Graph.parse(value).outputs[0]).op in traits.HEAD:
            return value
        rows = mx.sym.reshape(value, (0, -1), name=f"loss{index}_rows")
        return mx.sym.MakeLoss(rows, normalization=self.setup.scaling.gluon_normalization, name=f"loss{index}")

    def _is_positionwise(self, symbol: mx.sym.Symbol, shapes: Mapping[str, Shape], masked: Collection[str]) -> bool:
        """Whether output and labels run along the same (batch, time) axes, so that each position has its own loss."""
        graph, loss = Graph.parse(symbol), self.setup.loss
        output = tensor_shapes(graph, shapes)[graph.outputs[0]]
        aligned = all(len(shapes[name]) > 1 and shapes[name][:2] == output[:2] for name in masked)
        return aligned and not (loss and isinstance(loss.loss, mx.gluon.loss.CTCLoss))

    @property
    def has_own_code(self) -> bool:
        """Whether any of the user's code has run outside a hybridized block. Gluon's layers need no comparison."""
        return any(flow.executed for flow in self.flows.values())

    def is_like(self, other: Trace) -> bool:
        """Whether both went the same way through the code, and have the same graphs."""

        def described(trace: Trace) -> object:
            symbols = [*trace.outputs.values(), *flattened(list(trace.losses.values()))]
            return _structure(symbols), {stage: flow.executed for stage, flow in trace.flows.items()}

        return described(self) == described(other)


class _Called(NamedTuple):
    symbol: mx.sym.Symbol
    losses: dict[bool, list[mx.sym.Symbol]]
    flows: dict[Stage, Flow]
    kept: list[Change]  # The tensors that it has left in attributes


def trace_block(setup: BlockSetup) -> Trace:
    """Raises UntraceableError, and leaves all Python state as it was."""
    _reject_what_graphs_miss(setup)
    for parameter in setup.parameters().values():
        gluon.ready_variable(parameter)
    state, of_loss = PythonState(setup.functions), PythonState(setup.functions[1:])
    for who, own in (setup.loss_name, of_loss), (setup.block_name, state):
        if own.unwatched and (own is of_loss or not eager.is_hybridized(setup.block)):
            reason = f"it reads {own.unwatched[0]}, in which a change would go unnoticed"
            raise UntraceableError(who, reason, HYBRIDIZE if own is state else "")

    tracer = _Tracer(setup, state)
    predicted = tracer.call(training=False, with_loss=False)
    try:  # Detectors, for one, branch on autograd.is_training().
        trained = tracer.call(training=True, with_loss=True)
    except UntraceableError:
        if setup.trains or setup.loss or heads.find_heads(Graph.parse(predicted.symbol).outputs):
            raise
        trained = predicted  # There is nothing to train on, and YOLO's other branch would want its targets.
    if trained.kept or predicted.kept:
        again = tracer.call(trained is not predicted, with_loss=True, times=2)
        if _structure([again.symbol, *again.losses[False]]) != _structure([trained.symbol, *trained.losses[False]]):
            raise UntraceableError(setup.block_name, "it keeps a state from one call to the next")
        _reject_kept_tensors(setup, trained.kept + predicted.kept, of_loss.names if setup.loss else ())
    if unused := [name for name in flattened(setup.arguments) if name not in trained.symbol.list_inputs()]:
        raise UntraceableError(setup.block_name, f"its outputs don't depend on {listed(unused)}")

    # A training branch that only adds noise, such as a hand-written dropout, has no place in validation.
    noisy = _draws(trained.symbol) and not _draws(predicted.symbol) and len(trained.symbol) == len(predicted.symbol)
    called: dict[Mode, _Called] = {"predict": predicted, "train": trained}
    called["evaluate"] = tracer.call(training=False, with_loss=True) if noisy else trained
    return Trace(
        setup,
        {mode: own.symbol for mode, own in called.items()},
        {(mode, flat): values for mode, own in called.items() for flat, values in own.losses.items()},
        predicted.flows | trained.flows,
        state,
        _structure([trained.symbol]) != _structure([predicted.symbol]),
    )


def hooked_blocks(setup: BlockSetup) -> list[mx.gluon.Block]:
    """The blocks whose hooks Gluon would call on every batch."""
    return [block for block in gluon.outside_graphs(setup.roots) if gluon.has_hooks(block)]


def _reject_what_graphs_miss(setup: BlockSetup) -> None:
    who = setup.block_name
    if not isinstance(setup.block, mx.gluon.HybridBlock):
        raise UntraceableError(who, "it is a Block, not a HybridBlock", "Use HybridSequential for Sequential.")
    if setup.numpy != CLASSIC:
        raise UntraceableError(who, "MXNet is in NumPy mode")
    if hooked := hooked_blocks(setup):
        raise UntraceableError(who, f"{hooked[0].name} has a hook, which must see every batch", "Detach the hook.")
    for parameter in [*gluon.attribute_parameters(setup.roots), *setup.parameters().values()]:
        if type(parameter).data is not mx.gluon.Parameter.data:
            kind = type(parameter).__name__
            raise UntraceableError(who, f"{parameter.name} is a {kind}, which computes its own data()")


def _reject_kept_tensors(setup: BlockSetup, kept: Sequence[Change], read_by_loss: Collection[str]) -> None:
    """A tensor in an attribute is for the loss to read, or else for the user, who would not find it there."""
    for change in kept:
        owner = change.place.owner
        gluons_own = isinstance(owner, mx.gluon.Block) and is_stock(owner)
        if not (gluons_own or change.name in read_by_loss):
            raise UntraceableError(setup.block_name, f"a call leaves a tensor in {change.name}", HYBRIDIZE)


@attrs.frozen
class _Tracer:
    setup: BlockSetup
    state: PythonState

    def call(self, training: bool, with_loss: bool, times: int = 1) -> _Called:
        """Call the block on Symbols, and then the loss, which may read tensors that the block has kept."""
        setup, variables = self.setup, mapped(mx.sym.var, list(self.setup.arguments))

        def call_block() -> Nested:
            return setup.block(*variables) if training else call(setup.block, variables)

        try:
            with mx.name.NameManager():  # Unnamed layers get the same names each time.
                for _ in range(times):
                    result, flow = self._on_symbols(setup.block_name, call_block, training)
                called = _Called(mx.sym.Group(flattened(result)), {False: []}, {}, self._kept(setup.block_name))
                called.flows["train" if training else "predict"] = flow
                if with_loss and setup.loss:
                    self._add_losses(called, result)
                return called
        finally:
            self.state.restore()

    def _add_losses(self, called: _Called, result: Nested) -> None:
        loss, who = self.setup.loss, self.setup.loss_name
        assert loss is not None
        labels = {name: mx.sym.var(name) for name in flattened(loss.labels)}
        called.losses[False], called.flows["loss"] = self._on_symbols(who, lambda: loss(result, labels), True)
        before = {(change.place, change.name) for change in called.kept}
        if kept := [change.name for change in self._kept(who) if (change.place, change.name) not in before]:
            raise UntraceableError(who, f"a call leaves a tensor in {kept[0]}")
        rows = mapped(lambda output: output.reshape((-3, -2)), result)
        flat_labels = {name: label.reshape((-3, -2)) for name, label in labels.items()}
        called.losses[True] = self._on_symbols(who, lambda: loss(rows, flat_labels), True)[0]

    def _kept(self, who: str) -> list[Change]:
        """The tensors that the calls so far have stored. Any other change would happen only once."""
        changes = self.state.changes()
        if any(isinstance(change.place, Generator) for change in changes):
            raise UntraceableError(who, "it draws random numbers in Python, which a graph would keep for good")
        if others := [change.name for change in changes if not _holds_symbols(change.value)]:
            raise UntraceableError(who, f"a call changes {listed(dict.fromkeys(others), 4)}, which a graph would not")
        return changes

    def _on_symbols(self, who: str, compute: Callable[[], Nested], training: bool) -> tuple[Nested, Flow]:
        """What `compute` returns, with each Symbol of several outputs turned into a list."""
        first_calls = self.setup.first_calls
        flow, omissions = Flow(lambda: first_calls.inside), list[UntraceableError]()
        try:
            with first_calls.as_first_called(), self._watched(who, training, omissions), flow.recorded():
                result = compute()
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}".rstrip(".")
            where = f" ({line})" if (line := users_line(error)) else ""
            raise UntraceableError(who, f"calling it on Symbols raised {cause}{where}", _USE_ONLY_F) from error
        outputs = flattened(result)
        if not outputs or any(type(output) is not mx.sym.Symbol for output in outputs):
            raise UntraceableError(who, "it returned something other than Symbols", _USE_ONLY_F)
        if omissions:
            raise omissions[0]
        if flow.outside:
            raise UntraceableError(who, f"it calls {flow.outside}, which a graph would do only once", HYBRIDIZE)
        return mapped(lambda output: list(output) if len(output) > 1 else output, result), flow

    @contextlib.contextmanager
    def _watched(self, who: str, training: bool, omissions: list[UntraceableError]) -> Iterator[None]:
        """Note what a graph leaves out. In a hybridized block that is left out under Gluon too."""

        def note(what: str, advice: str = "") -> bool:
            if not self.setup.first_calls.inside:
                omissions.append(UntraceableError(who, what.format(line=users_line()), advice))
            return not self.setup.first_calls.inside

        def use_array() -> None:
            if note("it computes, reads or writes an NDArray ({line}), which a graph would do only once"):
                raise omissions[-1]  # Before it takes effect

        def call_function(function: Callable[..., object], own: mx.autograd.Function, *args: object) -> object:
            note(f"it calls the autograd.Function {type(own).__name__} ({{line}}), whose backward a graph leaves out")
            return function(own, *args)

        def enter_scope(mode: bool) -> None:
            if training or mode:
                what = "it uses a scope of autograd, such as pause() ({line}), which a graph doesn't record"
                note(what, HYBRIDIZE)

        with (
            mx.autograd.pause(),
            eager.mode_answered(training, enter_scope),
            eager.array_uses_noted(use_array),
            eager.replaced(mx.autograd.Function, "__call__", call_function),
        ):
            yield


def _holds_symbols(value: object) -> bool:
    leaves = flattened(list(value.values()) if isinstance(value, dict) else value)
    return bool(leaves) and all(isinstance(leaf, mx.sym.Symbol) for leaf in leaves)


def _draws(symbol: mx.sym.Symbol) -> bool:
    return any(always_random(node) for node in Graph.parse(symbol).nodes())


def _structure(symbols: Sequence[mx.sym.Symbol]) -> object:
    return Graph.parse(mx.sym.Group(symbols)).structure()
