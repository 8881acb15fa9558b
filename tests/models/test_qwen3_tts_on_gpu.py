"""Qwen3-TTS on a GPU against the CPU, where it is compared with its authors' package."""

import asyncio

import pytest
import torch
from examples.tiny_qwen3_tts import write_configs
from safetensors.torch import save_file

from gpu_kit import needs_gpu
from stage_calls import call, loaded
from stagemesh import Chunk
from stagemesh_services.kit import Checkpoint
from stagemesh_services.models.qwen3_tts import network
from stagemesh_services.models.qwen3_tts.talker import Talker
from stagemesh_services.models.qwen3_tts.vocoder import SpeechDecoder, load_decoder
from tts_kit import GREEDY, QUESTION, TEXT, WEATHER, codes_of, samples_of

pytestmark = [pytest.mark.gpu, needs_gpu]

VOICES = [
    {"ref_audio": file, "ref_text": words, "layout": layout}
    for file in (QUESTION, WEATHER)
    for words in ("", "Why is the sky blue?")
    for layout in ("whole", "streaming")
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_configs(tmp_path_factory.mktemp("tts"), "base")
    drawn = Checkpoint(str(folder), args={"load_format": "dummy", "dtype": "float32"})
    codec = network.codec_of(drawn)
    torch.manual_seed(0)
    for place, parts in (
        (drawn, {"talker": network.load_talker, "speaker_encoder": network.load_speaker_encoder}),
        (codec, {"encoder": network.load_codec_encoder, "decoder": load_decoder}),
    ):
        weights = torch.nn.ModuleDict({n: load(place) for n, load in parts.items()}).state_dict()
        for name in (name for name in weights if name.endswith("embed_sum")):
            weights[name].normal_(std=0.1)
        save_file(weights, place.folder / "model.safetensors", {"format": "pt"})
    return folder


def speak(folder, device):
    async def run(talker, vocoder):
        pieces = [Chunk(text=each) for each in TEXT]
        said = await asyncio.gather(*(call(talker, pieces, **GREEDY | v) for v in VOICES * 2))
        return zip(said, await asyncio.gather(*(call(vocoder, each) for each in said)), strict=True)

    with (
        loaded(Talker, folder, device, dtype="float32", kv_cache_mib=16) as talker,
        loaded(SpeechDecoder, folder, device, dtype="float32") as vocoder,
    ):
        return [(codes_of(a).tolist(), samples_of(b)) for a, b in asyncio.run(run(talker, vocoder))]


def test_cloned_voices_at_once_equal_the_cpus(folder, caplog):
    wanted, got = speak(folder, "cpu"), speak(folder, "cuda")
    assert len({str(codes) for codes, _ in wanted}) > len(VOICES) // 2
    for (codes, samples), (wanted_codes, wanted_samples) in zip(got, wanted, strict=True):
        assert codes == wanted_codes
        assert abs(samples - wanted_samples).max() < 2e-3 < wanted_samples.std()
    assert "without" not in caplog.text  # kernels or graphs
