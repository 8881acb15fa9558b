"""A transcript's segments as SubRip or WebVTT."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping
from typing import Any

Segments = Iterable[Mapping[str, Any]]


def srt(segments: Segments) -> str:
    # SubRip has no escapes, and a reader finds a cue's times by their arrow.
    return "".join(
        f"{number}\n{_times(each, ',')}\n{_line(each).replace('-->', '->')}\n\n"
        for number, each in enumerate(filter(_line, segments), 1)
    )


def vtt(segments: Segments) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_times(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n"
        for each in filter(_line, segments)
    )


def _line(segment: Mapping[str, Any]) -> str:
    """On one line, since an empty one ends a cue."""
    return " ".join(segment["text"].split())


def _times(segment: Mapping[str, Any], point: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment['start'])} --> {clock(segment['end'])}"
