"""Whether the installed torch can use the GPU that the driver offers."""

from __future__ import annotations

import inspect
import logging
import os
import re
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from stagemesh.errors import invalid

log = logging.getLogger(__name__)

_AT_THE_TOP = re.compile(r"^(import|from) torch\b", re.MULTILINE)
_INSIDE = re.compile(r"^\s+(import|from) torch\b", re.MULTILINE)


def usable_device(stage: Any, needs_gpu: bool) -> str:
    """For the code of a stage that was placed on a GPU: "cuda", or "cpu" after a warning."""
    if not _computes_with_torch(stage) or not (fault := _torch_fault()):
        return "cuda"
    if needs_gpu:
        raise invalid(f"it needs its GPU, but {fault}")
    warn_of_cpu(fault)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return "cpu"


def warn_of_cpu(fault: str) -> None:
    log.warning("running on the CPU, not on a GPU (`devices: cpu` silences this): %s", fault)


def warn_of_idle_torch() -> None:
    """For a stage that has loaded on a GPU. A library may have brought torch, or may not use it."""
    if "torch" in sys.modules and (fault := _torch_fault()):
        log.warning("whatever this stage does with torch runs on the CPU: %s", fault)


def _computes_with_torch(stage: Any) -> bool:
    """A stage on another framework may sit beside a torch for CPUs, and must not fail for it."""
    args = getattr(stage, "args", None)
    has_checkpoint = isinstance(args, dict) and {"dtype", "load_format"} <= args.keys()
    if has_checkpoint or getattr(stage, "tensors", None) == "torch":
        return True
    for owner in getattr(stage, "__mro__", [stage]):
        with suppress(OSError, TypeError):  # It has no source.
            module = inspect.getsource(inspect.getmodule(owner) or owner)
            if _AT_THE_TOP.search(module) or _INSIDE.search(inspect.getsource(owner)):
                return True
    return False


def _torch_fault() -> str:
    if not find_spec("torch"):
        return ""
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built for CPUs only; install a build for CUDA"
    # Not `is_available`: once vLLM is imported that asks NVML, which counts the GPUs of a driver
    # of any age. This starts the runtime, and leaves the allocator for the stage to set up.
    with warnings.catch_warnings(action="ignore"):
        if torch._C._cuda_getDeviceCount():
            return ""
    try:
        torch.cuda.init()  # for its error
    except (RuntimeError, AssertionError) as error:
        build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
        return f"{build} cannot use the GPU: {' '.join(str(error).split())}"
    return ""
