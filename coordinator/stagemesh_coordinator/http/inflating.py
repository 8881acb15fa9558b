"""Undoes a body's Content-Encoding, a little at a time.

aiohttp would do it also for a body that was refused, and takes half a gzip file for a whole one.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

from aiohttp import compression_utils

from stagemesh.limits import KIB
from stagemesh_coordinator.tasks.errors import ApiError

_IN, _OUT = 4 * KIB, 128 * KIB
# Each needs a package that may be missing.
_OPTIONAL = {"br": compression_utils.BrotliDecompressor, "zstd": compression_utils.ZSTDDecompressor}


def cut_short() -> ApiError:
    return ApiError("the body is cut short, or not in its Content-Encoding")


class Plain:
    def feed(self, data: bytes) -> Iterator[bytes]:
        yield data

    def end(self) -> None:
        """Refuses a body that has stopped before its encoding did."""


class _Zlib(Plain):
    def __init__(self, is_gzip: bool) -> None:
        self._is_gzip = is_gzip
        self._member: Any = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _IN):
            rest, piece = data[at : at + _IN], b""
            while rest or (len(piece) == _OUT and not self._member.eof):
                if self._member is None or self._member.eof:
                    # Some clients send deflate without its header.
                    bits = 31 if self._is_gzip else 15 if rest[0] & 0xF == 8 else -15
                    self._member = zlib.decompressobj(bits)
                try:
                    piece = self._member.decompress(rest, _OUT)
                except zlib.error:
                    raise cut_short() from None
                member = self._member
                rest = member.unused_data if member.eof else member.unconsumed_tail
                yield piece

    def end(self) -> None:
        if self._member is None or not self._member.eof:
            raise cut_short()


class _Optional(Plain):
    """These do not say where they end. JSON and a form do."""

    def __init__(self, name: str) -> None:
        try:
            self._decompressor = _OPTIONAL[name]()
        except RuntimeError:
            message = f"this server cannot read the Content-Encoding {name}; use gzip"
            raise ApiError(message, status=415) from None

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data or self._decompressor.data_available:
            try:
                piece, data = self._decompressor.decompress_sync(data, _OUT), b""
            except Exception:  # Each package has errors of its own.
                raise cut_short() from None
            yield piece


def inflater(encoding: str) -> Plain:
    """Any other name, such as "identity" or a charset, stands for no encoding."""
    name = encoding.strip().lower()
    if name in ("gzip", "deflate"):
        return _Zlib(name == "gzip")
    return _Optional(name) if name in _OPTIONAL else Plain()
