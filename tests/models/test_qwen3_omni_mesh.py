"""Qwen3-Omni through real processes, started from vLLM-Omni's files."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from examples.tiny_qwen3_omni import write_checkpoint
from test_qwen3_omni import PROMPTS, picture

import stagemesh
from meshes import Talk, cli, failure, wait_until_idle
from paths import DATA, ROOT, SHARED
from realtime_kit import HEARD, RATE, WEATHER, connected, encoded, pcm_of, talk_over_an_answer
from realtime_kit import text_of as said_in
from stage_calls import ids_of, text_of
from stagemesh import Audio, Chunk
from stagemesh.pipeline.load import load_pipeline

OURS = DATA / "vllm_omni"
THEIRS = SHARED / "stage-args" / "qwen3_omni_moe.yaml"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def running(folder):
    # vLLM-Omni's list of stages has no detector.
    detector = "stages.detect={uses: detector, devices: cpu, output: data, standalone: true}"
    path = OURS / "qwen3_omni.yaml"
    with stagemesh.launch(path, overrides=[detector], model=folder, cpu=True) as client:
        yield client


@pytest.fixture
def mesh(running):
    yield running
    wait_until_idle(running)


def answer(chunks):
    chunks = list(chunks)
    return ids_of(chunks), sum(len(chunk.audio.pcm) // 2 for chunk in chunks if chunk.audio)


def test_a_checkpoint_and_a_deploy_file_resolve_to_the_pipeline(folder):
    assert load_pipeline(folder).name == "qwen3-omni"
    stages = load_pipeline(OURS / "qwen3_omni_deploy.yaml", model=folder).stages
    assert [stage.devices for stage in stages.values()] == [("0",), ("1",), ("1",), ("cpu",)]
    sizes = {"first_chunk_frames": 2, "chunk_frames": 10, "context_frames": 40}
    assert stages["code2wav"].args == sizes


def test_concurrent_requests_get_what_they_get_alone(mesh):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        together = list(pool.map(lambda chunks: answer(mesh.generate(chunks)), PROMPTS))
    assert together == [answer(mesh.generate(chunks)) for chunks in PROMPTS]
    assert {samples for _, samples in together} == {15 * 1920 - 555}


def test_a_request_for_text_runs_the_thinker_alone(mesh):
    stream = mesh.generate("Hello", outputs=["text"])
    chunks = list(stream)
    assert len(ids_of(chunks)) == 8
    assert all(chunk.embeds is None for chunk in chunks)
    assert [each.stage for each in stream.summary.stages] == ["thinker"]


def test_each_token_is_sent_and_counted_once_and_the_client_gets_no_tensors(mesh):
    stream = mesh.generate("Hello")
    chunks = list(stream)
    written = [chunk for chunk in chunks if chunk.source == "thinker"]
    assert all(c.embeds is None and c.data.keys() <= {"prompt_tokens"} for c in written)
    (thinker,) = [each for each in stream.summary.stages if each.stage == "thinker"]
    assert (len(written), thinker.output_tokens, thinker.chunks) == (8, 8, 8)
    assert text_of(c for c in chunks if c.source == "code2wav") == text_of(written) != ""


def test_speech_starts_before_the_text_ends_and_survives_an_interruption(mesh):
    talk = Talk()
    params = {"thinker": {"max_tokens": 1500, "ignore_eos": True}, "talker": {"max_tokens": 9}}
    with mesh.generate(talk, params=params) as stream:
        for turn in range(2):
            talk.say(Chunk(text="Hello", segment_end=True))
            for chunk in stream:
                if chunk.turn == turn:
                    assert not (chunk.source == "thinker" and chunk.segment_end)
                    if chunk.audio:
                        break
            assert (len(chunk.audio.pcm) // 2 + 555) / 1920 in (1, 2, 3, 4)
            stream.interrupt(heard="Well")
        talk.end()
        assert "length" not in {each.finish_reason for each in stream if each.source == "thinker"}


def test_an_unknown_voice_names_the_stage_and_the_nearest(mesh):
    error = failure(mesh.generate("Hello", params={"talker": {"voice": "ethen"}}))
    assert (error.code.name, error.stage) == ("INVALID_ARGUMENT", "talker")
    assert "ethan" in error.message


def test_openai_chat_speaks(mesh):
    body = {
        "messages": [{"role": "user", "content": "Hello"}],
        "modalities": ["text", "audio"],
        "audio": {"voice": "aiden", "format": "pcm16"},
        "max_tokens": 5,
    }
    url = f"http://{mesh.describe().http_address}/v1/chat/completions"
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        audio = json.load(response)["choices"][0]["message"]["audio"]
    params = {"thinker": {"max_tokens": 5}}
    assert audio["transcript"] == text_of(mesh.generate("Hello", outputs=["text"], params=params))
    assert len(audio["data"]) * 3 // 4 == 2 * (15 * 1920 - 555)


def test_the_official_client_talks_over_an_answer_from_an_open_microphone(mesh):
    # This mesh stops at 8 tokens, which leaves nothing to talk over.
    long = {"thinker": {"max_tokens": 1500, "ignore_eos": True}, "talker": {"max_tokens": 1500}}
    with connected(mesh) as call:
        assert call.read()["session"]["audio"]["input"]["transcription"] is None
        call.update(params=long)
        second, sound = talk_over_an_answer(call, pcm_of(WEATHER), lambda: call.update(params=None))
    assert (second["usage"]["output_tokens"], len(sound)) == (8, 2 * (15 * 1920 - 555))
    assert not call.of(HEARD)


def test_a_call_shows_the_model_a_picture_and_has_it_transcribe(mesh):
    shown = picture(96, 64)
    url = "data:image/png;base64," + encoded(shown.image.data)
    with connected(mesh) as call:
        wanted = {"transcription": {"language": "en"}, "turn_detection": None}
        call.update(output_modalities=["text"], audio={"input": wanted})
        response = call.respond({"type": "input_image", "image_url": url}, "What is it?")
        call.append(pcm := pcm_of(WEATHER)[: 4 * RATE])
        call.send("input_audio_buffer.commit")
        words = call.until(HEARD)["transcript"]
    stream = mesh.generate([shown, Chunk(text="What is it?")], outputs=["text"])
    assert said_in(response) == text_of(stream)
    assert response["usage"]["input_tokens"] == stream.summary.stages[0].input_tokens
    asked = 'Transcribe the audio into text. Write nothing else. Hints: {"language": "en"}'
    chunks = [Chunk(audio=Audio(pcm=pcm, sample_rate=RATE)), Chunk(text=asked)]
    # Twelve tokens a second, for the recording's 2 s and 2 s more.
    written = mesh.generate(chunks, outputs=["text"], params={"thinker": {"max_tokens": 48}})
    assert words == text_of(written).strip() != ""


def test_verify_matches_from_a_deploy_file(folder, tmp_path):
    (tmp_path / "a.png").write_bytes(PROMPTS[3][0].image.data)
    flags = ["--model", folder, "--cpu", "--json", "--set", "stages.talker.output=data"]
    flags += ["--image", tmp_path / "a.png", "--audio", ROOT / "examples" / "question.wav"]
    done = cli("verify", OURS / "qwen3_omni_deploy.yaml", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    stages = json.loads(done.stdout)["stages"]
    for stage, field in {"thinker": "text", "talker": "data.codes", "code2wav": "audio"}.items():
        assert stages[stage]["independent"]
        assert stages[stage]["fields"][field]["result"] == "match"


@pytest.mark.skipif(not THEIRS.exists(), reason="needs vLLM-Omni's own file")
def test_vllm_omnis_own_file_runs_unchanged(folder):
    params = {"thinker": {"max_tokens": 6}, "talker": {"max_tokens": 9, "ignore_eos": True}}
    with stagemesh.launch(THEIRS, model=folder, cpu=True) as client:
        ids, samples = answer(client.generate("Hello", params=params))
    assert (len(ids), samples) == (6, 8 * 1920 - 555)
