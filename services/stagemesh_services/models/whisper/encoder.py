"""Encodes windows in shared passes, and keeps only so far ahead of the decoder."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
import torch

from stagemesh import Stepper
from stagemesh_services.kit import graphed
from stagemesh_services.models.whisper.alignment import SAMPLES_A_STATE
from stagemesh_services.models.whisper.padding import Sample
from stagemesh_services.models.whisper.reading import Job
from stagemesh_services.models.whisper.streams import Stream

# A larger pass is no faster for each window, and its first window waits for its last.
_GPU_PASS = 8
# A pass that has been launched, with what to wait for on a GPU.
_Launched = tuple[Future[None] | None]


@dataclass(eq=False)
class _Window:
    samples: np.ndarray
    kept: Sample | None
    is_over: bool = False
    encoded: torch.Tensor | None = None


def _outcome(window: _Window, launched: _Launched | None) -> tuple[_Launched | None, bool]:
    return launched, launched is not None


class Encoder:
    """`layers` takes `[batch, length]` samples. The decoder has room for `slots` windows.

    A GPU is given its next batch while it runs the last, so that it never waits for Python. That
    is why this is not the kit's `Encoder`, which returns only when its pass is done.
    """

    def __init__(
        self, layers: Callable[..., torch.Tensor], device: torch.device, length: int, slots: int
    ) -> None:
        self._layers, self._length = layers, length
        on_gpu = device.type == "cuda"
        most = min(slots, _GPU_PASS) if on_gpu else slots
        # Padding would cost a whole window's time, so a batch is split into passes of these sizes.
        self._sizes = [size for size in range(1, most + 1) if not on_gpu or size.bit_count() == 1]
        # On a CPU, the two would only take each other's cores.
        self._lead = slots if on_gpu else 0
        self._held: list[_Window] = []
        self._room, self._is_closed = threading.Condition(), False
        self._stream, self._waiter = Stream(device, 0), ThreadPoolExecutor(1, "encoded")
        # One for the batch that runs and one for the next, pinned once since pinning is slow.
        self._staging = deque(
            (
                torch.empty(most * length, pin_memory=on_gpu),
                torch.empty(most, 2, dtype=torch.long, pin_memory=on_gpu),
            )
            for _ in range(2)
        )
        self._latest: Future[None] | None = None
        with self._stream.entered():
            examples = [
                (torch.zeros(size * length), torch.zeros(size, 2, dtype=torch.long))
                for size in (self._sizes if on_gpu else ())
            ]
            self._run = graphed(self._pass, device, examples)
            for example in examples:
                self._run(*example)  # A graph's first replay uploads it.
            self.silence = self._launch([np.zeros(1, np.float32)])[0]
        self._stream.wait()
        # Dashboards know it by a Batcher's name.
        self._stepper = Stepper(self._encode, _outcome, most, name="batch")

    @asynccontextmanager
    async def __call__(self, job: Job) -> AsyncIterator[torch.Tensor]:
        """The window's states. It counts as being with the decoder until the block ends."""
        window = _Window(job.samples, job.kept)
        try:
            [(done,)] = [each async for each in self._stepper(window)]
            if done:
                await asyncio.shield(asyncio.wrap_future(done))  # Others wait for it too.
            assert window.encoded is not None
            yield window.encoded
        finally:
            with self._room:
                window.is_over = True
                if window in self._held:
                    self._held.remove(window)
                self._room.notify()

    def close(self) -> None:
        with self._room:
            self._is_closed = True
            self._room.notify()

    def _encode(self, windows: list[_Window]) -> list[_Launched | None]:
        with self._room:
            if not self._has_room():
                self._room.wait_for(self._has_room, 1)  # Or the step would pass for a hung one.
                return [None] * len(windows)  # A more urgent window may have come meanwhile.
        wanted = [each for each in windows if not each.is_over]
        try:
            with self._stream.entered():
                whole = iter(self._launch([each.samples for each in wanted if not each.kept]))
                states = [self._short(w.samples, w.kept) if w.kept else next(whole) for w in wanted]
        except BaseException:
            self._stream.wait()  # The staging may still be read.
            raise
        mark, before = self._stream.mark(), self._latest
        self._latest = self._waiter.submit(mark.synchronize) if mark else None
        with self._room:
            for window, encoded in zip(wanted, states, strict=True):
                window.encoded = encoded
            self._held += [each for each in wanted if not each.is_over]
        if before:
            before.result()  # Its staging is free, and the next batch is as full as it can be.
        return [(self._latest,)] * len(windows)

    def _has_room(self) -> bool:
        return len(self._held) <= self._lead or self._is_closed

    def _launch(self, sounds: list[np.ndarray]) -> list[torch.Tensor]:
        self._staging.rotate()
        (samples, spans), used = self._staging[0], 0
        states: list[torch.Tensor] = []
        flat, table = samples.numpy(), spans.numpy()
        while left := len(sounds) - len(states):
            size, first, start = max(s for s in self._sizes if s <= left), len(states), used
            for at in range(first, first + size):
                table[at] = used - start, len(sounds[at])
                flat[used : used + len(sounds[at])] = sounds[at]
                used += len(sounds[at])
            found = self._run(samples[start:used], spans[first : first + size])
            # Copies, since the next pass writes over these, and a view would keep all of them.
            states += torch.ops.aten.unbind_copy(found)
        return states

    def _short(self, sound: np.ndarray, kept: Sample) -> torch.Tensor:
        samples = np.pad(sound, (0, len(kept.positions) * SAMPLES_A_STATE - len(sound)))
        return self._layers(torch.from_numpy(samples).float()[None], kept)[0]

    def _pass(self, samples: torch.Tensor, spans: torch.Tensor) -> torch.Tensor:
        """Pads on the device, so that only real sound is sent there."""
        at = torch.arange(self._length, device=samples.device)
        inside = at < spans[:, 1:]
        return self._layers(samples[(spans[:, :1] + at) * inside].where(inside, 0))
