import asyncio
import threading
import time

import pytest

from stagemesh import Batcher
from stagemesh.telemetry.meter import METER, Meter


def run_all(batcher, items):
    async def main():
        return await asyncio.gather(*map(batcher, items), return_exceptions=True)

    return asyncio.run(main())


def test_waiting_calls_share_a_batch_off_the_loop():
    batches = []

    def double(items):
        assert threading.current_thread() is not threading.main_thread()
        batches.append(items)
        return [item * 2 for item in items]

    assert run_all(Batcher(double, max_batch_size=3), range(5)) == [0, 2, 4, 6, 8]
    assert batches == [[0, 1, 2], [3, 4]]


def test_a_batch_is_the_most_urgent_of_those_that_wait():
    batches = []
    batcher = Batcher(lambda items: batches.append(items) or items, max_batch_size=2)

    async def listener(ahead):
        METER.set(meter := Meter())
        meter.urgency.runs_out_at = time.monotonic() + ahead
        return await batcher(ahead)

    assert run_all(listener, [300, 100, 400, 0, 200]) == [300, 100, 400, 0, 200]
    assert batches == [[0, 100], [200, 300], [400]]


def test_long_requests_take_turns_with_newcomers_and_starve_none():
    order = []
    batcher = Batcher(lambda items: order.extend(items) or items, max_batch_size=1)

    async def request(place):
        METER.set(meter := Meter())
        meter.urgency.place = place
        for _ in range(30 if place < 3 else 1):
            await batcher(place)

    run_all(request, range(23))
    assert sorted(order) == [0] * 30 + [1] * 30 + [2] * 30 + list(range(3, 23))
    # In the order of their places alone, 60 calls and more would come before the first short one.
    assert order.index(3) < 8


def test_sizes_fill_a_batch_and_no_small_item_passes_a_large_one():
    batches = []
    batcher = Batcher(lambda items: batches.append(items) or items, 8, size=lambda item: item)
    assert run_all(batcher, [3, 4, 6, 1, 20, 1]) == [3, 4, 6, 1, 20, 1]
    assert batches == [[3, 4], [6, 1], [20], [1]]


def test_a_bad_item_fails_alone():
    good, bad, other = run_all(Batcher(lambda items: [6 // n for n in items]), [2, 0, 3])
    assert (good, type(bad), other) == (3, ZeroDivisionError, 2)


@pytest.mark.parametrize(
    ("fn", "words"),
    [(lambda _: [], "0 results for 1"), (lambda _: next(iter(())), "StopIteration")],
)
def test_a_faulty_function_is_an_error_and_no_hang(fn, words):
    assert words in str(run_all(Batcher(fn), [1])[0])


def test_a_cancelled_item_is_never_computed():
    seen, go = [], threading.Event()

    def slow(items):
        go.wait()
        seen.extend(items)
        return items

    async def main():
        batcher = Batcher(slow, max_batch_size=1)
        tasks = [asyncio.create_task(batcher(name)) for name in "abc"]
        await asyncio.sleep(0.01)
        tasks[1].cancel()
        go.set()
        return await tasks[2]

    assert asyncio.run(main()) == "c" and seen == ["a", "c"]


def test_a_result_may_be_anything():
    error = ValueError()

    async def main():
        batcher = Batcher(lambda items: items)
        return [await batcher(each) for each in (None, error, ())]

    assert asyncio.run(main()) == [None, error, ()]


def test_callers_who_come_straight_back_stay_one_batch():
    sizes = []

    def same(items):
        sizes.append(len(items))
        return items

    async def main():
        batcher = Batcher(same)

        async def caller():
            for number in range(200):
                assert await batcher(number) == number

        await asyncio.gather(*(caller() for _ in range(8)))

    asyncio.run(main())
    assert sum(sizes) == 1600 and sizes.count(8) > 150
