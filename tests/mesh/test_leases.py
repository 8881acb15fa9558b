"""Tensors that a stage makes in an edge's shared memory, and what it then does to them."""

import asyncio
import io
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import stagemesh
from lease_stages import SIZE, views_of
from meshes import eventually, replicas, wait_for_replacement, wait_until_idle, write_pipeline
from paths import SUPPORT
from stagemesh import Chunk, MeshError
from stagemesh.wire.memory import copy_on_write
from stagemesh.wire.memory.leases import Leases
from stagemesh.wire.memory.pool import PeerPool, Pool
from stagemesh_services.kit import run_stage
from stagemesh_services.worker.stage_request import StageRequest


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """`a` feeds both others. One test spoils the link to `writer` for leases."""
    folder = tmp_path_factory.mktemp("leases")
    (folder / "lease_stages.py").symlink_to(SUPPORT / "lease_stages.py")
    keys = {"uses": "lease_stages:puppet", "output": "text"}
    stages = dict.fromkeys(("a", "b", "writer"), keys)
    with stagemesh.launch(write_pipeline(folder, stages, ["a b", "a writer"])) as client:
        yield client


@pytest.fixture
def mesh(running):
    list(running.generate(""))  # The stages dial each other.
    yield running
    wait_until_idle(running)


def send(mesh, values, producer=None, **consumers):
    """What each consumer saw: the least and the greatest element, and where the tensor lay."""
    params = {name: {"do": "look", **given} for name, given in (consumers or {"b": {}}).items()}
    given = {"a": {"do": "fill", "values": values, **(producer or {})}} | params
    chunks = mesh.generate("", outputs=list(params), params=given)
    return {chunk.source: chunk.data["seen"] for chunk in chunks}


def ask(mesh, stage, do, outputs=()):
    params = {stage: {"do": do}}
    [chunk] = mesh.generate("", entry=stage, outputs=[stage, *outputs], params=params)
    return chunk


def in_place(*values):
    return [[value, value, "private"] for value in values]


def test_it_is_read_in_place_and_later_writes_stay_with_the_producer(mesh):
    for values in ([1, 2, 3], [4, 5, 6]):  # The second time in the same blocks.
        assert send(mesh, values, {"scribble": True})["b"] == in_place(*values)
    assert send(mesh, [7], {"scribble": True, "keep": True})["b"] == in_place(7)
    assert ask(mesh, "a", "show_kept").data["seen"] == [[7, 255, "private"]]


def test_a_buffer_that_is_yielded_again_is_copied(mesh):
    seen = send(mesh, [1, 2, 3], {"do": "reuse"})["b"]
    assert seen == [[1, 1, "private"], [2, 2, "shared"], [3, 3, "shared"]]


def test_a_consumers_writes_reach_nobody_and_it_gets_copies_from_then_on(mesh):
    seen = send(mesh, [1, 2], {"keep": True}, b={}, writer={"scribble": True})
    assert seen == {"b": [[1, 1, "shared"], [2, 2, "shared"]], "writer": in_place(99, 99)}
    assert ask(mesh, "a", "show_kept").data["seen"] == in_place(1, 2)
    eventually(lambda: send(mesh, [3], writer={})["writer"] == [[3, 3, "shared"]])
    seen = send(mesh, [4], b={}, writer={"scribble": True})
    assert seen == {"b": in_place(4), "writer": [[99, 99, "shared"]]}


@pytest.mark.parametrize("keeper", ["a", "b"])
def test_a_kept_tensor_is_not_reused(mesh, keeper):
    send(mesh, [1], {"keep": keeper == "a"}, b={"keep": keeper == "b"})
    for value in range(2, 6):
        assert send(mesh, [value])["b"] == in_place(value)
    assert ask(mesh, keeper, "show_kept").data["seen"] == in_place(1)


def test_blocks_come_back_so_that_more_than_the_pool_goes_through(mesh):
    for value in range(20):
        assert send(mesh, [value], {"size": 32 << 20})["b"] == in_place(value)


def test_a_stage_that_keeps_all_it_gets_leaves_room_for_copies(mesh):
    assert ask(mesh, "a", "hog", ["b"]).data["places"] == ["shared"] * 4 + ["own"] * 6
    assert send(mesh, [1])["b"] == [[1, 1, "shared"]]
    ask(mesh, "a", "unhog")
    assert send(mesh, [2])["b"] == in_place(2)


def test_every_view_arrives_as_it_was(mesh):
    [chunk] = mesh.generate("", outputs=["b"], params={"a": {"do": "views"}, "b": {"do": "where"}})
    wanted = views_of(*[np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)] * 6)
    for name, tensor in wanted.items():
        assert np.array_equal(chunk.data["tensors"][name], tensor), name
    places = chunk.data["places"]
    assert [name for name in wanted if places[name] == "private"] == ["a", "head"]


def test_a_cancelled_request_frees_only_what_its_stage_has_dropped(mesh):
    params = {"a": {"do": "never_sent", "more": 8}}
    with mesh.generate("", outputs=["a", "b"], params=params) as stream:
        next(stream)
    wait_until_idle(mesh)
    assert send(mesh, [1], {"size": 32 << 20})["b"] == in_place(1)
    assert ask(mesh, "a", "show_kept").data["seen"] == [[7, 7, "shared"]]


def test_a_request_inherits_no_context_from_the_one_before(mesh):
    assert [ask(mesh, "b", "leave_a_mark").text for _ in range(3)] == ["nobody"] * 3


@pytest.mark.parametrize(("victim", "survivor"), [("a", "b"), ("b", "a")])
def test_a_kept_tensor_outlives_the_other_stage(mesh, victim, survivor):
    assert send(mesh, [5], {"keep": True}, b={"keep": True})["b"] == in_place(5)
    pid = replicas(mesh, victim)[0].pid
    os.kill(pid, signal.SIGKILL)
    wait_for_replacement(mesh, pid, 3)
    list(mesh.generate(""))
    assert send(mesh, [6])["b"] == in_place(6)
    assert ask(mesh, survivor, "show_kept").data["seen"] == in_place(5)


def test_a_consumer_that_leaves_drops_no_page_of_a_producer_that_stays():
    async def main():
        pool = Pool()
        peer = PeerPool.open(pool.offer, id)
        kept = peer.view(pool.allocate(8), 8)
        unsent = Leases(pool, is_open=True).lease(SIZE)
        unsent[:] = 7
        pool.write(freed := pool.allocate(SIZE), unsent)
        pool.free([freed])
        peer.close()
        pool.close()
        assert unsent.min() == 7 and len(kept) == 8
        assert os.fstat(pool.fd).st_blocks * 512 < 1.5 * SIZE

    asyncio.run(main())


def test_a_kernel_that_cannot_remap_means_copies(monkeypatch):
    async def main():
        leases = Leases(Pool(), is_open=True)
        block = leases.lease(SIZE)
        block[:] = 7
        assert leases.seal(block) is None and block.min() == 7
        assert leases.lease(SIZE) is None

    monkeypatch.setattr(copy_on_write, "_MREMAP_DONTUNMAP", 1 << 20)  # A flag that it lacks.
    asyncio.run(main())


def test_it_is_an_ordinary_array_under_run_stage():
    async def stage(request):
        out = request.empty((2, SIZE), request.params["dtype"])
        out[:] = 3
        yield Chunk(embeds=out)

    [chunk] = run_stage(stage, "", params={"dtype": "float16"})
    assert chunk.embeds.dtype == np.float16
    assert np.array_equal(chunk.embeds, np.full((2, SIZE), 3))
    with pytest.raises(MeshError, match="a tensor of object cannot be sent"):
        run_stage(stage, "", params={"dtype": "object"})


def test_a_torch_dtype_gives_a_torch_tensor_in_the_block():
    torch = pytest.importorskip("torch")

    async def main():
        leases = Leases(Pool(), is_open=True)
        request = StageRequest(SimpleNamespace(heard={}, inbox=None, outlet=leases))
        out = request.empty((1024, 1024), torch.complex64).fill_(1j)
        assert leases.seal(out.conj()) is None and leases.seal(out.T) is None
        assert leases.seal(out) is not None and out.sum() == 1j * 1024**2
        assert request.empty(3, torch.bfloat16).dtype == torch.bfloat16

    asyncio.run(main())


def test_it_has_the_byte_order_that_was_asked_for():
    async def main():
        leases = Leases(Pool(), is_open=True)
        request = StageRequest(SimpleNamespace(heard={}, inbox=None, outlet=leases))
        out = request.empty(SIZE, ">i2")
        io.BytesIO(b"\x00\x07" * SIZE).readinto(out)
        assert out.min() == out.max() == 7

    asyncio.run(main())
