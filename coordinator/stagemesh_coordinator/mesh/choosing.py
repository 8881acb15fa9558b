"""Which pipeline a request's `model` means."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from grpc import StatusCode

from stagemesh.errors import MeshError, invalid
from stagemesh_coordinator.mesh.request import Opening
from stagemesh_coordinator.mesh.served import ServedPipeline


def named(served: Sequence[ServedPipeline], model: str) -> list[ServedPipeline]:
    """The pipeline of that name, or else those with a stage that runs that model."""
    return [each for each in served if each.name == model] or [
        each for each in served if any(s.model == model for s in each.pipeline.stages.values())
    ]


def choose(served: Sequence[ServedPipeline], request: Opening) -> ServedPipeline:
    """Goes by the graphs and not by what is ready, so an outage sends no request elsewhere."""
    if len(served) == 1:
        return served[0]
    matches = named(served, request.model)
    if len(matches) == 1:
        return matches[0]
    able, refusals = [], {}
    for each in matches or served:
        try:
            each.plan(request)
            able.append(each)
        except MeshError as error:
            refusals[each.name] = error
    if len(able) > 1:
        raise undecided(request.model, bool(matches), able)
    if not able:
        reasons = "; ".join(f"in '{name}', {error.message}" for name, error in refusals.items())
        param = next(iter(refusals.values())).param
        raise invalid(f"no pipeline can take this request: {reasons}", param)
    return able[0]


def undecided(model: str, is_known: bool, able: Iterable[ServedPipeline]) -> MeshError:
    """The error for a `model` that leaves several pipelines to choose from."""
    if is_known:
        problem = f"several pipelines run the model {model!r:.200}"
    elif model:
        problem = f"the model {model!r:.80} does not exist, and several pipelines could serve this"
    else:
        problem = "several pipelines could serve this"
    message = f"{problem}; set `model` to one of {listed(able)}"
    return MeshError(StatusCode.NOT_FOUND, message, param="model")


def listed(served: Iterable[ServedPipeline]) -> str:
    return ", ".join(f"'{each.name}'" for each in served)
