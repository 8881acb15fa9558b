"""Helpers for tests that need Docker, Prometheus or Kubernetes."""

import contextlib
import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
import urllib.parse
from pathlib import Path

import pytest

from meshes import free_address, http_get
from stagemesh import Client

BASE_IMAGE = "stagemesh-test-base"


def lacking(reason):
    """Where the tools have been installed, a skip would hide that the installation broke."""
    (pytest.fail if os.environ.get("STAGEMESH_TEST_TOOLS") else pytest.skip)(reason)


def program(name):
    path = os.pathsep.join([os.environ.get("STAGEMESH_TEST_TOOLS", ""), os.environ["PATH"]])
    return shutil.which(name, path=path.lstrip(os.pathsep)) or lacking(f"{name} is not installed")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


@contextlib.contextmanager
def daemon(log, *command):
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def query(address, expression):
    """Prometheus's answer as pairs of labels and value, or none while it is starting."""
    try:
        path = "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        result = json.loads(http_get(address, path))["data"]["result"]
    except OSError as error:
        assert getattr(error, "code", 503) == 503, f"{expression}: {error.read()}"
        return []
    return [(each["metric"], float(each["value"][1])) for each in result]


def require_compose():
    for words in (["info"], ["compose", "version"], ["buildx", "version"]):
        if subprocess.run([program("docker"), *words], capture_output=True).returncode:
            lacking(f"`docker {' '.join(words)}` fails")


def make_base_image():
    """Debian with Python, made here so that no registry is needed."""
    if run("docker", "images", "--quiet", BASE_IMAGE):
        return
    if os.geteuid():
        lacking("debootstrap needs root")
    debootstrap = program("debootstrap")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        packages = "--include=python3,python3-venv"
        run(debootstrap, "--variant=minbase", packages, "bookworm", root)
        shutil.rmtree(root / "var/cache/apt/archives")
        # Containers trust what this machine trusts, which matters behind a proxy.
        trusted = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
        shutil.copy(trusted, root / "etc/trusted.pem")
        names = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")
        variables = " ".join(f"{name}=/etc/trusted.pem" for name in names)
        change = f"ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin {variables}"
        run("tar", "-C", root, "-cf", f"{root}.tar", ".")
        run("docker", "import", "--change", change, f"{root}.tar", BASE_IMAGE)


# The user, folder and arguments of prom/prometheus.
_PROMETHEUS_IMAGE = f"""
FROM {BASE_IMAGE}
RUN apt-get update && apt-get install --yes --no-install-recommends wget \\
    && install -d -o nobody /prometheus
COPY prometheus /usr/local/bin/
USER nobody
WORKDIR /prometheus
CMD ["prometheus", "--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=."]
"""


class Project:
    """A compose project on free ports. Grafana, which only a registry has, is never started."""

    def __init__(self, *files):
        self.name = f"stagemesh-test-{secrets.token_hex(4)}"
        self.addresses = {name: free_address() for name in ("GRPC", "HTTP", "PROMETHEUS")}
        self._command = ["docker", "compose", "-p", self.name, *(f"--file={f}" for f in files)]
        self._environment = {
            **os.environ,
            **{f"STAGEMESH_{n}_PORT": a.split(":")[1] for n, a in self.addresses.items()},
            "STAGEMESH_BASE_IMAGE": BASE_IMAGE,
            "STAGEMESH_PROMETHEUS_IMAGE": f"{self.name}-prometheus",
        }

    def compose(self, *words):
        return run(*self._command, *words, env=self._environment)

    def up(self):
        services = set(self.compose("config", "--services").split()) - {"grafana"}
        self.compose("up", "--wait", "--wait-timeout=900", *services)

    def containers(self, service):
        return json.loads(run("docker", "inspect", *self.compose("ps", "-aq", service).split()))

    def token(self):
        return self.compose("exec", "-T", "coordinator", "cat", "/run/stagemesh/client/token")

    def scraped(self):
        """The stage of each target that is up. The coordinator's is empty."""
        found = query(self.addresses["PROMETHEUS"], "up == 1")
        return sorted(labels.get("stage", "") for labels, _ in found)

    @contextlib.contextmanager
    def running(self):
        prometheus = program("prometheus")
        make_base_image()
        image = self._environment["STAGEMESH_PROMETHEUS_IMAGE"]
        with tempfile.TemporaryDirectory() as context:
            shutil.copy(prometheus, context)
            run("docker", "build", "--tag", image, "--file=-", context, input=_PROMETHEUS_IMAGE)
        try:
            self.up()
            with Client(self.addresses["GRPC"], token=self.token()) as self.client:
                yield self
        finally:
            print(self.compose("logs", "--tail=40"))
            self.compose("down", "--volumes", "--timeout=1")
            images = run("docker", "images", "--format={{.Repository}}", f"{self.name}-*")
            run("docker", "rmi", *images.split())
