"""The coordinator that `stagemesh.launch` starts."""

from __future__ import annotations

import sys

import uvloop

from stagemesh.errors import MeshError
from stagemesh.process.children import Parent, unpacked
from stagemesh.telemetry.logs import start_logging
from stagemesh.wire.security import MESH_TOKEN_VARIABLE, Security, read_token
from stagemesh_coordinator.process import coordinate

_ANY_PORT = "127.0.0.1:0"
# Seconds. Short, because a program is waiting at the end of its `with` block.
_GRACE = 5


def main() -> None:
    parent = Parent()
    pipelines = [parent.pipeline, *map(unpacked, parent.settings["others"])]
    start_logging("coordinator")
    security = Security(mesh_token=read_token(None, MESH_TOKEN_VARIABLE))

    def on_ready(address: str, http_address: str) -> None:
        parent.tell(address=address)

    try:
        voices = parent.settings["voices"]
        uvloop.run(
            coordinate(pipelines, _ANY_PORT, _ANY_PORT, _GRACE, security, on_ready, voices=voices)
        )
    except MeshError as error:
        parent.tell(error=error.message, stage=error.stage)
        sys.exit(1)


if __name__ == "__main__":
    main()
