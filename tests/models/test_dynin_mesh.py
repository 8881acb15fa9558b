"""A tiny Dynin-Omni as three gRPC services, against the same stages in this process."""

import base64
import contextlib
import functools
import io
import re
import wave

import grpc
import numpy as np
import PIL.Image
import pytest
import torch

import dynin_kit as kit
import stagemesh
from http_kit import openai_client
from meshes import Talk, cli, failure, replicas, wait_until_idle
from paths import DATA, ROOT, SHARED
from stage_calls import loaded
from stagemesh import Chunk
from stagemesh_services.kit import run_stage
from stagemesh_services.models.dynin.decoders import Token2Audio, Token2Image
from stagemesh_services.models.dynin.token2text import Token2Text

UPSTREAM = SHARED / "stage-args/dynin_omni.yaml"
OWN = DATA / "vllm_omni/dynin.yaml"
needs_upstream = pytest.mark.skipif(not UPSTREAM.exists(), reason="needs ../shared/stage-args")
PARAMS = {
    "text": {"max_tokens": 8, "block_length": 4, "temperature": 0.7, "seed": 1},
    "image": {"resolution": 64, "steps": 4, "seed": 2},
    "audio": {"max_tokens": 12, "steps": 4, "seed": 3},
}
STAGES = ("token2text", "token2image", "token2audio")
VOICE = {"gender": "male", "emotion": "happy"}
IDLE = """
class Idle:
    def __init__(self, model, device, args): ...
    async def __call__(self, request): yield
"""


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
    where = {"model": kit.checkpoint(), "device": device}
    with loaded(Token2Text, **where) as backbone:
        made = {
            kind: kit.run(backbone, [Chunk(text="a fox")], outputs=[kind], **params)
            for kind, params in PARAMS.items()
        }
    (image,) = run_stage(Token2Image, made["image"], **where)
    (audio,) = run_stage(Token2Audio, made["audio"], params=VOICE, **where)
    return [chunk.text for chunk in made["text"]], image.image, audio.audio


def ask(client, kind, inputs="a fox", outputs=None, **more):
    params = {"token2text": PARAMS[kind] | more, "token2audio": VOICE}
    stream = client.generate(inputs, outputs=outputs or [kind], params=params, timeout=120)
    chunks = list(stream)
    assert not any(chunk.data for chunk in chunks)
    return [c for c in chunks if c.text or c.token_ids or c.image or c.audio]


def check_all_three(client, device, out):
    assert len({replica.pid for name in STAGES for replica in replicas(client, name)}) == 3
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

    # A task whose result nobody asked for is an error, and never an empty success.
    for kind, task in {"text": "t2t", "image": "t2i", "audio": "t2s"}.items():
        for other in set(PARAMS) - {kind}:
            with pytest.raises(stagemesh.MeshError, match=f"makes {kind}, which is not a req"):
                ask(client, kind, outputs=[other], task=task)
    wait_until_idle(client)


@pytest.mark.gpu
@kit.needs_gpu
@needs_upstream
def test_the_upstream_file_with_all_three_stages_on_gpu_0(tmp_path):
    with launch(UPSTREAM, model=kit.checkpoint()) as client:
        check_all_three(client, "cuda", tmp_path)


def test_the_upstream_file_unchanged_or_else_its_equivalent(tmp_path):
    with launch(UPSTREAM if UPSTREAM.exists() else OWN, model=kit.checkpoint(), cpu=True) as client:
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

        # The OpenAI route sends a picture in its own turn, and a follow-up still sees it.
        url = f"data:image/png;base64,{base64.b64encode(kit.png().data).decode()}"
        question = [{"type": "text", "text": "What?"}]
        rest = [{"role": "assistant", "content": "A fox."}, {"role": "user", "content": "Why?"}]
        blind, seeing = (
            openai_client(client).chat.completions.create(
                model="dynin", messages=[{"role": "user", "content": first}, *rest], max_tokens=1
            )
            for first in (question, [{"type": "image_url", "image_url": {"url": url}}, *question])
        )
        assert seeing.usage.prompt_tokens - blind.usage.prompt_tokens == 30 * 30 + 3

        # A request names no code, repository or path.
        for stage, name in [("token2text", "image_codec"), ("token2audio", "output_wav_file")]:
            params = {"token2text": PARAMS["audio"], stage: {name: str(tmp_path)}}
            error = failure(client.generate("hi", outputs=["audio"], params=params))
            assert (error.code, error.stage) == (grpc.StatusCode.INVALID_ARGUMENT, stage)
        wait_until_idle(client)


@pytest.fixture
def renamed(tmp_path):
    """The built-in pipeline, with other names for its stages."""
    text = (ROOT / "configs/dynin.yaml").read_text()
    for kind, name in {"text": "brain", "image": "painter", "audio": "mouth"}.items():
        text = re.sub(rf"\btoken2{kind}", name, text)
    (path := tmp_path / "renamed.yaml").write_text(text)
    return path


def test_stages_may_have_any_names(renamed):
    texts, image, audio = in_one_process("cpu")
    with launch(renamed, model=kit.checkpoint(), cpu=True) as client:

        def made(kind, task):
            params = {"brain": PARAMS[kind] | {"task": task}, "mouth": VOICE}
            stream = client.generate("a fox", params=params, timeout=120)
            got = [chunk.image or chunk.audio or chunk.text for chunk in stream]
            counted = {each.stage for each in stream.summary.stages if each.output_tokens}
            assert counted == {"brain"}
            return list(filter(None, got))

        assert made("text", "t2t") == texts
        assert (made("image", "t2i"), made("audio", "t2s")) == ([image], [audio])


@pytest.mark.parametrize("kind", PARAMS)
def test_verify_uses_the_reference_under_any_names(renamed, kind):
    params = PARAMS[kind] | ({"max_tokens": 2} if kind == "audio" else {})
    flags = [f"--param=brain.{name}={value}" for name, value in params.items()]
    flags += [f"--model={kit.checkpoint()}", "--cpu", "--text=a fox", f"--output={kind}"]
    # A decoder that the request does not reach need not load.
    renamed.with_name("idle.py").write_text(IDLE)
    for made, name in {"image": "painter", "audio": "mouth"}.items():
        if made != kind:
            flags.append(f"--set=stages.{name}.uses=idle:Idle")
    done = cli("verify", renamed, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "transformers' Llama" in done.stdout and kind in done.stdout
