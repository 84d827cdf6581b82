"""MXNet's ONNX exporter, made to run with a current onnx package."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import mxnet as mx
import numpy as np

from mxtrain.runtime.private import DTYPES

OPSET, IR_VERSION = 13, 7  # The newest operator set that the exporter writes, and the file format that goes with it.


def exported_operators() -> set[str]:
    """The MXNet operators that the exporter can translate."""
    return set(mx.onnx.get_operator_support(OPSET))


def export_graph(symbol: mx.sym.Symbol, arrays: Mapping[str, Any], shapes: Mapping[str, tuple[Any, ...]]) -> Any:
    """Translate a Symbol into an ONNX graph, in which every variable is an input, parameters too.

    `arrays` holds an example of each variable, and `shapes` the shape to declare for it. The exporter would copy
    parameters through Python lists, and `mx.onnx.export_model` would set up the root logger and claim the newest opset.
    """
    import onnx
    from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

    codes = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}
    mapping = SimpleNamespace(NP_TYPE_TO_TENSOR_TYPE=codes, TENSOR_TYPE_TO_NP_TYPE={v: k for k, v in codes.items()})
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {"": OPSET}
    names = symbol.list_inputs()
    with (
        patch.object(onnx, "mapping", mapping, create=True),  # Gone since onnx 1.19.
        patch.object(onnx.checker, "check_graph", functools.partial(onnx.checker.check_graph, ctx=context)),
    ):
        return MXNetGraph().create_onnx_graph_proto(
            symbol,
            {},
            [arrays[name].shape for name in names],
            [codes[np.dtype(arrays[name].dtype)] for name in names],
            opset_version=OPSET,
            dynamic_input_shapes=[shapes[name] for name in names],
        )
