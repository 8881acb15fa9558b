"""Python values to and from `Value` messages."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stagemesh.errors import MeshError, invalid
from stagemesh.limits import KIB, MAX_NESTING
from stagemesh.pacing import Steps
from stagemesh.v1.chunk_pb2 import Tensor, Value
from stagemesh.wire import tensors

# From this size on, shared memory beats copying a tensor into a message.
DETACH_BYTES = 64 * KIB

_VALUES_PER_REST, REST_SECONDS = 256, 0.0005
_COMPOUND = ("tensor_value", "list_value", "map_value")
_TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING}"


class Encoder:
    """Writes values. Given `detached`, large tensors go there, and the message refers to them.

    A map's keys arrive sorted, unless it is an `OrderedDict` or the encoder is `ordered`.
    """

    def __init__(self, detached: list[Any] | None = None, ordered: bool = False) -> None:
        self._detached = detached
        self._ordered = ordered

    def tensor(self, tensor: Any, message: Tensor) -> None:
        tensors.write_header(tensor, message)
        if self._detached is not None and tensor.nbytes >= DETACH_BYTES:
            self._detached.append(tensor)
            message.attachment = len(self._detached)
        else:
            message.data = tensors.to_bytes(tensor).tobytes()

    def fields(self, values: Mapping[str, Any], fields: Any, depth: int = 0) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"expected a dict, got {type(values).__name__}")
        for name, value in values.items():
            if not isinstance(name, str):
                raise TypeError(f"a key must be a string, got {name!r}")
            self.value(value, fields[name], depth)

    def value(self, value: Any, message: Value, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None:
            message.SetInParent()
        elif isinstance(value, bool):
            message.bool_value = value
        elif isinstance(value, int):
            if not -(2**63) <= value < 2**63:
                raise ValueError(f"an integer of {value.bit_length()} bits does not fit in int64")
            message.int_value = value
        elif isinstance(value, float):
            message.double_value = value
        elif isinstance(value, str):
            message.string_value = value
        elif isinstance(value, bytes | bytearray | memoryview):
            message.bytes_value = bytes(value)
        elif isinstance(value, list | tuple):
            message.list_value.SetInParent()
            for item in value:
                self.value(item, message.list_value.values.add(), depth + 1)
        elif isinstance(value, Mapping):
            message.map_value.SetInParent()
            self.fields(value, message.map_value.fields, depth + 1)
            if self._ordered or isinstance(value, OrderedDict):
                message.map_value.order.extend(value)
        elif tensors.is_tensor(value):
            self.tensor(value, message.tensor_value)
        else:
            raise TypeError(f"a value of type {type(value).__name__} cannot be sent")


class Decoder:
    """Reads values. `attached` holds the bytes of the tensors that an Encoder detached."""

    def __init__(self, attached: Sequence[tensors.Bytes] = (), as_torch: bool = False) -> None:
        self._attached = attached
        self._as_torch = as_torch

    def tensor(self, message: Tensor) -> Any:
        data = checked_data(message, self._attached)
        # A copy, because a view of bytes would be read-only.
        array = np.frombuffer(data, np.uint8).copy() if isinstance(data, bytes) else data
        return tensors.from_bytes(message, array, self._as_torch)

    def fields(self, fields: Mapping[str, Value]) -> dict[str, Any]:
        # Sorted, because protobuf's own order differs from one process to the next.
        return {name: self.value(fields[name]) for name in sorted(fields)}

    def value(self, message: Value) -> Any:
        kind = message.WhichOneof("kind")
        if kind == "tensor_value":
            return self.tensor(message.tensor_value)
        if kind == "list_value":
            return [self.value(item) for item in message.list_value.values]
        if kind == "map_value":
            values = self.fields(message.map_value.fields)
            return {key: None for key in message.map_value.order if key in values} | values
        return getattr(message, kind) if kind else None


class PoliteDecoder(Decoder):
    """For very many values, on a thread: it lets go of the GIL before the loop has waited long."""

    _count = 0

    def fields(self, fields: Mapping[str, Value]) -> dict[str, Any]:
        self._step()  # A chat message may have no value, but has this.
        return super().fields(fields)

    def value(self, message: Value) -> Any:
        self._step()
        return super().value(message)

    def _step(self) -> None:
        self._count += 1
        if not self._count % _VALUES_PER_REST:
            time.sleep(REST_SECONDS)


def checked_data(message: Tensor, attached: Sequence[tensors.Bytes] = ()) -> bytes | tensors.Bytes:
    if message.attachment > len(attached):
        raise invalid("a tensor names an attachment that did not come with it")
    if message.attachment and message.data:
        raise invalid("a tensor has its data twice")
    data = attached[message.attachment - 1] if message.attachment else message.data
    tensors.check_size(message, len(data))
    return data


def values_in(values: Iterable[Value], depth: int = 0) -> Iterator[Tensor | None]:
    """Each value at any depth: itself if it is a tensor, else None. Refuses too deep a nesting."""
    for value in values:
        if depth > MAX_NESTING:
            raise invalid(_TOO_DEEP)
        kind = value.WhichOneof("kind")
        yield value.tensor_value if kind == "tensor_value" else None
        if kind == "list_value":
            yield from values_in(value.list_value.values, depth + 1)
        elif kind == "map_value":
            yield from values_in(value.map_value.fields.values(), depth + 1)


def tensors_in(values: Iterable[Value]) -> Iterator[Tensor]:
    return (tensor for tensor in values_in(values) if tensor is not None)


def param_checks(params: Mapping[str, Value]) -> Steps[None]:
    for name, value in params.items():
        yield
        if value.WhichOneof("kind") not in _COMPOUND:
            continue
        try:
            for tensor in values_in([value]):
                if tensor is not None:
                    checked_data(tensor)
                yield
        except MeshError as error:
            error.param = name
            raise
