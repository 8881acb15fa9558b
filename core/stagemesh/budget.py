"""The one account of what clients make this process hold, and of how long they may take.

Each door counts its bytes in a `Hold`. When the process is full, the largest hold pays, so a
client that fills it shuts no modest request out.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from grpc import StatusCode

from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import KIB, MIB, MIN_BYTES_PER_SECOND

# A request need not tell of less, which `max_requests` bounds, so that a token costs nothing here.
# A worker counts its queues in whole units of that size.
UNIT_BITS = 15
UNCOUNTED_BYTES = 1 << UNIT_BITS
# The next piece may be as large as the last, and is not seen until it is whole.
_SLOW_LINK_BYTES_PER_SECOND = 100 * KIB


class Budget:
    """Only the event loop's thread may use it. Until `set_limits`, it counts and refuses none."""

    def __init__(self) -> None:
        self.held = 0
        self.most = float("inf")
        # Growth past this calls `make_room`. It is lower where processes share the limit.
        self.ceiling = self.most
        self.on_ceiling: Callable[[], None] = lambda: None
        self.client_timeout = 60.0
        self.holds: set[Hold] = set()
        # What is only kept in case it is asked for. Each drops its oldest, and says if it had any.
        self.caches: list[Callable[[], bool]] = []

    def set_limits(self, limits: Iterable[Any]) -> None:
        """From the `Limits` of each pipeline in this process. The most generous counts."""
        limits = list(limits)
        self.most = self.ceiling = max(each.max_held_mb for each in limits) * MIB
        self.client_timeout = max(each.client_timeout for each in limits)

    def make_room(self, asking: Hold) -> None:
        while self.held > self.most:
            if not self.drop_cached():
                self.end_largest(asking)
        self.on_ceiling()

    def drop_cached(self) -> bool:
        return any(drop_oldest() for drop_oldest in self.caches)

    def end_largest(self, asking: Hold | None = None) -> None:
        largest = max(self.holds, key=lambda hold: hold.size)
        if asking and largest.size <= asking.size:
            largest = asking
        error = exhausted(
            f"the server holds its limit of {self.most // MIB:.0f} MiB for clients, and this "
            "request holds the most of it (limits.max_held_mb)"
        )
        largest.close()
        if largest is asking:
            raise error
        largest.evict(error)


BUDGET = Budget()


class Hold:
    """The bytes that one request, session or connection makes us hold.

    `evict` must end the owner and drop its bytes. It is called from inside another hold's `grow`.
    Without it, use the hold in a `with`, where an eviction is raised as a MeshError at an `await`.
    """

    __slots__ = ("_task", "evict", "is_closed", "size")

    def __init__(self, evict: Callable[[MeshError], object] | None = None) -> None:
        self.size = 0
        self.is_closed = False
        self._task = None if evict else asyncio.current_task()
        self.evict = evict or self._cancel_task

    def grow(self, size: int) -> None:
        """Raises RESOURCE_EXHAUSTED, and closes the hold, if it is this one that has to go."""
        if size and not self.is_closed:
            BUDGET.holds.add(self)
            self.size += size
            BUDGET.held += size
            if BUDGET.held > BUDGET.ceiling:
                BUDGET.make_room(self)

    def shrink(self, size: int) -> None:
        if not self.is_closed:
            self.size -= size
            BUDGET.held -= size
            if not self.size:
                BUDGET.holds.discard(self)

    def resize(self, size: int) -> None:
        if size > self.size:
            self.grow(size - self.size)
        else:
            self.shrink(self.size - size)

    def resize_or_evict(self, size: int) -> None:
        """For a caller that cannot raise: if this hold has to go, `evict` is told."""
        try:
            self.resize(size)
        except MeshError as error:
            self.evict(error.with_traceback(None))

    def add(self, size: int) -> None:
        """The same, by a difference."""
        self.resize_or_evict(self.size + size)

    def close(self) -> None:
        """Frees all of it. From then on the hold counts nothing."""
        if self.size:
            self.shrink(self.size)
        self.is_closed = True

    def release(self) -> None:
        """Closes it, and lets go of the owner: the two would keep each other until the next GC."""
        self.close()
        self.evict = id

    def _cancel_task(self, error: MeshError) -> None:
        if self._task is not None:
            self._task.cancel(error)

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close()
        reason = error.args[0] if isinstance(error, asyncio.CancelledError) and error.args else None
        # A cancelled task keeps its frames, and they this hold, so it would wait for a collection.
        task, self._task = self._task, None
        if isinstance(reason, MeshError) and task is not None:
            task.uncancel()
            del task  # The error's traceback keeps this frame.
            raise reason from None


@contextlib.asynccontextmanager
async def steadily(what: str) -> AsyncIterator[Callable[[int], None]]:
    """The deadline of a transfer from a client. Tell the function of the bytes that come.

    The client has `client_timeout` in hand, and bytes earn it back, so a trickle runs out too.
    Then the block raises DEADLINE_EXCEEDED, which names `what`.
    """
    now, seconds = asyncio.get_running_loop().time, BUDGET.client_timeout
    timeout = asyncio.timeout(seconds)

    def moved(size: int) -> None:
        if (due := timeout.when()) is not None and not timeout.expired():
            latest = now() + seconds + size / _SLOW_LINK_BYTES_PER_SECOND
            timeout.reschedule(min(due + size / MIN_BYTES_PER_SECOND, latest))

    try:
        async with timeout:
            yield moved
    except TimeoutError:
        if not timeout.expired():
            raise
        raise too_slow(what) from None


def too_slow(what: str) -> MeshError:
    message = (
        f"{what} stopped for {BUDGET.client_timeout:g} s, or came at under "
        f"{MIN_BYTES_PER_SECOND // KIB} KiB a second (limits.client_timeout)"
    )
    return MeshError(StatusCode.DEADLINE_EXCEEDED, message)


def read_nothing(seconds: float) -> MeshError:
    message = f"the client read nothing for {seconds:g} s (limits.stall_timeout)"
    return MeshError(StatusCode.DEADLINE_EXCEEDED, message)
