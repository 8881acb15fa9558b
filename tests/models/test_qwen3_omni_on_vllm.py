"""Qwen3-Omni's thinker on the real vLLM, against the same stage on the torch engine."""

import asyncio
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from examples import tiny_qwen3_omni
from safetensors.torch import load_file, save_file
from test_qwen3_omni import PROMPTS, TALK, THINK, codes_of, picture

import vllm_kit
import vllm_on_cpu
from stage_calls import Call, call, ids_of, loaded
from stagemesh import Chunk, MeshError
from stagemesh.pipeline.spec import CodeSpec
from stagemesh_services.models.qwen3_omni.talker import Talker
from stagemesh_services.models.qwen3_omni.thinker import Thinker

pytestmark = [vllm_on_cpu.needs_vllm, pytest.mark.timeout(900)]

# vLLM's kernels need a wider model and wider heads. Each is a size of the example's, tiny and full.
WIDER = {"48 2048": 64, "16 128": 64, "[4, 2, 2] [24, 20, 20]": [12, 10, 10]}
TOLERANCE = 2e-3 if vllm_kit.ON_GPU else 3e-4
# Prompts are cut in the middle of pictures and sounds.
ARGS = {"dtype": "float32", "prefill_tokens": 16, "max_batch_size": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def widened(size, tokenizer, config=tiny_qwen3_omni._config):
        return config(lambda tiny, full: WIDER.get(f"{tiny} {full}", tiny), tokenizer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny_qwen3_omni, "_config", widened)
        return tiny_qwen3_omni.write_checkpoint(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def stages(folder):
    args = vllm_kit.ARGS | ARGS | {"engine": "vllm", "plugin": CodeSpec("plugins:Faulty")}
    args |= {"gpu_memory_utilization": 0.15} if vllm_kit.ON_GPU else {"tensor_parallel_size": 2}
    torch.backends.cudnn.allow_tf32 = False
    with ExitStack() as stack:
        stack.enter_context(vllm_kit.environment())
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("TORCHDYNAMO_DISABLE", "1")
        yield SimpleNamespace(
            run=stack.enter_context(asyncio.Runner()).run,
            vllm=stack.enter_context(loaded(Thinker, folder, vllm_kit.DEVICE, **args)),
            plain=stack.enter_context(loaded(Thinker, folder, **ARGS)),
            talker=stack.enter_context(loaded(Talker, folder, **ARGS)),
        )


async def think(stage, prompts):
    return await asyncio.gather(*(call(stage, each, ["next"], **THINK) for each in prompts))


def for_talker(chunks):
    """The rows of the reply's tokens, and the tensors that come with the first."""
    tensors = {"embeds": np.concatenate([c.embeds for c in chunks if c.embeds is not None])}
    return tensors | {n: v for c in chunks for n, v in c.data.items() if isinstance(v, np.ndarray)}


def assert_same(got, wanted):
    assert ids_of(got) == ids_of(wanted) != []
    got, wanted = for_talker(got), for_talker(wanted)
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=TOLERANCE, err_msg=name)


def test_text_speech_and_pictures_give_the_same_tokens_rows_and_codes(stages):
    assert type(stages.vllm._chat.model._engine).__name__ == "VllmEngine"
    got, wanted = (stages.run(think(each, PROMPTS)) for each in (stages.vllm, stages.plain))
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)
        first, second = (codes_of(stages.run(call(stages.talker, each, **TALK))) for each in pair)
        assert first == second != []
    assert [len(for_talker(each)["user_media"]) > 0 for each in got] == [0, 0, 1, 1, 1]


def test_a_later_turn_sees_the_picture_of_an_earlier_one(stages):
    turns = [picture(160, 96), Chunk(text="Look", segment_end=True), Chunk(text="And now?")]
    (got,), (wanted,) = (stages.run(think(each, [turns])) for each in (stages.vllm, stages.plain))
    assert_same(got, wanted)
    assert sum(bool(chunk.finish_reason) for chunk in got) == 2


def test_a_request_that_fails_leaves_its_neighbour_its_own_positions(stages):
    async def main():
        chunk, params = Chunk(text="Hi", data={"fail_beside_others": True}), {"ignore_eos": True}
        failing = aiter(Call(stages.vllm, chunk, None, params=params | {"max_tokens": 1000}))
        await anext(failing)
        (spared,) = await think(stages.vllm, PROMPTS[3:4])
        with pytest.raises(MeshError, match="asked to fail"):
            _ = [chunk async for chunk in failing]
        return spared

    assert_same(stages.run(main()), *stages.run(think(stages.plain, PROMPTS[3:4])))


def test_a_checkpoint_whose_encoders_are_quantized_is_refused(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    name = "thinker.visual.blocks.0.attn.qkv.weight_scale"
    save_file(load_file(file) | {name: torch.ones(1)}, file)
    with pytest.raises(MeshError, match=f"has {name}; .* not quantized"):
        loaded(Thinker, file.parent, engine="vllm")
