"""Where the engines' suite runs vLLM: on the CPU, or with STAGEMESH_TEST_VLLM=gpu on a GPU."""

import contextlib
import os

import pytest

import vllm_on_cpu
from meshes import background

ON_GPU = os.environ.get("STAGEMESH_TEST_VLLM") == "gpu"
# For a stage's `devices`, and for a `Checkpoint`.
DEVICES, DEVICE = ("0", "cuda") if ON_GPU else ("cpu", "cpu")
# Nothing here calls a compiled kernel of vLLM's, or torch.compile.
GPU_ARGS = {
    "dtype": "float32",
    "compilation_config": {
        "mode": 0,
        "custom_ops": ["none"],
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 2],
    },
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    # It would compile many more of Triton's kernels than the tests use.
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_mib": 256,
    "gpu_memory_utilization": 0.03,
}
ARGS = GPU_ARGS if ON_GPU else vllm_on_cpu.ARGS
GPU_ENVIRONMENT = {
    "TRITON_F32_DEFAULT": "ieee",  # With tf32, near ties go the other way.
    "TORCHDYNAMO_DISABLE": "1",
}


@contextlib.contextmanager
def _gpu_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in GPU_ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


environment = _gpu_environment if ON_GPU else vllm_on_cpu.environment


def apart(path, stage, address):
    """Runs a stage that has an `address`. A launch would load those on a GPU one after another."""
    return background("stage", path, stage, "--listen", address, "--http", "127.0.0.1:0")
