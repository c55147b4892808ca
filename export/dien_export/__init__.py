"""ONNX export and publication of model versions."""
