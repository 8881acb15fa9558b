"""Reads and writes a token's messages without protobuf.

Between paced tokens the CPU's caches go cold, and then the first call into protobuf costs more
than all the rest of the Python. Each function knows one plain layout, and leaves any other to it.
"""

from __future__ import annotations

from collections.abc import Callable

from stagemesh.v1.chunk_pb2 import Chunk
from stagemesh.v1.stage_pb2 import EncodedResponse, Frame

# The first byte of a field: its number and its type.
_LINK_FRAME, _FRAME_KEY, _FRAME_CHUNK = 0x0A, 0x09, 0x2A
_CHUNK_TEXT, _CHUNK_IDS, _RESPONSE_CHUNK = 0x0A, 0x12, 0x12
_AFTER_KEY = 9
# A length below this is one byte.
_SHORT = 0x80


def read_frames(
    message: bytes, take_chunk: Callable[[int, bytes], bool], take_frame: Callable[[Frame], None]
) -> bytes:
    """Hands on the frames that a link's message begins with, and returns the rest of it.

    One that is only a key and a chunk is offered to `take_chunk` first.
    """
    at, size = 0, len(message)
    while at < size and message[at] == _LINK_FRAME:
        start, end = _span(message, at + 1)
        if end > size:
            break
        at, tag = end, start + _AFTER_KEY
        if tag < end and message[start] == _FRAME_KEY and message[tag] == _FRAME_CHUNK:
            first, last = _span(message, tag + 1)
            key = int.from_bytes(message[start + 1 : tag], "little")
            if last == end and take_chunk(key, message[first:end]):
                continue
        take_frame(Frame.FromString(message[start:end]))
    return message[at:]


def _span(data: bytes, at: int) -> tuple[int, int]:
    """Where the value starts and ends whose length is at `at`. A broken one ends past the data."""
    length = shift = 0
    while at < len(data) and shift < 32:
        byte, at = data[at], at + 1
        length |= byte % _SHORT << shift
        if byte < _SHORT:
            return at, at + length
        shift += 7
    return at, len(data) + 1


def signature(source: str) -> bytes:
    """How a chunk of that stage ends, in a request's first turn."""
    return Chunk(source=source).SerializeToString()


def only_text(chunk: bytes, signature: bytes) -> str:
    """The short text of a chunk that has nothing else but its ids and that signature, or ""."""
    last = len(chunk) - len(signature)
    if last < 2 or chunk[0] != _CHUNK_TEXT or chunk[1] >= _SHORT or chunk[last:] != signature:
        return ""
    at = end = 2 + chunk[1]
    if at + 1 < last and chunk[at] == _CHUNK_IDS and chunk[at + 1] < _SHORT:
        at += 2 + chunk[at + 1]
    try:
        return chunk[2:end].decode() if at == last else ""
    except UnicodeDecodeError:
        return ""


def response_with(chunk: bytes) -> bytes:
    if len(chunk) < _SHORT:
        return bytes((_RESPONSE_CHUNK, len(chunk))) + chunk
    return EncodedResponse(chunks=(chunk,)).SerializeToString()
