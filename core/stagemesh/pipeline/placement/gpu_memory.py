"""The shares of a GPU's memory that stages claim must fit in it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagemesh.pipeline import builtins
from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fields import as_number, shown
from stagemesh.pipeline.placement import engines
from stagemesh.pipeline.spec import Pipeline, Stage

KEY = "gpu_memory_utilization"
VLLM_DEFAULT = 0.92
# In floats, 0.33 + 0.56 + 0.11 is just over 1.
WHOLE = 1 + 1e-9


class Tenant(NamedTuple):
    """A stage that has a replica on this machine."""

    pipeline: Pipeline
    name: str
    # Whether other pipelines share the machine, whose stages may have the same names.
    has_neighbours: bool = False
    # Whether vLLM is installed where it will run. None asks this machine.
    has_vllm: bool | None = None

    def __str__(self) -> str:
        return f"{self.pipeline.name}/{self.name}" if self.has_neighbours else self.name

    @property
    def stage(self) -> Stage:
        return self.pipeline.stages[self.name]

    @property
    def engine(self) -> str | None:
        """The one that it is expected to get on a GPU, if it has any."""
        if not (offer := engines.presumed_offer(self.stage)):
            return None
        is_installed = engines.has_vllm() if self.has_vllm is None else self.has_vllm
        engine = engines.choose(engines.asked_of(self.stage), offer, True, is_installed).engine
        return engine if engine in ("torch", "vllm") else None

    @property
    def is_users_own(self) -> bool:
        """Whether it is the user's code, which may have no engine at all."""
        return self.stage.uses not in builtins.builtin("stages") and not self.is_sure_of_vllm

    @property
    def is_sure_of_vllm(self) -> bool:
        """Under `auto`, code that has not been imported may yet rule vLLM out."""
        is_known = self.stage.uses in builtins.builtin("stages") and not self.stage.plugin
        return self.engine == "vllm" and (is_known or engines.asked_of(self.stage) == "vllm")


def claim(tenant: Tenant) -> float:
    """The fraction of each of its GPUs that one replica takes, or 0 if it does not say."""
    given = tenant.stage.args.get(KEY)
    if given is None:
        return 0.0
    given = as_number(given)
    if type(given) not in (int, float) or not 0 < given <= 1:
        message = f"stage '{tenant}': `{KEY}` must be a number above 0 and up to 1"
        raise error_at(tenant, f"{message}, not {shown(given)}")
    return given


def gpu_indices(devices: str) -> list[int]:
    return [] if devices in ("auto", "cpu") else list(map(int, devices.split(",")))


def wish(tenant: Tenant) -> float:
    """What it would claim of a GPU that it had to itself."""
    return claim(tenant) or (VLLM_DEFAULT if tenant.is_sure_of_vllm else 0.0)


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
            raise error_at(tenants[-1], f"{message}; lower it or move a stage")


def _share(tenant: Tenant, replicas: int) -> str:
    times = f"{replicas} x " if replicas > 1 else ""
    return f"'{tenant}' takes {times}{claim(tenant):g}"


def error_at(tenant: Tenant, message: str) -> PipelineError:
    keys, document = ("stages", tenant.name, "args", KEY), tenant.pipeline.document
    return PipelineError(message, document.origin(keys) if document else None)
