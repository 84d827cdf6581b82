"""`export_onnx`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mxtrain.errors import InputError
from mxtrain.exporters.deploy import parameters_in, prediction_graph, require_session
from mxtrain.exporters.onnx.model import Translated, require_translations, translate
from mxtrain.exporters.verify import Arrays, Predict, Verifier, read_request
from mxtrain.graph.nodes import Graph, variable_names
from mxtrain.graph.shapes import Spec
from mxtrain.keys import Names
from mxtrain.runtime.modes import exclusively
from mxtrain.session.session import Session
from mxtrain.storage.atomic import StrPath, as_path, atomic_write
from mxtrain.storage.formats import require

logger = logging.getLogger(__name__)


def _run(model: Translated, batch: Arrays) -> list[np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        runtime = onnxruntime.InferenceSession(model.data, options, ["CPUExecutionProvider"])
        return runtime.run(None, {value.name: batch[value.name] for value in runtime.get_inputs()})
    except Exception as error:  # onnxruntime's errors have no common base.
        raise InputError(
            f"onnxruntime can't run the exported model: {str(error)[:400].strip('. ')}. "
            "Pass verify=False to write it regardless."
        ) from error


def _verify(session: Session, graph: Graph, params: Arrays, cut: bool, model: Translated, real_batch: object) -> None:
    def export(other: Graph, specs: Mapping[str, Spec]) -> Predict:
        return functools.partial(_run, translate(other, specs, params))

    if find_spec("onnxruntime") is None:
        logger.warning("The ONNX model was not compared with the Session. For that, run `pip install onnxruntime`.")
        return
    verifier = Verifier(session, graph, params, cut, "onnxruntime", export)
    verifier.verify(functools.partial(_run, model), model.dynamic, real_batch)


def export_onnx(session: Session, path: StrPath, *, verify: object = True, outputs: Names | None = None) -> Path:
    """Write a session's net as an ONNX model, without its training head and with a dynamic batch axis.

    `outputs` names the tensors or layers at which to cut the graph. With `verify`, and onnxruntime installed, a model
    whose results differ from `session.predict`'s is refused. It is True for made-up inputs, a real batch, or False.
    """
    path = as_path(path)
    require("onnx", f"Writing {path}")
    require_session("export_onnx", session)
    with exclusively():
        graph = prediction_graph(session, outputs)
        require_translations(graph)
        variables, params = variable_names(graph.outputs), parameters_in(graph, session)
        specs = {name: spec for name, spec in session.inputs.items() if name in variables}
        model = translate(graph, specs, params)
        if not model.dynamic:
            logger.warning("The net's graph fixes its batch size, so that of %s is fixed too.", path)
        wanted, real_batch = read_request(verify)
        if wanted:
            _verify(session, graph, params, outputs is not None, model, real_batch)
    with atomic_write(path) as file:
        file.write(model.data)
    return path
