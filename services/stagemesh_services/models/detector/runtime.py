"""How the detector's two models are opened."""

from __future__ import annotations

from pathlib import Path

import onnxruntime


def open_model(file: Path, inputs: set[str], what: str) -> onnxruntime.InferenceSession:
    """On one thread of the CPU: the models are small, and the other stages need the cores."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    if (found := {each.name for each in session.get_inputs()}) != inputs:
        raise ValueError(f"{file} is not {what}: it takes {sorted(found)}, not {sorted(inputs)}")
    return session


def file_at(path: str, name: str, what: str) -> Path:
    """`path`, or the file `name` in it if it is a folder."""
    file = Path(path).expanduser()
    file = file / name if file.is_dir() else file
    if not file.is_file():
        raise FileNotFoundError(f"{what} is an .onnx file or its folder, and there is no {file}")
    return file
