"""Inference: loads a model version and scores encoded queries on a device."""

import os

# ONNX Runtime's Linux wheels send telemetry unless this is set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
