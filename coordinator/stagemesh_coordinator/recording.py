"""Turns the workers' reports and the ends of requests into metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from grpc import StatusCode

from stagemesh import metrics
from stagemesh.errors import MeshError
from stagemesh.v1.mesh_pb2 import StageDescription
from stagemesh.v1.stage_pb2 import Report

_OUTCOMES = ("ok", "error", "aborted", "cancelled", "deadline")
_STATES = ("unreachable", "loading", "ready", "draining", "incompatible")


@cache
def _series(metric: Any, *labels: str) -> Any:
    return metric.labels(*labels)


def declare(stages: Iterable[str]) -> None:
    """Starts counters at 0, so that rate() sees their first increase."""
    for code in StatusCode:
        _series(metrics.REQUESTS, code.name)
    for stage in stages:
        for outcome in _OUTCOMES:
            _series(metrics.STAGE_REQUESTS, stage, outcome)
        for direction in ("input", "output"):
            _series(metrics.STAGE_TOKENS, stage, direction)
        for histogram in (metrics.STAGE_QUEUE, metrics.STAGE_FIRST_CHUNK, metrics.STAGE_DURATION):
            _series(histogram, stage)
        for counter in (metrics.STAGE_AUDIO, metrics.STAGE_UNDERRUNS):
            _series(counter, stage)


def record_report(report: Report) -> None:
    summary = report.summary
    stage = summary.stage
    if summary.HasField("start_seconds"):
        _series(metrics.STAGE_QUEUE, stage).observe(summary.queue_seconds)
        _series(metrics.STAGE_DURATION, stage).observe(summary.duration_seconds)
    if summary.HasField("first_chunk_seconds"):
        _series(metrics.STAGE_FIRST_CHUNK, stage).observe(summary.first_chunk_seconds)
    if summary.input_tokens:
        _series(metrics.STAGE_TOKENS, stage, "input").inc(summary.input_tokens)
    if summary.output_tokens:
        _series(metrics.STAGE_TOKENS, stage, "output").inc(summary.output_tokens)
    if summary.audio_seconds:
        _series(metrics.STAGE_AUDIO, stage).inc(summary.audio_seconds)
        _series(metrics.STAGE_UNDERRUNS, stage).inc(summary.audio_underruns)
    for traffic in report.traffic:
        record_traffic(stage, traffic.target, traffic.transport, traffic.size)


def record_traffic(stage: str, target: str, transport: str, size: int) -> None:
    if size:
        _series(metrics.EDGE_BYTES, stage, target, transport).inc(size)


def record_end(stages: Iterable[str], error: MeshError | None) -> None:
    """`stages` is the request's route, which is empty for one that was refused."""
    _series(metrics.REQUESTS, error.code.name if error else "OK").inc()
    for stage in stages:
        _series(metrics.STAGE_REQUESTS, stage, _outcome(stage, error)).inc()


def _outcome(stage: str, error: MeshError | None) -> str:
    if error is None:
        return "ok"
    if error.stage == stage:
        return "error"
    if not error.stage and error.code is StatusCode.CANCELLED:
        return "cancelled"
    if not error.stage and error.code is StatusCode.DEADLINE_EXCEEDED:
        return "deadline"
    return "aborted"


def record_load(stage: StageDescription) -> None:
    waiting = sum(replica.waiting_requests for replica in stage.replicas)
    active = sum(replica.active_requests for replica in stage.replicas)
    _series(metrics.STAGE_WAITING, stage.name).set(waiting)
    _series(metrics.STAGE_RUNNING, stage.name).set(active - waiting)
    states = Counter(replica.state for replica in stage.replicas)
    for state in _STATES:
        _series(metrics.STAGE_REPLICAS, stage.name, state).set(states[state])
