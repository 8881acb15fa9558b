"""What was lately said, so that a conversation's history need not be sent or heard again."""

from __future__ import annotations

from collections import OrderedDict

_MAX_ENTRIES = 10_000
_MAX_CHARACTERS = 4_000_000


class Memory:
    """Texts by key. The one that has gone unused for longest is forgotten first."""

    def __init__(self, max_characters: int = _MAX_CHARACTERS) -> None:
        self._max_characters = max_characters
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._characters = 0

    def get(self, key: str) -> str | None:
        if key in self._texts:
            self._texts.move_to_end(key)
        return self._texts.get(key)

    def put(self, key: str, text: str) -> None:
        self.forget(key)
        if len(text) > self._max_characters:  # It would only drive out the others first.
            return
        self._characters += len(text)
        self._texts[key] = text
        while len(self._texts) > _MAX_ENTRIES or self._characters > self._max_characters:
            self._characters -= len(self._texts.popitem(last=False)[1])

    def forget(self, key: str) -> None:
        self._characters -= len(self._texts.pop(key, ""))
