"""The torch engine's prefix cache: what it skips, and that it changes no answer."""

import asyncio
import gc
import random
import threading
from contextlib import aclosing, closing

import pytest
import torch
from test_torch_engine import (  # noqa: F401
    FAMILIES,
    WIDE,
    collect,
    device,
    prompt_of,
    start,
    together,
)

import tiny
from stagemesh import MeshError, ModelPlugin
from stagemesh.plugin import PluginRequest, Sharing
from stagemesh.telemetry.meter import METER, Meter
from stagemesh_services.engines.device import has_native_bfloat16
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.interface import EMBEDDED, Origin, Sampling
from stagemesh_services.engines.torch.job import Sequence
from stagemesh_services.engines.torch.kv_cache import BLOCK_TOKENS
from stagemesh_services.engines.torch.naming import names_of
from stagemesh_services.engines.torch.prefix_cache import PrefixCache

# ruff: noqa: F811 - `start` and `device` are fixtures.

SYSTEM = prompt_of(53)
FEW = Sampling(4)


def ask(engine, prompt, sampling=FEW, embeds=None, **data):
    """The answer's tokens, and how many of the prompt's came from the cache."""

    async def main():
        METER.set(meter)
        with closing(engine.session(PluginRequest("", {}, data))) as session:
            return [token async for token in session.generate(prompt, sampling, embeds)]

    meter = Meter()
    return asyncio.run(main()), meter.cached_tokens


def ids(tokens):
    return [token.id for token in tokens if token.id is not None]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_new_request_computes_only_its_new_tokens(start, family, device):
    reference = tiny.causal_model(family, **FAMILIES[family])
    engine = start(tiny.causal_model(family, **FAMILIES[family]).to(device))
    said = ids(ask(engine, SYSTEM, Sampling(20))[0])
    cases = [([*SYSTEM, *said, 1, 1], 3), ([*SYSTEM[:37], 1, 1], 2), (SYSTEM, 1), (SYSTEM[:32], 1)]
    for prompt, new in cases:
        engine.steps.clear()
        tokens, cached = ask(engine, prompt)
        assert ids(tokens) == tiny.greedy(reference, prompt, 4, eos_token_id=None)
        assert (engine.steps[0], cached) == ([new], len(prompt) - new)


@pytest.mark.skipif(
    not has_native_bfloat16() or torch.cpu._is_amx_tile_supported(),
    reason="needs a CPU with AVX-512's bfloat16 and no AMX, whose kernels are known",
)
def test_a_hit_changes_no_bit_in_bfloat16(start):
    on, off = (
        start(tiny.causal_model(**WIDE).bfloat16(), enable_prefix_caching=each)
        for each in (True, False)
    )
    sampling, prompt = Sampling(30, 1.0, seed=1, logprobs=0), prompt_of(150)
    history = prompt + ids(ask(on, prompt, sampling)[0])
    for again in (prompt, [*prompt[:61], *prompt], [*history, 1, 1], history + prompt):
        (got, cached), (wanted, _) = (ask(engine, again, sampling) for engine in (on, off))
        assert cached >= 61
        assert [each.logprobs.chosen for each in got] == [each.logprobs.chosen for each in wanted]


def test_every_way_of_sampling_gives_the_same_with_it_on_or_off(start):
    grammars, ends = Grammars(tiny.byte_tokenizer, [tiny.EOS]), frozenset({tiny.EOS})
    settings = [
        Sampling(8, 1.0, 0.9, seed=1, repetition_penalty=1.5, logprobs=2),
        Sampling(8, 1.0, seed=2, presence_penalty=2, frequency_penalty=2, logprobs=0),
        Sampling(12, stop_ids=ends, grammar='start: /[a-z]/ "forced" /[0-9]/', logprobs=0),
    ]
    on, off = (start(grammars=grammars, enable_prefix_caching=each) for each in (None, False))
    ask(on, SYSTEM)
    for sampling in settings * 2:
        (got, cached), (wanted, none) = (ask(engine, SYSTEM, sampling) for engine in (on, off))
        assert (ids(got), cached, none) == (ids(wanted), len(SYSTEM) - 1, 0)
        chosen = [token.logprobs.chosen for token in wanted]
        assert [token.logprobs.chosen for token in got] == pytest.approx(chosen, abs=1e-4)


def test_requests_that_come_together_read_their_common_start_once(start):
    model, common = tiny.causal_model(**WIDE), prompt_of(192)
    prompts = [[*common, 3 + each] for each in range(3)]
    expected = [tiny.greedy(model, prompt, 30, eos_token_id=None) for prompt in prompts]
    # The cache holds 256 tokens, so they fit only by sharing, and not to their ends.
    engine = start(model, kv_cache_mib=1, prefill_tokens=32)
    assert together(engine, [(prompt, Sampling(30)) for prompt in prompts]) == expected
    assert sum(32 in step for step in engine.steps) == 6
    assert max(map(len, engine.steps)) == 3


def test_what_a_cancelled_request_computed_is_kept(start, device):
    engine = start(tiny.causal_model().to(device))

    async def main():
        with closing(engine.session()) as session:
            async with aclosing(session.generate(SYSTEM, Sampling(400))) as tokens:
                return [(await anext(tokens)).id for _ in range(5)]

    heard = asyncio.run(main())[:4]
    assert ask(engine, [*SYSTEM, *heard, 1])[1] == len(SYSTEM) + 4


def test_the_least_recently_used_goes_first_and_from_its_end(start):
    engine, once = start(tiny.causal_model(**WIDE), kv_cache_mib=1), Sampling(1)
    old, used, new = ([3 + each] * 96 for each in range(3))
    for prompt in (used, old, used, new):
        ask(engine, prompt, once)
    # Of the 16 blocks, `old` has lost two to `new`, and one to the last token of `used`.
    assert [ask(engine, prompt, once)[1] for prompt in (used, old)] == [95, 48]


def test_rows_are_known_by_their_content(start):
    rows = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    other = rows.clone()
    other[20, -1] += 1
    on, off, prompt = start(), start(enable_prefix_caching=False), [5, *[EMBEDDED] * 40, 6]
    for embeds, hits in [(rows, 0), (other, 21), (rows.clone(), 41)]:
        tokens, cached = ask(on, prompt, embeds=embeds)
        assert (tokens, cached) == (ask(off, prompt, embeds=embeds)[0], hits)


def test_a_position_is_named_by_its_key_and_by_any_unusual_place():
    def names(keys=(b"a", b"b"), positions=()):
        return names_of([5, EMBEDDED, EMBEDDED, 6], torch.zeros(2, 4), Origin(keys, positions))

    def same(first, second):
        return [a == b for a, b in zip(first, second, strict=True)]

    grid = [(0, 0), (1, 1), (1, 4)]
    assert same(names(), names((b"a", b"c"))) == [True, True, False, True]
    assert same(names(), names(positions=grid)) == [True, True, False, True]
    # An answer's token, which counts on from the largest, is the same in the next prompt.
    assert names(positions=grid) == names(positions=[*grid, (5, 5)])
    assert names(positions=grid) != names(positions=[*grid, (3, 3)])


class Shift(ModelPlugin):
    """Adds `data["shift"]` to what the model reads."""

    def __init__(self):
        self.data = {}

    def on_add_request(self, slot, request):
        self.data[slot] = request.data

    def prepare_extra_inputs(self, batch):
        for slot, rows in zip(batch.slots, batch.rows, strict=True):
            batch.embeds[rows] += self.data[slot]["shift"]
        return {"inputs_embeds": batch.embeds}


class SharedShift(Shift):
    def sharing(self, slot):
        data = self.data[slot]
        return data.get("sharing", Sharing(str(data["shift"])))


def test_a_plugin_shares_only_what_it_says_and_hidden_states_are_whole(start):
    def engine(plugin):
        hooks = HookSettings(hidden_states=True, hidden_layer=1, own=(plugin,))
        return start(hooks=hooks, prefill_tokens=20)

    unknown, shared = engine(Shift()), engine(SharedShift())
    cases = [({"shift": 0.5}, 0), ({"shift": -0.5}, 0), ({"shift": 0.5}, 52)]
    cases += [({"shift": 0.5, "sharing": Sharing("0.5", 21)}, 21)]
    cases += [({"shift": 0.2, "sharing": None}, 0), ({"shift": 0.3, "sharing": None}, 0)]
    cases += [({"shift": 0, "sharing": Sharing(length=n)}, hits) for n, hits in [(9, 0), (99, 9)]]
    for data, hits in cases:
        (wanted, none), (got, cached) = (ask(e, SYSTEM, **data) for e in (unknown, shared))
        assert (ids(got), cached, none) == (ids(wanted), hits, 0)
        assert [at for each in got for at in range(*each.output[:2])] == list(range(56))
        assert max(len(each.output.hidden) for each in got) <= 20
        states = [torch.cat([each.output.hidden for each in tokens]) for tokens in (got, wanted)]
        torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)
    for wrong in (True, Sharing(torch.zeros(9999))):
        with pytest.raises(MeshError, match="a Sharing whose key is str or bytes"):
            ask(shared, SYSTEM, shift=0, sharing=wrong)


def test_states_that_a_cancelled_turn_skipped_come_with_the_next(start):
    model, entered, allowed = tiny.causal_model(), threading.Semaphore(0), threading.Semaphore(0)
    engine = start(model, hooks=HookSettings(hidden_states=True), prefill_tokens=20)
    ask(engine, SYSTEM)
    prompt = [*SYSTEM, 1, 1]

    def hold(*_):
        entered.release()
        assert allowed.acquire(timeout=60)

    async def main():
        with closing(engine.session()) as session, closing(engine.session()) as other:
            with model.register_forward_pre_hook(hold):
                long = asyncio.create_task(collect(other.generate([2] * 90, Sampling(1))))
                await asyncio.to_thread(entered.acquire)
                first = asyncio.create_task(collect(session.generate(prompt, FEW)))
                await asyncio.sleep(0)
                allowed.release()
                # It has found its start by now, but the long prompt fills this step too.
                await asyncio.to_thread(entered.acquire)
                first.cancel()
                await asyncio.wait([first])
            allowed.release()
            await long
            return [token async for token in session.generate(prompt, Sampling(1))]

    tokens = asyncio.run(main())
    assert [at for each in tokens for at in range(*each.output[:2])] == list(range(len(prompt)))


def test_rows_that_overflow_spoil_nothing_before_them(start, device):
    engine, rows = start(tiny.causal_model().to(device)), torch.full((1, 64), torch.inf)
    with pytest.raises(MeshError, match="not finite"):
        ask(engine, [*SYSTEM, EMBEDDED, 1], embeds=rows)
    wanted = tiny.greedy(tiny.causal_model(), SYSTEM, 4, eos_token_id=None)
    assert ids(ask(engine, SYSTEM)[0]) == wanted


def test_a_full_cache_gives_the_garbage_collector_nothing_more_to_visit():
    def tracked():
        gc.collect()
        return len(gc.get_objects())

    def sequence_of(seed):
        names = random.Random(seed).choices(range(1 << 60), k=10 * BLOCK_TOKENS + 1)
        sequence = Sequence(slot=0)
        sequence.tokens, sequence.names, sequence.shareable = names, names, len(names)
        return sequence

    cache = PrefixCache(5000, copy=None)
    before = tracked()
    for sequence in map(sequence_of, range(500)):
        sequence.blocks, sequence.cached = [cache.take() for _ in range(10)], 10 * BLOCK_TOKENS
        cache.cut(sequence, 0)
    assert tracked() - before < 500
    cache.catch_up(again := sequence_of(7))
    assert again.cached == 10 * BLOCK_TOKENS
