"""A request as the command line gives it, and the mesh that it goes to."""

from __future__ import annotations

import argparse
import json
import os
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from stagemesh.chunk import Chunk
from stagemesh.client.blocking import Client
from stagemesh.client.launch import launch_loaded
from stagemesh.client.messages import PRIORITY_NAMES
from stagemesh.limits import MAX_PARAM_FILES_BYTES, MIB
from stagemesh.media import Audio, Image, Video
from stagemesh.v1.mesh_pb2 import DescribeResponse
from stagemesh_coordinator.cli.options import (
    UsageError,
    add_client_arguments,
    add_voices_argument,
    address,
    client_options,
    voices_folder,
)


class _File(NamedTuple):
    """A `--param-file`. It is in one list with `--param`, so that the last of either wins."""

    assignment: str


def add_mesh_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a running mesh, instead of PIPELINE"
    parser.add_argument("--address", type=address, metavar="HOST:PORT", help=text)
    add_voices_argument(parser)
    add_client_arguments(parser)


def open_mesh(args: argparse.Namespace) -> AbstractContextManager[Client]:
    """Nothing is started until the result is entered."""
    if bool(args.pipeline) == bool(args.address):
        raise UsageError("give either a PIPELINE or an --address")
    if args.pipeline:
        return launch_loaded(args.load(), voices=voices_folder(args))
    if args.cpu:
        raise UsageError("--cpu changes a PIPELINE, not a running mesh")
    if args.voices:
        raise UsageError("--voices goes with a PIPELINE; a running mesh has its own voices")
    if args.set:
        raise UsageError("--set changes a PIPELINE; a running mesh takes --param")
    return Client(args.address, **client_options(args))


def describe_chosen(client: Client, args: argparse.Namespace) -> DescribeResponse:
    """The pipeline that the request is for."""
    model = args.model if args.address else None
    described = client.describe(model=model or "")
    if not model and len(described.pipelines) > 1:
        names = ", ".join(described.pipelines)
        raise UsageError(f"this mesh serves several pipelines; give --model and one of: {names}")
    return described


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", help="text to send")
    add("--audio", metavar="FILE", help="a recording to send")
    add("--image", metavar="FILE", action="append", default=[], help="a picture to send")
    add("--video", metavar="FILE", action="append", default=[], help="a clip to send")
    add("--output", action="append", metavar="NAME", help="a stage or type to get (default: all)")
    add_param_argument(parser)
    add("--entry", default="", metavar="STAGE", help="enter the graph at this stage")
    add("--timeout", type=float, metavar="SECONDS", help="the request's deadline")


def add_priority_argument(parser: argparse.ArgumentParser) -> None:
    text = "who gives way when the mesh is busy (default: normal)"
    parser.add_argument("--priority", choices=PRIORITY_NAMES, help=text)


def add_param_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--param",
        action="append",
        default=[],
        metavar="STAGE.NAME=VALUE",
        help="a parameter, as in think.temperature=0",
    )
    parser.add_argument(
        "--param-file",
        action="append",
        dest="param",
        type=_File,
        metavar="STAGE.NAME=FILE",
        help="a parameter of type bytes, as in talker.ref_audio=me.wav",
    )


def read_request(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `generate`."""
    if not (inputs := read_inputs(args)):
        raise UsageError("there is nothing to send; give --text, --audio, --image or --video")
    return {"inputs": inputs, "params": read_params(args.param), **read_routing(args)}


def read_routing(args: argparse.Namespace) -> dict[str, Any]:
    """Those arguments of `generate` that do not say what is asked."""
    routing = {"outputs": args.output, "entry": args.entry, "timeout": args.timeout}
    if priority := getattr(args, "priority", None):
        routing["priority"] = priority
    return routing


def read_inputs(args: argparse.Namespace) -> list[Chunk]:
    try:
        inputs = [Chunk(image=Image.from_file(path)) for path in args.image]
        inputs += [Chunk(video=Video.from_file(path)) for path in args.video]
        if args.audio:
            inputs.append(Chunk(audio=Audio.from_file(args.audio)))
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    if args.text is not None:
        inputs.append(Chunk(text=args.text))
    return inputs


def read_params(assignments: list[str | _File], flag: str = "--param") -> dict[str, dict[str, Any]]:
    params: dict[str, dict[str, Any]] = {}
    for each in assignments:
        if isinstance(each, _File):
            stage, name, path = _split(each.assignment, "--param-file is STAGE.NAME=FILE")
            value: Any = _read_file(path)
        else:
            stage, name, text = _split(each, f"{flag} is STAGE.NAME=VALUE")
            try:
                value = json.loads(text)
            except ValueError:
                value = text
        params.setdefault(stage, {})[name] = value
    return params


def _split(assignment: str, rule: str) -> tuple[str, str, str]:
    key, equals, text = assignment.partition("=")
    stage, _, name = key.partition(".")
    if not (equals and stage and name):
        raise UsageError(f"{rule}, got '{assignment}'")
    return stage, name, text


def _read_file(path: str) -> bytes:
    try:
        # A shell leaves a ~ after the = alone.
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_PARAM_FILES_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_PARAM_FILES_BYTES:
        raise UsageError(
            f"{path} is over a parameter's limit of {MAX_PARAM_FILES_BYTES // MIB} MiB"
        )
    return data
