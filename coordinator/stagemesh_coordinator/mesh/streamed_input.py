"""Reads the messages of a Converse call into its request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import grpc

from stagemesh.budget import Hold, steadily
from stagemesh.errors import invalid
from stagemesh.pacing import Steps, paced
from stagemesh.process.grpc_calls import Call
from stagemesh.v1.mesh_pb2 import ConverseRequest
from stagemesh.wire.fragments import Assembler
from stagemesh_coordinator.mesh.request import MeshRequest

_OPENING_ONLY = ("outputs", "params", "request_id", "entry", "model", "priority")


class StreamedInput:
    def __init__(self, call: MeshRequest, context: Call) -> None:
        self._call = call
        self._context = context
        self._assembler = Assembler()
        self._hold = Hold(call.finish)

    async def feed(self, first: ConverseRequest) -> None:
        """Reads the client only as fast as the stages read, so gRPC holds the client back."""
        call = self._call
        try:
            await call.opened()
            await paced(self._putting(first))
            while await self._put_next():
                pass
        finally:
            self._assembler.clear()
            self._hold.close()
        # gRPC ends the input of a cancelled call in the same way, but then nothing can be written.
        call.replies.when_heard(call.end_input)

    async def _put_next(self) -> bool:
        """One message, or all that it takes to complete a chunk. False at the input's end."""
        message: ConverseRequest | None
        await self._call.wait_for_credit()
        if self._assembler.is_inside_chunk:
            async with steadily("a chunk in fragments") as moved:
                moved(self._assembler.held)
                message = await self._read_to_last_fragment(moved)
        else:
            message = await self._read()
        if message is None:
            return False
        await paced(self._putting(message))
        return True

    async def _read_to_last_fragment(self, moved: Callable[[int], None]) -> ConverseRequest:
        """Only the client's own time counts here, and the last fragment may take some of ours."""
        while True:
            message = await self._read()
            if message is None or message.inputs:
                raise self._assembler.cut_short()
            size = len(message.fragment.data)
            if self._assembler.held + size >= message.fragment.total_size > 0:
                return message
            moved(size)
            await paced(self._putting(message))

    async def _read(self) -> ConverseRequest | None:
        message: Any = await self._context.read()
        if message is grpc.aio.EOF:
            return None
        for name in _OPENING_ONLY:
            if getattr(message, name):
                raise invalid(f"only the first message may set {name}", name)
        return message

    def _putting(self, message: ConverseRequest) -> Steps[None]:
        call = self._call
        if message.HasField("interrupt"):
            call.interrupt(message.interrupt)
        for chunk in message.inputs:
            yield from call.putting(chunk)
        if message.HasField("fragment"):
            call.intake.check_room(message.fragment.total_size)
            whole = self._assembler.add(message.fragment)
            self._hold.resize(self._assembler.held)
            if whole:
                yield from call.putting_serialized(whole)
