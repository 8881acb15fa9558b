"""Two versions side by side, from `stagemesh stage` and `stagemesh coordinator`."""

import contextlib
import http.client
import json
import socket
import threading
import time

import pytest
from grpc import StatusCode

import realtime_kit
from caps import capped
from meshes import (
    all_ready,
    background,
    cli,
    eventually,
    failure,
    free_address,
    replicas,
    serving,
)
from released import released_env
from stagemesh import MeshError
from stagemesh.wire.channels import split_address
from stagemesh_coordinator.deploy.takeover import why_wait
from upgrade_load import SILENCE, SPEECH, ask, said_by, take_turn, write_version

pytestmark = pytest.mark.slow


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def addresses(*names):
    return {name: {"address": free_address()} for name in names}


def start(stack, path, name, address, *flags, **options):
    command = background("stage", path, name, "--listen", address, *flags, **options)
    return stack.enter_context(command)


def start_all(stack, path, stages, *flags, **options):
    return {
        name: start(stack, path, name, stage["address"], *flags, **options)
        for name, stage in stages.items()
    }


def coordinator(stack, path, *flags, **options):
    process, client = stack.enter_context(serving(path, *flags, command="coordinator", **options))
    stack.enter_context(capped(process.pid, 200, 150))
    return process, client


def states(client, stage=None):
    return [each.state for each in replicas(client, stage)]


def realtime_turn(call):
    call.append(SPEECH.pcm)
    call.until("input_audio_buffer.speech_started")
    call.append(SILENCE.pcm)
    response = call.done()
    assert response["status"] == "completed", response
    return realtime_kit.sound_of(call.events).decode().split()


def test_the_release_is_upgraded_under_load_and_no_request_mixes_versions(stack, tmp_path):
    """Both coordinators know every replica, so only the fingerprints keep the versions apart."""
    hear, old, new = addresses("hear"), addresses("answer", "say"), addresses("answer", "say")
    both = {name: {"address": [old[name]["address"], new[name]["address"]]} for name in old}
    first, second = (write_version(tmp_path, n, detects=False, **hear, **both) for n in (1, 2))
    workers = start_all(stack, first, hear | old, env=released_env())
    old_coordinator, client = coordinator(stack, first, env=released_env())
    said, stop, balancer = [], threading.Event(), [client]

    def load():
        while not stop.is_set():
            try:
                said.append(ask(balancer[0]))
            except MeshError as error:
                said.append(str(error))
                return

    def stop_load():
        stop.set()
        for thread in threads:
            thread.join()

    threads = [threading.Thread(target=load) for _ in range(4)]
    for thread in threads:
        thread.start()
    stack.callback(stop.set)

    start_all(stack, second, new)
    _, balancer[0] = coordinator(stack, second)
    stack.callback(stop_load)
    eventually(lambda: states(balancer[0]).count("incompatible") == 2)
    address = balancer[0].address
    shown = json.loads(cli("status", "--address", address, "--json").stdout)["stages"]["say"]
    fingerprints = {each["fingerprint"] for each in shown["replicas"]}
    table = cli("status", "--address", address).stdout
    assert len(fingerprints - {""}) == 2 and all(each in table for each in fingerprints)
    for process in (old_coordinator, workers["answer"], workers["say"]):
        process.terminate()
        assert process.wait(30) == 0
    count = len(said)
    eventually(lambda: len(said) > count + 8 or not all(each.is_alive() for each in threads))
    assert set(said) == {said_by(1), said_by(2)}
    assert [each.pid for each in replicas(balancer[0], "hear")] == [workers["hear"].pid]


def test_calls_go_on_while_everything_under_them_drains(stack, tmp_path):
    stages = addresses("hear", "answer", "say", "detect")
    path = write_version(tmp_path, 1, **stages)
    workers = start_all(stack, path, stages, "--grace=600")
    process, client = coordinator(stack, path, "--grace=600")
    eventually(lambda: all_ready(client, 4))
    # Neither has yet used a stage, or sent the detector any sound.
    with client.call() as call, realtime_kit.connected(client, "test") as realtime:
        for worker in workers.values():
            worker.terminate()
        eventually(lambda: states(client) == ["draining"] * 4)
        assert {each.detail for each in replicas(client)} == {"it still serves live calls"}
        assert failure(client.generate("x")).code is StatusCode.UNAVAILABLE
        assert take_turn(call) == said_by(1)
        process.terminate()
        until = time.monotonic() + 3
        while time.monotonic() < until:
            assert take_turn(call) == said_by(1)
        assert realtime_turn(realtime) == said_by(1).split()
    # Nothing waits for its grace once the calls are over.
    assert [each.wait(60) for each in (process, *workers.values())] == [0] * 5


def test_an_http_request_that_has_begun_is_answered_during_the_drain(stack, tmp_path):
    """Its request to the mesh comes after SIGTERM, as the later ones of a spoken chat do."""
    process, client = stack.enter_context(serving(write_version(tmp_path, 1, detects=False)))
    stack.enter_context(capped(process.pid, 200))
    body = json.dumps({"model": "test", "messages": [{"role": "user", "content": "x"}]}).encode()
    connection = http.client.HTTPConnection(client.describe().http_address, timeout=60)
    stack.callback(connection.close)
    headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    connection.request("POST", "/v1/chat/completions", body[:10], headers)
    assert ask(client) == said_by(1)
    process.terminate()

    def is_refused():
        try:
            ask(client)
        except MeshError as error:
            return "shutting down" in error.message

    eventually(is_refused)
    connection.send(body[10:])
    answer = connection.getresponse()
    assert answer.status == 200, answer.read()
    assert json.load(answer)["choices"][0]["message"]["content"].split() == ["1"] * 3
    assert process.wait(30) == 0


def test_a_call_moves_to_a_new_detector_and_ends_with_the_grace(stack, tmp_path):
    stages, detectors = addresses("hear", "answer", "say"), [free_address(), free_address()]
    path = write_version(tmp_path, 1, **stages, detect={"address": detectors})
    start_all(stack, path, stages)
    leaving = start(stack, path, "detect", detectors[0], "--grace=600")
    process, client = coordinator(stack, path, "--grace=2")

    # It is ready, but while another coordinator serves it should not yet take that one's place.
    wanted = {"answer": 1, "detect": 2}
    # Nothing accepts the probes, and with its queue full it would look like no coordinator at all.
    other = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096)).getsockname()
    assert why_wait(client.address, other, wanted) == "waiting for detect (1 of 2 ready)"
    assert why_wait(client.address, split_address(free_address()), wanted) is None

    with client.call() as call, realtime_kit.connected(client, "test") as realtime:
        assert take_turn(call) == said_by(1)
        start(stack, path, "detect", detectors[1])
        eventually(lambda: why_wait(client.address, other, wanted) is None)
        leaving.terminate()
        eventually(lambda: call.send(SILENCE) or leaving.poll() == 0)
        assert take_turn(call) == said_by(1)

        process.terminate()
        why = "the coordinator is shutting down: the session had 2 s to end (--grace)"
        error = failure(call)
        assert (error.code, error.message) == (StatusCode.UNAVAILABLE, why)
        assert realtime.until("error")["error"]["message"] == why
    assert process.wait(30) == 0
