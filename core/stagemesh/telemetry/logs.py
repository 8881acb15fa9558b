"""Log lines, as text or JSON, that name their process and their request.

Any message or exception may hold a client's text, so every record is made plain here.
"""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import time
import warnings
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from stagemesh.telemetry.plain_text import marked_lines, one_line

FORMAT_VARIABLE = "STAGEMESH_LOG_FORMAT"
LEVEL_VARIABLE = "STAGEMESH_LOG_LEVEL"

# The id and the traceparent of the request that a task is serving.
REQUEST: ContextVar[tuple[str, str]] = ContextVar("request", default=("", ""))

log = logging.getLogger(__name__)


class _Formatter(logging.Formatter):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        request_id, traceparent = REQUEST.get()
        try:
            message = super().format(record).rstrip("\n")
        except Exception as error:  # Or `logging` would print the record itself, as it is.
            message = f"cannot format what {record.pathname}:{record.lineno} logged: {error!r}"
        if not self._as_json:
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            request = request_id and f" [{one_line(request_id)}]"
            return f"{clock} {self._process}{request}: {marked_lines(message)}"
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": marked_lines(message, "\n"),
            "request_id": one_line(request_id),
            "trace_id": one_line(traceparent[3:35]),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def start_logging(process: str) -> None:
    """Set through the environment, which workers inherit. Call it before gRPC is first used."""
    # Here, since it imports aiohttp, which the commands that serve nothing can do without.
    from stagemesh.telemetry.strangers import StrangerFilter

    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, os.environ.get(FORMAT_VARIABLE) == "json"))
    handler.addFilter(StrangerFilter())
    level = logging.getLevelNamesMapping().get(os.environ.get(LEVEL_VARIABLE, "").upper())
    logging.basicConfig(handlers=[handler], level=max(level or 0, logging.WARNING))
    logging.captureWarnings(True)
    # gRPC's core writes a line of its own for each bad header or handshake, past any filter.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # They quote the headers of a form's parts.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="aiohttp")
    for package in ("stagemesh", "stagemesh_services", "stagemesh_coordinator"):
        logging.getLogger(package).setLevel(level or logging.INFO)
    # It reports each link that a clean stop ends.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "due to server stop" not in record.getMessage()
    )
    # Python would print these itself.
    sys.excepthook = lambda *exc_info: log.error("the process failed", exc_info=exc_info)
    threading.excepthook = lambda args: _log_lost("a thread failed", args)
    sys.unraisablehook = lambda args: _log_lost(args.err_msg or "an exception was ignored", args)


def _log_lost(what: str, args: Any) -> None:
    if args.exc_type is not SystemExit:
        log.error("%s", what, exc_info=(args.exc_type, args.exc_value, args.exc_traceback))
