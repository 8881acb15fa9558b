"""A diffusers checkpoint picks its pipeline, its memory and its image, with no stage imported."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from stagemesh.pipeline.load import load_pipeline
from stagemesh.pipeline.placement.gpu_memory import Tenant
from stagemesh.pipeline.placement.machine import Card
from stagemesh.pipeline.placement.shares import divide
from stagemesh.pipeline.placement.weights import weights_of
from stagemesh_coordinator.deploy.plan import extra

TENSORS = {
    "text_encoder/model.safetensors": {"a": 10},
    "transformer/diffusion_pytorch_model.safetensors": {"a": 200},
    "transformer/diffusion_pytorch_model.fp16.safetensors": {"a": 200},
    "transformer_2/diffusion_pytorch_model.bf16.safetensors": {"a": 100},
    "vae/diffusion_pytorch_model.safetensors": {"decoder.a": 3, "encoder.a": 4},
}


def checkpoint(folder, name="WanPipeline"):
    index = {"_class_name": name, "tokenizer": ["transformers", "T5Tokenizer"], "off": [None, None]}
    for path, sizes in TENSORS.items():
        index[(folder / path).parent.name] = ["diffusers", "Model"]
        (folder / path).parent.mkdir(exist_ok=True)
        save_file({key: np.zeros(size, np.float32) for key, size in sizes.items()}, folder / path)
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize(
    ("name", "pipeline"),
    [
        ("ZImagePipeline", "diffusion"),
        ("QwenImageEditPlusPipeline", "diffusion"),
        ("WanPipeline", "diffusion-video"),
        ("StableDiffusionXLPipeline", "diffusion-whole"),
        ("Kandinsky5T2VPipeline", "diffusion-whole-video"),
        ("CogVideoXPipeline", "diffusion-whole-video"),
        ("WanImageToVideoPipeline", "diffusion-whole-video"),
    ],
)
def test_the_class_picks_the_pipeline(tmp_path, name, pipeline):
    loaded = load_pipeline(checkpoint(tmp_path, name))
    assert loaded.name == pipeline
    assert {(s.model, extra(loaded, s)) for s in loaded.stages.values()} == {
        (str(tmp_path), "diffusion")
    }
    (tmp_path / "config.json").write_text("{}")  # as some have, to count downloads
    assert load_pipeline(tmp_path).name == pipeline


def test_each_stage_is_planned_by_its_own_parts(tmp_path):
    def sizes(name):
        pipeline = load_pipeline(name, model=tmp_path)
        found = (weights_of(pipeline, stage) for stage in pipeline.stages.values())
        return [each and each.size for each in found]

    checkpoint(tmp_path)
    assert (sizes("diffusion-video"), sizes("diffusion-whole")) == ([20, 600, 6], [634])
    (tmp_path / "transformer_2/diffusion_pytorch_model.bf16.safetensors").unlink()
    assert (sizes("diffusion-video"), sizes("diffusion-whole")) == ([20, None, 6], [None])


def test_vllm_leaves_room_for_the_passes(tmp_path):
    chat = "stages.chat={uses: chat, model: org/unknown, engine: vllm, output: text}"
    pipeline = load_pipeline(checkpoint(tmp_path), [chat])
    replicas = [(Tenant(pipeline, name), [0]) for name in pipeline.stages]
    *others, share = divide(replicas, lambda gpu: Card(total=100 * 2**30, free=100 * 2**30))
    # Less 2 GiB for each of the three, 6 for their passes, and 1 for vLLM's context.
    assert others == [None] * 3 and share == pytest.approx(0.87, abs=0.0015)


def test_a_missing_extra_is_named():
    program = (
        "import sys; sys.modules['diffusers'] = None\n"
        "from stagemesh.pipeline.importing import import_target\n"
        "import_target('diffusion_encoder', None)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs the package diffusers: pip install 'stagemesh[diffusion]'" in done.stderr


def test_telemetry_is_off_before_diffusers_is_imported(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
    program = (
        "import sys, stagemesh_services.models.diffusion\n"
        "from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY as is_off\n"
        "assert is_off and 'diffusers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
