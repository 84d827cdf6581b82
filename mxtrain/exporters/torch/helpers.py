"""The functions that a written file needs beside PyTorch's, and the copying of their source into it."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
import textwrap
import types
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxtrain.errors import InputError
from mxtrain.exporters.torch.text import literal

_IMPORTS = {
    "OrderedDict": "from collections import OrderedDict",
    "Path": "from pathlib import Path",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "Tensor": "from torch import Tensor",
    "nn": "from torch import nn",
}


def fix_gamma(norm: nn.Module) -> nn.Module:
    """Keep a BatchNorm's weight at 1, and train only its bias."""
    norm.weight.requires_grad_(False)
    return norm


def run_packed(rnn: nn.RNNBase, steps: Tensor, lengths: Tensor, state: object = None) -> tuple[Tensor, object]:
    """Run a recurrent layer on each row up to its length. Later outputs are 0."""
    packed = nn.utils.rnn.pack_padded_sequence(steps, lengths.long().cpu(), enforce_sorted=False)
    outputs, last = rnn(packed, state)
    return nn.utils.rnn.pad_packed_sequence(outputs, total_length=steps.shape[0])[0], last


class Helpers:
    """The source of functions, with that of all they use, and the imports that they need."""

    def __init__(self) -> None:
        self.imports = dict(_IMPORTS)  # By the name that each one binds
        self.definitions: dict[str, str] = {}
        self.called: set[str] = set()  # Those that a `forward` calls, and that torch.fx is not to look into
        self.objects: dict[str, object] = {}  # What has no source. Only a module in memory can be given these.
        self._meanings: dict[str, object] = {"torch": torch, "F": F, "Tensor": Tensor, "nn": nn}

    @property
    def names(self) -> set[str]:
        return {*self._meanings, *self.imports, *self.objects, *vars(builtins)}

    def copy_of(self, function: Callable[..., object]) -> str:
        """Add a function whole, or raise InputError and add nothing. Returns its name."""
        before = dict(self.imports), dict(self.definitions), dict(self._meanings)
        try:
            self._add(name := getattr(function, "__name__", "<lambda>"), function)
        except (InputError, ValueError) as error:
            self.imports, self.definitions, self._meanings = before
            raise InputError(str(error)) from None
        return name

    def _add(self, name: str, value: object) -> None:
        """Make `name` mean `value` in the written file."""
        if name in self._meanings:
            if self._meanings[name] is not value:
                raise InputError(f"its code uses the name {name} for something else than other layers do")
            return
        self._meanings[name] = value
        home = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None) or ""
        if home.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy"):
            self.imports[name] = _import(name, value, home)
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
                self._add(name, function.__globals__[name])
        self.definitions[function.__name__] = "".join(source.splitlines(keepends=True)[tree.lineno - 1 :])


def _import(name: str, value: object, home: str) -> str:
    if isinstance(value, types.ModuleType):
        return f"import {home}" if home == name else f"import {home} as {name}"
    own = getattr(value, "__name__", name)
    return f"from {home} import {own}" + (f" as {name}" if own != name else "")
