"""What the engine knows of a session and of each answer."""

from __future__ import annotations

import asyncio
import random
from dataclasses import dataclass, field

import torch

from stagemesh.telemetry.meter import Meter, current_meter
from stagemesh_services.engines.grammar import Matcher
from stagemesh_services.engines.interface import EMBEDDED, Sampling, Token
from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.sampler import Seen

# How many tokens that its grammar forces may join the one that a job has sampled.
MAX_FORCED = 7


@dataclass(eq=False, slots=True)
class Sequence:
    """A session's tokens. The first `cached` have their keys and values in `blocks`."""

    tokens: list[int] = field(default_factory=list)
    cached: int = 0
    blocks: list[int] = field(default_factory=list)
    # What the prefix cache knows each of the tokens by.
    names: list[int] = field(default_factory=list)
    # How many of the first positions may come from other sequences, and go to them.
    shareable: int = 0
    # What its plugins share by.
    key: bytes = b""
    # How many of the first blocks are in the prefix cache.
    filed: int = 0
    # The blocks whose pages for sliding windows it holds.
    near: list[int] = field(default_factory=list)
    # Where its piece of the step under way begins. Nobody knows yet whether that overflows.
    unchecked_from: int | None = None
    # How many of the first positions have had their output, in this answer or an earlier one.
    given: int = 0
    embeds: torch.Tensor | None = None
    slot: int = 0
    # Whether more of this turn's input is on its way to the plugin.
    input_open: bool = False
    error: Exception | None = None

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.names.append(token)


class Job:
    """One answer. It is made on its reader's event loop, which writes only `read`."""

    def __init__(
        self, sequence: Sequence, prompt: list[int], sampling: Sampling, embeds: torch.Tensor | None
    ) -> None:
        self.sequence = sequence
        self.prompt = prompt
        self.names = list(prompt)
        self.embeds = embeds
        self.sampling = sampling
        self.seed = random.getrandbits(63) if sampling.seed is None else sampling.seed
        self.matcher: Matcher | None = None
        self.meter: Meter = current_meter()
        self.urgency = self.meter.urgency
        self.seen = Seen()
        self.loop = asyncio.get_running_loop()
        self.results: asyncio.Queue[Token | Exception] = asyncio.Queue()
        self.written = 0
        self.read = 0
        # The furthest position that it has come to.
        self.reached = 0
        # False while the plugin waits for input.
        self.ready = True
        self.is_over = False

    @property
    def has_begun(self) -> bool:
        return self.written > 0

    @property
    def has_forced_tokens(self) -> bool:
        """Whether a few tokens of its answer have yet to run. More would be a replay."""
        return bool(self.matcher) and 1 < self.sequence.uncached <= min(
            self.written, 1 + MAX_FORCED
        )


def next_piece(job: Job, count: int) -> Piece:
    sequence, start = job.sequence, job.sequence.cached
    tokens = sequence.tokens[start : start + count]
    embeds = None
    if sequence.embeds is not None and EMBEDDED in tokens:
        first = sequence.tokens[:start].count(EMBEDDED)
        embeds = sequence.embeds[first : first + tokens.count(EMBEDDED)]
    last_id = sequence.tokens[-1] if job.written else None
    return Piece(tokens, start, sequence.blocks, embeds, sequence.slot, last_id)
