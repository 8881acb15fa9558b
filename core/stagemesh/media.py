"""Sound, pictures and clips as chunks carry them."""

from __future__ import annotations

import mimetypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Audio:
    """Either the bytes of a `file`, or signed 16-bit little-endian `pcm` with its rate."""

    file: bytes = b""
    pcm: bytes = b""
    sample_rate: int = 0
    channels: int = 1

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Audio:
        return cls(file=Path(path).read_bytes())

    @classmethod
    def from_samples(cls, samples: ArrayLike, sample_rate: int) -> Audio:
        """From int16, or floats in [-1, 1], shaped [frames] or [frames, channels]."""
        array = np.asarray(samples)
        if array.ndim not in (1, 2) or (array.dtype != np.int16 and array.dtype.kind != "f"):
            raise ValueError(
                "samples must be int16 or float, shaped [frames] or [frames, channels]; "
                f"got {array.dtype} {list(array.shape)}"
            )
        if array.dtype != np.int16:
            array = np.clip(np.rint(array.astype(np.float32) * 32768), -32768, 32767)
        channels = array.shape[1] if array.ndim == 2 else 1
        return cls(pcm=array.astype("<i2").tobytes(), sample_rate=sample_rate, channels=channels)

    def samples(self) -> NDArray[np.float32]:
        """The PCM as floats in [-1, 1): [frames], or [frames, channels] for several channels."""
        if self.file:
            raise ValueError("this audio is an encoded file, not PCM")
        samples = np.frombuffer(self.pcm, "<i2").astype(np.float32) / np.float32(32768)
        return samples if self.channels == 1 else samples.reshape(-1, self.channels)

    def __repr__(self) -> str:
        if self.file:
            return f"Audio(file=<{len(self.file)} bytes>)"
        return (
            f"Audio(pcm=<{len(self.pcm)} bytes>, "
            f"sample_rate={self.sample_rate}, channels={self.channels})"
        )


@dataclass(frozen=True, slots=True, repr=False)
class _File:
    data: bytes
    mime_type: str = ""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Path(path).read_bytes(), mimetypes.guess_type(path)[0] or "")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<{len(self.data)} bytes>, {self.mime_type!r})"


@dataclass(frozen=True, slots=True, repr=False)
class Image(_File):
    """The bytes of a picture file."""


@dataclass(frozen=True, slots=True, repr=False)
class Video(_File):
    """The bytes of a video file, with its sound if it has any."""


Medium = Image | Audio | Video
# By the name of the field of a chunk that carries each.
KINDS: dict[str, type[Medium]] = {"image": Image, "audio": Audio, "video": Video}


def kind_of(part: str | Medium) -> str:
    return next((name for name, kind in KINDS.items() if isinstance(part, kind)), "text")
