"""One checkpoint on disk: two array files, and a manifest whose checksums cover them and itself."""

from __future__ import annotations

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import attrs
import mxnet as mx
import numpy as np

from mxtrain.arrays import Array
from mxtrain.atomic import StrPath, as_path, sync
from mxtrain.errors import FormatError, InputError, describe_wrong_file
from mxtrain.storage.formats import Arrays, read_arrays, reading, to_ndarrays, write_npz

FORMAT, VERSION = "mxtrain-checkpoint", 2
PARAMS, OPTIMIZER, MANIFEST = FILES = ("params.npz", "optimizer.npz", "manifest.json")
_FLOAT = "$float"  # Strict JSON has no NaN or infinity, so they are written as {"$float": "NaN"}.
JsonObject: TypeAlias = dict[str, Any]


class NewerFormatError(FormatError):
    """A checkpoint comes from a later mxtrain. That is not damage, so an older one must not be used in its place."""


@attrs.frozen(eq=False)
class Saved:
    """The verified content of a checkpoint. Its arrays are on the CPU."""

    path: Path
    updates: int
    params: dict[str, mx.nd.NDArray] = attrs.field(repr=False)
    optimizer: dict[str, mx.nd.NDArray] = attrs.field(repr=False)
    state: JsonObject = attrs.field(repr=False)


def _file_record(file: BinaryIO) -> JsonObject:
    crc = 0
    while chunk := file.read(1 << 18):
        crc = zlib.crc32(chunk, crc)
    return {"bytes": file.tell(), "crc32": f"{crc:08x}"}


def _own_checksum(manifest: JsonObject) -> str:
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return f"{zlib.crc32(json.dumps(content, sort_keys=True, separators=(',', ':')).encode()):08x}"


def as_json(state: JsonObject) -> JsonObject:
    """The state in strict JSON, or an InputError."""

    def plain(value: object) -> object:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.loads(json.dumps(state, default=plain), parse_constant=lambda text: {_FLOAT: text})
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A checkpoint's state must be made of what JSON can hold, but {error}.") from error


def _decode(state: JsonObject) -> JsonObject:
    def restore(item: JsonObject) -> object:
        return float(item[_FLOAT]) if len(item) == 1 and item.get(_FLOAT) in ("NaN", "Infinity", "-Infinity") else item

    return json.loads(json.dumps(state), object_hook=restore)


def fill(folder: Path, name: str, updates: int, params: Arrays, optimizer: Arrays, state: JsonObject) -> None:
    """Write a checkpoint's files into an empty folder, and flush them to the disk."""
    files: JsonObject = {}
    manifest: JsonObject = {"format": FORMAT, "version": VERSION, "name": name, "updates": updates, "files": files}
    manifest["state"] = as_json(state)
    with ThreadPoolExecutor(1) as pool:  # The disk works while we compute checksums and write the next file.
        flushes = []
        for filename, arrays in ((PARAMS, params), (OPTIMIZER, optimizer)):
            write_npz(folder / filename, arrays)
            flushes.append(pool.submit(sync, folder / filename))
            with open(folder / filename, "rb") as file:
                files[filename] = _file_record(file)
        for flush in flushes:
            flush.result()
    manifest["crc32"] = _own_checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1, allow_nan=False) + "\n", encoding="ascii")
    sync(folder / MANIFEST)
    sync(folder)


def read_manifest(folder: Path) -> JsonObject:
    """Read a checkpoint's manifest, and verify the manifest alone."""
    path = folder / MANIFEST
    with reading(path) as file:
        data = file.read()
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = describe_wrong_file(data[:512]) or f"it is truncated or damaged: {error}"
        raise FormatError(f"Can't read {path}: {cause}.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FormatError(f"Can't read {path}: it is damaged, or not the manifest of an mxtrain checkpoint.")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise NewerFormatError(
            f"{folder} has the newer checkpoint format version {version}, and this mxtrain reads up to version "
            f"{VERSION}. Upgrade mxtrain, or move that checkpoint away."
        )
    if manifest.get("crc32") != _own_checksum(manifest):
        raise FormatError(f"{path} is damaged or was edited: its content doesn't match its checksum.")
    fields = {"version": int, "name": str, "updates": int, "files": dict, "state": dict}
    for field, kind in fields.items():
        if not isinstance(manifest.get(field), kind):
            raise FormatError(f"{path} is damaged: its field {field!r} is missing or has the wrong type.")
    return manifest


def _check(file: BinaryIO, path: Path, manifest: JsonObject) -> None:
    found, expected = _file_record(file), manifest["files"].get(path.name)
    if found != expected:
        file.seek(0)
        cause = (
            describe_wrong_file(file.read(512)) or f"its size and checksum are {found}, but the manifest has {expected}"
        )
        raise FormatError(f"{path} is damaged: {cause}.")


def verify(folder: Path, manifest: JsonObject) -> None:
    """Check both array files against the manifest, without loading them."""
    for path in (folder / PARAMS, folder / OPTIMIZER):
        with reading(path) as file:
            _check(file, path, manifest)


def read_verified(path: Path, manifest: JsonObject) -> dict[str, Array]:
    """Read one of the array files, through the handle that it was checked through."""
    with reading(path) as file:
        _check(file, path, manifest)
        return read_arrays(file, path)


def read_checkpoint(path: StrPath) -> Saved:
    """Verify and load the checkpoint in the folder `path`. Damage raises `FormatError`."""
    folder = as_path(path)
    manifest = read_manifest(folder)
    params, optimizer = (to_ndarrays(read_verified(folder / name, manifest)) for name in (PARAMS, OPTIMIZER))
    return Saved(folder, manifest["updates"], params, optimizer, _decode(manifest["state"]))
