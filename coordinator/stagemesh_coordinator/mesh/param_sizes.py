"""The limits on a request's params. Files have one of their own."""

from __future__ import annotations

from collections.abc import Mapping

from grpc import StatusCode

from stagemesh.errors import MeshError, exhausted
from stagemesh.limits import MAX_PARAM_FILES_BYTES, MAX_PARAMS_BYTES, MIB
from stagemesh.v1.chunk_pb2 import ValueMap
from stagemesh_coordinator.mesh.declared import Declared
from stagemesh_coordinator.replicas.replica import Replica

# Release 0.1.0 takes 4 MiB in a message, which may hold other frames too.
_RELEASES_BYTES = 2 * MIB


def checked_size(params: Mapping[str, ValueMap], declared: Declared) -> int:
    size = sum([each.ByteSize() for each in params.values()])
    if size > MAX_PARAMS_BYTES:
        files = 0
        for stage, values in params.items():
            declared.require(stage)
            fields, names = values.fields, declared[stage].files
            files += sum(len(fields[name].bytes_value) for name in names if name in fields)
        if files > MAX_PARAM_FILES_BYTES:
            limit = MAX_PARAM_FILES_BYTES
            raise exhausted(f"the files in params are over the limit of {limit} bytes", "params")
        if size - files > MAX_PARAMS_BYTES:
            raise exhausted(f"params are over the limit of {MAX_PARAMS_BYTES} bytes", "params")
    return size


def check_route_takes(route: Mapping[str, Replica], size: int) -> None:
    """Any stage of a route may get all the params, and an older worker would drop its link."""
    if size > _RELEASES_BYTES:
        for name in (name for name, each in route.items() if not each.status.takes_files):
            why = f"its worker is of release 0.1.0, and takes {_RELEASES_BYTES // MIB} MiB of them"
            message = f"the params, with their files, are too large for stage '{name}': {why}"
            raise MeshError(StatusCode.FAILED_PRECONDITION, message, param="params")
