"""A request's output from one stage: numbers the turns and delivers to each target."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from stagemesh.chunk import CLIENT, INTERRUPTED, Chunk, has_content, narrowed
from stagemesh.errors import unknown_name
from stagemesh.media import Audio
from stagemesh.telemetry.playback import Playback
from stagemesh.v1 import chunk_pb2
from stagemesh.wire import codec, tensors
from stagemesh.wire.flow import Credit, Outbound, off_loop, parcel
from stagemesh_services.worker.lane import Lane

# A serialized chunk, and the large tensors that it refers to.
_Encoded = tuple[bytes, list[Any]]


class Pipe(Credit):
    """An edge inside the worker, between a stage and a transform."""

    def __init__(self, lane: Lane, on_stop: Callable[[], None]) -> None:
        super().__init__()
        self.stop = on_stop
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

    def end(self) -> None:
        self.close()
        self._lane.end()


@dataclass
class Target:
    """A consumer of a stage's chunks. It gets those fields that `narrowed` leaves."""

    sink: Outbound | Pipe | Any
    end: Callable[[], None]
    only: Collection[str] | None = None
    without: Collection[str] = ()
    # Turns closed toward it. Behind the outlet's own count while a closing chunk awaits credit.
    turn: int = 0


def _takes_tensors(target: Target) -> bool:
    return target.only is None or any(name.startswith(("embeds", "data")) for name in target.only)


class Outlet:
    """A task's output. `consumers` are the names that `Chunk.to` may use, on the route or not."""

    def __init__(self, stage: str, consumers: Collection[str]) -> None:
        self.targets: dict[str, Target] = {}
        self.turn = 0
        self.chunks = 0
        self.tokens = 0
        self.first_chunk_at: float | None = None
        self.playback: Playback | None = None
        # Told how long the sound sent so far still plays, and None when a turn's is complete.
        self.on_slack: Callable[[float | None], None] | None = None
        self._is_playing = False
        self._stage = stage
        self._consumers = consumers

    async def emit(self, chunk: Chunk) -> None:
        if not isinstance(chunk, Chunk):
            raise TypeError(f"a stage yields stagemesh.Chunk, not {type(chunk).__name__}")
        deliveries = self._deliveries(chunk)
        if isinstance(chunk.audio, Audio):
            self.playback = self.playback or Playback()
            slack = self.playback.add(chunk.audio, self.turn)
            if slack is not None and self.on_slack:
                self._is_playing = True
                self.on_slack(slack)
        if chunk.segment_end:
            self._end_sound()
            self.turn += 1
        if self.first_chunk_at is None and has_content(chunk):
            self.first_chunk_at = time.monotonic()
        self.chunks += 1
        if chunk.token_ids is not None:
            self.tokens += len(chunk.token_ids)
        for target, (payload, detached) in deliveries:
            if detached or target.sink.credit <= 0:
                await target.sink.send(payload, detached)
            else:
                target.sink.put(payload)
            if chunk.segment_end:
                target.turn += 1

    def lease(self, size: int) -> tensors.Bytes | None:
        """Memory that an edge shares. The last edge's, since the others' copies read it first."""
        for target in reversed([*self.targets.values()]):
            lender = target.sink.link.lender if isinstance(target.sink, Outbound) else None
            if lender and _takes_tensors(target) and (block := lender.lease(size)) is not None:
                return block
        return None

    def skip_to(self, turn: int) -> None:
        """Closes the turns before it, whatever the credit. An `emit` in progress must not go on."""
        self.turn = turn
        self._end_sound()
        for target in self.targets.values():
            for number in range(target.turn, turn):
                closing = chunk_pb2.Chunk(
                    segment_end=True, finish_reason=INTERRUPTED, turn=number, source=self._stage
                )
                target.sink.put(closing.SerializeToString())
            target.turn = turn

    def _end_sound(self) -> None:
        if self._is_playing and self.on_slack:
            self._is_playing = False
            self.on_slack(None)

    def _deliveries(self, chunk: Chunk) -> list[tuple[Target, _Encoded]]:
        """Encodes only what a target gets, and the whole chunk at most once."""
        chosen = None if chunk.to is None else self._chosen(chunk.to)
        deliveries = []
        whole: _Encoded | None = None
        for name, target in self.targets.items():
            only = target.only if chosen is None or name in chosen else ()
            if only is None and not target.without:
                whole = whole or self._encode(chunk)
                deliveries.append((target, whole))
            # The end of a turn reaches even a target that gets nothing else of the chunk.
            elif has_content(part := narrowed(chunk, only, target.without)) or part.segment_end:
                deliveries.append((target, self._encode(part)))
        return deliveries

    def _encode(self, chunk: Chunk) -> _Encoded:
        detached: list[Any] = []
        message = codec.encode(chunk, detached)
        message.source = self._stage
        if self.turn:
            message.turn = self.turn
        return message.SerializeToString(), detached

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
        self._end_sound()
        # The client's edge last: reports ride on the last edge to end, and that one is direct.
        for name in sorted(self.targets, key=CLIENT.__eq__):
            self.drop(name)
