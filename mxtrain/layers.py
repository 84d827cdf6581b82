"""Layers as plain Symbols: the name comes first, and options are checked before MXNet sees them.

Options have MXNet's names and defaults. Every layer takes the further options of its operator as keywords.
"""

from __future__ import annotations

import graphlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from mxtrain.errors import InputError, is_whole, listed, mxnet_reason, unknown_name

__all__ = [
    "activation",
    "add",
    "batch_norm",
    "convolution",
    "dropout",
    "embedding",
    "flatten",
    "from_dict",
    "fully_connected",
    "l2_norm",
    "pooling",
    "softmax_output",
    "variable",
]

_Sizes = int | Sequence[int]
_Demand = tuple[str, Callable[[Any], bool]]  # what a value must be, in words and as a test


def _whole(least: int) -> _Demand:
    return f"a whole number from {least} to 2^31 - 1", lambda value: is_whole(value) and least <= value < 2**31


def _wholes(least: int) -> _Demand:
    words, test = _whole(least)
    return f"a tuple, each entry {words}", lambda value: isinstance(value, tuple | list) and all(map(test, value))


def _number(words: str, test: Callable[[Any], bool]) -> _Demand:
    return words, lambda value: isinstance(value, Real) and math.isfinite(value) and test(value)


def _one_of(*choices: object) -> _Demand:
    return f"one of {listed(choices)}", lambda value: isinstance(value, str | Integral) and value in choices


_FLAG: _Demand = ("True or False", lambda value: isinstance(value, Integral | np.bool_) and value in (0, 1))
_SYMBOL: _Demand = ("a Symbol with one output", lambda value: isinstance(value, Symbol) and len(value) == 1)
_FINITE = _number("a finite number", lambda value: True)
_FRACTION = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_DTYPE = _one_of("float16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool")
_DEMANDS: dict[str, _Demand] = {
    **dict.fromkeys(("data", "label", "weight", "bias", "gamma", "beta", "moving_mean", "moving_var"), _SYMBOL),
    **dict.fromkeys(("no_bias", "flatten", "cudnn_off", "global_pool", "count_include_pad", "sparse_grad"), _FLAG),
    **dict.fromkeys(("fix_gamma", "use_global_stats", "output_mean_var"), _FLAG),
    **dict.fromkeys(("multi_output", "use_ignore", "preserve_shape", "out_grad"), _FLAG),
    **dict.fromkeys(("num_filter", "num_group", "num_hidden", "input_dim", "output_dim"), _whole(1)),
    **dict.fromkeys(("kernel", "stride", "dilate"), _wholes(1)),
    **dict.fromkeys(("pad", "axes"), _wholes(0)),
    **dict.fromkeys(("grad_scale", "ignore_label", "min_calib_range", "max_calib_range"), _FINITE),
    **dict.fromkeys(("lr_mult", "wd_mult"), _number("a number, 0 or more", lambda value: value >= 0)),
    **dict.fromkeys(("momentum", "smooth_alpha"), _FRACTION),
    "act_type": _one_of("relu", "sigmoid", "softrelu", "softsign", "tanh"),
    "attr": (
        "a dict of strings",
        lambda value: isinstance(value, dict) and all(isinstance(text, str) for text in (*value, *value.values())),
    ),
    "axis": _whole(-32),
    "cudnn_tune": _one_of("fastest", "limited_workspace", "off"),
    "dtype": _DTYPE,
    "eps": _number("a number above 0", lambda value: value > 0),
    "init": ("an mx.init initializer or its name", lambda value: isinstance(value, mx.init.Initializer | str)),
    "layout": _one_of("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"),
    "normalization": _one_of("null", "batch", "valid"),
    "p": _number("a number from 0 up to, but not, 1", lambda value: 0 <= value < 1),
    "p_value": _one_of(1, 2, 3),
    "pool_type": _one_of("max", "avg", "sum", "lp"),
    "pooling_convention": _one_of("valid", "full", "same"),
    "shape": _wholes(-1),
    "stype": _one_of("default", "csr", "row_sparse"),
    "workspace": _whole(0),
}


def _checked(name: str, operator: Callable[..., Symbol], options: dict[str, Any], **demands: _Demand) -> dict[str, Any]:
    """Check a layer's options and return them as plain Python values. None stands for MXNet's default."""
    if not isinstance(name, str) or not name:
        raise InputError(f"A layer's first argument is its name, a string that is not empty, but it is {name!r}.")
    demands = _DEMANDS | demands
    known = sorted(demands.keys() & {*inspect.signature(operator).parameters, "lr_mult", "wd_mult"})
    plain = {}
    for key, value in options.items():
        if key not in known:
            raise InputError(f"Layer {name!r}: {unknown_name('option', key, known)}")
        if value is None and key not in ("data", "num_filter", "num_hidden", "input_dim", "output_dim", "act_type"):
            continue
        if key == "dtype" and isinstance(value, type | np.dtype):
            value = np.dtype(value).name
        words, test = demands[key]
        _require(test(value), name, f"{key} must be {words}, but it is {value!r}")
        if isinstance(value, tuple | list):
            value = tuple(map(int, value))
        plain[key] = value.item() if isinstance(value, np.generic) else value
    return plain


def _require(condition: object, name: str, problem: str) -> None:
    if not condition:
        raise InputError(f"Layer {name!r}: {problem}.")


def _layer(name: str, operator: Callable[..., Symbol], options: dict[str, Any], **demands: _Demand) -> Symbol:
    options = _checked(name, operator, options, **demands)
    try:
        return operator(name=name, **options)
    except mx.MXNetError as error:
        raise InputError(f"Layer {name!r}: MXNet refused it: {mxnet_reason(error)}") from error


def _window(name: str, operator: Callable[..., Symbol], options: dict[str, Any]) -> dict[str, Any]:
    """Check a sliding window. One number is a square kernel, or the same stride, pad or dilation on each axis."""
    kernel = options["kernel"]
    rank = len(kernel) if isinstance(kernel, tuple | list) else 2
    keys = ("kernel", "stride", "pad", "dilate")
    spread = {key: (options[key],) * rank for key in keys if isinstance(options.get(key), Integral)}
    options = _checked(name, operator, options | spread)
    if options.get("global_pool"):  # it has no window, but oneDNN fails on one of another rank than the data's
        return {key: value for key, value in options.items() if key not in keys}
    _require(kernel is not None and 1 <= rank <= 3, name, f"kernel must have 1 to 3 sizes, but it is {kernel!r}")
    for key in keys:
        _require(len(options.get(key, ())) in (0, rank), name, f"{key} must have {rank} sizes, as kernel has")
    _require(len(options.get("layout", "")) in (0, rank + 2), name, f"layout must have {rank + 2} axes")
    return options


def variable(name: str, **options: object) -> Symbol:
    """An input or a parameter. Options: shape, dtype, init, lr_mult, wd_mult, stype, attr."""
    return _layer(name, mx.sym.var, options)


def convolution(name: str, data: Symbol, num_filter: int, kernel: _Sizes, **options: object) -> Symbol:
    """A convolution over as many axes as `kernel` has; one number means a square."""
    checked = _window(name, mx.sym.Convolution, dict(options, data=data, num_filter=num_filter, kernel=kernel))
    groups = checked.get("num_group", 1)
    _require(num_filter % groups == 0, name, f"num_group ({groups}) must divide num_filter ({num_filter})")
    return _layer(name, mx.sym.Convolution, checked)


def pooling(name: str, data: Symbol, kernel: _Sizes | None = None, pool_type: str = "max", **options: object) -> Symbol:
    """Pooling over windows of size `kernel`, or over everything with `global_pool=True`. The default stride is 1."""
    checked = _window(name, mx.sym.Pooling, dict(options, data=data, kernel=kernel, pool_type=pool_type))
    _require(pool_type != "lp" or "p_value" in checked, name, "pool_type 'lp' needs a p_value of 1, 2 or 3")
    fits = all(pad < size for pad, size in zip(checked.get("pad", ()), checked.get("kernel", ()), strict=False))
    _require(fits, name, "pad must be smaller than kernel, or some windows hold nothing but padding")
    return _layer(name, mx.sym.Pooling, checked)


def fully_connected(name: str, data: Symbol, num_hidden: int, **options: object) -> Symbol:
    """A dense layer. It flattens each sample unless `flatten=False`."""
    return _layer(name, mx.sym.FullyConnected, dict(options, data=data, num_hidden=num_hidden))


def activation(name: str, data: Symbol, act_type: str, **options: object) -> Symbol:
    """One of relu, sigmoid, softrelu, softsign and tanh."""
    return _layer(name, mx.sym.Activation, dict(options, data=data, act_type=act_type))


def batch_norm(name: str, data: Symbol, **options: object) -> Symbol:
    """Batch normalisation. As in MXNet, the scale is learnt only with `fix_gamma=False`."""
    return _layer(name, mx.sym.BatchNorm, dict(options, data=data))


def dropout(name: str, data: Symbol, p: float = 0.5, **options: object) -> Symbol:
    """In training, zero each value with probability `p` and scale up the others."""
    return _layer(name, mx.sym.Dropout, dict(options, data=data, p=p), mode=_one_of("training", "always"))


def embedding(name: str, data: Symbol, input_dim: int, output_dim: int, **options: object) -> Symbol:
    """Look up a vector of size `output_dim` for each id below `input_dim`."""
    return _layer(name, mx.sym.Embedding, dict(options, data=data, input_dim=input_dim, output_dim=output_dim))


def flatten(name: str, data: Symbol, **options: object) -> Symbol:
    """Make each sample a vector."""
    return _layer(name, mx.sym.Flatten, dict(options, data=data))


def l2_norm(name: str, data: Symbol, **options: object) -> Symbol:
    """Divide each sample by its own Euclidean length."""
    modes = _one_of("instance", "channel", "spatial")
    return _layer(name, mx.sym.L2Normalization, dict(options, data=data), mode=modes)


def softmax_output(name: str, data: Symbol, label: Symbol | None = None, **options: object) -> Symbol:
    """A softmax head trained on cross-entropy. With no `label`, it gets a variable called NAME_label."""
    return _layer(name, mx.sym.SoftmaxOutput, dict(options, data=data, label=label))


def add(name: str, *data: Symbol) -> Symbol:
    """The sum of layers of one shape, as in a residual connection."""
    _require(data, name, "there is nothing to add")
    for source in data:
        _checked(name, mx.sym.identity, {"data": source})
    return mx.sym.add_n(*data, name=name)


def from_dict(
    layers: Mapping[str, Mapping[str, object]],
    *,
    inputs: str | Sequence[str] = "data",
    outputs: str | Sequence[str] | None = None,
) -> Symbol:
    """Build a net from `{name: {"class": ..., "from": ..., **options}}`, in any order.

    `from` names layers or `inputs`. Several sources are joined along axis 1, except that `add` sums them and
    `softmax_output` reads data and label. The outputs are, by default, the layers that no other layer reads.
    """
    if not isinstance(layers, Mapping) or not layers:
        raise InputError(f"from_dict needs a mapping of layer names to their descriptions, but got {layers!r}.")
    built = {name: variable(name) for name in _names("inputs", inputs) if name not in layers}
    sources = {}
    for name, spec in layers.items():
        _require(isinstance(spec, Mapping) and "class" in spec, name, f"expected a mapping with 'class', got {spec!r}")
        sources[name] = _names(f"'from' of layer {name!r}", spec.get("from", ()))
        for source in sources[name]:
            if source not in layers and source not in built:
                raise InputError(f"Layer {name!r}: {unknown_name('layer or input', source, [*layers, *built])}")
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"These layers form a cycle: {' -> '.join(error.args[1])}.") from None
    for name in order:
        if name in layers:
            built[name] = _described(name, layers[name], [built[source] for source in sources[name]])
    read = {source for names in sources.values() for source in names}
    unread = [name for name, spec in layers.items() if name not in read and spec["class"] != "variable"]
    heads = unread if outputs is None else _names("outputs", outputs)
    if not heads:
        raise InputError("The net has no output: it needs a layer that is not a variable.")
    for name in heads:
        if name not in built:
            raise unknown_name("layer", name, layers)
    return built[heads[0]] if len(heads) == 1 else mx.sym.Group([built[name] for name in heads])


def _names(what: str, value: object) -> list[str]:
    names = list(value) if isinstance(value, tuple | list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{what} must be a name or a list of names, but it is {value!r}.")
    return [str(name) for name in names]


def _described(name: str, spec: Mapping[str, object], sources: list[Symbol]) -> Symbol:
    classes = [kind for kind in __all__ if kind != "from_dict"]
    if spec["class"] not in classes:
        raise InputError(f"Layer {name!r}: {unknown_name('class', spec['class'], classes)}")
    build: Callable[..., Symbol] = globals()[str(spec["class"])]
    if build is variable:
        _require(not sources, name, "a variable takes no 'from'")
    else:
        _require(sources, name, "'from' is missing: name the layer or input that it reads")
    if len(sources) > 1 and build not in (add, softmax_output):
        sources = [mx.sym.concat(*sources, dim=1, name=f"{name}_concat")]
    options = {key: value for key, value in spec.items() if key not in ("class", "from")}
    try:
        inspect.signature(build).bind(name, *sources, **options)
    except TypeError as error:
        raise InputError(f"Layer {name!r} ({spec['class']}, given {listed(options)}): {error}.") from None
    return build(name, *sources, **options)
