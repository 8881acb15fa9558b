"""Which GPUs and how many threads each replica on this machine gets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stagemesh.errors import unknown_name
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.placement import gpu_memory, machine
from stagemesh.pipeline.placement.gpu_memory import Tenant
from stagemesh.pipeline.spec import Pipeline, Stage

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Placement:
    # "cpu" or "cuda".
    device: str
    # To set before the replica imports anything that computes.
    env: dict[str, str]
    # The default of vLLM's `gpu_memory_utilization`, on a GPU that other pipelines use too.
    gpu_share: float | None = None


def place(pipeline: Pipeline, names: Iterable[str]) -> dict[str, list[Placement]]:
    """A placement for each replica of the named stages, which share this machine."""
    stages = [_stage(pipeline, name) for name in dict.fromkeys(names)]
    tenants = [Tenant(pipeline, stage.name) for stage in stages]
    return {tenant.name: placed for tenant, placed in _place(tenants)}


def place_served(pipelines: Sequence[Pipeline]) -> dict[str, dict[str, list[Placement]]]:
    """By pipeline and stage, for all the stages that have no `address`."""
    tenants = [
        Tenant(pipeline, name, has_neighbours=len(pipelines) > 1)
        for pipeline in pipelines
        for name, stage in pipeline.stages.items()
        if not stage.addresses
    ]
    placements: dict[str, dict[str, list[Placement]]] = {each.name: {} for each in pipelines}
    for tenant, placed in _place(tenants):
        placements[tenant.pipeline.name][tenant.name] = placed
    return placements


def place_replica(pipeline: Pipeline, name: str, index: int = 0) -> Placement:
    """The placement of a replica that has the machine, or its container, to itself."""
    stage = _stage(pipeline, name)
    if not 0 <= index < stage.replicas:
        raise PipelineError(
            f"stage '{name}' has no replica {index}; it has {stage.replicas}, counted from 0"
        )
    return _share([(Tenant(pipeline, name), stage.devices[index])])[0]


def _stage(pipeline: Pipeline, name: str) -> Stage:
    if name not in pipeline.stages:
        raise PipelineError(unknown_name("stage", name, pipeline.stages))
    return pipeline.stages[name]


def _place(tenants: list[Tenant]) -> list[tuple[Tenant, list[Placement]]]:
    placed = iter(_share([(tenant, each) for tenant in tenants for each in tenant.stage.devices]))
    return [(tenant, [next(placed) for _ in tenant.stage.devices]) for tenant in tenants]


def _share(replicas: list[tuple[Tenant, str]]) -> list[Placement]:
    """`replicas` are pairs of a stage and one entry of its devices."""
    visible = machine.visible_gpus() if any(devices != "cpu" for _, devices in replicas) else []
    placed = _choose_gpus(replicas, len(visible))
    gpu_memory.check_fit(placed)
    chosen = [",".join(visible[index] for index in indices) for _, indices in placed]
    cores = _share_cores([(tenant.stage, bool(indices)) for tenant, indices in placed])
    return [
        Placement(
            "cuda" if gpus else "cpu", {"CUDA_VISIBLE_DEVICES": gpus, **_threads(share)}, gpu_share
        )
        for gpus, share, gpu_share in zip(
            chosen, cores, gpu_memory.spare_shares(placed), strict=True
        )
    ]


def _share_cores(replicas: list[tuple[Stage, bool]]) -> Iterator[int]:
    """For pairs of a stage and whether it has a GPU. A standalone one takes none from the rest."""
    cores = machine.usable_cores()
    in_graph = [has_gpu for stage, has_gpu in replicas if not stage.standalone]
    on_cpu = in_graph.count(False)
    shares = iter(cores // on_cpu + (index < cores % on_cpu) for index in range(on_cpu))
    for stage, has_gpu in replicas:
        if stage.standalone:
            yield cores // len(replicas)
        else:
            yield cores // len(in_graph) if has_gpu else next(shares)


def _choose_gpus(replicas: list[tuple[Tenant, str]], gpus: int) -> list[tuple[Tenant, list[int]]]:
    load, claimed = [0] * gpus, [0.0] * gpus
    chosen: list[list[int]] = []
    for tenant, devices in replicas:
        chosen.append(gpu_memory.gpu_indices(devices))
        for index in chosen[-1]:
            if index >= gpus:
                raise PipelineError(_no_such_gpu(tenant, index, gpus))
            load[index] += 1
            claimed[index] += gpu_memory.claim(tenant)
    # After the explicit ones, so that `auto` avoids them.
    for (tenant, devices), indices in zip(replicas, chosen, strict=True):
        if devices == "auto" and gpus:
            claim = gpu_memory.claim(tenant)
            full = [taken + claim > gpu_memory.WHOLE for taken in claimed]
            _, _, index = min(zip(full, load, range(gpus), strict=True))
            indices.append(index)
            load[index] += 1
            claimed[index] += claim
    return [(tenant, indices) for (tenant, _), indices in zip(replicas, chosen, strict=True)]


def _no_such_gpu(tenant: Tenant, index: int, count: int) -> str:
    visible = {0: "no GPU is", 1: "only 1 GPU is"}.get(count, f"only {count} GPUs are")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    why = "" if listed is None else f" (CUDA_VISIBLE_DEVICES={listed!r})"
    which = f"{tenant.pipeline.name}:" if tenant.has_neighbours else ""
    return (
        f"stage '{tenant}' asks for GPU {index}, but {visible} visible here{why};"
        f" try --set {which}stages.{tenant.name}.devices=auto"
    )


def _threads(share: int) -> dict[str, str]:
    # The other two outrank OMP_NUM_THREADS, so they follow a value that the user gave it.
    default = os.environ.get("OMP_NUM_THREADS") or str(max(1, share))
    return {name: os.environ.get(name) or default for name in _THREAD_VARIABLES}
