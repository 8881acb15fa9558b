"""Runs a pipeline's own loop a step at a time, under a Stepper.

The loop calls back after each step and cannot be left there. So a run has a thread, which waits in
that callback until its next turn. The Stepper then sees each step, to order requests, to give way
to a voice on the same GPU, and to tell a long run from a hang.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from grpc import StatusCode

from stagemesh import MeshError, Stepper

# Only a run that has begun has a thread. They are reused, since cuDNN keeps its plans by thread.
_MOST_THREADS = 1024


class Step(NamedTuple):
    number: int
    total: int
    latents: Any


class Done(NamedTuple):
    output: Any


class _AbandonedError(Exception):
    pass


class _Run:
    def __init__(self, pipeline: Any, arguments: dict[str, Any]) -> None:
        self._pipeline, self._arguments = pipeline, arguments
        self._turns: SimpleQueue[bool] = SimpleQueue()
        self._events: SimpleQueue[Step | Done | BaseException] = SimpleQueue()
        self._has_begun = False

    def step(self, start: Callable[[Callable[[], None]], object]) -> Step | Done:
        if self._has_begun:
            self._turns.put(True)
        else:
            self._has_begun = True
            start(self._call)
        if isinstance(event := self._events.get(), BaseException):
            raise event
        return event

    def abandon(self) -> None:
        self._turns.put(False)

    def _call(self) -> None:
        takes, hooks = inspect.signature(self._pipeline).parameters, dict[str, Any]()
        if "callback_on_step_end" in takes:
            hooks["callback_on_step_end"] = lambda _, at, __, got: self._pause(at, got["latents"])
        elif "callback" in takes:
            hooks["callback"] = lambda at, _, latents: self._pause(at, latents)
        try:
            output = within_memory(lambda: self._pipeline(**self._arguments, **hooks))
            self._events.put(Done(output))
        except _AbandonedError:
            pass  # In the queue it would be in a cycle, with the tensors of its frames.
        except BaseException as error:
            self._events.put(error)

    def _pause(self, index: int, latents: Any) -> dict[str, Any]:
        if torch.cuda.is_initialized():
            # Or the loop would run ahead of the GPU, and a cancel would find its steps queued.
            torch.cuda.current_stream().synchronize()
        total = getattr(self._pipeline, "_num_timesteps", None)
        self._events.put(Step(index + 1, total or len(self._pipeline.scheduler.timesteps), latents))
        if not self._turns.get():
            raise _AbandonedError
        return {}


class Runs:
    """One step runs at a time. A batch would make a result depend on who else is asking."""

    def __init__(self) -> None:
        self._threads = threads = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="pipeline")
        self._stepper: Stepper[_Run, Step | Done] = Stepper(
            lambda runs: [runs[0].step(threads.submit)],
            lambda _, event: (event, isinstance(event, Done)),
            max_batch_size=1,
            name="diffusion",
        )
        self._open: set[_Run] = set()

    async def __call__(
        self, pipeline: Any, seed: int, arguments: dict[str, Any]
    ) -> AsyncGenerator[Step | Done, None]:
        """`pipeline` is this run's own. Closing the result ends the run after the step in hand."""
        # On the CPU, so that a seed gives the same noise on every device.
        run = _Run(pipeline, arguments | {"generator": torch.Generator().manual_seed(seed)})
        self._open.add(run)
        try:
            async with aclosing(self._stepper(run)) as events:
                async for event in events:
                    yield event
        finally:
            self._open.remove(run)
            run.abandon()

    def close(self) -> None:
        self._stepper.close()
        for run in list(self._open):
            run.abandon()
        self._threads.shutdown()


def own_copy(pipeline: Any) -> Any:
    """It shares the weights. A call keeps its state on the pipeline and on its scheduler."""
    own = copy.copy(pipeline)
    vars(own)["scheduler"] = copy.deepcopy(pipeline.scheduler)
    return own


def within_memory(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (torch.OutOfMemoryError, MemoryError) as error:
        cause = f"there is no memory for a result of this size: {error}"
    # Not from that error, whose frames would keep the memory full until the collector runs.
    raise MeshError(StatusCode.RESOURCE_EXHAUSTED, cause)
