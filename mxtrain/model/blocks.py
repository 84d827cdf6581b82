"""A Gluon block as a Model: traced into a graph where that is faithful, and otherwise as it is."""

from __future__ import annotations

import contextlib
import logging
import textwrap
from collections.abc import Collection, Iterable, Iterator

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import is_float
from mxtrain.errors import InputError, MXTrainError, ShapeError, listed, mxnet_reason
from mxtrain.graph import calls
from mxtrain.graph.calls import LossCall, LossFunction, Nested, flattened
from mxtrain.graph.nets import BlockNet, UntraceableError
from mxtrain.graph.scaling import Scaling
from mxtrain.graph.shapes import Inputs, Spec
from mxtrain.graph.summary import Summary, summarize_blocks
from mxtrain.keys import Names
from mxtrain.model import trials
from mxtrain.model.initializers import Initial
from mxtrain.model.model import Model, Multipliers, nested_specs
from mxtrain.params import Arrays, assign, select
from mxtrain.runtime import eager, gluon
from mxtrain.runtime.modes import CLASSIC, NumpyMode, classic, seeded

logger = logging.getLogger(__name__)


@attrs.frozen
class BlockSetup:
    """A block, and how the user wants it called."""

    block: mx.gluon.Block
    inputs: dict[str, Spec]  # May hold the labels' shapes too
    labels: dict[str, Spec]
    arguments: list[Nested]
    loss: LossCall | None
    numpy: NumpyMode

    @classmethod
    def read(
        cls,
        block: mx.gluon.Block,
        inputs: Inputs,
        labels: Names | Inputs | None,
        loss: LossFunction | None,
        numpy: NumpyMode,
    ) -> BlockSetup:
        specs, arguments = nested_specs(inputs)
        if labels is None:
            labels = [name for name in specs if name.endswith("label")] or ["label"]
        label_specs, label_arguments = nested_specs(labels if loss is not None else labels or "label")
        arguments = [name for name in arguments if name not in label_arguments]
        if not any(specs[name].shape for name in flattened(arguments)):
            raise InputError("A Session needs the shape of at least one input, as in {'data': (32, 10)}.")
        modes: list[NumpyMode] = []
        block.apply(lambda _: modes.append(NumpyMode.current()))  # @use_np sets the mode in every method of a class.
        arrays = map(gluon.first_array, block.collect_params().values())
        if any(mode.arrays for mode in modes) or any(isinstance(array, mx.np.ndarray) for array in arrays):
            numpy = NumpyMode(True, True)
        return cls(
            block, specs, label_specs, arguments, None if loss is None else LossCall(loss, label_arguments), numpy
        )

    @property
    def roots(self) -> list[mx.gluon.Block]:
        """The block and, if it is one too, the loss."""
        loss = self.loss.loss if self.loss else None
        return [self.block, loss] if isinstance(loss, mx.gluon.Block) else [self.block]

    def parameters(self) -> dict[str, mx.gluon.Parameter]:
        return {name: parameter for root in self.roots for name, parameter in root.collect_params().items()}


def block_model(
    setup: BlockSetup, trace: bool | None, scaling: Scaling, initial: Initial, seed: int, context: mx.Context
) -> BlockModel:
    """Trace the block if `trace` demands it or, where that is None, if the graph computes what the block does."""
    failure: MXTrainError | None = None
    before = eager.Attributes(setup.parameters().values())
    if trace is not False:
        try:
            with seeded(seed):
                return TracedBlock(setup, scaling, initial, context)
        except (UntraceableError, ShapeError) as error:
            before.restore()
            if trace:
                raise
            failure = error
    try:
        with seeded(seed):
            model = EagerBlock(setup, initial, context, must_run=isinstance(failure, ShapeError))
    except MXTrainError:
        before.restore()
        if isinstance(failure, ShapeError):  # The shapes are at fault, and the graph's error names the layer.
            raise failure from None
        raise
    if failure is not None:
        reason = failure.reason if isinstance(failure, UntraceableError) else f"Its graph can't be bound: {failure}"
        logger.warning(
            "The block runs under autograd. %s. A HybridBlock that uses only F's operators, outside NumPy mode, would "
            "run faster. trace=False silences this.",
            reason.rstrip("."),
        )
    return model


class BlockModel(Model):
    """`params` are the arrays of the block's own Parameters, and of its loss's."""

    block: mx.gluon.Block

    def __init__(self, setup: BlockSetup) -> None:
        self.setup, self.block = setup, setup.block
        self.parameters = setup.parameters()
        self._unreached: set[str] = set()

    def learnable(self) -> list[str]:
        return [name for name in self._floats if self.parameters[name].grad_req != "null"]

    def select(self, patterns: str | Iterable[str]) -> list[str]:
        paths = gluon.structural_names(self.block)
        picked = {paths.get(name, name) for name in select(patterns, [*self.params, *paths])}
        return [name for name in self.params if name in picked]

    def gradient(self, name: str) -> mx.nd.NDArray:
        return classic(self.parameters[name].list_grad()[0])

    def multipliers(self) -> tuple[Multipliers, Multipliers]:
        pairs = self.parameters.items()
        return {name: p.lr_mult for name, p in pairs}, {name: p.wd_mult for name, p in pairs}

    def check(self) -> None:
        broken = [name for name, array in self._arrays.items() if not gluon.holds(self.parameters[name], array)]
        if broken:
            raise InputError(
                f"The block no longer shares memory with this Session: {listed(broken, 4)} got new arrays, as after "
                "cast(), reset_ctx() or initialize(force_reinit=True). Make a new Session from the block. "
                "Session.to(), set_data() and load_parameters() keep the sharing."
            )

    def move(self, context: mx.Context) -> None:
        self._place(context)
        self._arrays = {name: gluon.first_array(self.parameters[name]) for name in self.shapes}
        self.params = {name: classic(array) for name, array in self._arrays.items()}
        fixed = {*self.auxiliary, *self._unreached}
        self._floats = [name for name, array in self.params.items() if name not in fixed and is_float(array)]

    def _place(self, context: mx.Context) -> None:
        with self.setup.numpy.entered():
            for parameter in self.parameters.values():
                if parameter.list_ctx() != [context]:
                    parameter.reset_ctx(context)

    def _empty(self) -> list[str]:
        """The Parameters that nobody has initialized."""
        return [name for name, parameter in self.parameters.items() if not gluon.contexts_of(parameter)]

    def _first_values(self, initial: Initial, empty: Collection[str], context: mx.Context) -> Arrays:
        """The values that don't come from Gluon's own initialization."""
        values = initial.given(self.shapes, [*self.inputs, *self.labels], self.block)
        # Gluon applies an mx.init default by its own rules; a function or an array stands in for a missing `init`.
        # A SymbolBlock's Parameters have no `init`, and Gluon would draw even a running variance at random.
        ours = _gluon_default(initial) is None or isinstance(self.block, mx.gluon.SymbolBlock)
        for name, parameter in self.parameters.items():
            statistic = name in self.auxiliary and (self.traced or name.endswith(("_mean", "_var")))
            undecided = name in empty and parameter.init is None and (ours or statistic)
            if name not in values and (name in initial.by_name or undecided):
                described = mx.init.InitDesc(name)
                values[name] = initial.draw(described, self.shapes[name], self.dtypes[name], context, statistic)
        return values


def _gluon_default(initial: Initial) -> mx.init.Initializer | None:
    """The default initializer, if it is one that Gluon can apply."""
    if initial.default is None:
        return mx.init.Uniform()
    return initial.default if isinstance(initial.default, mx.init.Initializer) else None


class TracedBlock(BlockModel):
    """A HybridBlock whose graph has been compared with the block itself."""

    def __init__(self, setup: BlockSetup, scaling: Scaling, initial: Initial, context: mx.Context) -> None:
        super().__init__(setup)
        self._refuse_what_graphs_miss()
        self._net = BlockNet(self.block, setup.arguments, setup.loss, scaling)
        self.branches = self._net.branches
        symbol = self._net.with_loss(None, {}, (), "train")[0]
        variables = symbol.list_inputs()
        inputs = {name: spec for name, spec in setup.inputs.items() if name in variables}
        # A traced variable keeps the dtype that its Parameter had before any cast().
        dtypes = {name: parameter.dtype for name, parameter in self.parameters.items()}
        labels = {name: spec for name, spec in setup.labels.items() if setup.loss and name in variables}
        self._refuse_strangers([name for name in variables if name not in inputs | labels | self.parameters])
        self._infer(symbol, inputs, labels, dtypes)
        self.check_dtypes(context)  # On any backend, since MXNet compares the graph with the block.
        self.training_only = set(list(self.inputs)[1:]) - set(self._net.symbol.list_inputs())
        self.labels = {  # Metrics can use those that no loss does.
            name: self.labels.get(name, attrs.evolve(spec, dtype=spec.dtype or "float32"))
            for name, spec in setup.labels.items()
        }
        self._match_parameters()

        empty = self._empty()
        values = self._first_values(initial, empty, context)
        for name, parameter in self.parameters.items():
            try:
                parameter.shape = self.shapes[name]
            except AssertionError:
                raise ShapeError(
                    f"{name} has shape {parameter.shape}, but these inputs need {self.shapes[name]}."
                ) from None
            if name in empty:
                parameter.initialize(ctx=context, default_init=_gluon_default(initial) or mx.init.Uniform())
            gluon.finish_initialization(parameter)
        self.move(context)
        arrays = self.params | {name: value.astype(self.dtypes[name], copy=False) for name, value in values.items()}
        trials.compare_trace(self, self.parameters, arrays, setup.arguments, setup.loss)
        assign(self.params, values)

    @property
    def net(self) -> BlockNet:
        return self._net

    def _refuse_what_graphs_miss(self) -> None:
        if self.setup.numpy != CLASSIC:
            raise UntraceableError(self.block, "MXNet is in NumPy mode")
        owned = gluon.attribute_parameters(self.setup.roots)
        for parameter in [*owned, *self.parameters.values()]:
            if type(parameter).data is not mx.gluon.Parameter.data:
                kind = type(parameter).__name__
                raise UntraceableError(self.block, f"{parameter.name} is a {kind}, which computes its own data()")

    def _refuse_strangers(self, strangers: Collection[str]) -> None:
        """Variables that are no Parameters of the block or of its loss."""
        if strangers and self.setup.loss and set(strangers).isdisjoint(self._net.symbol.list_inputs()):
            raise UntraceableError(self.setup.loss.loss, f"it uses another block's Parameters, {listed(strangers, 2)}")
        if strangers:
            raise InputError(
                f"The block uses Parameters that collect_params() doesn't find: {listed(strangers)}. "
                "Register child blocks as attributes or in a HybridSequential, not in a plain list."
            )

    def _match_parameters(self) -> None:
        for name, parameter in list(self.parameters.items()):
            if name in self.shapes:
                continue
            # Parameters that the forward pass doesn't reach are still saved and loaded with the block.
            if parameter.shape and all(parameter.shape):
                self.shapes[name], self.dtypes[name] = tuple(parameter.shape), parameter.dtype
                self._unreached.add(name)
            else:
                del self.parameters[name]


class EagerBlock(BlockModel):
    """Any block. It is called on made-up inputs if its Parameters wait for their shapes, or if it `must_run`."""

    branches = True

    def __init__(self, setup: BlockSetup, initial: Initial, context: mx.Context, must_run: bool) -> None:
        super().__init__(setup)
        self._describe_inputs()
        empty = self._empty()
        with setup.numpy.entered():
            for name in empty:
                default = _gluon_default(initial) or mx.init.Uniform()
                with _explained(f"{name} can't be initialized"):
                    self.parameters[name].initialize(ctx=context, default_init=default)
        self._place(context)
        self._deferred, self.parameters = self.parameters, {}
        self._context = context
        if must_run or any(gluon.first_array(parameter) is None for parameter in self._deferred.values()):
            with _explained(f"{type(self.block).__name__} fails on made-up inputs of the example shapes"):
                trials.give_shapes(setup.block, setup.arguments, self.inputs, self._deferred, setup.numpy, context)
        self._take_in()
        assign(self.params, self._first_values(initial, empty, context))

    @property
    def net(self) -> BlockNet:
        raise InputError(
            f"This needs a graph, but the Session calls {type(self.block).__name__} under autograd. Make a Session "
            "with trace=True to learn what keeps it from being traced. save_params() writes its parameters."
        )

    def _describe_inputs(self) -> None:
        floats = [np.dtype(p.dtype).name for p in self.parameters.values() if np.dtype(p.dtype).kind == "f"]
        default, setup = next(iter(floats), "float32"), self.setup
        specs = setup.inputs | {n: spec for n, spec in setup.labels.items() if spec.shape or n not in setup.inputs}
        self.untyped = {name for name, spec in specs.items() if spec.dtype is None}
        typed = {name: attrs.evolve(spec, dtype=spec.dtype or default) for name, spec in specs.items()}
        self.inputs = {name: typed[name] for name in flattened(setup.arguments)}
        self.labels = {name: typed[name] for name in setup.labels}
        self._align_labels([name for name, spec in self.labels.items() if not spec.shape])
        self.training_only = flattened(setup.arguments[max(1, calls.positional(self.block)[0]) :])

    def all_parameters(self) -> list[tuple[str, mx.gluon.Parameter]]:
        """Each Parameter object under its name. A wrapper, such as one that drops weights, may repeat a name."""
        owned = gluon.attribute_parameters(self.setup.roots)
        objects = dict.fromkeys([*self.parameters.values(), *owned])
        return [(parameter.name, parameter) for parameter in objects if parameter.name in self.parameters]

    def adopt_late_parameters(self) -> bool:
        """A branch that the made-up inputs didn't take initializes its layers when a batch first does."""
        late = any(gluon.first_array(parameter) is not None for parameter in self._deferred.values())
        if late:
            self._take_in()
        return late

    def _take_in(self) -> None:
        everything = self.setup.parameters()
        self.parameters = {name: p for name, p in everything.items() if gluon.first_array(p) is not None}
        self._deferred = {name: p for name, p in everything.items() if name not in self.parameters}
        arrays = {name: classic(gluon.first_array(parameter)) for name, parameter in self.parameters.items()}
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.dtypes = {name: np.dtype(array.dtype) for name, array in arrays.items()}
        self.auxiliary = trials.running_statistics(self.parameters, gluon.descendants(self.setup.roots))
        self.move(self._context)

    def move(self, context: mx.Context) -> None:
        self._context = context
        for parameter in self._deferred.values():
            parameter.reset_ctx(context)
        super().move(context)

    def summary(self, trainable: Collection[str]) -> Summary:
        return summarize_blocks(gluon.descendants(self.setup.roots), self.shapes, trainable, self.auxiliary)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = mxnet_reason(error) if isinstance(error, mx.MXNetError) else f"{type(error).__name__}: {error}"
        raise InputError(
            f"{what}: {textwrap.shorten(cause, 500).rstrip('.')}. Check the inputs' shapes and dtypes, or initialize "
            "the block and call it once before you make the Session."
        ) from error
