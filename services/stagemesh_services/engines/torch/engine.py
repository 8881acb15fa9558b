"""Continuous batching on a thread of its own. It takes commands, schedules, and runs a step."""

from __future__ import annotations

import asyncio
import gc
import itertools
import threading
from collections.abc import AsyncGenerator, Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from grpc import StatusCode

from stagemesh import progress
from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError, stopped_error
from stagemesh.params import Param
from stagemesh.plugin import PluginRequest
from stagemesh.right_of_way import RightOfWay
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.hooks import Hooks, HookSettings, as_failure
from stagemesh_services.engines.interface import (
    WATCH_SECONDS,
    Origin,
    Sampling,
    Session,
    Token,
    check_prompt,
)
from stagemesh_services.engines.torch.hits import Hits
from stagemesh_services.engines.torch.job import Job, Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS
from stagemesh_services.engines.torch.memory import default_sizes
from stagemesh_services.engines.torch.outbox import Outbox
from stagemesh_services.engines.torch.prefix_cache import PrefixCache
from stagemesh_services.engines.torch.runner import Runner
from stagemesh_services.engines.torch.scheduler import MAX_UNREAD, Scheduler
from stagemesh_services.engines.torch.steps import Steps

ARGS = {
    "max_batch_size": Param(int, None, "The most requests in one step.", minimum=1),
    "prefill_tokens": Param(int, None, "The most prompt tokens in one step.", minimum=1),
    "kv_cache_mib": Param(int, None, "The most memory for the KV cache.", minimum=1),
    "context_length": Param(int, None, "The most tokens in a prompt and its answer.", minimum=2),
    "gpu_memory_utilization": Param(
        float, None, "The stage's share of its GPU's memory.", minimum=0, maximum=1
    ),
    "enforce_eager": Param(bool, False, "Replays no CUDA graphs."),
    "enable_prefix_caching": Param(bool, None, "With false, requests share no work."),
}
# More than full steps and their held tokens make. At Python's 700, every such step would collect.
_YOUNG_OBJECTS = 10_000


class TorchEngine:
    """An engine whose thread alone touches the scheduler and the model. Others post commands."""

    def __init__(
        self,
        model: Any,
        max_batch_size: int | None = None,
        prefill_tokens: int | None = None,
        kv_cache_mib: int | None = None,
        context_length: int | None = None,
        gpu_memory_utilization: float | None = None,
        enforce_eager: bool = False,
        hooks: HookSettings | None = None,
        grammars: Grammars | None = None,
        enable_prefix_caching: bool | None = None,
        int8: bool = False,
    ) -> None:
        self._runner = runner = Runner(model, stays=not (hooks and hooks.plugin), int8=int8)
        self._grammars = grammars
        self.vocab_size, self.output_size = runner.vocab_size, runner.output_size
        self.hidden_size = runner.hidden_size
        token_bytes = runner.cache.block_bytes // BLOCK_TOKENS
        sizes = default_sizes(runner.device, kv_cache_mib, gpu_memory_utilization, token_bytes)
        max_batch_size, prefill_tokens = max_batch_size or sizes[0], prefill_tokens or sizes[1]
        layers = model.config.get_text_config().num_hidden_layers
        self._hooks = Hooks(hooks, model, layers, prefill_tokens) if hooks else None
        budget = runner.cache_budget(
            kv_cache_mib, gpu_memory_utilization, max_batch_size, prefill_tokens
        )
        self.context_length = runner.allocate(
            budget, max_batch_size, prefill_tokens, context_length
        )
        runner.warm_up(self._hooks, max_batch_size, prefill_tokens, graphs=not enforce_eager)
        blocks = PrefixCache(runner.cache.blocks, runner.cache.copy, runner.sliding)
        self._scheduler = Scheduler(blocks, max_batch_size, prefill_tokens)
        self._hits = Hits(
            enable_prefix_caching is not False, runner.cache, self._hooks, prefill_tokens
        )
        if runner.device.type == "cuda":
            # The host's work is small from here on, and each thread's team would spin for it.
            torch.set_num_threads(1)
            self._hits.warm_up(torch.zeros(0, runner.hidden_size, dtype=model.dtype))
        if runner.runs_ahead:
            gc.set_threshold(_YOUNG_OBJECTS)
        self._right_of_way = RightOfWay(feeds=True)
        self._outbox = Outbox(runner.device.type == "cuda" or runner.runs_ahead, runner.runs_ahead)
        self._steps = Steps(
            runner, self._scheduler, self._hits, self._hooks, grammars, self._outbox
        )
        self._slots = itertools.count()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopped = False
        self._stop_lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="torch-engine", daemon=True)
        self._rounds, self._is_idle = 0, False
        progress.watch("the torch engine", self._work_in_hand)
        self._thread.start()

    def session(self, request: PluginRequest | None = None) -> Session:
        sequence = Sequence(slot=next(self._slots))
        if hooks := self._hooks:
            add = partial(hooks.add, sequence.slot, request or PluginRequest("", {}, {}))
            self._commands.put(partial(self._call_hook, sequence, add))
        self._commands.put(partial(self._call_hook, sequence, partial(self._hits.admit, sequence)))
        return _Session(self, sequence)

    async def watch(self) -> None:
        while self._thread.is_alive():
            await asyncio.sleep(WATCH_SECONDS)
        raise stopped_error()

    def close(self) -> None:
        self._stopped = True
        self._wake()
        self._thread.join()

    # On the event loop.

    async def _generate(
        self,
        sequence: Sequence,
        prompt: list[int],
        sampling: Sampling,
        embeds: torch.Tensor | None,
        origin: Origin,
    ) -> AsyncGenerator[Token, None]:
        check_prompt(self, prompt, embeds)
        job = Job(sequence, list(prompt), sampling, embeds)
        await self._hits.name(job, origin)
        if sampling.grammar:
            assert self._grammars
            job.matcher = await asyncio.to_thread(self._grammars.matcher, sampling.grammar)
        job.meter.input_tokens += len(prompt)
        with self._stop_lock:
            if self._stopped:
                raise stopped_error()
            self._commands.put(partial(self._add, job))
        try:
            while True:
                result = await job.results.get()
                if isinstance(result, Exception):
                    raise result
                job.read += result.id is not None
                if job.written - job.read == MAX_UNREAD // 2:
                    self._wake()  # the job may be paused
                yield result
                if result.finish_reason:
                    return
        finally:
            self._commands.put(partial(self._scheduler.remove, job))
            if job.matcher:
                self._commands.put(job.matcher.close)

    def _work_in_hand(self) -> progress.Work | None:
        return None if self._is_idle or self._stopped else progress.Work(self._rounds)

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    # On the engine's thread.

    @torch.inference_mode()
    def _serve(self) -> None:
        try:
            while not self._stopped:
                self._rounds += 1
                self._take_commands()
                if self._hooks and self._hooks.may_wait:
                    self._ask_ready(self._hooks)
                if step := self._scheduler.schedule():
                    self._step(step)
                elif self._steps.under_way:
                    self._steps.land()
                elif not self._stopped:  # The wake-up of `close` may have been taken above.
                    self._outbox.send()
                    self._right_of_way.rest()
                    self._is_idle = True
                    command = self._commands.get()
                    self._is_idle = False
                    command()
                    del command  # It holds its request.
        finally:
            # However the loop ended, nobody is left waiting on it.
            with self._stop_lock:
                self._stopped = True
            self._take_commands()
            jobs = dict.fromkeys(self._scheduler.jobs() + self._steps.under_way)
            self._outbox.send([(job, stopped_error()) for job in jobs])

    def _step(self, step: list[tuple[Job, int]]) -> None:
        urgencies = (job.urgency for job in self._scheduler.running)
        if self._right_of_way.give_way(urgencies, lambda: not self._commands.empty()):
            self._steps.land()
        else:
            self._steps.run(step)
            self._right_of_way.stepped(self._steps.seconds)

    def _take_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, job: Job) -> None:
        if job.sequence.error:
            self._outbox.send([(job, job.sequence.error)])
        else:
            self._hits.apply_key(job)
            self._scheduler.add(job)

    def _release(self, sequence: Sequence) -> None:
        self._scheduler.release(sequence)
        if self._hooks:
            self._hooks.remove(sequence.slot)

    def _feed(self, sequence: Sequence, chunk: Chunk) -> None:
        assert self._hooks
        sequence.input_open = not chunk.segment_end
        self._call_hook(sequence, partial(self._hooks.feed, sequence.slot, chunk))

    def _ask_ready(self, hooks: Hooks) -> None:
        def ask(job: Job) -> None:
            job.ready = hooks.ready(job.sequence.slot)
            if not job.ready and not job.sequence.input_open:
                message = "the plugin waits for input, but the turn's input has ended"
                raise MeshError(StatusCode.FAILED_PRECONDITION, message)

        for job in self._scheduler.jobs():
            self._call_hook(job.sequence, partial(ask, job))

    def _call_hook(self, sequence: Sequence, hook: Callable[[], None]) -> None:
        """If it raises, the request's present or next answer fails."""
        if sequence.error:
            return
        try:
            hook()
        except BaseException as error:
            sequence.error = failure = as_failure(error)
            jobs = self._scheduler.jobs()
            self._outbox.send((job, failure) for job in jobs if job.sequence is sequence)
            self._scheduler.release(sequence)


class _Session:
    def __init__(self, engine: TorchEngine, sequence: Sequence) -> None:
        self._engine = engine
        self._sequence = sequence

    def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        embeds: torch.Tensor | None = None,
        origin: Origin | None = None,
    ) -> AsyncGenerator[Token, None]:
        return self._engine._generate(self._sequence, prompt, sampling, embeds, origin or Origin())

    def feed(self, chunk: Chunk) -> None:
        self._engine._commands.put(partial(self._engine._feed, self._sequence, chunk))

    def close(self) -> None:
        self._engine._commands.put(partial(self._engine._release, self._sequence))
