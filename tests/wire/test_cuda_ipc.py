import os
import signal
import subprocess

import pytest
import torch
from grpc import StatusCode

from meshes import (
    all_ready,
    eventually,
    mesh_fixture,
    metric,
    replicas,
    serving,
    wait_for_replacement,
    write_pipeline,
)
from paths import SUPPORT
from stagemesh import MeshError
from stagemesh.limits import KIB, MIB

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]

SOURCE = {"uses": "stages:on_gpu", "devices": 0}
IN_TORCH = {"uses": "stages:check_in_torch", "devices": 0, "output": "data"}
running, mesh = mesh_fixture(
    {
        "source": SOURCE,
        "gpu": IN_TORCH,
        "cpu": {"uses": "stages:check_on_gpu", "devices": "cpu", "output": "data"},
    },
    ["source gpu", "source cpu"],
)


def send(mesh, output, size, n):
    params = {"source": {"size": size, "n": n}}
    return mesh.generate("", outputs=[output], params=params, timeout=120)


@pytest.mark.parametrize(
    ("output", "size", "device", "by_ipc"),
    [
        ("gpu", 64 * MIB, "cuda:0", True),
        ("gpu", 8 * KIB, "cpu", False),
        ("cpu", 4 * MIB, "cpu", False),
    ],
)
def test_only_large_tensors_between_gpu_stages_stay_on_the_gpu(mesh, output, size, device, by_ipc):
    before = metric(mesh, "stagemesh_edge_bytes_total", transport="cuda_ipc")
    got = [(chunk.token_ids, chunk.text) for chunk in send(mesh, output, size, 41)]
    assert got == [([number] * 3, device) for number in range(40)]
    sent = metric(mesh, "stagemesh_edge_bytes_total", transport="cuda_ipc") - before
    assert sent == (41 * size if by_ipc else 0)  # Five times the pool, so its blocks are reused.


@pytest.mark.parametrize(("victim", "other"), [("source", "gpu"), ("gpu", "source")])
def test_killing_one_side_under_load_spares_the_other(mesh, victim, other):
    eventually(lambda: all_ready(mesh, 3), 120)
    doomed, survivor = (replicas(mesh, name)[0].pid for name in (victim, other))
    with pytest.raises(MeshError) as caught:
        for number, chunk in enumerate(send(mesh, "gpu", 64 * MIB, 10**6)):
            assert chunk.token_ids == [number] * 3
            if number == 50:
                os.kill(doomed, signal.SIGKILL)
    assert (caught.value.code, caught.value.stage) == (StatusCode.UNAVAILABLE, victim)
    wait_for_replacement(mesh, doomed, 3)
    assert [chunk.token_ids[0] for chunk in send(mesh, "gpu", 64 * MIB, 21)] == list(range(20))
    assert replicas(mesh, other)[0].pid == survivor


def used_mib():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout)


def test_sigkill_of_serve_leaves_no_gpu_memory(tmp_path):
    before = used_mib()
    path = write_pipeline(tmp_path, {"source": SOURCE, "gpu": IN_TORCH}, ["source gpu"])
    with serving(path) as (serve, client):
        assert len(list(send(client, "gpu", 64 * MIB, 3))) == 2
        assert used_mib() > before + 512
        serve.kill()
        eventually(lambda: used_mib() < before + 64)


def test_an_idle_link_gives_its_gpu_memory_back_and_takes_it_again(tmp_path):
    source = {"uses": "memory_stages:puppet", "devices": 0, "params": {"do": "on_gpu"}}
    path = write_pipeline(tmp_path, {"source": source, "gpu": IN_TORCH}, ["source gpu"])
    (tmp_path / "memory_stages.py").symlink_to(SUPPORT / "memory_stages.py")
    with serving(path) as (_, client):
        for _ in range(3):
            before = metric(client, "stagemesh_edge_bytes_total", transport="cuda_ipc")
            got = [(chunk.token_ids, chunk.text) for chunk in send(client, "gpu", 16 * MIB, 41)]
            lending = used_mib()
            assert got == [([number] * 3, "cuda:0") for number in range(40)]
            sent = metric(client, "stagemesh_edge_bytes_total", transport="cuda_ipc") - before
            assert sent == 41 * 16 * MIB
            eventually(lambda: used_mib() < lending - 480)  # noqa: B023
