"""Failures in OpenAI's shape."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from grpc import StatusCode

from stagemesh.errors import MeshError

_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_INPUT = ("", "text", "token_ids", "messages", "audio", "image", "video")


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after

    @property
    def grpc_code(self) -> StatusCode:
        codes = (code for code, status in _STATUS.items() if status == self.status)
        return next(codes, StatusCode.INTERNAL)

    @classmethod
    def of(cls, error: MeshError) -> ApiError:
        where = f"stage '{error.stage}': " if error.stage else ""
        status = _STATUS.get(error.code, 500)
        return cls(
            where + error.message,
            error.param or None,
            status,
            error.code.name.lower(),
            error.retry_after,
        )

    @classmethod
    def of_sending(cls, error: MeshError) -> ApiError:
        """While a client sends, a deadline that passes is its own fault and not a stage's."""
        refusal = cls.of(error)
        if error.code is StatusCode.DEADLINE_EXCEEDED:
            refusal.status = 408
        return refusal

    def headers(self) -> dict[str, str]:
        """HTTP's header counts whole seconds. OpenAI's clients prefer the finer one."""
        if (seconds := self.retry_after) is None:
            return {}
        return {"Retry-After": str(math.ceil(seconds)), "retry-after-ms": f"{seconds * 1000:.0f}"}

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


def unsupported(param: str, why: str) -> ApiError:
    param = param[:200]
    return ApiError(f"'{param}' is not supported: {why}", param, code="unsupported_parameter")


@contextlib.contextmanager
def in_clients_words(names: Mapping[str, str], input: str) -> Iterator[None]:
    """Gives a refusal the client's name for its field: one of `names`, or the `input` field."""
    try:
        yield
    except ApiError as error:
        name = re.split(r"[.\[]", error.param or "")[0]
        if name in names:
            error.message = error.message.replace(f"'{name}'", f"'{names[name]}'", 1)
            error.param = names[name]
        elif error.status == 400 and name in _INPUT and name != input:
            error.param = input
        raise
