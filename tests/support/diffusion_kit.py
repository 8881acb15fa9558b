"""Tiny diffusers checkpoints, and what the whole pipeline makes of them."""

import io
import tempfile
from functools import cache

import diffusers
import numpy as np
import PIL.Image
import torch
from examples.tiny_diffusion import write_checkpoint

from stagemesh import Chunk, Image
from stagemesh_services.kit import run_stage
from stagemesh_services.models.diffusion.stages import Decoder, Denoiser, Encoder

PROMPT = "a red fox"
SMALL = {"width": 96, "height": 64, "num_inference_steps": 3, "seed": 7}
ARGS = {"revision": None, "dtype": "auto", "load_format": "auto", "max_pixels": None}


@cache
def _home():
    return tempfile.TemporaryDirectory()


@cache
def checkpoint(name):
    return write_checkpoint(name, f"{_home().name}/{name}")


@cache
def whole_pipeline(name, device="cpu"):
    wide = {"vae": torch.float32} if name.startswith("wan") else {}
    dtype = torch.float32 if device == "cpu" else {"default": torch.bfloat16} | wide
    pipeline = diffusers.DiffusionPipeline.from_pretrained(checkpoint(name), dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def expected(name, prompt=PROMPT, device="cpu", **arguments):
    """The pixels of a picture, or of a clip's frames."""
    arguments = SMALL | arguments
    generator = torch.Generator().manual_seed(arguments.pop("seed"))
    call = whole_pipeline(name, device)
    return np.asarray(
        call(prompt=prompt, generator=generator, output_type="pil", **arguments)[0][0]
    )


@cache
def stages(name, device="cpu"):
    return [stage(checkpoint(name), device, ARGS) for stage in (Encoder, Denoiser, Decoder)]


def through(chain, prompt=PROMPT, images=(), **params):
    """The last stage's chunks, from stages that run in this process."""
    chunks = [*(Chunk(image=Image(file_of(each))) for each in images), Chunk(text=prompt)]
    chunks = run_stage(chain[0], chunks, params=SMALL | params)
    for stage in chain[1:]:
        chunks = run_stage(stage, chunks)
    return chunks


def noise(width, height, seed=0):
    levels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(levels)


def file_of(picture, format="PNG", **options):
    if isinstance(picture, bytes):
        return picture
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pixels(file):
    return np.asarray(PIL.Image.open(io.BytesIO(file)))


def pictures(chunks):
    return [pixels(chunk.image.data) for chunk in chunks if chunk.image]


def same(got, wanted):
    return len(got) == len(wanted) and all(map(np.array_equal, got, wanted))
