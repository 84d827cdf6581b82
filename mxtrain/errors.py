"""The errors that mxtrain raises, and checks of numbers. Each message says what was wrong, where, and what to do."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import TypeGuard

_IMPOSTORS = {
    rb"\s*\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|head|body|\?xml|!--|meta|script)": "it is a web page. Download the raw file again",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|(?s:.{257})ustar": "it is a compressed file or an archive. Unpack it first",
    rb"\x80[\x02-\x05]": "it is a pickle, which mxtrain never loads",
    rb"\x93NUMPY": "it is a .npy file, whose one array has no name. Save with numpy.savez(path, name=array)",
}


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


def is_whole(value: object) -> TypeGuard[int]:
    """Whether `value` is an integer of Python's or NumPy's, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(what: str, value: object, least: int) -> int:
    """Return `value` as an int, or refuse it."""
    if not is_whole(value) or value < least:
        raise InputError(f"{what} must be a whole number, {least} or more, but it is {value!r}.")
    return int(value)


def check_number(name: str, value: object, *, positive: bool = False, below: float = math.inf) -> None:
    """Refuse anything but a number from 0 (excluded if `positive`) up to `below`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 <= number < below and (number > 0 or not positive)):
        limit = "" if below == math.inf else f" and below {below}"
        raise InputError(
            f"{name} must be a finite number {'above 0' if positive else 'of 0 or more'}{limit}; got {value!r}."
        )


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


def describe_wrong_file(head: bytes) -> str | None:
    """Say what a file is, if it starts like something that is often found in place of the real file."""
    head = head.removeprefix(b"\xef\xbb\xbf")  # A byte order mark
    return next((cause for pattern, cause in _IMPOSTORS.items() if re.match(pattern, head)), None)


def mxnet_reason(error: Exception) -> str:
    """The cause in an MXNet error, without its C++ stack."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith((" ", "Traceback"))]
    return re.sub(r"^(\w+Error: )?(Error in operator \S+: )?(\[[\d:]+\] \S+ )?", "", lines[-1] if lines else "")
