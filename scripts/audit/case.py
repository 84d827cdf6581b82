"""A case: a small Symbol, and a value for each of its variables."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import attrs
import mxnet as mx
import numpy as np

Values = dict[str, np.ndarray]


@attrs.frozen
class Constant:
    """An input that has no gradient, such as indices, lengths or a label."""

    values: np.ndarray = attrs.field(converter=functools.partial(np.array, dtype=float))


Input = tuple[int, ...] | list | np.ndarray | Constant  # A shape stands for normally distributed values.


@attrs.define(slots=False, eq=False)
class Case:
    """`build` takes a variable for each of `inputs`. The variables that it adds get random values."""

    name: str
    build: Callable[..., mx.sym.Symbol]
    inputs: Mapping[str, Input]
    dtypes: Sequence[str] = ("float32", "float64")
    ties: bool = False  # The values sit on a kink, where only a shift of them all has a derivative.
    smooth: bool = True  # It has a second derivative at these values.
    random: bool = False  # Training draws random numbers.
    differentiable: bool = True
    subsets: bool = True  # Try each subset of the variables frozen.
    imperative: bool = True  # Its operators can be called one by one, with the same result.
    compiles: bool = True  # MXNet can build the backward pass of the uncorrected graph, as a script has it do.
    bindable: bool = True  # MXNet infers its outputs' shapes, as an executor needs.
    refused: bool = False  # The right answer is an error that names the layer.
    unrolled: Callable[..., mx.sym.Symbol] | None = None  # Like `build`, without the control flow that has no formula
    formula: Callable[..., np.ndarray] | None = None  # Of `inputs`: what the whole Symbol is meant to compute

    @functools.cached_property
    def symbol(self) -> mx.sym.Symbol:
        with mx.name.NameManager():
            return self.build(*map(mx.sym.var, self.inputs))

    @property
    def meaning(self) -> mx.sym.Symbol:
        """The Symbol that the reference computes."""
        return self.unrolled(*map(mx.sym.var, self.inputs)) if self.unrolled else self.symbol

    @functools.cached_property
    def values(self) -> Values:
        """Every argument and auxiliary state, in float64. The narrowest of `dtypes` holds them exactly."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        values = {}
        for name, given in self.inputs.items():
            if isinstance(given, tuple):
                values[name] = random.normal(size=given)
            else:
                values[name] = given.values if isinstance(given, Constant) else np.array(given, float)
        arguments, _, states = self.meaning.infer_shape(**{name: value.shape for name, value in values.items()})
        for name, shape in zip(self.meaning.list_arguments() + self.states, arguments + states, strict=True):
            if name not in values:
                values[name] = (
                    random.uniform(0.5, 1.5, shape) if name.endswith("_var") else random.normal(0, 0.4, shape)
                )
        return {name: value.astype(self.dtypes[0]).astype(float) for name, value in values.items()}

    @property
    def states(self) -> list[str]:
        return self.symbol.list_auxiliary_states()

    @property
    def constants(self) -> list[str]:
        return [name for name, given in self.inputs.items() if isinstance(given, Constant)]

    @property
    def learnable(self) -> list[str]:
        fixed = self.states + self.constants
        return [name for name in self.values if name not in fixed and self.differentiable]

    def but(self, note: str = "", **changes: object) -> Case:
        return attrs.evolve(self, name=f"{self.name} {note}".strip(), **changes)


def operator_in(module: ModuleType, operator: str) -> Callable:
    """An operator's function in `mx.sym` or `mx.nd`."""
    for family in ("contrib", "image"):
        if operator.startswith(f"_{family}_"):
            return getattr(getattr(module, family), operator.removeprefix(f"_{family}_"))
    return getattr(module._internal if operator.startswith("_") else module, operator)


def layer(operator: str, *inputs: Input, **options: object) -> Case:
    """One operator, named "layer", on the inputs "data", "input1" and so on. Constant options are inputs too."""
    named = {f"input{index}" if index else "data": given for index, given in enumerate(inputs)}
    keywords = {key: value for key, value in options.items() if isinstance(value, Constant)}
    options = {key: value for key, value in options.items() if key not in keywords}

    def build(*variables: mx.sym.Symbol) -> mx.sym.Symbol:
        function = operator_in(mx.sym, operator)
        given = dict(zip(keywords, variables[len(inputs) :], strict=True))
        if given:  # MXNet takes inputs by position or by keyword, but not both.
            return function(data=variables[0], **given, **options, name="layer")
        return function(*variables, **options, name="layer")

    shapes = [np.shape(given.values if isinstance(given, Constant) else given) for given in inputs]
    shapes = [given if isinstance(given, tuple) else shape for given, shape in zip(inputs, shapes, strict=True)]
    words = ["x".join(map(str, shape)) for shape in shapes] + [f"{key}={value}" for key, value in options.items()]
    return Case(" ".join([operator, *(word.replace(" ", "") for word in words)]), build, named | keywords)


def whole_numbers(below: int, *shape: int) -> Constant:
    return Constant(np.random.default_rng(below).integers(below, size=shape))


def between(low: float, high: float, *shape: int) -> np.ndarray:
    return np.random.default_rng(len(shape)).uniform(low, high, shape)
