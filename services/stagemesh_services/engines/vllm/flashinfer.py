"""Keeps vLLM away from FlashInfer on a machine where its kernels cannot be built.

FlashInfer compiles each at its first use. vLLM picks its sampler, and on Blackwell its attention,
without asking whether that will work.
"""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from shutil import which
from typing import Any

from vllm.utils.flashinfer import _flashinfer_nvcc_path

from stagemesh.errors import invalid

_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


def is_usable() -> bool:
    can_build = _flashinfer_nvcc_path() and which("ninja")
    return bool(find_spec("flashinfer") and (can_build or find_spec("flashinfer_jit_cache")))


def refuse_if_asked_for(arguments: dict[str, Any]) -> None:
    backend = arguments.get("attention_backend") or ""
    asked = [f"attention_backend: {backend}"] * ("FLASHINFER" in str(backend).upper())
    asked += [f"{_SAMPLER}=1"] * (os.environ.get(_SAMPLER, "0") != "0")
    if asked and not is_usable():
        raise invalid(
            f"`{asked[0]}` needs FlashInfer, with nvcc and ninja on the PATH or with its "
            "compiled kernels, which `vllm download-kernels` installs"
        )


def hide_if_unusable() -> None:
    """In vLLM's worker. It passes over a back end that it cannot import, and takes its next."""
    if not is_usable():
        os.environ[_SAMPLER] = "0"
        modules: dict[str, Any] = sys.modules
        modules["flashinfer"] = None
