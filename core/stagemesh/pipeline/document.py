"""A pipeline before validation: plain data that remembers where each value was written."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stagemesh.pipeline.errors import Origin, PipelineError

# The way from the root to a value, such as ("edges", 0, "to").
Keys = tuple[str | int, ...]


@dataclass
class Document:
    # Dicts, lists and scalars. No dict or list appears twice, so each can be changed alone.
    data: Any
    source: str
    origins: dict[Keys, Origin] = field(default_factory=dict)

    def origin(self, keys: Keys) -> Origin:
        """Where the value was written, or else the nearest value that holds it."""
        while keys and keys not in self.origins:
            keys = keys[:-1]
        return self.origins.get(keys, Origin(self.source))

    def error(self, keys: Keys, message: str) -> PipelineError:
        return PipelineError(message, self.origin(keys))

    def set(self, keys: Keys, value: Any, origin: Origin) -> None:
        """Puts `value` at `keys`, making the maps on the way. An index may be one past the end."""
        holder = self.data
        for depth, key in enumerate(keys):
            above = ".".join(map(str, keys[:depth])) or "the pipeline"
            if isinstance(holder, list):
                if str(key) not in map(str, range(len(holder) + 1)):
                    raise PipelineError(
                        f"{above} is a list of {len(holder)}, counted from 0; it has no '{key}'",
                        origin,
                    )
                key = int(key)
                keys = (*keys[:depth], key, *keys[depth + 1 :])
                if key == len(holder):
                    holder.append(None)
            elif isinstance(holder, dict):
                holder.setdefault(key, None)
            else:
                raise PipelineError(f"{above} is a single value; it has no '{key}'", origin)
            if depth == len(keys) - 1:
                holder[key] = value
            elif holder[key] is None:
                holder[key] = [] if keys[depth + 1] == "0" else {}
                self.origins[keys[: depth + 1]] = origin
            holder = holder[key]
        self.origins = {at: old for at, old in self.origins.items() if at[: len(keys)] != keys}
        self.origins[keys] = origin
