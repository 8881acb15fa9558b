"""What the torch engine does only on a GPU. test_torch_engine.py has the rest, on both devices."""

import asyncio
import copy
import gc
import warnings
from contextlib import closing, contextmanager

import pytest
import torch
from test_torch_engine import prompt_of, together

import tiny
from gpu_kit import DEVICE, INTERPRETED, needs_gpu, needs_kernels, pretend_gpu
from stagemesh import MeshError, ModelPlugin
from stagemesh.limits import MIB
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.engines.grammar import Grammars
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.interface import EMBEDDED, Sampling
from stagemesh_services.engines.torch.engine import TorchEngine

pytestmark = [pytest.mark.gpu, needs_kernels]
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture
def start(monkeypatch):
    engines = []
    if INTERPRETED:
        pretend_gpu(monkeypatch)

    def start(model, max_batch_size=3, prefill_tokens=5 if INTERPRETED else 40, **args):
        engines.append(TorchEngine(model, max_batch_size, prefill_tokens, **args))
        engines[-1].steps = steps = []
        model.register_forward_hook(lambda *_: steps.append(None))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def eager_steps(engine):
    return len(engine.steps) - (engine._runner.graphs.replays - 1)  # one was the warm-up


def complaints(caplog):
    return [each.message for each in caplog.records if "run without" in each.message]


@contextmanager
def waits_for_the_gpu():
    """Gives a list, which afterwards has the place of each. A wait for an event is not one."""
    waits, set_mode = [], (lambda mode: None) if INTERPRETED else torch.cuda.set_sync_debug_mode
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            yield waits
        finally:
            set_mode("default")
    found = (each for each in caught if "called a synchronizing" in str(each.message))
    waits += [(each.filename, each.lineno) for each in found]


class Stretch(ModelPlugin):
    """Doubles the embeddings and the positions, and keeps every step's last hidden state."""

    def on_add_request(self, slot, request):
        self.kept = []

    def on_remove_request(self, slot):
        pass

    def dummy_run(self, num_tokens):
        return {"position_ids": torch.zeros(1, 1, device=DEVICE)} if self.args["declares"] else None

    def prepare_extra_inputs(self, batch):
        positions = torch.tensor([[2.0 * at for span in batch.positions for at in span]])
        positions = positions.to(DEVICE, non_blocking=True)
        return {"inputs_embeds": 2 * batch.embeds, "position_ids": positions}

    def postprocess(self, hidden, multimodal_outputs, batch):
        self.kept.append(hidden[-1])
        multimodal_outputs[batch.slots[-1]]["kept"] = torch.stack(self.kept)
        return hidden, multimodal_outputs


class Surgeon(ModelPlugin):
    """Changes the model in ways that code fused beforehand would not follow."""

    def __init__(self, model, args):
        layer = model.model.layers[0]

        class Steered(type(layer)):
            def forward(self, *args, **named):
                return super().forward(*args, **named) + 1

        layer.__class__, layer.mlp.down_proj = Steered, copy.deepcopy(layer.mlp.down_proj)
        layer.mlp.down_proj.weight.data.neg_()
        model.lm_head.weight.data = model.lm_head.weight.data[:100]


def stretch(declares=True):
    plugin = CodeSpec(uses="test_gpu_engine:Stretch", args={"declares": declares})
    return HookSettings(plugin, hidden_states=True, hidden_layer=1)


def whole_answer(engine, *request):
    async def main():
        with closing(engine.session()) as session:
            return [token async for token in session.generate(*request)]

    return asyncio.run(main())


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("qwen3_moe", EXPERTS)])
def test_every_step_is_a_replay_and_equals_generate(start, caplog, family, settings):
    model, scale = tiny.causal_model(family, **settings).to(DEVICE), 1 if INTERPRETED else 12
    requests = [(prompt_of(n * scale), Sampling(m * scale)) for n, m in [(1, 4), (7, 2), (2, 3)]]
    expected = [tiny.greedy(model, p, each.max_tokens, eos_token_id=None) for p, each in requests]
    engine = start(model)
    assert together(engine, requests) == expected
    assert (eager_steps(engine), complaints(caplog)) == (0, [])


def test_layers_that_keep_only_a_window_pass_through_a_replay(start, caplog):
    kinds = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
    settings = kinds | {"use_sliding_window": True, "sliding_window": 5, "head_dim": 16}
    model, prompt = tiny.causal_model("qwen3", **settings).to(DEVICE), prompt_of(57)
    expected = tiny.greedy(model, prompt, 3, eos_token_id=None)
    engine = start(model, prefill_tokens=34)
    assert together(engine, [(prompt, Sampling(3))] * 2) == [expected] * 2
    assert (engine._runner.cache.groups, eager_steps(engine), complaints(caplog)) == (3, 0, [])


def test_a_plugin_may_change_the_models_layers_and_its_head(start):
    reference, prompts = tiny.causal_model(), [prompt_of(3), prompt_of(2)]
    Surgeon(reference, {})
    expected = [tiny.greedy(reference, each, 3, eos_token_id=None) for each in prompts]
    hooks = HookSettings(CodeSpec(uses="test_gpu_engine:Surgeon"))
    engine = start(tiny.causal_model().to(DEVICE), hooks=hooks)
    assert together(engine, [(each, Sampling(3)) for each in prompts]) == expected


@pytest.mark.parametrize("declares", [True, False])
def test_a_plugins_inputs_and_a_layers_states_pass_through_a_replay(start, declares):
    reference, prompt = tiny.causal_model(), prompt_of(7)
    engine = start(tiny.causal_model().to(DEVICE), prefill_tokens=4, hooks=stretch(declares))
    tokens = whole_answer(engine, prompt, Sampling(3))
    assert (eager_steps(engine), len(engine._runner.graphs.by_form)) == (0, 1 if declares else 2)
    ids = torch.tensor([prompt + [token.id for token in tokens[1:-1]]])
    with torch.no_grad():
        wanted = reference(
            inputs_embeds=2 * reference.get_input_embeddings()(ids),
            position_ids=2 * torch.arange(9)[None],
            attention_mask=torch.ones_like(ids),
            output_hidden_states=True,
        )
    assert [token.id for token in tokens[1:]] == wanted.logits[0, 6:].argmax(-1).tolist()
    states = torch.cat([token.output.hidden for token in tokens])
    torch.testing.assert_close(states, wanted.hidden_states[1][0], atol=1e-3, rtol=1e-3)
    kept, last = tokens[-1].output.data["kept"], wanted.hidden_states[-1][0, [3, 6, 7, 8]]
    torch.testing.assert_close(kept, last, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "obstacle", ["hook", "kernel", "opt", pytest.param("wait", marks=needs_gpu)]
)
def test_what_cannot_be_captured_runs_eagerly_after_one_line(start, caplog, monkeypatch, obstacle):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    # OPT goes around its base_model, straight to the decoder inside it.
    settings = {"wait": rope, "opt": {"model_type": "opt", "ffn_dim": 96}}.get(obstacle, {})
    model = tiny.causal_model(**settings).to(DEVICE)
    if obstacle == "hook":
        model.model.norm.register_forward_hook(lambda _, __, output: -output)
    if obstacle == "kernel":
        monkeypatch.setattr("stagemesh_services.engines.torch.gpu.paged_attention._attend", None)
    expected = tiny.greedy(model, prompt_of(3), 3, eos_token_id=None)
    assert together(start(model), [(prompt_of(3), Sampling(3))]) == [expected]
    assert len(complaints(caplog)) == 1
    assert torch.rand(1, device=DEVICE) < 1  # a failed capture would have broken the generator


@needs_gpu
@pytest.mark.parametrize("hooks", [None, stretch()])
def test_a_step_waits_only_for_its_own_tokens(start, caplog, hooks):
    model = tiny.causal_model("qwen3_moe", **EXPERTS).to(DEVICE, torch.bfloat16)
    engine = start(model, prefill_tokens=100, hooks=hooks)
    settings = [Sampling(9), Sampling(9, 0.8, 0.9, 0, 1.1), Sampling(9, 1.0, 1.0, 20)]
    with waits_for_the_gpu() as waits:
        answers = together(engine, [(prompt_of(130), each) for each in settings])
        whole_answer(engine, [5, EMBEDDED, EMBEDDED], Sampling(2), torch.randn(2, 64))
    assert [len(answer) - answer.count(None) for answer in answers] == [9] * 3
    assert not waits
    assert (eager_steps(engine), complaints(caplog)) == (0, [])


def test_a_grammar_and_offsets_give_the_cpus_tokens_and_add_no_wait(start, caplog):
    grammars, ends = Grammars(tiny.byte_tokenizer, [tiny.EOS]), frozenset({tiny.EOS})
    code = Sampling(9, stop_ids=ends, grammar="start: /[a-z]{2}[0-9]/", presence_penalty=1)
    settings = [code, Sampling(3), Sampling(3, frequency_penalty=2, logit_bias={7: 9.0})]
    requests = [(prompt_of(n), each) for n, each in zip((7, 2, 3), settings, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stagemesh_services.engines.torch.runner._wants_kernels", lambda _: False)
        expected = together(start(tiny.causal_model(), grammars=grammars), requests)
    assert [len(answer) for answer in expected] == [4, 3, 3]
    engine = start(tiny.causal_model().to(DEVICE), grammars=grammars)
    with waits_for_the_gpu() as waits:
        assert together(engine, requests) == expected
    assert not waits
    assert (eager_steps(engine), complaints(caplog)) == (0, [])


def test_shared_blocks_and_their_states_pass_through_a_replay_and_add_no_wait(start, caplog):
    count, common = (3, prompt_of(21)) if INTERPRETED else (8, prompt_of(101))
    model = tiny.causal_model()
    prompts = [[*common, 3 + each] for each in range(count)]
    expected = [tiny.greedy(model, prompt, 3, eos_token_id=None) for prompt in prompts]
    with torch.no_grad():
        ids = torch.tensor([prompts[0] + expected[0][:-1]])
        wanted = model(ids, output_hidden_states=True).hidden_states[1][0]
    hooks = HookSettings(hidden_states=True, hidden_layer=1)
    engine = start(model.to(DEVICE), count, 16, hooks=hooks)
    with waits_for_the_gpu() as waits:
        answers = together(engine, [(prompt, Sampling(3)) for prompt in prompts])
        before = len(engine.steps)
        again = whole_answer(engine, prompts[0], Sampling(3))
    assert [answer[-3:] for answer in answers] == expected
    assert ([token.id for token in again[-3:]], len(engine.steps) - before) == (expected[0], 3)
    states = torch.cat([token.output.hidden for token in again])
    torch.testing.assert_close(states, wanted, atol=1e-3, rtol=1e-3)
    assert not waits
    assert (eager_steps(engine), complaints(caplog)) == (0, [])


@needs_gpu
def test_a_steps_plan_has_room_for_blocks_that_every_piece_lists(start):
    model, prompt = tiny.causal_model(max_position_embeddings=2048).to(DEVICE), prompt_of(1900)
    expected = tiny.greedy(model, prompt, 12, eos_token_id=None)
    engine = start(model, 8, 8, kv_cache_mib=1)  # 128 blocks, and each request lists 119
    assert together(engine, [(prompt, Sampling(12))] * 8) == [expected] * 8
    assert eager_steps(engine) == 0


@needs_gpu
def test_large_hidden_states_stay_on_the_gpu(start):
    model = tiny.causal_model(hidden_size=1024, head_dim=16).to(DEVICE)
    engine = start(model, prefill_tokens=300, hooks=HookSettings(hidden_states=True))
    tokens = whole_answer(engine, prompt_of(300), Sampling(2))
    assert [token.output.hidden.device.type for token in tokens] == ["cuda", "cpu"]
    kept = whole_answer(engine, prompt_of(300), Sampling(1))[0].output.hidden
    assert torch.equal(kept, tokens[0].output.hidden[:299].cpu())


@needs_gpu
def test_the_cache_takes_what_the_stages_share_leaves(start):
    gc.collect()
    torch.cuda.empty_cache()
    share, total = torch.cuda.memory_reserved() + 2048 * MIB, torch.cuda.mem_get_info()[1]
    model = tiny.causal_model(max_position_embeddings=10**7).to(DEVICE)
    engine = start(model, gpu_memory_utilization=share / total)
    together(engine, [(prompt_of(100), Sampling(5, 1.0, 0.9))] * 3)
    cache = engine._runner.cache
    assert cache.blocks * cache.block_bytes > 768 * MIB
    assert torch.cuda.memory_reserved() < share - 768 * MIB  # the rest is for the CUDA context
    with pytest.raises(MeshError, match=r"needs \d+ MiB before its KV cache, but gpu_memory_util"):
        start(tiny.causal_model().to(DEVICE), gpu_memory_utilization=100 * MIB / total)
