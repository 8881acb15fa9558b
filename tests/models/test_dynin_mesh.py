"""A tiny Dynin-Omni as three gRPC services, against the same stages in this process."""

import contextlib
import functools
import io
import wave

import grpc
import numpy as np
import PIL.Image
import pytest
import torch

import dynin_kit as kit
import stagemesh
from meshes import Talk, cli, failure, replicas, wait_until_idle
from paths import DATA, SHARED
from stagemesh import Chunk
from stagemesh.params import resolve
from stagemesh.pipeline.load import load_pipeline
from stagemesh_services.models.dynin.decoders import Token2Audio, Token2Image
from stagemesh_services.models.dynin.token2text import Token2Text
from stagemesh_services.verify import Case

UPSTREAM = SHARED / "stage-args/dynin_omni.yaml"
OWN = DATA / "vllm_omni/dynin.yaml"
needs_upstream = pytest.mark.skipif(not UPSTREAM.exists(), reason="needs ../shared/stage-args")
PARAMS = {
    "text": {"max_tokens": 8, "block_length": 4, "temperature": 0.7, "seed": 1},
    "image": {"resolution": 64, "steps": 4, "seed": 2},
    "audio": {"max_tokens": 12, "steps": 4, "seed": 3},
}
VOICE = {"gender": "male", "emotion": "happy"}


@contextlib.contextmanager
def launch(pipeline, **options):
    """With one thread on both sides, since the number of threads changes how sums round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            with stagemesh.launch(pipeline, **options) as client:
                yield client
    finally:
        torch.set_num_threads(threads)


@functools.cache
def in_one_process(device):
    folder = str(kit.checkpoint())
    backbone = Token2Text(folder, device, {})
    made = {
        kind: kit.run(backbone, [Chunk(text="a fox")], outputs=[kind], **params)
        for kind, params in PARAMS.items()
    }
    (image,) = kit.run(Token2Image(folder, device, {}), made["image"])
    (audio,) = kit.run(Token2Audio(folder, device, {}), made["audio"], **VOICE)
    return [chunk.text for chunk in made["text"]], image.image, audio.audio


def ask(client, kind, inputs="a fox", outputs=None, **more):
    params = {"token2text": PARAMS[kind] | more, "token2audio": VOICE}
    stream = client.generate(inputs, outputs=outputs or [kind], params=params, timeout=120)
    return [c for c in stream if c.text or c.token_ids or c.data or c.image or c.audio]


def check_all_three(client, device, out):
    assert len({replica.pid for replica in replicas(client)}) == 3
    texts, image, audio = in_one_process(device)
    assert len(texts) == 2 and all(texts)
    assert [chunk.text for chunk in ask(client, "text")] == texts

    assert [chunk.image for chunk in ask(client, "image")] == [image]
    picture = PIL.Image.open(io.BytesIO(image.data))
    assert (picture.format, picture.size) == ("PNG", (64, 64)) and np.std(picture) > 10

    params = [f"token2text.{name}={value}" for name, value in PARAMS["audio"].items()]
    params += [f"token2audio.{name}={value}" for name, value in VOICE.items()]
    flags = [f"--param={each}" for each in params] + ["--output=audio", f"--out={out}"]
    done = cli("run", "--address", client.address, "--text", "a fox", *flags)
    assert done.returncode == 0, done.stderr
    with wave.open(str(out / "token2audio.wav")) as sound:
        assert (sound.getframerate(), sound.readframes(-1)) == (22050, audio.pcm)
    assert audio.samples().std() > 0.02

    # With every output requested, the task decides, and the client sees nobody's codes.
    everything = ["text", "image", "audio"]
    assert [c.text for c in ask(client, "text", outputs=everything)] == texts
    assert [c.image for c in ask(client, "image", outputs=everything, task="t2i")] == [image]
    assert [c.audio for c in ask(client, "audio", outputs=everything, task="t2s")] == [audio]
    assert [c.audio for c in ask(client, "audio", outputs=["text", "audio"])] == [audio]
    wait_until_idle(client)


@needs_upstream
def test_the_upstream_file_unchanged(tmp_path):
    with launch(UPSTREAM, model=kit.checkpoint(), cpu=True) as client:
        check_all_three(client, "cpu", tmp_path)


@pytest.mark.gpu
@kit.needs_gpu
@needs_upstream
def test_the_upstream_file_with_all_three_stages_on_gpu_0(tmp_path):
    with launch(UPSTREAM, model=kit.checkpoint()) as client:
        check_all_three(client, "cuda", tmp_path)


def test_an_equivalent_chain(tmp_path):
    with launch(OWN, model=kit.checkpoint(), cpu=True) as client:
        check_all_three(client, "cpu", tmp_path)

        talk = Talk()
        params = {"token2text": PARAMS["audio"]}
        stream = iter(client.generate(talk, outputs=["audio"], params=params, timeout=120))
        for turn, text in enumerate(["one", "two"]):
            talk.say(Chunk(text=text, segment_end=True))
            chunk = next(stream)
            assert (chunk.turn, chunk.segment_end, bool(chunk.audio)) == (turn, True, True)
        talk.end()
        assert not list(stream)


def test_a_checkpoint_fans_out_to_the_one_decoder_needed(tmp_path):
    with launch(kit.checkpoint(), cpu=True) as client:
        check_all_three(client, "cpu", tmp_path)

        stream = client.generate("a fox", outputs=["audio"], params={"token2text": PARAMS["audio"]})
        list(stream)
        assert {each.stage for each in stream.summary.stages} == {"token2text", "token2audio"}

        (edited,) = ask(client, "image", [Chunk(image=kit.png()), Chunk(text="bluer")])
        assert PIL.Image.open(io.BytesIO(edited.image.data)).size == (64, 64)

        # A request names no code, repository or path.
        for stage, name in [("token2text", "image_codec"), ("token2audio", "output_wav_file")]:
            params = {"token2text": PARAMS["audio"], stage: {name: str(tmp_path)}}
            error = failure(client.generate("hi", outputs=["audio"], params=params))
            assert (error.code, error.stage) == (grpc.StatusCode.INVALID_ARGUMENT, stage)
        wait_until_idle(client)


def test_the_reference_of_verify_reproduces_the_image():
    folder = str(kit.checkpoint())
    pipeline = load_pipeline(folder, ["stages.token2text.args.dtype=float32"])
    inputs = [Chunk(text="a fox")]
    params = {"token2text": resolve(Token2Text.params, PARAMS["image"]), "token2image": {}}
    sources = {"token2text": ["input"], "token2image": ["token2text"]}
    case = Case(pipeline, inputs, params, sources, ["token2image"], dict.fromkeys(sources, "cpu"))
    (expected,) = Token2Image.reference.run(case, "token2image")["token2image"]

    backbone = Token2Text(folder, "cpu", {"dtype": "float32"})
    codes = kit.run(backbone, inputs, outputs=["image"], **PARAMS["image"])
    assert kit.run(Token2Image(folder, "cpu", {}), codes)[0].image == expected.image
