"""Shared by the tests of the OpenAI API and of the console."""

import base64
import contextlib
import http.client
import json
import shutil

import openai
import pytest

from meshes import mesh_fixture, replicas
from paths import ROOT, SUPPORT

TOKEN = "a-token-for-tests"


def omni_fixtures():
    return mesh_fixture(
        {
            "hear": {"uses": "http_stages:hear", "output": "text"},
            "answer": {"uses": "http_stages:answer", "output": "text"},
            "say": {"uses": "http_stages:say", "output": "audio"},
            "paint": {"uses": "http_stages:paint", "output": "image"},
        },
        [
            {"from": "input", "to": "hear", "only": ["audio"]},
            {"from": "input", "to": "answer", "only": ["text", "messages", "image"]},
            "hear answer",
            "answer say",
            "answer paint",
        ],
    )


def shouting(folder):
    """A pipeline that declares nothing, and the flag that puts a token on it."""
    (folder / "http_stages.py").symlink_to(SUPPORT / "http_stages.py")
    (folder / "token").write_text(TOKEN)
    (folder / "loud.yaml").write_text(
        "name: loud\nlimits: {max_requests: 1}\n"
        "stages: {shout: {uses: 'http_stages:shout', output: text}}\n"
    )
    return folder / "loud.yaml", f"--token-file={folder / 'token'}"


def address_of(mesh):
    return mesh.describe().http_address


def openai_client(mesh, key="unused"):
    return openai.OpenAI(
        base_url=f"http://{address_of(mesh)}/v1",
        api_key=key,
        max_retries=0,
        timeout=120,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def recording(data):
    audio = {"data": base64.b64encode(data).decode(), "format": "wav"}
    return {"type": "input_audio", "input_audio": audio}


def picture(data):
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def audio_of(event):
    return event.choices[0].delta.model_dump(exclude_none=True).get("audio") or {}


def working(mesh):
    names = [stage.name for stage in mesh.describe().stages]
    return {name for name in names if any(r.active_requests for r in replicas(mesh, name))}


@contextlib.contextmanager
def posted(mesh, path, body, **headers):
    """The connection, once the request is sent."""
    with contextlib.closing(http.client.HTTPConnection(address_of(mesh), timeout=60)) as link:
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        link.request("POST", path, body, {"Content-Type": "application/json", **headers})
        yield link


def post(mesh, path, body, **headers):
    with posted(mesh, path, body, **headers) as link:
        response = link.getresponse()
        return response.status, json.loads(response.read())


@contextlib.contextmanager
def chromium(microphone=ROOT / "examples/question.wav"):
    """Its microphone hears the file once each time it is opened. `far.test` is this machine."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium: apt-get install chromium")
    from playwright.sync_api import sync_playwright

    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}%noloop",
        "--host-resolver-rules=MAP far.test 127.0.0.1",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextlib.contextmanager
def console(browser, origin, script=""):
    """A page that fails the test on a script's error, a breach of the CSP, or a foreign load."""
    problems = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.on("request", lambda r: r.url.startswith((origin, "data:")) or problems.append(r))
        page.add_init_script(script)
        assert "default-src 'none'" in page.goto(origin).headers["content-security-policy"]
        yield page
    assert not problems
