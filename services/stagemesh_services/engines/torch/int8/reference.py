"""What a model gives in float32, without the memory for all of its weights in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

# Weights are widened this many at a time, which stay in a core's cache.
_AT_ONCE = 1 << 18


def widen(model: Any) -> None:
    """Makes all but its matrices float32, so that its states are float32 too."""
    for weight in model.parameters():
        if weight.dim() < 2:
            weight.data = weight.data.float()
    model.get_input_embeddings().register_forward_hook(lambda _, ids, rows: rows.float())


@torch.inference_mode()
def float32_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """For a model that has been widened. Its matrices are widened as they are used."""
    model.set_attn_implementation("eager")
    with _Widening():
        return model(input_ids=tokens, use_cache=False).logits


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), named: Any = None
    ) -> Any:
        return (_linear if function is linear else function)(*args, **named or {})


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    rows, parts = input.float(), weight.split(max(1, _AT_ONCE // weight.shape[1]))
    product = torch.cat([linear(rows, part.float()) for part in parts], -1)
    return product if bias is None else product + bias
