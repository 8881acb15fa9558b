"""The callers' questions, arrivals, figures and search, with no mesh."""

import asyncio
import io
import itertools
import math
import random
import time
import wave

import numpy as np
import PIL.Image
import pytest
from grpc import StatusCode

from stagemesh import Audio, Image, MeshError
from stagemesh_coordinator.cli.bench.callers import arrivals, head_start
from stagemesh_coordinator.cli.bench.capacity import Targets, capacity_of, search
from stagemesh_coordinator.cli.bench.figures import as_line, figures
from stagemesh_coordinator.cli.bench.listening import Answer, Window
from stagemesh_coordinator.cli.bench.pictures import varier
from stagemesh_coordinator.cli.bench.questions import Speech


def encoded(kind, mode, **options):
    picture = PIL.Image.frombytes("RGB", (37, 21), random.Random(0).randbytes(37 * 21 * 3))
    picture.convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(data):
    return np.asarray(PIL.Image.open(io.BytesIO(data)).convert("RGB"), int)


@pytest.mark.parametrize(
    "data",
    [
        *(encoded("PNG", mode) for mode in ("RGB", "RGBA", "L", "P", "1")),
        encoded("JPEG", "RGB"),
        encoded("JPEG", "L", progressive=True),
    ],
    ids=itertools.count(),
)
def test_copies_of_a_picture_differ_in_pixels_and_are_still_that_picture(data):
    vary, chance, original = varier(Image(data)), random.Random(0), pixels(data)
    copies = [pixels(vary(chance).data) for _ in range(50)]
    assert len({each.tobytes() for each in copies}) == 50
    assert all(each.shape == (21, 37, 3) and abs(each - original).mean() < 10 for each in copies)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_damaged_picture_is_refused(kind):
    with pytest.raises(ValueError, match="damaged"):
        varier(Image(encoded(kind, "RGB")[:30]))


def recording(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(np.repeat(samples, 2).astype("<i2").tobytes())
    return path


def test_a_question_ends_in_speech_and_has_no_silence_that_would_end_a_turn(tmp_path):
    tone, silence = 32767 * np.sin(np.arange(4000)), np.zeros(8000)
    speech = Speech(recording(tmp_path / "a.wav", np.concatenate([silence, tone] * 2 + [silence])))
    chance = random.Random(0)
    for seconds in (0.3, 1.234, 15):
        samples = speech.cut(seconds, chance).samples()
        loud = np.flatnonzero(abs(samples) > 0.1)
        assert len(samples) == round(8000 * seconds) and loud[-1] > len(samples) - 4
        assert np.diff(loud).max() < 0.2 * 8000


@pytest.mark.parametrize("count", [0, 8000])
def test_a_silent_recording_is_refused(tmp_path, count):
    with pytest.raises(ValueError, match="silent"):
        Speech(recording(tmp_path / "a.wav", np.zeros(count)))


def test_arrivals_have_the_rate_and_the_gaps_of_a_poisson_process():
    times = list(itertools.takewhile(lambda at: at < 305, arrivals(20, 5, 300, random.Random(0))))
    assert (sum(at < 5 for at in times), len(times)) == (100, 6100)
    gaps = np.diff(times)
    assert gaps.min() >= 0 and gaps.std() == pytest.approx(0.05, rel=0.05)


def test_all_are_listening_after_a_ramp_that_is_shorter_than_an_answer():
    chance, rate = random.Random(0), 12_000 / 12
    ahead = head_start(rate, 6, (4, 20), chance)
    times = itertools.takewhile(lambda at: at < 20, arrivals(rate, 6, 14, chance))
    everyone = ahead + [(at, chance.uniform(4, 20)) for at in times]
    for now in (6, 9, 13, 19):
        listening = sum(at <= now < at + seconds for at, seconds in everyone)
        assert listening == pytest.approx(12_000, rel=0.03)


def test_figures_count_waits_from_when_a_caller_was_due_and_sound_within_the_window():
    ramp = Answer(7, first_sound=8, pieces=[(8, 8, 1), (8.5, 9, 3)], is_whole=True)
    quick = Answer(11, first_sound=11.1, pieces=[(11.1, 11.1, 4)], is_whole=True)
    slow = Answer(17, first_sound=18, pieces=[(18, 18, 1), (21, 21, 5)], is_whole=True)
    slow.playback.underruns = 1
    level = figures(Window(10, 20, [ramp, quick, slow]), 1)
    assert level["first_audio_ms"] == {"p50": 550, "p95": 955, "p99": 991, "max": 1000}
    assert (level["answers"], level["dry_share"]) == (2, 0.5)
    assert (level["mean_listeners"], level["speech_per_second"]) == (0.7, 0.5)
    assert Targets().missed(level) == ["first audio", "dry"]
    assert Targets(955, 0.5).missed(level) == ["dry"] and not Targets(955, 0.51).missed(level)


def test_a_client_that_does_not_keep_up_says_so():
    async def block():
        window = Window(time.monotonic(), time.monotonic() + 1)
        async with window.running():
            await asyncio.sleep(0.02)
            time.sleep(0.3)
            await asyncio.sleep(0.05)
        return figures(window, 1)

    level = asyncio.run(block())
    assert level["loop_late_ms"]["max"] >= 285 and "did not keep up" in as_line(level)


@pytest.mark.parametrize(
    ("most", "first", "tried", "capacity"),
    [
        (230, 100, [100, 200, 400, 300, 250], 200),
        (360, 100, [100, 200, 400, 300, 350], 350),
        (40, 100, [100, 50, 25, 37, 43], 37),
        (1, 1, [1, 2], 1),
        (0, 4, [4, 2, 1], 0),
    ],
)
def test_the_search(most, first, tried, capacity):
    async def measure(count):
        return {"offered": count, "missed": ["dry"] * (count > most)}

    levels = asyncio.run(search(measure, first))
    assert ([each["offered"] for each in levels], capacity_of(levels)) == (tried, capacity)


def test_a_lucky_level_above_a_failed_one_is_not_the_capacity():
    levels = [{"offered": n, "missed": ["dry"] * (n == 20)} for n in (10, 20, 30)]
    assert capacity_of(levels) == 10


def test_a_ramps_stream_that_breaks_in_the_window_counts_and_so_does_a_stage_out_of_memory():
    window = Window(time.monotonic(), math.inf)
    whole, dry, earlier = (Answer(window.start - 1) for _ in range(3))
    for answer, samples in ((whole, 10**6), (dry, 1), (dry, 1), (earlier, 1), (earlier, 1)):
        answer.hear(Audio(pcm=bytes(2 * samples), sample_rate=10_000))
        time.sleep(0.001)
    earlier.dry_at = window.start - 0.5
    full = MeshError(StatusCode.RESOURCE_EXHAUSTED, "no room")
    broken = MeshError(StatusCode.RESOURCE_EXHAUSTED, "out of memory", "thinker")
    window.answers += [whole, dry, earlier, Answer(window.start - 1, error=full)]
    window.answers += [Answer(window.start, error=each) for each in (full, broken)]
    window.end = time.monotonic()
    got = figures(window, 3)
    assert (got["dry"], got["refused"], got["errors"]) == (1, 1, {"RESOURCE_EXHAUSTED": 1})
