"""What needs no running vLLM: plugins that take input mid-answer, and refusals at load."""

import asyncio
import subprocess
import sys

import pytest
import torch
from grpc import StatusCode

import tiny
import vllm_on_cpu
from plugins import Probe
from stage_calls import Call, loaded
from stagemesh import Chunk, MeshError
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.engines.hooks import HookSettings
from stagemesh_services.engines.interface import StepOutput
from stagemesh_services.engines.vllm import channel
from stagemesh_services.models.chat.stage import Chat

RANDOM = torch.Generator().manual_seed(0)
PROMPT, ROWS = torch.randn(5, 64, generator=RANDOM), torch.randn(4, 64, generator=RANDOM)
STEPS = 8


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.causal_checkpoint(tmp_path_factory.mktemp("plugins"))


def talker(checkpoint, **args):
    plugin = CodeSpec("plugins:Talker", args)
    return loaded(Chat, checkpoint, dtype="float32", max_batch_size=1, plugin=plugin)


def start(stage, *chunks):
    return Call(stage, *chunks, params={"max_tokens": STEPS, "ignore_eos": True})


@torch.no_grad()
def reference(rows):
    model, embeds, tokens = tiny.causal_model(), PROMPT, []
    for step in range(STEPS):
        tokens.append(int(model(inputs_embeds=embeds[None]).logits[0, -1].argmax()))
        row = model.get_input_embeddings().weight[tokens[-1]]
        embeds = torch.cat([embeds, (row + rows[step] if step < len(rows) else row)[None]])
    return tokens


def test_a_talker_waits_for_each_row_and_holds_no_place_meanwhile(checkpoint):
    async def main(stage):
        answer = start(stage, Chunk(embeds=PROMPT))
        chunks = [await anext(answer)]
        for row in ROWS:
            coming = asyncio.ensure_future(anext(answer))
            other = start(stage, Chunk(embeds=PROMPT), None)
            assert [chunk.token_ids[0] async for chunk in other] == reference([])
            assert not coming.done()
            answer.send(Chunk(data={"row": row}))
            chunks.append(await coming)
        answer.send(None)
        return chunks + [chunk async for chunk in answer]

    with talker(checkpoint) as stage:
        chunks = asyncio.run(main(stage))
    tokens = reference(ROWS)
    assert [chunk.token_ids[0] for chunk in chunks] == tokens != reference([])
    assert [chunk.data["frame"] for chunk in chunks[1:]] == [[t, t + 1] for t in tokens[:-1]]


def test_a_turn_that_a_stop_string_ends_is_not_answered_twice(checkpoint):
    (token,) = tiny.byte_tokenizer().encode("x")

    async def main(stage):
        answer = Call(stage, Chunk(text="a"), params={"max_tokens": STEPS, "stop": ["x"]})
        first = await answer.turn()
        answer.send(Chunk(text="b"), None)
        return first, [chunk async for chunk in answer]

    with loaded(Chat, checkpoint, plugin=CodeSpec("plugins:Says", {"token": token})) as stage:
        first, rest = asyncio.run(main(stage))
    assert (len(first), first[0].finish_reason, rest) == (1, "stop", [])


def test_a_plugin_gets_the_data_that_came_before_an_interruption(checkpoint, tmp_path):
    async def main(stage):
        answer = start(stage, Chunk(data={"tag": "kept"}, segment_end=True), Chunk(text="a"))
        await answer.interrupt(1)
        answer.send(Chunk(text="b"), None)
        return {chunk.data["tag"] async for chunk in answer if chunk.token_ids}

    plugin = CodeSpec("plugins:Probe", {"log": str(tmp_path / "log")})
    with loaded(Chat, checkpoint, plugin=plugin) as stage:
        stage.params = Chat.params | Probe.params
        assert asyncio.run(main(stage)) == {"kept"}


def test_waiting_for_input_that_has_ended_is_an_error(checkpoint):
    async def main(stage):
        return [chunk async for chunk in start(stage, Chunk(embeds=PROMPT), None)]

    with talker(checkpoint, never_ends=True) as stage, pytest.raises(MeshError) as caught:
        asyncio.run(main(stage))
    assert caught.value.code is StatusCode.FAILED_PRECONDITION


def test_watch_raises_when_the_torch_engine_has_stopped(checkpoint):
    with talker(checkpoint) as stage, pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(stage.watch(), 0.01))
    with pytest.raises(MeshError, match="the engine has stopped"):
        asyncio.run(stage.watch())


def test_the_plugin_class_needs_no_torch():
    code = "import sys; from stagemesh import ModelPlugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"plugin": CodeSpec("plugins:relay")}, "must subclass stagemesh.ModelPlugin"),
        ({"plugin": "plugins:Probe"}, "a key of the stage"),
        ({"hidden_layer": 1}, "only with `hidden_states: true`"),
        ({"hidden_states": True, "hidden_layer": 3}, "the model has 2 layers"),
        ({"max_num_seqs": 2}, "unknown argument 'max_num_seqs'"),
    ],
)
def test_what_the_torch_engine_refuses_at_load(checkpoint, args, reason):
    with pytest.raises(MeshError, match=reason):
        loaded(Chat, checkpoint, **args)


@vllm_on_cpu.needs_vllm
@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"plugin": CodeSpec("plugins:Talker")}, "defines on_input; use `engine: torch`"),
        ({"enforce_eagre": True}, "did you mean 'enforce_eager'"),
        ({"max_batch_size": 2, "max_num_seqs": 2}, "the same argument"),
        ({"worker_cls": "mine.Worker"}, "sets vLLM's 'worker_cls' itself"),
        ({"hidden_states": True, "pipeline_parallel_size": 2}, "cannot be used with a plugin"),
        ({"context_length": 513}, r"(?s)vLLM could not start: .*max_model_len \(513\)"),
        # This one comes from inside vLLM's own process.
        ({"hidden_states": True, "hidden_layer": 3}, "could not start: .* the model has 2 layers"),
    ],
)
def test_what_vllm_refuses_at_load(checkpoint, args, reason):
    with vllm_on_cpu.environment(), pytest.raises(MeshError, match=reason):
        loaded(Chat, checkpoint, **{"engine": "vllm"} | vllm_on_cpu.ARGS | args)


@vllm_on_cpu.needs_vllm
def test_vllm_spreads_over_the_stages_gpus_and_hooks_turn_prefix_caching_off():
    with vllm_on_cpu.environment():
        from stagemesh_services.engines.vllm.arguments import engine_arguments

    given = {"enable_prefix_caching": True, "gpu_memory_utilization": 0.4}
    plain = engine_arguments(given, {}, HookSettings(), gpus=2)
    assert plain.items() >= (given | {"tensor_parallel_size": 2}).items()
    assert "trust_remote_code" not in plain
    hooked = engine_arguments(given, {}, HookSettings(hidden_states=True), gpus=1)
    assert (hooked["enable_prefix_caching"], hooked["enforce_eager"]) == (False, True)


def test_without_vllm_its_extra_is_named(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(MeshError, match=r"pip install 'stagemesh\[vllm\]'"):
        loaded(Chat, checkpoint, **{"engine": "vllm"})


def test_unread_output_from_vllm_is_bounded():
    async def main():
        mailbox = channel.Mailbox()
        mailbox.max_buffer_mb = 1
        for at in range(5):
            mailbox.put(channel.pack(StepOutput(at, at + 1, {}, torch.zeros(600, 256))))
        assert [(await mailbox.get()).start for _ in range(2)] == [0, 1]
        await mailbox.get()

    with pytest.raises(MeshError) as caught:
        asyncio.run(main())
    assert caught.value.code is StatusCode.RESOURCE_EXHAUSTED
