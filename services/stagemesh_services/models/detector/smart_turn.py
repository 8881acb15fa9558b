"""Smart Turn: whether a speaker who has paused has also finished."""

from __future__ import annotations

import asyncio
import logging
import time
from pathlib import Path

import onnxruntime

from stagemesh import Batcher
from stagemesh_services import kit
from stagemesh_services.models.detector.features import features
from stagemesh_services.models.detector.runtime import file_at, open_model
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
        self._session = _open(file_at(path, FILE, "`smart_turn`")) if path else None
        self._fetching: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._has_been_late = False
        # One by one: a batch is no faster, and would make the first wait for the last.
        self._batcher = Batcher(lambda sounds: [self.chance(*sounds)], max_batch_size=1)

    def prepare(self) -> None:
        if self._session is None and self._fetching is None:
            self._wait_until = time.monotonic() + _LOAD_SECONDS
            self._fetching = asyncio.create_task(asyncio.to_thread(self._fetch))

    async def has_finished(self, sound: Floats) -> bool | None:
        """None where the model cannot say."""
        if self._fetching and (left := self._wait_until - time.monotonic()) > 0:
            await asyncio.wait([self._fetching], timeout=left)
        if self._session is None:
            return None
        try:
            return await asyncio.wait_for(self._batcher(sound), _VERDICT_SECONDS) > 0.5
        except TimeoutError:
            if not self._has_been_late:
                log.warning("Smart Turn is behind, so some turns end by silence; add replicas")
            self._has_been_late = True
            return None

    def chance(self, sound: Floats) -> float:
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


def _open(file: Path) -> onnxruntime.InferenceSession:
    return open_model(file, {"input_features"}, "Smart Turn v3")
