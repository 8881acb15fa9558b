"""MAGVITv2: pictures to codes and back. Its config has no sizes, so the weights give them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count, takewhile

import numpy as np
import PIL.Image
import torch
from torch.nn import functional as F

from stagemesh import invalid
from stagemesh_services.kit import Checkpoint

STRIDE = 16
_LEVELS = 5
_MAX_ASPECT = 16
# There is no codebook: a code is the signs of 13 channels, the first being its highest bit.
_BITS = 13


class _Half:
    """The layers that the encoder and the decoder share, as functions of their weights."""

    prefix: str

    def __init__(self, checkpoint: Checkpoint) -> None:
        weights, folder = checkpoint.tensors(self.prefix), checkpoint.name
        self._weights = {name.removeprefix(self.prefix): each for name, each in weights.items()}
        self._device, self._dtype = checkpoint.device, checkpoint.dtype
        self._place_values = 2 ** torch.arange(_BITS - 1, -1, -1).to(self._device).view(-1, 1, 1)
        self._unused = set(self._weights)
        try:
            self._try()
        except KeyError as error:
            name = self.prefix + error.args[0]
            raise invalid(f"the image codec in {folder} lacks the weight {name}") from None
        if self._unused:
            name = self.prefix + min(self._unused)
            raise invalid(f"the image codec in {folder} has unknown weights, such as {name}")

    def _try(self) -> None:
        raise NotImplementedError

    def _layer(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        self._unused -= {f"{name}.weight", f"{name}.bias"}
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]

    def _conv(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, *self._layer(name), padding="same")

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return F.group_norm(x, 32, *self._layer(name), eps=1e-6)

    def _residual(self, name: str, x: torch.Tensor) -> torch.Tensor:
        y = self._conv(f"{name}.conv1", F.silu(self._norm(f"{name}.norm1", x)))
        y = self._conv(f"{name}.conv2", F.silu(self._norm(f"{name}.norm2", y)))
        return y + (x if x.shape == y.shape else self._conv(f"{name}.nin_shortcut", x))

    def _blocks(self, level: str) -> Iterator[str]:
        names = (f"{level}.block.{index}" for index in count())
        return takewhile(lambda name: f"{name}.conv1.weight" in self._weights, names)

    def _middle(self, x: torch.Tensor) -> torch.Tensor:
        x = self._residual("mid.block_1", x)
        normed = self._norm("mid.attn_1.norm", x)
        q, k, v = (self._conv(f"mid.attn_1.{name}", normed).flatten(2).mT for name in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)
        return self._residual("mid.block_2", x + self._conv("mid.attn_1.proj_out", mixed))

    def _out(self, x: torch.Tensor) -> torch.Tensor:
        return self._conv("conv_out", F.silu(self._norm("norm_out", x)))


class ImageEncoder(_Half):
    prefix = "encoder."

    def _try(self) -> None:
        self(PIL.Image.new("RGB", (2 * STRIDE, 2 * STRIDE)))

    @torch.inference_mode()
    def __call__(self, picture: PIL.Image.Image) -> list[int]:
        """The codes of an RGB picture whose sides are multiples of STRIDE, row by row."""
        pixels = torch.from_numpy(np.array(picture)).to(self._device).permute(2, 0, 1)[None]
        x = self._conv("conv_in", (pixels / 127.5 - 1).to(self._dtype))
        for level in range(_LEVELS):
            for name in self._blocks(f"down.{level}"):
                x = self._residual(name, x)
            if level < _LEVELS - 1:
                layer = self._layer(f"down.{level}.downsample.conv")
                x = F.conv2d(F.pad(x, (0, 1, 0, 1)), *layer, stride=2)
        x = self._conv("quant_conv", self._out(self._middle(x)))
        return ((x[0] > 0) * self._place_values).sum(0).flatten().tolist()


class ImageDecoder(_Half):
    prefix = "decoder."

    def _try(self) -> None:
        self([0] * 4)

    @torch.inference_mode()
    def __call__(self, codes: Sequence[int]) -> PIL.Image.Image:
        side = math.isqrt(len(codes))
        grid = torch.tensor(codes, device=self._device).view(1, 1, side, side)
        signs = torch.where(grid & self._place_values > 0, 1, -1).to(self._dtype)
        x = self._middle(self._conv("conv_in", self._conv("post_quant_conv", signs)))
        for level in reversed(range(_LEVELS)):
            for name in self._blocks(f"up.{level}"):
                x = self._residual(name, x)
            if level:
                x = self._conv(f"up.{level}.upsample.conv", F.interpolate(x, scale_factor=2.0))
        levels = ((self._out(x)[0].float() + 1) / 2).clamp(0, 1) * 255
        return PIL.Image.fromarray(levels.byte().permute(1, 2, 0).cpu().numpy())


def square(picture: PIL.Image.Image, side: int) -> PIL.Image.Image:
    """Scales the short side to `side` and crops the centre, with torchvision's rounding."""
    short = min(picture.size)
    if max(picture.size) > _MAX_ASPECT * short:  # Scaled whole, a thin strip could take gigabytes.
        picture = _centre(picture, *(min(each, _MAX_ASPECT * short) for each in picture.size))
    width, height = (each * side // short for each in picture.size)
    return _centre(picture.resize((width, height), PIL.Image.Resampling.BICUBIC), side, side)


def _centre(picture: PIL.Image.Image, width: int, height: int) -> PIL.Image.Image:
    left, top = round((picture.width - width) / 2), round((picture.height - height) / 2)
    return picture.crop((left, top, left + width, top + height))
