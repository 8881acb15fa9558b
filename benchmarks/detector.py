"""python benchmarks/detector.py: how many live microphones one core's detector carries.

The worker is pinned to one core. This process is its coordinator, on the other cores, and feeds it
as live sessions do, so the cost of the callers' sockets is not in the figures. An event is late by
the time from when the chunk that settles it was due to be sent, to the event's arrival here.
"""

import argparse
import asyncio
import os
import random
import secrets
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
import uvloop

from stagemesh import Audio, Chunk
from stagemesh.pipeline.load import parse_pipeline
from stagemesh.v1.mesh_pb2 import ConverseRequest
from stagemesh.wire import codec
from stagemesh.wire.security import Security
from stagemesh.wire.waiting import first_of
from stagemesh_coordinator.mesh.service import MeshService
from stagemesh_coordinator.replicas.membership import Membership
from stagemesh_coordinator.replicas.supervisor import Supervisor

RATE = 24_000
QUESTION = Path(__file__).parents[1] / "examples/question.wav"
PIPELINE = "stages: {detect: {uses: detector, devices: cpu, output: data}}"
WARMUP_SECONDS = 2
# The sound after an event's `ms` that the detector must hear before it can know.
SETTLED_AFTER_MS = {"speech": 96, "pause": 64, "end": 0, "quiet": 0}


def conversation(files):
    """The recordings as 16-bit samples, each followed by two seconds of a quiet room."""
    room, parts = np.random.default_rng(0), []
    for file in files:
        samples, rate = soundfile.read(file, always_2d=True)
        parts += [soxr.resample(samples.mean(axis=1), rate, RATE), room.normal(0, 0.002, 2 * RATE)]
    return np.frombuffer(Audio.from_samples(np.concatenate(parts), RATE).pcm, "<i2")


async def microphone(service, sound, start, chunk_ms, seconds):
    """When each event was due, and how late it came."""
    size, events = RATE * chunk_ms // 1000, []

    async def send(call):
        for index in range(seconds * 1000 // chunk_ms):
            await asyncio.sleep(start + (index + 1) * chunk_ms / 1000 - time.monotonic())
            pcm = sound[index * size : (index + 1) * size].tobytes()
            call.put_input(codec.encode(Chunk(audio=Audio(pcm=pcm, sample_rate=RATE))))
            await call.wait_for_credit()
        call.end_input()

    async def receive(response):
        for chunk in map(codec.load, response.chunks):
            settled = chunk.data["ms"] + SETTLED_AFTER_MS[chunk.data["event"]]
            due = start + (settled // chunk_ms + 1) * chunk_ms / 1000
            if settled < seconds * 1000 - 200:  # The end of the input forces the last ones.
                events.append((due, time.monotonic() - due))

    with service.admitted(ConverseRequest(entry="detect", outputs=["detect"]), "", None) as call:
        await asyncio.gather(send(call), call.replies.deliver(receive))
    return events


def cpu_seconds(pid):
    """What the process has used, and how long its main thread has waited for a core."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    waited = int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return np.array([(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), waited])


async def measure(service, pid, sound, microphones, chunk_ms, seconds):
    chance, start = random.Random(0), time.monotonic()
    looped = np.resize(sound, len(sound) + seconds * RATE)
    # Each begins at another place in the sound, and at another time in the first second.
    starts = [(chance.randrange(len(sound)), start + chance.random()) for _ in range(microphones)]
    streams = asyncio.gather(
        *(microphone(service, looped[at:], when, chunk_ms, seconds) for at, when in starts)
    )
    await asyncio.sleep(WARMUP_SECONDS)
    used, began = cpu_seconds(pid), time.monotonic()
    await asyncio.sleep(seconds - WARMUP_SECONDS)
    share, waited = (cpu_seconds(pid) - used) / (time.monotonic() - began)
    events = sorted(each for events in await streams for each in events if each[0] > began)
    late = np.array([seconds_late * 1000 for _, seconds_late in events])
    first, _, last = (np.percentile(third, 95) for third in np.array_split(late, 3))
    print(
        f"{microphones} microphones in chunks of {chunk_ms} ms: {share:.0%} of a core, "
        f"and kept from it by other programs for {waited:.0%} of the time; "
        f"{len(late)} events, late by {np.median(late):.0f} ms at the median and "
        f"{np.percentile(late, 95):.0f} ms at p95 ({first:.0f} ms in the first third, "
        f"{last:.0f} ms in the last)"
    )


async def main(options):
    sound = conversation(options.speech)
    *others, core = sorted(os.sched_getaffinity(0))
    members = Membership(parse_pipeline(PIPELINE), Security(mesh_token=secrets.token_hex()))
    supervisor = Supervisor([members], grace=1, reload=False, starts_workers=True)
    os.sched_setaffinity(0, [core])  # For the worker to inherit.
    running = asyncio.create_task(supervisor.run())
    try:
        await first_of(supervisor.launched(members), asyncio.shield(running))
        os.sched_setaffinity(0, others)
        service, pid = MeshService([members]), (await members.pick("detect").describe()).pid
        for chunk_ms in options.chunk_ms:
            await measure(service, pid, sound, options.microphones, chunk_ms, options.seconds)
    finally:
        running.cancel()
        await members.close()
        await supervisor.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", nargs="*", default=[QUESTION], help="recordings to play in turn")
    parser.add_argument("--microphones", type=int, default=300)
    # What a session makes of a client's frames of 100, 20 and 32 ms.
    parser.add_argument("--chunk-ms", type=int, nargs="+", default=[100, 80, 64])
    parser.add_argument("--seconds", type=int, default=20)
    uvloop.run(main(parser.parse_args()))
