"""The protocol's audio formats: PCM at 24 kHz, and G.711."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from stagemesh.media import Audio
from stagemesh_coordinator.http.openai.realtime.unknown import refuse_unknown
from stagemesh_coordinator.tasks.data_urls import from_base64
from stagemesh_coordinator.tasks.errors import ApiError, unsupported
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.sound import INSTALL, RATE, Sound

_PCM = "audio/pcm"
_G711 = {"audio/pcmu": "pcm_mulaw", "audio/pcma": "pcm_alaw"}
_G711_RATE = 8000


@dataclass(frozen=True)
class Format:
    type: str = _PCM

    @classmethod
    def read(cls, fields: BodyFields) -> Format:
        refuse_unknown(fields, "type", "rate")
        format = cls(fields.choice("type", (_PCM, *_G711), _PCM))
        if format.type in _G711 and find_spec("av") is None:
            raise unsupported(fields.path("type"), f"G.711 needs {INSTALL}")
        if fields.take("rate", int, format.rate) != format.rate:
            raise unsupported(fields.path("rate"), f"{format.type} is at {format.rate} Hz")
        return format

    @property
    def rate(self) -> int:
        return RATE if self.type == _PCM else _G711_RATE

    def shown(self) -> dict[str, Any]:
        return {"type": self.type, "rate": RATE} if self.type == _PCM else {"type": self.type}

    def decode(self, text: str, path: str) -> Audio:
        data = from_base64(text, path) if text else b""
        if self.type in _G711:
            data = _samples_of(_G711[self.type])[np.frombuffer(data, np.uint8)].tobytes()
        elif len(data) % 2:  # All the sound after it would be noise.
            raise ApiError(f"'{path}' ends in the middle of a 16-bit sample", path)
        return Audio(pcm=data, sample_rate=self.rate)

    def resampler(self) -> Sound:
        """It gives the PCM that `encode` takes."""
        return Sound("pcm", "session.audio.output.format", streamed=True, rate=self.rate)

    def encode(self, pcm: bytes) -> str:
        if self.type in _G711:
            pcm = _codes_of(_G711[self.type])[np.frombuffer(pcm, "<u2")].tobytes()
        return base64.b64encode(pcm).decode()


# G.711 keeps no state, so FFmpeg is asked once for every value, and a call only looks them up.


@cache
def _samples_of(codec: str) -> Any:
    av = import_module("av")
    decoder = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = _G711_RATE, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    return frame.to_ndarray()[0].astype("<i2")


@cache
def _codes_of(codec: str) -> Any:
    av = import_module("av")
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.layout, encoder.format = _G711_RATE, "mono", "s16"
    samples = np.arange(2**16, dtype=np.uint16).view(np.int16)
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = _G711_RATE
    return np.frombuffer(b"".join(map(bytes, encoder.encode(frame))), np.uint8)
