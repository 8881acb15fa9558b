"""The soak's course: an upgrade under load, and then parts full of faults."""

import asyncio
import itertools
import re
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from benchmarks.soak import calls
from benchmarks.soak.fleet import DEADLINE_SECONDS, running, usage
from benchmarks.soak.nuisances import NUISANCES
from benchmarks.soak.requests import Requests

# Short, so that stalled clients reach their deadlines many times in a run.
_LIMITS = {"client_timeout": 5, "stall_timeout": 15, "max_held_mb": 512}
_LANES, _CALLERS = 32, 4
# Each with the least that counts. Our own idle client's shared stream is charged 32 KiB.
_GAUGES = {
    "stagemesh_requests_in_flight": 1,
    "stagemesh_live_sessions": 1,
    "stagemesh_held_bytes": 33 * 1024,
}
# Outcomes that the client chose, or that it wanted.
HARMLESS = {"whole", "cancelled", "interrupted", "hung up", "vanished", "dealt with"}


@dataclass
class Result:
    # Each is a Counter of outcomes by door.
    upgrade: dict = field(default_factory=lambda: defaultdict(Counter))
    faults: dict = field(default_factory=lambda: defaultdict(Counter))
    # By process: before the faults, and after each part.
    usage: dict = field(default_factory=lambda: defaultdict(list))
    left: Counter = field(default_factory=Counter)
    kills: int = 0
    freezes: int = 0


async def _load(fleet, numbers, outcomes, nuisances=()):
    """A request for each of `numbers`, with live calls and nuisances for as long as they last."""
    requests, is_over = Requests(fleet), False

    def note(door, outcome):
        outcomes[door][outcome] += 1

    def while_on(items):
        return itertools.takewhile(lambda _: not is_over, items)

    async def lane():
        nonlocal is_over
        for number in numbers:
            note(*await requests.random(number))
        is_over = True

    async def bother():
        for nuisance in while_on(nuisances):
            try:
                await asyncio.wait_for(nuisance(fleet.front), DEADLINE_SECONDS)
                note(nuisance.__name__, "dealt with")
            except (TimeoutError, AssertionError) as error:
                note(nuisance.__name__, "hung" if isinstance(error, TimeoutError) else "wrong")

    turns = itertools.count(time.monotonic_ns())
    try:
        await asyncio.gather(
            *(lane() for _ in range(_LANES)),
            *(
                calls.keep_calling(fleet, requests.http, while_on(turns), note)
                for _ in range(_CALLERS)
            ),
            bother(),
        )
    finally:
        await requests.close()


async def _settle(fleet, result, spared, rest):
    """Uses every link once more, leaves the mesh alone, and notes what it still holds."""
    await asyncio.sleep(0.2)  # For the last one that was killed to die.
    fleet.restart_the_dead()
    await fleet.ready()
    await _load(fleet, iter(range(500)), defaultdict(Counter))
    await asyncio.sleep(rest)
    for name, pid in spared.items():
        result.usage[name].append(usage(pid))
    for name, replicas in (await fleet.front.replicas()).items():
        result.left[f"requests in {name}"] += sum(each.active_requests for each in replicas)
    requests = Requests(fleet)
    async with requests.http.get(f"http://{fleet.front.http}/metrics") as response:
        text = await response.text()
    await requests.close()
    for name, unit in _GAUGES.items():
        result.left[name] += float(re.search(rf"\n{name} (\S+)", text)[1]) // unit


async def soak(requests, parts, harm_every, freeze_seconds, rest, nuisances=NUISANCES):
    """`requests` are sent among faults, after those that the upgrade takes."""
    result = Result()
    with tempfile.TemporaryDirectory() as folder:
        async with running(folder, 2, _LIMITS) as fleet:
            upgrading = asyncio.create_task(fleet.upgrade())
            numbers = itertools.takewhile(lambda _: not upgrading.done(), itertools.count())
            await asyncio.gather(upgrading, _load(fleet, numbers, result.upgrade))
            spared, nuisances = await fleet.spared(), itertools.cycle(nuisances)
            await _settle(fleet, result, spared, rest)
            for part in range(parts):
                harm = asyncio.create_task(fleet.harm(spared.values(), harm_every, freeze_seconds))
                await _load(fleet, iter(range(part, requests, parts)), result.faults, nuisances)
                harm.cancel()
                await _settle(fleet, result, spared, rest)
            result.kills, result.freezes = fleet.kills, fleet.freezes
    return result
