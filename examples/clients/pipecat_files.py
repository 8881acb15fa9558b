"""Two WAV files that stand in for a Pipecat transport's microphone and speaker."""

import asyncio

from pipecat.frames.frames import InputAudioRawFrame
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams


async def microphone(worker, file):
    """Plays 16 kHz mono sound in real time, and then silence."""
    while True:
        sound = file.readframes(320).ljust(640, b"\0")
        await worker.queue_frame(InputAudioRawFrame(sound, 16000, 1))
        await asyncio.sleep(0.02)


class Speaker(BaseOutputTransport):
    """While `real_time` is set it takes as long as a loudspeaker, so it can be interrupted."""

    def __init__(self, file, real_time=False):
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self.file, self.real_time = file, real_time
        self.has_played = asyncio.Event()

    async def start(self, frame):
        await super().start(frame)
        self.file.setparams((1, 2, self.sample_rate, 0, "NONE", ""))
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        self.file.writeframes(frame.audio)
        self.has_played.set()
        if self.real_time:
            await asyncio.sleep(len(frame.audio) / 2 / self.sample_rate)
        return True
