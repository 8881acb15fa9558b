"""The WebSocket: who may open it, and how it ends."""

from __future__ import annotations

import contextlib
import logging
import sys
from typing import Any
from urllib.parse import unquote

from aiohttp import WSCloseCode, hdrs, web

from stagemesh.wire.security import is_authorized
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.http.openai.realtime.line import Line
from stagemesh_coordinator.http.openai.realtime.reading import Reader
from stagemesh_coordinator.http.openai.realtime.setup import Setup
from stagemesh_coordinator.http.openai.realtime.writing import Writer, error_event
from stagemesh_coordinator.live.events import Event, Text
from stagemesh_coordinator.live.session import Session
from stagemesh_coordinator.live.sessions import Sessions
from stagemesh_coordinator.mesh.choosing import named
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Gateway

log = logging.getLogger(__name__)

PATH = "/v1/realtime"
# A client is pinged after this much quiet, and has half as long again to answer.
HEARTBEAT_SECONDS = 20.0
_PROTOCOL = "realtime"
_KEY = "openai-insecure-api-key."
# How a client asks for the beta protocol: by this header, or in a browser by the subprotocol.
_BETA_HEADER, _BETA, _BETA_PROTOCOL = "OpenAI-Beta", "realtime=v1", "openai-beta.realtime-v1"
_MAX_REASON_BYTES = 123
_CLOSE_CODES = {
    429: WSCloseCode.TRY_AGAIN_LATER,
    500: WSCloseCode.INTERNAL_ERROR,
    503: WSCloseCode.TRY_AGAIN_LATER,
    504: WSCloseCode.OK,
}


def key_from_subprotocol(tokens: tuple[str, ...]) -> Any:
    """A browser cannot set headers. The key becomes one here, before the server checks it."""

    @web.middleware
    async def move_key(request: web.Request, handler: Any) -> web.StreamResponse:
        if request.path != PATH or hdrs.SEC_WEBSOCKET_PROTOCOL not in request.headers:
            return await handler(request)
        headers = request.headers.copy()
        offered = ",".join(headers.popall(hdrs.SEC_WEBSOCKET_PROTOCOL)).split(",")
        offered = [each.strip() for each in offered]
        # Nothing else is left, since aiohttp logs the subprotocols that it does not know.
        if _PROTOCOL in offered:
            headers[hdrs.SEC_WEBSOCKET_PROTOCOL] = _PROTOCOL
        if _BETA_PROTOCOL in offered:
            headers[_BETA_HEADER] = _BETA
        key = next((each.removeprefix(_KEY) for each in offered if each.startswith(_KEY)), "")
        # A subprotocol cannot hold "=", "/" or a space, so a key may be percent-encoded.
        for header in (f"Bearer {key}", f"Bearer {unquote(key)}"):
            if is_authorized(header, tokens):
                headers[hdrs.AUTHORIZATION] = header
        # `clone` fails on bytes that are not UTF-8, which a cookie may have.
        cleaned = [(name, each.encode(errors="replace").decode()) for name, each in headers.items()]
        return await handler(request.clone(headers=cleaned))

    return move_key


async def connect(gateway: Gateway, sessions: Sessions, request: web.Request) -> web.StreamResponse:
    # The Line does the waiting: aiohttp can write no more once one of its waits was cancelled.
    socket = web.WebSocketResponse(protocols=[_PROTOCOL], compress=False, writer_limit=sys.maxsize)
    if not socket.can_prepare(request):
        raise ApiError(f"{PATH} is a WebSocket; connect with ws:// or wss://")
    line = Line(request, socket)
    # Before any refusal of ours: clients show the body of a refused handshake to nobody.
    await socket.prepare(request)
    error = await _serve(gateway, sessions, request, line)
    with contextlib.suppress(ConnectionError):
        await _close(line, error)
    return socket


async def _serve(
    gateway: Gateway, sessions: Sessions, request: web.Request, line: Line
) -> ApiError | None:
    """The result is why the session ended or never began, unless the client left."""
    try:
        # Such a client would wait for ever for events of other names.
        if _BETA in request.headers.get(_BETA_HEADER, ""):
            raise unsupported(_BETA_HEADER, "the beta protocol is not served; use the GA one")
        query = BodyFields(dict(request.query))
        if "call_id" in query.rest:
            raise unsupported("call_id", "there are no WebRTC or SIP calls to join")
        answers = query.choice("intent", ("realtime", "transcription"), "realtime") == "realtime"
        model, traceparent = query.take("model", str, ""), request.headers.get("traceparent", "")
        with sessions.open(model, answers, traceparent) as session:
            return await _converse(gateway, session, line)
    except ApiError as refusal:
        return refusal
    except ConnectionError:
        return None
    except Exception:  # The guard's answer would be HTTP, which this connection no longer speaks.
        log.exception("%s failed", PATH)
        return ApiError("the server failed; its log has the cause", status=500)


async def _converse(gateway: Gateway, session: Session, line: Line) -> ApiError | None:
    def is_other_model(name: str) -> bool:
        matches = named(gateway.service.served, name)
        return bool(matches) and all(each.name != session.model for each in matches)

    setup = Setup.of(session)
    reader, writer = Reader(session, setup, is_other_model), Writer(setup)

    async def read() -> None:
        try:
            await first_of(
                line.listen(reader.read, session.ready), line.keep_alive(HEARTBEAT_SECONDS)
            )
        except ApiError as error:
            session.end(error)

    async def write(event: Event) -> None:
        for each in await writer.render(event):
            await line.send(each)

    def at_once(event: Text) -> bool:
        return line.send_at_once(writer.text_template(event), event.text)

    await line.send({"type": "session.created", "session": setup.shown()})
    return await session.serve(read(), write, line.progress, at_once)


async def _close(line: Line, error: ApiError | None) -> None:
    if error is None:
        return await line.close(WSCloseCode.OK, "")
    await line.send(error_event(error, None), waits=False)
    reason = error.message.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
    await line.close(_CLOSE_CODES.get(error.status, WSCloseCode.POLICY_VIOLATION), reason)
