"""Qwen3-TTS's stages against its authors' package, on tiny checkpoints that it saved."""

import asyncio
import io
import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from sounds import recorded
from stage_calls import Call, call, ids_of, loaded, text_of
from stagemesh import Audio, Chunk, MeshError, Video
from stagemesh_services.kit import Checkpoint, run_stage, tokenize
from stagemesh_services.models.qwen3_tts import bundle as bundling
from stagemesh_services.models.qwen3_tts.bundle import Bundle
from stagemesh_services.models.qwen3_tts.network import checkpoint_of
from stagemesh_services.models.qwen3_tts.recording import RATE, read_recording
from stagemesh_services.models.qwen3_tts.script import Script
from stagemesh_services.models.qwen3_tts.talker import Talker
from stagemesh_services.models.qwen3_tts.vocoder import SpeechDecoder
from tts_kit import (
    GREEDY,
    QUESTION,
    TEXT,
    WEATHER,
    assert_same_sound,
    by_the_authors,
    codes_of,
    needs_authors,
    samples_of,
    write_checkpoints,
)

pytestmark = needs_authors


def encode(samples, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, RATE, subtype, format=format)
    return file.getvalue()


SPEECH = read_recording(QUESTION)
SHORT = encode(SPEECH[RATE // 2 : 7 * RATE // 4])
VOICES = {
    "preset": ("preset", TEXT, {}),
    "dialect": ("preset", TEXT, {"voice": "eric", "instructions": "Be slow."}),
    "dialect in English": ("preset", TEXT, {"voice": "eric", "language": "English"}),
    "the 0.6B": ("small", TEXT, {"voice": "ryan", "language": "de-AT"}),
    "one token": ("preset", "\n a", {"repetition_penalty": 3.0}),
    "designed": ("designed", TEXT, {"instructions": "A low voice.", "language": "zh"}),
    "vector": ("cloned", TEXT, {"ref_audio": QUESTION}),
    "other vector": ("cloned", TEXT, {"ref_audio": WEATHER}),
    "cloned": ("cloned", TEXT, {"ref_audio": QUESTION, "ref_text": "Why is the sky blue?"}),
    "other clone": ("cloned", TEXT, {"ref_audio": WEATHER, "ref_text": "Why is the sky blue?"}),
    "text beyond the recording": ("cloned", TEXT, {"ref_audio": SHORT, "ref_text": "Why"}),
    "words beyond the recording": ("cloned", TEXT, {"ref_audio": SHORT, "ref_text": "Why " * 9}),
    "hasty": ("hasty", "a", {}),
    "hasty, with more to say": ("hasty", TEXT, {}),
}
CASES = {
    f"{name}, {layout}": (model, text, params | {"layout": layout})
    for name, (model, text, params) in VOICES.items()
    for layout in ("whole", "streaming")
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = write_checkpoints(
        folder := tmp_path_factory.mktemp("tts"),
        preset=["custom_voice"],
        small=["custom_voice", "0b6"],
        designed=["voice_design"],
        cloned=["base"],
    )
    # This one would end at once, wherever the first state points.
    made["hasty"] = shutil.copytree(made["preset"], folder / "hasty")
    weights = load_file(path := made["hasty"] / "model.safetensors")
    end = json.loads((folder / "hasty/config.json").read_text())["talker_config"]
    weights["talker.model.codec_embedding.weight"][:, 0] = 50
    weights["talker.codec_head.weight"][end["codec_eos_token_id"], 0] = 50
    save_file(weights, path, {"format": "pt"})
    return made


@pytest.fixture(scope="module")
def talkers(folders):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(loaded(Talker, folder, dtype="float32"))
            for name, folder in folders.items()
        }


@pytest.fixture(scope="module")
def vocoder(folders):
    with loaded(SpeechDecoder, folders["cloned"]) as stage:
        yield stage


@pytest.fixture(scope="module")
def theirs(folders):
    cases = [(folders[model], text, params) for model, text, params in CASES.values()]
    return dict(zip(CASES, by_the_authors(cases), strict=True))


def refusal(stage, inputs, **params):
    with pytest.raises(MeshError) as raised:
        run_stage(stage, inputs, params=params)
    assert raised.value.code.name == "INVALID_ARGUMENT"
    return raised.value


@pytest.mark.parametrize("name", CASES)
def test_codes_and_sound_equal_the_authors(talkers, vocoder, theirs, name):
    (model, text, params), (codes, sound, _) = CASES[name], theirs[name]
    chunks = run_stage(talkers[model], text, params=GREEDY | params)
    assert codes_of(chunks).tolist() == codes.tolist()
    assert_same_sound(samples_of(run_stage(vocoder, chunks)), sound.samples())


def test_every_voice_and_layout_gives_other_codes(theirs):
    every = [codes.tobytes() for name, (codes, *_) in theirs.items() if "hasty" not in name]
    assert len(set(every)) == len(every)


def test_requests_at_once_keep_their_own_voices_and_text_may_come_in_any_pieces(
    talkers, vocoder, theirs
):
    async def one(model, text, params):
        return await call(talkers[model], [Chunk(text=each) for each in text], **GREEDY | params)

    async def together():
        said = await asyncio.gather(*(one(*case) for case in [*CASES.values()] * 2))
        return said, await asyncio.gather(*(call(vocoder, each) for each in said))

    for chunks, sounds, name in zip(*asyncio.run(together()), [*CASES] * 2, strict=True):
        assert codes_of(chunks).tolist() == theirs[name][0].tolist(), name
        assert_same_sound(samples_of(sounds), theirs[name][1].samples())


@pytest.mark.parametrize(
    ("name", "layout"), [("preset", "whole"), ("designed", "whole"), ("cloned", "streaming")]
)
def test_a_clients_text_has_the_layout_that_the_authors_use(talkers, theirs, name, layout):
    model, text, params = VOICES[name]
    chunks = run_stage(talkers[model], text, params=GREEDY | params)
    assert codes_of(chunks).tolist() == theirs[f"{name}, {layout}"][0].tolist()


def test_it_speaks_before_the_text_ends_and_after_an_interruption(talkers, theirs):
    async def run():
        running = Call(talkers["preset"], Chunk(text="The sky is"), params=params | GREEDY)
        first = await anext(running)
        await running.interrupt(0)
        running.send(Chunk(text=TEXT), None)
        return first, [chunk async for chunk in running if chunk.turn == 1]

    params, (codes, *_) = {"layout": "streaming"}, theirs["preset, streaming"]
    first, second = asyncio.run(run())
    assert first.data["codes"].tolist() == codes[:1].tolist()
    assert codes_of(second).tolist() == codes.tolist()


def test_each_turn_has_the_recording_before_it_and_an_empty_one_says_nothing(
    talkers, vocoder, theirs
):
    turns = [Chunk(text=text, segment_end=True) for text in (TEXT, " \n", "", TEXT)]
    chunks = run_stage(talkers["cloned"], turns, params=GREEDY | VOICES["cloned"][2])
    assert {chunk.turn for chunk in chunks if chunk.data} == {0, 3}
    sounds = run_stage(vocoder, [each for each in chunks if each.turn in (0, 3)])
    assert_same_sound(samples_of(sounds), np.tile(theirs["cloned, streaming"][1].samples(), 2))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("hasty, whole", "stop"),
        ("hasty, streaming", "stop"),
        ("hasty, with more to say, whole", "stop"),
        ("hasty, with more to say, streaming", "length"),
    ],
)
def test_speech_that_ends_before_it_has_read_its_text_is_cut(talkers, name, reason):
    model, text, params = CASES[name]
    chunks = run_stage(talkers[model], text, params=GREEDY | params)
    assert (len(codes_of(chunks)), chunks[-1].finish_reason) == (2, reason)
    assert (text_of(chunks) == text) == (reason == "stop")


@pytest.mark.parametrize("layout", ["whole", "streaming"])
def test_an_utterance_that_never_ends_is_cut_and_the_next_turn_is_spoken(talkers, vocoder, layout):
    texts = [Chunk(text=" sky"), Chunk(text=" is", segment_end=True), Chunk(text="a")]
    params = {"ignore_eos": True, "layout": layout}
    sounds = run_stage(vocoder, run_stage(talkers["preset"], texts, params=params))
    tokens = len(tokenize(talkers["preset"]._tokenizer, "sky is"))
    for turn, count, text in [(0, tokens, " sky is"), (1, 1, "a")]:
        own = [chunk for chunk in sounds if chunk.turn == turn]
        assert len(samples_of(own)) == 1920 * (75 + 12 * count)
        assert (own[-1].finish_reason, text_of(own)) == ("length", text)


def test_frames_leave_together_only_while_their_listener_has_enough(monkeypatch):
    clock, bundle, sent = [100.0], Bundle(), []
    monkeypatch.setattr(bundling, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def step(number, may_wait=True):
        made = Chunk(token_ids=[number], data={"codes": np.full((1, 2), number)})
        sent.extend(filter(None, [bundle.add(made, may_wait)]))

    for number in range(17):
        step(number)
    clock[0] += 1
    step(17)  # Its listener has 0.2 s left.
    for number in range(18, 21):
        step(number, may_wait=number < 20)
    assert [len(each.token_ids) for each in sent] == [1] * 7 + [8, 3, 1, 2]
    assert ids_of(sent) == codes_of(sent)[:, 1].tolist() == list(range(21))


def test_a_seed_repeats_a_sampled_utterance(talkers):
    def codes(seed):
        params = {"seed": seed, "max_tokens": 8}
        return codes_of(run_stage(talkers["preset"], TEXT, params=params)).tolist()

    assert codes(1) == codes(1) != codes(2)


@pytest.fixture(scope="module")
def tokenizer(folders):
    return Checkpoint(str(folders["preset"])).tokenizer


PIECES = [" the", " sky", "iPhone", " i", *"'s \n\r.\uff0c天空1e\u0301"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "<|im_", "end|>", "<tts_pad>"]), min_size=1, max_size=12))
def test_text_in_pieces_has_the_tokens_of_the_whole_and_no_control_token(tokenizer, pieces):
    async def rest():
        for piece in pieces[1:]:
            yield Chunk(text=piece)

    async def read():
        return [token async for chunk in script.following() for token in chunk.token_ids]

    script, text = Script(tokenizer, 1000, Chunk(text=pieces[0]), rest()), "".join(pieces)
    assert asyncio.run(read()) == tokenize(tokenizer, text.lstrip())
    assert not set(script.ids) & set(tokenizer.added_tokens_decoder)
    assert script.release(2) + script.release(1) + script.release(np.inf) == text


def test_text_settles_at_a_space_or_a_mark_that_comes_in_the_next_piece(tokenizer):
    async def rest():
        for piece in ("h", "", "e", " ", "天", "空", "\u3002", "a"):
            yield Chunk(text=piece)

    async def read():
        return [tokenizer.decode(chunk.token_ids) async for chunk in script.following()]

    script = Script(tokenizer, 1000, Chunk(text="T"), rest())
    assert asyncio.run(read()) == ["The", " 天空", "\u3002a"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is empty"),
        (b"not a sound", "cannot decode"),
        (QUESTION[: len(QUESTION) // 2], "cut short"),
        (encode(np.zeros(3 * RATE)), "is silent"),
        (encode(np.full(3 * RATE, 0.3)), "is silent"),
        (
            encode(np.r_[np.zeros(RATE), [0.9] * 9, np.zeros(RATE)]),
            "silent but for 0.02",
        ),
        (encode(SPEECH[: RATE // 2]), "too short: it lasts 0.50 s"),
        (encode(np.resize(SPEECH, 30 * RATE + 1)), "too long: .* 30 s"),
        (encode(np.resize(SPEECH, 100 * RATE)), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_recording_is_refused_with_its_cause(talkers, file, cause):
    with pytest.raises(MeshError, match=cause) as raised:
        run_stage(talkers["cloned"], Chunk(text=""), params={"ref_audio": file})
    assert (raised.value.code.name, raised.value.param) == ("INVALID_ARGUMENT", "ref_audio")


def test_a_recording_may_be_quiet_or_long_or_in_any_format():
    assert len(read_recording(encode(np.resize(SPEECH, 30 * RATE) / 20))) == 30 * RATE
    stereo = encode(np.stack([SPEECH, SPEECH], 1), "FLAC", "PCM_24")
    assert np.abs(read_recording(stereo) - SPEECH).max() < 1e-4
    browser = recorded([SPEECH[:32_000]], "webm", "libopus", live=True)  # two seconds
    assert abs(len(read_recording(browser)) - 2 * RATE) < RATE / 20


@pytest.mark.parametrize(
    ("model", "params", "param"),
    [
        ("preset", {"voice": "nobody"}, "voice"),
        ("preset", {"language": "klingon"}, "language"),
        ("preset", {"language": "sichuan_dialect"}, "language"),
        ("preset", {"ref_audio": QUESTION}, "ref_audio"),
        ("preset", {"instructions": "1" * 1025}, "instructions"),
        ("small", {"instructions": "Be slow."}, "instructions"),
        ("designed", {"instructions": " "}, "instructions"),
        ("designed", {"voice": "ryan"}, "voice"),
        ("cloned", {"ref_text": "Why?"}, "ref_audio"),
        ("cloned", {"ref_audio": QUESTION, "instructions": "Be slow."}, "instructions"),
    ],
)
def test_what_a_checkpoint_cannot_do_is_refused(talkers, model, params, param):
    assert refusal(talkers[model], TEXT, **params).param == param


@pytest.mark.parametrize("layout", ["whole", "streaming"])
@pytest.mark.parametrize("texts", [["1" * 700], ["1" * 10**6], ["1 " * 50] * 9])
def test_a_text_that_the_context_could_not_speak_is_refused(talkers, texts, layout):
    inputs = [Chunk(text=each) for each in texts]
    error = refusal(talkers["preset"], inputs, layout=layout, max_tokens=4)
    assert "at most 682 tokens" in error.message


@pytest.mark.parametrize("media", [{"audio": Audio(file=QUESTION)}, {"video": Video(b"clip")}])
def test_media_beside_the_text_are_refused(talkers, media):
    assert "only text" in refusal(talkers["preset"], Chunk(TEXT, **media)).message


def test_a_checkpoint_that_lacks_a_weight_or_its_codec_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["preset"], tmp_path / "broken")
    weights = load_file(path := folder / "model.safetensors")
    del weights["talker.code_predictor.small_to_mtp_projection.bias"]
    save_file(weights, path, {"format": "pt"})
    shutil.rmtree(folder / "speech_tokenizer")
    with pytest.raises(MeshError, match="lacks 1 of its weights"):
        run_stage(Talker, TEXT, model=folder)
    with pytest.raises(MeshError, match=r"speech_tokenizer has no config\.json"):
        run_stage(SpeechDecoder, [], model=folder)


def test_sixteen_bits_speak_too(folders):
    params = GREEDY | VOICES["cloned"][2] | {"ignore_eos": True}
    chunks = run_stage(
        Talker, TEXT, params=params, model=folders["cloned"], args={"dtype": "bfloat16"}
    )
    assert codes_of(chunks).shape == (23, 4)


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_no_gpu_gets_float16(folders, monkeypatch, has_bfloat16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    checkpoint = checkpoint_of(str(folders["preset"]), "cuda", {"dtype": "auto"})
    assert checkpoint.dtype == getattr(torch, dtype)
    for stage in (Talker, SpeechDecoder):
        with pytest.raises(MeshError, match="overflows in float16"):
            run_stage(stage, [], model=folders["preset"], args={"dtype": "float16"})
