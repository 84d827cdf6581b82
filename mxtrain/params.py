"""Named parameters: read them from any MXNet object, match them to a net, and copy them."""

from __future__ import annotations

import abc
import re
from collections.abc import Collection, Mapping
from typing import TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import ArrayLike, Shape, as_numpy, stored_like
from mxtrain.errors import InputError, ShapeError, listed, unknown_name
from mxtrain.keys import Names, advice, translate, translate_paths
from mxtrain.runtime import gluon, private
from mxtrain.runtime.contexts import resolve_context
from mxtrain.runtime.modes import CLASSIC, classic

Arrays = dict[str, mx.nd.NDArray]
# What holds named parameters. A pair is a Module's arguments and auxiliary states.
ParameterSource: TypeAlias = (
    "Mapping[str, ArrayLike | mx.gluon.Parameter] | tuple[Arrays, Arrays] | mx.gluon.ParameterDict"
    " | mx.executor.Executor | mx.mod.BaseModule | mx.gluon.Block | ParameterOwner"
)


class ParameterOwner(abc.ABC):
    """What this module needs of a Session, which it can't import."""

    @property
    @abc.abstractmethod
    def params(self) -> Arrays: ...

    @property
    @abc.abstractmethod
    def auxiliary(self) -> list[str]: ...

    @property
    @abc.abstractmethod
    def block(self) -> mx.gluon.Block | None: ...

    @property
    @abc.abstractmethod
    def inputs(self) -> Collection[str]: ...

    @property
    @abc.abstractmethod
    def labels(self) -> Collection[str]: ...

    @abc.abstractmethod
    def set_params(self, values: ParameterSource, *, strict: bool = True) -> LoadReport: ...


def as_ndarray(value: object, context: mx.Context | None = None) -> mx.nd.NDArray:
    """Return `value` as an NDArray of the same dtype. An NDArray that needs no move is returned itself."""
    if isinstance(value, mx.gluon.Parameter):
        value = _value_of(value)
    if isinstance(value, mx.nd.NDArray):
        return value if context is None else value.as_in_context(context)
    array = as_numpy("the value", value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Expected an array of numbers, got {type(value).__name__} of dtype {array.dtype}.")
    dtype = array.dtype.newbyteorder("=")
    if dtype not in private.DTYPES:
        dtype = np.dtype("float64" if dtype.kind == "f" else "int64")
    # Only NumPy mode has arrays with no axes.
    return mx.nd.array(array if mx.is_np_shape() else np.atleast_1d(array), ctx=context or mx.cpu(), dtype=dtype)


def _value_of(parameter: mx.gluon.Parameter) -> mx.nd.NDArray:
    value = gluon.whole_value(parameter)
    if value is None:
        raise InputError(
            f"Parameter {parameter.name!r} has no value yet. Initialize the block and run it once, "
            "or make a Session of it."
        )
    return value


def _tag(arrays: Mapping[str, mx.nd.NDArray], auxiliary: Collection[str], tagged: bool) -> Arrays:
    if not tagged:
        return dict(arrays)
    return {("aux:" if name in auxiliary else "arg:") + name: array for name, array in arrays.items()}


def named_arrays(source: object, tagged: bool = False) -> Arrays:
    """The parameters and auxiliary states of a mapping, executor, Module, Block or Session, without copying.

    With `tagged`, the keys are those that stock MXNet's loader for that kind of source expects.
    """
    if isinstance(source, ParameterOwner):
        if tagged and source.block is not None:
            return named_arrays(source.block, tagged)
        return _tag(source.params, source.auxiliary, tagged)
    if isinstance(source, mx.executor.Executor | mx.mod.BaseModule):
        mx.nd.waitall()  # Reading a running statistic does not wait for the backward pass that writes it.
    if isinstance(source, mx.executor.Executor):
        inputs = executor_inputs(source)
        arguments = {name: array for name, array in source.arg_dict.items() if name not in inputs}
        return _tag(arguments | source.aux_dict, source.aux_dict, tagged)
    if isinstance(source, mx.mod.BaseModule):
        if not (source.binded and source.params_initialized):
            raise InputError("The Module has no parameters yet. Call its bind() and init_params() first.")
        arguments, auxiliary = source.get_params()
        return _tag(arguments | auxiliary, auxiliary, tagged)
    if isinstance(source, mx.gluon.Block):
        source = gluon.structural_parameters(source) if tagged else source.collect_params()
    elif isinstance(source, tuple) and len(source) == 2 and all(isinstance(part, Mapping) for part in source):
        source = _tag({**source[0], **source[1]}, source[1], tagged)
    if isinstance(source, list):
        raise InputError("The parameters are a list, so they have no names. Pass a mapping from names to arrays.")
    if not isinstance(source, Mapping | mx.gluon.ParameterDict):
        raise InputError(
            f"Can't take parameters from {type(source).__name__}. Pass a mapping, an executor, a Module, "
            "a Block or a Session; read a file with load_params() first."
        )
    return {name: _checked(name, value) for name, value in source.items()}


def _checked(name: object, value: object) -> mx.nd.NDArray:
    if not isinstance(name, str):
        raise InputError(f"A parameter's name must be a string, got {name!r}.")
    try:
        return as_ndarray(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _known_inputs(holder: object) -> Collection[str]:
    """The names that are known to be data and not parameters. For an executor, `mxtrain.bind` records them."""
    if isinstance(holder, ParameterOwner):
        return [*holder.inputs, *holder.labels]
    if isinstance(holder, mx.mod.Module):
        return [*holder.data_names, *holder.label_names]
    return vars(holder).get("input_names", ()) if isinstance(holder, mx.executor.Executor) else ()


def executor_inputs(executor: mx.executor.Executor) -> Collection[str]:
    """The arguments that are data. In a stock executor, they go by MXNet's usual names."""
    return _known_inputs(executor) or [name for name in executor.arg_dict if name == "data" or name.endswith("label")]


def _picked_by(pattern: str | re.Pattern[str], names: Collection[str]) -> list[str]:
    """The narrowest reading that fits wins: "conv1" is that layer if there is one, and not also conv1_1 or conv10."""
    literal = re.escape(str(pattern))
    for reading in (rf"{literal}$", rf"{literal}_((moving|running)_)?[a-z]+$", rf"{literal}[_.]", pattern):
        try:
            if found := [name for name in names if re.match(reading, name)]:
                return found
        except (re.error, TypeError) as error:
            raise InputError(f"{pattern!r} is neither a name nor a regular expression: {error}.") from None
    raise unknown_name("parameter", pattern, names)


def select(patterns: Names, names: Collection[str]) -> list[str]:
    """The names that `patterns` pick. Each is a parameter's name, a layer's name or a regular expression."""
    picked: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns:
        picked.update(_picked_by(pattern, names))
    return [name for name in names if name in picked]


@attrs.frozen
class LoadReport:
    """What a load did. `mismatched` maps a name to the shape given and the shape that the net has."""

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    mismatched: dict[str, tuple[Shape, Shape]]
    advice: str = attrs.field(default="", eq=False, repr=False)

    def __str__(self) -> str:
        shapes = [f"{name} is {given} but the net has {own}" for name, (given, own) in self.mismatched.items()]
        parts = {"missing": self.missing, "unused": self.unused, "of another shape": shapes}
        problems = (f"{title}: {listed(names, 8)}" for title, names in parts.items() if names)
        return "; ".join([f"{len(self.loaded)} match", *problems])

    def require_all(self) -> None:
        """Raise one error that names the differences, if there are any."""
        if self.missing or self.unused or self.mismatched:
            advice = self.advice or (
                "Auxiliary states count as parameters. To load just those that fit, use strict=False in set_params() "
                "or copy_params()."
            )
            raise (ShapeError if self.mismatched else InputError)(f"The parameters don't fit the net: {self}. {advice}")


def match(
    source: object, shapes: Mapping[str, Shape], block: mx.gluon.Block | None = None, skip: Collection[str] = ()
) -> tuple[Arrays, LoadReport]:
    """Pair the source's arrays, except those named in `skip`, with a net's `shapes`."""
    source_net = source.block if isinstance(source, ParameterOwner) else source
    both_blocks = block is not None and isinstance(source_net, mx.gluon.Block)
    given = {key: array for key, array in named_arrays(source, both_blocks).items() if key not in skip}
    names = translate(given, shapes, block)
    if block is None and shapes.keys().isdisjoint(names.values()):
        names |= translate_paths({key: array.shape for key, array in given.items()}, shapes)
    values = {name: given[key] for key, name in names.items()}
    # An array of NumPy mode with no axes is the same as one of shape (1,).
    fitting = {n: array for n, array in values.items() if n in shapes and (shapes[n] or (1,)) == (array.shape or (1,))}
    report = LoadReport(
        loaded=[name for name in shapes if name in fitting],
        missing=[name for name in shapes if name not in values],
        unused=[name for name in values if name not in shapes],
        mismatched={n: (values[n].shape, shapes[n]) for n in shapes if n in values and n not in fitting},
        advice="" if fitting else advice(given, block is not None),
    )
    return fitting, report


def assign(targets: Mapping[str, mx.nd.NDArray], values: Mapping[str, mx.nd.NDArray]) -> None:
    """Write values into arrays in place. `copyto` works in any memory layout, which `[:] =` does not."""
    # A value that is itself a target is copied first, so that two parameters can be swapped.
    owners = {id(array) for array in targets.values()}
    with CLASSIC.entered():
        staged = {name: classic(v).copy() if id(v) in owners else classic(v) for name, v in values.items()}
        for name, value in staged.items():
            target = classic(targets[name])
            stored_like(target, value.astype(target.dtype, copy=False)).copyto(target)


def copy_params(
    source: ParameterSource, target: ParameterSource | mx.Context | str, *, strict: bool = True
) -> LoadReport | Arrays:
    """Copy parameters and auxiliary states from `source` to `target`, across contexts.

    Both may be a mapping, executor, Module, Block or Session, and a LoadReport is returned. If `target` is
    a context, the result is a new mapping on that context.

    In an executor that `bind` did not make, every argument counts as a parameter, except for `data`, names that end in
    "label", and what the other side knows to be an input.
    """
    if isinstance(target, str | mx.Context):
        context = resolve_context(target)
        return {name: array.copyto(context) for name, array in named_arrays(source).items()}
    if isinstance(target, ParameterOwner):
        return target.set_params(source, strict=strict)

    arrays = named_arrays(target)
    inputs: Collection[str] = ()
    if isinstance(target, mx.executor.Executor):
        inputs = {*executor_inputs(target), *_known_inputs(source)}
        arrays = {name: array for name, array in arrays.items() if name not in inputs}
    if isinstance(source, mx.executor.Executor):
        inputs = {*inputs, *_known_inputs(target)}
    block = target if isinstance(target, mx.gluon.Block) else None
    shapes = {name: array.shape for name, array in arrays.items()}
    values, report = match(source, shapes, block, inputs)
    if strict:
        report.require_all()

    assign(arrays, values)
    if isinstance(target, mx.mod.BaseModule):
        target.set_params(*target.get_params())
    elif isinstance(holders := target if block is None else block.collect_params(), Mapping | mx.gluon.ParameterDict):
        for name in values:
            if isinstance(holders[name], mx.gluon.Parameter):
                for replica in gluon.replicas_to_overwrite(holders[name]):
                    assign({name: replica}, {name: arrays[name]})
            elif isinstance(holders[name], np.ndarray):
                holders[name][...] = arrays[name].asnumpy()
    return report
