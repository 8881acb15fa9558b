"""Spark and the vision pipeline on the real vLLM, in one mesh since vLLM is slow to start."""

import os

import pytest

import spark_kit
import stagemesh
import vision_kit
import vllm_kit
import vllm_on_cpu
from meshes import Talk, eventually, free_address, is_ready, wait_until_idle, write_pipeline
from stage_calls import ids_of, text_of
from stagemesh import Chunk
from stagemesh_services.media.images import encode_png
from tool_kit import calls_of, tool

pytestmark = vllm_on_cpu.needs_vllm
LONG = 2**17


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return vision_kit.checkpoint(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def mesh(tmp_path_factory, smolvlm):
    spark = spark_kit.checkpoint(tmp_path_factory.mktemp("spark"))
    on_vllm = {"engine": "vllm", "devices": vllm_kit.DEVICES, "output": "text"}
    spark_args, answer_args = (vllm_kit.ARGS | {"max_batch_size": 8} for _ in range(2))
    # A longer context than the cache holds, as the released Spark has.
    spark_args |= {"hf_overrides": {"max_position_embeddings": LONG}, "kv_cache_mib": 16}
    answer_args["hf_overrides"] = {"text_config": {"max_position_embeddings": 400}}
    if vllm_kit.ON_GPU and os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0":
        # This one measures what its share leaves for a cache, and then takes little of that.
        del answer_args["kv_cache_mib"]
        answer_args |= {"gpu_memory_utilization": 0.4, "num_gpu_blocks_override": 1024}
    on_cpu = {"devices": "cpu", "args": {"dtype": "float32"}}
    address = free_address()
    stages = {
        "spark": {
            "uses": "spark",
            "model": spark,
            "args": spark_args,
            "address": address,
            **on_vllm,
        },
        "see": {"uses": "smolvlm_encoder", "model": smolvlm, **on_cpu},
        "answer": {"uses": "smolvlm_language", "model": smolvlm, "args": answer_args, **on_vllm},
    }
    path = write_pipeline(tmp_path_factory.mktemp("mesh"), stages, ["see answer"])
    with (
        vllm_kit.environment(),
        vllm_kit.apart(path, "spark", address) as process,
        stagemesh.launch(path) as client,
    ):
        eventually(lambda: is_ready(client) or process.poll(), seconds=280)
        yield client


def spark(mesh, chunk, max_tokens=24):
    params = {"spark": {"max_tokens": max_tokens, "ignore_eos": True}}
    return mesh.generate(chunk, outputs=["spark"], params=params)


def test_spark_equals_the_float64_version_past_the_window(mesh):
    prompts = [list(range(10, 10 + length)) for length in (3, 8, 150)]
    streams = [spark(mesh, Chunk(token_ids=prompt)) for prompt in prompts]
    assert [ids_of(stream) for stream in streams] == [spark_kit.greedy(p, 24) for p in prompts]


def test_the_context_is_what_the_cache_holds_and_overrides_join_the_familys(mesh):
    def context(stage):
        stream = mesh.generate("Hi", outputs=[stage], params={stage: {"max_tokens": 1}})
        assert ids_of(stream)
        return next(each.context_tokens for each in stream.summary.stages if each.stage == stage)

    assert spark_kit.CONFIG["max_position_embeddings"] < context("spark") < LONG
    assert context("answer") == 400


def test_spark_reasons_after_a_cancelled_request(mesh):
    cancelled = spark(mesh, Chunk(text="Hi"), max_tokens=900)
    next(iter(cancelled))
    cancelled.cancel()
    wait_until_idle(mesh)
    answer = list(spark(mesh, Chunk(text="Hi"), max_tokens=8))
    prompt = spark_kit.tokenizer().encode("<start>user:Hi<end><start>assistant:<think>")
    assert ids_of(answer) == spark_kit.greedy(prompt, 8)
    assert any("reasoning" in chunk.data for chunk in answer) and not text_of(answer)


def test_several_choices_each_make_a_call(mesh):
    tools = [tool("f", {"on": {"type": "boolean"}})]
    params = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    params |= {"n": 2, "temperature": 1.0, "enable_thinking": False}
    chunks = list(mesh.generate(Chunk(text="Hi"), outputs=["spark"], params={"spark": params}))
    other = [Chunk(data=chunk.data["choice"]) for chunk in chunks if "choice" in chunk.data]
    either = [("f", {"on": True})], [("f", {"on": False})]
    assert calls_of(chunks) in either and calls_of(other) in either
    assert chunks[-1].finish_reason == other[-1].data["finish_reason"] == "tool_calls"


def test_vision_equals_the_whole_model(mesh, smolvlm):
    whole, answers = vision_kit.WholeModel(smolvlm), set()
    # Equal in all but their pixels, which vLLM's prefix cache must tell apart.
    for pictures in ([], *([vision_kit.noise(seed=seed)] * 2 for seed in (0, 1))):
        inputs = [*(Chunk(image=encode_png(each)) for each in pictures), Chunk(text="Why?")]
        got = ids_of(
            mesh.generate(inputs, outputs=["answer"], params={"answer": {"max_tokens": 12}})
        )
        assert got == whole.greedy(whole.inputs(("user", *pictures, "Why?")))
        answers.add(tuple(got))
    assert len(answers) == 3


def test_vision_answers_a_later_turn(mesh, smolvlm):
    picture, talk = vision_kit.noise(), Talk()
    with mesh.generate(talk, outputs=["answer"], params={"answer": {"max_tokens": 12}}) as stream:
        talk.say(Chunk(image=encode_png(picture), text="a", segment_end=True))
        next(chunk for chunk in stream if chunk.segment_end)
        stream.interrupt(heard="Well")
        talk.say(Chunk(text="b"))
        talk.end()
        got = ids_of(stream)
    whole = vision_kit.WholeModel(smolvlm)
    said = ("user", picture, "a"), ("assistant", "Well"), ("user", "b")
    assert got == whole.greedy(whole.inputs(*said))
