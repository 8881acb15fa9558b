"""The vocoder stage: frames of codes in, sound out."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.functional import embedding, linear
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import (
    Qwen3OmniMoeCode2WavConfig,
)

from stagemesh import Chunk, Param, Request
from stagemesh_services.kit import Checkpoint, CodecDecoder, Past, Vocoder
from stagemesh_services.models.qwen3_tts.network import checkpoint_of, codec_of, load_part
from stagemesh_services.models.qwen3_tts.reference import REFERENCE

_LEAST_USAGE = 1e-5


class SpeechDecoder:
    tensors = "numpy"
    reference = REFERENCE
    # Its decoder has state, so it decodes no frame again.
    args = Checkpoint.args | {k: v for k, v in Vocoder.args.items() if k != "context_frames"}
    params: ClassVar[dict[str, Param]] = {}

    def __init__(self, model: str | None, device: str, args: dict[str, Any]) -> None:
        auto = "float32" if device == "cpu" else None  # Few CPUs have fast 16-bit convolutions.
        codec = codec_of(checkpoint_of(model, device, args, auto))
        network = load_decoder(codec)
        decoder = CodecDecoder(network, _Embedder(network), network.pre_transformer.output_proj)
        self._vocoder = Vocoder(
            decoder,
            device,
            args,
            groups=network.config.num_quantizers,
            codebook_size=network.config.codebook_size,
            sample_rate=codec.json("config.json")["output_sample_rate"],
            frame_samples=decoder.frame_samples,
            has_state=True,
            # One frame will do: the talker's prompts are too short to hold up the next for long.
            first_seconds=0,
        )
        self.warmup = self._vocoder.warmup

    def __call__(self, request: Request) -> AsyncIterator[Chunk]:
        return self._vocoder(request)


def load_decoder(codec: Checkpoint) -> Any:
    config = Qwen3OmniMoeCode2WavConfig.from_dict(codec.json("config.json")["decoder_config"])
    return load_part(codec, "decoder", config, _Network)


class _Network(nn.Module):
    """Qwen3-Omni's code2wav, but with a narrower transformer, and trimmed only at the end."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, latent = config, config.latent_dim
        sizes = {"hidden_size": latent, "num_hidden_layers": 0, "codebook_size": 1}
        wide = omni.Qwen3OmniMoeCode2Wav(type(config).from_dict(config.to_dict() | sizes))
        self.upsample, self.decoder = wide.upsample, wide.decoder
        for module in self.decoder.modules():
            if isinstance(module, omni.Qwen3OmniMoeCausalTransConvNet):
                module.left_pad = 0
        self.pre_transformer = omni.Qwen3OmniMoeCode2WavTransformerModel(config)
        self.pre_transformer.input_proj = nn.Linear(latent, config.hidden_size)
        self.pre_transformer.output_proj = nn.Linear(config.hidden_size, latent)
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(config.codebook_dim, latent, 3)
        counts = {"rvq_first": 1, "rvq_rest": config.num_quantizers - 1}
        self.quantizer = nn.ModuleDict({name: _quantizer(config, counts[name]) for name in counts})


def _quantizer(config: Any, count: int) -> nn.Module:
    size, width = config.codebook_size, config.codebook_dim

    def layer() -> nn.Module:
        sums = {"embedding_sum": torch.zeros(size, width // 2), "cluster_usage": torch.ones(size)}
        return nn.ModuleDict({"_codebook": nn.ParameterDict(sums)})

    return nn.ModuleDict(
        {
            "input_proj": nn.Conv1d(width, width // 2, 1, bias=False),  # Only encoding uses it.
            "output_proj": nn.Conv1d(width // 2, width, 1, bias=False),
            "vq": nn.ModuleDict({"layers": nn.ModuleList(layer() for _ in range(count))}),
        }
    )


class _Embedder:
    """From codes to the transformer's rows. All of it is linear, so it is one table and product."""

    def __init__(self, network: Any) -> None:
        tables = [
            book["embedding_sum"].float()
            / book["cluster_usage"].float().clamp(min=_LEAST_USAGE)[:, None]
            @ quantizer.output_proj.weight[:, :, 0].float().T
            for quantizer in network.quantizer.values()
            for book in (layer._codebook for layer in quantizer.vq.layers)
        ]
        conv, narrow = network.pre_conv.conv, network.pre_transformer.input_proj
        self._table, self._reach = torch.cat(tables).to(conv.weight), conv.kernel_size[0] - 1
        self._starts = torch.arange(len(tables), device=conv.weight.device) * len(tables[0])
        taps = conv.weight.transpose(1, 2).flatten(1)
        self._weight = (narrow.weight.float() @ taps.float()).to(taps)
        self._bias = narrow(conv.bias)

    def __call__(self, codes: torch.Tensor, past: Past) -> torch.Tensor:
        rows = embedding(codes + self._starts, self._table).sum(1)
        return linear(past(rows, self._reach, own=True).flatten(1), self._weight, self._bias)
