"""One gRPC connection: what its calls make gRPC's core hold, and whether its peer is still there.

The core shows no message until it is whole, and its pings wait behind its data. So both are
worked out from the kernel's counts of bytes, a few times a second.
"""

from __future__ import annotations

import asyncio
import time
from typing import Any

from stagemesh.budget import BUDGET, Hold, too_slow
from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import KIB, MAX_MESSAGE_BYTES, MIB, MIN_BYTES_PER_SECOND
from stagemesh.pacing import Turns
from stagemesh.process.sockets import Borrowed, byte_counts, unsent_bytes
from stagemesh.wire.channels import PATIENCE_SECONDS, SILENCE_SECONDS

# What a connection that has shown no token may make us hold.
_STRANGER_BYTES = 4 * MIB
# About what a call costs that admission does not count, and one whose last words cannot leave.
_CALL_BYTES, _STUCK_CALL_BYTES = 32 * KIB, 512 * KIB
# A call's headers on the wire: as a rule, and at most.
_USUAL_HEADERS, _MAX_HEADERS = 256, 16 * KIB
# Frames that are no part of a message: for each one, each second, and in reply to ours.
_MESSAGE_OVERHEAD, _PING_BYTES_PER_SECOND, _MAX_REPLY_BYTES = 64, 128, 64 * KIB
# Less than this, left unexplained, may be calls that were cancelled before we saw them.
_NOTICED_BYTES = 256 * KIB
# More than pings come to.
_DATA_BYTES = 256
# What we have sent may wait in a buffer on the way, and leave it this slowly.
_SLOWEST_BYTES_PER_SECOND = 64 * KIB
# Where the bytes of a first message cannot be seen to come, it has this many client_timeouts.
_BLIND_TIMEOUTS = 20


class CallState:
    __slots__ = (
        "ending_at",
        "is_cancelled",
        "is_link",
        "is_open",
        "is_trusted",
        "mark",
        "task",
        "waited",
    )

    def __init__(self, task: asyncio.Task[Any], is_trusted: bool, is_link: bool) -> None:
        self.task = task
        self.is_trusted = is_trusted
        self.is_link = is_link
        # Whether the client may send more.
        self.is_open = True
        # Seconds of its deadline that it has used, or None once its first message has come.
        self.waited: float | None = 0.0
        # During a read, how many bytes the connection had received before it.
        self.mark: int | None = None
        # Since when nothing has been left to do but send its status.
        self.ending_at: float | None = None
        self.is_cancelled = False

    def fail(self, error: MeshError) -> bool:
        """False if it is too late for that."""
        if self.is_cancelled or self.ending_at is not None:
            return False
        self.is_cancelled = True
        return self.task.cancel(error)


class Connection:
    """`window` is how much a call may be sent that nobody is reading."""

    def __init__(self, window: int) -> None:
        self.calls: set[CallState] = set()
        self.socket: Borrowed | None = None
        self.is_trusted = False
        # It carries a link from another process of the mesh.
        self.is_peer = False
        self.used_at = time.monotonic()
        self.turns = Turns()
        self.received = 0
        # Since the last look: the bytes of whole messages, and the calls that began.
        self.explained = self.begun = 0
        self._window = window
        self._hold = Hold(self._evict)
        self._looked_at = self._sent_at = self.used_at
        self._acked = 0
        # Bytes that the core seems to hold: at most, and beyond doubt.
        self._unread = self._surely_unread = 0
        self._excused_until = self._waited = 0.0
        self._silence = 0.0
        # Seconds that a slow link would still need for what we have sent.
        self._backlog = self._allowance = 0.0
        self._answers_since_data = 0

    def adopt(self, found: Borrowed) -> None:
        if not (self.socket and self.socket.is_same()):
            self.socket, self._acked, self.received = found, 0, 0

    def note_message(self, size: int) -> None:
        self.explained += size + _MESSAGE_OVERHEAD
        if self._hold.size:  # From here on, its call counts it.
            self._hold.shrink(min(size, self._hold.size))

    def remove(self, call: CallState) -> None:
        self.calls.discard(call)
        if call.is_trusted:
            self.used_at = time.monotonic()
        if call.is_open:  # Any part of a message may have gone with it, or be on its way yet.
            self._excused_until = time.monotonic() + BUDGET.client_timeout
        if not self.calls:
            self._unread = self._surely_unread = 0
            self._hold.resize(0)

    @property
    def is_working(self) -> bool:
        return any(
            call.is_trusted and call.waited is None and call.ending_at is None
            for call in self.calls
        )

    @property
    def is_behind(self) -> bool:
        """Whether some of what we wrote may not have reached the client."""
        if self.socket is None or self.is_peer or not self.is_trusted or not self.socket.is_same():
            return False
        if unsent_bytes(self.socket) > _DATA_BYTES:
            return True
        counts = byte_counts(self.socket)
        fresh = counts[0] - self._acked if counts else 0
        backlog = self._backlog - (time.monotonic() - self._looked_at)
        # A ping's answer shows that all before it has been read, but the first may be no answer.
        is_unsure = fresh > _DATA_BYTES or self._answers_since_data < 2
        return is_unsure and max(backlog, 0) + fresh / _SLOWEST_BYTES_PER_SECOND > 2

    def sever(self) -> None:
        if self.socket is not None:
            self.socket.sever()

    def look(self, now: float, step: float, can_count: bool) -> None:
        """`step` is the time since the last round, less any for which this process stood still."""
        elapsed, self._looked_at = now - self._looked_at, now
        # Without counts, a first message is given time as if most of it were earned back.
        earned = step * (1 - 1 / _BLIND_TIMEOUTS)
        if can_count and self.socket and (counts := byte_counts(self.socket)):
            if not self.socket.is_same():
                return
            sent, arrived = counts[0] - self._acked, counts[1] - self.received
            self._acked, self.received = counts
            self._check_life(now, elapsed, step, sent, arrived)
            earned = self._count_unread(now, elapsed, sent, arrived) / MIN_BYTES_PER_SECOND
        if self.socket or not can_count:  # Otherwise they are for the first count, yet to come.
            self.explained = self.begun = 0
        if self.calls and not self.is_peer:
            self._check_calls(now, step, earned)

    def _check_life(self, now: float, elapsed: float, step: float, sent: int, arrived: int) -> None:
        """Our pings make a peer speak every two seconds, unless they wait behind our data."""
        needed = sent / _SLOWEST_BYTES_PER_SECOND
        self._backlog = min(max(self._backlog - elapsed, 0) + needed, PATIENCE_SECONDS)
        if sent > _DATA_BYTES:
            self._sent_at, self._answers_since_data = now, 0
        elif arrived and now > self._sent_at + 1:
            self._answers_since_data += 1
        if arrived or (sent and self.socket and unsent_bytes(self.socket) > _DATA_BYTES):
            self._silence, self._allowance = 0, self._backlog
        else:
            self._silence += step
            self._allowance += needed
        if self._silence > SILENCE_SECONDS + (0 if self.is_peer else self._allowance):
            self.sever()

    def _count_unread(self, now: float, elapsed: float, sent: int, arrived: int) -> int:
        """Returns by how much messages that are not whole have grown."""
        growth = arrived - self.explained - int(elapsed * _PING_BYTES_PER_SECOND)
        growth -= self.begun * _USUAL_HEADERS
        surplus = growth - arrived // 128 - min(sent, _MAX_REPLY_BYTES)
        if self.calls:
            self._unread = max(self._unread + surplus, 0)
            sure = self._surely_unread + surplus - self.begun * _MAX_HEADERS
            self._surely_unread = max(sure, 0) if now > self._excused_until else 0
        return max(growth, 0)

    def _check_calls(self, now: float, step: float, earned: float) -> None:
        timeout, calls = BUDGET.client_timeout, self.calls
        cost = 0
        for call in calls:
            if call.ending_at is not None:
                cost += _STUCK_CALL_BYTES if now > call.ending_at + 1 else 0
                continue
            if call.waited is not None or call.is_link or not call.is_trusted:
                cost += _CALL_BYTES
            if call.waited is not None:
                call.waited = max(call.waited + step - earned, 0)
                if call.waited > timeout:
                    call.fail(too_slow("the call's first message"))
        if earned > step and self.is_trusted:
            self.used_at = now
        if self._unread:
            self._check_reads(step, earned)
        # A status waits for ever behind a message that the client does not read.
        since = now - timeout
        if self._sent_at < since and all((call.ending_at or now) < since for call in calls):
            self.sever()
        if not self.is_trusted and cost > _STRANGER_BYTES:
            return self.sever()  # More of its calls may be waiting in the core.
        try:
            if not self.is_trusted and cost + self._unread > _STRANGER_BYTES:
                most = _STRANGER_BYTES // MIB
                raise exhausted(f"calls that need no token may hold {most} MiB for a connection")
            self._hold.resize(cost + self._unread)
        except MeshError as error:
            self._evict(error)

    def _check_reads(self, step: float, earned: float) -> None:
        """Which of its reads has a message half sent cannot be told, so all of them share it."""
        marks = [call.mark for call in self.calls if call.mark is not None]
        most = min(self.received - min(marks, default=0), len(marks) * MAX_MESSAGE_BYTES)
        self._unread = min(self._unread, most + len(self.calls) * self._window)
        self._surely_unread = min(self._surely_unread, self._unread)
        paused = sum(call.is_open and call.mark is None for call in self.calls)
        if self._surely_unread <= paused * self._window + _NOTICED_BYTES:
            self._waited = 0
            return
        self._waited = max(self._waited + step - earned, 0)
        if self._waited > BUDGET.client_timeout:
            for call in self.calls:
                if call.mark is not None:
                    call.fail(too_slow("a message on this connection"))

    def _evict(self, error: MeshError) -> None:
        self._hold.close()
        self._hold = Hold(self._evict)
        suspects = [call for call in self.calls if call.mark is not None] or self.calls
        if not sum(call.fail(error) for call in suspects):
            self.sever()
