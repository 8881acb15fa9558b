"""Run only the coordinator, for stages that run elsewhere."""

from __future__ import annotations

import argparse

from stagemesh_coordinator.cli.commands import serve
from stagemesh_coordinator.cli.options import UsageError

add_arguments = serve.add_coordinators_arguments


def run(args: argparse.Namespace) -> int:
    pipelines = args.load_all()
    for pipeline in pipelines:
        which = f"{pipeline.name}:" if len(pipelines) > 1 else ""
        for name, stage in pipeline.graph_stages.items():
            if not stage.addresses:
                raise UsageError(
                    f"stage '{name}' has no address; give it one in the file or with "
                    f"--set {which}stages.{name}.address=HOST:PORT, or use `stagemesh serve`"
                )
    return serve.serve(pipelines, args, starts_workers=False)
