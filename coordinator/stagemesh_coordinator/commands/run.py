"""Send one request, to a mesh started for it or to a running one."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from stagemesh.chunk import Chunk
from stagemesh.client import Client
from stagemesh.launcher import launch_loaded
from stagemesh.media import Audio, Image
from stagemesh_coordinator.commands.options import (
    UsageError,
    add_client_arguments,
    address,
    client_options,
)
from stagemesh_coordinator.commands.results import Results, timeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--address", type=address, metavar="HOST:PORT", help="a running mesh, instead of PIPELINE")
    add_request_arguments(parser)
    add("--out", type=Path, metavar="DIR", help="write DIR/<stage>.txt, .wav and .png")
    add("--json", action="store_true", help="print the result as one JSON object")
    add_client_arguments(parser)


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", help="text to send")
    add("--audio", metavar="FILE", help="a WAV, FLAC, MP3 or Ogg file to send")
    add("--image", metavar="FILE", action="append", default=[], help="a picture to send")
    add("--output", action="append", metavar="NAME", help="a stage or type to get (default: all)")
    add(
        "--param",
        action="append",
        default=[],
        metavar="STAGE.NAME=VALUE",
        help="a parameter, as in think.temperature=0",
    )
    add("--entry", default="", metavar="STAGE", help="enter the graph at this stage")
    add("--timeout", type=float, metavar="SECONDS", help="the request's deadline")


def run(args: argparse.Namespace) -> int:
    if bool(args.pipeline) == bool(args.address):
        raise UsageError("give either a PIPELINE or an --address")
    if args.address and (args.model or args.cpu):
        raise UsageError("--model and --cpu change a PIPELINE, not a running mesh")
    if args.address and args.set:
        raise UsageError("--set changes a PIPELINE; a running mesh takes --param")
    # Everything that can be wrong here is found before a model loads.
    try:
        inputs, params = read_inputs(args), read_params(args.param)
        if not inputs:
            raise UsageError("there is nothing to send; give --text, --audio or --image")
        pipeline = None if args.address else args.load()
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    mesh = launch_loaded(pipeline) if pipeline else Client(args.address, **client_options(args))
    with mesh as client, contextlib.closing(Results(args.out)) as results:
        types = {stage.name: stage.output for stage in client.describe().stages if stage.output}
        stream = client.generate(
            inputs, outputs=args.output, params=params, entry=args.entry, timeout=args.timeout
        )
        speaker = None
        try:
            for chunk in stream:
                results.add(chunk)
                if chunk.text and types[chunk.source] in ("text", "data") and not args.json:
                    if chunk.source != speaker and len(types) > 1:
                        print(f"{chr(10) if speaker else ''}{chunk.source}: ", end="")
                    speaker = chunk.source
                    print(chunk.text, end="", flush=True)
        finally:
            if speaker:
                print(flush=True)
        assert stream.summary is not None
        if args.json:
            print(json.dumps(results.as_json(stream.request_id, stream.summary), indent=2))
        else:
            print("", timeline(stream.summary), *results.notes(), sep="\n", file=sys.stderr)
    return 0


def read_inputs(args: argparse.Namespace) -> list[Chunk]:
    inputs = [Chunk(image=Image.from_file(path)) for path in args.image]
    if args.audio:
        inputs.append(Chunk(audio=Audio.from_file(args.audio)))
    if args.text is not None:
        inputs.append(Chunk(text=args.text))
    return inputs


def read_params(assignments: list[str]) -> dict[str, dict[str, Any]]:
    params: dict[str, dict[str, Any]] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        stage, _, name = key.partition(".")
        if not (equals and stage and name):
            raise UsageError(f"--param is STAGE.NAME=VALUE, got '{assignment}'")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        params.setdefault(stage, {})[name] = value
    return params
