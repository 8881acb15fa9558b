"""Shows the steps that a stage reports as `data["progress"]`, on standard error."""

from __future__ import annotations

import sys

_BAR_WIDTH = 30


class ProgressLine:
    """One line that is drawn again on a terminal, and a line for each step in a log."""

    def __init__(self) -> None:
        self._is_open = False

    def show(self, source: str, step: int, steps: int) -> None:
        line = f"{source}: step {step} of {steps}"
        if not sys.stderr.isatty():
            return print(line, file=sys.stderr, flush=True)
        bar = "#" * (_BAR_WIDTH * step // steps)
        print(f"\r|{bar:{_BAR_WIDTH}}| {line}", end="", file=sys.stderr, flush=True)
        self._is_open = True
        if step == steps:
            self.close()

    def close(self) -> None:
        if self._is_open:
            print(file=sys.stderr, flush=True)
        self._is_open = False
