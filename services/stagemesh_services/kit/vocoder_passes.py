"""A vocoder's two ways to decode chunks in batches: with state, or with earlier frames again."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stagemesh import Batcher
from stagemesh.telemetry.meter import current_meter
from stagemesh_services.engines.cuda_graph import graphed
from stagemesh_services.kit.past import PLACE_COLUMNS, Decode, Memory, Past

# The frames in a pass with state. The last is the most, unless one chunk is larger.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256)
_MOST_SLOTS = 1024
_SHARE_OF_FREE_MEMORY = 0.25
_KEPT_CONTEXTS = 64
_CPU_CHUNKS = 8
_GPU_CHUNKS_WITH_CONTEXT = 16

Codes = NDArray[np.int64]
# One turn's decoder: its next frames in, and out the PCM that they settle.
Stream = Callable[[Codes], Awaitable[bytes]]


class Codec(NamedTuple):
    groups: int
    frame_samples: int
    held_samples: int

    def samples(self, frames: int) -> int:
        """How many that number of frames decide. Those that follow never change them."""
        return max(0, frames * self.frame_samples - self.held_samples)


class _Piece(NamedTuple):
    codes: Codes
    slot: int
    position: int
    # The state to start from, and a list that gets the state after the piece.
    before: Sequence[torch.Tensor] = ()
    after: list[torch.Tensor] | None = None


class WithState:
    """A pass is a flat list of frames, from any streams. Each stream has a slot in the tables."""

    def __init__(
        self, decode: Decode, device: torch.device, codec: Codec, largest: int, most: int | None
    ) -> None:
        self._codec, groups = codec, codec.groups
        chunks = most or (_CPU_CHUNKS if device.type == "cpu" else _BUCKETS[-1])
        frames = min(max(_BUCKETS[-1], largest), chunks * largest)

        def to_pcm(codes: torch.Tensor, past: Past) -> torch.Tensor:
            return _pcm(decode(codes, past)).reshape(len(codes), codec.frame_samples)

        def run_pass(rows: torch.Tensor) -> torch.Tensor:
            return memory(rows[:, :groups], rows[:, groups:])

        frame = torch.zeros(1, groups, dtype=torch.long, device=device)
        memory = Memory(to_pcm, frame, frames, lambda size: _slots_that_fit(size, device))
        self._memory, self._most_frames = memory, frames
        # The state after each recent context, by its codes. A cloned voice brings the same one.
        self._contexts: OrderedDict[bytes, list[torch.Tensor]] = OrderedDict()
        # Zeros describe a pass with no frames, so capturing changes no slot.
        examples = [
            (torch.zeros(size, groups + PLACE_COLUMNS, dtype=torch.long),)
            for size in [*(each for each in _BUCKETS if each < frames), frames]
        ]
        self._run_pass = graphed(run_pass, device, examples)
        # The last one freed is the next one used, whose pages are in memory already.
        self._free = list(reversed(range(memory.slots)))
        self._vacancies = asyncio.Semaphore(memory.slots)
        # A chunk takes its share of the frames or of the chunks, whichever is larger.
        self._batcher: Batcher[_Piece, bytes] = Batcher(
            self._decode, frames * chunks, size=lambda piece: max(len(piece.codes) * chunks, frames)
        )

    @asynccontextmanager
    async def stream(self, context: Codes) -> AsyncIterator[Stream]:
        meter = current_meter()
        meter.enter_queue()
        try:
            await self._vacancies.acquire()
        finally:
            meter.leave_queue()
        slot, position = self._free.pop(), len(context)
        state: Sequence[torch.Tensor] = ()

        async def decode(codes: Codes) -> bytes:
            nonlocal position, state
            pcm = await self._batcher(_Piece(codes, slot, position, state))
            position, state = position + len(codes), ()
            return pcm

        try:
            if position:
                state = await self._state_after(context, slot)
            yield decode
        finally:
            # A pass that still writes to the slot ends before the next stream's first begins.
            self._free.append(slot)
            self._vacancies.release()

    async def _state_after(self, context: Codes, slot: int) -> Sequence[torch.Tensor]:
        key, most = context.tobytes(), self._most_frames
        if (state := self._contexts.get(key)) is None:
            state = []
            for at in range(0, len(context), most):
                await self._batcher(_Piece(context[at : at + most], slot, at, after=state))
        self._contexts[key] = state
        self._contexts.move_to_end(key)
        if len(self._contexts) > _KEPT_CONTEXTS:
            self._contexts.popitem(last=False)
        return state

    @torch.inference_mode()
    def _decode(self, pieces: list[_Piece]) -> list[bytes]:
        for piece in pieces:
            if piece.before:
                torch._foreach_copy_(self._memory.state(piece.slot), list(piece.before))
        codes, slots, starts, _, _ = zip(*pieces, strict=True)
        sizes = np.array([len(each) for each in codes])
        ends = sizes.cumsum()
        slot, start, size, end = np.repeat([slots, starts, sizes, ends], sizes, axis=1)
        after = end - 1 - np.arange(len(end))
        before = size - 1 - after
        places = slot, start + before, before, after, np.full_like(end, len(end))
        rows = np.column_stack([np.concatenate(codes), *places])
        pcm = self._run_pass(torch.from_numpy(rows))[: len(rows)].cpu().numpy().reshape(-1)
        for piece in pieces:
            if piece.after is not None:
                piece.after[:] = [each.clone() for each in self._memory.state(piece.slot)]
        width, held = self._codec.frame_samples, self._codec.held_samples
        return [
            pcm[(last - count) * width + max(0, held - first * width) : last * width].tobytes()
            for first, count, last in zip(starts, sizes.tolist(), ends.tolist(), strict=True)
        ]


class WithContext:
    """A pass is a padded batch of chunks, each behind `context` frames that it decodes again."""

    def __init__(
        self,
        decode: Callable[[torch.Tensor], torch.Tensor],
        device: torch.device,
        codec: Codec,
        largest: int,
        most: int | None,
        *,
        first: int,
        context: int,
    ) -> None:
        self._codec, self._context = codec, context
        chunks = most or (_CPU_CHUNKS if device.type == "cpu" else _GPU_CHUNKS_WITH_CONTEXT)
        examples = [
            (torch.zeros(size, codec.groups, width, dtype=torch.long),)
            for width in _usual_widths(first, largest, context)
            for size in sorted({min(1 << bits, chunks) for bits in range(chunks.bit_length() + 1)})
        ]

        def to_pcm(codes: torch.Tensor) -> torch.Tensor:
            return _pcm(decode(codes))

        self._to_pcm = graphed(to_pcm, device, examples)
        self._batcher = Batcher(self._decode, chunks)

    @asynccontextmanager
    async def stream(self, context: Codes) -> AsyncIterator[Stream]:
        earlier = context[-self._context :]

        async def decode(codes: Codes) -> bytes:
            nonlocal earlier
            window, done = np.concatenate([earlier, codes]), self._codec.samples(len(earlier))
            samples = await self._batcher(window)
            earlier = window[-self._context :]
            return samples[done : self._codec.samples(len(window))].tobytes()

        yield decode

    @torch.inference_mode()
    def _decode(self, windows: list[Codes]) -> list[NDArray[np.int16]]:
        codes = np.zeros((len(windows), self._codec.groups, max(map(len, windows))), np.int64)
        for row, window in zip(codes, windows, strict=True):
            row[:, : len(window)] = window.T
        pcm = self._to_pcm(torch.from_numpy(codes))[: len(windows)]
        return list(pcm.to("cpu", copy=True).numpy())  # It is read during the next pass.


def _pcm(samples: torch.Tensor) -> torch.Tensor:
    return (samples.float() * 32768).round_().clamp_(-32768, 32767).short()


def _slots_that_fit(slot_bytes: int, device: torch.device) -> int:
    if device.type != "cuda" or not slot_bytes:
        return _MOST_SLOTS
    free, _ = torch.cuda.mem_get_info(device)
    return max(1, min(_MOST_SLOTS, int(free * _SHARE_OF_FREE_MEMORY) // slot_bytes))


def _usual_widths(size: int, largest: int, context: int) -> list[int]:
    """The frames that each chunk is decoded from, context included."""
    widths, done = {context + largest}, 0
    while size < largest:
        widths.add(min(done, context) + size)
        done, size = done + size, 2 * size
    return sorted(widths)
