"""Starts this machine's workers, and starts them again when they die or their code changes."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import logging
import math
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.pipeline.placement.devices import Placement, place_served
from stagemesh.process import prompt
from stagemesh.process.children import WORKER_MODULE, Child, describe_exit
from stagemesh.right_of_way import new_board
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.replicas.sources import Sources

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30
_EXIT_SECONDS = 12
_POLL_SECONDS = 0.2
# How long a pipeline that is otherwise ready waits for its standalone stages.
_STANDALONE_SECONDS = 20
_MAX_EVENT_BYTES = 1 << 20
# Read at a time. A worker sends three in its life.
_MAX_EVENTS = 64


class Supervisor:
    def __init__(
        self, memberships: Sequence[Membership], grace: float, reload: bool, starts_workers: bool
    ) -> None:
        pipelines = [each.pipeline for each in memberships]
        self._placements = (
            place_served(pipelines) if starts_workers else {each.name: {} for each in pipelines}
        )
        for membership in () if starts_workers else memberships:
            for name, stage in membership.pipeline.stages.items():
                if not stage.addresses:
                    hint = f"--set stages.{name}.address=HOST:PORT"
                    membership.left_out.add(name)
                    membership.do_without(name, f"it has no address; give it one with {hint}")
        self._memberships = memberships
        # Until its pipeline is here a worker's death stops the launch; afterwards it is restarted.
        self._launched: set[Membership] = set()
        self._grace = grace
        self._reload = reload
        self._loading_on: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._children: set[Child] = set()
        self._seats = _seats(p for by in self._placements.values() for e in by.values() for p in e)

    async def run(self) -> None:
        """Never returns. Raises MeshError when a stage in a graph fails during the launch."""
        replicas = [
            (membership, name, placement)
            for membership in self._memberships
            for name, placements in self._placements[membership.pipeline.name].items()
            for placement in placements
        ]
        # vLLM loads first: it needs its whole share free, and the rest make do with what they find.
        replicas.sort(key=lambda replica: replica[2].engine != "vllm")
        await first_of(asyncio.Event().wait(), *(self._keep_running(*each) for each in replicas))

    async def launched(self, membership: Membership) -> None:
        """Returns once each stage of the pipeline is ready, with all the replicas started here.

        A standalone stage may have failed instead, or still be loading.
        """
        placements = self._placements[membership.pipeline.name]
        counts = {name: len(each) for name, each in placements.items()}
        in_graph = {
            name: counts[name] for name in counts if name in membership.pipeline.graph_stages
        }
        await membership.wait_until_ready(in_graph)
        await first_of(membership.wait_until_ready(counts), timeout=_STANDALONE_SECONDS)
        self._launched.add(membership)

    async def _keep_running(self, membership: Membership, name: str, placement: Placement) -> None:
        delay, title = 0.25, membership.title(name)
        standalone, has_loaded = membership.pipeline.stages[name].standalone, False
        while True:
            started = time.monotonic()
            try:
                sources = Sources(membership.pipeline, name) if self._reload else None
                why, loaded = await self._run_worker(membership, name, placement, sources)
            except Exception as error:  # Such as a lack of descriptors or memory, which may pass.
                sources, why, loaded = None, f"its process could not be run: {error!r}", False
            has_loaded |= loaded
            if standalone and not has_loaded:
                membership.do_without(name, f"it failed to load: {why or 'it was stopped'}")
                if not sources:  # What would have stopped the launch is not worth repeating.
                    await asyncio.Event().wait()
            if sources and not loaded and not sources.changed():
                log.error("%s failed to load, and waits for the next save: %s", title, why)
                while not sources.changed():
                    await asyncio.sleep(_POLL_SECONDS)
            if sources and sources.changed():
                continue
            if membership not in self._launched and not standalone:
                where = membership.label and f" in the pipeline '{membership.label}'"
                message = f"it failed to load{where}: {why}"
                raise MeshError(StatusCode.FAILED_PRECONDITION, message, name)
            steady = time.monotonic() - started > 2 * _MAX_BACKOFF_SECONDS
            delay = 0.25 if steady or why is None else min(delay * 2, _MAX_BACKOFF_SECONDS)
            log.warning("restarting %s in %.1f s: %s", title, delay, why or "it was stopped")
            await asyncio.sleep(delay)

    async def _run_worker(
        self, membership: Membership, name: str, placement: Placement, sources: Sources | None
    ) -> tuple[str | None, bool]:
        """Returns what went wrong, or None after a clean exit, and whether it had loaded."""
        pipeline, title = membership.pipeline, membership.title(name)
        # Longer than a worker that has been let go takes to close.
        patience = max(pipeline.limits.stall_timeout, _EXIT_SECONDS)
        settings = {
            "stage": name,
            "title": title,
            "placement": placement.settings(),
            "seat": (seat := self._seats.get(id(placement))),
            "listen": "127.0.0.1:0",
            "http": "127.0.0.1:0",
            "grace": self._grace,
            "security": dataclasses.asdict(membership.security),
        }
        replica = error = None
        loaded, kill_at = False, math.inf
        async with contextlib.AsyncExitStack() as gpus:
            # One after another on a GPU, since an engine sizes its cache by the memory it finds.
            for gpu in sorted(filter(None, placement.env["CUDA_VISIBLE_DEVICES"].split(","))):
                await gpus.enter_async_context(self._loading_on[gpu])
            child = Child(WORKER_MODULE, title, pipeline, settings, placement.env, (seat or ())[:1])
            self._children.add(child)
            answered_at = time.monotonic()
            try:
                async for event in _events(child):
                    if replica is None and isinstance(address := event.get("address"), str):
                        replica = membership.add(name, address, address)
                    if "loaded" in event:
                        loaded = True
                        await gpus.aclose()
                    error = event.get("error", error)
                    if sources and kill_at == math.inf and (file := sources.changed()):
                        log.info("reloading %s: %s changed", title, file)
                        child.process.terminate()
                        kill_at = time.monotonic() + self._grace + _EXIT_SECONDS
                    is_silent = replica is not None and replica.state == "unreachable"
                    if not is_silent or membership not in self._launched or prompt.is_open():
                        answered_at = time.monotonic()
                    if time.monotonic() > min(answered_at + patience, kill_at):
                        log.warning("killing %s, which has stopped answering", title)
                        child.process.kill()
            except Exception as fault:
                error = f"its process could not be followed: {fault!r}"
        self._children.remove(child)
        status = child.reap()
        if replica is not None:
            replica.retire()
        return error or (describe_exit(status) if status else None), loaded

    async def stop(self) -> None:
        """Call it after cancelling `run`."""
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline and any(c.process.poll() is None for c in self._children):
            await asyncio.sleep(0.01)
        while self._children:
            self._children.pop().reap()
        for board in {board for board, _ in self._seats.values()}:
            os.close(board)
        self._seats.clear()


def _seats(placements: Iterable[Placement]) -> dict[int, tuple[int, int]]:
    """By the id of each placement that shares its first GPU: that GPU's board, and a seat on it."""
    by_gpu: dict[str, list[Placement]] = defaultdict(list)
    for each in placements:
        if each.device == "cuda":
            by_gpu[each.env["CUDA_VISIBLE_DEVICES"].partition(",")[0]].append(each)
    boards = [(new_board(len(sharing)), sharing) for sharing in by_gpu.values() if sharing[1:]]
    return {id(e): (board, at) for board, sharing in boards for at, e in enumerate(sharing)}


async def _events(child: Child) -> AsyncIterator[dict[str, str]]:
    """The child's events until it exits, with empty ones in between to pass the time.

    The pipe's end would not tell of the exit: processes that the child forked hold it open too.
    """
    pipe, pending = child.events.fileno(), b""
    os.set_blocking(pipe, False)
    interval = 0.01
    while True:
        exited = child.process.poll() is not None
        lines: list[bytes] = []
        with contextlib.suppress(BlockingIOError):
            *lines, pending = (pending + os.read(pipe, _MAX_EVENT_BYTES)).split(b"\n")
        pending = pending[-_MAX_EVENT_BYTES:]
        for event in [*filter(None, map(_event, lines[-_MAX_EVENTS:]))] or [{}]:
            yield event
        if exited:
            return
        interval = _POLL_SECONDS if lines else interval
        await asyncio.sleep(interval)


def _event(line: bytes) -> dict[str, str]:
    """Empty for anything else: a stage's code can write to any descriptor of its worker."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return event if isinstance(event, dict) else {}
