"""What the two clients' live calls share: the messages to send, and the events to read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar, Unpack

import grpc

from stagemesh.chunk import Part
from stagemesh.client.messages import Params, add_params
from stagemesh.errors import MeshError, invalid, unknown_name
from stagemesh.media import Audio
from stagemesh.v1.live_pb2 import AnswerSettings, CallSettings, TalkRequest, TalkResponse
from stagemesh.v1.stage_pb2 import Failure
from stagemesh.wire import codec
from stagemesh.wire.status import from_failure
from stagemesh.wire.values import Encoder

# None, or something to await.
Sent = TypeVar("Sent")


class Answering(TypedDict, total=False):
    instructions: str
    spoken: bool
    voice: str
    speed: float
    tools: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]
    params: Params


class Settings(Answering, total=False):
    turn_detection: bool | Mapping[str, Any]
    transcription: bool | Mapping[str, Any]
    retention: float


@dataclass(frozen=True, slots=True, repr=False)
class Event:
    """`kind` is the event's name in live.proto. A field that this kind does not have is empty."""

    kind: str
    tag: str = ""
    model: str = ""
    item_id: str = ""
    answer_id: str = ""
    text: str = ""
    audio: Audio | None = None
    ms: int = 0
    part: int = 0
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    status: str = ""
    reason: str = ""
    error: MeshError | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def __repr__(self) -> str:
        values = ((name, getattr(self, name)) for name in self.__dataclass_fields__)
        return f"Event({', '.join(f'{name}={value!r}' for name, value in values if value)})"


def event_of(response: TalkResponse) -> Event | None:
    """None for an event of a later release."""
    if (kind := response.WhichOneof("event")) is None:
        return None
    fields = {field.name: value for field, value in getattr(response, kind).ListFields()}
    if "audio" in fields:
        fields["audio"] = codec.decode_audio(fields["audio"])
    if (error := fields.get("error")) is not None:
        failure = Failure(code=error.code, message=error.message, param=error.param)
        fields["error"] = from_failure(failure)
    return Event(kind, response.tag, **fields)


def opening(model: str, transcribe_only: bool, settings: Settings) -> TalkRequest:
    start = {"model": model, "transcribe_only": transcribe_only, "settings": _settings(settings)}
    return _request("start", "", start)


class Actions(Generic[Sent]):
    """What a caller may do. What the server refuses comes back as a "problem" event.

    With a `tag`, that event has it, and so does the "accepted" event that comes otherwise.
    """

    def __init__(self, call: Any) -> None:
        self._call = call
        self._has_hung_up = False

    def send(self, audio: Audio, *, tag: str = "") -> Sent:
        """The microphone's next sound, as mono PCM. Waits while the server is far behind."""
        if not isinstance(audio, Audio) or audio.file:
            raise invalid("send() takes an Audio of PCM; give a file or text to add()", "audio")
        request = TalkRequest(tag=tag)
        with _named("audio"):
            codec.encode_audio(audio, request.audio)
        return self._put(request)

    def update(self, *, tag: str = "", **settings: Unpack[Settings]) -> Sent:
        """Changes the settings that are given. In `options` and `params`, None removes a name."""
        return self._put(_request("update", tag, _settings(settings)))

    def commit(self, *, tag: str = "") -> Sent:
        """Ends the turn now. It starts no answer."""
        return self._put(_request("commit", tag, {}))

    def clear(self, *, tag: str = "") -> Sent:
        """Drops the sound that is not yet a turn."""
        return self._put(_request("clear", tag, {}))

    def add(
        self,
        *content: Part,
        role: str = "user",
        item_id: str = "",
        previous_item_id: str = "",
        call_id: str = "",
        name: str = "",
        tag: str = "",
    ) -> Sent:
        """Adds text, pictures and recordings, or a tool's result. It starts no answer."""
        item = {"id": item_id, "role": role, "call_id": call_id, "name": name}
        request = _request("add", tag, {"item": item, "previous_item_id": previous_item_id})
        for part in content:
            if not isinstance(part, Part):
                message = f"content is strings, Images and Audios, got {type(part).__name__}"
                raise invalid(message, "content")
            with _named("content"):
                codec.encode_part(part, request.add.item.content.add())
        return self._put(request)

    def delete(self, item_id: str, *, tag: str = "") -> Sent:
        return self._put(_request("delete", tag, {"item_id": item_id}))

    def truncate(self, item_id: str, ms: int, *, tag: str = "") -> Sent:
        """Says how much of a spoken answer was played, so that only those words are kept."""
        return self._put(_request("truncate", tag, {"item_id": item_id, "audio_end_ms": ms}))

    def respond(self, *, aside: bool = False, tag: str = "", **settings: Unpack[Answering]) -> Sent:
        """Starts an answer, with settings of its own. An aside stays out of the conversation."""
        _check_names(settings, Answering)
        return self._put(_request("respond", tag, {"answer": _answer(settings), "aside": aside}))

    def cancel_answer(self, answer_id: str = "", *, tag: str = "") -> Sent:
        """Ends one running answer. With no id, the one that is not an aside."""
        return self._put(_request("cancel", tag, {"answer_id": answer_id}))

    def interrupt(self, *, tag: str = "") -> Sent:
        """Does what speech over an answer does, if one is being made or played."""
        return self._put(_request("interrupt", tag, {}))

    def finish(self) -> Sent:
        """Sends no more. An open turn ends, and the events end after its answer."""
        return self._put(None)

    def hang_up(self) -> None:
        """Stops all the call's work at once, and ends the iteration."""
        self._has_hung_up = True
        self._call.cancel()

    def _put(self, request: TalkRequest | None) -> Sent:
        raise NotImplementedError

    def _why_closed(self, failure: MeshError | None) -> MeshError:
        if failure is not None and not self._has_hung_up:
            return failure
        how = "hung up" if self._has_hung_up else "finished"
        return MeshError(grpc.StatusCode.FAILED_PRECONDITION, f"the call was {how}")


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise invalid(f"{name}: {error}", name) from error


def _request(action: str, tag: str, detail: Any) -> TalkRequest:
    with _named(action):
        return TalkRequest(tag=tag, **{action: detail})


def _check_names(given: Mapping[str, Any], kind: Any) -> None:
    for name in given:
        if name not in kind.__annotations__:
            raise invalid(unknown_name("setting", name, kind.__annotations__), name)


def _settings(given: Settings) -> CallSettings:
    _check_names(given, Settings)
    with _named("retention"):
        settings = CallSettings(answer=_answer(given), retention=given.get("retention"))
    if (detection := given.get("turn_detection")) is not None:
        with _named("turn_detection"):
            fields = {"enabled": detection is not False, **_details(detection)}
            settings.turn_detection.CopyFrom(CallSettings.TurnDetection(**fields))
    if (transcription := given.get("transcription")) is not None:
        with _named("transcription"):
            settings.transcription.enabled = transcription is not False
            Encoder(ordered=True).fields(_details(transcription), settings.transcription.options)
    return settings


def _details(given: bool | Mapping[str, Any]) -> Mapping[str, Any]:
    return {} if isinstance(given, bool) else given


def _answer(given: Mapping[str, Any]) -> AnswerSettings:
    answer = AnswerSettings()
    for name, value in given.items():
        with _named(name):
            if name in ("instructions", "spoken", "voice", "speed"):
                answer.MergeFrom(AnswerSettings(**{name: value}))
            elif name == "tools":
                Encoder(ordered=True).fields({name: value}, answer.options)
            elif name == "options":
                Encoder(ordered=True).fields(value or {}, answer.options)
            elif name == "params":
                add_params(value or {}, answer.params)
    return answer
