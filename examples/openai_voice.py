"""A spoken exchange through the OpenAI client. Start `stagemesh serve voice` first.

python examples/openai_voice.py examples/question.wav [MORE.wav ...]
"""

import argparse
import base64
import os
import wave
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("questions", nargs="+", type=Path, help="WAV files, one for each turn")
parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
parser.add_argument("--model", default="voice")
parser.add_argument("--max-tokens", type=int, default=200)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()

client = OpenAI(base_url=args.base_url, api_key=os.environ.get("STAGEMESH_TOKEN") or "unused")
args.out.mkdir(parents=True, exist_ok=True)
messages = []
for turn, question in enumerate(args.questions, 1):
    recording = {"data": base64.b64encode(question.read_bytes()).decode(), "format": "wav"}
    messages.append(
        {"role": "user", "content": [{"type": "input_audio", "input_audio": recording}]}
    )
    stream = client.chat.completions.create(
        model=args.model,
        messages=messages,
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        max_completion_tokens=args.max_tokens,
        stream=True,
    )
    path = args.out / f"answer-{turn}.wav"
    with wave.open(str(path), "wb") as answer:
        answer.setparams((1, 2, 24000, 0, "NONE", ""))
        for event in stream:
            audio = event.choices[0].delta.model_dump().get("audio") or {}
            print(audio.get("transcript") or "", end="", flush=True)
            answer.writeframes(base64.b64decode(audio.get("data") or ""))
            if audio.get("id"):
                messages.append({"role": "assistant", "audio": {"id": audio["id"]}})
    print(f"\n[{path}]")
