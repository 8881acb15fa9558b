"""Qwen3-Omni's audio and vision encoders against transformers' own, alone and in company."""

import asyncio
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from examples.tiny_qwen3_omni import write_checkpoint
from transformers import AutoFeatureExtractor, AutoImageProcessor

from gpu_kit import needs_gpu, pretend_graphs
from stage_calls import call, ids_of, loaded
from stagemesh import Audio, Chunk, Image, MeshError
from stagemesh.plugin import Batch, PluginRequest
from stagemesh_services.kit import Checkpoint, decode_image, encode_png
from stagemesh_services.models.qwen3_omni import eyes
from stagemesh_services.models.qwen3_omni.network import load_part
from stagemesh_services.models.qwen3_omni.prompt import PICTURES, Deepstack
from stagemesh_services.models.qwen3_omni.senses import Senses
from stagemesh_services.models.qwen3_omni.talker_prompt import TalkerPrompts
from stagemesh_services.models.qwen3_omni.thinker import Thinker

ARGS = {"dtype": "float32", "media_cache_mib": 0}
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


def sound(frames):
    noise = np.random.default_rng(frames).normal(size=160 * frames + frames % 3 * 50)
    return Audio.from_samples(0.2 * noise * np.sin(np.arange(len(noise)) / 900), 16_000)


def picture(width, height):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return encode_png(PIL.Image.fromarray(pixels))


# In mel frames: around a chunk of 100, a window of 800, a decoded block of 3,000, and a pass.
FRAMES = (
    3,
    8,
    9,
    37,
    50,
    98,
    99,
    100,
    101,
    200,
    437,
    799,
    800,
    801,
    842,
    1600,
    3123,
    12_801,
    13_000,
)
SIZES = ((20, 20), (64, 64), (100, 70), (32, 900), (256, 256), (300, 420), (640, 480), (650, 470))
MEDIA = [*map(sound, FRAMES), *(picture(*each) for each in SIZES)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("omni"))
    settings = folder / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("32768", "12845056"))
    return str(folder)


def part(folder, name, device="cpu"):
    """With biases, which the tiny checkpoint leaves at zero, and which padding would show."""
    checkpoint = Checkpoint(folder, device, ARGS)
    model, generator = load_part(checkpoint, name), torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        if key.endswith("bias"):
            weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
    return checkpoint, model


@pytest.fixture(scope="module")
def reference(folder):
    """A medium's rows, and then its deep stack."""
    _, thinker = part(folder, "thinker")
    mel, patches = (a.from_pretrained(folder) for a in (AutoFeatureExtractor, AutoImageProcessor))

    def encode(given):
        if isinstance(given, Image):
            inputs = patches(images=[decode_image(given)], return_tensors="pt")
            output = thinker.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
            return torch.stack([output.pooler_output, *output.deepstack_features])
        options = {"padding": True, "truncation": False, "return_tensors": "pt"}
        [frames] = mel(given.samples(), sampling_rate=16_000, **options)["input_features"]
        lengths = torch.tensor(frames.shape[1:])
        return thinker.audio_tower(frames, feature_lens=lengths).last_hidden_state[None]

    return encode


@pytest.fixture(
    scope="module",
    params=["cpu", "buckets", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])],
)
def made(folder, request):
    """The encoders, and the size of each pass of theirs that has run Python."""
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if request.param == "cuda" else "cpu"
    (checkpoint, thinker), (_, talker) = (part(folder, n, device) for n in ("thinker", "talker"))
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "buckets":
            pretend_graphs(patch)
        senses, prompts = Senses(checkpoint, thinker, ARGS), TalkerPrompts(checkpoint, talker)
    passes = []
    for layer in (thinker.audio_tower.proj2, thinker.visual.merger, talker.text_projection):
        layer.register_forward_pre_hook(lambda _, given: passes.append(given[0].shape[:2]))
    return SimpleNamespace(senses=senses, prompts=prompts, passes=passes, mode=request.param)


def encode(made, *turns, room=2048):
    """Each turn is a request of its own, and all are sent at once."""

    async def send():
        request = SimpleNamespace(kept=lambda key, make: make())
        works = (made.senses(request, each, room) for each in turns)
        return await asyncio.gather(*works, return_exceptions=True)

    made.passes.clear()
    return asyncio.run(send())


def assert_same(media, wanted):
    got = [media.rows, *([] if media.deepstack is None else media.deepstack)]
    torch.testing.assert_close(torch.stack(got).cpu(), wanted, **CLOSE)


@pytest.mark.parametrize("given", MEDIA, ids=map(str, [*FRAMES, *SIZES]))
def test_alone_it_equals_transformers(made, reference, given):
    [[media]] = encode(made, [given])
    assert_same(media, reference(given))
    assert bool(made.passes) == (made.mode != "cuda")  # A graph runs no Python.


def test_in_company_it_equals_transformers(made, reference):
    async def send():
        senses = [made.senses._eyes if isinstance(m, Image) else made.senses._ears for m in MEDIA]
        pairs = zip(senses, MEDIA, strict=True)
        return await asyncio.gather(*(by.encode(by.prepare(m, 2048), b"") for by, m in pairs))

    made.passes.clear()
    for media, given in zip(asyncio.run(send()), MEDIA, strict=True):
        assert_same(media, reference(given))
    if made.mode == "buckets":
        assert {(16, 104), (2, 1216), (4, 576)} <= set(made.passes)
    assert bool(made.passes) == (made.mode != "cuda")


@pytest.mark.parametrize("frames", [1500, 13_000])
def test_a_loud_start_sets_the_floor_of_a_quiet_end(made, reference, frames):
    samples = sound(frames).samples() * 1e-3
    samples[:1600] = 0.9 * np.sin(np.arange(1600))
    given = Audio.from_samples(samples, 16_000)
    [[media]] = encode(made, [given])
    assert_same(media, reference(given))


def test_a_picture_beyond_the_buckets_runs_unpadded(made, reference):
    given = picture(1056, 1024)
    [[media]] = encode(made, [given])
    assert_same(media, reference(given))
    assert made.passes == [(1, 4224)] and eyes._LENGTHS[-1] < 4224


def test_pictures_are_resized_as_the_processor_without_torchvision_does(folder, made, monkeypatch):
    plain = AutoImageProcessor.from_pretrained(folder, backend="pil")
    monkeypatch.setattr(made.senses._eyes, "_processor", plain)
    given = picture(100, 70)
    options = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    wanted = plain(images=[decode_image(given)], **options)["pixel_values"].view(-1, 3, 2, 256)
    patches, _ = made.senses._eyes.prepare(given, 2048).tensors
    assert torch.equal(patches.permute(0, 3, 1, 2).float(), wanted[:, :, :1])


def test_bad_media_among_good_ones_fail_alone(made, reference):
    good = [sound(120), sound(37), picture(100, 70), sound(900)]
    bad = {
        "cannot decode the audio": Audio(file=b"not a sound"),
        "the audio takes": sound(20_000),
        "too short to hear": sound(1),
        "not a readable": Image(b"not a picture"),
    }
    results = encode(
        made, *([each] for pair in zip(good, bad.values(), strict=True) for each in pair)
    )
    for [media], given in zip(results[::2], good, strict=True):
        assert_same(media, reference(given))
    for error, message in zip(results[1::2], bad, strict=True):
        assert isinstance(error, MeshError) and message in error.message


def test_a_turns_media_count_against_one_room(made, reference):
    turn = [sound(100), picture(64, 64), sound(100), sound(200)]  # 13, 4, 13 and 26 rows
    [fitting], [refused] = (encode(made, turn, room=room) for room in (57, 56))
    for media, given in zip(fitting, turn, strict=True):
        assert_same(media, reference(given))
    assert isinstance(refused, MeshError) and "but the context has" in refused.message


def test_a_turn_that_is_too_long_is_not_decoded_to_its_end(made, monkeypatch):
    decoded = []
    monkeypatch.setattr(
        eyes, "decode_image", lambda image: decoded.append(1) or decode_image(image)
    )
    [error] = encode(made, [picture(64 + each, 64) for each in range(12)], room=9)
    assert "the image takes 4 tokens or more, but the context has 1 left" in error.message
    assert len(decoded) == 3


@pytest.mark.parametrize("kinds", ["", "tt", "m", "ttmmmtmmt", "t" * 3 + "m" * 600 + "t"])
def test_the_talkers_rows_are_projected_in_their_order(folder, made, kinds):
    _, talker = part(folder, "talker")
    config, is_media = talker.config, torch.tensor([each == "m" for each in kinds], dtype=bool)
    rows = torch.randn(len(kinds) + 7, config.thinker_hidden_size)
    user, header, marks, token = rows.split([len(kinds), 3, 3, 1])
    data = {"user_text": user[~is_media], "user_media": user[is_media], "is_media": is_media}
    data |= {"header": header, "marks": marks, "positions": torch.zeros(len(kinds), 3)}
    made.passes.clear()
    prompt = asyncio.run(made.prompts(Chunk(embeds=token, data=data), "ethan"))
    assert bool(made.passes) == (made.mode != "cuda")
    wanted = talker.text_projection(torch.cat([user, header, marks[[0, 0, 0, 0, 1]], token]))
    wanted[: len(kinds)][is_media] = talker.hidden_projection(user[is_media])
    codes = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
    codes += [config.speaker_id["ethan"], config.codec_pad_id, config.codec_bos_id]
    wanted[-6:] += talker.model.get_input_embeddings()(torch.tensor(codes))
    torch.testing.assert_close(prompt.rows.cpu(), wanted, **CLOSE)
    assert len(set(prompt.keys)) == len(wanted)


def test_every_step_gets_a_deep_stack_for_all_of_its_rows(folder):
    plugin, levels = Deepstack(torch.rand(5, 48), 2), torch.rand(2, 4, 48)
    plugin.on_add_request(0, PluginRequest("a", {}, {}))
    plugin.on_add_request(1, PluginRequest("b", {}, {PICTURES: {3: levels}}))

    def step(positions):
        rows = [slice(0, 1), slice(1, 1 + len(positions))]
        batch = Batch([0, 1], rows, [range(4, 5), positions], [None] * 2, torch.zeros(6, 48))
        return plugin.prepare_extra_inputs(batch)

    wanted, name = torch.zeros(2, 6, 48), "deepstack_visual_embeds"
    torch.testing.assert_close(plugin.dummy_run(16), {name: wanted[:, :1]})
    torch.testing.assert_close(step(range(7, 8)), {name: wanted})
    wanted[:, 2:5] = levels[:, :3]
    torch.testing.assert_close(step(range(2, 6)), {name: wanted})


def test_warming_up_changes_no_answer(folder):
    chunks = [Chunk(image=picture(100, 70)), Chunk(audio=sound(850))]
    with loaded(Thinker, folder, **ARGS) as thinker:
        cold = asyncio.run(call(thinker, chunks, max_tokens=4, temperature=0))
        asyncio.run(thinker.warmup())
        warm = asyncio.run(call(thinker, chunks, max_tokens=4, temperature=0))
    assert ids_of(warm) == ids_of(cold) != []
