"""Run the coordinator and the workers of one or more pipelines on this machine."""

from __future__ import annotations

import argparse
import logging

from stagemesh.client.launch import check_can_serve
from stagemesh.pipeline.spec import Pipeline
from stagemesh.telemetry.logs import start_logging
from stagemesh_coordinator.cli.options import (
    DEFAULT_ADDRESS,
    add_processes_argument,
    add_server_arguments,
    add_voices_argument,
    processes_here,
    server_security,
    voices_folder,
)

log = logging.getLogger(__name__)


def add_coordinators_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, DEFAULT_ADDRESS, "127.0.0.1:8000")
    add_voices_argument(parser)
    add_processes_argument(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_coordinators_arguments(parser)
    parser.add_argument("--reload", action="store_true", help="restart a stage whose code changes")


def run(args: argparse.Namespace) -> int:
    return serve(args.load_all(), args, args.reload)


def serve(
    pipelines: list[Pipeline],
    args: argparse.Namespace,
    reload: bool = False,
    starts_workers: bool = True,
) -> int:
    check_can_serve()
    # Here, so that the commands which serve nothing start sooner.
    import uvloop

    from stagemesh.process.server import ListenError
    from stagemesh_coordinator.process import coordinate

    def on_ready(address: str, http_address: str) -> None:
        log.info(
            "%s %s ready: gRPC on %s, HTTP on %s",
            ", ".join(pipeline.name for pipeline in pipelines),
            "are" if len(pipelines) > 1 else "is",
            address,
            http_address,
        )

    security = server_security(args)
    security.check_coordinator(args.listen, args.http)
    start_logging("coordinator")
    try:
        uvloop.run(
            coordinate(
                pipelines,
                args.listen,
                args.http,
                args.grace,
                security,
                on_ready,
                reload,
                starts_workers,
                voices_folder(args),
                processes_here(args),
            )
        )
    except ListenError as error:
        log.error("%s", error)
        return 1
    return 0
