"""Whole models: a graph with its parameters."""

from __future__ import annotations

import logging
import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import mxnet as mx

from mxtrain.atomic import StrPath, as_path
from mxtrain.errors import FormatError, InputError, listed, unknown_name
from mxtrain.keys import advice
from mxtrain.storage.files import load_params
from mxtrain.storage.graphs import read_symbol

__all__ = ["LoadedModel", "load_model"]

logger = logging.getLogger(__name__)

_PARAMS_ENDING = r"(?:-([0-9]{4,}))?\.(?i:params)"


class LoadedModel(NamedTuple):
    """A Symbol or a Gluon block, and its parameters, which are None if none came with it."""

    net: mx.sym.Symbol | mx.gluon.Block
    params: dict[str, mx.nd.NDArray] | None


def parameter_files(prefix: Path) -> dict[int, Path]:
    """A model's parameter files by epoch. One whose name has no epoch counts as -1."""
    pattern = re.compile(re.escape(prefix.name) + _PARAMS_ENDING)
    matches = ((pattern.fullmatch(path.name), path) for path in sorted(prefix.parent.glob("*")))
    return {int(match[1] or -1): path for match, path in matches if match}


def _locate(path: Path, epoch: int | None) -> tuple[Path, Path | None]:
    """Find a model's graph and parameters from the name of either, their prefix, or their folder."""
    if path.is_dir() and not Path(f"{path}-symbol.json").exists():
        graphs = sorted(path.glob("*-symbol.json"))
        if len(graphs) != 1:
            raise FormatError(f"{path} should hold one -symbol.json file, but has: {listed(g.name for g in graphs)}.")
        path = graphs[0]
    if path.suffix.lower() == ".json":
        graph, prefix = path, path.with_name(path.stem.removesuffix("-symbol") or path.stem)
    else:
        prefix = path.with_name(re.sub(f"(?<=.){_PARAMS_ENDING}$", "", path.name))
        graph = Path(f"{prefix}-symbol.json")
        if not graph.exists():
            raise FormatError(
                f"There is no model at {path}: {graph} is missing. Give a -symbol.json file, its prefix, or "
                "file.py:function. For parameters alone, use load_params."
            )
        if prefix != path and epoch is None:
            return graph, path
    files = parameter_files(prefix)
    epochs = sorted(files.keys() - {-1})
    if epoch is not None and epoch not in epochs:
        raise FormatError(f"{prefix} has no parameters for epoch {epoch!r}. It has: {listed(epochs)}.")
    return graph, files.get(max(files, default=0) if epoch is None else epoch)


def _run_function(path: Path, name: str) -> LoadedModel:
    if not path.is_file():
        raise FormatError(f"Can't read {path}: there is no such file.")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # As for a script, so that the file can import its neighbours.
    try:
        names = runpy.run_path(str(path), run_name="__mxtrain_model__")
        if not callable(names.get(name)):
            raise unknown_name(f"function in {path}", name, (key for key, value in names.items() if callable(value)))
        result = names[name]()
    finally:
        sys.path.remove(folder)
    net, params = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(net, mx.sym.Symbol | mx.gluon.Block):
        raise InputError(
            f"{path}:{name} returned a {type(net).__name__}. It must return a Symbol, a block, or (net, params)."
        )
    return LoadedModel(net, params)


def load_model(path: StrPath, *, epoch: int | None = None) -> LoadedModel:
    """Load `(net, params)` from a `-symbol.json` file, its prefix, its `.params` file, or `file.py:function`.

    The parameters are those of `epoch`, by default the highest. `file.py:function` runs that file, so trust it first.
    """
    path = as_path(path)
    if match := re.fullmatch(r"(.+\.py)(?::(.*))?", str(path)):
        if not match[2] or epoch is not None:
            raise InputError(f"Name the function that builds the net, as in {match[1]}:build, and give no epoch.")
        return _run_function(Path(match[1]), match[2])
    graph_path, params_path = _locate(path, epoch)
    net = read_symbol(graph_path)
    if params_path is None:
        logger.warning("No .params file lies beside %s, so the model has no trained parameters.", graph_path)
        return LoadedModel(net, None)
    params = load_params(params_path)
    # The keys of save_parameters are matched once a Session knows the shapes. Here their endings have to do.
    endings = tuple("_" + key.rpartition(".")[2] for key in params if "." in key or "_" not in key)
    if params and not any(name in params or name.endswith(endings) for name in net.list_inputs()):
        raise FormatError(
            f"{params_path} doesn't belong to {graph_path}: it holds {listed(params, 4)}, "
            f"but the graph takes {listed(net.list_inputs(), 4)}. {advice(params, for_block=False)}".rstrip()
        )
    return LoadedModel(net, params)
