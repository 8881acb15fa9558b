"""Levels of load as an SVG: the wait for the first sound above, and broken streams below."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from stagemesh_coordinator.cli.bench.capacity import Targets, capacity_of, judged_wait
from stagemesh_coordinator.cli.bench.figures import Figures

_LEFT, _RIGHT, _HEIGHT = 60, 620, 170
_BLUE, _ORANGE, _GREY, _GREEN = "#1f66b3", "#c8570f", "#666", "#23803a"

Series = tuple[str, str, list[tuple[float, float]]]


def plot(levels: Sequence[Figures], targets: Targets, title: str, unit: str) -> str:
    levels = sorted(levels, key=lambda level: level["offered"])
    capacity, ticks = capacity_of(levels), _ticks(levels[-1]["offered"])
    waits = [(each["offered"], wait) for each in levels if (wait := judged_wait(each))]
    times = [
        (point, colour, [(count, wait[point]) for count, wait in waits])
        for point, colour in (("p50", _BLUE), ("p95", _ORANGE))
    ]
    shares = [
        (name, colour, [(each["offered"], 100 * each[f"{name}_share"]) for each in levels])
        for name, colour in (("refused", _BLUE), ("dry", _ORANGE))
    ]
    is_bounded = any(each["missed"] for each in levels)
    heading = f"{title}: capacity {'' if is_bounded else 'at least '}{capacity} {unit}"
    is_live = any(each["after_decision_ms"] for each in levels)
    wait_name = "First sound after the decision, ms" if is_live else "First audio, ms"
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 520" width="680" height="520" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="680" height="520" fill="white"/>',
        _text(_LEFT, 24, heading, more='font-size="15" font-weight="bold"'),
        *_panel(66, wait_name, times, targets.first_audio_ms, ticks, capacity),
        *_panel(300, "Streams, %", shares, 100 * targets.share, ticks, capacity),
        _text((_LEFT + _RIGHT) / 2, 508, f"{unit} offered", "middle"),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _panel(
    top: int, name: str, series: list[Series], target: float, ticks: list[float], capacity: int
) -> list[str]:
    highest = max((value for *_, points in series for _, value in points), default=0)
    # A level far past capacity must not flatten the rest, so it is drawn at the top with its value.
    rows = _ticks(max(1.25 * target, min(highest, 5 * target)) or 1)
    bottom = top + _HEIGHT

    def x(count: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * count / ticks[-1], 1)

    def y(value: float) -> float:
        return round(bottom - _HEIGHT * min(value / rows[-1], 1), 1)

    parts = [_text(_LEFT, top - 18, name, more='font-weight="bold"')]
    for row in rows:
        parts += [_line(_LEFT, y(row), _RIGHT, y(row), "#ddd")]
        parts += [_text(_LEFT - 8, y(row) + 4, f"{row:g}", "end")]
    parts += [_text(x(tick), bottom + 17, f"{tick:g}", "middle") for tick in ticks]
    parts += [_line(_LEFT, y(target), _RIGHT, y(target), _GREY, "5 4")]
    parts += [_text(_RIGHT + 6, y(target) + 4, "target", colour=_GREY)]
    if capacity:
        parts.append(_line(x(capacity), top, x(capacity), bottom, _GREEN, "2 3"))
    for number, (label, colour, points) in enumerate(series):
        path = " ".join(f"{x(count)},{y(value)}" for count, value in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(_text(_RIGHT - 60 * number, top - 18, label, "end", colour))
        for count, value in points:
            parts.append(
                f'<circle cx="{x(count)}" cy="{y(value)}" r="3.5" fill="{colour}">'
                f"<title>{label} at {count:g}: {value:g}</title></circle>"
            )
            if value > rows[-1]:
                at = top + 16 - 22 * number
                parts.append(_text(x(count), at, f"{value:.0f}", "middle", colour))
    return parts


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to `highest` or just above it."""
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * each for each in (1, 2, 5, 10) if 5 * power * each >= highest)
    return [step * number for number in range(math.ceil(highest / step) + 1)]


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, dashes: str = "none") -> str:
    ends = f'x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"'
    return f'<line {ends} stroke="{colour}" stroke-dasharray="{dashes}"/>'


def _text(
    x: float, y: float, words: str, anchor: str = "start", colour: str = "#222", more: str = ""
) -> str:
    place = f'x="{x:g}" y="{y:g}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}" {more}>{escape(words)}</text>'
