"""Compare a request's output from the mesh with the model's reference, run in one process."""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any

from grpc import StatusCode

from stagemesh.client.launch import check_can_serve, import_path
from stagemesh.errors import MeshError
from stagemesh.pipeline.spec import Pipeline
from stagemesh.process.children import Child
from stagemesh.wire import codec
from stagemesh_coordinator.cli.options import UsageError
from stagemesh_coordinator.cli.sending import add_request_arguments, read_inputs, read_params
from stagemesh_coordinator.cli.table import table
from stagemesh_coordinator.mesh.routes import make_plan

_OWN_CODE = "This is the code that the mesh runs, so it checks the serving and not the model."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    check_can_serve()
    inputs, params = read_inputs(args), read_params(args.param)
    pipeline = args.load()
    plan = make_plan(pipeline, args.output or [], args.entry)
    request = {
        "inputs": [codec.encode(chunk).SerializeToString().hex() for chunk in inputs],
        "params": params,
        "files": _take_files(params),
        "sources": plan.sources,
        "outputs": [name for name in plan.sources if name in plan.outputs],
        "entry": args.entry,
        "timeout": args.timeout,
    }
    stages = _in_child(pipeline, request)
    results = {row["result"] for stage in stages.values() for row in stage["fields"].values()}
    verdict = next((each for each in ("mismatch", "match") if each in results), "nothing compared")
    if args.json:
        print(json.dumps({"result": verdict, "stages": stages}, indent=2))
    else:
        print(*(_describe(name, stage) for name, stage in stages.items()), verdict, sep="\n\n")
    return 0 if verdict == "match" else 1


def _take_files(params: dict[str, dict[str, Any]]) -> list[tuple[str, str, str]]:
    """JSON, which the child is told in, has no bytes."""
    return [
        (stage, name, values.pop(name).hex())
        for stage, values in params.items()
        for name in list(values)
        if isinstance(values[name], bytes)
    ]


def _in_child(pipeline: Pipeline, request: dict[str, Any]) -> dict[str, Any]:
    settings = {"request": request}
    child = Child("stagemesh_services.verify", pipeline.name, pipeline, settings, import_path())
    try:
        event = json.loads(child.events.readline() or "{}")
    finally:
        status = child.reap()
    if "stages" in event:
        return event["stages"]
    if "code" in event:
        raise MeshError(StatusCode[event["code"]], event["error"], event["stage"])
    if "error" in event:
        raise UsageError(event["error"])
    raise MeshError(StatusCode.INTERNAL, f"the reference's process ended with status {status}")


def _describe(name: str, stage: dict[str, Any]) -> str:
    rows = [(field, row["result"], row["detail"]) for field, row in stage["fields"].items()]
    lines = [] if stage["independent"] else [_OWN_CODE]
    lines.append(table(rows) if rows else "Neither sent anything for this request.")
    return f"{name}, against {stage['reference']}\n" + textwrap.indent("\n".join(lines), "  ")
