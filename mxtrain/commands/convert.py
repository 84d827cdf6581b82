"""`mxtrain convert`: a parameter file to another format, or a model to ONNX or PyTorch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import mxnet as mx

from mxtrain.errors import InputError, listed
from mxtrain.exporters.onnx import export_onnx
from mxtrain.exporters.torch.export import export_torch
from mxtrain.graph.heads import label_names
from mxtrain.graph.nodes import Graph
from mxtrain.graph.shapes import Spec
from mxtrain.runtime.private import DTYPES
from mxtrain.session.session import Session
from mxtrain.storage import files
from mxtrain.storage.models import load_model

_SIZE = r"([^\W\d]\w*:)?\d+"  # With a name, its axis is free.
_INPUT = re.compile(rf"(?P<name>.+)=(?P<shape>{_SIZE}(,{_SIZE})*)(:(?P<dtype>\w+))?(@(?P<axis>\d+))?")


def _read(word: str) -> tuple[str, Spec, dict[int, str]]:
    """An input's name, its Spec and its free axes."""
    found = _INPUT.fullmatch(word)
    if not found or found["dtype"] not in (None, *map(str, DTYPES)):
        raise InputError(
            f"Can't read --input {word}. Write NAME=SHAPE[:DTYPE][@BATCH_AXIS], as in data=1,3,224,224, "
            f"data=1,3,height:224,width:224 or ids=35,1:int32@1. The dtypes are {listed(DTYPES)}."
        )
    axes = [size.rpartition(":") for size in found["shape"].split(",")]
    spec = Spec(tuple(int(size) for *_, size in axes), found["dtype"], batch_axis=int(found["axis"] or 0))
    return found["name"], spec, {axis: name for axis, (name, *_) in enumerate(axes) if name}


def parse_inputs(words: Sequence[str]) -> dict[str, Spec]:
    """Read the values of `--input`, each of the form NAME=SHAPE[:DTYPE][@BATCH_AXIS]."""
    specs = {}
    for name, spec, _ in map(_read, words):
        if name in specs:
            raise InputError(f"--input gives {name} twice.")
        specs[name] = spec
    return specs


def open_session(source: str, inputs: Sequence[str]) -> Session:
    """A Session of the trained model at `source`, for the shapes that `--input` gave."""
    specs = parse_inputs(inputs)
    net, params = load_model(source)
    if isinstance(net, mx.sym.Symbol):
        labels = label_names(Graph.parse(net))
        unknown = [name for name in net.list_inputs() if name not in labels and name not in specs]
        if params is None and specs and unknown:
            raise InputError(f"{source} comes without parameters. Put its .params file beside it.")
        if not specs:
            wanted = [name for name in unknown if name not in (params or ())]
            raise InputError(f"Give the shape of each input, as in --input data=1,3,224,224. Inputs: {listed(wanted)}.")
    return Session(net, specs, params=params)


def convert(source: str, target: str, inputs: Sequence[str] = (), to: str | None = None, verify: bool = True) -> None:
    """Write what `to`, or else the suffix of `target`, asks for."""
    to = to or {".onnx": "onnx", ".py": "torch"}.get(Path(target).suffix.lower())
    dynamic = {name: axes for name, _, axes in map(_read, inputs) if axes}
    if to == "torch":
        if dynamic:
            raise InputError("Free axes are named only for ONNX. PyTorch source takes every size that the graph does.")
        export_torch(open_session(source, inputs), target, verify=verify)
    elif to == "onnx":
        export_onnx(open_session(source, inputs), target, verify=verify, dynamic=dynamic)
    elif inputs:
        raise InputError(f"--input is for converting a model, but {target} names a parameter file. Add --to.")
    else:
        files.convert(source, target)
