"""Writes that replace a file completely or leave it as it was."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mxtrain.errors import InputError, MXTrainError

__all__ = ["WriteError", "atomic_write"]

StrPath = str | os.PathLike[str]


class WriteError(MXTrainError, OSError):
    """The system refused a write, for instance because the disk is full. `errno` is the system's code."""


def as_path(path: StrPath) -> Path:
    """Turn the user's path into a `Path`, with `~` expanded."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"Expected a path, but got {repr(path)[:80]}.")
    return Path(os.path.expanduser(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's errors as failures to write `path`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if full else error.strerror or error
        failure = WriteError(f"Can't write {path}: {cause}. What was saved before is unharmed.")
        failure.errno = error.errno
        raise failure from error


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems can't sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Like `atomic_write`, for a library that wants a file name to write to."""
    given = as_path(path)
    with writing(given):
        target = Path(os.path.realpath(given))
        if target.exists() and not target.is_file():
            raise InputError(f"Can't write {given}: it is a folder or a device. Give the name of a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        aside = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
        aside.touch(exist_ok=False)
        try:
            mode = stat.S_IMODE((target if target.exists() else aside).stat().st_mode)
            aside.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
            yield aside
            aside.chmod(mode)
            sync(aside)
            os.replace(aside, target)
        except BaseException:
            with suppress(OSError):
                aside.unlink()
            raise
        sync(target.parent)


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Give a binary file that becomes `path` if the block ends without an error.

    Missing folders are made. A file that is replaced keeps its permissions, and a symbolic link is written through.
    """
    with atomic_path(path) as aside, open(aside, "wb") as file:
        yield file
