"""A pipeline as three stages: its text encoder, its denoiser and its decoder."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image as Picture

from stagemesh import Batcher, Chunk, Image, Param, Request, invalid
from stagemesh_services.kit import Checkpoint, decode_image, encode_png
from stagemesh_services.models.diffusion import orders, results
from stagemesh_services.models.diffusion.families import Family, Params, family_of
from stagemesh_services.models.diffusion.files import Files
from stagemesh_services.models.diffusion.loading import load_pipeline
from stagemesh_services.models.diffusion.prompts import Prompts, TooLongError
from stagemesh_services.models.diffusion.reference import REFERENCE
from stagemesh_services.models.diffusion.stepping import Runs, Step, own_copy, within_memory

_READ_BY_ALL = ("width", "height", "num_inference_steps", "seed", "n", "previews")
_ALWAYS_SENT = {"width", "height", "seed", "n", "previews", "num_frames", "fps"}
_MOST_TOKENS = 4096  # of a prompt with its pictures
_EMBEDS = ("prompt_embeds", "negative_prompt_embeds")
_WIDEST = 8  # a picture's long side over its short one


def _load(model: str | None, device: str, args: Params, parts: Collection[str]) -> Family:
    files = Files(model, args["revision"])
    family = family_of(files)
    if "scheduler" in parts and family.needs_vae_to_denoise:
        parts = [*parts, "vae"]
    return family(load_pipeline(files, device, args, parts), files)


def _in_turn(name: str) -> Batcher[Callable[[], Any], Any]:
    """Does blocking work alone, the most urgent first."""

    def run(works: list[Callable[[], Any]]) -> list[Any]:
        with torch.no_grad():
            return [within_memory(works[0])]

    return Batcher(run, max_batch_size=1, name=name)


def _pictures(files: list[bytes]) -> list[Picture]:
    pictures = [decode_image(Image(each)) for each in files]
    for width, height in (each.size for each in pictures):
        if max(width, height) > _WIDEST * min(width, height):
            cause = f"a picture's sides may differ by {_WIDEST} times; got {width}x{height}"
            raise invalid(cause, "image")
    return pictures


def _check_size(family: Family, params: Params, max_pixels: int | None) -> None:
    for name in ("width", "height"):
        orders.check_multiple(params, name, family.multiple())
    orders.check_pixels(params["width"], params["height"], params.get("num_frames"), max_pixels)


def _params_in(chunk: Chunk, key: str, source: str, family: Family) -> Params:
    """A caller may enter the graph at any stage, so the limits hold there too."""
    params, reads = chunk.data.get("params"), {*_READ_BY_ALL, *family.reads}
    is_whole = isinstance(params, dict) and params.keys() >= reads & _ALWAYS_SENT
    if not is_whole or not isinstance(chunk.data.get(key), torch.Tensor):
        raise invalid(f"this stage takes only what `{source}` sends")
    for name, value in chunk.data["params"].items():
        if name not in reads or not _is_within(orders.PARAMS[name], value):
            raise invalid(f"`{source}` never sends {name!r:.80} as {value!r:.80}")
    return chunk.data["params"]


def _is_within(param: Param, value: Any) -> bool:
    is_number = param.type is not str and type(value) in (int, param.type)
    return is_number and (param.minimum or 0) <= value <= (param.maximum or value)


class Encoder:
    """It has all the parameters, so that a bad request is refused before it waits for a step."""

    reference = REFERENCE
    openai_tasks = ("draw",)
    message_parts = ("image",)
    tensors = "torch"
    params = orders.PARAMS
    args: ClassVar = Checkpoint.args | orders.LIMITS

    def __init__(self, model: str | None, device: str, args: Params) -> None:
        self._family = _load(model, device, args, ("tokenizer", "processor", "text_encoder"))
        self._prompts, self._max_pixels = Prompts(self._family.pipeline), args["max_pixels"]
        self._run = _in_turn("text_encoder")

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for order in orders.orders(request):
            yield Chunk(data=await self._encode(order), segment_end=True)

    async def _encode(self, order: orders.Order) -> dict[str, Any]:
        family, params, files = self._family, order.params, [each.data for each in order.images]
        unread = [name for name in params if name not in (*_READ_BY_ALL, *family.reads)]
        orders.refuse_unread(params, unread, f"{type(family.pipeline).__name__} does not take it")
        negative = family.settle(params)
        params.pop("negative_prompt", None)
        orders.check_image_count(len(files), *family.images)
        pictures = await asyncio.to_thread(_pictures, files)
        for name, side in zip(("width", "height"), family.default_size(pictures), strict=True):
            params.setdefault(name, side)
        _check_size(family, params, self._max_pixels)

        def embed() -> dict[str, torch.Tensor]:
            embeds = {"prompt_embeds": self._embed(order.prompt, pictures)}
            if negative is not None:
                try:
                    embeds["negative_prompt_embeds"] = self._embed(negative, pictures)
                except TooLongError as error:
                    raise error.as_negative() from None
            return embeds

        return {"params": params, "images": files, **await self._run(embed)}

    def _embed(self, text: str, pictures: list[Picture]) -> torch.Tensor:
        if self._prompts.spells_control(cleaned := self._family.cleaned(text)):
            text = self._prompts.as_text(cleaned)
        return self._family.embed(text, pictures)


class Denoiser:
    reference = REFERENCE
    tensors = "torch"
    params: ClassVar[dict[str, Param]] = {}
    args: ClassVar = Checkpoint.args | orders.LIMITS

    def __init__(self, model: str | None, device: str, args: Params) -> None:
        self._family = _load(model, device, args, ("scheduler", "transformer", "transformer_2"))
        pipeline = self._family.pipeline
        pipeline.vae.decoder = torch.nn.Identity()  # It only encodes the input pictures.
        self._like = device, (pipeline.transformer or pipeline.transformer_2).dtype
        self._runs, self._max_pixels = Runs(), args["max_pixels"]

    def close(self) -> None:
        self._runs.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for chunk in request.inputs:
            if chunk.data or chunk.text or chunk.messages or chunk.image:
                params = _params_in(chunk, "prompt_embeds", "diffusion_encoder", self._family)
                _check_size(self._family, params, self._max_pixels)
                arguments = await asyncio.to_thread(self._arguments, chunk.data, params)
                for index in range(params["n"]):
                    async with aclosing(self._denoise(arguments, params, index)) as steps:
                        async for data in steps:
                            yield Chunk(data=data)

    def _arguments(self, data: dict[str, Any], params: Params) -> Params:
        family = self._family
        arguments = {name: params[name] for name in params.keys() & orders.SETTINGS.keys()}
        arguments |= {"output_type": "latent", "max_sequence_length": family.tokens}
        for name in data.keys() & _EMBEDS:
            shape: tuple[int, ...] = getattr(data[name], "shape", ())
            if len(shape) < 2 or shape[:-2] != family.batch or shape[-2] > _MOST_TOKENS:
                raise invalid(f"'{name}' is not what `diffusion_encoder` makes of one prompt")
            arguments |= family.embeds_arguments(name, data[name].to(*self._like))
        orders.check_image_count(len(files := data.get("images", [])), *family.images)
        if pictures := _pictures(files):
            arguments["image"] = pictures if family.images[1] > 1 else pictures[0]
        return arguments

    async def _denoise(
        self, arguments: Params, params: Params, index: int
    ) -> AsyncGenerator[Params, None]:
        pipeline, seed = own_copy(self._family.pipeline), params["seed"] + index
        guesses = _record_guesses(pipeline.scheduler) if params["previews"] else {}
        latents, params = None, params | {"seed": seed}
        async with aclosing(self._runs(pipeline, seed, arguments)) as events:
            async for event in events:
                if isinstance(event, Step):
                    latents, data = event.latents, results.progress(event, index)
                    guess = guesses.pop(event.number, None)
                    if _is_previewed(event, params["previews"]):
                        data |= {"params": params, "latents": guess}
                    yield data
        yield {"params": params, "latents": latents}


def _is_previewed(step: Step, previews: int) -> bool:
    """They divide the run evenly. The last step has the result instead."""
    before, after = ((previews + 1) * at // step.total for at in (step.number - 1, step.number))
    return before < after and step.number < step.total


def _record_guesses(scheduler: Any) -> dict[int, torch.Tensor]:
    """By step, where the flow would end if it went straight on. The latents are mostly noise."""
    guesses: dict[int, torch.Tensor] = {}
    # In a cycle, it would keep its tensors until the collector runs.
    step, scheduler = type(scheduler).step, weakref.proxy(scheduler)

    def recording(flow: torch.Tensor, time: Any, latents: torch.Tensor, **options: Any) -> Any:
        at = scheduler.step_index or 0
        guesses[at + 1] = latents - float(scheduler.sigmas[at]) * flow
        return step(scheduler, flow, time, latents, **options)

    scheduler.step = recording
    return guesses


class Decoder:
    """It hands the denoiser's progress on, so that a caller has one output to read."""

    reference = REFERENCE
    tensors = "torch"
    params: ClassVar[dict[str, Param]] = {}
    args: ClassVar = Checkpoint.args | orders.LIMITS

    def __init__(self, model: str | None, device: str, args: Params) -> None:
        self._family, self._device = _load(model, device, args, ("vae",)), device
        self._family.pipeline.vae.encoder = torch.nn.Identity()
        self._run, self._max_pixels = _in_turn("vae"), args["max_pixels"]

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for chunk in request.inputs:
            progress = chunk.data.get("progress")
            if progress and "latents" not in chunk.data:
                yield Chunk(data={"progress": progress})
            elif chunk.data or chunk.text or chunk.messages or chunk.image:
                params = _params_in(chunk, "latents", "diffusion_denoiser", self._family)
                _check_size(self._family, params, self._max_pixels)
                yield await self._decoded(chunk.data["latents"], params, progress)

    async def _decoded(self, latents: torch.Tensor, params: Params, progress: Any) -> Chunk:
        if latents.shape != (shape := self._family.latents_shape(params)):
            raise invalid(f"'latents' of this size have the shape {shape}, not {(*latents.shape,)}")
        fps = params.get("fps")
        if progress and fps:
            latents = latents[:, :, :1]  # A clip's preview is its first frame.
        pixels = await self._run(lambda: self._pixels(latents, params))
        if not progress:
            return await asyncio.to_thread(results.result, pixels, params["seed"], fps)
        still = pixels[0] if fps else pixels
        preview = await asyncio.to_thread(lambda: encode_png(results.picture(still)))
        # Not as `image`, which any reader would take for the result.
        return Chunk(data={"progress": progress, "preview": preview.data})

    def _pixels(self, latents: torch.Tensor, params: Params) -> np.ndarray:
        pipeline, size = self._family.pipeline, (params["width"], params["height"])
        pixels = self._family.decode(latents.to(self._device), size)
        if "fps" in params:
            return pipeline.video_processor.postprocess_video(pixels, output_type="np")[0]
        return pipeline.image_processor.postprocess(pixels, output_type="np")[0]
