"""The model: a window of sound goes in, and what it made of it comes out."""

from __future__ import annotations

import logging
from contextlib import nullcontext

import torch
from transformers import WhisperForConditionalGeneration

from stagemesh import Stepper, invalid
from stagemesh_services.kit import Checkpoint, prepack_linears
from stagemesh_services.models.whisper import padding
from stagemesh_services.models.whisper.decoder import Decoder, slot_bytes
from stagemesh_services.models.whisper.encoder import Encoder
from stagemesh_services.models.whisper.layers import DecoderLayers, EncoderLayers, operations
from stagemesh_services.models.whisper.reading import Job, Reading
from stagemesh_services.models.whisper.vocabulary import Vocabulary
from stagemesh_services.models.whisper.writer import Writer

logger = logging.getLogger(__name__)

_USUAL_SLOTS, _MOST_SLOTS = 8, 64
# Kept free for the graphs, which are captured after the slots are counted.
_GRAPH_BYTES = 1 << 30


class Network:
    def __init__(self, checkpoint: Checkpoint, max_batch_size: int | None) -> None:
        features, device = checkpoint.processor.feature_extractor, torch.device(checkpoint.device)
        self.window_seconds, self.config = features.chunk_length, checkpoint.config
        if (activation := self.config.activation_function) != "gelu":
            raise invalid(f"{checkpoint.name} has the activation '{activation}', not 'gelu'")
        self.vocabulary = Vocabulary(checkpoint)
        model = checkpoint.load(WhisperForConditionalGeneration).to(device).requires_grad_(False)
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            ops = operations(device)
        self.hearing = EncoderLayers(model.model.encoder, features, ops)
        self.writing = DecoderLayers(model.model.decoder, model.proj_out, ops)
        del model  # It keeps the weights that have been replaced.
        if device.type == "cpu":
            prepack_linears(self.hearing, checkpoint.dtype)
            prepack_linears(self.writing, checkpoint.dtype)
        slots = _slots(device, slot_bytes(self.config, checkpoint.dtype), max_batch_size)
        self._encoder = Encoder(self.hearing, device, features.n_samples, slots)
        heads = getattr(checkpoint.generation_config, "alignment_heads", None)
        self.decoder = Decoder(
            self.writing, ops, self.config, self.vocabulary, heads, self._encoder.silence, slots
        )
        self._stepper = Stepper(self.decoder.forward, self.decoder.advance, slots, name="decoder")

    async def read(self, job: Job) -> Reading:
        states = nullcontext(job.earlier.encoded) if job.earlier else self._encoder(job)
        async with states as encoded:
            writer = Writer(job, encoded, self.vocabulary, self.config)
            try:
                [reading] = [each async for each in self._stepper(writer)]
            finally:
                writer.is_abandoned = True
        return reading

    def sample(self, length: int) -> padding.Sample | None:
        """A GPU reads whole windows, for which it has graphs."""
        is_on_gpu = self._encoder.silence.is_cuda
        return None if is_on_gpu else padding.sample(length, self.config.max_source_positions)

    def close(self) -> None:
        self._encoder.close()
        self._stepper.close()


def _slots(device: torch.device, each: int, asked: int | None) -> int:
    if device.type != "cuda":
        return asked or _USUAL_SLOTS
    torch.cuda.empty_cache()
    slots = slots_that_fit(each, *torch.cuda.mem_get_info(device), asked)
    if asked and slots < asked:
        logger.warning("max_batch_size is %d, but the GPU has room for %d windows", asked, slots)
    return slots


def slots_that_fit(each: int, free: int, total: int, asked: int | None = None) -> int:
    """A twentieth of the card by default, and only half of what the stages on it have left."""
    wanted = asked or min(max(total // 20 // each, _USUAL_SLOTS), _MOST_SLOTS)
    return max(min(wanted, (free - _GRAPH_BYTES) // 2 // each), 1)
