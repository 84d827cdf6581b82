"""Nodes as PyTorch's own functions, where those predict the same and the table of operators takes a longer way."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from mxtrain.backends.torch.calls import scalar_of
from mxtrain.exporters.deploy import ABSORBS_NAN
from mxtrain.exporters.sizes import Formula
from mxtrain.exporters.torch.forms import Form, View
from mxtrain.exporters.torch.layers import ABSORBING_RELU
from mxtrain.exporters.torch.table import subscript, table_form
from mxtrain.exporters.torch.text import literal, slot
from mxtrain.graph import traits
from mxtrain.graph.nodes import Tensor

_ACTIVATIONS = {"relu": "F.relu", "sigmoid": "torch.sigmoid", "tanh": "torch.tanh", "softrelu": "F.softplus"}
_ACTIVATIONS |= {"softsign": "F.softsign", "selu": "F.selu", "gelu": "F.gelu"}
_WITH_SCALAR = {
    **{"_plus_scalar": "$0 + {}", "_minus_scalar": "$0 - {}", "_rminus_scalar": "{} - $0", "_mul_scalar": "$0 * {}"},
    **{"_div_scalar": "$0 / {}", "_rdiv_scalar": "{} / $0"},
    **{"_maximum_scalar": "$0.clamp(min={})", "_minimum_scalar": "$0.clamp(max={})"},
}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}
_REDUCTIONS |= {"_np_sum": "sum", "_npi_mean": "mean", "_np_max": "amax", "_np_min": "amin"}


def _one_or_all(values: list[int]) -> str:
    return literal(values[0] if len(values) == 1 else tuple(values))


def _as(dtype: object) -> str:
    return ".float()" if dtype == np.float32 else f".to(torch.{dtype})"


def _activation(view: View) -> str | None:
    kind = "relu" if view.node.op in traits.RELU else view.node.function
    if view.option(ABSORBS_NAN):
        return ABSORBING_RELU.format("$0")
    if kind in ("leaky", "elu"):
        return f"F.{'elu' if kind == 'elu' else 'leaky_relu'}($0, {slot('slope', view.option('slope'))})"
    return f"{_ACTIVATIONS[kind]}($0)" if kind in _ACTIVATIONS else None


def _with_scalar(view: View) -> str:
    return _WITH_SCALAR[view.node.op].format(slot("scalar", scalar_of(view.node)))


def _clip(view: View) -> str:
    bounds = [float(view.option(key)) for key in ("a_min", "a_max")]
    return "F.relu6($0)" if bounds == [0, 6] else f"$0.clamp({literal(bounds)[1:-1]})"


def _reduction(view: View) -> str | None:
    named = [axis % view.rank for axis in view.node.entries("axis")]
    axes = [axis for axis in range(view.rank) if not named or (axis in named) != bool(view.option("exclude"))]
    if not axes or view.option("dtype"):
        return None
    text = f"$0.{_REDUCTIONS[view.node.op]}({_one_or_all(axes)}{', keepdim=True' * bool(view.option('keepdims'))})"
    is_scalar = len(axes) == view.rank and not view.option("keepdims")
    return text + ".reshape(1)" if is_scalar and not view.node.op.startswith("_np") else text


def _sorted(view: View) -> str | None:
    """`sort`, `argsort` and `topk`."""
    kind = view.option("ret_typ")
    if kind not in ("value", "indices") or view.option("axis") is None:
        return None
    axis, descending = view.option("axis"), not view.option("is_ascend")
    text = f"$0.sort(dim={axis}, descending={descending}, stable=True).{'values' if kind == 'value' else 'indices'}"
    if view.node.op == "topk" and view.option("k") > 0:
        text += f".narrow({axis}, 0, {view.option('k')})"
    return text if kind == "value" else text + _as(np.dtype(view.option("dtype")))


def _l2_normalization(view: View) -> str | None:
    """`F.normalize` has its epsilon outside the root."""
    axes = {"instance": range(1, view.rank), "channel": [1], "spatial": range(2, view.rank)}
    total = f"$0.square().sum({_one_or_all(list(axes[view.option('mode')]))}, keepdim=True)"
    return None if view.dtype == np.float16 else f"$0 / ({total} + {view.option('eps')}).sqrt()"


def _slice_like(view: View) -> Form:
    data, like = view.node.inputs
    if like.node.op == "_mul_scalar":  # GluonCV passes `x * 0`.
        like = like.node.inputs[0]
    axes = [axis % view.rank for axis in view.node.entries("axes") or range(view.rank)]
    parts = [slice(f"$1.shape[{axis}]" if axis in axes else None) for axis in range(view.rank)]
    return Form(f"$0[{subscript(tuple(parts))}]", [data, like])


def _crop(view: View) -> str | None:
    if view.option("center_crop"):
        return None
    sizes = ("$1.shape[2]", "$1.shape[3]") if len(view.node.inputs) > 1 else view.node.entries("h_w")
    top, left = view.option("offset")
    return f"$0.narrow(2, {top}, {sizes[0]}).narrow(3, {left}, {sizes[1]})"


def _arange(view: View) -> str | None:
    if view.option("repeat") != 1 or view.option("step") != 1 or view.option("infer_range"):
        return None
    start, stop = view.option("start"), view.option("stop")
    bounds = [start] if stop is None else [start, stop] if start else [stop]
    texts = [slot("count", int(bound) if bound % 1 == 0 else bound) for bound in bounds]
    return f"torch.arange({', '.join(texts)}, dtype=torch.{view.dtype}, device=$device)"


def _arange_like(view: View) -> str | None:
    if [view.option(key) for key in ("start", "step", "repeat")] != [0, 1, 1] or view.option("axis") is None:
        return None
    return f"torch.arange($0.shape[{view.option('axis')}], dtype=$0.dtype, device=$0.device)"


def _sample(template: str, view: View) -> str | None:
    return template if not view.node.entries("shape") and view.dtypes[Tensor(view.node)] == view.dtype else None


def _same_dtype(view: View) -> str | None:
    return "$0" if view.dtype == view.dtypes[Tensor(view.node)] else None


_EXPRESSIONS: Mapping[str, Callable[[View], str | None]] = {
    **dict.fromkeys(["Activation", "LeakyReLU", "relu", "_npx_relu"], _activation),
    **dict.fromkeys(_WITH_SCALAR, _with_scalar),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(["sort", "argsort", "topk"], _sorted),
    **dict.fromkeys(["_maximum", "broadcast_maximum"], lambda _: "torch.maximum($0, $1)"),
    **dict.fromkeys(["_minimum", "broadcast_minimum"], lambda _: "torch.minimum($0, $1)"),
    **dict.fromkeys(["_arange", "_npi_arange"], _arange),
    "_contrib_arange_like": _arange_like,
    "amp_cast": _same_dtype,
    "add_n": lambda view: " + ".join(f"${index}" for index in range(len(view.node.inputs))),
    "clip": _clip,
    "Crop": _crop,
    "L2Normalization": _l2_normalization,
    "_contrib_div_sqrt_dim": lambda _: "$0 / $0.shape[-1] ** 0.5",
    "_sample_normal": partial(_sample, "($0 + $1 * torch.randn_like($0)).detach()"),
    "_sample_gamma": partial(_sample, "torch.distributions.Gamma($0, 1 / $1, validate_args=False).sample()"),
}


def own_form(view: View) -> Form | None:
    """The node in PyTorch's own terms. Integers are left to the table, which keeps MXNet's dtypes and rounding."""
    if view.node.op == "slice_like":
        return _slice_like(view)
    is_plain = view.node.op in _EXPRESSIONS and view.dtype.kind == "f"
    text = _EXPRESSIONS[view.node.op](view) if is_plain else None
    return Form(text) if text else None


def constant_form(view: View, formulas: list[Formula], in_memory: bool) -> Form:
    """A node that makes a tensor from nothing, in a shape that may follow those of other tensors."""
    sources = list(dict.fromkeys(tensor for formula in formulas for tensor, _ in formula.factors))
    sizes = []
    for factors, scale in formulas:
        terms = [f"${sources.index(tensor)}.shape[{axis}]" for tensor, axis in factors]
        terms += [slot("size", scale.numerator)] * (scale.numerator != 1 or not terms)
        sizes.append(" * ".join(terms) + f" // {scale.denominator}" * (scale.denominator != 1))
    kind = view.node.op.rpartition("_")[2]
    if kind not in ("zeros", "ones"):
        return Form(table_form(view, in_memory, shape=f"({', '.join(sizes)},)").template, sources)
    if sources and view.dtypes[sources[0]] == view.dtype:
        return Form(f"$0.new_{kind}({', '.join(sizes)})", sources)
    return Form(f"torch.{kind}({', '.join(sizes) or '()'}, dtype=torch.{view.dtype}, device=$device)", sources)
