"""`export_onnx`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mxtrain.atomic import StrPath, as_path, atomic_write
from mxtrain.errors import InputError
from mxtrain.exporters.deploy import mark_relus_that_absorb_nan, parameters_in, prediction_graph, require_session
from mxtrain.exporters.onnx.model import Translated, require_translations, translate
from mxtrain.exporters.sizes import Dynamic, batch_axis, named_axes
from mxtrain.exporters.verify import Arrays, Predict, Verifier, read_request, require_checkable, require_true_trace
from mxtrain.graph.nodes import Graph, variable_names
from mxtrain.graph.shapes import Spec
from mxtrain.keys import Names
from mxtrain.runtime.modes import exclusively
from mxtrain.session.session import Session
from mxtrain.storage.formats import require

logger = logging.getLogger(__name__)


def _loaded(model: Translated) -> Predict:
    import onnxruntime

    @functools.cache
    def runtime() -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(model.data, options, ["CPUExecutionProvider"])

    def predict(batch: Arrays) -> list[np.ndarray]:
        try:
            return runtime().run(None, {value.name: batch[value.name] for value in runtime().get_inputs()})
        except Exception as error:  # onnxruntime's errors have no common base.
            raise InputError(
                f"onnxruntime can't run the exported model: {str(error)[:400].strip('. ')}. "
                "Pass verify=False to write it regardless."
            ) from error

    return predict


def export_onnx(
    session: Session,
    path: StrPath,
    *,
    verify: object = True,
    outputs: Names | None = None,
    dynamic: Dynamic | None = None,
) -> Path:
    """Write a session's net as an ONNX model, without its training head and for any batch size.

    `dynamic` names further axes that may have any size, as in `{"data": {2: "height", 3: "width"}}`. `outputs` names
    the tensors or layers at which to cut the graph. With `verify`, a model whose results in onnxruntime differ from
    MXNet's is refused. It is True for made-up inputs, a real batch, or False.

    Axes of one name have one size. An axis that can be neither doubled nor halved is refused, as after a flatten and a
    dense layer, in unrolled cells, or in an LSTM with a projection or a clipped cell. A carried state is an ordinary
    input. `box_nms` and `MultiBoxDetection` keep MXNet's rows, with -1 in those without a detection. Equal values keep
    their order in `argsort` and `topk`.
    """
    path = as_path(path)
    require("onnx", f"Writing {path}", install="onnx onnxruntime")
    require_session("export_onnx", session)
    checked, real_batch = read_request(verify)

    def export(other: Graph, specs: Mapping[str, Spec]) -> Predict:
        return _loaded(translate(other, specs, params))

    with exclusively():
        if checked:
            require("onnxruntime", f"Checking {path}, which only verify=False (--no-verify) skips,")
            require_checkable(session.inputs)
            require_true_trace(session)
        graph = prediction_graph(session, outputs)
        require_translations(graph)
        variables, params = variable_names(graph.outputs), parameters_in(graph, session)
        mark_relus_that_absorb_nan(graph, params)
        specs = {name: spec for name, spec in session.inputs.items() if name in variables}
        model = translate(graph, specs, params, named_axes(dynamic, session.inputs, specs))
        if not {place for axis in model.sizes.axes for place in axis.places} >= set(batch_axis(specs).places):
            logger.warning("The net's graph fixes its batch size, so %s takes no other.", path)
        if checked:
            verifier = Verifier(session, graph, params, outputs is not None, "onnxruntime", export)
            verifier.verify(_loaded(model), model.sizes, real_batch)
    with atomic_write(path) as file:
        file.write(model.data)
    return path
