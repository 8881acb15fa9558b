"""Reads a sound or video file with PyAV: all of its sound, or an error. It blocks."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagemesh.errors import MeshError, invalid
from stagemesh_services.media.headers import finalised, missing_bytes

MAX_TRACKS = 16
# A player skips a bad frame. More than this in a row could be a word.
_MOST_LOST_SECONDS = 0.2
# The formats that state their length, and by how many seconds a whole file may fall short of it.
# FFmpeg guesses the others' from their size.
_SLACK_SECONDS = {"aiff": 0.5, "flac": 0.5, "mov": 0.5, "flv": 1.0, "matroska": 1.0}
# Here a jump in the timestamps is a time when nothing was recorded, as with a muted microphone.
_TIMED = ("flv", "matroska", "mov")
# Here it is a part that the reader stepped over.
_UNBROKEN, _MOST_JUMP_SECONDS = ("asf", "flac"), 0.5
_PEEK_BYTES = 1 << 18
_BLOCK_SAMPLES = 1 << 16


@dataclass(frozen=True)
class Recording:
    data: bytes
    tracks: list[int]
    seconds: float

    @classmethod
    def survey(cls, data: bytes, most_seconds: float) -> Recording:
        """Measures and checks the file without decoding it. It stops past `most_seconds`."""
        if missing := missing_bytes(data):
            raise _damaged(f"it is {missing} bytes shorter than it states")
        data = finalised(data)
        with _opened(data) as file:
            tracks, stated = _tracks(file), _stated_seconds(file)
            least = stated or _peek(data, most_seconds)
            if least > most_seconds:
                return cls(data, tracks, least)
            seconds, end = _measure(file, tracks, most_seconds)
            if stated and seconds <= most_seconds and end < stated - _SLACK_SECONDS[_kind(file)]:
                raise _damaged(f"it holds {end:.1f} of the {stated:.1f} seconds that it states")
        return cls(data, tracks, seconds)

    def blocks(self, track: int) -> Iterator[tuple[NDArray[np.float32], int]]:
        """Samples as [frames, channels], each block with its rate. Either may change part-way."""
        with _opened(self.data) as file:
            pieces = _pieces(file, file.streams[track])
            for (rate, channels), run in groupby(pieces, lambda p: (p[1], p[0].shape[1])):
                held, size = [], 0
                for samples, _ in run:
                    held.append(samples)
                    if (size := size + len(samples)) * channels >= _BLOCK_SAMPLES:
                        yield np.concatenate(held), rate
                        held, size = [], 0
                if held:
                    yield np.concatenate(held), rate


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    try:
        import av
    except ImportError:
        raise invalid(
            "cannot decode the audio: for files, the server needs "
            "`pip install 'stagemesh[audio]'`. It takes PCM without",
            "audio",
        ) from None
    # With no protocol allowed, a playlist can make FFmpeg open neither a file nor a URL.
    options = {"protocol_whitelist": "none"}
    try:
        file = av.open(io.BytesIO(data), container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(
            f"cannot decode the audio ({len(data)} bytes, starting {data[:12]!r}): Format not "
            "recognised, or its header is damaged or missing. Send a whole file, such as WAV, "
            "FLAC, MP3, Ogg, WebM or MP4",
            "audio",
        ) from None
    with file:
        try:
            yield file
        except (av.FFmpegError, OSError, ValueError) as error:
            raise _damaged("a part of it cannot be read") from error


def _damaged(how: str) -> MeshError:
    return invalid(f"cannot decode the audio, which is damaged or cut short: {how}", "audio")


def _kind(file: Any) -> str:
    return file.format.name.partition(",")[0]


def _tracks(file: Any) -> list[int]:
    """Those to mix, such as a microphone and a call. One in another language is a dubbing."""
    if not file.streams.audio:
        raise invalid(f"the file has no sound: it reads as '{_kind(file)}'", "audio")
    if not (known := [each for each in file.streams.audio if each.codec_context]):
        raise invalid("cannot decode the audio: its codec is unknown", "audio")
    main = next((each for each in known if each.disposition & each.disposition.default), known[0])
    tracks = [each.index for each in known if each.language in (main.language, None, "und")]
    if len(tracks) > MAX_TRACKS:
        raise invalid(
            f"the file has {len(tracks)} sound tracks; the limit is {MAX_TRACKS}", "audio"
        )
    return tracks


def _stated_seconds(file: Any) -> float:
    # In these two, the streams have a duration only when FFmpeg has guessed one.
    is_guess = _kind(file) in ("flv", "matroska") and file.streams.audio[0].duration
    if is_guess or _kind(file) not in _SLACK_SECONDS:
        return 0.0
    return (file.duration or 0) / 1e6


def _peek(data: bytes, seconds: float) -> float:
    """The time of a packet a little past `seconds`, if any. Counting up to it takes far longer."""
    if len(data) > _PEEK_BYTES:
        with suppress(MeshError), _opened(data) as file:
            origin = file.start_time or 0
            if _kind(file) not in ("mpeg", "mpegts"):  # whose clocks may jump
                file.seek(origin + int((seconds + 60) * 1e6))
                packet = next(file.demux())
                return float((packet.pts or 0) * packet.time_base) - origin / 1e6
    return 0.0


def _measure(file: Any, tracks: list[int], most_seconds: float) -> tuple[float, float]:
    """The seconds of sound, and the time at which the last of any stream ends."""
    units = {each.index: float(each.time_base or 0) for each in file.streams}
    kind, origin = _kind(file), (file.start_time or 0) / 1e6
    lengths, end = dict.fromkeys(tracks, 0.0), 0.0
    # These two step over damage without a word, which shows only in where the packets lie.
    watches = len(units) == 1 and kind in ("matroska", "ogg")
    position = carried = 0
    for packet in file.demux():
        index = packet.stream_index
        length = (packet.duration or 0) * units[index]
        stop = (packet.pts or 0) * units[index] + length
        has_begun = index in lengths and (end or kind == "flac")  # which always starts at 0
        if kind in _UNBROKEN and has_begun and stop - length - end > _MOST_JUMP_SECONDS:
            raise _damaged(f"a part is unreadable at {lengths[index]:.1f} seconds")
        end = max(end, stop)
        if index in lengths:
            lengths[index] = max(lengths[index] + length, stop - origin if kind in _TIMED else 0)
            if lengths[index] > most_seconds:
                break
        if watches and (packet.pos or 0) > position:
            if position and packet.pos - position > 1.2 * carried + 2 * packet.size + 1024:
                raise _damaged(f"a part is unreadable at {lengths[index]:.1f} seconds")
            position, carried = packet.pos, 0
        carried += packet.size
    return max(lengths.values()), end


def _pieces(file: Any, stream: Any) -> Iterator[tuple[NDArray[np.float32], int]]:
    is_timed, clock = _kind(file) in _TIMED, (file.start_time or 0) / 1e6
    for frame in _frames(file, stream):
        samples, rate = _samples(frame), frame.sample_rate
        if is_timed and (gap := (frame.time or 0) - clock) > _MOST_LOST_SECONDS:
            step, missing = _BLOCK_SAMPLES // samples.shape[1], round(gap * rate)
            for start in range(0, missing, step):
                yield np.zeros((min(step, missing - start), samples.shape[1]), np.float32), rate
            clock += gap
        clock += len(samples) / max(rate, 1)
        yield samples, rate


def _frames(file: Any, stream: Any) -> Iterator[Any]:
    """Forgives a bad frame, and whatever follows the last good one: a tag, or half a frame."""
    from av import FFmpegError

    seconds = lost_seconds = 0.0
    good_bytes = lost_bytes = position = 0
    for packet in file.demux(stream):
        if not packet.size:  # It would end the decoder's stream.
            continue
        position = (packet.pos or position) + packet.size
        try:
            frames = packet.decode()
        except FFmpegError:
            lost_bytes += packet.size
            lost_seconds += float((packet.duration or 0) * stream.time_base)
            continue
        if lost_bytes:
            by_size = (lost_bytes - 1024) * seconds / max(good_bytes, 1)
            if max(lost_seconds, by_size) > _MOST_LOST_SECONDS:
                raise _damaged(f"a part is unreadable at {seconds:.1f} seconds")
        lost_bytes, lost_seconds, good_bytes = 0, 0.0, good_bytes + packet.size
        seconds += sum(frame.samples / max(frame.sample_rate, 1) for frame in frames)
        yield from frames
    # The AAC reader drops what it cannot read, so its packets do not add up to the file.
    unread = file.size - position if lost_bytes or _kind(file) == "aac" else 0
    if lost_seconds > _MOST_LOST_SECONDS or unread > 4096 or (lost_bytes and not seconds):
        raise _damaged(f"only {seconds:.1f} seconds of it are readable")
    yield from stream.decode(None)


def _samples(frame: Any) -> NDArray[np.float32]:
    array = frame.to_ndarray()
    array = array.T if frame.format.is_planar else array.reshape(-1, frame.layout.nb_channels)
    if array.dtype.kind == "f":
        if not np.isfinite(array).all():
            raise invalid("the audio has samples that are NaN or infinite", "audio")
        return array.clip(-(2.0**31), 2.0**31).astype(np.float32)  # Their squares must be finite.
    scaled = array.astype(np.float32) / np.float32(2 ** (8 * array.itemsize - 1))
    return scaled - 1 if array.dtype.kind == "u" else scaled
