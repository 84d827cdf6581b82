"""What a parameter file, model or checkpoint holds, as text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import mxnet as mx
import numpy as np

from mxtrain.arrays import Array, as_numpy
from mxtrain.atomic import StrPath, as_path
from mxtrain.errors import FormatError, InputError, describe_wrong_file
from mxtrain.graph.nodes import Graph
from mxtrain.params import named_arrays
from mxtrain.storage.files import is_checkpoint, read_params
from mxtrain.storage.formats import Arrays, reading, require
from mxtrain.storage.manifest import MANIFEST
from mxtrain.storage.models import load_model
from mxtrain.storage.store import read_checkpoint, stores_in
from mxtrain.tables import aligned

__all__ = ["describe"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    # Names come from a file, and must not reach the terminal as control codes.
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in (header, *rows)]
    return aligned(lines, ("<" * text_columns).ljust(len(header), ">"))


def _count(array: Array) -> int:
    return int(math.prod(array.shape))  # A sparse NDArray has no `size`.


def _ranges(array: Array) -> list[str]:
    values = as_numpy("an array", array.data if isinstance(array, mx.nd.sparse.BaseSparseNDArray) else array)
    finite = values[np.isfinite(values)]
    bad, zeros = values.size - finite.size, _count(array) - values.size
    if zeros:
        finite = np.append(finite, 0)
    if not finite.size:
        return ["-", "-", "-", f"{bad:,}"]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = finite.sum(dtype=np.float64) / (_count(array) - bad)
    return [*(f"{float(value):.4g}" for value in (finite.min(), finite.max(), mean)), f"{bad:,}"]


def _totals(arrays: Arrays) -> str:
    size = sum(_count(array) * np.dtype(array.dtype).itemsize for array in arrays.values())
    return f"{len(arrays):,} arrays, {sum(_count(array) for array in arrays.values()):,} values, {size:,} bytes"


def _arrays(arrays: Arrays) -> str:
    rows = ([name, str(a.shape), np.dtype(a.dtype).name, f"{_count(a):,}", *_ranges(a)] for name, a in arrays.items())
    table = _table(["name", "shape", "dtype", "count", "min", "max", "mean", "NaN/inf"], rows, 3)
    return f"{table}\nTotal: {_totals(arrays)}"


def _layers(layers: Iterable[tuple[str, str, Sequence[str]]], params: Arrays) -> str:
    """Tabulate (name, operator, the names of its inputs)."""
    rows = []
    for name, op, inputs in layers:
        count = sum(_count(params[key]) for key in inputs if key in params)
        rows.append([name, op, ", ".join(key for key in inputs if key not in params), f"{count:,}" if count else ""])
    return _table(["layer", "operator", "inputs", "parameters"], rows, 3)


def _model(path: Path) -> list[str]:
    net, given = load_model(path)
    params = named_arrays(given) if given is not None else {}
    if isinstance(net, mx.sym.Symbol):
        nodes = [node for node in Graph.parse(net).nodes() if not node.is_variable]
        layers = _layers(((n.name, n.op, [tensor.node.name for tensor in n.inputs]) for n in nodes), params)
    else:
        layers = str(net)
        with suppress(InputError):  # A block that has never run has no values yet.
            params = params or named_arrays(net)
    return [f"Model {path}", layers, _arrays(params) if params else "It has no parameter values."]


def _onnx(path: Path) -> list[str]:
    onnx = require("onnx", f"Reading {path}")
    with reading(path) as file:
        data = file.read()
    try:
        graph = onnx.load_model_from_string(data).graph
        if not graph.output or any(tensor.external_data for tensor in graph.initializer):
            raise ValueError("it has no outputs, or keeps its parameters in other files")
        params = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        layers = _layers(((node.output[0], node.op_type, node.input) for node in graph.node), params)
        return [f"ONNX model {path}", layers, _arrays(params)]
    except Exception as error:  # Given damaged bytes, the parser raises errors of every type.
        cause = describe_wrong_file(data[:512]) or f"this ONNX file is truncated, damaged or unsupported: {error}"
        raise FormatError(f"Can't read {path}: {cause}.") from error


def _checkpoint(path: Path) -> list[str]:
    saved = read_checkpoint(path)
    title = f"Checkpoint {path}: update {saved.updates}, verified"
    return [title, _arrays(saved.params), f"Optimizer state: {_totals(saved.optimizer)}"]


def _checkpoints(folder: Path) -> list[str]:
    rows, damage = [], []
    for store in stores_in(folder):
        for updates, path in reversed(store.checkpoints()):
            try:
                rows.append([path.name, "verified", str(updates), _totals(store.read(updates, path).params)])
            except FormatError as error:
                rows.append([path.name, "unreadable", str(updates), ""])
                damage.append(str(error))
    table = _table(["checkpoint", "state", "update", "parameters"], rows, 2)
    if damage:
        raise FormatError("\n".join([f"{len(damage)} of {len(rows)} checkpoints in {folder} fail:", *damage, table]))
    return [f"Checkpoints in {folder}", table]


def describe(path: StrPath) -> str:
    """Describe a parameter file, a model, a checkpoint or a folder of checkpoints. Damage raises `FormatError`.

    A model is anything that `load_model` takes, or an `.onnx` file. `file.py:function` runs that file.
    """
    path = as_path(path)
    if path.is_dir() and is_checkpoint(path):
        sections = _checkpoint(path)
    elif path.is_dir() and stores_in(path):
        sections = _checkpoints(path)
    elif path.name == MANIFEST:
        sections = _checkpoint(path.parent)
    elif path.suffix.lower() == ".onnx":
        sections = _onnx(path)
    elif path.is_dir() or re.search(r"(?i)\.(json|py(:\w*)?)$", path.name) or Path(f"{path}-symbol.json").exists():
        sections = _model(path)
    else:
        sections = [f"Parameters {path}", _arrays(read_params(path))]
    return "\n\n".join(sections)
