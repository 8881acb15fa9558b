"""What a pipeline's stages declare that a request's way through the coordinator depends on."""

from __future__ import annotations

from dataclasses import dataclass

from stagemesh.v1.stage_pb2 import StatusResponse
from stagemesh_coordinator.replicas.membership import Membership


@dataclass(frozen=True)
class Takes:
    """Of a stage's params."""

    names: frozenset[str] = frozenset()
    # Those of type bytes.
    files: frozenset[str] = frozenset()
    # The choices of its `voice`.
    presets: tuple[str, ...] = ()

    @property
    def clones(self) -> bool:
        return "ref_audio" in self.files


_NOTHING = Takes()


class Declared:
    """Every request asks, so each declaration is read once."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._read: dict[str, tuple[StatusResponse, Takes]] = {}

    def __getitem__(self, stage: str) -> Takes:
        if (status := self._membership.declared.get(stage)) is None:
            return _NOTHING
        if stage not in self._read or self._read[stage][0] is not status:
            self._read[stage] = status, _takes(status)
        return self._read[stage][1]

    def require(self, stage: str) -> None:
        """Raises UNAVAILABLE, with the cause, for a stage that has yet to say what it takes."""
        if stage not in self._membership.declared:
            self._membership.pick(stage)


def _takes(status: StatusResponse) -> Takes:
    choices = [choice for each in status.params if each.name == "voice" for choice in each.choices]
    return Takes(
        frozenset(each.name for each in status.params),
        frozenset(each.name for each in status.params if each.type == "bytes"),
        tuple(each.string_value for each in choices if each.HasField("string_value")),
    )
