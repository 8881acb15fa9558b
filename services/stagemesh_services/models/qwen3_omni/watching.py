"""A clip as rows: its frames in pairs through the eyes, and its sound woven in by time."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stagemesh import Audio, MeshError, Param, Video, invalid
from stagemesh_services.kit import Clip
from stagemesh_services.models.qwen3_omni.ears import Ears
from stagemesh_services.models.qwen3_omni.eyes import Eyes
from stagemesh_services.models.qwen3_omni.prompt import Media, Prepared, check_room, grid_places

# As transformers' processor has them.
LEAST_PIXELS, _MOST_PIXELS = 128 * 32 * 32, 768 * 32 * 32
_LEAST_FRAMES, _MOST_FRAMES = 4, 768
PARAMS = {
    "use_audio_in_video": Param(bool, True, "Hears a clip's sound, if it has any."),
    # A pair of frames must last whole seconds, or its position would not be a whole number.
    "video_fps": Param(
        float, 2.0, "The frames taken from each second.", choices=(2.0, 1.0, 0.5, 0.25, 0.1)
    ),
    "video_max_pixels": Param(
        int, _MOST_PIXELS, "The most pixels in a frame.", minimum=32 * 32, maximum=_MOST_PIXELS
    ),
}


class Plan(NamedTuple):
    clip: Clip
    numbers: list[int]
    grid: tuple[int, int]
    # From one pair of frames to the next.
    seconds: int
    sound: Prepared | None
    rows: int


@dataclass(frozen=True)
class Watching:
    """The sense for one request's clips. `per_second` is how many positions a second takes."""

    eyes: Eyes
    ears: Ears
    per_second: int
    params: Mapping[str, Any]

    def key(self, digest: bytes) -> bytes:
        return digest + repr([self.params[name] for name in PARAMS]).encode()

    def prepare(self, video: Video, room: int) -> Plan:
        """It blocks. The frames are only counted, so a clip that is too long costs little."""
        clip, depth, most = Clip(video), self.eyes.depth, self.params["video_max_pixels"]
        seconds = pair_seconds(clip, self.params["video_fps"], depth)
        numbers = _choose(clip, depth / seconds, depth)
        grid = self.eyes.grid(clip.size, min(LEAST_PIXELS, most), most, "video")
        rows = len(numbers) // depth * math.prod(grid)
        check_room("video", rows, room)
        if len(numbers) > _MOST_FRAMES:
            cause = f"the video gives {len(numbers)} frames; the limit is {_MOST_FRAMES}"
            raise invalid(f"{cause}, so lower video_fps", "video")
        if not (clip.has_sound and self.params["use_audio_in_video"]):
            return Plan(clip, numbers, grid, seconds, None, rows)
        with _of_the_video():
            sound = self.ears.prepare(Audio(file=video.data), room - rows)
        return Plan(clip, numbers, grid, seconds, sound, rows + sound.rows)

    async def encode(self, plan: Plan, digest: bytes) -> Media:
        cut = partial(self.eyes.patches, plan.grid)
        pairs = await plan.clip.encode(plan.numbers, cut, self.eyes.levels, self.eyes.depth)
        places = grid_places(plan.grid, len(pairs), plan.seconds * self.per_second)
        heard = plan.sound and (await self.ears.encode(plan.sound, b"")).rows
        return await asyncio.to_thread(_joined, pairs, places, heard, digest)


def pair_seconds(clip: Clip, fps: float, depth: int) -> int:
    """More than `fps` asks for where the clip has fewer frames, so that they keep their times."""
    return max(round(depth / fps), math.ceil(depth / clip.rate - 1e-3))


def _choose(clip: Clip, fps: float, depth: int) -> list[int]:
    count = int(min(max(clip.seconds * fps, _LEAST_FRAMES), clip.count)) // depth * depth
    if not count:
        return [0] * depth
    # In torch's arithmetic, which decides between two neighbours.
    return torch.arange(0, clip.count, clip.count / count).int()[:count].tolist()


def _joined(
    pairs: list[torch.Tensor], places: np.ndarray, heard: torch.Tensor | None, digest: bytes
) -> Media:
    levels = torch.cat(pairs, dim=1)
    if heard is None:
        return Media(levels[0], places, levels[1:], digest)
    # A row of sound has its number as its time, and adds nothing to the deep stack.
    sound = levels.new_zeros(len(levels), *heard.shape)
    sound[0] = heard
    seen, places = (
        len(places),
        np.concatenate([places, np.arange(len(heard))[:, None].repeat(3, 1)]),
    )
    order = np.argsort(places[:, 0], kind="stable")
    levels = torch.cat([levels, sound], dim=1)[:, torch.from_numpy(order)]
    return Media(levels[0], places[order], levels[1:], digest, order >= seen)


@contextmanager
def _of_the_video() -> Iterator[None]:
    try:
        yield
    except MeshError as error:
        cause = f"in the video, {error.message}; use_audio_in_video=false leaves the sound out"
        raise invalid(cause, "video") from error
