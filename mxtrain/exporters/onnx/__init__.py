"""Export to ONNX. Each MXNet operator is translated by one function, from a table at the end of its module."""

from mxtrain.exporters.onnx.export import export_onnx

__all__ = ["export_onnx"]
