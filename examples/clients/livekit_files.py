"""Two WAV files that stand in for a LiveKit room's microphone and speaker."""

import asyncio
import time

from livekit import rtc
from livekit.agents.voice import io

RATE = 24000


class Microphone(io.AudioInput):
    """Plays 16 kHz mono sound in real time, and then silence."""

    def __init__(self, file):
        super().__init__(label="file")
        self.file = file

    async def __anext__(self):
        await asyncio.sleep(0.02)
        return rtc.AudioFrame(self.file.readframes(320).ljust(640, b"\0"), 16000, 1, 320)


class Speaker(io.AudioOutput):
    """While `real_time` is set it takes as long as a loudspeaker, so it can be interrupted."""

    def __init__(self, file, real_time=False):
        capabilities = io.AudioOutputCapabilities(pause=False)
        super().__init__(label="file", capabilities=capabilities, sample_rate=RATE)
        self.file, self.real_time = file, real_time
        self.has_played = asyncio.Event()
        self.sound, self.started, self.ending = bytearray(), 0, None
        file.setparams((1, 2, RATE, 0, "NONE", ""))

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.sound:
            self.started = time.time()
            self.on_playback_started(created_at=self.started)
            self.has_played.set()
        self.sound += frame.data.tobytes()

    def flush(self):
        super().flush()
        seconds = len(self.sound) / 2 / RATE
        left = self.started + seconds - time.time() if self.real_time else 0
        if self.sound and not self.ending:
            self.ending = asyncio.get_running_loop().call_later(left, self.finish, seconds, False)

    def clear_buffer(self):
        if self.sound:
            self.finish(min(time.time() - self.started, len(self.sound) / 2 / RATE), True)

    def finish(self, seconds, interrupted):
        if self.ending:
            self.ending.cancel()
        self.file.writeframes(self.sound[: 2 * round(seconds * RATE)])
        self.sound, self.ending = bytearray(), None
        self.on_playback_finished(playback_position=seconds, interrupted=interrupted)
