"""From a step's logits to its tokens: the grammars' masks, the sampler, and the logprobs."""

from __future__ import annotations

import torch
from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.interface import Logprobs, Sampling
from stagemesh_services.engines.torch.job import Job
from stagemesh_services.engines.torch.logits import Scores
from stagemesh_services.engines.torch.outputs import Outputs
from stagemesh_services.engines.torch.runner import Runner
from stagemesh_services.engines.torch.sampler import NOT_FINITE, Draw

Pick = tuple[int, Logprobs | None] | MeshError
_DROPPED = Draw(Sampling(1), [], 0)


class Picks:
    """A pick for each job of a step. Making them waits for no GPU, which is still in the layers."""

    def __init__(
        self,
        runner: Runner,
        grammars: Grammars | None,
        step: list[tuple[Job, int]],
        logits: torch.Tensor,
        outputs: Outputs | None,
    ) -> None:
        # The others are in the middle of a prompt or of a replay, and their tokens are dropped.
        self.due: dict[int, Job] = {}
        draws, matchers, counts = [_DROPPED] * len(step), {}, {}
        for row, (job, count) in enumerate(step):
            if count == job.sequence.uncached and not job.is_over:
                self.due[row], how = job, job.sampling
                draws[row] = Draw(how, job.sequence.tokens, job.seed, job.written, job.seen)
                if job.matcher:
                    matchers[row] = job.matcher
                if how.logprobs is not None:
                    counts[row] = how.logprobs
        self._failures: dict[int, MeshError] = {}
        if grammars and matchers:
            masks = torch.empty(
                len(matchers), grammars.words, dtype=torch.int32, pin_memory=logits.is_cuda
            )
            grammars.fill(list(matchers.values()), masks.numpy())
            logits = logits.contiguous()
            runner.restrict(logits, list(matchers), masks)
            broken = {row: each for row, each in matchers.items() if each.error}
            self._failures = {r: grammars.failure(m.grammar, m.error) for r, m in broken.items()}
        self._scores = Scores(logits, counts) if counts else None
        self.sampled = sampled = runner.sample(logits, draws)
        if outputs and self.due:
            outputs.draw_frames(sampled)
        wanted = (sampled, *(self._scores.picked(sampled) if self._scores else ()))
        self._copies = [each.to("cpu", non_blocking=True, copy=True) for each in wanted]
        self._done = (
            torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
        )

    def wait(self) -> list[Pick]:
        """The step's one wait for the model. It does not wait for a later step."""
        if self._done:
            self._done.synchronize()
        tokens, *scored = self._copies
        logprobs, failures = self._scores.read(*scored) if self._scores else {}, self._failures
        return [
            failures.get(row)
            or (_overflow() if token == NOT_FINITE else (token, logprobs.get(row)))
            for row, token in enumerate(tokens.tolist())
        ]


def _overflow() -> MeshError:
    return MeshError(StatusCode.INTERNAL, "the model's logits are not finite")
