"""Stage classes, replicas, and launches that fail."""

import pytest
from grpc import StatusCode

import stagemesh
from meshes import (
    eventually,
    failure,
    is_alive,
    mesh_fixture,
    metric,
    replicas,
    write_pipeline,
)
from stagemesh import MeshError, PipelineError

running, mesh = mesh_fixture(
    {
        "double": {
            "uses": "stages:Doubler",
            "model": "some/model",
            "devices": "cpu",
            "args": {"a": 1},
            "params": {"factor": 3},
            "output": "text",
        },
        "twins": {"replicas": 2, "devices": "cpu", "output": "data"},
    }
)


def double(mesh, text, **params):
    return mesh.generate(text, outputs=["double"], params={"double": params})


def test_a_class_is_loaded_and_warmed_up(mesh):
    [chunk] = double(mesh, "5")
    assert chunk.text == "15"
    assert chunk.data == {
        "model": "some/model",
        "device": "cpu",
        "args": {"a": 1},
        "warm": True,
        "batch": 1,
    }


def test_declared_params_are_described_and_checked(mesh):
    factor = mesh.describe().stages[0].params[0]
    assert (factor.name, factor.type, factor.default_value.int_value) == ("factor", "int", 3)
    assert next(double(mesh, "5", factor=0)).text == "0"
    for params, words in [
        ({"facter": 1}, "did you mean 'factor'"),
        ({"factor": True}, "must be int"),
        ({"factor": -1}, "at least 0"),
        ({"seconds": float("nan")}, "finite"),
    ]:
        error = failure(double(mesh, "5", **params))
        assert (error.code, error.stage) == (StatusCode.INVALID_ARGUMENT, "double")
        assert words in error.message


def test_requests_queue_share_a_batch_and_fail_alone(mesh):
    slow = double(mesh, "1", seconds=3)
    eventually(lambda: metric(mesh, "stagemesh_stage_requests_running", stage="double") == 1)
    streams = [double(mesh, str(n)) for n in range(4)]
    eventually(lambda: metric(mesh, "stagemesh_stage_requests_waiting", stage="double") == 4)
    bad = double(mesh, "junk")
    got = [(chunk.text, chunk.data["batch"]) for stream in streams for chunk in stream]
    assert got == [("0", 4), ("3", 4), ("6", 4), ("9", 4)]
    assert failure(bad).stage == "double" and len(list(slow)) == 1
    assert streams[0].summary.stages[0].queue_seconds > 0
    worker = replicas(mesh, "double")[0].http_address
    assert metric(mesh, "stagemesh_engine_batch_size_sum", worker, stage="double") >= 6
    assert metric(mesh, "process_resident_memory_bytes", worker, stage="double") > 0


def test_the_replica_with_the_fewest_requests_is_picked(mesh):
    def pid():
        params = {"twins": {"do": "introspect"}}
        return [c.data["pid"] for c in mesh.generate("", outputs=["twins"], params=params)][0]  # noqa: RUF015

    assert {pid(), pid()} == {replica.pid for replica in replicas(mesh, "twins")}
    with mesh.generate("", outputs=["twins"], params={"twins": {"do": "sleep"}}):
        eventually(lambda: any(replica.active_requests for replica in replicas(mesh, "twins")))
        [idle] = [replica.pid for replica in replicas(mesh, "twins") if not replica.active_requests]
        assert [pid() for _ in range(4)] == [idle] * 4


def test_a_cpu_stage_sees_no_gpu_and_a_share_of_the_cores(mesh):
    params = {"twins": {"do": "environment", "names": ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"]}}
    [chunk] = mesh.generate("", outputs=["twins"], params=params)
    assert chunk.data["CUDA_VISIBLE_DEVICES"] == "" and int(chunk.data["OMP_NUM_THREADS"]) >= 1


def test_leaving_the_block_closes_the_stages_and_ends_their_processes(tmp_path):
    stage = {
        "uses": "stages:Doubler",
        "args": {"closed": str(tmp_path / "closed")},
        "output": "text",
    }
    with stagemesh.launch(write_pipeline(tmp_path, {"one": stage})) as client:
        [replica] = replicas(client)
    assert (tmp_path / "closed").exists() and not is_alive(replica.pid)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"uses": "stages:Broken"}, "OSError: the weights are missing"),
        ({"uses": "stages:Broken", "args": {"crash": True}}, "SIGABRT"),
        ({"uses": "stages:not_async"}, "async def"),
        ({"uses": "stages:shuot"}, "did you mean 'shout'"),
        ({"uses": "stages:shout", "args": {"a": 1}}, "nothing would read"),
        ({"uses": "stages:Doubler", "params": {"facter": 1}}, "unknown parameter 'facter'"),
    ],
)
def test_a_stage_that_fails_to_load_stops_the_launch(tmp_path, keys, words):
    path = write_pipeline(tmp_path, {"bad": {"output": "text", **keys}})
    with pytest.raises(MeshError, match=words) as caught, stagemesh.launch(path):
        pass
    assert caught.value.stage == "bad"


def test_a_gpu_that_does_not_exist_stops_the_launch(tmp_path):
    path = write_pipeline(tmp_path, {"big": {"output": "text", "devices": 99}})
    with pytest.raises(PipelineError, match="'big' asks for GPU 99"), stagemesh.launch(path):
        pass
