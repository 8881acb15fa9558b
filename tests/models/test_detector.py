"""The detector's Silero and its turns. test_detector_semantic.py has Smart Turn."""

import asyncio
import re
import tracemalloc
from importlib.util import find_spec

import numpy as np
import pytest
import torch

if not find_spec("silero_vad"):
    pytest.skip("needs silero-vad", allow_module_level=True)

from detector_kit import chunks_of, every_pair, heard, kinds, pairs, quiet, recording
from paths import ROOT, SHARED
from stage_calls import Call
from stagemesh import Audio, Chunk, MeshError
from stagemesh_services.models.detector import silero
from stagemesh_services.models.detector.microphone import Microphone
from stagemesh_services.models.detector.stage import Detector
from stagemesh_services.models.detector.turns import Turns
from voice_kit import RATE, call, collect, run

QUESTION = recording()
# Where its words are, by their loudness.
START, STOP = np.flatnonzero(abs(QUESTION) > 0.02)[[0, -1]] * 1000 // RATE
NOISE = np.random.default_rng(0).normal(0, 1, 8 * RATE).astype(np.float32)


@pytest.fixture(scope="module")
def detector():
    return Detector(None, "cpu", {"smart_turn": None})


def test_chances_in_a_ragged_batch_are_those_of_sileros_own_package():
    threads = torch.get_num_threads()
    reference = pytest.importorskip("silero_vad").load_silero_vad(onnx=True)
    torch.set_num_threads(threads)  # Importing it changed that.
    sounds = [QUESTION, QUESTION[::-1] / 4 + NOISE[: len(QUESTION)] / 100, NOISE[:RATE] / 10]
    streams = [
        [run for microphone in [Microphone()] for c in chunks for run in microphone.runs(c.audio)]
        for chunks in (chunks_of(s, size=n) for s, n in zip(sounds, (3200, 9000, 700), strict=True))
    ]
    model, states, ours = silero.Silero(None), [silero.first_state() for _ in sounds], [[], [], []]
    while live := [at for at, runs in enumerate(streams) if runs]:
        batch = model([streams[at].pop(0) for at in live], [states[at] for at in live])
        for at, chances in zip(live, batch, strict=True):
            ours[at] += chances
    for sound, chances in zip(sounds, ours, strict=True):
        whole = Audio.from_samples(sound, RATE).samples()[: len(sound) // 512 * 512]
        theirs = reference.audio_forward(torch.from_numpy(whole), RATE)[0]
        assert chances == pytest.approx(theirs.tolist(), abs=1e-4)
    assert max(ours[0]) > 0.99


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 24000, 48000])
def test_a_question_is_one_turn_however_it_is_cut(detector, rate):
    parts = (quiet(1), QUESTION, quiet(1))
    events = heard(detector, *parts, rate=rate)
    assert kinds(events) == "speech pause end"
    (_, began), (_, stopped), (_, ended) = events
    assert abs(began - 1000 - START) < 100 and abs(stopped - 1000 - STOP) < 150
    assert ended - stopped == 512
    # An odd size cuts samples in two.
    assert all(heard(detector, *parts, rate=rate, size=size) == events for size in (1001, 10**7))


def test_a_pause_shorter_than_the_silence_keeps_the_turn_open(detector):
    parts = (QUESTION, quiet(0.5), QUESTION, quiet(2))
    assert kinds(heard(detector, *parts)) == "speech pause end speech pause end"
    assert kinds(heard(detector, *parts, silence_ms=1500)) == "speech pause speech pause end"


@pytest.mark.parametrize("rate", [8000, 16000, 24000])
def test_a_silence_is_reported_every_two_seconds_unless_a_turn_is_open(detector, rate):
    sound = chunks_of(quiet(5), QUESTION, quiet(7.5), rate=rate, size=10**7)
    events = every_pair(run(detector, sound, silence_ms=3000))
    assert re.fullmatch("quiet quiet (speech pause )+end quiet quiet", kinds(events))
    times = [ms for _, ms in events]
    assert times[:2] == [2048, 4096] and times[-2:] == [times[-3] + 2048, times[-3] + 4096]


def test_no_speech_begins_before_a_reported_silence():
    """A call drops the sound before it."""
    turns = Turns(0.5)
    assert list(filter(None, map(turns.step, [0] * 62 + [1] * 3))) == [("speech", 1984)]
    turns = Turns(0.5)
    assert list(filter(None, map(turns.step, [0] * 62 + [1, 1, 0]))) == [("quiet", 2080)]


def test_events_come_while_the_microphone_is_open(detector):
    async def scenario():
        live = Call(detector, *chunks_of(QUESTION[:RATE]))
        assert (await anext(live)).data["event"] == "speech"
        live.send(None)
        assert kinds(pairs(await collect(live))) == "pause end"

    asyncio.run(scenario())


def test_a_video_is_refused(detector):
    with pytest.raises(MeshError, match="takes no video"):
        run(detector, [Chunk(video=b"0")])


def test_a_file_is_heard_and_text_is_not(detector):
    file = Chunk(audio=Audio.from_file(ROOT / "examples/question.wav"))
    assert pairs(run(detector, [Chunk(text="hi"), file])) == heard(detector, QUESTION)


@pytest.mark.skipif(not (SHARED / "speech").is_dir(), reason="needs ../shared/speech")
@pytest.mark.parametrize("rate", [8000, 24000])
def test_real_speakers_over_noise_are_one_turn_each(detector, rate):
    for file in sorted((SHARED / "speech").glob("*.wav")):
        sound = np.concatenate([quiet(1), recording(file), quiet(1.5)])
        sound += np.resize(NOISE, len(sound)) / 200
        events = heard(detector, sound, rate=rate, silence_ms=800)
        assert re.fullmatch("(speech pause )+end", kinds(events)), file
        assert 1000 < events[0][1] < 1500 and 1400 < len(sound) / 16 - events[-2][1] < 2200, file


def test_noise_hum_and_clicks_are_not_speech(detector):
    hum = np.sin(np.arange(2 * RATE) * 2 * np.pi * 50 / RATE, dtype=np.float32) / 4
    clicks = np.concatenate([part for n in (1, 16, 160, 320) for part in (NOISE[:n], quiet(0.4))])
    assert heard(detector, NOISE / 100, NOISE / 5, hum, quiet(1), clicks) == []


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ("0990090", []),
        ("09990", [("speech", 32)]),
        ("0444", []),
        ("0944909400", [("speech", 32), ("pause", 256)]),
        ("999009900999", [("speech", 0), ("pause", 96), ("speech", 288)]),
    ],
)
def test_a_blip_starts_nothing_and_a_dip_stops_nothing(chances, expected):
    turns = Turns(0.5)
    assert list(filter(None, (turns.step(int(each) / 10) for each in chances))) == expected


@pytest.mark.parametrize("threshold", [0, 1])
def test_no_threshold_wedges_it(detector, threshold):
    events = heard(detector, quiet(1), QUESTION, quiet(3), threshold=threshold)
    assert re.fullmatch("(speech pause )+end", kinds(events))
    assert events[0][1] > 900 and events[-1][1] < STOP + 2000


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"sample_rate": 8000}, "changed from 16000 to 8000"),
        ({"sample_rate": 5}, "must be from 1000"),
        ({"sample_rate": RATE, "channels": 2}, "mono"),
    ],
)
def test_a_bad_chunk_fails_only_its_request(detector, bad, cause):
    async def scenario():
        sound = chunks_of(QUESTION)
        broken = [*sound[:9], Chunk(audio=Audio(pcm=bytes(4000), **bad))]
        calls = (collect(call(detector, each)) for each in (sound, broken))
        return await asyncio.gather(*calls, return_exceptions=True)

    good, error = asyncio.run(scenario())
    assert pairs(good) == heard(detector, QUESTION)
    assert cause in error.message and error.param == "audio"


def test_an_hour_at_once_holds_up_nobody_and_takes_no_more_memory(detector):
    hour = Chunk(audio=Audio(pcm=bytes(2 * 8000 * 3600), sample_rate=8000))

    async def scenario():
        flood = Call(detector, hour, None)
        while flood.task.inbox.lanes["input"].queue:
            await asyncio.sleep(0.01)
        tracemalloc.start()
        events = pairs(await collect(call(detector, chunks_of(QUESTION, quiet(20)))))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert kinds(events) == "speech pause end" and not flood.task.finished
        flood.task.cancel()
        return peak

    assert asyncio.run(scenario()) < len(hour.audio.pcm) / 8


def test_a_model_is_a_file_or_its_folder(detector, tmp_path):
    def made():
        return Detector(str(tmp_path), "cpu", {"smart_turn": None})

    with pytest.raises(MeshError, match=f"there is no .*{silero.FILE}"):
        made()
    (tmp_path / silero.FILE).write_text("something else")
    with pytest.raises(MeshError, match="is not a copy of Silero"):
        made()
    (tmp_path / silero.FILE).write_bytes(silero._packaged().read_bytes())
    assert heard(made(), QUESTION) == heard(detector, QUESTION)


def test_the_manuals_own_detector_finds_the_same_turn(detector):
    manual, names = (ROOT / "docs/models/detector.md").read_text(), {}
    exec(re.findall(r"(?s)```python\n(.*?)```", manual)[-1], names)
    own, sound = names["Loudness"](None, "cpu", {}), chunks_of(quiet(3), QUESTION, quiet(2))
    ours, theirs = (every_pair(run(each, sound, silence_ms=900)) for each in (detector, own))
    assert re.fullmatch("quiet (speech pause )+end", kinds(theirs))
    assert all(abs(theirs[at][1] - ours[at][1]) < 200 for at in (0, 1, -1))
    assert "silence_ms" in own.params  # A call sends only what is declared.
