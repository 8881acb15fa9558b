"""The code2wav stage: frames of codes in, sound out, in chunks that grow."""

from __future__ import annotations

from collections.abc import AsyncIterator
from math import prod
from typing import Any, ClassVar

import torch

from stagemesh import Audio, Batcher, Chunk, Param, Request
from stagemesh.chunk import has_content
from stagemesh.errors import invalid
from stagemesh.params import resolve
from stagemesh_services.engines.torch.runner import choose_dtype
from stagemesh_services.kit.checkpoint import LOAD_FORMAT, load_format
from stagemesh_services.models import chat
from stagemesh_services.models.qwen3_omni.graphs import Graphs
from stagemesh_services.models.qwen3_omni.network import SAMPLE_RATE, load_code2wav
from stagemesh_services.models.qwen3_omni.reference import CODE2WAV_REFERENCE

ARGS = {
    "dtype": chat.ARGS["dtype"],
    "load_format": LOAD_FORMAT,
    "max_batch_size": Param(int, 8, "The most chunks in one pass, up to 8.", minimum=1),
    "first_chunk_frames": Param(int, 4, "Later chunks double in size.", minimum=1),
    "chunk_frames": Param(int, 25, "The most frames in a chunk.", minimum=1),
    # One at least, since the end of a frame's sound depends on the next frame.
    "context_frames": Param(int, 25, "Earlier frames that a chunk is decoded with.", minimum=1),
}
_MAX_GRAPH_BATCH = 8


class Code2Wav:
    tensors = "torch"
    reference = CODE2WAV_REFERENCE
    params: ClassVar[dict[str, Param]] = {}

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        args = resolve(ARGS, args, "argument")
        # Few CPUs have fast 16-bit convolutions.
        name = "float32" if (args["dtype"], device) == ("auto", "cpu") else args["dtype"]
        with load_format(args["load_format"], device):
            self._model = load_code2wav(model, choose_dtype(name, device)).to(device)
        self._config = config = self._model.config
        self._largest, self._context = args["chunk_frames"], args["context_frames"]
        self._first = min(args["first_chunk_frames"], self._largest)
        self._frame_samples = prod([*config.upsample_rates, *config.upsampling_ratios])
        # Each block's transposed convolution holds back one step of its input.
        rates = config.upsample_rates
        self._held_samples = sum(prod(rates[block:]) for block in range(len(rates)))
        self._pass_size = min(args["max_batch_size"], _MAX_GRAPH_BATCH)
        self._graphs = Graphs(self._forward, torch.device(device))
        sizes = sorted({min(1 << bits, self._pass_size) for bits in range(4)})
        with torch.inference_mode():
            self._graphs.capture(
                (torch.zeros(size, config.num_quantizers, width, dtype=torch.long),)
                for width in self._usual_widths()
                for size in sizes
            )
        self._decode = Batcher(self._decode_batch, self._pass_size)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        empty = torch.zeros(0, self._config.num_quantizers, dtype=torch.long)
        # `frames` starts with `done` whose sound has been sent.
        frames, done, size = empty, 0, self._first
        async for chunk in request.inputs:
            if "codes" in chunk.data:
                frames = torch.cat([frames, self._checked(chunk.data["codes"])])
            elif has_content(chunk) and not (chunk.token_ids or chunk.finish_reason):
                raise invalid("code2wav takes a talker's chunks, with `codes` in their data")
            while len(frames) - done >= (1 if chunk.segment_end else size):
                end = min(len(frames), done + size)
                yield await self._sound(frames[:end], done)
                done = min(end, self._context)
                frames, size = frames[end - done :], min(2 * size, self._largest)
            if chunk.segment_end:
                yield Chunk(finish_reason=chunk.finish_reason, segment_end=True)
                frames, done, size = empty, 0, self._first
        if len(frames) > done:
            yield await self._sound(frames, done)

    async def _sound(self, frames: torch.Tensor, done: int) -> Chunk:
        samples = await self._decode(frames)
        new = samples[self._samples(done) : self._samples(len(frames))]
        return Chunk(audio=Audio(pcm=new.numpy().tobytes(), sample_rate=SAMPLE_RATE))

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
        groups, size = self._config.num_quantizers, self._config.codebook_size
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
        (samples,) = self._graphs(codes)
        return list(samples[: len(windows)].cpu())

    def _forward(self, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The module's own forward, but with a mask that is made without asking the host."""
        model, at = self._model, torch.arange(codes.shape[2], device=codes.device)
        behind = at[:, None] - at
        mask = (behind >= 0) & (behind < self._config.sliding_window)
        states = model.pre_transformer(
            inputs_embeds=model.code_embedding(codes + model.code_offset).mean(1),
            attention_mask={"sliding_attention": mask[None, None]},
        ).last_hidden_state.transpose(1, 2)
        for block in [*(each for pair in model.upsample for each in pair), *model.decoder]:
            states = block(states)
        return ((states[:, 0].float() * 32768).round().clamp(-32768, 32767).short(),)
