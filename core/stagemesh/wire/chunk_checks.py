"""What a chunk from outside the mesh has to pass, so that every stage can decode it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from stagemesh.errors import MeshError, invalid
from stagemesh.pacing import Steps
from stagemesh.v1 import chunk_pb2
from stagemesh.wire import tensors
from stagemesh.wire.values import checked_data, values_in

DISAGREES = "a message's `content` is not the text of its `parts`; change both, or give only one"
PARTS_TWICE = "a message with media cannot have another key named `parts`"


def checks(message: chunk_pb2.Chunk, attached: Sequence[tensors.Bytes] = ()) -> Steps[None]:
    """Refuses a chunk that no stage could use."""
    named: set[int] = set()
    field = "embeds"
    try:
        if message.HasField("embeds"):
            yield from _tensor_checks([message.embeds], attached, named)
        field = "data"
        if message.data:
            yield from _tensor_checks(values_in(message.data.values()), attached, named)
        field = "audio"
        if message.HasField("audio"):
            _check_audio(message.audio)
        field = "messages"
        for each in message.messages or ():
            yield from _tensor_checks(values_in(each.extra.values()), attached, named)
            yield from _part_checks(each)
            yield
    except MeshError as error:
        error.param = field
        raise


def _tensor_checks(
    found: Iterable[chunk_pb2.Tensor | None], attached: Sequence[tensors.Bytes], named: set[int]
) -> Steps[None]:
    for tensor in found:
        if tensor is not None:
            checked_data(tensor, attached)
            if tensor.attachment and tensor.attachment in named:
                raise invalid("a tensor names another tensor's attachment")
            named.add(tensor.attachment)
        yield


def _part_checks(message: chunk_pb2.Message) -> Steps[None]:
    texts = []
    for part in message.parts:
        if kind_of(part) != "text" and "parts" in message.extra:
            raise invalid(PARTS_TWICE)
        _check_audio(part.audio)
        texts.append(part.text)
        yield
    if texts and message.content not in ("", "".join(texts)):
        raise invalid(DISAGREES)


def kind_of(part: chunk_pb2.Part) -> str:
    if (kind := part.WhichOneof("kind")) is None:
        raise invalid("a message's part has no text, image, audio or video")
    return kind


def _check_audio(audio: chunk_pb2.Audio) -> None:
    if audio.WhichOneof("content") == "pcm" and not audio.sample_rate:
        raise invalid("PCM audio needs its sample_rate")
