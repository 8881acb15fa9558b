import asyncio
import gc
import weakref

from stagemesh.budget import BUDGET, Hold


def test_an_empty_hold_does_not_keep_its_owner_in_memory():
    """A connection's is never closed."""
    hold = Hold(print)
    for _ in range(2):
        hold.resize(100)
        assert hold in BUDGET.holds
        hold.resize(0)
        assert hold not in BUDGET.holds


def test_a_cancelled_task_is_freed_without_a_collection():
    """It keeps its CancelledError, and with that all its frames."""

    async def holding():
        with Hold() as hold:
            hold.grow(1)
            await asyncio.Event().wait()

    async def cancel():
        task = asyncio.create_task(holding())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0)
        assert task.done()
        return weakref.ref(task)

    gc.disable()
    try:
        assert asyncio.run(cancel())() is None
    finally:
        gc.enable()
