"""Parses a message of very many fields in pieces, since protobuf's parse cannot be paused.

A million values take it up to 150 ms, most of that for new memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf import message_factory
from google.protobuf.message import DecodeError, Message

from stagemesh.budget import Hold
from stagemesh.limits import KIB
from stagemesh.pacing import Steps, paced
from stagemesh.wire.weighing import LIGHT_BYTES, is_intricate, read_field, weigh

Parsed = TypeVar("Parsed", bound=Message)

_PIECE_BYTES = 16 * KIB
_FIELDS_PER_STEP = 512
# Protobuf's own limit, which it applies to each piece afresh.
_DEEPEST = 100
_GROUP_START, _GROUP_END, _LENGTH_DELIMITED = 3, 4, 2


class _Piece(NamedTuple):
    """A run of whole fields, or the content of one large `field`."""

    data: memoryview
    field: Any = None


async def parse_from_client(kind: type[Parsed], data: bytes, hold: Hold) -> Parsed:
    """`hold` grows by what the message takes. Raises MeshError, or DecodeError."""
    hold.grow(len(data))
    if len(data) <= LIGHT_BYTES:
        return kind.FromString(data)
    hold.grow(await paced(weigh(kind, data)))
    await paced(merging(message := kind(), data))
    return message


def merging(message: Message, data: bytes | memoryview) -> Steps[None]:
    """Does what `message.MergeFromString(data)` does."""
    if len(data) > LIGHT_BYTES and is_intricate(type(message), data):
        yield from _in_pieces(message, memoryview(data), 0)
    else:
        message.MergeFromString(data)  # type: ignore[arg-type]


def _in_pieces(message: Any, data: memoryview, depth: int) -> Steps[None]:
    if depth > _DEEPEST:
        raise DecodeError(f"it has more than {_DEEPEST} levels")
    for piece in _pieces(data, message.DESCRIPTOR):
        if piece is None:
            pass
        elif (field := piece.field) is None:
            message.MergeFromString(piece.data)
        elif field.message_type.GetOptions().map_entry:
            yield from _entry(message, field, piece.data, depth + 1)
        else:
            inner = getattr(message, field.name)
            inner = inner.add() if field.is_repeated else inner
            inner.SetInParent()
            yield from _in_pieces(inner, piece.data, depth + 1)
        yield


def _entry(message: Any, field: Any, data: memoryview, depth: int) -> Steps[None]:
    """Its key may come after its value, so the key is looked for first."""
    kind: Any = message_factory.GetMessageClass(field.message_type)
    entry = kind()
    for piece in _pieces(data, field.message_type):
        if piece is not None and piece.field is None:
            entry.MergeFromString(piece.data)
        yield
    (value := getattr(message, field.name)[entry.key]).Clear()
    for piece in _pieces(data, field.message_type):
        if piece is not None and piece.field is None:
            value.MergeFrom(kind.FromString(piece.data).value)
        elif piece is not None:
            yield from _in_pieces(value, piece.data, depth + 1)
        yield


@cache
def _divisible(descriptor: Any) -> dict[int, Any]:
    """By number, the fields that hold messages."""

    def holds_messages(field: Any) -> bool:
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            return holds_messages(inner.fields_by_name["value"])
        return bool(inner)

    return {field.number: field for field in descriptor.fields if holds_messages(field)}


def _pieces(data: memoryview, descriptor: Any) -> Iterator[_Piece | None]:
    """None is only a place to pause. What is malformed goes into a run, for protobuf to refuse."""
    run = at = groups = count = 0
    size = len(data)
    while (start := at) < size:
        tag, middle, at = read_field(data, at, size)
        groups += (tag & 7 == _GROUP_START) - (tag & 7 == _GROUP_END)
        if at - run > _PIECE_BYTES and not groups and at <= size:
            is_large = tag & 7 == _LENGTH_DELIMITED and at - middle > _PIECE_BYTES
            if is_large and (field := _divisible(descriptor).get(tag >> 3)):
                yield _Piece(data[run:start])
                yield _Piece(data[middle:at], field)
            else:
                yield _Piece(data[run:at])
            run = at
        elif not (count := count + 1) % _FIELDS_PER_STEP:
            yield None
    yield _Piece(data[run:])
