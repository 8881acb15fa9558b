"""vLLM's `AsyncLLM` as an engine. Everything here runs on one event loop."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
import torch
from grpc import StatusCode
from vllm.engine.protocol import StreamingInput
from vllm.v1.engine.exceptions import EngineDeadError

from stagemesh import progress
from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError, stopped_error
from stagemesh.pipeline.spec import Limits
from stagemesh.plugin import PluginRequest
from stagemesh.telemetry.meter import current_meter
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.interface import (
    EMBEDDED,
    WATCH_SECONDS,
    Origin,
    Sampling,
    Session,
    Token,
    check_prompt,
)
from stagemesh_services.engines.vllm.channel import Mailbox, deliver, unpack
from stagemesh_services.engines.vllm.lifeline import Lifelines
from stagemesh_services.engines.vllm.pickling import dumps
from stagemesh_services.engines.vllm.start import start
from stagemesh_services.engines.vllm.translate import (
    as_mesh_error,
    read_logprobs,
    sampling_params,
    whole_prompt,
)
from stagemesh_services.engines.vllm.waiting import Waiting


class VllmEngine:
    def __init__(
        self,
        checkpoint: str,
        device: str,
        args: dict[str, Any],
        model_defaults: dict[str, Any],
        models: dict[str, str],
        hooks: HookSettings,
        grammars: Grammars,
        tokenizer_folder: str,
    ) -> None:
        self._grammars, self._tokenizer_folder = grammars, tokenizer_folder
        self._lifelines, self._waiting = Lifelines(), Waiting()
        self.llm, self._channel = start(
            checkpoint,
            device,
            args,
            model_defaults,
            models,
            hooks,
            self._lifelines,
            self._waiting.report,
        )
        config = self.llm.vllm_config
        self.context_length: int = config.model_config.max_model_len
        self.vocab_size: int = config.model_config.get_vocab_size()
        self.output_size = self.vocab_size
        self.hidden_size: int = config.model_config.get_inputs_embeds_size()
        self._hooked = bool(hooks)
        if config.num_speculative_tokens:
            grammars.obstacle = "this stage drafts several tokens at a time"
        self._max_batch_size: int = config.scheduler_config.max_num_seqs
        self._block_tokens: int = config.cache_config.block_size
        self._cache_tokens: int = config.cache_config.kv_cache_size_tokens
        self._numbers = itertools.count()
        # The oldest first.
        self._streams: dict[_Stream, None] = {}
        self._mailboxes: dict[int, Mailbox] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ping: asyncio.Task[None] | None = None
        progress.watch("vLLM's engine", self._work_in_hand)

    def session(self, request: PluginRequest | None = None) -> Session:
        if self._channel is not None:
            self._spawn(deliver(self._channel, self._mailboxes))
            self._channel = None
        return _Session(self, request or PluginRequest("", {}, {}))

    async def watch(self) -> None:
        while not self.llm.errored:
            await asyncio.sleep(WATCH_SECONDS)
        raise stopped_error()

    def close(self) -> None:
        self.llm.shutdown()
        self._lifelines.cut()

    def _work_in_hand(self) -> progress.Work:
        """The question that its core has yet to answer, which it does between two steps."""

        async def ping() -> None:
            with suppress(Exception):  # `watch` reports a dead engine.
                await self.llm.is_sleeping()

        if self._ping is None or self._ping.done():
            self._ping = self._spawn(ping())
        return progress.Work(self._ping)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _make_room(self) -> None:
        """Ends idle streams whose place others may need: vLLM would keep it for them for ever."""
        block = self._block_tokens
        held = sum(stream.most_tokens + block for stream in self._streams)
        for stream in [stream for stream in self._streams if stream.idle]:
            if len(self._streams) <= self._max_batch_size and held < self._cache_tokens - block:
                return
            held -= stream.most_tokens + block
            stream.end()


class _Stream:
    """One request of vLLM's. Between answers it idles, and keeps its KV cache for the next."""

    def __init__(self, engine: VllmEngine, slot: int, sampling: Sampling) -> None:
        self.idle = False
        self.most_tokens = 0
        # How many tokens of the last prompt did not have to run.
        self.reused = 0
        self.tokens: asyncio.Queue[Token | MeshError] = asyncio.Queue()
        self.mailbox = Mailbox()
        self.task: asyncio.Task[None] | None = None
        self._engine = engine
        self._slot = slot
        # vLLM keeps the first segment's grammar and logprobs.
        self._first = sampling
        self.number = next(engine._numbers)
        self._cached: list[int] = []
        self._segments: asyncio.Queue[Any] = asyncio.Queue()
        engine._mailboxes[self.number] = self.mailbox

    def can_continue(self, prompt: list[int], sampling: Sampling) -> bool:
        cached, first = self._cached, self._first
        if first.grammar or sampling.grammar or first.logprobs != sampling.logprobs:
            return False
        if EMBEDDED in cached or EMBEDDED in prompt:
            return False  # vLLM appends only to a request of ids.
        return self.idle and len(prompt) > len(cached) and prompt[: len(cached)] == cached

    def ask(self, prompt: list[int], embeds: torch.Tensor | None, params: Any) -> None:
        engine = self._engine
        if embeds is not None or self._first.grammar:
            source = whole_prompt(engine.llm.model_config, prompt, embeds)
            self.task = engine._spawn(self._collect(source, params))
        else:
            segment = {"type": "token", "prompt_token_ids": prompt[len(self._cached) :]}
            self._segments.put_nowait(StreamingInput(segment, params))
            self.task = self.task or engine._spawn(self._collect(self._read_segments(), params))
        self.reused, self._cached = len(self._cached), list(prompt)
        self.idle, self.most_tokens = False, len(prompt) + params.max_tokens
        engine._streams.pop(self, None)
        engine._streams[self] = None
        engine._make_room()

    def end(self) -> None:
        """Aborts it inside the engine. What it has given can still be read."""
        self.idle = False
        if self in self._engine._streams and self.task:
            del self._engine._streams[self]
            self.task.cancel()

    def discard(self) -> None:
        self.end()
        self.mailbox.clear()
        self._engine._mailboxes.pop(self.number, None)

    async def _read_segments(self) -> AsyncGenerator[Any, None]:
        while True:
            yield await self._segments.get()

    async def _collect(self, source: Any, params: Any) -> None:
        """A task of its own, so that an answer goes idle even if nobody is reading it."""
        llm, name = self._engine.llm, f"{self._slot}-{self.number}"
        outputs = llm.generate(source, params, name)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    self.reused = max(self.reused, output.num_cached_tokens or 0)
                    self._take(output.outputs[0])
        except Exception as error:
            self.tokens.put_nowait(failure := as_mesh_error(error))
            self.mailbox.fail(failure)
        finally:
            self.idle = False
            self._engine._streams.pop(self, None)
            # vLLM's own abort misses a request that is cancelled while it is being added.
            with suppress(EngineDeadError):
                await llm.abort(name)

    def _take(self, output: Any) -> None:
        ids, reason, count = output.token_ids, output.finish_reason or "", self._first.logprobs
        if reason == "error" and isinstance(output.stop_reason, str):
            raise self._engine._grammars.failure(self._first.grammar, output.stop_reason)
        if reason and (reason not in ("stop", "length") or not ids):
            raise MeshError(StatusCode.INTERNAL, f"vLLM ended the request: {reason}")
        self._cached += ids
        for at, token in enumerate(ids):
            logprobs = None if count is None else read_logprobs(token, output.logprobs[at], count)
            self.tokens.put_nowait(Token(token, reason * (at == len(ids) - 1), None, logprobs))
        if reason:
            self._cached.pop()  # It was sampled but never run, and vLLM forgets it.
            self.idle, self.most_tokens = True, len(self._cached)
            self._engine._make_room()


class _Session:
    def __init__(self, engine: VllmEngine, request: PluginRequest) -> None:
        self._engine = engine
        self._request = request
        self._slot = next(engine._numbers)
        self._stream: _Stream | None = None
        self._adding: asyncio.Task[Any] | None = None

    async def generate(
        self,
        prompt: list[int],
        sampling: Sampling,
        embeds: torch.Tensor | None = None,
        origin: Origin | None = None,
    ) -> AsyncGenerator[Token, None]:
        engine = self._engine
        check_prompt(engine, prompt, embeds)
        if sampling.grammar:
            await asyncio.to_thread(engine._grammars.check, sampling.grammar)
        try:
            room = engine.context_length - len(prompt)
            params = sampling_params(sampling, room, engine._tokenizer_folder)
            if engine._hooked:
                await self._add_slot()
        except Exception as error:
            raise as_mesh_error(error) from error
        stream = await self._stream_for(prompt, sampling)
        meter = current_meter()
        meter.input_tokens += len(prompt)
        stream.mailbox.max_buffer_mb = meter.max_buffer_mb or Limits.max_buffer_mb
        stream.mailbox.count = meter.count_held
        stream.ask(prompt, embeds, params)
        is_queued, finished = len(engine._streams) > engine._max_batch_size, False
        try:
            with engine._waiting.answering(stream.number, meter, is_queued):
                for length in itertools.count(len(prompt)):
                    output = None
                    # Before the token, or all of a long prompt's outputs would pile up unread.
                    while engine._hooked and (output := await stream.mailbox.get()).end < length:
                        yield Token(None, output=output)
                    token = await stream.tokens.get()
                    if isinstance(token, MeshError):
                        raise token
                    if length == len(prompt):
                        meter.cached_tokens += stream.reused
                    finished = bool(token.finish_reason)
                    yield token._replace(output=output) if output else token
                    if finished:
                        return
        finally:
            if not finished:
                stream.discard()

    def feed(self, chunk: Chunk) -> None:
        raise NotImplementedError("vLLM takes no input in the middle of an answer")

    def close(self) -> None:
        if self._stream:
            self._stream.discard()
        if self._adding:
            self._engine._spawn(self._remove_slot(self._adding))

    async def _stream_for(self, prompt: list[int], sampling: Sampling) -> _Stream:
        if old := self._stream:
            if old.can_continue(prompt, sampling):
                return old
            old.discard()
            await self._stream_gone()  # A slot is in a batch only once.
        self._stream = _Stream(self._engine, self._slot, sampling)
        return self._stream

    async def _stream_gone(self) -> None:
        if self._stream and self._stream.task:
            await asyncio.wait([self._stream.task])

    async def _add_slot(self) -> None:
        if self._adding is None:
            self._adding = self._engine._spawn(self._send_request())
        # On every turn, since the one that asked may have been interrupted before the reply.
        for reply in await asyncio.shield(self._adding):
            unpack(reply)

    async def _send_request(self) -> list[bytes]:
        request = await asyncio.to_thread(dumps, self._request, np.ndarray)  # It may be large.
        return await self._engine.llm.collective_rpc("add_slot", args=(self._slot, request))

    async def _remove_slot(self, adding: asyncio.Task[Any]) -> None:
        with suppress(EngineDeadError):
            await adding
            await self._stream_gone()
            await self._engine.llm.collective_rpc("remove_slot", args=(self._slot,))
