"""A session's events, as a gRPC caller gets them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from stagemesh.errors import MeshError
from stagemesh.limits import MIB
from stagemesh.v1.live_pb2 import TalkResponse
from stagemesh.wire.status import to_failure
from stagemesh_coordinator.live import events
from stagemesh_coordinator.tasks.errors import ApiError

# By default a client refuses a message of over 4 MiB.
_PIECE_BYTES = 1 * MIB
_PIECE_CHARACTERS = _PIECE_BYTES // 4


def as_mesh_error(error: ApiError) -> MeshError:
    return MeshError(error.grpc_code, error.message, "", error.param or "", error.retry_after)


def responses(event: events.Event) -> Iterator[TalkResponse]:
    """None for an event that would only repeat another, or what the caller sent."""
    match event:
        case events.Speech(answer_id, item_id, audio):
            for at in range(0, len(audio.pcm), _PIECE_BYTES):
                pcm = audio.pcm[at : at + _PIECE_BYTES]
                piece = {"pcm": pcm, "sample_rate": audio.sample_rate, "channels": 1}
                yield _response("audio", answer_id=answer_id, item_id=item_id, audio=piece)
        case events.Text(answer_id, item_id, text):
            for at in range(0, len(text), _PIECE_CHARACTERS):
                words = text[at : at + _PIECE_CHARACTERS]
                yield _response("text", answer_id=answer_id, item_id=item_id, text=words)
        case events.Note(message):
            yield message
        case events.Problem(error, tag):
            yield _response("problem", tag, error=_error(error))
        case events.SpeechStarted(item_id, ms):
            yield _response("speech_started", item_id=item_id, ms=ms)
        case events.SpeechStopped(item_id, ms):
            yield _response("speech_stopped", item_id=item_id, ms=ms)
        case events.TimedOut(item_id, end_ms=ms):
            yield _response("timed_out", item_id=item_id, ms=ms)
        case events.ItemAdded(item, answer_id=""):
            yield _response("item_added", item_id=item.id)
        case events.Transcribed(item_id, index, text, error=failure):
            yield _response(
                "transcript", item_id=item_id, part=index, text=text, error=_error(failure)
            )
        case events.AnswerStarted(answer_id, tag=tag):
            yield _response("answer_started", tag, answer_id=answer_id)
        case events.ItemDone(item, answer_id=answer_id) if answer_id and item.kind == "call":
            call = {"call_id": item.call_id, "name": item.name, "arguments": item.text}
            yield _response("tool_call", None, answer_id=answer_id, item_id=item.id, **call)
        case events.AnswerEnded(answer_id, status, reason, usage=usage, error=failure):
            ending = {"status": status, "reason": reason, "error": _error(failure)}
            yield _response("answer_ended", answer_id=answer_id, **ending, **asdict(usage))
        case events.Truncated(item_id, ms, text):
            yield _response("truncated", item_id=item_id, ms=ms, text=text)


def _response(kind: str, tag: Any = None, /, **fields: Any) -> TalkResponse:
    return TalkResponse(tag=tag, **{kind: fields})


def _error(error: ApiError | None) -> TalkResponse.Error | None:
    if error is None:
        return None
    clipped = to_failure(as_mesh_error(error))
    return TalkResponse.Error(code=clipped.code, message=clipped.message, param=clipped.param)
