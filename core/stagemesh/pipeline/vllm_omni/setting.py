"""A file's values, each of which remembers whether it took effect.

Reading a value is what marks it as honoured, so one that the translation forgets is reported.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stagemesh.pipeline.document import Document, Keys
from stagemesh.pipeline.errors import Origin, PipelineError
from stagemesh.pipeline.fields import FLAGS, as_number, shown
from stagemesh.pipeline.yaml_reader import unquoted

_INTERPOLATION = re.compile(r"\$\{.+\}")


@dataclass(eq=False)
class Setting:
    keys: Keys
    origin: Origin
    value: Any
    # Of a map, or of a list that holds maps. Any other list is one value.
    children: dict[Any, Setting] = field(default_factory=dict)
    taken: bool = False
    # Why it has no effect, unless it is also taken.
    reason: str | None = None

    @classmethod
    def of(cls, document: Document) -> Setting:
        def build(keys: Keys, value: Any) -> Setting:
            items: Any = value.items() if isinstance(value, dict) else ()
            if isinstance(value, list) and any(isinstance(each, dict) for each in value):
                items = enumerate(value)
            children = {key: build((*keys, key), each) for key, each in items}
            return cls(keys, document.origin(keys), value, children)

        return build((), document.data)

    def leaves(self) -> Iterator[Setting]:
        if not self.children:
            yield self
        for child in self.children.values():
            yield from child.leaves()

    def take(self) -> Any:
        for leaf in self.leaves():
            if isinstance(leaf.value, str) and _INTERPOLATION.fullmatch(leaf.value):
                raise leaf.wrong("written out, since ${...} is not expanded")
            leaf.taken = True
        return self.value

    def skip(self, reason: str) -> None:
        for leaf in self.leaves():
            leaf.reason = leaf.reason or reason

    def error(self, message: str) -> PipelineError:
        return PipelineError(message, self.origin)

    def wrong(self, expected: str) -> PipelineError:
        key = self.keys[-1] if self.keys else None
        what = f"`{key}`" if isinstance(key, str) else "this entry"
        return self.error(f"{what} must be {expected}, not {shown(self.value)}")

    def map(self) -> dict[str, Setting]:
        """A key that is null counts as absent."""
        if not isinstance(self.value, dict):
            raise self.wrong("a map")
        return {key: each for key, each in self.children.items() if each.value is not None}

    def maps(self) -> list[Setting]:
        if not isinstance(self.value, list) or (self.value and not self.children):
            raise self.wrong("a list of maps")
        return list(self.children.values())

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.wrong("text")
        return self.take().strip()

    def flag(self) -> bool:
        if str(self.value).lower() not in FLAGS:
            raise self.wrong("true or false")
        return FLAGS[str(self.take()).lower()]

    def number(self) -> int | float:
        number = unquoted(self.value.strip()) if isinstance(self.value, str) else self.value
        if type(number) not in (int, float):
            raise self.wrong("a number")
        self.take()
        return number

    def whole(self, least: int) -> int:
        number = as_number(self.value)
        if type(number) is not int or number < least:
            raise self.wrong(f"a whole number from {least}")
        self.take()
        return number


Settings = dict[str, Setting]


def overlay(base: Settings, above: Settings) -> Settings:
    """Sampling parameters and connectors merge key by key; any other value is replaced whole."""
    merged = dict(base)
    for name, setting in above.items():
        deep = name == "connectors" or name.endswith("sampling_params")
        merged[name] = _merge(base[name], setting, deep) if name in base else setting
    return merged


def _merge(base: Setting, above: Setting, deep: bool) -> Setting:
    if not (deep and isinstance(base.value, dict) and isinstance(above.value, dict)):
        base.skip(f"replaced by {above.origin}")
        return above
    children = dict(base.children)
    for key, child in above.children.items():
        children[key] = _merge(children[key], child, deep) if key in children else child
    value = {key: child.value for key, child in children.items()}
    return Setting(above.keys, above.origin, value, children)
