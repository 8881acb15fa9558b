"""Runs the steps that the scheduler chooses: launches each, and lands it once its tokens are known.

On a GPU, a step's layers are launched before the step before it has landed. They need only its
tokens, which are on the GPU already. Everything that reads tokens on the host, as grammars and
penalties do, belongs to the pick, and that comes after the landing.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from grpc import StatusCode

from stagemesh.errors import MeshError
from stagemesh.telemetry import metrics
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.hooks import Hooks, as_failure
from stagemesh_services.engines.interface import Logprobs, StepOutput, Token
from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.hits import Hits
from stagemesh_services.engines.torch.job import MAX_FORCED, Job, next_piece
from stagemesh_services.engines.torch.outbox import Outbox, Result
from stagemesh_services.engines.torch.outputs import Outputs
from stagemesh_services.engines.torch.picking import Pick, Picks
from stagemesh_services.engines.torch.runner import Runner
from stagemesh_services.engines.torch.scheduler import Scheduler

Step = list[tuple[Job, int]]


class _Flight(NamedTuple):
    """A step that has been launched."""

    jobs: list[Job]
    pieces: list[Piece]
    picks: Picks
    outputs: Outputs | None
    # By job, the states of the positions that it skipped before this step.
    skipped: dict[Job, list[StepOutput]]
    began: float
    prompt_tokens: int


class Steps:
    """Engine thread only. With hooks, each step lands at once, since they may read any token."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        hits: Hits,
        hooks: Hooks | None,
        grammars: Grammars | None,
        outbox: Outbox,
    ) -> None:
        self._runner, self._scheduler, self._hits = runner, scheduler, hits
        self._hooks, self._grammars, self._outbox = hooks, grammars, outbox
        self._flight: _Flight | None = None
        self._landed_at = 0.0
        # What the last step took, apart from the time that it overlapped the one before.
        self.seconds = 0.0
        self._batch_size = metrics.ENGINE_BATCH_SIZE.labels("torch")
        self._step_seconds = metrics.ENGINE_STEP_SECONDS.labels("torch")

    @property
    def under_way(self) -> list[Job]:
        return self._flight.jobs if self._flight else []

    def run(self, step: Step) -> None:
        began, runner = time.monotonic(), self._runner
        pieces = [next_piece(job, count) for job, count in step]
        try:
            if self._hooks:
                logits, outputs = runner.forward_with_hooks(pieces, self._hooks)
            else:
                logits, outputs = runner.forward(pieces), None
        except BaseException as error:
            return self._run_apart(step, error)
        self.land()
        try:
            picks = Picks(runner, self._grammars, step, logits, outputs)
        except BaseException as error:
            return self._run_apart(step, error)
        jobs, prompt_tokens = [job for job, _ in step], self._scheduler.prompt_tokens
        skipped = self._advance(step, picks.due)
        self._flight = _Flight(jobs, pieces, picks, outputs, skipped, began, prompt_tokens)
        if runner.runs_ahead:
            runner.stand_in_for(picks.sampled)
        else:
            self.land()

    def land(self) -> None:
        """Waits for the step under way, if there is one, and hands on its results."""
        if (flight := self._flight) is None:
            return
        self._outbox.send_next(self.seconds)  # Their readers work while the GPU does.
        outcomes: list[tuple[Pick, StepOutput | None]]
        try:
            picks, outputs = flight.picks.wait(), flight.outputs
            if outputs:
                self._hits.keep_states(flight.pieces, outputs.states)
            given = outputs.finish() if outputs else [None] * len(picks)
            outcomes = list(zip(picks, given, strict=True))
        except BaseException as error:
            outcomes = [(as_failure(error), None)] * len(flight.jobs)
        self._outbox.send_or_hold(self._results(flight, outcomes))
        self._flight, now = None, time.monotonic()
        self.seconds, self._landed_at = now - max(flight.began, self._landed_at), now
        self._scheduler.pace.note(flight.prompt_tokens, self.seconds)
        self._batch_size.observe(len(flight.jobs))
        self._step_seconds.observe(self.seconds)

    def _run_apart(self, step: Step, error: BaseException) -> None:
        """A launch that failed has changed nothing, so each job can try again alone."""
        self.land()
        for job, count in step:
            if job.is_over:
                continue
            if len(step) > 1:
                self.run([(job, count)])
            else:
                self._scheduler.release(job.sequence)
                self._outbox.send([(job, as_failure(error))])

    def _advance(self, step: Step, due: dict[int, Job]) -> dict[Job, list[StepOutput]]:
        """Makes room for the next step, in which a stand-in takes the place of each new token."""
        skipped, scheduler, runner = {}, self._scheduler, self._runner
        for job, count in step:
            if not job.is_over:
                if outputs := self._hits.skipped(job, count):
                    skipped[job] = outputs
                scheduler.advance(job.sequence, count)
        for row, job in due.items():
            job.sequence.append(runner.stand_in + row)
            if self._is_full(job, job.written + 1):
                scheduler.withdraw(job)
        return skipped

    def _results(
        self, flight: _Flight, outcomes: list[tuple[Pick, StepOutput | None]]
    ) -> list[Result]:
        results: list[Result] = []
        maker, due = self._hooks and self._hooks.frame_maker, flight.picks.due
        readable = self._runner.vocab_size if self._runner.runs_ahead else math.inf
        for row, (job, (picked, output)) in enumerate(zip(flight.jobs, outcomes, strict=True)):
            if job.is_over:
                continue
            if row in due and not isinstance(picked, Exception) and picked[0] >= readable:
                picked = self._unreadable(job, picked[0]) or picked
            if isinstance(picked, Exception):
                self._scheduler.remove(job)
                self._scheduler.release(job.sequence)
                results.append((job, picked))
                continue
            if job in flight.skipped:
                results += [(job, Token(None, output=each)) for each in flight.skipped[job]]
            self._scheduler.confirm(job.sequence)
            if row not in due:
                if output:
                    results.append((job, Token(None, output=output)))
                continue
            token, logprobs = picked
            job.sequence.tokens[-1] = job.sequence.names[-1] = token
            finish_reason = self._count(job, token)
            if maker and output and not finish_reason:
                maker.keep_frame(job.sequence.slot, output.frame)
                output.data.setdefault("codes", output.frame)
            results.append((job, Token(token, finish_reason, output, logprobs)))
            if job.matcher and not (finish_reason or self._hooks):  # Hooks see every step.
                results += self._write_forced(job, job.matcher.forced())
        return results

    def _unreadable(self, job: Job, token: int) -> MeshError | None:
        """Some models can write ids that they have no embedding for, to end an answer with."""
        if token in job.sampling.stop_ids or self._is_full(job, job.written + 1):
            return None
        return MeshError(StatusCode.INTERNAL, f"the model wrote id {token}, which it cannot read")

    def _write_forced(self, job: Job, tokens: list[int]) -> Iterator[Result]:
        """They need no logits, so a later step reads them all at once, as it would a prompt."""
        for token in tokens[:MAX_FORCED]:
            if token in job.sampling.stop_ids:  # It would be text here; the mask deals with that.
                return
            count = job.sampling.logprobs
            logprobs = None if count is None else Logprobs.of(0.0, [(token, 0.0)], count)
            job.sequence.append(token)
            finish_reason = self._count(job, token)
            yield job, Token(token, finish_reason, None, logprobs)
            if finish_reason:
                return

    def _count(self, job: Job, token: int) -> str:
        """Counts the sequence's last token as the answer's. If that ends it, gives the reason."""
        if job.matcher:
            job.matcher.tokens.append(token)
        job.written += 1
        is_stop = token in job.sampling.stop_ids
        if not (is_stop or self._is_full(job, job.written)):
            return ""
        self._scheduler.remove(job)
        return "stop" if is_stop else "length"

    def _is_full(self, job: Job, written: int) -> bool:
        most = job.sampling.max_tokens
        return written >= most or len(job.sequence.tokens) >= self._runner.context_length
