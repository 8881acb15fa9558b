import asyncio
from collections import Counter

import pytest

from stagemesh.pacing import Turns


def loop_turns():
    """A list whose length is the number of turns that the loop has taken."""
    taken, loop = [], asyncio.get_running_loop()

    def count():
        taken.append(loop.call_soon(count))

    count()
    return taken


@pytest.mark.parametrize("at_once", [1, 16])
def test_a_burst_goes_in_its_order_and_a_few_at_a_time(at_once):
    async def main():
        async def job(number):
            await turns.wait(1 / at_once)
            passed[number] = len(taken)

        turns, passed, taken = Turns(), {}, loop_turns()
        jobs = [asyncio.create_task(job(number)) for number in range(200)]
        await asyncio.sleep(0)
        for each in jobs[100:150]:
            each.cancel()
        await asyncio.wait(jobs, timeout=30)
        assert list(passed) == [*range(100), *range(150, 200)]
        assert max(Counter(passed.values()).values()) == at_once
        assert max(passed.values()) <= 150 // at_once + 5

    asyncio.run(main())


def test_cancellations_take_turns_and_keep_their_reason():
    async def main():
        async def job():
            try:
                await turns.waiting_if_cancelled(asyncio.Event().wait())
            except asyncio.CancelledError as error:
                ended.append((len(taken), *error.args))

        turns, ended, taken = Turns(), [], loop_turns()
        jobs = [asyncio.create_task(job()) for _ in range(50)]
        await asyncio.sleep(0)
        for each in jobs:
            each.cancel("why")
        await asyncio.wait(jobs, timeout=30)
        assert len(set(ended)) == 50
        assert {reason for _, reason in ended} == {"why"}

    asyncio.run(main())
