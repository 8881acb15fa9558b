"""Lets the encoder's thread and the decoder's each have a queue of their own on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stream:
    """On a CPU it is only inference mode. The lower `priority` goes first."""

    def __init__(self, device: torch.device, priority: int) -> None:
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority)
            self._stream.wait_stream(torch.cuda.current_stream(device))  # for the weights

    @contextmanager
    def entered(self) -> Iterator[None]:
        with torch.inference_mode():
            if self._stream is None:
                yield
            else:
                with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                    torch.cuda.set_device(self._stream.device)  # cuBLAS warns in a fresh thread.
                    yield

    def mark(self) -> torch.cuda.Event | None:
        """What tells when the work given so far is done, unless it is done already."""
        if self._stream is None:
            return None
        return self._stream.record_event(torch.cuda.Event(blocking=True))

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
