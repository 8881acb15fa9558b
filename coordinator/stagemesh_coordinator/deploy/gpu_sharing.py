"""How the services of a Compose project share GPUs, whose sizes are not known yet."""

from __future__ import annotations

from typing import Any, NamedTuple

from stagemesh.pipeline.placement import shares
from stagemesh.pipeline.placement.devices import NEEDS_GPU_VARIABLE, SHARE_VARIABLE
from stagemesh.pipeline.placement.gpu_memory import Tenant, gpu_indices


class Sharer(NamedTuple):
    """A service that has GPUs."""

    tenant: Tenant
    devices: str
    replicas: int


def sharing(services: dict[str, Sharer]) -> dict[str, dict[str, Any]]:
    """What to add to each service: its share, and those that load before it."""
    # Under `auto` a variable chooses the GPU later, and only a service's own replicas surely meet.
    groups = [[name for name in services if services[name].devices != "auto"]]
    groups += [[name] for name in services if services[name].devices == "auto"]
    share_of: dict[str, float | None] = {}
    for group in groups:
        names = [name for name in group for _ in range(services[name].replicas)]
        replicas = [(services[n].tenant, gpu_indices(services[n].devices) or [0]) for n in names]
        share_of |= zip(names, shares.divide(replicas), strict=True)

    added: dict[str, dict[str, Any]] = {}
    earlier: dict[str, set[int]] = {}
    # One after another on a GPU, since an engine sizes its cache by the memory it finds.
    for name in sorted(services, key=lambda each: services[each].tenant.engine != "vllm"):
        gpus = set(gpu_indices(services[name].devices))
        before = [n for n, theirs in earlier.items() if gpus & theirs or not (gpus and theirs)]
        variables = {NEEDS_GPU_VARIABLE: 1 if gpus else None, SHARE_VARIABLE: share_of[name]}
        keys = {
            "environment": [f"{key}={value}" for key, value in variables.items() if value],
            "depends_on": {each: {"condition": "service_healthy"} for each in before},
        }
        added[name], earlier[name] = {key: value for key, value in keys.items() if value}, gpus
    return added
