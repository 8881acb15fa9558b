"""Qwen3-Omni on one GPU, with random weights at real size, spoken questions and default settings.

    python -m benchmarks.qwen3_omni [--only CASE...] [--levels N...] [--even-routing] [--out DIR]

One launch serves every case, and each figure comes with a profile. The callers are those of
`stagemesh bench`. `generate` times one typed request against transformers, if `--only` names it.
"""

from __future__ import annotations

import argparse
import asyncio
import gc
import io
import json
import math
import random
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import uvloop
from benchmarks import profiles
from examples.tiny_qwen3_omni import write_checkpoint
from transformers import AutoProcessor, Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

import stagemesh
from stagemesh_coordinator.cli.bench.callers import Load, ask, listeners
from stagemesh_coordinator.cli.bench.calls import calls
from stagemesh_coordinator.cli.bench.capacity import Targets, capacity_of, search
from stagemesh_coordinator.cli.bench.figures import Figures, as_line, figures, stages_as_line
from stagemesh_coordinator.cli.bench.listening import Answer, Window, sleep_until
from stagemesh_coordinator.cli.bench.pictures import varier
from stagemesh_coordinator.cli.bench.plot import plot
from stagemesh_coordinator.cli.bench.questions import Question, Questions, Speech
from stagemesh_services.kit.checkpoint import random_model

STAGES = ("thinker", "talker", "code2wav")
CASES = ("first", "ten", "picture", "listeners", "unpaced", "live", "overload", "generate")
RECORDING = Path(__file__).parents[1] / "examples/question.wav"
# The tokenizer reads a byte a token, so with the template this makes 64.
PROMPT = "Explain in a few short sentences why the sky looks blue."
TOKENS, FRAMES, FRAME_SECONDS = 50, 150, 0.08
PARAMS = {"thinker": {"temperature": 0, "ignore_eos": True}, "talker": {"ignore_eos": True}}
LENGTHS = {"thinker": {"max_tokens": TOKENS / 12}, "talker": {"max_tokens": 1 / FRAME_SECONDS}}
# The talker's first step makes no frame.
TWELVE_SECONDS = (FRAMES + 1) * FRAME_SECONDS


def picture() -> stagemesh.Image:
    """640 by 480, with about as much detail as a photograph."""
    coarse = np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8)
    PIL.Image.fromarray(coarse).resize((640, 480)).save(file := io.BytesIO(), "JPEG", quality=85)
    return stagemesh.Image(file.getvalue())


def wrong_lengths(window: Window) -> list[tuple[int, int]]:
    """The samples that came and that were asked for, where they differ."""
    pairs = (
        (
            round(24_000 * each.playback.seconds),
            1920 * (each.params["talker"]["max_tokens"] - 1) - 555,
        )
        for each in window.answers
        if each.is_whole
    )
    return [(got, asked) for got, asked in pairs if got != asked]


class Cases:
    def __init__(self, client: stagemesh.AsyncClient, http: str, args: argparse.Namespace) -> None:
        self.args, self.profiler, self.chance = args, profiles.Profiler(http), random.Random(0)
        self.results: dict[str, Figures] = {}
        self.levels: list[Figures] = []
        questions = Questions(Speech(RECORDING), None, [varier(picture())], 0.1, PARAMS, LENGTHS)
        if args.tiny:
            questions = replace(questions, question_seconds=(1, 3), answer_seconds=(1, 2))
        self.load = Load(
            client,
            questions,
            # Less the step that makes no frame, and the 555 samples.
            mean_seconds=sum(questions.answer_seconds) / 2 - FRAME_SECONDS - 555 / 24_000,
            seconds=args.seconds,
            patience=30 if args.tiny else 10,
            request={"outputs": ["text", "audio"], "timeout": 120},
            watch=self.profiler.watch,
        )

    def report(self, name: str, window: Window, offered: int) -> Figures:
        level = self.results[name] = figures(window, offered) | {"profile": self.profiler.last()}
        lines = [f"{name}: {as_line(level)}", *profiles.as_lines(level["profile"])]
        print(*lines, *[stages_as_line(level)] * bool(level["stages"]), sep="\n  ", flush=True)
        wrong = wrong_lengths(window)
        assert not wrong, f"{len(wrong)} answers have (samples, asked for) such as {wrong[0]}"
        return level

    async def at_once(self, name: str, count: int, rounds: int, picture_share: float = 0) -> None:
        questions = replace(self.load.questions, picture_share=picture_share)
        seconds = None if self.args.tiny else TWELVE_SECONDS
        made = [[questions.make(self.chance, seconds) for _ in range(count)] for _ in range(rounds)]
        async with self.profiler.watch():
            window = Window(time.monotonic(), math.inf)
            async with window.running():
                for together in made:
                    due = time.monotonic()
                    window.answers += (answers := [Answer(due) for _ in together])
                    await asyncio.gather(*map(ask, [self.load] * count, together, answers))
            window.end = time.monotonic()
        self.report(name, window, count)

    async def first(self) -> None:
        await self.at_once("the first request", 1, 1)
        await self.at_once("1 caller", 1, self.args.rounds)

    async def ten(self) -> None:
        await self.at_once("10 at once", 10, self.args.rounds)

    async def picture(self) -> None:
        await self.at_once("10 at once with pictures", 10, self.args.rounds, picture_share=1)

    async def listeners(self) -> None:
        async def measure(count: int) -> Figures:
            window = await listeners(self.load, count)
            self.levels.append(level := self.report(f"{count} listeners", window, count))
            level["missed"] = Targets().missed(level)
            return level

        for count in self.args.levels:
            await measure(count)
        if not self.args.levels:
            await search(measure, self.args.start)
        misses = [
            f"{each['offered']} missed {'+'.join(each['missed'])}"
            for each in self.levels
            if each["missed"]
        ]
        print(f"capacity: {capacity_of(self.levels)} listeners", *misses, sep="; ", flush=True)

    async def unpaced(self) -> None:
        """Each caller asks again as soon as it has its answer, and nobody listens."""
        questions, count = replace(self.load.questions, picture_share=0), self.args.unpaced
        load = replace(self.load, request={**self.load.request, "priority": "low"})
        begin, ramp = time.monotonic(), 0.7 * load.mean_seconds
        window = Window(begin + ramp, begin + ramp + load.seconds)

        async def keep_asking(number: int) -> None:
            await sleep_until(begin + ramp / 2 * number / count)
            while True:
                question = questions.make(self.chance)
                window.answers.append(answer := Answer(time.monotonic()))
                await ask(load, question, answer)
                if answer.error:
                    await asyncio.sleep(answer.error.retry_after or 0.5)

        async with window.running() as start:
            for number in range(count):
                start(keep_asking(number))
            await sleep_until(window.start)
            async with load.watch():
                await sleep_until(window.end)
        await load.drain()
        self.report(f"{count} unpaced", window, count)

    async def live(self) -> None:
        # A call has a turn in about 20 s, so it takes longer to see enough of them.
        questions, count = replace(self.load.questions, picture_share=0), self.args.calls
        load = replace(self.load, questions=questions, seconds=2 * self.load.seconds)
        self.report(f"{count} live calls", await calls(load, count), count)

    async def overload(self) -> None:
        count = self.args.overload or 2 * capacity_of(self.levels)
        assert count, "no capacity was found; give --overload"
        self.report(f"overload of {count}", await listeners(self.load, count), count)

    async def generate(self) -> None:
        """Our side of the comparison. transformers needs the GPU to itself."""
        params = self.load.questions.make(self.chance, TWELVE_SECONDS).params
        async with self.profiler.watch():
            window = Window(time.monotonic(), math.inf)
            for number in range(self.args.rounds):
                prompt = stagemesh.Chunk(text=f"{number:02}{PROMPT[2:]}")
                window.answers.append(answer := Answer(time.monotonic()))
                await ask(self.load, Question([prompt], params, TWELVE_SECONDS), answer)
            window.end = time.monotonic()
        self.report("typed", window, 1)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "qwen3_omni.json").write_text(json.dumps(self.results, indent=1))
        if self.levels:
            drawn = plot(self.levels, Targets(), "Qwen3-Omni", "listeners")
            (folder / "capacity.svg").write_text(drawn)


async def measure_mesh(address: str, args: argparse.Namespace) -> tuple[dict[str, Figures], bool]:
    """The figures by name, and whether a case failed."""
    has_failed = False
    async with stagemesh.AsyncClient(address) as client:
        cases = Cases(client, (await client.describe()).http_address, args)
        # Or a collection would walk all that torch has imported, while callers wait.
        gc.freeze()
        for name in (each for each in CASES if each in args.only):
            try:
                await getattr(cases, name)()
            except Exception as error:
                has_failed = True
                print(f"{name} FAILED: {error!r:.300}", flush=True)
            if args.out:
                cases.save(args.out)
    return cases.results, has_failed


def measure_generate(folder: Path) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = Qwen3OmniMoeConfig.from_pretrained(folder)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = random_model(config, dtype, device, Qwen3OmniMoeForConditionalGeneration)
    processor = AutoProcessor.from_pretrained(folder)
    messages = [{"role": "user", "content": PROMPT}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, return_tensors="pt").to(device)

    def run() -> float:
        start = time.perf_counter()
        ids, sound = model.generate(
            **inputs,
            thinker_do_sample=False,
            thinker_max_new_tokens=TOKENS,
            thinker_eos_token_id=None,
            talker_max_new_tokens=FRAMES + 1,
            talker_min_new_tokens=FRAMES + 1,
        )
        assert ids.shape[1] == inputs["input_ids"].shape[1] + TOKENS
        assert sound.cpu().numel() == 1920 * FRAMES - 555
        return time.perf_counter() - start

    # At full length, since some kernels are planned for each length that they meet.
    cold, warm = run(), run()
    print(f"transformers' generate: {1e3 * warm:.0f} ms, after {1e3 * cold:.0f} ms the first time")
    return warm


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    tiny, add = "--tiny" in sys.argv, parser.add_argument
    add("--only", nargs="+", choices=CASES, default=CASES[:-1], help="they run in this order")
    add("--tiny", action="store_true", help="a tiny model and a light load, to try this script")
    add("--even-routing", action="store_true", help="spreads the rows evenly over the experts")
    add("--set", action="append", default=[], help="overrides a pipeline key")
    add("--out", type=Path, metavar="DIR", help="gets the figures as JSON, and the plot")
    add("--rounds", type=int, default=2 if tiny else 5, help="of callers who come at once")
    add("--seconds", type=float, default=3 if tiny else 12, help="that a level is measured for")
    add("--levels", type=int, nargs="+", default=[], help="listeners to try, in place of a search")
    add("--start", type=int, default=2 if tiny else 100, help="the search's first level")
    add("--unpaced", type=int, default=4 if tiny else 256, help="callers who do not listen")
    add("--calls", type=int, default=2 if tiny else 64, help="live calls")
    add("--overload", type=int, help="listeners (default: twice the capacity)")
    return parser.parse_args()


def main() -> int:
    args = arguments()
    with tempfile.TemporaryDirectory() as name:
        folder = write_checkpoint(Path(name), full_size=not args.tiny)
        overrides = [f"stages.{stage}.args.load_format=dummy" for stage in STAGES] + args.set
        for stage in STAGES[:2] if args.even_routing else ():
            overrides.append(f"stages.{stage}.plugin=benchmarks.even_routing:EvenRouting")
        start = time.perf_counter()
        with stagemesh.launch(folder, overrides=overrides) as client:
            print(f"ready after {time.perf_counter() - start:.0f} s", flush=True)
            results, has_failed = uvloop.run(measure_mesh(client.address, args))
        if (typed := results.get("typed")) and not typed["errors"]:
            ours, theirs = typed["seconds"] / typed["answers"], measure_generate(folder)
            print(f"a whole request: {1e3 * ours:.0f} ms, {theirs / ours:.1f} times faster")
    print("on", torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU")
    return int(has_failed or any(level["errors"] for level in results.values()))


if __name__ == "__main__":
    sys.exit(main())
