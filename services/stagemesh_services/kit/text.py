"""Turns tokens into text as they come, for any engine."""

from __future__ import annotations

from collections.abc import Callable

_BROKEN = "\ufffd"  # what a decoder writes for part of a character
_LONGEST_PART = 3  # bytes, and so tokens
_LONGEST_WINDOW = 16


class Detokenizer:
    """Decodes a short window of tokens each time, and holds back half a character.

    The window starts with tokens whose text is already out, since a token's spacing can depend
    on the one before. `before` is the first such context.
    """

    def __init__(self, decode: Callable[[list[int]], str], before: list[int]) -> None:
        self._decode = decode
        self._sent = 0
        self._restart([] if _BROKEN in decode(before) else before)

    def push(self, token: int) -> str:
        # A special token has no text and is no context. Twice, as a lone space may be trimmed.
        if not self._decode([token, token]):
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        held = len(text) - len(text.rstrip(_BROKEN))
        overlong = len(self._window) > _LONGEST_WINDOW
        if overlong:
            held = min(held, _LONGEST_PART)
        new = text[self._sent : len(text) - held]
        self._sent += len(new)
        if not held:
            self._restart(self._window[self._context :][-_LONGEST_PART - 1 :])
        elif overlong:
            self._restart(self._window[-_LONGEST_PART - 1 :])
            self._sent = max(0, self._sent - held)
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]

    def _restart(self, context: list[int]) -> None:
        self._window = list(context)
        self._context = len(context)
        self._sent = len(self._decode(context))


class StopStrings:
    """Passes text up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str, last: bool) -> str:
        text = self._held + text
        if starts := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        safe = len(text) if last else self._first_possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_possible_start(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                return at
        return len(text)
