"""Show the replicas of a running mesh."""

from __future__ import annotations

import argparse
import json

from stagemesh.client.blocking import Client
from stagemesh_coordinator.cli.options import (
    DEFAULT_ADDRESS,
    add_client_arguments,
    address,
    client_options,
)
from stagemesh_coordinator.cli.table import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        type=address,
        default=DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help="the coordinator (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_client_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.address, **client_options(args)) as client:
        mesh = client.describe()
    if args.json:
        stages = {
            stage.name: {
                "replicas": [
                    {
                        field.name: getattr(replica, field.name)
                        for field in replica.DESCRIPTOR.fields
                    }
                    for replica in stage.replicas
                ]
            }
            for stage in mesh.stages
        }
        print(json.dumps({"name": mesh.name, "stages": stages}, indent=2))
        return 0
    rows: list[tuple[object, ...]] = [("stage", "address", "pid", "state", "active", "waiting", "")]
    for stage in mesh.stages:
        rows += [
            (stage.name, r.address, r.pid, r.state, r.active_requests, r.waiting_requests, r.detail)
            for r in stage.replicas
        ] or [(stage.name, "-", "-", "no replica", "-", "-", "")]
    print(table(rows))
    return 0
