"""The `voice-gpu` cascade on one GPU, with random weights at real size and spoken questions.

    python -m benchmarks.voice_gpu [--levels N...] [--calls N]

The callers are those of `stagemesh bench`. The chat model writes a word a token.
"""

from __future__ import annotations

import argparse
import gc
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import uvloop
from benchmarks import profiles, random_whisper
from benchmarks.qwen3_tts import RECORDING, TOKENS_A_SECOND
from examples.tiny_qwen3_omni import TEMPLATE
from examples.tiny_qwen3_tts import WORDS, write_configs
from transformers import Qwen3Config

import stagemesh
from stagemesh_coordinator.cli.bench.callers import Load, listeners
from stagemesh_coordinator.cli.bench.calls import calls
from stagemesh_coordinator.cli.bench.figures import as_line, figures
from stagemesh_coordinator.cli.bench.questions import Questions, Speech

LENGTHS = {"think": {"max_tokens": TOKENS_A_SECOND}, "talker": {"max_tokens": 12.5}}
QUESTION_SECONDS, QUESTION_TOKENS = (4.8, 5.2), 20
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 512}


def write_models(folder: Path, is_tiny: bool) -> dict[str, Path]:
    size, device = (random_whisper.TINY, "cpu") if is_tiny else (random_whisper.TURBO, "cuda")
    model, processor = random_whisper.make(
        size, torch.float32 if is_tiny else torch.float16, device
    )
    random_whisper.script(model, QUESTION_TOKENS)
    for part in (model, processor):
        part.save_pretrained(folder / "listen")
    voice = write_configs(folder / "voice", "custom_voice", not is_tiny)
    Qwen3Config(**TINY if is_tiny else QWEN3_4B).save_pretrained(think := folder / "think")
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(voice / name, think)
    (think / "chat_template.jinja").write_text(TEMPLATE)
    return {"listen": folder / "listen", "think": think, "talker": voice, "vocoder": voice}


async def measure(address: str, words: list[int], args: argparse.Namespace) -> bool:
    params = {
        "think": {"ignore_eos": True, "temperature": 1, "logit_bias": {str(e): 100 for e in words}},
        "talker": {"ignore_eos": True},
    }
    questions = Questions(Speech(RECORDING), None, (), 0, params, LENGTHS, QUESTION_SECONDS)
    has_failed = False
    async with stagemesh.AsyncClient(address) as client:
        profiler = profiles.Profiler((await client.describe()).http_address)
        mean, request = sum(questions.answer_seconds) / 2, {"outputs": ["think", "vocoder"]}
        load = Load(client, questions, mean, args.seconds, request=request, watch=profiler.watch)
        gc.freeze()
        cases = [("listeners", listeners, count) for count in args.levels]
        for name, run, count in [*cases, *[("live calls", calls, args.calls)] * bool(args.calls)]:
            level = figures(await run(load, count), count)
            lines = [f"{count} {name}: {as_line(level)}", *profiles.as_lines(profiler.last())]
            print(*lines, sep="\n  ", flush=True)
            has_failed |= bool(level["errors"])
    return has_failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--levels", type=int, nargs="*", default=[10, 100], help="listeners")
    add("--calls", type=int, default=64, help="live calls")
    add("--seconds", type=float, default=12, help="that a level is measured for")
    add("--tiny", action="store_true", help="tiny models, to try this script")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        models = write_models(Path(name), args.tiny)
        overrides = [f"stages.{stage}.model={folder}" for stage, folder in models.items()]
        overrides += [f"stages.{e}.args.load_format=dummy" for e in ("think", "talker", "vocoder")]
        vocabulary = json.loads((models["think"] / "vocab.json").read_bytes())
        with stagemesh.launch("voice-gpu", overrides=overrides, cpu=args.tiny) as client:
            words = [vocabulary[f"Ġ{word}"] for word in WORDS]
            has_failed = uvloop.run(measure(client.address, words, args))
    print("on", "the CPU" if args.tiny else torch.cuda.get_device_name())
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
