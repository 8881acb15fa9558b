"""Which GPUs and how many threads each replica on this machine gets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stagemesh.errors import unknown_name
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fields import as_number
from stagemesh.pipeline.placement import cores, gpu_memory, machine, shares
from stagemesh.pipeline.placement.gpu_memory import Tenant
from stagemesh.pipeline.spec import Pipeline, Stage

# A container's file names no GPU and no neighbours, so whoever starts it says these.
SHARE_VARIABLE, NEEDS_GPU_VARIABLE = "STAGEMESH_GPU_SHARE", "STAGEMESH_NEEDS_GPU"


@dataclass(frozen=True)
class Placement:
    # "cpu" or "cuda".
    device: str
    # To set before the replica imports anything that computes.
    env: dict[str, str]
    # The default of `gpu_memory_utilization` on a GPU that is shared.
    gpu_share: float | None = None
    # The engine that it is expected to get on its GPU. The share is meant for no other.
    engine: str | None = None
    # Whether it was given its GPU, and so may not do without it.
    needs_gpu: bool = False
    # Why a replica that was left to choose has no GPU, where the machine should have had one.
    fault: str = ""

    def settings(self) -> dict[str, Any]:
        """For the worker."""
        return {name: value for name, value in vars(self).items() if name != "env"}


def place(pipeline: Pipeline, names: Iterable[str]) -> dict[str, list[Placement]]:
    """A placement for each replica of the named stages, which share this machine."""
    stages = [_stage(pipeline, name) for name in dict.fromkeys(names)]
    tenants = [Tenant(pipeline, stage.name) for stage in stages]
    return {tenant.name: placed for tenant, placed in _place(tenants)}


def place_served(
    pipelines: Sequence[Pipeline], as_if_idle: bool = False
) -> dict[str, dict[str, list[Placement]]]:
    """By pipeline and stage, for all the stages that have no `address`.

    `as_if_idle` overlooks what other processes hold of the GPUs.
    """
    tenants = [
        Tenant(pipeline, name, has_neighbours=len(pipelines) > 1)
        for pipeline in pipelines
        for name, stage in pipeline.stages.items()
        if not stage.addresses
    ]
    placements: dict[str, dict[str, list[Placement]]] = {each.name: {} for each in pipelines}
    for tenant, placed in _place(tenants, as_if_idle):
        placements[tenant.pipeline.name][tenant.name] = placed
    return placements


def place_replica(pipeline: Pipeline, name: str, index: int = 0) -> Placement:
    """The placement of a replica that has the machine, or its container, to itself."""
    stage = _stage(pipeline, name)
    if not 0 <= index < stage.replicas:
        raise PipelineError(
            f"stage '{name}' has no replica {index}; it has {stage.replicas}, counted from 0"
        )
    devices = stage.devices[index]
    if devices == "auto" and os.environ.get(NEEDS_GPU_VARIABLE) == "1":
        if not machine.visible_gpus():
            why = machine.driver_fault() or "none is visible here"
            raise PipelineError(f"stage '{name}' needs a GPU ({NEEDS_GPU_VARIABLE}=1), but {why}")
        devices = "0"
    placement = _share([(Tenant(pipeline, name), devices)])[0]
    given = os.environ.get(SHARE_VARIABLE)
    if not given or placement.device == "cpu":
        return placement
    share = as_number(given)
    if not isinstance(share, int | float) or not 0 < share <= 1:
        raise PipelineError(f"{SHARE_VARIABLE} must be a number above 0 and up to 1, not {given!r}")
    return replace(placement, gpu_share=share, engine="vllm")


def place_as_written(pipeline: Pipeline) -> dict[str, list[Placement]]:
    """The replicas whose GPUs the file names, whether or not this machine has those GPUs."""
    local = [Tenant(pipeline, name) for name, s in pipeline.stages.items() if not s.addresses]
    named = [
        (tenant, indices)
        for tenant in local
        for devices in tenant.stage.devices
        if (indices := gpu_memory.gpu_indices(devices))
    ]
    for tenant in local:
        gpu_memory.claim(tenant)  # It refuses what is no fraction, on any device.
    visible = machine.visible_gpus() if named else []
    divided = shares.divide(named, partial(_card, visible, True))
    placements: dict[str, list[Placement]] = {}
    for (tenant, indices), share in zip(named, divided, strict=True):
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, indices))}
        placed = Placement("cuda", env, share, tenant.engine, needs_gpu=True)
        placements.setdefault(tenant.name, []).append(placed)
    return placements


def _card(visible: list[str], as_if_idle: bool, index: int) -> machine.Card | None:
    card = machine.card(visible[index]) if index < len(visible) else None
    return card._replace(free=card.total) if card and as_if_idle else card


def _stage(pipeline: Pipeline, name: str) -> Stage:
    if name not in pipeline.stages:
        raise PipelineError(unknown_name("stage", name, pipeline.stages))
    return pipeline.stages[name]


def _place(tenants: list[Tenant], as_if_idle: bool = False) -> list[tuple[Tenant, list[Placement]]]:
    replicas = [(tenant, each) for tenant in tenants for each in tenant.stage.devices]
    placed = iter(_share(replicas, as_if_idle))
    return [(tenant, [next(placed) for _ in tenant.stage.devices]) for tenant in tenants]


def _share(replicas: list[tuple[Tenant, str]], as_if_idle: bool = False) -> list[Placement]:
    """`replicas` are pairs of a stage and one entry of its devices."""
    wants_gpus = any(devices != "cpu" for _, devices in replicas)
    visible = machine.visible_gpus() if wants_gpus else []
    fault = machine.driver_fault() if wants_gpus and not visible else ""
    placed = _choose_gpus(replicas, len(visible), fault)
    divided = shares.divide(placed, partial(_card, visible, as_if_idle))
    threads = cores.thread_variables([(tenant, bool(indices)) for tenant, indices in placed])
    placements = []
    for (tenant, devices), (_, indices), share in zip(replicas, placed, divided, strict=True):
        gpus = ",".join(visible[index] for index in indices)
        env = {"CUDA_VISIBLE_DEVICES": gpus, **next(threads)}
        placements.append(
            Placement("cuda", env, share, tenant.engine, needs_gpu=devices != "auto")
            if gpus
            else Placement("cpu", env, fault=fault if devices == "auto" else "")
        )
    return placements


def _choose_gpus(
    replicas: list[tuple[Tenant, str]], gpus: int, fault: str
) -> list[tuple[Tenant, list[int]]]:
    load, claimed = [0] * gpus, [0.0] * gpus
    chosen: list[list[int]] = []
    for tenant, devices in replicas:
        chosen.append(gpu_memory.gpu_indices(devices))
        for index in chosen[-1]:
            if fault:
                raise PipelineError(f"stage '{tenant}' asks for GPU {index}, but {fault}")
            if index >= gpus:
                raise PipelineError(_no_such_gpu(tenant, index, gpus))
            load[index] += 1
            claimed[index] += gpu_memory.wish(tenant)
    # After the explicit ones, so that `auto` avoids them.
    for (tenant, devices), indices in zip(replicas, chosen, strict=True):
        if devices == "auto" and gpus:
            claim = gpu_memory.wish(tenant)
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
