import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from stagemesh import Audio, Image
from stagemesh.limits import MIB
from stagemesh_services.kit import MediaCache, media_cache


class Encoder:
    """An encoding is a number, which is also its size in MiB."""

    def __init__(self):
        self.cache = MediaCache({"media_cache_mib": 10}, lambda value: value * MIB)
        self.runs, self.may_end = [], asyncio.Event()

    async def encode(self, value, error):
        self.runs.append(value)
        await self.may_end.wait()
        if error:
            raise error
        return value

    async def start(self, value, error=None):
        task = asyncio.create_task(self.cache.get(value, partial(self.encode, value, error)))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return task


def test_the_least_recently_used_goes_and_what_is_too_large_drops_nothing():
    async def main():
        encoder = Encoder()
        encoder.may_end.set()
        for value in (3, 4, 3, 5, 11, 11, 3, 5, 4):
            assert await (await encoder.start(value)) == value
        return encoder.runs

    assert asyncio.run(main()) == [3, 4, 5, 11, 11, 4]


def test_encodings_of_next_to_no_size_are_bounded_too():
    cache, runs = MediaCache({"media_cache_mib": 1}, lambda _: 0), []

    async def encode(key):
        runs.append(key)

    async def main():
        for key in [*range(1100), 1099, 0]:
            await cache.get(key, partial(encode, key))

    asyncio.run(main())
    assert runs == [*range(1100), 0]


def test_neither_a_cancel_nor_a_failure_reaches_another_request():
    async def main():
        encoder = Encoder()
        cancelled, waiting = await encoder.start(1), await encoder.start(1)
        failing, retrying = await encoder.start(2, ValueError("no room")), await encoder.start(2)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        encoder.may_end.set()
        assert (await waiting, await retrying) == (1, 2)
        with pytest.raises(ValueError, match="no room"):
            await failing
        return encoder.runs

    assert asyncio.run(main()) == [1, 2, 2]


def test_only_a_few_encodings_outlive_their_requests():
    async def main():
        encoder = Encoder()
        for value in (1, 2, 3, 4):
            (task := await encoder.start(value)).cancel()
            await asyncio.wait([task])
        encoder.may_end.set()
        assert [await (await encoder.start(value)) for value in (1, 2, 3, 4)] == [1, 2, 3, 4]
        return encoder.runs

    assert asyncio.run(main()) == [1, 2, 3, 4, 3, 4]


def test_a_digest_is_of_all_the_content_and_is_taken_once_for_a_request(monkeypatch):
    cache, known, same = Encoder().cache, {}, bytes(8)
    request = SimpleNamespace(kept=lambda *_: known)
    media = [Image(same), Image(bytes(9)), Audio(file=same), Audio(pcm=same, sample_rate=8000)]
    media += [Audio(pcm=same, sample_rate=16_000), Audio(pcm=same, sample_rate=8000, channels=2)]
    digests = asyncio.run(cache.digests(request, [*media, Image(same, "image/png")]))
    assert (len(set(digests)), digests[-1]) == (len(media), digests[0])
    monkeypatch.setattr(media_cache, "_digest", None)
    assert asyncio.run(cache.digests(request, media[:2])) == digests[:2]
    assert len(known) == 2
