"""SmolVLM's tiles under CUDA graphs, against the same stage on the CPU."""

import asyncio

import pytest
import torch

import vision_kit
from gpu_kit import DEVICE, needs_gpu
from stage_calls import call, loaded
from stagemesh import Chunk
from stagemesh_services.media.images import encode_png
from stagemesh_services.models.smolvlm.encoder import Encoder

pytestmark = [pytest.mark.gpu, needs_gpu]


def test_a_gpus_graphs_give_the_cpus_rows(tmp_path, caplog):
    torch.backends.cudnn.allow_tf32 = False
    checkpoint = vision_kit.checkpoint(tmp_path)
    pictures = [encode_png(vision_kit.noise(20 + 15 * n, 70, seed=n)) for n in range(5)]

    async def rows(device):
        with loaded(Encoder, checkpoint, device, dtype="float32") as stage:
            calls = (call(stage, [Chunk(image=e)], ["answer"], split_images=True) for e in pictures)
            chunks = [chunk for each in await asyncio.gather(*calls) for chunk in each]
        return [torch.as_tensor(each.embeds).cpu() for each in chunks if each.embeds is not None]

    got, wanted = asyncio.run(rows(DEVICE)), asyncio.run(rows("cpu"))
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    assert len(got) == len(pictures) and "without CUDA graphs" not in caplog.text
