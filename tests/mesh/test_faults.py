"""Workers that die, freeze, stall or are stopped, under `serve`.

The deadlines here are the promises of docs/operate/faults.md: a late answer shows as the wrong
status.
"""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from benchmarks.relay.processes import status as status_field
from grpc import StatusCode

import stagemesh
from meshes import (
    COMMAND,
    Talk,
    all_ready,
    events,
    eventually,
    failure,
    is_alive,
    mesh_fixture,
    metric,
    replicas,
    serving,
    texts,
    wait_for_replacement,
    wait_until_idle,
    write_pipeline,
)
from stagemesh import Chunk, MeshError
from stagemesh.limits import MIB

running, idle_afterwards = mesh_fixture(
    {"a": {}, "b": {"replicas": 2}, "c": {"output": "text"}}, ["a b", "b c"]
)


@pytest.fixture
def mesh(idle_afterwards):
    eventually(lambda: all_ready(idle_afterwards, 4))
    return idle_afterwards


def conversation(mesh):
    """An open request that has crossed the mesh, and the pid of the `b` that serves it."""
    before = {replica.pid: replica.active_requests for replica in replicas(mesh, "b")}
    talk = Talk()
    talk.say("one")
    stream = mesh.generate(talk, timeout=60)
    assert next(stream).text == "one"
    [replica] = [r for r in replicas(mesh, "b") if r.active_requests > before[r.pid]]
    return talk, stream, replica


def ends_within(seconds, stream):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(failure, stream).result(seconds)


def pids_that_serve(mesh):
    streams = [mesh.generate("", params={"b": {"do": "introspect"}}) for _ in range(6)]
    return {chunk.data["pid"] for stream in streams for chunk in stream}


def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(mesh):
    (_, doomed, victim), (talk, spared, other) = conversation(mesh), conversation(mesh)
    os.kill(victim.pid, signal.SIGKILL)
    error = ends_within(2, doomed)
    assert (error.code, error.stage) == (StatusCode.UNAVAILABLE, "b")
    assert victim.address in error.message
    talk.say("two")
    talk.end()
    assert texts(spared) == ["two"]
    assert other.pid in pids_that_serve(mesh)
    wait_for_replacement(mesh, victim.pid, 4)
    assert len(pids_that_serve(mesh) - {victim.pid}) == 2


def test_a_frozen_replica_is_noticed_and_used_again_when_it_thaws(mesh):
    _, stream, frozen = conversation(mesh)
    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        error = ends_within(10, stream)
        assert (error.code, error.stage) == (StatusCode.UNAVAILABLE, "b")
        eventually(lambda: not all_ready(mesh, 4))
        assert frozen.pid not in pids_that_serve(mesh)
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    eventually(lambda: all_ready(mesh, 4))
    eventually(lambda: frozen.pid in pids_that_serve(mesh))


def test_a_replica_that_was_just_unavailable_is_avoided(mesh):
    error = failure(mesh.generate("", params={"b": {"do": "fail", "how": "unavailable"}}))
    [failed] = [replica.pid for replica in replicas(mesh, "b") if replica.address in error.message]
    assert failed not in pids_that_serve(mesh)
    eventually(lambda: failed in pids_that_serve(mesh))


def test_a_busy_stage_and_a_quiet_client_are_not_declared_dead(mesh):
    # Twice as long as it takes to find a frozen peer.
    params = {"b": {"do": "hold_the_gil", "seconds": 14}}
    stream = mesh.generate("", params=params)
    time.sleep(14)
    assert texts(stream) == ["done"]


def test_restarting_replicas_one_at_a_time_fails_no_request(mesh):
    stop = threading.Event()

    def load():
        served = 0
        while not stop.is_set():
            # Each request is routed to a `b` long before it gets there.
            params = {"a": {"do": "block", "seconds": 0.02}, "b": {"do": "sleep", "seconds": 0.05}}
            assert texts(mesh.generate("", params=params, timeout=30)) == ["done"]
            served += 1
        return served

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            for replica in replicas(mesh, "b"):
                os.kill(replica.pid, signal.SIGTERM)
                wait_for_replacement(mesh, replica.pid, 4)
        finally:
            stop.set()
        assert all(future.result() for future in loads)


def test_a_client_that_leaves_in_the_middle_of_sending_leaves_nothing(mesh, tmp_path):
    talk, log = Talk(), tmp_path / "log"
    with stagemesh.Client(mesh.address) as client:
        stream = client.generate(talk, params={"a": {"do": "gathered", "log": str(log)}})
        talk.say("one")
        eventually(lambda: events(log))
        talk.say(Chunk(data={"x": np.zeros(200 * MIB, np.uint8)}))
        time.sleep(0.2)
    eventually(lambda: events(log) == ["start", "cancelled"])
    del stream


def test_cancelled_requests_leave_no_memory_behind(mesh):
    def megabytes():
        worker = replicas(mesh, "c")[0].pid
        return [
            status_field(pid, "RssAnon") / 1000 for pid in (worker, status_field(worker, "PPid"))
        ]

    def cancel_some():
        for _ in range(8):
            with mesh.generate("", params={"c": {"do": "count", "size": 40 * MIB}}) as stream:
                next(stream)
        wait_until_idle(mesh)
        return megabytes()

    # Each request that stayed would hold 40 MB or more.
    assert all(
        after - before < 100 for before, after in zip(cancel_some(), cancel_some(), strict=True)
    )


def test_a_killed_worker_takes_its_own_children_along(mesh):
    [chunk] = mesh.generate("", params={"a": {"do": "spawn"}})
    os.kill(pid := replicas(mesh, "a")[0].pid, signal.SIGKILL)
    wait_for_replacement(mesh, pid, 4)
    eventually(lambda: not is_alive(chunk.data["pid"]))


def test_stalls_end_their_requests(tmp_path):
    path = write_pipeline(
        tmp_path, {"a": {}, "b": {"output": "text"}}, ["a b"], limits={"stall_timeout": 1}
    )
    with stagemesh.launch(path) as mesh:
        for name in "ab":
            params = {"a": {"do": "count", "size": 1000}, name: {"do": "sleep"}}
            error = failure(mesh.generate("", params=params, timeout=30))
            assert (error.code, error.stage) == (StatusCode.DEADLINE_EXCEEDED, name)
            assert "stall_timeout" in error.message

        talk = Talk()
        talk.say(Chunk(text="forever", segment_end=True))
        error = failure(mesh.generate(talk, params={"a": {"do": "read_ahead"}}, timeout=30))
        assert error.stage == "a" and "stall_timeout" in error.message

        # Slow is not stalled, and neither is waiting for the client.
        talk = Talk()
        talk.say("one")
        quiet = mesh.generate(talk)
        assert (
            len(texts(mesh.generate("", params={"a": {"do": "count", "n": 10, "pause": 0.3}})))
            == 10
        )
        talk.end()
        assert texts(quiet) == ["one"]

        unread = mesh.generate("", params={"a": {"do": "count", "size": 10_000}})
        eventually(lambda: metric(mesh, "stagemesh_stage_requests_total", outcome="deadline"))
        wait_until_idle(mesh)
        assert "client read nothing" in failure(unread).message

        error = failure(mesh.generate("", params={"b": {"do": "block", "seconds": 4}}, timeout=30))
        assert (error.code, error.stage) == (StatusCode.DEADLINE_EXCEEDED, "b")
        eventually(lambda: all_ready(mesh, 2))
        assert texts(mesh.generate("again")) == ["again"]
        wait_until_idle(mesh)


def test_a_stage_whose_engine_dies_is_restarted(tmp_path):
    path = write_pipeline(tmp_path, {"a": {"uses": "stages:Watched", "output": "text"}})
    with stagemesh.launch(path) as mesh:
        [first] = replicas(mesh)
        error = failure(mesh.generate("break", timeout=30))
        assert error.code is StatusCode.UNAVAILABLE and "the engine died" in error.message
        eventually(lambda: all_ready(mesh, 1) and replicas(mesh)[0].pid != first.pid)
        assert texts(mesh.generate("fine")) == ["fine"]


def test_sigterm_drains_within_the_grace_period(tmp_path):
    path = write_pipeline(tmp_path, {"a": {"output": "text"}})

    def refusal():
        """For a moment after the signal, clients are sent away but still served."""
        try:
            list(client.generate("late"))
        except MeshError as error:
            return error

    with serving(path, "--grace", 3) as (serve, client):
        short, endless = (
            client.generate("", params={"a": {"do": "count", "pause": 0.1, **more}})
            for more in ({"n": 10}, {})
        )
        next(short), next(endless)
        serve.terminate()
        assert len(list(short)) == 9
        assert "shutting down" in eventually(refusal).message
        assert failure(endless).code is StatusCode.UNAVAILABLE
        assert serve.wait(30) == 0


def test_sigkill_of_serve_leaves_nothing(tmp_path):
    shared_memory = set(os.listdir("/dev/shm"))
    path = write_pipeline(tmp_path, {"a": {}, "b": {"output": "text"}}, ["a b"])
    with serving(path) as (serve, client):
        [chunk] = client.generate("", params={"a": {"do": "spawn"}})
        list(client.generate("", params={"a": {"do": "ones", "size": MIB}}))
        pids = [chunk.data["pid"], *(replica.pid for replica in replicas(client))]
        with client.generate("", params={"b": {"do": "hold_the_gil", "seconds": 600}}):
            time.sleep(0.3)
            serve.kill()
            eventually(lambda: not any(map(is_alive, pids)))
    assert not any("stagemesh" in name for name in set(os.listdir("/dev/shm")) - shared_memory)


def test_a_small_dev_shm_is_enough(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    usable = shutil.which("unshare") and not subprocess.run([*private, "true"]).returncode
    if not usable:
        pytest.skip("cannot mount a private /dev/shm")
    stages = {
        "a": {"params": {"do": "ones", "size": 100 * MIB, "n": 2}},
        "b": {"params": {"do": "hoard"}, "output": "data"},
    }
    run = ["run", write_pipeline(tmp_path, stages, ["a b"]), "--text", "go", "--json"]
    printed = subprocess.run([*private, *COMMAND, *run], capture_output=True, check=True).stdout
    assert json.loads(printed)["outputs"]["b"]["data"] == [{"ranges": [[0, 0], [1, 1]]}]
