"""A layer that sees only a window keeps only that, and no answer changes."""

import asyncio

import pytest
import torch
from test_prefix_cache import ask, ids
from test_torch_engine import collect, device, prompt_of, start, together  # noqa: F401

import tiny
from stagemesh import MeshError
from stagemesh.limits import MIB
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.engine import TorchEngine
from stagemesh_services.models.spark.config import SparkConfig
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM

# ruff: noqa: F811 - `start` and `device` are fixtures.

SLIDING, FULL = "sliding_attention", "full_attention"
# A token takes 2 KiB in each layer, so 1 MiB holds 128 tokens of all four.
SHAPE = {"num_hidden_layers": 4, "head_dim": 128, "sliding_window": 20}
MODELS = {
    "qwen3": {"use_sliding_window": True, "layer_types": [SLIDING, FULL, SLIDING, SLIDING]},
    "mistral": {},
}


def sliding_model(family="qwen3", **changes):
    return tiny.causal_model(family, **SHAPE | MODELS[family] | changes)


def greedy(model, prompt, count):
    return tiny.greedy(model, prompt, count, eos_token_id=None)


@pytest.mark.parametrize("family", MODELS)
def test_answers_longer_than_all_layers_could_keep_equal_generate_after_set_backs(
    start, device, family
):
    model = sliding_model(family).to(device)
    prompts = [prompt_of(length) for length in (250, 3, 20, 21)]
    expected = [greedy(model, prompt, 40) for prompt in prompts]
    engine = start(model, kv_cache_mib=1, prefill_tokens=12)
    assert engine.context_length == 368
    assert together(engine, [(prompt, Sampling(40)) for prompt in prompts]) == expected
    assert sum(map(sum, engine.steps)) > sum(map(len, prompts)) + 4 * 39


def test_layers_that_do_not_fill_their_last_group_equal_generate(start, device):
    kinds = [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL, SLIDING]
    model = sliding_model(num_hidden_layers=7, layer_types=kinds).to(device)
    expected, engine = greedy(model, prompt_of(90), 20), start(model, prefill_tokens=12)
    assert engine._runner.cache.groups == 3
    assert together(engine, [(prompt_of(90), Sampling(20))]) == [expected]


def test_a_start_is_skipped_only_while_the_window_before_its_end_is_kept(start, device):
    reference, prompt = sliding_model(), prompt_of(300)
    engine = start(sliding_model().to(device), kv_cache_mib=1, prefill_tokens=12)
    # The pages for its middle make way for those of its end, and come back with the second reading.
    cases = [(prompt, 0), ([*prompt[:288], 1], 288), ([*prompt[:99], 1], 0), (prompt[:97], 96)]
    for each, skipped in cases:
        tokens, cached = ask(engine, each, Sampling(2))
        assert (ids(tokens), cached) == (greedy(reference, each, 2), skipped)


def test_a_turn_that_goes_back_past_the_window_is_read_again(start, device):
    reference, prompt = sliding_model(), prompt_of(300)
    args = {"kv_cache_mib": 1, "prefill_tokens": 12, "enable_prefix_caching": False}
    engine = start(sliding_model().to(device), **args)

    async def main():
        session = engine.session()
        for each, new in [(prompt, 300), ([*prompt, 1, 1], 2), ([*prompt[:99], 1], 100)]:
            engine.steps.clear()
            assert await collect(session.generate(each, Sampling(1))) == greedy(reference, each, 1)
            assert sum(map(sum, engine.steps)) == new

    asyncio.run(main())


def test_forced_tokens_have_pages_though_they_are_more_than_a_prompts_piece(start):
    grammars, prompt = Grammars(tiny.byte_tokenizer, [tiny.EOS]), prompt_of(13)
    sampling = Sampling(90, grammar='start: (/[a-z]/ "0123456789"){9}', logprobs=0)
    paged, plain = (
        start(sliding_model(), grammars=grammars, prefill_tokens=size) for size in (2, 512)
    )
    assert [each._runner.cache.groups for each in (paged, plain)] == [4, 1]
    got, wanted = ([t.logprobs.chosen for t in ask(e, prompt, sampling)[0]] for e in (paged, plain))
    assert got == pytest.approx(wanted, abs=1e-3)


def test_sparks_cache_is_about_a_quarter_of_what_all_its_layers_would_take():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "vocab_size": 64}
    config = SparkConfig(**sizes, max_position_embeddings=2**20)
    context, token_bytes = 2**17, config.num_hidden_layers * 2 * 2 * 8 * torch.float32.itemsize
    quarter = context * token_bytes // MIB // 4
    with pytest.raises(MeshError, match=f"needs a kv_cache_mib of {quarter + 3}, not {quarter}"):
        TorchEngine(Spark2_5ForCausalLM(config), context_length=context, kv_cache_mib=quarter)
    engine = TorchEngine(Spark2_5ForCausalLM(config), kv_cache_mib=quarter + 3)
    engine.close()
    cache = engine._runner.cache
    assert engine.context_length >= context
    assert cache.blocks * cache.block_bytes <= (quarter + 3) * MIB
