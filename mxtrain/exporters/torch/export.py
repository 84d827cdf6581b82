"""`to_torch` and `export_torch`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import mxnet as mx

from mxtrain.errors import InputError, ShapeError
from mxtrain.exporters.deploy import parameters_in, prediction_graph, require_session
from mxtrain.exporters.sizes import Sizes, batch_axis, shapes_of
from mxtrain.exporters.verify import Arrays, Predict, Verifier, read_request
from mxtrain.graph.kinds import freeze_statistics
from mxtrain.graph.nodes import Graph
from mxtrain.graph.shapes import Shape, Spec, batch_size, shapes_at, tensor_shapes
from mxtrain.keys import Names
from mxtrain.runtime.modes import exclusively
from mxtrain.session.session import Session
from mxtrain.storage.atomic import StrPath, as_path, atomic_write
from mxtrain.storage.formats import require, write_arrays

if TYPE_CHECKING:
    from torch import nn

__all__ = ["export_torch", "to_torch"]

logger = logging.getLogger(__name__)


def _prediction(session: Session, outputs: Names | None) -> tuple[Graph, Arrays]:
    """The graph without its heads, and a copy of its parameters."""
    graph = prediction_graph(session, outputs)
    freeze_statistics(graph, session.frozen)
    return graph, parameters_in(graph, session)


def _takes_any_batch(graph: Graph, specs: Mapping[str, Spec], params: Arrays) -> bool:
    try:
        tensor_shapes(graph, shapes_at(specs, batch_size(specs) + 1) | {name: a.shape for name, a in params.items()})
    except ShapeError:
        logger.warning("The net's graph fixes its batch size, so that of the PyTorch module is fixed too.")
        return False
    return True


def to_torch(
    net: Session | mx.sym.Symbol,
    params: object = None,
    inputs: Mapping[str, Shape | Spec] | None = None,
    *,
    outputs: Names | None = None,
) -> nn.Module:
    """A Session's net, or a Symbol with its `params` and its inputs' shapes, as a trainable torch.nn.Module.

    The module has a copy of the parameters under their own names, and no loss head. It is on the CPU, in evaluation
    mode. `outputs` names the tensors or layers at which to cut the graph.
    """
    require("torch", "to_torch")
    from mxtrain.exporters.torch.model import build
    from mxtrain.exporters.torch.module import as_module

    if not isinstance(net, Session):
        if not isinstance(net, mx.sym.Symbol | mx.gluon.HybridBlock) or inputs is None:
            raise InputError(
                "to_torch takes a Session, or a Symbol with its parameters and its inputs' shapes, as in "
                f"to_torch(symbol, params, {{'data': (1, 3, 224, 224)}}); got a {type(net).__name__}"
                f"{' and no inputs' if inputs is None else ''}."
            )
        net = Session(net, inputs, params=params)
    elif params is not None or inputs is not None:
        raise InputError("A Session has its own parameters and inputs, so call to_torch(session) without them.")
    with exclusively():
        graph, arrays = _prediction(net, outputs)
        _takes_any_batch(graph, net.inputs, arrays)
        return as_module(build(graph, net.inputs, arrays, net.trainable))


def export_torch(
    session: Session, path: StrPath, *, verify: object = True, outputs: Names | None = None
) -> tuple[Path, Path]:
    """Write a session's net as Python source and weights that need only PyTorch and NumPy, and return both paths.

    A folder gets model.py and model.npz; NAME.py gets NAME.npz beside it. With `verify`, source whose results differ
    from MXNet's is refused. It is True for made-up inputs, a real batch, or False.
    """
    path = as_path(path)
    require("torch", f"Writing {path}")
    from mxtrain.exporters.torch.model import build
    from mxtrain.exporters.torch.source import run_source, write_source

    require_session("export_torch", session)
    code = path if path.suffix.lower() == ".py" else path / "model.py"
    weights = code.with_suffix(".npz")

    def export(other: Graph, specs: Mapping[str, Spec]) -> Predict:
        part = build(other, specs, params, ())
        return run_source(write_source(part, weights.name), part)

    with exclusively():
        graph, params = _prediction(session, outputs)
        model = build(graph, session.inputs, params, session.trainable)
        text = write_source(model, weights.name)
        dynamic = _takes_any_batch(graph, session.inputs, params)
        wanted, real_batch = read_request(verify)
        if wanted:
            # As for a cut graph, a new Session on MXNet predicts: this one may itself run on PyTorch.
            verifier = Verifier(session, graph, params, cut=True, runtime="PyTorch", export=export)
            sizes = Sizes(graph, shapes_of(model.inputs), shapes_of(params))
            if dynamic:
                sizes.free_if_possible(batch_axis(model.inputs))
            verifier.verify(run_source(text, model), sizes, real_batch)
    with atomic_write(code) as file:  # If either can't be written, neither is replaced.
        file.write(text.encode())
        file.flush()
        write_arrays(weights, {weight.path: weight.values for weight in model.weights.values()})
    return code, weights
