"""Shared by the tests of Dynin-Omni."""

import asyncio
import functools
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

from paths import ROOT
from stage_calls import Call
from stagemesh import Image
from stagemesh.params import resolve
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.dynin.config import PREFIX, Config
from stagemesh_services.models.dynin.plan import PARAMS, make_plan
from stagemesh_services.models.dynin.prompts import Vocabulary

sys.path.append(str(ROOT / "examples"))
import tiny_dynin

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
BOS, EOS, MASK, EOT, T = 126080, 126081, 126336, 126348, 126349

_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def checkpoint():
    return tiny_dynin.write_checkpoint(Path(_FOLDER.name))


def opened(folder, device="cpu"):
    return Checkpoint(str(folder), device, auto_dtype="float32")


def config():
    return Config.read(opened(checkpoint()))


@functools.cache
def vocabulary():
    return Vocabulary(checkpoint(), config())


def weights(device="cpu", dtype=torch.float32):
    return opened(checkpoint(), device).tensors(PREFIX, dtype=dtype)


def plan(task, text="a fox", codes=(), **params):
    params = resolve(PARAMS, {"seed": 0, **params})
    return make_plan(vocabulary(), task, params, [{"role": "user", "content": text}], codes)


def picture(seed=0, size=(70, 50)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def png(seed=0):
    file = io.BytesIO()
    picture(seed).save(file, "PNG")
    return Image(file.getvalue(), "image/png")


async def collect(chunks):
    return [chunk async for chunk in chunks]


def run(stage, chunks, outputs=(), targets=("client",), **params):
    """What a stage or a transform in this process sends to the first of `targets`."""

    async def main():
        return await collect(
            Call(stage, *chunks, None, params=params, targets=targets, outputs=outputs)
        )

    return asyncio.run(main())
