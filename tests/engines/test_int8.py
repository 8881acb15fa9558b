"""8-bit weights on a CPU: the graph, the engine on it, the kept file, and who gets them."""

import asyncio
import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import spark_kit
import tiny
from stagemesh.params import resolve
from stagemesh.pipeline.dump import dump_pipeline
from stagemesh.pipeline.fingerprint import fingerprint
from stagemesh.pipeline.load import load_pipeline, parse_pipeline
from stagemesh.pipeline.placement.devices import Placement
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.interface import EMBEDDED, Sampling
from stagemesh_services.engines.torch.attention import Piece
from stagemesh_services.engines.torch.engine import TorchEngine
from stagemesh_services.engines.torch.int8 import weights
from stagemesh_services.engines.torch.kv_cache import KVCache
from stagemesh_services.engines.torch.runner import NotInt8, Runner
from stagemesh_services.kit import Checkpoint, LanguageModel
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM
from stagemesh_services.worker.loading import load_stage

FAMILIES = {
    "llama": {"num_key_value_heads": 4, "tie_word_embeddings": True, "intermediate_size": 90},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "head_dim": 16, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"sliding_window": 8, "head_dim": 16},
    "phi3": {},
    "gpt_neox": {},
    "spark": {},
}
PROMPT = torch.randint(3, 250, (150,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    """The folder of kept files, which here are worth keeping at any size."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "_WORTH_KEEPING", 0)
    return tmp_path / "cache/stagemesh/int8"


def model_of(family, folder):
    if family == "spark":
        spark_kit.checkpoint(folder)
        return Checkpoint(str(folder), args={"dtype": "bfloat16"}).load(Spark2_5ForCausalLM)
    model = tiny.causal_model(family, **FAMILIES[family])
    for weight in model.parameters():
        if weight.dim() == 1:  # Norms and biases start as ones and zeros, which hide a mistake.
            weight.data += 0.2 * torch.randn_like(weight)
    return model.bfloat16()


async def answer(engine, prompt, embeds=None):
    with closing(engine.session()) as session:
        tokens = session.generate(prompt, Sampling(12, logprobs=1), embeds)
        return [token async for token in tokens]


def together(engine, prompts):
    async def main():
        return await asyncio.gather(*(answer(engine, prompt) for prompt in prompts))

    return asyncio.run(main())


def logits_of(model):
    return Runner(model, int8=True).forward([Piece(PROMPT[:9], 0, [0])])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_position_is_close_to_float32(family, tmp_path):
    prompts = [PROMPT, PROMPT[:1], PROMPT[70:]]
    settings = {"prefill_tokens": 40, "hooks": HookSettings(hidden_states=True)}
    with closing(TorchEngine(model_of(family, tmp_path), **settings, int8=True)) as engine:
        answers = together(engine, prompts)
    plain, errors, scores = model_of(family, tmp_path).float().requires_grad_(False), [], []
    for prompt, tokens in zip(prompts, answers, strict=True):
        written = [token for token in tokens if token.id is not None]
        ids = torch.tensor([prompt + [token.id for token in written[:-1]]])
        wanted = plain.base_model(input_ids=ids, use_cache=False)[0][0]
        got = torch.cat([token.output.hidden for token in tokens])
        errors += ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).tolist()
        logits = plain(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
        rows = zip(written, logits.log_softmax(1), strict=True)
        scores += [abs(token.logprobs.chosen - row[token.id]) for token, row in rows]
    assert 0.002 < torch.tensor(errors).median() < 0.07
    assert max(errors) < 0.3
    assert torch.tensor(scores).median() < 0.15


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_neither_neighbours_nor_a_hit_change_a_bit(family, tmp_path):
    prompts = [PROMPT, PROMPT[:130], PROMPT[:60], PROMPT[5:6]]
    settings = {"enable_prefix_caching": False, "int8": True}
    with closing(TorchEngine(model_of(family, tmp_path), **settings)) as engine:
        alone = [together(engine, [prompt])[0] for prompt in prompts]
    with closing(TorchEngine(model_of(family, tmp_path), prefill_tokens=23, int8=True)) as engine:
        assert together(engine, prompts) == alone
        assert together(engine, prompts) == alone


def test_a_prompts_masks_do_not_grow_with_the_layers():
    peaks = []
    for layers in (1, 8):
        settings = {"sliding_window": 400, "num_hidden_layers": layers, "initializer_range": 0.02}
        runner = Runner(tiny.causal_model("mistral", **settings), int8=True)
        runner.cache = KVCache(32, runner.cache)
        tracemalloc.start()
        runner.forward([Piece(PROMPT * 3, 0, list(range(32)))])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_embeds_give_what_their_tokens_do(tmp_path):
    model = model_of("llama", tmp_path)
    rows = model.get_input_embeddings().weight[PROMPT[:20]].detach()
    with closing(TorchEngine(model, int8=True)) as engine:
        by_rows = asyncio.run(answer(engine, [EMBEDDED] * 20, rows))
        assert [by_rows] == together(engine, [PROMPT[:20]])


def outliers():
    """An input channel that is huge and is then ignored: harmless, until its block is rounded."""
    model = tiny.causal_model()
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[::32] = 1e4
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.data[:, ::32] = 0
    return model


def hooked(change):
    model = tiny.causal_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: change(out))
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (outliers, "rounding changes its logits"),
        (lambda: tiny.causal_model("mixtral", num_local_experts=4), "as experts do"),
        (lambda: hooked(lambda out: out.roll(1, 1)), "roll"),
        (lambda: hooked(lambda out: out.mul_(1.01)), "mul_"),
        (lambda: hooked(lambda out: out if out.mean() < 1e9 else -out), "mean"),
        (lambda: hooked(lambda out: out + 1e-3 * out[:, :1]), "rows"),
        (lambda: hooked(lambda out: out + 1e-3 * out.mean(1, True)), "rows"),
        (lambda: hooked(lambda out: out + 1e-3 * out.long()), "integers"),
        (lambda: hooked(lambda out: out.add(out, alpha=0.01)), "unusual"),
        (lambda: hooked(lambda out: out.div(1e-3, rounding_mode="floor") * 1e-3), "unusual"),
    ],
)
def test_what_the_graph_would_get_wrong_is_refused(make, reason, kept):
    with pytest.raises(NotInt8, match=reason):
        Runner(make(), int8=True)
    assert not list(kept.glob("*"))


@pytest.mark.parametrize("prompt", [[5, 6, 8, 7], [5, 7, 8, 9]])
def test_a_value_beyond_float16_fails_its_own_request_alone(prompt):
    model = tiny.causal_model()
    table, attention = model.model.embed_tokens.weight.data, model.model.layers[0].self_attn
    table[:, 0] = table[7] = attention.v_proj.weight.data[0] = 0
    table[7, 0], attention.v_proj.weight.data[0, 0] = 1, 2e4  # Only token 7 has such a value.

    async def main():
        answers = (answer(engine, each) for each in (prompt, PROMPT[:9]))
        return await asyncio.gather(*answers, return_exceptions=True)

    with closing(TorchEngine(model, int8=True)) as engine:
        alone = together(engine, [PROMPT[:9]])
        failure, *neighbours = asyncio.run(main())
    assert "overflow float16" in str(failure)
    assert neighbours == alone


def test_the_file_is_made_once_for_the_same_weights_and_again_for_others(kept):
    first = logits_of(tiny.causal_model())
    [file] = kept.iterdir()
    made = file.stat().st_ino
    assert torch.equal(logits_of(tiny.causal_model()), first)
    assert file.stat().st_ino == made
    swapped, nudged = tiny.causal_model(), tiny.causal_model()
    swapped.lm_head.weight.data = swapped.lm_head.weight.data.flip(0)
    nudged.model.layers[1].mlp.up_proj.weight.data[3, 5] += 1
    assert torch.allclose(logits_of(swapped), first.flip(1), atol=1e-4)
    assert not torch.equal(logits_of(nudged), first)
    assert len(list(kept.iterdir())) == 3


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-4099], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_file_is_made_again(kept, damage):
    first = logits_of(tiny.causal_model())
    [file] = kept.iterdir()
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert torch.equal(logits_of(tiny.causal_model()), first)
    assert file.read_bytes() == whole


def test_starts_at_once_leave_one_file_and_clear_away_old_ones(kept):
    kept.mkdir(parents=True)
    for name, days in {"old": 31, "recent": 29, "killed.draft": 1, "busy.draft": 0}.items():
        (kept / name).touch()
        os.utime(kept / name, (time.time() - days * 86400,) * 2)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(logits_of, [tiny.causal_model() for _ in range(3)])
    assert all(torch.equal(each, first) for each in others)
    names = {path.name for path in kept.iterdir()}
    assert len(names) == 3
    assert {"recent", "busy.draft"} < names


def test_it_starts_where_nothing_can_be_kept(kept, monkeypatch):
    first = logits_of(tiny.causal_model())
    monkeypatch.setenv("XDG_CACHE_HOME", str(next(kept.iterdir())))  # no folder, even for root
    assert torch.equal(logits_of(tiny.causal_model()), first)


@pytest.mark.parametrize(
    ("family", "given", "said"),
    [
        ("llama", {}, "the weights are in 8 bits"),
        ("llama", {"dtype": "float32"}, ""),
        ("llama", {"cpu_weights": "float"}, ""),
        ("llama", {"plugin": CodeSpec("stagemesh:ModelPlugin")}, "not in 8 bits: a plugin"),
        ("llama", {"hidden_states": True, "hidden_layer": 1}, "not in 8 bits: a plugin or hidden"),
        ("gpt2", {}, "not in 8 bits: it uses"),
    ],
)
def test_otherwise_it_computes_as_without_the_key(tmp_path, caplog, family, given, said):
    caplog.set_level("INFO", "stagemesh_services.kit")
    folder, answers = tiny.causal_checkpoint(tmp_path / "model", family), []
    for asked in ("int8", "float"):
        args = resolve(LanguageModel.args, {"engine": "torch", "cpu_weights": asked}) | given
        with closing(LanguageModel(Checkpoint(folder, "cpu", args), args)) as model:
            answers.append([each.logprobs for each in together(model._engine, [PROMPT[:9]])[0]])
    assert (answers[0] != answers[1]) == (said == "the weights are in 8 bits")
    assert said in caplog.text if said else "8 bits" not in caplog.text


def test_built_ins_ask_for_it_and_a_file_of_your_own_does_not(tmp_path, kept):
    folder = tiny.causal_checkpoint(tmp_path / "model")
    built_in = load_pipeline(folder)
    own = parse_pipeline(f"stages: {{chat: {{uses: chat, model: {folder}, output: text}}}}")
    assert fingerprint(built_in, "chat") == fingerprint(own, "chat")
    for pipeline, is_int8 in [(own, False), (parse_pipeline(dump_pipeline(built_in)), True)]:
        load_stage(pipeline, "chat", Placement("cpu", {})).main.function.close()
        assert kept.exists() == is_int8
    for name, stage in [("voice", "think"), ("vision", "answer"), ("spark", "spark")]:
        assert load_pipeline(name).stages[stage].cpu_weights == "int8"
