"""What a request asks for: its prompt, its pictures and its parameters, within their limits."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any, NamedTuple

from stagemesh import Conversation, Image, Param, Request, invalid, parts_of

# By diffusers' names. Where one is not given, the pipeline's own default holds.
SETTINGS = {
    "width": Param(int, None, "In pixels.", minimum=16, maximum=4096),
    "height": Param(int, None, "In pixels.", minimum=16, maximum=4096),
    "num_frames": Param(int, None, "The length of a clip.", minimum=1, maximum=481),
    "num_inference_steps": Param(int, None, "The denoiser's steps.", minimum=1, maximum=200),
    "guidance_scale": Param(float, None, "How closely to follow.", minimum=0, maximum=50),
    "guidance_scale_2": Param(float, None, "For a second transformer.", minimum=0, maximum=50),
    "true_cfg_scale": Param(float, None, "The negative prompt's weight.", minimum=0, maximum=50),
    "negative_prompt": Param(str, None, "What to steer away from."),
}
PARAMS = SETTINGS | {
    "seed": Param(int, None, "Fixes the noise. By default it is drawn.", minimum=0),
    "n": Param(int, 1, "How many to make. The seed goes up by one.", minimum=1, maximum=10),
    "previews": Param(int, 0, "How many previews of each to send.", minimum=0, maximum=50),
    "output_format": Param(str, None, "Of pictures and previews.", choices=("png",)),
    "fps": Param(int, None, "A clip's frames a second.", minimum=1, maximum=120),
}
LIMITS = {"max_pixels": Param(int, None, "The most in a picture, or in a clip.", minimum=1)}

MAX_IMAGES = 10
_MAX_CHARACTERS = 32_000
# Far beyond what any of these models reads. It only stops a flood from being collected.
_CONTEXT = 4096
_PICTURE_PIXELS, _CLIP_PIXELS = 2048 * 2048, 1280 * 720 * 161


class Order(NamedTuple):
    prompt: str
    images: list[Image]
    # The parameters that have a value, which the seed always has.
    params: dict[str, Any]


async def orders(request: Request) -> AsyncIterator[Order]:
    """One for each turn. Of a conversation, only the last message counts."""
    is_asked = False
    async for turn in Conversation(request, _CONTEXT, takes=("image",)):
        is_asked, question = True, turn.messages[-1]
        if not question["content"].strip():
            raise invalid("the prompt is empty", "text")
        params = {name: value for name, value in request.params.items() if value is not None}
        params.pop("output_format", None)  # Declared, so that another is refused before the steps.
        texts = {"text": question["content"], "negative_prompt": params.get("negative_prompt", "")}
        for name, text in texts.items():
            if len(text) > _MAX_CHARACTERS:
                raise invalid(f"'{name}' has over {_MAX_CHARACTERS} characters", name)
        if params.setdefault("seed", secrets.randbelow(2**32)) + params["n"] > 2**63:
            raise invalid("the last of the seeds does not fit in 64 bits", "seed")
        images = [part for part in parts_of(question) if isinstance(part, Image)]
        yield Order(question["content"], images, params)
    if not is_asked:
        raise invalid("there is no prompt", "text")


def refuse_unread(params: Mapping[str, Any], unread: Collection[str], why: str) -> None:
    for name in unread:
        if params.get(name, "") != "":  # Clients send an empty negative prompt for none.
            raise invalid(f"'{name}' would have no effect: {why}", name)


def check_image_count(count: int, least: int, most: int) -> None:
    if count < least:
        raise invalid("this model changes a picture, so it needs one", "image")
    if count > most:
        takes = f"at most {most}" if most else "none"
        raise invalid(f"got {count} input picture(s), and this model takes {takes}", "image")


def check_multiple(params: Mapping[str, Any], name: str, step: int, start: int = 0) -> None:
    if name in params and (over := (params[name] - start) % step):
        rule = f"a multiple of {step}" + (f", plus {start}" if start else "")
        near = params[name] - over or step
        raise invalid(f"'{name}' must be {rule}, such as {near}; got {params[name]}", name)


def check_pixels(width: int, height: int, frames: int | None, most: int | None) -> None:
    most = most or (_CLIP_PIXELS if frames else _PICTURE_PIXELS)
    if width * height * (frames or 1) > most:
        size = f"{width}x{height}" + (f" in {frames} frames" if frames else "")
        raise invalid(f"{size} is over the limit of {most:,} pixels (args.max_pixels)", "width")
