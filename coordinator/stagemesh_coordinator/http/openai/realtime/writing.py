"""Turns the session's events into the protocol's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from stagemesh.media import Audio
from stagemesh_coordinator.http.openai.realtime.answering import Answering, Json
from stagemesh_coordinator.http.openai.realtime.items import shown_item, whole_item
from stagemesh_coordinator.http.openai.realtime.line import event_template
from stagemesh_coordinator.http.openai.realtime.setup import Setup
from stagemesh_coordinator.http.templates import HOLE
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.items import Item, new_id
from stagemesh_coordinator.tasks.errors import ApiError

OUTPUT_CLEARED = "output_audio_buffer.cleared"
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
# A stage may give a minute of speech at once, and many clients refuse a frame of over 1 MiB.
_DELTA_BYTES = 48_000


@dataclass(frozen=True)
class Asked:
    """What a `response.create` wanted."""

    answering: Answering
    metadata: Json | None = None


class Writer:
    def __init__(self, setup: Setup) -> None:
        # As of the last `session.updated` that was written, which may be behind the session.
        self._setup = setup
        self._conversation_id = new_id("conv")
        self._responses: dict[str, _Response] = {}
        self._last_response_id = self._last_turn_id = ""

    async def render(self, event: events.Event) -> list[Json]:
        match event:
            case events.Speech():
                return await self._responses[event.answer_id].speech(event.item_id, event.audio)
            case events.Text():
                return [self._responses[event.answer_id].text(event.item_id, event.text)]
            case events.AnswerStarted():
                return [self._start(event)]
            case events.AnswerEnded():
                return [self._responses.pop(event.answer_id).done(event)]
            case events.ItemAdded(answer_id="") | events.ItemDone(answer_id=""):
                # A turn's words follow as events, and LiveKit would have them twice.
                is_turn = event.item.id == self._last_turn_id
                return [_placed(event, replace(event.item, words={}) if is_turn else event.item)]
            case events.ItemAdded():
                return self._responses[event.answer_id].item_added(event)
            case events.ItemDone():
                return await self._responses[event.answer_id].item_done(event)
            case events.Transcribed():
                return _transcribed(event)
            case events.Note():
                return await self._noted(event.message)
            case events.Problem():
                return [error_event(event.error, event.tag)]
            case events.SpeechStarted():
                return [_of_buffer("speech_started", event.item_id, audio_start_ms=event.ms)]
            case events.SpeechStopped():
                return [_of_buffer("speech_stopped", event.item_id, audio_end_ms=event.ms)]
            case events.TimedOut():
                times = {"audio_start_ms": event.start_ms, "audio_end_ms": event.end_ms}
                return [_of_buffer("timeout_triggered", event.item_id, **times)]
            case events.Committed():
                self._last_turn_id = event.item_id
                return [_of_buffer("committed", event.item_id, previous_item_id=event.after)]
            case events.Deleted():
                return [{"type": "conversation.item.deleted", "item_id": event.item_id}]
            case events.Truncated():
                # Also our own cut, as OpenAI sends over WebRTC. Pipecat and LiveKit pass over it,
                # and OpenAI's Agents SDK reads the item again.
                cut = {"item_id": event.item_id, "content_index": 0, "audio_end_ms": event.ms}
                return [{"type": "conversation.item.truncated", **cut}]

    def text_template(self, event: events.Text) -> str:
        """What `render` would give, for the line to fill in."""
        response = self._responses[event.answer_id]
        if not response.text_template:
            response.text_template = event_template(response.text(event.item_id, HOLE))
        return response.text_template

    def _start(self, event: events.AnswerStarted) -> Json:
        assert self._setup.answering is not None
        asked = event.tag or Asked(replace(self._setup.answering, spoken=event.reply.spoken))
        conversation_id = None if event.aside else self._conversation_id
        if conversation_id:
            self._last_response_id = event.answer_id
        response = _Response(event.answer_id, asked, conversation_id)
        self._responses[event.answer_id] = response
        return {"type": "response.created", "response": response.shown()}

    async def _noted(self, note: Setup | Item | str | None) -> list[Json]:
        if isinstance(note, Setup):
            self._setup = note
            return [{"type": "session.updated", "session": note.shown()}]
        if isinstance(note, Item):
            item = await whole_item(note, self._setup.format)
            return [{"type": "conversation.item.retrieved", "item": item}]
        if note == OUTPUT_CLEARED:
            return [{"type": note, "response_id": self._last_response_id}]
        return [{"type": note}] if note else []


class _Response:
    def __init__(self, id: str, asked: Asked, conversation_id: str | None) -> None:
        self._id, self._conversation_id = id, conversation_id
        self._answering, self._metadata = asked.answering, asked.metadata
        self._spoken = asked.answering.spoken
        self._sound = asked.answering.format.resampler()
        self._index = -1
        self.text_template = ""  # of the item that was added last
        # Why the sound cannot be sent, which the session does not know.
        self._error: ApiError | None = None

    def shown(self) -> Json:
        answering = self._answering
        return {
            "id": self._id,
            "object": "realtime.response",
            "status": "in_progress",
            "status_details": None,
            "output": [],
            "conversation_id": self._conversation_id,
            "output_modalities": answering.modalities,
            "max_output_tokens": answering.max_output_tokens,
            "audio": {"output": {"format": answering.format.shown(), "voice": answering.voice}},
            "usage": None,
            "metadata": self._metadata,
        }

    def item_added(self, event: events.ItemAdded) -> list[Json]:
        self._index += 1
        self.text_template = ""
        item = event.item
        sent = [self._of_item("output_item.added", item=shown_item(item))]
        sent += [_placed(event, item)] if self._conversation_id else []
        if item.kind == "assistant":
            sent.append(self._of_part("content_part.added", item.id, part=self._part("")))
        return sent

    def text(self, item_id: str, text: str) -> Json:
        kind = "output_audio_transcript" if self._spoken else "output_text"
        return self._of_part(f"{kind}.delta", item_id, delta=text)

    async def speech(self, item_id: str, audio: Audio) -> list[Json]:
        try:
            return [] if self._error else self._deltas(item_id, await self._sound.add([audio]))
        except ApiError as error:
            self._error = error
            return []

    async def item_done(self, event: events.ItemDone) -> list[Json]:
        item = event.item
        if item.kind == "call":
            call, kind = {"item_id": item.id, "call_id": item.call_id}, "function_call_arguments"
            sent = [
                self._of_item(f"{kind}.delta", delta=item.text, **call),
                self._of_item(f"{kind}.done", name=item.name, arguments=item.text, **call),
            ]
        elif self._spoken:
            # The resampler's last millisecond would restart a player that was interrupted.
            has_more = item.status == "completed" and not self._error
            sent = [
                *self._deltas(item.id, await self._sound.end() if has_more else b""),
                self._of_part("output_audio.done", item.id),
                self._of_part("output_audio_transcript.done", item.id, transcript=item.text),
            ]
        else:
            sent = [self._of_part("output_text.done", item.id, text=item.text)]
        if item.kind == "assistant":
            sent.append(self._of_part("content_part.done", item.id, part=self._part(item.text)))
        sent.append(self._of_item("output_item.done", item=shown_item(item)))
        return [*sent, _placed(event, item)] if self._conversation_id else sent

    def done(self, event: events.AnswerEnded) -> Json:
        status, details, usage = event.status, None, event.usage
        if error := event.error or self._error:
            body = {name: error.body()["error"][name] for name in ("type", "code", "message")}
            status, details = "failed", {"type": "failed", "error": body}
        elif status != "completed":
            details = {"type": status, "reason": event.reason}
        response = self.shown() | {
            "status": status,
            "status_details": details,
            "output": list(map(shown_item, event.items)),
            "usage": {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "total_tokens": usage.input_tokens + usage.output_tokens,
                "input_token_details": {"cached_tokens": usage.cached_tokens},
                "output_token_details": {},
            },
        }
        return {"type": "response.done", "response": response}

    def _deltas(self, item_id: str, pcm: bytes) -> list[Json]:
        pieces = (pcm[at : at + _DELTA_BYTES] for at in range(0, len(pcm), _DELTA_BYTES))
        encode = self._answering.format.encode
        return [self._of_part("output_audio.delta", item_id, delta=encode(each)) for each in pieces]

    def _part(self, text: str) -> Json:
        if self._spoken:
            return {"type": "audio", "transcript": text}
        return {"type": "text", "text": text}

    def _of_item(self, kind: str, **fields: Any) -> Json:
        place = {"response_id": self._id, "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}

    def _of_part(self, kind: str, item_id: str, **fields: Any) -> Json:
        return self._of_item(kind, item_id=item_id, content_index=0, **fields)


def error_event(error: ApiError, event_id: str | None) -> Json:
    body = error.body()["error"] | {"event_id": event_id}
    if error.param == "turn_detection":  # Found only once there is sound for the detector.
        body["param"] = "session.audio.input.turn_detection"
    return {"type": "error", "error": body}


def _of_buffer(kind: str, item_id: str, **fields: Any) -> Json:
    return {"type": f"input_audio_buffer.{kind}", "item_id": item_id, **fields}


def _placed(event: events.ItemAdded | events.ItemDone, item: Item) -> Json:
    kind = "added" if isinstance(event, events.ItemAdded) else "done"
    fields = {"previous_item_id": event.after, "item": shown_item(item)}
    return {"type": f"conversation.item.{kind}", **fields}


def _transcribed(event: events.Transcribed) -> list[Json]:
    place = {"item_id": event.item_id, "content_index": event.index}
    if event.error:
        return [{"type": f"{_TRANSCRIPTION}.failed", **place, **event.error.body()}]
    delta = {"type": f"{_TRANSCRIPTION}.delta", **place, "delta": event.text}
    usage = {"type": "duration", "seconds": event.seconds}
    done = {"type": f"{_TRANSCRIPTION}.completed", **place, "transcript": event.text}
    return [delta, done | {"usage": usage}] if event.text else [done | {"usage": usage}]
