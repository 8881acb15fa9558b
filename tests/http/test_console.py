"""The console, in Chromium."""

import json
import os
import signal

import pytest
from playwright.sync_api import expect

from http_kit import TOKEN, address_of, chromium, console, omni_fixtures, shouting, working
from meshes import background, eventually, free_address, is_ready, replicas, write_pipeline
from stagemesh import Client, launch

running, mesh = omni_fixtures()
expect.set_options(timeout=30_000)
COUNT_SOUNDS = """
    const start = AudioBufferSourceNode.prototype.start;
    window.sounds = [];
    AudioBufferSourceNode.prototype.start = function (at) {
        sounds.push([at, this.buffer.duration]);
        start.call(this, at);
    };
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, mesh):
    with console(browser, f"http://{address_of(mesh)}/", COUNT_SOUNDS) as opened:
        expect(opened.locator("#health")).to_have_text("ready")
        yield opened


def ask(page, text, outcome="done"):
    count = page.locator("article").count()
    page.fill("#text", text)
    page.press("#text", "Enter")
    turn = page.locator("article").nth(count)
    if outcome:
        expect(turn).to_have_attribute("data-outcome", outcome)
    return turn


def test_an_answer_is_shown_as_text_played_and_timed(page):
    expect(page.locator(".stage strong")).to_have_text(["hear", "answer", "say", "paint"])
    expect(page.locator(".edge")).to_have_count(5)
    expect(page.locator("#line")).to_contain_text("add this stage to the pipeline: detect: {")
    expect(page.locator("#call")).to_be_hidden()
    markup = "<img src=x onerror=alert(1)> <b>bold</b>"
    turn = ask(page, markup)
    expect(turn.locator(".text")).to_have_text(markup)
    expect(turn.locator("img, b")).to_have_count(0)
    expect(turn.locator(".span .label")).to_have_text(["answer", "say"])
    sounds = page.evaluate("sounds")
    assert [length for _, length in sounds] == pytest.approx([0.5] * 4)
    assert sounds[1][0] >= sounds[0][0] + 0.499, "one after another"
    expect(page.locator("[data-stage=answer] .req-s b")).not_to_have_text("0.0")


def test_stop_cancels_in_every_stage(page, mesh):
    turn = ask(page, "on forever", outcome=None)
    expect(turn.locator(".text")).to_have_text("on forever")
    expect(turn.locator(".span .label")).to_have_count(2)  # Until the end, in order of arrival.
    assert sorted(turn.locator(".span .label").all_text_contents()) == ["answer", "say"]
    assert page.evaluate("sounds"), "speech plays before the end"
    expect(page.locator("[data-stage=say] .running b")).to_have_text("1")
    page.click("#stop")
    expect(turn).to_have_attribute("data-outcome", "stopped")
    eventually(lambda: not working(mesh))
    expect(page.locator("#send")).to_be_visible()


def test_a_turn_that_the_next_interrupts_stays_in_the_conversation(page):
    turn = ask(page, "on forever", outcome=None)
    expect(turn.locator(".text")).to_have_text("on forever")
    # Reading this report aloud never ends either.
    report = ask(page, "report", outcome=None).locator(".text").inner_text()
    said = [each["content"] for each in json.loads(report)["messages"]]
    assert said == ["on forever", "on forever "]
    expect(turn).to_have_attribute("data-outcome", "stopped")
    page.click("#stop")


def test_a_recording_then_a_picture_make_one_conversation(page):
    page.click("#record")
    expect(page.locator("#record")).to_have_text("Finish")
    page.wait_for_timeout(1500)
    page.click("#record")
    expect(page.locator("[data-outcome=done] .question")).to_have_text("a sound")
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"12345"})
    expect(page.locator("#attached img")).to_have_count(1)
    page.click("summary")
    page.fill("#params", '{"answer": {"max_tokens": 3}}')
    seen = json.loads(ask(page, "what?").locator(".text").inner_text())
    assert [each["content"] for each in seen["messages"]] == ["a sound", "a sound "]
    assert (seen["images"], seen["params"]["max_tokens"]) == ([["image/png", 5]], 3)


def test_the_history_keeps_its_pictures(browser, tmp_path):
    stages = {"answer": {"uses": "http_stages:sees", "output": "text"}}
    with launch(write_pipeline(tmp_path, stages)) as mesh, browser.new_page() as page:
        page.goto(f"http://{address_of(mesh)}/")
        expect(page.locator("#health")).to_have_text("ready")
        page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": b"1"})
        expect(page.locator("#attached img")).to_have_count(1)
        first = ask(page, "what?").locator(".text").inner_text()
        told = json.loads(ask(page, "why?").locator(".text").inner_text())
        assert told == [["<image 1>", "what?"], [first], "why?"]


def test_failures_and_other_tasks(page):
    for text in ("INTERNAL", "half INTERNAL"):
        expect(ask(page, text, "failed").locator(".error")).to_have_text("stage 'answer': as asked")
    page.select_option("#task", "draw")
    expect(ask(page, "a fox").locator(".output img")).to_have_js_property("naturalWidth", 8)
    page.select_option("#task", "speak")
    expect(ask(page, "a b").locator(".replay")).to_have_text("Replay 1.0 s")


def test_an_output_that_reached_a_limit_does_not_look_whole(page):
    turn = ask(page, "it is cut here", "cut short")
    expect(turn.locator(".error")).to_contain_text("The output of say reached a limit")
    expect(turn.locator(".status")).to_contain_text("cut short")
    ask(page, "it is whole")


def test_steps_and_a_preview_give_way_to_the_results(browser, tmp_path):
    stage = {"uses": "http_stages:sketch", "output": "image", "params": {"seed": 5, "n": 2}}
    with launch(write_pipeline(tmp_path, {"draw": stage})) as mesh, browser.new_page() as page:
        page.goto(f"http://{address_of(mesh)}/")
        expect(page.locator("#health")).to_have_text("ready")
        output = ask(page, "steps").locator(".output")
        expect(output).to_have_text("draw")
        expect(output.locator("img")).to_have_count(2)
        expect(output.locator("img").last).to_have_js_property("naturalWidth", 6)
        turn = ask(page, "steps forever", outcome=None)
        expect(turn.locator(".progress")).to_have_text("step 2 of 2")
        expect(turn.locator(".progress img")).to_have_js_property("naturalWidth", 2)
        expect(turn.locator(".data, .image")).to_have_count(0)
        page.click("#stop")


def test_a_token_is_asked_for_and_a_lost_stage_is_shown(browser, tmp_path):
    address = free_address()
    flags = (*shouting(tmp_path), "--listen", address, "--http", "127.0.0.1:0")
    with (
        background("serve", *flags),
        Client(address, token=TOKEN) as client,
        browser.new_page() as page,
    ):
        eventually(lambda: is_ready(client), 60)
        page.goto(f"http://{address_of(client)}/")
        for token, shown in (("wrong", "That token was refused."), (TOKEN, "1/1 ready")):
            page.fill("#token", token)
            page.press("#token", "Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        expect(ask(page, "hi").locator(".text")).to_have_text("HI")
        (tmp_path / "http_stages.py").unlink()  # so that it cannot start again
        os.kill(replicas(client)[0].pid, signal.SIGKILL)
        expect(page.locator("#health")).to_have_text("waiting for shout")
        expect(page.locator(".stage.down")).to_have_count(1)
