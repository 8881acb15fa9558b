"""W3C trace context, and OpenTelemetry spans made from the stages' reports."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterable

from stagemesh.errors import MeshError
from stagemesh.v1.mesh_pb2 import StageSummary

log = logging.getLogger(__name__)

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def valid_traceparent(header: str) -> str:
    """The standard has a malformed header ignored, not refused."""
    return header if header and _TRACEPARENT.fullmatch(header) else ""


class Tracer:
    """Writes a request's spans when it is over, so workers need no exporter and pay nothing."""

    def __init__(self, pipeline: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        name = os.environ.get("OTEL_SERVICE_NAME", "stagemesh")
        # It flushes when the process exits.
        provider = TracerProvider(resource=Resource.create({"service.name": name}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("stagemesh")
        self._pipeline = pipeline

    @classmethod
    def from_environment(cls, pipeline: str) -> Tracer | None:
        if not any(os.environ.get(name) for name in _ENDPOINTS):
            return None
        try:
            return cls(pipeline)
        except ImportError:
            log.warning("an OTLP endpoint is set; to export spans, pip install 'stagemesh[otel]'")
            return None

    def export(
        self,
        request_id: str,
        traceparent: str,
        seconds: float,
        stages: Iterable[StageSummary],
        error: MeshError | None,
    ) -> None:
        from opentelemetry import propagate, trace

        end = time.time_ns()
        start = end - int(seconds * 1e9)
        root = self._tracer.start_span(
            self._pipeline,
            propagate.extract({"traceparent": traceparent} if traceparent else {}),
            trace.SpanKind.SERVER,
            {"stagemesh.request_id": request_id},
            start_time=start,
        )
        for stage in stages:
            began = start + int(stage.start_seconds * 1e9)
            attributes = {f"stagemesh.{field.name}": value for field, value in stage.ListFields()}
            span = self._tracer.start_span(
                stage.stage,
                trace.set_span_in_context(root),
                attributes=attributes,
                start_time=began,
            )
            if error is not None and error.stage == stage.stage:
                span.set_status(trace.StatusCode.ERROR, str(error))
            span.end(began + int(stage.duration_seconds * 1e9))
        if error is not None:
            root.set_status(trace.StatusCode.ERROR, str(error))
        root.end(end)
