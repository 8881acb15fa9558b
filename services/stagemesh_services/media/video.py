"""A video as numbered frames at a steady rate, of which only those asked for are made."""

from __future__ import annotations

import asyncio
import contextvars
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from stagemesh.errors import MeshError, invalid
from stagemesh.media import Video
from stagemesh_services.media.footage import Footage, damaged, opened, survey
from stagemesh_services.media.upright import Screen

Prepared = TypeVar("Prepared")
Encoded = TypeVar("Encoded")

# About 24,000 frames of 1080p, which is a minute or two of one core.
MAX_DECODED_PIXELS = 50_000_000_000
# What a clip with no steady rate counts as.
_USUAL_RATE = 30
# WebM rounds each time to a millisecond.
_ROUNDING_SECONDS = 0.002
# Prepared items that wait for their encoder: enough to fill a pass.
_MOST_AHEAD = 8
# An open decoder holds up to 16 frames at full size, so few clips are read at once.
_decoders = ThreadPoolExecutor(4, "video")


class Clip:
    """A whole video, measured and checked. Making one blocks, and decodes only its first frame.

    It has `count` frames of `size`, at `rate` a second. Where the file's own rate varies, frame
    `n` is the one that a player shows at `n / rate` seconds.
    """

    def __init__(self, video: Video) -> None:
        self._data = video.data
        self._footage = footage = survey(video.data)
        self.has_sound = footage.has_sound
        self.rate, self._shown = _steady(footage)
        self.count = len(self._shown)
        self.seconds = self.count / self.rate
        with opened(self._data) as (file, stream):
            frames = self._decoded(file, stream, lambda: 0, threading.Event())
            self._screen = Screen(stream, frames)
        self.size = self._screen.size

    def frames(self, numbers: Sequence[int]) -> Iterator[PIL.Image.Image]:
        """Those frames as upright RGB, each decoded as it is asked for. `numbers` must not fall."""
        return self._pictures(numbers, threading.Event())

    async def encode(
        self,
        numbers: Sequence[int],
        prepare: Callable[..., Prepared],
        encode: Callable[[Prepared], Coroutine[Any, Any, Encoded]],
        group: int = 1,
    ) -> list[Encoded]:
        """`await encode(prepare(*frames))` for each `group` of those frames, while more decode.

        `prepare` runs on the decoder's thread. A cancel or an error stops all of it.
        """
        if len(numbers) % group:
            raise ValueError(f"{len(numbers)} frames do not make groups of {group}")
        loop, tasks = asyncio.get_running_loop(), list[asyncio.Task[Encoded]]()
        stop, places = threading.Event(), threading.Semaphore(_MOST_AHEAD)

        def start(item: Prepared) -> None:
            if not stop.is_set():
                tasks.append(loop.create_task(encode(item)))
                tasks[-1].add_done_callback(finish)

        def finish(task: asyncio.Task[Encoded]) -> None:
            if task.cancelled() or task.exception():
                stop.set()
            places.release()

        def feed() -> None:
            with closing(self._pictures(numbers, stop)) as pictures:
                while places.acquire() and not stop.is_set():
                    if len(frames := list(islice(pictures, group))) < group:
                        return
                    loop.call_soon_threadsafe(start, prepare(*frames))

        try:
            await loop.run_in_executor(_decoders, contextvars.copy_context().run, feed)
            return await asyncio.gather(*tasks)
        finally:
            stop.set()
            places.release()
            for task in tasks:
                task.cancel()

    def _pictures(
        self, numbers: Sequence[int], stop: threading.Event
    ) -> Generator[PIL.Image.Image, None, None]:
        if (np.diff([0, *numbers]) < 0).any():
            raise ValueError("the numbers of frames must start at 0 or more, and not fall")
        if self._footage.is_open_ended:
            list(self._find(deque([len(self._footage.stamps) - 1]), stop))
        yield from self._find(deque(self._shown[list(numbers)].tolist()), stop)

    def _find(self, left: deque[int], stop: threading.Event) -> Iterator[PIL.Image.Image]:
        if self._footage.is_stamped:
            self._check_work(left, skips=True)
            # Not every frame that is marked as a key can be decoded from. Damage fails twice.
            with suppress(MeshError):
                yield from self._read(left, stop, skips=True)
        if left and not stop.is_set():
            self._check_work(left, skips=False)
            yield from self._read(left, stop, skips=False)

    def _check_work(self, wanted: Sequence[int], skips: bool) -> None:
        packets = np.sort(self._footage.packets[list(wanted)])
        ends = packets + 1
        starts = np.append(0, ends[:-1])
        if skips:
            starts = np.maximum(starts, self._footage.keys[packets])
        _check_decoded(int((ends - starts).sum()) * self.size[0] * self.size[1])

    def _read(
        self, left: deque[int], stop: threading.Event, skips: bool
    ) -> Iterator[PIL.Image.Image]:
        """Takes from `left` each frame that it gives, by its place among the file's."""
        footage, last, last_at, pixels = self._footage, None, -1, 0
        with opened(self._data) as (file, stream), self._screen.converter() as converter:
            frames = self._decoded(file, stream, lambda: left[0] if skips and left else 0, stop)
            for at, frame in enumerate(frames):
                _check_decoded(pixels := pixels + frame.width * frame.height)
                if footage.is_stamped:
                    at = int(footage.stamps.searchsorted(frame.pts or 0, "right")) - 1
                # Some codecs spend a packet on a frame that is never shown.
                while left and (left[0] == at or (last and left[0] == last_at + 1 < at)):
                    yield self._screen.show(frame if left.popleft() == at else last, converter)
                if not left or left[0] < at:
                    break
                last, last_at = frame, at
        if left and not stop.is_set():
            raise damaged(f"the frame at {footage.times[left[0]]:.1f} seconds cannot be read")

    def _decoded(
        self, file: Any, stream: Any, wanted: Callable[[], int], stop: threading.Event
    ) -> Iterator[Any]:
        """The stream's frames, less those before the key frame of the next that is `wanted`."""
        footage, has_skipped = self._footage, False
        # An empty packet would end the decoder's stream.
        packets = (each for each in file.demux(stream) if each.size)
        for packet, key in zip(packets, footage.keys, strict=False):
            if stop.is_set():
                return
            if key < footage.keys[footage.packets[wanted()]]:
                has_skipped = True
                continue
            if has_skipped and packet.is_keyframe:
                stream.codec_context.flush_buffers()
            has_skipped = False
            yield from map(_whole, packet.decode())
        yield from map(_whole, stream.decode(None))


def _whole(frame: Any) -> Any:
    if frame.is_corrupt:
        raise damaged("a part of it cannot be read")
    return frame


def _check_decoded(pixels: int) -> None:
    if pixels > MAX_DECODED_PIXELS:
        raise invalid(
            f"the video's frames take over {MAX_DECODED_PIXELS:,} pixels to decode; "
            "send a smaller or shorter one, or one with more key frames",
            "video",
        )


def _steady(footage: Footage) -> tuple[float, NDArray[np.intp]]:
    """A rate, and for each frame at that rate, the place of the file's frame that is shown."""
    times, count = footage.times, len(footage.stamps)
    mean = count / max(float(times[-1]), _ROUNDING_SECONDS)
    for rate in (*footage.stated_rates, mean):
        if np.abs(times * rate - np.arange(count + 1)).max() < 0.5:
            return rate, np.arange(count)
    rate = max(mean, _USUAL_RATE)
    # However briefly the last frame is shown, it tells how a screen's recording ends.
    reaching_last = math.ceil((times[-2] - _ROUNDING_SECONDS / 2) * rate) + 1
    ticks = np.arange(max(1, reaching_last, round(times[-1] * rate))) / rate
    return rate, times[:-1].searchsorted(ticks + _ROUNDING_SECONDS, "right") - 1
