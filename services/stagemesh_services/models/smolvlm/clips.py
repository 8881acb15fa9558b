"""Which of a clip's frames SmolVLM2 sees, and the words that it was trained to find around them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np

from stagemesh import Image, MeshError, Video, parts_of
from stagemesh_services.kit import Checkpoint, Clip

# It also bounds the numbers that have to be spelt.
MOST_FRAMES = 99
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


class Sampling(NamedTuple):
    fps: float
    most: int
    # A frame's longer side is first resized to this, and then both to a tile's.
    size: dict[str, int]


class Chosen(NamedTuple):
    """One of a turn's clips, the frames that are taken from it, and what stands for each."""

    number: int
    video: Video
    clip: Clip
    numbers: list[int]
    frame: Image


def read_sampling(checkpoint: Checkpoint) -> Sampling:
    """As transformers reads it, whose own reader needs torchvision."""
    settings: Any = checkpoint.json("processor_config.json").get("video_processor")
    for name in ("video_preprocessor_config.json", "preprocessor_config.json"):
        with suppress(MeshError):
            settings = settings or checkpoint.json(name)
    old = settings.get("video_sampling", {})
    most = old.get("max_frames") or settings.get("num_frames") or 64
    size = settings.get("size") or old["video_size"]
    return Sampling(old.get("fps") or settings.get("fps") or 1, min(most, MOST_FRAMES), size)


def choose(clip: Clip, sampling: Sampling, most: int | None) -> list[int]:
    """Evenly from the first frame to the last. A long clip loses a second at each end."""
    most = most or sampling.most
    count = max(1, min(round(sampling.fps * clip.seconds), most))
    first, last = 0, clip.count - 1
    if clip.seconds - 2 > most * sampling.fps:
        inner = int(clip.rate), min(int(clip.count - clip.rate), last)
        first, last = inner if inner[0] < inner[1] else (first, last)
    return np.unique(np.linspace(first, last, count, dtype=int)).tolist()


def with_frames(message: dict[str, Any], clips: list[Chosen]) -> dict[str, Any]:
    """Each clip becomes words and frames, since the checkpoint's template would drop it."""
    spread = {id(each.video): each for each in clips}
    if not any(id(part) in spread for part in parts_of(message)):
        return message
    parts: list[Any] = []
    for part in parts_of(message):
        parts += _parts(spread[id(part)]) if id(part) in spread else [part]
    return message | {"parts": parts, "content": "".join(p for p in parts if isinstance(p, str))}


def _parts(chosen: Chosen) -> Iterator[str | Image]:
    count, length = spelt(len(chosen.numbers)), timedelta(seconds=int(chosen.clip.seconds))
    yield f"You are provided the following series of {count} frames "
    yield f"from a {length} [H:MM:SS] video.\n"
    for number in chosen.numbers:
        minutes, seconds = divmod(int(number / chosen.clip.rate), 60)
        yield f"\nFrame from {minutes:02}:{seconds:02}:"
        yield chosen.frame
    yield "\n\n"


def spelt(number: int) -> str:
    if number < 20:
        return _SMALL.split()[number]
    tens, ones = divmod(number, 10)
    return _TENS.split()[tens - 2] + (f"-{spelt(ones)}" if ones else "")
