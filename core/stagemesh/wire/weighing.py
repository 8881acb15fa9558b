"""Counts the fields of a client's message before protobuf parses it.

Two bytes can stand for a whole value, so a message's size says little of the memory and the time
that it will take, and a parse cannot be limited once it has begun.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from stagemesh.errors import exhausted, invalid
from stagemesh.limits import KIB, MAX_FIELDS
from stagemesh.pacing import Steps

# Protobuf parses this much in about a millisecond, whatever is in it.
LIGHT_BYTES = 64 * KIB
_BYTES_PER_FIELD = 32
_PACKED_BYTES_PER_FIELD = 8
_FIELDS_PER_STEP = 64
# Protobuf's own limit, which it would apply afresh to each piece of a message.
DEEPEST = 100
# Nothing this small is intricate.
PLAIN_BYTES = 8 * KIB
_PLAIN_STEPS = 8
_TOO_MANY = (
    f"a message or chunk has more than {MAX_FIELDS} fields, of which each item of a list takes "
    "two; send that many numbers as a tensor"
)
_VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_TEXT = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


def weigh(kind: type[Message], data: bytes | memoryview) -> Steps[int]:
    """About how much more than its bytes the message takes once it is parsed. Refuses too much."""
    count = 0
    for count in _running_count(kind, data) if len(data) > LIGHT_BYTES else ():
        if count > MAX_FIELDS:
            raise exhausted(_TOO_MANY)
        yield
    return count * _BYTES_PER_FIELD


def is_intricate(kind: type[Message], data: bytes | memoryview) -> bool:
    """Whether it has so many fields that Python may take milliseconds over them."""
    return len(data) > PLAIN_BYTES and any(islice(_running_count(kind, data), _PLAIN_STEPS, None))


def _running_count(kind: type[Message], data: bytes | memoryview) -> Iterator[int]:
    fields = packed_bytes = at = 0
    # The messages that `at` is inside: what their fields hold, and where they end.
    inside = [(_contents(kind.DESCRIPTOR), len(data))]
    while inside:
        contents, end = inside[-1]
        if at >= end:
            at = inside.pop()[1]
            continue
        fields += 1
        if not fields % _FIELDS_PER_STEP:
            yield fields + packed_bytes // _PACKED_BYTES_PER_FIELD
        tag, middle, at = read_field(data, at, end)
        if tag & 7 == LENGTH_DELIMITED and (inner := contents.get(tag >> 3)):
            if inner is int:
                packed_bytes += min(at, end) - middle
            elif len(inside) > DEEPEST:
                raise invalid(
                    f"the message is malformed or too deeply nested: over {DEEPEST} levels"
                )
            else:
                inside.append((_contents(inner), min(at, end)))
                at = middle
    yield fields + packed_bytes // _PACKED_BYTES_PER_FIELD


@cache
def _contents(descriptor: Any) -> dict[int, Any]:
    """By field number: the type of a message, or `int` for packed numbers."""
    return {
        field.number: field.message_type or int
        for field in descriptor.fields
        if field.message_type or (field.is_repeated and field.type not in _TEXT)
    }


def read_field(data: bytes | memoryview, at: int, end: int) -> tuple[int, int, int]:
    """Its tag, the start of its content, and its end, which it may claim to be past `end`."""
    tag, at = _varint(data, at, end)
    if tag & 7 == LENGTH_DELIMITED:
        size, at = _varint(data, at, end)
        return tag, at, at + size
    if tag & 7 == _VARINT:
        return tag, at, _varint(data, at, end)[1]
    return tag, at, at + _FIXED_SIZES.get(tag & 7, 0)


def _varint(data: bytes | memoryview, at: int, end: int) -> tuple[int, int]:
    """Its value and its end. One that is malformed, as protobuf will say, ends its message."""
    if at < end and (value := data[at]) < 0x80:
        return value, at + 1
    value = shift = 0
    while at < end and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
        shift += 7
    return 0, end
