"""A client's WebSocket frames.

aiohttp's reader says nothing of a message until it is whole, so half of one could be neither
counted, timed nor freed.
"""

from __future__ import annotations

import numpy as np
from aiohttp import WebSocketError, WSCloseCode, WSMsgType

_LONG_LENGTHS = {126: 2, 127: 8}
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_CONTROL = (WSMsgType.CLOSE, WSMsgType.PING, WSMsgType.PONG)
_MAX_CONTROL_BYTES = 125


class Frames:
    def __init__(self, max_bytes: int) -> None:
        self.unread = bytearray()
        self._max_bytes = max_bytes
        self._message = bytearray()
        self._keeps = True
        # That of the message which has begun, or 0.
        self._kind = 0
        # Of the frame that is being read.
        self._left, self._mask, self._is_last = 0, b"", False

    @property
    def held(self) -> int:
        return len(self.unread) + len(self._message)

    @property
    def is_between_messages(self) -> bool:
        return not self._kind

    @property
    def can_step(self) -> bool:
        unread = self.unread
        if self._left or len(unread) < 2:
            return bool(self._left and unread)
        length = unread[1] & 0x7F
        # A control frame is taken whole.
        payload = length if unread[0] & 0x08 and length <= _MAX_CONTROL_BYTES else 0
        return len(unread) >= 2 + _LONG_LENGTHS.get(length, 0) + 4 * (unread[1] >> 7) + payload

    def drop_messages(self) -> None:
        """From now on only control frames come out."""
        self._keeps, self._message = False, bytearray()

    def step(self) -> tuple[int, bytearray] | None:
        """Reads one frame, or what has come of it. Gives the message that this completes."""
        if not self._left and (kind := self._read_head()) in _CONTROL:
            return kind, bytearray(self._read_payload())
        payload = self._read_payload()
        if self._keeps:
            self._message += payload
        if self._left or not self._is_last:
            return None
        whole, self._kind, self._message = (self._kind, self._message), 0, bytearray()
        return whole if self._keeps else None

    def _read_head(self) -> int:
        first, second = self._take(2)
        kind, self._is_last, length = first & 0x7F, first > 0x7F, second & 0x7F
        if length in _LONG_LENGTHS:
            length = int.from_bytes(self._take(_LONG_LENGTHS[length]))
        self._left, self._mask = length, bytes(self._take(4 * (second >> 7)))
        if kind in _CONTROL and self._is_last and second & 0x7F <= _MAX_CONTROL_BYTES:
            return kind
        # The reserved bits are in `kind`, so a compressed frame ends here too.
        if kind not in ((WSMsgType.CONTINUATION,) if self._kind else _DATA):
            raise WebSocketError(WSCloseCode.PROTOCOL_ERROR, "a frame is malformed or out of place")
        if len(self._message) + length >= self._max_bytes:
            why = f"a message must have under {self._max_bytes} bytes"
            raise WebSocketError(WSCloseCode.MESSAGE_TOO_BIG, why)
        self._kind = self._kind or kind
        return kind

    def _read_payload(self) -> bytearray:
        payload, mask = self._take(self._left), self._mask
        self._left -= (size := len(payload))
        if mask and size:
            codes = np.frombuffer(payload, np.uint8)
            codes ^= np.frombuffer(mask * (size // 4 + 1), np.uint8, size)
            self._mask = mask[size % 4 :] + mask[: size % 4]
        return payload

    def _take(self, size: int) -> bytearray:
        size = min(size, len(self.unread))
        taken = self.unread[:size]
        del self.unread[:size]
        return taken
