"""Translations that users add to the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from mxtrain.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["register_torch_operator"]

Operator: TypeAlias = Callable[..., "Tensor | tuple[Tensor, ...]"]
_Function = TypeVar("_Function", bound=Operator)

REGISTERED: dict[str, Operator] = {}  # For the whole process, like MXNet's own registry of operators.


def register_torch_operator(name: str) -> Callable[[_Function], _Function]:
    """Decorate the PyTorch function that computes an operator, named as in a graph's JSON or by a CustomOp's op_type.

    It takes the node's inputs by position and returns a tensor or a tuple of them. Its keyword-only parameters get
    the node's options of the same names, except that `training` and `device` get those of the pass.

    Auxiliary states come last, and autograd gives the gradient. A registration replaces any other of that name, for
    Sessions and modules made after it. `export_torch` copies the function's source, with what it uses.
    """
    if not isinstance(name, str):
        raise InputError(f'Name the operator, as in @register_torch_operator("Correlation"); got {name!r}.')

    def register(function: _Function) -> _Function:
        if not callable(function):
            raise InputError(f"The translation of {name} must be a function, not a {type(function).__name__}.")
        REGISTERED[name] = function
        return function

    return register
