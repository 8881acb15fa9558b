"""Reads and shows the items of a conversation."""

from __future__ import annotations

import base64
from typing import Any

from stagemesh.chunk import Part
from stagemesh.media import Audio, Image
from stagemesh_coordinator.http.messages import read_content, read_part
from stagemesh_coordinator.http.openai.realtime.audio import Format
from stagemesh_coordinator.http.openai.realtime.unknown import refuse_unknown
from stagemesh_coordinator.live.items import MAX_ITEM_PARTS, Item, Kind, new_id
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields

Json = dict[str, Any]

_ROLES: dict[str, Kind] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_TEXTS = ("input_text", "output_text", "text")
_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("name", "arguments", "call_id"),
    "function_call_output": ("call_id", "output"),
}
_MEDIA = {"user": ("input_audio", "input_image"), "assistant": ("output_audio", "audio")}


def read_item(fields: BodyFields, format: Format) -> Item:
    kind = fields.choice("type", _FIELDS, "message")
    refuse_unknown(fields, "id", "object", "status", *_FIELDS[kind])
    id = fields.take("id", str, new_id("item"))
    if kind == "function_call":
        arguments, name = fields.take("arguments", str, "") or "{}", fields.take("name", str)
        call_id = fields.take("call_id", str, new_id("call"))
        return Item("call", [arguments], id, call_id=call_id, name=name)
    if kind == "function_call_output":
        call_id = fields.take("call_id", str)
        return Item("result", read_content(fields, "output", "result"), id, call_id=call_id)
    item = Item(_ROLES[fields.choice("role", _ROLES)], [], id)
    if isinstance(fields.rest.get("content"), str):
        item.parts.append(fields.take("content", str))
        return item
    for at, part in enumerate(fields.children("content")):
        if at == MAX_ITEM_PARTS:
            path = fields.path("content")
            raise ApiError(f"'{path}' is over the limit of {MAX_ITEM_PARTS} parts", path)
        item.parts.append(_read_part(part, item, format))
    return item


def _read_part(fields: BodyFields, item: Item, format: Format) -> Part:
    refuse_unknown(fields, "type", "text", "audio", "transcript", "image_url", "detail")
    kinds = (*_TEXTS, *_MEDIA.get(item.kind, ()))
    if fields.rest.get("type") not in ("input_audio", *_MEDIA["assistant"]):
        return read_part(fields, kinds)
    if fields.choice("type", kinds) != "input_audio":
        if "transcript" not in fields.rest:
            raise unsupported(fields.path("audio"), "send an assistant's speech as its transcript")
        item.spoken = True
        return fields.take("transcript", str)
    path = fields.path("audio")
    audio = format.decode(fields.take("audio", str, ""), path)
    words = fields.take("transcript", str, None)
    # Beside a recording, an empty transcript is one that has yet to be made.
    if words or (words == "" and not audio.pcm):
        item.words[len(item.parts)] = words
    elif not audio.pcm:
        raise ApiError(f"'{path}' is required", path, code="missing_required_parameter")
    return audio


def shown_item(item: Item) -> Json:
    """Without the bytes of its media: many clients refuse a frame of over 1 MiB."""
    shown = {"id": item.id, "object": "realtime.item", "status": item.status}
    if item.kind == "call":
        call = {"call_id": item.call_id, "name": item.name, "arguments": item.text}
        return shown | {"type": "function_call", **call}
    if item.kind == "result":
        result = {"call_id": item.call_id, "output": item.text}
        return shown | {"type": "function_call_output", **result}
    content = [_shown_part(item, at) for at in range(len(item.parts))]
    return {**shown, "type": "message", "role": item.kind, "content": content}


async def whole_item(item: Item, format: Format) -> Json:
    """With the media that the session still has."""
    shown = shown_item(item)
    for at, part in enumerate(item.parts):
        if isinstance(part, Image) and part.data:
            data = base64.b64encode(part.data).decode()
            shown["content"][at]["image_url"] = f"data:{part.mime_type};base64,{data}"
        elif isinstance(part, Audio) and part.pcm:
            sound = format.resampler()
            shown["content"][at]["audio"] = format.encode(
                await sound.add([part]) + await sound.end()
            )
    return shown


def _shown_part(item: Item, at: int) -> Json:
    part = item.parts[at]
    if isinstance(part, Image):
        return {"type": "input_image"}
    if isinstance(part, Audio):
        return {"type": "input_audio", "transcript": item.words.get(at)}
    if item.spoken:
        return {"type": "output_audio", "transcript": part}
    return {"type": "output_text" if item.kind == "assistant" else "input_text", "text": part}
