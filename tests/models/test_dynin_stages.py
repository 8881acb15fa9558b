"""The stages and transforms, called in this process."""

import asyncio
import threading
from contextlib import aclosing

import grpc
import numpy as np
import pytest

import dynin_kit as kit
from calling import Interruption
from dynin_kit import T, call, collect, run
from stagemesh import Audio, Chunk, Image, MeshError
from stagemesh_services.models.dynin.backbone import Backbone
from stagemesh_services.models.dynin.decoders import Token2Audio, Token2Image
from stagemesh_services.models.dynin.plan import choose_task
from stagemesh_services.models.dynin.token2text import Token2Text
from stagemesh_services.models.dynin.transforms import receive_payload, send_full_payload

HELLO = [Chunk(text="hello")]
SHORT = {"max_tokens": 4, "block_length": 2}


@pytest.fixture(scope="module")
def stage():
    stage = Token2Text(str(kit.checkpoint()), "cpu", {"dtype": "float32", "max_batch_size": 3})
    yield stage
    stage.close()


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
    assert choose_task(None, images, speech, outputs.split()) == task


@pytest.mark.parametrize(
    ("chunks", "options", "cause"),
    [
        ([Chunk(audio=Audio(file=b"RIFF"))], {}, "speech as units, not as a waveform"),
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
    first, _ = run(stage, turns, max_tokens=1)
    expected = f"system\nBe brief.user\noneassistant\n{first.text}user\ntwoassistant\n"
    assert kit.vocabulary().decode(passes[1][0].ids.tolist()) == expected


@pytest.mark.parametrize("during", ["reading", "planning"])
def test_an_interruption_keeps_the_messages(stage, passes, monkeypatch, during):
    async def interrupted(*_):
        monkeypatch.setattr(stage._planner, "plan", plan)
        raise Interruption

    first = [Chunk(messages=[{"role": "system", "content": "Be brief."}]), Chunk(text="one")]
    if during == "planning":
        plan = stage._planner.plan
        monkeypatch.setattr(stage._planner, "plan", interrupted)
    first.append(Interruption if during == "reading" else Chunk(segment_end=True))
    run(stage, [*first, Chunk(text="two")], max_tokens=1)
    (rows,) = passes
    assert kit.vocabulary().decode(rows[0].ids.tolist()) == "system\nBe brief.user\ntwoassistant\n"


def test_a_block_is_sent_while_the_next_is_being_written(stage, passes, monkeypatch):
    hidden, received = Backbone.hidden, threading.Event()

    def stop_at_the_second_block(self, rows):
        if len(passes) == 2:
            assert received.wait(60)
        return hidden(self, rows)

    async def read():
        chunks = call(stage, HELLO, **SHORT)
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
        tasks = []
        for text in texts:
            tasks.append(asyncio.create_task(collect(call(stage, [Chunk(text=text)], **SHORT))))
            await until(lambda: len(stage._engine._waiting + stage._engine._running) == len(tasks))
        passes.gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(together())
    assert max(map(len, passes)) == 3 and sum(len(rows) == 3 for rows in passes) > 1
    assert results.pop(2).code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert results == [run(stage, [Chunk(text=text)], **SHORT) for text in ("a", "bb", "dddd")]


@pytest.mark.parametrize("params", [{"task": "t2i", "resolution": 32}, {"max_tokens": 64}])
def test_a_cancel_takes_effect_within_one_step(stage, passes, params):
    async def cancel():
        passes.gate.clear()
        async with aclosing(call(stage, HELLO, **params)) as chunks:
            task = asyncio.create_task(collect(chunks))
            await until(lambda: passes)
            task.cancel()
            await asyncio.wait([task])
        passes.gate.set()
        await collect(call(stage, HELLO, max_tokens=1))

    asyncio.run(cancel())
    assert len(passes) == 2 and len(passes[1]) == 1


def test_codes_go_to_their_decoder_or_towards_it(stage):
    def to(task, *targets):
        params = {"max_tokens": 1, "steps": 1, "resolution": 32}
        return run(stage, HELLO, task=task, targets=targets, **params)[-1].to

    assert to("t2s", "client", "token2image", "token2audio") == ["token2audio"]
    assert to("t2s", "client", "token2image") == ["token2image"]
    assert to("t2i", "client") == to("t2t", "client", "token2image") == ["client"]


def test_a_cut_prompt_is_reported(stage):
    (chunk,) = run(stage, [Chunk(text="a" * 200)], task="t2i", steps=1, resolution=32)
    assert chunk.finish_reason == "length"


@pytest.mark.parametrize(("reason", "text"), [("stop", "hello"), ("length", "")])
def test_whole_speech_carries_its_text(stage, monkeypatch, reason, text):
    async def sample(plan):
        yield [1, 2], reason

    monkeypatch.setattr(stage, "_sample", sample)
    codes = run(send_full_payload, run(stage, HELLO, task="t2s"))
    (chunk,) = run(Token2Audio(str(kit.checkpoint()), "cpu", {}), codes)
    assert (codes[0].text, chunk.text, bool(chunk.audio)) == ("", text, True)


def test_decoders_refuse_bad_codes():
    image, audio = (kind(str(kit.checkpoint()), "cpu", {}) for kind in (Token2Image, Token2Audio))
    for decoder, chunk, cause in [
        (image, Chunk(token_ids=[0] * 5), "square number"),
        (image, Chunk(token_ids=[T] * 4), "from 0 to 8191"),
        (image, Chunk(token_ids=[0] * 65**2), "at most 4096"),
        (image, Chunk(text="a fox"), "only codes"),
        (audio, Chunk(token_ids=[-1]), "from 0 to 4095"),
        (audio, Chunk(token_ids=[1], data={"modality": []}), "modality"),
        (audio, Chunk(token_ids=[1], data={"seed": "x"}), "seed"),
        (audio, Chunk(token_ids=[1], data={"text": 1}), "text must be a string"),
    ]:
        with pytest.raises(MeshError, match=cause):
            run(decoder, [chunk])


def test_a_voice_has_the_payloads_seed_unless_given_its_own():
    decoder = Token2Audio(str(kit.checkpoint()), "cpu", {"dtype": "bfloat16"})

    def sound(given, **params):
        return run(decoder, [Chunk(token_ids=[1, 2], data={"seed": given})], **params)[0].audio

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
    assert run(transform, chunks) == [whole, *chunks[2:]]


def test_without_ids_the_producer_sends_nothing_and_the_consumer_fails():
    empty = [Chunk(data={"modality": "image"})]
    assert run(send_full_payload, empty) == []
    with pytest.raises(MeshError, match="got none"):
        run(receive_payload, empty)
