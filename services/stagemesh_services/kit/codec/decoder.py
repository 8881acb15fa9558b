"""A decoder in the layout of transformers' code2wav, for a flat list of frames and their `Past`.

Tensors are `[frames, steps, channels]`, where `steps` is how many a frame has at that depth.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagemesh_services.kit.codec.snake import Snake
from stagemesh_services.kit.kernels import kernels_for
from stagemesh_services.kit.past import Past

# Not cuDNN's, which builds a plan for each shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Tensor cores take channels in eights.
_FEWEST_CHANNELS = 8


class CodecDecoder:
    """Gives `frame_samples` for each frame. A stream's first `held_samples` mean nothing.

    `embed` makes the transformer's rows from the codes, and `widen` may follow the transformer.

    A block's transposed convolution may trim its first output. Here every frame keeps its size, so
    those steps remain as unreal ones, which later convolutions see as zeros.
    """

    def __init__(
        self,
        model: Any,
        embed: Callable[[torch.Tensor, Past], torch.Tensor],
        widen: Callable[[torch.Tensor], torch.Tensor] = lambda rows: rows,
    ) -> None:
        config, self._embed, self._widen = model.config, embed, widen
        self._transformer = _Transformer(model.pre_transformer)
        self._upsamplers = [_Upsampler(*pair) for pair in model.upsample]
        first, *blocks, last_snake, last = model.decoder
        self._first = _Convolution(first.conv.weight)
        # From here on, a layer's bias is left for the next snake to add.
        bias, unreal = first.conv.bias.float(), 0
        self._blocks: list[tuple[_Convolution, int, list[_Unit]]] = []
        for block, rate in zip(blocks, config.upsample_rates, strict=True):
            snake, transposed, *modules = block.block
            spread = _Convolution(_by_blocks(transposed.conv.weight, rate), Snake(snake, bias))
            bias, unreal = transposed.conv.bias.float(), unreal * rate + transposed.left_pad
            units = []
            for module in modules:
                units.append(_Unit(module, bias, unreal))
                bias = bias + module.conv2.conv.bias
            self._blocks.append((spread, rate, units))
        weight = F.pad(last.conv.weight, (0, 0, 0, 0, 0, _FEWEST_CHANNELS - 1))
        self._last = _Convolution(weight, Snake(last_snake, bias, unreal))
        self._last_bias = last.conv.bias.float()
        self.frame_samples = prod([*config.upsample_rates, *config.upsampling_ratios])
        self.held_samples = unreal

    def __call__(self, codes: torch.Tensor, past: Past) -> torch.Tensor:
        x = self._widen(self._transformer(self._embed(codes, past), past))[:, None]
        for upsampler in self._upsamplers:
            x = upsampler(x, past)
        x = self._first(x, past)
        for spread, rate, units in self._blocks:
            x = spread(x, past).view(len(x), x.shape[1] * rate, -1)
            for unit in units:
                unit.add_to(x, past)
        return self._last(x, past)[:, :, 0] + self._last_bias


class _Transformer:
    def __init__(self, model: Any) -> None:
        self._layers = [_Layer(layer) for layer in model.layers]
        self._norm, self._window = model.norm, model.config.sliding_window
        frequencies = model.rotary_emb.inv_freq.float()
        # The first half turns the other way, which gives its sines their minus sign.
        self._frequencies = torch.stack([-frequencies, frequencies])
        self._scaling = model.rotary_emb.attention_scaling
        self._distances = torch.arange(self._window - 1, -1, -1, device=frequencies.device)

    def __call__(self, x: torch.Tensor, past: Past) -> torch.Tensor:
        positions = past.positions[:, None, None, None]
        angles = positions * self._frequencies
        cos, sin = (torch.stack([angles.cos(), angles.sin()]) * self._scaling).to(x.dtype)
        mask = x.new_zeros(len(x), 1, 1, self._window)
        mask.masked_fill_(positions < self._distances, -torch.inf)
        with sdpa_kernel(_ATTENTION):
            for layer in self._layers:
                layer.add_to(x, past, cos, sin, mask)
        return _normed(x, self._norm)


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._norms = layer.input_layernorm, layer.post_attention_layernorm
        self._qkv = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = _Residual(attention.o_proj, layer.self_attn_layer_scale.scale)
        self._gate_up, self._activation = _joined(mlp.gate_proj, mlp.up_proj), mlp.act_fn
        self._down = _Residual(mlp.down_proj, layer.mlp_layer_scale.scale)
        self._width, self._heads = attention.head_dim, attention.config.num_attention_heads
        self._kv_heads = attention.config.num_key_value_heads

    def add_to(
        self, x: torch.Tensor, past: Past, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor
    ) -> None:
        qkv = F.linear(_normed(x, self._norms[0]), *self._qkv).view(len(x), -1, self._width)
        halves = qkv[:, : -self._kv_heads].unflatten(2, (2, -1))
        swapped = halves.flip(2)
        halves.mul_(cos).addcmul_(swapped, sin)
        window = past(qkv[:, self._heads :], mask.shape[3] - 1, own=True)
        keys, values = window.transpose(1, 2).chunk(2, dim=1)
        # The heads that share a key are that key's queries.
        queries = qkv[:, : self._heads].unflatten(1, (self._kv_heads, -1))
        attended = F.scaled_dot_product_attention(queries, keys, values, mask)
        self._out.add_to(x, attended.flatten(1))
        gate, up = F.linear(_normed(x, self._norms[1]), *self._gate_up).chunk(2, dim=1)
        self._down.add_to(x, self._activation(gate).mul_(up))


class _Upsampler:
    """A transposed convolution whose outputs do not overlap, and a ConvNeXt block."""

    def __init__(self, transposed: Any, block: Any) -> None:
        weight, depthwise = transposed.conv.weight, block.dwconv.conv
        rate = weight.shape[2]
        self._spread = _by_blocks(weight, rate)[:, :, 0], transposed.conv.bias.repeat(rate)
        self._mix = _Convolution(depthwise.weight, bias=depthwise.bias)
        self._norm, self._up = block.norm, block.pwconv1
        self._down = _Residual(block.pwconv2, block.gamma)

    def __call__(self, x: torch.Tensor, past: Past) -> torch.Tensor:
        x = F.linear(x, *self._spread).view(len(x), -1, x.shape[2])
        self._down.add_to(x, F.gelu(self._up(self._norm(self._mix(x, past)))))
        return x


class _Unit:
    """A residual unit, without its last bias."""

    def __init__(self, unit: Any, bias: torch.Tensor, unreal: int) -> None:
        wide = unit.conv1.conv
        self._wide = _Convolution(wide.weight, Snake(unit.act1, bias, unreal), wide.dilation[0])
        self._snake, self._narrow = Snake(unit.act2, wide.bias), unit.conv2.conv.weight[:, :, 0].T

    def add_to(self, x: torch.Tensor, past: Past) -> None:
        hidden = self._wide(x, past)
        self._snake(hidden, past.positions, hidden)
        x.view(-1, x.shape[2]).addmm_(hidden.flatten(0, 1), self._narrow)


class _Convolution:
    """A causal one, after `snake` if there is one. It remembers only the steps that it reaches."""

    def __init__(
        self,
        weight: torch.Tensor,
        snake: Snake | None = None,
        dilation: int = 1,
        bias: torch.Tensor | None = None,
    ) -> None:
        # As a picture of one row, since conv1d would copy its input to put the channels first.
        self._weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        self._snake, self._dilation, self._bias = snake, dilation, bias
        self._kernels = kernels_for(f"{__package__}.decoder_kernels", weight.device)
        self._reach = (weight.shape[2] - 1) * dilation

    def __call__(self, x: torch.Tensor, past: Past) -> torch.Tensor:
        (frames, steps, channels), reach = x.shape, self._reach
        padded = x.new_empty(frames, reach + steps, channels)
        own = padded[:, reach:]
        if self._snake:
            self._snake(x, past.positions, own)
        else:
            own.copy_(x)
        padded[:, :reach] = past(own[:, -reach:], -(-reach // steps)).flatten(1, 2)[:, -reach:]
        groups = channels // self._weight.shape[1]
        if self._kernels and groups == 1 and self._bias is None:
            weight = self._weight[:, :, 0].transpose(1, 2)
            return self._kernels.fused_convolve(padded, weight, self._dilation)
        picture = padded[:, None].permute(0, 3, 1, 2)
        out = F.conv2d(picture, self._weight, self._bias, 1, 0, (1, self._dilation), groups)
        return out[:, :, 0].transpose(1, 2).contiguous()


class _Residual:
    """A linear layer with its scale folded in, whose product is added in the same kernel."""

    def __init__(self, linear: Any, scale: torch.Tensor) -> None:
        self._weight = (linear.weight * scale[:, None]).T
        self._bias = None if linear.bias is None else linear.bias * scale

    def add_to(self, x: torch.Tensor, rows: torch.Tensor) -> None:
        x.view(-1, x.shape[-1]).addmm_(rows.flatten(0, -2), self._weight)
        if self._bias is not None:
            x += self._bias


def _by_blocks(weight: torch.Tensor, rate: int) -> torch.Tensor:
    """A transposed convolution as a causal one, whose channels are `rate` steps of the output."""
    return weight.unflatten(2, (-1, rate)).flip(2).permute(3, 1, 0, 2).flatten(0, 1).contiguous()


def _joined(*linears: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])
    return torch.cat([each.weight for each in linears]), bias


def _normed(x: torch.Tensor, norm: Any) -> torch.Tensor:
    return F.rms_norm(x, x.shape[1:], norm.weight, norm.variance_epsilon)
