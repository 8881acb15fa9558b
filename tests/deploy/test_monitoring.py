"""The metrics, and the dashboard and alerts that read them, under a real Prometheus."""

import contextlib
import json
import os
import re
import shutil
import threading
import urllib.error
import wave
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from containers import daemon, program, query, run
from meshes import background, eventually, free_address, http_get, is_ready, write_pipeline
from paths import ROOT
from stagemesh import Audio, Client, MeshError
from stagemesh.telemetry import metrics, playback
from stagemesh.telemetry.tallies import Distribution, Tally

DEPLOY = ROOT / "deploy"
PANELS = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
TOKEN = "for-the-test"
# These may stay at 0 here. test_admission.py checks the values of their metrics.
MAY_BE_ZERO = {"Spare capacity", "Slack, lowest 5%", "Listeners", "Callers waiting", "Refusals/s"}

# Stands in for both of NVIDIA's libraries: one GPU, a quarter full.
DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, char **gpu) { *gpu = "GPU-0123"; return i; }
int nvmlDeviceGetUUID(char *gpu, char *uuid, unsigned size) { strcpy(uuid, gpu); return 0; }
int nvmlDeviceGetMemoryInfo(char *gpu, unsigned long long *bytes) {
  bytes[0] = 80ULL << 30, bytes[1] = 60ULL << 30, bytes[2] = 20ULL << 30;
  return strcmp(gpu, "GPU-0123");
}
"""

VOICE = """
import asyncio
from stagemesh import Audio, Chunk
from stagemesh.telemetry.meter import current_meter

async def stutter(request):
    await request.gather()
    for _ in range(2):
        yield Chunk(token_ids=[1], audio=Audio(pcm=bytes(160), sample_rate=8000))
        await asyncio.sleep(0.03)

async def answer(request):
    async for _ in request.inputs:
        pass
    current_meter().input_tokens, current_meter().cached_tokens = 8, 6
    yield Chunk(text="Well.")

answer.openai_tasks, answer.message_parts = ("chat",), ("audio",)

async def drone(request):
    await request.gather()
    await asyncio.sleep(0.1)
    yield Chunk(audio=Audio(pcm=bytes(960_000), sample_rate=8000))
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """`stagemesh serve` under load, scraped with the configuration that compose uses."""
    prometheus, folder = program("prometheus"), tmp_path_factory.mktemp("watched")
    run(program("gcc"), "-shared", "-fPIC", "-xc", "-o", folder / "libcuda.so.1", "-", input=DRIVER)
    shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ml.so.1")
    (folder / "voice.py").write_text(VOICE)
    (folder / "token").write_text(TOKEN)
    stages = {
        "slow": {"uses": "stages:Doubler", "params": {"seconds": 0.1}},
        "speak": {"uses": "voice:stutter", "devices": "cpu", "replicas": 2, "output": "audio"},
        "answer": {"uses": "voice:answer", "devices": "cpu", "output": "text"},
        "say": {"uses": "voice:drone", "devices": "cpu", "output": "audio"},
        "detect": {"uses": "detector", "devices": "cpu", "output": "data", "standalone": True},
    }
    path = write_pipeline(folder, stages, ["slow speak", "answer say"])
    grpc, http, address = free_address(), free_address(), free_address()
    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    config = config.replace("coordinator:8000", http).replace(": 5s", ": 1s")
    (folder / "prometheus.yml").write_text(config.replace("/run/stagemesh/client", str(folder)))
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    flags = ("--listen", grpc, "--http", http, "--token-file", folder / "token")
    settings = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    env = {**os.environ, "LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"}
    over = threading.Event()

    def load(text):
        while not over.wait(0.02):
            with contextlib.suppress(MeshError):
                list(client.generate(text, outputs=["speak"], timeout=30))

    def talk():
        """Each question has a pause in it, and is asked while the last answer still plays."""
        with wave.open(str(ROOT / "examples/question.wav")) as file:
            words, second = file.readframes(16000), bytes(32000)
        question = Audio(pcm=words + second[:8000] + words + second, sample_rate=16000)
        with client.call() as call:
            while not over.wait(0.5):
                call.send(question)
                next(event for event in call if event.kind == "answer_ended")

    with (
        background("serve", path, *flags, env=env),
        daemon(folder / "log", prometheus, *settings, f"--web.listen-address={address}"),
        Client(grpc, token=TOKEN) as client,
        ThreadPoolExecutor(17) as pool,
    ):
        eventually(lambda: is_ready(client), 120)
        for text in ["1"] * 15 + ["not a number"]:
            pool.submit(load, text)
        talking = pool.submit(talk)
        try:
            yield SimpleNamespace(prometheus=address, http=http)
        finally:
            over.set()
        talking.result()


def shown(watched, title, by="stage"):
    """A panel's values by one label, once one of them is above 0."""
    [panel] = [each for each in PANELS if each["title"] == title]
    [target] = panel["targets"]
    expression = target["expr"].replace("$__rate_interval", "20s").replace("$pipeline", "test")

    def values():
        found = query(watched.prometheus, expression)
        return (title in MAY_BE_ZERO or any(value > 0 for _, value in found)) and found

    found = eventually(values, 90)
    # Only a coordinator of several processes has `process`, which its own tests check.
    for label in set(re.findall(r"{{(\w+)}}", target["legendFormat"])) - {"process"}:
        assert any(label in labels for labels, _ in found)
    return {labels.get(by): value for labels, value in found}


def test_prometheus_finds_every_process_given_the_token(watched):
    def stages():
        return sorted(each.get("stage", "") for each, _ in query(watched.prometheus, "up == 1"))

    eventually(lambda: stages() == ["", "answer", "detect", "say", "slow", "speak", "speak"], 90)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        http_get(watched.http, "/targets")


@pytest.mark.parametrize("title", [panel["title"] for panel in PANELS])
def test_every_panel_has_data(watched, title):
    assert shown(watched, title)


def test_the_panels_tell_the_truth(watched):
    queued = shown(watched, "Bottleneck: queue time per request")
    assert queued["slow"] > queued.get("speak", 0) == 0
    assert shown(watched, "GPU memory") == {"slow": 0.25}
    assert 1 < shown(watched, "Batch size")["slow"] <= 4
    assert shown(watched, "Errors")["speak"] == 0
    assert shown(watched, "Audio real-time factor")["speak"] > 1
    underruns = shown(watched, "Audio underruns/s")
    assert underruns.keys() == {"speak", "say"} and underruns["say"] == 0
    # What the autoscaler reads.
    waiting = 'stagemesh_worker_requests_waiting{stage="slow"} > 0'
    eventually(lambda: query(watched.prometheus, waiting))


def test_the_panels_of_calls_tell_the_truth(watched):
    assert shown(watched, "Live sessions") == {None: 1}
    eventually(lambda: shown(watched, "Prefix hits") == {"answer": pytest.approx(0.75)})
    assert list(shown(watched, "Live answers/s", "status")) == ["completed"]
    eventually(lambda: all(shown(watched, "Early starts/s", "outcome").values()))
    waits = shown(watched, "Where that time goes", "part")
    assert waits.keys() == {"detection", "transcription", "text", "speech"}


def test_every_series_that_an_alert_reads_exists(watched):
    [group] = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    text = " ".join(rule["expr"] for rule in group["rules"])
    for name in set(re.findall(r"\b(?:stagemesh|process)_\w+", text)):
        series = f'{name}{{job="stagemesh", pipeline="test"}}'
        eventually(lambda series=series: query(watched.prometheus, series), 90)


def test_promtool_passes_the_alerts():
    run(program("promtool"), "test", "rules", ROOT / "tests/data/alerts.yml")


def test_the_docs_list_every_metric():
    page = (ROOT / "docs/reference/metrics.md").read_text()
    families = [*metrics.COORDINATOR.collect(), *metrics.WORKER.collect()]
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    [group] = yaml.safe_load((DEPLOY / "kubernetes/rules.yml").read_text())["groups"]
    names |= {rule["record"] for rule in group["rules"]}
    assert set(re.findall(r"`(stagemesh_\w+)`", page)) == names


def test_tallies_read_as_the_librarys_own_metrics_do():
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    ours.register(tally := Tally("n_total", "N.", ("a",)))
    ours.register(distribution := Distribution("s", "S.", ("a",), (0.5, 1, 10)))
    counter = Counter("n_total", "N.", ["a"], registry=theirs)
    histogram = Histogram("s", "S.", ["a"], registry=theirs, buckets=(0.5, 1, 10))
    for label, value in zip("xyxxxy", (0, 0.5, 0.75, 1, 11, 10), strict=True):
        tally.totals[label,] += value
        distribution.observe(value, (label,))
        counter.labels(label).inc(value)
        histogram.labels(label).observe(value)
    expected = generate_latest(theirs).splitlines()
    assert generate_latest(ours).splitlines() == [ln for ln in expected if b"_created" not in ln]


def test_an_underrun_is_a_chunk_that_comes_after_its_turn_ran_dry(monkeypatch):
    clock = SimpleNamespace(monotonic=None)
    monkeypatch.setattr(playback, "time", clock)
    second = Audio(pcm=bytes(400), sample_rate=100, channels=2)
    played = playback.Playback()
    for now, turn, underruns in [(7, 0, 0), (7.5, 0, 0), (9, 0, 0), (10.5, 0, 1), (99, 1, 1)]:
        clock.monotonic = lambda now=now: now
        played.add(second, turn)
        assert played.underruns == underruns
    clock.monotonic = lambda: 999
    played.add(Audio(file=b"encoded"), 1)
    played.add(Audio(sample_rate=100), 1)
    assert (played.seconds, played.underruns) == (5, 1)


def test_one_stall_is_one_underrun(monkeypatch):
    arrivals = [0, *range(100, 190), 300]
    monkeypatch.setattr(playback, "time", SimpleNamespace(monotonic=iter(arrivals).__next__))
    played, second = playback.Playback(), Audio(pcm=bytes(200), sample_rate=100)
    for _ in arrivals[:-1]:
        played.add(second, 0)
    assert played.underruns == 1
    played.add(second, 0)
    assert played.underruns == 2
