"""Recordings and registered voices by every door, on a coordinator that has a folder for them."""

import base64
import contextlib
import http.client
import json
import unicodedata
import wave
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from clone_kit import (
    ANNA,
    BEN,
    CLONER,
    data_url,
    is_clone,
    names,
    pipeline,
    refusal,
    register,
    speak,
    unregister,
)
from clone_stages import digest, heard
from http_kit import openai_client, posted
from meshes import (
    background,
    cli,
    eventually,
    failure,
    free_address,
    is_ready,
    replicas,
    wait_until_idle,
)
from realtime_kit import connected, sound_of, text_of
from stagemesh import Chunk, Client, MeshError
from stagemesh.limits import MIB
from stagemesh.v1.stage_pb2 import Open
from stagemesh_services.worker.params import passed_on

CASCADE = {
    "think": {"uses": "clone_stages:think", "output": "text"},
    "talker": CLONER | {"replicas": 2},
    "vocoder": {"uses": "clone_stages:vocoder", "output": "audio"},
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("cloning")
    (folder := home / "voices").mkdir()
    cascade = pipeline(home / "a", CASCADE, ["think talker", "talker vocoder"])
    say = {"say": {"uses": "clone_stages:presets", "output": "audio"}}
    presets = pipeline(home / "b", say, name="presets")
    flags = ("--listen", address := free_address(), "--http=127.0.0.1:0", f"--voices={folder}")
    with background("serve", cascade, presets, *flags), Client(address) as mesh:
        eventually(lambda: is_ready(mesh, "presets") and is_ready(mesh, "test"), 60)
        eventually(lambda: all(each.state == "ready" for each in replicas(mesh)))
        with openai_client(mesh) as api:
            yield SimpleNamespace(mesh=mesh, api=api, folder=folder)


@pytest.fixture
def folder(served):
    yield served.folder
    for path in served.folder.iterdir():
        path.unlink()
    wait_until_idle(served.mesh)


@pytest.fixture
def mesh(served, folder):
    return served.mesh


@pytest.fixture
def api(served, folder):
    return served.api


def generate(mesh, inputs="Hi", **params):
    return mesh.generate(inputs, params={"talker": params}, outputs=["vocoder"], model="test")


def spoken(chunks):
    return heard(b"".join(chunk.audio.pcm for chunk in chunks if chunk.audio))


def chat(api, voice, text="Hi", **options):
    return api.chat.completions.create(
        model="test",
        messages=[{"role": "user", "content": text}],
        modalities=["text", "audio"],
        audio={"voice": voice, "format": "pcm16"},
        **options,
    )


def chatted(api, voice, **options):
    return heard(base64.b64decode(chat(api, voice, **options).choices[0].message.audio.data))


def answer(call, text="Hi"):
    """The events of a gRPC call's next answer."""
    call.add(text)
    call.respond()
    events = []
    for event in call:
        events.append(event)
        if event.kind == "answer_ended":
            return events


def test_a_recording_comes_with_its_request(api):
    given = speak(api, ref_audio=data_url(ANNA), ref_text="Hello.", language="German")
    assert is_clone(given, ANNA, "Hello.") and given["language"] == "German"
    in_params = {"params": {"talker": {"ref_audio": data_url(BEN), "ref_text": ""}}}
    assert is_clone(speak(api, "default", **in_params), BEN)
    assert is_clone(chatted(api, "nova", extra_body=in_params), BEN)
    peers = {"task_type": "Base", "x_vector_only_mode": True, "max_new_tokens": 7, "top_k": -1}
    given = speak(api, ref_audio=data_url(ANNA), ref_text="Hello.", **peers)
    assert is_clone(given, ANNA) and (given["max_tokens"], given["top_k"]) == (7, 0)


def test_a_live_call_may_bring_its_recording(mesh):
    def params(recording):
        return {"talker": {"ref_audio": recording, "ref_text": "Hello."}}

    with connected(mesh, "test") as call:
        error = call.refusal("session.update", session={"params": params("voices/me.wav")})
        assert "data URL" in error["message"]
        call.update(params=params(data_url(ANNA)))
        call.respond("Hi")
        assert is_clone(heard(sound_of(call.events)), ANNA, "Hello.")
    with mesh.call(model="test", params=params(BEN), turn_detection=False) as call:
        assert is_clone(spoken(answer(call)), BEN, "Hello.")


def test_a_preset_is_chosen_in_any_case(api, mesh):
    given = speak(api, "Vivian", "presets", instructions="Whisper.", task_type="CustomVoice")
    assert (given["voice"], given["instructions"]) == ("vivian", "Whisper.")
    assert speak(api, "alloy", "presets", speaker="VIVIAN")["voice"] == "vivian"
    chunks = mesh.generate("Hi", params={"say": {"voice": "Vivian"}}, model="presets")
    assert spoken(chunks)["voice"] == "vivian"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"ref_audio": "https://example.invalid/me.wav"}, "ref_audio", "fetches nothing"),
        ({"ref_audio": "voices/me.wav"}, "ref_audio", "data URL"),
        ({"ref_audio": "data:audio/wav;base64,?"}, "ref_audio", "not base64"),
        ({"ref_audio": data_url(b"silent")}, "ref_audio", "is silent"),
        ({}, "ref_audio", "give 'ref_audio'"),
        ({"voice": "nova"}, "ref_audio", "give 'ref_audio'"),
        ({"voice": "ana"}, "voice", "did you mean 'anna'"),
        ({"voice": "../voices/anna"}, "voice", "unknown voice"),
        ({"speaker": "nobody"}, "speaker", "unknown voice"),
        ({"speaker": "anna", "voice": "ben"}, "speaker", "not both"),
        ({"voice": "anna", "ref_audio": data_url(BEN)}, "voice", "not both"),
        ({"voice": "anna", "ref_text": "Other words."}, "ref_text", "its own recording"),
        ({"voice": "anna", "instructions": "Shout."}, "instructions", "no stage declares"),
        ({"task_type": "VoiceDesign"}, "task_type", "does Base"),
        ({"speaker_embedding": [0.5]}, "speaker_embedding", "not supported"),
        ({"references": [{"audio_path": "me.wav"}]}, "references", "as ref_audio"),
        ({"voice": "anna", "max_new_tokens": "many"}, "max_new_tokens", "must be int"),
        ({"model": "presets", "voice": "anna"}, "voice", "ryan, vivian"),
        ({"model": "presets", "ref_audio": data_url(BEN)}, "ref_audio", "no stage declares"),
        ({"model": "presets", "ref_text": "Hello."}, "ref_text", "no stage declares"),
        ({"model": "presets", "x_vector_only_mode": True}, "x_vector_only_mode", "clones"),
    ],
)
def test_what_would_give_another_voice_is_refused(api, folder, fields, param, cause):
    (folder / "anna.wav").write_bytes(ANNA)
    status, named, message = refusal(speak, api, **fields)
    assert (status, named) == (400, param) and cause in message


def test_a_registered_voice_works_by_every_door(api, mesh, folder):
    made = register(api, "Anna", ANNA, ref_text="Grüß dich.")
    assert made.id == "Anna" and not made.model_extra
    assert (folder / "Anna.wav").read_bytes() == ANNA
    assert (folder / "Anna.txt").read_text("utf-8") == "Grüß dich.\n"
    assert (names(api), names(api, "presets")) == (["Anna"], ["ryan", "vivian"])
    given = [speak(api, "anna"), speak(api, {"id": made.id}), chatted(api, "ANNA")]
    given.append(spoken(generate(mesh, voice="anna")))
    given.append(spoken(generate(mesh, iter([Chunk(text="Hi")]), voice="anna")))
    with connected(mesh, "test") as call:
        call.update(audio={"output": {"voice": {"id": "anna"}}})
        assert call.respond("Hi")["status"] == "completed"
        given.append(heard(sound_of(call.events)))
    with mesh.call(model="test", voice="anna", turn_detection=False) as call:
        given.append(spoken(answer(call)))
    assert all(is_clone(each, ANNA, "Grüß dich.") for each in given)
    assert is_clone(speak(api, "anna", x_vector_only_mode=True), ANNA)


def test_requests_at_once_each_get_their_own_voice_on_every_replica(api):
    voices = {f"v{n}": (ANNA + bytes([n]), f"words {n}" * (n % 2)) for n in range(4)}
    for name, (recording, text) in voices.items():
        register(api, name, recording, ref_text=text)
    asked, pids = list(voices) * 4, set()

    def both_replicas_have_spoken():
        with ThreadPoolExecutor(8) as pool:
            for name, given in zip(asked, pool.map(lambda n: speak(api, n), asked), strict=True):
                assert is_clone(given, *voices[name])
                pids.add(given["pid"])
        return len(pids) == 2

    eventually(both_replicas_have_spoken)


def test_a_name_is_one_voice_until_it_is_deleted(api, mesh, folder):
    register(api, "anna", ANNA, ref_text="Hello.")
    assert refusal(register, api, "ANNA", BEN)[:2] == (409, "name")
    assert is_clone(speak(api, "anna"), ANNA, "Hello.")
    assert unregister(api, "Anna")["deleted"] and not list(folder.glob("[!.]*"))
    assert refusal(unregister, api, "anna")[:2] == (404, "name")
    assert refusal(chat, api, "anna")[:2] == (400, "audio.voice")
    error = failure(generate(mesh, voice="anna"))
    assert (error.code, error.param) == (StatusCode.INVALID_ARGUMENT, "voice")
    register(api, "anna", BEN)
    assert is_clone(speak(api, "anna"), BEN)


def test_a_voice_under_one_of_openais_names_serves_its_clients(api, mesh):
    register(api, "alloy", ANNA)
    register(api, "nova", BEN)
    assert is_clone(speak(api, "alloy"), ANNA) and is_clone(spoken(generate(mesh)), ANNA)
    assert is_clone(speak(api, "nova"), BEN)
    assert is_clone(speak(api, "alloy", ref_audio=data_url(BEN), ref_text="Mine."), BEN, "Mine.")
    assert refusal(speak, api, "alloy", ref_text="Mine.")[:2] == (400, "ref_text")
    assert refusal(speak, api, "echo")[:2] == (400, "ref_audio")


@pytest.mark.parametrize(
    ("name", "recording", "more", "status", "param"),
    [
        ("../anna", ANNA, {}, 400, "name"),
        (".lock", ANNA, {}, 400, "name"),
        ("a\nb", ANNA, {}, 400, "name"),
        ("é" * 65, ANNA, {}, 400, "name"),
        (" ", ANNA, {}, 400, "name"),
        ("Default", ANNA, {}, 409, "name"),
        ("anna", b"silent", {}, 400, "audio_sample"),
        ("anna", b"", {}, 400, "audio_sample"),
        ("anna", ANNA, {"ref_text": "a" * 20_000}, 400, "ref_text"),
        ("anna", ANNA, {"transcript": "Hello."}, 400, "transcript"),
        ("anna", ANNA, {"model": "presets"}, 404, "model"),
    ],
)
def test_a_refused_registration_leaves_nothing(api, folder, name, recording, more, status, param):
    assert refusal(register, api, name, recording, **more)[:2] == (status, param)
    assert not list(folder.iterdir()) and not list(folder.parent.glob("anna*"))


def test_a_recording_may_have_ten_mebibytes(api, mesh):
    most = bytes(10 * MIB)
    register(api, "long", most)
    assert is_clone(speak(api, "long"), most)
    assert spoken(generate(mesh, ref_audio=most))["ref_audio"] == digest(most)
    assert refusal(register, api, "longer", most + b"0")[:2] == (413, "audio_sample")
    assert refusal(speak, api, ref_audio=data_url(most + b"0"))[:2] == (413, "ref_audio")
    assert "files in params are over" in failure(generate(mesh, ref_audio=most + b"0")).message
    assert "1048576" in failure(generate(mesh, ref_audio=ANNA, ref_text="a" * MIB)).message


def test_a_recording_goes_no_further_than_its_stage():
    rest = {"vocoder": {"fields": {"gain": {"string_value": "high"}}}}
    own = {"talker": {"fields": {"ref_audio": {"bytes_value": bytes(MIB)}}}}
    whole = Open(request_id="a", route=b"b", params=own | rest)
    onward = Open.FromString(passed_on(whole.SerializeToString(), "talker"))
    assert onward == Open(request_id="a", route=b"b", params=rest)
    assert Open.FromString(passed_on(whole.SerializeToString(), "think")) == whole


def test_files_that_were_put_there_by_hand(api, folder):
    files = {
        unicodedata.normalize("NFD", "Zoë Ann.MP3"): BEN,
        "zoë ann.TXT": "\ufeffOne line,\r\nand  another.\r\n".encode(),
        "._anna.wav": b"what macOS adds",
        "notes.md": b"",
        "wide.wav": ANNA,
        "wide.txt": "Hello.".encode("utf-16"),
        "twice.wav": ANNA,
        "Twice.flac": BEN,
        "empty.wav": b"",
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    assert names(api) == ["empty", "Twice", "wide", unicodedata.normalize("NFD", "Zoë Ann")]
    assert is_clone(speak(api, "Zoë Ann"), BEN, "One line, and another.")
    for name, cause in ("wide", "not UTF-8"), ("twice", "same name"), ("empty", "is empty"):
        assert cause in refusal(speak, api, name)[2]
    assert unregister(api, "Zoë Ann")["deleted"] and not list(folder.glob("[zZ]*"))


def test_a_live_call_is_told_of_a_wrong_voice_and_forgets_nothing(api, mesh):
    with pytest.raises(MeshError, match="unknown voice 'anna'"):
        list(mesh.call(model="test", voice="anna", turn_detection=False))
    with connected(mesh, "test") as call:
        voice = {"audio": {"output": {"voice": "anna"}}}
        assert (
            call.refusal("session.update", session=voice)["param"] == "session.audio.output.voice"
        )
        register(api, "anna", ANNA)
        call.update(**voice)
        unregister(api, "anna")
        for text in ("one", "two"):
            assert call.respond(text)["status"] == "failed"
        register(api, "anna", BEN)
        assert text_of(call.respond("three")).split() == ["one", "two", "three"]
        assert is_clone(heard(sound_of(call.events)), BEN)


def test_speech_that_does_not_end_is_cut_by_every_door(api, mesh):
    register(api, "alloy", ANNA)
    body = {"model": "test", "input": "endless", "response_format": "pcm"}
    # The status tells, unless some sound has gone out by then.
    with (
        posted(mesh, "/v1/audio/speech", body) as link,
        contextlib.suppress(http.client.IncompleteRead),
    ):
        assert json.loads(link.getresponse().read())["error"]["code"] == "length"
    with posted(mesh, "/v1/audio/speech", body | {"stream_format": "sse"}) as link:
        last = link.getresponse().read().decode().strip().splitlines()[-1]
    error = json.loads(last.removeprefix("data: "))["error"]
    assert error["code"] == "length" and "did not come to an end" in error["message"]
    assert chat(api, "alloy", "endless").choices[0].finish_reason == "length"
    assert list(chat(api, "alloy", "endless", stream=True))[-1].choices[0].finish_reason == "length"
    with connected(mesh, "test") as call:
        assert call.respond("endless")["status"] == "incomplete"
    with mesh.call(model="test", turn_detection=False) as call:
        assert answer(call, "endless")[-1].status == "incomplete"


def test_the_command_line_and_another_coordinator(api, mesh, folder, tmp_path):
    def run(*flags):
        done = cli("run", *flags, "--text=Hi", "--out", tmp_path)
        assert done.returncode == 0, done.stderr
        with wave.open(str(next(tmp_path.glob("*.wav")))) as sound:
            given = heard(sound.readframes(-1))
        next(tmp_path.glob("*.wav")).unlink()
        return given

    (sample := tmp_path / "ben.mp3").write_bytes(BEN)
    flags = ("--param-file", f"talker.ref_audio={sample}", "--param", "talker.ref_text=Hello.")
    assert is_clone(run("--address", mesh.address, "--model=test", *flags), BEN, "Hello.")
    register(api, "anna", ANNA, ref_text="Hello.")
    other = pipeline(tmp_path / "other", {"talker": CLONER | {"output": "audio"}})
    assert is_clone(run(other, "--voices", folder, "--param=talker.voice=anna"), ANNA, "Hello.")
