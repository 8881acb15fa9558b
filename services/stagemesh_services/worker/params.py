"""A request's params, from their message to what the stage's code gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stagemesh.limits import KIB
from stagemesh.v1.chunk_pb2 import Value
from stagemesh.v1.stage_pb2 import Open
from stagemesh.wire.values import Decoder
from stagemesh_services.worker.loading import Code

# The params, or a function that would take too long over them for the event loop.
Params = dict[str, Any] | Callable[[], dict[str, Any]]

_LIGHT_BYTES = 16 * KIB


def read_params(code: Code, given: Mapping[str, Value], most_bytes: int) -> Params:
    """It, or the function, raises MeshError for params that the code does not take."""
    if not given:
        return code.params({})

    def read() -> dict[str, Any]:
        return code.params(Decoder().fields(given))

    return read if most_bytes > _LIGHT_BYTES else read()


def passed_on(serialized: bytes, stage: str) -> bytes:
    """An Open for the next stages. A large one, as with a file, leaves this stage's params here."""
    if len(serialized) <= _LIGHT_BYTES:
        return serialized
    opening = Open.FromString(serialized)
    opening.params.pop(stage, None)
    return opening.SerializeToString()
