"""The coordinator's end of a client's shared stream: `Generate`, many at a time."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc
from grpc import StatusCode

from stagemesh.chunk import CLIENT
from stagemesh.errors import MeshError, invalid
from stagemesh.v1.stage_pb2 import ClientCall, EncodedResponse, Frame, Hello
from stagemesh.wire.flow import CHUNK_OVERHEAD, Credit
from stagemesh.wire.link import Link
from stagemesh.wire.status import to_failure
from stagemesh_coordinator.mesh.callers import caller_id
from stagemesh_coordinator.mesh.service import MeshService

# Answers to refused requests need no credit, so a client that only writes could pile them up.
_MAX_BACKLOG = 100_000


class ClientLinks:
    """Serves StageService.Link. It takes requests only: no route, and no shared memory."""

    def __init__(self, service: MeshService) -> None:
        self._service = service

    async def link(self, requests: Any, context: grpc.aio.ServicerContext) -> None:
        first = await context.read()
        if first is grpc.aio.EOF:
            raise invalid("a link starts with a hello")
        calls: dict[int, tuple[asyncio.Task[None], Credit]] = {}
        # The same as for the plain calls on this connection.
        caller = caller_id(context.peer())

        def receive(link: Link, frame: Frame, blocks: object) -> None:
            key = frame.key
            if link.backlog > _MAX_BACKLOG:
                raise MeshError(StatusCode.RESOURCE_EXHAUSTED, "the client is not reading")
            if key in calls:
                task, credit = calls[key]
                credit.grant(frame.credit)
                if frame.HasField("failure"):
                    late = frame.failure.code == StatusCode.DEADLINE_EXCEEDED.value[0]
                    code = StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED
                    task.cancel(MeshError(code, "the client is gone"))
            elif frame.HasField("call"):
                credit = Credit()
                task = asyncio.create_task(self._serve(link, key, frame.call, caller, credit))
                calls[key] = (task, credit)
                task.add_done_callback(lambda _: calls.pop(key))

        try:
            hello = Hello(shortcut=first.hello.shortcut if first.hello.shortcut.name else None)
            await Link(CLIENT, receive).accept(context, hello, lambda: False)
        finally:
            for task, _ in calls.values():
                task.cancel()

    async def _serve(
        self, link: Link, key: int, call: ClientCall, caller: int, credit: Credit
    ) -> None:
        last = Frame(key=key, end=True)

        async def write(response: EncodedResponse) -> None:
            await credit.wait_for_credit()
            payload = response.SerializeToString()
            credit.credit -= len(payload) + CHUNK_OVERHEAD
            if response.HasField("summary"):
                last.chunks.append(payload)
            else:
                link.send(Frame(key=key, chunks=[payload]))

        timeout = call.timeout_seconds if call.HasField("timeout_seconds") else None
        try:
            async with asyncio.timeout(timeout):
                await self._service.answer(call.request, call.traceparent, timeout, caller, write)
        except TimeoutError:
            late = MeshError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
            last.failure.CopyFrom(to_failure(late))
        except MeshError as error:
            last.failure.CopyFrom(to_failure(error))
        except BaseException:
            last.failure.CopyFrom(to_failure(MeshError(StatusCode.INTERNAL, "the call broke")))
            raise
        finally:
            link.send(last)
