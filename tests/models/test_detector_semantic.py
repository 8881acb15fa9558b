"""The detector with Smart Turn, whose released file comes only inside pipecat-ai's wheel."""

import asyncio
import sys
import threading
import tracemalloc
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import numpy as np
import pytest
import soxr
from transformers import WhisperFeatureExtractor

if not find_spec("silero_vad"):
    pytest.skip("needs silero-vad", allow_module_level=True)

from detector_kit import chunks_of, heard, kinds, pairs, quiet, recording
from stage_calls import Call, loaded
from stagemesh import Chunk, MeshError, invalid
from stagemesh_services import kit
from stagemesh_services.models.detector import smart_turn
from stagemesh_services.models.detector.features import SAMPLES, features
from stagemesh_services.models.detector.stage import Detector
from stagemesh_services.models.piper import Piper
from voice_kit import RATE, call, collect, run, steady_voice

QUESTION = recording()
COPY = next(
    Path(sys.prefix).glob(f"clients/lib/*/*/pipecat/audio/turn/*/*/{smart_turn.FILE}"), None
)
needs_copy = pytest.mark.skipif(not COPY, reason="needs .venv/clients, which `make test` makes")


def detector(path=None):
    return Detector(None, "cpu", {"smart_turn": path and str(path)})


def waited(events):
    """The silence before the last end."""
    assert kinds(events[-2:]) == "pause end"
    return events[-1][1] - events[-2][1]


@pytest.fixture(scope="module")
def say(tmp_path_factory):
    def say(text):
        sounds = [chunk.audio for chunk in run(piper, [Chunk(text=text)]) if chunk.audio]
        return np.concatenate([soxr.resample(s.samples(), s.sample_rate, RATE) for s in sounds])

    with loaded(Piper, steady_voice(tmp_path_factory.mktemp("voice"))) as piper:
        yield say


@pytest.mark.parametrize("sound", [QUESTION, np.tile(QUESTION, 3), quiet(1)])
def test_features_are_those_of_transformers(sound):
    padded = np.concatenate([quiet(8), sound])[-SAMPLES:]
    theirs = WhisperFeatureExtractor(chunk_length=8)(padded, sampling_rate=RATE, do_normalize=True)
    np.testing.assert_allclose(features(sound), theirs.input_features[0], atol=1e-3)


@pytest.mark.models
@pytest.mark.parametrize("rate", [8000, 24000])
def test_a_short_soft_no_is_heard(say, rate):
    events = heard(detector(), quiet(1), say("No.") / 10, quiet(1), rate=rate)
    assert kinds(events) == "speech pause end"


@pytest.mark.models
@needs_copy
def test_a_finished_turn_ends_soon_and_an_unfinished_one_waits(say):
    judging, hesitant = detector(COPY.parent), say("I would like to book a table for, um,")
    settings = {"semantic": True, "max_silence_ms": 1600}
    assert waited(heard(judging, QUESTION, quiet(2), **settings)) == 192
    events = heard(judging, hesitant, quiet(2), **settings)
    assert waited(events) == 1600
    assert heard(judging, hesitant, quiet(2), size=10**7, **settings) == events
    events = heard(judging, hesitant, quiet(1), QUESTION, quiet(2), **settings)
    assert (kinds(events).count("end"), waited(events)) == (1, 192)


@needs_copy
def test_the_hub_is_asked_once_it_is_wanted_and_holds_up_nobody(monkeypatch):
    asked, answer = [], threading.Event()

    def hub_files(*names):
        asked.append(names)
        answer.wait(60)
        return [COPY]

    monkeypatch.setattr(kit, "hub_files", hub_files)
    monkeypatch.setattr(smart_turn, "_LOAD_SECONDS", 0.1)
    stage, sound = detector(), chunks_of(QUESTION, quiet(1))

    async def silence(**params):
        return waited(pairs(await collect(call(stage, sound, **params))))

    async def scenario():
        assert (await silence(), asked) == (512, [])
        assert await silence(semantic=True) == 512
        answer.set()
        while await silence(semantic=True) != 192:
            pass

    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert asked == [(smart_turn.REPO, smart_turn.FILE)]


def test_without_the_file_silence_decides_and_the_log_says_so_once(monkeypatch, caplog):
    def hub_files(*_):
        raise invalid("the Hub is down")

    monkeypatch.setattr(kit, "hub_files", hub_files)
    stage = detector()
    for _ in range(2):
        assert waited(heard(stage, QUESTION, quiet(1), semantic=True, silence_ms=320)) == 320
    assert caplog.text.count("the Hub is down") == 1


def test_only_smart_turn_needs_onnxruntime(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(kit, "hub_files", lambda *_: [Path(smart_turn.FILE)])
    spec = find_spec(smart_turn.__name__)
    spec.loader.exec_module(module := module_from_spec(spec))
    judge = module.SmartTurn(None)
    for _ in range(2):
        judge.prepare()
        assert asyncio.run(judge.has_finished(QUESTION)) is None
        judge._fetching.join()
    [record] = caplog.records
    assert "onnxruntime" in record.getMessage()


@needs_copy
def test_a_silent_stream_holds_constant_memory():
    stage, second = detector(COPY), chunks_of(quiet(1), size=10**7)

    async def scenario():
        live, held = Call(stage, params={"semantic": True}), []
        for _ in range(2):
            live.send(*second * 60, *chunks_of(QUESTION, quiet(1)))
            while (await anext(live)).data["event"] != "end":
                pass
            held.append(tracemalloc.get_traced_memory()[0])
        return held[1] - held[0]

    tracemalloc.start()
    try:
        # The count is the whole process's. A stream that kept its minute would be far above this.
        assert asyncio.run(scenario()) < quiet(12).nbytes
    finally:
        tracemalloc.stop()


def test_a_wrong_path_is_an_error(tmp_path):
    with pytest.raises(MeshError, match=r"`args.smart_turn` is a copy of .* there is no"):
        detector(tmp_path)
