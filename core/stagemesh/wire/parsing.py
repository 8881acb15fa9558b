"""Parses a message of very many fields in pieces, since protobuf's parse cannot be paused.

A million values take it up to 150 ms, most of that for new memory.
"""

from __future__ import annotations

from typing import Any, TypeVar

from google.protobuf import message_factory
from google.protobuf.message import DecodeError, Message

from stagemesh.budget import Hold
from stagemesh.limits import KIB
from stagemesh.pacing import Steps, paced
from stagemesh.wire.weighing import (
    DEEPEST,
    LENGTH_DELIMITED,
    LIGHT_BYTES,
    is_intricate,
    read_field,
    weigh,
)

Parsed = TypeVar("Parsed", bound=Message)

_PIECE_BYTES = 16 * KIB
_FIELDS_PER_STEP = 512
# Of a tag and a size. Longer ones are padded, and protobuf may refuse that.
_HEADER_BYTES = 6
_KEY_TAG, _VALUE_TAG = 0x0A, 0x12
_GROUP_START, _GROUP_END = 3, 4


async def parse_from_client(kind: type[Parsed], data: bytes, hold: Hold) -> Parsed:
    """`hold` grows by what the message takes. Raises MeshError, or DecodeError."""
    hold.grow(len(data))
    if len(data) <= LIGHT_BYTES:
        return kind.FromString(data)
    hold.grow(await paced(weigh(kind, data)))
    await paced(merging(message := kind(), data))
    return message


def merging(message: Message, data: bytes | memoryview) -> Steps[None]:
    """As `message.MergeFromString(data)`, but for the limit on depth, which `weigh` keeps."""
    if len(data) > LIGHT_BYTES and is_intricate(type(message), data):
        yield from _in_pieces(message, memoryview(data), 0)
    else:
        message.MergeFromString(data)  # type: ignore[arg-type]


def _in_pieces(message: Any, data: memoryview, depth: int) -> Steps[None]:
    """Goes into large fields, and gives protobuf runs of the others and whatever is malformed."""
    if depth > DEEPEST:
        raise DecodeError(f"it has more than {DEEPEST} levels")
    run = at = groups = count = 0
    size = len(data)
    while (start := at) < size:
        tag, middle, at = read_field(data, at, size)
        groups += (tag & 7 == _GROUP_START) - (tag & 7 == _GROUP_END)
        if at - run > _PIECE_BYTES and not groups and at <= size:
            if tag & 7 == LENGTH_DELIMITED and _is_large(start, middle, at):
                message.MergeFromString(data[run:start])
                run = start
                if inner := _inner(message, tag, data[middle:at]):
                    yield from _in_pieces(*inner, depth + 1)
                    run = at
            message.MergeFromString(data[run:at])
            run = at
            yield
        elif not (count := count + 1) % _FIELDS_PER_STEP:
            yield
    message.MergeFromString(data[run:])


def _is_large(start: int, middle: int, end: int) -> bool:
    return end - middle > _PIECE_BYTES and middle - start <= _HEADER_BYTES


def _inner(message: Any, tag: int, content: memoryview) -> tuple[Any, memoryview] | None:
    """The message that a field fills, put in its place, and the bytes for it."""
    field = message.DESCRIPTOR.fields_by_number.get(tag >> 3)
    if not (field and field.message_type):
        return None
    inner = getattr(message, field.name)
    if field.message_type.GetOptions().map_entry:
        return _value_of_entry(inner, field.message_type, content)
    inner = inner.add() if field.is_repeated else inner
    inner.SetInParent()
    return inner, content


def _value_of_entry(values: Any, entry: Any, content: memoryview) -> tuple[Any, memoryview] | None:
    """Only of one as libraries write it: a key, unless that is empty, and then a value."""
    size, start = len(content), 0
    tag, middle, end = read_field(content, 0, size)
    if tag == _KEY_TAG:
        tag, middle, end = read_field(content, start := end, size)
    is_plain = tag == _VALUE_TAG and end == size and _is_large(start, middle, end)
    if not (is_plain and entry.fields_by_name["value"].message_type):
        return None
    kind: Any = message_factory.GetMessageClass(entry)
    (value := values[kind.FromString(content[:start]).key]).Clear()
    return value, content[middle:]
