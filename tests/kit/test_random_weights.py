import pytest
import torch

import tiny
from stage_calls import loaded
from stagemesh import MeshError
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.chat.stage import Chat


@pytest.fixture(scope="module")
def without_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    tiny.causal_checkpoint(folder, "mixtral", num_local_experts=4, initializer_range=0.0)
    (folder / "model.safetensors").unlink()
    return str(folder)


def test_dummy_weights_are_repeatable_and_of_a_usual_size(without_weights):
    args = {"load_format": "dummy", "dtype": "bfloat16"}
    first, second = (Checkpoint(without_weights, "cpu", args).load() for _ in range(2))
    for weight, again in zip(first.parameters(), second.parameters(), strict=True):
        assert weight.dtype == torch.bfloat16 and weight.any() and weight.equal(again)
    assert 0.3 < first(torch.arange(8)[None]).logits.std() < 3


def test_a_chat_stage_needs_no_weights_only_when_told_so(without_weights):
    with loaded(Chat, without_weights, load_format="dummy", gpu_memory_utilization=0.5):
        pass
    with pytest.raises((MeshError, OSError), match="safetensors"):
        loaded(Chat, without_weights)
