"""What the log may say of requests that fail in our libraries, before any token is checked."""

from __future__ import annotations

import logging
import time
import traceback

from stagemesh.telemetry.malformed import cause_of

# Of each kind of record.
MAX_RECORDS, PERIOD_SECONDS = 10, 60
# These libraries quote what they were sent, in their arguments and in their exceptions.
_QUOTING = ("aiohttp", "grpc")
# In any other log, such as a stage's, a parser's error is about some server's answer.
_SERVING = ("aiohttp", "asyncio", "stagemesh", "stagemesh_coordinator")


class StrangerFilter(logging.Filter):
    """Takes a request's bytes out of such records, and lets only a few through each minute."""

    def __init__(self) -> None:
        super().__init__()
        # By kind: when its period began, and how many records have come since.
        self._periods: dict[str, tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        kind = record.name.partition(".")[0]
        if cause := kind in _SERVING and cause_of(error):
            kind = "malformed requests"
        elif kind not in (*_QUOTING, "asyncio"):
            return True
        began, count = self._periods.get(kind, (-PERIOD_SECONDS, 0))
        note = ""
        if (now := time.monotonic()) - began >= PERIOD_SECONDS:
            if count > MAX_RECORDS:
                note = f"({count - MAX_RECORDS} like this were left out) "
            began, count = now, 0
        self._periods[kind] = began, count + 1
        if count >= MAX_RECORDS:
            return False
        if count + 1 == MAX_RECORDS:
            note = f"(the last like this for up to {PERIOD_SECONDS} s) "
        if cause or kind in _QUOTING:
            record.msg = cause or _unquoted(record, error)
            record.args = record.exc_info = record.exc_text = None
        record.msg = f"{note}{record.msg}"
        return True


def _unquoted(record: logging.LogRecord, error: BaseException | None) -> str:
    """The record's fixed words, and where its exception was raised."""
    words = f"{record.name}: {str(record.msg).replace('%s', '...').replace('%r', '...')}"
    if error is None:
        return words
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{words}\nTraceback (most recent call last):\n{frames}{type(error).__name__}"
