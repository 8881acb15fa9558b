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
from stagemesh.pipeline.load import load_pipeline, runnable
from stagemesh.pipeline.placement.devices import place
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.children import Child

_STOP_SECONDS = 20


def launch(
    pipeline: str | os.PathLike[str],
    *,
    overrides: Sequence[str] = (),
    model: str | os.PathLike[str] | None = None,
    cpu: bool = False,
) -> contextlib.AbstractContextManager[Client]:
    """Starts a mesh on free local ports, yields its client when all is loaded, and stops it after.

    `overrides`, `model` and `cpu` are as `--set`, `--model` and `--cpu`. An invalid pipeline raises
    PipelineError, and a stage that fails to load a MeshError that names it.
    """
    return launch_loaded(runnable(load_pipeline(pipeline, overrides, model=model, cpu=cpu)))


def import_path() -> dict[str, str]:
    """The environment in which a child can import whatever this program can."""
    return {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}


@contextlib.contextmanager
def launch_loaded(pipeline: Pipeline) -> Iterator[Client]:
    # For its errors: a GPU that does not exist is found before anything starts.
    place(pipeline, [name for name, stage in pipeline.stages.items() if not stage.addresses])
    child = Child("stagemesh_coordinator.launched", pipeline.name, pipeline, {}, import_path())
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
