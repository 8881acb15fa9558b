"""Whether Whisper keeps its words with `sample_padding`, and how much time that saves on a CPU.

    python -m benchmarks.padding [--model openai/whisper-tiny] [--speech FOLDER] [--every 3]

Each recording is heard with and without, in turns. It needs espeak-ng.
"""

from __future__ import annotations

import argparse
import asyncio
import re
import time
from collections import defaultdict
from pathlib import Path
from statistics import quantiles
from typing import NamedTuple

from benchmarks.recordings import Recording, recordings

from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.whisper.hearing import Hearing
from stagemesh_services.models.whisper.network import Network
from stagemesh_services.models.whisper.reading import Job
from stagemesh_services.models.whisper.transcript import timed_words


class Heard(NamedTuple):
    text: str
    languages: list[str]
    # The start and the end of each word.
    times: list[float]
    is_sampled: bool
    cpu_seconds: float


class Pair(NamedTuple):
    truth: str | None
    whole: Heard
    sampled: Heard


async def hear(network: Network, recording: Recording, is_sampled: bool) -> Heard:
    hearing = Hearing(
        network.read, Job(recording.samples, []), network.sample if is_sampled else None
    )
    start = time.process_time()
    passages = await hearing.window(recording.samples)
    seconds = time.process_time() - start
    return Heard(
        "".join(each.reading.text for each in passages),
        [each.reading.language for each in passages],
        [at for each in passages for word in timed_words(each) for at in (word.start, word.end)],
        any(len(each.reading.encoded) < network.config.max_source_positions for each in passages),
        seconds,
    )


def words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def errors(truth: str, text: str) -> int:
    """Words that are wrong, lost or added."""
    heard = words(text)
    row = list(range(len(heard) + 1))
    for word in words(truth):
        above, row = row, [row[0] + 1]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def line(kind: str, pairs: list[Pair]) -> str:
    known = [(p.truth, p.whole.text, p.sampled.text) for p in pairs if p.truth is not None]
    sampled_seconds = sum(p.sampled.cpu_seconds for p in pairs)
    cells = (
        len(pairs),
        sum(p.sampled.is_sampled for p in pairs),
        sum(words(p.whole.text) != words(p.sampled.text) for p in pairs),
        sum(p.whole.text != p.sampled.text for p in pairs),
        sum(p.whole.languages != p.sampled.languages for p in pairs),
        sum(errors(truth, whole) for truth, whole, _ in known),
        sum(errors(truth, sampled) for truth, _, sampled in known),
        f"{sampled_seconds / sum(p.whole.cpu_seconds for p in pairs):.2f}",
    )
    return f"{kind:<16}" + "".join(f"{cell:>10}" for cell in cells)


async def compare(network: Network, chosen: list[Recording]) -> None:
    by_kind: dict[str, list[Pair]] = defaultdict(list)
    for each in chosen:
        pair = Pair(each.text, await hear(network, each, False), await hear(network, each, True))
        by_kind[each.kind].append(pair)
        if pair.whole.text != pair.sampled.text:
            print(f"{each.kind}: {pair.whole.text!r} became {pair.sampled.text!r}", flush=True)
    everything = [pair for pairs in by_kind.values() for pair in pairs]
    for heads in (
        ("", "sample", "other", "other", "other", "errors,", "errors,", "CPU time,"),
        ("count", "was kept", "words", "text", "language", "whole", "sampled", "ratio"),
    ):
        print(" " * 16 + "".join(f"{head:>10}" for head in heads))
    for kind, pairs in {**by_kind, "all": everything}.items():
        print(line(kind, pairs))
    shifts = [
        abs(one - other)
        for _, whole, sampled in everything
        if sampled.is_sampled and len(whole.times) == len(sampled.times)
        for one, other in zip(whole.times, sampled.times, strict=True)
    ]
    most = quantiles(shifts, n=100)[98]
    print(f"99% of the kept word times moved by {most:.2f} s or less, and all by {max(shifts):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--speech", type=Path, help="a folder with more WAV and FLAC files")
    parser.add_argument("--every", type=int, default=1, help="takes one recording in so many")
    args = parser.parse_args()
    network = Network(Checkpoint(args.model, "cpu", {"dtype": args.dtype}), None)
    try:
        asyncio.run(compare(network, recordings(args.speech)[:: args.every]))
    finally:
        network.close()


if __name__ == "__main__":
    main()
