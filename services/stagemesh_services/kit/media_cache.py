"""What an encoder has made of the media that it has seen, for all requests."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, ClassVar, Generic, TypeVar

from stagemesh import Audio, Param, Request
from stagemesh.limits import MIB
from stagemesh.media import Medium, kind_of

Encoded = TypeVar("Encoded")

# A cancelled request is often sent again at once, so its encoding goes on, if few are running.
_MOST_UNWANTED = 2
# About what an entry takes beside its encoding, which may be a few bytes.
_ENTRY_BYTES = 1024


@dataclass
class _Work:
    task: asyncio.Future[Any]
    waiters: int = 0


class MediaCache(Generic[Encoded]):
    """Keeps the most recently used encodings. `size` gives the bytes of one."""

    args: ClassVar[dict[str, Param]] = {
        "media_cache_mib": Param(int, 256, "The most memory for encoded media.", minimum=0),
    }

    def __init__(self, args: Mapping[str, Any], size: Callable[[Encoded], int]) -> None:
        self._limit, self._used = args["media_cache_mib"] * MIB, 0
        self._size = lambda encoded: size(encoded) + _ENTRY_BYTES
        self._kept: OrderedDict[Hashable, Encoded] = OrderedDict()
        self._running: dict[Hashable, _Work] = {}

    async def digests(self, request: Request, media: Sequence[Medium]) -> list[bytes]:
        """Of their content. Those that the request's last call had are not read again."""
        # Each entry holds its medium, so that no other can come to have that id.
        known: dict[int, tuple[Medium, bytes]] = request.kept(self, dict)
        wanted = {id(medium): medium for medium in media}
        for gone in known.keys() - wanted.keys():
            del known[gone]
        if new := {at: medium for at, medium in wanted.items() if at not in known}:
            known |= await asyncio.to_thread(lambda: {at: (m, _digest(m)) for at, m in new.items()})
        return [known[id(medium)][1] for medium in media]

    async def get(
        self, key: Hashable, encode: Callable[[], Awaitable[Encoded]], lingers: bool = True
    ) -> Encoded:
        """What `encode` gives, or gave. `key` is a digest, with any setting that changes that.

        Work as long as a video's should not `linger`: it then stops once nobody waits for it.
        """
        while key not in self._kept:
            if is_own := key not in self._running:
                self._running[key] = _Work(asyncio.ensure_future(encode()))
                self._running[key].task.add_done_callback(partial(self._finish, key))
            task = await self._wait(self._running[key], lingers)
            # Another request's failure may be its own fault, such as a context with no room left.
            if is_own or _has_succeeded(task):
                return task.result()
        self._kept.move_to_end(key)
        return self._kept[key]

    async def _wait(self, work: _Work, lingers: bool) -> asyncio.Future[Any]:
        work.waiters += 1
        try:
            await asyncio.wait([work.task])  # which leaves it running if this is cancelled
        finally:
            work.waiters -= 1
            if not work.waiters and (not lingers or len(self._running) > _MOST_UNWANTED):
                work.task.cancel()
        return work.task

    def _finish(self, key: Hashable, task: asyncio.Future[Encoded]) -> None:
        del self._running[key]
        if not _has_succeeded(task) or (size := self._size(task.result())) > self._limit:
            return
        self._kept[key] = task.result()
        self._used += size
        while self._used > self._limit:
            self._used -= self._size(self._kept.popitem(last=False)[1])


def _has_succeeded(task: asyncio.Future[Any]) -> bool:
    return not task.cancelled() and task.exception() is None


def _digest(medium: Medium) -> bytes:
    if isinstance(medium, Audio):
        form = f"audio {medium.sample_rate} {medium.channels} {len(medium.file)}"
        contents = [medium.file, medium.pcm]
    else:
        form, contents = kind_of(medium), [medium.data]
    digest = sha256(f"{form}:".encode())
    for content in contents:
        digest.update(content)
    return digest.digest()
