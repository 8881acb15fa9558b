"""A batch of raw prompts, each of which is a request of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from stagemesh.chunk import Chunk
from stagemesh_coordinator.mesh.served import most_requests
from stagemesh_coordinator.tasks.errors import ApiError
from stagemesh_coordinator.tasks.fields import BodyFields
from stagemesh_coordinator.tasks.gateway import Caller
from stagemesh_coordinator.tasks.options import declarer
from stagemesh_coordinator.tasks.roles import TaskRole

_MAX_PROMPTS = 2048
_AT_ONCE = 16


def read_prompts(fields: BodyFields, name: str, caller: Caller, role: TaskRole) -> list[Chunk]:
    """Text or token ids, or a list of either. The stage is told to take them as they are."""
    given = fields.take(name, (str, list))
    if isinstance(given, str) or (given and type(given[0]) is int):
        given = [given]
    if not 1 <= len(given) <= _MAX_PROMPTS:
        raise ApiError(f"'{name}' must hold 1 to {_MAX_PROMPTS} prompts, got {len(given)}", name)
    for each in given:
        if not isinstance(each, str) and not _are_ids(each):
            raise ApiError(f"'{name}' must be text or token ids, or a list of either", name)
        if not each:
            raise ApiError(f"'{name}' has an empty prompt", name)
        if not isinstance(each, str) and not caller.knows_model:
            why = "token ids belong to one model, and `model` names none of this server's"
            raise ApiError(f"'{name}' must be text here: {why}", name)
    if declarer(role, "use_template"):
        fields.rest["use_template"] = False
    return [Chunk(text=each) if isinstance(each, str) else Chunk(token_ids=each) for each in given]


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**63 for n in value)


async def for_each(
    caller: Caller, count: int, run: Callable[[Caller, int], Awaitable[None]]
) -> None:
    """Calls `run` with each index, several at a time. The first failure ends them all."""
    most = most_requests(caller.roles.pipeline.limits, caller.priority)
    lanes = min(count, _AT_ONCE, most)
    indices = iter(range(count))

    async def lane(number: int) -> None:
        id = f"{caller.id}-{number}" if number else caller.id
        own = replace(caller, id=id)
        for index in indices:
            await run(own, index)

    try:
        async with asyncio.TaskGroup() as group:
            for number in range(lanes):
                group.create_task(lane(number))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
