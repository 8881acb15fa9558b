"""Run one replica of one stage, for a coordinator that runs elsewhere."""

from __future__ import annotations

import argparse
import dataclasses

from stagemesh.client.launch import check_can_serve
from stagemesh.pipeline.placement.devices import place_replica
from stagemesh.process.children import WORKER_MODULE, become
from stagemesh_coordinator.cli.options import add_server_arguments, server_security


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the stage to run")
    parser.add_argument(
        "--replica",
        type=int,
        default=0,
        metavar="N",
        help="which entry of the stage's `devices` list to use (default: %(default)s)",
    )
    add_server_arguments(parser, "127.0.0.1:50052", None)


def run(args: argparse.Namespace) -> int:
    check_can_serve()
    pipeline = args.load()
    security = server_security(args)
    security.check_worker(args.listen, args.http)
    placement = place_replica(pipeline, args.name, args.replica)
    settings = {
        "stage": args.name,
        "title": args.name,
        "placement": placement.settings(),
        "listen": args.listen,
        "http": args.http,
        "grace": args.grace,
        "security": dataclasses.asdict(security),
    }
    # A fresh interpreter, because libraries read the placement's variables when they are imported.
    become(WORKER_MODULE, args.name, pipeline, settings, placement.env)
