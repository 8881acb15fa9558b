"""Finds MP3 or AAC that follows another file with no header: only its frames give it away."""

from __future__ import annotations

import re
from bisect import bisect_left
from functools import partial

from stagemesh_services.media.headers import stated_end

# How a frame of MP3 starts, and one of AAC.
_SYNCS = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"), re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_KBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),  # MPEG-1
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
# More than chance spells, or than Matroska packs into a block. They fit in so many bytes.
_FRAMES_IN_A_ROW, _NEAR_BYTES = 10, 1 << 14


def bare_start(data: bytes) -> int:
    """Where such frames begin, if they end `data` and are no part of its first file. Else 0."""
    start = stated_end(data)
    if start >= len(data):
        return 0
    for sync in _SYNCS:
        find = partial(_run_near, data, sync)
        if not sync.match(data) and (last := find(max(start, len(data) - _NEAR_BYTES))):
            return find(bisect_left(range(last), 1, start, key=find))
    return 0


def _run_near(data: bytes, sync: re.Pattern[bytes], at: int) -> int:
    frames = sync.finditer(data, at, at + _NEAR_BYTES)
    return next((each.start() for each in frames if _runs_on(data, each)), 0)


def _runs_on(data: bytes, frame: re.Match[bytes]) -> bool:
    at = frame.start()
    for _ in range(_FRAMES_IN_A_ROW):
        if not data.startswith(frame[0], at) or not (size := _frame_size(data[at : at + 6])):
            return False
        at += size
    return True


def _frame_size(head: bytes) -> int:
    if len(head) < 6:
        return 0
    if not head[1] & 0x06:  # AAC states it.
        return int.from_bytes(head[3:6]) >> 5 & 0x1FFF
    version = head[1] >> 3 & 3
    kbits = _KBITS[version == 3][head[2] >> 4]
    rate = (44100, 48000, 32000, 0)[head[2] >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version]
    if not kbits or not rate:
        return 0
    return (144_000 if version == 3 else 72_000) * kbits // rate + (head[2] >> 1 & 1)
