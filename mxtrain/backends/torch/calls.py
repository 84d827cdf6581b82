"""From a node to a call of the PyTorch function that computes it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from mxtrain.backends.torch import bounds
from mxtrain.backends.torch.custom import CustomLayer
from mxtrain.backends.torch.host import OnHost
from mxtrain.backends.torch.operators import OPERATORS
from mxtrain.backends.torch.registry import REGISTERED, Operator
from mxtrain.errors import listed
from mxtrain.graph.nodes import Node
from mxtrain.graph.options import parse
from mxtrain.runtime.gpus import OperatorError

Option: TypeAlias = "bool | int | float | str | tuple[int | float | None, ...] | None"

TABLE: Mapping[str, Operator] = {**OPERATORS, **bounds.OPERATORS}
_SETTINGS = ("training", "device", "card", "faults", "running_variances")


class Call(NamedTuple):
    function: Operator
    constants: tuple[Option, ...]  # Operands after the tensors: the 2 in `x * 2`
    options: dict[str, Any]
    settings: tuple[str, ...]  # The keywords that it takes from the pass


def function_of(node: Node) -> Operator | None:
    """None if only MXNet can compute the node."""
    if node.op == "Custom":
        return REGISTERED.get(node.option("op_type")) or CustomLayer(node)
    return REGISTERED.get(node.op) or TABLE.get(node.op)


def _as_annotated(text: str, annotation: str) -> Option:
    """For a user's function, an option has the type that its parameter asks for, or else the one that it spells."""
    kind = tuple if annotation.startswith("tuple") else {"bool": bool, "str": str}.get(annotation, object)
    return parse(text, kind)


def scalar_of(node: Node) -> float:
    """A whole number becomes an int, which leaves a tensor of integers as one."""
    value = float(node.option("scalar"))
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


@functools.lru_cache(1024)
def _keywords(function: Operator) -> Mapping[str, str]:
    """A function's keyword-only parameters, with their annotations as text."""
    if inspect.isbuiltin(function):
        return {}
    parameters = inspect.signature(function).parameters.values()
    return {p.name: inspect.formatannotation(p.annotation).strip("'") for p in parameters if p.kind is p.KEYWORD_ONLY}


def _truncating(function: Operator) -> Operator:
    """The classic operators convert their scalar to the tensor's type."""
    return lambda data, scalar: function(data, scalar if data.is_floating_point() else int(scalar))


def prepare(node: Node, function: Operator, is_fused: bool = False) -> Call:
    keywords = _keywords(function if inspect.isroutine(function) else type(function).__call__)
    stated = [key for key in keywords if key in node.options]
    if any(function is own for own in REGISTERED.values()):
        options = {key: _as_annotated(node.options[key], keywords[key]) for key in stated}
    else:  # The table's functions have MXNet's defaults in their signatures, and fused ones have none.
        options = {key: node.option(key) for key in (keywords if is_fused else stated)}
    # None stands for the default, unless the function has a use for it.
    options = {key: value for key, value in options.items() if value is not None or keywords[key].endswith("None")}
    if "layer" in keywords:
        options["layer"] = described(node)
    constants: tuple[float, ...] = ()
    reads_its_scalar = is_fused or isinstance(function, OnHost)
    if node.op.endswith("_scalar") and not reads_its_scalar and not keywords.keys() & {"scalar", "value"}:
        constants = (scalar_of(node),)
        if isinstance(constants[0], float) and abs(constants[0]) < 2**53 and not keywords and "_np" not in node.op:
            function = _truncating(function)
    return Call(function, constants, options, tuple(key for key in _SETTINGS if key in keywords))


def described(node: Node) -> str:
    return f"Layer {node.name!r} ({node.op})" if node.name else f"The operator {node.op}"


def lacks_kernel(error: Exception) -> bool:
    """Whether PyTorch can't do what MXNet may, as with a product of integer matrices on a GPU."""
    return isinstance(error, NotImplementedError) or "not implemented for" in str(error)


def failure(node: Node, operands: Sequence[torch.Tensor], error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):
        return error
    inputs = listed(f"{tuple(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}" for tensor in operands)
    cause = str(error).strip()[:600] or type(error).__name__
    return OperatorError(f"{described(node)} failed on PyTorch, with the inputs {inputs}: {cause}")
