"""What vLLM is started with, and what it then chooses on GPUs that are only pretended here."""

import os
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import vllm_on_cpu
from stagemesh import MeshError

pytestmark = vllm_on_cpu.needs_vllm


@pytest.fixture(autouse=True)
def on_cpu():
    with vllm_on_cpu.environment():
        yield


@pytest.fixture
def flashinfer(monkeypatch, tmp_path):
    """Our module, on a machine that has FlashInfer and no CUDA toolkit. `tmp_path` may get one."""
    from stagemesh_services.engines.vllm import flashinfer

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    # Each is set first, so that it is restored afterwards.
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "")
    monkeypatch.delenv("VLLM_USE_FLASHINFER_SAMPLER")
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.delitem(sys.modules, "flashinfer")
    return flashinfer


def test_without_nvcc_neither_the_sampler_nor_blackwells_attention_is_flashinfers(
    flashinfer, monkeypatch
):
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", ModuleType("kernels"))
    from vllm.platforms.cuda import CudaPlatformBase, DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig
    from vllm.v1.sample.ops import topk_topp_sampler

    flashinfer.hide_if_unusable()
    wanted = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
    valid, refused = CudaPlatformBase.get_valid_backends(DeviceCapability(10, 0), wanted)
    assert "TRITON_ATTN" in [each.backend.name for each in valid]
    (reason,) = next(why for each, (_, why) in refused.items() if each.name == "FLASHINFER")
    assert "import of flashinfer halted" in reason
    gpu = SimpleNamespace(is_cuda=lambda: True)
    monkeypatch.setattr(topk_topp_sampler, "current_platform", gpu)
    assert not topk_topp_sampler.flashinfer_sampler_supported()


def test_flashinfer_is_refused_without_nvcc_and_left_alone_with_it(flashinfer, tmp_path):
    with pytest.raises(MeshError, match="`attention_backend: FLASHINFER` needs FlashInfer, with"):
        flashinfer.refuse_if_asked_for({"attention_backend": "FLASHINFER"})
    (tmp_path / "bin").mkdir()
    for program in ("nvcc", "ninja"):
        (tmp_path / "bin" / program).touch(0o755)
    flashinfer.refuse_if_asked_for({"attention_backend": "FLASHINFER"})
    flashinfer.hide_if_unusable()
    assert "flashinfer" not in sys.modules and "VLLM_USE_FLASHINFER_SAMPLER" not in os.environ
