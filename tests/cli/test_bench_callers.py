"""Callers against real processes. Times have lower bounds only, which follow from the sleeps."""

import asyncio
import json
import random
from xml.etree import ElementTree

import PIL.Image
import pytest

import live_stages
from meshes import cli, mesh_fixture, write_pipeline
from paths import ROOT
from stagemesh import AsyncClient, launch
from stagemesh_coordinator.cli import main
from stagemesh_coordinator.cli.bench.callers import Load, listeners
from stagemesh_coordinator.cli.bench.figures import figures
from stagemesh_coordinator.cli.bench.questions import Questions

pytestmark = pytest.mark.slow

QUESTION = ROOT / "examples/question.wav"
SPEAK = {"speak": {"uses": "bench_stages:speak", "output": "audio"}}
running, mesh = mesh_fixture(SPEAK)


def bench(address, flags, *more, status=0):
    result = cli("bench", "--address", address, "--json", *flags.split(), *more)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def level(mesh, answer_seconds=(1, 1), patience=60, **params):
    """Ten callers in one second."""
    lengths = {"speak": {"frames": 10}}
    questions = Questions(
        text="x", params={"speak": params}, lengths=lengths, answer_seconds=answer_seconds
    )

    async def play():
        async with AsyncClient(mesh.address) as client:
            return await listeners(Load(client, questions, 1, 1, 0.2, patience), 10)

    window = asyncio.run(play())
    return figures(window, 10), window


def test_every_caller_asks_something_new_and_gets_its_own_length(mesh, tmp_path):
    log, picture = tmp_path / "log", tmp_path / "a.png"
    PIL.Image.frombytes("RGB", (16, 16), random.Random(0).randbytes(768)).save(picture)
    flags = "--listeners 30 --seconds 2 --length speak.frames=10 --answer-seconds 1 2"
    flags += " --text hello --picture-share 0.5 --priority high --param speak.wait=0.2"
    more = "--audio", QUESTION, "--image", picture, "--param", f"speak.log={log}"
    report = bench(mesh.address, flags, *more)
    assert report["mean_answer_seconds"] == pytest.approx(1.5, abs=0.08)
    [seen] = report["levels"]
    assert seen["answers"] == round(2 * 30 / report["mean_answer_seconds"])
    assert (seen["refused"], seen["errors"], seen["after_decision_ms"]) == (0, {}, None)
    assert seen["first_audio_ms"]["p50"] >= 199
    assert seen["stages"]["speak"]["first_chunk_ms"]["p50"] >= 199
    asked = [json.loads(line) for line in log.read_text().splitlines()]
    for key in ("start", "text", "image"):
        values = [each[key] for each in asked if key in each]
        assert len(set(values)) == len(values) > 10
    assert sum("image" in each for each in asked) < 0.8 * len(asked)
    seconds, frames = ([each[key] for each in asked] for key in ("seconds", "frames"))
    assert 1 <= min(seconds) < 3 and 13 < max(seconds) <= 15
    assert 10 <= min(frames) < 13 and 17 < max(frames) <= 20


def test_a_stall_after_the_window_counts_and_the_load_goes_on_until_then(mesh):
    seen, window = level(mesh, stall=2.5)
    assert len(window.counted) == 10 < seen["dry"]  # Those of the ramp stall in the window too.
    assert (seen["dry_share"], seen["errors"]) == (1, {})
    assert max(each.due for each in window.answers) > window.end + 1


def test_refusals_are_apart_from_the_dry_share_of_those_admitted(tmp_path):
    with launch(write_pipeline(tmp_path, SPEAK, limits={"max_requests": 14})) as mesh:
        seen, _ = level(mesh, stall=2.5)
    assert 0 < seen["refused"] < 10
    assert (seen["dry_share"], seen["errors"]) == (1, {})


def test_speech_that_is_cut_off_is_dry_and_not_refused(mesh):
    seen, _ = level(mesh, fail="RESOURCE_EXHAUSTED", fail_at=1, stall=0.5)
    assert seen["dry"] == seen["answers"] >= 10
    assert (seen["refused"], seen["errors"]) == (0, {"RESOURCE_EXHAUSTED": seen["dry"]})


def test_callers_who_hear_nothing_give_up_and_fail(mesh):
    seen, _ = level(mesh, patience=0.3, wait=1000)
    assert (seen["errors"], seen["first_audio_ms"]) == ({"DEADLINE_EXCEEDED": 10}, None)


def test_a_question_that_cannot_succeed_stops_the_run(mesh):
    flags = ["--listeners", "2", "--text", "x", "--param", "speak.fail=INTERNAL"]
    result = cli("bench", "--address", mesh.address, *flags)
    assert (result.returncode, result.stdout) == (1, "") and "as asked" in result.stderr


def test_the_search_stops_at_refusals_and_draws_its_levels(tmp_path):
    # Each holds its place for its whole second, and there are four places.
    path = write_pipeline(tmp_path, SPEAK, limits={"max_requests": 4})
    flags = "--capacity --listeners 1 --text x --seconds 1 --ramp 0 --first-audio-ms 60000"
    flags += " --length speak.frames=10 --answer-seconds 1 1 --param speak.wait=1.5"
    with launch(path) as client:
        report = bench(client.address, flags, "--plot", tmp_path / "plot.svg")
    levels = {each["offered"]: each["missed"] for each in report["levels"]}
    assert list(levels)[:2] == [1, 2] and report["capacity"] in levels
    assert all(levels[n] == ["refused"] * (n > report["capacity"]) for n in levels)
    assert max(levels) > report["capacity"]
    drawn = ElementTree.parse(tmp_path / "plot.svg")
    assert len(drawn.findall("{*}circle")) == 4 * len(levels)
    assert drawn.findtext("{*}text") == f"test: capacity {report['capacity']} listeners"


def test_without_lengths_the_mean_is_learnt_and_a_missed_target_is_named(mesh):
    flags = "--capacity --listeners 2 --text x --seconds 0.5 --param speak.wait=0.1"
    result = cli("bench", "--address", mesh.address, *flags.split(), "--first-audio-ms", 50)
    assert result.returncode == 1
    # Answers take half a second, so two listeners are four callers a second.
    assert "2 listeners: missed first audio" in result.stdout and ", 2 answers" in result.stdout
    assert result.stdout.endswith("capacity: 0 listeners\n")


@pytest.mark.models
def test_live_calls_are_timed_from_the_end_of_speech_and_from_the_decision(tmp_path):
    limits = {"max_sessions": 3}
    path = write_pipeline(tmp_path, live_stages.STAGES, live_stages.EDGES, limits=limits)
    flags = "--live --seconds 7 --ramp 0 --question-seconds 1.5 2 --answer-seconds 1 1"
    flags += f" --length answer.max_tokens=4 --audio {QUESTION}"
    with launch(path) as client:
        report = bench(client.address, flags, "--listeners", 4, "--param", "hear.seconds=1")
    [seen] = report["levels"]
    assert report["mean_answer_seconds"] == 1
    assert (seen["refused"], seen["errors"]) == (1, {}) and seen["answers"] >= 4
    # The detector waits for 500 ms of silence, and the transcriber sleeps for longer.
    assert seen["first_audio_ms"]["p50"] >= 800
    assert 0 < seen["after_decision_ms"]["p50"] <= seen["first_audio_ms"]["p50"] - 300
    # Each answer has its second of sound, and not the seven words that it has with no limit.
    assert seen["speech_per_second"] * 7 <= seen["answers"] - 1 + 0.35


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--text x --live", "--live needs --listeners or --capacity"),
        ("--text x --listeners 0", "--listeners must be above 0"),
        ("--text x --capacity --rate 2", "take no --rate"),
        ("--listeners 2", "callers need --audio or --text"),
        ("--text x --listeners 2 --live", "callers need --audio"),
        ("--text x --listeners 2 --video pipeline.yaml", "callers send no --video"),
        ("--text x --listeners 2 --seconds nan", "--seconds must be above 0"),
        ("--text x --listeners 2 --picture-share 2", "--picture-share must be from 0 to 1"),
        ("--text x --listeners 2 --question-seconds 3 1", "two rising numbers"),
        ("--text x --listeners 2 --answer-seconds 1 2", "needs a --length"),
        ("--text x --listeners 2 --length a=1", "--length is STAGE.NAME=VALUE"),
        ("--text x --listeners 2 --length a.b=many", "a number above 0"),
        ("--text x --listeners 2 --plot missing/a.svg", "there is no folder missing"),
        ("--listeners 2 --audio missing.wav", "missing.wav: No such file"),
        ("--listeners 2 --audio pipeline.yaml", "cut from a 16-bit PCM WAV file"),
        ("--text x --listeners 2 --image pipeline.yaml", "must be PNG or JPEG"),
    ],
)
def test_mistakes_are_found_before_a_mesh_starts(flags, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", str(write_pipeline(tmp_path, SPEAK)), *flags.split()]) == 2
    assert words in capsys.readouterr().err
