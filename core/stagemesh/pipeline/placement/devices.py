"""Which GPUs and how many threads each replica on this machine gets."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from stagemesh.errors import unknown_name
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.placement import gpu_memory, machine
from stagemesh.pipeline.spec import Pipeline, Stage

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Placement:
    # "cpu" or "cuda".
    device: str
    # To set before the replica imports anything that computes.
    env: dict[str, str]


def place(pipeline: Pipeline, names: Iterable[str]) -> dict[str, list[Placement]]:
    """A placement for each replica of the named stages, which share this machine."""
    stages = [_stage(pipeline, name) for name in dict.fromkeys(names)]
    replicas = [(stage.name, each) for stage in stages for each in stage.devices]
    placed = iter(_share(pipeline, replicas))
    return {stage.name: [next(placed) for _ in stage.devices] for stage in stages}


def place_replica(pipeline: Pipeline, name: str, index: int = 0) -> Placement:
    """The placement of a replica that has the machine, or its container, to itself."""
    stage = _stage(pipeline, name)
    if not 0 <= index < stage.replicas:
        raise PipelineError(
            f"stage '{name}' has no replica {index}; it has {stage.replicas}, counted from 0"
        )
    return _share(pipeline, [(name, stage.devices[index])])[0]


def _stage(pipeline: Pipeline, name: str) -> Stage:
    if name not in pipeline.stages:
        raise PipelineError(unknown_name("stage", name, pipeline.stages))
    return pipeline.stages[name]


def _share(pipeline: Pipeline, replicas: list[tuple[str, str]]) -> list[Placement]:
    """`replicas` are pairs of a stage's name and one entry of its devices."""
    chosen = _choose_gpus(pipeline, replicas)
    cores, on_cpu = machine.usable_cores(), chosen.count("")
    shares = iter(cores // on_cpu + (index < cores % on_cpu) for index in range(on_cpu))
    return [
        Placement(
            "cuda" if gpus else "cpu",
            {
                "CUDA_VISIBLE_DEVICES": gpus,
                **_threads(cores // len(replicas) if gpus else next(shares)),
            },
        )
        for gpus in chosen
    ]


def _choose_gpus(pipeline: Pipeline, replicas: list[tuple[str, str]]) -> list[str]:
    gpus = machine.visible_gpus() if any(devices != "cpu" for _, devices in replicas) else []
    load, claimed = [0] * len(gpus), [0.0] * len(gpus)
    chosen: list[list[int]] = []
    for name, devices in replicas:
        chosen.append(gpu_memory.gpu_indices(devices))
        for index in chosen[-1]:
            if index >= len(gpus):
                raise PipelineError(_no_such_gpu(name, index, len(gpus)))
            load[index] += 1
            claimed[index] += gpu_memory.claim(pipeline, name)
    # After the explicit ones, so that `auto` avoids them.
    for (name, devices), indices in zip(replicas, chosen, strict=True):
        if devices == "auto" and gpus:
            claim = gpu_memory.claim(pipeline, name)
            full = [taken + claim > gpu_memory.WHOLE for taken in claimed]
            _, _, index = min(zip(full, load, range(len(gpus)), strict=True))
            indices.append(index)
            load[index] += 1
            claimed[index] += claim
    gpu_memory.check_fit(pipeline, zip((name for name, _ in replicas), chosen, strict=True))
    return [",".join(gpus[index] for index in indices) for indices in chosen]


def _no_such_gpu(name: str, index: int, count: int) -> str:
    visible = {0: "no GPU is", 1: "only 1 GPU is"}.get(count, f"only {count} GPUs are")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    why = "" if listed is None else f" (CUDA_VISIBLE_DEVICES={listed!r})"
    return (
        f"stage '{name}' asks for GPU {index}, but {visible} visible here{why};"
        f" try --set stages.{name}.devices=auto"
    )


def _threads(share: int) -> dict[str, str]:
    # The other two outrank OMP_NUM_THREADS, so they follow a value that the user gave it.
    default = os.environ.get("OMP_NUM_THREADS") or str(max(1, share))
    return {name: os.environ.get(name) or default for name in _THREAD_VARIABLES}
