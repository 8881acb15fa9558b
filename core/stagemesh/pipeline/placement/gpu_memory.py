"""The shares of a GPU's memory that stages claim must fit in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from stagemesh.pipeline.errors import PipelineError
from stagemesh.pipeline.fields import shown
from stagemesh.pipeline.spec import Pipeline, Stage
from stagemesh.pipeline.yaml_reader import unquoted

KEY = "gpu_memory_utilization"
VLLM_DEFAULT = 0.92
# In floats, 0.33 + 0.56 + 0.11 is just over 1.
WHOLE = 1 + 1e-9


def claim(pipeline: Pipeline, name: str) -> float:
    """The fraction of each of its GPUs that one replica takes, or 0 if it does not say."""
    stage = pipeline.stages[name]
    given = stage.args.get(KEY)
    if given is None:
        return VLLM_DEFAULT if stage.engine == "vllm" else 0.0
    given = unquoted(given) if isinstance(given, str) else given
    if type(given) not in (int, float) or not 0 < given <= 1:
        message = f"stage '{name}': `{KEY}` must be a number above 0 and up to 1"
        raise _error(pipeline, name, f"{message}, not {shown(given)}")
    return given


def gpu_indices(devices: str) -> list[int]:
    return [] if devices in ("auto", "cpu") else list(map(int, devices.split(",")))


def check_as_written(pipeline: Pipeline) -> None:
    """Covers the GPUs that the file names. A stage with an address has GPUs of its own."""
    local = [stage for stage in pipeline.stages.values() if not stage.addresses]
    check_fit(pipeline, [(s.name, gpu_indices(each)) for s in local for each in s.devices])


def check_fit(pipeline: Pipeline, replicas: Iterable[tuple[str, Sequence[int]]]) -> None:
    """`replicas` are pairs of a stage's name and the GPUs of one of its replicas."""
    claims: dict[int, list[tuple[str, float]]] = defaultdict(list)
    for name, gpus in replicas:
        if fraction := claim(pipeline, name):
            for gpu in gpus:
                claims[gpu].append((name, fraction))
    for gpu, shares in sorted(claims.items()):
        if (total := sum(fraction for _, fraction in shares)) > WHOLE:
            parts = ", ".join(
                _share(pipeline.stages[name], fraction, shares.count((name, fraction)))
                for name, fraction in dict.fromkeys(shares)
            )
            message = f"`{KEY}` adds up to {total:.10g} on GPU {gpu}, more than 1: {parts}"
            raise _error(pipeline, shares[-1][0], f"{message}; lower it or move a stage")


def _share(stage: Stage, fraction: float, replicas: int) -> str:
    times = f"{replicas} x " if replicas > 1 else ""
    default = " (vLLM's default)" if stage.args.get(KEY) is None else ""
    return f"'{stage.name}' takes {times}{fraction:g}{default}"


def _error(pipeline: Pipeline, name: str, message: str) -> PipelineError:
    keys = ("stages", name, "args", KEY)
    return PipelineError(message, pipeline.document.origin(keys) if pipeline.document else None)
