"""The coordinator that `stagemesh.launch` starts."""

from __future__ import annotations

import sys

import uvloop

from stagemesh.children import Parent
from stagemesh.errors import MeshError
from stagemesh.serving import Server, start_logging
from stagemesh_coordinator.process import coordinate


def main() -> None:
    parent = Parent()
    start_logging("coordinator")

    def on_ready(server: Server) -> None:
        parent.tell(address=server.address)

    try:
        # No grace: the only client is the one that stops us.
        uvloop.run(coordinate(parent.pipeline, "127.0.0.1:0", "127.0.0.1:0", 0, on_ready))
    except MeshError as error:
        parent.tell(error=error.message, stage=error.stage)
        sys.exit(1)


if __name__ == "__main__":
    main()
