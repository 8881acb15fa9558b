"""Chunks to and from their messages."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from stagemesh.chunk import CONTENT_FIELDS, Chunk, Message, Part, has_media
from stagemesh.errors import MeshError, invalid
from stagemesh.limits import MIB
from stagemesh.media import KINDS, Audio, Image, Video
from stagemesh.pacing import Steps
from stagemesh.v1 import chunk_pb2
from stagemesh.wire import splice, tensors, weighing
from stagemesh.wire.chunk_checks import DISAGREES, PARTS_TWICE, checks, kind_of
from stagemesh.wire.parsing import merging
from stagemesh.wire.values import REST_SECONDS, Decoder, Encoder, PoliteDecoder, tensors_in


def encode(chunk: Chunk, detached: list[Any] | None = None) -> chunk_pb2.Chunk:
    """The chunk's content. Raises TypeError or ValueError for what cannot be sent."""
    message = chunk_pb2.Chunk()
    field = "text"
    try:
        if chunk.text:
            message.text = chunk.text
        field, ids = "token_ids", chunk.token_ids
        if ids is not None and len(ids):
            message.token_ids.extend(ids.tolist() if hasattr(ids, "tolist") else ids)
        if chunk.embeds is not None:
            field = "embeds"
            Encoder(detached).tensor(chunk.embeds, message.embeds)
        if chunk.audio is not None:
            field = "audio"
            encode_audio(chunk.audio, message.audio)
        if chunk.image is not None:
            field = "image"
            _encode_file(Image, chunk.image, message.image)
        if chunk.video is not None:
            field = "video"
            _encode_file(Video, chunk.video, message.video)
        if chunk.messages:
            field = "messages"
            for each in chunk.messages:
                _encode_message(each, message.messages.add())
        if chunk.data:
            field = "data"
            Encoder(detached).fields(chunk.data, message.data)
        if chunk.finish_reason:
            field = "finish_reason"
            message.finish_reason = chunk.finish_reason
    except TypeError as error:
        raise TypeError(f"Chunk.{field}: {error}") from error
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Chunk.{field}: {error}") from error
    if chunk.segment_end:
        message.segment_end = True
    return message


def encode_audio(audio: Audio | bytes, message: chunk_pb2.Audio) -> None:
    if isinstance(audio, bytes):
        message.file = audio
    elif not isinstance(audio, Audio):
        raise TypeError(f"expected an Audio or a file's bytes, got {type(audio).__name__}")
    elif audio.file and audio.pcm:
        raise ValueError("audio is either a file or PCM, not both")
    elif audio.file or not (audio.pcm or audio.sample_rate):
        message.file = audio.file
    else:
        message.pcm = audio.pcm
        message.sample_rate = audio.sample_rate
        message.channels = audio.channels


def _encode_file(
    kind: type[Image | Video], file: Any, message: chunk_pb2.Image | chunk_pb2.Video
) -> None:
    if isinstance(file, bytes):
        file = kind(file)
    if not isinstance(file, kind):
        expected = "an Image" if kind is Image else "a Video"
        raise TypeError(f"expected {expected} or a file's bytes, got {type(file).__name__}")
    message.data = file.data
    message.mime_type = file.mime_type


def _encode_message(value: dict[str, Any], message: chunk_pb2.Message) -> None:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise TypeError("a message is a dict with a 'role' and a 'content'")
    extra = dict(value)
    message.role = extra.pop("role")
    content, parts = extra.pop("content", None), extra.get("parts")
    if content is None and type(parts) is list and all(type(part) is str for part in parts):
        content = "".join(parts)  # A receiver has taken the media out.
    if has_media(parts):  # As a receiver got it.
        _encode_parts(extra.pop("parts"), message)
        if content is not None and content != message.content:
            raise ValueError(DISAGREES)
    elif isinstance(content, list | tuple):
        _encode_parts(content, message)
    elif content and not isinstance(content, str):
        raise TypeError(f"a message's content is a string or a list, got {type(content).__name__}")
    else:
        message.content = content or ""
    if message.parts and "parts" in extra:
        raise ValueError(PARTS_TWICE)
    Encoder(ordered=True).fields(extra, message.extra)


def _encode_parts(given: Sequence[Any], message: chunk_pb2.Message) -> None:
    parts = [_part(each) for each in given]
    message.content = "".join(part for part in parts if isinstance(part, str))
    for part in parts if has_media(parts) else ():
        encode_part(part, message.parts.add())


def encode_part(part: Part, message: chunk_pb2.Part) -> None:
    if isinstance(part, Image):
        _encode_file(Image, part, message.image)
    elif isinstance(part, Video):
        _encode_file(Video, part, message.video)
    elif isinstance(part, Audio):
        encode_audio(part, message.audio)
    else:
        message.text = part


def _part(given: Any) -> Part:
    if isinstance(given, Part):
        return given
    for name, kind in (("text", str), *KINDS.items()):
        is_tagged = isinstance(given, dict) and given.keys() == {"type", name}
        if is_tagged and given["type"] == name and isinstance(given[name], kind):
            return given[name]
    raise TypeError(
        "a message's part is a string, an Image, an Audio, a Video, or one of them as in "
        f"{{'type': 'image', 'image': Image(...)}}; got {given!r:.80}"
    )


def decode(
    message: chunk_pb2.Chunk,
    attached: Sequence[tensors.Bytes] = (),
    as_torch: bool = False,
    decoder: type[Decoder] = Decoder,
) -> Chunk:
    chunk = Chunk()
    for field, value in message.ListFields():
        name = _FIELD_NAMES[field]
        if name == "token_ids" or name == "to":
            value = value[:]
        elif name in _NESTED:
            value = _NESTED[name](decoder(attached, as_torch), value)
        setattr(chunk, name, value)
    return chunk


def decode_audio(audio: chunk_pb2.Audio) -> Audio:
    return Audio(
        file=audio.file, pcm=audio.pcm, sample_rate=audio.sample_rate, channels=audio.channels or 1
    )


def _decode_message(decoder: Decoder, message: chunk_pb2.Message) -> Message:
    value = {**decoder.fields(message.extra), "role": message.role, "content": message.content}
    if message.parts:
        value["content"] = "".join(part.text for part in message.parts)
        if has_media(parts := [decode_part(decoder, part) for part in message.parts]):
            value["parts"] = parts
    return value


def decode_part(decoder: Decoder, part: chunk_pb2.Part) -> Part:
    kind = kind_of(part)
    return part.text if kind == "text" else _NESTED[kind](decoder, getattr(part, kind))


# Held here, since protobuf makes a field's Python object anew whenever the last has died.
_FIELD_NAMES = {field: field.name for field in chunk_pb2.Chunk.DESCRIPTOR.fields}
_NESTED: dict[str, Any] = {
    "embeds": Decoder.tensor,
    "audio": lambda _, audio: decode_audio(audio),
    "image": lambda _, image: Image(image.data, image.mime_type),
    "video": lambda _, video: Video(video.data, video.mime_type),
    "messages": lambda decoder, messages: [_decode_message(decoder, each) for each in messages],
    "data": lambda decoder, data: decoder.fields(data),
}


def parse(payload: splice.Payload) -> chunk_pb2.Chunk:
    try:
        return chunk_pb2.Chunk.FromString(payload)  # type: ignore[arg-type]
    except DecodeError as error:
        raise _not_a_chunk(error) from None


def parsing(message: chunk_pb2.Chunk, payload: splice.Payload) -> Steps[None]:
    """Into an empty `message`, for a chunk that may have very many fields."""
    try:
        yield from merging(message, payload)
    except DecodeError as error:
        raise _not_a_chunk(error) from None


def _not_a_chunk(error: DecodeError) -> MeshError:
    return invalid(f"the bytes are not a Chunk: {error}")


def outline(payload: splice.Payload) -> chunk_pb2.Chunk:
    """For reading all but the large tensors, which it leaves out."""
    return parse(splice.split(payload)[0])


def load(
    payload: splice.Payload,
    attached: Sequence[tensors.Bytes] = (),
    as_torch: bool = False,
    politely: bool = False,
) -> Chunk:
    """Parses and decodes. `politely` is for a thread, which then lets go of the GIL often."""
    payload, views = splice.split(payload, len(attached) + 1)
    if views:
        # Copies, because a view may be read-only and is seldom aligned.
        attached = [*attached, *(view.copy() for view in views)]
    if not politely:
        return decode(parse(payload), attached, as_torch)
    due = 0.0
    for _ in parsing(message := chunk_pb2.Chunk(), payload):
        if time.perf_counter() > due:
            time.sleep(REST_SECONDS)
            due = time.perf_counter() + REST_SECONDS
    return decode(message, attached, as_torch, PoliteDecoder)


def is_slow_to_load(payload: splice.Payload) -> bool:
    return len(payload) >= MIB or weighing.is_intricate(chunk_pb2.Chunk, payload)


async def load_aside(
    payload: splice.Payload, attached: Sequence[tensors.Bytes] = (), as_torch: bool = False
) -> Chunk:
    """Keeps the event loop free, where `load` would not."""
    if not is_slow_to_load(payload):
        return load(payload, attached, as_torch)
    return await asyncio.to_thread(load, payload, attached, as_torch, politely=True)


def check(message: chunk_pb2.Chunk, attached: Sequence[tensors.Bytes] = ()) -> None:
    for _ in checks(message, attached):
        pass


def select(message: chunk_pb2.Chunk, only: Collection[str]) -> chunk_pb2.Chunk | None:
    """A copy with just those content fields, or None when that leaves nothing to send."""
    present = {field.name: value for field, value in message.ListFields()}
    kept = {name: present[name] for name in CONTENT_FIELDS if name in only and name in present}
    keys = [name.removeprefix("data.") for name in only if name.startswith("data.")]
    if data := {key: message.data[key] for key in keys if key in message.data}:
        kept.setdefault("data", data)
    if not kept and not message.segment_end:
        return None
    return chunk_pb2.Chunk(segment_end=message.segment_end, **kept)


def inline(payload: bytes, detached: Sequence[Any]) -> splice.Payload:
    """Puts detached tensors back into their serialized chunk."""
    if (joined := splice.join(payload, detached)) is not None:
        return joined
    message = parse(payload)
    for tensor in _tensors(message):
        if tensor.attachment:
            tensor.data = tensors.to_bytes(detached[tensor.attachment - 1]).tobytes()
            tensor.attachment = 0
    return message.SerializeToString()


def has_attachments(message: chunk_pb2.Chunk) -> bool:
    return any(tensor.attachment for tensor in _tensors(message))


def _tensors(message: chunk_pb2.Chunk) -> Iterator[chunk_pb2.Tensor]:
    if message.HasField("embeds"):
        yield message.embeds
    yield from tensors_in(message.data.values())
    for each in message.messages:
        yield from tensors_in(each.extra.values())
