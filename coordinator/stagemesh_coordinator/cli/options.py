"""Flags that several commands share."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from stagemesh.wire.channels import split_address
from stagemesh.wire.security import MESH_TOKEN_VARIABLE, TOKEN_VARIABLE, Security, read_token

DEFAULT_ADDRESS = "127.0.0.1:50051"
_MAX_PROCESSES = 256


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
        help="how long requests and live calls get after SIGTERM (default: %(default)s)",
    )
    add = parser.add_argument_group("security, required beyond loopback").add_argument
    add("--token-file", metavar="FILE", help=f"the clients' token (default: ${TOKEN_VARIABLE})")
    add(
        "--mesh-token-file",
        metavar="FILE",
        help=f"the token of mesh processes (default: ${MESH_TOKEN_VARIABLE})",
    )
    add("--tls-cert", default="", metavar="FILE", help="this process's certificate, as PEM")
    add("--tls-key", default="", metavar="FILE", help="its private key")
    add("--tls-ca", default="", metavar="FILE", help="the authority that signs mesh processes")
    add("--insecure", action="store_true", help="let anyone in who can reach the port")


def add_processes_argument(parser: argparse.ArgumentParser) -> None:
    text = "how many processes of a coordinator serve clients, each on one core (default: 1)"
    parser.add_argument("--processes", type=_process_count, default=1, metavar="N", help=text)


def _process_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_PROCESSES:
        message = f"expected a whole number from 1 to {_MAX_PROCESSES}, not {text!r}"
        raise argparse.ArgumentTypeError(message)
    return int(text)


def processes_here(args: argparse.Namespace) -> int:
    if args.processes > 1 and sys.platform != "linux":
        raise UsageError("--processes needs Linux, which spreads a port's connections over them")
    return args.processes


def add_voices_argument(parser: argparse.ArgumentParser) -> None:
    text = "a folder that keeps the cloned voices, as NAME.wav and NAME.txt (default: memory)"
    parser.add_argument("--voices", metavar="DIR", help=text)


def voices_folder(args: argparse.Namespace) -> str | None:
    """It has to be there: a wrong path or a missing mount would look like having no voices."""
    if args.voices is None:
        return None
    try:
        os.listdir(folder := os.path.expanduser(args.voices))
    except OSError as error:
        raise UsageError(
            f"--voices cannot use the folder '{args.voices}': {error.strerror}"
        ) from None
    return os.path.abspath(folder)


def server_security(args: argparse.Namespace) -> Security:
    token = read_token(args.token_file, TOKEN_VARIABLE)
    mesh_token = read_token(args.mesh_token_file, MESH_TOKEN_VARIABLE)
    return Security(token, mesh_token, args.tls_cert, args.tls_key, args.tls_ca, args.insecure)


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("security, with --address").add_argument
    add("--token-file", metavar="FILE", help=f"the clients' token (default: ${TOKEN_VARIABLE})")
    add("--tls", action="store_true", help="use TLS, trusting the usual authorities")
    add("--tls-ca", metavar="FILE", help="use TLS, trusting this authority")


def client_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of a client."""
    if args.tls_ca and not os.access(args.tls_ca, os.R_OK):
        raise UsageError(f"cannot read {args.tls_ca}")
    return {"token": read_token(args.token_file, TOKEN_VARIABLE), "tls": args.tls_ca or args.tls}
