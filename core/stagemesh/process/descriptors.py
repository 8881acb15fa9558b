"""How many connections a process takes, and which go first when there are too many."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterable
from typing import Protocol, TypeVar

# The second is the most that macOS gives.
_WANTED_LIMITS = (65536, 10240)
_MAX_RESERVE = 2048
# For each port, since an idle connection costs memory too.
MAX_IDLE = 2048
# A connection that is new, or has only just been used, is likely to be about to send something.
YOUNG_SECONDS = 0.5
# Of limits.client_timeout. A load balancer has to be the first to close what it may reuse.
UNUSED_TIMEOUTS = 2


class Idle(Protocol):
    # Whether it has ever got past the check of the token.
    is_trusted: bool
    used_at: float


Connection = TypeVar("Connection", bound=Idle)


class Room:
    """The descriptors that connections may have. The rest are for links, workers and files.

    gRPC's core accepts by itself, up to a fixed number, and what it leaves is HTTP's.
    """

    def __init__(self, has_http: bool) -> None:
        limit = raise_limit()
        self.total = limit - min(limit // 4, _MAX_RESERVE)
        self.for_http = self.total // 3 if has_http else 0
        self.for_grpc = self.total - self.for_http
        # How many each port has.
        self.http = self.grpc = 0


def least_useful(idle: Iterable[Connection], count: int) -> list[Connection]:
    return sorted(idle, key=lambda each: (each.is_trusted, each.used_at))[: max(count, 0)]


def raise_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_LIMITS[0]
    for wanted in _WANTED_LIMITS:
        limit = max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard))
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return limit
    return soft
