"""A coordinator's startup probe on Kubernetes: `SERVICE STAGE=REPLICAS...`.

Readiness asks for one replica of each stage in the graph. That is too little to take another
coordinator's place with, since it leaves out the detector and most of the capacity.
"""

from __future__ import annotations

import socket
import sys

from stagemesh.client.blocking import Client
from stagemesh.errors import MeshError
from stagemesh_coordinator.deploy.plan import COORDINATOR_PORT

_CONNECT_SECONDS = 5


def why_wait(own: str, service: tuple[str, int], wanted: dict[str, int]) -> str | None:
    """Why the coordinator at `own` should not yet join those behind `service`."""
    try:
        socket.create_connection(service, _CONNECT_SECONDS).close()
    except socket.gaierror as error:
        return f"{service[0]} does not resolve: {error}"
    except OSError:
        return None  # No coordinator serves, so a part of the mesh is better than none.
    try:
        with Client(own) as client:
            stages = client.describe().stages
    except MeshError as error:
        return str(error)
    ready = {each.name: sum(r.state == "ready" for r in each.replicas) for each in stages}
    short = [f"{n} ({ready[n]} of {wanted[n]} ready)" for n in wanted if ready[n] < wanted[n]]
    return f"waiting for {', '.join(short)}" if short else None


if __name__ == "__main__":
    counts = {name: int(count) for name, count in (each.split("=") for each in sys.argv[2:])}
    sys.exit(why_wait(f"127.0.0.1:{COORDINATOR_PORT}", (sys.argv[1], COORDINATOR_PORT), counts))
