"""A request's side of the prefix cache: what it may share, and what it is owed for a hit."""

from __future__ import annotations

import asyncio
import sys

import torch

from stagemesh.limits import MIB
from stagemesh_services.engines.hooks import Hooks
from stagemesh_services.engines.interface import Origin, StepOutput
from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.kv_cache import KVCache, cells_of
from stagemesh_services.engines.torch.naming import names_of, renamed

_MOST_TOUCHED_BYTES = 2048 * MIB
# Fewer than this cost an event loop less than a trip to a thread and back.
_FEW_NAMES = 512


class Hits:
    """While it serves, `name` runs on the event loop, and the rest on the engine's thread."""

    def __init__(self, is_on: bool, cache: KVCache, hooks: Hooks | None, step_tokens: int) -> None:
        self._is_on = is_on and (hooks is None or hooks.may_share)
        self._has_states = self._is_on and hooks is not None and hooks.emits_states
        self._cache, self._hooks, self._step_tokens = cache, hooks, step_tokens

    def warm_up(self, no_states: torch.Tensor) -> None:
        """The first copy loads a kernel, and each new page of states would stop a step."""
        if self._is_on and self._cache.blocks > 1:
            self._cache.copy(0, 1)
        if self._has_states:
            table = self._cache.table_for(no_states).flatten()
            table[: _MOST_TOUCHED_BYTES // table.itemsize].zero_()

    async def name(self, job: Job, origin: Origin) -> None:
        if not self._is_on or (job.embeds is None and not origin.positions):
            return
        if origin.keys and len(job.prompt) < _FEW_NAMES:
            job.names = names_of(job.prompt, job.embeds, origin)
        else:
            job.names = await asyncio.to_thread(names_of, job.prompt, job.embeds, origin)

    def admit(self, sequence: Sequence) -> None:
        if self._is_on and self._hooks:
            sequence.key, sequence.shareable = self._hooks.sharing(sequence.slot)
        elif self._is_on:
            sequence.shareable = sys.maxsize

    def apply_key(self, job: Job) -> None:
        """Sequences whose first names differ have nothing in common."""
        if key := job.sequence.key:
            job.names[0] = renamed(job.names[0], key)

    def keep_states(self, pieces: list[Piece], states: torch.Tensor | None) -> None:
        if self._has_states and states is not None:
            self._cache.keep_states([cell for piece in pieces for cell in piece.cells], states)

    def skipped(self, job: Job, count: int) -> list[StepOutput]:
        """Counts what a job skipped before the `count` tokens just run, and gives its states."""
        start, reached = job.sequence.cached, job.reached
        if reached < start + count:
            job.reached = start + count
        if start <= reached:
            return []
        job.meter.cached_tokens += max(0, min(start, len(job.prompt)) - reached)
        if not self._has_states:
            return []
        outputs = []
        # In pieces no larger than a step's, which is what readers and edges are sized for.
        for first in range(job.sequence.given, start, self._step_tokens):
            end = min(first + self._step_tokens, start)
            states = self._cache.states(cells_of(job.sequence.blocks, first, end))
            outputs.append(StepOutput(first, end, {}, states))
        return outputs
