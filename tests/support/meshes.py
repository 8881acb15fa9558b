"""Helpers for tests that run real meshes."""

import contextlib
import queue
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import stagemesh
from paths import SUPPORT
from stagemesh import Client, MeshError

COMMAND = [sys.executable, "-m", "stagemesh_coordinator"]


def write_pipeline(folder, stages, edges=(), **more):
    """Stages default to the puppet. An edge is a dict, or "a b" for one from a to b."""
    path = folder / "pipeline.yaml"
    document = {
        "name": "test",
        "stages": {name: {"uses": "stages:puppet", **keys} for name, keys in stages.items()},
        "edges": [
            dict(zip(("from", "to"), edge.split(), strict=True)) if isinstance(edge, str) else edge
            for edge in edges
        ],
        **more,
    }
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    with contextlib.suppress(FileExistsError):
        (folder / "stages.py").symlink_to(SUPPORT / "stages.py")
    return path


def mesh_fixture(stages, edges=(), **more):
    """A module's mesh. After each test that uses it, no stage may hold a request."""

    @pytest.fixture(scope="module")
    def running(tmp_path_factory):
        path = write_pipeline(tmp_path_factory.mktemp("mesh"), stages, edges, **more)
        with stagemesh.launch(path) as client:
            yield client

    @pytest.fixture
    def mesh(running):
        yield running
        wait_until_idle(running)

    return running, mesh


def eventually(check, seconds=30):
    """Returns check()'s first true result. The limit is against hangs, not a measure of speed."""
    start = time.monotonic()
    while not (result := check()):
        waited = time.monotonic() - start
        assert waited < seconds, f"still false after {seconds} s"
        # Asking often would take a tenth of a core from a model that loads.
        time.sleep(0.02 if waited < 5 else 0.1)
    return result


def replicas(client, stage=None):
    stages = client.describe().stages
    return [replica for each in stages if stage in (None, each.name) for replica in each.replicas]


def wait_until_idle(client):
    eventually(lambda: not any(replica.active_requests for replica in replicas(client)))
    eventually(lambda: not metric(client, "stagemesh_requests_in_flight"))


def http_get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", timeout=10) as response:
        return response.read().decode()


def metric(client, name, address=None, **labels):
    """The sum of the samples that have these labels."""
    text = http_get(address or client.describe().http_address, "/metrics")
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def failure(stream):
    with pytest.raises(MeshError) as caught:
        list(stream)
    return caught.value


def events(log):
    return log.read_text().split() if log.exists() else []


class Talk:
    """Input that a test sends piece by piece."""

    def __init__(self):
        self.queue = queue.Queue()
        self.say = self.queue.put

    def end(self):
        self.queue.put(None)

    def __iter__(self):
        return iter(self.queue.get, None)


def free_address():
    # Not at the top: workers import this module too, and do not have the benchmarks.
    from benchmarks.relay.processes import free_ports

    return f"127.0.0.1:{free_ports(1)[0]}"


def cli(*args, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextlib.contextmanager
def background(*args, **options):
    process = subprocess.Popen([*COMMAND, *map(str, args)], **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def is_ready(client, model=""):
    try:
        stages = client.describe(model=model).stages
    except MeshError:
        return False
    return all(any(replica.state == "ready" for replica in stage.replicas) for stage in stages)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@contextlib.contextmanager
def serving(pipeline, *flags, command="serve", **options):
    """A coordinator's process and a client of it, once every stage is ready."""
    address = free_address()
    flags = ("--listen", address, "--http", "127.0.0.1:0", *flags)
    with background(command, pipeline, *flags, **options) as process, Client(address) as client:
        eventually(lambda: is_ready(client), 60)
        yield process, client


def all_ready(client, count):
    return [replica.state for replica in replicas(client)] == ["ready"] * count


def wait_for_replacement(client, pid, count):
    """A dead replica looks ready until the coordinator's own link to it has broken."""
    eventually(lambda: all(replica.pid != pid for replica in replicas(client)), 120)
    eventually(lambda: all_ready(client, count), 120)


def texts(stream):
    return [chunk.text for chunk in stream]
