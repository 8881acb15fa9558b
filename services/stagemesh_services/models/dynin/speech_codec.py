"""The decoder half of the EMOVA speech codec, which is a VITS, in transformers' modules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import parametrize
from transformers import VitsConfig, VitsModel

from stagemesh import invalid, unknown_name
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.dynin.files import Weights, check_shapes
from stagemesh_services.models.dynin.plan import VOICE

_FIRST_UNIT = 178  # Letters and phonemes come before the units.
_NOISE, _DURATION_NOISE = 0.667, 0.8
_MAX_SECONDS = 600
_HOP = 256

_PARTS = ("decoder.enc_p.", "decoder.dp.", "decoder.flow.", "decoder.dec.")
_STYLES = "style_embedding.weight"
_FOR_TRAINING = re.compile(r"posterior_encoder\.|duration_predictor\.post_")
# From the authors' names to transformers', in order. The authors number the flips between flows.
_RENAMES: list[tuple[str, Any]] = [
    (r"^decoder\.", ""),
    (r"\.(GAMMA|gamma)$", ".weight"),
    (r"\.(BETA|beta)$", ".bias"),
    (r"^enc_p\.emb\.", "enc_p.embed_tokens."),
    (r"^enc_p\.proj\.", "enc_p.project."),
    (r"attn_layers\.(\d+)", r"layers.\1.attention"),
    (r"\.conv_([qkv])\.", r".\1_proj."),
    (r"\.conv_o\.", ".out_proj."),
    (r"norm_layers_1\.(\d+)", r"layers.\1.layer_norm"),
    (r"ffn_layers\.(\d+)", r"layers.\1.feed_forward"),
    (r"norm_layers_2\.(\d+)", r"layers.\1.final_layer_norm"),
    (r"^(dp|flow)\.flows\.(\d+)", lambda found: f"{found[1]}.flows.{(int(found[2]) + 1) // 2}"),
    (r"\.(pre|proj|post)\.", r".conv_\1."),
    (r"\.convs\.", ".conv_dds."),
    (r"\.convs_sep\.", ".convs_dilated."),
    (r"\.convs_1x1\.", ".convs_pointwise."),
    (r"\.m$", ".translate"),
    (r"\.logs$", ".log_scale"),
    (r"\.enc\.", ".wavenet."),
    (r"^dec\.ups\.", "dec.upsampler."),
    (r"^enc_p\.", "text_encoder."),
    (r"^dp\.", "duration_predictor."),
    (r"^dec\.", "decoder."),
    (r"parametrizations\.weight\.original0$", "weight_g"),
    (r"parametrizations\.weight\.original1$", "weight_v"),
]


class SpeechDecoder:
    """Units to sound. Only the vocoder takes the checkpoint's dtype: the splines need float32."""

    sample_rate = 22050

    def __init__(self, checkpoint: Checkpoint) -> None:
        what = f"the speech codec in {checkpoint.name}"
        weights = checkpoint.tensors(*_PARTS, _STYLES, dtype=torch.float32)
        try:
            self._style_vectors = weights.pop(_STYLES)
            weights = _converted(weights)
            config = _config(weights)
        except KeyError as error:
            raise invalid(f"{what} lacks the weight {error.args[0]}") from None
        with torch.device("meta"):
            self._vits = vits = VitsModel(config).eval()
        for module in list(vits.modules()):
            if parametrize.is_parametrized(module):
                parametrize.remove_parametrizations(module, "weight")
        shapes = {name: tuple(each.shape) for name, each in vits.state_dict().items()}
        check_shapes(what, weights, {n: s for n, s in shapes.items() if not _FOR_TRAINING.match(n)})
        vits.load_state_dict(weights, strict=False, assign=True)
        vits.decoder.to(checkpoint.dtype)
        self._device, self._dtype = checkpoint.device, checkpoint.dtype
        # Without a table, the authors number the styles in alphabetical order.
        names = sorted(map(_style, product(*VOICE.values())))
        table = checkpoint.json("config.json").get("u2s_style2idx")
        self._styles = table or {name: row for row, name in enumerate(names)}
        if not table and len(self._style_vectors) != len(names):
            raise invalid(f"{what} has no u2s_style2idx, and not the usual {len(names)} styles")

    @torch.inference_mode()
    def __call__(
        self, units: Sequence[int], voice: Sequence[str], seed: int
    ) -> NDArray[np.float32]:
        """VitsModel's own forward would draw from the global generator, which requests share."""
        if (style := _style(voice)) not in self._styles:
            raise invalid(unknown_name("voice style", style, self._styles))
        generator = torch.Generator().manual_seed(seed)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(self._device)

        vector = self._style_vectors[self._styles[style]].view(1, -1, 1)
        symbols = torch.tensor([units], device=self._device) + _FIRST_UNIT
        text = self._vits.text_encoder(symbols, torch.ones_like(symbols)[..., None].float())
        frames = self._frames(text.last_hidden_state.mT, vector, noise(1, 2, len(units)))
        if not frames.sum() <= _MAX_SECONDS * self.sample_rate / _HOP:
            raise invalid(f"these units would make more than {_MAX_SECONDS} s of speech")
        mean, log_spread = (
            each.mT.repeat_interleave(frames.long(), dim=2)
            for each in (text.prior_means, text.prior_log_variances)
        )
        prior = mean + noise(*mean.shape) * log_spread.exp() * _NOISE
        latents = self._vits.flow(prior, torch.ones_like(prior[:, :1]), vector, reverse=True)
        sound = self._vits.decoder(latents.to(self._dtype), vector.to(self._dtype))
        return sound.flatten().float().cpu().numpy()

    def _frames(self, text: torch.Tensor, voice: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """How many frames each unit lasts."""
        predictor, everywhere = self._vits.duration_predictor, torch.ones_like(text[:, :1])
        context = predictor.conv_pre(text) + predictor.cond(voice)
        context = predictor.conv_proj(predictor.conv_dds(context, everywhere))
        latents = noise * _DURATION_NOISE
        # The second flow would change only the channel that is thrown away.
        for flow in (*reversed(predictor.flows[2:]), predictor.flows[0]):
            latents, _ = flow(latents.flip(1), everywhere, context, reverse=True)
        return latents[0, 0].exp().ceil().clamp(min=1)


def _style(voice: Sequence[str]) -> str:
    return "_".join(map("-".join, zip(VOICE, voice, strict=True)))


def _converted(stored: Weights) -> Weights:
    weights = {}
    for name, tensor in stored.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if not _FOR_TRAINING.match(name):
            # The authors' attention projects with convolutions of width 1.
            linear = ".attention." in name and name.endswith("_proj.weight")
            weights[name] = tensor.squeeze(2) if linear else tensor
    for name in [name.removesuffix("_v") for name in weights if name.endswith(".weight_v")]:
        direction, length = weights.pop(f"{name}_v"), weights.pop(f"{name}_g")
        weights[name] = direction * length / direction.norm(dim=(1, 2), keepdim=True)
    return weights


def _config(weights: Weights) -> Any:
    """The widths are in no config file. The rest of the codec is VitsConfig's defaults."""
    symbols, width = weights["text_encoder.embed_tokens.weight"].shape
    channels, flow_size, _ = weights["decoder.conv_pre.weight"].shape
    return VitsConfig(
        vocab_size=symbols,
        hidden_size=width,
        num_hidden_layers=sum(name.endswith(".emb_rel_k") for name in weights),
        ffn_dim=len(weights["text_encoder.encoder.layers.0.feed_forward.conv_1.weight"]),
        flow_size=flow_size,
        upsample_initial_channel=channels,
        speaker_embedding_size=weights["decoder.cond.weight"].shape[1],
    )
