"""The processes of a mesh, started, killed, frozen and upgraded as a cluster would."""

import asyncio
import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.relay.processes import free_ports, send_signal, status

from stagemesh import AsyncClient, MeshError

# Far above any honest wait, so whatever reaches it has hung.
DEADLINE_SECONDS = 90
_DESCRIPTORS = 1024
_CHANGING = {"answer": "Answer", "say": "Say"}


def _addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


class Process:
    def __init__(self, *arguments):
        self._command = [sys.executable, "-m", "stagemesh_coordinator", *map(str, arguments)]
        self.start()

    def start(self):
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
        self.popen = subprocess.Popen([*self._command, "--grace", "60"], env=environment)
        self.pid = self.popen.pid
        resource.prlimit(self.pid, resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))

    async def stop(self):
        self.popen.terminate()
        await asyncio.to_thread(self.popen.wait, DEADLINE_SECONDS)


class Version:
    """A coordinator, which starts the detector, and the stages that an upgrade changes."""

    def __init__(self, folder, number, hearing, limits):
        self.grpc, self.http, *free = _addresses(2 + len(_CHANGING) * len(hearing))
        uses = "benchmarks.soak.stages:"
        stages = {
            "hear": {"uses": uses + "hear", "address": hearing, "output": "text"},
            "answer": {"output": {"type": "text", "only": ["text"]}},
            "say": {"output": "audio"},
            "detect": {"uses": "detector", "devices": "cpu", "output": "data", "standalone": True},
        }
        stages["detect"]["replicas"] = len(hearing)
        for name, code in _CHANGING.items():
            addresses = [free.pop() for _ in hearing]
            stages[name] |= {"uses": uses + code, "args": {"version": number}, "address": addresses}
        edges = [
            {"from": "input", "to": "hear", "only": ["audio"]},
            {"from": "input", "to": "answer", "only": ["text", "messages", "data"]},
            {"from": "hear", "to": "answer"},
            {"from": "answer", "to": "say"},
        ]
        self.path = folder / f"version{number}.yaml"
        document = {"name": "soak", "stages": stages, "edges": edges, "limits": limits}
        self.path.write_text(json.dumps(document))
        self.workers = [
            Process("stage", self.path, name, "--listen", address)
            for name in _CHANGING
            for address in stages[name]["address"]
        ]
        self.coordinator = Process("serve", self.path, "--listen", self.grpc, "--http", self.http)
        self.client = AsyncClient(self.grpc)

    async def replicas(self):
        """The ready ones, by stage."""
        try:
            stages = (await self.client.describe()).stages
        except MeshError:
            return {}
        return {s.name: [each for each in s.replicas if each.state == "ready"] for s in stages}


class Fleet:
    """Clients call `self.front`, which stands for a load balancer."""

    def __init__(self, folder, replicas, limits):
        self._folder, self._limits, self._addresses = folder, limits, _addresses(replicas)
        self.front = Version(folder, 1, self._addresses, limits)
        self._versions = [self.front]
        self._hearing = [
            Process("stage", self.front.path, "hear", "--listen", each) for each in self._addresses
        ]
        self.kills = self.freezes = 0

    async def ready(self, version=None):
        version, deadline = version or self.front, time.monotonic() + DEADLINE_SECONDS
        while set(map(len, (await version.replicas()).values())) != {len(self._addresses)}:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the mesh is not whole: {await version.replicas()}")
            await asyncio.sleep(0.1)

    async def upgrade(self):
        """Changes two neighbouring stages, and the coordinator."""
        old = self.front
        new = Version(self._folder, len(self._versions) + 1, self._addresses, self._limits)
        self._versions.append(new)
        await self.ready(new)
        self.front = new
        await asyncio.sleep(2)  # As a pod waits for its endpoint to go.
        await old.coordinator.stop()
        await asyncio.gather(*(each.stop() for each in old.workers))

    async def spared(self):
        """The coordinator and a replica of each stage, which live long enough to show a leak."""
        replicas = await self.front.replicas()
        pids = {name: each[0].pid for name, each in replicas.items()}
        return {"coordinator": self.front.coordinator.pid, **pids}

    async def harm(self, spared, every, freeze_seconds):
        """Kills workers until it is cancelled. Every fifth is frozen for a while instead."""
        while True:
            await asyncio.sleep(every)
            self.restart_the_dead()
            replicas = (await self.front.replicas()).values()
            if not (pids := [r.pid for each in replicas for r in each if r.pid not in spared]):
                continue
            victim = [random.choice(pids)]
            if (self.kills + self.freezes) % 5 != 1:
                self.kills += 1
                send_signal(victim, signal.SIGKILL)
                continue
            self.freezes += 1
            send_signal(victim, signal.SIGSTOP)
            try:
                await asyncio.sleep(freeze_seconds[self.freezes % len(freeze_seconds)])
            finally:
                send_signal(victim, signal.SIGCONT)

    def restart_the_dead(self):
        for each in (*self._hearing, *self.front.workers):
            if each.popen.poll() is not None:
                each.start()

    async def close(self):
        for version in self._versions:
            await version.client.close()
        others = (each for v in self._versions for each in (v.coordinator, *v.workers))
        for each in (*self._hearing, *others):
            each.popen.kill()
            each.popen.wait()


@contextlib.asynccontextmanager
async def running(folder, replicas, limits):
    fleet = Fleet(Path(folder), replicas, limits)
    try:
        await fleet.ready()
        yield fleet
    finally:
        await fleet.close()


def usage(pid):
    memory = (status(pid, "RssAnon") + status(pid, "RssShmem")) / 1000
    return {"MB": round(memory), "descriptors": len(os.listdir(f"/proc/{pid}/fd"))}
