"""A net with its inputs, labels and one set of parameters: what every runner computes."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Collection, Hashable, Iterable, Mapping

import attrs
import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.arrays import is_float, with_every_row
from mxtrain.errors import InputError, listed
from mxtrain.graph.calls import Nested
from mxtrain.graph.heads import label_names
from mxtrain.graph.kinds import fixed_gammas, rnn_states
from mxtrain.graph.nets import BlockNet, BucketFunction, SymbolNet
from mxtrain.graph.nodes import Graph, variable_options
from mxtrain.graph.objective import Objective, Request, build
from mxtrain.graph.shapes import (
    Inputs,
    Shape,
    Spec,
    as_specs,
    check_dtypes,
    check_names,
    tensor_dtypes,
    variable_shapes,
)
from mxtrain.graph.summary import Summary, summarize
from mxtrain.keys import Names
from mxtrain.model.initializers import Initial, gluon_constants
from mxtrain.params import Arrays, select

Multipliers = dict[str, float]


def nested_specs(described: Names | Inputs) -> tuple[dict[str, Spec], list[Nested]]:
    """Read `inputs` or `labels`: a Spec for each array, and the names as a block's arguments.

    A list of shapes under the name "state" is one argument, of the arrays "state.0", "state.1" and so on.
    """
    names = [described] if isinstance(described, str) else described
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names, Spec(())), list(names)
    if not isinstance(described, Mapping):
        specs = as_specs(described)
        return specs, list(specs)
    flat = {}

    def walk(name: str, value: object) -> Nested:
        if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | Spec):
            return [walk(f"{name}.{index}", item) for index, item in enumerate(value)]
        flat[name] = value
        return name

    arguments = [walk(name, value) for name, value in described.items()]
    return as_specs(flat), arguments


def bucket_of(shape: Shape, spec: Spec) -> int | None:
    """Where a batch names no bucket, its key is the first input's length."""
    return shape[0 if spec.batch_axis else 1] if len(shape) > 1 else None


class Model(abc.ABC):
    """`params` holds the running statistics too; their names are in `auxiliary`."""

    inputs: dict[str, Spec]
    labels: dict[str, Spec]  # A shape may stay unknown until a batch shows it.
    shapes: dict[str, Shape]  # Of the parameters
    dtypes: dict[str, np.dtype]
    params: Arrays
    auxiliary: list[str]
    block: mx.gluon.Block | None = None
    training_graph: mx.sym.Symbol | None = None  # With its loss; None for a block that is not traced
    training_only: Collection[str] = ()  # The inputs that a prediction can do without
    untyped: Collection[str] = ()  # The inputs and labels that no graph and no Spec gives a dtype
    zero_states: Collection[str] = ()  # The initial states of RNNs that were given none
    branches = False  # Whether the outputs of training may differ in kind from those of prediction

    @property
    @abc.abstractmethod
    def net(self) -> SymbolNet | BlockNet: ...

    @abc.abstractmethod
    def learnable(self) -> list[str]:
        """The parameters that can have a gradient just now."""

    @abc.abstractmethod
    def gradient(self, name: str) -> mx.nd.NDArray:
        """An array for a parameter's gradient."""

    @abc.abstractmethod
    def multipliers(self) -> tuple[Multipliers, Multipliers]:
        """The net's own factors on the learning rate and the weight decay."""

    @abc.abstractmethod
    def move(self, context: mx.Context) -> None: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if `params` are no longer the net's own."""

    @property
    def traced(self) -> bool:
        return self.training_graph is not None

    @property
    def bucketed(self) -> bool:
        return self.traced and self.net.bucketed

    def fixed_gammas(self) -> list[str]:
        """The parameters that a BatchNorm's `fix_gamma` defines as 1."""
        return [] if self.training_graph is None else fixed_gammas(Graph.parse(self.training_graph))

    def check_dtypes(self, context: mx.Context) -> None:
        """Refuse a graph in whose dtypes MXNet can't compute on `context`."""
        if self.training_graph is not None and np.float16 in self.dtypes.values():
            check_dtypes(tensor_dtypes(Graph.parse(self.training_graph), self.dtypes), context)

    def adopt_late_parameters(self) -> bool:
        """Take in parameters that a pass has just given their first values. Returns whether there were any."""
        return False

    def select(self, patterns: Names) -> list[str]:
        return select(patterns, self.params)

    def spelled_out(self, factors: Mapping[str, float] | None) -> Multipliers:
        """A factor for each parameter that a key of `factors` picks. Later keys win."""
        named: Multipliers = {}
        for pattern, factor in (factors or {}).items():
            if not isinstance(factor, numbers.Real) or not factor >= 0:
                raise InputError(f"The multiplier of {pattern!r} must be a number of 0 or more; got {factor!r}.")
            named |= dict.fromkeys(self.select(pattern), float(factor))
        return named

    def objective(self, request: Request, frozen: Collection[str] = ()) -> Objective:
        """The graph of a pass."""
        return build(self.net, request, self.shapes, self.dtypes, self.labels, frozen)

    def summary(self, trainable: Collection[str]) -> Summary:
        shapes = {name: spec.shape for name, spec in (self.inputs | self.labels).items() if spec.shape}
        return summarize(self.net.symbol, shapes, self.shapes, trainable, self.auxiliary)

    def _infer(
        self,
        symbol: mx.sym.Symbol,
        inputs: Mapping[str, Spec],
        labels: Mapping[str, Spec],
        dtypes: Mapping[str, DTypeLike],
    ) -> None:
        """Fill in all shapes and dtypes from a graph."""
        specs = {**inputs, **{name: spec for name, spec in labels.items() if spec.shape or name not in inputs}}
        check_names(specs, symbol)
        if not any(spec.shape for name, spec in inputs.items() if name not in labels):
            raise InputError(
                f"A Session needs the shape of at least one input. The net has: {listed(symbol.list_inputs())}."
            )
        self.training_graph, graph = symbol, Graph.parse(symbol)
        shapes = variable_shapes(graph, {name: spec.shape for name, spec in specs.items() if spec.shape}, labels)
        typed = tensor_dtypes(graph, {**dtypes, **{name: spec.dtype for name, spec in specs.items()}})
        self.dtypes = {tensor.node.name: dtype for tensor, dtype in typed.items() if tensor.node.is_variable}
        filled = {
            name: attrs.evolve(spec, shape=shapes.get(name, ()), dtype=self.dtypes[name])
            for name, spec in specs.items()
        }
        self.inputs = {name: filled[name] for name in inputs if name not in labels}
        self.labels = {name: filled[name] for name in labels}
        self._align_labels([name for name in labels if not specs[name].shape])
        self.shapes = {name: shape for name, shape in shapes.items() if name not in specs}
        self.auxiliary = list(dict.fromkeys(symbol.list_auxiliary_states()))

    def _align_labels(self, undescribed: Iterable[str]) -> None:
        """A label that runs along a time-major input is time-major too."""
        name, first = next(iter(self.inputs.items()))
        if first.batch_axis is None:
            raise InputError(f"The first input, {name}, must have a batch axis.")
        leading = first.shape[: first.batch_axis + 1]
        for name in undescribed:
            if self.labels[name].shape[: len(leading)] in ((), leading):
                self.labels[name] = attrs.evolve(self.labels[name], batch_axis=first.batch_axis)


class SymbolModel(Model):
    """A Symbol, or a function from bucket key to Symbol. The shapes of `states` needn't be among the inputs."""

    def __init__(
        self,
        net: mx.sym.Symbol | BucketFunction,
        inputs: Inputs,
        labels: Names | Inputs | None,
        states: Collection[str],
        key: Hashable,
        initial: Initial,
        context: mx.Context,
    ) -> None:
        if not isinstance(net, mx.sym.Symbol) and not callable(net):
            raise InputError(f"A net is a Symbol, a Gluon block or a function from bucket key to Symbol; got {net!r}.")
        specs = as_specs(inputs)
        first = next(iter(specs.values()), Spec(()))
        self._net = SymbolNet(net, bucket_of(first.shape, first) if key is None else key)
        symbol = self._net.symbol
        graph = Graph.parse(symbol)
        if labels is None:  # An autoencoder's label is its input.
            labels = [name for name in label_names(graph) if [name] != list(specs)]
        specs |= {name: Spec(()) for name in states if name not in specs}
        self._infer(symbol, specs, nested_specs(labels)[0], {})

        omitted = rnn_states(graph, omitted=True)
        self.zero_states = [name for name in omitted if name in self.shapes and name not in initial.by_name]
        self.shapes = {name: shape for name, shape in self.shapes.items() if name not in self.zero_states}
        self._variables = variable_options(symbol)
        self._constants = gluon_constants(symbol)
        self.params = initial.arrays(symbol, self.shapes, self.dtypes, [*self.inputs, *self.labels], context)
        for name, array in self.params.items():
            if self._variables[name].get("__storage_type__") == "1":
                self.params[name] = with_every_row(array)

    @property
    def net(self) -> SymbolNet:
        return self._net

    def learnable(self) -> list[str]:
        fixed = {*self.auxiliary, *self._constants}
        return [name for name, array in self.params.items() if name not in fixed and is_float(array)]

    def gradient(self, name: str) -> mx.nd.NDArray:
        array = self.params[name]
        return mx.nd.zeros(array.shape, array.context, array.dtype, array.stype)

    def multipliers(self) -> tuple[Multipliers, Multipliers]:
        """As under Module, only weights and gammas decay, unless the graph says otherwise."""
        rates, decays = {}, {}
        for name in self.params:
            rates[name] = float(self._variables[name].get("__lr_mult__", 1))
            decays[name] = float(self._variables[name].get("__wd_mult__", name.endswith(("_weight", "_gamma"))))
        return rates, decays

    def move(self, context: mx.Context) -> None:
        self.params = {name: array.as_in_context(context) for name, array in self.params.items()}

    def check(self) -> None:
        """A Symbol's parameters are the Session's alone."""
