"""What differs among the pipelines that are split: before their steps, and after them.

The steps themselves are always the pipeline's own.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL.Image import Image as Picture

from stagemesh import invalid
from stagemesh_services.models.diffusion.files import Files
from stagemesh_services.models.diffusion.orders import MAX_IMAGES, check_multiple, refuse_unread
from stagemesh_services.models.diffusion.prompts import TooLongError

Params = dict[str, Any]
Size = tuple[int, int]

_AREA = 1024 * 1024


class Family(ABC):
    """Its methods use only those parts of `pipeline` that their stage has loaded."""

    # The least and the most input pictures.
    images = (0, 0)
    # The parameters that only some families read.
    reads: tuple[str, ...] = ("guidance_scale", "negative_prompt")
    # The prompt's tokens that the model reads, as the pipeline's `max_sequence_length`.
    tokens = 512
    # The axes of a prompt's embeddings before those of its tokens and their width.
    batch: tuple[int, ...] = (1,)
    needs_vae_to_denoise = False

    def __init__(self, pipeline: Any, files: Files) -> None:
        self.pipeline, self.files = pipeline, files

    def multiple(self) -> int:
        """Of a side's pixels."""
        return 2 * self.pipeline.vae_scale_factor

    def default_size(self, pictures: list[Picture]) -> Size:
        return 1024, 1024

    @abstractmethod
    def settle(self, params: Params) -> str | None:
        """Refuses what the pipeline would ignore, and gives the negative prompt that it reads."""

    def cleaned(self, text: str) -> str:
        """As the tokenizer will get it."""
        return text

    @abstractmethod
    def embed(self, text: str, pictures: list[Picture]) -> torch.Tensor: ...

    def embeds_arguments(self, name: str, embeds: torch.Tensor) -> Params:
        return {name: embeds}

    def latents_shape(self, params: Params) -> tuple[int, ...]:
        """As the steps leave them. Here, a row for each patch of 2 by 2."""
        config = self.pipeline.vae.config
        rows = params["width"] * params["height"] // self.multiple() ** 2
        return 1, rows, 4 * (config.get("z_dim") or config.latent_channels)

    @abstractmethod
    def decode(self, latents: torch.Tensor, size: Size) -> torch.Tensor:
        """From the latents as the steps leave them, to pixels from -1 to 1."""


def _negative(params: Params, scale: str, default: float, off: float) -> str | None:
    if params.get(scale, default) > off:
        return params.get("negative_prompt", "")
    refuse_unread(params, ["negative_prompt"], f"it needs a `{scale}` above {off}")
    return None


def _decode_causal(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    """Wan's VAE, which is Qwen-Image's too. The two divisions round as diffusers' do."""
    latents = latents.to(vae.dtype)
    mean, std = (
        torch.tensor(each).view(1, -1, 1, 1, 1).to(latents)
        for each in (vae.config.latents_mean, vae.config.latents_std)
    )
    return vae.decode(latents / (1.0 / std) + mean).sample


def _patches(latents: torch.Tensor, size: Size, side: int) -> torch.Tensor:
    """A row for each patch becomes `[1, channels, height, width]`."""
    return latents.transpose(1, 2).reshape(1, -1, size[1] // side, size[0] // side)


def _unpatched(patches: torch.Tensor) -> torch.Tensor:
    # The layout chooses a GPU's kernels, and so the last bits of the result.
    return torch.nn.functional.pixel_shuffle(patches, 2).contiguous()


class ZImage(Family):
    batch = ()

    def settle(self, params: Params) -> str | None:
        return _negative(params, "guidance_scale", 5, 0)

    def embed(self, text: str, pictures: list[Picture]) -> torch.Tensor:
        return self.pipeline.encode_prompt(text, do_classifier_free_guidance=False)[0][0]

    def embeds_arguments(self, name: str, embeds: torch.Tensor) -> Params:
        if len(embeds) > self.tokens:  # Past its table of positions, a GPU's context would break.
            raise TooLongError("", len(embeds), self.tokens)
        return {name: [embeds]}

    def latents_shape(self, params: Params) -> tuple[int, ...]:
        sides = (params[name] // self.pipeline.vae_scale_factor for name in ("height", "width"))
        return 1, self.pipeline.vae.config.latent_channels, *sides

    def decode(self, latents: torch.Tensor, size: Size) -> torch.Tensor:
        vae = self.pipeline.vae
        scaled = latents.to(vae.dtype) / vae.config.scaling_factor
        return vae.decode(scaled + vae.config.shift_factor).sample


class QwenImage(Family):
    reads = ("guidance_scale", "true_cfg_scale", "negative_prompt")
    tokens = 1024

    def __init__(self, pipeline: Any, files: Files) -> None:
        super().__init__(pipeline, files)
        self._is_distilled = files.json("transformer/config.json").get("guidance_embeds")

    def settle(self, params: Params) -> str | None:
        if self._is_distilled and "guidance_scale" not in params:
            raise invalid("this distilled model needs a 'guidance_scale'", "guidance_scale")
        if not self._is_distilled and params.get("guidance_scale", 1) != 1:
            why = "this model is guided by `true_cfg_scale` and a `negative_prompt`"
            refuse_unread(params, ["guidance_scale"], why)
        if "negative_prompt" in params:
            return _negative(params, "true_cfg_scale", 4, 1)
        if params.setdefault("true_cfg_scale", 1.0) > 1:
            why = "it needs a `negative_prompt`, which may be a space"
            refuse_unread(params, ["true_cfg_scale"], why)
        return None

    def embed(self, text: str, pictures: list[Picture]) -> torch.Tensor:
        return self.pipeline.encode_prompt(text, max_sequence_length=self.tokens)[0]

    def embeds_arguments(self, name: str, embeds: torch.Tensor) -> Params:
        # The pipeline warns without a mask, and drops one that hides nothing.
        return {name: embeds, f"{name}_mask": embeds.new_ones(embeds.shape[:2], dtype=torch.long)}

    def decode(self, latents: torch.Tensor, size: Size) -> torch.Tensor:
        picture = _unpatched(_patches(latents, size, self.multiple()))
        return _decode_causal(self.pipeline.vae, picture[:, :, None])[:, :, 0]


class QwenImageEdit(QwenImage):
    images = (1, 1)
    needs_vae_to_denoise = True
    # The pixels of each picture as the text encoder sees it.
    seen_area = _AREA

    def default_size(self, pictures: list[Picture]) -> Size:
        return _at_area(pictures[-1], _AREA)

    def embed(self, text: str, pictures: list[Picture]) -> torch.Tensor:
        # This pipeline cuts nothing, and would run out of positions instead.
        ids = self.pipeline.processor.tokenizer.encode(text, verbose=False)
        if len(ids) > self.tokens:
            raise TooLongError(text, len(ids), self.tokens)
        resize = self.pipeline.image_processor.resize
        seen = [resize(each, *reversed(_at_area(each, self.seen_area))) for each in pictures]
        return self.pipeline.encode_prompt(text, image=seen)[0]


class QwenImageEditPlus(QwenImageEdit):
    images = (1, MAX_IMAGES)
    seen_area = 384 * 384


def _at_area(picture: Picture, area: int) -> Size:
    ratio = picture.width / picture.height
    width = math.sqrt(area * ratio)
    return 32 * round(width / 32), 32 * round(width / ratio / 32)


class Flux2(Family):
    images = (0, MAX_IMAGES)
    reads: tuple[str, ...] = ("guidance_scale",)
    needs_vae_to_denoise = True

    def default_size(self, pictures: list[Picture]) -> Size:
        for each in pictures:
            if min(each.size) < 64:
                size = f"{each.width}x{each.height}"
                raise invalid(f"a picture's sides need 64 pixels or more; got {size}", "image")
        width, height = pictures[0].size if pictures else super().default_size(pictures)
        scale = min(1, math.sqrt(_AREA / (width * height)))
        width, height = int(width * scale), int(height * scale)
        return width - width % self.multiple(), height - height % self.multiple()

    def settle(self, params: Params) -> str | None:
        return None

    def embed(self, text: str, pictures: list[Picture]) -> torch.Tensor:
        return self.pipeline.encode_prompt(text)[0]

    def decode(self, latents: torch.Tensor, size: Size) -> torch.Tensor:
        vae, patches = self.pipeline.vae, _patches(latents, size, self.multiple())
        std = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt().to(patches)
        patches = patches * std[:, None, None] + vae.bn.running_mean.to(patches)[:, None, None]
        return vae.decode(_unpatched(patches).to(vae.dtype)).sample


class Flux2Klein(Flux2):
    reads = ("guidance_scale", "negative_prompt")

    def settle(self, params: Params) -> str | None:
        if not self.pipeline.config.is_distilled:
            return _negative(params, "guidance_scale", 4, 1)
        is_guided = params.setdefault("guidance_scale", 1.0) > 1
        unread = ["negative_prompt", *["guidance_scale"] * is_guided]
        refuse_unread(params, unread, "this distilled model has no guidance")
        return None


class Wan(Family):
    reads = ("guidance_scale", "guidance_scale_2", "negative_prompt", "num_frames", "fps")

    def __init__(self, pipeline: Any, files: Files) -> None:
        super().__init__(pipeline, files)
        first = "transformer" if "transformer" in files.parts else "transformer_2"
        self._patch = files.json(f"{first}/config.json")["patch_size"][1]

    def multiple(self) -> int:
        return math.lcm(16, self._patch * self.pipeline.vae_scale_factor_spatial)

    def default_size(self, pictures: list[Picture]) -> Size:
        return 832, 480

    def settle(self, params: Params) -> str | None:
        config = self.pipeline.config
        params.setdefault("num_frames", 81)
        # Only the 5B of Wan 2.2 has that key set, and it was trained at the higher rate.
        params.setdefault("fps", 24 if config.expand_timesteps else 16)
        check_multiple(params, "num_frames", self.pipeline.vae_scale_factor_temporal, 1)
        negative = _negative(params, "guidance_scale", 5, 1)
        if config.boundary_ratio is None:
            refuse_unread(params, ["guidance_scale_2"], "this model has one transformer")
        if negative is None:
            refuse_unread(params, ["guidance_scale_2"], "it needs a `guidance_scale` above 1")
        return negative

    def cleaned(self, text: str) -> str:
        return prompt_clean(text)  # It reads HTML's entities.

    def embed(self, text: str, pictures: list[Picture]) -> torch.Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.tokens}
        return self.pipeline.encode_prompt(text, **options)[0]

    def latents_shape(self, params: Params) -> tuple[int, ...]:
        config = self.pipeline.vae.config
        sides = (params[name] // config.scale_factor_spatial for name in ("height", "width"))
        frames = (params["num_frames"] - 1) // config.scale_factor_temporal + 1
        return 1, config.z_dim, frames, *sides

    def decode(self, latents: torch.Tensor, size: Size) -> torch.Tensor:
        return _decode_causal(self.pipeline.vae, latents)


_FAMILIES: dict[str, type[Family]] = {
    "Flux2KleinPipeline": Flux2Klein,
    "Flux2Pipeline": Flux2,
    "QwenImageEditPipeline": QwenImageEdit,
    "QwenImageEditPlusPipeline": QwenImageEditPlus,
    "QwenImagePipeline": QwenImage,
    "WanPipeline": Wan,
    "ZImagePipeline": ZImage,
}


def family_of(files: Files) -> type[Family]:
    if (name := str(files.index.get("_class_name"))) not in _FAMILIES:
        raise invalid(
            f"{files.name} is a {name:.80}, and only {', '.join(_FAMILIES)} can be split;"
            " `diffusion_whole` runs any other as one stage"
        )
    return _FAMILIES[name]
