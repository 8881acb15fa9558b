"""What `check` says of engines: which one each stage would get here, why, and with what memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.placement import engines, gpu_memory
from stagemesh.pipeline.placement.devices import Placement, place_as_written, place_served
from stagemesh.pipeline.placement.engines import Offer
from stagemesh.pipeline.placement.machine import visible_gpus
from stagemesh.pipeline.spec import Pipeline

# By stage.
Placed = Mapping[str, list[Placement]]


def placed_here(pipeline: Pipeline) -> tuple[Placed, list[str]]:
    """With warnings. Only what the file itself settles is refused: it may be for other machines."""
    local = {name: stage for name, stage in pipeline.stages.items() if not stage.addresses}
    named, cpu = place_as_written(pipeline), Placement("cpu", {})
    settled = {n: named.get(n, []) + [cpu] * s.devices.count("cpu") for n, s in local.items()}
    devices = {each for stage in local.values() for each in stage.devices}
    if "auto" not in devices:
        return settled, []
    try:
        last = max((gpu for each in devices for gpu in gpu_memory.gpu_indices(each)), default=-1)
        if last >= len(visible_gpus()):
            return settled, []
        placed = place_served([pipeline], as_if_idle=True)[pipeline.name]
    except PipelineError as error:
        return settled, [f"it would not start on this machine: {error.message}"]
    faults = {each.fault for replicas in placed.values() for each in replicas if each.fault}
    return placed, [f"`devices: auto` means the CPU here, since {fault}" for fault in faults]


def engine_plan(
    pipeline: Pipeline, placed: Placed, offers: Mapping[str, Offer | None]
) -> dict[str, list[dict[str, Any]]]:
    """An entry for each replica that has an engine and a place. `offers` are of imported code."""
    plan: dict[str, list[dict[str, Any]]] = {}
    for name, stage in pipeline.stages.items():
        offer = offers[name] if name in offers else engines.presumed_offer(stage)
        if offer is None or stage.addresses:
            continue
        for each in placed.get(name, ()):
            has_gpu = each.device != "cpu"
            choice = engines.choose(engines.asked_of(stage), offer, has_gpu, engines.has_vllm())
            share = each.gpu_share if choice.engine == each.engine else None
            stated = has_gpu and gpu_memory.claim(gpu_memory.Tenant(pipeline, name))
            gpus = each.env.get("CUDA_VISIBLE_DEVICES", "")
            entry = {**choice._asdict(), "gpus": gpus, gpu_memory.KEY: stated or share}
            plan.setdefault(name, []).append(entry)
    return plan


def plan_lines(plan: Mapping[str, list[dict[str, Any]]]) -> list[str]:
    lines = []
    for name, replicas in plan.items():
        for each in replicas:
            share, gpus = each[gpu_memory.KEY], each["gpus"]
            where = f"; it has {share:g} of GPU {gpus}" if share else gpus and f"; on GPU {gpus}"
            lines.append(f"{name}: {engines.Choice(each['engine'], each['why'])}{where}")
    return lines
