"""What vLLM is started with, and what it then chooses on GPUs that are only pretended here."""

import os
import re
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import yaml

import tiny
import vllm_on_cpu
from paths import ROOT
from stagemesh import MeshError
from stagemesh.params import resolve
from stagemesh_services.kit import Checkpoint, LanguageModel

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


def test_vllms_worker_hides_flashinfer_as_it_is_imported(flashinfer):
    code = "import sys, stagemesh_services.engines.vllm.worker; print(sys.modules['flashinfer'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout.split()[-1:] == ["None"], done.stderr


def test_flashinfer_is_refused_without_nvcc_and_left_alone_with_it(flashinfer, tmp_path):
    with pytest.raises(MeshError, match="`attention_backend: FLASHINFER` needs FlashInfer, with"):
        flashinfer.refuse_if_asked_for({"attention_backend": "FLASHINFER"})
    (tmp_path / "bin").mkdir()
    for program in ("nvcc", "ninja"):
        (tmp_path / "bin" / program).touch(0o755)
    flashinfer.refuse_if_asked_for({"attention_backend": "FLASHINFER"})
    flashinfer.hide_if_unusable()
    assert "flashinfer" not in sys.modules and "VLLM_USE_FLASHINFER_SAMPLER" not in os.environ


def test_an_h100_gets_the_batch_sizes_of_vllm_serve(tmp_path, monkeypatch):
    from vllm.engine import arg_utils

    from stagemesh_services.engines.vllm.start import engine_config

    h100 = SimpleNamespace(
        get_device_total_memory=lambda: 80 << 30,
        get_device_name=lambda: "NVIDIA H100",
        is_tpu=lambda: False,
        is_cpu=lambda: False,
    )
    with monkeypatch.context() as patch:
        patch.setattr(arg_utils, "current_platform", h100)
        defaults = arg_utils.EngineArgs.get_batch_defaults(1)
    monkeypatch.setattr(arg_utils.EngineArgs, "get_batch_defaults", lambda *_: defaults)
    args = arg_utils.AsyncEngineArgs(tiny.causal_checkpoint(tmp_path), skip_tokenizer_init=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ))  # vLLM sets some for its processes.
        sizes = engine_config(args).scheduler_config
    assert (sizes.max_num_seqs, sizes.max_num_batched_tokens) == (1024, 8192)


@pytest.mark.parametrize(
    ("given", "held", "gib"),
    [
        ({"gpu_memory_utilization": 0.25}, 0, 20),
        ({"gpu_memory_utilization": 0.25, "kv_cache_memory_bytes": 1 << 30}, 0, 20),
        ({"gpu_memory_utilization": 0.3}, 0.05, 20),
        ({"kv_cache_memory_bytes": 1 << 30}, 0, 0.8),
    ],
)
def test_vllm_starts_on_a_card_that_others_use(given, held, gib):
    from vllm.config import CacheConfig
    from vllm.v1.worker.utils import request_memory

    from stagemesh_services.engines.vllm.arguments import with_share

    card = SimpleNamespace(total_memory=80 << 30, free_memory=21 << 30, device_="cuda:0")
    assert request_memory(card, CacheConfig(**with_share(given, held))) == pytest.approx(
        gib * 2**30
    )
    with pytest.raises(ValueError, match="Free memory"):
        request_memory(card, CacheConfig(**with_share({}, held)))
    with pytest.raises(MeshError, match=r"is 0\.25, but the stage has 0\.300 of its GPU"):
        with_share({"gpu_memory_utilization": 0.25}, 0.3)


def test_a_vllm_for_cpus_does_not_serve_a_stage_that_has_a_gpu(tmp_path):
    args = resolve(LanguageModel.args, {"engine": "vllm", "dtype": "float32"})
    with pytest.raises(MeshError, match="this vLLM runs on a CPU, and the stage has a GPU"):
        LanguageModel(Checkpoint(tiny.causal_checkpoint(tmp_path), "cuda", args), args)


@pytest.mark.models
def test_the_model_in_the_docs_example_divides_among_its_gpus():
    section = (ROOT / "docs/models/chat.md").read_text().partition("## The vLLM engine")[2]
    (stage,) = yaml.safe_load(re.search(r"(?s)```yaml(.*?)```", section)[1])["stages"].values()
    gpus = len(stage["devices"].split(","))
    assert gpus > 1 and Checkpoint(stage["model"]).config.num_attention_heads % gpus == 0
