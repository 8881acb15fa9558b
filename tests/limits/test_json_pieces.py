"""JSON and base64 that are taken in pieces give what the standard library gives for the whole."""

import asyncio
import base64
import json
import random
import threading
import time
import tracemalloc
from functools import partial

import pytest

from stagemesh_coordinator.tasks import bulk, data_urls, json_limits, json_text
from stagemesh_coordinator.tasks.errors import ApiError

LEAVES = (0, -1.5e3, True, None, "", "a", '"', "\\", '\\"],{', "é😀", "x" * 40, [], {})


def some_value(rng, depth=0):
    if depth > 4 or rng.random() < 0.15 * depth:
        return rng.choice(LEAVES)
    items = [some_value(rng, depth + 1) for _ in range(rng.randrange(1, 5))]
    return items if rng.random() < 0.5 else {str(rng.choice(LEAVES)): each for each in items}


def counted(value):
    """Its leaves, and its strings, names, arrays and objects."""
    if not isinstance(value, list | dict):
        return 1, isinstance(value, str)
    is_object = isinstance(value, dict)
    inner = [counted(each) for each in (value.values() if is_object else value)]
    return sum(a for a, _ in inner) or 1, 1 + is_object * len(value) + sum(b for _, b in inner)


def result_of(function, *args):
    try:
        return function(*args)
    except (ValueError, ApiError):
        return "refused"


@pytest.mark.parametrize("window", [1, 7, 64])
def test_json_in_pieces(window, monkeypatch):
    monkeypatch.setattr(json_limits, "WINDOW", window)
    monkeypatch.setattr(json_text, "_FEW_VALUES", 0)
    monkeypatch.setattr(json_text, "_BATCH", 3)
    monkeypatch.setattr(json_text, "_LONG_TEXT", window)
    monkeypatch.setattr(bulk, "_SMALL_BYTES", 20 * window)
    rng = random.Random(window)
    for _ in range(30):
        value = some_value(rng)
        assert json_text.write_json(value) == json.dumps(value)
        assert json_text.json_bytes(value) == json.dumps(value).encode()
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        count = json_limits.check_json(text + " " * window, "it")
        assert (count.values, count.objects) == counted(value)
        assert json.dumps(json_text.parse_json(text, count)) == json.dumps(value)
        text = json.dumps(value, ensure_ascii=False)
        for _ in range(8):
            at = rng.randrange(len(text))
            broken = text[:at] + rng.choice(["", *',]}[{:" ']) + text[at + rng.randrange(2) :]
            assert result_of(json_text.parse_json, broken, count) == result_of(json.loads, broken)


def test_the_end_of_a_long_string_is_not_sought_again_for_each_window():
    class Text(str):
        searched = 0

        def find(self, what, start):
            self.searched += (end := super().find(what, start)) - start
            return end

    text = Text(json.dumps(["a" * 100 * json_limits.WINDOW + '"']))
    assert json_limits.check_json(text, "it") == json_limits.Count(values=1, objects=2)
    assert text.searched < len(text)


def test_half_a_character_is_replaced_among_many_values():
    text = json.dumps({"\ud83d": [0] * 20_000 + ["\ud83d", "a" * 20_000 + "\ud83d😀"]})
    assert json_text.parse_json(text)["\ufffd"][-2:] == ["\ufffd", "a" * 20_000 + "\ufffd😀"]


@pytest.mark.parametrize("item", ["[]", "{}", "1.5", '"ab"', '{"a":[1000]}', "[[[[0]]]]"])
def test_values_are_charged_about_what_they_take(item):
    text = "[" + ",".join([item] * 10_000) + "]"
    tracemalloc.start()
    value = json.loads(text)
    real = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for charged in (len(text) + json_limits.check_json(text, "it").size, bulk.size_of(value)):
        assert 0.9 * real < charged < 3 * real


def test_base64_in_pieces(monkeypatch):
    rng = random.Random(0)
    for _ in range(500):
        letters = list(base64.b64encode(rng.randbytes(rng.randrange(30))).decode())
        for _ in range(rng.randrange(3)):
            letters.insert(rng.randrange(len(letters) + 1), rng.choice(["\n", "=", "AA==", "_"]))
        results = []
        for piece in (1000, 5):
            monkeypatch.setattr(data_urls, "_PIECE", piece)
            results.append(result_of(data_urls.from_base64, "".join(letters), "it"))
        # Only the whole forgives more padding than is needed.
        assert results[1] == results[0] or "===" in "".join(letters).replace("\n", "")


def test_long_work_leaves_the_loop_free_and_stops_with_its_request():
    has_begun, has_ended = threading.Event(), threading.Event()

    def work():
        try:
            while True:
                has_begun.set()
        finally:
            has_ended.set()

    async def run():
        task = asyncio.create_task(bulk.gently(work, [0] * 100_000))
        while not has_begun.is_set():
            await asyncio.sleep(0.001)
        task.cancel()

    asyncio.run(run())
    assert has_ended.wait(30)


def test_short_jobs_run_one_after_another_also_beside_a_long_one():
    steps = []

    def work(number, seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            note(number)

    def note(number):
        if number and steps[-1:] != [number]:
            steps.append(number)

    async def run():
        long = asyncio.create_task(bulk.on_thread(partial(work, 0, 60)))
        await asyncio.sleep(0)
        await asyncio.gather(*(bulk.on_thread(partial(work, n, 0.005)) for n in range(1, 9)))
        assert long.cancel()

    asyncio.run(run())
    assert sorted(steps) == list(range(1, 9))
