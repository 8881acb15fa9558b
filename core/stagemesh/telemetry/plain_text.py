"""Other people's text, made safe for a log or a terminal."""

from __future__ import annotations

MAX_LINE_CHARACTERS = 2000
MAX_LINES = 600
MAX_CHARACTERS = 64_000
# No line of ours starts so.
_NEXT_LINE = "\n  | "


def one_line(text: str) -> str:
    """Cut to length, and with whatever is not printable written as Python would escape it."""
    shown = text[:MAX_LINE_CHARACTERS]
    if not shown.isprintable():
        shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in shown)
    if max(len(text), len(shown)) > MAX_LINE_CHARACTERS:
        return f"{shown[:MAX_LINE_CHARACTERS]}... ({len(text)} characters)"
    return shown


def marked_lines(text: str, between: str = _NEXT_LINE) -> str:
    """Each line as `one_line`, and all but the first marked as such.

    A long text loses its middle, since a traceback says the most at its two ends.
    """
    lines = text.split("\n", MAX_LINES)
    if len(lines) > MAX_LINES:
        lines = lines[: MAX_LINES // 2] + text.rsplit("\n", MAX_LINES // 2)[1:]
    half = len(lines) // 2
    first, last = _fitting(lines[:half]), _fitting(lines[half:][::-1])[::-1]
    left_out = text.count("\n") + 1 - len(first) - len(last)
    return between.join([*first, *[f"... ({left_out} lines)"] * bool(left_out), *last])


def _fitting(lines: list[str]) -> list[str]:
    kept, room = [], MAX_CHARACTERS // 2
    for line in map(one_line, lines):
        if (room := room - len(line)) < 0:
            break
        kept.append(line)
    return kept
