import asyncio
import os

import numpy as np
import pytest

from stagemesh.v1.stage_pb2 import PoolOffer
from stagemesh.wire.memory.pool import POOL_BYTES, PeerPool, Pool
from stagemesh.wire.memory.sharing import Lender


def test_a_block_is_released_when_its_last_view_dies():
    pool, released = Pool(), []
    offset = pool.allocate(8)
    pool.write(offset, np.arange(8, dtype=np.uint8))
    view = PeerPool.open(pool.offer, released.append).view(offset, 8).view(np.uint16)[1:]
    assert view.tolist() == [0x0302, 0x0504, 0x0706] and released == []
    del view
    assert released == [offset]


def test_freed_space_is_reused():
    pool = Pool()
    first, second = pool.allocate(5000), pool.allocate(5000)
    assert second >= first + 5000
    pool.free([first])
    assert pool.allocate(POOL_BYTES) is None
    assert pool.allocate(5000) == first


def test_only_the_offered_pool_is_opened(tmp_path):
    pool = Pool()
    assert (
        PeerPool.open(PoolOffer(pid=os.getpid(), fd=pool.offer.fd, nonce=bytes(16)), print) is None
    )
    (tmp_path / "file").write_bytes(pool.offer.nonce * 1000)
    with (tmp_path / "file").open("r+b") as file:
        offer = PoolOffer(pid=os.getpid(), fd=file.fileno(), nonce=pool.offer.nonce)
        assert PeerPool.open(offer, print) is None


@pytest.mark.parametrize(("offset", "size"), [(0, 16), (POOL_BYTES, 1), (4096, 2**63), (4096, 0)])
def test_blocks_are_bounds_checked(offset, size):
    pool = Pool()
    with pytest.raises(ValueError, match="outside the pool"):
        PeerPool.open(pool.offer, print).view(offset, size)


def test_a_closed_link_starts_no_task_that_would_keep_its_pool():
    """A tensor that waited for a GPU's pool gets its place after the link has closed."""

    async def reserve():
        lender = Lender(Pool(), print)
        lender.close()
        await lender.reserve([np.zeros(8)])
        return len(asyncio.all_tasks())

    assert asyncio.run(reserve()) == 1
