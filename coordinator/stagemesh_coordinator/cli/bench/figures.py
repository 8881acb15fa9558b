"""A window's figures, and their text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from stagemesh.telemetry.plain_text import one_line
from stagemesh_coordinator.cli.bench.listening import Answer, Window

Figures = dict[str, Any]

_STAGE_TIMES = ("start", "queue", "first_chunk")
# A client that is later than this makes gaps of its own.
_LATE_MS = 20


def spread_ms(seconds: Iterable[float]) -> dict[str, float] | None:
    if not (values := list(seconds)):
        return None
    points = np.percentile(values, [50, 95, 99, 100]) * 1000
    return dict(zip(("p50", "p95", "p99", "max"), points.round(1).tolist(), strict=True))


def figures(window: Window, offered: float) -> Figures:
    counted, seconds = window.judged, window.end - window.start
    admitted = [each for each in counted if not each.is_refused]
    errors = [each.error for each in admitted if each.error]
    sounded = [(each, each.first_sound) for each in admitted if each.first_sound]
    dry, refused = sum(each.ran_dry for each in admitted), len(counted) - len(admitted)
    made = played = 0.0
    for answer in window.answers:
        for came, began, length in answer.pieces:
            made += length * (window.start <= came < window.end)
            played += max(0, min(began + length, window.end) - max(began, window.start))
    return {
        "offered": offered,
        "mean_listeners": round(played / seconds, 1),
        "seconds": round(seconds, 3),
        "answers": len(counted),
        "first_audio_ms": spread_ms(at - each.due for each, at in sounded),
        "after_decision_ms": spread_ms(at - each.decided for each, at in sounded if each.decided),
        "dry": dry,
        "dry_share": dry / max(len(admitted), 1),
        "refused": refused,
        "refused_share": refused / max(len(counted), 1),
        "errors": dict(Counter(error.code.name for error in errors)),
        "first_error": str(errors[0]) if errors else None,
        "speech_per_second": round(made / seconds, 1),
        "loop_late_ms": spread_ms(window.lateness),
        "stages": _stage_times(counted),
    }


def _stage_times(answers: list[Answer]) -> dict[str, dict[str, Any]]:
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        for stage in answer.summary.stages if answer.summary else ():
            for name in _STAGE_TIMES if stage.HasField("first_chunk_seconds") else ():
                times[stage.stage][name].append(getattr(stage, f"{name}_seconds"))
    return {
        stage: {f"{name}_ms": spread_ms(values) for name, values in each.items()}
        for stage, each in times.items()
    }


def cell(spread: dict[str, float] | None, *points: str) -> str:
    return "/".join(f"{spread[point]:.0f}" for point in points) if spread else "-"


def as_line(level: Figures) -> str:
    parts = [
        f"{level['mean_listeners']:g} listening, {level['answers']} answers",
        f"first audio p50/p95/p99 {cell(level['first_audio_ms'], 'p50', 'p95', 'p99')} ms",
    ]
    if decided := level["after_decision_ms"]:
        parts.append(f"after the decision p50/p95 {cell(decided, 'p50', 'p95')} ms")
    late = level["loop_late_ms"]
    parts += [
        f"dry {level['dry_share']:.1%}, refused {level['refused_share']:.1%}",
        f"{level['speech_per_second']:g} s of speech a second",
        f"client late p99/max {cell(late, 'p99', 'max')} ms"
        + (" (it did not keep up)" if late and late["p99"] > _LATE_MS else ""),
    ]
    if level["errors"]:
        counts = ", ".join(f"{count} {code}" for code, count in level["errors"].items())
        parts.append(f"errors: {counts}, the first was {one_line(level['first_error'][:200])}")
    return "; ".join(parts)


def stages_as_line(level: Figures) -> str:
    stages = (
        " ".join([name, *(cell(spread, "p50", "p95") for spread in times.values())])
        for name, times in level["stages"].items()
    )
    return "start, queue, first chunk p50/p95 ms: " + "; ".join(stages)
