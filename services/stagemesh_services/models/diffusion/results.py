"""The chunks that a caller gets: progress, previews, and a PNG or an MP4."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import PIL.Image
from grpc import StatusCode

from stagemesh import Chunk, MeshError, Video
from stagemesh_services.kit import encode_png
from stagemesh_services.models.diffusion.stepping import Step

# ITU-T H.273's number for BT.601, by which FFmpeg converts. Players guess another for large frames.
_BT601 = 6
# So that the same frames give the same bytes. Threads would otherwise follow the machine, and with
# AVX-512, x264's rate control would depend on memory that it never set.
_X264 = {"crf": "17", "threads": "4", "x264-params": "cpu-independent=1"}


def progress(step: Step, index: int) -> dict[str, Any]:
    """`index` says which of the `n` results this is a step of."""
    return {"progress": {"index": index, "step": step.number, "steps": step.total}}


def result(pixels: np.ndarray, seed: int, fps: int | None) -> Chunk:
    """From a pipeline's "np" output for one picture, or with `fps` for one clip."""
    if fps:
        return Chunk(video=_mp4(pixels, fps), data={"seed": seed})
    return Chunk(image=encode_png(picture(pixels)), data={"seed": seed})


def picture(pixels: np.ndarray) -> PIL.Image.Image:
    if not np.isfinite(pixels).all():  # They would be shown as black.
        cause = "the model made values that are not numbers; a wider `dtype` may help"
        raise MeshError(StatusCode.INTERNAL, cause)
    return PIL.Image.fromarray((pixels * 255).round().astype(np.uint8))


def _mp4(frames: np.ndarray, fps: int) -> Video:
    import av  # Pictures do without it.

    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, options=_X264)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt, stream.codec_context.colorspace = "yuv420p", _BT601
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(picture(frame))))
        container.mux(stream.encode())
    return Video(file.getvalue(), "video/mp4")
