"""Whether a video file is all there. FFmpeg reads a cut or damaged one as a shorter one."""

from __future__ import annotations

import re

# A few seconds of walking, and far more than the frames that a clip may have.
_MOST_ELEMENTS = 1 << 20
_BOX = re.compile(rb"(?s)(....)([\w ]{4})")
_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
# What a segment or a cluster holds.
_ELEMENTS = {
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF, 0xEC, 0xBF, _SEGMENT, _CLUSTER),
}
_CUT, _JOINED = "it ends in the middle of a frame", "another file follows it"


def _boxes(data: bytes) -> list[tuple[bytes, int, int]]:
    """An MP4's outermost: the name of each, and where its contents start and stop."""
    at, boxes = 0, list[tuple[bytes, int, int]]()
    while (box := _BOX.match(data, at)) and len(boxes) < _MOST_ELEMENTS:
        size, start = int.from_bytes(box[1]), at + 8
        if size == 1:
            size, start = int.from_bytes(data[start : start + 8]), start + 8
        at = at + size if size >= 8 else len(data)
        boxes.append((box[2], start, at))
        if at > len(data):
            break
    return boxes


def _mp4(data: bytes, carried: int) -> str | None:
    boxes = _boxes(data) or [(b"", 0, 0)]
    names, (last, _, end) = [name for name, *_ in boxes], boxes[-1]
    if names.count(b"moov") > 1:
        return _JOINED
    # A phone may add bytes of its own, which need not be a box.
    if end > len(data) and last in (b"mdat", b"moov", b"moof"):
        return f"it is {end - len(data)} bytes shorter than it states"
    if b"moof" not in names:
        return None
    held = sum(stop - start for name, start, stop in boxes if name == b"mdat")
    is_whole = last != b"moof" and carried >= held and not data[end:].strip(b"\0")
    return None if is_whole else "one of its fragments is not whole"


def _matroska(data: bytes, carried: int) -> str | None:
    """A recorder states no size for the whole or for a cluster, but does for each frame."""
    at, end = 0, len(data)
    for _ in range(_MOST_ELEMENTS):
        if at >= end:
            return _JOINED if data.startswith(_EBML.to_bytes(4), at) else None
        start = at
        at += 9 - data[at].bit_length()
        name = int.from_bytes(data[start:at])
        if name == _EBML and start:
            return _JOINED
        if at >= len(data):
            return _CUT
        if name not in _ELEMENTS and start:
            return f"a part is unreadable at byte {start}"
        width = 9 - data[at].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width]) & unknown
        at += width
        stop = at + size * (size != unknown)
        if stop > len(data):
            return f"it is {stop - len(data)} bytes shorter than it states"
        if name == _SEGMENT and size not in (0, unknown):
            end = stop
        if name not in (_SEGMENT, _CLUSTER):
            at = stop
    return f"it has more than {_MOST_ELEMENTS:,} parts"


def _avi(data: bytes, carried: int) -> str | None:
    size = int.from_bytes(data[4:8], "little")
    if 0 < size < 0xFFFFFFFF and size + 8 > len(data):  # A pipe's has no size.
        return f"it is {size + 8 - len(data)} bytes shorter than it states"
    return _JOINED if data.startswith(b"AVI ", size + 16) else None


def _transport_stream(data: bytes, carried: int) -> str | None:
    # A camcorder puts four bytes before each packet.
    is_whole = any(
        len(data) % size == 0 and not data[size - 188 :: size].strip(b"G") for size in (188, 192)
    )
    return None if is_whole else "one of its packets is not whole"


def _gif(data: bytes, carried: int) -> str | None:
    return None if data.rstrip(b"\0\r\n").endswith(b"\0;") else _CUT


# By FFmpeg's name for its reader. These take all from the one file, where a playlist's opens more.
# Each is given the file, and how many bytes of frames and sound the reader found in it.
FLAWS = {"mov": _mp4, "matroska": _matroska, "avi": _avi, "mpegts": _transport_stream, "gif": _gif}
