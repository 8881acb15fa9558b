"""What `stagemesh bench` measures of each request, and the report that it makes of them."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError
from stagemesh.telemetry.plain_text import one_line
from stagemesh.telemetry.playback import Playback
from stagemesh.v1.mesh_pb2 import StageSummary, Summary
from stagemesh_coordinator.cli.table import table


class Sample:
    """One request as its client saw it. `times` are lists of seconds, by output and measure."""

    def __init__(self) -> None:
        self.error: MeshError | None = None
        self.seconds = 0.0
        self.stages: list[StageSummary] = []
        self.times: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.playback: dict[str, Playback] = defaultdict(Playback)
        self._started = time.monotonic()
        self._last_token: dict[str, float] = {}

    def add(self, chunk: Chunk, output_type: str) -> None:
        now, name = time.monotonic() - self._started, chunk.source
        if chunk.audio is not None:
            self.times.setdefault((name, "first_audio"), [now])
            self.playback[name].add(chunk.audio, chunk.turn)
        elif output_type == "text" and (chunk.text or chunk.token_ids):
            if chunk.text:
                self.times.setdefault((name, "first_text"), [now])
            if name in self._last_token:
                tokens = len(chunk.token_ids) or 1
                self.times[name, "between_tokens"] += [
                    (now - self._last_token[name]) / tokens
                ] * tokens
            self._last_token[name] = now

    def finish(self, summary: Summary | None) -> None:
        self.seconds = time.monotonic() - self._started
        self.stages = list(summary.stages) if summary else []


def _spread_ms(seconds: Iterable[float]) -> dict[str, float]:
    p50, p99 = np.percentile(list(seconds), [50, 99]) * 1000
    return {"p50": round(float(p50), 3), "p99": round(float(p99), 3)}


def summarize(samples: list[Sample], seconds: float) -> dict[str, Any]:
    good = [sample for sample in samples if sample.error is None]
    errors = [sample.error for sample in samples if sample.error is not None]
    ran: dict[str, list[StageSummary]] = defaultdict(list)
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for sample in good:
        for stage in sample.stages:
            if stage.HasField("start_seconds"):
                ran[stage.stage].append(stage)
        for key, values in sample.times.items():
            times[key] += values
    stages: dict[str, dict[str, Any]] = {
        name: {
            "queue_ms": _spread_ms(each.queue_seconds for each in summaries),
            "working_ms": _spread_ms(each.working_seconds for each in summaries),
            "tokens_per_second": round(sum(each.output_tokens for each in summaries) / seconds, 1),
        }
        for name, summaries in ran.items()
    }
    for (name, measure), values in times.items():
        stages[name][f"{measure}_ms"] = _spread_ms(values)
    for name, measures in stages.items():
        spoken = [sample for sample in good if name in sample.playback]
        if audio_seconds := sum(sample.playback[name].seconds for sample in spoken):
            measures["real_time_factor"] = round(sum(s.seconds for s in spoken) / audio_seconds, 3)
            measures["underruns"] = sum(sample.playback[name].underruns for sample in spoken)
    return {
        "requests": len(samples),
        "errors": dict(Counter(error.code.name for error in errors)),
        "first_error": str(errors[0]) if errors else None,
        "seconds": round(seconds, 3),
        "requests_per_second": round(len(good) / seconds, 2),
        "latency_ms": _spread_ms(sample.seconds for sample in good) if good else None,
        "stages": stages,
        # Queue time is part of it, and time lost to a slow neighbour is not.
        "bottleneck": max(ran, key=lambda n: sum(s.working_seconds for s in ran[n]), default=None),
    }


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['p50']:.1f} / {value['p99']:.1f}"
    return "-" if value is None else str(value)


def as_text(report: dict[str, Any]) -> str:
    stages = report["stages"]
    measures = dict.fromkeys(measure for each in stages.values() for measure in each)
    rows = [
        [measure.replace("_", " "), *(_cell(each.get(measure)) for each in stages.values())]
        for measure in measures
    ]
    lines = [
        f"{report['requests']} requests in {report['seconds']:.1f} s: "
        f"{report['requests_per_second']} served a second, in {_cell(report['latency_ms'])} ms",
        "",
        table([["(p50 / p99)", *stages], *rows]),
        "",
        f"bottleneck: {_cell(report['bottleneck'])}",
    ]
    if report["errors"]:
        counts = ", ".join(f"{count} {code}" for code, count in report["errors"].items())
        lines.append(f"errors: {counts}; the first was {one_line(report['first_error'])}")
    return "\n".join(lines)
