"""Live calls while replicas die and the coordinator stops."""

import json
import os
import signal

import pytest
import soundfile
from grpc import StatusCode

import meshes
from live_stages import EDGES, STAGES
from meshes import eventually, metric, replicas, serving, wait_for_replacement, write_pipeline
from paths import ROOT
from stagemesh import Audio, MeshError

running, mesh = meshes.mesh_fixture(
    STAGES | {"answer": STAGES["answer"] | {"replicas": 2}}, EDGES, limits={"max_sessions": 2}
)


def until(call, kind):
    events = [next(call)]
    while events[-1].kind != kind:
        events.append(next(call))
    return events


def answering_pid(call):
    call.add("report")
    call.respond(spoken=False)
    return json.loads("".join(each.text for each in until(call, "answer_ended")))["pid"]


def test_a_call_stays_with_its_replica_and_outlives_it(mesh):
    with mesh.call() as first, mesh.call() as second:
        with pytest.raises(MeshError, match=r"limits\.max_sessions") as refused, mesh.call():
            pass
        assert refused.value.code is StatusCode.RESOURCE_EXHAUSTED
        # Without a preference, replicas that are equally busy take turns.
        (pid,), (other,) = ({answering_pid(c) for _ in range(4)} for c in (first, second))
        assert pid != other
        first.add("forever")
        first.respond()
        until(first, "text")
        os.kill(pid, signal.SIGKILL)
        ended = until(first, "answer_ended")[-1]
        assert (ended.status, ended.error.code) == ("failed", StatusCode.UNAVAILABLE)
        assert answering_pid(first) == other
    wait_for_replacement(mesh, pid, 5)
    eventually(lambda: metric(mesh, "stagemesh_live_sessions") == 0)


def test_a_turn_outlives_the_only_detector(mesh):
    samples, rate = soundfile.read(ROOT / "examples/question.wav")
    half, (detector,) = len(samples) // 2, replicas(mesh, "detect")

    def heard(kill):
        with mesh.call() as call:
            call.send(Audio.from_samples(samples[:half], rate))
            until(call, "speech_started")
            if kill:
                os.kill(detector.pid, signal.SIGKILL)
            call.send(Audio.from_samples([*samples[half:], *[0.0] * rate], rate))
            events = until(call, "answer_ended")
        assert events[-1].status == "completed" and not any(each.error for each in events)
        (words,) = (each.text for each in events if each.kind == "transcript")
        return int(words.split()[3])

    # The second detector's frames of 32 ms start where the turn does.
    assert heard(kill=False) == pytest.approx(heard(kill=True), abs=100)


def test_the_silence_that_the_detector_has_judged_is_not_kept(mesh):
    with mesh.call() as call:
        call.send(Audio(pcm=bytes(2 * 48000 * 30), sample_rate=48000))
        call.commit()
        # A commit takes what the session holds, of which the stage may have 11 s yet to read.
        assert int(until(call, "transcript")[-1].text.split()[3]) < 20_000


def test_with_no_detector_the_caller_is_told_what_to_add_and_a_stop_ends_the_call(tmp_path):
    stages = {name: each for name, each in STAGES.items() if name != "detect"}
    (tmp_path / "live_stages.py").symlink_to(ROOT / "tests/support/live_stages.py")
    (tmp_path / "http_stages.py").symlink_to(ROOT / "tests/support/http_stages.py")
    with (
        serving(write_pipeline(tmp_path, stages, EDGES), "--grace", 5) as (server, client),
        client.call() as call,
    ):
        call.send(Audio(pcm=bytes(3200), sample_rate=16000))
        assert "detect: {uses: detector" in until(call, "problem")[-1].error.message
        call.commit()
        assert until(call, "transcript")[-1].text == "a sound of 100 ms"
        # This answer makes its second request after the stop.
        call.update(transcription={"seconds": 1})
        call.add(Audio(pcm=bytes(6400), sample_rate=16000))
        call.respond()
        until(call, "answer_started")
        server.terminate()
        assert until(call, "answer_ended")[-1].status == "completed"
        with pytest.raises(MeshError, match="shutting down"):
            list(call)
        assert server.wait(30) == 0
