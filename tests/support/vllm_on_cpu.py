"""What it takes to run the real vLLM on a CPU."""

import contextlib
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

KERNELS = str(Path(__file__).parent / "vllm_cpu")
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # The second runner needs Triton, and so a GPU.
}
# For a stage's `args`.
ARGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_mib": 256,
    # Otherwise it refuses to start unless nearly all of the machine's memory is free.
    "gpu_memory_utilization": 0.05,
}

needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")
ENGINES = ["torch", pytest.param("vllm", marks=needs_vllm)]


@contextlib.contextmanager
def environment():
    """Holds for this process, if it has not imported vLLM yet, and for those that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", KERNELS, prepend=os.pathsep)
        # Or each of vLLM's processes would compile thousands of modules anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.syspath_prepend(KERNELS)
        yield
