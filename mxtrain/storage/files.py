"""Saving, loading and converting parameter files."""

from __future__ import annotations

import re
from pathlib import Path

import mxnet as mx

from mxtrain.arrays import Array
from mxtrain.atomic import StrPath, as_path
from mxtrain.errors import FormatError, listed
from mxtrain.params import named_arrays
from mxtrain.storage.formats import read_arrays, reading, to_ndarrays, write_arrays
from mxtrain.storage.manifest import FILES
from mxtrain.storage.store import read_checkpoint, stores_in

__all__ = ["convert", "load_params", "save_params"]


def is_checkpoint(folder: Path) -> bool:
    """Tell one checkpoint, whole or not, from a folder of them."""
    return any((folder / filename).exists() for filename in FILES) and not stores_in(folder)


def read_params(path: Path) -> dict[str, Array]:
    """Read a parameter file, a checkpoint or a folder's newest checkpoint, with the keys as they are."""
    if not path.is_dir():
        with reading(path) as file:
            return read_arrays(file, path)
    if is_checkpoint(path):
        return read_checkpoint(path).params
    stores = stores_in(path)
    if len(stores) > 1:
        newest = listed(store.checkpoints()[0][1].name for store in stores)
        raise FormatError(f"{path} has checkpoints of several models. Name one of them: {newest}.")
    if not stores or not (saved := stores[0].newest()):
        raise FormatError(f"Can't read {path}: it is a folder with no checkpoint in it.")
    return saved.params


def save_params(params: object, path: StrPath) -> None:
    """Save the parameters of a mapping, executor, Module, Block or Session, atomically.

    The extension picks the format: `.params`, `.npz`, `.h5`, `.hdf5` or `.safetensors`. A `.params` file gets the keys
    that MXNet's own loader for such a source expects.

    Stock MXNet reads only `.params` files of the mode that it is in, classic or NumPy, so they are written for the
    present one. The other formats hold plain names, and in HDF5 a "/" makes a group. Sparse arrays are written dense.
    """
    path = as_path(path)
    write_arrays(path, named_arrays(params, tagged=path.suffix.lower() == ".params"))


def load_params(path: StrPath) -> dict[str, mx.nd.NDArray]:
    """Load a parameter file or a checkpoint onto the CPU, with dtypes kept and `arg:` and `aux:` taken off the keys.

    In NumPy mode the arrays are `mx.np`'s.

    The bytes, not the name, tell the format. Given one model's folder of checkpoints, it takes the newest whole one.
    float16, float32, float64, int8, uint8, int32, int64 and bool are kept, bfloat16 becomes float32, and other types
    and pickles are refused. Outside NumPy mode a scalar gets the shape (1,).

    A file from `save_parameters` also loads into the Symbol that its block exported, if the layers can be told apart by
    their shapes and their order in a Sequential. Otherwise load it into the block.
    """
    path = as_path(path)
    params = {}
    for key, array in to_ndarrays(read_params(path)).items():
        name = re.sub(r"^(arg|aux):", "", key)
        if name in params:
            raise FormatError(f"Can't read {path}: without 'arg:' and 'aux:', two of its arrays are named {name!r}.")
        params[name] = array.as_np_ndarray() if mx.util.is_np_array() and array.stype == "default" else array
    return params


def convert(source: StrPath, target: StrPath) -> None:
    """Write the parameters in `source` in the format that the extension of `target` names. Keys stay as they are."""
    write_arrays(as_path(target), read_params(as_path(source)))
