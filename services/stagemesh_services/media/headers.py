"""What a file's header says of its size, where FFmpeg takes a wrong one without a word."""

from __future__ import annotations

import re

# A header that claims this much was written before the length was known.
_UNKNOWN_BYTES = 1 << 28
_ASF_PROPERTIES = b"\xa1\xdc\xab\x8cG\xa9\xcf\x11"
_MP3_SIZE = re.compile(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")
_CHUNK_OR_TAG = re.compile(rb"(?s)\0?(TAG|ID3|APE|[\w ]{4}...\0)")


def missing_bytes(data: bytes) -> int:
    """How much shorter the file is than it says."""
    stated = _wav_end(data)
    if data.startswith(b"RIFF") and data[8:12] == b"AVI ":
        stated = int.from_bytes(data[4:8], "little")
    elif data.startswith(b".snd"):
        stated = int.from_bytes(data[8:12])
    elif data.startswith(b"caff") and (at := data.find(b"data", 0, 1 << 16)) > 0:
        stated = at + int.from_bytes(data[at + 4 : at + 12])
    elif data.startswith(b"0&\xb2u") and (at := data.find(_ASF_PROPERTIES, 0, 1 << 16)) > 0:
        stated = int.from_bytes(data[at + 40 : at + 48], "little")
    elif data.startswith(b"OggS"):  # Only each page has a size.
        at = data.rfind(b"OggS\0")
        stated = at + sum(data[at + 27 : at + 27 + sum(data[at + 26 : at + 27])])
    elif found := _MP3_SIZE.match(data):
        stated = int.from_bytes(found[1])
    return max(0, stated - len(data)) if stated < _UNKNOWN_BYTES else 0


def wav_runs_on(data: bytes) -> bool:
    """Whether samples follow those that a WAV's header counts, as when written to a pipe."""
    end = _wav_end(data)
    return 0 < end < len(data) - 8 and not _CHUNK_OR_TAG.match(data, end)


def _wav_end(data: bytes) -> int:
    at = 12
    for _ in range(64 if data.startswith(b"RIFF") and data[8:12] == b"WAVE" else 0):
        name, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        if name == b"data":
            return at + 8 + size
        at += 8 + size + size % 2
    return 0
