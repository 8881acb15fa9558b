"""python benchmarks/live.py: how soon a live call answers, early or not, and late in a long call.

A caller speaks in real time into an open microphone, 20 ms at a time, to `voice` with its default
settings and a system prompt. It listens to each answer's end. Times run from the end of its speech.
"""

import argparse
import asyncio
import io
import time
from dataclasses import dataclass
from statistics import mean, median, stdev

import numpy as np
import uvloop

import stagemesh
from stagemesh import AsyncClient, Audio

CHUNK_SECONDS = 0.02
SILENCE_SECONDS = 0.5
INSTRUCTIONS = "You are a voice assistant. Answer in one short sentence."
COUNTRIES = (
    "France Japan Canada Egypt Spain Italy Germany Norway Greece Russia China India Kenya Mexico "
    "Peru Poland Sweden Ireland Portugal"
)


@dataclass
class Turn:
    text: float = 0.0
    sound: float = 0.0
    input_tokens: int = 0
    cached_tokens: int = 0


async def spoken(client, text):
    """The pipeline's own voice, cut off where its sound ends."""
    pieces = [each.audio async for each in client.generate(text, entry="speak") if each.audio]
    samples = np.concatenate([each.samples() for each in pieces])
    end = np.flatnonzero(abs(samples) > 0.02)[-1]
    return Audio.from_samples(samples[:end], pieces[0].sample_rate)


class Microphone:
    def __init__(self, call, rate):
        self._call, self._rate, self._speech = call, rate, io.BytesIO()
        self.spoke_at = 0.0

    def say(self, audio):
        self._speech = io.BytesIO(audio.pcm)

    async def run(self):
        size, due = 2 * round(self._rate * CHUNK_SECONDS), time.monotonic()
        while True:
            if pcm := self._speech.read(size):
                self.spoke_at = due + len(pcm) / (2 * self._rate)
            due += size / (2 * self._rate)
            await asyncio.sleep(due - time.monotonic())
            await self._call.send(Audio(pcm=pcm.ljust(size, b"\0"), sample_rate=self._rate))


async def hold_call(client, questions, only_first_sound=False, **settings):
    turns = []
    async with client.call(instructions=INSTRUCTIONS, **settings) as call:
        microphone = Microphone(call, questions[0].sample_rate)
        sending = asyncio.create_task(microphone.run())
        for question in questions:
            await asyncio.sleep(0.5)
            microphone.say(question)
            turns.append(turn := Turn())
            playing_until = 0.0
            async for event in call:
                now = time.monotonic()
                assert not event.error and event.status != "cancelled", event
                if event.text and event.kind == "text":
                    turn.text = turn.text or now - microphone.spoke_at
                elif event.audio:
                    turn.sound = turn.sound or now - microphone.spoke_at
                    seconds = len(event.audio.pcm) / (2 * event.audio.sample_rate)
                    playing_until = max(playing_until, now) + seconds
                    if only_first_sound:
                        break
                elif event.kind == "answer_ended":
                    turn.input_tokens, turn.cached_tokens = event.input_tokens, event.cached_tokens
                    await asyncio.sleep(playing_until - now)
                    break
        sending.cancel()
    return turns


async def early_start(client, questions, pairs):
    """Each pair asks one question twice with one seed, and the order alternates."""
    waits = {True: [], False: []}
    for number in range(pairs):
        question = questions[number % len(questions)]
        for is_early in (True, False) if number % 2 else (False, True):
            settings = {"turn_detection": {"early_start": is_early}, "options": {"seed": number}}
            (turn,) = await hold_call(client, [question], only_first_sound=True, **settings)
            waits[is_early].append(turn.sound)
    saved = [late - early for early, late in zip(waits[True], waits[False], strict=True)]
    print(
        f"First sound, median of {pairs}: {median(waits[True]):.2f} s with the early start, "
        f"{median(waits[False]):.2f} s without. It saves {mean(saved) * 1000:.0f} ms, give or take "
        f"{2000 * stdev(saved) / pairs**0.5:.0f}: {mean(saved) / SILENCE_SECONDS:.0%} of the wait."
    )


async def long_calls(client, questions, calls):
    """The 20th turn asks what the 2nd did. No two calls share a history."""
    seconds, twentieths = [], []
    for number in range(calls):
        asked = questions[number:] + questions[:number]
        turns = await hold_call(client, [*asked, asked[1]])
        print("First text of each turn, s:", *(f"{each.text:.2f}" for each in turns))
        print("The 2nd:", turns[1], "The 20th:", turns[19], sep="\n  ")
        seconds.append(turns[1])
        twentieths.append(turns[19])
    for what in ("text", "sound"):
        early, late = (mean(getattr(t, what) for t in each) for each in (seconds, twentieths))
        print(
            f"First {what}: {early:.2f} s in turn 2, {late:.2f} s in turn 20: {late / early:.2f}x"
        )


async def measure(address, args):
    async with AsyncClient(address) as client:
        texts = [f"What is the capital of {each}?" for each in COUNTRIES.split()]
        questions = [await spoken(client, each) for each in texts]
        await hold_call(client, questions[-1:])  # to warm up
        if args.pairs:
            await early_start(client, questions, args.pairs)
        if args.calls:
            await long_calls(client, questions, args.calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40, help="turns with and without early start")
    parser.add_argument("--calls", type=int, default=8, help="calls of 20 turns")
    args = parser.parse_args()
    with stagemesh.launch("voice") as client:
        uvloop.run(measure(client.address, args))


if __name__ == "__main__":
    main()
