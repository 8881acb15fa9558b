"""Qwen3-Omni's code2wav with state, against transformers' decode of the whole speech."""

import asyncio

import numpy as np
import pytest
import torch
from examples.tiny_qwen3_omni import write_checkpoint
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from gpu_kit import DEVICE, needs_gpu, needs_kernels, pretend_graphs
from stage_calls import call, loaded
from stagemesh import Chunk
from stagemesh_services.engines import cuda_graph
from stagemesh_services.kit import Checkpoint, run_stage
from stagemesh_services.kit.codec import snake
from stagemesh_services.kit.vocoder_passes import Codec, WithState
from stagemesh_services.models.qwen3_omni.code2wav import Code2Wav, decoder_of
from stagemesh_services.models.qwen3_omni.network import load_part

on_gpu = [pytest.mark.gpu, needs_gpu]
TINY = {
    "codebook_size": 64,
    "num_quantizers": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "decoder_dim": 32,
}
# Shared keys, biases, a short window, and a silent start that is longer than a frame.
ODD = {
    "num_key_value_heads": 2,
    "attention_bias": True,
    "sliding_window": 5,
    "upsample_rates": (2, 3, 2),
    "upsampling_ratios": (),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("omni")))


@pytest.fixture(params=["cpu", "buckets", pytest.param("cuda", marks=on_gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "buckets":
        pretend_graphs(monkeypatch)
    if request.param != "cpu":
        monkeypatch.setattr(cuda_graph._Graphed, "plain", without_a_graph)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def without_a_graph(*_):
    raise AssertionError("a pass ran without a graph")


@torch.no_grad()
def random_model(**settings):
    """No weight is trivial, unlike the snakes, biases and scales of the tiny checkpoint."""
    torch.manual_seed(0)
    model = modeling.Qwen3OmniMoeCode2Wav(modeling.Qwen3OmniMoeCode2WavConfig(**settings))
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=0.5 * weight[0].numel() ** -0.5)
        elif name.endswith(("norm.weight", "scale", "gamma")):
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=0.03 if name.endswith("bias") else 0.3)
    model.decoder[-1].conv.weight *= 0.3  # So that clipping hides nothing.
    return model.eval().requires_grad_(False)


def speeches(config, *lengths):
    random = np.random.default_rng(0)
    return [random.integers(config.codebook_size, size=(n, config.num_quantizers)) for n in lengths]


@torch.inference_mode()
def whole_decode(model, codes):
    return model(torch.from_numpy(codes.T[None]).to(model.device))[0, 0].float().cpu().numpy()


def samples_of(pieces):
    return np.frombuffer(b"".join(pieces), np.int16) / 32768


def streamed(model, device, every):
    """The sound of all the speeches at once, each in chunks of random sizes."""
    decoder = decoder_of(model)
    codec = Codec(model.config.num_quantizers, decoder.frame_samples, decoder.held_samples)
    passes, random = WithState(decoder, device, codec, 12, 3), np.random.default_rng(1)

    async def one(codes):
        cuts = random.choice([1, 1, 2, 3, 7, 12], len(codes)).cumsum()
        async with passes.stream(codes[:0]) as decode:
            parts = np.split(codes, cuts[cuts < len(codes)])
            return samples_of([await decode(part) for part in parts])

    async def twice():
        await asyncio.gather(*(one(codes[:3]) for codes in reversed(every)))  # Uses the slots.
        return await asyncio.gather(*map(one, every))

    return asyncio.run(twice())


@pytest.mark.parametrize("settings", [{}, ODD], ids=["usual", "odd"])
def test_ragged_chunks_of_many_streams_equal_the_whole_decode(device, settings):
    model = random_model(**TINY | settings).to(device)
    every = speeches(model.config, 160, 75, 30, 3, 9)
    for codes, got in zip(every, streamed(model, device, every), strict=True):
        wanted = whole_decode(model, codes)
        assert 0.01 < np.abs(wanted).max() < 1
        np.testing.assert_allclose(got, wanted, atol=4e-5, rtol=0)


@pytest.mark.parametrize(
    ("where", "settings"), [("cpu", TINY), pytest.param("cuda", {}, marks=on_gpu)]
)
def test_bfloat16_is_as_near_to_float32_as_it_is_in_transformers(where, settings, caplog):
    model = random_model(**settings).to(where)
    for weight in model.parameters():
        weight.data = weight.bfloat16().float()
    [codes] = every = speeches(model.config, 80)
    exact = whole_decode(model, codes)
    for weight in model.parameters():
        weight.data = weight.bfloat16()
    [got] = streamed(model, torch.device(where), every)
    assert np.linalg.norm(got - exact) < 1.5 * np.linalg.norm(whole_decode(model, codes) - exact)
    assert not [each for each in caplog.messages if "runs without" in each]


@pytest.mark.parametrize("context", [1, 25])
def test_chunks_grow_and_lose_no_samples(folder, context):
    model = load_part(Checkpoint(folder, args={"dtype": "float32"}), "code2wav")
    [codes] = speeches(model.config, 100)
    frames = [Chunk(data={"codes": part}) for part in torch.from_numpy(codes).split(7)]
    args = {"first_chunk_frames": 4, "context_frames": context}
    pieces = [chunk.audio.pcm for chunk in run_stage(Code2Wav, frames, model=folder, args=args)]
    sizes = [len(each) // 2 for each in pieces]
    assert sizes == [4 * 1920 - 555, *(1920 * frames for frames in (8, 16, 25, 25, 22))]
    np.testing.assert_allclose(samples_of(pieces), whole_decode(model, codes), atol=4e-5, rtol=0)


def test_the_stage_serves_many_requests_with_its_default_settings(folder, device):
    model = load_part(Checkpoint(folder, args={"dtype": "float32"}), "code2wav")
    every = speeches(model.config, *range(1, 40, 3))

    async def run(stage):
        inputs = ([Chunk(data={"codes": frame[None]}) for frame in codes] for codes in every)
        return await asyncio.gather(*(call(stage, chunks) for chunks in inputs))

    with loaded(Code2Wav, folder, device.type, dtype="float32") as stage:
        for codes, chunks in zip(every, asyncio.run(run(stage)), strict=True):
            got = samples_of(chunk.audio.pcm for chunk in chunks)
            np.testing.assert_allclose(got, whole_decode(model, codes), atol=4e-5, rtol=0)


@pytest.mark.gpu
@needs_kernels
@pytest.mark.parametrize(("steps", "channels", "unreal"), [(50, 96, 7), (3, 2, 5), (4, 1536, 0)])
def test_the_kernel_equals_the_plain_snake(steps, channels, unreal):
    from stagemesh_services.kit.codec.decoder_kernels import fused_snake

    x, table = torch.randn(3, steps, channels).to(DEVICE), torch.randn(3, channels).to(DEVICE)
    positions = torch.tensor([1, 0, 900], device=DEVICE)
    wanted, got = torch.ones(2, 3, 6 + steps, channels, device=DEVICE)
    snake.plain_snake(x, table, positions, unreal, wanted[:, 6:])
    fused_snake(x, table, positions, unreal, got[:, 6:])
    fused_snake(x, table, positions, unreal, x)
    torch.testing.assert_close((got, x), (wanted, wanted[:, 6:]), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@needs_kernels
@pytest.mark.parametrize(
    ("steps", "reads", "writes", "taps", "dilation"),
    [(5, 24, 40, 7, 3), (1, 128, 8, 2, 1), (5000, 2, 128, 2, 9)],
)
def test_the_kernel_equals_torchs_convolution(steps, reads, writes, taps, dilation):
    from stagemesh_services.kit.codec.decoder_kernels import fused_convolve

    x = torch.randn(3, steps + (taps - 1) * dilation, reads)
    weight = torch.randn(writes, taps, reads)
    wanted = torch.nn.functional.conv1d(x.mT, weight.mT, dilation=dilation).mT
    got = fused_convolve(x.to(DEVICE), weight.to(DEVICE), dilation)
    torch.testing.assert_close(got.cpu(), wanted, atol=1e-3, rtol=1e-4)
