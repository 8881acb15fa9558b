"""The `stagemesh` command. Exit status 2 is a mistake in its input, and 1 a failure."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType

from stagemesh.errors import MeshError
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.load import load_pipeline, runnable
from stagemesh.pipeline.several import load_pipelines
from stagemesh.pipeline.spec import Pipeline
from stagemesh.telemetry.plain_text import marked_lines
from stagemesh.wire.security import SecurityError
from stagemesh_coordinator.cli.commands import (
    bench,
    check,
    convert,
    coordinator,
    deploy,
    run,
    serve,
    stage,
    status,
    talk,
    verify,
)
from stagemesh_coordinator.cli.options import UsageError

# With how many PIPELINE arguments each takes, as argparse spells it.
_COMMANDS: dict[ModuleType, str | int | None] = {
    run: "?",
    talk: "?",
    serve: "+",
    stage: None,
    coordinator: "+",
    check: None,
    verify: None,
    bench: "?",
    convert: None,
    deploy: None,
    status: 0,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "stagemesh", description="Serve a multi-stage model as a mesh of gRPC services."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command, pipelines in _COMMANDS.items():
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        if command is deploy:
            deploy.add_leading_arguments(subparser)
        if pipelines != 0:
            subparser.add_argument(
                "pipeline",
                nargs=pipelines,
                metavar="PIPELINE",
                help="a pipeline or vLLM-Omni file, a built-in name, or a checkpoint",
            )
            running = "; with --address, the pipeline to call" if pipelines == "?" else ""
            subparser.add_argument(
                "--model",
                metavar="CHECKPOINT",
                help=f"the folder or Hub id of the model to serve{running}",
            )
            subparser.add_argument("--cpu", action="store_true", help="run every stage on the CPU")
            one = "; PIPELINE:KEY=VALUE is for one of several" if pipelines == "+" else ""
            subparser.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help=f"override a key of the pipeline, as in stages.think.replicas=2{one}",
            )
        command.add_arguments(subparser)
    return parser


def _load(args: argparse.Namespace) -> Pipeline:
    pipeline = load_pipeline(args.pipeline, args.set, model=args.model, cpu=args.cpu)
    return pipeline if args.command in (check, convert) else _to_run(pipeline)


def _load_all(args: argparse.Namespace) -> list[Pipeline]:
    pipelines = load_pipelines(args.pipeline, args.set, model=args.model, cpu=args.cpu)
    return list(map(_to_run, pipelines))


def _to_run(pipeline: Pipeline) -> Pipeline:
    runnable(pipeline)
    if pipeline.ignored:
        note = "some keys of this file have no meaning here; `stagemesh check` lists them"
        print(f"note: {note}", file=sys.stderr)
    return pipeline


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # YAML is read as UTF-8 whatever the system's encoding is, and a model may say anything.
        encoding = "utf-8" if args.command in (convert, deploy) else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    args.load, args.load_all = partial(_load, args), partial(_load_all, args)
    try:
        return args.command.run(args)
    except MeshError as error:
        print(f"error: {marked_lines(str(error))}", file=sys.stderr)
        return 1
    except (PipelineError, SecurityError, UsageError) as error:
        print(f"error: {marked_lines(str(error), chr(10))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
