"""The decoder's steps. Each window has a slot, in which its keys and values stay where they are."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from stagemesh_services.kit import graphed
from stagemesh_services.models.whisper import plain
from stagemesh_services.models.whisper.alignment import SAMPLES_A_STATE, timings
from stagemesh_services.models.whisper.layers import DecoderLayers
from stagemesh_services.models.whisper.reading import Reading
from stagemesh_services.models.whisper.streams import Stream
from stagemesh_services.models.whisper.vocabulary import Vocabulary
from stagemesh_services.models.whisper.writer import Writer

# Tokens in a pass. The largest holds a whole text, which a window that lost its slot feeds again.
_BUCKETS = (4, 16, 32, 64, 128, 256, 512)

_Lines = list[tuple[int, ...]]


def slot_bytes(config: Any, dtype: torch.dtype) -> int:
    rows = 2 * config.max_source_positions + 3 * config.max_target_positions
    return config.decoder_layers * rows * config.d_model * dtype.itemsize + 4 * config.vocab_size


class Decoder:
    """`forward` and `advance` are for a `Stepper` of at most `slots` writers.

    A writer's output is its reading, once its text has ended.
    """

    def __init__(
        self,
        layers: DecoderLayers,
        ops: Any,
        config: Any,
        vocabulary: Vocabulary,
        heads: list[list[int]] | None,
        silence: torch.Tensor,
        slots: int,
    ) -> None:
        self._layers, self._ops, self._start = layers, ops, vocabulary.start
        self._states, device = len(silence), silence.device
        self._slots: dict[Writer, int] = {}
        # One more holds silence, has no noise, and takes what padding writes.
        self._spare = slots
        self._largest = max(_BUCKETS[-1], config.max_target_positions)
        self._buckets = () if ops is plain else (*_BUCKETS[:-1], self._largest)
        # Its steps are short, and would otherwise wait for whole passes of the encoder.
        self._stream = Stream(device, -1)
        with self._stream.entered():
            depth, count = config.decoder_layers, config.decoder_attention_heads
            size, positions = config.d_model // count, config.max_target_positions
            self._sound = silence.new_empty(depth, slots + 1, 2, count, self._states, size)
            self._past = silence.new_empty(depth, slots + 1, 3, count, positions, size)
            self._bias = None if silence.is_cuda else silence.new_zeros(slots + 1, self._states)
            self._noise = torch.zeros(slots + 1, vocabulary.size, device=device)
            self._bars = vocabulary.bars().to(device)
            self._telling = torch.tensor(vocabulary.telling, device=device)
            self._heads = torch.tensor(_alignment_heads(heads, depth, count), device=device)
            layers.listen(silence, self._sound[:, -1])
            examples = [self._tables([], [], size) for size in self._buckets]
            self._run = graphed(self._step, device, examples)
            for example in examples:
                self._run(*example)  # A graph's first replay uploads it.
            span = torch.tensor([self._spare, 0, 1, 1], dtype=torch.int32)
            self._past[:, -1] = 0
            look = partial(ops.look, self._past, self._sound, self._heads)
            self._look = graphed(look, device, [[span]] if self._buckets else [])
            self._look(span)
        self._stream.wait()

    def forward(self, writers: list[Writer]) -> list[np.ndarray]:
        """For each writer, the lines of `choose` that it asked for."""
        answers = []
        with self._stream.entered():
            self._seat(writers)
            for rows, asks, counts in self._passes(writers):
                size = next((each for each in self._buckets if each >= len(rows)), 0)
                found, at = self._run(*self._tables(rows, asks, size)).cpu().numpy().copy(), 0
                for count in counts:
                    answers.append(found[at : at + count])
                    at += count
        return answers

    def advance(self, writer: Writer, answers: np.ndarray) -> tuple[Reading | None, bool]:
        if not np.isfinite(answers[0, 1]):
            raise FloatingPointError("the model's output is not a number; try `dtype: float32`")
        if not writer.take(answers):
            return None, False
        reading, tokens = writer.reading, len(writer.reading.logprobs)
        states = min(len(writer.job.samples) // SAMPLES_A_STATE, self._states)
        span = np.array([self._slots.pop(writer), writer.prefix - 1, tokens, states], np.int32)
        with self._stream.entered():
            found = self._look(torch.from_numpy(span)).cpu().numpy()
        reading.timings = timings(found[:tokens].tolist(), states)
        return reading, True

    def _seat(self, writers: list[Writer]) -> None:
        if not (newcomers := [each for each in writers if each not in self._slots]):
            return
        # One that was cancelled after this step chose it still has a row in it.
        held = self._slots.items()
        self._slots = {each: at for each, at in held if each in writers or not each.is_abandoned}
        free = sorted(set(range(self._spare)).difference(self._slots.values()), reverse=True)
        for writer in newcomers:
            if not free:  # Then one is held by a writer that has given way to the more urgent.
                free.append(self._slots.pop(next(w for w in self._slots if w not in writers)))
            slot, states, kept = free[-1], len(writer.encoded), writer.job.kept
            self._layers.listen(writer.encoded, self._sound[:, slot, :, :, :states])
            if self._bias is not None:
                self._bias[slot, :states] = kept.bias if kept else 0
            self._slots[writer], writer.fed = free.pop(), 0

    def _passes(self, writers: list[Writer]) -> Iterator[tuple[_Lines, _Lines, list[int]]]:
        """The lines of `rows` and `asks`, and how many answers each writer gets."""
        rows: _Lines = []
        asks: _Lines = []
        counts: list[int] = []
        for writer in writers:
            own = self._rows(writer)
            if len(rows) + len(own) > self._largest:
                yield rows, asks, counts
                rows, asks, counts = [], [], []
            rows += own
            counts.append(1 if writer.ids else len(own))
            rules = len(writer.ids) == writer.prefix, self._draw(writer)
            asks += [(at, *rules) for at in range(len(rows) - counts[-1], len(rows))]
        yield rows, asks, counts

    def _rows(self, writer: Writer) -> _Lines:
        slot, fed, states = self._slots[writer], writer.fed, len(writer.encoded)
        if not writer.ids:
            return [(self._start, slot, 0, 0, *view) for view in writer.views()]
        tokens = enumerate(writer.ids[fed:])
        return [(token, slot, fed + at, at, 0, states, states) for at, token in tokens]

    def _draw(self, writer: Writer) -> int:
        """The line of noise whose sum with the logits is highest at a token drawn by its odds."""
        if writer.chance is None or not writer.ids:
            return self._spare
        noise = self._noise[self._slots[writer]].exponential_(generator=writer.next_chance())
        noise.clamp_(min=1e-30).log_().mul_(-max(writer.job.temperature, 1e-3))
        return self._slots[writer]

    def _tables(self, rows: _Lines, asks: _Lines, size: int) -> list[torch.Tensor]:
        """Padded to `size` here, since a graph would otherwise run its last step's lines again."""
        tables = []
        for lines, idle in (rows, (0, self._spare, 0, 0, 0, 1, 1)), (asks, (0, 0, self._spare)):
            table = np.empty((max(size, len(lines)), len(idle)), np.int32)
            table[: len(lines)], table[len(lines) :] = lines or idle, idle
            tables.append(torch.from_numpy(table))
        return tables

    def _step(self, rows: torch.Tensor, asks: torch.Tensor) -> torch.Tensor:
        logits = self._layers(rows, asks[:, 0], self._sound, self._past, self._bias)
        return self._ops.choose(logits, asks, self._bars, self._noise, self._telling)


def _alignment_heads(heads: list[list[int]] | None, depth: int, count: int) -> list[list[int]]:
    """The heads that follow the sound as it is written down, as pairs of layer and head."""
    # A distilled checkpoint may list its teacher's. Its authors' default is the later half.
    if not heads or any(layer >= depth or head >= count for layer, head in heads):
        return [[layer, head] for layer in range(depth // 2, depth) for head in range(count)]
    return heads
