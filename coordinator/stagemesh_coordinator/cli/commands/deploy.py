"""Write a Docker Compose project, or print Kubernetes objects, for a pipeline."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path

from stagemesh.errors import unknown_name
from stagemesh.pipeline.importing import check_target
from stagemesh.pipeline.spec import Pipeline
from stagemesh.wire.security import MESH_TOKEN_VARIABLE, TOKEN_VARIABLE
from stagemesh_coordinator.cli.options import UsageError, add_processes_argument
from stagemesh_coordinator.deploy import compose, folder, kubernetes, plan

# The flags that only one target reads, with their defaults.
_OWN_FLAGS: dict[str, dict[str, object]] = {
    "compose": {"out": "."},
    "kubernetes": {"repository": "stagemesh", "coordinators": 2, "max_replicas": 8},
}
# Under compose nothing else serves while a coordinator drains.
_GRACE_SECONDS = {"compose": 30, "kubernetes": 600}


def add_leading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", choices=_OWN_FLAGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, shape, text in (
        ("--image", "[STAGE=]IMAGE", "an image of your own, for one stage or for all"),
        ("--env", "NAME[=VALUE]", "a variable; with no value, from compose's shell or the Secret"),
        ("--mount", "SOURCE:PATH[:ro]", "a host path or a volume claim, for every stage"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=shape, help=text)
    parser.add_argument(
        "--grace",
        type=_count,
        metavar="SECONDS",
        help="how long requests and live calls get when their container stops"
        " (default: 30 under compose, 600 on Kubernetes)",
    )
    text = "a host's folder or a volume claim, in which the coordinators keep cloned voices"
    parser.add_argument("--voices", metavar="SOURCE", help=text)
    add_processes_argument(parser)
    add = parser.add_argument_group("compose").add_argument
    add("--out", metavar="DIR", help="the project's folder (default: .)")
    add = parser.add_argument_group("kubernetes").add_argument
    add("--repository", metavar="NAME", help="where you pushed the images (default: stagemesh)")
    add("--coordinators", type=_count, metavar="N", help="how many to run (default: 2)")
    add("--max-replicas", type=_count, metavar="N", help="how far a stage may scale (default: 8)")


def run(args: argparse.Namespace) -> int:
    for target, defaults in _OWN_FLAGS.items():
        for name, default in defaults.items():
            if getattr(args, name) is None:
                setattr(args, name, default)
            elif target != args.target:
                raise UsageError(f"--{name.replace('_', '-')} is for `stagemesh deploy {target}`")
    pipeline = args.load()
    options = plan.Options(
        dict(_image(text, pipeline) for text in args.image),
        dict(map(_variable, args.env)),
        [_mount(text, args.target) for text in args.mount],
        args.grace or _GRACE_SECONDS[args.target],
        args.voices and _source(args.voices, args.target, "--voices"),
        args.processes,
    )
    if len({path for _, path, _ in options.mounts}) < len(options.mounts):
        raise UsageError("two --mount flags name the same path in the container")
    (_compose if args.target == "compose" else _kubernetes)(pipeline, options, args)
    return 0


def _compose(pipeline: Pipeline, options: plan.Options, args: argparse.Namespace) -> None:
    for stage in plan.placed_stages(pipeline):
        for uses in plan.own_code(pipeline, stage):
            if plan.lies_beside(pipeline, uses):
                check_target(uses, pipeline.folder)
            elif not options.image(stage.name):
                raise UsageError(
                    f"stage '{stage.name}' runs '{uses}', which is neither built in nor beside the"
                    f" pipeline file; name an image that holds it with --image {stage.name}=IMAGE"
                )
    out = Path(args.out)
    try:
        folder.write_project(out, compose.project(pipeline, options, out))
    except OSError as error:
        raise UsageError(f"cannot write the project in {out}: {error}") from None
    print(f"wrote {out / 'docker-compose.yml'}; start it there with `docker compose up --build`")


def _kubernetes(pipeline: Pipeline, options: plan.Options, args: argparse.Namespace) -> None:
    manifests = kubernetes.Manifests(pipeline, options, args.repository)
    print(manifests.text(args.coordinators, args.max_replicas), end="")
    for stage in plan.placed_stages(pipeline):
        if plan.local_checkpoint(pipeline, stage):
            note = f"the pods of '{stage.name}' need {stage.model} from their image or a --mount"
            print(f"note: {note}", file=sys.stderr)


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _image(text: str, pipeline: Pipeline) -> tuple[str, str]:
    stage, _, image = text.rpartition("=")
    if stage and stage not in pipeline.stages:
        raise UsageError(unknown_name("stage in --image", stage, pipeline.stages))
    if not re.fullmatch(r"\w[\w./:@-]*", image, re.ASCII):
        raise UsageError(f"--image takes [STAGE=]IMAGE, not {text!r}")
    return stage, image


def _variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and name.isascii()):
        raise UsageError(f"--env takes NAME or NAME=VALUE, and {name!r} is not a name")
    if name in (TOKEN_VARIABLE, MESH_TOKEN_VARIABLE):
        raise UsageError(f"{name} is set when the mesh starts, and is never written to a file")
    return name, value if equals else None


def _mount(text: str, target: str) -> tuple[str, str, bool]:
    if not (found := re.fullmatch(r"(.+):(/[^:]+?)/*(:ro)?", text)):
        raise UsageError(f"--mount takes SOURCE:/PATH or SOURCE:/PATH:ro, not {text!r}")
    return _source(found[1], target, "--mount"), found[2], bool(found[3])


def _source(text: str, target: str, flag: str) -> str:
    source = os.path.expanduser(text)
    if target == "compose" and not os.path.exists(source):
        raise UsageError(f"{flag}: there is no file or folder {source}")
    if target == "kubernetes" and not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", source):
        raise UsageError(f"{flag} takes the name of a PersistentVolumeClaim, not {source!r}")
    return source
