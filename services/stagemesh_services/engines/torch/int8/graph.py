"""Writes an ONNX graph and starts a session for it.

The format is a few protobuf messages, so this needs no `onnx` package. The numbers of their fields
are those of onnx.proto.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

TYPES = {"float32": 1, "uint8": 2, "int64": 7, "bool": 9, "float16": 10}
_OPSETS = {"": 17, "com.microsoft": 1}
_IR_VERSION = 8
_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


class Graph:
    """Each method gives the name of the value that it adds."""

    def __init__(self, outer: Graph | None = None) -> None:
        """A loop's body may use the values of its `outer` graph."""
        self._numbers: itertools.count[int] = outer._numbers if outer else itertools.count()
        self._fields: list[bytes] = []
        # By what defines them, so that nothing is stored or computed twice.
        self._known: dict[Any, list[str]] = {}

    def input(self, dtype: str, shape: Sequence[int | None], name: str = "") -> str:
        """None is a size that varies."""
        name = name or self._name()
        sizes = b"".join(_field(1, b"" if n is None else _field(1, n)) for n in shape)
        self._fields.append(_field(11, _value(name, dtype, _field(2, sizes))))
        return name

    def output(self, name: str, dtype: str = "float32") -> str:
        self._fields.append(_field(12, _value(name, dtype, b"")))
        return name

    def constant(self, values: Any) -> str:
        array = np.asarray(values)
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._known:
            [name] = self._known[key] = [self._name()]
            self._fields.append(
                _field(5, _tensor(name, array.dtype.name, array.shape) + _field(9, key[2]))
            )
        return self._known[key][0]

    def stored(self, dtype: str, shape: Sequence[int], file: str, offset: int) -> str:
        """A constant in a file of the session's folder."""
        name, length = self._name(), math.prod(shape) * np.dtype(dtype).itemsize
        place = {"location": file, "offset": str(offset), "length": str(length)}
        entries = b"".join(_field(13, _field(1, key) + _field(2, place[key])) for key in place)
        self._fields.append(_field(5, _tensor(name, dtype, shape) + entries + _field(14, 1)))
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add_several(1, operator, *inputs, **attributes)[0]

    def add_several(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        """For an operator with `count` outputs."""
        domain, _, kind = operator.rpartition(".")
        parts = [_field(1, each) for each in inputs] + [_field(4, kind), _field(7, domain)]
        node = b"".join(parts + [_field(5, _attribute(*each)) for each in attributes.items()])
        if node not in self._known:
            names = self._known[node] = [self._name() for _ in range(count)]
            self._fields.append(_field(1, node + b"".join(_field(2, each) for each in names)))
        return self._known[node]

    def encoded(self) -> bytes:
        return b"".join(self._fields) + _field(2, "graph")

    def session(self, folder: Path, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # A thread that spins for longer loses its core to another stage, and holds up the step.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
        # Versions without that setting at least sleep as soon as a run is over.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # It would keep a plan for each shape of a step.
        options.log_severity_level = 4  # Errors are raised too.
        # Its rewriting of a graph slows the start, and gains these graphs nothing.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(_FOLDER_KEY, str(folder))
        opsets = (_field(8, _field(1, name) + _field(2, n)) for name, n in _OPSETS.items())
        model = _field(1, _IR_VERSION) + b"".join(opsets) + _field(7, self.encoded())
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def _name(self) -> str:
        return f"v{next(self._numbers)}"


def _value(name: str, dtype: str, shape: bytes) -> bytes:
    return _field(1, name) + _field(2, _field(1, _field(1, TYPES[dtype]) + shape))


def _tensor(name: str, dtype: str, shape: Sequence[int]) -> bytes:
    return b"".join(_field(1, size) for size in shape) + _field(2, TYPES[dtype]) + _field(8, name)


def _attribute(name: str, value: float | list[int] | Graph) -> bytes:
    if isinstance(value, Graph):
        kind, fields = 5, _field(6, value.encoded())
    elif isinstance(value, list):
        kind, fields = 7, b"".join(_field(8, each) for each in value)
    elif isinstance(value, float):
        kind, fields = 1, _field(2, value)
    else:
        kind, fields = 2, _field(3, value)
    return _field(1, name) + fields + _field(20, kind)


def _field(number: int, value: float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    rest = value >> 7
    return bytes([value & 127 | 128]) + _varint(rest) if rest else bytes([value])
