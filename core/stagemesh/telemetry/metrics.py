"""Every metric name. The coordinator serves one registry, and each worker the other.

The first label of each of the coordinator's is `pipeline`. It is empty where there is only one.
"""

from __future__ import annotations

from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.registry import Collector

from stagemesh.budget import BUDGET
from stagemesh.telemetry.tallies import Distribution, Tally

COORDINATOR = CollectorRegistry()
WORKER = CollectorRegistry()
# The coordinator's counters and histograms.
TALLIES: list[Tally | Distribution] = []

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# The first holds the chunks that were late.
_SLACK = (0, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


def prepare_to_serve(registry: CollectorRegistry, processes: Collector | None = None) -> None:
    """Not done on import: a program that only uses the client keeps its own Prometheus settings.

    `processes` gives the `process_` metrics, where they are not only this process's.
    """
    disable_created_metrics()
    registry.register(processes or ProcessCollector(registry=None))


def _counter(name: str, text: str, *labels: str) -> Tally:
    COORDINATOR.register(tally := Tally(name, text, ("pipeline", *labels)))
    TALLIES.append(tally)
    return tally


def _gauge(name: str, text: str, *labels: str) -> Gauge:
    return Gauge(name, text, ("pipeline", *labels), registry=COORDINATOR)


def _seconds(
    name: str, text: str, *labels: str, bounds: Sequence[float] = _SECONDS
) -> Distribution:
    COORDINATOR.register(distribution := Distribution(name, text, ("pipeline", *labels), bounds))
    TALLIES.append(distribution)
    return distribution


REQUESTS = _counter("stagemesh_requests_total", "Requests, by gRPC status.", "code")
IN_FLIGHT = _gauge("stagemesh_requests_in_flight", "Requests admitted and not yet over.")
DURATION = _seconds("stagemesh_request_duration_seconds", "From admission to the end.")

REFUSALS = _counter("stagemesh_refusals_total", "Callers refused for lack of room.", "reason")
ADMISSION_WAIT = _seconds("stagemesh_admission_wait_seconds", "A request's wait to be let in.")
CALLERS_WAITING = _gauge("stagemesh_callers_waiting", "Requests for sound that wait to be let in.")
LISTENERS = _gauge("stagemesh_listeners", "Streams that play while their sound is being made.")
SLACK = _seconds(
    "stagemesh_audio_slack_seconds", "The sound a listener had left when more came.", bounds=_SLACK
)
SPARE = _gauge("stagemesh_spare_capacity", "Room for more listeners, from 0 to 1.")

STAGE_REQUESTS = _counter(
    "stagemesh_stage_requests_total", "Requests routed through a stage.", "stage", "outcome"
)
STAGE_RUNNING = _gauge("stagemesh_stage_requests_running", "Requests being served.", "stage")
STAGE_WAITING = _gauge("stagemesh_stage_requests_waiting", "Requests queued for compute.", "stage")
STAGE_REPLICAS = _gauge("stagemesh_stage_replicas", "Replicas, by state.", "stage", "state")
STAGE_QUEUE = _seconds("stagemesh_stage_queue_seconds", "Time queued for compute.", "stage")
STAGE_FIRST_CHUNK = _seconds(
    "stagemesh_stage_first_chunk_seconds", "From a stage's first input to its first chunk.", "stage"
)
STAGE_DURATION = _seconds(
    "stagemesh_stage_duration_seconds", "From a stage's first input to its end.", "stage"
)
STAGE_TOKENS = _counter(
    "stagemesh_stage_tokens_total", "Tokens read and written.", "stage", "direction"
)
STAGE_CACHED = _counter(
    "stagemesh_stage_cached_tokens_total", "Prompt tokens that came from a cache.", "stage"
)
STAGE_AUDIO = _counter("stagemesh_stage_audio_seconds_total", "Seconds of PCM made.", "stage")
STAGE_UNDERRUNS = _counter(
    "stagemesh_stage_audio_underruns_total", "PCM chunks that came too late to play.", "stage"
)
EDGE_BYTES = _counter(
    "stagemesh_edge_bytes_total", "Bytes sent along an edge.", "stage", "to", "transport"
)

LIVE_SESSIONS = _gauge("stagemesh_live_sessions", "Live sessions that are open.")
LIVE_ANSWERS = _counter("stagemesh_live_answers_total", "Answers in live sessions.", "status")
LIVE_FIRST_SOUND = _seconds(
    "stagemesh_live_first_sound_seconds", "From the end of speech to the answer's first sound."
)
LIVE_WAIT = _seconds("stagemesh_live_wait_seconds", "That time, by where it went.", "part")
LIVE_INTERRUPTIONS = _counter(
    "stagemesh_live_interruptions_total", "Times that a caller spoke over an answer."
)
LIVE_EARLY_STARTS = _counter(
    "stagemesh_live_early_starts_total", "Work begun at a short pause, by its fate.", "outcome"
)

ENGINE_BATCH_SIZE = Histogram(
    "stagemesh_engine_batch_size",
    "Requests in one step of an engine.",
    ["engine"],
    registry=WORKER,
    buckets=(1, 2, 4, 8, 16, 32, 64, 128, 256),
)
ENGINE_STEP_SECONDS = Histogram(
    "stagemesh_engine_step_seconds",
    "The time that one step of an engine takes.",
    ["engine"],
    registry=WORKER,
    buckets=_SECONDS,
)
WORKER_REQUESTS = Gauge("stagemesh_worker_requests", "Requests in this replica.", registry=WORKER)
WORKER_WAITING = Gauge(
    "stagemesh_worker_requests_waiting", "Those queued for compute.", registry=WORKER
)
GPU_USED = Gauge(
    "stagemesh_gpu_memory_used_bytes", "What all processes hold of a GPU.", ["gpu"], registry=WORKER
)
GPU_TOTAL = Gauge("stagemesh_gpu_memory_total_bytes", "A GPU's memory.", ["gpu"], registry=WORKER)

HELD = Gauge("stagemesh_held_bytes", "What this process holds for clients.", registry=WORKER)
HELD.set_function(lambda: BUDGET.held)
COORDINATOR.register(HELD)
