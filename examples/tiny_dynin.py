"""Writes a tiny Dynin-Omni with random weights, in the layout of the released checkpoints.

    python examples/tiny_dynin.py /tmp/tiny-dynin
    stagemesh run /tmp/tiny-dynin --text "a red fox" --output image --out out

The token ids and tensor names are the real ones. What it writes, draws and says is noise.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 138752
TOKENIZER_SIZE = 126349  # less than `llm_vocab_size`, which is not where the image codes start
SPECIAL_TOKENS = {
    126080: "<|startoftext|>",
    126081: "<|endoftext|>",
    126336: "<|mdm_mask|>",
    126346: "<|start_header_id|>",
    126347: "<|end_header_id|>",
    126348: "<|eot_id|>",
}


class Tensors(dict[str, torch.Tensor]):
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def random(self, name: str, *shape: int, spread: float = 1, mean: float = 0) -> None:
        self[name] = torch.randn(shape, generator=self._generator) * spread + mean

    def linear(self, name: str, *shape: int, gain: float = 1) -> None:
        self.random(f"{name}.weight", *shape, spread=gain / math.sqrt(math.prod(shape[1:])))

    def conv(self, name: str, *shape: int) -> None:
        self.linear(name, *shape)
        self.random(f"{name}.bias", shape[0], spread=0.05)

    def normed_conv(self, name: str, *shape: int, outputs: int = 0) -> None:
        self.random(f"{name}.weight_v", *shape)
        self.random(f"{name}.weight_g", shape[0], 1, 1, spread=0.05, mean=0.8)
        self.random(f"{name}.bias", outputs or shape[0], spread=0.02)

    def norm(self, name: str, width: int, parts: tuple[str, ...] = ("weight", "bias")) -> None:
        for part, mean in zip(parts, (1, 0), strict=False):
            self.random(f"{name}.{part}", width, spread=0.1, mean=mean)


def write_backbone(folder: Path, width: int = 64, layers: int = 2) -> None:
    tensors, top = Tensors(), "model.transformer"
    tensors.random(f"{top}.wte.weight", VOCAB_SIZE, width, spread=0.3)
    for block in (f"{top}.blocks.{n}" for n in range(layers)):
        for name in ("attn_norm", "ff_norm"):
            tensors.norm(f"{block}.{name}", width, ("weight",))
        # Sharp attention, so that masks in different places get different tokens.
        for name, gain in {"q_proj": 2.5, "k_proj": 2.5, "v_proj": 1, "attn_out": 1}.items():
            tensors.linear(f"{block}.{name}", width, width, gain=gain)
        for name in ("ff_proj", "up_proj"):
            tensors.linear(f"{block}.{name}", 3 * width, width)
        tensors.linear(f"{block}.ff_out", width, 3 * width)
    tensors.norm(f"{top}.ln_f", width, ("weight",))
    tensors.linear(f"{top}.ff_out", VOCAB_SIZE, width, gain=2)
    shards = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(shards.values()):
        save_file({n: tensors[n].bfloat16() for n in shards if shards[n] == file}, folder / file)
    _write_json(folder / "model.safetensors.index.json", weight_map=shards)
    _write_json(
        folder / "config.json",
        model_type="dynin_omni",
        architectures=["DyninOmniModelLM"],
        auto_map={"AutoConfig": "modeling_dynin_omni.DyninOmniConfig"},
        d_model=width,
        n_layers=layers,
        n_heads=4,
        n_kv_heads=4,
        mlp_hidden_size=3 * width,
        embedding_size=VOCAB_SIZE,
        vocab_size=VOCAB_SIZE,
        llm_vocab_size=126464,
        codebook_size=8192,
        rope_theta=500000.0,
        rms_norm_eps=1e-5,
        max_sequence_length=4096,
        mask_token_id=126336,
        eos_token_id=126081,
        block_type="llama",
        activation_type="silu",
        layer_norm_type="rms",
        rope=True,
        weight_tying=False,
    )


def write_tokenizer(folder: Path) -> None:
    """Reads text byte by byte. The other ids are made-up words, for the model to write."""
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    names += [SPECIAL_TOKENS.get(n, f"\u0120w{n}") for n in range(len(names), TOKENIZER_SIZE)]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    _write_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token=SPECIAL_TOKENS[126080],
        eos_token=SPECIAL_TOKENS[126081],
    )


def image_codec(
    down: tuple[tuple[int, int], ...] = ((32, 1), (32, 1), (32, 1), (64, 2), (64, 1)),
    up: tuple[tuple[int, int], ...] = ((32, 1), (32, 1), (32, 2), (32, 1), (64, 1)),
) -> Tensors:
    """Each level is a width and a number of blocks."""
    tensors = Tensors()

    def residual(name: str, before: int, after: int) -> int:
        tensors.norm(f"{name}.norm1", before)
        tensors.conv(f"{name}.conv1", after, before, 3, 3)
        tensors.norm(f"{name}.norm2", after)
        tensors.conv(f"{name}.conv2", after, after, 3, 3)
        if before != after:
            tensors.conv(f"{name}.nin_shortcut", after, before, 1, 1)
        return after

    for half, way, levels, channels in (
        ("encoder", "down", list(enumerate(down)), (3, 13)),
        ("decoder", "up", list(enumerate(up))[::-1], (13, 3)),
    ):
        width, middle = levels[0][1][0], max(levels)[1][0]
        tensors.conv(f"{half}.conv_in", width, channels[0], 3, 3)
        for level, (after, blocks) in levels:
            for block in range(blocks):
                width = residual(f"{half}.{way}.{level}.block.{block}", width, after)
            if level != levels[-1][0]:
                tensors.conv(f"{half}.{way}.{level}.{way}sample.conv", width, width, 3, 3)
        for name in ("block_1", "block_2"):
            residual(f"{half}.mid.{name}", middle, middle)
        tensors.norm(f"{half}.mid.attn_1.norm", middle)
        for name in ("q", "k", "v", "proj_out"):
            tensors.conv(f"{half}.mid.attn_1.{name}", middle, middle, 1, 1)
        tensors.norm(f"{half}.norm_out", width)
        tensors.conv(f"{half}.conv_out", channels[1], width, 3, 3)
    tensors.conv("encoder.quant_conv", 13, 13, 1, 1)
    tensors.conv("decoder.post_quant_conv", 13, 13, 1, 1)
    tensors["quantize.power_vals"] = powers = 2 ** torch.arange(12, -1, -1)
    tensors["quantize.embedding"] = (torch.arange(8192)[:, None] & powers > 0) * 2.0 - 1
    return tensors


def speech_codec(width: int = 16, channels: int = 32, style: int = 8, layers: int = 2) -> Tensors:
    """The decoder's tensors that inference uses, and the styles."""
    tensors, gamma_beta = Tensors(), ("GAMMA", "BETA")
    tensors.random("style_embedding.weight", 126, style)

    tensors.random("decoder.enc_p.emb.weight", 4274, width, spread=width**-0.5)
    for n in range(layers):
        layer = f"decoder.enc_p.encoder.{{}}.{n}".format
        for name in "qkvo":
            tensors.conv(f"{layer('attn_layers')}.conv_{name}", width, width, 1)
        for name in "kv":
            tensors.random(f"{layer('attn_layers')}.emb_rel_{name}", 1, 9, width // 2, spread=0.3)
        tensors.conv(f"{layer('ffn_layers')}.conv_1", 4 * width, width, 3)
        tensors.conv(f"{layer('ffn_layers')}.conv_2", width, 4 * width, 3)
        for name in ("norm_layers_1", "norm_layers_2"):
            tensors.norm(layer(name), width, gamma_beta)
    tensors.conv("decoder.enc_p.proj", 2 * width, width, 1)

    tensors.conv("decoder.dp.cond", width, style, 1)
    tensors.random("decoder.dp.flows.0.m", 2, 1, spread=0.1, mean=-2)
    tensors.random("decoder.dp.flows.0.logs", 2, 1, spread=0.1, mean=1)
    flows = [(f"decoder.dp.flows.{n}", 1, 29) for n in (1, 3, 5, 7)]
    for name, before, after in [("decoder.dp", width, width), *flows]:
        tensors.conv(f"{name}.pre", width, before, 1)
        for n in range(3):
            tensors.conv(f"{name}.convs.convs_sep.{n}", width, 1, 3)
            tensors.conv(f"{name}.convs.convs_1x1.{n}", width, width, 1)
            tensors.norm(f"{name}.convs.norms_1.{n}", width, gamma_beta)
            tensors.norm(f"{name}.convs.norms_2.{n}", width, gamma_beta)
        tensors.conv(f"{name}.proj", after, width, 1)

    for flow in (f"decoder.flow.flows.{n}" for n in (0, 2, 4, 6)):
        tensors.conv(f"{flow}.pre", width, width // 2, 1)
        tensors.normed_conv(f"{flow}.enc.cond_layer", 8 * width, style, 1)
        for n in range(4):
            tensors.normed_conv(f"{flow}.enc.in_layers.{n}", 2 * width, width, 5)
            tensors.normed_conv(f"{flow}.enc.res_skip_layers.{n}", (2 - n // 3) * width, width, 1)
        tensors.conv(f"{flow}.post", width // 2, width, 1)

    tensors.conv("decoder.dec.conv_pre", channels, width, 7)
    tensors.conv("decoder.dec.cond", channels, style, 1)
    for n, kernel in enumerate((16, 16, 4, 4)):
        channels //= 2
        up = f"decoder.dec.ups.{n}"
        tensors.normed_conv(up, 2 * channels, channels, kernel, outputs=channels)
        for (m, size), half, k in itertools.product(enumerate((3, 7, 11)), (1, 2), range(3)):
            name = f"decoder.dec.resblocks.{3 * n + m}.convs{half}.{k}"
            tensors.normed_conv(name, channels, channels, size)
    tensors.linear("decoder.dec.conv_post", 1, channels, 7)
    return tensors


def write_checkpoint(folder: Path) -> Path:
    """The backbone, with its codecs in the subfolders where the stages look for them."""
    for name in ("image_codec", "speech_codec"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_backbone(folder)
    write_tokenizer(folder)
    save_file(image_codec(), folder / "image_codec/pytorch_model.safetensors")
    save_file(speech_codec(), folder / "speech_codec/model.safetensors")
    styles = itertools.product(
        ("female", "male"),
        ("angry", "disgusted", "fearful", "happy", "neutral", "sad", "surprised"),
        ("normal", "fast", "slow"),
        ("normal", "high", "low"),
    )
    names = ["gender-{}_emotion-{}_speed-{}_pitch-{}".format(*each) for each in styles]
    indices = {name: n for n, name in enumerate(names)}
    _write_json(folder / "speech_codec/config.json", u2s_style2idx=indices)
    return folder


def _write_json(path: Path, **keys: object) -> None:
    path.write_text(json.dumps(keys, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    write_checkpoint(parser.parse_args().folder)
