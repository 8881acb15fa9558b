"""Reads OpenAI's chat messages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stagemesh.chunk import Part
from stagemesh.media import Audio, Image, Video
from stagemesh_coordinator.tasks.data_urls import DATA_URL, from_base64, from_data_url
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.memory import Texts
from stagemesh_coordinator.tasks.message import Message
from stagemesh_coordinator.tasks.sound import RATE

MAX_PARTS = 4096
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_SOUNDS = ("input_audio", "audio_url")
_PICTURES = ("image_url", "input_image")
_CLIPS = ("video_url", "input_video")


def read_messages(fields: BodyFields, memory: Texts) -> list[Message]:
    if not (given := fields.take("messages", list)):
        raise ApiError("'messages' is empty", "messages")
    check_count(given, "messages")
    known: dict[str, str | None] = {}

    def recall(key: str) -> str | None:
        """Once for each key, since another process's memory gives a copy each time."""
        return known[key] if key in known else known.setdefault(key, memory.get(key))

    return [_message(BodyFields(each, f"messages[{at}]"), recall) for at, each in enumerate(given)]


def check_count(messages: list[Any], param: str) -> None:
    contents = (m.get("content", m.get("output")) if isinstance(m, dict) else m for m in messages)
    if sum(max(len(each), 1) if isinstance(each, list) else 1 for each in contents) > MAX_PARTS:
        raise ApiError(f"'{param}' holds more than {MAX_PARTS} messages and parts", param)


def read_content(fields: BodyFields, name: str, role: str) -> list[Part]:
    """The parts of a chat's message, or of a response's item."""
    if role in ("assistant", "tool"):
        fields.rest.setdefault(name, fields.take("refusal", str, ""))
    if isinstance(content := fields.take(name, (str, list)), str):
        return [content]
    kinds = (*_TEXTS, *_SOUNDS, *_PICTURES, *_CLIPS) if role == "user" else _TEXTS
    path = fields.path(name)
    return [
        each if isinstance(each, str) else read_part(BodyFields(each, f"{path}[{at}]"), kinds)
        for at, each in enumerate(content)
    ]


def _message(fields: BodyFields, recall: Callable[[str], str | None]) -> Message:
    role = fields.choice("role", _ROLES)
    parts = read_content(fields, "content", role)
    if "audio" in fields.rest:
        audio = fields.child("audio")
        parts = parts if any(parts) else [_transcript(audio, recall)]
    if "reasoning" in fields.rest:
        fields.rest.setdefault("reasoning_content", fields.take("reasoning", str))
    # Programs send back the whole message that they got, with whatever their library adds.
    kept = {"name": str, "tool_call_id": str, "tool_calls": list, "reasoning_content": str}
    extra = {name: fields.take(name, kind) for name, kind in kept.items() if name in fields.rest}
    if fields.rest.get("function_call"):
        raise unsupported(fields.path("function_call"), "use tool_calls")
    return Message("system" if role == "developer" else role, parts, extra)


def _transcript(audio: BodyFields, recall: Callable[[str], str | None]) -> str:
    text = audio.take("transcript", str, None)
    if text is None and (text := recall("said:" + audio.take("id", str))) is None:
        path = audio.path("id")
        raise ApiError(f"'{path}' is unknown or has expired; send its transcript as content", path)
    return text


def read_part(fields: BodyFields, kinds: tuple[str, ...]) -> Part:
    kind = fields.choice("type", kinds, "text")
    if kind in _TEXTS:
        return fields.take("refusal" if kind == "refusal" else "text", str)
    if kind == "input_audio":
        media = fields.child(kind)
        head = DATA_URL.match(text := media.take("data", str))
        data = from_base64(text, media.path("data"), head.end() if head else 0)
        # Every other format says in its bytes what it is.
        is_raw = media.take("format", str, "") == "pcm16"
        return Audio(pcm=data, sample_rate=RATE) if is_raw else Audio(file=data)
    name = "audio_url" if kind in _SOUNDS else "video_url" if kind in _CLIPS else "image_url"
    if "file_id" in fields.rest:
        raise unsupported(fields.path("file_id"), f"send a base64 data URL as {name}")
    if isinstance(fields.rest.get(name), dict):
        fields, name = fields.child(name), "url"
    data, mime_type = from_data_url(fields.take(name, str), fields.path(name))
    if kind in _SOUNDS:
        return Audio(file=data)
    return Video(data, mime_type) if kind in _CLIPS else Image(data, mime_type)


def read_video_options(fields: BodyFields, names: dict[str, str]) -> None:
    """Where vLLM's clients put them."""
    given = fields.rest.get("mm_processor_kwargs")
    for theirs, ours in (("use_audio_in_video", "use_audio_in_video"), ("fps", "video_fps")):
        if isinstance(given, dict) and given.get(theirs) is not None and ours not in fields.rest:
            fields.rest[ours], names[ours] = given[theirs], f"mm_processor_kwargs.{theirs}"
