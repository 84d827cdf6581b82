"""A net with its inputs, labels and one set of parameters: what every runner computes."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.errors import InputError, listed
from mxtrain.graph.heads import find_heads
from mxtrain.graph.indices import Check
from mxtrain.graph.kinds import fixed_gammas
from mxtrain.graph.nodes import Graph, variable_options
from mxtrain.graph.objective import Objective, Request, build
from mxtrain.graph.shapes import Shape, Spec, check_dtypes, check_names, tensor_dtypes, variable_shapes
from mxtrain.graph.summary import Summary, summarize, summarize_blocks
from mxtrain.keys import Names
from mxtrain.model.setup import BlockSetup
from mxtrain.model.tracing import Trace
from mxtrain.params import Arrays, select
from mxtrain.runtime import gluon
from mxtrain.runtime.modes import classic

Multipliers = dict[str, float]
BucketFunction: TypeAlias = Callable[[Any], mx.sym.Symbol | tuple[object, ...]]  # Of a key; as for BucketingModule
_MOST_CHECKS = 1024  # The kinds of batch whose checks are kept


def bucket_of(shape: Shape, spec: Spec) -> int | None:
    """Where a batch names no bucket, its key is the first input's length."""
    return shape[0 if spec.batch_axis else 1] if len(shape) > 1 else None


def bucket_symbol(function: BucketFunction, key: Hashable) -> mx.sym.Symbol:
    with mx.name.NameManager():  # Unnamed layers get the same names in every bucket.
        made = function(key)
    symbol = made[0] if isinstance(made, tuple) else made  # BucketingModule's functions also return names.
    if not isinstance(symbol, mx.sym.Symbol):
        raise InputError(f"The net function returned {type(symbol).__name__} for bucket {key!r}, not a Symbol.")
    return symbol


@attrs.define(eq=False, slots=False)
class Model:
    """A Symbol, a function from bucket key to Symbol, or a Gluon block. `symbols.py` and `blocks.py` make one.

    `params` holds the running statistics too; their names are in `auxiliary`. A block's are its Parameters' own arrays.
    """

    inputs: dict[str, Spec]
    labels: dict[str, Spec]  # A shape may stay unknown until a batch shows it.
    shapes: dict[str, Shape] = attrs.field(factory=dict)  # Of the parameters
    dtypes: dict[str, np.dtype] = attrs.field(factory=dict)
    auxiliary: list[str] = attrs.field(factory=list)
    training_graph: mx.sym.Symbol | None = None  # With its loss; None for a block that is not traced
    params: Arrays = attrs.field(factory=dict)
    frozen: list[str] = attrs.field(factory=list)
    constant: set[str] = attrs.field(factory=set)  # Parameters that never get a gradient, apart from `auxiliary`
    training_only: Collection[str] = ()  # The inputs that a prediction can do without
    untyped: Collection[str] = ()  # The inputs and labels that no graph and no Spec gives a dtype
    zero_states: Collection[str] = ()  # The initial states of RNNs that were given none
    bucket_function: BucketFunction | None = None

    block_setup: BlockSetup | None = None
    trace: Trace | None = None
    untraced_because: str = ""
    parameters: dict[str, mx.gluon.Parameter] = attrs.field(factory=dict)  # Those that have values

    _arrays: Arrays = attrs.field(factory=dict, init=False)  # The Parameters' own, which may be mx.np arrays
    _checks: dict[Request, Sequence[Check]] = attrs.field(factory=dict, init=False)
    _built: dict[tuple[Request, frozenset[str]], Objective] = attrs.field(factory=dict, init=False)

    @classmethod
    def of_graph(
        cls,
        symbol: mx.sym.Symbol,
        inputs: Mapping[str, Spec],
        labels: Mapping[str, Spec],
        dtypes: Mapping[str, DTypeLike],
    ) -> Model:
        """With all shapes and dtypes inferred, and no parameters yet."""
        specs = {**inputs, **{name: spec for name, spec in labels.items() if spec.shape or name not in inputs}}
        check_names(specs, symbol)
        if not any(spec.shape for name, spec in inputs.items() if name not in labels):
            raise InputError(
                f"A Session needs the shape of at least one input. The net has: {listed(symbol.list_inputs())}."
            )
        graph = Graph.parse(symbol)
        shapes = variable_shapes(graph, {name: spec.shape for name, spec in specs.items() if spec.shape}, labels)
        typed = tensor_dtypes(graph, {**dtypes, **{name: spec.dtype for name, spec in specs.items()}})
        found = {tensor.node.name: dtype for tensor, dtype in typed.items() if tensor.node.is_variable}
        filled = {
            name: attrs.evolve(spec, shape=shapes.get(name, ()), dtype=found[name]) for name, spec in specs.items()
        }
        model = cls(
            {name: filled[name] for name in inputs if name not in labels},
            {name: filled[name] for name in labels},
            {name: shape for name, shape in shapes.items() if name not in specs},
            found,
            list(dict.fromkeys(symbol.list_auxiliary_states())),
            symbol,
        )
        model.align_labels([name for name in labels if not specs[name].shape])
        return model

    def align_labels(self, undescribed: Iterable[str]) -> None:
        """A label that runs along a time-major input is time-major too."""
        name, first = next(iter(self.inputs.items()))
        if first.batch_axis is None:
            raise InputError(f"The first input, {name}, must have a batch axis.")
        leading = first.shape[: first.batch_axis + 1]
        for name in undescribed:
            if self.labels[name].shape[: len(leading)] in ((), leading):
                self.labels[name] = attrs.evolve(self.labels[name], batch_axis=first.batch_axis)

    @property
    def block(self) -> mx.gluon.Block | None:
        return self.block_setup.block if self.block_setup else None

    @property
    def setup(self) -> BlockSetup:
        """Only a block has one."""
        assert self.block_setup is not None
        return self.block_setup

    @property
    def traced(self) -> bool:
        return self.training_graph is not None

    @property
    def branches(self) -> bool:
        """Whether the outputs of training may differ in kind from those of prediction."""
        return self.trace.branches if self.trace else self.block is not None

    @property
    def symbol(self) -> mx.sym.Symbol:
        """The user's graph: that of the first bucket, or a block's forward pass."""
        if self.training_graph is None:
            raise InputError(
                f"This needs a graph, but the Session calls its block under autograd. {self.untraced_because} "
                "save_params() writes its parameters."
            )
        return self.trace.outputs["predict"] if self.trace else self.training_graph

    @functools.cached_property
    def has_loss(self) -> bool:
        if self.block_setup and self.setup.loss:
            return True
        return self.training_graph is not None and bool(find_heads(Graph.parse(self.training_graph).outputs))

    def missing_loss(self) -> InputError:
        outputs = f"; its outputs are: {listed(self.symbol.list_outputs())}" if self.traced else ""
        return InputError(
            f"The net has no loss head to train on{outputs}. End a Symbol in softmax_output, a regression output or "
            "mx.sym.MakeLoss(loss). Give a Gluon block a loss=. Or pass the outputs' gradients as out_grads=."
        )

    @functools.cached_property
    def fixed_gammas(self) -> set[str]:
        """The parameters that a BatchNorm's `fix_gamma` defines as 1."""
        return set() if self.training_graph is None else set(fixed_gammas(Graph.parse(self.training_graph)))

    def graph_for(self, request: Request) -> tuple[mx.sym.Symbol, int]:
        """The graph with its loss heads, and how many of its first outputs are the user's."""
        if self.trace:
            known = self.shapes | dict(request.shapes)
            as_written = request.example.shapes(known, request.rows) if request.example and request.masked else known
            return self.trace.with_loss(request.mode, as_written, request.masked)
        symbol = bucket_symbol(self.bucket_function, request.key) if self.bucket_function else self.symbol
        return symbol, len(symbol)

    def objective(self, request: Request, frozen: Collection[str] = ()) -> Objective:
        """The graph of a pass, for the caller to change."""
        built = self._built.pop((request, frozenset(frozen)), None)
        return built or build(*self.graph_for(request), request, self.shapes, self.dtypes, self.labels, frozen)

    def checks(self, request: Request) -> Sequence[Check]:
        """What the graph of a pass demands of the batch's values."""
        checks = self._checks.get(request)
        if checks is None:
            if len(self._checks) >= _MOST_CHECKS:
                self._checks.clear()
            objective = self.objective(request, self.frozen)
            self._built = {(request, frozenset(self.frozen)): objective}  # The runner is about to ask for it.
            checks = self._checks[request] = objective.checks
        return checks

    def check_dtypes(self, context: mx.Context) -> None:
        """Refuse a graph in whose dtypes MXNet can't compute on `context`."""
        if self.training_graph is not None and np.float16 in self.dtypes.values():
            check_dtypes(tensor_dtypes(Graph.parse(self.training_graph), self.dtypes), context)

    def learnable(self) -> list[str]:
        """The parameters that can have a gradient just now."""
        fixed = {*self.auxiliary, *self.constant}
        fixed.update(name for name, parameter in self.parameters.items() if parameter.grad_req == "null")
        return [name for name in self.params if name not in fixed and np.dtype(self.dtypes[name]).kind == "f"]

    def trainable(self) -> list[str]:
        frozen = set(self.frozen)
        return [name for name in self.learnable() if name not in frozen]

    def gradient(self, name: str) -> mx.nd.NDArray:
        """An array for a parameter's gradient."""
        if self.block_setup:
            return classic(self.parameters[name].list_grad()[0])
        array = self.params[name]
        return mx.nd.zeros(array.shape, array.context, array.dtype, array.stype)

    def multipliers(self) -> tuple[Multipliers, Multipliers]:
        """The net's own factors on the rate and the decay. In a Symbol, only weights and gammas decay by default."""
        if self.block_setup:
            pairs = self.parameters.items()
            return {name: p.lr_mult for name, p in pairs}, {name: p.wd_mult for name, p in pairs}
        rates, decays, variables = {}, {}, variable_options(self.symbol)
        for name in self.params:
            rates[name] = float(variables[name].get("__lr_mult__", 1))
            decays[name] = float(variables[name].get("__wd_mult__", name.endswith(("_weight", "_gamma"))))
        return rates, decays

    def select(self, patterns: Names) -> list[str]:
        """The parameters that `patterns` pick. A block's structural names count too."""
        paths = gluon.structural_names(self.setup.block) if self.block_setup else {}
        picked = {paths.get(name, name) for name in select(patterns, [*self.params, *paths])}
        return [name for name in self.params if name in picked]

    def factors_by_name(self, factors: Mapping[str, float] | None) -> Multipliers:
        """A factor for each parameter that a key of `factors` picks. Later keys win."""
        named: Multipliers = {}
        for pattern, factor in (factors or {}).items():
            if not isinstance(factor, numbers.Real) or not factor >= 0:
                raise InputError(f"The multiplier of {pattern!r} must be a number of 0 or more; got {factor!r}.")
            named |= dict.fromkeys(self.select(pattern), float(factor))
        return named

    def move(self, context: mx.Context) -> None:
        if self.block is None:
            self.params = {name: array.as_in_context(context) for name, array in self.params.items()}
            return
        with self.setup.numpy.entered():
            for parameter in (self.parameters if self.traced else self.setup.parameters()).values():
                if parameter.list_ctx() != [context]:
                    parameter.reset_ctx(context)
        self._arrays = {name: gluon.first_array(self.parameters[name]) for name in self.shapes}
        self.params = {name: classic(array) for name, array in self._arrays.items()}

    def check_sharing(self) -> None:
        """Raise if `params` are no longer a block's own arrays."""
        broken = [name for name, array in self._arrays.items() if not gluon.holds(self.parameters[name], array)]
        if broken:
            raise InputError(
                f"The block no longer shares memory with this Session: {listed(broken, 4)} got new arrays, as after "
                "cast(), reset_ctx() or initialize(force_reinit=True). Make a new Session from the block. "
                "Session.to(), set_data() and load_parameters() keep the sharing."
            )

    def summary(self) -> Summary:
        if self.block_setup and not self.traced:
            return summarize_blocks(gluon.descendants(self.setup.roots), self.shapes, self.trainable(), self.auxiliary)
        shapes = {name: spec.shape for name, spec in (self.inputs | self.labels).items() if spec.shape}
        return summarize(self.symbol, shapes, self.shapes, self.trainable(), self.auxiliary)
