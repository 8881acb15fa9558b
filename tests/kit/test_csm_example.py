"""examples/csm.py, a voice on public imports alone, against transformers' `generate`."""

import ast
import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import numpy as np
import pytest
import torch
from examples.csm import Speaker, Talker
from examples.tiny_csm import write_checkpoint
from transformers import AutoTokenizer, CsmForConditionalGeneration

import stagemesh
from gpu_kit import needs_gpu
from meshes import metric, replicas
from paths import ROOT
from stage_calls import call, loaded
from stagemesh import Chunk

TEXTS = ["Hello.", "Why is the sky blue?", "One, two, three. " * 3, "Go"]
FRAMES = 20
GREEDY = {"temperature": 0, "max_tokens": FRAMES + 1}


def generate(folder, text, frames=FRAMES):
    """The codes and the sound."""
    model = CsmForConditionalGeneration.from_pretrained(folder)
    message = {"role": "0", "content": [{"type": "text", "text": text}]}
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [message], return_tensors="pt"
    )
    options = {"do_sample": False, "depth_decoder_do_sample": False, "max_new_tokens": frames}
    output = model.generate(**inputs, **options, output_audio=True, return_dict_in_generate=True)
    return output.sequences[0].tolist(), output.audio[0].clamp(-1, 1).numpy()


def codes_of(chunks):
    return [row for c in chunks if "codes" in c.data for row in c.data["codes"].tolist()]


def assert_same(chunks, codes, sound):
    assert codes_of(chunks) == codes
    assert 0.01 < np.abs(sound).max() < 1
    got = np.concatenate([chunk.audio.samples() for chunk in chunks if chunk.audio])
    np.testing.assert_allclose(got, sound, atol=2e-4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("csm"))


def test_it_streams_batches_and_equals_generate(folder):
    overrides = ["stages.talker.output=data", "stages.talker.args.dtype=float32"]
    path = ROOT / "examples/csm.yaml"
    with stagemesh.launch(path, model=folder, overrides=overrides, cpu=True) as mesh:
        endless = {"talker": {"max_tokens": 2000, "ignore_eos": True}}
        with mesh.generate("Hello", params=endless) as long, ThreadPoolExecutor(4) as pool:
            # The first sound comes while the talker is still at work.
            assert not any(c.finish_reason for c in takewhile(lambda c: not c.audio, long))
            answers = list(
                pool.map(lambda t: list(mesh.generate(t, params={"talker": GREEDY})), TEXTS)
            )
        (talker,) = replicas(mesh, "talker")
        total, steps = (
            metric(mesh, f"stagemesh_engine_batch_size_{part}", talker.http_address)
            for part in ("sum", "count")
        )
    assert total > steps
    for text, chunks in zip(TEXTS, answers, strict=True):
        assert_same(chunks, *generate(folder, text))
        first, *later = (len(c.audio.pcm) // 2 // 1920 for c in chunks if c.audio)
        assert first <= 4 and sum(later) == 20 - first
    assert len({str(codes_of(chunks)) for chunks in answers}) == len(TEXTS)


def test_speech_ends_at_its_end_frame(tmp_path):
    folder = write_checkpoint(tmp_path, groups=3, codes=4)  # so few that the end frame soon comes
    codes, _ = generate(folder, "Why?", 200)
    with loaded(Talker, folder, dtype="float32") as talker:
        chunks = asyncio.run(call(talker, [Chunk(text="Why?")], temperature=0, max_tokens=200))
    assert 1 < len(codes) < 200
    assert (codes_of(chunks), chunks[-1].finish_reason) == (codes[:-1], "stop")


@pytest.mark.gpu
@needs_gpu
def test_it_equals_generate_on_a_gpu(folder):
    torch.backends.cudnn.allow_tf32 = False

    async def speak(text):
        said = await call(talker, [Chunk(text=text)], **GREEDY)
        return said + await call(speaker, said)

    async def together():
        return await asyncio.gather(*map(speak, TEXTS))

    with (
        loaded(Talker, folder, "cuda", dtype="float32") as talker,
        loaded(Speaker, folder, "cuda") as speaker,
    ):
        for text, chunks in zip(TEXTS, asyncio.run(together()), strict=True):
            assert_same(chunks, *generate(folder, text))


def test_it_imports_only_what_is_public():
    nodes = ast.walk(ast.parse((ROOT / "examples/csm.py").read_text()))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {m for m in modules if "stagemesh" in m} == {"stagemesh", "stagemesh_services.kit"}
