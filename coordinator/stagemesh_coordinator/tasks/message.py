"""One message of a conversation, on its way to the stages."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from stagemesh.chunk import Part
from stagemesh.media import kind_of as kind_of


@dataclass
class Message:
    role: str
    parts: list[Part]
    # For the chat template, such as "tool_calls".
    extra: dict[str, Any]

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str) and part)

    def sent(self, kinds: Collection[str]) -> dict[str, Any]:
        """As a stage gets it, with those of its media that are of these kinds."""
        kept = [part for part in self.parts if part and kind_of(part) in ("text", *kinds)]
        content: list[Part] = []
        for kind, run in groupby(kept, kind_of):
            parts: list[Any] = list(run)
            content += ["\n".join(parts)] if kind == "text" else parts
        return {**self.extra, "role": self.role, "content": content}
