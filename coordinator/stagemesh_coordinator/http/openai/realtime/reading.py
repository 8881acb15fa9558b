"""Turns a client's events into calls of the session."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from stagemesh.budget import Hold
from stagemesh.errors import MeshError
from stagemesh_coordinator.http.body import json_fields
from stagemesh_coordinator.http.messages import check_count
from stagemesh_coordinator.http.openai.realtime.answering import Answering, Json, refuse_typos
from stagemesh_coordinator.http.openai.realtime.items import read_item
from stagemesh_coordinator.http.openai.realtime.setup import Setup
from stagemesh_coordinator.http.openai.realtime.unknown import refuse_unknown
from stagemesh_coordinator.http.openai.realtime.writing import OUTPUT_CLEARED, Asked
from stagemesh_coordinator.live.events import Note, Problem
from stagemesh_coordinator.live.items import Item
from stagemesh_coordinator.live.session import Session
from stagemesh_coordinator.tasks.bulk import gently
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.json_limits import one_document
from stagemesh_coordinator.tasks.spelling import sendable

log = logging.getLogger(__name__)

# OpenAI's limits, for what is sent back as it came.
_MAX_LABEL = 512
_MAX_METADATA = 16
_MAX_MESSAGE = 1000


class Reader:
    def __init__(
        self, session: Session, setup: Setup, is_other_model: Callable[[str], bool]
    ) -> None:
        self._session, self._setup, self._is_other_model = session, setup, is_other_model

    async def read(self, frame: str | bytes, hold: Hold) -> None:
        """A refused event changes nothing, and is answered by an error."""
        event_id = None
        try:
            if not isinstance(frame, str):
                raise ApiError("an event is a text frame of JSON, with its sound as base64")
            with one_document():
                event = await json_fields(frame, "the event", hold)
                if len(given := event.take("event_id", str, "")) > _MAX_LABEL:
                    raise ApiError(f"'event_id' is over {_MAX_LABEL} characters", "event_id")
                event_id = given or None
                handle, names = _EVENTS[event.choice("type", _EVENTS)]
                refuse_unknown(event, "type", "event_id", *names)
                await handle(self, event)
        except MeshError:  # There is no room for it, which ends the session.
            raise
        except ApiError as error:
            self._refuse(error, event_id)
        except Exception:
            log.exception("a realtime event failed")
            self._refuse(ApiError("the server failed; its log has the cause", status=500), event_id)

    def _refuse(self, error: ApiError, event_id: str | None) -> None:
        # A new one, since a traceback would keep the whole event until the client reads this.
        # So would a path that is made of the client's own long names.
        param = error.param and error.param[:_MAX_LABEL]
        error = ApiError(error.message[:_MAX_MESSAGE], param, error.status, error.code)
        self._session.emit(Problem(error, event_id))

    async def _update(self, event: BodyFields) -> None:
        given = event.take("session", dict)
        setup = await gently(lambda: self._setup.changed(given, self._is_other_model), given)
        with setup.naming("session"):
            await self._session.check_voice(settings := setup.settings())
            self._session.update(settings)
        self._setup = setup
        self._session.emit(Note(setup, setup.size))

    async def _append(self, event: BodyFields) -> None:
        text = event.take("audio", str)
        self._session.append(await gently(lambda: self._setup.format.decode(text, "audio"), text))

    async def _commit(self, _: BodyFields) -> None:
        self._session.commit()

    async def _clear(self, _: BodyFields) -> None:
        self._session.clear()
        self._session.emit(Note("input_audio_buffer.cleared"))

    async def _interrupt(self, _: BodyFields) -> None:
        self._session.interrupt()
        self._session.emit(Note(OUTPUT_CLEARED))

    async def _create(self, event: BodyFields) -> None:
        item = await gently(lambda: read_item(event.child("item"), self._setup.format), event.rest)
        self._session.add(item, event.take("previous_item_id", str, None))

    async def _retrieve(self, event: BodyFields) -> None:
        item = self._session.get(event.take("item_id", str))
        self._session.emit(Note(item, item.size))

    async def _delete(self, event: BodyFields) -> None:
        self._session.delete(event.take("item_id", str))

    async def _truncate(self, event: BodyFields) -> None:
        if event.take("content_index", int, 0):
            raise ApiError("'content_index' must be 0: an answer has one part", "content_index")
        ms = sendable(event.take("audio_end_ms", int), "audio_end_ms")
        self._session.truncate(event.take("item_id", str), ms)

    async def _cancel(self, event: BodyFields) -> None:
        self._session.cancel(event.take("response_id", str, ""))

    async def _respond(self, event: BodyFields) -> None:
        if self._setup.type != "realtime" or not (usual := self._setup.answering):
            raise unsupported("type", "a transcription session gives no responses")
        given = event.take("response", dict, {})
        setup, tag, items, aside = await gently(lambda: self._wish(given, usual), given)
        with setup.naming("response"):
            self._session.respond(tag.answering.reply(), items=items, aside=aside, tag=tag)
        # What the tag holds counts as unread output.
        self._session.emit(Note(None, setup.size))

    def _wish(
        self, given: Json, usual: Answering
    ) -> tuple[Setup, Asked, list[Item | str] | None, bool]:
        fields = BodyFields(given, "response")
        aside = fields.choice("conversation", ("auto", "none"), "auto") == "none"
        items, metadata = self._input(fields), _metadata(fields)
        audio = fields.child("audio", {})
        output = audio.child("output", {})
        refuse_unknown(audio, "output")
        refuse_typos(fields, "conversation", "input", "metadata")
        answering = usual.changed(fields, output, given)
        setup = replace(self._setup, answering=answering).checked("response")
        return setup, Asked(answering, metadata), items, aside

    def _input(self, fields: BodyFields) -> list[Item | str] | None:
        if "input" not in fields.rest:
            return None
        if isinstance(given := fields.rest["input"], list):
            check_count(given, fields.path("input"))
        return [
            each.take("id", str)
            if each.rest.get("type") == "item_reference"
            else read_item(each, self._setup.format)
            for each in fields.children("input")
        ]


def _metadata(fields: BodyFields) -> Json | None:
    metadata, path = fields.take("metadata", dict, None), fields.path("metadata")
    texts = [each for pair in (metadata or {}).items() for each in pair]
    fits = all(isinstance(each, str) and len(each) <= _MAX_LABEL for each in texts)
    if not fits or len(metadata or {}) > _MAX_METADATA:
        limits = f"{_MAX_METADATA} strings of at most {_MAX_LABEL} characters"
        raise ApiError(f"'{path}' must have at most {limits}", path)
    return metadata


# Each event's handler, and its fields beside `type` and `event_id`.
_EVENTS = {
    "session.update": (Reader._update, ["session"]),
    "input_audio_buffer.append": (Reader._append, ["audio"]),
    "input_audio_buffer.commit": (Reader._commit, []),
    "input_audio_buffer.clear": (Reader._clear, []),
    "output_audio_buffer.clear": (Reader._interrupt, []),
    "conversation.item.create": (Reader._create, ["item", "previous_item_id"]),
    "conversation.item.retrieve": (Reader._retrieve, ["item_id"]),
    "conversation.item.truncate": (Reader._truncate, ["item_id", "content_index", "audio_end_ms"]),
    "conversation.item.delete": (Reader._delete, ["item_id"]),
    "response.create": (Reader._respond, ["response"]),
    "response.cancel": (Reader._cancel, ["response_id"]),
}
