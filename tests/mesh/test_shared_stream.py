"""The async client's requests over one stream must behave as calls of their own do."""

import asyncio
import os
import signal

import numpy as np
import pytest
from grpc import StatusCode

from meshes import events, eventually, mesh_fixture, metric, serving, write_pipeline
from stagemesh import AsyncClient, MeshError
from stagemesh.client.shared_stream import SharedCall
from stagemesh.limits import MIB

running, mesh = mesh_fixture({"a": {"output": "text"}})


@pytest.fixture(params=["1", "0"], ids=["same host", "grpc"], autouse=True)
def transport(request, monkeypatch):
    monkeypatch.setenv("STAGEMESH_SAME_HOST", request.param)


async def warm(client):
    while not isinstance((stream := client.generate("warm"))._call, SharedCall):
        await whole(stream)


def run(mesh, scenario):
    """Gives the scenario a way to start requests, once the shared stream is up."""

    async def main():
        async with AsyncClient(mesh.address) as client, asyncio.timeout(120):
            await warm(client)
            await scenario(
                lambda timeout=None, **params: client.generate(
                    "x", params={"a": params}, timeout=timeout
                )
            )

    asyncio.run(main())


async def whole(stream):
    return [chunk async for chunk in stream]


async def error_of(stream):
    with pytest.raises(MeshError) as caught:
        await whole(stream)
    return caught.value


def test_output_summary_and_errors(mesh):
    async def scenario(start):
        big, failing = start(do="ones", size=9 * MIB, n=2), start(do="fail", how="chosen")
        assert [np.unique(c.data["x"]).tolist() for c in await whole(big)] == [[0], [1]]
        assert big.summary.stages[0].chunks == 2
        assert (await anext(failing)).text == "before"
        assert str(await error_of(failing)) == "OUT_OF_RANGE in stage 'a': too far"

    run(mesh, scenario)


@pytest.mark.parametrize("how", ["cancel", "deadline", "dropped", "task", "client closed"])
def test_ending_a_request_stops_its_stage(mesh, tmp_path, how):
    log, outcome = tmp_path / "log", "deadline" if how == "deadline" else "cancelled"
    before = metric(mesh, "stagemesh_stage_requests_total", outcome=outcome)
    kept = []

    async def scenario(start):
        stream = start(1 if how == "deadline" else None, do="count", pause=3600, log=str(log))
        await anext(stream)
        if how == "cancel":
            stream.cancel()
            assert await whole(stream) == []
        elif how == "deadline":
            assert (await error_of(stream)).code is StatusCode.DEADLINE_EXCEEDED
        elif how == "task":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
        if how != "dropped":
            kept.append(stream)
        del stream
        while how != "client closed" and events(log)[-1] != "cancelled":
            await asyncio.sleep(0.01)

    run(mesh, scenario)
    eventually(lambda: events(log)[-1] == "cancelled")
    assert metric(mesh, "stagemesh_stage_requests_total", outcome=outcome) > before


def test_a_cancel_finds_the_last_request_of_a_burst(mesh):
    async def main():
        async with AsyncClient(mesh.address) as client, asyncio.timeout(120):
            await warm(client)
            first = client.generate("its answer shows that the burst has arrived")
            burst = [client.generate("", params={"a": {"do": "sleep"}}) for _ in range(500)]
            await whole(first)
            assert await client.cancel(burst[-1].request_id)
            assert (await error_of(burst[-1])).code is StatusCode.CANCELLED

    asyncio.run(main())


def test_an_unread_request_pauses_and_holds_up_no_other(mesh, tmp_path):
    async def scenario(start):
        unread, seen = start(do="count", size=1000, log=str(tmp_path / "log")), None
        while not seen or seen != events(tmp_path / "log"):
            seen = events(tmp_path / "log")
            await asyncio.sleep(0.5)
        assert int(seen[-1]) < 10_000
        assert len(await whole(start(do="count", n=5000))) == 5000
        assert [(await anext(unread)).token_ids[0] for _ in range(20_000)] == list(range(20_000))

    run(mesh, scenario)


def test_a_lost_coordinator_is_unavailable(tmp_path):
    with serving(write_pipeline(tmp_path, {"a": {"output": "text"}})) as (serve, client):

        async def scenario(start):
            stream = start(do="count", pause=3600)
            await anext(stream)
            os.kill(serve.pid, signal.SIGKILL)
            assert (await error_of(stream)).code is StatusCode.UNAVAILABLE
            assert (await error_of(start())).code is StatusCode.UNAVAILABLE

        run(client, scenario)
