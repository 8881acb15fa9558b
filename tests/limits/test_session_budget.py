"""A live session and the coordinator's memories in the budget, whichever door they have."""

import asyncio

import pytest

from session_kit import calling, on_fake_clock, sound
from stagemesh.budget import BUDGET, Hold
from stagemesh.limits import MIB
from stagemesh.pipeline.spec import Limits
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.items import Item
from stagemesh_coordinator.tasks.memory import Memory


@pytest.fixture(autouse=True)
def budget(monkeypatch):
    limits = dict.fromkeys(("most", "ceiling"), 20 * MIB)
    for name, value in {"held": 0, **limits, "holds": set(), "caches": []}.items():
        monkeypatch.setattr(BUDGET, name, value)
    yield
    assert BUDGET.held == 0


@on_fake_clock
async def test_each_part_of_a_session_counts_for_as_long_as_it_is_kept():
    async with calling(detection=None) as call:
        session = call.session
        await asyncio.sleep(0.01)
        session.append(sound("a", 131_072))
        assert BUDGET.held // MIB == 2
        session.clear()
        session.add(Item("user", ["a" * 3 * MIB], "long"))
        await asyncio.sleep(2)
        assert BUDGET.held // MIB == 3
        call.stages.text = "word " * 200
        session.respond(aside=True)
        session.delete("long")
        await asyncio.sleep(2)
        assert BUDGET.held // MIB == 3  # The answer still has it.
        await asyncio.sleep(20)
        assert BUDGET.held // MIB == 0
        call.reads.clear()
        session.emit(events.Note("", 5 * MIB))
        assert BUDGET.held // MIB == 5


@on_fake_clock
async def test_a_session_that_holds_the_most_ends_with_the_reason():
    async with calling() as call:
        call.session.add(Item("user", ["a" * 6 * MIB]))
        await asyncio.sleep(2)
        with Hold() as one, Hold() as two, Hold() as three:
            for hold in (one, two, three):
                hold.grow(5 * MIB)
            error = await call.served
        assert error.status == 429 and "limits.max_held_mb" in error.message


@on_fake_clock
async def test_unread_events_have_a_deadline():
    async with calling(Limits(stall_timeout=10)) as call:
        await asyncio.sleep(30)
        call.reads.clear()
        call.session.emit(events.Note(""))
        await asyncio.sleep(9)
        assert not call.served.done()
        assert "limits.stall_timeout" in (await call.served).message


@on_fake_clock
async def test_a_slow_reader_gets_the_last_events():
    async with calling() as call:
        for _ in range(10):
            call.session.emit(events.Note(""))
        call.log = SlowLog(call)
        call.session.end()
        await call.served
        assert len(call.log) == 10


class SlowLog(list):
    def __init__(self, call):
        self._reads = call.reads

    def append(self, entry):
        super().append(entry)
        self._reads.clear()
        asyncio.get_running_loop().call_later(1, self._reads.set)


@on_fake_clock
async def test_a_memory_forgets_what_has_gone_unused():
    memory = Memory(60)
    memory.put("a", "a" * MIB)
    memory.put("b", "b" * MIB)
    await asyncio.sleep(50)
    assert memory.get("a") and BUDGET.held // MIB == 2
    await asyncio.sleep(50)
    assert memory.get("b") is None and BUDGET.held // MIB == 1
    await asyncio.sleep(11)
