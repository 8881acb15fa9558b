"""Opens a video file with PyAV, and finds when each frame is shown without decoding any."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagemesh.errors import MeshError, invalid
from stagemesh_services.media.containers import FLAWS

MAX_SECONDS = 3600
MAX_FRAMES = 60 * MAX_SECONDS
# A file of a few kilobytes can claim billions of pixels. This admits a 5K screen.
MAX_PIXELS = 4096 * 4096
_MOST_PACKETS = 4 * MAX_FRAMES
_MOST_STREAMS = 64
# A recording of a broadcast begins with frames that lean on a key frame which it lacks.
_MOST_LEAD_SECONDS = 1.0
# The sound may begin a little before the first frame, and no player shows that.
_SAME_START_SECONDS = 0.2
# By how much a whole file may fall short of the length that it states.
_SLACK_SECONDS = 1.0


class Footage(NamedTuple):
    # Of the frames in the order shown: their timestamps, and the numbers of their packets.
    stamps: NDArray[np.int64]
    packets: NDArray[np.intp]
    # For each packet, the number of the key frame's from which it is decoded, or -1.
    keys: NDArray[np.intp]
    # False where the file has only the order of decoding, so that frames must be counted.
    is_stamped: bool
    # From the clip's start, when each frame appears, and then when the last one ends.
    times: NDArray[np.float64]
    stated_rates: list[float]
    has_sound: bool
    # True where only decoding shows that the last frame is cut.
    is_open_ended: bool


def damaged(how: str) -> MeshError:
    return invalid(f"cannot decode the video, which is damaged or cut short: {how}", "video")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        cause = f"the video has {width}x{height} pixels a frame; the limit is {MAX_PIXELS:,}"
        raise invalid(cause, "video")


@contextmanager
def opened(data: bytes) -> Iterator[tuple[Any, Any]]:
    """The file, and the stream that a player would show."""
    try:
        import av
    except ImportError:
        cause = "cannot decode the video: the server needs `pip install 'stagemesh[audio]'`"
        raise invalid(cause, "video") from None
    limits = {
        "protocol_whitelist": "none",
        "format_whitelist": ",".join(FLAWS),
        "max_streams": str(_MOST_STREAMS),
    }
    # Opening decodes a frame too. A decoder pads each row before it counts.
    decoding = {"max_pixels": str(2 * MAX_PIXELS)}
    try:
        file = av.open(
            io.BytesIO(data), options=decoding, container_options=limits, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(
            f"cannot decode the video ({len(data)} bytes, starting {data[:12]!r}): it is of "
            "another kind, or damaged or cut short. Send a whole MP4, MOV, WebM, MKV, AVI, "
            "MPEG-TS or GIF file",
            "video",
        ) from None
    with file:
        stream = _main_stream(file)
        # Or it would paint over damage with what lies around it.
        stream.codec_context.options = decoding | {"err_detect": "explode"}
        try:
            yield file, stream
        except (av.FFmpegError, OSError) as error:
            raise damaged("a part of it cannot be read") from error


def _main_stream(file: Any) -> Any:
    moving = [s for s in file.streams.video if not s.disposition & s.disposition.attached_pic]
    if not moving:
        raise invalid("the video has no frames; send sound alone as audio", "video")
    stream = next((s for s in moving if s.disposition & s.disposition.default), moving[0])
    if not stream.codec_context:
        raise invalid("cannot decode the video: its codec is unknown", "video")
    if not stream.codec_context.width:  # A decoder that refuses the size forgets it.
        raise damaged(f"its frames have no size, or one over the limit of {MAX_PIXELS:,} pixels")
    check_pixels(stream.codec_context.width, stream.codec_context.height)
    return stream


def survey(data: bytes) -> Footage:
    """Refuses a file that is not whole, or is past the limits."""
    with opened(data) as (file, stream):
        kind, unit = file.format.name.partition(",")[0], float(stream.time_base)
        # Of other files, and of a recorder's WebM, FFmpeg guesses the length.
        is_stated = kind == "mov" or (kind == "matroska" and not stream.duration)
        stated = (file.duration or 0) / 1e6 * is_stated
        origin = (file.start_time or 0) / 1e6
        _check_length(stated - max(origin, 0), stream.frames * (kind == "mov"))
        is_stamped = kind != "avi"
        frames, end, carried, has_sound = _packets(file, stream, is_stamped)
        if flaw := FLAWS[kind](data, carried):
            raise damaged(flaw)
        if end < stated - _SLACK_SECONDS or _is_beyond(stream, len(data)):
            raise damaged(f"it holds {end:.1f} of the {stated:.1f} seconds that it states")
        rates = [float(each) for each in (stream.average_rate, stream.guessed_rate) if each]

    stamps, lengths, is_key, is_shown = np.array(frames, np.int64).reshape(-1, 4).T
    first, keys = stamps[is_key == 1][:1], _keys(stamps, is_key)
    if not len(first) or ((first - stamps[keys < 0]) * unit > _MOST_LEAD_SECONDS).any():
        raise damaged("it does not begin with a whole frame")
    packets = np.flatnonzero((is_shown == 1) & (keys >= 0))
    packets = packets[stamps[packets].argsort(kind="stable")]
    if not len(stamps := stamps[packets]):
        raise invalid("the video has no frames", "video")
    times = (stamps - stamps[0]) * unit
    usual = float(np.median(np.diff(times))) if len(times) > 1 else 1 / (rates or [1])[0]
    times = np.append(times, times[-1] + (lengths[packets[-1]] * unit or usual))
    if has_sound and (lead := stamps[0] * unit - origin) > _SAME_START_SECONDS:
        times[1:] += lead
    _check_length(times[-1], len(stamps))
    return Footage(stamps, packets, keys, is_stamped, times, rates, has_sound, kind == "mpegts")


def _keys(stamps: NDArray[np.int64], is_key: NDArray[np.int64]) -> NDArray[np.intp]:
    """By the order of decoding: what an edit hides has stamps among those of other frames."""
    keys = np.maximum.accumulate(np.where(is_key, np.arange(len(stamps)), -1))
    # A frame that is shown before its key frame also leans on the run before.
    is_leading = (keys >= 0) & (stamps < stamps[keys])
    return np.where(is_leading, np.append(-1, keys)[keys], keys)


def _packets(file: Any, stream: Any, is_stamped: bool) -> tuple[list[Any], float, int, bool]:
    """Each frame's stamp, length and flags. Of all streams: the end, the bytes, and any sound."""
    frames: list[tuple[int, int, bool, bool]] = []
    units = {each.index: float(each.time_base or 0) for each in file.streams}
    sounds, end, has_sound = {each.index for each in file.streams.audio}, 0.0, False
    unit, latest, carried = units[stream.index], None, 0
    for count, packet in enumerate(file.demux()):
        if count > _MOST_PACKETS:
            raise invalid(f"the video has more than {_MOST_PACKETS:,} packets", "video")
        if not packet.size:
            continue
        index, length = packet.stream_index, packet.duration or 0
        stamp = packet.pts if is_stamped else packet.dts
        end = max(end, ((stamp or 0) + length) * units.get(index, 0))
        carried += packet.size
        has_sound |= index in sounds
        if index != stream.index:
            continue
        if packet.is_corrupt or stamp is None:
            raise damaged(f"frame {len(frames) + 1} is not whole")
        if packet.is_keyframe and not packet.is_discard:
            if latest is not None and stamp < latest:
                raise damaged("its clock runs backwards, as when files are joined")
            latest = stamp
        frames.append((stamp, length, packet.is_keyframe, not packet.is_discard))
        _check_length((stamp - max(frames[0][0], 0)) * unit, len(frames))
    chapters = (each for each in file.streams if each.discard == each.discard.all)
    carried += sum(entry.size for each in chapters for entry in each.index_entries)
    return frames, end, carried, has_sound


def _is_beyond(stream: Any, size: int) -> bool:
    """Whether the file's index lists frames after its end."""
    entries = stream.index_entries
    return bool(len(entries)) and entries[-1].pos + entries[-1].size > size


def _check_length(seconds: float, frames: int) -> None:
    if seconds > MAX_SECONDS:
        cause = f"the video lasts {seconds:.0f} seconds or more; the limit is {MAX_SECONDS}"
        raise invalid(cause, "video")
    if frames > MAX_FRAMES:
        raise invalid(f"the video has more than {MAX_FRAMES:,} frames", "video")
