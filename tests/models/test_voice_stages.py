"""The whisper and piper stages on real models, called in this process."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soxr
import torch
from huggingface_hub.errors import HfHubHTTPError
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from sounds import not_speech
from stage_calls import loaded
from stagemesh import Audio, Chunk, MeshError, Video
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models import whisper
from stagemesh_services.models.piper import DEFAULT_VOICE, Piper, voice_files
from stagemesh_services.models.piper.voice import Voice
from voice_kit import RATE, call, collect, encode, likeness, run, steady_voice

pytestmark = pytest.mark.models

TINY = "openai/whisper-tiny"
QUESTION = Path(__file__).parents[2] / "examples" / "question.wav"
STORY = (
    "The old farmer opened the gate early in the morning. His daughter carried water to the "
    "horses. A cold wind came down from the mountains. They worked together until the middle of "
    "the day. After lunch the children walked to the village. The teacher was waiting outside the "
    "school. She told them a story about a golden river. Nobody wanted to go home that afternoon. "
    "Later the rain began to fall on the fields. The family sat around the kitchen table. Their "
    "mother brought bread and warm soup. At last the moon appeared above the forest."
)


@pytest.fixture(scope="module")
def speak(tmp_path_factory):
    with loaded(Piper, steady_voice(tmp_path_factory.mktemp("voice"))) as stage:
        yield stage


@pytest.fixture(scope="module")
def listen():
    with loaded(whisper.Whisper, TINY, dtype="float32") as stage:
        yield stage


@pytest.fixture(scope="module")
def story(speak):
    return run(speak, [Chunk(text=STORY)])


@pytest.fixture(scope="module")
def clips(story):
    return [soxr.resample(chunk.audio.samples(), chunk.audio.sample_rate, RATE) for chunk in story]


def spoken(samples):
    return [Chunk(audio=Audio(file=encode(samples, subtype="FLOAT")))]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_a_video_is_refused_as_a_chunk_or_a_part(listen, speak):
    message = {"role": "user", "content": "", "parts": [Video(b"0")]}
    for stage in (listen, speak):
        for chunk in (Chunk(text="Hi.", video=Video(b"0")), Chunk(messages=[message])):
            with pytest.raises(MeshError, match=r"(no|got) video"):
                run(stage, [chunk])


def test_a_long_text_is_spoken_sentence_by_sentence(story):
    assert text_of(story) == STORY
    assert len(story) == STORY.count(".")
    assert all(chunk.text.endswith(".") and chunk.audio.pcm for chunk in story)


def test_long_speech_is_transcribed_window_by_window(listen, clips):
    samples = np.concatenate(clips + clips[:3])
    assert len(samples) > 35 * RATE
    chunks = run(listen, spoken(samples))
    assert [chunk.segment_end for chunk in chunks] == [False, True]
    assert likeness(text_of(chunks), STORY + STORY[: STORY.index(" They")]) > 0.93
    assert chunks[1].text.startswith(" ")


def test_a_batch_equals_transformers_generate(listen, clips):
    batch = [clips[0], np.concatenate(clips[1:3]), clips[5]]
    processor = WhisperProcessor.from_pretrained(TINY)
    features = processor(batch, sampling_rate=RATE, return_tensors="pt").input_features
    model = WhisperForConditionalGeneration.from_pretrained(TINY, dtype=torch.float32)
    expected = processor.batch_decode(model.generate(features), skip_special_tokens=True)
    sizes = []
    hook = listen._network.hearing.register_forward_pre_hook(
        lambda _, args: sizes.append(len(args[0]))
    )

    async def together():
        return await asyncio.gather(*(collect(call(listen, spoken(clip))) for clip in batch))

    with hook:
        assert list(map(text_of, asyncio.run(together()))) == [each.strip() for each in expected]
    assert sum(sizes) == 3, "each window is encoded once, language detection included"
    assert max(sizes) > 1


def test_requests_with_other_prompts_and_temperatures_share_a_batch_unchanged(listen, clips):
    timed = {"timestamp_granularities": ["word"], "logprobs": True}
    asked = [
        (clips[0], timed),
        (clips[1], timed | {"prompt": STORY[-90:]}),
        (clips[2], timed | {"keywords": ["wind"], "temperature": 0.7, "seed": 3}),
    ]

    async def together():
        return await asyncio.gather(*(collect(call(listen, spoken(c), **p)) for c, p in asked))

    for (clip, params), (shared,) in zip(asked, asyncio.run(together()), strict=True):
        (alone,) = run(listen, spoken(clip), **params)
        assert shared.data["words"] == alone.data["words"]
        sure = [[each["logprob"] for each in one.data["logprobs"]] for one in (shared, alone)]
        assert sure[0] == pytest.approx(sure[1], abs=1e-3)


def test_a_window_that_overflows_the_decoder_is_split(listen, story, clips, monkeypatch):
    monkeypatch.setattr(listen._network.config, "max_target_positions", 40)
    assert (
        likeness(text_of(run(listen, spoken(np.concatenate(clips[:5])))), text_of(story[:5])) > 0.9
    )


def test_sound_without_speech_gives_no_text(listen):
    noise = np.random.default_rng(0).normal(0, 0.05, 3 * RATE)
    burst = np.concatenate([np.zeros(RATE), noise[:RATE], np.zeros(RATE)])
    for samples in (noise[:0], np.zeros(70 * RATE), noise, burst):
        assert [(c.text, c.segment_end) for c in run(listen, spoken(samples))] == [("", True)]


def test_language(listen, story, clips):
    english = text_of(run(listen, spoken(clips[0]), language="en-US"))
    assert likeness(english, story[0].text) > 0.7
    assert text_of(run(listen, spoken(clips[0]), language="ru")) != english
    with pytest.raises(MeshError, match="unknown language 'klingon'"):
        run(listen, spoken(clips[0]), language="klingon")


def save_with_settings(source, settings, folder):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    for file in source.folder.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)


@pytest.fixture
def english_only():
    try:
        source = Checkpoint(f"{TINY}.en", args={"dtype": "float32"})
        return source, source.load(WhisperForConditionalGeneration)
    except MeshError as error:
        cause = error.__cause__
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (403, 404):
            pytest.skip(f"this mirror of the Hub does not serve {TINY}.en")
        raise


def test_a_checkpoint_marked_english_only_refuses_the_languages_it_lists(listen, clips, tmp_path):
    source = Checkpoint(TINY)  # `listen` has fetched its weights.
    settings = source.json("generation_config.json") | {"is_multilingual": False}
    assert "<|de|>" in settings["lang_to_id"]
    save_with_settings(source, settings, tmp_path)
    with (
        loaded(whisper.Whisper, tmp_path, dtype="float32") as marked,
        pytest.raises(MeshError, match="unknown language 'de'"),
    ):
        run(marked, spoken(clips[0]), language="de")


@pytest.mark.parametrize("lists_languages", [False, True])
def test_an_english_only_checkpoint(english_only, lists_languages, clips, tmp_path):
    source, model = english_only
    features = source.processor(clips[0], sampling_rate=RATE, return_tensors="pt").input_features
    (expected,) = source.processor.batch_decode(model.generate(features), skip_special_tokens=True)
    settings = source.json("generation_config.json")
    assert settings["is_multilingual"] is False and "lang_to_id" not in settings
    if lists_languages:
        settings["lang_to_id"] = {"<|en|>": 50258, "<|de|>": 50260}
        settings["task_to_id"] = {"translate": 50357, "transcribe": 50358}
    save_with_settings(source, settings, tmp_path)

    with loaded(whisper.Whisper, tmp_path, dtype="float32") as listen:
        for params in ({}, {"language": "en"}):
            assert text_of(run(listen, spoken(clips[0]), **params)) == expected.strip()
        with pytest.raises(MeshError, match="unknown language 'de'"):
            run(listen, spoken(clips[0]), language="de")
    assert "farmer" in expected


def test_a_cancel_stops_decoding_at_the_next_step(listen, clips):
    steps, started, cancelled = [], threading.Event(), threading.Event()

    def on_step(*_):
        steps.append(1)
        started.set()
        cancelled.wait(30)

    async def cancel():
        request = call(listen, spoken(np.concatenate(clips * 3)))
        await asyncio.to_thread(started.wait, 30)
        request.task.cancel()
        await asyncio.sleep(0.01)
        cancelled.set()
        await listen.warmup()  # Queues behind whatever is still running.

    with listen._network.writing.register_forward_pre_hook(on_step):
        asyncio.run(cancel())
    assert 2 < len(steps) < 20


def test_text_that_makes_no_sound_is_kept(speak):
    turns = [Chunk(text="***\n"), Chunk(text="Yes", segment_end=True), Chunk(text="... \0")]
    assert [(c.text, c.audio is not None, c.segment_end) for c in run(speak, turns)] == [
        ("***\nYes", True, False),
        ("", False, True),
        ("... \0", False, True),
    ]


def test_a_sentence_of_too_many_phonemes_is_spoken_in_parts(speak):
    text = "777777 " * 9
    chunks = run(speak, [Chunk(text=text)], speed=4)
    assert len(chunks) > 1
    assert text_of(chunks) == text


def test_speed(speak, story):
    (fast,) = run(speak, [Chunk(text=story[0].text)], speed=2)
    assert len(fast.audio.pcm) < 0.8 * len(story[0].audio.pcm)


def test_a_short_request_does_not_wait_for_a_long_one(speak):
    order = []

    async def say(name, text):
        async for _ in call(speak, [Chunk(text=text)]):
            order.append(name)

    async def both():
        await asyncio.gather(say("long", "One. Two. Three. Four."), say("short", "Yes."))

    asyncio.run(both())
    assert order == ["long", "short", "long", "long", "long"]


@pytest.mark.parametrize("name", ["listen", "speak"])
def test_the_listener_with_the_least_sound_left_is_served_first(request, name, clips, monkeypatch):
    stage, served, go = request.getfixturevalue(name), [], threading.Event()
    owner = stage._network._encoder if name == "listen" else stage._batcher
    stepper, inputs = owner._stepper, spoken(clips[0])
    step = stepper._step

    def noted(entries):
        assert go.wait(30)
        served.extend(entry.meter for entry in entries)
        step(entries)

    async def main():
        holder = asyncio.create_task(stage.warmup())
        while not stepper._running:
            await asyncio.sleep(0.002)
        calls = [call(stage, inputs if name == "listen" else [Chunk(text="Yes.")]) for _ in "abc"]
        meters = [each.task.meter for each in calls]
        for meter, ahead in zip(meters, (600, 300, 0), strict=True):
            meter.urgency.runs_out_at = time.monotonic() + ahead
        async with asyncio.timeout(30):
            while not all(meter.waiting for meter in meters):
                await asyncio.sleep(0.002)
        go.set()
        await asyncio.gather(holder, *map(collect, calls))
        return meters

    monkeypatch.setattr(stepper, "_step", noted)
    meters = asyncio.run(main())
    assert served[1:4] == meters[::-1]


def test_piper_imports_no_torch():
    code = "import sys, stagemesh_services.models.piper; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_piper_says_when_it_leaves_its_gpu_unused(monkeypatch, caplog):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    Voice.load(*voice_files(DEFAULT_VOICE), "cuda")
    assert "runs on the CPU, not on its GPU: onnxruntime is built for CPUs only" in caplog.text


def test_a_voice_is_a_name_or_a_file(tmp_path):
    files = voice_files(DEFAULT_VOICE)
    assert voice_files(str(files[0])) == files
    (tmp_path / "lone.onnx").touch()
    with pytest.raises(FileNotFoundError, match=r"lone\.onnx\.json"):
        voice_files(str(tmp_path / "lone.onnx"))
    with pytest.raises(ValueError, match="such as en_US"):
        voice_files("ljspeech")


def test_sampled_padding_keeps_the_words_and_leaves_doubts_to_the_whole_window(listen, monkeypatch):
    network, tries = listen._network, []
    read = network.read
    monkeypatch.setattr(network, "read", lambda job: tries.append(bool(job.kept)) or read(job))

    def passes(inputs, **params):
        whole = text_of(run(listen, inputs, **params))
        assert tries and not any(tries)
        tries.clear()
        with monkeypatch.context() as patch:
            patch.setattr(listen, "_sample", network.sample)
            assert text_of(run(listen, inputs, **params)) == whole
        found, tries[:] = tries[:2], []
        return found

    question = [Chunk(audio=Audio(file=QUESTION.read_bytes()))]
    assert passes(question) == [True]
    assert passes(question, prompt="Paris") == [False]
    assert passes(spoken(not_speech("melody", 2))) == [True, False]


def test_padding_is_sampled_by_default_only_for_a_known_checkpoint(monkeypatch):
    monkeypatch.setattr("stagemesh_services.models.whisper.stage.Network", Mock())

    def is_sampled(model, **args):
        with loaded(whisper.Whisper, model, **args) as stage:
            return bool(stage._sample)

    assert is_sampled(TINY) and not is_sampled(TINY, sample_padding=False)
    assert is_sampled(TINY, dtype="float32", sample_padding=True)
    assert not is_sampled(TINY, dtype="float32")
    monkeypatch.setattr("stagemesh_services.models.whisper.stage._KEEP_THEIR_WORDS", ())
    assert not is_sampled(TINY)
