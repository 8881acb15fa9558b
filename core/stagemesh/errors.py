"""The one exception that a request can end with."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from grpc import StatusCode


class MeshError(Exception):
    """A failed request. A stage raises it to choose the status; the mesh fills in `stage`.

    `param` names the parameter at fault, or the field of the input, such as "audio" or "messages".
    `retry_after` is the seconds after which to try again, where the mesh was too busy.
    """

    def __init__(
        self,
        code: StatusCode,
        message: str,
        stage: str = "",
        param: str = "",
        retry_after: float | None = None,
    ) -> None:
        if not isinstance(code, StatusCode) or code is StatusCode.OK:
            raise TypeError(f"MeshError takes a failing grpc.StatusCode first, not {code!r}")
        super().__init__(code, message, stage)
        self.code = code
        self.message = message
        self.stage = stage
        self.param = param
        self.retry_after = retry_after

    def __str__(self) -> str:
        where = f" in stage '{self.stage}'" if self.stage else ""
        return f"{self.code.name}{where}: {self.message}"


def invalid(message: str, param: str = "") -> MeshError:
    """The error for bad input: INVALID_ARGUMENT."""
    return MeshError(StatusCode.INVALID_ARGUMENT, message, param=param)


def exhausted(message: str, param: str = "") -> MeshError:
    return MeshError(StatusCode.RESOURCE_EXHAUSTED, message, param=param)


def stopped_error() -> MeshError:
    return MeshError(StatusCode.UNAVAILABLE, "the engine has stopped")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Says that `name` is not a known `kind`, and what the writer may have meant."""
    # A client chooses the name, and the search takes time in its length.
    name, known = name[:200], list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"unknown {kind} '{name}'; did you mean '{nearest[0]}'?"
    return f"unknown {kind} '{name}'; " + (
        f"choose from: {', '.join(known)}" if known else "there are none"
    )
