"""The client's side of an HTTP/2 connection (RFC 9113), for calls to a worker."""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Iterable
from typing import Any

from stagemesh.limits import KIB, MIB
from stagemesh.wire import http2_headers
from stagemesh.wire.channels import SILENCE_SECONDS
from stagemesh.wire.signal import Signal

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The payload's length and the kind in one word, then the flags and the stream.
_HEAD = struct.Struct(">IBI")
_DATA, _HEADERS, _, _RESET, _SETTINGS, _, _PING, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = range(10)
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 0x01, 0x01, 0x04, 0x08, 0x20
_SETTING = struct.Struct(">HI")
_TABLE_SIZE, _ENABLE_PUSH, _INITIAL_WINDOW = 1, 2, 4
_CANCEL = 8
_31_BITS = 2**31 - 1
# The protocol's defaults. Every peer takes such frames, and sends no larger ones unless invited.
_FRAME_BYTES, _FIRST_WINDOW = 16 * KIB, 64 * KIB - 1
_MAX_HEADER_BYTES = 64 * KIB
# What arrives is handled at once, so the window only has to cover the network's delay.
_WINDOW = 16 * MIB
_PINGS_IN_A_SILENCE = 4


class Stream:
    """A subclass takes what comes."""

    def __init__(self) -> None:
        self.id = self.window = self.taken = 0
        self.headers: dict[str, str] = {}

    def receive(self, data: bytes) -> None:
        raise NotImplementedError

    def end(self, why: str) -> None:
        """`why` is empty if the server ended it in order."""
        raise NotImplementedError


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.takes_streams = True
        self._streams: dict[int, Stream] = {}
        self._next_id = 1
        self._unread = self._header_block = b""
        self._header_flags = self._taken = self._unanswered = 0
        self._window = self._stream_window = _FIRST_WINDOW
        self._is_paused = self._is_greeted = False
        self._room = Signal()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        settings = {_TABLE_SIZE: 0, _ENABLE_PUSH: 0, _INITIAL_WINDOW: _WINDOW}
        transport.write(_PREFACE)
        self._write(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))
        self._write(_WINDOW_UPDATE, 0, 0, (_WINDOW - _FIRST_WINDOW).to_bytes(4))
        self._ping_later()

    def open(self, stream: Stream, headers: Iterable[tuple[str, str]]) -> None:
        stream.id, stream.window = self._next_id, self._stream_window
        self._next_id += 2
        self._streams[stream.id] = stream
        block, kind = http2_headers.encode(headers), _HEADERS
        while len(block) > _FRAME_BYTES:
            self._write(kind, 0, stream.id, block[:_FRAME_BYTES])
            block, kind = block[_FRAME_BYTES:], _CONTINUATION
        self._write(kind, _END_HEADERS, stream.id, block)

    async def send(self, stream: Stream, data: bytes, is_last: bool) -> None:
        """Returns early if the stream ends."""
        at = 0
        while at < len(data) and stream.id in self._streams:
            size = min(len(data) - at, stream.window, self._window, _FRAME_BYTES)
            if size <= 0 or self._is_paused:
                await self._room.wait()
                continue
            stream.window -= size
            self._window -= size
            piece, at = data[at : at + size], at + size
            self._write(_DATA, _END_STREAM if is_last and at == len(data) else 0, stream.id, piece)

    def cancel(self, stream: Stream) -> None:
        if stream.id in self._streams:
            self._write(_RESET, 0, stream.id, _CANCEL.to_bytes(4))
            self._end(stream, "the call was cancelled")

    def close(self, why: str) -> None:
        self.takes_streams = False
        self._timer.cancel()
        self._transport.abort()
        while self._streams:
            self._streams.popitem()[1].end(why)
        self._room.notify()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(f"the connection broke: {exc}" if exc else "it closed the connection")

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._room.notify()

    def data_received(self, data: bytes) -> None:
        self._unanswered = 0
        data, at = self._unread + data, 0
        try:
            while len(data) - at >= _HEAD.size:
                word, flags, id = _HEAD.unpack_from(data, at)
                size, kind, start = word >> 8, word & 0xFF, at + _HEAD.size
                if size > _FRAME_BYTES or not (self._is_greeted or kind == _SETTINGS):
                    raise ValueError("a frame is out of place or too long")
                if start + size > len(data):
                    break
                at = start + size
                read = self._read_data if kind == _DATA else self._read_control
                read(kind, flags, self._streams.get(id & _31_BITS), id, data[start:at])
        except (ValueError, IndexError, struct.error) as error:
            return self.close(f"it does not speak gRPC: {error}")
        self._unread = data[at:]

    def _read_data(self, _: int, flags: int, stream: Stream | None, id: int, data: bytes) -> None:
        self._taken += len(data)
        if self._taken >= _WINDOW // 4:
            self._write(_WINDOW_UPDATE, 0, 0, self._taken.to_bytes(4))
            self._taken = 0
        if stream is None:
            return
        stream.taken += len(data)
        if stream.taken >= _WINDOW // 4:
            self._write(_WINDOW_UPDATE, 0, stream.id, stream.taken.to_bytes(4))
            stream.taken = 0
        stream.receive(_unpadded(data) if flags & _PADDED else data)
        if flags & _END_STREAM:
            self._end(stream, "")

    def _read_control(
        self, kind: int, flags: int, stream: Stream | None, id: int, data: bytes
    ) -> None:
        if kind == _PING and not flags & _ACK:
            self._write(_PING, _ACK, 0, data)
        elif kind == _WINDOW_UPDATE:
            if stream is not None:
                stream.window += int.from_bytes(data) & _31_BITS
            elif not id:
                self._window += int.from_bytes(data) & _31_BITS
            self._room.notify()
        elif kind == _SETTINGS and not flags & _ACK:
            self._read_settings(dict(_SETTING.iter_unpack(data)))
        elif kind in (_HEADERS, _CONTINUATION):
            self._read_headers(kind, flags, stream, data)
        elif kind == _RESET and stream is not None:
            self._end(stream, f"it reset the stream, with the code {int.from_bytes(data)}")
        elif kind == _GOAWAY:
            self.takes_streams, last = False, int.from_bytes(data[:4]) & _31_BITS
            for each in [each for each in self._streams.values() if each.id > last]:
                self._end(each, "it is shutting down")

    def _read_settings(self, settings: dict[int, int]) -> None:
        more = settings.get(_INITIAL_WINDOW, self._stream_window) - self._stream_window
        self._stream_window += more
        for stream in self._streams.values():
            stream.window += more
        self._is_greeted = True
        self._write(_SETTINGS, _ACK, 0, b"")
        self._room.notify()

    def _read_headers(self, kind: int, flags: int, stream: Stream | None, data: bytes) -> None:
        if kind == _HEADERS:
            data = _unpadded(data) if flags & _PADDED else data
            self._header_block, self._header_flags = data[5:] if flags & _PRIORITY else data, flags
        else:
            self._header_block += data
        if len(self._header_block) > _MAX_HEADER_BYTES:
            raise ValueError("its headers are too long")
        if flags & _END_HEADERS and stream is not None:
            stream.headers |= http2_headers.decode(self._header_block)
            if self._header_flags & _END_STREAM:
                self._end(stream, "")

    def _end(self, stream: Stream, why: str) -> None:
        if self._streams.pop(stream.id, None):
            stream.end(why)
            self._room.notify()

    def _write(self, kind: int, flags: int, id: int, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(_HEAD.pack(len(data) << 8 | kind, flags, id) + data)

    def _ping_later(self) -> None:
        seconds = SILENCE_SECONDS / _PINGS_IN_A_SILENCE
        self._timer = asyncio.get_running_loop().call_later(seconds, self._ping)

    def _ping(self) -> None:
        """Pings are counted and not timed, so a pause of our own is not held against the peer."""
        self._unanswered += 1
        if self._unanswered >= _PINGS_IN_A_SILENCE:
            return self.close(f"it answered no ping for {SILENCE_SECONDS} s")
        if not (self.takes_streams or self._streams):
            return self.close("")
        self._write(_PING, 0, 0, bytes(8))
        self._ping_later()


def _unpadded(data: bytes) -> bytes:
    return data[1 : len(data) - data[0]]
