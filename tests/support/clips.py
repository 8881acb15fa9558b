"""Video files as cameras, editors and browsers write them."""

import base64
import io
from fractions import Fraction

import av
import numpy as np

from sounds import _Pipe
from stagemesh import Video

WIDTH, HEIGHT = 128, 64
CODECS = {"mp4": "libx264", "webm": "libvpx", "matroska": "libx264", "gif": "gif"}


def numbered(number, width=WIDTH, height=HEIGHT):
    """Its number in eight bars of black or white, above a red left and a blue right."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2] = 255 * (number >> np.arange(width) * 8 // width & 1)[:, None]
    pixels[height // 2 :, : width // 2] = 200, 30, 30
    pixels[height // 2 :, width // 2 :] = 30, 30, 200
    return pixels


def number_of(picture):
    pixels = np.asarray(picture.resize((WIDTH, HEIGHT)))
    return sum(int(level > 128) << bit for bit, level in enumerate(pixels[16, 8::16, 1]))


def noise(count, width=WIDTH, height=HEIGHT, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8))


def video_url(video):
    """As a part of an OpenAI message, with the type that a browser's recorder gives."""
    url = "data:video/webm;codecs=vp8,opus;base64," + base64.b64encode(video.data).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def filmed(
    frames=30,
    format="mp4",
    codec=None,
    *,
    rate=10,
    times=None,
    sound=None,
    live=False,
    adjust=lambda stream: None,
    colours=None,
    settings=(),
    **options,
):
    """`frames` are arrays, or a count of numbered ones. `sound` is samples at 16 kHz."""
    frames = list(map(numbered, range(frames))) if isinstance(frames, int) else frames
    file = _Pipe() if live else io.BytesIO()
    with av.open(file, "w", format, options) as container:
        stream = container.add_stream(codec or CODECS[format], rate, dict(settings))
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(stream.name, "yuv420p")
        unit = stream.codec_context.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        adjust(stream)
        if sound is not None:
            track = container.add_stream("libopus", 16_000, layout="mono")
        packets = []
        for at, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format=stream.pix_fmt, **colours or {})
            frame.pts, frame.time_base = round(times[at] * 1000) if times else at, unit
            packets += stream.encode(frame)
        packets += stream.encode(None)
        if sound is not None:
            block = av.AudioFrame.from_ndarray(np.float32([sound]), "flt", "mono")
            block.sample_rate, block.pts = 16_000, 0
            packets += track.encode(block) + track.encode(None)
        container.mux(sorted(packets, key=lambda each: each.dts * each.time_base))
    return Video(file.getvalue())
