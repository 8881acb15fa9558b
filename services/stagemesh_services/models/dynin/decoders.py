"""The stages that turn codes into a picture and into sound."""

from __future__ import annotations

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar

import torch

from stagemesh import Audio, Batcher, Chunk, Param, Request, invalid
from stagemesh_services.kit import Checkpoint, encode_png
from stagemesh_services.models.dynin.files import codec, codec_args
from stagemesh_services.models.dynin.image_codec import ImageDecoder
from stagemesh_services.models.dynin.plan import VOICE, defaults
from stagemesh_services.models.dynin.prompts import IMAGE_CODES, SPEECH_UNITS, checked_codes
from stagemesh_services.models.dynin.reference import REFERENCE
from stagemesh_services.models.dynin.speech_codec import SpeechDecoder
from stagemesh_services.models.dynin.transforms import ANSWER, check_wanted, receive_payload

_ARGS = {
    "dtype": Checkpoint.args["dtype"],
    "max_batch_size": Param(int, 1, "The most requests decoded at once.", minimum=1),
}


class _Decoder(ABC):
    """A stage that decodes the codes of its modality, and hands others on unseen by the client."""

    modality: ClassVar[str]
    params: ClassVar[dict[str, Param]] = {}
    internal = (f"data.{ANSWER}",)

    def __init__(self, max_batch_size: int) -> None:
        torch.backends.cudnn.deterministic = True  # or a seed would not fix the output
        # Side by side and not stacked: padding would let one request change another's output.
        self._threads = threads = ThreadPoolExecutor(max_batch_size, thread_name_prefix="decoder")
        self._decode: Batcher[tuple[Chunk, dict[str, Any]], Chunk] = Batcher(
            lambda items: list(threads.map(lambda item: self.decode(*item), items)), max_batch_size
        )

    @abstractmethod
    def decode(self, payload: Chunk, params: dict[str, Any]) -> Chunk: ...

    async def warmup(self) -> None:
        await self._decode((Chunk(token_ids=[0] * 4), defaults(self.params)))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for payload in receive_payload(request):
            modality = payload.data.get("modality", self.modality)
            if modality not in ("image", "audio"):
                raise invalid(f"a payload's modality is image or audio, got {modality!r:.80}")
            has_codes = payload.token_ids and ANSWER not in payload.data
            if has_codes and modality == self.modality:
                chunk = await self._decode((payload, request.params))
                reason, data = payload.finish_reason, {ANSWER: modality}
                yield replace(chunk, data=data, finish_reason=reason, segment_end=True)
            elif has_codes and (onward := sorted(request.targets - {"client"})):
                yield replace(payload, to=onward)
            else:
                # Only the last stage can tell that the request's task has led nowhere.
                if payload.data and request.outputs <= {"text", "image", "audio"}:
                    check_wanted(request, str(payload.data.get(ANSWER, modality)))
                answer = {ANSWER: payload.data[ANSWER]} if ANSWER in payload.data else {}
                yield Chunk(data=answer, segment_end=True)


class Token2Image(_Decoder):
    modality = "image"
    reference = REFERENCE
    args: ClassVar[dict[str, Param]] = _ARGS | codec_args("image_codec")

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        super().__init__(args["max_batch_size"])
        self._decoder = ImageDecoder(codec("image_codec", model, device, args, args["dtype"]))

    def decode(self, payload: Chunk, params: dict[str, Any]) -> Chunk:
        codes = checked_codes("image codes", payload.token_ids, IMAGE_CODES)
        if math.isqrt(len(codes)) ** 2 != len(codes) or len(codes) < 4:
            raise invalid(f"an image has a square number of codes, from 4 on; got {len(codes)}")
        return Chunk(image=encode_png(self._decoder(codes)))


class Token2Audio(_Decoder):
    modality = "audio"
    reference = REFERENCE
    args: ClassVar[dict[str, Param]] = _ARGS | codec_args("speech_codec")
    params: ClassVar[dict[str, Param]] = {
        **{
            name: Param(str, choices[0], f"The voice's {name}.", choices=choices)
            for name, choices in VOICE.items()
        },
        "seed": Param(int, None, "Makes the sound repeatable. Default: that of token2text."),
    }

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        super().__init__(args["max_batch_size"])
        self._decoder = SpeechDecoder(codec("speech_codec", model, device, args, args["dtype"]))

    def decode(self, payload: Chunk, params: dict[str, Any]) -> Chunk:
        units = checked_codes("speech units", payload.token_ids, SPEECH_UNITS)
        seed = params["seed"]
        if seed is None:
            seed = payload.data.get("seed", secrets.randbits(63))
        if type(seed) is not int:
            raise invalid(f"a payload's seed must be an integer, got {seed!r:.80}")
        if not isinstance(text := payload.data.get("text", ""), str):
            raise invalid(f"a payload's text must be a string, got {text!r:.80}")
        samples = self._decoder(units, [params[name] for name in VOICE], seed % 2**63)
        return Chunk(text=text, audio=Audio.from_samples(samples, self._decoder.sample_rate))
