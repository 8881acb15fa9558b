"""Reads OpenAI's chat messages."""

from __future__ import annotations

import base64
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from stagemesh.chunk import Part
from stagemesh.media import Audio, Image
from stagemesh_coordinator.http.body import BodyFields
from stagemesh_coordinator.http.errors import ApiError, unsupported
from stagemesh_coordinator.http.memory import Memory
from stagemesh_coordinator.http.sound import RATE

MAX_PARTS = 4096
_ROLES = ("system", "developer", "user", "assistant", "tool")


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


def kind_of(part: Part) -> str:
    return "text" if isinstance(part, str) else "image" if isinstance(part, Image) else "audio"


def read_messages(fields: BodyFields, memory: Memory) -> list[Message]:
    given = fields.take("messages", list)
    contents = (each.get("content") if isinstance(each, dict) else None for each in given)
    if sum(max(len(each), 1) if isinstance(each, list) else 1 for each in contents) > MAX_PARTS:
        raise ApiError(f"'messages' holds more than {MAX_PARTS} messages and parts", "messages")
    messages = [
        _message(BodyFields(each, f"messages[{at}]"), memory) for at, each in enumerate(given)
    ]
    if not messages or messages[-1].role not in ("user", "tool"):
        raise ApiError("'messages' must end with one from the user or a tool", "messages")
    return messages


def _message(fields: BodyFields, memory: Memory) -> Message:
    role = fields.choice("role", _ROLES)
    if role == "assistant":
        content = fields.take("content", (str, list), "")
    else:
        content = fields.take("content", (str, list))
    if isinstance(content, str):
        parts: list[Part] = [content]
    else:
        kinds = ("text", "input_audio", "image_url") if role == "user" else ("text",)
        path = fields.path("content")
        parts = [_part(BodyFields(each, f"{path}[{at}]"), kinds) for at, each in enumerate(content)]
    if "audio" in fields.rest:
        audio = fields.child("audio")
        parts = parts if any(parts) else [_transcript(audio, memory)]
    if "reasoning" in fields.rest:
        fields.rest.setdefault("reasoning_content", fields.take("reasoning", str))
    # Programs send back the whole message that they got, with whatever their library adds.
    kept = {"name": str, "tool_call_id": str, "tool_calls": list, "reasoning_content": str}
    extra = {name: fields.take(name, kind) for name, kind in kept.items() if name in fields.rest}
    if fields.rest.get("function_call"):
        raise unsupported(fields.path("function_call"), "use tool_calls")
    return Message("system" if role == "developer" else role, parts, extra)


def _transcript(audio: BodyFields, memory: Memory) -> str:
    text = audio.take("transcript", str, None)
    if text is None and (text := memory.get("said:" + audio.take("id", str))) is None:
        path = audio.path("id")
        raise ApiError(f"'{path}' is unknown or has expired; send its transcript as content", path)
    return text


def _part(fields: BodyFields, kinds: tuple[str, ...]) -> Part:
    kind = fields.choice("type", kinds)
    if kind == "text":
        return fields.take("text", str)
    media = fields.child(kind)
    if kind == "input_audio":
        data = _decoded(media.take("data", str), media.path("data"))
        # Every other format says in its bytes what it is.
        is_raw = media.take("format", str, "") == "pcm16"
        return Audio(pcm=data, sample_rate=RATE) if is_raw else Audio(file=data)
    head, _, data = media.take("url", str).partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise unsupported(media.path("url"), "the server fetches nothing; send a base64 data URL")
    return Image(_decoded(data, media.path("url")), head.removeprefix("data:").partition(";")[0])


def _decoded(text: str, path: str) -> bytes:
    try:
        data = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ApiError(f"'{path}' is not base64", path) from None
    if not data:
        raise ApiError(f"'{path}' is empty", path)
    return data
