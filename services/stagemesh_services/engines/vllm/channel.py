"""Carries what hooks give from vLLM's worker to the stage. vLLM's outputs have no room for it."""

from __future__ import annotations

import asyncio
import socket
import struct
from typing import Any

from grpc import StatusCode

from stagemesh.errors import MeshError, exhausted, stopped_error
from stagemesh.limits import MIB
from stagemesh.pipeline.spec import Limits
from stagemesh.telemetry.meter import CountHeld, uncounted
from stagemesh.v1.chunk_pb2 import Value
from stagemesh.wire.values import Decoder, Encoder
from stagemesh_services.engines.interface import StepOutput

# Names the folder in which the stage listens while vLLM starts.
FOLDER_VARIABLE = "_STAGEMESH_VLLM_FOLDER"
# The number of vLLM's request, and the size of what follows.
_HEADER = struct.Struct("<QQ")


def pack(value: Any) -> bytes:
    if isinstance(value, MeshError):
        value = {"code": value.code.name, "message": value.message}
    message = Value()
    Encoder().value(value, message)
    return message.SerializeToString()


def unpack(payload: bytes) -> Any:
    """Raises a packed error. Nothing else is a dict at the top."""
    value = Decoder(as_torch=True).value(Value.FromString(payload))
    if isinstance(value, dict):
        raise MeshError(StatusCode[value["code"]], value["message"])
    return value


def frame(number: int, output: StepOutput | MeshError) -> bytes:
    payload = pack(output)
    return _HEADER.pack(number, len(payload)) + payload


class Mailbox:
    """The step outputs of one of vLLM's requests."""

    def __init__(self) -> None:
        self._payloads: asyncio.Queue[bytes | MeshError] = asyncio.Queue()
        # vLLM cannot pause a request for its reader.
        self.max_buffer_mb = Limits.max_buffer_mb
        self.count: CountHeld = uncounted
        self._bytes = 0
        self._overflowed = False

    def put(self, payload: bytes) -> None:
        if self._overflowed:
            return
        if self._bytes > self.max_buffer_mb * MIB:
            self._overflowed = True
            cause = f"over {self.max_buffer_mb} MiB of output is unread, and vLLM cannot pause"
            return self.fail(exhausted(f"{cause} (limits.max_buffer_mb)"))
        self._bytes += len(payload)
        self._payloads.put_nowait(payload)
        self.count(len(payload))

    def clear(self) -> None:
        while not self._payloads.empty():
            self._payloads.get_nowait()
        self.count(-self._bytes)
        self._bytes = 0

    def fail(self, error: MeshError) -> None:
        self._payloads.put_nowait(error)

    async def get(self) -> StepOutput:
        if isinstance(payload := await self._payloads.get(), MeshError):
            raise payload
        self._bytes -= len(payload)
        self.count(-len(payload))
        return StepOutput(*unpack(payload))


async def deliver(connection: socket.socket, mailboxes: dict[int, Mailbox]) -> None:
    """Runs until the worker is gone. What has no mailbox any more is dropped."""
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=MIB)
    try:
        while True:
            number, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
            payload = await reader.readexactly(size)
            if mailbox := mailboxes.get(number):
                mailbox.put(payload)
    except (asyncio.IncompleteReadError, ConnectionError):
        for mailbox in mailboxes.values():
            mailbox.fail(stopped_error())
    finally:
        writer.close()
