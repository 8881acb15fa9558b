"""python -m benchmarks.live_soak: turns, interruptions and hang-ups, while workers are killed.

Callers speak the Realtime API to the real detector and plain stages, ten times faster than life.
"""

import argparse
import asyncio
import base64
import os
import random
import re
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import soundfile
import soxr
import uvloop
from benchmarks import soak
from benchmarks.load_stages import ANSWER_WORDS

import stagemesh
from stagemesh import Audio, Chunk

CALLERS = 8
RATE = 24_000
GOOD = {"whole", "interrupted", "hung up", "vanished", "unavailable"}


def question():
    """A question and a second of silence, as appends of 100 ms."""
    samples, rate = soundfile.read(Path(__file__).parents[1] / "examples/question.wav")
    pcm = Audio.from_samples(np.append(soxr.resample(samples, rate, RATE), [0] * RATE), RATE).pcm
    pieces = (pcm[at : at + RATE // 5] for at in range(0, len(pcm), RATE // 5))
    return [
        {"type": "input_audio_buffer.append", "audio": base64.b64encode(each).decode()}
        for each in pieces
    ]


class Call:
    def __init__(self, socket, name):
        self.socket, self.name, self.turns, self.has_failed = socket, name, 0, False

    async def until(self, *kinds):
        while (event := await self.socket.receive_json())["type"] not in kinds:
            assert event["type"] != "error", event
            self.has_failed |= event["type"].endswith("transcription.failed")
        return event

    async def speak(self, appends, pace=0.01):
        for event in appends:
            await self.socket.send_json(event)
            await asyncio.sleep(pace)

    async def turn(self, appends, fate):
        speaking = asyncio.create_task(self.speak(appends))
        self.turns += 1
        await self.until("response.created")
        speaking.cancel()  # Only silence is left.
        if fate == "whole":
            return self.judge(await self.until("response.done"))
        event = await self.until("response.output_audio.delta", "response.done")
        if event["type"] == "response.done":
            return self.judge(event)
        if fate != "interrupted":
            return fate
        # The start of a question, which the next turn carries on.
        await self.speak(appends[:5], pace=0)
        return self.judge(await self.until("response.done"))

    def judge(self, event):
        response = event["response"]
        parts = (part for item in response["output"] for part in item["content"])
        words = "".join(part["transcript"] for part in parts).split()
        expected = [self.name, str(self.turns), *map(str, range(ANSWER_WORDS))]
        if self.has_failed:  # A question whose transcription fails twice is left out.
            expected[1:2] = words[1:2]
        if words != (expected if response["status"] == "completed" else expected[: len(words)]):
            return "wrong"
        if response["status"] == "failed":
            return response["status_details"]["error"]["code"]
        return {"completed": "whole", "cancelled": "interrupted"}[response["status"]]


async def drive(client, numbers):
    address, appends = (await client.describe()).http_address, question()
    outcomes, numbers = Counter(), iter(numbers)

    async def caller():
        call = None
        async with aiohttp.ClientSession() as http:
            for number in numbers:
                if call is None:
                    call = Call(await http.ws_connect(f"ws://{address}/v1/realtime"), f"n{number}")
                    session = {"type": "realtime", "instructions": call.name}
                    await call.socket.send_json({"type": "session.update", "session": session})
                fates = {"whole": 6, "interrupted": 3, "hung up": 0.5, "vanished": 0.5}
                (fate,) = random.Random(number).choices(list(fates), list(fates.values()))
                try:
                    outcome = await asyncio.wait_for(
                        call.turn(appends, fate), soak.DEADLINE_SECONDS
                    )
                except TimeoutError:
                    outcome = "hung"
                outcomes[outcome] += 1
                if outcome == "vanished":
                    call.socket._response.connection.transport.abort()
                if outcome in ("hung", "hung up", "vanished"):
                    await call.socket.close()
                    call = None

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return outcomes


async def settle(client):
    """Waits for every replica, and returns the sessions and requests that are still held."""

    async def ask(number):
        await asyncio.sleep(random.Random(number).random())
        async for _ in client.generate(Chunk(audio=Audio(pcm=b"..", sample_rate=RATE))):
            pass

    left = await soak.settle(client, 8, lambda: asyncio.gather(*map(ask, range(100))))
    url = f"http://{(await client.describe()).http_address}/metrics"
    async with aiohttp.ClientSession() as http, http.get(url) as response:
        return left + int(re.search(r"\nstagemesh_live_sessions (\d+)", await response.text())[1])


def run(turns, kill_every, parts=5):
    with stagemesh.launch(Path(__file__).with_name("live_soak.yaml")) as client:
        return uvloop.run(soak.soak(client.address, turns, kill_every, drive, settle, parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=500)
    os.environ.setdefault("STAGEMESH_LOG_LEVEL", "error")
    soak.report(*run(parser.parse_args().turns, kill_every=1), GOOD)


if __name__ == "__main__":
    main()
