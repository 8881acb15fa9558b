"""SmolVLM2 against transformers, which reads the same files with a decoder of its own."""

import asyncio
import json
import sys
from fractions import Fraction

import numpy as np
import PIL.Image
import pytest
import torch
from num2words import num2words
from PIL import ImageDraw
from transformers.utils.import_utils import is_torchvision_greater_or_equal
from transformers.video_utils import load_video

import vision_kit
from clips import filmed, noise
from gpu_kit import needs_gpu
from meshes import cli
from stage_calls import Call, call, loaded
from stagemesh import Chunk, MeshError, Video
from stagemesh_services.kit import Clip, encode_png
from stagemesh_services.models.smolvlm.clips import MOST_FRAMES, spelt
from stagemesh_services.models.smolvlm.encoder import Encoder

REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
CLIPS = {
    "under a second": filmed(noise(4)),
    "rounded up": filmed(noise(80, 48, 80), rate=Fraction(30000, 1001)),
    "without its ends": filmed(noise(150, 32, 32), rate=2),
}
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
SHORT = CLIPS["rounded up"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return vision_kit.checkpoint(tmp_path_factory.mktemp("smolvlm2"), is_second=True)


@pytest.fixture(scope="module")
def whole(checkpoint):
    return vision_kit.WholeModel(checkpoint)


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]
)
def encoder(checkpoint, request):
    torch.backends.cudnn.allow_tf32 = False
    with loaded(Encoder, checkpoint, request.param, dtype="float32") as stage:
        yield stage


def embeds(encoder, *chunks, **params):
    first, *_ = asyncio.run(call(encoder, chunks, ["answer"], **params))
    return torch.as_tensor(first.embeds).cpu()


def their_inputs(whole, path, before, after, **options):
    processor = whole.processor
    frames, facts = load_video(
        str(path),
        backend="pyav",
        sample_indices_fn=lambda metadata: processor.video_processor.sample_frames(
            metadata, **options
        ),
    )
    parts = [{"type": "text", "text": before}] * bool(before)
    parts += [{"type": "video"}, {"type": "text", "text": after}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, videos=[[frames]], video_metadata=[facts], return_tensors="pt")


def assert_same(got, whole, inputs):
    wanted = whole.model(**inputs, output_hidden_states=True).hidden_states[0][0]
    torch.testing.assert_close(got, wanted, **CLOSE)


@pytest.mark.skipif(
    not is_torchvision_greater_or_equal("0.27"),
    reason="with an older torchvision, transformers resizes a clip by the wrong filter",
)
@pytest.mark.parametrize("most", [None, 2])
@pytest.mark.parametrize("name", CLIPS)
def test_a_clips_prompt_equals_transformers(encoder, whole, tmp_path, name, most):
    (path := tmp_path / "clip.mp4").write_bytes(CLIPS[name].data)
    message = {"role": "user", "content": ["See ", CLIPS[name], "\nWhy?"]}
    got = embeds(encoder, Chunk(messages=[message]), video_frames=most)
    assert_same(got, whole, their_inputs(whole, path, "See ", "\nWhy?", num_frames=most))


def test_a_pictures_prompt_equals_transformers(encoder, whole):
    picture = vision_kit.noise()
    got = embeds(encoder, Chunk(image=encode_png(picture), text="Why?"))
    assert_same(got, whole, whole.inputs(("user", picture, "Why?")))


def test_clips_and_pictures_keep_their_places_and_words_stay_words(encoder):
    def rows(*parts):
        got = embeds(encoder, Chunk(messages=[{"role": "user", "content": ["a", *parts, "b"]}]))
        return got[before:after]

    blank, other = (embeds(encoder, Chunk(text=text)) for text in ("ab", "a?b"))
    before = int((blank != other[:-1]).any(1).nonzero()[0])
    after = before - len(blank)
    parts = [SHORT, encode_png(vision_kit.noise()), "<video>", CLIPS["under a second"], SHORT]
    assert len(rows("<video>")) == len("<video>")
    torch.testing.assert_close(rows(*parts), torch.cat([rows(each) for each in parts]), **CLOSE)


def test_the_counts_are_spelt_as_transformers_spells_them():
    assert all(spelt(n) == num2words(n) for n in range(1, MOST_FRAMES + 1))


def test_serving_needs_no_num2words(checkpoint, encoder, monkeypatch):
    monkeypatch.setitem(sys.modules, "num2words", None)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    with loaded(Encoder, checkpoint, dtype="float32") as bare:
        got, wanted = (embeds(each, Chunk(video=SHORT)) for each in (bare, encoder))
    torch.testing.assert_close(got, wanted, **CLOSE)


def test_a_bad_clip_is_named_and_one_too_long_is_not_decoded(encoder, monkeypatch):
    monkeypatch.setattr(Clip, "encode", pytest.fail)
    with pytest.raises(MeshError, match=r"video 2: .* cut short"):
        embeds(encoder, Chunk(video=SHORT), Chunk(video=Video(SHORT.data[:-9])))
    with pytest.raises(MeshError, match="a video takes fewer with a lower video_frames"):
        embeds(encoder, *[Chunk(video=CLIPS["without its ends"])] * 9, video_frames=99)


def test_a_cancel_stops_a_clip(encoder, monkeypatch):
    async def run():
        has_begun, has_stopped = asyncio.Event(), asyncio.Event()

        async def encode(*_):
            has_begun.set()
            try:
                await asyncio.Event().wait()
            finally:
                has_stopped.set()

        monkeypatch.setattr(Clip, "encode", encode)
        request = Call(encoder, Chunk(video=filmed(3)), None)
        await has_begun.wait()
        request.task.cancel()
        await has_stopped.wait()

    asyncio.run(run())


def test_the_first_smolvlm_refuses_a_clip(tmp_path):
    refused = pytest.raises(MeshError, match="takes text, messages, image; got video")
    with loaded(Encoder, vision_kit.checkpoint(tmp_path)) as first, refused:
        embeds(first, Chunk(video=SHORT))


@pytest.mark.models
def test_the_real_model_watches_a_browsers_clip_as_the_whole_model_does(tmp_path):
    frames = []
    for at in range(20):
        frames.append(PIL.Image.new("RGB", (320, 240), "white"))
        ImageDraw.Draw(frames[-1]).ellipse((10 + 10 * at, 80, 90 + 10 * at, 160), "red")
    (path := tmp_path / "clip.webm").write_bytes(
        filmed(list(map(np.asarray, frames)), "webm", live=True).data
    )
    asked = (
        "--video",
        path,
        "--text",
        "What colour is the circle?",
        "--param",
        "answer.max_tokens=8",
    )
    result = cli("verify", REAL, *asked, "--cpu", "--json")
    report = json.loads(result.stdout)["stages"]["answer"]
    assert report["independent"] and result.returncode == 0, report
    assert "red" in report["fields"]["text"]["detail"].lower()
