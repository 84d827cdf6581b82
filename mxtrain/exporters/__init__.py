"""The ways out: to stock MXNet, ONNX and PyTorch."""
