"""Turns the workers' reports and the ends of requests into metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.telemetry import metrics
from stagemesh.v1.mesh_pb2 import StageDescription
from stagemesh.v1.stage_pb2 import Report

_OUTCOMES = ("ok", "error", "aborted", "cancelled", "deadline")
_STATES = ("unreachable", "loading", "ready", "draining", "incompatible")


def declare(stages: Iterable[str]) -> None:
    """Starts counters at 0, so that rate() sees their first increase."""
    metrics.DURATION.declare()
    for code in StatusCode:
        metrics.REQUESTS.totals[code.name,] += 0
    for stage in stages:
        for outcome in _OUTCOMES:
            metrics.STAGE_REQUESTS.totals[stage, outcome] += 0
        for direction in ("input", "output"):
            metrics.STAGE_TOKENS.totals[stage, direction] += 0
        for histogram in (metrics.STAGE_QUEUE, metrics.STAGE_FIRST_CHUNK, metrics.STAGE_DURATION):
            histogram.declare((stage,))
        for counter in (metrics.STAGE_AUDIO, metrics.STAGE_UNDERRUNS):
            counter.totals[stage,] += 0


def record_report(report: Report) -> None:
    summary = report.summary
    stage = summary.stage
    labels = (stage,)
    if summary.HasField("start_seconds"):
        metrics.STAGE_QUEUE.observe(summary.queue_seconds, labels)
        metrics.STAGE_DURATION.observe(summary.duration_seconds, labels)
    if summary.HasField("first_chunk_seconds"):
        metrics.STAGE_FIRST_CHUNK.observe(summary.first_chunk_seconds, labels)
    metrics.STAGE_TOKENS.totals[stage, "input"] += summary.input_tokens
    metrics.STAGE_TOKENS.totals[stage, "output"] += summary.output_tokens
    if summary.audio_seconds:
        metrics.STAGE_AUDIO.totals[labels] += summary.audio_seconds
        metrics.STAGE_UNDERRUNS.totals[labels] += summary.audio_underruns
    for traffic in report.traffic[:]:
        record_traffic(stage, traffic.target, traffic.transport, traffic.size)


def record_traffic(stage: str, target: str, transport: str, size: int) -> None:
    if size:
        metrics.EDGE_BYTES.totals[stage, target, transport] += size


def record_end(stages: Iterable[str], error: MeshError | None) -> None:
    """`stages` is the request's route, which is empty for one that was refused."""
    metrics.REQUESTS.totals[error.code.name if error else "OK",] += 1
    for stage in stages:
        metrics.STAGE_REQUESTS.totals[stage, _outcome(stage, error)] += 1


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
    metrics.STAGE_WAITING.labels(stage.name).set(waiting)
    metrics.STAGE_RUNNING.labels(stage.name).set(active - waiting)
    states = Counter(replica.state for replica in stage.replicas)
    for state in _STATES:
        metrics.STAGE_REPLICAS.labels(stage.name, state).set(states[state])
