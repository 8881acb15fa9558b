"""What every request in a worker shares: the stage, and its place in the pipeline and in routes."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from stagemesh.chunk import CLIENT, MEDIA, is_field
from stagemesh.pipeline.spec import Edge, Pipeline
from stagemesh.telemetry.meter import CountHeld, uncounted
from stagemesh.v1.stage_pb2 import Route
from stagemesh_services.worker.loading import Code, LoadedStage
from stagemesh_services.worker.task import StageTask

log = logging.getLogger(__name__)


class Consumer(NamedTuple):
    edge: Edge
    address: str
    server_name: str


class RoutePart(NamedTuple):
    """The stage's part in one route."""

    session: int
    edges_in: list[Edge]
    consumers: list[Consumer]
    to_client: Edge | None
    # The output types that the client asked for, of any stage.
    outputs: frozenset[str]


def internal_fields(stage: Any) -> tuple[str, ...]:
    """The fields that a stage keeps from the client."""
    return _names(stage, "internal", is_field)


def _names(stage: Any, attribute: str, is_known: Callable[[Any], bool]) -> tuple[str, ...]:
    """A stage may have an attribute of that name for a purpose of its own."""
    names = getattr(stage, attribute, ())
    if not isinstance(names, tuple | list):
        return ()
    if unknown := [name for name in names if not is_known(name)]:
        log.warning("the stage's `%s` is ignored, since it names %.200r", attribute, unknown[0])
    return () if unknown else tuple(names)


class StageContext:
    def __init__(self, pipeline: Pipeline, name: str, stage: LoadedStage) -> None:
        self.name = name
        self.stage = stage
        # Set whenever the stage's code fails a request.
        self.failed = asyncio.Event()
        self.edges_in = {edge.source: edge for edge in pipeline.edges_into(name)}
        self.edges_out = {edge.target: edge for edge in pipeline.edges_from(name)}
        self.to_client = Edge(name, CLIENT, pipeline.stages[name].output_only)
        self.internal = internal_fields(stage.main.function)
        self.message_parts = _names(
            stage.main.function, "message_parts", ("text", *MEDIA).__contains__
        )
        # Most requests take a route that another has taken.
        self.part_in = lru_cache(1024)(self._read_part)
        self._consumers = (*self.edges_out, CLIENT)
        self.max_buffer_mb = pipeline.limits.max_buffer_mb

    def new_task(self, code: Code, count_held: CountHeld = uncounted) -> StageTask:
        consumers, max_buffer_mb = self._consumers, self.max_buffer_mb
        task = StageTask(self.name, code, self.edges_in, consumers, max_buffer_mb, count_held)
        task.failed = self.failed
        return task

    def _read_part(self, route: bytes) -> RoutePart | None:
        hops = Route.FromString(route).hops
        own = next((hop for hop in hops if hop.stage == self.name), None)
        if own is None:
            return None
        return RoutePart(
            own.session,
            [self.edges_in.get(source) or Edge(source, self.name) for source in own.sources],
            [
                Consumer(self.edges_out[hop.stage], hop.address, hop.server_name)
                for hop in hops
                if self.name in hop.sources
            ],
            self.to_client if own.output else None,
            frozenset(hop.output for hop in hops if hop.output),
        )
