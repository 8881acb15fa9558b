"""How soon `voice` is ready, and how soon it speaks, against another installed version.

    python -m benchmarks.first_sound OTHER_PYTHON [--only ready|sound] [--callers 3 --hear 6]

Each version serves `voice` on the CPU with its default settings, and they take turns. Both get the
same spoken questions, each only once and each of another length. A caller hangs up at the first
sound, or after `--hear` seconds of it. The models must be in the Hub's cache.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import stagemesh
from stagemesh_services.models.piper import DEFAULT_VOICE, voice_files
from stagemesh_services.models.piper.voice import Voice

QUESTIONS = (
    "Why is the sky blue?",
    "Can you tell me how bees make honey?",
    "What should I pack for a week of walking in the mountains in October?",
    "Who wrote Hamlet?",
    "How do I keep bread from going stale?",
    "My laptop gets very hot when I play games, so what can I do to cool it down?",
    "What is a black hole?",
    "What is the difference between weather and climate?",
    "How far away is the moon?",
    "I have eggs, rice and an onion at home. What could I cook for dinner tonight?",
    "Why do cats purr?",
    "Could you explain what a prime number is?",
    "Where do penguins live?",
    "What is a good way to learn a new language as an adult?",
    "How does a rainbow form?",
    "Which planet is the largest, and what is it made of?",
    "Tell me about the Roman Empire.",
    "How many hours should a teenager sleep each night?",
    "What causes the tides?",
    "I am visiting Paris for two days next month. What should I see first?",
    "How do vaccines work?",
    "Why do leaves change their colour in the autumn?",
    "What does a carpenter do?",
    "Is it better to run in the morning or in the evening?",
)
# For a cancelled answer to stop, before the other version is timed.
SETTLE_SECONDS = 0.4


class Answer(NamedTuple):
    """Seconds from the question, and for how long a player then ran out of sound."""

    transcript: float
    token: float
    sound: float
    dry: float


@contextmanager
def served(python: str) -> Iterator[tuple[stagemesh.Client, float]]:
    """A client, and the seconds from the command to its being ready."""
    command = [python, "-m", "stagemesh_coordinator", "serve", "voice", "--cpu"]
    command += ["--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
    # Neither may import this folder's code, and both keep their bytecode, as an installation does.
    env = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    }
    start, log = time.perf_counter(), ""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as server,
    ):
        assert server.stderr
        reader = threading.Thread(target=server.stderr.read)
        try:
            while not (ready := re.search(r"gRPC on ([\d.:]+), HTTP on", log)):
                log += (line := server.stderr.readline())
                if not line:
                    sys.exit(f"{python} did not serve voice:\n{log}")
            seconds = time.perf_counter() - start
            reader.start()
            with stagemesh.Client(ready[1]) as client:
                yield client, seconds
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()


def ask(client: stagemesh.Client, hear: float, question: stagemesh.Audio) -> Answer:
    firsts: dict[str, float] = {}
    heard = dry = 0.0
    start = time.perf_counter()
    with client.generate(stagemesh.Chunk(audio=question)) as stream:
        for chunk in stream:
            now = time.perf_counter() - start
            if chunk.text or chunk.audio:
                firsts.setdefault(chunk.source, now)
            if chunk.audio:
                dry = max(dry, now - firsts["speak"] - heard)
                heard += len(chunk.audio.samples()) / chunk.audio.sample_rate
                if heard > hear:
                    break
    return Answer(firsts["listen"], firsts["think"], firsts["speak"], dry)


def in_turns(names: list[str], turn: int) -> list[str]:
    return names[::-1] if turn % 2 else names


def time_starts(pythons: dict[str, str], question: stagemesh.Audio, rounds: int) -> None:
    """The first answer is timed too, since work that is put off at the start would show there."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in pythons}
    for turn in range(rounds):
        for name in in_turns(list(pythons), turn):
            with served(pythons[name]) as (client, seconds):
                times[name].append((seconds, ask(client, 0, question).sound))
    ready = {name: median(seconds for seconds, _ in each) for name, each in times.items()}
    for name, each in times.items():
        listed = " ".join(f"{seconds:.2f}" for seconds, _ in each)
        first = median(sound for _, sound in each)
        print(f"{name:<6} ready in {ready[name]:.2f} s ({listed}), first sound {first:.2f} s later")
    print(f"ready, against the other: {ready['this'] / ready['other']:.2f}")


def time_answers(
    clients: dict[str, stagemesh.Client], asked: list[stagemesh.Audio], callers: int, hear: float
) -> None:
    answers: dict[str, list[Answer]] = {name: [] for name in clients}
    with ThreadPoolExecutor(callers) as pool:
        for turn, at in enumerate(range(0, len(asked), callers)):
            for name in in_turns(list(clients), turn):
                time.sleep(SETTLE_SECONDS)
                answers[name] += pool.map(partial(ask, clients[name], hear), asked[at:][:callers])
    print("medians  transcript  first token  first sound  (slowest)  answers that ran dry")
    for name, each in answers.items():
        transcript, token, sound, dry = zip(*each, strict=True)
        print(
            f"{name:<6} {median(transcript):10.3f} s {median(token):10.3f} s"
            f" {median(sound):10.3f} s {max(sound):8.2f} s"
            + (f"   {sum(map(bool, dry))} of {len(dry)}, for {sum(dry):.1f} s" if hear else "")
        )
    this, other = (median(each.sound for each in answers[name]) for name in ("this", "other"))
    print(f"first sound, against the other: {this / other:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", help="the Python of an environment that has the other version")
    parser.add_argument("--only", choices=["ready", "sound"])
    parser.add_argument("--starts", type=int, default=3, help="timed starts of each version")
    parser.add_argument("--questions", type=int, default=len(QUESTIONS), help="at most so many")
    parser.add_argument("--callers", type=int, default=1, help="how many ask at once")
    parser.add_argument("--hear", type=float, default=0, help="seconds of each answer to wait for")
    args = parser.parse_args()

    pythons = {"this": sys.executable, "other": os.path.abspath(args.other)}
    voice = Voice.load(*voice_files(DEFAULT_VOICE), "cpu")
    texts = QUESTIONS[: 1 if args.only == "ready" else args.questions]
    asked = [audio for text in texts if (audio := voice.speak(text, 1, str)[1])]
    with ExitStack() as stack:
        # These starts are not timed. They warm the caches for those that are.
        clients = {name: stack.enter_context(served(each))[0] for name, each in pythons.items()}
        if args.only != "ready":
            lengths = [len(each.samples()) / each.sample_rate for each in asked]
            print(f"{len(asked)} questions of {min(lengths):.1f} to {max(lengths):.1f} s")
            time_answers(clients, asked, args.callers, args.hear)
    if args.only != "sound":
        time_starts(pythons, asked[0], args.starts)


if __name__ == "__main__":
    main()
