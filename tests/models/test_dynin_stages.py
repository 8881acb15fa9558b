"""The stages and transforms, called in this process."""

import asyncio
import threading
from dataclasses import replace

import grpc
import numpy as np
import pytest

import dynin_kit as kit
from dynin_kit import T, collect, run
from stage_calls import Call, call, ids_of, loaded, text_of
from stagemesh import Audio, Chunk, Image, MeshError
from stagemesh.telemetry.metrics import WORKER
from stagemesh_services.models.dynin import planner
from stagemesh_services.models.dynin.backbone import Backbone
from stagemesh_services.models.dynin.decoders import Token2Audio, Token2Image
from stagemesh_services.models.dynin.plan import choose_task, made_by
from stagemesh_services.models.dynin.token2text import Token2Text
from stagemesh_services.models.dynin.transforms import receive_payload, send_full_payload

HELLO = [Chunk(text="hello")]
MARKS = {*range(126084, 126107), *range(T, 2**18)}
SHORT = {"max_tokens": 4, "block_length": 2}


@pytest.fixture(scope="module")
def stage():
    with loaded(Token2Text, kit.checkpoint(), dtype="float32", max_batch_size=3) as stage:
        yield stage


@pytest.fixture(scope="module")
def drawer():
    with loaded(Token2Image, kit.checkpoint(), max_batch_size=2) as stage:
        yield stage


@pytest.fixture(scope="module")
def speaker():
    with loaded(Token2Audio, kit.checkpoint(), dtype="bfloat16") as stage:
        yield stage


@pytest.fixture
def passes(monkeypatch):
    """The rows of each forward pass. A pass waits while `gate` is clear."""

    class Passes(list):
        gate = threading.Event()

    def hidden(self, rows):
        seen.append(rows)
        assert seen.gate.wait(60)
        if any(len(row.ids) > 1000 for row in rows):
            raise MemoryError("too long")
        return real(self, rows)

    seen, real = Passes(), Backbone.hidden
    seen.gate.set()
    monkeypatch.setattr(Backbone, "hidden", hidden)
    return seen


def said(role, *parts):
    return Chunk(messages=[{"role": role, "content": list(parts)}])


def words(rows):
    return kit.vocabulary().decode([each for each in rows[0].ids.tolist() if each not in MARKS])


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    ("images", "speech", "outputs", "task"),
    [
        (0, False, "text image audio", "t2t"),
        (1, False, "text image audio", "i2t"),
        (2, False, "text", "v2t"),
        (0, True, "", "s2t"),
        (0, False, "image", "t2i"),
        (1, False, "text image", "i2i"),
        (0, False, "text audio", "t2s"),
    ],
)
def test_inputs_and_outputs_choose_the_task(images, speech, outputs, task):
    assert choose_task(None, images, speech, made_by(None, outputs.split())) == task


@pytest.mark.parametrize(
    ("chunks", "options", "cause"),
    [
        ([Chunk(audio=Audio(file=b"RIFF"))], {}, "speech as units, not as a waveform"),
        ([said("user", Audio(file=b"RIFF"))], {}, "not as a waveform"),
        ([Chunk(data={"speech_units": [1] * 3000})] * 2, {}, "more speech_units than"),
        ([said("a" * 2**21, "hi"), *HELLO], {}, "characters, but the context holds"),
        ([said("system", "a" * 2**21), *HELLO], {}, "characters, but the context holds"),
        ([said("a" * 2**19, "hi"), *HELLO], {}, "characters, but the context holds"),
        ([said("system", "a" * 2**19), *HELLO], {}, "characters, but the context holds"),
        ([said("user", kit.png(), "a")], {"task": "t2t"}, "but got one image"),
        ([Chunk(data={"speech_units": [4096]})], {}, "from 0 to 4095, got 4096"),
        ([Chunk(data={"speech_units": np.ones(3)})], {}, "integers"),
        ([Chunk(data={"speech_units": np.ones((2, 3), int)})], {}, "one-row"),
        ([Chunk(data={"speech_units": [1] * 5000})], {}, "context"),
        ([Chunk(data={"vq_model_path": "a/b"})], {}, "only data"),
        ([Chunk(token_ids=[1])], {}, "got token_ids"),
        ([Chunk(image=Image(b"junk"))], {}, "not a readable"),
        ([Chunk(image=kit.png(), data={"speech_units": [1]})], {}, "both"),
        ([Chunk(image=kit.png())] * 5, {"resolution": 512}, "5120 tokens"),
        ([Chunk(image=kit.png())], {"outputs": ["image"]}, "i2i needs text"),
        ([Chunk(image=kit.png())], {"outputs": ["audio"]}, "no task makes audio from one image"),
        ([Chunk(text="a" * 5000)], {}, "the context holds 4096"),
        ([Chunk(messages=[{"role": "x" * 3_000_000}])], {}, "characters, but the context holds"),
        (HELLO, {"task": "i2t"}, "takes one image, but got text alone"),
        (HELLO, {"outputs": ["image", "audio"]}, "ask for one"),
        (HELLO, {"task": "t2s", "outputs": ["text"]}, "not a requested output"),
    ],
)
def test_bad_input_is_refused_before_any_step(stage, passes, chunks, options, cause):
    with pytest.raises(MeshError, match=cause) as caught:
        run(stage, chunks, **options)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT and not passes


def test_images_frames_and_units_reach_the_prompt(stage, passes):
    def prompt(chunks, **params):
        passes.clear()
        assert run(stage, chunks, max_tokens=1, resolution=32, **params)[-1].segment_end
        return passes[0][0].ids.tolist()

    frames = [Chunk(image=kit.png(seed)) for seed in range(5)]
    codes = [prompt([frame, *HELLO])[2:6] for frame in frames[::2]]
    assert codes[0] != codes[1] and min(codes[0]) >= T
    video = prompt([*frames, *HELLO], frames=3)
    assert video[:15] == [126100, 126084, *codes[0], *codes[1], *codes[2], 126085]

    heard = prompt([Chunk(data={"speech_units": np.array([[4, 5]])})])
    assert heard[:5] == [126096, 126097, T + 8196, T + 8197, 126098]
    assert "Transcribe the given audio." in kit.vocabulary().decode(heard[5:])


def test_a_conversation_keeps_its_text(stage, passes):
    system = Chunk(messages=[{"role": "system", "content": "Be brief."}], segment_end=True)
    turns = [system, Chunk(text="one", segment_end=True), Chunk(text="two")]
    _, first, _ = run(stage, turns, max_tokens=1)
    expected = f"system\nBe brief.user\noneassistant\n{first.text.strip()}user\ntwoassistant\n"
    assert kit.vocabulary().decode(passes[1][0].ids.tolist()) == expected


@pytest.mark.parametrize("during", ["reading", "answering"])
def test_an_interruption_keeps_the_system_message_and_the_history(stage, passes, during):
    async def talk():
        talk = Call(stage, said("system", "Be brief."), params={"max_tokens": 1})
        if during == "answering":
            passes.gate.clear()
            talk.send(Chunk(text="one", segment_end=True))
            await until(lambda: passes)
        await talk.interrupt(0, heard="Wel")
        passes.gate.set()
        talk.send(Chunk(text="two"), None)
        await collect(talk)

    asyncio.run(talk())
    before = "user\noneassistant\nWel" if during == "answering" else ""
    assert words(passes[-1]) == f"system\nBe brief.{before}user\ntwoassistant\n"


def test_a_follow_up_sees_the_latest_pictures(stage, passes):
    turns = [
        Chunk(text="what?", image=kit.png(0), segment_end=True),
        Chunk(text="why?", segment_end=True),
        Chunk(text="and this?", image=kit.png(1), segment_end=True),
        Chunk(text="how?", segment_end=True),
        Chunk(data={"speech_units": [1]}, segment_end=True),
    ]
    run(stage, turns, max_tokens=1, resolution=32)
    history = [said("user", kit.png(0), "what?"), said("assistant", "A fox."), said("user", "why?")]
    run(stage, history, max_tokens=1, resolution=32)
    first, again, second, later, heard, resent = (rows[0].ids[:7].tolist() for rows in passes)
    assert first == again == resent != second == later
    assert (first[0], second[0], heard[0]) == (126089, 126089, 126096)
    assert words(passes[5]) == "user\nwhat?assistant\nA fox.user\nwhy?assistant\n"


def test_a_picture_is_encoded_once_for_each_resolution(stage, monkeypatch):
    sides, square = [], planner.square
    monkeypatch.setattr(planner, "square", lambda *args: sides.append(args[1]) or square(*args))
    turns = [Chunk(text="what?", image=kit.png(77), segment_end=True), Chunk(text="why?")]
    answers = [run(stage, turns, max_tokens=1, resolution=side) for side in (32, 64, 32)]
    assert sides == [32, 64] and answers[0] == answers[2]


def test_a_question_can_be_asked_without_the_earlier_picture(stage):
    rest = [said("assistant", "A fox."), said("user", "hello")]
    with_it, without = ([said("user", *media, "what?"), *rest] for media in ([kit.png()], []))
    assert run(stage, with_it, task="t2t", **SHORT) == run(stage, without, **SHORT)


@pytest.mark.parametrize("output", ["image", "audio"])
def test_drawing_and_speaking_take_no_earlier_picture(stage, output):
    history = [said("user", kit.png(), "what?"), said("assistant", "A fox."), said("user", "hello")]
    options = {"outputs": [output], "resolution": 32, "max_tokens": 2, "steps": 1, "seed": 0}
    assert run(stage, history, **options) == run(stage, HELLO, **options)


@pytest.mark.parametrize(
    ("params", "tokens_in"),
    [(SHORT, 26), ({"task": "t2i", "resolution": 32, "steps": 1}, 10)],
)
def test_each_token_is_counted_once(stage, params, tokens_in):
    async def counts():
        request = Call(stage, *HELLO, None, params=params, targets=("a", "b", "client"))
        ids = ids_of(await collect(request))
        assert request.task.outlet.tokens == len(ids) > 0
        return request.task.meter.input_tokens

    assert asyncio.run(counts()) == tokens_in


def test_a_block_is_sent_while_the_next_is_being_written(stage, passes, monkeypatch):
    hidden, received = Backbone.hidden, threading.Event()

    def stop_at_the_second_block(self, rows):
        if len(passes) == 2:
            assert received.wait(60)
        return hidden(self, rows)

    async def read():
        chunks = Call(stage, *HELLO, None, params=SHORT)
        first = await anext(chunks)
        received.set()
        return [first, *await collect(chunks)]

    monkeypatch.setattr(Backbone, "hidden", stop_at_the_second_block)
    chunks = asyncio.run(read())
    assert [(bool(c.text), c.finish_reason) for c in chunks] == [(True, ""), (True, "length")]


def test_requests_share_passes_and_one_that_fails_does_so_alone(stage, passes):
    texts = ["a", "bb", "c" * 1000, "dddd"]

    async def together():
        passes.gate.clear()
        calls = []
        for text in texts:
            calls.append(Call(stage, Chunk(text=text), None, params=SHORT))
            await until(lambda: calls[-1].task.meter.input_tokens)
        passes.gate.set()
        return await asyncio.gather(*map(collect, calls), return_exceptions=True)

    results = asyncio.run(together())
    assert max(map(len, passes)) == 3 and sum(len(rows) == 3 for rows in passes) > 1
    assert results.pop(2).code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert results == [run(stage, [Chunk(text=text)], **SHORT) for text in ("a", "bb", "dddd")]


@pytest.mark.parametrize("params", [{"task": "t2i", "resolution": 32}, {"max_tokens": 64}])
def test_a_cancel_takes_effect_within_one_step(stage, passes, params):
    async def cancel():
        passes.gate.clear()
        request = Call(stage, Chunk(text="hello", segment_end=True), None, params=params)
        await until(lambda: passes)
        await request.interrupt(0)
        await collect(request)
        passes.gate.set()
        await call(stage, HELLO, max_tokens=1)

    asyncio.run(cancel())
    assert len(passes) == 2 and len(passes[1]) == 1


def test_the_client_gets_codes_only_where_no_stage_does(stage):
    def codes(*targets):
        return ids_of(run(stage, HELLO, task="t2i", targets=targets, steps=1, resolution=32))

    assert (len(codes("client")), len(codes("any", "client")), codes("client", "any")) == (4, 4, [])


def test_a_decoder_never_takes_a_text_answer_for_codes(stage, drawer, speaker):
    answer = run(stage, HELLO, targets=["any"], **SHORT)
    assert text_of(answer) and ids_of(answer)
    for decoder in (drawer, speaker):
        (end,) = run(decoder, answer)
        assert (end.segment_end, end.image, end.audio, end.token_ids) == (True, None, None, [])


def test_decoders_run_side_by_side_and_charge_the_wait(drawer, monkeypatch):
    payloads = [Chunk(token_ids=[n] * size) for n, size in enumerate((4, 9, 4, 4))]
    alone = [run(drawer, [each]) for each in payloads]
    decode, pair, gate = drawer.decode, threading.Barrier(2), threading.Event()

    def in_pairs(*args):
        pair.wait(60)
        assert gate.wait(60)
        return decode(*args)

    async def together():
        calls = [Call(drawer, each, None) for each in payloads]
        await until(lambda: [each.task.meter.waiting for each in calls] == [0, 0, 1, 1])
        gate.set()
        results = [await collect(each) for each in calls]
        assert calls[3].task.meter.queue_seconds > calls[0].task.meter.queue_seconds
        return results

    monkeypatch.setattr(drawer, "decode", in_pairs)
    assert asyncio.run(together()) == alone


def test_steps_are_measured_as_the_diffusion_engines(stage):
    def steps():
        return WORKER.get_sample_value("stagemesh_engine_batch_size_count", labels) or 0

    labels = {"engine": "diffusion"}
    before = steps()
    run(stage, HELLO, task="t2i", steps=3, resolution=32)
    assert steps() == before + 3


def test_a_cut_prompt_is_reported(stage):
    (chunk,) = run(stage, [Chunk(text="a" * 200)], task="t2i", steps=1, resolution=32)
    assert chunk.finish_reason == "length"


@pytest.mark.parametrize(("reason", "text"), [("stop", "hello"), ("length", "")])
def test_whole_speech_carries_its_text(stage, speaker, monkeypatch, reason, text):
    async def sample(plan):
        yield Chunk(token_ids=[1, 2], finish_reason=reason)

    monkeypatch.setattr(stage, "_sample", sample)
    codes = run(send_full_payload, run(stage, HELLO, task="t2s"))
    (chunk,) = run(speaker, codes)
    assert (codes[0].text, chunk.text, bool(chunk.audio)) == ("", text, True)


def test_decoders_refuse_bad_codes(drawer, speaker):
    image, audio = drawer, speaker
    for decoder, chunk, cause in [
        (image, Chunk(token_ids=[0] * 5), "square number"),
        (image, Chunk(token_ids=[T] * 4), "from 0 to 8191"),
        (image, Chunk(token_ids=[0] * 65**2), "at most 4096"),
        (image, Chunk(text="a fox"), "only codes"),
        (image, Chunk(video=b"a fox"), "only codes"),
        (audio, Chunk(token_ids=[-1]), "from 0 to 4095"),
        (audio, Chunk(token_ids=[1], data={"modality": []}), "modality"),
        (audio, Chunk(token_ids=[1], data={"seed": "x"}), "seed"),
        (audio, Chunk(token_ids=[1], data={"text": 1}), "text must be a string"),
    ]:
        with pytest.raises(MeshError, match=cause):
            run(decoder, [chunk])


def test_a_voice_has_the_payloads_seed_unless_given_its_own(speaker):
    def sound(given, **params):
        return run(speaker, [Chunk(token_ids=[1, 2], data={"seed": given})], **params)[0].audio

    assert sound(1) == sound(2, seed=1) != sound(2)
    assert sound(1) != sound(1, pitch="low")


@pytest.mark.parametrize("transform", [send_full_payload, receive_payload])
def test_transforms_make_one_payload_of_each_turn(transform):
    chunks = [
        Chunk(token_ids=[1], data={"modality": "audio", "seed": 1}),
        Chunk(token_ids=[2, 3], data={"seed": 2}, segment_end=True),
        Chunk(segment_end=True),
        Chunk(token_ids=[4]),
    ]
    whole = Chunk(token_ids=[1, 2, 3], data={"modality": "audio", "seed": 2}, segment_end=True)
    got = [replace(each, source="", turn=0) for each in run(transform, chunks)]
    assert got == [whole, *chunks[2:]]


def test_without_ids_the_producer_sends_nothing_and_the_consumer_fails():
    empty = [Chunk(data={"modality": "image"})]
    assert run(send_full_payload, empty) == []
    with pytest.raises(MeshError, match="got none"):
        run(receive_payload, empty)
