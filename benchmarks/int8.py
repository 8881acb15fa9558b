"""8-bit weights on a CPU, beside llama.cpp's Q8_0 of the same checkpoint.

    python -m benchmarks.int8 LLAMA_BIN speed [--threads 1]
    python -m benchmarks.int8 LLAMA_BIN quality TEXT_FILE [--chunks 6]

LLAMA_BIN is the folder of llama.cpp's programs. It needs the package `gguf`, to write their model.

`speed` times `voice`'s language model as a client sees it, in turns with llama-bench. `quality`
scores the second half of each 512 tokens, as llama-perplexity does. Both sides then use the
kernels that they decode with: ours takes a token at a time, and llama.cpp 8, since it would widen
its weights for a larger batch.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import torch

import stagemesh
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.kv_cache import blocks_for
from stagemesh_services.engines.torch.runner import Runner
from stagemesh_services.kit import Checkpoint

MODEL = load_pipeline("voice").stages["think"].model
WORK = Path(tempfile.gettempdir(), "stagemesh-int8-benchmark")
TOKENS, CHUNK, HALF = 48, 512, 256


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def llama_model(programs: Path) -> Path:
    if not (made := WORK / "q8_0.gguf").exists():
        WORK.mkdir(exist_ok=True)
        write_gguf(Checkpoint(MODEL), WORK / "f16.gguf")
        run(programs / "llama-quantize", WORK / "f16.gguf", WORK / "draft.gguf", "Q8_0")
        (WORK / "f16.gguf").unlink()
        (WORK / "draft.gguf").replace(made)
    return made


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    config, file = checkpoint.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    words = checkpoint.json("tokenizer.json")["model"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    file.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in words["merges"]])
    file.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in checkpoint.tensors(dtype=torch.float16).items():
        if re.search("[qk]_proj", name):  # It rotates neighbouring channels, and not two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            weight = weight.flatten(0, 2)
        weight = weight if weight.dim() > 1 else weight.float()
        file.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def our_rate(client: stagemesh.Client) -> float:
    params = {"think": {"max_tokens": TOKENS, "ignore_eos": True}}
    chunks = client.generate("Tell a story.", outputs=["think"], params=params)
    times = [time.perf_counter() for chunk in chunks for _ in chunk.token_ids]
    return (len(times) - 1) / (times[-1] - times[0])


def speed(programs: Path, threads: int, rounds: int, with_float: bool) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    bench = [programs / "llama-bench", "-m", llama_model(programs), "-t", threads]
    bench += ["-p", 0, "-n", TOKENS, "-r", 1, "-o", "json"]
    ways = {"int8": []} | ({"float": ["stages.think.cpu_weights=float"]} if with_float else {})
    rates: dict[str, list[float]] = {name: [] for name in (*ways, "llama.cpp Q8_0")}
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(stagemesh.launch("voice", overrides=overrides, cpu=True))
            for name, overrides in ways.items()
        }
        for _ in range(rounds):
            for name, client in clients.items():
                rates[name].append(our_rate(client))
            rates["llama.cpp Q8_0"].append(json.loads(run(*bench).stdout)[0]["avg_ts"])
    theirs = median(rates["llama.cpp Q8_0"])
    for name, each in rates.items():
        listed = " ".join(f"{rate:.1f}" for rate in each)
        print(f"{name:<15} {median(each):5.1f} tokens/s ({listed}), {median(each) / theirs:.2f}x")


def llama_scores(programs: Path, text: Path, chunks: int) -> tuple[torch.Tensor, np.ndarray, float]:
    """The chunks' tokens, its likeliest token at each place that is scored, and its perplexity."""
    with tempfile.NamedTemporaryFile() as saved:
        command = [programs / "llama-perplexity", "-m", llama_model(programs), "-f", text]
        command += ["-c", CHUNK, "-b", CHUNK, "-ub", 8, "--chunks", chunks]
        command += ["-t", torch.get_num_threads()]
        done = run(*command, "--save-all-logits", saved.name)
        # A magic word, three sizes, the tokens, and each place's scale and 16-bit scores.
        _, words, chunks = np.fromfile(saved.name, np.int32, 3, offset=8).tolist()
        tokens = np.fromfile(saved.name, np.int32, chunks * CHUNK, offset=20)
        scores = np.fromfile(saved.name, np.uint16, offset=20 + tokens.nbytes)
    best = scores.reshape(chunks, HALF - 1, -1)[..., 4 : 4 + words].argmax(-1)
    [perplexity] = re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    return torch.from_numpy(tokens).long().view(chunks, CHUNK), best, float(perplexity)


def decoded(tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    """The logits at each place that is scored, [chunks, vocabulary], from the engine's steps."""
    runner = Runner(Checkpoint(MODEL, args={"dtype": "bfloat16"}).load(), int8=True)
    runner.allocate(2**32, len(tokens), HALF, CHUNK)
    blocks = np.arange(len(tokens) * blocks_for(CHUNK)).reshape(len(tokens), -1).tolist()
    chunks = list(zip(tokens.tolist(), blocks, strict=True))
    for ids, own in chunks:
        runner.forward([Piece(ids[:HALF], 0, own)])
    for at in range(HALF, CHUNK - 1):
        yield runner.forward([Piece([ids[at]], at, own) for ids, own in chunks])


def whole(tokens: torch.Tensor, dtype: str) -> torch.Tensor:
    model = Checkpoint(MODEL, args={"dtype": dtype}).load()
    kept = torch.arange(HALF, CHUNK - 1)
    return torch.cat([model(ids[None], logits_to_keep=kept).logits.float() for ids in tokens])


@torch.inference_mode()
def quality(programs: Path, text: Path, chunks: int, with_float: bool) -> None:
    tokens, *theirs = llama_scores(programs, text, chunks)

    def scored(logits: torch.Tensor) -> tuple[np.ndarray, float]:
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted)
        return logits.argmax(-1).numpy(), float(loss.exp())

    wanted = tokens[:, HALF + 1 :].flatten()
    rows = {"float32": scored(whole(tokens, "float32"))}
    if with_float:
        rows["bfloat16"] = scored(whole(tokens, "bfloat16"))
    rows |= {"int8": scored(torch.stack(list(decoded(tokens)), 1)), "llama.cpp Q8_0": theirs}
    print(f"{tokens.numel()} tokens, of which {len(wanted)} are scored")
    for name, (best, perplexity) in rows.items():
        same = (best == rows["float32"][0]).mean()
        print(f"{name:<15} float32's next token {same:6.1%}   perplexity {perplexity:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", type=Path)
    parser.add_argument("what", choices=["speed", "quality"])
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--float", action="store_true", help="also without 8-bit weights")
    args = parser.parse_args()
    if args.what == "speed":
        speed(args.programs, args.threads, args.rounds, args.float)
    elif args.text:
        quality(args.programs, args.text, args.chunks, args.float)
    else:
        parser.error("quality needs a text file")


if __name__ == "__main__":
    main()
