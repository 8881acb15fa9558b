"""The release's source, for running its processes beside the checkout's."""

import atexit
import functools
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from paths import ROOT

COMMIT = "8950225"


@functools.cache
def released_source():
    """A folder that lasts as long as this process. It skips where the history is missing."""
    if not shutil.which("git"):
        pytest.skip(f"git is needed to export the release, {COMMIT}")
    done = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if done.returncode:
        pytest.skip(f"this checkout's history lacks the release, {COMMIT}")
    folder = Path(tempfile.mkdtemp(prefix="stagemesh-release-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def released_env(**more):
    """The environment in which `meshes.background`, `serving` and `cli` run the release."""
    folders = [released_source() / each for each in ("core", "services", "coordinator")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **more}
