"""Python text for one step of a translation: plain PyTorch where torch.fx finds that short, or else a helper's call."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import operator
import sys
import textwrap
import types
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from mxtrain.backends.torch.translation import Step
from mxtrain.errors import InputError

_MOST_CALLS = 3  # In an expression that is still easier to read than a helper's name
_SYMBOLS: Mapping[object, str] = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.pow: "**"},
    **{operator.eq: "==", operator.ne: "!=", operator.gt: ">", operator.ge: ">=", operator.lt: "<", operator.le: "<="},
    operator.matmul: "@",
}
# The defaults of PyTorch's convolutions and pooling, which have no signature to read them from
_DEFAULTS: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(["stride", "dilation"], (1, (1,), (1, 1), (1, 1, 1))),
    **dict.fromkeys(["padding", "output_padding"], (0, (0,), (0, 0), (0, 0, 0))),
    **dict.fromkeys(["ceil_mode", "return_indices"], (False,)),
    **dict.fromkeys(["groups", "count_include_pad"], (1,)),
}


def literal(value: object, leaf: Callable[[object], str] | None = None) -> str:
    """Source for a plain value. `leaf` writes whatever else it contains."""
    if isinstance(value, tuple | list):
        items = ", ".join(literal(item, leaf) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        text = repr(value)
        return text if '"' in value or "'" in value else f'"{text[1:-1]}"'
    if value is None or isinstance(value, int | float | torch.dtype):
        return repr(value)
    if leaf is None:
        raise ValueError(f"a {type(value).__name__} can't be written as source")
    return leaf(value)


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


def _subscript(index: object) -> str:
    if isinstance(index, tuple):
        return ", ".join(map(_subscript, index))
    if not isinstance(index, slice):
        return literal(index)
    bounds = ["" if bound is None else literal(bound) for bound in (index.start or None, index.stop, index.step)]
    return ":".join(bounds if index.step else bounds[:2])


def _write(value: object, nested: bool = False) -> str:
    """Source for a traced value. Raises ValueError for what it can't write."""
    if not isinstance(value, fx.Node):
        text = literal(value, lambda item: _write(item) if isinstance(item, fx.Node) else literal(item))
        return f"({text})" if nested and text.startswith("-") else text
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
        return f"{_write(arguments[0], True)}[{_subscript(arguments[1])}]"
    head = f"{_write(arguments.pop(0), True)}.{target}" if value.op == "call_method" else _public_name(target)
    if head.startswith(("F.conv", "F.linear")) and arguments[-1] is None:
        arguments.pop()
    options = [f"{key}={_write(item)}" for key, item in value.kwargs.items() if not _is_default(target, key, item)]
    return f"{head}({', '.join([*map(_write, arguments), *options])})"


def inlined(step: Step, texts: Sequence[str], examples: Sequence[Tensor]) -> str | None:
    """The step as a short expression that holds for inputs of any size, if there is one."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def placeholder(text: str) -> fx.Proxy:
        node = graph.placeholder("operand")
        node.meta["text"] = text
        return fx.Proxy(node, tracer)

    operands = [placeholder(text) for text in texts]
    for operand, example in zip(operands, examples, strict=True):
        operand.ndim, operand.dtype = example.ndim, example.dtype
    if "device" in step.settings:
        return None
    settings = {"training": placeholder("self.training")} if step.settings else {}
    try:
        result = step.function(*operands, *step.constants, **step.options, **settings)
        if not isinstance(result, fx.Proxy):
            return None
        graph.output(result.node)
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        if len(calls) > _MOST_CALLS or not all(node.users for node in calls):  # An unused call has a side effect.
            return None
        return _write(result.node)
    except Exception:  # Tracing fails in many ways wherever a function looks at sizes.
        return None


def called(step: Step, texts: Sequence[str], device: str) -> str:
    """The step as a call of its function, without the options that are at their defaults."""
    options = {key: literal(value) for key, value in step.options.items() if not _is_default(step.function, key, value)}
    options |= {key: {"training": "self.training", "device": device}[key] for key in step.settings}
    arguments = [*texts, *map(literal, step.constants), *(f"{key}={text}" for key, text in options.items())]
    return f"{step.function.__name__}({', '.join(arguments)})"


class Helpers:
    """The source of functions, with that of all they use, and the imports that they need."""

    def __init__(self) -> None:
        self.imports = {"import torch", "import torch.nn.functional as F", "from torch import Tensor"}
        self.definitions: dict[str, str] = {}
        self._meanings: dict[str, object] = {"torch": torch, "F": F, "Tensor": Tensor}

    @property
    def names(self) -> set[str]:
        return {*self._meanings, *vars(builtins)}

    def add(self, name: str, value: object) -> None:
        """Make `name` mean `value` in the written file."""
        if name in self._meanings:
            if self._meanings[name] is not value:
                raise InputError(f"its code uses the name {name} for something else than other layers do")
            return
        self._meanings[name] = value
        home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
        if home.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy"):
            self.imports.add(_import(name, value, home))
        elif inspect.isfunction(value) and value.__name__ == name != "<lambda>" and not value.__closure__:
            self._copy(value)
        elif isinstance(value, int | float | str | tuple):
            self.definitions[name] = f"{name} = {literal(value)}\n"
        else:
            raise InputError(f"its code needs {name}, which is neither a plain function nor a part of PyTorch")

    def _copy(self, function: types.FunctionType) -> None:
        try:
            source = textwrap.dedent(inspect.getsource(function))
        except OSError:
            raise InputError(f"the source of {function.__name__} can't be found") from None
        tree = ast.parse(source).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.decorator_list = []  # Only register_torch_operator leaves a function as it is.
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        local |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        for name in dict.fromkeys(node.id for node in names):
            if name in function.__globals__ and name not in local:
                self.add(name, function.__globals__[name])
        self.definitions[function.__name__] = "".join(source.splitlines(keepends=True)[tree.lineno - 1 :])


def _import(name: str, value: object, home: str) -> str:
    if isinstance(value, types.ModuleType):
        return f"import {home}" if home == name else f"import {home} as {name}"
    own = getattr(value, "__name__", name)
    return f"from {home} import {own}" + (f" as {name}" if own != name else "")
