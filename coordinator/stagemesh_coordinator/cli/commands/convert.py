"""Print a vLLM-Omni stage config or deploy file as a pipeline file."""

from __future__ import annotations

import argparse

from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.importing import UNIMPLEMENTED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    pipeline = args.load()
    text = dump_pipeline(pipeline)
    comments = []
    if pipeline.needs_model:
        comments.append("Give the checkpoint with --model, or as each stage's `model`.")
    if any(uses.startswith(UNIMPLEMENTED) for uses in pipeline.mentions):
        comments.append(f"Replace each name that starts with '{UNIMPLEMENTED}' with module:name.")
    if pipeline.ignored:
        comments.append("These keys have no meaning here:")
        comments += [f"  {each}" for each in pipeline.ignored]
    print(text + "".join(f"# {comment}\n" for comment in comments), end="")
    return 0
