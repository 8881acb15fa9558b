import pytest
import torch

import tiny
from stagemesh_services.kit.checkpoint import load_format, load_model
from stagemesh_services.models.chat import Chat


@pytest.fixture(scope="module")
def without_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    tiny.causal_checkpoint(folder, "mixtral", num_local_experts=4, initializer_range=0.0)
    (folder / "model.safetensors").unlink()
    return str(folder)


def test_dummy_weights_are_repeatable_and_of_a_usual_size(without_weights):
    with load_format("dummy", "cpu"):
        first, second = (load_model(without_weights, torch.bfloat16) for _ in range(2))
    for weight, again in zip(first.parameters(), second.parameters(), strict=True):
        assert weight.dtype == torch.bfloat16 and weight.any() and weight.equal(again)
    assert 0.3 < first(torch.arange(8)[None]).logits.std() < 3


def test_a_chat_stage_needs_no_weights_only_when_told_so(without_weights):
    Chat(without_weights, "cpu", {"load_format": "dummy", "gpu_memory_utilization": 0.5}).close()
    with pytest.raises(OSError, match="safetensors"):
        Chat(without_weights, "cpu", {})
