"""The shares of a GPU's memory that stages claim must fit in it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fields import as_number, shown
from stagemesh.pipeline.spec import Pipeline, Stage

KEY = "gpu_memory_utilization"
VLLM_DEFAULT = 0.92
_LEAST_SHARE = 0.01
# In floats, 0.33 + 0.56 + 0.11 is just over 1.
WHOLE = 1 + 1e-9


class Tenant(NamedTuple):
    """A stage that has a replica on this machine."""

    pipeline: Pipeline
    name: str
    # Whether other pipelines share the machine, whose stages may have the same names.
    has_neighbours: bool = False

    def __str__(self) -> str:
        return f"{self.pipeline.name}/{self.name}" if self.has_neighbours else self.name

    @property
    def stage(self) -> Stage:
        return self.pipeline.stages[self.name]


def claim(tenant: Tenant) -> float:
    """The fraction of each of its GPUs that one replica takes, or 0 if it does not say."""
    stage = tenant.stage
    given = stage.args.get(KEY)
    if given is None:
        return VLLM_DEFAULT if stage.engine == "vllm" else 0.0
    given = as_number(given)
    if type(given) not in (int, float) or not 0 < given <= 1:
        message = f"stage '{tenant}': `{KEY}` must be a number above 0 and up to 1"
        raise _error(tenant, f"{message}, not {shown(given)}")
    return given


def gpu_indices(devices: str) -> list[int]:
    return [] if devices in ("auto", "cpu") else list(map(int, devices.split(",")))


def spare_shares(replicas: Sequence[tuple[Tenant, Sequence[int]]]) -> list[float | None]:
    """For each replica that claims nothing on a GPU with other pipelines, what vLLM may take.

    Its own default would leave no room for the next pipeline's.
    """

    def share(tenant: Tenant, gpu: int) -> float | None:
        here = [each for each, gpus in replicas if gpu in gpus]
        if all(each.pipeline is tenant.pipeline for each in here):
            return None
        left = VLLM_DEFAULT - sum(map(claim, here))
        takers = {each.pipeline.name for each in here if not claim(each)}
        return max(round(left / len(takers), 3), _LEAST_SHARE)

    return [
        None if claim(tenant) else min(filter(None, (share(tenant, g) for g in gpus)), default=None)
        for tenant, gpus in replicas
    ]


def check_as_written(pipeline: Pipeline) -> None:
    """Covers the GPUs that the file names. A stage with an address has GPUs of its own."""
    local = [Tenant(pipeline, name) for name, s in pipeline.stages.items() if not s.addresses]
    check_fit((tenant, gpu_indices(each)) for tenant in local for each in tenant.stage.devices)


def check_fit(replicas: Iterable[tuple[Tenant, Sequence[int]]]) -> None:
    """`replicas` are pairs of a stage and the GPUs of one of its replicas."""
    claimants: dict[int, list[Tenant]] = defaultdict(list)
    for tenant, gpus in replicas:
        if claim(tenant):
            for gpu in gpus:
                claimants[gpu].append(tenant)
    for gpu, tenants in sorted(claimants.items()):
        if (total := sum(map(claim, tenants))) > WHOLE:
            counts = Counter(map(str, tenants))
            parts = ", ".join(dict.fromkeys(_share(each, counts[str(each)]) for each in tenants))
            message = f"`{KEY}` adds up to {total:.10g} on GPU {gpu}, more than 1: {parts}"
            raise _error(tenants[-1], f"{message}; lower it or move a stage")


def _share(tenant: Tenant, replicas: int) -> str:
    times = f"{replicas} x " if replicas > 1 else ""
    default = " (vLLM's default)" if tenant.stage.args.get(KEY) is None else ""
    return f"'{tenant}' takes {times}{claim(tenant):g}{default}"


def _error(tenant: Tenant, message: str) -> PipelineError:
    keys, document = ("stages", tenant.name, "args", KEY), tenant.pipeline.document
    return PipelineError(message, document.origin(keys) if document else None)
