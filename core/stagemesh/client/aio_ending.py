"""How an asyncio call ended, by the server's word.

When a write meets the end of its call, grpcio reports a status of its own, before the server's or
in its place (https://github.com/grpc/grpc/issues/36066). A callback sees both.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

import grpc

from stagemesh.errors import MeshError
from stagemesh.wire.status import from_rpc_error
from stagemesh.wire.waiting import first_of

_FAILED_WRITE = "Internal error from Core"


class Ending:
    def __init__(self, call: Any) -> None:
        self._error: MeshError | None = None
        self._is_known = asyncio.Event()
        call.add_done_callback(self._note)

    async def error(self) -> MeshError | None:
        """For a call that is done. None if it ended well."""
        if not self._is_known.is_set():
            await first_of(self._is_known.wait(), timeout=1)
        return self._error

    def _note(self, call: Any) -> None:
        if self._is_known.is_set():
            return
        code, details, trailers = map(_now, (call.code(), call.details(), call.trailing_metadata()))
        status = grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, details)
        self._error = None if code is grpc.StatusCode.OK else from_rpc_error(status)
        if details != _FAILED_WRITE:
            self._is_known.set()


def _now(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """The result of one that has nothing to wait for."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a call that is done has no status")


async def read(call: Any, ending: Ending | None) -> Any:
    """The next message, or EOF, or None if the call was cancelled."""
    try:
        return await call.read()
    except grpc.RpcError as error:
        if failure := await ending.error() if ending else from_rpc_error(error):
            raise failure from None
        return grpc.aio.EOF
    except asyncio.CancelledError:
        # gRPC raises this for a cancelled call too, when no task was cancelled.
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        return None


def cancelled_error() -> MeshError:
    return MeshError(grpc.StatusCode.CANCELLED, "the call was cancelled or its client closed")
