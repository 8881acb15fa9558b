"""Puts large tensors into a serialized chunk, and takes them out, without protobuf's help.

Protobuf copies a tensor several times and holds the GIL throughout, which stops every request in
the process. Here NumPy copies it once, without the GIL. The bytes on the wire are the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from stagemesh.limits import KIB, MIB
from stagemesh.v1.chunk_pb2 import Chunk, Tensor
from stagemesh.wire import tensors
from stagemesh.wire.values import DETACH_BYTES

Payload = bytes | memoryview

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Protobuf copies this much in the time that Python takes to step over one field.
_BYTES_PER_FIELD = 4 * KIB


def join(payload: bytes, detached: Sequence[Any]) -> memoryview | None:
    """The chunk with a copy of each detached tensor in its place. None if protobuf is quicker."""
    size = sum(tensor.nbytes for tensor in detached)
    if size < MIB:
        return None

    def fill(body: memoryview) -> list[Any]:
        tensor = Tensor.FromString(bytes(body))
        if not tensor.attachment:
            return [body]
        data = tensors.to_bytes(detached[tensor.attachment - 1])
        tensor.attachment = 0
        return [tensor.SerializeToString(), _header(Tensor.DATA_FIELD_NUMBER, len(data)), data]

    try:
        pieces = _Walk(0, size).rewrite(memoryview(payload), Chunk.DESCRIPTOR, fill)
    except _GiveUp:
        return None
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data


def split(payload: Payload, first: int = 1) -> tuple[Payload, list[tensors.Bytes]]:
    """The chunk with its large tensors as attachments, numbered from `first`, and views of them."""
    if len(payload) < MIB:
        return payload, []
    views: list[tensors.Bytes] = []
    walk = _Walk(DETACH_BYTES, len(payload))

    def cut(body: memoryview) -> list[Any]:
        found = [field for field in walk.fields(body) if field[0] == Tensor.DATA_FIELD_NUMBER]
        if len(found) != 1:
            return [body]
        _, start, middle, end = found[0]
        rest = [body[:start], body[end:]]
        if Tensor.FromString(b"".join(rest)).attachment:
            return [body]
        views.append(np.frombuffer(body[middle:end], np.uint8))
        return [*rest, Tensor(attachment=first + len(views) - 1).SerializeToString()]

    try:
        pieces = walk.rewrite(memoryview(payload), Chunk.DESCRIPTOR, cut)
    except (_GiveUp, RecursionError, DecodeError):
        return payload, []  # Protobuf reads it whole, or says what is wrong with it.
    return (b"".join(pieces), views) if views else (payload, [])


class _GiveUp(Exception):
    """The bytes have too many fields, or are not as protobuf would have written them."""


class _Walk:
    """Looks inside messages of `min_size` or more, for as long as copying `at_stake` would take."""

    def __init__(self, min_size: int, at_stake: int) -> None:
        self._min_size = min_size
        self._fields_left = at_stake // _BYTES_PER_FIELD

    def rewrite(
        self, data: memoryview, descriptor: Any, replace: Callable[[memoryview], list[Any]]
    ) -> list[Any]:
        """The pieces of a message in which every Tensor has been through `replace`."""
        if descriptor is Tensor.DESCRIPTOR:
            return replace(data)
        pieces: list[Any] = []
        done = 0
        for number, start, middle, end in self.fields(data):
            field = descriptor.fields_by_number.get(number)
            if field and field.message_type and end - middle >= self._min_size:
                inner = self.rewrite(data[middle:end], field.message_type, replace)
                pieces += [data[done:start], _header(number, sum(map(len, inner))), *inner]
                done = end
        return [*pieces, data[done:]]

    def fields(self, data: memoryview) -> Iterator[tuple[int, int, int, int]]:
        """Each length-delimited field's number, start, start of content, and end."""
        end = 0
        while (start := end) < len(data):
            self._fields_left -= 1
            tag, middle = _read_varint(data, start)
            kind = tag & 7
            if kind in _FIXED_SIZES:
                end = middle + _FIXED_SIZES[kind]
            elif kind in (_VARINT, _LENGTH_DELIMITED):
                size, middle = _read_varint(data, middle)
                end = middle + size * (kind == _LENGTH_DELIMITED)
            else:
                raise _GiveUp
            if end > len(data) or self._fields_left < 0:
                raise _GiveUp
            if kind == _LENGTH_DELIMITED:
                yield tag >> 3, start, middle, end


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            # Rewriting a padded header could repair bytes that protobuf refuses.
            if index and not byte:
                break
            return value, start + index + 1
    raise _GiveUp


def _header(number: int, size: int) -> bytes:
    header = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, size):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)
