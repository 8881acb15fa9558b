"""Carries a family's own plugins, and their requests, from the stage to vLLM's workers."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from stagemesh_services.engines.vllm.channel import pack, unpack


class _Pickler(pickle.Pickler):
    kinds: tuple[type, ...]

    def reducer_override(self, value: Any) -> Any:
        """torch's own would take a view's whole storage, and put it on one GPU for every rank."""
        if isinstance(value, torch.Tensor):
            return unpack, (pack(value.detach().cpu()),)
        return (unpack, (pack(value),)) if isinstance(value, self.kinds) else NotImplemented


def dumps(value: Any, *as_tensors: type) -> bytes:
    """For `pickle.loads`, which gives tensors, and values of those types, as torch's on the CPU."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.kinds = as_tensors
    pickler.dump(value)
    return file.getvalue()
