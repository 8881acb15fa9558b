"""Flags that several commands share."""

from __future__ import annotations

import argparse

from stagemesh.wire.channels import split_address

DEFAULT_ADDRESS = "127.0.0.1:50051"


class UsageError(Exception):
    """The command line asks for something that cannot be done."""


def address(text: str) -> str:
    try:
        split_address(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_server_arguments(parser: argparse.ArgumentParser, listen: str, http: str | None) -> None:
    parser.add_argument(
        "--listen",
        type=address,
        default=listen,
        metavar="HOST:PORT",
        help="where to serve gRPC (default: %(default)s)",
    )
    parser.add_argument(
        "--http",
        type=address,
        default=http,
        metavar="HOST:PORT",
        help="where to serve /metrics, /healthz and /readyz (default: %(default)s)",
    )
    parser.add_argument(
        "--grace",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long running requests get after SIGTERM (default: %(default)s)",
    )
