"""Send one request, to a mesh started for it or to a running one."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from pathlib import Path

from stagemesh_coordinator.cli import sending
from stagemesh_coordinator.cli.options import UsageError
from stagemesh_coordinator.cli.progress import ProgressLine
from stagemesh_coordinator.cli.results import Results, timeline
from stagemesh_coordinator.tasks.progress import steps_of

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sending.add_mesh_arguments(parser)
    sending.add_request_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="write DIR/<stage>.txt, .wav, .png and .mp4")
    add("--json", action="store_true", help="print the result as one JSON object")


def _shown(text: str) -> str:
    """A terminal would obey control characters. A pipe gets the text as it is."""
    return _CONTROL.sub(" ", text) if sys.stdout.isatty() else text


def run(args: argparse.Namespace) -> int:
    # Everything that can be wrong here is found before a model loads.
    mesh, request = sending.open_mesh(args), sending.read_request(args)
    try:
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    with mesh as client, contextlib.closing(Results(args.out)) as results:
        pipeline = sending.describe_chosen(client, args)
        types = {stage.name: stage.output for stage in pipeline.stages if stage.output}
        # No edge leads to a standalone stage, and it never speaks beside another.
        speakers = types.keys() & {edge.target for edge in pipeline.edges}
        stream = client.generate(**request, model=pipeline.name)
        speaker, progress = None, ProgressLine()
        try:
            for chunk in stream:
                results.add(chunk)
                if (steps := steps_of(chunk)) and not args.json:
                    if speaker:  # Its line is still open.
                        print(flush=True)
                    speaker = None
                    progress.show(chunk.source, *steps)
                if chunk.text and types[chunk.source] in ("text", "data") and not args.json:
                    progress.close()
                    if chunk.source != speaker and len(speakers) > 1:
                        print(f"{chr(10) if speaker else ''}{chunk.source}: ", end="")
                    speaker = chunk.source
                    print(_shown(chunk.text), end="", flush=True)
        finally:
            progress.close()
            if speaker:
                print(flush=True)
        assert stream.summary is not None
        if args.json:
            print(json.dumps(results.as_json(stream.request_id, stream.summary), indent=2))
        else:
            print("", timeline(stream.summary), *results.notes(), sep="\n", file=sys.stderr)
    return 0
