"""A coordinator of several processes, with clients whose process the test chooses."""

import contextlib
import json
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from grpc import StatusCode
from prometheus_client.parser import text_string_to_metric_families

import admission_stages
import clone_kit
from meshes import (
    Talk,
    all_ready,
    background,
    cli,
    eventually,
    failure,
    free_address,
    http_get,
    is_alive,
    replicas,
    texts,
    wait_until_idle,
    write_pipeline,
)
from process_kit import two_processes
from raw_http import MIB, head, outcome
from realtime_kit import connected
from stagemesh import Client, MeshError
from upgrade_load import said_by, take_turn, write_version

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="--processes needs Linux")

MOST = 4
FILES = resource.RLIMIT_NOFILE
LIMITS = {"max_requests": MOST, "max_sessions": 2, "max_wait": 600, "max_held_mb": 24}
PUPPETS = {"puppet": {"output": "data", "standalone": True, "replicas": 2}}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    stages, edges = admission_stages.STAGES | PUPPETS, admission_stages.EDGES
    first = write_pipeline(folder, stages, edges, limits=LIMITS)
    cloner = {"clone": clone_kit.CLONER | {"output": "audio"}}
    limits = {"max_requests": 1, "max_held_mb": 1}
    second = clone_kit.pipeline(folder / "clone", cloner, name="clone", limits=limits)
    with two_processes(first, second) as mesh:
        yield mesh


@pytest.fixture
def mesh(running):
    yield running
    running.disconnect()
    if running.process.poll() is None:
        with Client(running.address) as client:
            wait_until_idle(client)
        for name in ("live_sessions", "listeners", "callers_waiting"):
            running.wait_for(f"stagemesh_{name}", 0)
    assert "Traceback" not in running.log.read_text()


def puppet(client, do, **options):
    params = {"puppet": {"do": do, **options.pop("params", {})}}
    return client.generate("hi", model="test", entry="puppet", params=params, **options)


def sleepers(mesh, client, count):
    before = mesh.metric("stagemesh_requests_in_flight")
    streams = [puppet(client, "sleep") for _ in range(count)]
    mesh.wait_for("stagemesh_requests_in_flight", before + count)
    return streams


def fill_the_gate(mesh, client):
    def late():
        return mesh.metric("stagemesh_audio_slack_seconds_bucket", le="0.0")

    before, stream = late(), client.generate("stutter", model="test")
    eventually(lambda: late() > before + 2)
    return stream


def counters(mesh):
    return {
        (sample.name, *sample.labels.items()): sample.value
        for family in text_string_to_metric_families(http_get(mesh.http, "/metrics"))
        for sample in family.samples
        if family.type != "gauge"
    }


def test_each_process_serves_and_reports_the_totals(mesh):
    before = mesh.metric("stagemesh_requests_total", code="OK", pipeline="test")
    for number in (1, 2):
        client = mesh.client(number)
        assert client.describe().http_address == mesh.http
        assert texts(client.generate("hi", model="test", outputs=["text"])) == ["hi"]
    for number in (1, 2):
        api = mesh.api(number)
        page = api.get(f"http://{mesh.http}/metrics", cast_to=str)
        assert f'stagemesh_requests_total{{code="OK",pipeline="test"}} {before + 2}' in page
        state = api.get(f"http://{mesh.http}/console/state", cast_to=object)
        assert state["stages"][0]["requests"] == mesh.metric(
            "stagemesh_stage_requests_total", stage="answer"
        )
        assert mesh.metric("process_resident_memory_bytes", process=str(number)) > MIB
    assert http_get(mesh.http, "/readyz") == "ready\n"


@pytest.mark.parametrize("flags", [("--processes=2",), ()])
def test_another_mesh_is_refused_the_ports(mesh, flags):
    taken = f"--listen={mesh.address}" if flags else f"--http={mesh.http}"
    free = ("--listen=127.0.0.1:0", "--http=127.0.0.1:0")
    other = cli("serve", mesh.log.with_name("pipeline.yaml"), *free, taken, *flags)
    assert other.returncode == 1 and "Address already in use" in other.stderr


def test_a_limit_of_requests_is_for_all_processes_and_one_may_have_it_all(mesh):
    one, two = mesh.client(1), mesh.client(2)
    held = sleepers(mesh, one, MOST)
    assert "limits.max_requests" in failure(puppet(two, "relay")).message
    held.pop().cancel()
    mesh.wait_for("stagemesh_requests_in_flight", MOST - 1)
    held += sleepers(mesh, two, 1)
    assert failure(puppet(one, "relay")).code is StatusCode.RESOURCE_EXHAUSTED


def test_a_rush_on_both_processes_gets_exactly_the_places(mesh):
    refused = mesh.metric("stagemesh_refusals_total", reason="max_requests")
    clients = [mesh.client(1), mesh.client(2)] * 20
    with ThreadPoolExecutor(8) as threads:
        streams = list(threads.map(lambda client: puppet(client, "sleep"), clients))
    expected = refused + len(streams) - MOST
    eventually(lambda: mesh.metric("stagemesh_refusals_total", reason="max_requests") == expected)
    assert mesh.metric("stagemesh_requests_in_flight") == MOST


def test_an_id_is_taken_and_cancelled_through_any_process(mesh):
    one, two = mesh.client(1), mesh.client(2)
    stream = puppet(one, "sleep", request_id="mine")
    mesh.wait_for("stagemesh_requests_in_flight", 1)
    assert failure(puppet(two, "relay", request_id="mine")).code is StatusCode.ALREADY_EXISTS
    assert not two.cancel("another") and two.cancel("mine")
    assert failure(stream).code is StatusCode.CANCELLED
    mesh.wait_for("stagemesh_requests_in_flight", 0)
    assert texts(puppet(two, "relay", request_id="mine")) == ["hi"]


def test_a_replica_that_is_busy_for_one_process_is_spared_by_the_other(mesh):
    one, two = mesh.client(1), mesh.client(2)
    with sleepers(mesh, one, 1)[0]:
        busy = eventually(lambda: [r.pid for r in replicas(two, "puppet") if r.active_requests])
        served = {chunk.data["pid"] for _ in range(4) for chunk in puppet(two, "introspect")}
    assert len(served) == 1 and served.isdisjoint(busy)


def test_there_is_one_line_at_the_gate(mesh):
    one, two = mesh.client(1), mesh.client(2)
    with fill_the_gate(mesh, one):
        waiters = []
        for priority in ("normal", "normal", "high"):
            waiters.append(two.generate("hi", model="test", priority=priority))
            mesh.wait_for("stagemesh_callers_waiting", len(waiters))
        assert mesh.metric("stagemesh_listeners") == 1
        # All the places are taken, so the last in line, which is not the last to come, makes way.
        newcomer = one.generate("hi", model="test")
        assert failure(waiters.pop(1)).retry_after >= 1
    for stream in (*waiters, newcomer):
        assert any(chunk.audio for chunk in list(stream))


def test_a_limit_of_sessions_is_for_all_processes(mesh):
    calls = [mesh.call(1), mesh.call(2)]
    with connected(mesh.client(1), "test") as third:
        assert "limits.max_sessions" in third.read()["error"]["message"]
    assert [call.respond("hi")["status"] for call in calls] == ["completed"] * 2


def test_responses_and_voices_are_known_to_every_process(mesh):
    one, two = mesh.api(1), mesh.api(2)
    made = one.responses.create(model="test", input="hi")
    assert two.responses.retrieve(made.id) == made
    assert two.responses.create(model="test", input="so", previous_response_id=made.id).id
    two.responses.delete(made.id)
    with pytest.raises(openai.NotFoundError):
        one.responses.retrieve(made.id)
    clone_kit.register(one, "anna", clone_kit.ANNA)
    assert clone_kit.is_clone(clone_kit.speak(two, "anna", "clone"), clone_kit.ANNA)
    clone_kit.unregister(two, "anna")
    assert "anna" not in clone_kit.names(one, "clone")


def test_a_client_that_leaves_as_its_history_is_fetched_mixes_up_no_responses(mesh):
    api, link = mesh.api(1), mesh.socket(1)
    long, short = (api.responses.create(model="test", input=text) for text in ("x" * MIB, "hi"))
    body = json.dumps({"model": "test", "input": "so", "previous_response_id": long.id}).encode()
    mesh.process.send_signal(signal.SIGSTOP)
    try:
        link.sendall(head(len(body), "/v1/responses") + body)
        time.sleep(0.2)
        link.close()
        time.sleep(0.2)
    finally:
        mesh.process.send_signal(signal.SIGCONT)
    for made in (short, long):
        assert api.with_options(timeout=5, max_retries=0).responses.retrieve(made.id) == made
        api.responses.delete(made.id)


def begin_upload(link, size):
    link.sendall(head(size + 1) + b" " * size)
    return link


def test_the_largest_holder_pays_for_what_another_process_holds(mesh):
    large, small = mesh.socket(1), mesh.socket(2)
    begin_upload(large, 15 * MIB)
    eventually(lambda: mesh.metric("stagemesh_held_bytes") > 14 * MIB)
    begin_upload(small, 11 * MIB)
    status, message = outcome(large)
    assert status == 429 and "limits.max_held_mb" in message
    eventually(lambda: 10 * MIB < mesh.metric("stagemesh_held_bytes") < 14 * MIB)


def test_a_sum_that_creeps_over_the_limit_is_noticed(mesh):
    def held():
        return mesh.metric("stagemesh_held_bytes")

    large, small, before = mesh.socket(1), mesh.socket(2), held()
    begin_upload(large, 14 * MIB)
    small.sendall(head(12 * MIB) + b" " * (9 * MIB))
    eventually(lambda: held() >= before + 23 * MIB)
    # Each scrape has the fronts report, so none grows by a whole step between two reports.
    for _ in range(2 * MIB // (piece := 64 * 1024)):
        small.sendall(b" " * piece)
        held()
    large.settimeout(5)
    assert "limits.max_held_mb" in outcome(large)[1]


def test_a_process_that_is_slow_to_answer_ends_no_more_than_it_has_to(mesh):
    large, modest, other = mesh.socket(1), mesh.socket(1), mesh.socket(2)
    begin_upload(large, 14 * MIB)
    begin_upload(modest, MIB)
    eventually(lambda: mesh.metric("stagemesh_held_bytes") >= 15 * MIB)
    os.kill(mesh.pid(1), signal.SIGSTOP)
    try:
        begin_upload(other, 10 * MIB)
        time.sleep(3.5)  # For the hub to give up waiting, and ask again.
    finally:
        os.kill(mesh.pid(1), signal.SIGCONT)
    assert "limits.max_held_mb" in outcome(large)[1]
    modest.sendall(b" ")
    assert outcome(modest)[0] == 400  # It was read, and is no JSON.


def test_the_places_for_uploads_are_shared_and_a_stalled_one_is_freed(mesh):
    links, late = [mesh.socket(1) for _ in range(MOST + 1)], mesh.socket(2)
    for link in links:
        begin_upload(link, MIB)
    eventually(lambda: mesh.metric("stagemesh_held_bytes") >= len(links) * MIB)
    assert "with large bodies" in outcome(begin_upload(late, MIB))[1]
    eventually(lambda: mesh.metric("stagemesh_held_bytes") < len(links) * MIB)
    (again := begin_upload(mesh.socket(2), MIB)).sendall(b" ")
    assert outcome(again)[0] == 400  # It was read, and is no JSON.


def test_a_dead_process_harms_only_its_own_requests_and_is_replaced(mesh):
    one, two, _call = mesh.client(1), mesh.client(2), mesh.call(1)
    stored = mesh.api(1).responses.create(model="test", input="hi")
    lost = [fill_the_gate(mesh, one), puppet(one, "sleep", request_id="lost")]
    spared = two.generate("hi", model="test")
    mesh.wait_for("stagemesh_requests_in_flight", 3)
    before, dead = counters(mesh), mesh.pid(1)
    unavailable = mesh.metric("stagemesh_requests_total", code="UNAVAILABLE")
    os.kill(dead, signal.SIGKILL)
    assert [failure(each).code for each in lost] == [StatusCode.UNAVAILABLE] * 2
    assert any(chunk.audio for chunk in list(spared))
    mesh.wait_for("stagemesh_requests_in_flight", 0)
    assert mesh.metric("stagemesh_live_sessions") == 0
    assert mesh.metric("stagemesh_requests_total", code="UNAVAILABLE") == unavailable + 2
    eventually(lambda: mesh.pid(1) not in (None, dead))
    assert texts(puppet(mesh.client(1), "relay", request_id="lost")) == ["hi"]
    assert mesh.api(1).responses.retrieve(stored.id) == stored
    after = counters(mesh)
    assert not [name for name, value in before.items() if after[name] < value]
    assert "restarting coordinator-1" in mesh.log.read_text()


def test_every_process_follows_a_replica_that_is_replaced(mesh):
    clients = [mesh.client(1), mesh.client(2)]
    (dead,) = replicas(clients[0], "answer")
    os.kill(dead.pid, signal.SIGKILL)
    for client in clients:
        eventually(
            lambda client=client: (
                [(each.state, each.pid != dead.pid) for each in replicas(client, "answer")]
                == [("ready", True)]
            )
        )
        assert texts(client.generate("hi", model="test", outputs=["text"])) == ["hi"]


def test_a_process_that_is_stopped_alone_finishes_its_requests_and_takes_no_more(mesh):
    stream = puppet(mesh.client(2), "count", params={"pause": 0.01}, request_id="long")
    next(stream)
    one, old = mesh.client(1), mesh.pid(2)
    os.kill(old, signal.SIGTERM)
    eventually(lambda: not mesh.listens(2))
    for _ in range(8):
        with Client(mesh.address) as client:
            assert texts(puppet(client, "relay")) == ["hi"]
    assert is_alive(old) and one.cancel("long")
    assert failure(stream).code is StatusCode.CANCELLED
    eventually(lambda: mesh.pid(2) not in (None, old))


def test_sigterm_drains_every_process_and_leaves_nothing(mesh):
    """The last to use the mesh."""
    clients = [mesh.client(1), mesh.client(2)]
    talks = [Talk() for _ in clients]
    streams = [
        client.generate(talk, model="test", entry="puppet")
        for client, talk in zip(clients, talks, strict=True)
    ]
    mesh.wait_for("stagemesh_requests_in_flight", 2)
    children = mesh.children()
    mesh.process.terminate()

    def is_refused():
        try:
            list(puppet(clients[0], "relay"))
        except MeshError as error:
            return "shutting down" in error.message

    eventually(is_refused)
    for talk, stream in zip(talks, streams, strict=True):
        talk.say("still here")
        talk.end()
        assert texts(stream) == ["still here"]
    assert mesh.process.wait(30) == 0
    assert not any(is_alive(pid) for _, pid in children)


def test_the_hub_raises_its_limit_of_descriptors_and_its_death_leaves_nothing(tmp_path):
    path, hard = write_pipeline(tmp_path, {"a": {"output": "text"}}), resource.getrlimit(FILES)[1]
    with two_processes(path, preexec_fn=lambda: resource.setrlimit(FILES, (256, hard))) as mesh:
        assert resource.prlimit(mesh.process.pid, FILES)[0] > 256
        children = mesh.children()
        mesh.process.kill()
    assert len(children) == 3
    eventually(lambda: not any(is_alive(pid) for _, pid in children))


def test_calls_go_on_in_every_process_while_their_replicas_drain(tmp_path):
    names = ("hear", "answer", "say", "detect")
    stages = {name: {"address": free_address()} for name in names}
    path = write_version(tmp_path, 1, **stages)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(background("stage", path, name, "--listen", stage["address"]))
            for name, stage in stages.items()
        ]
        mesh = stack.enter_context(two_processes(path))
        one, two = mesh.client(1), mesh.client(2)
        eventually(lambda: all_ready(one, 4) and all_ready(two, 4))
        with one.call() as first:
            mesh.wait_for("stagemesh_live_sessions", 1)
            time.sleep(0.5)  # For the others to have looked at the count.
            for worker in workers:
                worker.terminate()
            kept = ["it still serves live calls"] * 4
            eventually(lambda: [each.detail for each in replicas(two)] == kept, 5)
            with two.call() as second:
                mesh.process.terminate()
                assert [take_turn(first), take_turn(second)] == [said_by(1)] * 2
        assert [each.wait(20) for each in (mesh.process, *workers)] == [0] * 5


def test_a_bad_count_is_refused():
    refused = cli("serve", "voice", "--processes=0")
    assert refused.returncode == 2 and "from 1 to 256" in refused.stderr
