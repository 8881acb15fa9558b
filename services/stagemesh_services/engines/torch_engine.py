"""Continuous batching on a thread of its own. A step is: schedule, run, postprocess."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from grpc import StatusCode

from stagemesh import metrics
from stagemesh.errors import MeshError
from stagemesh.params import Param
from stagemesh_services.engines.attention import Piece
from stagemesh_services.engines.interface import EMBEDDED, Sampling, Session, Token, check_prompt
from stagemesh_services.engines.runner import Runner
from stagemesh_services.engines.sampler import NOT_FINITE, sample
from stagemesh_services.engines.scheduler import MAX_UNREAD, Job, Scheduler, Sequence

logger = logging.getLogger(__name__)

ARGS = {
    "max_batch_size": Param(int, 32, "The most requests in one step.", minimum=1),
    "prefill_tokens": Param(int, None, "The most prompt tokens in one step.", minimum=1),
    "kv_cache_mib": Param(int, None, "The most memory for the KV cache.", minimum=1),
    "context_length": Param(int, None, "The most tokens in a prompt and its answer.", minimum=2),
}

Result = tuple[Job, Token | Exception]


class TorchEngine:
    """Only its thread touches the scheduler and the model. Others post commands to it."""

    def __init__(
        self,
        model: Any,
        max_batch_size: int = ARGS["max_batch_size"].default,
        prefill_tokens: int | None = None,
        kv_cache_mib: int | None = None,
        context_length: int | None = None,
    ) -> None:
        self._runner = runner = Runner(model, max_batch_size, context_length, kv_cache_mib)
        self.context_length = runner.context_length
        self.vocab_size = runner.vocab_size
        self.hidden_size = runner.hidden_size
        prefill_tokens = prefill_tokens or (256 if runner.device.type == "cpu" else 2048)
        self._scheduler = Scheduler(runner.cache.blocks, max_batch_size, prefill_tokens)
        self._generator = torch.Generator(runner.device)
        self._batch_size = metrics.ENGINE_BATCH_SIZE.labels("torch")
        self._step_seconds = metrics.ENGINE_STEP_SECONDS.labels("torch")
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopped = False
        self._stop_lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="torch-engine", daemon=True)
        self._thread.start()

    def session(self) -> Session:
        return _Session(self)

    def close(self) -> None:
        self._stopped = True
        self._wake()
        self._thread.join()

    # On the event loop.

    async def _generate(
        self, sequence: Sequence, prompt: list[int], sampling: Sampling, embeds: torch.Tensor | None
    ) -> AsyncGenerator[Token, None]:
        check_prompt(self, prompt, embeds)
        job = Job(sequence, list(prompt), sampling, embeds)
        job.meter.input_tokens += len(prompt)
        with self._stop_lock:
            if self._stopped:
                raise _stopped_error()
            self._commands.put(partial(self._scheduler.add, job))
        try:
            while True:
                result = await job.results.get()
                if isinstance(result, Exception):
                    raise result
                job.read += 1
                if job.written - job.read == MAX_UNREAD // 2:
                    self._wake()  # the job may be paused
                yield result
                if result.finish_reason:
                    return
        finally:
            self._commands.put(partial(self._scheduler.remove, job))

    def _release(self, sequence: Sequence) -> None:
        self._commands.put(partial(self._scheduler.release, sequence))

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    # On the engine's thread.

    def _serve(self) -> None:
        try:
            while not self._stopped:
                self._take_commands()
                if step := self._scheduler.schedule():
                    self._batch_size.observe(len(step))
                    with self._step_seconds.time():
                        _deliver(self._postprocess(step, self._run(step)))
                else:
                    self._commands.get()()
        finally:
            # However the loop ended, nobody is left waiting on it.
            with self._stop_lock:
                self._stopped = True
            self._take_commands()
            _deliver([(job, _stopped_error()) for job in self._scheduler.jobs()])

    def _take_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _run(self, step: list[tuple[Job, int]]) -> list[int | Exception]:
        """The token that follows each job's piece, or what went wrong with it."""
        pieces = [_next_piece(job.sequence, count) for job, count in step]
        try:
            logits = self._runner.forward(pieces)
            return list(sample(logits, [job for job, _ in step], self._generator))
        except Exception as error:
            if len(step) == 1:
                logger.exception("a request failed in the torch engine")
                return [_failure(error)]
        # Running changes nothing until postprocess, so each can try again alone.
        return [outcome for each in step for outcome in self._run([each])]

    def _postprocess(
        self, step: list[tuple[Job, int]], outcomes: list[int | Exception]
    ) -> list[Result]:
        results: list[Result] = []
        for (job, count), outcome in zip(step, outcomes, strict=True):
            if outcome == NOT_FINITE:
                outcome = MeshError(StatusCode.INTERNAL, "the model's logits are not finite")
            if isinstance(outcome, Exception):
                self._scheduler.release(job.sequence)
                results.append((job, outcome))
                continue
            job.sequence.cached += count
            if job.sequence.uncached:
                continue  # more of the prompt is to come
            job.sequence.tokens.append(outcome)
            job.written += 1
            if finish_reason := self._finish_reason(job):
                self._scheduler.remove(job)
            results.append((job, Token(outcome, finish_reason)))
        return results

    def _finish_reason(self, job: Job) -> str:
        tokens = job.sequence.tokens
        if tokens[-1] in job.sampling.stop_ids:
            return "stop"
        if job.written >= job.sampling.max_tokens or len(tokens) >= self.context_length:
            return "length"
        return ""


class _Session:
    def __init__(self, engine: TorchEngine) -> None:
        self._engine = engine
        self._sequence = Sequence()

    def generate(
        self, prompt: list[int], sampling: Sampling, embeds: torch.Tensor | None = None
    ) -> AsyncGenerator[Token, None]:
        return self._engine._generate(self._sequence, prompt, sampling, embeds)

    def close(self) -> None:
        self._engine._release(self._sequence)


def _next_piece(sequence: Sequence, count: int) -> Piece:
    start = sequence.cached
    tokens = sequence.tokens[start : start + count]
    if sequence.embeds is None or EMBEDDED not in tokens:
        return Piece(tokens, start, sequence.blocks)
    first = sequence.tokens[:start].count(EMBEDDED)
    rows = sequence.embeds[first : first + tokens.count(EMBEDDED)]
    return Piece(tokens, start, sequence.blocks, rows)


def _deliver(results: list[Result]) -> None:
    """Wakes an event loop once for the whole step."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Result]] = defaultdict(list)
    for result in results:
        by_loop[result[0].loop].append(result)
    for loop, each in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_put_all, each)


def _put_all(results: list[Result]) -> None:
    for job, result in results:
        job.results.put_nowait(result)


def _failure(error: Exception) -> MeshError:
    out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    code = StatusCode.RESOURCE_EXHAUSTED if out_of_memory else StatusCode.INTERNAL
    return MeshError(code, f"{type(error).__name__}: {error}")


def _stopped_error() -> MeshError:
    return MeshError(StatusCode.UNAVAILABLE, "the engine has stopped")
