"""From a conversation's text, sounds and pictures to the thinker's prompt."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor, AutoImageProcessor

from stagemesh import Audio, Image, ModelPlugin, invalid
from stagemesh.plugin import Batch, PluginRequest, Sharing
from stagemesh_services.kit import Checkpoint, Windows, decode_image

_AUDIO_ROWS_A_SECOND = 13
# A name that is unlikely in the data which a client sends to its own plugin.
PICTURES = "qwen3_omni.pictures"


@dataclass(frozen=True, eq=False)
class Media:
    """One sound or picture, as the rows that stand for it."""

    rows: torch.Tensor
    # A picture's height and width in rows, and what it adds after each of the first layers.
    grid: tuple[int, int] | None = None
    deepstack: list[torch.Tensor] = field(default_factory=list)
    # Of the sound or picture.
    digest: bytes = b""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.rows, *self.deepstack))


def positions(pieces: Iterable[int | Media]) -> list[tuple[int, int, int]]:
    """Time, height and width of each row."""
    found: list[tuple[int, int, int]] = []
    at = 0
    for piece in pieces:
        if isinstance(piece, Media) and piece.grid:
            found += [(at, at + y, at + x) for y, x in product(*map(range, piece.grid))]
            at += max(piece.grid)
        else:
            found += [(each, each, each) for each in range(at, at + length(piece))]
            at += length(piece)
    return found


def length(piece: int | Media) -> int:
    return 1 if isinstance(piece, int) else len(piece.rows)


class Deepstack(ModelPlugin):
    """Adds to the rows of `data[PICTURES]`, by their starts, after each of the first layers."""

    def __init__(self) -> None:
        self._pictures: dict[int, dict[int, Media]] = {}

    def on_add_request(self, slot: int, request: PluginRequest) -> None:
        self._pictures[slot] = request.data.get(PICTURES, {})

    def on_remove_request(self, slot: int) -> None:
        del self._pictures[slot]

    def sharing(self, slot: int) -> Sharing:
        return Sharing()  # The keys of a picture's rows stand for all that is made of it.

    def prepare_extra_inputs(self, batch: Batch) -> dict[str, Any]:
        seen, levels = [], []
        for slot, rows, at in zip(batch.slots, batch.rows, batch.positions, strict=True):
            for start, media in self._pictures[slot].items():
                first, last = max(start, at.start), min(start + len(media.rows), at.stop)
                if first < last:
                    seen.append(slice(rows.start + first - at.start, rows.start + last - at.start))
                    levels.append([each[first - start : last - start] for each in media.deepstack])
        if not seen:
            return {}
        mask = torch.zeros(1, len(batch.embeds), dtype=torch.bool)
        for here in seen:
            mask[0, here] = True
        return {
            "visual_pos_masks": mask.to(batch.embeds.device),
            "deepstack_visual_embeds": list(map(torch.cat, zip(*levels, strict=True))),
        }


class Encoder:
    """Turns sounds and pictures into rows. It blocks. `room` is what the context has left."""

    def __init__(self, checkpoint: Checkpoint, thinker: Any) -> None:
        self._features = AutoFeatureExtractor.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self._patches = AutoImageProcessor.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self._ears, self._eyes = thinker.audio_tower, thinker.visual
        self._device = checkpoint.device

    @torch.inference_mode()
    def encode(self, given: Audio | Image, digest: bytes, room: int) -> Media:
        media = self._see(given, room) if isinstance(given, Image) else self._hear(given, room)
        return replace(media, digest=digest)

    def _hear(self, audio: Audio, room: int) -> Media:
        rate, parts = self._features.sampling_rate, []
        windows = Windows(rate, 30)
        for window in windows.feed(audio):
            parts.append(window)
            check_room("audio", sum(map(len, parts)) * _AUDIO_ROWS_A_SECOND // rate, room)
        samples = np.concatenate([np.zeros(0, np.float32), *parts, *windows.flush()])
        if len(samples) < self._features.n_fft:
            cause = f"the audio lasts {1000 * len(samples) // rate} ms, too short to hear"
            raise invalid(cause, "audio")
        inputs = self._features(
            samples, sampling_rate=rate, padding=True, truncation=False, return_tensors="pt"
        )
        features = inputs["input_features"][0].to(self._device, self._ears.dtype)
        lengths = torch.tensor(features.shape[1:], device=self._device)
        return Media(self._ears(features, feature_lens=lengths).last_hidden_state)

    def _see(self, image: Image, room: int) -> Media:
        picture = decode_image(image)
        try:
            inputs = self._patches(images=[picture], return_tensors="pt")
        except ValueError as error:
            cause = f"the image of {picture.width} by {picture.height} pixels is too narrow"
            raise invalid(cause, "image") from error
        grid = inputs["image_grid_thw"]
        _, height, width = (grid[0] // self._eyes.spatial_merge_size).tolist()
        check_room("image", height * width, room)
        pixels = inputs["pixel_values"].to(self._device, self._eyes.dtype)
        output = self._eyes(pixels, grid_thw=grid.to(self._device))
        return Media(output.pooler_output, (height, width), output.deepstack_features)


def check_room(kind: str, rows: int, room: int) -> None:
    if rows >= room:
        cause = f"the {kind} takes {rows} tokens or more, but the context has {room} left"
        raise invalid(cause, kind)
