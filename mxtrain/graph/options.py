"""Operators' options as Python values. MXNet keeps them as text, and its schema gives their types and defaults."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx

from mxtrain.runtime import private


class Field(NamedTuple):
    kind: type  # bool, float for any number, str or tuple. With object, the text is read as a Python literal.
    default: Any = None
    nullable: bool = False  # None is a value of its own, as in axis=None. Otherwise it stands for the default.


_UNTYPED = Field(object)
_CHANNELS = {"axis": Field(float, 1)}
_SOFTMAX = {"temperature": Field(float, 1)}
# Options that the schema leaves out, and the fixed values that stand for an option of a related operator. Also the
# values that MXNet's kernels take where the schema's default is None.
_UNSTATED: Mapping[str, Mapping[str, Field]] = {
    "Pooling": {"count_include_pad": Field(bool, True)},
    "Pooling_v1": {"count_include_pad": Field(bool, True)},
    "softmax": _SOFTMAX,
    "log_softmax": _SOFTMAX,
    "softmin": _SOFTMAX,
    "BatchNorm_v1": _CHANNELS,
    "_contrib_SyncBatchNorm": _CHANNELS,
    "InstanceNorm": _CHANNELS,
    "batch_take": {"axis": Field(float, -1)},
    "batch_dot": {"alpha": Field(float, 1), "axis": Field(float, -2)},
    "sort": {"ret_typ": Field(str, "value")},
    "argsort": {"ret_typ": Field(str, "indices")},
    "make_loss": {"grad_scale": Field(float, 1), "normalization": Field(str, "null")},
    "smooth_l1": {"scalar": Field(float, 1)},
    "_linspace": {"num": Field(float), "endpoint": Field(bool, True)},
    "_linalg_potrf": {"lower": Field(bool, True)},
    "_npi_concatenate": {"axis": Field(float, 0, nullable=True)},
    "_npi_rot90": {"axes": Field(tuple, (0, 1))},
    "_npi_norm": {
        "ord": Field(float, 2),
        "axis": Field(tuple, nullable=True),
        "keepdims": Field(bool, False),
        "flag": Field(float, -1),
    },
}


def literal(text: str) -> Any:
    """The Python value that the text spells, or else the text itself."""
    plain = re.sub(r"(?<=\d)L\b", "", text)  # Python 2 wrote some sizes as 3L.
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, plain))
    except (ValueError, SyntaxError):
        return text


def parse(text: str, kind: type = object) -> Any:
    """Text as a value of a Field's kind. MXNet also takes 3 for (3,), and 1 for True. A whole number stays an int.

    Text that doesn't fit the kind is returned as it is, for MXNet to refuse.
    """
    if kind is str:
        return None if text == "None" else text
    value = literal(text.lower() if kind is bool and text != "None" else text)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)  # inf and nan
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return tuple(value)
    return (value,) if kind is tuple else bool(value) if kind is bool else value


def _field(description: str) -> Field:
    """From a description such as "int or None, optional, default='-1'"."""
    form, _, stated = description.partition("optional, default=")
    kinds = {"bool": bool, "Shape": tuple, "tuple": tuple, "{": str, "string": str}
    kinds |= dict.fromkeys(["int", "long", "float", "double"], float)
    kind = next((kinds[start] for start in kinds if form.startswith(start)), object)
    default = parse(stated.strip("'"), kind) if stated else None
    if isinstance(default, float):
        default = float(f"{default:.7g}")  # A float32 of 0.9 is printed as 0.899999976.
    nullable = "None" in form
    if kind is tuple and stated == "None" and not nullable:  # A shape that is not known yet
        default = ()
    return Field(kind, default, nullable)


@functools.cache
def schema(operator: str) -> Mapping[str, Field]:
    """An operator's options. A variable's attributes and a CustomOp's own options are in no schema."""
    try:
        described = private.argument_types(operator)
    except mx.MXNetError:
        return {}
    fields = {key: _field(text) for key, text in described.items() if not text.startswith(("NDArray", "Symbol"))}
    return {**fields, **_UNSTATED.get(operator, {})}


@functools.lru_cache(8192)
def value_of(operator: str, key: str, text: str | None) -> Any:
    """The value of an option that a node states as `text`, or leaves out. Each text is parsed once."""
    field = schema(operator).get(key, _UNTYPED)
    if text is None:
        return field.default
    value = parse(text, field.kind)
    return field.default if value is None and not field.nullable else value
