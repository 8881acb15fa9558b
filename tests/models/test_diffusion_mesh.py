"""Diffusion through real meshes: the example, the image routes, and `stagemesh run`."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import av
import openai
import PIL.Image
import PIL.ImageOps
import pytest
import torch

import stagemesh
from diffusion_kit import (
    PROMPT,
    SMALL,
    checkpoint,
    expected,
    file_of,
    noise,
    pictures,
    pixels,
    same,
)
from http_kit import openai_client, picture, post, posted, user
from meshes import cli, failure, metric, replicas, wait_until_idle
from paths import ROOT
from stagemesh import Audio, Chunk
from stagemesh_services.models.diffusion.results import result

NAME = "flux2-klein-base"
ASKED = {"prompt": PROMPT, "size": "96x64", "extra_body": {"seed": 7, "num_inference_steps": 3}}
PHOTOS = [noise(100, 70), noise(64, 80, 1)]
FILES = [(f"{at}.png", file_of(each)) for at, each in enumerate(PHOTOS)]
with_models = pytest.mark.models


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Here and in the workers, since the number of threads changes how a CPU rounds."""
    before = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def mesh():
    overrides = [
        "stages.listen.model=openai/whisper-tiny",
        "stages.think.model=HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    example = ROOT / "examples/spoken_picture.yaml"
    with stagemesh.launch(example, model=checkpoint(NAME), overrides=overrides, cpu=True) as client:
        yield client


@pytest.fixture
def api(mesh):
    return openai_client(mesh)


def draw(mesh, prompt=PROMPT, **params):
    return mesh.generate(prompt, entry="encode", params={"encode": SMALL | params})


def decoded(entries):
    return [pixels(base64.b64decode(each.b64_json)) for each in entries]


@with_models
def test_a_spoken_request_becomes_a_picture_with_a_spoken_reply(mesh):
    request = Chunk(audio=Audio.from_file(ROOT / "examples/question.wav"))
    chunks = list(mesh.generate(request, params={"encode": SMALL, "think": {"max_tokens": 16}}))
    heard, reply = ("".join(c.text for c in chunks if c.source == s) for s in ("listen", "think"))
    assert "ocean" in heard
    assert same(pictures(chunks), [expected(NAME, reply)])
    spoken = mesh.generate([Chunk(audio=c.audio) for c in chunks if c.audio], outputs=["listen"])
    assert "ocean" in reply and "ocean" in "".join(chunk.text for chunk in spoken)


@with_models
def test_requests_at_once_each_get_their_own_picture(mesh):
    asks = [{"seed": at, "width": 64 + 16 * at, "num_inference_steps": 5 - at} for at in range(4)]
    streams = [draw(mesh, f"fox {at}", **each) for at, each in enumerate(asks)]
    assert failure(draw(mesh, "fox " * 200)).param == "text"
    with ThreadPoolExecutor(4) as pool:
        got = [each for (each,) in pool.map(pictures, streams)]
    assert same(got, [expected(NAME, f"fox {at}", **each) for at, each in enumerate(asks)])


@with_models
def test_a_cancel_frees_the_denoiser(mesh):
    def steps():
        address = replicas(mesh, "denoise")[0].http_address
        return metric(mesh, "stagemesh_engine_step_seconds_count", address)

    before, stream = steps(), draw(mesh, width=1024, height=1024, num_inference_steps=200)
    assert next(iter(stream)).data == {"progress": {"index": 0, "step": 1, "steps": 200}}
    stream.cancel()
    wait_until_idle(mesh)
    assert same(pictures(draw(mesh)), [expected(NAME)])
    assert steps() - before < 200


@with_models
def test_generations(api):
    made = api.images.generate(**ASKED, n=2, output_format="png")
    assert same(decoded(made.data), [expected(NAME), expected(NAME, seed=8)])

    events = list(api.images.generate(**ASKED, n=2, stream=True, partial_images=2))
    kinds = ["image_generation.partial_image"] * 2 + ["image_generation.completed"]
    assert [each.type for each in events] == kinds * 2
    assert [getattr(each, "partial_image_index", None) for each in events] == [0, 1, None] * 2
    assert {each.size for each in events} == {"96x64"}
    assert same(decoded(events[2::3]), decoded(made.data))
    assert not same(decoded(events[1:2]), decoded(events[2:3]))


@with_models
def test_edits(mesh, api):
    assert same(
        decoded(api.images.edit(**ASKED, image=FILES[0]).data), [expected(NAME, image=PHOTOS[0])]
    )
    wanted = [expected(NAME, image=PHOTOS)]
    preview, last = api.images.edit(**ASKED, image=FILES, stream=True, partial_images=1)
    assert (preview.type, last.type) == ("image_edit.partial_image", "image_edit.completed")
    assert same(decoded([last]), wanted)
    linked = [{"image_url": picture(file)["image_url"]["url"]} for _, file in FILES]
    assert same(decoded(api.images.edit(**ASKED, images=linked).data), wanted)
    status, body = post(mesh, "/v1/images/edits", {"prompt": PROMPT})
    assert (status, body["error"]["param"]) == (400, "image")


@with_models
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"size": "100x64"}, "size"),
        ({"size": "100x64", "stream": True}, "size"),
        ({"prompt": "fox " * 200}, "prompt"),
        ({"partial_images": 1}, "partial_images"),
        ({"partial_images": 4, "stream": True}, "partial_images"),
        ({"output_format": "jpeg"}, "output_format"),
        ({"extra_body": {"image": "data:;base64,AAAA"}}, "image"),
        ({"image": FILES[0], "mask": FILES[0]}, "mask"),
        ({"image": FILES[0], "prompt": "fox " * 200}, "prompt"),
        ({"image": FILES[0], "input_fidelity": "high"}, "input_fidelity"),
        ({"image": ("cut.png", FILES[0][1][:-300])}, "image"),
        ({"images": [{"file_id": "file-1"}]}, "images[0].file_id"),
    ],
)
def test_the_routes_refuse_by_name(api, fields, param):
    route = api.images.edit if fields.keys() & {"image", "images"} else api.images.generate
    with pytest.raises(openai.BadRequestError) as caught:
        route(**ASKED | fields)
    assert caught.value.param == param


@with_models
def test_a_preview_is_never_the_result(mesh, tmp_path):
    params = {"encode": SMALL | {"previews": 2}}
    body = {"task": "draw", "messages": [user(PROMPT)], "params": params}
    with posted(mesh, "/console/run", body) as link:
        lines = link.getresponse().read().decode().split("data: ")[1:]
    (url,) = (event["image"] for event in map(json.loads, lines) if "image" in event)
    assert same([pixels(base64.b64decode(url.partition(",")[2]))], [expected(NAME)])

    flags = [f"--param=encode.{name}={value}" for name, value in params["encode"].items()]
    flags += ["--address", mesh.address, "--entry=encode", "--text", PROMPT, "--out", tmp_path]
    done = cli("run", *flags)
    assert "decode: step 1 of 3\ndecode: step 2 of 3\ndecode: step 3 of 3\n" in done.stderr
    assert "decode used the seed 7" in done.stderr and "also sent data" not in done.stderr
    names = sorted(each.name for each in tmp_path.iterdir())
    assert names == ["decode.png", "decode.preview.2.png", "decode.preview.png"]
    assert same([pixels((tmp_path / "decode.png").read_bytes())], [expected(NAME)])


def test_run_writes_a_clip_from_a_checkpoint(tmp_path):
    params = SMALL | {"num_frames": 5}
    flags = [f"--param=encode.{name}={value}" for name, value in params.items()]
    done = cli("run", checkpoint("wan-2.2"), "--cpu", "--text", PROMPT, "--out", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    frames = expected("wan-2.2", num_frames=5) / 255
    assert (tmp_path / "decode.mp4").read_bytes() == result(frames, 7, 16).video.data
    with av.open(tmp_path / "decode.mp4") as file:
        assert [(each.width, each.height) for each in file.decode()] == [(96, 64)] * 5


def test_a_mask_reaches_a_pipeline_that_runs_as_one_stage():
    name, hole = "stable-diffusion-inpaint", PIL.Image.new("L", PHOTOS[0].size)
    hole.paste(255, (10, 10, 60, 50))
    mask = PHOTOS[0].copy()
    mask.putalpha(PIL.ImageOps.invert(hole))
    with stagemesh.launch(checkpoint(name), cpu=True) as mesh:
        made = openai_client(mesh).images.edit(**ASKED, image=FILES[0], mask=file_of(mask))
    assert same(decoded(made.data), [expected(name, image=PHOTOS[0], mask_image=hole)])
