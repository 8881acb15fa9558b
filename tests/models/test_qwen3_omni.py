"""Qwen3-Omni's stages in the test's own process, against transformers' `generate`."""

import asyncio
import io
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from examples.tiny_qwen3_omni import write_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor, Qwen3OmniMoeForConditionalGeneration

from stage_calls import Call, call, ids_of, loaded, text_of
from stagemesh import Audio, Chunk, Image, MeshError
from stagemesh.pipeline.load import load_pipeline
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.engines.torch.scheduler import Scheduler
from stagemesh_services.kit import Checkpoint, encode_png, pick
from stagemesh_services.models.qwen3_omni import network, reference, talker_plugin
from stagemesh_services.models.qwen3_omni.code2wav import Code2Wav
from stagemesh_services.models.qwen3_omni.senses import Senses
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
    with (
        loaded(Thinker, folder, request.param, **args) as thinker,
        loaded(Talker, folder, request.param, **args) as talker,
        loaded(Code2Wav, folder, request.param, dtype="float32", first_chunk_frames=4) as code2wav,
    ):
        yield thinker, talker, code2wav


def run(stage, chunks, params=None, targets=("next",)):
    return asyncio.run(call(stage, chunks, targets, **params or {}))


async def speak(stages, chunks, think=THINK, talk=TALK):
    thought = await call(stages[0], chunks, ["next"], **think)
    said = await call(stages[1], thought, **talk)
    return thought, said, await call(stages[2], said)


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
    assert text_of(heard) == wanted[2].text
    assert np.abs(samples_of(heard)).max() > 0.02
    np.testing.assert_allclose(samples_of(heard), samples_of(wanted[2:]), atol=1e-4)


def test_concurrent_requests_equal_generate(stages, expected):
    async def together():
        return await asyncio.gather(*(speak(stages, chunks) for chunks in PROMPTS))

    for got, wanted in zip(asyncio.run(together()), expected, strict=True):
        assert_same(got, wanted)
    assert len({str(codes_of(each[1:2])) for each in expected}) == len(PROMPTS)


def test_a_request_alone_equals_generate(stages, expected):
    assert_same(asyncio.run(speak(stages, PROMPTS[2])), expected[2])


def test_more_requests_than_places_take_turns_and_equal_generate(
    folder, stages, expected, monkeypatch
):
    yielded, set_back = set(), Scheduler._set_back
    monkeypatch.setattr(Scheduler, "_set_back", lambda *a: yielded.add(a[0]) or set_back(*a))
    args = {"dtype": "float32", "prefill_tokens": 16, "max_batch_size": 2}

    async def listen(stage, chunks, params):
        """Each chunk puts it behind all the others, as sound that is played would."""
        running = Call(stage, *chunks, None, params=params, targets=["next"])
        running.task.meter.urgency.is_heard, got = True, []
        async for chunk in running:
            running.task.meter.urgency.runs_out_at = time.monotonic() + 600
            got.append(chunk)
        return got

    async def together(stage, inputs, params):
        return await asyncio.gather(*(listen(stage, each, params) for each in inputs))

    with loaded(Thinker, folder, **args) as thinker, loaded(Talker, folder, **args) as talker:
        thought = asyncio.run(together(thinker, PROMPTS * 2, THINK))
        said = asyncio.run(together(talker, thought, TALK))
    assert len(yielded) == 2
    heard = asyncio.run(together(stages[2], said, {}))
    for *got, wanted in zip(thought, said, heard, expected * 2, strict=True):
        assert_same(got, wanted)


def test_bad_recordings_among_good_requests_fail_alone(stages, expected):
    bad = {
        "cannot decode the audio": Chunk(audio=Audio(file=b"RIFF" + bytes(99))),
        "the audio takes": sound(200),
    }

    async def together():
        prompts = [*PROMPTS[:3], *([sound(0.5), each] for each in bad.values()), *PROMPTS[3:]]
        return await asyncio.gather(*(speak(stages, e) for e in prompts), return_exceptions=True)

    results = asyncio.run(together())
    for error, message in zip(results[3:5], bad, strict=True):
        assert error.code.name == "INVALID_ARGUMENT" and message in error.message
    for got, wanted in zip(results[:3] + results[5:], expected, strict=True):
        assert_same(got, wanted)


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


def test_a_resent_history_is_neither_encoded_nor_computed_again(stages, whole, monkeypatch):
    first = [picture(128, 64), sound(0.7), Chunk(text="Look")]
    second = [sound(0.4), Chunk(text="And?")]
    encoded, encode = [], Senses._encode
    monkeypatch.setattr(Senses, "_encode", lambda *args: encoded.append(args[1]) or encode(*args))

    def user(chunks):
        return {"role": "user", "content": [c.image or c.audio or c.text for c in chunks]}

    async def turn(*messages):
        thinking = Call(
            stages[0], Chunk(messages=list(messages)), None, params=THINK, targets=["next"]
        )
        thought = [chunk async for chunk in thinking]
        talking = Call(stages[1], *thought, None, params=TALK)
        said = [chunk async for chunk in talking]
        return (thought, said, await call(stages[2], said)), thinking.task.meter, talking.task.meter

    _, *before = asyncio.run(turn(user(first)))
    answer = {"role": "assistant", "content": "Yes"}
    got, thinker, talker = asyncio.run(turn(user(first), answer, user(second)))
    one, two = (reference.user_message(whole[1], each) for each in (first, second))
    assert_same(got, reference.generate(*whole, [one, answer, two], THINK, TALK))
    assert encoded == [first[0].image, first[1].audio, second[0].audio]
    assert thinker.cached_tokens >= before[0].input_tokens
    assert talker.cached_tokens >= before[1].input_tokens - 9  # all but the reply's opening
    # Of the same size, so that only its content tells it from the first.
    other = [Chunk(image=encode_png(PIL.Image.new("RGB", (128, 64), "red"))), *first[1:]]
    messages = [reference.user_message(whole[1], other)]
    assert_same(
        asyncio.run(turn(user(other)))[0], reference.generate(*whole, messages, THINK, TALK)
    )


def test_media_keep_their_places_in_any_message(stages, whole):
    parts = [
        {"type": "text", "text": "a"},
        *reference.user_message(whole[1], PROMPTS[4])["content"],
    ]
    rest = [{"role": "assistant", "content": "b"}, reference.user_message(whole[1], PROMPTS[0])]
    wanted = reference.generate(*whole, [{"role": "user", "content": parts}, *rest], THINK, TALK)
    first = {"role": "user", "content": ["a", PROMPTS[4][0].image, PROMPTS[4][1].audio]}
    assert_same(asyncio.run(speak(stages, [Chunk(messages=[first, *rest])])), wanted)


def test_text_leaves_at_the_pace_of_speech_and_adds_up_to_the_answer(stages):
    thought = run(stages[0], PROMPTS[0], THINK)
    for chunk, letter in zip(thought, "abcdefgh", strict=True):
        chunk.text = letter
    said = run(stages[1], thought, TALK | {"max_tokens": 40, "ignore_eos": True})
    assert [chunk.text for chunk in run(stages[2], said) if chunk.audio] == ["ab", "cd", "efgh", ""]
    cut_short = run(stages[1], thought, TALK | {"max_tokens": 5, "ignore_eos": True})
    assert text_of(run(stages[2], cut_short)) == "abcde"


def test_a_users_plugin_on_the_talker_runs_beside_its_own(folder, stages):
    plugin = CodeSpec("plugins:Says", {"token": 7})
    with loaded(Talker, folder, dtype="float32", plugin=plugin) as talker:
        _, said, heard = asyncio.run(speak((stages[0], talker, stages[2]), PROMPTS[0]))
    assert [frame[0] for frame in codes_of(said)] == [7] * 15
    assert len(samples_of(heard)) == 15 * 1920 - 555


def test_a_checkpoint_without_a_talker_writes_with_its_makers_sampling(tmp_path):
    folder = write_checkpoint(tmp_path, speaks=False)
    assert not any(name.startswith("talker") for name in load_file(folder / "model.safetensors"))
    makers = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    with loaded(Thinker, folder, dtype="float32") as thinker:
        default, same, greedy = (
            ids_of(run(thinker, PROMPTS[2], {"max_tokens": 24, "seed": 1} | params))
            for params in ({}, makers, {"temperature": 0})
        )
    assert default == same != greedy
    whole = (
        Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    messages = [reference.user_message(whole[1], PROMPTS[2])]
    assert greedy == reference.generate(*whole, messages, {"max_tokens": 24}, None)[0].token_ids
    assert load_pipeline(folder).name == "qwen3-omni-text"
    with pytest.raises(MeshError, match="does not speak; serve it with `qwen3-omni-text`"):
        loaded(Talker, folder)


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
    thought = run(stages[0], PROMPTS[0], THINK)

    async def in_lockstep():
        said, talk = [], Call(stages[1], params=TALK)
        coming = None
        for chunk in thought[:-1]:
            assert not (coming and coming.done())
            talk.send(chunk)
            said.append(await (coming or anext(talk)))
            coming = asyncio.ensure_future(anext(talk))
            await asyncio.sleep(0.02)  # A talker that did not wait would get ahead here.
        talk.send(thought[-1], None)
        return [*said, await coming, *[chunk async for chunk in talk]]

    assert codes_of(asyncio.run(in_lockstep())) == codes_of(expected[0][1:2])


@pytest.mark.parametrize("is_drawn", [False, True], ids=["greedy", "drawn"])
def test_a_talker_that_loses_its_cache_says_the_same(
    folder, stages, expected, monkeypatch, is_drawn
):
    talk = TALK | ({"temperature": 0.9, "seed": 5, "ignore_eos": True} if is_drawn else {})
    talker = loaded(Talker, folder, dtype="float32", prefill_tokens=16).thing
    scheduler = talker._model._engine._scheduler
    schedule = scheduler.schedule

    def evicting():
        for job in scheduler.running:
            if job.written in (3, 9) and job.written not in evicted:
                evicted.append(job.written)
                scheduler._evict(job.sequence)
        return schedule()

    evicted = []
    monkeypatch.setattr(scheduler, "schedule", evicting)
    got = asyncio.run(speak((stages[0], talker, stages[2]), PROMPTS[3], talk=talk))
    undisturbed = run(talker, got[0], talk)
    talker.close()
    assert evicted == [3, 9]
    if is_drawn:
        assert codes_of(got[1]) == codes_of(undisturbed) != codes_of(expected[3][1:2])
    else:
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
    picks = pick(logits, torch.arange(1000) / 1000, talker_plugin.TOP_K, talker_plugin.TOP_P)
    assert picks[0] == 1
    shares = picks.bincount(minlength=4) / 1000
    assert shares.tolist() == pytest.approx([0, 0.5 / 0.85, 0, 0.35 / 0.85], abs=0.002)


def test_a_reply_of_one_token_is_silent_and_text_alone_sends_no_embeddings(stages):
    thought, said, heard = asyncio.run(speak(stages, PROMPTS[0], THINK | {"max_tokens": 1}))
    assert (len(ids_of(thought)), ids_of(said), [c for c in heard if c.audio]) == (1, [], [])
    alone = run(stages[0], PROMPTS[3], THINK, targets=["client"])
    assert all(chunk.embeds is None and chunk.data.keys() <= {"prompt_tokens"} for chunk in alone)


@pytest.mark.parametrize(
    ("stage", "chunk", "params", "message"),
    [
        (0, Chunk(audio=Audio(file=b"not a sound")), {}, "cannot decode the audio"),
        (0, sound(0.001), {}, "too short"),
        (0, sound(200), {}, "the audio takes"),
        (0, Chunk(image=Image(b"not a picture")), {}, "not a readable"),
        (0, picture(900, 2), {}, "900 by 2 pixels is too narrow"),
        (0, Chunk(text="a" * 3000), {}, "the context holds 2048"),
        (0, Chunk(token_ids=[1]), {}, "got token_ids"),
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
    checkpoint = Checkpoint(str(tmp_path))
    network.load_part(checkpoint, part)
    with pytest.raises(MeshError, match="lacks"):
        network.load_part(checkpoint, "talker" if part == "code2wav" else "code2wav")
