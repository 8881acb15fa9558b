"""A Llama with no causal mask, run on rows that are packed end to end."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagemesh_services.kit import graphed
from stagemesh_services.models.dynin.config import PREFIX, Config
from stagemesh_services.models.dynin.files import Weights, check_shapes

log = logging.getLogger(__name__)

# Not cuDNN's, which compiles a plan for every new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# With more tokens than this, the GPU takes longer to run the kernels than Python to launch them.
_GRAPH_TOKENS = 1024

Ids = NDArray[np.int64]
_Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Row:
    """One sequence without its padding, and the logits that are wanted of it."""

    ids: Ids
    positions: Ids
    wanted: Ids  # indices into `ids`
    classes: tuple[range, ...] | None  # None is the whole vocabulary


class _Block(NamedTuple):
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    out: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


class Backbone:
    """The network. It empties `weights` as it fuses them, so they are never in memory twice."""

    def __init__(self, config: Config, weights: Weights) -> None:
        check_shapes("the backbone", weights, config.shapes())

        def take(*names: str) -> torch.Tensor:
            parts = [weights.pop(f"{PREFIX}{name}.weight") for name in names]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        groups = "attn_norm", "q_proj k_proj v_proj", "attn_out", "ff_norm", "ff_proj up_proj"
        self._blocks = [
            _Block(
                *(
                    take(*(f"blocks.{n}.{name}" for name in group.split()))
                    for group in (*groups, "ff_out")
                )
            )
            for n in range(config.layers)
        ]
        self._config = config
        self._embeddings, self._final_norm = take("wte"), take("ln_f")
        self._heads: dict[tuple[range, ...] | None, torch.Tensor] = {None: take("ff_out")}
        self.device = self._embeddings.device
        exponents = torch.arange(0, config.head_width, 2, dtype=torch.float32) / config.head_width
        self._frequencies = (1.0 / config.rope_theta**exponents).to(self.device)
        self._rotate, self._gate = _elementwise(self.device)
        # A request runs the very same shape at every step, so nothing is padded.
        self._graphed = graphed(self._trunk, self.device)

    @torch.inference_mode()
    def hidden(self, rows: Sequence[Row]) -> Sequence[torch.Tensor]:
        """One forward pass. For each row, the final states of its wanted slots."""
        lengths = tuple(len(row.ids) for row in rows)
        total, starts = sum(lengths), np.cumsum((0, *lengths[:-1]))
        parts = [row.ids for row in rows] + [row.positions for row in rows]
        parts += [row.wanted + start for row, start in zip(rows, starts, strict=True)]
        packed = torch.from_numpy(np.concatenate(parts)).to(self.device)
        tokens, wanted = packed[: 2 * total].view(2, total), packed[2 * total :]
        trunk = self._graphed if total <= _GRAPH_TOKENS else self._trunk
        states, attended = trunk(tokens, lengths)
        # No slot looks at another after the last attention, so the rest are dropped there.
        states = self._feed(self._blocks[-1], states[wanted], attended[wanted])
        return self._norm(states, self._final_norm).split([len(row.wanted) for row in rows])

    @torch.inference_mode()
    def logits(self, row: Row, hidden: torch.Tensor) -> torch.Tensor:
        if row.classes is not None and row.classes not in self._heads:
            parts = [self._heads[None][each.start : each.stop] for each in row.classes]
            self._heads[row.classes] = torch.cat(parts)
        return F.linear(hidden, self._heads[row.classes])

    def _trunk(self, tokens: torch.Tensor, lengths: tuple[int, ...]) -> _Pair:
        """Everything up to the last attention: the states that enter it, and what it returns."""
        ids, positions = tokens
        angles = positions[:, None].float() * self._frequencies
        rotation = angles.cos(), angles.sin()
        states = F.embedding(ids, self._embeddings)
        with sdpa_kernel(_ATTENTION):
            for block in self._blocks[:-1]:
                states = self._feed(block, states, self._attend(block, states, rotation, lengths))
            return states, self._attend(self._blocks[-1], states, rotation, lengths)

    def _attend(
        self, block: _Block, states: torch.Tensor, rotation: _Pair, lengths: tuple[int, ...]
    ) -> torch.Tensor:
        heads, kv_heads = self._config.heads, self._config.kv_heads
        qkv = F.linear(self._norm(states, block.attention_norm), block.qkv)
        self._rotate(qkv, *rotation, heads + kv_heads)
        by_head = qkv.view(1, len(qkv), heads + 2 * kv_heads, -1).transpose(1, 2)
        attended = []
        for row in by_head.split(list(lengths), dim=2):
            q, k, v = row.split([heads, kv_heads, kv_heads], dim=1)
            mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=heads != kv_heads)
            attended.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(attended) if len(attended) > 1 else attended[0]

    def _feed(self, block: _Block, states: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        # The matrix products add the residual themselves, in place.
        states.addmm_(attended, block.out.T)
        inner = self._gate(F.linear(self._norm(states, block.mlp_norm), block.gate_up))
        return states.addmm_(inner, block.down.T)

    def _norm(self, states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(states, weight.shape, weight, self._config.norm_eps)


def rotate(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, heads: int) -> None:
    """RoPE on the first `heads` heads of each row, in place."""
    pairs = qkv.view(len(qkv), -1, 2, cos.shape[1])[:, :heads]
    a, b = pairs.float().unbind(2)
    cos, sin = cos[:, None], sin[:, None]
    pairs.copy_(torch.stack((a * cos - b * sin, b * cos + a * sin), 2))


def gate(both: torch.Tensor) -> torch.Tensor:
    a, b = both.chunk(2, dim=1)
    return F.silu(a) * b


def _elementwise(device: torch.device) -> tuple[Callable[..., None], Callable[..., torch.Tensor]]:
    if device.type == "cuda":
        try:
            from stagemesh_services.models.dynin import kernels

            kernels.gate(torch.ones(1, 32, device=device))
            return kernels.rotate, kernels.gate
        except Exception as error:  # Triton needs a C compiler, which a slim image lacks.
            log.warning("Triton does not work here, so steps will be slower: %s", error)
    return rotate, gate
