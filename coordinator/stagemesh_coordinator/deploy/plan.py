"""What compose and Kubernetes agree on: names, ports, images and GPUs."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml

from stagemesh.pipeline import builtins
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.importing import code_of
from stagemesh.pipeline.load import model_location
from stagemesh.pipeline.placement.gpu_memory import gpu_indices
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.wire.security import is_loopback

COORDINATOR_PORT, STAGE_PORT, HTTP_PORT = 50051, 50052, 8000
PIPELINE_FILE = "/etc/stagemesh/pipeline.yaml"
CACHE = "/cache"
VOICES = "/voices"
USER = 10001
LOAD_SECONDS = 1800
# What a process may take after its grace, among it the 10 s in which a stage may close.
EXIT_SECONDS = 20
# The user may be unknown to an image of someone's own, and torch asks for its name.
ENVIRONMENT = {"HOME": CACHE, "USER": "stagemesh"}


@dataclass(frozen=True)
class Options:
    # By stage; under "" is the image of every other stage.
    images: dict[str, str]
    # None is a value that comes from outside when the mesh starts.
    environment: dict[str, str | None]
    # The source, the path in the container, and whether it is read-only.
    mounts: list[tuple[str, str, bool]]
    # The seconds for which requests and live calls go on after SIGTERM.
    grace: int
    # The host's folder, or the volume claim, in which the coordinators keep cloned voices.
    voices: str | None = None
    # How many processes of each coordinator serve clients.
    processes: int = 1

    def image(self, stage: str) -> str | None:
        return self.images.get(stage) or self.images.get("")

    def coordinator_flags(self) -> list[str]:
        voices = [f"--voices={VOICES}"] if self.voices else []
        return voices + ([f"--processes={self.processes}"] if self.processes > 1 else [])


def placed_stages(pipeline: Pipeline) -> list[Stage]:
    """Those that get containers. A stage with an address stays where it is."""
    for stage in pipeline.stages.values():
        for address in filter(is_loopback, stage.addresses):
            raise PipelineError(
                f"stage '{stage.name}' is at {address}, which no container can reach;"
                f" give it a container with --set stages.{stage.name}.address="
            )
    return [stage for stage in pipeline.stages.values() if not stage.addresses]


def dns_name(name: str, taken: Collection[str] = (), longest: int = 30) -> str:
    """A name that DNS, compose and Kubernetes all accept. Two of them fit in one DNS label."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if plain[:1].isalpha() and len(plain) <= longest and plain not in taken:
        return plain
    stem = plain.lstrip("0123456789-")[: longest - 7].rstrip("-") or "mesh"
    return f"{stem}-{digest(name)[:6]}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def host_names(stages: list[Stage]) -> dict[str, str]:
    taken = {"coordinator", "prometheus", "grafana", "tokens", "localhost"}
    names = {}
    for stage in stages:
        names[stage.name] = dns_name(stage.name, taken)
        taken.add(names[stage.name])
    return names


def in_containers(pipeline: Pipeline, hosts: dict[str, str]) -> Pipeline:
    """The pipeline as containers read it. Each sees only its own GPUs, counted from 0."""
    stages = dict(pipeline.stages)
    for name, host in hosts.items():
        count = gpu_count(stages[name])
        devices = ",".join(map(str, range(count))) if count > 1 else "auto" if count else "cpu"
        address = f"{host}:{STAGE_PORT}"
        stages[name] = dataclasses.replace(stages[name], devices=(devices,), addresses=(address,))
    return dataclasses.replace(pipeline, stages=stages)


def gpu_count(stage: Stage) -> int:
    counts = {0 if each == "cpu" else len(gpu_indices(each)) or 1 for each in stage.devices}
    if len(counts) > 1:
        raise PipelineError(
            f"stage '{stage.name}': its containers are all alike, so every entry of `devices`"
            " needs the same number of GPUs"
        )
    return counts.pop()


def wants_gpu(pipeline: Pipeline, stage: Stage, options: Options) -> bool:
    """Under `devices: auto`, a container that lacks torch would only keep a GPU from others."""
    able = options.image(stage.name) or extra(pipeline, stage) != "base"
    return bool(able and gpu_count(stage))


def extra(pipeline: Pipeline, stage: Stage) -> str:
    """Which of our images a stage needs."""
    if stage.engine == "vllm":
        return "vllm"
    if special := builtins.builtin("extras").get(stage.uses):
        return special
    builtin = builtins.builtin("stages")
    targets = (builtin.get(each.uses, "") for each in code_of(pipeline, stage.name))
    heavy = any(target.startswith("stagemesh_services.models") for target in targets)
    set_up = stage.model or stage.plugin or stage.engine != "auto" or gpu_indices(stage.devices[0])
    return "models" if heavy or set_up else "base"


def own_code(pipeline: Pipeline, stage: Stage) -> list[str]:
    builtin = builtins.builtin("stages")
    return [each.uses for each in code_of(pipeline, stage.name) if each.uses not in builtin]


def lies_beside(pipeline: Pipeline, uses: str) -> bool:
    top = uses.partition(":")[0].partition(".")[0]
    folder = pipeline.folder
    return bool(":" in uses and folder and PathFinder.find_spec(top, [str(folder)]))


def local_checkpoint(pipeline: Pipeline, stage: Stage) -> Path | None:
    location = model_location(pipeline, stage)
    return Path(location).absolute() if location and Path(location).exists() else None


def command(stage: Stage | None, grace: int) -> list[str]:
    """The arguments of `stagemesh` in a stage's container, or in a coordinator's."""
    words = ["stage", PIPELINE_FILE, stage.name] if stage else ["coordinator", PIPELINE_FILE]
    port = STAGE_PORT if stage else COORDINATOR_PORT
    return [*words, f"--listen=0.0.0.0:{port}", f"--http=0.0.0.0:{HTTP_PORT}", f"--grace={grace}"]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        # Go's YAML also reads y, n and 1e3 as something other than text.
        unsure = re.fullmatch(r"[ynYN]|[-+.\d][\w.+-]*", text) and not text.startswith("--")
        style = "|" if "\n" in text else '"' if unsure else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.text)


def to_yaml(*documents: Any) -> str:
    return yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=100
    )
