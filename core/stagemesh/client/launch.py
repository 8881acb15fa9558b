"""`launch`: a whole mesh for the length of a `with` block."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from grpc import StatusCode

from stagemesh.client.blocking import Client
from stagemesh.errors import MeshError
from stagemesh.pipeline.load import Reference, runnable
from stagemesh.pipeline.placement.devices import place_served
from stagemesh.pipeline.several import load_pipelines
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.children import Child, packed

_STOP_SECONDS = 20


def launch(
    pipeline: Reference | Sequence[Reference],
    *,
    overrides: Sequence[str] = (),
    model: Reference | None = None,
    cpu: bool = False,
) -> contextlib.AbstractContextManager[Client]:
    """Starts a mesh on free local ports, yields its client when all is loaded, and stops it after.

    Several pipelines are served together. `overrides`, `model` and `cpu` are as `--set`, `--model`
    and `--cpu`. An invalid pipeline raises PipelineError, and a stage that fails to load a
    MeshError that names it.
    """
    references = [pipeline] if isinstance(pipeline, str | os.PathLike) else pipeline
    pipelines = load_pipelines(references, overrides, model=model, cpu=cpu)
    return launch_loaded(*map(runnable, pipelines))


def import_path() -> dict[str, str]:
    """The environment in which a child can import whatever this program can."""
    return {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}


def check_can_serve() -> None:
    """Serving needs process groups and signals, so that no process outlives its mesh."""
    if not hasattr(os, "killpg"):
        message = (
            "a mesh cannot be served on Windows; serve it on Linux, in WSL 2 or in Docker, and "
            "give this client its address"
        )
        raise MeshError(StatusCode.UNIMPLEMENTED, message)


@contextlib.contextmanager
def launch_loaded(
    first: Pipeline, *others: Pipeline, voices: str | None = None
) -> Iterator[Client]:
    check_can_serve()
    # For its errors: a GPU that does not exist is found before anything starts.
    place_served([first, *others])
    settings = {"others": list(map(packed, others)), "voices": voices}
    child = Child("stagemesh_coordinator.launched", first.name, first, settings, import_path())
    try:
        event = json.loads(child.events.readline() or "{}")
        if "address" not in event:
            message = event.get("error", "the coordinator exited before it was ready")
            raise MeshError(StatusCode.FAILED_PRECONDITION, message, event.get("stage", ""))
        with Client(event["address"]) as client:
            yield client
    finally:
        child.process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(_STOP_SECONDS)
        finally:
            child.reap()
