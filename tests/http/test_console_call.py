"""The console's call button, in Chromium with a fake microphone, on a server with a token."""

import contextlib
import json
import os
import re
import signal
import urllib.request
import wave
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from http_kit import address_of, chromium, console
from live_stages import EDGES, STAGES, WORD_SECONDS
from meshes import eventually, replicas, serving, write_pipeline
from paths import ROOT, SUPPORT

expect.set_options(timeout=30_000)
# A subprotocol can have none of these.
TOKEN = 'a (token), 100%41 "odd"/='
# Sound after `holdAt` seconds waits for `goOn()`, as on a bad network. So the second question,
# which begins at 5.5 s, interrupts the first answer however slowly that comes.
WATCH = """
    const { send } = WebSocket.prototype, { start, stop } = AudioBufferSourceNode.prototype;
    let seconds = 0, held = [];
    Object.assign(window, { sent: [], sounds: [], stops: [], tracks: [] });
    const devices = navigator.mediaDevices, open = devices?.getUserMedia;
    if (devices) devices.getUserMedia = async (wanted) => {
        const microphone = await open.call(devices, wanted);
        tracks.push(...microphone.getTracks());
        return microphone;
    };
    WebSocket.prototype.send = function (text) {
        const { audio, ...event } = JSON.parse(text);
        if (audio) seconds += atob(audio).length / 48000;
        else sent.push({ ...event, at: window.clock?.currentTime });
        if (audio && held && seconds > (window.holdAt ?? 0)) held.push(() => send.call(this, text));
        else send.call(this, text);
    };
    window.goOn = () => { held.forEach((each) => each()); held = null; };
    AudioBufferSourceNode.prototype.start = function (at) {
        sounds.push([at, this.buffer.duration, this.context.sampleRate]);
        window.clock = this.context;
        start.call(this, at);
    };
    AudioBufferSourceNode.prototype.stop = function () {
        stops.push(this.context.currentTime);
        stop.call(this);
    };
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    path = tmp_path_factory.mktemp("microphone") / "two questions.wav"
    with wave.open(str(ROOT / "examples/question.wav")) as one, wave.open(str(path), "wb") as two:
        two.setparams(one.getparams())
        question, second = one.readframes(-1), 2 * one.getframerate()
        two.writeframes(question.ljust(second * 11 // 2, b"\0") + question[:second])
    with chromium(path) as launched:
        yield launched


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    for name in ("live_stages.py", "http_stages.py"):
        (folder / name).symlink_to(SUPPORT / name)
    # The real detector, in a file that a test can take away.
    (folder / "ears.py").write_text("from stagemesh_services.models.detector.stage import Detector")
    stages = STAGES | {"detect": STAGES["detect"] | {"uses": "ears:Detector"}}
    path = write_pipeline(folder, stages, EDGES, limits={"max_sessions": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STAGEMESH_TOKEN", TOKEN)
        with serving(path) as (process, client):
            yield SimpleNamespace(process=process, client=client, folder=folder)


@contextlib.contextmanager
def unlocked(browser, server, script="", host="127.0.0.1"):
    port = address_of(server.client).rpartition(":")[2]
    wait_until_no_call(server)
    with console(browser, f"http://{host}:{port}/", WATCH + script) as page:
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        expect(page.locator("#call")).to_be_visible()
        yield page


def call(page, params=""):
    if params:
        page.click("summary")
        page.fill("#params", params)
    page.press("#call", "Enter")
    expect(page.locator("#line")).to_contain_text("The microphone is open")
    assert microphones(page) == ["live"]


def microphones(page):
    return page.evaluate("tracks.map((each) => each.readyState)")


def hang_up(page):
    page.press("#call", "Enter")
    expect(page.locator("#call")).to_have_text("Call")
    assert microphones(page) == ["ended"]


def say(page, text, outcome="done"):
    turn = page.locator("article").nth(page.locator("article").count())
    page.fill("#text", text)
    page.press("#text", "Enter")
    if outcome:
        expect(turn).to_have_attribute("data-outcome", outcome)
    return turn


def history(page):
    """What the model is given."""
    return json.loads(say(page, "report").locator(".text").text_content())["messages"][:-1]


def heard(turn):
    expect(turn.locator(".unheard")).to_be_visible()
    whole, unheard = (turn.locator(each).text_content() for each in (".text", ".unheard"))
    return whole.removesuffix(unheard)


def test_a_question_spoken_over_an_answer_cuts_it_where_the_sound_stopped(browser, server):
    with unlocked(browser, server, "window.holdAt = 4.8") as page:
        call(page, '{"answer": {"words": 120}}')
        first, second = (page.locator("article").nth(at) for at in (0, 1))
        expect(first).to_have_attribute("data-outcome", "done")
        asked = first.locator(".question").text_content()
        assert 3000 < int(re.fullmatch(r"a sound of (\d+) ms", asked)[1]) < 4800
        expect(first.locator(".text")).to_contain_text(f"You said: {asked} w0 w1")
        sounds = np.array(json.loads(page.evaluate("JSON.stringify(sounds)")))
        eventually(lambda: page.evaluate("clock.currentTime") > sounds[3, 0] + WORD_SECONDS)
        page.evaluate("goOn()")

        expect(first).to_have_attribute("data-outcome", "interrupted")
        (cut,) = (each for each in page.evaluate("sent") if each["type"].endswith("truncate"))
        starts, lengths, rates = sounds.T
        stops = page.evaluate("stops")
        least, most = (np.clip(at - starts, 0, lengths).sum() for at in (stops[0], cut["at"]))
        assert least - 0.01 < cut["audio_end_ms"] / 1000 < most + 0.01
        assert len(stops) >= (starts > stops[0]).sum() > 0, "nothing of it is left to play"
        # The server allows for a time that was rounded down.
        whole_words = {(cut["audio_end_ms"] + up) // (1000 * WORD_SECONDS) for up in (0, 1)}
        assert len(heard(first).split()) in whole_words and min(whole_words) > 2
        # In whole samples. A slow machine may run dry at the start, but is far ahead by the end.
        gaps = (starts[1:] - starts[:-1] - lengths[:-1]) * 24000
        assert set(rates) == {24000} and gaps.min() > -0.01 and abs(gaps[-20:]).max() < 0.01

        expect(second).to_have_attribute("data-outcome", "done")
        again = second.locator(".question").text_content()
        expect(second.locator(".text")).to_contain_text(f"You said: {again}")
        assert history(page)[:3] == [["user", asked], ["assistant", heard(first)], ["user", again]]
        hang_up(page)
    wait_until_no_call(server)


def wait_until_no_call(server):
    url, key = f"http://{address_of(server.client)}/metrics", {"Authorization": f"Bearer {TOKEN}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_open():
        with opener.open(urllib.request.Request(url, headers=key)) as metrics:
            return float(re.search(rb"\nstagemesh_live_sessions\S* (.*)", metrics.read())[1])

    eventually(lambda: not is_open())
    eventually(lambda: not any(each.active_requests for each in replicas(server.client)))


def test_typing_goes_into_the_call_and_one_conversation_runs_through_it(browser, server):
    markup = "<b>bold</b>"
    with unlocked(browser, server) as page:
        say(page, "before")
        call(page)
        page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"123"})
        expect(page.locator("#attached img")).to_have_count(1)
        failed = say(page, "INTERNAL", "failed")
        expect(failed.locator(".error")).to_have_text("stage 'answer': as asked")
        endless = say(page, f"{markup} forever", outcome=None)
        expect(endless.locator(".text")).to_have_text(f"You said: {markup}")
        expect(endless.locator("b")).to_have_count(0)
        during = history(page)
        expect(endless).to_have_attribute("data-outcome", "interrupted")
        assert during[:3] == [
            ["user", "before"],
            ["assistant", "You said: before "],
            ["user", "<image of 3 bytes>", "INTERNAL"],
        ]
        hang_up(page)
        wait_until_no_call(server)
        asked = [each for each in history(page) if each[0] == "user"]
        # That one stays only if some of its answer came before the failure.
        failed = during[2]
        assert [each[1:] for each in asked if each != failed] == [
            ["before"],
            [f"{markup} forever"],
            ["report"],
        ]


def test_a_message_that_got_no_answer_does_not_fail_those_after_the_call(browser, server):
    with unlocked(browser, server) as page:
        call(page, '{"answer": {"max_tokens": 0}}')
        say(page, "a damaged picture", "failed")
        hang_up(page)
        page.fill("#params", "")
        assert history(page) == []


def test_the_microphone_is_converted_to_24_khz_without_aliases(browser, server):
    convert = """async (hertz) => {
        const context = new OfflineAudioContext(1, 11025, 44100), samples = [];
        await context.audioWorklet.addModule("console/capture.js");
        const options = { processorOptions: { rate: 24000 } };
        const capture = new AudioWorkletNode(context, "capture", options);
        const tone = new OscillatorNode(context, { frequency: hertz });
        tone.connect(new GainNode(context, { gain: 0.5 })).connect(capture);
        capture.connect(context.destination);
        tone.start();
        context.startRendering();
        await new Promise((enough) => {
            capture.port.onmessage = ({ data }) => samples.push(...data) > 4000 && enough();
        });
        return JSON.stringify(samples.slice(50, 4000));
    }"""
    with unlocked(browser, server) as page:
        low, high = np.array([json.loads(page.evaluate(convert, hz)) for hz in (3000, 16000)])
    expected = np.sin(2 * np.pi * 3000 * np.arange(50, 4000) / 24000) * 32767 / 2
    assert abs(low - expected).max() < 160 and abs(high).max() < 160, "1% of the tone"


def test_a_call_that_cannot_start_says_why(browser, server):
    def refused(page, why):
        page.click("#call")
        expect(page.locator("#problem")).to_contain_text(why)
        expect(page.locator("#call")).to_have_text("Call")
        assert "live" not in microphones(page)

    with unlocked(browser, server, host="far.test") as page:
        refused(page, "only on localhost or over HTTPS")
    with unlocked(browser, server) as page, unlocked(browser, server) as other:
        call(other)
        refused(page, "The call ended: 1 sessions are open (limits.max_sessions)")
        # Hanging up frees the one place, which the next call needs to get as far as its parameters.
        hang_up(other)
        wait_until_no_call(server)
        page.click("summary")
        page.fill("#params", '{"answer": 1}')
        refused(page, "'session.params.answer' must be")
        page.evaluate("""() => {
            const refusal = new DOMException("", "NotAllowedError");
            navigator.mediaDevices.getUserMedia = () => Promise.reject(refusal);
        }""")
        refused(page, "The microphone was refused")


def test_a_lost_detector_and_then_a_lost_server_are_shown(browser, server):
    """It breaks the mesh, so it comes last."""
    with unlocked(browser, server) as page:
        *row, below = page.evaluate(
            "[...document.querySelectorAll('.stage')].map((card) => card.getBoundingClientRect())"
        )
        assert below["top"] > max(card["bottom"] for card in row)
        (server.folder / "ears.py").unlink()
        os.kill(replicas(server.client, "detect")[0].pid, signal.SIGKILL)
        expect(page.locator("#health")).to_have_text("ready, without detect")
        call(page)
        server.process.kill()
        expect(page.locator("#problem")).to_have_text(re.compile("The call ended: .* was lost"))
        expect(page.locator("#call")).to_have_text("Call")
        assert microphones(page) == ["ended"]
