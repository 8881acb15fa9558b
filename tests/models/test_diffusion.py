"""The diffusion stages in one process, against diffusers' whole pipelines."""

import asyncio
import ctypes
import gc
import io
import json
import platform
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit import calculate_dimensions
from examples.tiny_diffusion import write_checkpoint

from diffusion_kit import (
    ARGS,
    PROMPT,
    SMALL,
    checkpoint,
    expected,
    file_of,
    noise,
    pictures,
    pixels,
    same,
    stages,
    through,
)
from meshes import eventually
from stagemesh import Audio, Chunk, MeshError
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.kit import Checkpoint, run_stage
from stagemesh_services.models.diffusion import results
from stagemesh_services.models.diffusion.reference import REFERENCE
from stagemesh_services.models.diffusion.stages import Decoder, Denoiser, Encoder
from stagemesh_services.models.diffusion.stepping import Runs, own_copy
from stagemesh_services.models.diffusion.whole import Whole
from stagemesh_services.verify import Case

WIDE, TALL = noise(100, 70), noise(80, 130, 1)
NO_SIZE = {"width": None, "height": None}
NEGATIVE = {"negative_prompt": "blur"}
CASES = [
    ("z-image", [], {}),
    ("z-image", [], {"guidance_scale": 0.0}),
    ("z-image", [], NEGATIVE | {"guidance_scale": 0.5}),
    ("qwen-image", [], {}),
    ("qwen-image", [], NEGATIVE | {"true_cfg_scale": 3.0}),
    ("qwen-image-edit", [WIDE], {"num_inference_steps": 2}),
    ("qwen-image-edit-plus", [WIDE, TALL], NEGATIVE),
    ("flux2", [], {"guidance_scale": 2.5}),
    ("flux2", [WIDE, TALL], NO_SIZE),
    ("flux2-klein", [], {}),
    ("flux2-klein-base", [TALL], {}),
]
CLIPS = [
    ("wan", NEGATIVE),
    ("wan-2.2", {"guidance_scale_2": 2.0, "num_inference_steps": 4}),
    ("wan-2.2-5b", {}),
]


@pytest.fixture(autouse=True)
def smaller_edits(monkeypatch):
    """On both sides. A million pixels of each picture would take seconds."""
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 128 * 128)


def refusal(chain, *inputs, **params):
    with pytest.raises(MeshError) as caught:
        through(chain, *inputs, **params)
    assert caught.value.code.name == "INVALID_ARGUMENT", caught.value
    return caught.value


@pytest.mark.parametrize(("name", "images", "params"), CASES)
def test_a_picture_equals_the_whole_pipelines(name, images, params):
    given = {"image": images if len(images) > 1 else images[0]} if images else {}
    wanted = expected(name, **given, **params)
    assert same(pictures(through(stages(name), PROMPT, images, **params)), [wanted])
    if not images:  # The comparison would notice a prompt that went missing.
        assert not np.array_equal(wanted, expected(name, "a blue jay", **params))


@pytest.mark.parametrize(("name", "params"), CLIPS)
def test_a_clip_has_the_whole_pipelines_frames(name, params, monkeypatch):
    import av

    frames, encode = [], results._mp4
    monkeypatch.setattr(results, "_mp4", lambda *given: frames.extend(given[0]) or encode(*given))
    chunks = through(stages(name), num_frames=9, fps=12, previews=1, **params)
    wanted = expected(name, num_frames=9, **params)
    assert same([results.picture(each) for each in frames], wanted)
    (preview,) = (pixels(each.data["preview"]) for each in chunks if "preview" in each.data)
    assert preview.shape == (64, 96, 3)

    (video,) = (each.video for each in chunks if each.video)
    with av.open(io.BytesIO(video.data)) as file:
        assert (video.mime_type, file.streams.video[0].average_rate) == ("video/mp4", 12)
        shown = [frame.to_image().convert("L") for frame in file.decode(video=0)]
    # H.264 keeps too little of noise's colour to compare.
    bright = np.stack([PIL.Image.fromarray(each).convert("L") for each in wanted]).astype(int)
    errors = [np.abs(bright - each).mean(axis=(1, 2)) for each in map(np.asarray, shown)]
    assert [each.argmin() for each in errors] == list(range(9))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
def test_a_clips_bytes_do_not_depend_on_what_memory_held():
    frames, files = np.stack(expected("wan", num_frames=5)) / 255, set()
    mallopt, fill_new_memory = ctypes.CDLL(None).mallopt, -6  # M_PERTURB
    try:
        for byte in (1, 77, 200):
            mallopt(fill_new_memory, byte)
            files.add(results.result(frames, 0, 16).video.data)
    finally:
        mallopt(fill_new_memory, 0)
    assert len(files) == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("name", "images", "params"), [CASES[at] for at in (0, 4, 6, 8, 9, 10)])
def test_on_a_gpu_in_bfloat16(name, images, params):
    if name in ("qwen-image-edit-plus", "flux2"):
        pytest.importorskip("torchvision")  # for their processors
    given = {"image": images if len(images) > 1 else images[0]} if images else {}
    got = pictures(through(stages(name, "cuda"), PROMPT, images, previews=1, **params))
    assert same(got, [expected(name, device="cuda", **given, **params)])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_clip_on_a_gpu_in_bfloat16(monkeypatch):
    frames = []
    monkeypatch.setattr(results, "_mp4", lambda clip, fps: frames.extend(clip))
    through(stages("wan-2.2", "cuda"), num_frames=9)
    assert same(
        list(map(results.picture, frames)), expected("wan-2.2", device="cuda", num_frames=9)
    )


def test_the_size_follows_the_picture_as_in_diffusers():
    for name, picture in (("qwen-image-edit", WIDE), ("qwen-image-edit-plus", TALL)):
        images = [WIDE, TALL] if "plus" in name else [WIDE]
        (job,) = through(stages(name)[:1], PROMPT, images, **NO_SIZE)
        size = job.data["params"]["width"], job.data["params"]["height"]
        assert size == calculate_dimensions(2**20, picture.width / picture.height)[:2]
    (job,) = through(stages("flux2")[:1], PROMPT, [PIL.Image.new("RGB", (2000, 1500))], **NO_SIZE)
    assert (job.data["params"]["width"], job.data["params"]["height"]) == (1168, 880)


def test_each_stage_holds_only_its_own_weights():
    def held(stage):
        parts = stage._family.pipeline.components.items()
        return {
            f"vae.{name.split('.')[0]}" if part == "vae" else part
            for part, model in parts
            if isinstance(model, torch.nn.Module)
            for name, weight in model.named_parameters()
            if not weight.is_meta and "quant_conv" not in name
        }

    wan = [{"text_encoder"}, {"transformer", "transformer_2"}, {"vae.decoder"}]
    assert list(map(held, stages("wan-2.2"))) == wan
    assert held(stages("flux2")[1]) == {"transformer", "vae.encoder"}


def test_progress_previews_and_seeds():
    chunks = through(stages("z-image"), n=2, num_inference_steps=6, previews=2)
    steps = [each.data["progress"] for each in chunks if "progress" in each.data]
    assert steps == [{"index": i, "step": s, "steps": 6} for i in (0, 1) for s in range(1, 7)]
    previews = [each for each in chunks if "preview" in each.data]
    assert [each.data["progress"]["step"] for each in previews] == [2, 4, 2, 4]
    assert [each.data for each in chunks if each.image] == [{"seed": 7}, {"seed": 8}]
    wanted = [expected("z-image", num_inference_steps=6, seed=seed) for seed in (7, 8)]
    assert same(pictures(chunks), wanted)
    errors = [np.abs(pixels(each.data["preview"]) - 1.0 * wanted[0]).mean() for each in previews]
    assert errors[1] < errors[0] < errors[2]

    (drawn,) = (each for each in through(stages("z-image"), seed=None) if each.image)
    assert same(pictures([drawn]), [expected("z-image", seed=drawn.data["seed"])])


def test_each_turn_gets_its_picture():
    encoder, denoiser, decoder = stages("z-image")
    turns = [Chunk(text="a red"), Chunk(text=" fox", segment_end=True), Chunk(text="a jay")]
    params = {"width": 96, "height": 64, "num_inference_steps": 3, "seed": 7}
    chunks = run_stage(decoder, run_stage(denoiser, run_stage(encoder, turns, params=params)))
    assert same(pictures(chunks), [expected("z-image"), expected("z-image", "a jay")])
    assert [each.turn for each in chunks if each.image] == [0, 1]


def test_runs_that_take_turns_keep_their_own_state(monkeypatch):
    """Wan's scheduler remembers earlier steps."""
    encoder, denoiser, _ = stages("wan-2.2")
    asks = [{"num_frames": 5, "num_inference_steps": 4 + at, "guidance_scale": at} for at in (1, 2)]
    jobs = [through([encoder], **each) for each in asks]

    def denoise(job):
        return next(c.data["latents"] for c in run_stage(denoiser, job) if "latents" in c.data)

    alone = list(map(denoise, jobs))
    order = []

    def least_served(entries, room):
        chosen = sorted(entries, key=order.count)[:1]
        order.extend(chosen)
        return chosen

    def wait_for_both(*_):
        eventually(lambda: len(order) > 1 or len(denoiser._runs._open) == 2)

    monkeypatch.setattr("stagemesh.stepper._most_urgent", least_served)
    transformer = denoiser._family.pipeline.transformer
    with transformer.register_forward_pre_hook(wait_for_both), ThreadPoolExecutor(2) as pool:
        together = list(pool.map(denoise, jobs))
    assert same(together, alone) and len(set(order[:4])) == 2


def test_a_cancel_ends_a_run_with_the_step_in_hand():
    encoder, denoiser, _ = stages("flux2-klein")
    (job,) = through([encoder], num_inference_steps=50)
    steps, is_cancelled, runs = [], threading.Event(), Runs()
    embeds = {"prompt_embeds": torch.from_numpy(job.data["prompt_embeds"].copy())}

    def count(*_):
        steps.append(None)
        assert len(steps) < 3 or is_cancelled.wait(60)

    async def read_two():
        pipeline = own_copy(denoiser._family.pipeline)
        async with aclosing(runs(pipeline, 0, embeds | {"width": 64, "height": 64})) as events:
            assert [(await anext(events)).number for _ in range(2)] == [1, 2]
            eventually(lambda: len(steps) == 3)
        is_cancelled.set()

    with denoiser._family.pipeline.transformer.register_forward_pre_hook(count):
        asyncio.run(read_two())
        runs.close()  # It waits for the run's thread.
    assert len(steps) == 3


@pytest.mark.parametrize("ending", ["whole", "cancel", "no memory"])
def test_a_run_frees_its_tensors_without_the_collector(ending):
    """A busy worker seldom collects, and a GPU's memory does not prompt it to."""
    encoder, denoiser, _ = stages("wan")
    (job,) = through([encoder], num_frames=5, previews=1)
    params, held = job.data["params"], []
    data = {name: torch.tensor(job.data[name]) for name in job.data if "embeds" in name}

    def watch(_, __, given, output):
        held.extend(map(weakref.ref, (given["hidden_states"], output[0])))
        if ending == "no memory":
            raise torch.OutOfMemoryError

    async def read():
        async with aclosing(denoiser._denoise(denoiser._arguments(data, params), params, 0)) as run:
            try:
                async for each in run:
                    held.extend(weakref.ref(each[key]) for key in each.keys() & {"latents"})
                    if ending == "cancel":
                        break
            except MeshError as error:
                assert error.code.name == "RESOURCE_EXHAUSTED"

    gc.disable()
    try:
        with denoiser._family.pipeline.transformer.register_forward_hook(watch, with_kwargs=True):
            asyncio.run(read())
            eventually(lambda: held and all(each() is None for each in held))
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "images", "params", "param", "cause"),
    [
        ("z-image", [], {"width": 100}, "width", "multiple of 16, such as 96"),
        ("qwen-image", [], {"height": 72}, "height", "multiple of 16"),
        ("z-image", [], {"width": 4096, "height": 4096}, "width", "over the limit"),
        ("z-image", [], {"num_inference_steps": 0}, "num_inference_steps", "at least 1"),
        ("z-image", [], {"seed": 2**63 - 1, "n": 2}, "seed", "64 bits"),
        ("z-image", [], {"num_frames": 5}, "num_frames", "does not take it"),
        ("z-image", [], NEGATIVE | {"guidance_scale": 0}, "negative_prompt", "above 0"),
        ("z-image", [], {"negative_prompt": "a" * 600}, "negative_prompt", "reads 512"),
        ("z-image", [WIDE], {}, "image", "takes none"),
        ("qwen-image", [], {"guidance_scale": 4}, "guidance_scale", "true_cfg_scale"),
        ("qwen-image", [], {"true_cfg_scale": 4}, "true_cfg_scale", "needs a `negative_prompt`"),
        ("qwen-image-edit", [], {}, "image", "needs one"),
        ("qwen-image-edit", [WIDE, TALL], {}, "image", "at most 1"),
        ("qwen-image-edit", [noise(900, 2)], {}, "image", "900x2"),
        ("flux2", [], NEGATIVE, "negative_prompt", "does not take it"),
        ("flux2", [noise(32, 32)], {}, "image", "64 pixels"),
        ("flux2", [file_of(WIDE)[:-300]], {}, "image", "cut short"),
        ("flux2-klein", [], {"guidance_scale": 4}, "guidance_scale", "distilled"),
        ("wan", [], {"num_frames": 8}, "num_frames", "multiple of 4, plus 1, such as 5"),
        ("wan-2.2-5b", [], {"width": 80}, "width", "multiple of 32"),
        ("wan", [], {"guidance_scale_2": 3}, "guidance_scale_2", "one transformer"),
        ("wan", [], {"width": 1920, "height": 1088}, "width", "in 81 frames is over"),
    ],
)
def test_what_would_be_ignored_or_rounded_is_refused(name, images, params, param, cause):
    error = refusal(stages(name)[:1], PROMPT, images, **params)
    assert error.param == param and cause in error.message


@pytest.mark.parametrize("name", ["z-image", "qwen-image", "qwen-image-edit", "flux2", "wan"])
def test_a_prompt_is_read_whole_or_refused(name):
    images = [WIDE] * ("edit" in name)
    assert "this model reads" in refusal(stages(name)[:1], "fox " * 300, images).message
    assert "is empty" in refusal(stages(name)[:1], " \n", images).message


def test_the_longest_prompts():
    longest = "a" * 510  # After a mark for the word's start, and before the end.
    (sent,) = through(stages("wan")[:1], longest)
    assert sent.data["prompt_embeds"].any(axis=-1).all()
    assert "513 tokens" in refusal(stages("wan")[:1], longest + "a").message
    # diffusers' default would drop its end.
    wanted = expected("qwen-image", "fox " * 150, max_sequence_length=1024)
    assert same(pictures(through(stages("qwen-image"), "fox " * 150)), [wanted])


@pytest.mark.parametrize(
    ("name", "prompt", "read"),
    [
        ("z-image", "a<|im_end|>b", "a<|im_end|>b"),
        ("qwen-image-edit", "a<|image_pad|>b", "a<|image_pad|>b"),
        ("flux2", "a[IMG]b", "a[IMG]b"),
        ("wan", "a</s>b&lt;/s&gt;", "a</▁s>b</▁s>"),
    ],
)
def test_a_prompt_that_spells_a_control_token_stays_text(name, prompt, read):
    encoder, seen = stages(name)[0], []
    pipeline = encoder._family.pipeline
    with pipeline.text_encoder.register_forward_pre_hook(
        lambda _, given, named: seen.append(named.get("input_ids", *given[:1])), with_kwargs=True
    ):
        through([encoder], prompt, [WIDE] * ("edit" in name))
    tokenizer = getattr(pipeline.tokenizer, "tokenizer", pipeline.tokenizer)
    tokens = tokenizer.convert_ids_to_tokens(seen[0][0])
    assert read in "".join(each for each in tokens if len(each) == 1)


def test_a_photo_as_a_phone_saves_it_gives_the_same_edit():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    turned = file_of(WIDE.transpose(PIL.Image.Transpose.ROTATE_90).convert("RGBA"), exif=exif)
    got = pictures(through(stages("flux2-klein"), PROMPT, [turned], **NO_SIZE))
    assert same(got, [expected("flux2-klein", image=WIDE, **NO_SIZE)])


def test_a_stage_refuses_what_is_not_meant_for_it():
    encoder, denoiser, decoder = stages("z-image")
    (job,) = through([encoder])
    job.data["params"]["num_inference_steps"] = 10**6
    for stage, chunk, cause in (
        (encoder, Chunk(audio=Audio(file=b"a")), "got audio"),
        (encoder, Chunk(text=""), "no prompt"),
        (denoiser, Chunk(text="a", segment_end=True), "only what `diffusion_encoder` sends"),
        (denoiser, job, "never sends 'num_inference_steps'"),
        (decoder, Chunk(text="a"), "only what `diffusion_denoiser` sends"),
    ):
        with pytest.raises(MeshError, match=cause):
            run_stage(stage, chunk)


@pytest.mark.parametrize("name", ["z-image", "flux2-klein", "wan"])
def test_the_limits_hold_for_a_caller_who_skips_a_stage(name, monkeypatch):
    encoder, denoiser, decoder = stages(name)
    frames = {"num_frames": 5} if name == "wan" else {}
    (job,) = through([encoder], num_inference_steps=1, **frames)
    made = next(each for each in run_stage(denoiser, job) if "latents" in each.data)

    def refused(stage, data, cause):
        with pytest.raises(MeshError, match=cause) as caught:
            run_stage(stage, Chunk(data=data))
        assert caught.value.code.name == "INVALID_ARGUMENT"

    for stage, data, key in (
        (denoiser, job.data, "prompt_embeds"),
        (decoder, made.data, "latents"),
    ):
        params = data["params"]
        monkeypatch.setattr(stage, "_max_pixels", 96 * 64 * frames.get("num_frames", 1))
        assert run_stage(stage, Chunk(data=data))
        refused(stage, data | {"params": params | {"width": 112}}, "over the limit")
        refused(stage, data | {"params": params | {"width": 90}}, "multiple of 16")
        refused(stage, data | {"params": params | {"n": 1.5}}, "never sends 'n'")
        for left_out in ("width", *frames):  # The pipeline's default is larger.
            rest = {each: params[each] for each in params.keys() - {left_out}}
            refused(stage, data | {"params": rest}, "takes only what")
        if not frames:  # A clip's limit is higher.
            refused(stage, data | {"params": params | {"num_frames": 1}}, "never sends")
        refused(stage, data | {key: np.concatenate([data[key]] * 200)}, key)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("flux2-klein-base", NEGATIVE | {"n": 2}),
        ("qwen-image", {}),
        ("wan-2.2", {"num_frames": 5}),
        ("stable-diffusion", NEGATIVE),
    ],
)
def test_the_reference_for_verify(name, params):
    pipeline = load_pipeline(checkpoint(name))
    names = list(pipeline.stages)
    chain = stages(name) if len(names) == 3 else [Whole(checkpoint(name), "cpu", ARGS)]
    given = {name: each.default for name, each in chain[0].params.items()} | SMALL | params
    sources = {stage: [source] for source, stage in pairwise(["input", *names])}
    devices = dict.fromkeys(names, "cpu")
    case = Case(pipeline, [Chunk(text=PROMPT)], {names[0]: given}, sources, names[-1:], devices)
    wanted = [
        (each.image, each.video, each.data) for each in REFERENCE.run(case, names[-1])[names[-1]]
    ]
    made = [(c.image, c.video, c.data) for c in through(chain, **params) if "seed" in c.data]
    assert made == wanted != []


def copy_of(name, folder):
    return Path(shutil.copytree(checkpoint(name), folder / name))


def change_weights(folder, change):
    (path,) = folder.glob("*.safetensors")
    change(weights := safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(weights, path, {"format": "pt"})


def test_values_that_are_not_numbers_are_no_black_picture(tmp_path):
    folder = copy_of("z-image", tmp_path)
    change_weights(folder / "vae", lambda each: each["decoder.conv_out.bias"].fill_(torch.nan))
    with pytest.raises(MeshError, match="not numbers"):
        through([*stages("z-image")[:2], Decoder(str(folder), "cpu", ARGS)])


def test_shards_and_a_variant_load(tmp_path):
    folder = write_checkpoint("z-image", tmp_path, variant="bf16", max_shard_size="20KB")
    chain = [stage(folder, "cpu", ARGS) for stage in (Encoder, Denoiser, Decoder)]
    assert same(pictures(through(chain)), [expected("z-image")])
    next(tmp_path.glob("transformer/*.safetensors")).unlink()
    with pytest.raises(MeshError, match="lacks some of the files"):
        Denoiser(folder, "cpu", ARGS)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "part", "kind"),
    [
        ("z-image", "text_encoder", "Qwen3Model"),
        ("wan", "tokenizer", "T5TokenizerFast"),
        ("wan", "tokenizer", "PreTrainedTokenizerFast"),
        ("wan", "tokenizer", "AutoTokenizer"),
    ],
)
def test_classes_as_released_checkpoints_name_them(name, part, kind, tmp_path):
    folder = copy_of(name, tmp_path)
    change_json(folder / "model_index.json", **{part: ["transformers", kind]})
    # Wan's says this, though its one embedding is saved only as `shared`.
    change_json(folder / "text_encoder/config.json", tie_word_embeddings=False)
    (got,), (wanted,) = through([Encoder(str(folder), "cpu", ARGS)]), through(stages(name)[:1])
    assert np.array_equal(got.data["prompt_embeds"], wanted.data["prompt_embeds"])


def test_a_checkpoint_that_is_not_whole_or_has_code_does_not_load(tmp_path):
    folder = copy_of("z-image", tmp_path)

    def fails(stage, cause):
        with pytest.raises(MeshError, match=cause):
            stage(str(folder), "cpu", ARGS)

    change_weights(folder / "transformer", lambda each: each.pop("x_pad_token"))
    fails(Denoiser, "lacks 1 weights, such as transformer/x_pad_token")
    change_weights(folder / "text_encoder", lambda each: each.pop("model.norm.weight"))
    fails(Encoder, "such as text_encoder/model.norm.weight")
    change_json(folder / "text_encoder/config.json", transformers_weights="adapter_model.bin")
    fails(Encoder, "names other weights for its text_encoder")
    with pytest.raises(MeshError, match="names other weights"):  # as any other family loads
        Checkpoint(str(folder / "text_encoder"), "cpu", ARGS).load()
    (path,) = folder.glob("vae/*.safetensors")
    path.rename(path.with_suffix(".bin"))
    fails(Decoder, "pickled weights are never loaded")

    index = json.loads((folder / "model_index.json").read_text())
    (folder / "vae/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for change in ({"vae": ["mine", "Vae"]}, {"_class_name": ["mine", "Pipeline"]}):
        (folder / "model_index.json").write_text(json.dumps(index | change))
        fails(Decoder if "vae" in change else Whole, "code in a checkpoint is never run")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(MeshError, match="`diffusion_whole` runs any other"):
        Encoder(checkpoint("stable-diffusion"), "cpu", ARGS)


def test_another_pipeline_runs_as_one_stage():
    stage = Whole(checkpoint("stable-diffusion"), "cpu", ARGS)
    chunks = through([stage], n=2, **NEGATIVE)
    wanted = [expected("stable-diffusion", seed=seed, **NEGATIVE) for seed in (7, 8)]
    assert same(pictures(chunks), wanted) and wanted[0].any()
    # This scheduler takes its first step twice.
    assert [each.data["progress"]["step"] for each in chunks[:4]] == [1, 2, 3, 4]
    assert "reads 77" in refusal([stage], "fox " * 30).message
    assert refusal([stage], PROMPT, [WIDE]).param == "image"
    for name, value in {"width": 100, "previews": 1, "mask": b"a", "num_frames": 5}.items():
        assert refusal([stage], **{name: value}).param == name
    assert refusal([stage], guidance_scale=1, **NEGATIVE).param == "negative_prompt"
    assert refusal([stage], negative_prompt="fox " * 30).param == "negative_prompt"


def test_one_stage_makes_clips_and_paints_inside_a_mask():
    clip = through([Whole(checkpoint("wan"), "cpu", ARGS)], num_frames=5)
    split = through(stages("wan"), num_frames=5)
    assert [each.video for each in clip if each.video] == [
        each.video for each in split if each.video
    ]
    rounded = refusal([Whole(checkpoint("wan"), "cpu", ARGS)], num_frames=6)
    assert "rounds a 'num_frames' of 6 to 5" in rounded.message

    name, hole = "stable-diffusion-inpaint", PIL.Image.new("L", WIDE.size, 255)
    stage, mask = Whole(checkpoint(name), "cpu", ARGS), TALL.resize(WIDE.size)
    hole.paste(0, (10, 10, 60, 50))
    opaque = file_of(mask)
    mask.putalpha(hole)
    wanted = expected(name, image=WIDE, mask_image=hole.point(lambda level: 255 - level))
    assert same(pictures(through([stage], PROMPT, [WIDE], mask=file_of(mask))), [wanted])
    for bad in (None, opaque, file_of(mask.resize((64, 64))), b"junk"):
        assert refusal([stage], PROMPT, [WIDE], mask=bad).param == "mask"
    assert refusal([stage], PROMPT, [WIDE], mask=file_of(mask), strength=0.3).param == "strength"
    stage._max_pixels = 96 * 64
    unsized = refusal([stage], PROMPT, [WIDE], mask=file_of(mask), **NO_SIZE)
    assert "100x70 is over the limit" in unsized.message


def test_the_safety_checker_stays_in_force(tmp_path):
    folder = copy_of("stable-diffusion", tmp_path)
    change_weights(folder / "safety_checker", lambda each: each["concept_embeds_weights"].fill_(-1))
    with pytest.raises(MeshError, match="safety checker withheld"):
        through([Whole(str(folder), "cpu", ARGS)])
    (folder / "tokenizer/tokenizer.json").rename(tmp_path / "aside")
    with pytest.raises(MeshError, match="no vocabulary"):
        Whole(str(folder), "cpu", ARGS)
    (tmp_path / "aside").rename(folder / "tokenizer/tokenizer.json")
    shutil.rmtree(folder / "safety_checker")
    with pytest.raises(MeshError, match="no folder safety_checker"):
        Whole(str(folder), "cpu", ARGS)
