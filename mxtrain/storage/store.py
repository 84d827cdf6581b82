"""A folder of checkpoints. A kill at any moment leaves every checkpoint in it whole."""

from __future__ import annotations

import fcntl
import logging
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mxtrain.atomic import StrPath, as_path, sync, writing
from mxtrain.errors import FormatError, InputError, whole
from mxtrain.storage.formats import Arrays
from mxtrain.storage.manifest import (
    FILES,
    JsonObject,
    NewerFormatError,
    Saved,
    fill,
    read_checkpoint,
    read_manifest,
    verify,
)

__all__ = ["Saved", "Store", "read_checkpoint"]

logger = logging.getLogger(__name__)

# NAME-000000123 is written as .NAME-000000123.partial. One that it replaces waits as .NAME-000000123.old.
_ENTRY = re.compile(r"(?P<dot>\.)?(?P<name>[^.].*)-(?P<updates>[0-9]{9}|[1-9][0-9]{9,})(?(dot)\.(?P<role>old|partial))")
_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them alive after the parent's death."""
    for store in _stores:
        store._close_lock()


os.register_at_fork(after_in_child=_drop_inherited_locks)


def _entries(folder: Path) -> list[re.Match[str]]:
    try:
        return [match for name in sorted(os.listdir(folder)) if (match := _ENTRY.fullmatch(name))]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Can't use {folder} as a folder of checkpoints: {error.strerror}.") from error


def stores_in(folder: Path) -> list[Store]:
    """Give a store for each model that has checkpoints in `folder`."""
    stores = [Store(folder, name) for name in sorted({entry["name"] for entry in _entries(folder)})]
    return [store for store in stores if store.checkpoints()]


def _remove(checkpoint: Path) -> None:
    """Delete our files, the manifest last since it shows that they are ours, and the folder if it has no others."""
    for filename in FILES:
        (checkpoint / filename).unlink(missing_ok=True)
    with suppress(OSError):
        checkpoint.rmdir()


def _fingerprint(checkpoint: Path) -> list[tuple[int, ...]]:
    """Something that differs once any of a checkpoint's files is changed, replaced or removed."""
    found: list[tuple[int, ...]] = []
    for filename in FILES:
        with suppress(OSError):
            status = (checkpoint / filename).stat()
            found.append((status.st_ino, status.st_size, status.st_ctime_ns))
    return found


class Store:
    """The checkpoints of the model `name` in `folder`. Other models may share the folder.

    `write` and `prune` take the lock for their own duration, unless `lock` has been called.
    """

    def __init__(self, folder: StrPath, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[^./\\][^/\\]{0,59}", name) or not name.isprintable():
            raise InputError(
                f"{name!r} can't name checkpoints. Use 1 to 60 characters, with no slash and no dot at the start."
            )
        self.folder = as_path(folder).absolute()
        self.name = name
        self._lock: tuple[int, weakref.finalize] | None = None
        self._whole: dict[Path, list[tuple[int, ...]]] = {}  # Spares `prune` from reading what we wrote or checked.
        _stores.add(self)

    def path(self, updates: int) -> Path:
        """Where the checkpoint of that update count is, or would be."""
        whole("The update count", updates, 0)
        return self.folder / f"{self.name}-{updates:09d}"

    def lock(self) -> None:
        """Become the only writer of this name in this folder, until `unlock` or the end of the process."""
        if self._lock:
            return
        with writing(self.folder):
            _entries(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.folder / f".{self.name}.lock", os.O_RDWR | os.O_CREAT, 0o666)
        self._lock = descriptor, weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close_lock()
            raise InputError(
                f"Another run is saving checkpoints named {self.name!r} in {self.folder}. "
                "Stop it, or give this run another folder or name."
            ) from None
        except OSError as error:
            logger.warning("%s can't be locked (%s), so a second run there won't be noticed.", self.folder, error)

    def unlock(self) -> None:
        """Give the lock up. Without the lock, this does nothing."""
        if self._lock:
            with suppress(OSError):
                fcntl.flock(self._lock[0], fcntl.LOCK_UN)
            self._close_lock()

    def _close_lock(self) -> None:
        if self._lock:
            self._lock[1]()
            self._lock = None

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        held = self._lock is not None
        self.lock()
        try:
            self._tidy()
            yield
        finally:
            if not held:
                self.unlock()

    def _tidy(self) -> None:
        """Finish or undo the writes that were begun, whether by us just now or by a run that was killed."""
        for entry in _entries(self.folder):
            leftover, final = self.folder / entry[0], self.path(int(entry["updates"]))
            if entry["name"] != self.name or not entry["role"] or leftover.is_symlink() or not leftover.is_dir():
                continue
            if entry["role"] == "old":
                if not final.exists():
                    leftover.rename(final)
                    continue
                for other in list(leftover.iterdir()):  # The user's own files move to the replacement.
                    if other.name not in FILES and not os.path.lexists(final / other.name):
                        other.rename(final / other.name)
            _remove(leftover)

    def write(self, updates: int, params: Arrays, optimizer: Arrays, state: JsonObject) -> Path:
        """Save a checkpoint, in place of any that has the same count, and return its folder."""
        final = self.path(updates)
        partial, old = (final.with_name(f".{final.name}.{role}") for role in ("partial", "old"))
        with writing(final), self._exclusive():
            if final.is_symlink() or final.is_file():
                raise InputError(f"Can't write the checkpoint {final}: a file or link has that name. Move it away.")
            try:
                read_manifest(final)
            except NewerFormatError:
                raise
            except FormatError:
                pass  # It is absent or damaged.
            try:
                partial.mkdir(exist_ok=True)
                fill(partial, self.name, int(updates), params, optimizer, state)
                if final.exists():
                    final.rename(old)
                partial.rename(final)
                sync(self.folder)
            finally:
                self._tidy()
        self._whole[final] = _fingerprint(final)
        return final

    def checkpoints(self) -> list[tuple[int, Path]]:
        """List the counts and folders of this model's checkpoints, newest first, without verifying them."""
        found = [
            (int(entry["updates"]), not entry["role"], self.folder / entry[0])
            for entry in _entries(self.folder)
            if entry["name"] == self.name and entry["role"] != "partial" and _fingerprint(self.folder / entry[0])
        ]
        return [(updates, path) for updates, _, path in sorted(found, reverse=True)]

    def _manifest(self, updates: int, path: Path) -> JsonObject:
        manifest = read_manifest(path)
        if (manifest["name"], manifest["updates"]) != (self.name, updates):
            raise FormatError(f"{path} was renamed: it holds update {manifest['updates']} of {manifest['name']!r}.")
        return manifest

    def read(self, updates: int, path: Path) -> Saved:
        """Verify and load one of `checkpoints()`."""
        self._manifest(updates, path)
        return read_checkpoint(path)

    def prune(self, keep: int, protect: Iterable[int] = ()) -> None:
        """Delete what is older than the newest `keep` whole checkpoints, except for the counts in `protect`."""
        whole("keep", keep, 1)
        protected = set(protect)
        with writing(self.folder), self._exclusive():
            for updates, path in self.checkpoints():
                with suppress(FormatError):  # What is damaged doesn't count, and what we can't identify isn't deleted.
                    manifest = self._manifest(updates, path)
                    if keep:
                        if self._whole.get(path) != (fingerprint := _fingerprint(path)):
                            verify(path, manifest)
                            self._whole[path] = fingerprint
                        keep -= 1
                    elif updates not in protected and not path.is_symlink():
                        _remove(path)
                        self._whole.pop(path, None)

    def newest(self) -> Saved | None:
        """Load the newest whole checkpoint, or return None if none was ever saved. This needs no lock."""
        while True:
            listing = [(updates, path, _fingerprint(path)) for updates, path in self.checkpoints()]
            saved, damage = None, []
            for updates, path, _ in listing:
                try:
                    saved = self.read(updates, path)
                    break
                except NewerFormatError:
                    raise
                except FormatError as error:
                    damage.append(str(error))
            if damage and listing != [(updates, path, _fingerprint(path)) for updates, path in self.checkpoints()]:
                continue  # A live run replaced or pruned what we were reading.
            if damage and saved is None:
                raise FormatError(
                    f"Every checkpoint of {self.name!r} in {self.folder} is damaged. Restore one from a backup, "
                    "or move them away to start over.\n" + "\n".join(damage)
                )
            for message in damage:
                logger.warning("%s Using an earlier checkpoint, %s.", message, saved and saved.path)
            return saved
