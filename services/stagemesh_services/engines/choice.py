"""Which engine a stage gets. It needs no torch, so that `check` can ask too."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any


def wants_vllm(engine: Any, device: str) -> bool:
    return engine == "vllm" or (engine == "auto" and device != "cpu" and has_vllm())


def has_vllm() -> bool:
    return find_spec("vllm") is not None
