import asyncio
import gc
import random
import threading
from collections import Counter
from contextlib import aclosing, closing

import pytest
import torch
from grpc import StatusCode
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tiny
from gpu_kit import needs_gpu, run_ahead
from stagemesh import MeshError
from stagemesh.telemetry import metrics
from stagemesh.telemetry.meter import METER, Meter
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.interface import Sampling
from stagemesh_services.engines.torch.engine import TorchEngine
from stagemesh_services.engines.torch.scheduler import MAX_UNREAD

FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"sliding_window": 8, "head_dim": 16, "attn_logit_softcapping": 1.0},
    "gpt2": {},
}
# 4 KiB a token, so that a 1 MiB cache holds 256.
WIDE = {"head_dim": 128}


def prompt_of(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(3, tiny.VOCAB_SIZE - 1), k=length)


def greedy(max_tokens, **options):
    return Sampling(max_tokens, stop_ids=frozenset({tiny.EOS}), **options)


async def collect(tokens):
    return [token.id async for token in tokens]


async def answer(engine, prompt, sampling):
    with closing(engine.session()) as session:
        return await collect(session.generate(prompt, sampling))


def together(engine, requests):
    async def main():
        answers = (answer(engine, *request) for request in requests)
        return await asyncio.gather(*answers, return_exceptions=True)

    return asyncio.run(main())


@pytest.fixture(params=["cpu", "ahead", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request, monkeypatch):
    if request.param == "ahead":
        run_ahead(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def start():
    """Starts an engine whose `steps` lists the length of each piece in each forward pass."""
    engines = []

    def start(model=None, **args):
        model = model or tiny.causal_model()
        engine = TorchEngine(model, **args)
        engines.append(engine)
        engine.steps = []

        def record(module, args, kwargs):
            ends = kwargs["logits_to_keep"].tolist()
            engine.steps.append([b - a for a, b in zip([-1, *ends], ends, strict=False)])

        model.register_forward_pre_hook(record, with_kwargs=True)
        return engine

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_generate_alone_and_in_a_batch(start, family, device):
    model = tiny.causal_model(family, **FAMILIES[family]).to(device)
    requests = [(prompt_of(n), greedy(m)) for n, m in [(1, 20), (7, 9), (60, 24), (131, 12)]]
    expected = [tiny.greedy(model, prompt, each.max_tokens) for prompt, each in requests]
    engine = start(model, max_batch_size=3, prefill_tokens=26, enable_prefix_caching=False)
    assert [together(engine, [request])[0] for request in requests] == expected
    assert together(engine, requests) == expected
    assert max(map(len, engine.steps)) == 3


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, "attention sinks"),
    ],
)
def test_a_model_that_cannot_be_batched_is_refused(family, settings, reason):
    with pytest.raises(MeshError, match=f"cannot run .*{reason}"):
        TorchEngine(tiny.causal_model(family, **settings))


def test_a_model_that_mixes_rows_outside_attention_is_refused():
    model = tiny.causal_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, 1))
    with pytest.raises(MeshError, match="batching changes its logits"):
        TorchEngine(model)


def test_repetition_penalty_equals_generate(start, device):
    model, prompt = tiny.causal_model().to(device), prompt_of(40)
    expected = tiny.greedy(model, prompt, 30, repetition_penalty=1.5)
    assert expected != tiny.greedy(model, prompt, 30)
    assert together(start(model), [(prompt, greedy(30, repetition_penalty=1.5))]) == [expected]


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(start, device):
    engine = start(tiny.causal_model().to(device))
    requests = [
        (prompt_of(9), Sampling(30, temperature=1.0, top_p=0.9, seed=seed))
        for seed in (0, 1, -(2**63), 2**63 - 1)
    ]
    alone = [together(engine, [request])[0] for request in requests]
    unseeded = [(prompt_of(90), Sampling(30, temperature=1.0))] * 2
    mixed = together(engine, unseeded + requests)
    assert mixed[2:] == alone
    assert len({tuple(tokens) for tokens in mixed}) == 6


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (4, 1.0), (0, 0.5), (8, 0.6), (999, 0.0)])
def test_draws_follow_the_distribution_that_transformers_samples(start, top_k, top_p):
    model, prompt, draws = tiny.causal_model(), prompt_of(3), 1000
    scores = model(torch.tensor([prompt])).logits[:, -1].detach()
    scores = TopKLogitsWarper(top_k or 999)(None, TemperatureLogitsWarper(0.7)(None, scores))
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0]
    requests = [(prompt, Sampling(1, 0.7, top_p, top_k, seed=seed)) for seed in range(draws)]
    counts = Counter(tokens[0] for tokens in together(start(model), requests))
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / draws - p) for token, p in enumerate(expected)) < 0.05


def test_a_long_prompt_is_read_in_pieces_while_others_decode(start, device):
    engine = start(tiny.causal_model().to(device), prefill_tokens=32)
    together(engine, [(prompt_of(1), Sampling(200)), (prompt_of(320), Sampling(1))])
    assert sum(32 in step for step in engine.steps) == 10
    assert [1, 32] in engine.steps


@pytest.mark.parametrize("shares", [False, True])
def test_a_full_cache_queues_and_changes_no_answer(start, device, shares):
    model = tiny.causal_model(**WIDE).to(device)
    prompts = [prompt_of(40, seed) for seed in range(8)]
    expected = [tiny.greedy(model, prompt, 60, eos_token_id=None) for prompt in prompts]
    engine = start(model, kv_cache_mib=1, enable_prefix_caching=shares)
    assert engine.context_length == 256
    assert together(engine, [(prompt, Sampling(60)) for prompt in prompts]) == expected
    assert max(map(len, engine.steps)) <= 5
    assert sum(map(sum, engine.steps)) > 8 * 99  # someone stepped back and was computed again
    # Every block came back, and an answer ends where the context does.
    assert len(together(engine, [(prompt_of(250), Sampling(60))])[0]) == 6


def test_a_context_that_the_model_or_the_cache_cannot_hold_is_refused():
    with pytest.raises(MeshError, match="context_length is 513, but the model's is 512"):
        TorchEngine(tiny.causal_model(), context_length=513)
    with pytest.raises(MeshError, match="kv_cache_mib of 2, not 1"):
        TorchEngine(tiny.causal_model(**WIDE), context_length=512, kv_cache_mib=1)


def test_a_later_turn_computes_only_what_is_new(start, device):
    reference, engine = tiny.causal_model(), start(tiny.causal_model().to(device))

    async def main():
        session, first = engine.session(), prompt_of(50)
        longer = first + await collect(session.generate(first, Sampling(5))) + prompt_of(7)
        for prompt, new in [(longer, 8), (longer, 1), ([*first[:20], 1, 1, 1], 3)]:
            engine.steps.clear()
            tokens = await collect(session.generate(prompt, greedy(6)))
            assert tokens == tiny.greedy(reference, prompt, 6)
            assert engine.steps[0] == [new]

    asyncio.run(main())


def test_an_unread_request_pauses_and_gives_up_its_slot_and_its_cache(start, device):
    model, prompt = tiny.causal_model(**WIDE).to(device), prompt_of(100)
    expected = tiny.greedy(model, prompt, 100, eos_token_id=None)
    engine = start(model, max_batch_size=1, kv_cache_mib=1)

    async def main():
        slow = engine.session().generate(prompt, Sampling(100))
        first = await anext(slow)
        assert len(await answer(engine, prompt_of(250), Sampling(1))) == 1
        assert len(engine.steps) <= 1 + MAX_UNREAD + 1 + engine._runner.runs_ahead
        assert [first.id, *await collect(slow)] == expected

    asyncio.run(main())


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_leaving_frees_the_slot_within_a_step(start, how):
    model, permits = tiny.causal_model(), threading.Semaphore(1)
    engine = start(model, max_batch_size=1)
    model.register_forward_hook(lambda *_: permits.acquire(timeout=30) and None)

    async def main():
        async with aclosing(engine.session().generate(prompt_of(5), Sampling(400))) as tokens:
            await anext(tokens)
            if how == "cancel":
                reader = asyncio.create_task(collect(tokens))
                await asyncio.sleep(0)
                reader.cancel()
                await asyncio.wait([reader])
        permits.release(100)
        await answer(engine, prompt_of(9), Sampling(1))

    asyncio.run(main())
    assert engine.steps in ([[5], [9]], [[5], [1], [9]])


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_request_that_fails_harms_no_other(start, fault, device):
    model, poison = tiny.causal_model().to(device), tiny.VOCAB_SIZE - 1
    requests = [(prompt_of(n), Sampling(12, temperature=0.5, seed=n)) for n in (5, 30)]
    engine = start(model)
    expected = together(engine, requests)

    def sabotage(module, args, output):
        if fault == "raises" and poison in args[0]:
            raise ValueError("poisoned")
        return output.masked_fill((args[0] == poison)[..., None], torch.nan)

    model.get_input_embeddings().register_forward_hook(sabotage)
    first, error, second = together(engine, [requests[0], ([poison] * 40, greedy(5)), requests[1]])
    assert [first, second] == expected
    assert error.code is StatusCode.INTERNAL
    assert ("poisoned" if fault == "raises" else "not finite") in error.message
    assert together(engine, requests) == expected  # in the blocks that it left behind


@pytest.mark.parametrize("has_hooks", [False, True])
def test_a_step_is_launched_before_the_last_has_landed_unless_there_are_hooks(
    start, monkeypatch, has_hooks
):
    run_ahead(monkeypatch)
    model, prompt, landed = tiny.causal_model(), prompt_of(5), []
    expected = tiny.greedy(model, prompt, 6, eos_token_id=None)
    engine = start(model, hooks=HookSettings(hidden_states=has_hooks))
    jobs = engine._scheduler.jobs
    model.register_forward_pre_hook(lambda *_: landed.append(jobs()[0].written))
    assert together(engine, [(prompt, Sampling(6))]) == [expected]
    assert landed == ([0, 1, 2, 3, 4, 5] if has_hooks else [0, 0, 1, 2, 3, 4])


def test_full_steps_do_not_each_set_off_the_garbage_collector(start, monkeypatch):
    run_ahead(monkeypatch)
    gc.set_threshold(700)  # An earlier engine may have raised it.
    engine = start(max_batch_size=256, prefill_tokens=1024)
    before = gc.get_stats()[0]["collections"]
    answers = together(engine, [(prompt_of(3, seed), Sampling(40)) for seed in range(256)])
    assert {len(each) for each in answers} == {40}
    assert gc.get_stats()[0]["collections"] - before < 10


def test_an_answer_ends_at_its_stop_though_a_further_step_may_have_begun(start, device):
    model, prompts = tiny.causal_model().to(device), [prompt_of(n) for n in (4, 9, 15)]
    whole = [tiny.greedy(model, prompt, 12, eos_token_id=None) for prompt in prompts]
    stops = [each[2 + 3 * n] for n, each in enumerate(whole)]
    expected = [each[: each.index(stop) + 1] for each, stop in zip(whole, stops, strict=True)]
    settings = [Sampling(12, stop_ids=frozenset({stop})) for stop in stops]
    assert together(start(model), list(zip(prompts, settings, strict=True))) == expected


def test_an_id_that_the_model_cannot_read_may_only_end_an_answer(start, monkeypatch):
    run_ahead(monkeypatch)
    model, beyond, read = tiny.causal_model(), tiny.VOCAB_SIZE, []
    model.lm_head = torch.nn.Linear(64, beyond + 1)
    engine, how = start(model), {"logit_bias": {beyond: 100.0}}
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].max()))
    settings = Sampling(5, stop_ids=frozenset({beyond}), **how), Sampling(5, **how)
    stopped, error = together(engine, [([5, 6], each) for each in settings])
    assert stopped == [beyond] and "cannot read" in error.message
    assert max(read) < beyond  # On a GPU that would end every request.


def test_bad_prompts_are_invalid(start):
    cases = {"512 tokens, but the context holds 512": prompt_of(512), "no tokens": []}
    cases |= {"-1 is outside": [5, -1], "259 is outside the vocabulary of 259": [259, 5]}
    errors = together(start(), [(prompt, greedy(1)) for prompt in cases.values()])
    for message, error in zip(cases, errors, strict=True):
        assert error.code is StatusCode.INVALID_ARGUMENT
        assert message in error.message


def test_usage_is_reported(start):
    engine, meter = start(max_batch_size=1), Meter()
    names = ["stagemesh_engine_batch_size_sum", "stagemesh_engine_step_seconds_count"]

    def readings():
        return [metrics.WORKER.get_sample_value(name, {"engine": "torch"}) for name in names]

    async def main():
        METER.set(meter)
        await asyncio.gather(*(answer(engine, prompt_of(n), Sampling(4)) for n in (5, 6)))

    before = readings()
    asyncio.run(main())
    engine.close()
    assert readings() == [each + 8 for each in before]
    assert (meter.input_tokens, meter.waiting) == (11, 0)
    assert meter.queue_seconds > 0


def test_closing_the_engine_ends_its_requests(start, device):
    engine = start(tiny.causal_model().to(device))

    async def main():
        running = engine.session().generate(prompt_of(5), Sampling(400))
        await anext(running)
        engine.close()
        for tokens in (running, engine.session().generate(prompt_of(5), Sampling(1))):
            with pytest.raises(MeshError, match="UNAVAILABLE"):
                await collect(tokens)

    asyncio.run(main())


def test_the_engine_stops_though_it_is_closed_while_it_takes_its_commands(start):
    engine = start()

    def close():
        engine._stopped = True
        engine._wake()

    # The first ends its wait, so the second is one of those that it takes before a step.
    engine._commands.put(lambda: engine._commands.put(close))
    engine._thread.join(30)
    assert not engine._thread.is_alive()
