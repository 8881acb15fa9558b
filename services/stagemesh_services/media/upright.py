"""A decoded frame of a video, as a player shows it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageOps
from PIL.Image import Transpose

from stagemesh_services.media.footage import check_pixels, damaged

# FFmpeg's numbers for PQ and HLG, which look washed out if taken as they are, and for BT.709.
_HIGH_RANGE, _USUAL = (16, 18), 1
# The last converter that mapped them. Its table takes seconds to make, and may fit the next clip.
_spare = deque[Any](maxlen=1)


class Screen:
    """Shows each frame at the `size` of the clip's first."""

    def __init__(self, stream: Any, frames: Iterator[Any]) -> None:
        self._stretch, codec = float(stream.sample_aspect_ratio or 1), stream.codec_context
        # Only the file has a browser's, and VP8's decoder puts its own in their place.
        self._colours = (codec.colorspace, codec.color_range) if codec.name == "vp8" else None
        if (first := next(frames, None)) is None:
            raise damaged("none of its frames can be read")
        self._turns, self._is_high = _turns(first), first.color_trc in _HIGH_RANGE
        width, height = self._square(first)
        self.size = (height, width) if Transpose.TRANSPOSE in self._turns else (width, height)

    @contextmanager
    def converter(self) -> Iterator[Any]:
        """PyAV's reformatter, which keeps its tables from frame to frame."""
        from av.video.reformatter import VideoReformatter

        spare = _spare if self._is_high else deque()
        try:
            converter = spare.pop()
        except IndexError:
            converter = VideoReformatter()
        try:
            yield converter
        finally:
            spare.append(converter)

    def show(self, frame: Any, converter: Any) -> PIL.Image.Image:
        if self._colours:
            frame.colorspace, frame.color_range = self._colours
        is_high = frame.color_trc in _HIGH_RANGE
        colours = {"dst_color_trc": _USUAL, "dst_color_primaries": _USUAL} if is_high else {}
        rgb = converter.reformat(frame, *self._square(frame), "rgb24", threads=1, **colours)
        picture = PIL.Image.fromarray(rgb.to_ndarray())
        for turn in self._turns:
            picture = picture.transpose(turn)
        # A browser changes the size as the window or the connection does.
        return picture if picture.size == self.size else ImageOps.pad(picture, self.size)

    def _square(self, frame: Any) -> tuple[int, int]:
        """Its size in square pixels."""
        size = max(1, round(frame.width * self._stretch)), frame.height
        check_pixels(*size)
        return size


def _turns(frame: Any) -> list[Transpose]:
    """What the display matrix asks for, to the nearest quarter turn. It may also mirror."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return []
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_sideways = abs(b) > abs(a)
    wanted = {
        Transpose.TRANSPOSE: is_sideways,
        Transpose.FLIP_LEFT_RIGHT: (c if is_sideways else a) < 0,
        Transpose.FLIP_TOP_BOTTOM: (b if is_sideways else d) < 0,
    }
    return [turn for turn, is_wanted in wanted.items() if is_wanted]
