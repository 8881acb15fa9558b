"""The OpenAI API finds its stages in pipelines of other shapes."""

import asyncio
import base64
import io
import os
import signal

import openai
import PIL.Image
import pytest
import soundfile

import dynin_kit
import spark_kit
import stagemesh
import vision_kit
from http_kit import TOKEN, openai_client, picture, posted, shouting, user, working
from meshes import (
    background,
    eventually,
    free_address,
    is_ready,
    metric,
    replicas,
    wait_until_idle,
    write_pipeline,
)
from session_kit import on_fake_clock
from stagemesh import Audio, Chunk, Client, Image
from stagemesh_coordinator.tasks import sound
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.memory import Memory

SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}


def chat(api, *messages, **options):
    model = api.models.list().data[0].id
    return api.chat.completions.create(model=model, messages=messages, **options)


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_a_pipeline_that_declares_nothing_behind_a_token(tmp_path):
    address = free_address()
    flags = (*shouting(tmp_path), "--listen", address, "--http", "127.0.0.1:0")
    with background("serve", *flags), Client(address, token=TOKEN) as mesh:
        eventually(lambda: is_ready(mesh), 60)
        api = openai_client(mesh, TOKEN)
        with pytest.raises(openai.AuthenticationError) as caught:
            openai_client(mesh, "wrong").models.list()
        assert caught.value.code == "invalid_api_key"
        assert chat(api, user("hi")).choices[0].message.content == "HI"

        with pytest.raises(openai.NotFoundError, match="'speak' in its openai_tasks"):
            api.audio.speech.create(model="loud", voice="alloy", input="a")
        with pytest.raises(openai.NotFoundError, match="cannot transcribe"):
            api.audio.transcriptions.create(model="loud", file=b"a")
        with pytest.raises(openai.NotFoundError, match="cannot make images"):
            api.images.generate(prompt="a")
        with pytest.raises(openai.BadRequestError, match="no stage speaks"):
            chat(api, user("hi"), **SPOKEN)
        with pytest.raises(openai.RateLimitError, match="at most 256 MiB"):
            chat(api, user("flood"))

        body = {"messages": [user("flood")], "stream": True}
        with posted(mesh, "/v1/chat/completions", body, Authorization=f"Bearer {TOKEN}") as link:
            response = link.getresponse()
            with pytest.raises(openai.RateLimitError, match=r"limits\.max_requests"):
                chat(api, user("hi"))
            assert mesh.cancel(response.headers["X-Request-Id"])
            assert b"cancelled by its id" in response.read()[-200:]
        eventually(lambda: not working(mesh))

        (tmp_path / "http_stages.py").unlink()  # so that it cannot start again
        os.kill(replicas(mesh)[0].pid, signal.SIGKILL)
        eventually(lambda: not is_ready(mesh))
        with pytest.raises(openai.InternalServerError, match="no replica is ready") as caught:
            chat(api, user("hi"))
        assert caught.value.status_code == 503


def test_a_client_that_stops_reading_loses_its_place(tmp_path):
    with stagemesh.launch(shouting(tmp_path)[0], overrides=["limits.stall_timeout=2"]) as mesh:
        body = {"messages": [user("flood")], "stream": True}
        with posted(mesh, "/v1/chat/completions", body) as link:
            response = link.getresponse()
            eventually(lambda: metric(mesh, "stagemesh_requests_total", code="DEADLINE_EXCEEDED"))
            wait_until_idle(mesh)
            assert chat(openai_client(mesh), user("hi")).choices[0].message.content == "HI"
            response.close()


def test_a_vocoder_speaks_answers_but_reads_nothing_aloud(tmp_path):
    stages = {
        "answer": {"uses": "http_stages:answer", "output": "text"},
        "talk": {"uses": "http_stages:shout"},
        "vocode": {"uses": "http_stages:vocode", "output": "audio"},
    }
    with stagemesh.launch(write_pipeline(tmp_path, stages, ["answer talk", "talk vocode"])) as mesh:
        api = openai_client(mesh)
        audio = chat(api, user("a b"), **SPOKEN).choices[0].message.audio
        assert soundfile.info(io.BytesIO(base64.b64decode(audio.data))).duration == 1
        with pytest.raises(openai.NotFoundError, match="cannot read text aloud"):
            api.audio.speech.create(model="test", voice="alloy", input="a")


def test_spark(tmp_path):
    tools = [{"type": "function", "function": {"name": "f"}}]
    params = {"max_tokens": 12, "temperature": 0, "tools": tools}
    with stagemesh.launch(spark_kit.checkpoint(tmp_path), cpu=True) as mesh:
        api = openai_client(mesh)
        chunks = list(mesh.generate("a", params={"spark": params}))
        reasoning = "".join(chunk.data.get("reasoning", "") for chunk in chunks)
        assert chat(api, user("a"), **params).choices[0].message.reasoning_content == reasoning
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        history = [
            user("a"),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ]
        message = chat(api, *history, **params, reasoning_effort="none").choices[0].message
        assert message.content and not hasattr(message, "reasoning_content")


def test_vision(tmp_path):
    png, params = dynin_kit.png().data, {"max_tokens": 8, "temperature": 0}
    with stagemesh.launch("vision", model=vision_kit.checkpoint(tmp_path), cpu=True) as mesh:
        api = openai_client(mesh)
        expected = mesh.generate(Chunk(text="Why?", image=Image(png)), params={"answer": params})
        answer = chat(api, user(picture(png), "Why?"), **params)
        assert answer.choices[0].message.content == text_of(expected)
        assert answer.usage.prompt_tokens > chat(api, user("Why?"), **params).usage.prompt_tokens


def test_dynin():
    params = {"max_tokens": 8, "steps": 4, "block_length": 4, "seed": 1}
    overrides = [f"stages.token2text.params={params}"]
    with stagemesh.launch(dynin_kit.checkpoint(), overrides=overrides, cpu=True) as mesh:
        api = openai_client(mesh)
        (image,) = api.images.generate(model="dynin", prompt="a fox", size="64x64").data
        assert PIL.Image.open(io.BytesIO(base64.b64decode(image.b64_json))).size == (64, 64)
        source, same_noise = base64.b64decode(image.b64_json), {"extra_body": {"seed": 0}}
        (edited,) = api.images.edit(prompt="a fox", size="64x64", image=source, **same_noise).data
        assert [edited] != api.images.generate(prompt="a fox", size="64x64", **same_noise).data

        # Random weights never stop speaking.
        with pytest.raises(openai.BadRequestError, match="cut short"):
            api.audio.speech.create(model="dynin", input="a fox", voice="alloy", speed=1)

        def speak(text, seed):
            chunks = mesh.generate(text, outputs=["audio"], params={"token2text": {"seed": seed}})
            wav = sound.Sound("wav", "format", False)
            asyncio.run(wav.add([chunk.audio for chunk in chunks if chunk.audio]))
            return asyncio.run(wav.end())

        audio = chat(api, user("a fox"), seed=5, **SPOKEN).choices[0].message.audio
        assert audio.transcript == text_of(mesh.generate("a fox", outputs=["text"])) != ""
        assert (
            base64.b64decode(audio.data) == speak(audio.transcript, 5) != speak(audio.transcript, 1)
        )


def test_without_the_audio_libraries_wav_still_works(monkeypatch):
    monkeypatch.setattr(sound, "_HAS_AV", False)
    pieces = [Audio(pcm=b"\x02\0\x04\0" * 100, sample_rate=16000, channels=2)]
    with pytest.raises(ApiError, match=r"stagemesh\[audio\]'`; use wav, pcm"):
        sound.Sound("mp3", "format", True)
    with pytest.raises(ApiError, match=r"24000 only with `pip install 'stagemesh\[audio\]'"):
        asyncio.run(sound.Sound("pcm", "format", True).add(pieces))
    wav = sound.Sound("wav", "format", False)
    data = asyncio.run(wav.add(pieces)) + asyncio.run(wav.end())
    samples, rate = soundfile.read(io.BytesIO(data), dtype="int16")
    assert (samples.tolist(), rate) == ([3] * 100, 16000)


@pytest.mark.parametrize("format", ["wav", "mp3", "flac", "opus"])
def test_no_speech_is_still_a_file(format):
    data = asyncio.run(sound.Sound(format, "format", False).end())
    assert soundfile.info(io.BytesIO(data)).duration < 0.2


@on_fake_clock
async def test_memory_forgets_what_is_least_used():
    memory = Memory(60)
    for key in "abac":
        memory.put(key, key * 1_500_000)
    assert [memory.get(key) is None for key in "abc"] == [False, True, False]
    memory.put("d", "d" * 5_000_000)
    assert [memory.get(key) is None for key in "acd"] == [False, False, True]
