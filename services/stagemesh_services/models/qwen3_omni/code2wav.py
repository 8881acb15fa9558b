"""The code2wav stage: frames of codes in, sound out."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from torch.nn.functional import embedding

from stagemesh import Chunk, Param, Request
from stagemesh_services.kit import Checkpoint, CodecDecoder, Vocoder
from stagemesh_services.models.qwen3_omni.network import MODEL_TYPE, SAMPLE_RATE, load_part
from stagemesh_services.models.qwen3_omni.reference import REFERENCE


def decoder_of(model: Any) -> CodecDecoder:
    table, offsets = model.code_embedding.weight, model.code_offset.flatten()
    return CodecDecoder(model, lambda codes, _: embedding(codes + offsets, table).mean(1))


class Code2Wav:
    """Its decoder has state, so `context_frames` is accepted and changes nothing."""

    tensors = "numpy"
    reference = REFERENCE
    args = Checkpoint.args | Vocoder.args
    params: ClassVar[dict[str, Param]] = {}

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        auto = "float32" if device == "cpu" else None  # Few CPUs have fast 16-bit convolutions.
        checkpoint = Checkpoint(model, device, args, model_type=MODEL_TYPE, auto_dtype=auto)
        decoder = decoder_of(load_part(checkpoint, "code2wav"))
        config = checkpoint.config.code2wav_config
        self._vocoder = Vocoder(
            decoder,
            device,
            args,
            groups=config.num_quantizers,
            codebook_size=config.codebook_size,
            sample_rate=SAMPLE_RATE,
            frame_samples=decoder.frame_samples,
            held_samples=decoder.held_samples,
            has_state=True,
        )
        self.warmup = self._vocoder.warmup

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        return self._vocoder(request)
