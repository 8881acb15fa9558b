"""Live calls over the Realtime API, with the real detector, ten times faster than life."""

import asyncio
import base64
import random
from pathlib import Path

import aiohttp
import numpy as np
import soundfile
import soxr
from benchmarks.soak.fleet import DEADLINE_SECONDS
from benchmarks.soak.requests import named
from benchmarks.soak.stages import expected, script

from stagemesh import Audio

RATE = 24_000
_WORDS = 40
# A longer call could outlast the grace of an upgrade, which would rightly end it.
_MOST_TURNS = 12
_FATES = {"whole": 6, "interrupted": 3, "hung up": 0.5, "vanished": 0.5}


def question():
    """A question and a second of silence, as appends of 100 ms."""
    samples, rate = soundfile.read(Path(__file__).parents[2] / "examples/question.wav")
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
        right = expected(self.name, _WORDS, self.turns)
        if self.has_failed:  # A question whose transcription fails twice is left out.
            right[1:2] = words[1:2]
        if words != (right if response["status"] == "completed" else right[: len(words)]):
            return "wrong"
        if response["status"] == "failed":
            return response["status_details"]["error"]["code"]
        return {"completed": "whole", "cancelled": "interrupted"}[response["status"]]


async def keep_calling(fleet, http, numbers, note):
    """One caller, who has a turn for each of `numbers`, and calls again after hanging up."""
    appends, call = question(), None
    for number in numbers:
        if call is None:
            try:
                socket = await http.ws_connect(f"ws://{fleet.front.http}/v1/realtime")
            except aiohttp.ClientError as error:
                note("live turn", named(error))
                continue
            call = Call(socket, f"n{number}")
            session = {"type": "realtime", "instructions": script(call.name, _WORDS, pause=0.01)}
            await call.socket.send_json({"type": "session.update", "session": session})
        (fate,) = random.Random(number).choices(list(_FATES), list(_FATES.values()))
        fate = "hung up" if call.turns == _MOST_TURNS else fate
        try:
            outcome = await asyncio.wait_for(call.turn(appends, fate), DEADLINE_SECONDS)
        except TimeoutError:
            outcome = "hung"
        note("live turn", outcome)
        if outcome == "vanished":
            call.socket._response.connection.transport.abort()
        if outcome in ("hung", "hung up", "vanished"):
            await call.socket.close()
            call = None
    if call is not None:
        await call.socket.close()
