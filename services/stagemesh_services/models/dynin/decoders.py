"""The stages that turn codes into a picture and into sound."""

from __future__ import annotations

import asyncio
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from stagemesh import Audio, Chunk, Param, Request
from stagemesh.chunk import CLIENT
from stagemesh.errors import invalid
from stagemesh.params import resolve
from stagemesh_services.media.images import encode_png
from stagemesh_services.models.dynin import files
from stagemesh_services.models.dynin.image_codec import ImageDecoder
from stagemesh_services.models.dynin.inputs import checked_codes
from stagemesh_services.models.dynin.prompts import IMAGE_CODES, SPEECH_UNITS
from stagemesh_services.models.dynin.reference import REFERENCE
from stagemesh_services.models.dynin.transforms import DECODERS, payloads, require_codes

# The parts of a voice style's name, each with its default first.
_VOICE = {
    "gender": ("female", "male"),
    "emotion": ("neutral", "angry", "disgusted", "fearful", "happy", "sad", "surprised"),
    "speed": ("normal", "fast", "slow"),
    "pitch": ("normal", "high", "low"),
}


class _Decoder(ABC):
    """Decodes the payloads of its own modality, and hands the others on unseen by the client."""

    modality: ClassVar[str]
    codec: ClassVar[str]
    params: ClassVar[dict[str, Param]] = {}

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        declared = {
            "dtype": files.DTYPE,
            "max_batch_size": Param(int, 1, "The most requests decoded at once.", minimum=1),
            self.codec: Param(str, None, "A folder or Hub id."),
        }
        args = resolve(declared, args, "argument")
        dtype = torch.float32 if args["dtype"] == "auto" else getattr(torch, args["dtype"])
        torch.backends.cudnn.deterministic = True  # or a seed would not fix the output
        self._load(files.locate_codec(self.codec, model, args), device, dtype)
        # Side by side and not stacked: padding would let one request change another's output.
        self._threads = ThreadPoolExecutor(args["max_batch_size"], thread_name_prefix="decoder")

    @abstractmethod
    def _load(self, folder: Path, device: str, dtype: torch.dtype) -> None: ...

    @abstractmethod
    def decode(self, payload: Chunk, params: dict[str, Any]) -> Chunk: ...

    async def warmup(self) -> None:
        await self._decoded(Chunk(token_ids=[0] * 4), resolve(self.params, {}))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for payload in payloads(request.inputs):
            require_codes(payload)
            modality = payload.data.get("modality", self.modality)
            if not isinstance(modality, str) or modality not in DECODERS:
                raise invalid(f"a payload's modality is image or audio, got {modality!r:.80}")
            if not payload.token_ids:
                yield Chunk(segment_end=True)
            elif modality != self.modality:
                yield replace(payload, to=sorted(request.targets - {CLIENT}))
            else:
                chunk = await self._decoded(payload, request.params)
                to = sorted(request.targets - set(DECODERS.values()))
                yield replace(chunk, finish_reason=payload.finish_reason, segment_end=True, to=to)

    async def _decoded(self, payload: Chunk, params: dict[str, Any]) -> Chunk:
        return await asyncio.wrap_future(self._threads.submit(self.decode, payload, params))


class Token2Image(_Decoder):
    modality = "image"
    codec = "image_codec"
    reference = REFERENCE

    def _load(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self._decoder = ImageDecoder(folder, device, dtype)

    def decode(self, payload: Chunk, params: dict[str, Any]) -> Chunk:
        codes = checked_codes("image codes", payload.token_ids, IMAGE_CODES)
        if math.isqrt(len(codes)) ** 2 != len(codes) or len(codes) < 4:
            raise invalid(f"an image has a square number of codes, from 4 on; got {len(codes)}")
        return Chunk(image=encode_png(self._decoder(codes)))


class Token2Audio(_Decoder):
    modality = "audio"
    codec = "speech_codec"
    reference = REFERENCE
    params: ClassVar[dict[str, Param]] = {
        **{
            name: Param(str, choices[0], f"The voice's {name}.", choices=choices)
            for name, choices in _VOICE.items()
        },
        "seed": Param(int, None, "Makes the sound repeatable. Default: that of token2text."),
    }

    def _load(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        # Late, to spare token2image the import of transformers.
        from stagemesh_services.models.dynin.speech_codec import SpeechDecoder

        self._decoder = SpeechDecoder(folder, device, dtype)

    def decode(self, payload: Chunk, params: dict[str, Any]) -> Chunk:
        units = checked_codes("speech units", payload.token_ids, SPEECH_UNITS)
        seed = params["seed"]
        if seed is None:
            seed = payload.data.get("seed", secrets.randbits(63))
        if type(seed) is not int:
            raise invalid(f"a payload's seed must be an integer, got {seed!r:.80}")
        if not isinstance(text := payload.data.get("text", ""), str):
            raise invalid(f"a payload's text must be a string, got {text!r:.80}")
        style = "_".join(f"{name}-{params[name]}" for name in _VOICE)
        samples = self._decoder(units, style, seed % 2**63)
        return Chunk(text=text, audio=Audio.from_samples(samples, self._decoder.sample_rate))
