"""From a conversation's text, sounds and pictures to the thinker's prompt."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoFeatureExtractor, AutoImageProcessor
from transformers.utils import cached_file

from stagemesh import Audio, Image
from stagemesh.errors import invalid
from stagemesh_services.media.audio import Windows
from stagemesh_services.media.images import decode_image

Message = dict[str, Any]
_AUDIO_ROWS_A_SECOND = 13


@dataclass(frozen=True, eq=False)
class Media:
    """One sound or picture, as the rows that stand for it."""

    kind: str  # "audio" or "image"
    rows: torch.Tensor
    # A picture's height and width in rows, and what it adds after each of the first layers.
    grid: tuple[int, int] | None = None
    deepstack: list[torch.Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # By the index of its first row.
    media: dict[int, Media]

    def positions(self, indices: list[int]) -> list[tuple[int, int, int]]:
        """Time, height and width of each row, in a sequence of just these."""
        positions: list[tuple[int, int, int]] = []
        at = 0
        while len(positions) < len(indices):
            media = self.media.get(indices[len(positions)])
            grid = (media and media.grid) or (1, 1)
            positions += [(at, at + y, at + x) for y, x in product(*map(range, grid))]
            at += max(grid)
        return positions


class Encoder:
    """Its methods block. `room` is how many rows the context has left."""

    def __init__(self, checkpoint: str, thinker: Any, device: str) -> None:
        self._features = AutoFeatureExtractor.from_pretrained(checkpoint, trust_remote_code=False)
        self._patches = AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=False)
        self._ears, self._eyes = thinker.audio_tower.to(device), thinker.visual.to(device)
        self._device = device

    @torch.inference_mode()
    def encode(self, given: list[Audio] | Image, room: int) -> Media:
        return self._see(given, room) if isinstance(given, Image) else self._hear(given, room)

    def _hear(self, pieces: list[Audio], room: int) -> Media:
        rate, parts = self._features.sampling_rate, []
        windows = Windows(rate, 30)
        for window in (each for piece in pieces for each in windows.feed(piece)):
            parts.append(window)
            _check_room("audio", sum(map(len, parts)) * _AUDIO_ROWS_A_SECOND // rate, room)
        samples = np.concatenate([np.zeros(0, np.float32), *parts, *windows.flush()])
        if len(samples) < self._features.n_fft:
            raise invalid(f"the audio lasts {1000 * len(samples) // rate} ms, too short to hear")
        inputs = self._features(
            samples, sampling_rate=rate, padding=True, truncation=False, return_tensors="pt"
        )
        features = inputs["input_features"][0].to(self._device, self._ears.dtype)
        lengths = torch.tensor(features.shape[1:], device=self._device)
        return Media("audio", self._ears(features, feature_lens=lengths).last_hidden_state)

    def _see(self, image: Image, room: int) -> Media:
        picture = decode_image(image)
        try:
            inputs = self._patches(images=[picture], return_tensors="pt")
        except ValueError as error:
            raise invalid(f"cannot use the image: {error}") from error
        grid = inputs["image_grid_thw"]
        _, height, width = (grid[0] // self._eyes.spatial_merge_size).tolist()
        _check_room("image", height * width, room)
        pixels = inputs["pixel_values"].to(self._device, self._eyes.dtype)
        output = self._eyes(pixels, grid_thw=grid.to(self._device))
        return Media("image", output.pooler_output, (height, width), output.deepstack_features)


def _check_room(kind: str, rows: int, room: int) -> None:
    if rows >= room:
        raise invalid(f"the {kind} takes {rows} tokens or more, but the context has {room} left")


class Prompter:
    """A message's sounds and pictures are under its key `media`, and go before its text."""

    def __init__(self, checkpoint: str, tokenizer: Any, config: Any) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._template = tokenizer.chat_template or _processor_template(checkpoint)
        thinker = config.thinker_config
        self._marks = {thinker.audio_token_id: "audio", thinker.image_token_id: "image"}

    def prompt(self, messages: list[Message]) -> Prompt:
        media = [each for message in messages for each in message["media"]]
        marked = self._encode(messages)
        found = [self._marks[token] for token in marked if token in self._marks]
        if found != [each.kind for each in media]:
            raise invalid("the text holds the model's own marks for audio or images")
        ids: list[int] = []
        placed: dict[int, Media] = {}
        for token in marked:
            if token in self._marks:
                placed[len(ids)] = each = media[len(placed)]
                ids += [token] * len(each.rows)
            else:
                ids.append(token)
        return Prompt(ids, placed)

    def user_rows(self, ids: list[int]) -> list[int]:
        """Where the user's messages are, with their headers and ends."""
        rows, is_user = [], False
        for at, token in enumerate(ids):
            if token == self._config.im_start_token_id:
                is_user = ids[at + 1 : at + 2] == [self._config.user_token_id]
            if is_user:
                rows.append(at)
        return rows

    def _encode(self, messages: list[Message]) -> list[int]:
        try:
            text = self._tokenizer.apply_chat_template(
                list(map(_for_template, messages)),
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:  # a template may raise anything
            raise invalid(f"the model's chat template refused the messages: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def recordings(given: list[Audio | Image]) -> list[list[Audio] | Image]:
    """Pieces of PCM in a row are one recording. Each file is one too."""
    groups: list[list[Audio] | Image] = []
    for is_pcm, run in groupby(given, lambda each: isinstance(each, Audio) and not each.file):
        if is_pcm:
            groups.append([each for each in run if isinstance(each, Audio)])
        else:
            groups += [[each] if isinstance(each, Audio) else each for each in run]
    return groups


def _for_template(message: Message) -> Message:
    if not message["media"]:
        return message
    parts = [{"type": each.kind} for each in message["media"]]
    return message | {"content": [*parts, {"type": "text", "text": message["content"]}]}


def _processor_template(checkpoint: str) -> str:
    """The released checkpoints keep theirs where only a processor looks."""
    try:
        path = cached_file(checkpoint, "chat_template.json")
    except OSError as error:
        raise invalid(f"{checkpoint} has no chat template") from error
    return json.loads(Path(path).read_text(encoding="utf-8"))["chat_template"]
