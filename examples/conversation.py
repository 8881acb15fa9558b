"""A spoken conversation of two turns, in which the listener cuts the first answer short.

stagemesh serve voice
python examples/conversation.py
"""

import queue
import sys
import wave
from pathlib import Path

from stagemesh import Audio, Chunk, Client


def listen(stream, turn, patience):
    """The speech of one turn, until its end or until `patience` pieces have been played."""
    played = []
    for chunk in stream:
        if chunk.turn == turn and chunk.audio:
            played.append(chunk)
            print(f"turn {turn}: {chunk.text.strip()}")
            if len(played) == patience:
                stream.interrupt(heard="".join(piece.text for piece in played))
                print("(interrupted)")
                break
        if chunk.turn == turn and chunk.segment_end:
            break
    return [piece.audio for piece in played]


def main(address="127.0.0.1:50051", out="conversation.wav"):
    turns = queue.Queue()
    with Client(address) as client:
        stream = client.generate(iter(turns.get, None), outputs=["speak"])
        question = Audio.from_file(Path(__file__).with_name("question.wav"))
        turns.put(Chunk(audio=question, segment_end=True))
        speech = listen(stream, 0, patience=1)
        turns.put(Chunk(text="Sorry, say that in one short sentence.", segment_end=True))
        speech += listen(stream, 1, patience=None)
        turns.put(None)
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, speech[0].sample_rate, 0, "NONE", ""))
        file.writeframes(b"".join(audio.pcm for audio in speech))
    print(f"wrote {out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
