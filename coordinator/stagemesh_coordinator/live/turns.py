"""Cuts the microphone's sound into turns, where the detector or the caller says."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Protocol

from stagemesh.limits import MIB
from stagemesh.media import Audio
from stagemesh_coordinator.live import events
from stagemesh_coordinator.live.context import Context
from stagemesh_coordinator.live.items import Item, new_id, no_room
from stagemesh_coordinator.live.microphone import MAX_BUFFER_MIB, RATES, Buffer, Listener
from stagemesh_coordinator.tasks.errors import ApiError

# A turn keeps this much after its speech. The detector has heard that before it reports a pause.
_TAIL_MS = 64
# If the detector is further behind than this, the sound is not coming in real time.
_MOST_LAG_SECONDS = 1.0


class Follower(Protocol):
    def on_speech(self, is_new: bool) -> None: ...
    def on_pause(self, item: Item) -> None: ...
    def on_turn(self, item: Item, spoke_at: float, is_detected: bool) -> None: ...
    def on_retraction(self) -> None: ...


@dataclass
class _Turn:
    item_id: str
    start: float
    # The last time at which it is known to have speech.
    speech: float
    # During a pause: the turn as it would be if it ended there, and the clock when speech stopped.
    paused: tuple[Item, float] | None = None


class Turns:
    def __init__(self, context: Context, follower: Follower) -> None:
        self._context, self._follower = context, follower
        self._buffer = Buffer()
        self._turn: _Turn | None = None
        self._listening: tuple[Listener, asyncio.Task[None]] | None = None
        # Sound at a new rate, which waits until the detector has judged that at the old one.
        self._waiting: Audio | None = None

    @property
    def item_id(self) -> str | None:
        """That of the turn which is being spoken."""
        return self._turn.item_id if self._turn else None

    @property
    def position(self) -> int:
        return round(self._buffer.end)

    @property
    def held(self) -> int:
        return len(self._buffer.pcm) + (len(self._waiting.pcm) if self._waiting else 0)

    def append(self, audio: Audio) -> None:
        buffer, detection = self._buffer, self._context.settings.detection
        if audio.file or audio.channels != 1 or audio.sample_rate not in RATES:
            raise ApiError(f"'audio' must be mono PCM at {RATES[0]} to {RATES[-1]} Hz", "audio")
        if len(audio.pcm) + (0 if detection else len(buffer.pcm)) > MAX_BUFFER_MIB * MIB:
            message = f"'audio' would take the buffer over its limit of {MAX_BUFFER_MIB} MiB"
            raise ApiError(f"{message}; commit or clear it, or send less at once", "audio", 429)
        if audio.sample_rate != buffer.rate:
            if self._listening:
                self._waiting = audio
                return
            if buffer.end > buffer.start:
                raise ApiError("'audio' has a new rate; commit or clear the buffer first", "audio")
            buffer.clear()
            buffer.rate = audio.sample_rate
        elif buffer.is_full and self._turn:
            self._start_afresh()
        elif buffer.is_full:  # The detector is down, and the newest sound matters most.
            self._stop_listening()
            buffer.drop_before((buffer.start + buffer.end) / 2)
        buffer.pcm += audio.pcm
        self._listen()

    def commit(self) -> None:
        buffer, turn = self._buffer, self._turn
        if buffer.end == buffer.start:
            raise ApiError("there is no sound to commit", code="input_audio_buffer_commit_empty")
        item = self._item(turn, buffer.end)
        if not self._context.has_room(item):
            raise no_room()
        self._drop_whole_samples()
        self._follower.on_turn(item, self._context.now(), is_detected=False)

    def clear(self) -> None:
        self._drop_whole_samples()
        self._buffer.clear()
        self._waiting = None

    def detect_again(self) -> None:
        """After a change to the detector's settings."""
        self._stop_listening()
        if self._context.settings.detection is None:
            self._abandon()
        elif self._buffer.pcm:
            self._listen()

    def pause_again(self) -> None:
        """Makes the paused turn anew, so that nothing which was heard of it is left."""
        if (turn := self._turn) and turn.paused:
            self._follower.on_retraction()
            turn.paused = self._item(turn, turn.speech + _TAIL_MS), turn.paused[1]
            self._follower.on_pause(turn.paused[0])

    async def caught_up(self) -> None:
        if audio := self._waiting:
            await self.finish()
            self.clear()
            self.append(audio)
        if self._listening:
            await self._listening[0].caught_up()

    async def finish(self) -> None:
        """Waits until the detector has judged all the sound. The last turn ends with it."""
        if self._listening:
            self._listening[0].end()
            await asyncio.wait([self._listening[1]])  # The session's end may cancel it.
            self._start_afresh()

    def _listen(self) -> None:
        context = self._context
        if self._listening:
            self._listening[0].changed.notify()
        elif detection := context.settings.detection:
            listener = Listener(context.stages, detection, self._buffer, self._note, self._complain)
            self._listening = listener, context.spawn(listener.run())

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening[1].cancel()
            self._listening = None

    def _complain(self, error: ApiError) -> None:
        self._context.emit(events.Problem(error))

    def _start_afresh(self) -> None:
        if self._turn:
            self._end(self._turn, self._buffer.end)
        self._drop_whole_samples()

    def _drop_whole_samples(self) -> None:
        """Half a sample stays, or all the sound that follows would be noise."""
        self._stop_listening()
        self._buffer.drop_before(self._buffer.end)
        self._abandon()

    def _abandon(self) -> None:
        """A caller that was told of speech is also told that it is over."""
        if turn := self._turn:
            self._turn = None
            self._follower.on_retraction()
            self._context.emit(events.SpeechStopped(turn.item_id, self.position))

    def _note(self, event: str, ms: float) -> None:
        buffer, turn, detection = self._buffer, self._turn, self._context.settings.detection
        assert detection is not None
        if event == "speech" and turn is None:
            start = max(ms - detection.prefix_padding_ms, buffer.start)
            buffer.drop_before(start)
            self._turn = turn = _Turn(new_id("item"), start, ms)
            self._context.emit(events.SpeechStarted(turn.item_id, round(start)))
            self._follower.on_speech(is_new=True)
        elif turn is None:
            if event == "quiet":
                buffer.drop_before(ms - detection.prefix_padding_ms)
        elif event in ("speech", "pause"):
            if turn.paused:
                self._follower.on_speech(is_new=False)
            turn.speech, turn.paused = max(ms, turn.speech), None
            if event == "pause":
                lag = min(max(buffer.end - ms, 0) / 1000, _MOST_LAG_SECONDS)
                turn.paused = self._item(turn, ms + _TAIL_MS), self._context.now() - lag
                self._follower.on_pause(turn.paused[0])
        # With new settings, the detector may find no speech in a turn that it hears again.
        elif event == "end" or (event == "quiet" and ms > turn.speech):
            self._end(turn, ms, turn.paused)

    def _end(self, turn: _Turn, ms: float, paused: tuple[Item, float] | None = None) -> None:
        if paused is None:
            self._follower.on_retraction()
        item, spoke_at = paused or (self._item(turn, ms), self._context.now())
        self._turn = None
        self._buffer.drop_before(ms)
        self._context.emit(events.SpeechStopped(turn.item_id, round(ms)))
        self._follower.on_turn(item, spoke_at, is_detected=True)

    def _item(self, turn: _Turn | None, end: float) -> Item:
        audio = self._buffer.between(turn.start if turn else self._buffer.start, end)
        return Item("user", [audio], turn.item_id if turn else new_id("item"))
