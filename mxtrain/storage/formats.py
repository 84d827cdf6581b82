"""Named arrays in each parameter format. A file is read by what its bytes are, and written by its extension."""

from __future__ import annotations

import errno
import importlib
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array
from mxtrain.atomic import atomic_path
from mxtrain.errors import FormatError, InputError, MXTrainError, describe_wrong_file, listed
from mxtrain.params import as_ndarray
from mxtrain.runtime.private import DTYPES
from mxtrain.storage import native

Arrays = Mapping[str, Array]
Pairs = Iterator[tuple[str, np.ndarray]]

_MAX_COMPRESSION = 1100  # Deflate can't do better than 1,032 to 1.


def require(package: str, purpose: str, install: str = "") -> ModuleType:
    """Import an optional package, or say how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise FormatError(
            f"{purpose} needs the {package} package ({error}). Run `pip install {install or package}`."
        ) from error


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a file, and report the system's errors as failures to read it."""
    try:
        if path.exists() and not path.is_file():
            raise FormatError(f"Can't read {path}: it is a folder or a device, not a file.")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise FormatError(f"Can't read {path}: {error.strerror or error}.") from error


def _read_npz(file: BinaryIO, path: Path) -> Pairs:
    size = os.fstat(file.fileno()).st_size
    with zipfile.ZipFile(file) as archive:
        if others := [name for name in archive.namelist() if not name.endswith(".npy")]:
            if any(name.endswith("data.pkl") for name in others):
                raise FormatError(f"Can't read {path}: it is a PyTorch pickle. Save it as safetensors instead.")
            raise FormatError(f"Can't read {path}: it is a zip archive of {listed(others, 3)}. Unpack it first.")
        if sum(member.compress_size for member in archive.infolist()) > size:
            raise ValueError(f"its members claim more than its {size:,} bytes")
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                first = np.lib.format.read_magic(stream) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, fortran, dtype = read_header(stream)
                if dtype.hasobject:
                    raise FormatError(f"Can't read {path}: {name!r} is a pickle, which mxtrain never loads.")
                claimed, held = math.prod(shape) * dtype.itemsize, member.file_size - stream.tell()
                if claimed != held or claimed > member.compress_size * _MAX_COMPRESSION:
                    raise ValueError(f"{name!r} claims the shape {shape}, which is not what the file holds")
                yield name, np.frombuffer(stream.read(held), dtype).reshape(shape, order="F" if fortran else "C")


def _read_hdf5(file: BinaryIO, path: Path) -> Pairs:
    h5py = require("h5py", f"Reading {path}")
    size = os.fstat(file.fileno()).st_size
    with h5py.File(file, "r") as root:
        names: list[str] = []
        root.visit(names.append)
        for name in names:
            if isinstance(data := root[name], h5py.Dataset):
                compression = _MAX_COMPRESSION if data.id.get_create_plist().get_nfilters() else 1
                held = min(data.id.get_storage_size(), size) * compression
                if data.external or data.is_virtual or math.prod(data.shape) * data.dtype.itemsize > held:
                    raise ValueError(f"{name!r} claims the shape {data.shape}, which is more than the file holds")
                yield name, np.asarray(data[()])


def _read_safetensors(file: BinaryIO, path: Path) -> Pairs:
    safetensors = require("safetensors", f"Reading {path}")
    for name, tensor in sorted(safetensors.deserialize(file.read())):
        code = tensor["dtype"]
        if not re.fullmatch(r"[FIU]\d\d|[IU]8|BOOL|BF16", code):
            raise FormatError(f"Can't read {path}: {name!r} has the element type {code}, which MXNet lacks.")
        dtype = {"BOOL": "?", "BF16": "<u2"}.get(code) or f"<{code[0].lower()}{int(code[1:]) // 8}"
        values = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
        yield name, native.widen_bfloat16(values) if code == "BF16" else values


def _recognise(head: bytes, path: Path) -> tuple[str, Callable[[BinaryIO, Path], Iterable[tuple[str | None, Array]]]]:
    if head.startswith(native.MAGIC + b"\0"):
        return "MXNet .params", lambda file, _: native.read(file)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return ".npz", _read_npz
    if head.startswith(b"\x89HDF"):
        return "HDF5", _read_hdf5
    if head[8:9] == b"{" and b"\0" in head[:8]:
        return "safetensors", _read_safetensors
    cause = describe_wrong_file(head)
    if not cause and b'"nodes"' in head:
        cause = "it is a model's graph. Its parameters are in the .params file that was saved with it"
    cause = cause or "it is cut short, or its format is unsupported. The formats are .params, .npz, HDF5, safetensors"
    raise FormatError(f"Can't read {path}: {cause}.")


def read_arrays(file: BinaryIO, path: Path) -> dict[str, Array]:
    """Read an open parameter file, with its keys as they are. Sparse arrays are NDArrays; the others are NumPy's."""
    file.seek(0)
    kind, reader = _recognise(file.read(512), path)
    file.seek(0)
    try:
        pairs = list(reader(file, path))
    except (MXTrainError, MemoryError):
        raise
    except Exception as error:  # Given damaged bytes, the parsers raise errors of every type.
        raise FormatError(f"Can't read {path}: this {kind} file is truncated or damaged: {error}.") from error
    arrays = {}
    for name, array in pairs:
        if name is None:
            raise FormatError(f"Can't read {path}: its arrays have no names. Save a dict rather than a list.")
        if name in arrays:
            raise FormatError(f"Can't read {path}: it has two arrays named {name!r}.")
        dtype = np.dtype(array.dtype).newbyteorder("=")
        if dtype not in DTYPES:
            raise FormatError(f"Can't read {path}: {name!r} has the element type {dtype}. MXNet has {listed(DTYPES)}.")
        arrays[name] = array.astype(dtype, copy=False)
    return arrays


def to_ndarrays(arrays: dict[str, Array]) -> dict[str, mx.nd.NDArray]:
    """Turn what `read_arrays` gave into NDArrays on the CPU, in place, so that only one array exists twice."""
    for name, array in arrays.items():
        if isinstance(array, np.ndarray):
            arrays[name] = as_ndarray(array)
    return arrays


def savable(name: str, array: Array) -> np.ndarray:
    """An array's values, dense and contiguous. Refuses a name or a dtype that no format holds."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"An array can't be saved under the name {name!r}. Use text that is not empty.")
    values = array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.asarray(array, order="C")
    if values.dtype.names == ("bfloat16",):
        return native.widen_bfloat16(values.view(np.uint16))
    if values.dtype not in DTYPES:
        raise InputError(f"{name!r} has the element type {values.dtype}. MXNet has {listed(DTYPES)}.")
    return values


def _write_params(path: Path, arrays: Arrays) -> None:
    with open(path, "wb") as file:
        native.write(file, len(arrays), ((name, savable(name, array)) for name, array in arrays.items()))


def write_npz(path: Path, arrays: Arrays) -> None:
    """Write in place what `numpy.savez` would, but one array at a time, and with no names reserved."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            values = savable(name, array)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(values))
                stream.write(values.reshape(-1).view(np.uint8).data)
            del values  # One array's copy is gone before the next is made.


def _write_hdf5(path: Path, arrays: Arrays) -> None:
    import h5py

    with open(path, "w+b") as file, h5py.File(file, "w") as root:
        for name, array in arrays.items():
            values = savable(name, array)
            parts = name.split("/")
            if {"", "."} & set(parts) or any("/".join(parts[:end]) in arrays for end in range(1, len(parts))):
                raise InputError(f"HDF5 takes a name as a path, and can't hold {name!r}. Use another format.")
            root[name] = values
            del values


def _write_safetensors(path: Path, arrays: Arrays) -> None:
    import safetensors.numpy

    if "__metadata__" in arrays:
        raise InputError("safetensors reserves the name '__metadata__'. Use another format.")
    try:
        safetensors.numpy.save_file({name: savable(name, array) for name, array in arrays.items()}, str(path))
    except safetensors.SafetensorError as error:
        code = re.search(r"(?:os error|code:) (\d+)", str(error))
        raise OSError(int(code[1]) if code else errno.EIO, str(error)) from error


_WRITERS = {  # By extension: the function, and the optional package that it needs.
    ".params": (_write_params, None),
    ".npz": (write_npz, None),
    ".h5": (_write_hdf5, "h5py"),
    ".hdf5": (_write_hdf5, "h5py"),
    ".safetensors": (_write_safetensors, "safetensors"),
}


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Write a parameter file atomically, in the format that its extension names."""
    if path.suffix.lower() not in _WRITERS:
        raise FormatError(f"Can't write {path}: that format is unsupported. End the name in one of {listed(_WRITERS)}.")
    writer, package = _WRITERS[path.suffix.lower()]
    if package:
        require(package, f"Writing {path}")
    with atomic_path(path) as aside:
        writer(aside, arrays)
