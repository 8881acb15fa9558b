"""Times a Dynin-Omni sampling step against the plain padded step on transformers' Llama.

Both sides have the same random weights and the same request, and a step includes its sampling.
Each figure is the mean over the first steps of a request, and the median of several requests.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import transformers

from stagemesh.params import resolve
from stagemesh_services.models.dynin.backbone import Backbone
from stagemesh_services.models.dynin.config import Config
from stagemesh_services.models.dynin.plain import PlainSampler, llama
from stagemesh_services.models.dynin.plan import PARAMS, Plan, make_plan
from stagemesh_services.models.dynin.prompts import Vocabulary
from stagemesh_services.models.dynin.samplers import make_sampler
from stagemesh_services.models.dynin.token2text import step_functions

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from tiny_dynin import write_tokenizer

REAL = Config(4096, 32, 32, 32, 12288, 138752, 500000.0, 1e-5, 4096, 126336)
TINY = Config(64, 2, 4, 4, 192, 138752, 500000.0, 1e-5, 4096, 126336)
# Each task, with its parameters besides the defaults.
CASES = {"t2i": {}, "t2s": {}, "t2t": {"max_tokens": 256}}
TEXT = "A red fox asleep in snow"  # 24 tokens, one for each byte


def random_weights(config: Config, device: str) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    empty = partial(torch.empty, device=device, dtype=torch.bfloat16)
    return {
        name: empty(shape).normal_(1 if len(shape) == 1 else 0, 0.02)
        for name, shape in config.shapes().items()
    }


def milliseconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return (time.perf_counter() - start) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy size, on the CPU")
    parser.add_argument("--steps", type=int, default=20, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("the real size needs a GPU with 40 GiB; try --tiny")
    config, device = (TINY, "cpu") if args.tiny else (REAL, "cuda")
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder))
        vocabulary = Vocabulary(Path(folder), config)
    weights = random_weights(config, device)
    size = sum(each.numel() for each in weights.values())
    forward, backbone = llama(config, weights), Backbone(config, dict(weights))
    shared_pass, advance = step_functions(backbone)

    def plain(plan: Plan) -> None:
        steps = PlainSampler(forward, plan, vocabulary, device).steps()
        assert len(list(islice(steps, args.steps))) == args.steps

    def ours(plan: Plan) -> None:
        sampler = make_sampler(plan, vocabulary, backbone.device)
        for _ in range(args.steps):
            advance(sampler, *shared_pass([sampler]))

    card = "CPU" if args.tiny else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{size:,} parameters in bfloat16; milliseconds a step, with the range over requests")
    print("| Task | Padded | Plain | Ours | Ours, first request | Speed-up |")
    print("|---|---|---|---|---|---|")
    for task, params in CASES.items():
        params = resolve(PARAMS, {**params, "seed": 0})
        messages = [{"role": "user", "content": TEXT}]
        plan = make_plan(vocabulary, task, params, messages)
        runs = [
            [milliseconds(partial(side, plan)) / args.steps for side in (plain, ours)]
            for _ in range(1 + args.repeats)
        ]
        sides = list(zip(*runs[1:], strict=True))
        ratio = statistics.median(sides[0]) / statistics.median(sides[1])
        cells = [
            task,
            f"{2 if plan.guidance else 1} x {len(plan.prompt.ids)}",
            *(f"{statistics.median(s):.1f} ({min(s):.1f}-{max(s):.1f})" for s in sides),
            f"{runs[0][1]:.1f}",
            f"{ratio:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
