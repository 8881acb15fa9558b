"""A live call. A recording stands in for the microphone, and the server finds where its turn ends.

stagemesh serve voice
python examples/live_call.py
"""

import sys
import threading
import time
import wave
from pathlib import Path

from stagemesh import Audio, Client


def microphone(call):
    """Sends the question and a second of quiet, 20 ms at a time."""
    with wave.open(str(Path(__file__).with_name("question.wav"))) as file:
        rate = file.getframerate()
        pcm = file.readframes(file.getnframes()) + bytes(2 * rate)
    size = rate // 50 * 2
    for at in range(0, len(pcm), size):
        call.send(Audio(pcm=pcm[at : at + size], sample_rate=rate))
        time.sleep(0.02)
    call.finish()


def main(address="127.0.0.1:50051", out="answer.wav"):
    speech = []
    with Client(address) as client, client.call(instructions="Answer in one sentence.") as call:
        threading.Thread(target=microphone, args=(call,), daemon=True).start()
        for event in call:
            if event.error:
                raise event.error
            if event.kind == "transcript":
                print(f"heard: {event.text.strip()}")
            elif event.kind == "text":
                print(event.text, end="", flush=True)
            elif event.kind == "audio":
                speech.append(event.audio)
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, speech[0].sample_rate, 0, "NONE", ""))
        file.writeframes(b"".join(audio.pcm for audio in speech))
    print(f"\nwrote {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
