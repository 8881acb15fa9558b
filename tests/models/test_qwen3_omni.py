"""Qwen3-Omni's stages in the test's own process, against transformers' `generate`."""

import ast
import asyncio
import io
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from examples.tiny_qwen3_omni import write_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, Qwen3OmniMoeForConditionalGeneration

import stagemesh
from calling import ids_of, text_of
from stagemesh import Audio, Chunk, Image, MeshError
from stagemesh.params import resolve
from stagemesh_services.models.qwen3_omni import network, predictor, reference, talker_plugin
from stagemesh_services.models.qwen3_omni.code2wav import Code2Wav
from stagemesh_services.models.qwen3_omni.talker import Talker
from stagemesh_services.models.qwen3_omni.thinker import Thinker

THINK = {"max_tokens": 8, "temperature": 0, "repetition_penalty": 1.05}
TALK = {"max_tokens": 16, "temperature": 0, "repetition_penalty": 1.05, "voice": "Chelsie"}
GPU = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def picture(width, height):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return Chunk(image=Image(file.getvalue()))


def sound(seconds):
    at = np.arange(int(16_000 * seconds))
    return Chunk(audio=Audio.from_samples(0.5 * np.sin(at**2 / 2e5), 16_000))


PROMPTS = [
    [Chunk(text="Hello")],
    [Chunk(text="Why is the sky blue? " * 3)],
    [sound(1.234), Chunk(text="Who speaks?")],
    [picture(160, 96), picture(64, 128), Chunk(text="Compare")],
    [picture(96, 64), sound(0.5)],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("omni")))


@pytest.fixture(scope="module")
def whole(folder):
    model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder)
    return model, AutoProcessor.from_pretrained(folder)


@pytest.fixture(scope="module")
def expected(whole):
    messages = ([reference.user_message(whole[1], chunks)] for chunks in PROMPTS)
    return [reference.generate(*whole, each, THINK, TALK) for each in messages]


@pytest.fixture(scope="module", params=["cpu", GPU])
def stages(folder, request):
    torch.backends.cudnn.allow_tf32 = False
    # Prompts are cut in the middle of pictures and sounds.
    args = {"dtype": "float32", "prefill_tokens": 16, "max_batch_size": 8}
    thinker, talker = (each(folder, request.param, args) for each in (Thinker, Talker))
    yield thinker, talker, Code2Wav(folder, request.param, {"dtype": "float32"})
    thinker.close()
    talker.close()


async def stream(chunks):
    for chunk in chunks:
        yield chunk


def start(stage, inputs, params=None, targets=("client", "next"), heard=()):
    request = SimpleNamespace(
        id="test",
        inputs=stream(inputs) if isinstance(inputs, list) else inputs,
        params=resolve(stage.params, params or {}),
        targets=frozenset(targets),
        heard=dict(heard),
        interruptible=nullcontext,
    )
    return stage(request)


async def collect(chunks):
    return [chunk async for chunk in chunks]


def run(*call, **keys):
    return asyncio.run(collect(start(*call, **keys)))


def sent_to(target, chunks):
    return [chunk for chunk in chunks if chunk.to is None or target in chunk.to]


async def speak(stages, chunks, think=THINK, talk=TALK):
    thought = await collect(start(stages[0], chunks, think))
    said = await collect(start(stages[1], sent_to("next", thought), talk))
    return sent_to("client", thought), said, await collect(start(stages[2], said))


def codes_of(chunks):
    return [
        row for chunk in chunks if "codes" in chunk.data for row in chunk.data["codes"].tolist()
    ]


def samples_of(chunks):
    return np.concatenate([chunk.audio.samples() for chunk in chunks if chunk.audio])


def assert_same(got, wanted):
    thought, said, heard = got
    assert (ids_of(thought), text_of(thought)) == (wanted[0].token_ids, wanted[0].text)
    assert codes_of(said) == codes_of(wanted[1:2]) != []
    assert np.abs(samples_of(heard)).max() > 0.02
    np.testing.assert_allclose(samples_of(heard), samples_of(wanted[2:]), atol=1e-4)


def test_concurrent_requests_equal_generate(stages, expected):
    async def together():
        return await asyncio.gather(*(speak(stages, chunks) for chunks in PROMPTS))

    for got, wanted in zip(asyncio.run(together()), expected, strict=True):
        assert_same(got, wanted)
    assert len({str(codes_of(each[1:2])) for each in expected}) == len(PROMPTS)


def test_a_later_turn_sees_the_history_and_the_talker_only_the_users_part(stages, whole):
    first, second = [picture(96, 64), Chunk(text="Look")], [sound(0.3), Chunk(text="And?")]
    turns = [*first, Chunk(segment_end=True), *second]
    got = asyncio.run(speak(stages, turns, THINK | {"system": "Be brief."}))
    cuts = [next(at for at, chunk in enumerate(each) if chunk.segment_end) + 1 for each in got]
    messages = [
        {"role": "system", "content": "Be brief."},
        reference.user_message(whole[1], first),
        {"role": "assistant", "content": text_of(got[0][: cuts[0]])},
        reference.user_message(whole[1], second),
    ]
    later = [each[cut:] for each, cut in zip(got, cuts, strict=True)]
    assert_same(later, reference.generate(*whole, messages, THINK, TALK))


def test_the_history_keeps_what_was_heard(stages):
    turns = [Chunk(text="Hi", segment_end=True), Chunk(text="Go on", turn=1)]
    got = run(stages[0], turns, THINK, targets=["client"], heard={0: "Well"})
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    wanted = run(stages[0], [Chunk(messages=history, text="Go on")], THINK, targets=["client"])
    assert got[-len(wanted) :] == wanted


def test_speech_ends_at_the_end_code(stages, whole):
    # The penalty uses up the other codes.
    talk = TALK | {"max_tokens": 200, "repetition_penalty": 50.0}
    got = asyncio.run(speak(stages, PROMPTS[0], talk=talk))
    messages = [reference.user_message(whole[1], PROMPTS[0])]
    assert codes_of(got[1]) == codes_of(reference.generate(*whole, messages, THINK, talk)[1:2])
    assert got[2][-1].finish_reason == "stop"
    endless = asyncio.run(speak(stages, PROMPTS[0], talk=talk | {"ignore_eos": True}))
    assert len(codes_of(endless[1])) == 199


def test_the_talker_starts_on_the_first_token_and_waits_for_each_next(stages, expected):
    thought = sent_to("next", run(stages[0], PROMPTS[0], THINK))

    async def in_lockstep():
        said, progress = [], asyncio.Queue()

        async def inputs():
            for given, chunk in enumerate(thought[:-1], 1):
                yield chunk
                await progress.get()
                await asyncio.sleep(0.02)  # A talker that did not wait would get ahead here.
                assert len(said) == given
            yield thought[-1]

        async for chunk in start(stages[1], inputs(), TALK):
            said += [chunk] * len(chunk.token_ids)
            progress.put_nowait(None)
        return said

    assert codes_of(asyncio.run(in_lockstep())) == codes_of(expected[0][1:2])


def test_a_talker_that_loses_its_cache_says_the_same(folder, stages, expected, monkeypatch):
    talker = Talker(folder, "cpu", {"dtype": "float32", "prefill_tokens": 16})
    scheduler = talker._engine._scheduler
    schedule = scheduler.schedule

    def evicting():
        for job in scheduler.running:
            if job.written in (3, 9) and job.written not in evicted:
                evicted.append(job.written)
                scheduler._evict(job.sequence)
        return schedule()

    evicted = []
    monkeypatch.setattr(scheduler, "schedule", evicting)
    got = asyncio.run(speak((stages[0], talker, stages[2]), PROMPTS[3]))
    talker.close()
    assert evicted == [3, 9]
    assert_same(got, expected[3])


def test_a_seed_repeats_sampled_speech_in_any_company(stages):
    async def codes(*seeds):
        talks = ({"max_tokens": 10, "seed": seed, "ignore_eos": True} for seed in seeds)
        results = await asyncio.gather(*(speak(stages, PROMPTS[0], talk=each) for each in talks))
        return [codes_of(said) for _, said, _ in results]

    (alone,), (other, same) = asyncio.run(codes(1)), asyncio.run(codes(2, 1))
    assert alone == same != other


def test_the_predictor_samples_as_top_k_and_top_p_say():
    logits = torch.tensor([0.05, 0.5, 0.1, 0.35]).log().expand(1000, -1)
    picks = predictor.pick(logits, torch.arange(1000) / 1000)
    assert picks[0] == 1
    shares = picks.bincount(minlength=4) / 1000
    assert shares.tolist() == pytest.approx([0, 0.5 / 0.85, 0, 0.35 / 0.85], abs=0.002)


def test_a_reply_of_one_token_is_silent_and_text_alone_sends_no_embeddings(stages):
    thought, said, heard = asyncio.run(speak(stages, PROMPTS[0], THINK | {"max_tokens": 1}))
    assert (len(ids_of(thought)), said, heard) == (1, [], [])
    alone = run(stages[0], PROMPTS[3], THINK, targets=["client"])
    assert all(chunk.embeds is None and chunk.data.keys() <= {"prompt_tokens"} for chunk in alone)


@pytest.mark.parametrize(("context", "error"), [(100, 1e-4), (25, 0.03)])
def test_chunks_grow_and_lose_no_samples(folder, whole, context, error):
    codes = torch.randint(64, (100, 4), generator=torch.Generator().manual_seed(0))
    stage = Code2Wav(folder, "cpu", {"context_frames": context})
    chunks = run(stage, [Chunk(data={"codes": part}) for part in codes.split(7)])
    sizes = [len(chunk.audio.pcm) // 2 for chunk in chunks]
    assert sizes == [4 * 1920 - 555, *(1920 * frames for frames in (8, 16, 25, 25, 22))]
    with torch.inference_mode():
        wanted = whole[0].code2wav(codes.T[None])[0, 0].numpy()
    assert np.abs(samples_of(chunks) - wanted).max() < error * np.abs(wanted).max() + 2e-5


@pytest.mark.parametrize(
    ("stage", "chunk", "params", "message"),
    [
        (0, Chunk(audio=Audio(file=b"not a sound")), {}, "cannot decode the audio"),
        (0, sound(0.001), {}, "too short"),
        (0, sound(200), {}, "the audio takes"),
        (0, Chunk(image=Image(b"not a picture")), {}, "not a readable"),
        (0, picture(900, 2), {}, "cannot use the image"),
        (0, Chunk(text="a <|image_pad|>"), {}, "marks for audio or images"),
        (0, Chunk(text="a" * 3000), {}, "the context holds 2048"),
        (0, Chunk(token_ids=[1]), {}, "not ids or embeds"),
        (1, Chunk(text="hi"), {"voice": "ethen"}, "ethan"),
        (1, Chunk(text="hi"), {}, "takes a thinker's chunks"),
        (2, Chunk(text="hi"), {}, "takes a talker's chunks"),
        (2, Chunk(data={"codes": torch.zeros(2, 3).long()}), {}, r"shape \[frames, 4\]"),
        (2, Chunk(data={"codes": torch.full((2, 4), 64)}), {}, "from 0 to 63"),
    ],
)
def test_bad_input_is_refused(stages, stage, chunk, params, message):
    with pytest.raises(MeshError, match=message) as raised:
        run(stages[stage], [chunk], params)
    assert raised.value.code.name == "INVALID_ARGUMENT"


@pytest.mark.parametrize("part", ["thinker", "talker", "code2wav"])
def test_a_stage_needs_only_its_own_weights(folder, tmp_path, part):
    weights = load_file(Path(folder, "model.safetensors"))
    assert "talker.model.layers.0.mlp.experts.3.up_proj.weight" in weights  # as released
    own = {name: each for name, each in weights.items() if name.startswith(part)}
    save_file(own, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").symlink_to(Path(folder, "config.json"))
    getattr(network, f"load_{part}")(str(tmp_path), torch.float32)
    other = network.load_talker if part == "code2wav" else network.load_code2wav
    with pytest.raises(MeshError, match="lacks"):
        other(str(tmp_path), torch.float32)


def test_the_talkers_plugin_uses_public_imports_alone():
    files, allowed = [Path(talker_plugin.__file__)], {"torch", "transformers"}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                files.append(file.with_name(f"{node.module}.py"))
            elif isinstance(node, ast.ImportFrom) and node.module == "stagemesh":
                assert {each.name for each in node.names} <= set(stagemesh.__all__)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    [node.module] if hasattr(node, "module") else (a.name for a in node.names)
                ):
                    assert name.split(".")[0] in allowed | sys.stdlib_module_names
    assert len(files) == 3
