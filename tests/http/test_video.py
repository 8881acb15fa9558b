"""A clip gets to a stage by every door, and a pipeline that takes none says so."""

import base64
import json

import openai
import pytest
from playwright.sync_api import expect

from clips import filmed, numbered, video_url
from http_kit import address_of, chromium, console, openai_client, user
from meshes import background, cli, failure, free_address, serving, write_pipeline
from released import released_env
from stagemesh import Chunk, MeshError, Video, launch
from stagemesh_services.kit import Clip

CLIP = Video(filmed(12, "webm", live=True).data, "video/webm")
OTHER = Video(filmed([numbered(7), numbered(9)]).data, "video/mp4")
ANSWERED = {"role": "assistant", "content": "So."}
# Draws red and then blue, at whatever pace the browser manages.
RECORD = """async (mimeType) => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 160, height: 90 });
    const pen = canvas.getContext("2d"), pieces = [];
    const options = { mimeType, videoKeyFrameIntervalCount: 2 };
    const recorder = new MediaRecorder(canvas.captureStream(), options);
    recorder.ondataavailable = ({ data }) => pieces.push(data);
    recorder.start(100);
    for (const colour of ["rgb(160, 40, 40)", "rgb(40, 40, 160)"]) {
        for (const enough = pieces.length + 3; pieces.length < enough; ) {
            pen.fillStyle = colour;
            pen.fillRect(0, 0, 160, 90);
            await new Promise((resolve) => setTimeout(resolve, 40));
        }
    }
    await new Promise((resolve) => { recorder.onstop = resolve; recorder.stop(); });
    return new Uint8Array(await new Blob(pieces).arrayBuffer()).toBase64();
}"""


def pipeline(folder, uses, output="text", edges=()):
    stages = {"stage": {"uses": f"video_stages:{uses}", "output": output}}
    return write_pipeline(folder, stages, edges)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with launch(pipeline(tmp_path_factory.mktemp("watch"), "watch")) as client:
        yield client


@pytest.fixture(scope="module")
def replaying(tmp_path_factory):
    edges = [{"from": "input", "to": "stage", "only": ["video"]}]
    with launch(pipeline(tmp_path_factory.mktemp("replay"), "replay", "video", edges)) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def ask(mesh, *messages, **extra):
    create = openai_client(mesh).chat.completions.create
    answer = create(model="test", messages=messages, extra_body=extra)
    return json.loads(answer.choices[0].message.content)


def test_the_python_client_sends_one_as_a_chunk_or_a_part(mesh):
    def told(*chunks):
        return json.loads("".join(each.text for each in mesh.generate(chunks)))

    assert told(Chunk(text="a"), Chunk(video=CLIP.data)) == [["", 0, 11], "a"]
    parts = ["a", OTHER, "b", {"type": "video", "video": CLIP}]
    wanted = ["a", ["video/mp4", 7, 9], "b", ["video/webm", 0, 11]]
    assert told(Chunk(messages=[{"role": "user", "content": parts}])) == wanted


def test_chat_completions_take_one_in_any_turn_with_vllms_options(mesh):
    turns = user("a", video_url(CLIP)), ANSWERED, user(video_url(OTHER), "b")
    assert ask(mesh, *turns) == ["a", ["video/webm", 0, 11], ["video/webm", 7, 9], "b"]
    options = {"use_audio_in_video": False, "fps": 0.5}
    told = ask(mesh, user("a"), mm_processor_kwargs=options)
    assert told == ["a", "use_audio_in_video=False", "video_fps=0.5"]


def test_a_response_takes_one_and_the_next_still_has_it(mesh):
    create = openai_client(mesh).responses.create
    part = {"type": "input_video", "video_url": video_url(CLIP)["video_url"]["url"]}
    first = create(model="test", input=[{"role": "user", "content": [part]}])
    options = {"mm_processor_kwargs": {"fps": 0.5}}
    second = create(model="test", input="a", previous_response_id=first.id, extra_body=options)
    assert json.loads(second.output_text) == [["video/webm", 0, 11], "a", "video_fps=0.5"]


def test_a_link_or_a_cut_clip_is_refused(mesh):
    link = {"type": "video_url", "video_url": {"url": f"http://{address_of(mesh)}/a.mp4"}}
    cut = video_url(Video(CLIP.data[:-9]))
    for part, cause in ((link, "fetches nothing"), (cut, "damaged or cut short")):
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(mesh, user(part))


@pytest.mark.parametrize("only", [None, ["text", "messages"]])
def test_a_pipeline_that_takes_none_refuses_it_in_any_turn(tmp_path, only):
    edges = [{"from": "input", "to": "stage", "only": only}] if only else []
    with launch(pipeline(tmp_path, "chat", edges=edges)) as mesh:
        for later in ((), (ANSWERED, user("b"))):
            with pytest.raises(openai.BadRequestError, match=r"(no|got) video"):
                ask(mesh, user("a", video_url(CLIP)), *later)
        in_message = Chunk(messages=[{"role": "user", "content": ["a", CLIP]}])
        for chunk in (Chunk(text="a", video=CLIP), in_message):
            with pytest.raises(MeshError, match=r"(no|got) video"):
                list(mesh.generate([chunk]))


@pytest.mark.slow
def test_a_worker_of_the_release_is_not_sent_one_that_it_would_miss(tmp_path):
    (tmp_path / "old.py").write_text("async def echo(r):\n    async for c in r.inputs: yield c\n")
    address = free_address()
    stages = {"stage": {"uses": "old:echo", "output": "text", "address": address}}
    path = write_pipeline(tmp_path, stages)
    with (
        background("stage", path, "stage", "--listen", address, env=released_env()),
        serving(path, command="coordinator") as (_, mesh),
    ):
        error = failure(mesh.generate([Chunk(text="a", video=CLIP)]))
        assert (error.code.name, error.param) == ("FAILED_PRECONDITION", "video")
        assert [each.text for each in mesh.generate("a")] == ["a"]


def test_the_command_sends_one_and_saves_one(replaying, tmp_path):
    (tmp_path / "in.mp4").write_bytes(OTHER.data)
    flags = "--address", replaying.address, "--video", tmp_path / "in.mp4", "--out", tmp_path
    assert cli("run", *flags).returncode == 0
    assert (tmp_path / "stage.mp4").read_bytes() == OTHER.data


def send(page, text=None):
    if text is None:
        page.set_input_files("#clip", {"name": "a", "mimeType": "video/webm", "buffer": CLIP.data})
        expect(page.locator("#attached video")).to_have_js_property("videoWidth", 128)
    page.fill("#text", text or "")
    page.click("#send")
    expect(turn := page.locator("article").last).to_have_attribute("data-outcome", "done")
    return turn


def test_the_console_attaches_one_keeps_it_and_plays_one(browser, mesh, replaying):
    expect.set_options(timeout=30_000)
    with console(browser, f"http://{address_of(mesh)}/") as page:
        expect(page.locator("#attach-clip")).to_be_visible()
        expect(send(page).locator(".question video")).to_have_count(1)
        expect(send(page, "a").locator(".text")).to_have_text('[["video/webm", 0, 11], "a"]')
    with console(browser, f"http://{address_of(replaying)}/") as page:
        expect(page.locator("#attach-clip")).to_be_visible()
        expect(send(page).locator(".output video[controls]")).to_have_js_property("videoWidth", 128)


@pytest.mark.parametrize("kind", ["video/webm;codecs=vp8", "video/webm;codecs=vp9", "video/mp4"])
def test_a_browsers_own_recording_is_read_and_a_cut_one_is_not(browser, kind):
    with browser.new_page() as page:
        data = base64.b64decode(page.evaluate(RECORD, kind))
    clip = Clip(Video(data))
    first, last = (each.getpixel((80, 45)) for each in clip.frames([0, clip.count - 1]))
    assert [*first, *last] == pytest.approx([160, 40, 40, 40, 40, 160], abs=10)
    with pytest.raises(MeshError, match="damaged or cut short"):
        Clip(Video(data[: data.rfind(b"mdat") + 6 if "mp4" in kind else -1]))
