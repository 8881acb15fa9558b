"""Which replicas each stage has, and which of them gets the next request."""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from collections.abc import Iterable, Sequence

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.pipeline.spec import Pipeline
from stagemesh.v1.stage_pb2 import StatusResponse
from stagemesh.wire.channels import join_address, split_address
from stagemesh.wire.security import Security
from stagemesh_coordinator.recording import Recorder
from stagemesh_coordinator.replicas.replica import Replica

log = logging.getLogger(__name__)

_DNS_SECONDS = 2
_SHUN_SECONDS = 5
_REMIND_SECONDS = 10
_PREFERRED_SLACK = 4

# The replica that each stage last used for one caller.
Affinity = dict[str, Replica]


class Membership:
    """The replicas of one pipeline. `label` is its name where it has to be told from others."""

    def __init__(self, pipeline: Pipeline, security: Security, label: str = "") -> None:
        self.replicas: dict[str, list[Replica]] = {name: [] for name in pipeline.stages}
        # What each stage last declared, which is kept while it is down.
        self.declared: dict[str, StatusResponse] = {}
        # Standalone stages that this deployment does not have, and so does not report as down.
        self.left_out: set[str] = set()
        self.pipeline = pipeline
        self.security = security
        self.label = label
        self.recorder = Recorder(label)
        self._changed = asyncio.Event()
        self.unresolved: dict[str, str] = {}
        # Why a standalone stage is not running, where nobody is trying to start it.
        self.absent: dict[str, str] = {}
        self._has_calls = False

    def title(self, stage: str) -> str:
        """What logs call a stage."""
        return f"{self.label}/{stage}" if self.label else stage

    def add(self, stage: str, address: str, name: str) -> Replica:
        """`name` is the HOST:PORT that resolved to `address`."""
        host, title = split_address(name)[0], self.title(stage)
        replica = Replica(
            self.pipeline, self.security, stage, address, host, title, self.recorder, self._note
        )
        self.replicas[stage].append(replica)

        def forget(_: object) -> None:
            self.replicas[stage].remove(replica)
            self._keep_for_calls(stage)
            self._changed.set()

        replica.task.add_done_callback(forget)
        return replica

    def _note(self, replica: Replica) -> None:
        if replica.state == "ready":
            self.declared[replica.stage] = replica.status
            self.absent.pop(replica.stage, None)
        self._keep_for_calls(replica.stage)
        self._changed.set()

    def note_calls(self, has_calls: bool) -> None:
        """While live calls are open, a stage's last replicas are not let go when they drain."""
        if has_calls != self._has_calls:
            self._has_calls = has_calls
            for stage in self.replicas:
                self._keep_for_calls(stage)

    def _keep_for_calls(self, stage: str) -> None:
        # A replica that we started is replaced only once it has exited, so it is not held up.
        is_wanted = self._has_calls and bool(self.pipeline.stages[stage].addresses)
        is_needed = is_wanted and not self.is_ready(stage)
        for replica in self.replicas[stage]:
            replica.keep(is_needed)

    def is_ready(self, stage: str) -> bool:
        return any(replica.state == "ready" for replica in self.replicas[stage])

    def pick(self, stage: str, preferred: Replica | None = None, is_live: bool = False) -> Replica:
        """The ready replica with the fewest requests in flight. Ties take turns.

        `preferred` has the caller's prefix in its cache, and wins unless it is much busier.
        A live call's request falls back on a replica that drains.
        """
        replicas = self.replicas[stage]
        ready = [replica for replica in replicas if replica.state == "ready"]
        if not ready and is_live:
            ready = [replica for replica in replicas if replica.is_kept]
        if not ready:
            message = f"no replica is ready ({self._why_not_ready(stage)})"
            raise MeshError(StatusCode.UNAVAILABLE, message, stage)
        if len(ready) == 1:
            return ready[0]
        # A neighbour may find a replica gone a few seconds before our own link does.
        lately = time.monotonic() - _SHUN_SECONDS
        chosen = min(ready, key=lambda replica: (replica.failed_at > lately, replica.load()))
        most = 2 * chosen.load() + _PREFERRED_SLACK
        if preferred in ready and preferred.failed_at <= lately and preferred.load() <= most:
            return preferred
        replicas.remove(chosen)
        replicas.append(chosen)
        return chosen

    def missing(self, at_least: dict[str, int] | None = None) -> list[str]:
        """The stages with no ready replica, or with fewer than `at_least` asks for.

        A standalone stage counts only if `at_least` names it, and it has not been given up.
        """
        wanted = dict.fromkeys(self.pipeline.graph_stages, 1) | (at_least or {})
        return [
            name
            for name, count in wanted.items()
            if name not in self.absent
            and sum(replica.state == "ready" for replica in self.replicas[name]) < count
        ]

    def do_without(self, stage: str, why: str) -> None:
        """Gives up a standalone stage. The log and its requests are told why."""
        log.warning("serving without %s: %s", self.title(stage), why)
        self.absent[stage] = why
        self._changed.set()

    async def changed(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def wait_until_ready(self, at_least: dict[str, int]) -> None:
        """Says whom it is waiting for, from time to time."""
        reminder = asyncio.create_task(self._remind(at_least))
        try:
            while self.missing(at_least):
                await self.changed()
        finally:
            reminder.cancel()

    async def _remind(self, at_least: dict[str, int]) -> None:
        await asyncio.sleep(2)
        while True:
            missing = self.missing(at_least)
            names = (f"{self.title(name)} ({self._why_not_ready(name)})" for name in missing)
            log.info("waiting for %s", ", ".join(names))
            await asyncio.sleep(_REMIND_SECONDS)

    def _why_not_ready(self, stage: str) -> str:
        reasons = [
            f"{each.address} is {each.state}" + (f": {each.detail}" if each.detail else "")
            for each in self.replicas[stage]
        ]
        otherwise = self.unresolved.get(stage, "starting")
        return self.absent.get(stage) or "; ".join(reasons[:3]) or otherwise

    async def report_outages(self) -> None:
        """Never returns. Says why a standalone stage is down, since nothing waits for it."""
        standalone = self.pipeline.stages.keys() - self.pipeline.graph_stages.keys()
        said: list[str] = []
        while True:
            await asyncio.sleep(_DNS_SECONDS)
            down = [
                name for name in self.missing(dict.fromkeys(standalone, 1)) if name in standalone
            ]
            for name in down:
                if name not in said:
                    log.warning("%s is not ready: %s", self.title(name), self._why_not_ready(name))
            said = down

    async def follow(self, stage: str, names: Sequence[str]) -> None:
        """Keeps a replica for every address that the names resolve to."""
        members: dict[str, Replica] = {}
        known: dict[str, set[str]] = {}
        while True:
            for name in names:
                try:
                    known[name] = await _resolve(name)
                except (OSError, UnicodeError) as error:
                    # The last answer stands: DNS that is down is no reason to drop a replica.
                    self.unresolved[stage] = f"{name} does not resolve: {error}"
            addresses = {address: name for name, found in known.items() for address in found}
            for address in members.keys() - addresses.keys():
                members.pop(address).retire()
            for address in sorted(addresses.keys() - members.keys()):
                members[address] = self.add(stage, address, addresses[address])
            await asyncio.sleep(_DNS_SECONDS)

    def all(self) -> Iterable[Replica]:
        return [replica for replicas in self.replicas.values() for replica in replicas]

    async def close(self) -> None:
        tasks = [replica.task for replica in self.all()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _resolve(name: str) -> set[str]:
    host, port = split_address(name)
    found = await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    # One family only, or a host that has both would count as two replicas.
    found = [each for each in found if each[0] == socket.AF_INET] or found
    return {join_address(str(each[4][0]), port) for each in found}
