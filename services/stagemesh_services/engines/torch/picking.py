"""From a step's logits to its tokens: the grammars' masks, the sampler, and the logprobs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.interface import Logprobs
from stagemesh_services.engines.torch.job import Job
from stagemesh_services.engines.torch.logits import Scores
from stagemesh_services.engines.torch.outputs import Outputs
from stagemesh_services.engines.torch.runner import Runner
from stagemesh_services.engines.torch.sampler import NOT_FINITE, Draw

Pick = tuple[int, Logprobs | None] | MeshError


@torch.inference_mode()
def pick(
    runner: Runner,
    grammars: Grammars | None,
    step: list[tuple[Job, int]],
    before_waiting: Callable[[], None],
    logits: torch.Tensor,
    outputs: Outputs | None,
) -> list[Pick]:
    """One for each job. A GPU is still running the model, so the work up to `sample` is hidden."""
    # The others are in the middle of a prompt or of a replay, and their tokens are dropped.
    due = {row: job for row, (job, count) in enumerate(step) if count == job.sequence.uncached}
    matchers = {row: job.matcher for row, job in due.items() if job.matcher}
    failures: dict[int, MeshError] = {}
    if grammars and matchers:
        masks = torch.empty(
            len(matchers), grammars.words, dtype=torch.int32, pin_memory=logits.is_cuda
        )
        grammars.fill(list(matchers.values()), masks.numpy())
        logits = logits.contiguous()
        runner.restrict(logits, list(matchers), masks)
        failures = {r: grammars.failure(m.grammar, m.error) for r, m in matchers.items() if m.error}
    counts = {row: n for row, job in due.items() if (n := job.sampling.logprobs) is not None}
    scores = Scores(logits, counts) if counts else None
    draws = [Draw(j.sampling, j.sequence.tokens, j.seed, j.written, j.seen) for j, _ in step]
    sampled = runner.sample(logits, draws)
    if outputs and due:
        outputs.draw_frames(sampled)
    before_waiting()
    tokens = sampled.tolist()  # the step's one wait for the model
    logprobs = scores.of(tokens) if scores else {}
    return [
        failures.get(row) or (_not_finite() if token == NOT_FINITE else (token, logprobs.get(row)))
        for row, token in enumerate(tokens)
    ]


def _not_finite() -> MeshError:
    return MeshError(StatusCode.INTERNAL, "the model's logits are not finite")
