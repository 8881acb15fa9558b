"""The flags of `stagemesh bench` that play callers, and what they run."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from stagemesh.client.aio import AsyncClient
from stagemesh.media import Image
from stagemesh_coordinator.cli import sending
from stagemesh_coordinator.cli.bench import callers, calls
from stagemesh_coordinator.cli.bench.capacity import Targets, capacity_of, search
from stagemesh_coordinator.cli.bench.figures import Figures, as_line, figures, stages_as_line
from stagemesh_coordinator.cli.bench.pictures import varier
from stagemesh_coordinator.cli.bench.plot import plot
from stagemesh_coordinator.cli.bench.questions import Questions, Speech
from stagemesh_coordinator.cli.options import UsageError

T = TypeVar("T")

_FIRST_LEVEL = 8
_RANGE = {"type": float, "nargs": 2, "metavar": ("MIN", "MAX")}
_SECONDS = {"type": float, "metavar": "SECONDS"}
_SHARE = {"type": float, "metavar": "SHARE"}
# Each flag's default, its help, and how argparse reads it.
_FLAGS: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "capacity": (False, "raise the load until a target fails", {"action": "store_true"}),
    "live": (False, "the callers hold live calls", {"action": "store_true"}),
    "seconds": (15.0, "how long each level is measured", _SECONDS),
    "ramp": (None, "the load before that (default: by the answers' length)", _SECONDS),
    "question_seconds": (Questions.question_seconds, "how long callers speak", _RANGE),
    "answer_seconds": (Questions.answer_seconds, "the answers that --length asks for", _RANGE),
    "length": (
        [],
        "a parameter that sets an answer's length, as in talker.max_tokens=12.5",
        {"action": "append", "metavar": "STAGE.NAME=PER_SECOND"},
    ),
    "picture_share": (Questions.picture_share, "the callers who add an --image", _SHARE),
    "first_audio_ms": (
        Targets.first_audio_ms,
        "the p95's target",
        {"type": float, "metavar": "MS"},
    ),
    "dry_share": (Targets.share, "the target for dry streams, and for refusals", _SHARE),
    "seed": (0, "decides the arrivals and the lengths", {"type": int, "metavar": "N"}),
    "plot": (None, "draw the levels", {"type": Path, "metavar": "FILE.svg"}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("callers, with --listeners or --capacity")
    for name, (default, text, how) in _FLAGS.items():
        if default:
            shown = default if isinstance(default, tuple) else [default]
            text += f" (default: {' '.join(f'{each:g}' for each in shown)})"
        group.add_argument(_flag(name), default=default, help=text, **how)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_wanted(args: argparse.Namespace) -> bool:
    if args.listeners is not None or args.capacity:
        return True
    for name, (default, *_) in _FLAGS.items():
        if getattr(args, name) != default:
            raise UsageError(f"{_flag(name)} needs --listeners or --capacity")
    return False


def _check(args: argparse.Namespace) -> None:
    def require(holds: bool, name: str, what: str) -> None:
        if not holds:
            raise UsageError(f"{_flag(name)} must be {what}, got {getattr(args, name)}")

    for name in ("seconds", "first_audio_ms"):
        require(0 < getattr(args, name) < math.inf, name, "above 0")
    require(0 <= (args.ramp or 0) < math.inf, "ramp", "0 or more")
    for name in ("picture_share", "dry_share"):
        require(0 <= getattr(args, name) <= 1, name, "from 0 to 1")
    for name in ("question_seconds", "answer_seconds"):
        low, high = getattr(args, name)
        require(0 < low <= high < math.inf, name, "two rising numbers above 0")
    if args.answer_seconds != Questions.answer_seconds and not args.length:
        raise UsageError("--answer-seconds needs a --length, which says how to ask for them")
    if not args.audio and (args.live or args.text is None):
        raise UsageError("callers need --audio" + ("" if args.live else " or --text"))
    if args.video:
        raise UsageError("callers send no --video")
    if args.live and (args.entry or args.output or args.priority):
        raise UsageError("a live call takes no --entry, --output or --priority")
    if args.plot and not args.plot.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {args.plot.parent}")


def _from_file(path: str, read: Callable[[str], T]) -> T:
    try:
        return read(path)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def read_questions(args: argparse.Namespace) -> Questions:
    _check(args)
    lengths = sending.read_params(args.length, "--length")
    for rate in (rate for rates in lengths.values() for rate in rates.values()):
        if type(rate) not in (int, float) or not 0 < rate < math.inf:
            raise UsageError(f"--length takes a number above 0 for each second, got '{rate}'")
    return Questions(
        speech=_from_file(args.audio, Speech) if args.audio else None,
        text=args.text,
        pictures=[_from_file(each, lambda p: varier(Image.from_file(p))) for each in args.image],
        picture_share=args.picture_share,
        params=sending.read_params(args.param),
        lengths=lengths,
        question_seconds=tuple(args.question_seconds),
        answer_seconds=tuple(args.answer_seconds),
    )


async def run(
    client: AsyncClient, questions: Questions, model: str, args: argparse.Namespace
) -> int:
    targets, unit = (
        Targets(args.first_audio_ms, args.dry_share),
        "calls" if args.live else "listeners",
    )
    request = {**sending.read_routing(args), "model": model}
    load = callers.Load(
        client,
        questions,
        0,
        args.seconds,
        args.ramp,
        args.timeout or callers.Load.patience,
        args.seed,
        request,
    )

    async def measure(count: int) -> Figures:
        window = await (calls.calls if args.live else callers.listeners)(load, count)
        level = figures(window, count)
        level["missed"] = targets.missed(level)
        verdict = f"missed {', '.join(level['missed'])}" if level["missed"] else "held"
        lines = [f"{count} {unit}: {verdict}", *as_line(level).split("; ")]
        lines += [stages_as_line(level)] if level["stages"] else []
        print(*lines, sep="\n  ", file=sys.stderr if args.json else sys.stdout, flush=True)
        return level

    async with client:
        load = replace(load, mean_seconds=await callers.learn_mean_seconds(load))
        first = args.listeners or _FIRST_LEVEL
        levels = await search(measure, first) if args.capacity else [await measure(first)]
    report = {"mean_answer_seconds": round(load.mean_seconds, 3), "levels": levels}
    if args.capacity:
        report["capacity"] = capacity_of(levels)
    if args.json:
        print(json.dumps(report, indent=2))
    elif args.capacity:
        print(f"capacity: {report['capacity']} {unit}")
    if args.plot:
        args.plot.write_text(plot(levels, targets, model, unit), "utf-8")
    # A search is meant to overload the mesh, so only finding no capacity is a failure.
    return int(not report["capacity"] if args.capacity else bool(levels[0]["errors"]))
