"""The IDX format of MNIST and its relatives."""

from __future__ import annotations

import gzip
import math
import os
import struct
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from mxtrain.errors import FormatError, InputError, describe_wrong_file

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_RATIO = 1032  # deflate can't shrink data by more than this
_MAX_LAYERS = 3
_CHUNK = 1 << 20


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an IDX file of any element type. Its bytes, not its name, tell whether it is plain, gzipped or zipped."""
    file = Path(path).expanduser()
    if file.is_dir():  # some unpackers make a folder of the file's name
        inside = [entry for entry in file.iterdir() if not entry.name.startswith(".")]
        file = inside[0] if len(inside) == 1 else file
    if not file.is_file():
        raise InputError(f"{file} {'is not a file' if file.exists() else 'does not exist'}. Expected an IDX file.")
    try:
        with ExitStack() as stack:
            return _read(file, *_unpacked(file, stack))
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, RuntimeError) as error:
        raise FormatError(f"{file} is truncated or damaged ({error}). Download it again.") from error
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror or error}.") from error


def _unpacked(file: Path, stack: ExitStack) -> tuple[IO[bytes] | gzip.GzipFile, int]:
    """The innermost stream, and the most bytes that it can hold."""
    stream: IO[bytes] | gzip.GzipFile = stack.enter_context(file.open("rb"))
    room = file.stat().st_size
    for _ in range(_MAX_LAYERS):  # a web server may gzip a gzipped file again
        magic = stream.read(2)
        stream.seek(0)
        if magic == b"\x1f\x8b":
            stream, room = stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")), room * _MAX_RATIO
        elif magic == b"PK":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            members = [m for m in archive.infolist() if not m.is_dir() and not Path(m.filename).name.startswith(".")]
            if len(members) != 1:
                raise FormatError(f"{file} is a zip archive of {len(members)} files, not one IDX file. Unpack it.")
            stream, room = stack.enter_context(archive.open(members[0])), members[0].file_size
        else:
            break
    return stream, room


def _read(file: Path, stream: IO[bytes] | gzip.GzipFile, room: int) -> np.ndarray:
    head = stream.read(4)
    if len(head) < 4 or head[:2] != b"\0\0" or head[2] not in _TYPES or head[3] > 32:
        start = head + stream.read(512)
        expected = "two zero bytes, an element type and the number of axes"
        cause = describe_wrong_file(start) or f"it starts with {start[:8]!r}, where {expected} should be"
        raise FormatError(f"{file} is not an IDX file: {cause}.")
    sizes = stream.read(4 * head[3])
    if len(sizes) < 4 * head[3]:
        raise FormatError(f"{file} is truncated: it ends inside its header. Download it again.")
    shape, dtype = struct.unpack(f">{head[3]}I", sizes), np.dtype(_TYPES[head[2]])
    needed = math.prod(shape) * dtype.itemsize
    claim = f"its header promises {dtype.name} values of shape {shape}, which is {needed} bytes"
    if needed > room - len(head + sizes) or math.prod(filter(None, shape)) >= 2**60:
        raise FormatError(f"{file} is truncated or damaged: {claim}, more than the file holds. Download it again.")
    data = bytearray()  # grows with what is really there, whatever the header claims
    while chunk := stream.read(min(_CHUNK, needed + 1 - len(data))):
        data += chunk
    if len(data) != needed:
        fault, held = ("truncated", len(data)) if len(data) < needed else ("damaged", "more")
        raise FormatError(f"{file} is {fault}: {claim}, but it holds {held}.")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder())
