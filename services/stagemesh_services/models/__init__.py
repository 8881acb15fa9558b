"""The built-in stages, one module or folder per model family."""

import os

# onnxruntime reports to its makers unless this is set before a family imports it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
