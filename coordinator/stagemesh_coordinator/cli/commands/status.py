"""Show the replicas of a running mesh."""

from __future__ import annotations

import argparse
import json
from typing import Any

from stagemesh.client.blocking import Client
from stagemesh.v1.mesh_pb2 import DescribeResponse, ReplicaDescription
from stagemesh_coordinator.cli.options import (
    DEFAULT_ADDRESS,
    add_client_arguments,
    address,
    client_options,
)
from stagemesh_coordinator.cli.table import table

_COLUMNS = ("stage", "address", "pid", "state", "active", "waiting", "fingerprint", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        type=address,
        default=DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help="the coordinator (default: %(default)s)",
    )
    parser.add_argument("--model", default="", metavar="NAME", help="one pipeline (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_client_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.address, **client_options(args)) as client:
        shown = [client.describe(model=args.model)]
        if not args.model:
            shown += [client.describe(model=name) for name in shown[0].pipelines[1:]]
    if args.json:
        # The first is also at the top, where a program that expects one pipeline looks.
        print(json.dumps(_json(shown[0]) | {"pipelines": list(map(_json, shown))}, indent=2))
        return 0
    rows: list[tuple[object, ...]] = [_COLUMNS]
    for pipeline in shown:
        for stage in pipeline.stages:
            name = f"{pipeline.name}/{stage.name}" if len(shown) > 1 else stage.name
            rows += [(name, *_row(replica)) for replica in stage.replicas] or [
                (name, "-", "-", "no replica", "-", "-", "-", "")
            ]
    print(table(rows))
    return 0


def _row(replica: ReplicaDescription) -> tuple[object, ...]:
    # On Kubernetes the host is the Service, whose name tells two versions of a stage apart.
    host = "" if replica.host in replica.address else f"({replica.host})"
    load = (replica.active_requests, replica.waiting_requests)
    note = f"{host} {replica.detail}".strip()
    return replica.address, replica.pid, replica.state, *load, replica.fingerprint or "-", note


def _json(pipeline: DescribeResponse) -> dict[str, Any]:
    stages = {
        stage.name: {
            "replicas": [
                {field.name: getattr(replica, field.name) for field in replica.DESCRIPTOR.fields}
                for replica in stage.replicas
            ]
        }
        for stage in pipeline.stages
    }
    return {"name": pipeline.name, "stages": stages}
