"""Memory that a burst took goes back to the system, and never from under whoever uses it."""

import asyncio
import contextlib
import inspect
import os
import platform
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import stages
from caps import capped
from meshes import (
    Talk,
    background,
    eventually,
    free_address,
    metric,
    replicas,
    serving,
    write_pipeline,
)
from paths import SUPPORT
from released import released_env
from stagemesh import Chunk
from stagemesh.limits import KIB, MIB
from stagemesh.v1.stage_pb2 import CudaOffer, Frame
from stagemesh.wire.memory import cuda_pool, sharing
from stagemesh.wire.memory.pool import Blocks, PeerPool, Pool

STAGES = {
    "a": {"uses": "memory_stages:puppet"},
    "b": {"uses": "memory_stages:puppet", "output": "data"},
}


def environment():
    return os.environ | {"PYTHONPATH": str(SUPPORT)}


def pool_mib(pid):
    """The pages of the pools that this process has open, whoever wrote them."""
    size = 0
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "stagemesh-pool" in os.readlink(path):
                size = max(size, path.stat().st_blocks * 512)
    return size / MIB


def private_mib(pid):
    memory = psutil.Process(pid).memory_info()
    return (memory.rss - memory.shared) / MIB


def send(client, size, n, do="hoard", inputs=""):
    params = {"a": {"do": "ones", "size": size, "n": n}, "b": {"do": do}}
    return list(client.generate(inputs, params=params, timeout=60))


def burst(client, do="hoard"):
    assert send(client, 4 * MIB, 25, do)[0].data["ranges"] == [[n, n] for n in range(25)]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    path = write_pipeline(tmp_path_factory.mktemp("memory"), STAGES, ["a b"])
    with serving(path, env=environment()) as (process, client):
        yield process, client


@pytest.fixture
def mesh(running):
    with capped(running[0].pid, 1000):
        yield running[1]


def pids(client):
    return [replica.pid for replica in replicas(client)]


def test_a_trickle_does_not_keep_a_bursts_memory(mesh):
    workers = pids(mesh)

    def fills_the_pool():
        burst(mesh)
        return min(map(pool_mib, workers)) >= 100

    eventually(fills_the_pool)  # A look that comes half a second late finds the pages gone.

    def trickle():
        assert send(mesh, 128 * KIB, 2)[0].data["ranges"] == [[0, 0], [1, 1]]
        return max(map(pool_mib, pids(mesh))) < 2

    eventually(trickle)
    assert all(psutil.Process(pid).memory_info().shared < 90 * MIB for pid in pids(mesh))
    burst(mesh)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps memory")
def test_each_process_returns_to_its_size_after_large_requests(running, mesh):
    everyone = [running[0].pid, *pids(mesh)]
    before = list(map(private_mib, everyone))
    over = threading.Barrier(17, timeout=60)

    def upload(number):
        talk = Talk()
        stream = mesh.generate(talk, params={"b": {"do": "swallow"}}, timeout=60)
        for _ in range(8):
            talk.say(Chunk(data={"x": bytes([number]) * MIB}))
            next(stream)
        over.wait()
        talk.end()
        assert list(stream) == []

    with ThreadPoolExecutor(16) as threads:
        uploads = threads.map(upload, range(16))
        eventually(lambda: over.n_waiting == 16 or over.broken, 60)
        assert private_mib(everyone[2]) > before[2] + 100
        over.wait()
        list(uploads)
        whole = Chunk(data={"x": bytes(12 * MIB)})
        list(threads.map(lambda _: list(mesh.generate(whole, timeout=60)), range(16)))
    for pid, size in zip(everyone, before, strict=True):
        eventually(lambda: private_mib(pid) < size + 25, 40)  # noqa: B023


def test_a_kept_tensor_keeps_only_its_own_pages_even_of_a_dead_producer(mesh):
    producer, consumer = pids(mesh)
    burst(mesh, "keep_last")
    eventually(lambda: 4 <= pool_mib(producer) < 5)
    burst(mesh)
    os.kill(producer, signal.SIGKILL)
    eventually(lambda: 4 <= pool_mib(consumer) < 5)
    [kept] = mesh.generate("", entry="b", params={"b": {"do": "show_kept"}})
    assert kept.data["range"] == [24, 24]


@pytest.mark.slow
@pytest.mark.parametrize("old", ["a", "b"])
def test_a_peer_of_the_release_shares_the_pool(tmp_path, old):
    addresses = {name: free_address() for name in STAGES}
    uses = {"a": "soon:ones", "b": "plain:hoard"}
    keys = {name: STAGES[name] | {"uses": uses[name], "address": addresses[name]} for name in uses}
    path = write_pipeline(tmp_path, keys, ["a b"])
    # The release cannot import the modules of today's stages.
    source = "".join(map(inspect.getsource, (stages.ones, stages.hoard)))
    soon = "import memory_stages\n" if old == "b" else ""
    header = "import numpy as np\nfrom stagemesh import Chunk\n"
    (tmp_path / "plain.py").write_text(header + source)
    (tmp_path / "soon.py").write_text(f"{soon}from plain import ones")
    with contextlib.ExitStack() as stack:
        for name, address in addresses.items():
            env = released_env() if name == old else environment()
            stack.enter_context(background("stage", path, name, "--listen", address, env=env))
        process, client = stack.enter_context(serving(path, command="coordinator"))
        stack.enter_context(capped(process.pid, 300))
        burst(client)
        if old == "b":  # It is the producer that gives pages back.
            eventually(lambda: pool_mib(pids(client)[1]) < 1)
        burst(client)
        assert metric(client, "stagemesh_edge_bytes_total", transport="shm") == 200 * MIB


def test_pages_go_back_around_blocks_that_are_taken_even_between_the_steps():
    pool, random = Pool(), np.random.default_rng(0)
    peer, taken = PeerPool.open(pool.offer, lambda offset: pool.free([offset])), {}

    def churn(takes, drops):
        for _ in range(takes):
            size, value = int(random.integers(1, 3 * MIB)), int(random.integers(1, 256))
            offset = pool.allocate(size)
            pool.write(offset, np.full(size, value, np.uint8))
            taken[offset] = peer.view(offset, size), value
        for offset in random.permutation(list(taken))[:drops]:
            view, value = taken.pop(offset)
            assert view.min() == view.max() == value

    for _ in range(4):
        churn(30, 24)
        list(pool.give_back())
        for _ in pool.give_back():
            churn(1, 1)
    churn(0, len(taken))
    for _ in range(2):
        list(pool.give_back())
    assert os.fstat(pool.offer.fd).st_blocks * 512 == os.sysconf("SC_PAGESIZE")
    assert not pool.filled and PeerPool.open(pool.offer, print)


def test_a_pool_in_steady_use_keeps_its_pages():
    pool = Pool()
    for _ in range(3):
        pool.write(offset := pool.allocate(8 * MIB), np.ones(8 * MIB, np.uint8))
        pool.free([offset])
        list(pool.give_back())
        assert os.fstat(pool.offer.fd).st_blocks * 512 > 8 * MIB


@pytest.mark.parametrize("is_old", [False, True], ids=["new consumer", "consumer of the release"])
def test_gpu_memory_is_freed_only_when_it_is_unused_and_its_consumer_has_closed_it(
    monkeypatch, is_old
):
    """The order of the driver's calls. tests/wire/test_cuda_ipc.py has the real ones."""
    calls = []

    class Lent(Blocks):
        offer = CudaOffer(handle=b"x")

        def __init__(self):
            super().__init__()
            calls.append("allocate")
            self.close = lambda: calls.append("free")

    class Borrowed:
        def __init__(self, *_):
            calls.append("open")
            self.close = lambda: calls.append("close")

    monkeypatch.setattr(sharing, "CudaPool", Lent)
    monkeypatch.setattr(sharing, "PeerCudaPool", Borrowed)
    monkeypatch.setattr(sharing, "CUDA_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(cuda_pool, "is_worth_it", lambda _: True)

    async def main():
        def answer(frame):
            frame.cuda_returnable &= not is_old
            lender.receive(frame)

        pool, sent, tensors = Pool(), asyncio.Queue(), [np.zeros(MIB, np.uint8)]
        lender = sharing.Lender(pool, sent.put_nowait)
        borrower = sharing.Borrower(pool.offer, answer, lambda: True)
        reserving = asyncio.create_task(lender.reserve(tensors))
        borrower.receive(await sent.get())
        [(first, offset)] = await reserving
        await asyncio.sleep(0.1)
        assert sent.empty()
        lender.receive(Frame(cuda_released=[offset]))
        if is_old:
            await asyncio.sleep(0.1)
            assert sent.empty() and (await lender.reserve(tensors))[0][0] is first
            return
        withdrawal = await sent.get()
        # A tensor that comes now waits for a new pool.
        reserving = asyncio.create_task(lender.reserve(tensors))
        await asyncio.sleep(0.1)
        assert calls == ["allocate", "open"] and not reserving.done()
        borrower.receive(withdrawal)
        borrower.receive(await sent.get())
        [(second, _)] = await reserving
        assert isinstance(second, Lent) and second is not first
        assert calls == ["allocate", "open", "close", "free", "allocate", "open"]

    asyncio.run(asyncio.wait_for(main(), 30))
