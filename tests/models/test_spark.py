import asyncio
import json

import numpy as np
import pytest
import torch
from grpc import StatusCode

import spark_kit
import tiny
from stage_calls import call, ids_of, loaded, text_of
from stagemesh import Chunk, MeshError
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.engines.interface import Token
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.spark.stage import Spark
from stagemesh_services.models.spark.torch_model import Spark2_5ForCausalLM

TOKENIZER = spark_kit.tokenizer()
PROMPT = np.random.default_rng(1).integers(3, 250, 45).tolist()
ARGS = {"engine": "torch", "dtype": "float32"}
SCHEMA = {"properties": {"days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"description": "d", "name": "f", "parameters": SCHEMA}}]
CALL = "<tool_call>f<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return spark_kit.checkpoint(tmp_path_factory.mktemp("spark"))


@pytest.fixture(scope="module")
def stage(checkpoint):
    with loaded(Spark, checkpoint, **ARGS) as stage:
        yield stage


def ask(stage, *chunks, **params):
    return asyncio.run(call(stage, chunks, **params))


@pytest.mark.parametrize("tied", [True, False])
def test_logits_equal_the_float64_version_past_the_window(tmp_path, tied):
    folder = spark_kit.checkpoint(tmp_path, tie_word_embeddings=tied)
    model = Checkpoint(folder, "cpu", ARGS).load(Spark2_5ForCausalLM)
    got = model(torch.tensor([PROMPT])).logits[0].detach().numpy()
    for window, agrees in ((8, True), (7, False), (9, False)):
        exact = spark_kit.Float64(tied, window)
        expected = [exact.logits_after(token) for token in PROMPT]
        assert (np.abs(got - expected).max() < 1e-4) == agrees


def test_cached_and_batched_decoding_equals_the_float64_version(stage):
    prompts = [PROMPT[:3], PROMPT[:8], PROMPT]

    async def together():
        calls = (call(stage, [Chunk(token_ids=p)], max_tokens=24, ignore_eos=True) for p in prompts)
        return await asyncio.gather(*calls)

    for prompt, answer in zip(prompts, asyncio.run(together()), strict=True):
        assert ids_of(answer) == spark_kit.greedy(prompt, 24)
        assert len(set(ids_of(answer))) > 8


def test_bfloat16_stays_close(checkpoint):
    model = Checkpoint(checkpoint, "cpu", {"dtype": "bfloat16"}).load(Spark2_5ForCausalLM)
    got = model(torch.tensor([PROMPT])).logits[0].detach().float().numpy()
    exact = spark_kit.Float64()
    expected = np.array([exact.logits_after(token) for token in PROMPT])
    assert np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "overrides",
    [
        {"hidden_act": "silu"},
        {"gate_attn_act_mode": "silu"},
        {"attention_bias": True},
        {"rope_parameters": {"full_attention": {"rope_theta": 1, "rope_type": "yarn"}}},
    ],
)
def test_a_variant_that_is_not_implemented_is_refused(tmp_path, overrides):
    with pytest.raises(MeshError, match=r"not supported|unscaled RoPE"):
        loaded(Spark, spark_kit.checkpoint(tmp_path, **overrides), **ARGS)


def test_another_model_is_refused(tmp_path):
    with pytest.raises(MeshError, match="has the model type 'llama', not 'spark2_5'"):
        loaded(Spark, tiny.causal_checkpoint(tmp_path), **ARGS)


@pytest.mark.parametrize("key", ["model_type", "architectures"])
def test_a_checkpoint_resolves_to_one_stage(tmp_path, key):
    (tmp_path / "config.json").write_text(json.dumps({key: spark_kit.CONFIG[key]}))
    (stage,) = load_pipeline(tmp_path).stages.values()
    assert (stage.uses, stage.model) == ("spark", str(tmp_path))


@pytest.fixture
def script(stage, monkeypatch):
    """Random weights call no tools, so this puts words in their mouth and records the prompts."""

    class Script:
        def __init__(self):
            self.answers, self.prompts = [], []

        async def generate(self, prompt, *_, **__):
            self.prompts.append(TOKENIZER.decode(prompt))
            for token in TOKENIZER.encode(self.answers.pop(0), add_special_tokens=False):
                yield Token(token)
            yield Token(tiny.EOS, "stop")

        def close(self, *_):
            pass

        feed = close

    script = Script()
    monkeypatch.setattr(stage._chat.model._engine, "session", lambda *_, **__: script)
    return script


def reasoning_of(chunks):
    return "".join(chunk.data.get("reasoning", "") for chunk in chunks)


def test_reasoning_and_calls_are_kept_apart_and_remembered(stage, script):
    script.answers = [f"hm, 天気</think>Wait.{CALL}", "so</think>Sunny."]
    chunks = ask(stage, Chunk(text="a", segment_end=True), Chunk(text="b"), tools=TOOLS)
    end = next(at for at, chunk in enumerate(chunks) if chunk.segment_end) + 1
    first, second = chunks[:end], chunks[end:]
    assert (reasoning_of(first), text_of(first)) == ("hm, 天気", "Wait.")
    ((made,),) = [chunk.data["tool_calls"] for chunk in first if "tool_calls" in chunk.data]
    assert made == {"id": made["id"], "name": "f", "arguments": {"days": 3}}
    assert TOKENIZER.decode(ids_of(first)) == f"hm, 天気</think>Wait.{CALL}<end>"
    assert (first[-1].finish_reason, second[-1].finish_reason) == ("tool_calls", "stop")
    assert (reasoning_of(second), text_of(second)) == ("so", "Sunny.")
    assert script.prompts[1].startswith('{"description": "d", "name": "f"')
    assert script.prompts[1].endswith(
        "<think>hm, 天気</think>Wait.<tool_call>f days=3</tool_call><end>"
        "<start>user:b<end><start>assistant:<think>"
    )


@pytest.mark.parametrize(
    "made",
    [
        {"id": "1", "name": "f", "arguments": {"days": 3}},
        {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"days": 3}'}},
    ],
)
def test_a_tool_result_is_answered(stage, script, made):
    script.answers = ["Sunny."]
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "r", "tool_calls": [made]},
        {"role": "tool", "content": "sun", "tool_call_id": "1"},
    ]
    answer = ask(stage, Chunk(messages=messages), enable_thinking=False)
    assert (reasoning_of(answer), text_of(answer)) == ("", "Sunny.")
    assert script.prompts == [
        "<start>assistant:<think>r</think><tool_call>f days=3</tool_call><end>"
        "<start>tool:sun<end><start>assistant:</think>"
    ]


@pytest.mark.parametrize(
    ("tools", "calls", "cause"),
    [
        (["f"], None, "a tool is"),
        (TOOLS * 2, None, "two tools are named 'f'"),
        ([{"function": {"name": "f", "parameters": [1]}}], None, "JSON Schema"),
        ([], "f", "must be a list"),
        ([], [{}], "needs a name"),
        ([], [{"name": "f", "arguments": "{"}], "must be an object"),
    ],
)
def test_bad_tools_and_history_are_named(stage, tools, calls, cause):
    messages = [{"role": "assistant", "content": "", "tool_calls": calls}]
    with pytest.raises(MeshError, match=cause) as caught:
        ask(stage, Chunk(messages=messages, text="a"), tools=tools)
    assert caught.value.code is StatusCode.INVALID_ARGUMENT
