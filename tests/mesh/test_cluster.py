"""Stages and coordinators as separate processes, linked by gRPC alone, as on separate hosts."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from cable import Cable
from meshes import (
    Talk,
    background,
    cli,
    events,
    eventually,
    failure,
    free_address,
    is_ready,
    metric,
    replicas,
    serving,
    texts,
    wait_until_idle,
    write_pipeline,
)
from stagemesh import Client, MeshError
from stagemesh.v1 import chunk_pb2, mesh_pb2, mesh_pb2_grpc

SINK = {"output": "text"}


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    a, b = free_address(), free_address()
    path = write_pipeline(
        tmp_path_factory.mktemp("cluster"),
        {"a": {"address": a}, "b": {"address": b, **SINK}},
        ["a b"],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEMESH_SAME_HOST", "0")
        with (
            background("stage", path, "a", "--listen", a),
            background("stage", path, "b", "--listen", b),
        ):
            yield SimpleNamespace(path=path, a=a, b=b)


def coordinator(stages, *flags):
    return serving(stages.path, *flags, command="coordinator")


def test_coordinators_share_stages_and_outlive_each_other(stages, tmp_path):
    log = tmp_path / "log"
    with coordinator(stages) as (first, one), coordinator(stages) as (_, two):
        pids = [replica.pid for replica in replicas(one)]
        params = {"a": {"do": "count", "pause": 0.01}}
        doomed = one.generate("", params={**params, "b": {"log": str(log)}}, request_id="same")
        with two.generate("", params=params, request_id="same") as spared:
            next(doomed)
            first.kill()
            assert failure(doomed).code is StatusCode.UNAVAILABLE
            eventually(lambda: events(log)[-1] == "cancelled")
            assert [next(spared).token_ids[0] for _ in range(100)] == list(range(100))
        wait_until_idle(two)
    with coordinator(stages) as (_, three):
        assert texts(three.generate("x")) == ["x"]
        assert [replica.pid for replica in replicas(three)] == pids


def test_100_mb_crosses_every_hop_with_a_default_client(stages):
    data = np.random.default_rng(0).bytes(100_000_000)
    tensor = chunk_pb2.Tensor(dtype=chunk_pb2.D_TYPE_UINT8, shape=[len(data)], data=data)
    request = mesh_pb2.GenerateRequest(inputs=[chunk_pb2.Chunk(embeds=tensor)])
    with coordinator(stages) as (_, client), grpc.insecure_channel(client.address) as channel:
        responses = mesh_pb2_grpc.MeshServiceStub(channel).Generate(request)
        whole = b"".join(response.fragment.data for response in responses)
        assert chunk_pb2.Chunk.FromString(whole).embeds == tensor
        assert metric(client, "stagemesh_edge_bytes_total", stage="a", transport="fragments") > len(
            data
        )


@pytest.mark.parametrize(
    "cut", ["coordinator to stage", "stage to stage", "before the first request"]
)
def test_a_cut_cable_is_noticed_within_10_s(stages, cut):
    with (
        contextlib.closing(Cable(stages.b)) as cable,
        coordinator(stages, "--set", f"stages.b.address={cable.address}") as (_, client),
        ThreadPoolExecutor(1) as pool,
    ):
        if cut == "before the first request":
            # The producer finishes and forgets the request while its link is still connecting.
            cable.cut_new = True
            stream = client.generate("one", timeout=60)
        else:
            talk = Talk()
            talk.say("one")
            stream = client.generate(talk, timeout=60)
            next(stream)
            cable.cuts[cut == "stage to stage"].set()
        error = pool.submit(failure, stream).result(10)
        assert error.code is StatusCode.UNAVAILABLE and "'b'" in str(error)
        cable.cut_new = False
        wait_until_idle(client)

        def works():
            with contextlib.suppress(MeshError):
                return texts(client.generate("again", timeout=30)) == ["again"]

        eventually(works)


def test_a_late_stage_is_waited_for_and_another_version_gets_no_traffic(stages, tmp_path):
    address, late, log = free_address(), free_address(), tmp_path / "log"
    newer = ["--set", "stages.b.params.do=shout", "--set", f"stages.b.address=[{stages.b}, {late}]"]
    with (
        log.open("w") as stderr,
        background(
            "coordinator",
            stages.path,
            *newer,
            "--listen",
            address,
            "--http",
            "127.0.0.1:0",
            stderr=stderr,
        ),
        Client(address) as client,
    ):
        eventually(lambda: f"{stages.b} is incompatible" in log.read_text())
        assert f"{late} is unreachable" in log.read_text()
        error = failure(client.generate("x"))
        assert (error.code, error.stage) == (StatusCode.UNAVAILABLE, "b")
        with background("stage", stages.path, "b", *newer, "--listen", late):
            eventually(lambda: is_ready(client))
            assert [texts(client.generate("x")) for _ in range(4)] == [["X"]] * 4
            status = json.loads(cli("status", "--address", address, "--json").stdout)
    [old] = [r for r in status["stages"]["b"]["replicas"] if r["address"] == stages.b]
    assert old["state"] == "incompatible" and "fingerprint" in old["detail"]
