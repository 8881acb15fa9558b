"""Turns the workers' reports and the ends of requests into metrics."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from grpc import StatusCode
from prometheus_client import Metric

from stagemesh.errors import MeshError
from stagemesh.telemetry import metrics
from stagemesh.v1.mesh_pb2 import StageDescription
from stagemesh.v1.stage_pb2 import Report

_OUTCOMES = ("ok", "error", "aborted", "cancelled", "deadline")
_REFUSALS = ("timeout", "line", "session", "max_requests", "low_priority", "max_sessions")
_STATES = ("unreachable", "loading", "ready", "draining", "incompatible")


class Recorder:
    """The metrics of one pipeline. `label` is its name, or empty where it is the only one."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._put_off: list[tuple[Callable[..., None], tuple[Any, ...]]] = []

    def after_answer(self, record: Callable[..., None], *args: Any) -> None:
        """Calls it two turns of the loop from now: in the next, a woken handler queues its write.

        That is sooner than the client can have asked for the metrics.
        """
        if not self._put_off:
            call_soon = asyncio.get_running_loop().call_soon
            call_soon(call_soon, self._catch_up)
        self._put_off.append((record, args))

    def _catch_up(self) -> None:
        put_off, self._put_off = self._put_off, []
        for record, args in put_off:
            record(*args)

    def declare(self, stages: Iterable[str]) -> None:
        """Starts counters at 0, so that rate() sees their first increase."""
        for times in (metrics.DURATION, metrics.ADMISSION_WAIT, metrics.SLACK):
            times.declare((self._label,))
        for reason in _REFUSALS:
            metrics.REFUSALS.totals[self._label, reason] += 0
        for code in StatusCode:
            metrics.REQUESTS.totals[self._label, code.name] += 0
        for stage in stages:
            labels = (self._label, stage)
            for outcome in _OUTCOMES:
                metrics.STAGE_REQUESTS.totals[*labels, outcome] += 0
            for direction in ("input", "output"):
                metrics.STAGE_TOKENS.totals[*labels, direction] += 0
            for times in (metrics.STAGE_QUEUE, metrics.STAGE_FIRST_CHUNK, metrics.STAGE_DURATION):
                times.declare(labels)
            for counter in (metrics.STAGE_CACHED, metrics.STAGE_AUDIO, metrics.STAGE_UNDERRUNS):
                counter.totals[labels] += 0

    def reports(self, reports: Iterable[Report]) -> None:
        for report in reports:
            self._report(report)

    def _report(self, report: Report) -> None:
        summary = report.summary
        stage = summary.stage
        labels = (self._label, stage)
        if summary.HasField("start_seconds"):
            metrics.STAGE_QUEUE.observe(summary.queue_seconds, labels)
            metrics.STAGE_DURATION.observe(summary.duration_seconds, labels)
        if summary.HasField("first_chunk_seconds"):
            metrics.STAGE_FIRST_CHUNK.observe(summary.first_chunk_seconds, labels)
        metrics.STAGE_TOKENS.totals[self._label, stage, "input"] += summary.input_tokens
        metrics.STAGE_TOKENS.totals[self._label, stage, "output"] += summary.output_tokens
        if summary.cached_tokens:
            metrics.STAGE_CACHED.totals[labels] += summary.cached_tokens
        if summary.audio_seconds:
            metrics.STAGE_AUDIO.totals[labels] += summary.audio_seconds
            metrics.STAGE_UNDERRUNS.totals[labels] += summary.audio_underruns
        for traffic in report.traffic[:]:
            self.traffic(stage, traffic.target, traffic.transport, traffic.size)

    def traffic(self, stage: str, target: str, transport: str, size: int) -> None:
        if size:
            metrics.EDGE_BYTES.totals[self._label, stage, target, transport] += size

    def status(self, error: MeshError | None) -> None:
        """All that a refused request leaves."""
        metrics.REQUESTS.totals[self._label, error.code.name if error else "OK"] += 1

    def refusal(self, reason: str) -> None:
        metrics.REFUSALS.totals[self._label, reason] += 1

    def waited(self, seconds: float) -> None:
        metrics.ADMISSION_WAIT.observe(seconds, (self._label,))

    def slack(self, seconds: float) -> None:
        metrics.SLACK.observe(seconds, (self._label,))

    def audience(self, listeners: int, waiting: int, spare: float) -> None:
        metrics.LISTENERS.labels(self._label).set(listeners)
        metrics.CALLERS_WAITING.labels(self._label).set(waiting)
        metrics.SPARE.labels(self._label).set(spare)

    def end(self, route: Iterable[str], error: MeshError | None, seconds: float) -> None:
        self.status(error)
        metrics.DURATION.observe(seconds, (self._label,))
        for stage in route:
            metrics.STAGE_REQUESTS.totals[self._label, stage, _outcome(stage, error)] += 1

    def load(self, in_flight: int, stages: Iterable[StageDescription]) -> None:
        metrics.IN_FLIGHT.labels(self._label).set(in_flight)
        for stage in stages:
            waiting = sum(replica.waiting_requests for replica in stage.replicas)
            active = sum(replica.active_requests for replica in stage.replicas)
            metrics.STAGE_WAITING.labels(self._label, stage.name).set(waiting)
            metrics.STAGE_RUNNING.labels(self._label, stage.name).set(active - waiting)
            states = Counter(replica.state for replica in stage.replicas)
            for state in _STATES:
                metrics.STAGE_REPLICAS.labels(self._label, stage.name, state).set(states[state])

    def totals(self, stage: str) -> dict[str, int]:
        """The requests that have passed through a stage, and the tokens that it has written."""
        requests = (metrics.STAGE_REQUESTS.totals[self._label, stage, each] for each in _OUTCOMES)
        tokens = metrics.STAGE_TOKENS.totals[self._label, stage, "output"]
        return {"requests": int(sum(requests)), "tokens": int(tokens)}


class Exposed:
    """The coordinator's metrics, less their empty labels."""

    def collect(self) -> Iterator[Metric]:
        for metric in metrics.COORDINATOR.collect():
            metric.samples = [
                sample._replace(labels={name: text for name, text in sample.labels.items() if text})
                for sample in metric.samples
            ]
            yield metric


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
