"""Smart Turn: whether a speaker who has paused has also finished."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from pathlib import Path
from typing import Any

from stagemesh import Batcher, invalid
from stagemesh_services import kit
from stagemesh_services.models.detector.features import features
from stagemesh_services.models.detector.files import file_at
from stagemesh_services.models.detector.silero import Floats

log = logging.getLogger(__name__)

REPO = "pipecat-ai/smart-turn-v3"
FILE = "smart-turn-v3.2-cpu.onnx"

# Enough to load it from the cache. A download that takes longer goes on unwaited for.
_LOAD_SECONDS = 2
# A stream waits for its verdict, so where too many ask at once, silence decides.
_VERDICT_SECONDS = 3


class SmartTurn:
    """From `path`, or else from the Hub once a request wants it."""

    def __init__(self, path: str | None) -> None:
        self._session = _open(file_at(path, FILE, "args.smart_turn")) if path else None
        self._fetching: threading.Thread | None = None
        self._wait_until = 0.0
        self._has_been_late = False
        # One by one: a batch is no faster, and would make the first wait for the last.
        self._batcher: Batcher[Floats, float] = Batcher(lambda one: [self._chance(*one)], 1)

    def prepare(self) -> None:
        if self._session is None and self._fetching is None:
            self._wait_until = time.monotonic() + _LOAD_SECONDS
            self._fetching = threading.Thread(target=self._fetch, daemon=True)
            self._fetching.start()

    async def has_finished(self, sound: Floats) -> bool | None:
        """None where the model cannot say."""
        if self._fetching and (left := self._wait_until - time.monotonic()) > 0:
            await asyncio.to_thread(self._fetching.join, left)
        if self._session is None:
            return None
        try:
            return await asyncio.wait_for(self._batcher(sound), _VERDICT_SECONDS) > 0.5
        except TimeoutError:
            if not self._has_been_late:
                log.warning("Smart Turn is behind, so some turns end by silence; add replicas")
            self._has_been_late = True
            return None

    def _chance(self, sound: Floats) -> float:
        """That the turn is over. The output is named `logits`, but is a probability."""
        assert self._session is not None
        return self._session.run(None, {"input_features": features(sound)[None]})[0].item()

    def _fetch(self) -> None:
        try:
            self._session = _open(*kit.hub_files(REPO, FILE))
        except Exception as error:
            log.warning(
                "semantic turns end by silence alone, since Smart Turn is missing; "
                "`args.smart_turn` takes a copy of %s (%s)",
                FILE,
                error,
            )


def _open(file: Path) -> Any:
    import onnxruntime  # Here, since Silero does without it.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # By default it takes every core, and spins on it.
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    if [each.name for each in session.get_inputs()] != ["input_features"]:
        raise invalid(f"{file} is not a copy of Smart Turn's {FILE}")
    return session
