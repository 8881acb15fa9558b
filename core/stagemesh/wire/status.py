"""A MeshError as a gRPC status, and as a Failure between mesh processes."""

from __future__ import annotations

import contextlib
import re
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from stagemesh.errors import MeshError
from stagemesh.v1.stage_pb2 import Failure

_DETAILS_KEY = "grpc-status-details-bin"
_DOMAIN = "stagemesh"
_CODES = {code.value[0]: code for code in grpc.StatusCode if code is not grpc.StatusCode.OK}
# Clients drop trailers over 8 KiB. The message is in them twice, once percent-encoded.
_MAX_MESSAGE_BYTES = 1200
_MAX_PARAM_BYTES = 200
_DROPPED = "the server dropped the call, as one that is stopping may; send it again"
# The core's words for a call that a GOAWAY names as not taken. Of a connection that is lost after
# one, it names the loss first.
_NOT_TAKEN = re.compile(r"(Stream removed \()?GOAWAY received; Error code: 0;")


def _clipped(message: object, most: int = _MAX_MESSAGE_BYTES) -> str:
    data = str(message).encode(errors="backslashreplace")
    if len(data) <= most:
        return data.decode()
    return data[: most - 3].decode(errors="ignore") + "..."


def to_failure(error: MeshError) -> Failure:
    message, param = _clipped(error.message), _clipped(error.param, _MAX_PARAM_BYTES)
    return Failure(
        code=error.code.value[0],
        message=message,
        stage=error.stage,
        param=param,
        retry_after_seconds=error.retry_after,
    )


def from_failure(failure: Failure) -> MeshError:
    code = _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)
    retry_after = failure.retry_after_seconds if failure.HasField("retry_after_seconds") else None
    return MeshError(code, failure.message, failure.stage, failure.param, retry_after)


def _prefix(stage: str) -> str:
    return f"stage '{stage}': " if stage else ""


async def abort(context: grpc.aio.ServicerContext, error: MeshError) -> NoReturn:
    message = _prefix(error.stage) + _clipped(error.message)
    status = status_pb2.Status(code=error.code.value[0], message=message)
    at_fault = {"stage": error.stage, "param": _clipped(error.param, _MAX_PARAM_BYTES)}
    metadata = {name: value for name, value in at_fault.items() if value}
    info = error_details_pb2.ErrorInfo(reason=error.code.name, domain=_DOMAIN, metadata=metadata)
    status.details.add().Pack(info)
    if error.retry_after is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        status.details.add().Pack(retry)
    await context.abort(error.code, message, ((_DETAILS_KEY, status.SerializeToString()),))


def was_dropped(error: MeshError) -> bool:
    """So ends a call that has crossed a GOAWAY. One that a coordinator took gets a status."""
    return error.message == _DROPPED and not error.stage


def from_rpc_error(error: grpc.RpcError) -> MeshError:
    # The core's own word. A status of ours has a sentence.
    if error.code() is grpc.StatusCode.CANCELLED and error.details() == "CANCELLED":
        return MeshError(grpc.StatusCode.UNAVAILABLE, _DROPPED)
    if error.code() is grpc.StatusCode.UNAVAILABLE and _NOT_TAKEN.match(error.details() or ""):
        return MeshError(grpc.StatusCode.UNAVAILABLE, _DROPPED)
    at_fault: dict[str, str] = {}
    retry_after = None
    info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    trailers: Any = error.trailing_metadata() or ()
    details = next((value for key, value in trailers if key == _DETAILS_KEY), b"")
    with contextlib.suppress(DecodeError):  # A proxy's details are its own business.
        for detail in status_pb2.Status.FromString(details).details:
            if detail.Unpack(info) and info.domain == _DOMAIN:
                at_fault = dict(info.metadata)
            elif detail.Unpack(retry):
                retry_after = retry.retry_delay.seconds + retry.retry_delay.nanos / 1e9
    stage, param = at_fault.get("stage", ""), at_fault.get("param", "")
    message = (error.details() or "").removeprefix(_prefix(stage))
    return MeshError(error.code(), message, stage, param, retry_after)
