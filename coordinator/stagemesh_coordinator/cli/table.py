"""Aligned columns for a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from stagemesh.telemetry.plain_text import one_line


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
