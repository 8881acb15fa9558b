"""Copies of a picture that have its size and differ in their pixels.

New metadata would not do: a cache may know a picture by its pixels, or by what an encoder made.
"""

from __future__ import annotations

import random
import struct
import zlib
from collections.abc import Callable

from stagemesh.media import Image

Vary = Callable[[random.Random], Image]

_PNG = b"\x89PNG\r\n\x1a\n"
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_PALETTE = 3


def varier(image: Image) -> Vary:
    """Does the slow part once. Raises ValueError unless it is a PNG or a JPEG."""
    try:
        if image.data.startswith(_PNG):
            return _png(image.data)
        if image.data.startswith(b"\xff\xd8"):
            return _jpeg(image.data)
    except (struct.error, zlib.error, LookupError):
        raise ValueError("the picture is damaged") from None
    raise ValueError("callers' pictures must be PNG or JPEG")


def _jpeg(data: bytes) -> Vary:
    """Nudges the scales of the lowest frequencies, which every picture with detail uses."""
    at = 2
    while data[at + 1] != 0xDB:
        at += 2 + struct.unpack_from(">H", data, at + 2)[0]
    width = 2 if data[at + 4] >> 4 else 1
    places = range(at + 4 + width, at + 5 + 24 * width, width)
    scales = [min(data[place], 253) for place in places]

    def vary(chance: random.Random) -> Image:
        copy = bytearray(data)
        for place, scale in zip(places, scales, strict=True):
            copy[place] = scale + chance.randrange(3)
        return Image(bytes(copy), "image/jpeg")

    return vary


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def _png(data: bytes) -> Vary:
    """Makes noise of the last row, on which no other depends. A palette is nudged instead."""
    chunks, at = [], len(_PNG)
    while data[at + 4 : at + 8] != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        chunks.append((kind, data[at + 8 : at + 8 + size]))
        at += size + 12
    width, _, depth, colour = struct.unpack_from(">IIBB", chunks[0][1])
    row = (width * depth * _CHANNELS[colour] + 7) // 8
    rows = zlib.decompress(b"".join(body for kind, body in chunks if kind == b"IDAT"))
    before = chunks[: [kind for kind, _ in chunks].index(b"IDAT")]
    packer = zlib.compressobj()
    most = _chunk(b"IDAT", packer.compress(rows[: -row - 1]))

    def vary(chance: random.Random) -> Image:
        parts = [_PNG]
        for kind, body in before:
            if kind == b"PLTE":
                body = bytes(value ^ chance.randrange(8) for value in body)
            parts.append(_chunk(kind, body))
        last = rows[-row - 1 :] if colour == _PALETTE else b"\0" + chance.randbytes(row)
        rest = packer.copy()
        parts += [most, _chunk(b"IDAT", rest.compress(last) + rest.flush()), _chunk(b"IEND", b"")]
        return Image(b"".join(parts), "image/png")

    return vary
