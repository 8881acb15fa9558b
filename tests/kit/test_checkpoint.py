"""A checkpoint in a folder, and the pipeline that serves it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from stagemesh import MeshError
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.kit import Checkpoint


@pytest.fixture
def folder(tmp_path):
    tiny.causal_checkpoint(tmp_path, chat_template=None)
    return tmp_path


def test_the_model_is_the_one_that_was_saved(folder):
    checkpoint = Checkpoint(str(folder), args={"dtype": "float32", "revision": "v1", "other": 1})
    torch.testing.assert_close(checkpoint.load().state_dict(), tiny.causal_model().state_dict())
    assert (checkpoint.folder, checkpoint.commit) == (folder, None)


def test_auto_dtype_yields_to_a_named_one(folder):
    for name, expected in (("auto", torch.float16), ("bfloat16", torch.bfloat16)):
        checkpoint = Checkpoint(str(folder), args={"dtype": name}, auto_dtype="float16")
        assert checkpoint.dtype == checkpoint.load().dtype == expected


def test_a_part_of_the_weights_is_read_from_every_shard(tmp_path):
    model = tiny.causal_model()
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    prefixes = ("lm_head.", "model.layers.1.")
    expected = {name: w for name, w in model.state_dict().items() if name.startswith(prefixes)}
    checkpoint = Checkpoint(str(tmp_path))
    torch.testing.assert_close(checkpoint.tensors(*prefixes, dtype=torch.float32), expected)
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(MeshError, match="lacks some of the files"):
        checkpoint.tensors(*prefixes)


def test_a_template_that_only_a_processor_would_find(folder):
    assert Checkpoint(str(folder)).tokenizer.chat_template is None
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    assert Checkpoint(str(folder)).tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_without_a_generation_config_the_config_gives_the_end_token(folder):
    (folder / "generation_config.json").unlink()
    assert Checkpoint(str(folder)).generation_config.eos_token_id == tiny.EOS


def test_what_is_not_the_checkpoint_that_was_asked_for(folder):
    with pytest.raises(MeshError, match="needs a `model`"):
        Checkpoint(None)
    with pytest.raises(MeshError, match="there is no folder"):
        Checkpoint(str(folder / "absent"))
    with pytest.raises(MeshError, match="model type 'llama', not 'whisper'"):
        Checkpoint(str(folder), model_type="whisper")


def test_a_missing_weight_is_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name: each.clone() for name, each in weights.items() if name != "model.norm.weight"}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(MeshError, match=r"lacks 1 of its weights, such as model\.norm"):
        Checkpoint(str(folder)).load()


def test_the_code_of_a_checkpoint_is_never_run(folder):
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "novel.py").write_text("raise SystemExit")
    checkpoint = Checkpoint(str(folder), model_type="novel")
    assert checkpoint.tensors("model.norm.") and checkpoint.tokenizer.eos_token_id == tiny.EOS
    with pytest.raises(MeshError, match="does not know the model type 'novel'"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("config", "name", "stages"),
    [
        ({"model_type": "whisper"}, "transcribe", 1),
        ({"model_type": "qwen3_omni_moe"}, "qwen3-omni", 3),
        ({"model_type": "qwen3_omni_moe", "enable_audio_output": True}, "qwen3-omni", 3),
        ({"model_type": "qwen3_omni_moe", "enable_audio_output": False}, "qwen3-omni-text", 1),
    ],
)
def test_the_config_chooses_the_pipeline(config, name, stages, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {"use_cache": False}))
    pipeline = load_pipeline(tmp_path)
    assert pipeline.name == name
    # The last is the detector.
    assert [stage.model for stage in pipeline.stages.values()] == [str(tmp_path)] * stages + [None]
    (tmp_path / "deploy.yaml").write_text("stages: [{stage_id: 0}]")
    assert list(load_pipeline(tmp_path / "deploy.yaml", model=tmp_path).stages) == [
        *pipeline.stages
    ]


def test_a_revision_goes_with_its_model(tmp_path):
    file = tmp_path / "pinned.yaml"
    file.write_text("stages: {chat: {uses: chat, model: org/a, revision: v1, output: text}}")
    assert load_pipeline(file, model="org/a").stages["chat"].revision == "v1"
    assert load_pipeline(file, model="org/b").stages["chat"].revision is None
