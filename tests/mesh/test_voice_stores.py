"""Where registered voices are kept: in memory, or in a folder that coordinators share."""

import asyncio
import contextlib

import pytest
from grpc import StatusCode

import stagemesh
from clone_kit import (
    ANNA,
    BEN,
    CLONER,
    is_clone,
    names,
    pipeline,
    refusal,
    register,
    speak,
    unregister,
)
from clone_stages import digest, heard
from http_kit import openai_client
from meshes import background, eventually, failure, free_address, metric, serving
from released import released_env
from stagemesh import MeshError
from stagemesh.limits import MIB
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.mesh.voice_folder import FolderVoices
from stagemesh_coordinator.mesh.voice_store import MAX_VOICES, Voice

TALKER = CLONER | {"output": "audio"}


def test_memory_says_that_it_is_not_shared_and_has_a_limit(tmp_path):
    path = pipeline(tmp_path, {"talker": TALKER}, limits={"max_held_mb": 8})
    first, second = ANNA + bytes(MIB), BEN + bytes(MIB)
    with stagemesh.launch(path) as mesh, openai_client(mesh) as api:
        assert names(api) == []
        assert "--voices" in register(api, "anna", first).warning
        assert "--voices" in refusal(speak, api, "ben")[2]
        assert refusal(register, api, "Anna", BEN)[0] == 409
        status, _, message = refusal(register, api, "ben", second)
        assert status == 400 and "limit of 2 MiB" in message
        assert is_clone(speak(api, "ANNA"), first)
        eventually(lambda: metric(mesh, "stagemesh_held_bytes") == len(first))
        unregister(api, "anna")
        register(api, "ben", second)
        assert names(api) == ["ben"]


def test_coordinators_that_share_a_folder_never_mix_two_voices(tmp_path):
    voices = [Voice("anna", ANNA, "Hers."), Voice("Anna", BEN, "His."), Voice("ANNA", b"3", "")]
    stores, reads = [FolderVoices(tmp_path) for _ in range(4)], set()

    async def write(store, voice):
        try:
            await store.add(voice)
        except MeshError as error:
            assert error.code is StatusCode.ALREADY_EXISTS
            return None
        return voice

    async def read():
        while True:
            reads.add(await stores[-1].get("anna"))

    async def contend():
        reading = asyncio.create_task(read())
        for turn in range(20):
            order = voices[turn % 3 :] + voices[: turn % 3]
            [winner] = filter(None, await asyncio.gather(*map(write, stores, order)))
            assert await stores[-1].get("anna") == winner
            assert await stores[turn % 3].remove("anna")
        reading.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await reading

    asyncio.run(contend())
    assert reads <= {None, *voices}


def test_a_full_or_lost_folder_is_an_error(tmp_path):
    (folder := tmp_path / "voices").mkdir()
    store = FolderVoices(folder)
    for number in range(MAX_VOICES):
        (folder / f"{number}.wav").write_bytes(ANNA)
    with pytest.raises(MeshError, match="the limit is 256"):
        asyncio.run(store.add(Voice("ben", BEN, "")))
    assert asyncio.run(store.remove("0"))
    with (folder / "1.wav").open("wb") as file:
        file.truncate(256 * MIB)
    with pytest.raises(MeshError, match="limit of 256 MiB"):
        asyncio.run(store.add(Voice("ben", BEN, "")))
    with pytest.raises(MeshError, match=r"1\.wav is over the limit"):
        asyncio.run(store.get("1"))
    folder.rename(tmp_path / "away")
    with pytest.raises(MeshError, match="cannot be read: No such file"):
        asyncio.run(store.get("2"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["voice", "--voices=missing"], "--voices cannot use the folder 'missing'"),
        (["--address=127.0.0.1:1", "--voices=."], "a running mesh has its own"),
        (["voice", "--param-file=a.b=missing"], "missing: No such file"),
        (["voice", "--param-file=me.wav"], "STAGE.NAME=FILE"),
    ],
)
def test_a_wrong_flag_is_found_before_anything_starts(flags, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *flags, "--text=Hi"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_of_the_release_is_not_sent_more_than_it_takes(tmp_path):
    address = free_address()
    path = pipeline(tmp_path, {"talker": TALKER | {"address": address}})
    with (
        background("stage", path, "talker", "--listen", address, env=released_env()),
        serving(path, command="coordinator") as (_, mesh),
    ):
        error = failure(mesh.generate("Hi", params={"talker": {"ref_audio": bytes(5 * MIB)}}))
        assert error.code is StatusCode.FAILED_PRECONDITION and "0.1.0" in error.message
        [chunk] = mesh.generate("Hi", params={"talker": {"ref_audio": bytes(MIB)}})
        assert heard(chunk.audio.pcm)["ref_audio"] == digest(bytes(MIB))
