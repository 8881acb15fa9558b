"""`stagemesh verify`: how a model family supplies its reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from stagemesh.chunk import INPUT, Chunk
from stagemesh.pipeline.importing import import_target
from stagemesh.pipeline.load import model_location
from stagemesh.pipeline.spec import Pipeline
from stagemesh_services.verify.greedy import greedy_answer, question_ids

if TYPE_CHECKING:
    from stagemesh_services.kit.checkpoint import Checkpoint

__all__ = ["Case", "Reference", "Tolerance", "greedy_answer", "question_ids"]


@dataclass(frozen=True)
class Tolerance:
    """The largest difference that one value may have. Text and integers must be equal."""

    tensor: float = 1e-3  # of the reference's largest magnitude
    audio: float = 2e-3  # of full scale
    image: float = 2  # levels of 255


@dataclass(frozen=True)
class Case:
    """The request that went through the mesh."""

    pipeline: Pipeline
    inputs: list[Chunk]
    # By stage, with every default filled in.
    params: dict[str, dict[str, Any]]
    # The stages on the request's route, producers first, and who feeds each.
    sources: dict[str, list[str]]
    outputs: list[str]
    # By stage: "cpu" or "cuda".
    devices: dict[str, str]

    def model(self, stage: str) -> str:
        return model_location(self.pipeline, stage) or ""

    def code(self, stage: str) -> Any:
        """The function or class that the stage `uses`."""
        return import_target(self.pipeline.stages[stage].uses, self.pipeline.folder)

    def checkpoint(self, stage: str) -> Checkpoint:
        """The stage's own, at its revision, and in float32 unless its `args` say otherwise."""
        from stagemesh_services.kit.checkpoint import Checkpoint  # needs torch

        spec = self.pipeline.stages[stage]
        args = {"revision": spec.revision} | spec.args
        return Checkpoint(self.model(stage), self.devices[stage], args, auto_dtype="float32")

    def is_greedy(self, stage: str) -> bool:
        """Whether a language model picks its likeliest tokens, with no stop string or plugin."""
        params = self.params[stage]
        changed = params.get("stop") or self.pipeline.stages[stage].plugin
        return params["temperature"] == 0 and not changed

    def is_fed_by(self, stage: str, source: str = INPUT) -> bool:
        """Whether `stage` gets all that `source` sends, unchanged, and nothing else."""
        edges = [edge for edge in self.pipeline.edges_into(stage) if edge.source == source]
        changed = any(edge.only or edge.send or edge.receive for edge in edges)
        return self.sources[stage] == [source] and not changed


@dataclass(frozen=True)
class Reference:
    """The `reference` attribute of a stage. The stages of one model share one."""

    name: str
    # Given an output stage, returns the chunks that it should have sent, and those of any other
    # stage that it got on the way. Returns nothing for a case that it cannot reproduce.
    run: Callable[[Case, str], Mapping[str, list[Chunk]]]
    _: KW_ONLY
    # False when `run` is the model code that the stage itself uses.
    independent: bool = True
    # Defaults for the stage's `args` while it is verified.
    args: Mapping[str, Any] = field(default_factory=dict)
    # Makes the request to send when the user gives none.
    inputs: Callable[[], list[Chunk]] | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
