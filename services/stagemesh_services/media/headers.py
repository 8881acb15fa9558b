"""What a file's header says of its size, where FFmpeg takes a wrong one without a word."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

# A header that claims this much was written before the length was known.
_UNKNOWN_BYTES = 1 << 26
# Writers differ in whether a stated size counts headers and tags.
_SLACK_BYTES = 1024
_HEADER_BYTES = 1 << 16
_ASF_PROPERTIES = b"\xa1\xdc\xab\x8cG\xa9\xcf\x11"
_MP3_SIZE = re.compile(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")
_CHUNK_OR_TAG = re.compile(rb"(?s)\0?(TAG|ID3|APE|[\w ]{4}(...\0|\0|\xf3\xac))")
_MP4_BOX = re.compile(rb"(?s)(....)[\w ]{4}(.{8})?")


class _Size(NamedTuple):
    """Where a header has the size of the samples, and from where that counts."""

    at: int
    width: int
    order: Literal["little", "big"]
    origin: int

    def end(self, data: bytes) -> int:
        return self.origin + int.from_bytes(data[self.at : self.at + self.width], self.order)


def stated_end(data: bytes) -> int:
    """How far the file says that it reaches, or 0."""
    if size := _size_of_samples(data):
        return size.end(data)
    if data.startswith(b"RIFF"):
        return int.from_bytes(data[4:8], "little")
    if data.startswith(b"0&\xb2u") and (at := data.find(_ASF_PROPERTIES, 0, _HEADER_BYTES)) > 0:
        return int.from_bytes(data[at + 40 : at + 48], "little")
    if data.startswith(b"OggS"):  # Only each page has a size.
        at = data.rfind(b"OggS\0")
        return at + sum(data[at + 27 : at + 27 + sum(data[at + 26 : at + 27])])
    if data.startswith(b"ftyp", 4):
        return _mp4_end(data)
    return int.from_bytes(found[1]) if (found := _MP3_SIZE.match(data)) else 0


def missing_bytes(data: bytes) -> int:
    """By how much the file was cut short after it was finished, or 0."""
    if data.startswith(b"ftyp", 4):  # A live one may stop within a box.
        return 0
    stated, slack = stated_end(data), _SLACK_BYTES
    if data.startswith(b"RIFF") and data.startswith(b"WAVEfmt ", 8):
        if int.from_bytes(data[4:8], "little") < stated - slack:  # Its two sizes disagree.
            return 0
        # A recorder may count a last buffer that it never wrote: up to half a second.
        slack += int.from_bytes(data[28:32], "little") // 2
    return stated - len(data) if len(data) + slack < stated < _UNKNOWN_BYTES else 0


def finalised(data: bytes) -> bytes:
    """With a header that counts all the samples, which a recorder may not have come back to."""
    size = _size_of_samples(data)
    if not size or (end := size.end(data)) >= len(data) - 8 or _CHUNK_OR_TAG.match(data, end):
        return data
    whole = bytearray(data)
    whole[size.at : size.at + size.width] = (len(data) - size.origin).to_bytes(
        size.width, size.order
    )
    # In these two, FFmpeg also heeds the size of the whole.
    if data.startswith(b"FORM"):
        whole[4:8] = (len(data) - 8).to_bytes(4)
    elif data.startswith(b"riff"):
        whole[16:24] = len(data).to_bytes(8, "little")
    return bytes(whole)


def _size_of_samples(data: bytes) -> _Size | None:
    if data.startswith(b"RIFF") and (at := _chunk(data, b"data", "little")):
        return _Size(at + 4, 4, "little", at + 8)
    if data.startswith(b"RF64") and (at := _chunk(data, b"data", "little")):
        return _Size(28, 8, "little", at + 8)
    if data.startswith(b"FORM") and (at := _chunk(data, b"SSND", "big")):
        return _Size(at + 4, 4, "big", at + 8)
    if data.startswith(b"riff") and (at := data.find(b"data\xf3\xac", 0, _HEADER_BYTES)) > 0:
        return _Size(at + 16, 8, "little", at)
    if data.startswith(b"caff") and (at := data.find(b"data", 0, _HEADER_BYTES)) > 0:
        return _Size(at + 4, 8, "big", at + 12)
    if data.startswith(b".snd"):
        return _Size(8, 4, "big", int.from_bytes(data[4:8]))
    return None


def _chunk(data: bytes, name: bytes, order: Literal["little", "big"]) -> int:
    at = 12
    for _ in range(64):
        if data.startswith(name, at):
            return at
        size = int.from_bytes(data[at + 4 : at + 8], order)
        at += 8 + size + size % 2
    return 0


def _mp4_end(data: bytes) -> int:
    at = 0
    while box := _MP4_BOX.match(data, at):
        size = int.from_bytes(box[1])
        if (size := int.from_bytes(box[2] or b"") if size == 1 else size) < 8:  # to the end
            return len(data)
        at += size
    return at
