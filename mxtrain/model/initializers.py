"""First values of parameters."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import attrs
import mxnet as mx
import numpy as np
from numpy.typing import DTypeLike

from mxtrain.arrays import ArrayLike, is_pandas
from mxtrain.errors import InputError, ShapeError, listed, unknown_name
from mxtrain.graph.nodes import variable_options
from mxtrain.graph.shapes import Shape
from mxtrain.params import Arrays, as_ndarray, assign, match
from mxtrain.runtime import private

# The endings for which MXNet's initializers have a rule of their own.
_KNOWN_ENDINGS = ("weight", "bias", "gamma", "beta")
Initializer: TypeAlias = "mx.init.Initializer | Callable[[Shape, mx.Context], ArrayLike] | ArrayLike"


def gluon_constants(symbol: mx.sym.Symbol) -> list[str]:
    """The variables that were `gluon.Constant`s in the block that a graph was exported from. They are never trained."""
    variables = variable_options(symbol).items()
    return [name for name, options in variables if options.get("__init__", "").startswith("Constant_")]


def _can_create(initializer: str) -> bool:
    """Whether this process has the initializer that a variable names."""
    try:
        mx.init.create(initializer)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


def _require_initializers(variables: Mapping[str, Mapping[str, str]]) -> None:
    """A graph holds only the name of a variable's initializer, so a custom one can't be made from it."""
    named = {name: options["__init__"] for name, options in variables.items() if options.get("__init__")}
    if lost := [name for name, initializer in named.items() if not _can_create(initializer)]:
        raise InputError(
            f"These parameters need values from params= or initializers=: {listed(lost)}. The graph names "
            f"initializers for them that this program lacks, such as {named[lost[0]][:100]}. Gluon's constants "
            "are of this kind: their values are in the .params file that was exported with the graph."
        )


@attrs.frozen
class Initial:
    """Where first values come from, in order: `params`, `by_name`, a variable's own `init`, `default`."""

    params: object = None
    by_name: Mapping[str, object] = attrs.field(factory=dict)
    default: object = None

    def given(
        self, shapes: Mapping[str, Shape], inputs: Collection[str], block: mx.gluon.Block | None = None
    ) -> Arrays:
        """The values in `params`. Unless it has an initializer by name, a parameter that they lack is an error."""
        for name in self.by_name:
            if name not in shapes:
                raise unknown_name("parameter", name, shapes)
        if self.params is None:
            return {}
        values, report = match(self.params, shapes, block, inputs)
        missing = [name for name in report.missing if name not in self.by_name]
        if missing or report.mismatched:
            attrs.evolve(report, missing=missing).require_all()
        return values

    def arrays(
        self,
        symbol: mx.sym.Symbol,
        shapes: Mapping[str, Shape],
        dtypes: Mapping[str, DTypeLike],
        inputs: Collection[str],
        context: mx.Context,
    ) -> Arrays:
        """A new array for each of a Symbol's parameters."""
        values = self.given(shapes, inputs)
        attributes, auxiliary = variable_options(symbol), set(symbol.list_auxiliary_states())
        _require_initializers({n: attributes[n] for n in shapes if n not in values and n not in self.by_name})
        arrays = {}
        for name, shape in shapes.items():
            arrays[name] = mx.nd.zeros(shape, context, dtypes[name])
            described = mx.init.InitDesc(name, attributes.get(name))
            value = (
                values[name]
                if name in values
                else self.draw(described, shape, dtypes[name], context, name in auxiliary)
            )
            assign({name: arrays[name]}, {name: value})
        return arrays

    def draw(
        self, name: mx.init.InitDesc, shape: Shape, dtype: DTypeLike, context: mx.Context, auxiliary: bool = False
    ) -> mx.nd.NDArray:
        """One parameter's value. MXNet's initializers draw on the CPU, so that a seed means the same everywhere."""
        own = name.attrs.get("__init__")
        if name in self.by_name:
            initializer, by_ending = self.by_name[name], False
        elif own:
            initializer, by_ending = mx.init.create(own), False
        elif auxiliary:
            initializer, by_ending = mx.init.Constant(name.endswith("_var")), False
        else:
            initializer, by_ending = self.default, name.endswith(_KNOWN_ENDINGS)
        fallback = mx.init.Xavier() if len(shape) > 1 else mx.init.Uniform()
        initializer = fallback if initializer is None else initializer
        described = mx.init.InitDesc(
            name, global_init=self.default if isinstance(self.default, mx.init.Initializer) else fallback
        )

        if isinstance(initializer, mx.init.Initializer | mx.init.Mixed | mx.init.Load):
            value = mx.nd.zeros(shape, mx.cpu(), "float64" if dtype == np.float64 else "float32")
            try:
                if by_ending or type(initializer).__call__ is not mx.init.Initializer.__call__:
                    initializer(described, value)
                else:
                    private.initialize_as_weight(initializer, described, value)
            except (ValueError, AssertionError) as error:
                raise InputError(f"{type(initializer).__name__} can't initialize {name} {shape}: {error}") from error
            return value
        made = initializer(shape, context) if callable(initializer) else initializer
        try:
            value = as_ndarray(np.full(shape, made) if isinstance(made, numbers.Real) else made)
        except InputError as error:
            if is_pandas(made):
                raise InputError(f"The initializer of {name}: {error}") from None
            raise InputError(
                f"The initializer of {name} gave {made!r}. Use an mx.init object, a function of (shape, context) "
                "that returns an array, or an array."
            ) from None
        if value.shape != shape:
            raise ShapeError(f"{name} has shape {shape}, but its initializer gave {value.shape}.")
        return value
