"""A request's output from one stage: numbers the turns and delivers to each target."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from stagemesh.chunk import CLIENT, INTERRUPTED, Chunk, has_content
from stagemesh.errors import unknown_name
from stagemesh.telemetry.playback import Playback
from stagemesh.v1 import chunk_pb2
from stagemesh.wire import codec, tensors
from stagemesh.wire.flow import Credit, Outbound, off_loop, parcel
from stagemesh_services.worker.inbox import Lane


class Pipe(Credit):
    """An edge inside the worker, between a stage and a transform."""

    def __init__(self, lane: Lane) -> None:
        super().__init__()
        self.on_stop: Callable[[], None] = lambda: None
        self._lane = lane
        lane.attach(self)

    def put(self, payload: bytes, attached: Sequence[tensors.Bytes] = ()) -> None:
        item = parcel(payload, attached)
        self.credit -= item[2]
        self._lane.put([item])

    async def send(self, payload: bytes, detached: Sequence[Any] = ()) -> None:
        await self.wait_for_credit()
        # Copied, as on any edge: the producer is free to reuse its tensors.
        size = sum(tensor.nbytes for tensor in detached)
        copies = await off_loop(size, lambda: [tensors.snapshot(each) for each in detached])
        self.put(payload, copies)

    def stop(self) -> None:
        self.on_stop()

    def end(self) -> None:
        self.close()
        self._lane.end()


@dataclass
class Target:
    sink: Outbound | Pipe | Any
    end: Callable[[], None]
    only: Collection[str] | None = None
    # Turns closed toward it. Behind the outlet's own count while a closing chunk awaits credit.
    turn: int = 0


class Outlet:
    """`consumers` are all the names that `Chunk.to` may use, on this request's route or not."""

    def __init__(self, stage: str, consumers: Collection[str]) -> None:
        self.targets: dict[str, Target] = {}
        self.turn = 0
        self.chunks = 0
        self.tokens = 0
        self.first_chunk_at: float | None = None
        self.playback: Playback | None = None
        self._stage = stage
        self._consumers = consumers

    async def emit(self, chunk: Chunk) -> None:
        if not isinstance(chunk, Chunk):
            raise TypeError(f"a stage yields stagemesh.Chunk, not {type(chunk).__name__}")
        detached: list[Any] = []
        message = codec.encode(chunk, detached)
        message.source = self._stage
        if self.turn:
            message.turn = self.turn
        if chunk.audio is not None:
            self.playback = self.playback or Playback()
            self.playback.add(message.audio, self.turn)
        if chunk.segment_end:
            self.turn += 1
        if self.first_chunk_at is None and has_content(chunk):
            self.first_chunk_at = time.monotonic()
        self.chunks += 1
        self.tokens += len(message.token_ids)
        payload = message.SerializeToString()
        chosen = None if chunk.to is None else self._chosen(chunk.to)
        for name, target in tuple(self.targets.items()):
            only = target.only if chosen is None or name in chosen else ()
            if only is not None:
                await self._emit_part(chunk, only, message.turn, target)
            elif detached or target.sink.credit <= 0:
                await target.sink.send(payload, detached)
            else:
                target.sink.put(payload)
            if chunk.segment_end:
                target.turn += 1

    def skip_to(self, turn: int) -> None:
        """Closes the turns before it, whatever the credit. An `emit` in progress must not go on."""
        self.turn = turn
        for target in self.targets.values():
            for number in range(target.turn, turn):
                closing = chunk_pb2.Chunk(
                    segment_end=True, finish_reason=INTERRUPTED, turn=number, source=self._stage
                )
                target.sink.put(closing.SerializeToString())
            target.turn = turn

    async def _emit_part(
        self, chunk: Chunk, only: Collection[str], turn: int, target: Target
    ) -> None:
        # The end of a turn reaches even a target that gets nothing else of the chunk.
        part = Chunk(segment_end=chunk.segment_end, **{name: getattr(chunk, name) for name in only})
        if part.segment_end or has_content(part):
            detached: list[Any] = []
            message = codec.encode(part, detached)
            message.source, message.turn = self._stage, turn
            await target.sink.send(message.SerializeToString(), detached)

    def _chosen(self, to: Collection[str] | str) -> Collection[str]:
        names = [to] if isinstance(to, str) else to
        for name in names:
            if name not in self._consumers:
                raise ValueError(unknown_name("target in Chunk.to", name, self._consumers))
        return names

    def drop(self, name: str) -> None:
        if (target := self.targets.pop(name, None)) is not None:
            target.end()

    def end(self) -> None:
        # The client's edge last: reports ride on the last edge to end, and that one is direct.
        for name in sorted(self.targets, key=CLIENT.__eq__):
            self.drop(name)
