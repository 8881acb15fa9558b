"""Priorities, waiting and refusals, through real processes."""

import asyncio
import contextlib
import os
import signal

import grpc
import openai
import pytest
from grpc import StatusCode

from admission_stages import EDGES, STAGES
from http_kit import openai_client, user
from meshes import (
    Talk,
    eventually,
    failure,
    mesh_fixture,
    metric,
    serving,
    texts,
    wait_until_idle,
    write_pipeline,
)
from paths import SUPPORT
from stagemesh import AsyncClient, Client, MeshError, launch
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.load import load_pipeline
from stagemesh.v1.mesh_pb2 import GenerateRequest
from stagemesh.v1.mesh_pb2_grpc import MeshServiceStub

PATIENT = {"max_wait": 600, "max_requests": 8}
running, mesh = mesh_fixture(STAGES, EDGES, limits=PATIENT)


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hasty")
    with launch(write_pipeline(folder, STAGES, EDGES, limits={"max_wait": 0.2})) as client:
        yield client


@contextlib.contextmanager
def full(client):
    """The only listener is behind until the block ends."""
    late = metric(client, "stagemesh_audio_slack_seconds_bucket", le="0.0")
    with client.generate("stutter") as stream:
        eventually(
            lambda: metric(client, "stagemesh_audio_slack_seconds_bucket", le="0.0") > late + 2
        )
        assert metric(client, "stagemesh_spare_capacity") == 0
        yield stream


def wait_for_line(client, length):
    eventually(lambda: metric(client, "stagemesh_callers_waiting") == length)


def has_sound(stream):
    return any(chunk.audio for chunk in list(stream))


def test_the_stage_learns_the_priority_from_every_door(mesh):
    http = openai_client(mesh).chat.completions

    def over_http(**options):
        answer = http.create(model="test", messages=[user("priority")], **options)
        return answer.choices[0].message.content

    for name, number in (("low", "-1"), ("normal", "0"), ("high", "1")):
        for inputs in ("priority", iter(["priority"])):
            assert "".join(texts(mesh.generate(inputs, outputs=["text"], priority=name))) == number
        assert over_http(extra_headers={"X-Priority": name}) == number
    assert [over_http(service_tier=t) for t in ("flex", "auto", "priority")] == ["-1", "0", "1"]
    with pytest.raises(openai.BadRequestError, match="use low, normal, high"):
        over_http(extra_headers={"X-Priority": "urgent"})
    with pytest.raises(MeshError, match="'low', 'normal' or 'high', got 'urgent'"):
        mesh.generate("hi", priority="urgent")


def test_callers_wait_until_there_is_room(mesh):
    waited = metric(mesh, "stagemesh_admission_wait_seconds_sum")
    with full(mesh):
        waiters = [mesh.generate("hi"), mesh.generate(iter(["hi"]))]
        wait_for_line(mesh, 2)
        assert metric(mesh, "stagemesh_listeners") == 1
        assert has_sound(mesh.generate("hi", priority="low"))
        assert "".join(texts(mesh.generate("hi", outputs=["text"]))) == "hi"
        assert metric(mesh, "stagemesh_callers_waiting") == 2
    assert all(map(has_sound, waiters))
    assert metric(mesh, "stagemesh_admission_wait_seconds_sum") > waited
    wait_until_idle(mesh)
    assert metric(mesh, "stagemesh_listeners") == 0
    assert metric(mesh, "stagemesh_spare_capacity") == 1


def test_a_waiter_can_leave_in_every_way(mesh):
    with full(mesh), grpc.insecure_channel(mesh.address) as channel:
        assert failure(mesh.generate("hi", timeout=0.2)).code is StatusCode.DEADLINE_EXCEEDED
        with mesh.generate(iter(["hi"])):
            wait_for_line(mesh, 1)
        wait_for_line(mesh, 0)
        # One that chose no id learns it while it waits.
        unnamed = MeshServiceStub(channel).Generate(GenerateRequest(inputs=[{"text": "hi"}]))
        assert mesh.cancel(next(unnamed).request_id)
        assert unnamed.code() is StatusCode.CANCELLED
        wait_for_line(mesh, 0)
        eventually(lambda: metric(mesh, "stagemesh_requests_in_flight") == 1)


def test_a_client_whose_waiters_fill_the_places_gives_one_up(mesh):
    with Client(mesh.address) as other:
        with full(mesh):
            flood = []
            for count in range(1, 8):
                flood.append(mesh.generate("hi"))
                wait_for_line(mesh, count)
            assert "limits.max_requests" in failure(mesh.generate("hi")).message
            newcomer = other.generate("hi")
            assert "limits.max_wait" in failure(flood.pop()).message
        assert all(map(has_sound, [newcomer, *flood]))


def test_low_priority_leaves_a_place_free(mesh):
    talks = [Talk() for _ in range(7)]
    batch = [mesh.generate(each, priority="low") for each in talks]
    eventually(lambda: metric(mesh, "stagemesh_requests_in_flight") == 7)
    assert "of low priority" in failure(mesh.generate("hi", priority="low")).message
    assert has_sound(mesh.generate("hi"))
    for talk, stream in zip(talks, batch, strict=True):
        talk.end()
        list(stream)
    assert has_sound(mesh.generate("hi", priority="low"))


def test_a_client_that_trickles_its_text_holds_nobody_up(mesh):
    talk = Talk()
    talk.say("stutter")
    with mesh.generate(talk):
        eventually(lambda: metric(mesh, "stagemesh_listeners") == 1)
        for _ in range(5):
            assert has_sound(mesh.generate("hi", timeout=30))
        assert metric(mesh, "stagemesh_spare_capacity") == 1
    talk.end()


def test_a_refusal_says_when_to_try_again(hasty):
    async def twice():
        """The first call dials the shared stream, which the second takes."""
        errors = []
        async with AsyncClient(hasty.address) as client:
            for _ in range(2):
                with pytest.raises(MeshError) as caught:
                    await anext(client.generate("hi"))
                errors.append(caught.value)
        return errors

    refused = metric(hasty, "stagemesh_refusals_total", reason="timeout")
    with full(hasty):
        for error in (failure(hasty.generate("hi")), *asyncio.run(twice())):
            assert (error.code, error.retry_after) == (StatusCode.RESOURCE_EXHAUSTED, 1)
            assert "within 0.2 s (limits.max_wait)" in error.message
        with pytest.raises(openai.RateLimitError) as caught:
            openai_client(hasty).audio.speech.create(model="test", voice="alloy", input="hi")
        headers = caught.value.response.headers
        assert (headers["Retry-After"], headers["retry-after-ms"]) == ("1", "1000")
    assert metric(hasty, "stagemesh_refusals_total", reason="timeout") == refused + 4
    wait_until_idle(hasty)
    assert has_sound(hasty.generate("hi"))


def test_a_call_under_way_goes_on_while_a_new_one_is_refused(hasty):
    wait_until_idle(hasty)
    with hasty.call(turn_detection=False) as call:
        eventually(lambda: metric(hasty, "stagemesh_live_sessions") == 1)
        with full(hasty):
            assert failure(hasty.generate("hi")).retry_after
            with pytest.raises(MeshError, match=r"limits\.max_wait") as caught, hasty.call() as new:
                next(iter(new))
            assert caught.value.retry_after == 1
            call.add("hi")
            call.respond()
            assert next(e for e in call if e.kind in ("audio", "answer_ended")).kind == "audio"


def test_a_drain_sends_the_waiters_away(tmp_path):
    pipeline = write_pipeline(tmp_path, STAGES, EDGES, limits=PATIENT)
    env = {**os.environ, "PYTHONPATH": str(SUPPORT)}
    with serving(pipeline, "--grace=600", env=env) as (process, client):
        with full(client) as playing:
            waiter = client.generate("hi")
            wait_for_line(client, 1)
            process.send_signal(signal.SIGTERM)
            assert failure(waiter).code is StatusCode.UNAVAILABLE
            assert client.cancel(playing.request_id)
        assert process.wait(60) == 0


def test_the_gate_is_off_unless_the_pipeline_asks_for_it(tmp_path):
    with launch(write_pipeline(tmp_path, STAGES, EDGES)) as client, full(client):
        assert has_sound(client.generate("hi", timeout=30))


@pytest.mark.parametrize("value", [-1, "soon", True])
def test_max_wait_is_a_time(tmp_path, value):
    with pytest.raises(PipelineError, match="`max_wait` must be a number of seconds, 0 or more"):
        load_pipeline(write_pipeline(tmp_path, STAGES, EDGES, limits={"max_wait": value}))
