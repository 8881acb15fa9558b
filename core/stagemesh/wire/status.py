"""A MeshError as a gRPC status, and as a Failure between mesh processes."""

from __future__ import annotations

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


def _clipped(message: object) -> str:
    data = str(message).encode(errors="backslashreplace")
    if len(data) <= _MAX_MESSAGE_BYTES:
        return data.decode()
    return data[: _MAX_MESSAGE_BYTES - 3].decode(errors="ignore") + "..."


def to_failure(error: MeshError) -> Failure:
    return Failure(code=error.code.value[0], message=_clipped(error.message), stage=error.stage)


def from_failure(failure: Failure) -> MeshError:
    code = _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)
    return MeshError(code, failure.message, failure.stage)


def _prefix(stage: str) -> str:
    return f"stage '{stage}': " if stage else ""


async def abort(context: grpc.aio.ServicerContext, error: MeshError) -> NoReturn:
    message = _prefix(error.stage) + _clipped(error.message)
    status = status_pb2.Status(code=error.code.value[0], message=message)
    metadata = {"stage": error.stage} if error.stage else {}
    info = error_details_pb2.ErrorInfo(reason=error.code.name, domain=_DOMAIN, metadata=metadata)
    status.details.add().Pack(info)
    await context.abort(error.code, message, ((_DETAILS_KEY, status.SerializeToString()),))


def from_rpc_error(error: grpc.RpcError) -> MeshError:
    stage = ""
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == _DETAILS_KEY:
            stage = _stage_in(value)
    return MeshError(error.code(), (error.details() or "").removeprefix(_prefix(stage)), stage)


def _stage_in(details: bytes) -> str:
    info = error_details_pb2.ErrorInfo()
    try:
        for detail in status_pb2.Status.FromString(details).details:
            if detail.Unpack(info) and info.domain == _DOMAIN:
                return info.metadata.get("stage", "")
    except DecodeError:
        pass  # A proxy's details are its own business.
    return ""
