"""The errors that mxtrain raises. Each message says what was wrong, where, and what to do."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any


class MXTrainError(Exception):
    """Base of every error that mxtrain raises on purpose."""


class ShapeError(MXTrainError, ValueError):
    """A tensor has the wrong shape, or a shape can't be inferred."""


class InputError(MXTrainError, ValueError):
    """An argument, a name or the data itself is not usable."""


class ContextError(MXTrainError, RuntimeError):
    """A context is misspelt, absent or unable to run."""


class FormatError(MXTrainError, ValueError):
    """A file is not what it should be."""


class NonFiniteError(MXTrainError, FloatingPointError):
    """A tensor holds NaN or infinity. `name` is the first one that went bad."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def whole(what: str, value: Any, least: int) -> int:
    """Return `value` as an int, or refuse it."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{what} must be a whole number, {least} or more, but it is {value!r}.")
    return int(value)


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = [str(name) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more if shown else "none"


def unknown_name(what: str, name: object, known: Iterable[str]) -> InputError:
    """Build the error for a name that is not among the `known` ones."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"There is no {what} named {name!r}.{hint} The names are: {listed(known, 40)}.")
