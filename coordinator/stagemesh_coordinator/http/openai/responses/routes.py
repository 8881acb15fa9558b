"""Makes, fetches and deletes responses."""

from __future__ import annotations

import time
from typing import Any

from aiohttp import web

from stagemesh.chunk import Chunk
from stagemesh_coordinator.http.body import read_json
from stagemesh_coordinator.http.messages import read_video_options
from stagemesh_coordinator.http.openai.responses import reading
from stagemesh_coordinator.http.openai.responses.store import Json, Store
from stagemesh_coordinator.http.openai.responses.writing import Writer
from stagemesh_coordinator.http.stream import EVENTS, Stream, whole
from stagemesh_coordinator.http.templates import quoted
from stagemesh_coordinator.tasks.bulk import gently, on_thread
from stagemesh_coordinator.tasks.choices import Choices
from stagemesh_coordinator.tasks.errors import in_clients_words, unsupported
from stagemesh_coordinator.tasks.exchange import Exchange
from stagemesh_coordinator.tasks.gateway import Gateway
from stagemesh_coordinator.tasks.generation import generation_params
from stagemesh_coordinator.tasks.message import Message
from stagemesh_coordinator.tasks.options import Params


async def create(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    fields = await read_json(request)
    caller = gateway.caller(request, fields, "resp", "chat")
    store = Store(gateway.responses, caller.account.counter())
    exchange = Exchange(caller.roles, spoken=False)
    streamed = fields.take("stream", bool, False)
    instructions = fields.take("instructions", str, None)
    previous = fields.take("previous_response_id", str, None) or None
    names = dict(reading.NAMES)

    def read() -> tuple[list[Any], list[Message], Json, Params]:
        items = reading.read_items(fields, store)
        messages = reading.as_messages(instructions, store.history(previous), items)
        settings = reading.take_settings(fields)
        read_video_options(fields, names)
        with in_clients_words(names, "input"):
            return items, messages, settings, generation_params(fields, exchange.role, names)

    is_plain = previous is None and not reading.may_have_references(fields)
    items, messages, settings, params = await (
        gently(read, fields.rest) if is_plain else on_thread(read)
    )
    head = {
        "id": caller.id.replace("-", "_"),  # Clients tell a response's id by its "resp_".
        "object": "response",
        "created_at": int(time.time()),
        "model": caller.roles.pipeline.name,
        "instructions": instructions,
        "previous_response_id": previous,
    }
    choices, writer = Choices(params), Writer(head | settings)
    token_event, token = None, ""

    async def receive(chunks: list[Chunk]) -> None:
        for piece in map(choices.add, chunks):
            if not piece.index:
                writer.add(piece)
        events = writer.events()
        if streamed and events:
            is_first = not events[0]["sequence_number"]  # They repeat the settings.
            await (stream.send_large(events) if is_first else stream.send(*events))

    def take_text(text: str) -> bool:
        nonlocal token_event, token
        if writer.text_event is None or (streamed and not stream.has_room):
            return False
        number = writer.add_text(text)
        if streamed:
            if token_event is not writer.text_event:
                token_event, token = writer.text_event, stream.template(writer.text_event)
            stream.send_at_once(token % (number, quoted(text)))
        return True

    async with Stream(request, EVENTS, caller.headers, writer.failure) as stream:
        with in_clients_words(names, "input"):
            (summary,) = await exchange.run(
                caller, messages, params, receive, holds=True, take_text=take_text
            )
        usage = choices.usage(summary, exchange.role)
        cached = choices.cached_tokens(summary, exchange.role)
        writer.finish(choices[0].reason == "length", usage, cached, choices.reasoning_tokens)
        if settings["store"]:  # Before the client hears of the end, and asks for more.
            await store.put(writer.response, items)
        if not streamed:
            return await whole(writer.response, caller.headers)
        await stream.send_large(writer.events())
    return stream.response


async def retrieve(gateway: Gateway, request: web.Request) -> web.Response:
    if request.query.get("stream", "").lower() == "true":
        raise unsupported("stream", "a stored response comes whole")
    return web.json_response(text=Store(gateway.responses).response(request.match_info["id"]))


async def delete(gateway: Gateway, request: web.Request) -> web.Response:
    Store(gateway.responses).delete(id := request.match_info["id"])
    return web.json_response({"id": id, "object": "response", "deleted": True})


ROUTES = [
    ("POST", "/v1/responses", create),
    ("GET", "/v1/responses/{id}", retrieve),
    ("DELETE", "/v1/responses/{id}", delete),
]
