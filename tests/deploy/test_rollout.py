"""Upgrades under load, with the generated manifests as real pods. `make test-rollout` runs it."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections import defaultdict
from importlib import metadata

import pytest

import cluster as clusters
from containers import BASE_IMAGE, make_base_image, require_compose
from meshes import cli, eventually
from paths import ROOT, SUPPORT
from released import released_env, released_source
from upgrade_load import said_by, write_version

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(not os.environ.get("STAGEMESH_TEST_ROLLOUT"), reason="make test-rollout"),
]

GRACE = 40
OURS, RELEASED = "localhost/stagemesh-test", "localhost/stagemesh-test-released"
WITH_STAGES = "FROM {}\nCOPY upgrade_stages.py /stages/\nENV PYTHONPATH=/stages\n"
# Over the checkout's image, so that the dependencies are not installed twice.
AS_RELEASED = """
FROM {}
USER root
RUN --mount=target=/src uv pip install --no-cache --python /opt/stagemesh --no-deps --reinstall .
RUN ! python3 -P -c 'import stagemesh_coordinator.live'
USER 10001
"""


class Rollout:
    def __init__(self, cluster):
        self.cluster = cluster
        cluster.environment["STAGEMESH_TOKEN"] = token = secrets.token_hex()
        tokens = (f"STAGEMESH_TOKEN={token}", f"STAGEMESH_MESH_TOKEN={secrets.token_hex()}")
        literals = (f"--from-literal={each}" for each in tokens)
        cluster.kubectl("create", "secret", "generic", "test", *literals)

    def write(self, version, repository=OURS, **stages):
        """Returns the commands at the head of the manifests."""
        is_ours = repository == OURS
        path = write_version(self.cluster.folder, version, detects=is_ours, **stages)
        flags = [f"--repository={repository}", f"--image={repository}:stages"]
        flags += [f"--grace={GRACE}"] if is_ours else []
        done = cli("deploy", "kubernetes", path, *flags, env=None if is_ours else released_env())
        assert done.returncode == 0, done.stderr
        # The one change: the node has fewer cores than there are pods.
        self.text = done.stdout.replace('cpu: "1"', "cpu: 100m")
        self.cluster.environment["file"] = str(file := path.with_name("manifests.yaml"))
        file.write_text(self.text)
        return "\n".join(re.findall(r"^#   (.*)", self.text, re.MULTILINE)).split("&&")

    def run(self, *commands):
        for command in commands:
            print(self.cluster.run("sh", "-c", command, timeout=600))

    def pods(self, stage):
        found = self.cluster.get("pods", f"--selector=stagemesh/stage={stage}")
        return sorted(pod["metadata"]["name"] for pod in found)

    def address(self, port):
        [service] = self.cluster.get("services", "--field-selector=metadata.name=test-coordinator")
        return f"{service['spec']['clusterIP']}:{port}"

    def only_the_new_is_left(self):
        kinds = "configmaps,services,deployments,poddisruptionbudgets,horizontalpodautoscalers"
        left = self.cluster.get(kinds, "--selector=app.kubernetes.io/instance=test")
        return len(left) == len(re.findall("^kind: ", self.text, re.MULTILINE))

    @contextlib.contextmanager
    def load(self, *callers):
        """Gives a function that returns each caller's results so far."""
        log = self.cluster.folder / "load.jsonl"
        script = [sys.executable, SUPPORT / "upgrade_load.py", *map(self.address, (50051, 8000))]

        def results():
            found = defaultdict(list)
            for line in map(json.loads, log.read_text().split("\n")[:-1]):
                found[line["caller"]].append(line)
            return found

        with (
            log.open("w") as out,
            subprocess.Popen(
                [*self.cluster.inside, *script, *callers],
                stdin=subprocess.PIPE,
                stdout=out,
                env=self.cluster.environment,
            ) as process,
        ):
            eventually(lambda: len(results()) == len(callers), 120)
            yield results
        assert process.returncode == 0


@pytest.fixture(scope="module")
def rollout():
    require_compose()
    source = released_source()
    make_base_image()
    version = metadata.version("stagemesh")
    with contextlib.ExitStack() as stack:

        def build(image, context, *flags, **options):
            return stack.enter_context(clusters.built(image, context, *flags, **options))

        flags = (f"--file={ROOT}/deploy/Dockerfile", f"--build-arg=BASE_IMAGE={BASE_IMAGE}")
        ours = build(f"{OURS}:{version}-base", ROOT, *flags)
        old = build(
            f"{RELEASED}:{version}-base", source, "--file=-", input=AS_RELEASED.format(ours)
        )
        images = [ours, old]
        for repository, base in ((OURS, ours), (RELEASED, old)):
            recipe = WITH_STAGES.format(base)
            images.append(build(f"{repository}:stages", SUPPORT, "--file=-", input=recipe))
        cluster = stack.enter_context(clusters.cluster())
        cluster.load(*images)
        yield Rollout(cluster)


def assert_moved(lines, old, new):
    """Every answer is whole and of one version, and there are some of each."""
    caller, errors = lines[0]["caller"], [line["error"] for line in lines if "error" in line]
    print(f"{caller}: {len(lines)} requests, errors: {errors[:3]}")
    # gRPC's core cancels a call that crosses its GOAWAY, which only an open channel can do.
    may_cross = caller in ("one_connection", "shared_stream")
    assert len(errors) <= may_cross and all("CANCELLED" in each for each in errors)
    assert {line["said"] for line in lines if "said" in line} == {said_by(old), said_by(new)}


def test_upgrades_fail_no_request_and_mix_no_versions(rollout):
    try:
        from_the_release(rollout)
        with_a_live_call(rollout)
    except BaseException:
        rollout.cluster.report()
        raise


def from_the_release(rollout):
    rollout.write(1, RELEASED)
    rollout.run('kubectl apply -f "$file"', "kubectl rollout status deployment/test-coordinator")
    # A coordinator of the release refuses what comes over an open connection while it drains.
    with rollout.load("new_connections") as results:
        rollout.run(*rollout.write(2, say={"args": {"load_seconds": 15}}))
        assert rollout.only_the_new_is_left()
        eventually(lambda: len(rollout.cluster.get("pods")) == 6, 120)
    assert_moved(results()["new_connections"], 1, 2)


def with_a_live_call(rollout):
    """The old stages are removed too early here, and still outlive the call."""
    cluster, hears = rollout.cluster, rollout.pods("hear")
    movers = ("new_connections", "one_connection", "shared_stream", "http", "new_calls")
    with rollout.load(*movers, "long_call") as results:
        slow = {"args": {"load_seconds": 25}}
        apply, status, wait, prune = rollout.write(3, answer={"replicas": 2}, detect=slow)
        started = time.time()
        rollout.run(apply, status, prune)
        pruned = time.time()
        rollout.run(wait)
        eventually(lambda: len(cluster.get("pods")) == 7, 120)
    found = results()
    for caller in movers:
        assert_moved(found[caller], 2, 3)
    *turns, end = found["long_call"]
    assert {turn["said"] for turn in turns} == {said_by(2)}
    assert f"shutting down: the session had {GRACE} s to end" in end["error"]
    assert turns[-1]["at"] > started + GRACE + 25
    print(f"{len(turns)} turns in one call, until {turns[-1]['at'] - pruned:.0f} s after the prune")

    assert rollout.pods("hear") == hears and rollout.only_the_new_is_left()
    for pod in cluster.get("pods"):
        assert [each["restartCount"] for each in pod["status"]["containerStatuses"]] == [0]
    command = (sys.executable, "-m", "stagemesh_coordinator", "status")
    shown = cluster.run(*command, "--address", rollout.address(50051))
    print(shown)
    assert f"({rollout.pods('say')[0].rsplit('-', 2)[0]})" in shown
