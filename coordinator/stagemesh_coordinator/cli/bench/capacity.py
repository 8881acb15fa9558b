"""The search for the most callers at which the targets hold."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from stagemesh_coordinator.cli.bench.figures import Figures

_REFINEMENTS = 2


@dataclass(frozen=True)
class Targets:
    first_audio_ms: float = 400
    # Of admitted streams that run dry, and also of callers who are refused.
    share: float = 0.01

    def missed(self, level: Figures) -> list[str]:
        wait = judged_wait(level)
        misses = {
            "first audio": wait is None or wait["p95"] > self.first_audio_ms,
            "dry": level["dry"] and level["dry_share"] >= self.share,
            "refused": level["refused"] and level["refused_share"] >= self.share,
            "errors": level["errors"],
        }
        return [name for name, is_missed in misses.items() if is_missed]


def judged_wait(level: Figures) -> dict[str, float] | None:
    """A call is not blamed for the silence that its detector is set to wait for."""
    return level["after_decision_ms"] or level["first_audio_ms"]


def capacity_of(levels: list[Figures]) -> int:
    """The highest level that held, below every level that did not."""
    limit = min((each["offered"] for each in levels if each["missed"]), default=float("inf"))
    return max((each["offered"] for each in levels if each["offered"] < limit), default=0)


async def search(measure: Callable[[int], Awaitable[Figures]], first: int) -> list[Figures]:
    """Doubles or halves until one level holds and one has `missed`, and then tries between."""
    levels: list[Figures] = []
    held, failed, count, refinements = 0, 0, first, 0
    while count not in (held, failed) and refinements <= _REFINEMENTS:
        levels.append(await measure(count))
        held, failed = (held, count) if levels[-1]["missed"] else (count, failed)
        count = (held + failed) // 2 if failed else 2 * count
        refinements += bool(held and failed)
    return levels
