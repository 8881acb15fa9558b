"""Drives one stage or transform for one request, from its inbox to its outlet."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection

from grpc import StatusCode

from stagemesh.chunk import Chunk
from stagemesh.errors import MeshError
from stagemesh.process import prompt
from stagemesh.process.exits import end_if_forked
from stagemesh.telemetry.logs import REQUEST
from stagemesh.telemetry.meter import METER, CountHeld, Meter, uncounted
from stagemesh.v1.mesh_pb2 import StageSummary
from stagemesh.wire.signal import Signal
from stagemesh_services.worker.inbox import Inbox
from stagemesh_services.worker.loading import Code
from stagemesh_services.worker.outlet import Outlet
from stagemesh_services.worker.params import Params
from stagemesh_services.worker.stage_request import StageRequest, Ticket
from stagemesh_services.worker.turns import TURN_SECONDS, loop_turn

log = logging.getLogger(__name__)


class StageTask:
    """One run of `code`. `sources` and `consumers` are its neighbours, on this route or not."""

    def __init__(
        self,
        stage: str,
        code: Code,
        sources: Collection[str],
        consumers: Collection[str],
        max_buffer_mb: int,
        count_held: CountHeld = uncounted,
    ) -> None:
        self.sources = sources
        self.inbox = Inbox(code.as_torch, max_buffer_mb, count_held)
        self.outlet = Outlet(stage, consumers)
        self.meter = Meter(max_buffer_mb, count_held)
        self.heard: dict[int, str] = {}
        self.finished = False
        self.stage = stage
        self.code = code
        # Not in a worker, where the traceback would keep the request's tensors until the next GC.
        self.chains_errors = False
        # Set when the code raises.
        self.failed: asyncio.Event | None = None
        self._interrupted = False
        self._task: asyncio.Task[None] | None = None
        self._go: asyncio.Future[tuple[Ticket, Params]] | None = None
        self._on_done: Callable[[MeshError | None], None] | None = None
        self._running = False
        # What it waits on when a neighbour holds it up: first its input, then its consumers.
        self._signals: list[Signal] = []
        self._progress = (-1, 0.0)
        self._cancelled = False
        self._verdict: MeshError | None = None
        self._started_at: float | None = None
        self._ended_at: float | None = None

    def prepare(self) -> asyncio.Future[tuple[Ticket, Params]]:
        """The part of `start` that can be done before the request has come."""
        if self._go is None:
            loop = asyncio.get_running_loop()
            self._go = loop.create_future()
            self._task = loop.create_task(self._run(self._go))
        return self._go

    def discard(self) -> None:
        """For one that was prepared, and will not be started."""
        self.prepare().cancel()
        self._task = None

    def start(
        self, ticket: Ticket, params: Params, on_done: Callable[[MeshError | None], None]
    ) -> None:
        """`on_done` gets the error, if any. Without one, the outlet has been ended."""
        self._on_done = on_done
        self.inbox.after_turn = self._close_turn
        self.prepare().set_result((ticket, params))

    def drop_target(self, name: str) -> None:
        """A consumer wants no more. When none is left, the work stops."""
        self.outlet.drop(name)
        if not self.outlet.targets:
            self.cancel()

    def cancel(self, error: MeshError | None = None) -> None:
        """Stops the work. The task then ends with `error`, and not with one of its own."""
        self._verdict = self._verdict or error
        if self._task is not None and self._running and not self._cancelled:
            self._task.cancel()
        self._cancelled = True

    def abandon(self, error: MeshError | None = None) -> None:
        """Cancels it and frees its input now. Code that reads on is cancelled again."""
        self.cancel(error)
        self.inbox.drop()
        self._progress = (-1, 0.0)  # It has a whole `stall_timeout` to clean up in.

    def insist(self) -> None:
        """Cancels code that has swallowed its cancellation, and would keep its request."""
        if self._task is not None and self._running and self._cancelled:
            self._task.cancel()
            self._progress = (-1, 0.0)

    def interrupt(self, turn: int, heard: str) -> None:
        self.heard[turn] = heard
        # A stage that has closed the turn goes on, and may be reading up to the input's end of it.
        # With that end dropped, it would take the next turn for the rest of this one.
        if self._task is None or self.outlet.turn > turn:
            return
        self.inbox.skip_to(turn + 1)
        self.outlet.skip_to(turn + 1)
        if self._running and not self._interrupted and not self._cancelled:
            self._interrupted = True
            self.inbox.reserve_for(self._task)
            self._task.cancel()

    def absorb_interruption(self) -> bool:
        """Whether the CancelledError in flight is an interruption, which is then over."""
        if not self._interrupted or self._cancelled or asyncio.current_task() is not self._task:
            return False
        self._interrupted = False
        self.inbox.reserve_for(None)
        self._task.uncancel()  # type: ignore[union-attr]
        return True

    async def _run(self, go: asyncio.Future[tuple[Ticket, Params]]) -> None:
        METER.set(self.meter)
        request = StageRequest(self)
        sinks = [target.sink for target in self.outlet.targets.values()]
        self._signals = [self.inbox.news, *(sink.granted for sink in sinks)]
        (request.id, request.traceparent, request.outputs), params = await go
        self._running = True
        REQUEST.set((request.id, request.traceparent))
        failure = None
        try:
            while not self._cancelled:  # Again after each interruption that the stage lets through.
                with request.interruptible():
                    request.params = params = (
                        await asyncio.to_thread(params) if callable(params) else params
                    )
                    if await self.inbox.has_input():
                        if self._started_at is None:
                            self._started_at = time.monotonic()
                            self.inbox.news.waited_seconds = 0
                        await self._pump(self.code.function(request))
                    if not self.absorb_interruption():
                        break
        except BaseException as error:  # Even sys.exit() in a stage ends only its request.
            end_if_forked(error)
            if not (self._cancelled and isinstance(error, asyncio.CancelledError)):
                if self.failed is not None:
                    self.failed.set()
                failure = as_mesh_error(error, self.stage)
                failure.__cause__ = error if self.chains_errors else None
        request.close()
        # Here and not in a callback, so that the end leaves in one message with the last chunk.
        self._finish(self._verdict if self._cancelled else failure)

    def _finish(self, error: MeshError | None) -> None:
        self._ended_at = time.monotonic()
        # These refer back to the task, and a cycle would keep its tensors until the next GC.
        on_done = self._on_done
        self._task = self._go = self._on_done = self.inbox.after_turn = None
        if self._cancelled:
            self.inbox.cut()  # A task that the stage started may still be reading.
        if error is None:
            self.inbox.stop()
            self.outlet.end()
        self.outlet.on_slack = None
        self.finished = True
        if on_done is not None:
            on_done(error)

    async def _pump(self, chunks: AsyncGenerator[Chunk, None]) -> None:
        emit, clock = self.outlet.emit, time.monotonic
        due, turn = clock() + TURN_SECONDS, loop_turn()
        advance = chunks.__anext__()
        try:
            while True:
                try:
                    chunk = await advance
                except StopAsyncIteration:
                    return
                if self._cancelled or self._interrupted:
                    raise asyncio.CancelledError  # The stage swallowed its own.
                try:
                    await emit(chunk)
                    if clock() > due:
                        if turn:  # Otherwise the stage has awaited meanwhile.
                            await asyncio.sleep(0)
                        due, turn = clock() + TURN_SECONDS, loop_turn()
                    advance = chunks.__anext__()
                except asyncio.CancelledError as cancelled:
                    # A stage that is paused at a yield hears of it as one that awaits does.
                    advance = chunks.athrow(cancelled)
                del chunk  # Or its tensors would live until the stage yields again.
        finally:
            del advance  # It holds the exception, whose traceback holds this frame and its chunk.
            await chunks.aclose()

    async def _close_turn(self, turns: int) -> None:
        # A stage that reads on is done with the turn. One that reads in another task may not be.
        if self.outlet.turn < turns and asyncio.current_task() is self._task:
            await self.outlet.emit(Chunk(segment_end=True))

    def seconds_stalled(self, now: float) -> float:
        """How long it has read and made nothing, through no neighbour's fault, between checks."""
        progress = self.outlet.chunks + sum(lane.taken for lane in self.inbox.lanes.values())
        # A task that reads ahead excuses nothing while a whole turn is still unanswered.
        signals = self._signals[self.outlet.turn < self.inbox.turn :]
        excused = self.finished or any(signal.is_awaited for signal in signals)
        if excused or progress != self._progress[0]:
            self._progress = (-1 if excused else progress, now)
        return now - max(self._progress[1], prompt.left_at)

    def summarize(self, summary: StageSummary, admitted_at: float) -> None:
        summary.stage = self.stage
        summary.input_tokens = self.meter.input_tokens
        summary.cached_tokens = self.meter.cached_tokens
        summary.context_tokens = self.meter.context_tokens
        summary.output_tokens = self.outlet.tokens
        summary.chunks = self.outlet.chunks
        summary.queue_seconds = self.meter.queue_seconds
        if playback := self.outlet.playback:
            summary.audio_seconds, summary.audio_underruns = playback.seconds, playback.underruns
        if self._started_at is not None:
            summary.start_seconds = self._started_at - admitted_at
            summary.duration_seconds = (self._ended_at or time.monotonic()) - self._started_at
            waited = sum([signal.waited_seconds for signal in self._signals])
            summary.working_seconds = max(summary.duration_seconds - waited, 0)
            if self.outlet.first_chunk_at is not None:
                summary.first_chunk_seconds = self.outlet.first_chunk_at - self._started_at


def as_mesh_error(error: BaseException, stage: str) -> MeshError:
    """The traceback goes to the log, and never to the client."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MeshError):
        return MeshError(error.code, error.message, stage, error.param)
    log.error("the stage raised", exc_info=error)
    try:
        message = f"{type(error).__name__}: {error}"
    except BaseException:  # Its `__str__` is the stage's code too.
        message = type(error).__name__
    return MeshError(StatusCode.INTERNAL, message, stage)


def stalled(stage: str, seconds: float) -> MeshError:
    message = f"it made no progress for {seconds:g} s (limits.stall_timeout)"
    return MeshError(StatusCode.DEADLINE_EXCEEDED, message, stage)
