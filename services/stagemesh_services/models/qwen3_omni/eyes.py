"""The vision encoder, on transformers' weights. The host only cuts a picture into patches."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
import torch
from torch.nn import functional as F
from transformers import AutoImageProcessor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from stagemesh import Image, invalid
from stagemesh_services.kit import Checkpoint, Encoder, decode_image, kernels_for
from stagemesh_services.models.qwen3_omni.attention import attend, avoid_cudnn_attention, key_mask
from stagemesh_services.models.qwen3_omni.prompt import Media, Prepared, grid_places

# In patches: 640x480 has 1,200, 800x600 has 1,900, 1024x768 has 3,072 and 1280x720 has 3,520.
_LENGTHS = (256, 576, 896, 1024, 1216, 1536, 1920, 2432, 3072, 3584, 4096)
_BUCKETS = (*((1, each) for each in _LENGTHS), (8, 256), (4, 576), (2, 1216))
# A clip's frames have at most 3,072 patches, and nobody waits for a single pair.
_CLIP_BUCKETS = ((4, 576), (2, 1216), (1, 1920), (1, 3072))


class Eyes:
    def __init__(self, checkpoint: Checkpoint, tower: Any) -> None:
        avoid_cudnn_attention()
        self._processor = processor = AutoImageProcessor.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
        self._tower, self._patch, self._merge = tower, tower.patch_size, tower.spatial_merge_size
        # The pixels along a row's square, and the frames in a patch.
        self.side, self.depth = self._patch * self._merge, tower.patch_embed.proj.kernel_size[0]
        self._scale = processor.rescale_factor if processor.do_rescale else 1.0
        normal = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        self._mean, self._deviation = (
            torch.tensor(each, dtype=torch.float32, device=checkpoint.device) for each in normal
        )
        kernels = kernels_for(f"{__package__}.vision_kernels", self._mean.device)
        self._attend = kernels.attend if kernels else _attend
        places = torch.zeros(1, 2, 2, dtype=torch.long)
        # By the frames in a patch, so that a picture is uploaded once, and queues behind no clip.
        kinds = (1, _BUCKETS, "vision"), (self.depth, _CLIP_BUCKETS, "video")
        self._encoders = {
            frames: Encoder(
                self._forward,
                checkpoint.device,
                (torch.zeros(1, frames, self._patch**2, 3, dtype=torch.uint8), places),
                buckets,
                rows=lambda patches: patches // self._merge**2,
                name=name,
            )
            for frames, buckets, name in kinds
        }

    def prepare(self, image: Image, room: int) -> Prepared:
        """It blocks."""
        picture, size = decode_image(image), self._processor.size
        grid = self.grid(picture.size, size.shortest_edge, size.longest_edge, "image")
        return self.patches(grid, picture)

    def grid(self, size: tuple[int, int], least: int, most: int, kind: str) -> tuple[int, int]:
        """The height and width in rows of a picture that is brought within those pixels."""
        try:
            height, width = smart_resize(size[1], size[0], self.side, least, most)
        except ValueError as error:
            cause = f"the {kind} of {size[0]} by {size[1]} pixels is too narrow"
            raise invalid(cause, kind) from error
        return height // self.side, width // self.side

    def patches(self, grid: tuple[int, int], *frames: PIL.Image.Image) -> Prepared:
        """Of `depth` frames, or of one that stands still. Each square of them becomes a row."""
        (height, width), patch, merge = grid, self._patch, self._merge
        pixels = np.stack([self._resized(f, width * self.side, height * self.side) for f in frames])
        squares = pixels.reshape(-1, height, merge, patch, width, merge, 3 * patch)
        patches = (
            squares.transpose(1, 4, 2, 5, 0, 3, 6).copy().reshape(-1, len(frames), patch**2, 3)
        )
        # Each patch's row and column, and those of the last.
        places = np.empty((len(patches), 2, 2), np.int64)
        square, within = np.indices((height, width, merge, merge)).reshape(2, 2, -1)
        places[:, 0] = (square * merge + within).T
        places[:, 1] = places[-1, 0]
        tensors = torch.from_numpy(patches), torch.from_numpy(places)
        return Prepared(tensors, height * width, grid)

    async def levels(self, prepared: Prepared) -> torch.Tensor:
        """`[levels, rows, hidden]`: the rows themselves, and then the deep stack."""
        encoder = self._encoders[prepared.tensors[0].shape[1]]
        return (await encoder(*prepared.tensors)).transpose(0, 1)

    async def encode(self, prepared: Prepared, digest: bytes) -> Media:
        levels = await self.levels(prepared)
        return Media(levels[0], grid_places(prepared.grid), levels[1:], digest)

    def _resized(self, picture: PIL.Image.Image, width: int, height: int) -> np.ndarray:
        """`[height, width, 3]`, as the image processor has it before its slow work in floats."""
        processor = self._processor
        if processor.backend == "pil" or picture.size == (width, height):
            return np.asarray(picture.resize((width, height), processor.resample))
        # torchvision rounds otherwise, and the processor uses it wherever it is installed.
        planes = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
        size = SizeDict(height=height, width=width)
        planes = TorchvisionBackend.resize(processor, planes, size, processor.resample)
        return planes[0].permute(1, 2, 0).numpy()

    def _forward(
        self, lengths: torch.Tensor, pixels: torch.Tensor, places: torch.Tensor
    ) -> torch.Tensor:
        """`[batch, rows, levels, hidden]`: the rows themselves, and then the deep stack."""
        tower, (batch, length) = self._tower, pixels.shape[:2]
        place, last = places.unbind(2)
        hidden = self._embed(pixels)
        hidden += self._learned_positions(place, last).to(hidden.dtype)
        angles = tower.rotary_pos_emb(hidden, place.flatten(0, 1))
        cos, sin = (each.float().contiguous().view(batch, length, 1, 1, 2, -1) for each in angles)
        sin = torch.stack([-sin[..., 0, :], sin[..., 1, :]], dim=-2)
        mergers = dict(zip(tower.deepstack_visual_indexes, tower.merger_list, strict=True))
        deep = []
        for number, block in enumerate(tower.blocks):
            attention = block.attn
            joined = attention.qkv(block.norm1(hidden)).unflatten(2, (3, attention.num_heads, -1))
            hidden += attention.proj(self._attend(joined, cos, sin, lengths))
            hidden += block.mlp(block.norm2(hidden))
            if number in mergers:
                deep.append(mergers[number](hidden))
        return torch.stack([tower.merger(hidden), *deep], dim=1).unflatten(0, (batch, -1))

    def _embed(self, pixels: torch.Tensor) -> torch.Tensor:
        """The convolution as a product. A still picture is each of a patch's frames."""
        conv = self._tower.patch_embed.proj
        values = ((pixels.float() * self._scale - self._mean) / self._deviation).to(conv.weight)
        frames = values.permute(0, 1, 4, 2, 3).expand(-1, -1, -1, self.depth, -1)
        return F.linear(frames.flatten(2), conv.weight.flatten(1), conv.bias)

    def _learned_positions(self, place: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        """The square table, stretched over the picture from corner to corner."""
        side = self._tower.num_grid_per_side
        source = (place.float() * (side - 1) / last.clamp(min=1))[..., None]
        taps = source.floor() + torch.arange(2, device=place.device)
        down, across = (1 - (source - taps).abs()).unbind(2)
        rows, columns = taps.long().clamp(max=side - 1).unbind(2)
        corners = self._tower.pos_embed((rows[..., None] * side + columns[:, :, None]).flatten(2))
        return (corners * (down[..., None] * across[:, :, None]).flatten(2)[..., None]).sum(2)


def _attend(
    joined: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """From queries, keys and values, `[batch, rows, 3, heads, size]`, to `[batch, rows, width]`."""
    halves = joined[:, :, :2].unflatten(4, (2, -1))
    turned = (halves * cos).addcmul_(halves.flip(4), sin).to(joined.dtype).flatten(4)
    query, key = turned.unbind(2)
    # A larger picture is not padded, and with no mask it gets the fastest attention.
    mask = key_mask(lengths, joined.flatten(2)) if joined.shape[1] <= _LENGTHS[-1] else None
    return attend(query, key, joined[:, :, 2], mask)
