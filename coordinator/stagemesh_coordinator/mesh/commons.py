"""What holds for a whole coordinator, however many processes it has. This is it for one."""

from __future__ import annotations

from stagemesh_coordinator.admission.keeper import Keeper, OwnKeeper
from stagemesh_coordinator.replicas.membership import Membership


class Count:
    """How many of something there are, such as a pipeline's requests in flight."""

    def __init__(self) -> None:
        self._own = 0

    def total(self) -> int:
        return self._own

    def add(self, amount: int) -> None:
        self._own += amount

    def take(self, most: int) -> bool:
        """Adds one, unless there are `most` already."""
        if has_room := self._own < most:
            self._own += 1
        return has_room


class Commons:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], Count] = {}

    def count(self, what: str, pipeline: str = "") -> Count:
        return self._counts.setdefault((what, pipeline), Count())

    def keeper(self, membership: Membership) -> Keeper:
        return OwnKeeper(membership)

    def claim_id(self, request_id: str) -> bool:
        """False if another process runs a request of this id."""
        return True

    def release_id(self, request_id: str) -> None:
        pass
