"""The two codecs, against other implementations of the same networks."""

import json
import re
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import JanusVQVAEConfig
from transformers.models.janus import modeling_janus as janus

import dynin_kit as kit
from stagemesh import MeshError
from stagemesh_services.models.dynin import files
from stagemesh_services.models.dynin.image_codec import ImageDecoder, ImageEncoder, square
from stagemesh_services.models.dynin.speech_codec import SpeechDecoder

STYLE = "gender-male_emotion-sad_speed-fast_pitch-low"
VOICE = "male", "sad", "fast", "low"


def vqgan(kind, half, tensors):
    """transformers' VQGAN from Janus, which is MAGVITv2 with attention in its deepest level too."""
    config = JanusVQVAEConfig(base_channels=32, latent_channels=13)
    model = kind(config).eval()
    own = {n.removeprefix(f"{half}."): w for n, w in tensors.items() if n.startswith(half)}
    levels = model.down if half == "encoder" else model.up[::-1]
    for number, level in enumerate(levels):
        way = "down" if half == "encoder" else "up"
        count = sum(bool(re.match(rf"{way}\.{number}\.block\.\d\.conv1\.weight", n)) for n in own)
        shapes = [own[f"{way}.{number}.block.{n}.conv1.weight"].shape for n in range(count)]
        blocks = [janus.JanusVQVAEResnetBlock(config, shape[1], shape[0]) for shape in shapes]
        spare = len(level.block) - count
        level.block = torch.nn.ModuleList(blocks + [torch.nn.Identity()] * spare)
        level.attn = torch.nn.ModuleList()
    if half == "decoder":  # Janus numbers these in the order that they run.
        own = {re.sub(r"^up\.(\d)", lambda m: f"up.{4 - int(m[1])}", n): w for n, w in own.items()}
    last = own.pop("quant_conv.weight" if half == "encoder" else "post_quant_conv.weight")
    bias = own.pop("quant_conv.bias" if half == "encoder" else "post_quant_conv.bias")
    model.load_state_dict(own)
    return model, lambda x: torch.conv2d(x, last, bias)


@torch.inference_mode()
def test_the_image_codec_equals_a_vqgan_with_sign_bits(tmp_path):
    widths = (32, 32, 64, 64, 128)
    down, up = (tuple(zip(widths, n, strict=True)) for n in ((2, 1, 2, 1, 2), (1, 3, 2, 1, 2)))
    tensors = kit.tiny_dynin.image_codec(down, up)
    save_file(tensors, tmp_path / "model.safetensors")

    picture = kit.picture(size=(48, 48))
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255 * 2 - 1
    encoder, quant_conv = vqgan(janus.JanusVQVAEEncoder, "encoder", tensors)
    bits = (quant_conv(encoder(pixels)) > 0)[0].flatten(1).T.int().tolist()
    codes = ImageEncoder(kit.opened(tmp_path))(picture)
    assert codes == [int("".join(map(str, each)), 2) for each in bits]
    assert len(set(codes)) > 4

    decoder, post_quant_conv = vqgan(janus.JanusVQVAEDecoder, "decoder", tensors)
    signs = (torch.tensor(bits) * 2.0 - 1).T.reshape(1, 13, 3, 3)
    expected = ((decoder(post_quant_conv(signs))[0] + 1) / 2).clamp(0, 1).permute(1, 2, 0) * 255
    got = np.asarray(ImageDecoder(kit.opened(tmp_path))(codes))
    assert np.mean(got == expected.numpy().astype(np.uint8)) > 0.99  # truncated, not rounded
    assert np.abs(got - expected.numpy()).max() < 1.01


def test_the_makers_layout_has_the_published_counts_at_the_real_sizes():
    down = tuple(zip((128, 256, 256, 512, 512), (4, 3, 4, 3, 4), strict=True))
    up = tuple(zip((128, 128, 256, 256, 512), (4, 4, 3, 4, 3), strict=True))
    with torch.device("meta"):
        tensors = kit.tiny_dynin.image_codec(down, up)
    halves = ("encoder", "decoder")
    sizes = [sum(w.numel() for n, w in tensors.items() if n.startswith(half)) for half in halves]
    assert (len(tensors), sizes) == (382, [55_439_171, 39_947_833])


@pytest.mark.parametrize("size", [(70, 50), (51, 90), (32, 32), (20, 31)])
def test_a_picture_is_scaled_by_its_short_side_and_cropped_in_the_centre(size):
    picture = kit.picture(size=size)
    width, height = (int(32 * each / min(size)) for each in size)
    left, top = round((width - 32) / 2), round((height - 32) / 2)
    whole = picture.resize((width, height), PIL.Image.Resampling.BICUBIC)
    expected = np.asarray(whole.crop((left, top, left + 32, top + 32)), int)
    assert np.array_equal(square(picture, 32), expected)


def test_a_thin_strip_is_not_scaled_whole():
    assert square(PIL.Image.new("RGB", (1_000_000, 1)), 512).size == (512, 512)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_the_speech_codec_equals_the_original_vits(monkeypatch):
    """Piper's training code is the original VITS, as EMOVA's decoder is, but for GAMMA and BETA."""
    models = pytest.importorskip("piper.train.vits.models")
    vocoder = "1", (3, 7, 11), [(1, 3, 5)] * 3, (8, 8, 2, 2), 32, (16, 16, 4, 4)
    vits = models.SynthesizerTrn(4274, 9, 8, 16, 16, 64, 2, 2, 3, 0, *vocoder, 126, 8).eval()
    folder = kit.checkpoint() / "speech_codec"
    stored = load_file(folder / "model.safetensors")
    stored["emb_g.weight"] = stored.pop("style_embedding.weight")
    lower = {name.removeprefix("decoder.").lower(): each for name, each in stored.items()}
    report = vits.load_state_dict(lower, False)
    assert not report.unexpected_keys
    assert all(name.startswith(("enc_q.", "dp.post_")) for name in report.missing_keys)

    units = [0, 4095, 17, 900, 3, 3, 2048]
    decoder = SpeechDecoder(kit.opened(folder))
    got = decoder(units, VOICE, seed=5)
    style = kit.opened(folder).json("config.json")["u2s_style2idx"][STYLE]
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randn(like.shape))  # row by row
    torch.manual_seed(5)
    with torch.no_grad():
        inputs = torch.tensor([units]) + 178, torch.tensor([len(units)]), torch.tensor([style])
        expected = vits.infer(*inputs, noise_scale=0.667, noise_scale_w=0.8)[0].flatten()
    np.testing.assert_allclose(got, expected, atol=1e-4)
    assert got.std() > 0.02 and len(got) > 256 * len(units)
    assert not np.array_equal(got, decoder(units, ("male", "happy", "fast", "low"), seed=5))


def speech_codec(folder, rename=str, styles=slice(None), **config):
    stored = load_file(kit.checkpoint() / "speech_codec/model.safetensors")
    stored["style_embedding.weight"] = stored["style_embedding.weight"][styles]
    save_file({rename(name): w.clone() for name, w in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return SpeechDecoder(kit.opened(folder))


def test_norms_load_in_the_released_capitals_and_in_lower_case(tmp_path):
    names = load_file(kit.checkpoint() / "speech_codec/model.safetensors")
    assert {name.rpartition(".")[2] for name in names if "norm" in name} == {"GAMMA", "BETA"}
    released, lower = (speech_codec(tmp_path, each)([1, 2], VOICE, 0) for each in (str, str.lower))
    assert np.array_equal(released, lower)


@pytest.mark.parametrize(
    ("voice", "row"),
    [
        (("female", "angry", "fast", "high"), 0),
        (("female", "neutral", "normal", "normal"), 41),
        (VOICE, 109),
        (("male", "surprised", "slow", "normal"), 125),
    ],
)
def test_without_a_table_voices_have_the_rows_of_the_authors_package(tmp_path, voice, row):
    name = "gender-{}_emotion-{}_speed-{}_pitch-{}".format(*voice)
    configs = {}, {"u2s_style2idx": {name: row}}, {"u2s_style2idx": {name: 7}}
    without, same, other = (speech_codec(tmp_path, **each)([1], voice, 0) for each in configs)
    assert np.array_equal(without, same) and not np.array_equal(without, other)


def test_an_unusual_number_of_styles_needs_a_table(tmp_path):
    with pytest.raises(MeshError, match="no u2s_style2idx, and not the usual 126"):
        speech_codec(tmp_path, styles=slice(100))


@pytest.mark.parametrize(
    ("codec", "folder", "drop", "add"),
    [
        (ImageEncoder, "image_codec", "encoder.mid.attn_1.k.bias", None),
        (ImageDecoder, "image_codec", None, "decoder.up.4.attn.0.k.bias"),
        (SpeechDecoder, "speech_codec", "decoder.dec.ups.1.weight_g", None),
        (SpeechDecoder, "speech_codec", "decoder.flow.flows.2.pre.bias", None),
        (SpeechDecoder, "speech_codec", None, "decoder.dec.conv_post.bias"),
    ],
)
def test_no_weight_is_silently_missing_or_unused(tmp_path, codec, folder, drop, add):
    shutil.copytree(kit.checkpoint() / folder, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob("*.safetensors")
    tensors = {name: each.clone() for name, each in load_file(path).items() if name != drop}
    save_file(tensors | ({add: torch.zeros(1)} if add else {}), path)
    with pytest.raises(MeshError, match="lacks" if drop else "unknown weights"):
        codec(kit.opened(tmp_path))


def test_a_codec_is_the_operators_else_the_checkpoints_else_the_published_one(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "Checkpoint", lambda name, _, args, **__: (name, args["revision"]))

    def found(model, **args):
        return files.codec("image_codec", str(model), "cpu", {"revision": "backbone's", **args})

    assert found(kit.checkpoint(), image_codec="my/own") == ("my/own", None)
    assert found(kit.checkpoint()) == (str(kit.checkpoint() / "image_codec"), None)
    assert found(tmp_path) == found("snu-aidas/Dynin-Omni") == ("snu-aidas/magvitv2", None)
    assert found(tmp_path, image_codec_revision="v1") == ("snu-aidas/magvitv2", "v1")
