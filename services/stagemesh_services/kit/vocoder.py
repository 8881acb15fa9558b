"""Frames of codes in, sound out, in chunks that follow the listener's playback."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any, ClassVar

import numpy as np
import torch

from stagemesh import Audio, Chunk, Param, Request, invalid
from stagemesh.chunk import INPUT, has_content
from stagemesh.telemetry.meter import current_meter
from stagemesh.urgency import Urgency
from stagemesh_services.kit.first_chunk import LEAST_SECONDS, FirstChunk
from stagemesh_services.kit.vocoder_passes import Codec, Codes, WithContext, WithState

# A listener with less sound left than this gets each frame as it comes.
_RESERVE_SECONDS = 0.25
# The share of the slack above that reserve for which a chunk may gather frames.
_GATHERING_SHARE = 0.5
_MOST_FIRST_FRAMES = 4
# How many of the chunks after a turn's first say what the next turn should start with.
_EARLY_CHUNKS = 3
_MOST_CONTEXT_FRAMES = 4096


class Vocoder:
    """Streams the sound of a talker's codes. Its stage declares its `args`, and calls it.

    `decode` takes codes `[batch, groups, frames]` and gives samples `[batch, samples]` in [-1, 1].
    It must be causal, since padding follows the frames. N frames settle `N * frame_samples -
    held_samples` samples. The text that comes with the frames leaves with their sound. Frames in
    `data["context_codes"]`, before a turn's own, are decoded first and make no sound.

    With `has_state`, no frame is decoded twice. `decode` then takes codes `[frames, groups]` of any
    streams and their `Past`, and gives `[frames, frame_samples]`. A stream's first `held_samples`
    are dropped.

    `first_seconds` is the least sound that a turn starts with.
    """

    args: ClassVar[dict[str, Param]] = {
        "max_batch_size": Param(
            int, None, "The most chunks in one pass. By default, what suits the device.", minimum=1
        ),
        "first_chunk_frames": Param(
            int, None, "By default 1 to 4, by the load. Later chunks double.", minimum=1
        ),
        "chunk_frames": Param(int, 25, "The most frames in a chunk.", minimum=1),
        # One at least, since the end of a frame's sound may depend on the next frame.
        "context_frames": Param(
            int, 25, "Earlier frames that a decoder without state decodes again.", minimum=1
        ),
    }

    def __init__(
        self,
        decode: Callable[..., torch.Tensor],
        device: str,
        args: dict[str, Any],
        *,
        groups: int,
        codebook_size: int,
        sample_rate: int,
        frame_samples: int,
        held_samples: int = 0,
        has_state: bool = False,
        first_seconds: float = LEAST_SECONDS,
    ) -> None:
        self._codec = Codec(groups, frame_samples, held_samples)
        self._codebook_size, self._rate = codebook_size, sample_rate
        self._first: int | None = args["first_chunk_frames"]
        self._first_chunk = FirstChunk(first_seconds, self._seconds(_MOST_FIRST_FRAMES))
        self._largest: int = args["chunk_frames"]
        shared = decode, torch.device(device), self._codec, self._largest, args["max_batch_size"]
        first = self._first or _MOST_FIRST_FRAMES
        self._passes = (
            WithState(*shared)
            if has_state
            else WithContext(*shared, first=first, context=args["context_frames"])
        )
        self._no_frames = np.zeros((0, groups), np.int64)

    async def warmup(self) -> None:
        """The first pass starts a thread, and sets up its state on the device."""
        async with self._passes.stream(self._no_frames) as decode:
            await decode(np.zeros((1, self._codec.groups), np.int64))

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        urgency = current_meter().urgency
        while True:
            turn = _Turn(request.inputs, self._checked, self._no_frames)
            await turn.gather(1)
            if turn.frames:
                async with aclosing(self._sound(turn, urgency)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            if turn.closing is None:
                if text := turn.take_text():
                    yield Chunk(text=text)
                return
            reason = turn.closing.finish_reason
            yield Chunk(text=turn.take_text(), finish_reason=reason, segment_end=True)

    async def _sound(self, turn: _Turn, urgency: Urgency) -> AsyncGenerator[Chunk, None]:
        size = min(self._first or self._first_size(turn, urgency), self._largest)
        head_start, least_slack, sent = self._seconds(size), math.inf, 0
        async with self._passes.stream(turn.context) as decode:
            await turn.gather(size)
            while turn.frames:
                audio = Audio(pcm=await decode(turn.take(size)), sample_rate=self._rate)
                if sent:
                    least_slack = min(least_slack, urgency.slack(now := time.monotonic()))
                    if sent == _EARLY_CHUNKS and least_slack < math.inf:
                        self._first_chunk.note(head_start - least_slack, now)
                yield Chunk(text=turn.take_text(), audio=audio)
                size, sent, now = min(2 * size, self._largest), sent + 1, time.monotonic()
                spare = urgency.slack(now) - _RESERVE_SECONDS
                await turn.gather_until(size, now + spare * _GATHERING_SHARE)

    def _first_size(self, turn: _Turn, urgency: Urgency) -> int:
        now = time.monotonic()
        # Nothing says how long a request's later turns have waited.
        seconds = self._first_chunk.seconds(0 if turn.number else now - urgency.admitted_at, now)
        enough = (size for size in range(1, _MOST_FIRST_FRAMES) if self._seconds(size) >= seconds)
        return next(enough, _MOST_FIRST_FRAMES)

    def _seconds(self, frames: int) -> float:
        """Of sound, from a turn's first `frames`."""
        return (frames * self._codec.frame_samples - self._codec.held_samples) / self._rate

    def _checked(self, codes: Any) -> Codes:
        groups, size = self._codec.groups, self._codebook_size
        if isinstance(codes, np.ndarray):
            is_whole = codes.dtype.kind in "iub"
        else:
            is_tensor = isinstance(codes, torch.Tensor)
            is_whole = is_tensor and not (codes.is_floating_point() or codes.is_complex())
        if not is_whole or codes.shape[1:] != (groups,):
            raise invalid(f"codes must be integers of shape [frames, {groups}], got {codes!r:.80}")
        table = codes if isinstance(codes, np.ndarray) else codes.numpy(force=True)
        table = table.astype(np.int64, copy=False)
        # Without its sign, a negative code is too large.
        if table.view(np.uint64).max(initial=0) >= size:
            raise invalid(f"codes must be from 0 to {size - 1}")
        return table


class _Turn:
    """Reads one turn of a talker's chunks, and holds the frames and text that have not left yet."""

    def __init__(
        self, inputs: AsyncIterator[Chunk], checked: Callable[[Any], Codes], context: Codes
    ) -> None:
        self.number = self.frames = 0
        self.context, self._has_begun = context, False
        # The chunk that ended the turn, unless the input just ended.
        self.closing: Chunk | None = None
        self._inputs, self._checked = inputs, checked
        self._codes: list[Codes] = []
        self._text = ""
        self._is_over = False

    async def gather(self, size: int) -> None:
        """Reads until it holds that many frames, or the turn is over."""
        while self._lacks(size):
            if (chunk := await anext(self._inputs, None)) is None:
                self._is_over = True
                return
            if "context_codes" in chunk.data:
                self._take_context(chunk.data["context_codes"])
            if "codes" in chunk.data:
                self._has_begun = True
                self._codes.append(codes := self._checked(chunk.data["codes"]))
                self.frames += len(codes)
            elif has_content(chunk) and not _is_talkers(chunk):
                raise invalid("this stage takes a talker's chunks, with `codes` in their data")
            self.number = chunk.turn
            self._text += chunk.text
            if chunk.segment_end:
                self.closing, self._is_over = chunk, True

    async def gather_until(self, size: int, due: float) -> None:
        """After `due` one frame will do, with any others that have arrived."""
        await self.gather(size if due == math.inf else 1)
        if self._lacks(size):
            # A read that is cancelled loses nothing. An interruption at the same moment is a
            # second cancel, which `timeout` lets through.
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self.gather(size)

    def take(self, size: int) -> Codes:
        codes = self._codes[0] if len(self._codes) == 1 else np.concatenate(self._codes)
        self.frames = max(0, len(codes) - size)
        self._codes = [codes[size:]] if self.frames else []
        return codes[:size]

    def take_text(self) -> str:
        text, self._text = self._text, ""
        return text

    def _take_context(self, codes: Any) -> None:
        if self._has_begun:
            raise invalid("`context_codes` must come once, before the turn's `codes`")
        self.context, self._has_begun = self._checked(codes), True
        if len(self.context) > _MOST_CONTEXT_FRAMES:
            raise invalid(f"`context_codes` may have at most {_MOST_CONTEXT_FRAMES} frames")

    def _lacks(self, size: int) -> bool:
        return self.frames < size and not self._is_over


def _is_talkers(chunk: Chunk) -> bool:
    """Its first step or its last may have no frame, and a plugin's data may come alone."""
    is_a_stages = chunk.source != INPUT and (chunk.data or chunk.segment_end)
    has_own = chunk.token_ids or chunk.finish_reason or "context_codes" in chunk.data
    return bool(has_own or is_a_stages)
