"""The Grafana dashboard, which is far shorter to read as code than as JSON."""

from __future__ import annotations

import json
from typing import Any

from stagemesh_coordinator.deploy.folder import MARK

_SOURCE = {"type": "prometheus", "uid": "${source}"}
_BY_STAGE = "{{stage}}"


def _series(name: str, *matchers: str) -> str:
    return f"stagemesh_{name}{{" + ", ".join(['pipeline=~"$pipeline"', *matchers]) + "}"


def _rate(name: str, *matchers: str, by: str = "stage") -> str:
    return f"sum by ({by}) (rate({_series(name, *matchers)}[$__rate_interval]))"


def _mean(name: str, by: str = "stage") -> str:
    return f"{_rate(name + '_sum', by=by)} / ({_rate(name + '_count', by=by)} > 0)"


def _p95(name: str, by: str = "stage") -> str:
    return f"histogram_quantile(0.95, {_rate(name + '_bucket', by=f'{by}, le')}) >= 0"


def _level(name: str, *matchers: str, by: str = "stage") -> str:
    # Every coordinator reports the whole stage, so a sum would count it many times.
    return f"max by ({by}) ({_series(name, *matchers)})"


_AUDIO = f"({_rate('stage_audio_seconds_total')} > 0)"
_PROMPTS = _rate("stage_tokens_total", 'direction="input"')
_GPU_USED, _GPU_TOTAL = (
    _level(f"gpu_memory_{part}_bytes", by="stage, gpu") for part in ("used", "total")
)

# The title, the unit, the query, the legend, and how to read it.
_PANELS = [
    (
        "Bottleneck: queue time per request",
        "s",
        _mean("stage_queue_seconds"),
        _BY_STAGE,
        "The highest line is the stage to give more replicas.",
    ),
    ("Requests queued", "short", _level("stage_requests_waiting"), _BY_STAGE, ""),
    (
        "Engine busy",
        "percentunit",
        f"avg by (stage) ({_rate('engine_step_seconds_sum', by='stage, instance')})",
        _BY_STAGE,
        "Time spent in steps. A busy engine has room for as long as its batches are not full.",
    ),
    ("Requests", "reqps", _rate("requests_total", by="code") + " > 0", "{{code}}", ""),
    (
        "Errors",
        "reqps",
        _rate("stage_requests_total", 'outcome="error"'),
        _BY_STAGE,
        "By the stage that caused them.",
    ),
    ("Request duration, p95", "s", _p95("request_duration_seconds", "pipeline"), "p95", ""),
    (
        "Time to first chunk, p95",
        "s",
        _p95("stage_first_chunk_seconds"),
        _BY_STAGE,
        "From the stage's first input, so it leaves out the stages before it.",
    ),
    ("Tokens/s", "short", _rate("stage_tokens_total", 'direction="output"'), _BY_STAGE, ""),
    ("Batch size", "short", _mean("engine_batch_size"), _BY_STAGE, "The mean over steps."),
    (
        "Bytes per edge",
        "Bps",
        _rate("edge_bytes_total", by="stage, to, transport"),
        "{{stage}} to {{to}} ({{transport}})",
        "",
    ),
    (
        "Audio real-time factor",
        "none",
        f"{_rate('stage_duration_seconds_sum')} / {_AUDIO}",
        _BY_STAGE,
        "Seconds taken per second of audio, with waits for input. Above 1 it cannot keep up.",
    ),
    (
        "Audio underruns/s",
        "short",
        f"{_rate('stage_audio_underruns_total')} and {_AUDIO}",
        _BY_STAGE,
        "Chunks that a listener would have had to wait for.",
    ),
    (
        "GPU memory",
        "percentunit",
        f"{_GPU_USED} / {_GPU_TOTAL}",
        "{{stage}} {{gpu}}",
        "Of the whole GPU, so stages that share one show the same.",
    ),
    (
        "Replicas",
        "short",
        _level("stage_replicas", by="stage, state") + " > 0",
        "{{stage}} {{state}}",
        "",
    ),
    (
        "CPU",
        "percentunit",
        'rate(process_cpu_seconds_total{pipeline=~"$pipeline", pipeline!=""}[$__rate_interval])',
        "{{stage}} {{instance}} {{process}}",
        "Of one core. Lines without a stage are coordinators, which are full at about 100%.",
    ),
    (
        "Spare capacity",
        "percentunit",
        f"avg({_series('spare_capacity')})",
        "spare",
        "At 0 no more listeners can be served in time, and new callers wait or are refused.",
    ),
    (
        "Slack, lowest 5%",
        "s",
        f"histogram_quantile(0.05, {_rate('audio_slack_seconds_bucket', by='le')}) >= 0",
        "p5",
        "The sound that a listener had left when more came. At 0 it had run dry.",
    ),
    ("Listeners", "short", f"sum({_series('listeners')})", "playing", ""),
    ("Callers waiting", "short", f"sum({_series('callers_waiting')})", "waiting", ""),
    ("Wait for admission, p95", "s", _p95("admission_wait_seconds", "pipeline"), "p95", ""),
    ("Refusals/s", "short", _rate("refusals_total", by="reason"), "{{reason}}", ""),
    ("Live sessions", "short", f"sum({_series('live_sessions')})", "open", ""),
    (
        "End of speech to first sound, p95",
        "s",
        _p95("live_first_sound_seconds", "pipeline"),
        "p95",
        "What a caller waits for an answer, less the network's delay.",
    ),
    (
        "Where that time goes",
        "s",
        _mean("live_wait_seconds", "part"),
        "{{part}}",
        "Means, which add up to the mean wait. Work that an early start hid counts as none.",
    ),
    (
        "Live answers/s",
        "short",
        _rate("live_answers_total", by="status") + " > 0",
        "{{status}}",
        "An answer that is interrupted after its last sound was sent counts as completed.",
    ),
    (
        "Interruptions/s",
        "short",
        _rate("live_interruptions_total", by="pipeline"),
        "interruptions",
        "Callers who spoke over an answer. One for every answer suggests that it echoes.",
    ),
    (
        "Early starts/s",
        "short",
        _rate("live_early_starts_total", by="outcome"),
        "{{outcome}}",
        "Work begun at a short pause. It is dropped if the speaker goes on.",
    ),
    (
        "Prefix hits",
        "percentunit",
        f"{_rate('stage_cached_tokens_total')} / ({_PROMPTS} > 0)",
        _BY_STAGE,
        "The share of prompt tokens that came from the prefix cache.",
    ),
]


def _panel(index: int, title: str, unit: str, query: str, legend: str, text: str) -> dict[str, Any]:
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": title,
        "description": text,
        "datasource": _SOURCE,
        "gridPos": {"x": index % 3 * 8, "y": index // 3 * 8, "w": 8, "h": 8},
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": [{"refId": "A", "expr": query, "legendFormat": legend}],
    }


def dashboard_json() -> str:
    pipeline = {
        "name": "pipeline",
        "type": "query",
        "datasource": _SOURCE,
        "query": "label_values(stagemesh_requests_in_flight, pipeline)",
        "refresh": 2,
    }
    source = {"name": "source", "type": "datasource", "query": "prometheus"}
    dashboard = {
        "uid": "stagemesh",
        "title": "stagemesh",
        "description": f"Which stage is the bottleneck? {MARK}",
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "5s",
        "time": {"from": "now-15m", "to": "now"},
        "templating": {"list": [source, pipeline]},
        "panels": [_panel(index, *panel) for index, panel in enumerate(_PANELS)],
    }
    return json.dumps(dashboard, indent=1) + "\n"
