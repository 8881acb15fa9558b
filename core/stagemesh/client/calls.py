"""A live call, for threads and for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Coroutine, Iterator
from typing import Any, Self

import grpc

from stagemesh.client.aio_ending import Ending, cancelled_error, read
from stagemesh.client.call_messages import Actions, Event, event_of
from stagemesh.v1.live_pb2 import TalkRequest
from stagemesh.v1.live_pb2_grpc import LiveServiceStub
from stagemesh.wire.status import from_rpc_error

# So that a microphone's callback does not wait for the network.
_MOST_UNSENT = 64


class Call(Actions[None]):
    """Iterate over it for the events. Any thread may act. Leaving a `with` block hangs up."""

    def __init__(self, channel: grpc.Channel, start: TalkRequest, options: dict[str, Any]) -> None:
        self._unsent = unsent = _Unsent(start)
        self._first: Event | None = None
        super().__init__(LiveServiceStub(channel).Talk(iter(unsent), **options))
        if not self._call.add_callback(unsent.close):
            unsent.close()

    def _put(self, request: TalkRequest | None) -> None:
        if request is None:
            self._unsent.close()
        elif self._has_hung_up or not self._unsent.put(request):
            call = self._call
            failure = call.exception() if call.done() and not call.cancelled() else None
            raise self._why_closed(failure and from_rpc_error(failure))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        event, self._first = self._first, None
        while event is None:
            try:
                event = event_of(next(self._call))
            except grpc.RpcError as error:
                if self._has_hung_up:
                    raise StopIteration from None
                raise from_rpc_error(error) from None
        return event

    def __enter__(self) -> Self:
        """Waits for the server, so that a refusal is raised here."""
        try:
            self._first = next(self, None)
        except BaseException:
            self.hang_up()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.hang_up()

    def __del__(self) -> None:
        if hasattr(self, "_call"):
            self.hang_up()


class _Unsent:
    """gRPC's thread reads this. It holds no reference to the call, which can so be dropped."""

    def __init__(self, start: TalkRequest) -> None:
        self._requests = deque([start])
        self._is_open = True
        self._changed = threading.Condition()

    def put(self, request: TalkRequest) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._requests) < _MOST_UNSENT or not self._is_open)
            if self._is_open:
                self._requests.append(request)
                self._changed.notify_all()
            return self._is_open

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify_all()

    def __iter__(self) -> Iterator[TalkRequest]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._requests or not self._is_open)
                if not self._requests:
                    return
                request = self._requests.popleft()
                self._changed.notify_all()
            yield request


class AsyncCall(Actions[Coroutine[Any, Any, None]]):
    """Await its actions, from any task. Leaving an `async with` hangs up."""

    def __init__(
        self, channel: grpc.aio.Channel, start: TalkRequest, options: dict[str, Any]
    ) -> None:
        super().__init__(call := LiveServiceStub(channel).Talk(**options))
        self._first: Event | None = None
        self._ending = Ending(call)
        self._is_finished = False
        self._turn = asyncio.Lock()
        self._writing = asyncio.create_task(_write(call, start))

    async def _put(self, request: TalkRequest | None) -> None:
        async with self._turn:
            # gRPC ends the whole call if a write is cancelled, so each is a task of its own.
            await asyncio.wait([self._writing])
            if not (self._is_finished or self._call.done()):
                self._is_finished = request is None
                self._writing = asyncio.create_task(_write(self._call, request))
            elif request is not None:
                raise self._why_closed(await self._ending.error() if self._call.done() else None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event, self._first = self._first, None
        while event is None:
            if (response := await read(self._call, self._ending)) is grpc.aio.EOF:
                raise StopAsyncIteration
            if response is None:
                raise StopAsyncIteration if self._has_hung_up else cancelled_error()
            event = event_of(response)
        return event

    async def __aenter__(self) -> Self:
        """Waits for the server, so that a refusal is raised here."""
        try:
            self._first = await anext(self, None)
        except BaseException:
            self.hang_up()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.hang_up()

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, RuntimeError):  # The loop has closed.
            self.hang_up()


async def _write(call: Any, request: TalkRequest | None) -> None:
    # When the call is over, its reader learns why.
    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
        await (call.done_writing() if request is None else call.write(request))
