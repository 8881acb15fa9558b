"""Frames of codes in, sound out, in chunks that grow and in batches across requests."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

import torch

from stagemesh import Audio, Batcher, Chunk, Param, Request, invalid
from stagemesh.chunk import INPUT, has_content
from stagemesh_services.engines.cuda_graph import graphed

_MAX_GRAPH_BATCH = 8


class Vocoder:
    """Streams the sound of a talker's codes. Its stage declares its `args`, and calls it.

    `decode` takes codes `[batch, groups, frames]` and gives samples `[batch, samples]` in [-1, 1].
    It must be causal, since padding follows the frames. N frames settle `N * frame_samples -
    held_samples` samples. The text that comes with the frames leaves with their sound.
    """

    args: ClassVar[dict[str, Param]] = {
        "max_batch_size": Param(int, 8, "The most chunks in one pass, up to 8.", minimum=1),
        "first_chunk_frames": Param(int, 4, "Later chunks double in size.", minimum=1),
        "chunk_frames": Param(int, 25, "The most frames in a chunk.", minimum=1),
        # One at least, since the end of a frame's sound may depend on the next frame.
        "context_frames": Param(int, 25, "Earlier frames that a chunk is decoded with.", minimum=1),
    }

    def __init__(
        self,
        decode: Callable[[torch.Tensor], torch.Tensor],
        device: str,
        args: dict[str, Any],
        *,
        groups: int,
        codebook_size: int,
        sample_rate: int,
        frame_samples: int,
        held_samples: int = 0,
    ) -> None:
        self._groups, self._codebook_size, self._rate = groups, codebook_size, sample_rate
        self._frame_samples, self._held_samples = frame_samples, held_samples
        self._largest, self._context = args["chunk_frames"], args["context_frames"]
        self._first = min(args["first_chunk_frames"], self._largest)
        most = min(args["max_batch_size"], _MAX_GRAPH_BATCH)
        examples = [
            (torch.zeros(size, groups, width, dtype=torch.long),)
            for width in self._usual_widths()
            for size in sorted({min(1 << bits, most) for bits in range(4)})
        ]

        def to_pcm(codes: torch.Tensor) -> tuple[torch.Tensor]:
            return ((decode(codes).float() * 32768).round().clamp(-32768, 32767).short(),)

        with torch.inference_mode():
            self._to_pcm = graphed(to_pcm, torch.device(device), examples)
        self._decode = Batcher(self._decode_batch, most)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        empty = torch.zeros(0, self._groups, dtype=torch.long)
        # `frames` starts with `done` whose sound has been sent.
        frames, done, size, text = empty, 0, self._first, ""
        async for chunk in request.inputs:
            if "codes" in chunk.data:
                frames = torch.cat([frames, self._checked(chunk.data["codes"])])
            elif has_content(chunk) and not _is_talkers(chunk):
                raise invalid("this stage takes a talker's chunks, with `codes` in their data")
            text += chunk.text
            while len(frames) - done >= (1 if chunk.segment_end else size):
                end = min(len(frames), done + size)
                yield Chunk(text=text, audio=await self._sound(frames[:end], done))
                done, text = min(end, self._context), ""
                frames, size = frames[end - done :], min(2 * size, self._largest)
            if chunk.segment_end:
                yield Chunk(text=text, finish_reason=chunk.finish_reason, segment_end=True)
                frames, done, size, text = empty, 0, self._first, ""
        if len(frames) > done:
            yield Chunk(text=text, audio=await self._sound(frames, done))

    async def _sound(self, frames: torch.Tensor, done: int) -> Audio:
        samples = await self._decode(frames)
        new = samples[self._samples(done) : self._samples(len(frames))]
        return Audio(pcm=new.numpy().tobytes(), sample_rate=self._rate)

    def _samples(self, frames: int) -> int:
        """How many that number of frames decide. Those that follow never change them."""
        return max(0, frames * self._frame_samples - self._held_samples)

    def _usual_widths(self) -> list[int]:
        """The frames that each chunk is decoded from, context included."""
        widths, done, size = {self._context + self._largest}, 0, self._first
        while size < self._largest:
            widths.add(min(done, self._context) + size)
            done, size = done + size, 2 * size
        return sorted(widths)

    def _checked(self, codes: Any) -> torch.Tensor:
        groups, size = self._groups, self._codebook_size
        is_table = isinstance(codes, torch.Tensor) and codes.shape[1:] == (groups,)
        if not is_table or codes.is_floating_point() or codes.is_complex():
            raise invalid(f"codes must be integers of shape [frames, {groups}], got {codes!r:.80}")
        codes = codes.to("cpu", torch.long)
        if ((codes < 0) | (codes >= size)).any():
            raise invalid(f"codes must be from 0 to {size - 1}")
        return codes

    @torch.inference_mode()
    def _decode_batch(self, windows: list[torch.Tensor]) -> list[torch.Tensor]:
        codes = torch.nn.utils.rnn.pad_sequence(windows, batch_first=True).transpose(1, 2)
        (samples,) = self._to_pcm(codes)
        return list(samples[: len(windows)].cpu())


def _is_talkers(chunk: Chunk) -> bool:
    """Its first step and its last may have no frame, and a plugin's data may come alone."""
    return bool(chunk.token_ids or chunk.finish_reason or (chunk.data and chunk.source != INPUT))
