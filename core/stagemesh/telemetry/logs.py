"""Log lines, as text or JSON, that name their process and their request."""

from __future__ import annotations

import json
import logging
import os
import time
from contextvars import ContextVar
from datetime import UTC, datetime

FORMAT_VARIABLE = "STAGEMESH_LOG_FORMAT"
LEVEL_VARIABLE = "STAGEMESH_LOG_LEVEL"

# The id and the traceparent of the request that a task is serving.
REQUEST: ContextVar[tuple[str, str]] = ContextVar("request", default=("", ""))


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        request_id, traceparent = REQUEST.get()
        message = super().format(record)
        if not self._as_json:
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            return f"{clock} {self._process}{request_id and f' [{request_id}]'}: {message}"
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": message,
            "request_id": request_id,
            "trace_id": traceparent[3:35],
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def start_logging(process: str) -> None:
    """Set through the environment, which workers inherit."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, os.environ.get(FORMAT_VARIABLE) == "json"))
    level = logging.getLevelNamesMapping().get(os.environ.get(LEVEL_VARIABLE, "").upper())
    logging.basicConfig(handlers=[handler], level=max(level or 0, logging.WARNING))
    logging.captureWarnings(True)
    for package in ("stagemesh", "stagemesh_services", "stagemesh_coordinator"):
        logging.getLogger(package).setLevel(level or logging.INFO)
    # It reports each link that a clean stop ends.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "due to server stop" not in record.getMessage()
    )
