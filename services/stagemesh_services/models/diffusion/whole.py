"""Any other pipeline that takes a prompt, as one stage."""

from __future__ import annotations

import asyncio
import inspect
import io
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, ClassVar

import numpy as np
import PIL.Image
from grpc import StatusCode

from stagemesh import Chunk, Image, MeshError, Param, Request, invalid
from stagemesh_services.kit import Checkpoint, decode_image
from stagemesh_services.models.diffusion import orders, results
from stagemesh_services.models.diffusion.files import Files
from stagemesh_services.models.diffusion.loading import load_pipeline, pipeline_class
from stagemesh_services.models.diffusion.prompts import Prompts, TooLongError
from stagemesh_services.models.diffusion.reference import REFERENCE
from stagemesh_services.models.diffusion.stepping import Runs, Step, own_copy

_SETTINGS = orders.SETTINGS | {
    "strength": Param(float, None, "How much of a picture to redraw.", minimum=0, maximum=1)
}
_NEEDS_A_PICTURE = re.compile("Img2Img|Inpaint|Fill|Edit|Pix2Pix|Upscale|ImageTo")
# The names under which safety checkers report.
_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")
_FPS = 16


class Whole:
    reference = REFERENCE
    openai_tasks = ("draw",)
    message_parts = ("image",)
    params: ClassVar = (
        orders.PARAMS
        | _SETTINGS
        | {"mask": Param(bytes, None, "A PNG that is transparent where to paint.")}
    )
    args: ClassVar = Checkpoint.args | orders.LIMITS

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        files = Files(model, args["revision"])
        kind = pipeline_class(files)
        self._name, self._takes = kind.__name__, inspect.signature(kind.__call__).parameters
        if not self._takes.keys() >= {"prompt", "generator", "output_type"}:
            raise invalid(f"{model} is a {self._name}, which does not draw from a prompt")
        if sound := next(
            filter(re.compile("audio|vocoder").search, [*files.parts, *self._takes]), 0
        ):
            raise invalid(f"{model} works with sound ({sound}), which this stage would drop")
        self._pipeline = load_pipeline(files, device, args, files.parts)
        self._prompts, self._max_pixels = Prompts(self._pipeline), args["max_pixels"]
        self._runs = Runs()
        # Some pipelines change their models for the length of a call.
        self._one_at_a_time = asyncio.Lock()

    def close(self) -> None:
        self._runs.close()

    async def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        async for order in orders.orders(request):
            self._check(order)
            arguments = await asyncio.to_thread(self._arguments, order)
            for index in range(order.params["n"]):
                async with aclosing(self._draw(arguments, order.params, index)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            yield Chunk(segment_end=True)

    def _check(self, order: orders.Order) -> None:
        params, takes, pipeline = order.params, self._takes, self._pipeline
        if params["previews"]:
            cause = "a pipeline that runs as one stage has no previews, which no checker would see"
            raise invalid(f"'previews' must be 0: {cause}", "previews")
        needs = {name: name for name in _SETTINGS} | {"fps": "num_frames", "mask": "mask_image"}
        unread = [name for name in needs if needs[name] not in takes]
        orders.refuse_unread(params, unread, f"{self._name} does not take it")
        scale = "true_cfg_scale" if "true_cfg_scale" in takes else "guidance_scale"
        if isinstance(value := self._value(params, scale), int | float) and value <= 1:
            orders.refuse_unread(params, ["negative_prompt"], f"it needs a `{scale}` above 1")
        strength, steps = (
            self._value(params, each) for each in ("strength", "num_inference_steps")
        )
        if strength is not None and steps and strength * steps < 1:
            raise invalid(
                f"a 'strength' of {strength} leaves none of the {steps} steps", "strength"
            )
        least = bool(_NEEDS_A_PICTURE.search(self._name))
        orders.check_image_count(len(order.images), least, "image" in takes)
        if "mask_image" in takes and "mask" not in params:
            raise invalid("this model paints inside a 'mask', so it needs one", "mask")
        factor = getattr(pipeline, "vae_scale_factor", None)
        factor = getattr(pipeline, "vae_scale_factor_spatial", factor)
        for name in ("width", "height"):
            orders.check_multiple(params, name, factor or 1)
        width, height = (self._value(params, name) or 1024 for name in ("width", "height"))
        if params.keys() & {"width", "height", "num_frames"}:
            orders.check_pixels(width, height, self._value(params, "num_frames"), self._max_pixels)

    def _value(self, params: dict[str, Any], name: str) -> Any:
        return params.get(name, self._takes[name].default) if name in self._takes else None

    def _arguments(self, order: orders.Order) -> dict[str, Any]:
        names = order.params.keys() & _SETTINGS.keys() & self._takes.keys()
        arguments = {name: order.params[name] for name in names}
        arguments |= {"prompt": self._prompts.as_text(order.prompt), "output_type": "np"}
        if negative := arguments.get("negative_prompt"):
            arguments["negative_prompt"] = self._prompts.as_text(negative)
        if order.images:
            arguments["image"] = picture = decode_image(order.images[0])
            # A side that is not given and has no default may follow the picture's.
            sides = zip(("width", "height"), picture.size, strict=True)
            width, height = (self._value(order.params, name) or side for name, side in sides)
            frames = self._value(order.params, "num_frames")
            orders.check_pixels(width, height, frames, self._max_pixels)
            if "mask" in order.params:
                arguments["mask_image"] = read_mask(order.params["mask"], picture.size)
        return arguments

    async def _draw(
        self, arguments: dict[str, Any], params: dict[str, Any], index: int
    ) -> AsyncGenerator[Chunk, None]:
        seed = params["seed"] + index
        # A task of its own, or a caller who stops reading would hold the pipeline from the rest.
        steps: asyncio.Queue[Step | None] = asyncio.Queue()
        task = asyncio.create_task(self._run(seed, arguments, steps))
        task.add_done_callback(lambda _: steps.put_nowait(None))
        try:
            while step := await steps.get():
                yield Chunk(data=results.progress(step, index))
        finally:
            task.cancel()
        pixels = _pixels(task.result(), params)
        fps = params.get("fps", _FPS) if pixels.ndim == 4 else None
        yield await asyncio.to_thread(results.result, pixels, seed, fps)

    async def _run(self, seed: int, arguments: dict[str, Any], steps: asyncio.Queue[Any]) -> Any:
        has_stepped = False
        try:
            async with (
                self._one_at_a_time,
                aclosing(self._runs(own_copy(self._pipeline), seed, arguments)) as events,
            ):
                async for event in events:
                    if not isinstance(event, Step):
                        return event.output
                    has_stepped = True
                    steps.put_nowait(event._replace(latents=None))
        except TooLongError as error:
            is_negative = error.text == arguments.get("negative_prompt")
            raise (error.as_negative() if is_negative else error) from None
        except ValueError as error:  # It is how a pipeline refuses its arguments.
            if has_stepped:
                raise
            raise invalid(f"{self._name} refused the request: {error}") from error


def read_mask(file: bytes, size: tuple[int, int]) -> PIL.Image.Image:
    """White where the file is transparent, as diffusers wants it."""
    try:
        found = decode_image(Image(file)).size
    except MeshError as error:
        raise invalid(f"'mask': {error.message}", "mask") from None
    mask = PIL.Image.open(io.BytesIO(file))
    if found != size or mask.size != size:
        raise invalid(f"'mask' must be upright, with the picture's {size[0]}x{size[1]}", "mask")
    if not (clear := np.asarray(mask.convert("RGBA"))[..., 3] == 0).any():
        raise invalid("'mask' has no transparent pixel, so nothing would be painted", "mask")
    return PIL.Image.fromarray(clear).convert("L")


def _pixels(output: Any, params: dict[str, Any]) -> np.ndarray:
    if any(any(getattr(output, flag, None) or ()) for flag in _FLAGS):  # It is all black.
        cause = "the model's safety checker withheld the result; try another prompt or seed"
        raise MeshError(StatusCode.FAILED_PRECONDITION, cause)
    pixels = np.asarray(output[0][0])
    for name, made in zip(("width", "height", "num_frames"), pixels.shape[-2::-1], strict=False):
        if params.get(name, made) != made:
            raise invalid(f"this model rounds a '{name}' of {params[name]} to {made}", name)
    return pixels
