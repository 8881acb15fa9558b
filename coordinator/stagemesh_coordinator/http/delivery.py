"""Sends every response itself, so that a handler runs until its bytes have left the process."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from aiohttp import hdrs, web

from stagemesh.errors import MeshError
from stagemesh.pacing import Steps
from stagemesh_coordinator.http.body import IS_EXPECTING, each_piece
from stagemesh_coordinator.http.guard import error_response
from stagemesh_coordinator.http.outflow import OUTFLOW, PIECE_BYTES, Outflow
from stagemesh_coordinator.tasks.account import ACCOUNT, Account
from stagemesh_coordinator.tasks.errors import ApiError

_DRAIN_SECONDS = 10


def middleware(stall_timeout: float) -> Any:
    @web.middleware
    async def deliver(request: web.Request, handler: Any) -> web.StreamResponse:
        request[ACCOUNT] = Account()
        with Outflow(request, stall_timeout) as outflow:
            request[OUTFLOW] = outflow
            try:
                response = await handler(request)
            except web.HTTPException as refusal:
                await _finish(request, refusal)
                raise
            if isinstance(response, web.WebSocketResponse):
                return response
            return await _finish(request, response)

    return deliver


async def _finish(request: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    outflow = request[OUTFLOW]
    if request.writer.output_size and not response.prepared:  # A stream was stopped midway.
        outflow.abort()
    # Neither client will send the rest of its body, so the next request would be taken for it.
    gives_up = response.status == 408 or request.get(IS_EXPECTING, False)
    if gives_up:
        response.force_close()
    with contextlib.suppress(ConnectionError):
        response = await _send(request, response)
        await outflow.flush()
        if not request.content.is_eof():
            if response.status != 408:
                await _drain(request)
            if not request.content.is_eof():
                request.protocol.force_close()
    return response


async def _send(request: web.Request, response: web.StreamResponse) -> web.StreamResponse:
    outflow, body = request[OUTFLOW], getattr(response, "body", None)
    if not isinstance(body, bytes) or len(body) <= PIECE_BYTES or request.method == hdrs.METH_HEAD:
        await response.prepare(request)
    else:
        try:
            outflow.count(len(body))
        except MeshError as error:
            return await _send(request, error_response(ApiError.of(error)))
        await response.prepare(request)
        # aiohttp keeps the last response for as long as the connection.
        response.body = None  # type: ignore[attr-defined]
        await outflow.write(body)
        outflow.count(-len(body))
    await response.write_eof()
    return response


async def _drain(request: web.Request) -> None:
    """Most clients send all of a body before they read, and would see only a broken pipe."""

    def drop(_: bytes) -> Steps[None]:
        yield

    with contextlib.suppress(TimeoutError, web.RequestPayloadError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            if request.transport is not None:
                await each_piece(request, drop)
