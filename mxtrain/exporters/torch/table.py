"""Nodes as the table of operators computes them: inline where torch.fx finds that short, or else by a helper."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from mxtrain.backends.torch import bounds
from mxtrain.backends.torch.calls import prepare
from mxtrain.backends.torch.operators import OPERATORS
from mxtrain.backends.torch.program import Translation
from mxtrain.backends.torch.registry import REGISTERED
from mxtrain.errors import InputError
from mxtrain.exporters.torch.forms import Form, View
from mxtrain.exporters.torch.text import identifier, literal, slot
from mxtrain.graph.nodes import Graph, Node

_TUPLES = ("SliceChannel", "_split_v2", "amp_multicast")  # Their functions return a tuple of even one output.
# A module in memory lets MXNet compute these: Python of the user's, and detectors' sequential matching.
ON_HOST = frozenset(
    {"Custom", "_contrib_DeformablePSROIPooling"}
    | {"_contrib_MultiBoxTarget", "_contrib_Proposal", "_contrib_MultiProposal", "_contrib_bipartite_matching"}
)
_SETTINGS = {"training": "self.training", "device": "$device"}
_MOST_CALLS = 4  # In an expression that is still easier to read than a helper's name
_SYMBOLS: Mapping[object, str] = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.pow: "**"},
    **{operator.eq: "==", operator.ne: "!=", operator.gt: ">", operator.ge: ">=", operator.lt: "<", operator.le: "<="},
    **{operator.matmul: "@", operator.floordiv: "//"},
}
# The defaults of PyTorch's convolutions and pooling, which have no signature to read them from
_DEFAULTS: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(["stride", "dilation"], (1, (1,), (1, 1), (1, 1, 1))),
    **dict.fromkeys(["padding", "output_padding"], (0, (0,), (0, 0), (0, 0, 0))),
    **dict.fromkeys(["ceil_mode", "return_indices"], (False,)),
    **dict.fromkeys(["groups", "count_include_pad"], (1,)),
}


def _public_name(function: object) -> str:
    name = getattr(function, "__name__", "")
    for prefix, module in (("F", F), ("torch", torch)):
        for spelling in (name, name.removesuffix("_with_indices")):
            if getattr(module, spelling, None) is function:
                return f"{prefix}.{spelling}"
    raise ValueError(f"{name} has no public name")


def _is_default(function: object, key: str, value: object) -> bool:
    if inspect.isfunction(function) and key in (parameters := inspect.signature(function).parameters):
        return parameters[key].default == value
    # In pooling, the stride defaults to the window's size.
    return value in _DEFAULTS.get(key, ()) and not (key == "stride" and "pool" in _public_name(function))


def subscript(index: object) -> str:
    """What stands between square brackets. The bounds of a slice may be text already."""
    if isinstance(index, tuple):
        while len(index) > 1 and index[-1] == slice(None):
            index = index[:-1]
        return ", ".join(map(subscript, index))
    if not isinstance(index, slice):
        return _write(index)
    bounds = (index.start or None, index.stop, index.step)[: 2 if index.step in (None, 1) else 3]
    texts = ["" if bound is None else bound if isinstance(bound, str) else _write(bound) for bound in bounds]
    return ":".join(texts) if all(isinstance(bound, int | None) for bound in bounds) else " : ".join(texts).strip()


def _write(value: object, nested: bool = False) -> str:
    """Source for a traced value. Raises ValueError for what it can't write."""
    if isinstance(value, tuple | list):
        items = ", ".join(map(_write, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if not isinstance(value, fx.Node):
        return f"({literal(value)})" if nested and literal(value).startswith("-") else literal(value)
    if value.op == "placeholder":
        return value.meta["text"]
    if len(value.users) > 1:
        raise ValueError("a value would be computed twice")
    target, arguments = value.target, list(value.args)
    if target in _SYMBOLS:
        text = f"{_write(arguments[0], True)} {_SYMBOLS[target]} {_write(arguments[1], True)}"
        return f"({text})" if nested else text
    if target is getattr:
        return f"{_write(arguments[0], True)}.{arguments[1]}"
    if target is operator.getitem:
        return f"{_write(arguments[0], True)}[{subscript(arguments[1])}]"
    head = f"{_write(arguments.pop(0), True)}.{target}" if value.op == "call_method" else _public_name(target)
    if target in ("reshape", "permute", "expand", "squeeze", "flip") and isinstance(arguments[0], tuple | list):
        arguments = list(arguments[0]) or arguments
    if head.startswith(("F.conv", "F.linear")) and arguments[-1] is None:
        arguments.pop()
    texts = [
        slot("size", item) if target == "reshape" and type(item) is int and item > 1 else _write(item)
        for item in arguments
    ]
    texts += [f"{key}={_write(item)}" for key, item in value.kwargs.items() if not _is_default(target, key, item)]
    return f"{head}({', '.join(texts)})".replace(".to(torch.float32)", ".float()")


def _inlined(view: View, function: Callable[..., object], constants: list[Any], options: dict[str, Any]) -> str | None:
    """The call as a short expression that holds for inputs of any size, if there is one."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def placeholder(text: str) -> fx.Proxy:
        node = graph.placeholder("operand")
        node.meta["text"] = text
        return fx.Proxy(node, tracer)

    operands = [placeholder(f"${index}") for index in range(len(view.node.inputs))]
    for index, (operand, tensor) in enumerate(zip(operands, view.node.inputs)):
        operand.ndim, operand.dtype = len(view.shape(index)), getattr(torch, view.dtypes[tensor].name)
        operand.shape = tuple(placeholder(f"${index}.shape[{axis}]") for axis in range(operand.ndim))
        operand.is_floating_point = lambda answer=operand.dtype.is_floating_point: answer
    try:
        result = function(*operands, *constants, **options)
        if not isinstance(result, fx.Proxy):
            return None
        graph.output(result.node)
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        if len(calls) > _MOST_CALLS or not all(node.users for node in calls):  # An unused call has a side effect.
            return None
        return _write(result.node)
    except Exception:  # Tracing fails in many ways wherever a function looks at sizes.
        return None


def registered(node: Node) -> Callable[..., object] | None:
    return REGISTERED.get(node.option("op_type") if node.op == "Custom" else node.op)


def check_operators(nodes: Iterable[Node]) -> None:
    """Refuse nodes that have no translation, and name all their operators."""
    layers: dict[str, str] = {}
    for node in nodes:
        if not (node.is_variable or node.op in OPERATORS or node.op in ON_HOST or registered(node)):
            layers.setdefault(node.op, node.name)
    if layers:
        found = ", ".join(f"{kind} (layer {name!r})" for kind, name in layers.items())
        raise InputError(
            f"These operators have no translation to PyTorch: {found}. Add one with mt.register_torch_operator."
        )


class _Translated:
    """A node that has no source, for a module in memory."""

    def __init__(self, node: Node) -> None:
        self._translation = Translation(
            Graph.parse(node.alone()), {}, [f"input{index}" for index in range(len(node.inputs))]
        )

    def __call__(self, *inputs: torch.Tensor, training: bool) -> list[torch.Tensor]:
        faults = bounds.Faults()
        results = self._translation(inputs, training=training, card=None, faults=faults)
        bounds.raise_any(faults)
        return results


def table_form(view: View, in_memory: bool, **given: str) -> Form:
    """The node as a call of its function. `given` holds the text of options that are not the node's own."""
    node, function = view.node, registered(view.node) or OPERATORS.get(view.node.op)
    count, operands = len(node.alone()), [f"${index}" for index in range(len(node.inputs))]
    unpacked = ", ".join(f"${index}" for index in range(count)) + "," * (count == 1)
    targets = unpacked if count > 1 or node.op in _TUPLES else ""
    try:
        if function is None:
            raise InputError("it runs only in MXNet. Give it a translation with mt.register_torch_operator")
        _, scalars, options, needed = prepare(node, function)
        settings = {key: _SETTINGS[key] for key in needed if key in _SETTINGS}
        # The classic operators convert their scalar to the tensor's type.
        is_whole = bool(scalars) and view.dtype.kind != "f" and "_np" not in node.op
        constants = [int(scalar) if is_whole else scalar for scalar in scalars]  # type: ignore[arg-type]
        if not settings and not given and (text := _inlined(view, function, constants, options)):
            return Form(text, targets=targets)
        name = view.helpers.copy_of(function)
    except InputError as error:
        if not in_memory:
            raise InputError(
                f"Layer {node.name!r} ({node.op}) can't be written as source: {error}. mt.to_torch needs no source."
            ) from None
        name = identifier(f"compute_{node.name}", view.helpers.names)
        view.helpers.objects[name] = _Translated(node)
        return Form(f"{name}({', '.join(operands)}, training=self.training)", targets=unpacked)
    view.helpers.called.add(name)
    texts = {key: literal(value) for key, value in options.items() if not _is_default(function, key, value)}
    arguments = [*operands, *map(literal, constants), *(f"{k}={v}" for k, v in (texts | given | settings).items())]
    return Form(f"{name}({', '.join(arguments)})", targets=targets)
