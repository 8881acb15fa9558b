"""Finds the files in a run of bytes, since FFmpeg reads only the first of most that are joined."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator

from stagemesh_services.media.bare import bare_start

# A mark to search for, how far into a file it stands, and how such a file starts. Each start is
# too long for sound to spell it by chance.
_STARTS = [
    (mark, offset, re.compile(start, re.DOTALL))
    for mark, offset, start in [
        (b"WAVE", 8, rb"(RIFF|RF64)....WAVE[\w ]{4}"),
        (b"AVI LIST", 8, rb"RIFF....AVI LIST"),
        (b"riff.", 0, rb"riff\.\x91\xcf\x11"),
        (b"AIF", 8, rb"FORM....AIF[FC]"),
        (b"caff", 0, rb"caff\0\x01\0\0desc"),
        (b".snd", 0, rb"\.snd\0\0\0.{5}\0\0\0"),
        (b"ftyp", 4, rb"\0\0\0.ftyp[\w ]{4}"),
        (b"\x1aE\xdf\xa3", 0, rb"\x1aE\xdf\xa3.{1,8}B[\x82\x86]"),
        (b"OggS\0\2", 0, rb"OggS\0\x02\0{8}"),
        # Ogg and Matroska hold a FLAC header too, after these bytes.
        (
            b"fLaC",
            0,
            rb"(?<!\x7fFLAC....)(?<!c\xa2.)(?<!c\xa2[@\x01].)(?<!c\xa2\x01.{7})fLaC.\0\0\"",
        ),
        (b"0&\xb2u", 0, rb"0&\xb2u\x8ef\xcf\x11"),
        (b"FLV\1", 0, rb"FLV\x01.\0\0\0\x09"),
        (b"#!AMR", 0, rb"#!AMR(-WB)?\n"),
        (b"ID3", 0, rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}([A-Z][A-Z0-9]{2}|\0\0\0)"),
        # The first frame of an MP3 that states its length.
        *[
            (mark, 4 + side, rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..\0{%d}%b\0\0\0" % (side, mark))
            for mark in (b"Xing", b"Info")
            for side in (9, 17, 32)
        ],
    ]
]
_FRAME = re.compile(rb"\0{0,4096}\xff[\xe2-\xff]")  # of MP3 or AAC
_LATER_OGG_PAGE = re.compile(rb"OggS\0[^\x02]")
# An MP3 inside another kind of file starts within its headers.
_HEADER_BYTES = 1 << 14


def files_in(data: bytes) -> Iterator[bytes]:
    """Each file, less the ID3 tags before it."""
    start = _after_tags(data, 0)
    for at in heapq.merge(*(_matches(data, *each) for each in _STARTS)):
        if at > start and _begins_another(data, start, at):
            yield from _apart(data[start:at])
            start = _after_tags(data, at)
    yield from _apart(data[start:])


def _apart(data: bytes) -> list[bytes]:
    return [data[:at], data[at:]] if (at := bare_start(data)) else [data]


def _matches(data: bytes, mark: bytes, offset: int, start: re.Pattern[bytes]) -> Iterator[int]:
    # One search for all the patterns would hold the GIL for seconds.
    at = offset
    while (at := data.find(mark, at + 1)) > 0:
        if start.match(data, at - offset):
            yield at - offset


def _after_tags(data: bytes, at: int) -> int:
    while data.startswith(b"ID3", at) and len(head := data[at : at + 10]) == 10:
        size = sum(byte << shift for byte, shift in zip(head[6:], (21, 14, 7, 0), strict=True))
        at += size + (20 if head[5] & 0x10 else 10)  # with a footer, or without
    return padded.end() - 2 if (padded := _FRAME.match(data, at)) else at


def _begins_another(data: bytes, start: int, at: int) -> bool:
    if data.startswith(b"ID3", at):  # Other kinds of file hold such tags too.
        sound = _after_tags(data, at)
        return bool(_FRAME.match(data, sound)) or any(p.match(data, sound) for *_, p in _STARTS)
    if data.startswith(b"OggS", at) and data.startswith(b"OggS", start):
        # The first pages of one file's tracks all come before any other page.
        return bool(_LATER_OGG_PAGE.search(data, start, at))
    if data[at] == 0xFF:
        return bool(_FRAME.match(data, start)) or at - start > _HEADER_BYTES
    return True
