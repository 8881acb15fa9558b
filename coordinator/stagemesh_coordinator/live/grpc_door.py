"""LiveService: a live session as one gRPC call."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from stagemesh.errors import MeshError, invalid
from stagemesh.v1.live_pb2 import CallSettings, TalkRequest, TalkResponse
from stagemesh.wire import codec
from stagemesh.wire.values import Decoder
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.grpc_door_events import as_mesh_error, responses
from stagemesh_coordinator.live.grpc_door_settings import merged, settings_of
from stagemesh_coordinator.live.items import MAX_ID_LENGTH, Item, Kind, new_id
from stagemesh_coordinator.live.session import Session
from stagemesh_coordinator.live.sessions import Sessions
from stagemesh_coordinator.tasks.errors import ApiError

_KINDS: dict[str, Kind] = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "result",
}


class LiveService:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    async def talk(self, requests: Any, context: grpc.aio.ServicerContext) -> None:
        first = await context.read()
        if first is grpc.aio.EOF or not first.HasField("start"):
            raise invalid("a call's first message must be `start`", "start")
        headers: Any = context.invocation_metadata() or ()
        start, traceparent = first.start, dict(headers).get("traceparent", "")

        try:
            with self._sessions.open(
                start.model, not start.transcribe_only, traceparent
            ) as session:
                door = _Door(session, context)
                await door.update(start.settings)
                started = TalkResponse.Started(model=session.model)
                session.emit(events.Note(TalkResponse(tag=_tag(first), started=started)))
                if error := await session.serve(door.read(), door.write):
                    raise error
        except ApiError as error:
            raise as_mesh_error(error) from None


class _Door:
    def __init__(self, session: Session, context: grpc.aio.ServicerContext) -> None:
        self._session = session
        self._context = context
        self._writing = asyncio.Lock()
        self._defaults = session.settings
        # All that the caller has set, so that detection comes back on as it was.
        self._chosen = CallSettings()

    async def write(self, event: events.Event) -> None:
        async with self._writing:
            for response in responses(event):
                await self._context.write(response)

    async def read(self) -> None:
        session, context = self._session, self._context
        while (request := await context.read()) is not grpc.aio.EOF:
            tag = ""
            try:
                tag = _tag(request)
                await self._act(request)
                if tag:
                    session.emit(events.Note(TalkResponse(tag=tag, accepted={})))
            except ApiError as error:
                session.emit(events.Problem(error, tag))
            del request  # It may be large, and the next may be long in coming.
            await session.ready()
        # gRPC ends the input of a cancelled call in the same way, but then nothing can be written.
        async with self._writing:
            await context.write(TalkResponse())
        await session.finish()

    async def update(self, change: CallSettings) -> None:
        chosen = merged(self._chosen, change)
        await self._session.check_voice(settings := settings_of(chosen, self._defaults))
        self._session.update(settings)
        self._chosen = chosen

    async def _act(self, request: TalkRequest) -> None:
        session = self._session
        match request.WhichOneof("action"):
            case "audio":
                session.append(codec.decode_audio(request.audio))
            case "update":
                await self.update(request.update)
            case "commit":
                session.commit()
            case "clear":
                session.clear()
            case "add":
                session.add(_item(request.add.item), request.add.previous_item_id or None)
            case "delete":
                session.delete(request.delete.item_id)
            case "truncate":
                session.truncate(request.truncate.item_id, request.truncate.audio_end_ms)
            case "respond":
                once = merged(self._chosen, CallSettings(answer=request.respond.answer))
                reply = settings_of(once, self._defaults).reply
                session.respond(reply, aside=request.respond.aside, tag=request.tag)
            case "cancel":
                session.cancel(request.cancel.answer_id)
            case "interrupt":
                session.interrupt()
            case "start":
                raise ApiError("only the first message may be `start`; use `update`", "start")
            case _:
                raise ApiError("the message has no action that this server knows", "action")


def _tag(request: TalkRequest) -> str:
    if len(request.tag) > MAX_ID_LENGTH:
        raise ApiError(f"'tag' has more than {MAX_ID_LENGTH} characters", "tag")
    return request.tag


def _item(given: TalkRequest.Item) -> Item:
    if (kind := _KINDS.get(given.role)) is None:
        message = f"'item.role' must be one of {', '.join(_KINDS)}, got {given.role!r:.80}"
        raise ApiError(message, "item.role")
    if kind == "assistant" and given.call_id:
        kind = "call"
    if given.call_id and kind not in ("call", "result"):
        raise ApiError("'item.call_id' is only for a call of a tool or its result", "item.call_id")
    if bool(given.name) != (kind == "call"):
        message = "an assistant's item that calls a tool has both 'name' and 'call_id'"
        raise ApiError(f"{message}, and no other has a 'name'", "item.name")
    if not given.content:
        raise ApiError("'item.content' is empty", "item.content")
    if any(part.HasField("video") for part in given.content):
        raise ApiError("a live call takes no video; add its frames as pictures", "item.content")
    try:
        parts = [codec.decode_part(Decoder(), part) for part in given.content]
    except MeshError as error:
        raise ApiError(error.message, "item.content") from None
    return Item(kind, parts, given.id or new_id("item"), call_id=given.call_id, name=given.name)
